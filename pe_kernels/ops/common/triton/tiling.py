"""Divides the rows of a call among programs, for the kernels that add and that rotate."""

import math
from typing import NamedTuple

from pe_kernels.core.spec import KINDS
from pe_kernels.ops.common.triton import dropout, interface
from pe_kernels.ops.common.triton.blocks import (
    MAX_TILES_PER_PROGRAM,
    ceil_div,
    choose_tiles_per_program,
)
from pe_kernels.ops.common.triton.interface import FLOAT32, Buffers, Geometry, itemsize
from pe_kernels.ops.common.triton.kernels import KernelConfig, Positions, WorkItems
from pe_kernels.ops.common.triton.launch import pointer

MAX_TILES_ALONG_SEQ = 16  # tuned on an H100


class LookupSizes(NamedTuple):
    rows: int  # of the weight
    unencoded_id: int  # whose tokens get no position, or -1
    table_rows: int
    table_stride: int


class RowStrides(NamedTuple):
    """A ``TensorDesc``, whose strides between rows of channels count in units of ``align``."""

    batch: int
    heads: int
    in_batch: int
    in_seq: int
    in_head: int
    out_batch: int
    out_seq: int
    out_head: int

    @staticmethod
    def of(x: interface.TensorDesc, align: int, has_ids: bool) -> "RowStrides":
        in_unit = 1 if has_ids else align
        return RowStrides(
            x.batch,
            x.heads,
            x.in_batch // in_unit,
            x.in_seq // in_unit,
            x.in_head // in_unit,
            x.out_batch // align,
            x.out_seq // align,
            x.out_head // align,
        )


class Tiling(NamedTuple):
    """``arguments`` are those from ``ids`` to ``work_items``, which the two kernels share."""

    programs: int
    arguments: tuple[object, ...]
    k_arguments: tuple[RowStrides, WorkItems]
    config: KernelConfig
    along_seq: bool


def tile(g: Geometry, io: Buffers, blocks: int, tile_tokens: int) -> Tiling:
    """For programs that each take one of ``blocks`` blocks of channels."""
    has_ids, length, angle_heads = io.ids is not None, g.length, g.angles.heads
    align = math.gcd(16 // itemsize(g.type), g.row_stride, g.table_stride)
    for each in (descs := list(g.tensors)):
        align = math.gcd(align, each.out_batch, each.out_seq, each.out_head)
        if not has_ids:  # or else these step through ids, and not through rows of channels
            align = math.gcd(align, each.in_batch, each.in_seq, each.in_head)
    x, k = (RowStrides.of(each, align, has_ids) for each in descs)

    tokens = 1 if length == 1 else min(tile_tokens, 128)
    tiles = ceil_div(length, tokens)
    # Looping over the rows that share a position pays only if there are several of them.
    along_seq = KINDS[g.kind] != "rotary" and x.heads < min(4, length)
    programs = blocks * tiles * (x.batch * x.heads + k.batch * k.heads)
    max_tiles = MAX_TILES_ALONG_SEQ if along_seq else MAX_TILES_PER_PROGRAM
    tiles_per_item = choose_tiles_per_program(programs, max_tiles)
    if angle_heads > 1:  # a program keeps to the heads that share their angles
        tiles_per_item = math.gcd(tiles_per_item, x.heads // angle_heads, k.heads // angle_heads)
    x_work_items = _work_items(x, tiles, tiles_per_item, along_seq)
    k_work_items = _work_items(k, tiles, tiles_per_item, along_seq)

    at = Positions.of(g, io)
    lookup = LookupSizes(g.rows, g.unencoded_id, g.table_rows, g.table_stride // align)
    arguments = (
        *(pointer(io.ids, g.id_type), at.positions, at.offsets, at.freqs),
        *(*dropout.arguments(g, io), at.offset, g.scale, pointer(io.scales, FLOAT32)),
        *(at.sizes, lookup, x, x_work_items),
    )
    programs = blocks * (x_work_items.total + k_work_items.total)
    return Tiling(
        programs, arguments, (k, k_work_items), KernelConfig.of(g, align, tokens), along_seq
    )


def _work_items(x: RowStrides, tiles: int, tiles_per_item: int, along_seq: bool) -> WorkItems:
    steps = ceil_div(tiles, tiles_per_item) if along_seq else tiles
    head_groups = max(1, x.heads if along_seq else ceil_div(x.heads, tiles_per_item))
    return WorkItems.of(x.batch, steps, head_groups, tiles_per_item, x.out_head < x.out_seq)
