"""Chooses tiles for ``add`` and ``rotate``, and launches one of them."""

import functools
import math
from collections.abc import Callable

from triton.language import constexpr

from pe_kernels.backends.triton.add import add
from pe_kernels.backends.triton.common import Items, RunBlocks, Variant
from pe_kernels.backends.triton.launch import (
    BLOCK_BYTES,
    MAX_WALK,
    TILE_BYTES,
    Variants,
    block_for,
    ceil_div,
    element_size,
    walk_for,
)
from pe_kernels.backends.triton.rotate import rotate
from pe_kernels.core.interface import (
    EncodeBuffers,
    EncodeOptions,
    EncodeSizes,
    Kind,
    Operand,
    RowOptions,
    Type,
)

MAX_WALK_SEQ = 16  # tuned on an H100

Launch = Callable[[EncodeBuffers], None]


def launcher(options: EncodeOptions, ptx: bool) -> Callable[[EncodeSizes], Launch]:
    rows, gathers = options.rows, options.id_type != Type.ABSENT
    size, rotary = element_size(rows.type), rows.kind == Kind.ROTARY
    if rotary:
        runs = _runs(rows, BLOCK_BYTES // size)
        blocks, boxed_runs = runs[-1].end, tuple(map(constexpr, runs))
        tile_tokens = max(1, TILE_BYTES // (2 * size * max(run.pairs for run in runs)))
    else:
        block = block_for(rows.width, BLOCK_BYTES // size)
        blocks, tile_tokens = ceil_div(rows.width, block), TILE_BYTES // (size * block)
    variants = Variants(rotate if rotary else add, ptx)
    variant_for = functools.cache(functools.partial(Variant.of, rows, ptx))

    def for_sizes(sizes: EncodeSizes) -> Launch:
        tokens, lookup, x, k = sizes
        length = tokens.length
        strides = [lookup.row_stride, lookup.table_stride]
        for each in (x, k):
            strides += [each.out_batch, each.out_seq, each.out_head]
            strides += [] if gathers else [each.in_batch, each.in_seq, each.in_head]
        align = math.gcd(16 // size, *strides)
        tile = 1 if length == 1 else min(tile_tokens, 128)
        tiles = ceil_div(length, tile)
        # Walking across the rows that share a position pays only if there are a few.
        along_seq = not rotary and x.heads < min(4, length)
        programs = blocks * tiles * (x.batch * x.heads + k.batch * k.heads)
        walk = walk_for(programs, MAX_WALK_SEQ if along_seq else MAX_WALK)
        x_items, k_items = (_items(each, tiles, walk, along_seq) for each in (x, k))
        x, k = (_in_units(each, 1 if gathers else align, align) for each in (x, k))
        lookup = lookup._replace(table_stride=lookup.table_stride // align)
        variant = variant_for(
            tile, align, bool(tokens.counting), lookup.row_stride, lookup.unencoded_id >= 0
        )
        constants = (variant, boxed_runs) if rotary else (variant, block, along_seq)
        run = variants.launch(blocks * (x_items.total + k_items.total), constants)
        sign = -1.0 if rows.inverse else 1.0
        own = (k, k_items, sign) if rotary else (options.ramp_length,)

        def launch(io: EncodeBuffers) -> None:
            data = (io.x, io.out, io.k, io.k_out) if rotary else (io.x, io.out, io.table)
            indices = (io.ids, io.positions, io.offsets, io.waves)
            mask = (io.seed, io.token_numbers, options.dropout)
            numbers = (io.offset, io.scale, io.scales)
            run(data, *indices, *mask, *numbers, tokens, lookup, x, x_items, *own)

        return launch

    return for_sizes


def _runs(rows: RowOptions, limit: int) -> tuple[RunBlocks, ...]:
    runs, end = [], 0
    for run in rows.runs:
        pairs = ceil_div(run.width, 2)
        block = block_for(pairs, limit)
        first, end = end, end + ceil_div(pairs, block)
        runs.append(
            RunBlocks(int(run.pairing), run.channel, run.width, run.slot, block, first, end)
        )
    return tuple(runs)


def _items(x: Operand, tiles: int, walk: int, along_seq: bool) -> Items:
    steps = ceil_div(tiles, walk) if along_seq else tiles
    groups = max(1, x.heads if along_seq else ceil_div(x.heads, walk))
    return Items.of(x.batch, steps, groups, walk, x.out_head < x.out_seq)


def _in_units(x: Operand, source: int, out: int) -> Operand:
    """With its strides divided by these."""
    return Operand(
        *(x.batch, x.heads),
        *(x.in_batch // source, x.in_seq // source, x.in_head // source),
        *(x.out_batch // out, x.out_seq // out, x.out_head // out),
    )
