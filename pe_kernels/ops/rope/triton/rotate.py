"""Lookup, scale and rotation, for q and k in one launch.

A program takes a tile of positions and a block of one run's channels, generates its cosines and
sines once, and walks across heads.
"""

import triton.language as tl

from pe_kernels.ops.common.triton import dropout, kernels, launch, tiling
from pe_kernels.ops.common.triton.kernels import (
    COPY,
    HALF,
    RunBlocks,
    find_rows,
    first_rows,
    locate,
)
from pe_kernels.ops.common.triton.tiling import Rows


def launch_rotate(rows: Rows, inverse: bool = False) -> None:
    rows = rows.readable()
    x, runs, end = rows.inputs[0], [], 0
    for segment in rows.spec.segments(x.shape[-1]):
        pairs = launch.ceil_div(segment.width, 2)
        block = launch.block_for(pairs, launch.BLOCK_BYTES // x.itemsize)
        first, end = end, end + launch.ceil_div(pairs, block)
        runs.append(RunBlocks(*segment, block, first, end))
    tile_tokens = max(1, launch.TILE_BYTES // (2 * x.itemsize * max(run.pairs for run in runs)))
    tiles = tiling.tile(rows, end, tile_tokens)
    k = (rows.inputs[1], rows.outputs[1]) if len(rows.inputs) == 2 else (None, None)
    sign = -1.0 if inverse else 1.0
    arguments = (x, rows.outputs[0], *k, *tiles.arguments, *tiles.k_arguments, sign)
    launch.launch(
        rotate, tiles.programs, arguments, (tiles.variant, tuple(map(tl.constexpr, runs)))
    )


@kernels.jit
def _walk(
    block: tl.tensor,
    tile: tl.tuple,
    place: tl.tuple,
    source: tl.tuple,
    target: tl.tuple,
    BOXED: tl.constexpr,
    V: tl.constexpr,
) -> None:
    RUN: tl.constexpr = BOXED.value  # Triton 3.6 passes an object only inside a constexpr
    PAIRS: tl.constexpr = RUN.pairs
    s, live, count, waves, scale, sign = tile
    x, at, x_head, ids, lookup = source
    out, to, out_head, seed, numbers, drops = target
    WIDTH: tl.constexpr = V.width
    pair = block * PAIRS + tl.arange(0, PAIRS)[None, :]
    if RUN.pairing == HALF:
        c, inside = RUN.channel + pair, pair < RUN.width // 2
    else:
        c = block * (2 * PAIRS) + tl.arange(0, 2 * PAIRS)[None, :]
        c, inside = RUN.channel + c, c < RUN.width
    if RUN.pairing != COPY:
        cos, sin, minus_sin = kernels.turning(place, s, live, waves, pair, scale, sign, BOXED, V)

    cursor, written = first_rows(x, ids, at, c, V), out + to * V.align + c
    good = tl.full(s.shape, True, tl.int1)
    for _ in range(count):
        pointers, readable, plain = find_rows(x, ids, cursor, c, live, lookup, V)
        good &= readable
        row = tl.load(pointers, readable & inside).to(tl.float32)
        if seed is not None:
            index = dropout.index_at(to * V.align, live, numbers, WIDTH) + c
            to += out_head
        if RUN.pairing == COPY:
            y = row * scale
        else:
            if RUN.pairing == HALF:
                u = row
                v = tl.load(pointers + RUN.width // 2, readable & inside).to(tl.float32)
            else:
                u, v = tl.split(tl.reshape(row, (s.shape[0], PAIRS, 2)))
            kernels.finish_loads(V)
            y, z = tl.fma(u, cos, v * minus_sin), tl.fma(v, cos, u * sin)
            if V.skips:
                y, z = tl.where(plain, u * scale, y), tl.where(plain, v * scale, z)
            if RUN.pairing == HALF:
                if seed is not None:
                    z *= dropout.of_elements(tl.load(seed), index + RUN.width // 2, drops)
                tl.store(written + RUN.width // 2, z.to(out.dtype.element_ty), live & inside)
            else:
                y = tl.reshape(tl.join(y, z), (s.shape[0], 2 * PAIRS))
        if seed is not None:
            y *= dropout.of_elements(tl.load(seed), index, drops)
        tl.store(written, y.to(out.dtype.element_ty), live & inside)
        cursor += x_head * (V.align if ids is None else 1)
        written += out_head * V.align
    if ids is not None:
        tl.device_assert(good, "ids must be rows of the weight")


@kernels.kernel
def rotate(
    x: tl.tensor, out: tl.tensor, k: tl.tensor, k_out: tl.tensor,
    ids: tl.tensor, positions: tl.tensor, offsets: tl.tensor, waves: tl.tensor,
    seed: tl.tensor, numbers: tl.tensor, drops: tl.tuple,
    offset: tl.tensor, scale: tl.tensor, scales: tl.tensor,
    sizes: tl.tuple, lookup: tl.tuple, operand: tl.tuple, items: tl.tuple,
    k_operand: tl.tuple, k_items: tl.tuple, sign: tl.tensor,
    V: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    if scales is not None:
        scale = tl.load(scales)
    BLOCKS: tl.constexpr = RUNS[len(RUNS) - 1].value.end
    TOKENS: tl.constexpr = V.tokens
    block, item = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    if k is not None:
        x_items = items.total.to(tl.int32)
        if item >= x_items:
            item -= x_items
            x, out, operand, items = k, k_out, k_operand, k_items
    b, step, group = locate(item, items)
    walk = items.walk.to(tl.int32)
    s, h = step * TOKENS + tl.arange(0, TOKENS)[:, None], group * walk
    count = tl.minimum(walk, operand.heads - h).to(tl.int32)

    at, to = kernels.row_offsets(operand, b, s, h)
    place = (b, positions, offsets, offset, sizes)
    tile = (s, s < sizes.length, count, waves, scale, sign)
    source = (x, at, operand.in_head, ids, lookup)
    target = (out, to, operand.out_head, seed, numbers, drops)
    for r in tl.static_range(len(RUNS)):
        if (block >= RUNS[r].value.first) & (block < RUNS[r].value.end):
            _walk(block - RUNS[r].value.first, tile, place, source, target, RUNS[r], V)
