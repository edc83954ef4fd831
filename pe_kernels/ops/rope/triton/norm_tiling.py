"""Chooses tiles for the kernel of ``norm.py``, forward or backward, and launches it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.language import constexpr

from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common import layouts
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.common.triton import geometry, launch
from pe_kernels.ops.common.triton.geometry import Positions, size, stride
from pe_kernels.ops.common.triton.kernels import Items, RunBlocks, Variant
from pe_kernels.ops.common.triton.launch import ceil_div, power_of_two
from pe_kernels.ops.rope.schema import Input, RopeArgs
from pe_kernels.ops.rope.triton.norm import Shape, Share, norm_rotate
from pe_kernels.ops.rope.triton.sum_weights import Partials, launch_sum_weights

_THREAD_ELEMENTS = 32  # of each tensor, in a tile that is larger than usual
_MAX_WARPS = 16
# Bounds on the partial sums of a weight's gradient.
_MAX_PARTIAL_FLOATS, _MAX_CHUNKS, _MIN_ROWS_IN_SUM = 2**22, 2048, 8


class NormTensors(NamedTuple):
    """q or k, with all that belongs to it. In backward, either output may be None."""

    input: Input
    out: Tensor | None
    grad: Tensor | None = None
    weight_out: Tensor | None = None


class NormDesc(NamedTuple):
    """q or k, as (batch, seq, head, channels). Without a rotation their lengths may differ."""

    batch: int = 0
    length: int = 0
    heads: int = 0
    weight_rows: int = 1  # or one for each head
    # All the rest are strides.
    weight_stride: int = 0
    in_batch: int = 0
    in_seq: int = 0
    in_head: int = 0
    out_batch: int = 0
    out_seq: int = 0
    out_head: int = 0
    grad_batch: int = 0
    grad_seq: int = 0
    grad_head: int = 0

    @property
    def strides(self) -> tuple[int, ...]:
        return self[4:]

    def in_units(self, align: int) -> "NormDesc":
        return NormDesc(*self[:4], *(each // align for each in self.strides))


class _Tiles(NamedTuple):
    shape: Shape
    items: Items
    share: Share


def launch_norm(args: RopeArgs, tensors: list[NormTensors], given_out: bool) -> None:
    """For one tensor, or for q and k."""
    tensors = [_readable(each) for each in tensors]
    first, spec, across = tensors[0].input.x, parse(args.spec), args.across_heads
    width, tokens = first.shape[-1], Tokens.of_rows(first, args)
    if args.spec == NONE and args.seq_dim is None:  # any dim will do, and a long one tiles best
        tokens = tokens._replace(seq=tokens.shape.index(max(tokens.shape)))
    at = Positions.of(tokens, args)
    if len(tokens.shape) == 3:  # a weight or a mean may go by the true heads: no batch joins them
        at = at._replace(batch=tokens.batch if at.seq == tokens.seq else tokens.seq)
    descs = [_describe(each, at) for each in tensors]
    align = math.gcd(16 // first.itemsize, *(each for x in descs for each in x.strides))
    runs = [RunBlocks.whole(segment) for segment in spec.segments(width)]
    padded, all_rows = 2 * sum(run.pairs for run in runs), sum(math.prod(x[:3]) for x in descs)

    pointers: list[Tensor | None] = []
    numbers: list[object] = []
    tilings, sums = [], []
    for each, x in zip((*tensors, None)[:2], (*descs, NormDesc())[:2], strict=True):
        has_sums = each is not None and each.weight_out is not None
        chunks = _chunks(x, width, across) if has_sums else 0
        tiles = _tile(x, across, chunks, all_rows, width, first.itemsize * power_of_two(padded))
        tilings.append(tiles)
        numbers += (x.in_units(align), tiles.items, tiles.share)
        partials = None
        if each is not None and each.weight_out is not None:
            rows = tiles.share.programs * (x.heads if across else 1)
            partials = first.new_empty(rows, width, dtype=torch.float32)
            sums.append(Partials(partials.view(-1, x.weight_rows * width), each.weight_out))
        own = [None] * 4 if each is None else [each.input.x, each.out, each.input.weight, each.grad]
        pointers += (*own, partials)

    q, k = tilings
    warps = power_of_two(ceil_div(padded * max(q.shape.rows, k.shape.rows), 32 * _THREAD_ELEMENTS))
    place = (at.positions, at.offsets, geometry.freqs(spec, first.device), args.offset, at.sizes)
    variant = Variant.of(spec, width, at, align, overwrites=given_out)
    launch.launch(
        norm_rotate,
        q.share.programs + k.share.programs,
        (*pointers, *place, args.eps, args.weight_offset, *numbers),
        (q.shape, k.shape, tuple(map(constexpr, runs)), variant),
        min(_MAX_WARPS, max(warps, 1 if across else launch.WARPS)),
    )
    if sums:
        launch_sum_weights(*sums)


def _readable(each: NormTensors) -> NormTensors:
    name, x, weight = each.input
    weight, grad = (
        t if t is None else geometry.with_dense_channels(t) for t in (weight, each.grad)
    )
    return each._replace(input=Input(name, geometry.with_dense_channels(x), weight), grad=grad)


def _describe(each: NormTensors, at: Positions) -> NormDesc:
    _, x, weight = each.input
    head = next((dim for dim in range(x.dim() - 1) if dim not in (at.seq, at.batch)), None)
    dims, weight_rows, weight_stride = (at.batch, at.seq, head), 1, 0
    if weight is not None and each.input.has_weight_per_head:
        weight_rows = size(x, head)
        weight_stride = weight.stride(0) if weight.dim() == 2 else x.shape[-1]
    # The order of the work follows the output's strides, even where only the weight has one.
    out = layouts.strides_like(x) if each.out is None else each.out.stride()
    strides = [stride(x, dim) for dim in dims]
    strides += [0 if dim is None or x.shape[dim] == 1 else out[dim] for dim in dims]
    strides += [stride(x if each.grad is None else each.grad, dim) for dim in dims]
    batch, length, heads = (size(x, dim) for dim in dims)
    return NormDesc(batch, length, heads, weight_rows, weight_stride, *strides)


def _chunks(x: NormDesc, width: int, across: bool) -> int:
    """Enough partial sums of the weight's gradient to keep a device busy."""
    rows_each = x.heads if across else x.weight_rows
    worth = x.batch * x.length * x.heads // (rows_each * _MIN_ROWS_IN_SUM)
    return max(1, min(worth, _MAX_CHUNKS, _MAX_PARTIAL_FLOATS // (rows_each * width)))


def _tile(
    x: NormDesc, across: bool, chunks: int, all_rows: int, width: int, row_bytes: int
) -> _Tiles:
    heads, own_heads, walk, groups = max(x.heads, 1), 1 if across else x.weight_rows, 1, 1
    if across:
        rows, steps = power_of_two(heads), x.length
    else:
        rows = 1 if x.length <= 1 else max(1, min(launch.TILE_BYTES // row_bytes, 128))
        steps = ceil_div(x.length, rows)
        if own_heads == 1:
            walk = launch.walk_for(all_rows // rows, launch.MAX_WALK)
            groups = ceil_div(heads, walk)
    items = Items.of(x.batch, steps, groups, walk, x.out_head < x.out_seq)
    if chunks:
        rounds = ceil_div(items.total, chunks)
    else:  # across heads, a token's weights take as long to load as it does
        rounds = launch.walk_for(items.total, launch.MAX_WALK) if across else 1
    fraction = 1 / (width * (heads if across else 1))
    programs = ceil_div(items.total, rounds) * own_heads
    return _Tiles(Shape(rows, across), items, Share(programs, own_heads, rounds, fraction))
