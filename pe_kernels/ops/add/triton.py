"""Lookup, scale, and addition of a sinusoid, a learned row or nothing.

A program takes one block of channels and loops over tiles of tokens. Either it loops over batch
rows that share their positions, and computes the position rows once, or it loops along the
sequence. A position row is the vector that is added to a token.
"""

import triton.language as tl

from pe_kernels.ops.common.triton import dropout, kernels, tiling
from pe_kernels.ops.common.triton.blocks import BLOCK_BYTES, TILE_BYTES, ceil_div, choose_block_size
from pe_kernels.ops.common.triton.interface import Buffers, Geometry, itemsize
from pe_kernels.ops.common.triton.kernels import (
    PHASE,
    find_rows,
    input_pointers,
    locate_work_item,
    read_position,
)
from pe_kernels.ops.common.triton.launch import Launch, pointer


def plan_add(g: Geometry, io: Buffers) -> Launch:
    block = choose_block_size(g.width, BLOCK_BYTES // itemsize(g.type))
    tiles = tiling.tile(g, io, ceil_div(g.width, block), TILE_BYTES // (itemsize(g.type) * block))
    x, out = pointer(io.in_[0], g.type), pointer(io.out[0], g.type)
    arguments = (x, out, pointer(io.table, g.table_type), *tiles.arguments, g.ramp_length)
    return Launch(add_rows, tiles.programs, arguments, (tiles.config, block, tiles.along_seq))


@kernels.jit
def load_sinusoid(column: tl.tensor, mask: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    increments, gain = kernels.load_freqs(column, mask, CONFIG)
    phase_bits = tl.load(column + PHASE * CONFIG.num_freqs, mask, 0)
    return increments, gain, phase_bits.to(tl.uint32, bitcast=True)


@kernels.jit
def position_row_of(
    position_args: tl.tuple, s: tl.tensor, row_mask: tl.tensor,
    c: tl.tensor, channel_mask: tl.tensor,
    sinusoid: tl.tuple, table: tl.tuple, ramp_length: tl.tensor, CONFIG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if CONFIG.kind == kernels.SINUSOIDAL:
        increments, gain, initial_phase = sinusoid
        phase, gain = kernels.compute_phases(position_args, s, row_mask, increments, gain, CONFIG)
        position_row = gain * kernels.sine(phase + initial_phase, False, CONFIG.ptx)
    elif CONFIG.kind == kernels.LEARNED:
        data, rows, stride = table
        row, _, _ = read_position(position_args, s, row_mask, 0, CONFIG)
        valid = (row >= 0) & (row < rows)
        tl.device_assert(valid | ~row_mask, "positions must be rows of the learned table")
        loaded = tl.load(data + row * stride + c, row_mask & valid & channel_mask, 0)
        position_row = loaded.to(tl.float32)
    elif CONFIG.kind == kernels.NORMALIZED:
        whole, fraction, nan_if_invalid = read_position(position_args, s, row_mask, 0, CONFIG)
        position_row = tl.div_rn(whole.to(tl.float32) + fraction + nan_if_invalid, ramp_length)
    else:
        position_row = tl.zeros(s.shape, tl.float32)
    return position_row


@kernels.kernel
def add_rows(
    x: tl.tensor, out: tl.tensor, table: tl.tensor,
    ids: tl.tensor, positions: tl.tensor, offsets: tl.tensor, freqs: tl.tensor,
    seed: tl.tensor, token_numbers: tl.tensor, dropout_options: tl.tuple,
    offset: tl.tensor, scale: tl.tensor, scales: tl.tensor,
    sizes: tl.tuple, lookup: tl.tuple, desc: tl.tuple, work_items: tl.tuple, ramp_length: tl.tensor,
    CONFIG: tl.constexpr, BLOCK: tl.constexpr, ALONG_SEQ: tl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        scale = tl.load(scales)
    BLOCKS: tl.constexpr = (CONFIG.width + BLOCK - 1) // BLOCK
    TOKENS: tl.constexpr = CONFIG.tokens
    WIDTH: tl.constexpr = CONFIG.width
    channel = tl.program_id(0) % BLOCKS * BLOCK
    c = channel + tl.arange(0, BLOCK)[None, :]
    channel_mask = c < CONFIG.width
    b, first, h = locate_work_item(tl.program_id(0) // BLOCKS, work_items)
    tiles_per_item = work_items.tiles_per_item.to(tl.int32)
    first *= tiles_per_item * TOKENS if ALONG_SEQ else TOKENS
    tokens = tl.arange(0, TOKENS)[:, None]
    s = first + tokens
    tokens_left = tl.minimum(sizes.length - first, tiles_per_item * TOKENS).to(tl.int32)
    if ALONG_SEQ:
        count = (tokens_left + TOKENS - 1) // TOKENS
        x_step, out_step = TOKENS * desc.in_seq, TOKENS * desc.out_seq
    else:
        h *= tiles_per_item
        count = tl.minimum(tiles_per_item, desc.heads - h).to(tl.int32)
        x_step, out_step = desc.in_head, desc.out_head
    row_mask = tokens < tokens_left
    in_offset, out_offset = kernels.row_offsets(desc, b, s, h)
    in_ptrs = input_pointers(x, ids, in_offset, c, CONFIG)
    out_ptrs = out + out_offset * CONFIG.align + c
    x_step *= CONFIG.align if ids is None else 1
    out_step *= CONFIG.align

    position_args = (b, positions, offsets, offset, sizes)
    learned = (table, lookup.table_rows, lookup.table_stride * CONFIG.align)
    if CONFIG.kind == kernels.SINUSOIDAL:
        sinusoid = load_sinusoid(freqs + c, channel_mask, CONFIG)
        increments, gain, initial_phase = sinusoid
    else:
        sinusoid = None
    ACCUMULATE_PHASE: tl.constexpr = (
        ALONG_SEQ and CONFIG.counting and CONFIG.kind == kernels.SINUSOIDAL
    )
    if ACCUMULATE_PHASE:  # adding increments gives exactly the bits that multiplying would
        increment = (increments[1].to(tl.uint64) << 32) | increments[0].to(tl.uint64)
        whole, _, _ = read_position(position_args, s, row_mask, 0, CONFIG)
        phase = whole.to(tl.uint64) * increment + (initial_phase.to(tl.uint64) << 32)
    if not ALONG_SEQ:
        shared_position_row = position_row_of(
            position_args, s, row_mask, c, channel_mask, sinusoid, learned, ramp_length, CONFIG
        )

    if seed is not None:
        key, dropout_offset = tl.load(seed), out_offset * CONFIG.align

    ids_valid = tl.full(s.shape, True, tl.int1)
    for _tile in range(count):
        pointers, readable, unencoded = find_rows(x, ids, in_ptrs, c, row_mask, lookup, CONFIG)
        ids_valid &= readable
        row = tl.load(pointers, readable & channel_mask).to(tl.float32)
        if ACCUMULATE_PHASE:
            position_row = gain * kernels.sine((phase >> 32).to(tl.uint32), False, CONFIG.ptx)
            phase += increment * TOKENS
        elif ALONG_SEQ:
            position_row = position_row_of(
                position_args, s, row_mask, c, channel_mask, sinusoid, learned, ramp_length, CONFIG
            )
        else:
            position_row = shared_position_row
        y = row * scale if CONFIG.kind == kernels.NONE else tl.fma(row, scale, position_row)
        if CONFIG.has_unencoded_id:
            y = tl.where(unencoded, row * scale, y)
        if seed is not None:
            index = dropout.row_element_index(dropout_offset, row_mask, token_numbers, WIDTH)
            y *= dropout.row_factors(key, index + channel, dropout_options, BLOCK, WIDTH)
            dropout_offset += out_step
        tl.store(out_ptrs, y.to(out.dtype.element_ty), row_mask & channel_mask)
        in_ptrs += x_step
        out_ptrs += out_step
        if ALONG_SEQ:
            s += TOKENS
            tokens_left -= TOKENS
            row_mask = tokens < tokens_left
    if ids is not None:
        tl.device_assert(ids_valid, "ids must be rows of the weight")
