"""Lays the rows of a call over programs, for the kernels that add and that rotate."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from pe_kernels.core.spec import Spec, parse
from pe_kernels.ops.common.dropout import Dropout
from pe_kernels.ops.common.rows import RowArgs
from pe_kernels.ops.common.tokens import PositionArgs, Tokens
from pe_kernels.ops.common.triton import geometry, launch
from pe_kernels.ops.common.triton.geometry import Positions, TensorDesc
from pe_kernels.ops.common.triton.kernels import Items, Variant
from pe_kernels.ops.common.triton.launch import ceil_div

MAX_WALK_SEQ = 16  # tuned on an H100


class LookupSizes(NamedTuple):
    rows: int  # of the weight
    unencoded_id: int  # whose tokens get no position, or -1
    table_rows: int
    table_stride: int


class Rows(NamedTuple):
    """What the two kernels read, and where they write it.

    Attributes:
        inputs: One tensor, or q and k. With ``ids``, it is the weight.
        scaling: The scale and the dropout, if there are any.
        given_out: An output may be its input.
    """

    args: PositionArgs
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    scaling: RowArgs | None = None
    ids: Tensor | None = None
    table: Tensor | None = None
    unencoded_id: int | None = None
    given_out: bool = False

    @property
    def spec(self) -> Spec:
        return parse(self.args.spec)

    def readable(self) -> "Rows":
        table = None if self.table is None else geometry.with_dense_channels(self.table)
        inputs = [geometry.with_dense_channels(x) for x in self.inputs]
        return self._replace(inputs=inputs, table=table)


class Tiling(NamedTuple):
    """``arguments`` are those from ``ids`` to ``items``, which the two kernels share."""

    programs: int
    arguments: tuple[object, ...]
    k_arguments: tuple[TensorDesc, Items]
    variant: Variant
    along_seq: bool


def tile(rows: Rows, blocks: int, tile_tokens: int) -> Tiling:
    """For programs that each take one of ``blocks`` blocks of channels."""
    args, ids, table, first = rows.args, rows.ids, rows.table, rows.inputs[0]
    at = Positions.of(
        Tokens.of_rows(first, args) if ids is None else Tokens.of_ids(ids, args), args
    )
    sources = rows.inputs if ids is None else [ids]
    descs = [TensorDesc.of(x, out, at) for x, out in zip(sources, rows.outputs, strict=True)]
    x, k = descs if len(descs) == 2 else (descs[0], TensorDesc())

    row_stride = 0 if ids is None else geometry.stride(first, 0)
    table_rows, table_stride = (0, 0) if table is None else (len(table), geometry.stride(table, 0))
    strides = [row_stride, table_stride]
    for each in descs:
        strides += [each.out_batch, each.out_seq, each.out_head]
        strides += [each.in_batch, each.in_seq, each.in_head] if ids is None else []
    align = math.gcd(16 // first.itemsize, *strides)

    length = at.sizes.length
    tokens = 1 if length == 1 else min(tile_tokens, 128)
    tiles = ceil_div(length, tokens)
    # Walking across the rows that share a position pays only if there are a few.
    along_seq = rows.spec.kind != "rotary" and x.heads < min(4, length)
    programs = blocks * tiles * (x.batch * x.heads + k.batch * k.heads)
    walk = launch.walk_for(programs, MAX_WALK_SEQ if along_seq else launch.MAX_WALK)
    x_items, k_items = (_items(each, tiles, walk, along_seq) for each in (x, k))
    x, k = (_in_units(each, align if ids is None else 1, align) for each in (x, k))

    skips = rows.unencoded_id is not None
    unencoded_id = -1 if rows.unencoded_id is None else rows.unencoded_id
    lookup = LookupSizes(
        0 if ids is None else len(first), unencoded_id, table_rows, table_stride // align
    )
    dropout = Dropout() if rows.scaling is None else Dropout.of(rows.scaling)
    scale = (1.0, None) if rows.scaling is None else (rows.scaling.scale, rows.scaling.scales)
    arguments = (
        *(ids, at.positions, at.offsets, geometry.freqs(rows.spec, first.device)),
        *(dropout.seed, dropout.token_numbers, dropout.options(), args.offset, *scale),
        *(at.sizes, lookup, x, x_items),
    )
    variant = Variant.of(
        rows.spec, first.shape[-1], at, align, tokens, row_stride, skips, rows.given_out
    )
    programs = blocks * (x_items.total + k_items.total)
    return Tiling(programs, arguments, (k, k_items), variant, along_seq)


def _items(x: TensorDesc, tiles: int, walk: int, along_seq: bool) -> Items:
    steps = ceil_div(tiles, walk) if along_seq else tiles
    groups = max(1, x.heads if along_seq else ceil_div(x.heads, walk))
    return Items.of(x.batch, steps, groups, walk, x.out_head < x.out_seq)


def _in_units(x: TensorDesc, source: int, out: int) -> TensorDesc:
    """With its strides divided by these."""
    return TensorDesc(
        *(x.batch, x.heads),
        *(x.in_batch // source, x.in_seq // source, x.in_head // source),
        *(x.out_batch // out, x.out_seq // out, x.out_head // out),
    )
