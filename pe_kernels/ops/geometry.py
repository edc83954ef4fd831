"""Describes tensors of any rank to kernels, which know only (batch, seq, head, channels)."""

import array
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pe_kernels.backends.constants import NO_CONSTANTS, Constants, resident
from pe_kernels.core import angles, layouts
from pe_kernels.core.interface import Field, Kind, Operand, RowOptions, TokenSizes, Type
from pe_kernels.core.layouts import Layout
from pe_kernels.core.spec import Spec
from pe_kernels.ops.tokens import Tokens

# A dim's stride in the output, its stride in the input, and its size.
Dim = tuple[int, int, int]
UNIT: Dim = (0, 0, 1)
NO_OPERAND = Operand()


def type_of(x: Tensor | torch.dtype | None) -> Type:
    if x is None:
        return Type.ABSENT
    return Type[str(x.dtype if isinstance(x, Tensor) else x).removeprefix("torch.").upper()]


def row_options(
    spec: Spec, x: Tensor, positions: Tensor | None, offsets: Tensor | None, inverse: bool
) -> RowOptions:
    runs = tuple(spec.runs(x.shape[-1])) if spec.kind == "rotary" else ()
    return RowOptions(
        kind=Kind[spec.kind.upper()],
        type=type_of(x),
        width=x.shape[-1],
        position_type=type_of(positions),
        offset_type=type_of(offsets),
        axes=spec.num_axes or 1,
        slots=_slot_count(spec),
        unit_gain=all(b.gain == 1 and 2 * len(b.ladder) >= b.dim for b in spec.blocks),
        inverse=inverse,
        run_count=len(runs),
        runs=runs,
    )


def waves(spec: Spec, device: torch.device) -> Constants:
    return resident(_wave_table, device, spec) if spec.blocks else NO_CONSTANTS


def token_sizes(tokens: Tokens) -> tuple[TokenSizes, int, int | None] | None:
    """With the dims that kernels take for seq and, if positions vary along another, for batch.

    None where they vary along more dims than that.
    """
    shape, seq, positions, offsets, _, axes = tokens
    if positions is None and offsets is None:
        return TokenSizes(shape[seq], int(shape[seq] > 1)), seq, None
    # For each dim along which either varies, the strides of positions and of offsets.
    varying, along_axes = {seq: (0, 0)}, 0
    if positions is not None:
        sizes, strides = positions.shape, positions.stride()
        for n, dim in enumerate(tokens.position_dims()):
            if sizes[n] > 1 and strides[n] != 0:
                varying[dim] = (strides[n], 0)
        along_axes = 0 if axes is None else strides[-1]
    if offsets is not None and offsets.numel() > 1 and (stride := offsets.stride(0)) != 0:
        varying[tokens.batch] = (varying.get(tokens.batch, (0, 0))[0], stride)
    counting = int(positions is None and shape[seq] > 1)
    along_seq = varying.pop(seq)
    batch, along_batch = varying.popitem() if varying else (None, (0, 0))
    if varying:
        return None
    if shape[seq] == 1 and batch is not None:  # decoding: the batch is the only run of positions
        seq, along_seq, batch, along_batch = batch, along_batch, None, (0, 0)
    (position_batch, offset_batch), (position_seq, offset_seq) = along_batch, along_seq
    found = TokenSizes(
        shape[seq], counting, position_batch, position_seq, along_axes, offset_batch, offset_seq
    )
    return found, seq, batch


def operand(source: Tensor, layout: Layout, seq: int, batch: int | None) -> Operand | None:
    """Dims that share positions become heads.

    None where too many of them cannot be merged, or where the channels are not dense.
    """
    shape, out, _ = layout
    if 0 in shape:
        return NO_OPERAND
    strides, dims = source.stride(), []
    if len(strides) == len(shape) and strides[-1] != 1 and shape[-1] != 1:  # ids have no channels
        return None
    for dim in range(len(shape) - 1):
        if dim != seq and dim != batch and shape[dim] != 1:
            dims.append((out[dim], strides[dim], shape[dim]))
    if len(dims) > 1:
        dims = merged(dims)
    out_head, in_head, heads = dims.pop() if dims else UNIT
    if batch is not None:
        dims.append((out[batch], strides[batch], shape[batch]))
    out_batch, in_batch, rows = dims.pop() if dims else UNIT
    if dims:
        return None
    out_seq, in_seq = (out[seq], strides[seq]) if shape[seq] > 1 else (0, 0)
    return Operand(rows, heads, in_batch, in_seq, in_head, out_batch, out_seq, out_head)


def merged(dims: Sequence[Dim]) -> list[Dim]:
    """As few dims as step through the same elements, in the output's order."""
    result: list[Dim] = []
    for out, source, size in sorted(dims, reverse=True):
        if result and result[-1][:2] == (size * out, size * source):
            size *= result.pop()[2]
        result.append((out, source, size))
    return result


def has_dense_channels(x: Tensor | None) -> bool:
    return x is None or x.stride()[-1] == 1 or x.shape[-1] == 1


def with_dense_channels(x: Tensor) -> Tensor:
    """Copies only if it must, keeps the memory order, and leaves broadcast dims broadcast."""
    if has_dense_channels(x):
        return x
    distinct = x[tuple(slice(1 if stride == 0 else None) for stride in x.stride()[:-1])]
    layout = layouts.dense(tuple(distinct.shape), layouts.memory_order(x), x.dtype)
    return layouts.empty(x, layout).copy_(distinct).expand(x.shape)


def is_narrow(index: Tensor | None) -> bool:
    """Kernels read positions and offsets of 32 and 64 bits."""
    return index is not None and index.element_size() < 4


def widened(index: Tensor | None) -> Tensor | None:
    if index is None or not is_narrow(index):
        return index
    return index.float() if index.is_floating_point() else index.int()


def is_readable(call: Any, names: Sequence[str]) -> bool:
    """Whether the tensors of these names have dense channels, and the indices are wide enough."""
    if is_narrow(call.positions) or is_narrow(call.offsets):
        return False
    return all(has_dense_channels(getattr(call, name)) for name in names)


def readable(call: Any, names: Sequence[str]) -> Any:
    given = {name: x for name in names if (x := getattr(call, name)) is not None}
    return call._replace(
        **{name: with_dense_channels(x) for name, x in given.items()},
        positions=widened(call.positions),
        offsets=widened(call.offsets),
    )


def _slot_count(spec: Spec) -> int:
    """The wave table's row length: whole vectors, on any instruction set."""
    count = spec.dim // 2 if spec.kind == "rotary" else spec.dim
    return -(-count // 16) * 16


def _wave_table(device: torch.device, spec: Spec) -> tuple[Tensor]:
    steps, phases, rates, gains, axes = spec.waves()
    rows: dict[Field, array.array[int] | array.array[float]] = {
        Field.STEP_LOW: array.array("i", [angles.signed(step, 32) for step in steps]),
        Field.STEP_HIGH: array.array("i", [step >> 32 for step in steps]),
        Field.PHASE: array.array("i", [phase >> 32 for phase in phases]),
        Field.GAIN: array.array("f", gains),
        Field.RATE: array.array("f", [rate / math.tau for rate in rates]),
        Field.AXIS: array.array("i", axes),
    }
    padding = bytes(4 * (_slot_count(spec) - len(steps)))
    data = b"".join(rows[field].tobytes() + padding for field in sorted(Field))
    return (torch.frombuffer(bytearray(data), dtype=torch.int32).to(device, copy=True),)
