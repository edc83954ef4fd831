"""Lookup, scale and rotation, for q and k in one launch.

A program takes a tile of positions and a block of one segment's channels, computes its cosines and
sines once, and loops over heads.
"""

import triton.language as tl

from pe_kernels.ops.common.triton import dropout, kernels, tiling
from pe_kernels.ops.common.triton.blocks import BLOCK_BYTES, TILE_BYTES, ceil_div, choose_block_size
from pe_kernels.ops.common.triton.interface import Buffers, Geometry, itemsize
from pe_kernels.ops.common.triton.kernels import (
    COPY,
    HALF,
    SegmentBlocks,
    find_rows,
    input_pointers,
    locate_work_item,
)
from pe_kernels.ops.common.triton.launch import Launch, pointer
from pe_kernels.ops.rope.triton import angles


def plan_rotate(g: Geometry, io: Buffers) -> Launch:
    segments, end = [], 0
    for segment in g.segments[: g.num_segments]:
        pairs = ceil_div(segment.width, 2)
        block = choose_block_size(pairs, BLOCK_BYTES // itemsize(g.type))
        first, end = end, end + ceil_div(pairs, block)
        segments.append(SegmentBlocks.of(segment, block, first, end))
    max_pairs = max(each.pairs for each in segments)
    tiles = tiling.tile(g, io, end, max(1, TILE_BYTES // (2 * itemsize(g.type) * max_pairs)))
    x, k = (pointer(each, g.type) for each in io.in_)
    out, k_out = (pointer(each, g.type) for each in io.out)
    sign = -1.0 if g.inverse else 1.0
    arguments = (
        x,
        out,
        k,
        k_out,
        *tiles.arguments,
        *tiles.k_arguments,
        sign,
        *angles.arguments(g, io),
    )
    return Launch(
        rotate, tiles.programs, arguments, (tiles.config, tuple(map(tl.constexpr, segments)))
    )


@kernels.jit
def _rotate_block(
    block: tl.tensor,
    tile: tl.tuple,
    position_args: tl.tuple,
    angle_args: tl.tuple,
    source: tl.tuple,
    target: tl.tuple,
    BOXED_SEGMENT: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    # Triton 3.6 passes an object to a function only if it is boxed in a constexpr.
    SEGMENT: tl.constexpr = BOXED_SEGMENT.value
    PAIRS: tl.constexpr = SEGMENT.pairs
    s, row_mask, h, heads, count, scale, sign = tile
    x, in_offset, x_head, ids, lookup = source
    out, out_offset, out_head, seed, token_numbers, dropout_options = target
    WIDTH: tl.constexpr = CONFIG.width
    pair = block * PAIRS + tl.arange(0, PAIRS)[None, :]
    if SEGMENT.layout == HALF:
        c, channel_mask = SEGMENT.channel + pair, pair < SEGMENT.width // 2
    else:
        c = block * (2 * PAIRS) + tl.arange(0, 2 * PAIRS)[None, :]
        c, channel_mask = SEGMENT.channel + c, c < SEGMENT.width
    if SEGMENT.layout != COPY:
        factors = angles.cos_sin(
            angle_args,
            position_args,
            (s, row_mask, h, heads),
            pair,
            scale,
            sign,
            BOXED_SEGMENT,
            CONFIG,
        )

    in_ptrs = input_pointers(x, ids, in_offset, c, CONFIG)
    out_ptrs = out + out_offset * CONFIG.align + c
    ids_valid = tl.full(s.shape, True, tl.int1)
    for _ in range(count):
        pointers, readable, unencoded = find_rows(x, ids, in_ptrs, c, row_mask, lookup, CONFIG)
        ids_valid &= readable
        row = tl.load(pointers, readable & channel_mask).to(tl.float32)
        if seed is not None:
            row_offset = out_offset * CONFIG.align
            index = dropout.row_element_index(row_offset, row_mask, token_numbers, WIDTH) + c
            out_offset += out_head
        if SEGMENT.layout == COPY:
            y = row * scale
        else:
            if SEGMENT.layout == HALF:
                u = row
                v = tl.load(pointers + SEGMENT.width // 2, readable & channel_mask).to(tl.float32)
            else:
                u, v = tl.split(tl.reshape(row, (s.shape[0], PAIRS, 2)))
            kernels.barrier_if_in_place(CONFIG)
            y, z = angles.rotate_pairs(u, v, factors)
            if CONFIG.has_unencoded_id:
                y, z = tl.where(unencoded, u * scale, y), tl.where(unencoded, v * scale, z)
            if SEGMENT.layout == HALF:
                if seed is not None:
                    z *= dropout.element_factors(
                        tl.load(seed), index + SEGMENT.width // 2, dropout_options
                    )
                tl.store(
                    out_ptrs + SEGMENT.width // 2,
                    z.to(out.dtype.element_ty),
                    row_mask & channel_mask,
                )
            else:
                y = tl.reshape(tl.join(y, z), (s.shape[0], 2 * PAIRS))
        if seed is not None:
            y *= dropout.element_factors(tl.load(seed), index, dropout_options)
        tl.store(out_ptrs, y.to(out.dtype.element_ty), row_mask & channel_mask)
        in_ptrs += x_head * (CONFIG.align if ids is None else 1)
        out_ptrs += out_head * CONFIG.align
    if ids is not None:
        tl.device_assert(ids_valid, "ids must be rows of the weight")


@kernels.kernel
def rotate(
    x: tl.tensor, out: tl.tensor, k: tl.tensor, k_out: tl.tensor,
    ids: tl.tensor, positions: tl.tensor, offsets: tl.tensor, freqs: tl.tensor,
    seed: tl.tensor, token_numbers: tl.tensor, dropout_options: tl.tuple,
    offset: tl.tensor, scale: tl.tensor, scales: tl.tensor,
    sizes: tl.tuple, lookup: tl.tuple, desc: tl.tuple, work_items: tl.tuple,
    k_desc: tl.tuple, k_work_items: tl.tuple, sign: tl.tensor,
    learned: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    cos_strides: tl.tuple, sin_strides: tl.tuple, angle_heads: tl.tensor,
    CONFIG: tl.constexpr, SEGMENTS: tl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        scale = tl.load(scales)
    BLOCKS: tl.constexpr = SEGMENTS[len(SEGMENTS) - 1].value.end
    TOKENS: tl.constexpr = CONFIG.tokens
    block, work_item = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    if k is not None:
        num_x_items = work_items.total.to(tl.int32)
        if work_item >= num_x_items:
            work_item -= num_x_items
            x, out, desc, work_items = k, k_out, k_desc, k_work_items
    b, step, head_group = locate_work_item(work_item, work_items)
    tiles_per_item = work_items.tiles_per_item.to(tl.int32)
    s, h = step * TOKENS + tl.arange(0, TOKENS)[:, None], head_group * tiles_per_item
    count = tl.minimum(tiles_per_item, desc.heads - h).to(tl.int32)

    in_offset, out_offset = kernels.row_offsets(desc, b, s, h)
    position_args = (b, positions, offsets, offset, sizes)
    angle_args = (freqs, learned, cos, sin, cos_strides, sin_strides, angle_heads)
    tile = (s, s < sizes.length, h, desc.heads, count, scale, sign)
    source = (x, in_offset, desc.in_head, ids, lookup)
    target = (out, out_offset, desc.out_head, seed, token_numbers, dropout_options)
    for i in tl.static_range(len(SEGMENTS)):
        if (block >= SEGMENTS[i].value.first) & (block < SEGMENTS[i].value.end):
            _rotate_block(
                block - SEGMENTS[i].value.first,
                tile, position_args, angle_args, source, target, SEGMENTS[i], CONFIG,
            )  # fmt: skip
