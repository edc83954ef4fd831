"""Chooses tiles for the kernel of ``norm.py``, forward or backward, and launches it."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor
from triton.language import constexpr

from pe_kernels.core.spec import parse
from pe_kernels.ops.common import layouts
from pe_kernels.ops.common.triton import geometry, launch
from pe_kernels.ops.common.triton.geometry import Positions, size, stride
from pe_kernels.ops.common.triton.kernels import KernelConfig, SegmentBlocks, WorkItems
from pe_kernels.ops.common.triton.launch import ceil_div, power_of_two
from pe_kernels.ops.rope.schema import Input, RopeArgs
from pe_kernels.ops.rope.triton.angles import AngleSource
from pe_kernels.ops.rope.triton.norm import ProgramSplit, TileShape, norm_rotate
from pe_kernels.ops.rope.triton.sum_partials import FrequencyPartials, Partials, launch_sum_partials

_THREAD_ELEMENTS = 32  # of each tensor, in a tile that is larger than usual
_MAX_WARPS = 16
_MAX_TOKEN_ELEMENTS = 8192  # that a program holds to share their sines, where it has the choice
# Bounds on the partial sums of a gradient of a weight, or of the frequencies.
_MAX_PARTIAL_FLOATS, _MAX_CHUNKS, _MIN_ROWS_IN_SUM = 2**22, 2048, 8


class NormTensors(NamedTuple):
    """q or k, with all that belongs to it. In backward, either output may be None."""

    input: Input
    out: Tensor | None
    grad: Tensor | None = None
    weight_out: Tensor | None = None
    bias_out: Tensor | None = None
    group: int = 0  # as ``projection.group``


class FrequencyGradient(NamedTuple):
    out: Tensor
    adds: bool  # q has been launched apart


class NormDesc(NamedTuple):
    """q or k, as (batch, seq, head, channels). Without a rotation their lengths may differ."""

    batch: int = 0
    length: int = 0
    heads: int = 0
    group: int = 0
    # All the rest are strides.
    weight_stride: int = 0
    bias_stride: int = 0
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

    def divide_strides(self, align: int) -> "NormDesc":
        return NormDesc(*self[:4], *(each // align for each in self.strides))


class _NormTiling(NamedTuple):
    shape: TileShape
    work_items: WorkItems
    split: ProgramSplit


def launch_norm(
    args: RopeArgs,
    tensors: list[NormTensors],
    source: AngleSource,
    given_out: bool,
    of_frequencies: FrequencyGradient | None = None,
) -> None:
    """For one tensor, or for q and k."""
    tensors = [_with_dense_channels(each) for each in tensors]
    first, spec, across_heads = tensors[0].input.x, parse(args.spec), args.across_heads
    width, position_desc = first.shape[-1], source.positions
    assert position_desc is not None
    axes, pairs = spec.num_axes or 1, spec.dim // 2
    descs = [_describe(each, position_desc) for each in tensors]
    align = math.gcd(16 // first.itemsize, *(each for x in descs for each in x.strides))
    segments = [SegmentBlocks.whole(segment) for segment in spec.segments(width)]
    padded_width = 2 * sum(segment.pairs for segment in segments)
    row_bytes = first.itemsize * power_of_two(padded_width)
    all_rows = sum(x.batch * x.length * x.heads for x in descs)

    pointers: list[Tensor | None] = []
    size_args: list[object] = []
    tilings, sums, frequency_sums = [], [], []
    # The kernel always takes q and k. A missing k has null pointers and an empty descriptor.
    for each, x in zip((*tensors, None)[:2], (*descs, NormDesc())[:2], strict=True):
        if each is None:
            pointers += [None] * 8
            size_args += (x, WorkItems.of(0, 0, 1, 1, False), ProgramSplit(0, 1, 1, 1.0))
            continue
        _, _, _, weight, bias = own = each.input
        has_parameters_by_head = own.goes_by_head(weight) or own.goes_by_head(bias)
        rows_per_chunk = (
            x.heads if across_heads or source.heads > 1 or has_parameters_by_head else 1
        )
        fits = power_of_two(x.heads) * padded_width <= _MAX_TOKEN_ELEMENTS
        rows_are_heads = across_heads or (has_parameters_by_head and fits)
        shape = TileShape(1, rows_are_heads, across_heads, args.center, x.group > 0)
        chunks = 0
        if not (each.weight_out is None and each.bias_out is None and of_frequencies is None):
            floats = width if of_frequencies is None else max(width, axes * pairs)
            chunks = _choose_num_chunks(x, rows_per_chunk, floats)
        tiles = _tile(x, shape, rows_per_chunk, chunks, all_rows, width, row_bytes)
        tilings.append(tiles)
        size_args += (x.divide_strides(align), tiles.work_items, tiles.split)
        chunks = tiles.split.programs // tiles.split.programs_per_chunk
        reads_input = each.grad is None or args.norm or of_frequencies is not None
        pointers += [own.x if reads_input else None, each.out, weight, bias, each.grad]
        for out in (each.weight_out, each.bias_out):
            pointers.append(None)
            if out is not None:
                partials = first.new_empty(chunks * rows_per_chunk, width, dtype=torch.float32)
                sums.append(Partials(partials.view(-1, out.numel()), out))
                pointers[-1] = partials
        if of_frequencies is not None:
            sizes = (chunks, source.heads, rows_per_chunk // source.heads, axes, pairs)
            frequency_sums.append(first.new_empty(sizes, dtype=torch.float32))
        pointers.append(None if of_frequencies is None else frequency_sums[-1])

    shapes = [each.shape for each in tilings]
    tile_elements = padded_width * max(each.rows for each in shapes)
    warps = power_of_two(ceil_div(tile_elements, 32 * _THREAD_ELEMENTS))
    position_args = (
        position_desc.positions,
        position_desc.offsets,
        geometry.freqs(spec, first.device),
        args.offset,
        position_desc.sizes,
    )
    norm_args = (args.eps if args.norm else None, args.weight_offset)
    config = KernelConfig.of(spec, width, position_desc, align, maybe_in_place=given_out)
    launch.launch(
        norm_rotate,
        sum(each.split.programs for each in tilings),
        (*pointers, *position_args, *source.arguments(), *norm_args, *size_args),
        (*(*shapes, None)[:2], tuple(map(constexpr, segments)), source.configure(config, spec.dim)),
        min(_MAX_WARPS, max(warps, 1 if shapes[0].rows_are_heads else launch.WARPS)),
    )
    if of_frequencies is not None:
        launch_sum_partials(sums[:2], FrequencyPartials(frequency_sums, *of_frequencies))
    elif sums:
        launch_sum_partials(sums[:2], None)
    if sums[2:]:
        launch_sum_partials(sums[2:], None)


def _with_dense_channels(each: NormTensors) -> NormTensors:
    x, weight, bias, grad = (
        t if t is None else geometry.with_dense_channels(t)
        for t in (each.input.x, each.input.weight, each.input.bias, each.grad)
    )
    assert x is not None
    return each._replace(input=each.input._replace(x=x, weight=weight, bias=bias), grad=grad)


def _describe(each: NormTensors, position_desc: Positions) -> NormDesc:
    x, seq_dim, batch_dim = each.input.x, position_desc.seq, position_desc.batch
    head = next((dim for dim in range(x.dim() - 1) if dim not in (seq_dim, batch_dim)), None)
    dims = (batch_dim, seq_dim, head)
    strides = [
        0
        if t is None or not each.input.goes_by_head(t)
        else t.stride(0)
        if t.dim() == 2
        else x.shape[-1]
        for t in (each.input.weight, each.input.bias)
    ]
    # Work items are ordered by the output's strides, even if only the weight has an output.
    out = layouts.strides_like(x) if each.out is None else each.out.stride()
    strides += [stride(x, dim) for dim in dims]
    strides += [0 if dim is None or x.shape[dim] == 1 else out[dim] for dim in dims]
    strides += [stride(x if each.grad is None else each.grad, dim) for dim in dims]
    batch, length, heads = (size(x, dim) for dim in dims)
    return NormDesc(batch, length, heads, each.group, *strides)


def _choose_num_chunks(x: NormDesc, rows_per_chunk: int, width: int) -> int:
    """Enough chunks to keep a device busy. Each writes partial sums, in rows of ``width``."""
    useful_chunks = x.batch * x.length * x.heads // (rows_per_chunk * _MIN_ROWS_IN_SUM)
    return max(1, min(useful_chunks, _MAX_CHUNKS, _MAX_PARTIAL_FLOATS // (rows_per_chunk * width)))


def _tile(
    x: NormDesc,
    shape: TileShape,
    rows_per_chunk: int,
    chunks: int,
    all_rows: int,
    width: int,
    row_bytes: int,
) -> _NormTiling:
    heads = x.heads
    programs_per_chunk = 1 if shape.rows_are_heads else rows_per_chunk
    tiles_per_item, head_groups = 1, 1
    if shape.rows_are_heads:
        rows, steps = power_of_two(heads), x.length
    else:
        rows = 1 if x.length <= 1 else max(1, min(launch.TILE_BYTES // row_bytes, 128))
        steps = ceil_div(x.length, rows)
        if programs_per_chunk == 1:
            tiles_per_item = launch.choose_tiles_per_program(
                all_rows // rows, launch.MAX_TILES_PER_PROGRAM
            )
            while x.group % tiles_per_item:  # a program's heads must be evenly spaced
                tiles_per_item -= 1
            head_groups = ceil_div(heads, tiles_per_item)
    work_items = WorkItems.of(x.batch, steps, head_groups, tiles_per_item, x.out_head < x.out_seq)
    if chunks:
        rounds = ceil_div(work_items.total, chunks)
    elif shape.rows_are_heads:  # the weights take as long to load as a token does, so reuse them
        rounds = launch.choose_tiles_per_program(work_items.total, launch.MAX_TILES_PER_PROGRAM)
    else:
        rounds = 1
    inv_count = 1 / (width * (heads if shape.across_heads else 1))
    programs = ceil_div(work_items.total, rounds) * programs_per_chunk
    return _NormTiling(
        dataclasses.replace(shape, rows=rows),
        work_items,
        ProgramSplit(programs, programs_per_chunk, rounds, inv_count),
    )
