"""Divides the rows of a call among programs, for the kernels that add and that rotate."""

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
from pe_kernels.ops.common.triton.kernels import KernelConfig, WorkItems
from pe_kernels.ops.common.triton.launch import ceil_div

MAX_TILES_ALONG_SEQ = 16  # tuned on an H100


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

    def with_dense_channels(self) -> "Rows":
        table = None if self.table is None else geometry.with_dense_channels(self.table)
        inputs = [geometry.with_dense_channels(x) for x in self.inputs]
        return self._replace(inputs=inputs, table=table)


class Tiling(NamedTuple):
    """``arguments`` are those from ``ids`` to ``work_items``, which the two kernels share."""

    programs: int
    arguments: tuple[object, ...]
    k_arguments: tuple[TensorDesc, WorkItems]
    config: KernelConfig
    along_seq: bool


def tile(
    rows: Rows,
    blocks: int,
    tile_tokens: int,
    position_desc: Positions | None = None,
    angle_heads: int = 1,
) -> Tiling:
    """For programs that each take one of ``blocks`` blocks of channels.

    ``angle_heads`` have angles of their own, and a program keeps to the heads that one serves.
    """
    args, ids, table, first = rows.args, rows.ids, rows.table, rows.inputs[0]
    position_desc = position_desc or Positions.of(
        Tokens.of_rows(first, args) if ids is None else Tokens.of_ids(ids, args), args
    )
    sources = rows.inputs if ids is None else [ids]
    descs = [
        TensorDesc.of(x, out, position_desc) for x, out in zip(sources, rows.outputs, strict=True)
    ]
    x, k = descs if len(descs) == 2 else (descs[0], TensorDesc())

    row_stride = 0 if ids is None else geometry.stride(first, 0)
    table_rows, table_stride = (0, 0) if table is None else (len(table), geometry.stride(table, 0))
    strides = _strides_between_rows(descs, has_ids=ids is not None)
    align = math.gcd(16 // first.itemsize, row_stride, table_stride, *strides)

    length = position_desc.sizes.length
    tokens = 1 if length == 1 else min(tile_tokens, 128)
    tiles = ceil_div(length, tokens)
    # Looping over the rows that share a position pays only if there are several of them.
    along_seq = rows.spec.kind != "rotary" and x.heads < min(4, length)
    programs = blocks * tiles * (x.batch * x.heads + k.batch * k.heads)
    max_tiles = MAX_TILES_ALONG_SEQ if along_seq else launch.MAX_TILES_PER_PROGRAM
    tiles_per_item = launch.choose_tiles_per_program(programs, max_tiles)
    if angle_heads > 1:
        tiles_per_item = math.gcd(tiles_per_item, x.heads // angle_heads, k.heads // angle_heads)
    x_work_items = _work_items(x, tiles, tiles_per_item, along_seq)
    k_work_items = _work_items(k, tiles, tiles_per_item, along_seq)
    x, k = (_divide_strides(each, align if ids is None else 1, align) for each in (x, k))

    unencoded_id = -1 if rows.unencoded_id is None else rows.unencoded_id
    lookup = LookupSizes(
        0 if ids is None else len(first), unencoded_id, table_rows, table_stride // align
    )
    dropout = Dropout() if rows.scaling is None else Dropout.of(rows.scaling)
    scale = (1.0, None) if rows.scaling is None else (rows.scaling.scale, rows.scaling.scales)
    freqs = geometry.freqs(rows.spec, first.device)
    arguments = (
        *(ids, position_desc.positions, position_desc.offsets, freqs),
        *(dropout.seed, dropout.token_numbers, dropout.options(), args.offset, *scale),
        *(position_desc.sizes, lookup, x, x_work_items),
    )
    config = KernelConfig.of(
        rows.spec,
        first.shape[-1],
        position_desc,
        align,
        tokens,
        row_stride,
        has_unencoded_id=rows.unencoded_id is not None,
        maybe_in_place=rows.given_out,
    )
    programs = blocks * (x_work_items.total + k_work_items.total)
    return Tiling(programs, arguments, (k, k_work_items), config, along_seq)


def _strides_between_rows(descs: Sequence[TensorDesc], has_ids: bool) -> list[int]:
    """With ids, the input's strides are left out: they step through ids, not rows of channels."""
    strides = []
    for desc in descs:
        strides += [desc.out_batch, desc.out_seq, desc.out_head]
        if not has_ids:
            strides += [desc.in_batch, desc.in_seq, desc.in_head]
    return strides


def _work_items(x: TensorDesc, tiles: int, tiles_per_item: int, along_seq: bool) -> WorkItems:
    steps = ceil_div(tiles, tiles_per_item) if along_seq else tiles
    head_groups = max(1, x.heads if along_seq else ceil_div(x.heads, tiles_per_item))
    return WorkItems.of(x.batch, steps, head_groups, tiles_per_item, x.out_head < x.out_seq)


def _divide_strides(x: TensorDesc, in_unit: int, out_unit: int) -> TensorDesc:
    """Divides the input's strides by ``in_unit``, and the output's by ``out_unit``."""
    return TensorDesc(
        *(x.batch, x.heads),
        *(x.in_batch // in_unit, x.in_seq // in_unit, x.in_head // in_unit),
        *(x.out_batch // out_unit, x.out_seq // out_unit, x.out_head // out_unit),
    )
