"""Chooses tiles for the kernel of ``norm.py``, forward or backward."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from triton.language import constexpr

from pe_kernels.ops.common.triton.blocks import (
    MAX_TILES_PER_PROGRAM,
    TILE_BYTES,
    ceil_div,
    choose_tiles_per_program,
    power_of_two,
)
from pe_kernels.ops.common.triton.interface import FLOAT32, Norm, NormTensor, itemsize
from pe_kernels.ops.common.triton.kernels import KernelConfig, Positions, SegmentBlocks, WorkItems
from pe_kernels.ops.common.triton.launch import WARPS, Launch, Slot, pointer
from pe_kernels.ops.rope.triton import angles
from pe_kernels.ops.rope.triton.copy_heads import plan_copy_heads
from pe_kernels.ops.rope.triton.norm import ProgramSplit, TileShape, norm_rotate
from pe_kernels.ops.rope.triton.sum_partials import plan_sum_partials

_THREAD_ELEMENTS = 32  # of each tensor, in a tile that is larger than usual
_MAX_WARPS = 16
_MAX_TOKEN_ELEMENTS = 8192  # that a program holds to share their sines, where it has the choice


class NormDesc(NamedTuple):
    """q or k, as (batch, seq, head, channels). Without a rotation their lengths may differ."""

    batch: int
    length: int
    heads: int
    group: int
    # All the rest are strides, in units of ``align``.
    weight_stride: int
    bias_stride: int
    in_batch: int
    in_seq: int
    in_head: int
    out_batch: int
    out_seq: int
    out_head: int
    grad_batch: int
    grad_seq: int
    grad_head: int


class _NormTiling(NamedTuple):
    shape: TileShape | None
    work_items: WorkItems
    split: ProgramSplit


# The kernel always takes q and k.
_WITHOUT_K = _NormTiling(None, WorkItems.of(0, 0, 1, 1, False), ProgramSplit(0, 1, 1, 1.0))


def plan_norm(a: Norm) -> Iterator[Launch]:
    g, io, (q, k) = a.g, a.io, a.tensors
    yield from (plan_copy_heads(each, g) for each in a.copies if each.batch)
    if not q.batch:
        return
    segments = SegmentBlocks.whole(g)
    padded_width = 2 * sum(segment.pairs for segment in segments)
    all_rows = q.batch * q.length * q.heads + k.batch * k.length * k.heads
    tilings = [_tile(a, x, all_rows, padded_width) if x.batch else _WITHOUT_K for x in (q, k)]
    strides = [_strides(x) for x in (q, k)]
    align = math.gcd(16 // itemsize(g.type), *strides[0], *strides[1])
    sizes: list[object] = []
    for x, own, tiling in zip((q, k), strides, tilings, strict=True):
        desc = NormDesc(x.batch, x.length, x.heads, x.group, *[each // align for each in own])
        sizes += (desc, tiling.work_items, tiling.split)

    shapes = [each.shape for each in tilings if each.shape is not None]
    tile_elements = padded_width * max(each.rows for each in shapes)
    warps = power_of_two(ceil_div(tile_elements, 32 * _THREAD_ELEMENTS))
    arguments = (
        *_pointers(q, g.type),
        *_pointers(k, g.type),
        *Positions.of(g, io),
        *angles.arguments(g, io),
        a.eps if a.has_norm else None,
        a.weight_offset,
        *sizes,
    )
    boxed_segments = tuple(map(constexpr, segments))
    yield Launch(
        norm_rotate,
        sum(each.split.programs for each in tilings),
        arguments,
        (*(each.shape for each in tilings), boxed_segments, KernelConfig.of(g, align)),
        min(_MAX_WARPS, max(warps, 1 if shapes[0].rows_are_heads else WARPS)),
    )
    chunks = [each.split.programs // each.split.programs_per_chunk for each in tilings]
    yield from plan_sum_partials(a, chunks)


def _pointers(x: NormTensor, element_type: int) -> tuple[Slot | None, ...]:
    weight, bias = x.weight, x.bias
    return (
        pointer(x.in_, element_type),
        pointer(x.out, element_type),
        pointer(weight.data, weight.type),
        pointer(bias.data, bias.type),
        pointer(x.grad, element_type),
        pointer(weight.partials, FLOAT32),
        pointer(bias.partials, FLOAT32),
        pointer(x.freq_partials, FLOAT32),
    )


def _strides(x: NormTensor) -> tuple[int, ...]:
    """In the order of ``NormDesc``."""
    return (
        *(x.weight.stride, x.bias.stride),
        *(x.in_batch, x.in_seq, x.in_head),
        *(x.out_batch, x.out_seq, x.out_head),
        *(x.grad_batch, x.grad_seq, x.grad_head),
    )


def _tile(a: Norm, x: NormTensor, all_rows: int, padded_width: int) -> _NormTiling:
    heads = x.heads
    fits = power_of_two(heads) * padded_width <= _MAX_TOKEN_ELEMENTS
    rows_are_heads = a.across_heads or (fits and bool(x.weight.by_head or x.bias.by_head))
    programs_per_chunk = 1 if rows_are_heads else x.rows_per_chunk
    tiles_per_item, head_groups = 1, 1
    if rows_are_heads:
        rows, steps = power_of_two(heads), x.length
    else:
        row_bytes = itemsize(a.g.type) * power_of_two(padded_width)
        rows = 1 if x.length <= 1 else max(1, min(TILE_BYTES // row_bytes, 128))
        steps = ceil_div(x.length, rows)
        if programs_per_chunk == 1:
            tiles_per_item = choose_tiles_per_program(all_rows // rows, MAX_TILES_PER_PROGRAM)
            while x.group % tiles_per_item:  # a program's heads must be evenly spaced
                tiles_per_item -= 1
            head_groups = ceil_div(heads, tiles_per_item)
    work_items = WorkItems.of(x.batch, steps, head_groups, tiles_per_item, x.out_head < x.out_seq)
    if x.partial_rows:
        rounds = ceil_div(work_items.total, x.partial_rows // x.rows_per_chunk)
    elif rows_are_heads:  # the weights take as long to load as a token does, so reuse them
        rounds = choose_tiles_per_program(work_items.total, MAX_TILES_PER_PROGRAM)
    else:
        rounds = 1
    inv_count = 1 / (a.g.width * (heads if a.across_heads else 1))
    programs = ceil_div(work_items.total, rounds) * programs_per_chunk
    return _NormTiling(
        TileShape(rows, rows_are_heads, a.across_heads, a.center, has_groups=x.group > 0),
        work_items,
        ProgramSplit(programs, programs_per_chunk, rounds, inv_count),
    )
