"""The weight gradient, from tokens sorted by id. No atomics: every sum has a fixed order.

The first kernel gives every program an equal chunk of tokens, however skewed the ids are. It
writes the row of each id that lies within the chunk, and a partial sum for one that crosses its
edge. The second writes the remaining rows: zeros, or the sum of an id's partial sums, many at once.
"""

import math
from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.common.triton import dropout, kernels
from pe_kernels.ops.common.triton.blocks import BLOCK_BYTES, ceil_div, choose_block_size
from pe_kernels.ops.common.triton.interface import FLOAT32, INT64, EmbedBackward, itemsize
from pe_kernels.ops.common.triton.kernels import COPY, HALF, KernelConfig, Positions, SegmentBlocks
from pe_kernels.ops.common.triton.launch import Launch, pointer

LOADS_IN_FLIGHT = 4  # rows loaded before the first is needed
REDUCE_CHUNKS, REDUCE_CHANNELS = 32, 128  # a tile of partial sums
CLEARED_ROWS = 4


class _Rows(NamedTuple):
    total: int
    skipped_id: int


class _Chunks(NamedTuple):
    """Of ``2 ** shift`` tokens each."""

    shift: int
    chunks: int


class _GradientRows(NamedTuple):
    """Token t's gradient is the row at (t / inner / middle, t / inner % middle, t % inner)."""

    tokens: int
    middle: int
    inner: int
    outer_stride: int
    middle_stride: int
    inner_stride: int


class _PositionSteps(NamedTuple):
    """Token t has the position at (t / batch_step % batch, t / seq_step % length)."""

    batch: int
    batch_step: int
    seq_step: int


def plan_sums(a: EmbedBackward) -> list[Launch]:
    g, width, size = a.g, a.g.width, itemsize(a.g.type)
    block = choose_block_size(width, BLOCK_BYTES // size)
    blocks, warps = ceil_div(width, block), max(1, block * size // 512)
    outputs = (pointer(a.out, a.out_type), pointer(a.partials, FLOAT32))
    rows, chunks = _Rows(a.num_rows, a.skipped_id), _Chunks(a.shift, a.chunks)
    shared = (pointer(a.sorted_ids, INT64), rows, chunks, a.scale, pointer(a.scales, FLOAT32))

    strides = (a.outer_stride, a.middle_stride, a.inner_stride)
    align = math.gcd(16 // size, *strides)
    arguments = (
        *outputs,
        pointer(a.grad, g.type),
        *shared,
        pointer(a.order, INT64),
        _GradientRows(a.tokens, a.middle, a.inner, *(each // align for each in strides)),
        *Positions.of(g, a.io),
        _PositionSteps(a.batch, a.batch_step, a.seq_step),
        *dropout.arguments(g, a.io),
    )
    segments = tuple(map(tl.constexpr, SegmentBlocks.whole(g)))
    if not segments:  # no position is read, so one token needs no kernel of its own
        g.counting = False
    loads, evenly_spaced = 1 if segments else LOADS_IN_FLIGHT, a.inner == a.tokens
    constants = (KernelConfig.of(g, align), segments, block, loads, evenly_spaced)

    reduce_programs = (a.chunks - 1) * ceil_div(width, REDUCE_CHANNELS)
    finish = Launch(
        finish_rows,
        reduce_programs + ceil_div(rows.total, CLEARED_ROWS) * blocks,
        (*outputs, *shared, pointer(a.starts, INT64), a.tokens, reduce_programs),
        (width, block, REDUCE_CHUNKS, REDUCE_CHANNELS, CLEARED_ROWS),
    )
    return [Launch(sum_chunks, a.chunks * blocks, arguments, constants, warps), finish]


@kernels.jit
def _partners(c: tl.tensor, SEGMENTS: tl.constexpr) -> tl.tuple:
    """Each channel's partner, its index in the frequency table, and the sign of its sine.

    The sign is 0 for a channel that is copied.
    """
    partner, freq_index, sign = c, tl.zeros_like(c), tl.zeros(c.shape, tl.float32)
    for n in tl.static_range(len(SEGMENTS)):
        if SEGMENTS[n].value.layout != COPY:
            i, pairs = c - SEGMENTS[n].value.channel, SEGMENTS[n].value.width // 2
            in_segment = (i >= 0) & (i < 2 * pairs)
            if SEGMENTS[n].value.layout == HALF:
                is_first, pair, distance = i < pairs, tl.where(i < pairs, i, i - pairs), pairs
            else:
                is_first, pair, distance = (i & 1) == 0, i >> 1, 1
            partner = tl.where(in_segment, tl.where(is_first, c + distance, c - distance), partner)
            freq_index = tl.where(in_segment, SEGMENTS[n].value.first_freq + pair, freq_index)
            sign = tl.where(in_segment, tl.where(is_first, 1.0, -1.0), sign)
    return partner, freq_index, sign


@kernels.kernel
def sum_chunks(
    out: tl.tensor, partials: tl.tensor, grad: tl.tensor,
    sorted_ids: tl.tensor, rows: tl.tuple, chunks: tl.tuple, scale: tl.tensor, scales: tl.tensor,
    order: tl.tensor, grad_rows: tl.tuple,
    positions: tl.tensor, offsets: tl.tensor, freqs: tl.tensor, offset: tl.tensor,
    sizes: tl.tuple, position_steps: tl.tuple, seed: tl.tensor,
    token_numbers: tl.tensor, dropout_options: tl.tuple,
    CONFIG: tl.constexpr, SEGMENTS: tl.constexpr, BLOCK: tl.constexpr, LOADS: tl.constexpr,
    EVENLY_SPACED: tl.constexpr,
) -> None:  # fmt: skip
    """``EVENLY_SPACED`` says that a single stride steps through all of the gradient's rows."""
    if scales is not None:
        scale = tl.load(scales)
    WIDTH: tl.constexpr = CONFIG.width
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    chunk, first = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK
    c, zero_1x1 = first + tl.arange(0, BLOCK)[None, :], tl.zeros((1, 1), tl.int64)
    channel_mask = c < WIDTH
    if len(SEGMENTS) > 0:
        partner, freq_index, sign = _partners(c, SEGMENTS)
        increments, gain = kernels.load_freqs(freqs + freq_index, sign != 0, CONFIG)
    rank = chunk << chunks.shift
    end = tl.minimum((chunk + 1) << chunks.shift, grad_rows.tokens)
    row = tl.load(sorted_ids + rank)
    continued = tl.load(sorted_ids + rank - 1, rank > 0, -1) == row
    not_continued = tl.zeros_like(continued)  # False would change the loop variable's type
    total = tl.zeros((1, BLOCK), tl.float32)
    while rank < end:
        loaded, next_ids = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
        for n in tl.static_range(LOADS):
            t = tl.load(order + rank + n, rank + n < end, 0)
            if EVENLY_SPACED:
                start = t * grad_rows.inner_stride
            else:
                rest = t // grad_rows.inner
                start = rest // grad_rows.middle * grad_rows.outer_stride
                start += rest % grad_rows.middle * grad_rows.middle_stride
                start += t % grad_rows.inner * grad_rows.inner_stride
            values = tl.load(grad + start * CONFIG.align + c, channel_mask).to(tl.float32)
            if seed is not None:
                index = dropout.token_element_index(t, token_numbers, WIDTH)
                values *= dropout.row_factors(
                    tl.load(seed), zero_1x1 + index + first, dropout_options, BLOCK, WIDTH
                )
            if len(SEGMENTS) > 0:
                partner_ptrs = grad + start * CONFIG.align + partner
                partner_values = tl.load(partner_ptrs, channel_mask).to(tl.float32)
                if seed is not None:
                    partner_values *= dropout.element_factors(
                        tl.load(seed), index + partner, dropout_options
                    )
                b = t // position_steps.batch_step % position_steps.batch
                position_args = (b, positions, offsets, offset, sizes)
                s = zero_1x1 + t // position_steps.seq_step % sizes.length
                phase, token_gain = kernels.compute_phases(
                    position_args, s, s >= 0, increments, gain, CONFIG
                )
                cos = kernels.sine(phase, True, CONFIG.ptx)
                sin = kernels.sine(phase, False, CONFIG.ptx)
                rotated = tl.fma(
                    values, token_gain * cos, partner_values * (token_gain * sign * sin)
                )
                values = tl.where(sign != 0, rotated, values)
            loaded += (values,)
            next_ids += (tl.load(sorted_ids + rank + n + 1, rank + n + 1 < grad_rows.tokens, -1),)
        for n in tl.static_range(LOADS):
            total += loaded[n]
            if (rank + n < end) & ((next_ids[n] != row) | (rank + n + 1 == end)):
                if continued | (next_ids[n] == row):
                    partial = 2 * chunk + tl.where(continued, 0, 1)
                    tl.store(partials + partial * WIDTH + c, total, channel_mask)
                elif (row >= 0) & (row < rows.total) & (row != rows.skipped_id):
                    result = (total * scale).to(out.dtype.element_ty)
                    tl.store(out + row * WIDTH + c, result, channel_mask)
                total = tl.zeros((1, BLOCK), tl.float32)
                row, continued = next_ids[n], not_continued
        rank += LOADS


@kernels.kernel
def finish_rows(
    out: tl.tensor, partials: tl.tensor,
    sorted_ids: tl.tensor, rows: tl.tuple, chunks: tl.tuple, scale: tl.tensor, scales: tl.tensor,
    starts: tl.tensor, tokens: tl.tensor, reduce_programs: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Programs that add partial sums come first, so that a long sum overlaps the zeroing."""
    if scales is not None:
        scale = tl.load(scales)
    program = tl.program_id(0)
    if program < reduce_programs:
        edges = (chunks.chunks - 1).to(tl.int32)
        c = program // edges * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        chunk = (program % edges).to(tl.int64)
        chunk_end = (chunk + 1) << chunks.shift
        row = tl.load(sorted_ids + chunk_end - 1)
        crosses_edge = (tl.load(sorted_ids + chunk_end) == row) & (row != rows.skipped_id)
        crosses_edge &= (row >= 0) & (row < rows.total)
        begin = tl.load(starts + row, crosses_edge, -1)
        end = tl.load(starts + row + 1, crosses_edge, 0)
        if begin >> chunks.shift == chunk:
            last, total = (end - 1) >> chunks.shift, tl.zeros((CHUNKS, CHANNELS), tl.float32)
            for first in range(chunk.to(tl.int32), last.to(tl.int32) + 1, CHUNKS):
                n = first + tl.arange(0, CHUNKS)[:, None].to(tl.int64)
                partial = 2 * n + (n == chunk)
                total += tl.load(partials + partial * WIDTH + c, (n <= last) & (c < WIDTH), 0)
            result = (tl.sum(total, 0, keep_dims=True) * scale).to(out.dtype.element_ty)
            tl.store(out + row * WIDTH + c, result, c < WIDTH)
    else:
        _clear(
            program - reduce_programs.to(tl.int32), out, starts, rows, tokens, WIDTH, BLOCK, ROWS
        )


@kernels.jit
def _clear(
    program: tl.tensor, out: tl.tensor, starts: tl.tensor, rows: tl.tuple, tokens: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Zeroes the rows that no token adds to."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    c = program % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = (program // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = row < rows.total
    begin, end = tl.load(starts + row, exists, 0), tl.load(starts + row + 1, exists, 0)
    is_clear = exists & ((begin == end) | (row == rows.skipped_id))
    zeros = tl.zeros((ROWS, BLOCK), out.dtype.element_ty)
    tl.store(out + row * WIDTH + c, zeros, is_clear & (c < WIDTH))
    # A bad id sorts before the first row or after the last.
    ids_valid = ((row != 0) | (begin == 0)) & ((row + 1 != rows.total) | (end == tokens))
    tl.device_assert(ids_valid, "ids must be rows of the weight")
