"""The weight gradient, from tokens sorted by id. No atomics: every sum has a fixed order.

The first kernel gives every program an equal chunk of tokens, however skewed the ids are. It
writes the row of each id that lies within the chunk, and a partial sum for one that crosses its
edge. The second writes the remaining rows: zeros, or the sum of an id's partial sums, many at once.
"""

import math
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common.dropout import Dropout
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.common.triton import dropout, geometry, kernels
from pe_kernels.ops.common.triton.geometry import Positions
from pe_kernels.ops.common.triton.kernels import COPY, HALF, RunBlocks, Variant
from pe_kernels.ops.common.triton.launch import BLOCK_BYTES, block_for, ceil_div, launch
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from pe_kernels.ops.embed_backward.triton.sort_ids import SortedIds

IN_FLIGHT = 4  # rows loaded before the first is needed
JOINED_CHUNKS, JOINED_CHANNELS = 32, 128  # a tile of partial sums
CLEARED_ROWS = 4
_MAX_CHUNKS = 1024  # bounds the scratch for partial sums
_MIN_CHUNK_SHIFT = 4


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


class _Places(NamedTuple):
    """Token t has the position at (t / batch_step % batch, t / seq_step % length)."""

    batch: int
    batch_step: int
    seq_step: int


def launch_sums(args: EmbedBackwardArgs, by_id: SortedIds, out: Tensor) -> None:
    """For contiguous ids."""
    ids, grad, spec = args.ids, geometry.with_dense_channels(args.grad), parse(args.spec)
    width, rows = grad.shape[-1], _Rows(args.num_rows, args.skipped_id)
    block = block_for(width, BLOCK_BYTES // grad.itemsize)
    blocks, warps = ceil_div(width, block), max(1, block * grad.itemsize // 512)
    shift = max(_MIN_CHUNK_SHIFT, ((ids.numel() - 1) // _MAX_CHUNKS).bit_length())
    chunks = _Chunks(shift, ceil_div(ids.numel(), 1 << shift))
    # Two rows a chunk: for the id that it continues, and for the one that it leaves open.
    partials = grad.new_empty(chunks.chunks, 2, width, dtype=torch.float32)
    shared = (by_id.ids, rows, chunks, args.scale, args.scales)

    layout, align = _gradient_rows(grad)
    at = Positions.of(Tokens.of_ids(ids, args), args)
    steps = (max(geometry.stride(ids, dim), 1) for dim in (at.batch, at.seq))
    place = (at.positions, at.offsets, geometry.freqs(spec, grad.device), args.offset, at.sizes)
    mask = (args.seed, args.token_numbers, Dropout.of(args).options())
    places = _Places(geometry.size(ids, at.batch), *steps)
    segments = [] if args.spec == NONE else spec.segments(width)
    runs = tuple(tl.constexpr(RunBlocks.whole(segment)) for segment in segments)
    variant = Variant.of(spec, width, at._replace(counts=at.counts and bool(runs)), align)
    arguments = (out, partials, grad, *shared, by_id.order, layout, *place, places, *mask)
    constants = (variant, runs, block, 1 if runs else IN_FLIGHT, layout.inner == layout.tokens)
    launch(sum_chunks, chunks.chunks * blocks, arguments, constants, warps)

    joins = (chunks.chunks - 1) * ceil_div(width, JOINED_CHANNELS)
    launch(
        finish_rows,
        joins + ceil_div(rows.total, CLEARED_ROWS) * blocks,
        (out, partials, *shared, by_id.starts, layout.tokens, joins),
        (width, block, JOINED_CHUNKS, JOINED_CHANNELS, CLEARED_ROWS),
    )


def _gradient_rows(grad: Tensor) -> tuple[_GradientRows, int]:
    """In as few dims as step through the same rows, and the unit of their strides."""
    sizes: list[int] = []  # innermost first
    strides: list[int] = []
    for size, stride in zip(grad.shape[-2::-1], grad.stride()[-2::-1], strict=True):
        if sizes and stride == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        elif size != 1:
            sizes.append(size)
            strides.append(stride)
    align = math.gcd(16 // grad.itemsize, *strides)
    inner, middle, *_ = *sizes, 1, 1
    inner_stride, middle_stride, outer_stride, *_ = *(each // align for each in strides), 0, 0, 0
    rows = _GradientRows(math.prod(sizes), middle, inner, outer_stride, middle_stride, inner_stride)
    return rows, align


@kernels.jit
def _partners(c: tl.tensor, RUNS: tl.constexpr) -> tl.tuple:
    """Each channel's partner and slot, and the sign of its partner's share; 0 if it is copied."""
    partner, slot, sign = c, tl.zeros_like(c), tl.zeros(c.shape, tl.float32)
    for r in tl.static_range(len(RUNS)):
        if RUNS[r].value.pairing != COPY:
            i, pairs = c - RUNS[r].value.channel, RUNS[r].value.width // 2
            mine = (i >= 0) & (i < 2 * pairs)
            if RUNS[r].value.pairing == HALF:
                is_first, pair, apart = i < pairs, tl.where(i < pairs, i, i - pairs), pairs
            else:
                is_first, pair, apart = (i & 1) == 0, i >> 1, 1
            partner = tl.where(mine, tl.where(is_first, c + apart, c - apart), partner)
            slot = tl.where(mine, RUNS[r].value.slot + pair, slot)
            sign = tl.where(mine, tl.where(is_first, 1.0, -1.0), sign)
    return partner, slot, sign


@kernels.kernel
def sum_chunks(
    out: tl.tensor, partials: tl.tensor, grad: tl.tensor,
    sorted_ids: tl.tensor, rows: tl.tuple, chunks: tl.tuple, scale: tl.tensor, scales: tl.tensor,
    order: tl.tensor, layout: tl.tuple,
    positions: tl.tensor, offsets: tl.tensor, waves: tl.tensor, offset: tl.tensor,
    sizes: tl.tuple, places: tl.tuple, seed: tl.tensor, numbers: tl.tensor, drops: tl.tuple,
    V: tl.constexpr, RUNS: tl.constexpr, BLOCK: tl.constexpr, LOADS: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:  # fmt: skip
    """``EVEN`` says that the gradient's rows are evenly spaced."""
    if scales is not None:
        scale = tl.load(scales)
    WIDTH: tl.constexpr = V.width
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    chunk, first = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK
    c, one = first + tl.arange(0, BLOCK)[None, :], tl.zeros((1, 1), tl.int64)
    inside = c < WIDTH
    if len(RUNS) > 0:
        partner, slot, sign = _partners(c, RUNS)
        steps, gain = kernels.load_waves(waves + slot, sign != 0, V)
    at = chunk << chunks.shift
    end = tl.minimum((chunk + 1) << chunks.shift, layout.tokens)
    row = tl.load(sorted_ids + at)
    continued = tl.load(sorted_ids + at - 1, at > 0, -1) == row
    not_continued = tl.zeros_like(continued)  # False would change the loop variable's type
    total = tl.zeros((1, BLOCK), tl.float32)
    while at < end:
        loaded, after = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
        for n in tl.static_range(LOADS):
            t = tl.load(order + at + n, at + n < end, 0)
            if EVEN:
                start = t * layout.inner_stride
            else:
                rest = t // layout.inner
                start = rest // layout.middle * layout.outer_stride
                start += rest % layout.middle * layout.middle_stride
                start += t % layout.inner * layout.inner_stride
            values = tl.load(grad + start * V.align + c, inside).to(tl.float32)
            if seed is not None:
                index = dropout.index_of_token(t, numbers, WIDTH)
                values *= dropout.of_rows(tl.load(seed), one + index + first, drops, BLOCK, WIDTH)
            if len(RUNS) > 0:
                others = tl.load(grad + start * V.align + partner, inside).to(tl.float32)
                if seed is not None:
                    others *= dropout.of_elements(tl.load(seed), index + partner, drops)
                place = (t // places.batch_step % places.batch, positions, offsets, offset, sizes)
                s = one + t // places.seq_step % sizes.length
                phase, own_gain = kernels.phases(place, s, s >= 0, steps, gain, V)
                cos, sin = kernels.sine(phase, True, V.ptx), kernels.sine(phase, False, V.ptx)
                turned = tl.fma(values, own_gain * cos, others * (own_gain * sign * sin))
                values = tl.where(sign != 0, turned, values)
            loaded += (values,)
            after += (tl.load(sorted_ids + at + n + 1, at + n + 1 < layout.tokens, -1),)
        for n in tl.static_range(LOADS):
            total += loaded[n]
            if (at + n < end) & ((after[n] != row) | (at + n + 1 == end)):
                if continued | (after[n] == row):
                    partial = 2 * chunk + tl.where(continued, 0, 1)
                    tl.store(partials + partial * WIDTH + c, total, inside)
                elif (row >= 0) & (row < rows.total) & (row != rows.skipped_id):
                    result = (total * scale).to(out.dtype.element_ty)
                    tl.store(out + row * WIDTH + c, result, inside)
                total = tl.zeros((1, BLOCK), tl.float32)
                row, continued = after[n], not_continued
        at += LOADS


@kernels.kernel
def finish_rows(
    out: tl.tensor, partials: tl.tensor,
    sorted_ids: tl.tensor, rows: tl.tuple, chunks: tl.tuple, scale: tl.tensor, scales: tl.tensor,
    starts: tl.tensor, tokens: tl.tensor, joins: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The programs that join come first, so that a long sum overlaps the clearing."""
    if scales is not None:
        scale = tl.load(scales)
    program = tl.program_id(0)
    if program < joins:
        edges = (chunks.chunks - 1).to(tl.int32)
        c = program // edges * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        chunk = (program % edges).to(tl.int64)
        past = (chunk + 1) << chunks.shift
        row = tl.load(sorted_ids + past - 1)
        is_open = (tl.load(sorted_ids + past) == row) & (row != rows.skipped_id)
        is_open &= (row >= 0) & (row < rows.total)
        begin, end = tl.load(starts + row, is_open, -1), tl.load(starts + row + 1, is_open, 0)
        if begin >> chunks.shift == chunk:
            last, total = (end - 1) >> chunks.shift, tl.zeros((CHUNKS, CHANNELS), tl.float32)
            for first in range(chunk.to(tl.int32), last.to(tl.int32) + 1, CHUNKS):
                n = first + tl.arange(0, CHUNKS)[:, None].to(tl.int64)
                partial = 2 * n + (n == chunk)
                total += tl.load(partials + partial * WIDTH + c, (n <= last) & (c < WIDTH), 0)
            result = (tl.sum(total, 0, keep_dims=True) * scale).to(out.dtype.element_ty)
            tl.store(out + row * WIDTH + c, result, c < WIDTH)
    else:
        _clear(program - joins.to(tl.int32), out, starts, rows, tokens, WIDTH, BLOCK, ROWS)


@kernels.jit
def _clear(
    program: tl.tensor, out: tl.tensor, starts: tl.tensor, rows: tl.tuple, tokens: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """The rows that no token adds to."""
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    c = program % BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = (program // BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = row < rows.total
    begin, end = tl.load(starts + row, exists, 0), tl.load(starts + row + 1, exists, 0)
    is_clear = exists & ((begin == end) | (row == rows.skipped_id))
    zeros = tl.zeros((ROWS, BLOCK), out.dtype.element_ty)
    tl.store(out + row * WIDTH + c, zeros, is_clear & (c < WIDTH))
    # A bad id sorts before the first row or after the last.
    good = ((row != 0) | (begin == 0)) & ((row + 1 != rows.total) | (end == tokens))
    tl.device_assert(good, "ids must be rows of the weight")
