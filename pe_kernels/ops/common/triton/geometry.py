"""Describes tensors of up to four dims to the kernels, as ``csrc/torch/tokens.cpp`` does."""

import array
import math
from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.core import angles
from pe_kernels.core.spec import NONE, Spec
from pe_kernels.ops.common import constants, layouts
from pe_kernels.ops.common.tokens import PositionArgs, Tokens


class TokenSizes(NamedTuple):
    """The length, and the strides of positions and offsets over (batch, seq, axis)."""

    length: int
    position_batch: int
    position_seq: int
    position_axis: int
    offset_batch: int
    offset_seq: int


class Positions(NamedTuple):
    """The tokens' positions, in the form that the kernels read.

    The kernels treat the dim ``seq`` as the sequence. ``batch`` is a second dim along which the
    position varies, or None. Along all other dims the position is constant.
    """

    positions: Tensor | None
    offsets: Tensor | None
    sizes: TokenSizes
    counting: bool  # the index along the sequence is the position
    seq: int
    batch: int | None

    @staticmethod
    def of(tokens: Tokens, args: PositionArgs, table_by_batch: bool = False) -> "Positions":
        """``table_by_batch`` says that a table of cosines and sines varies along the batch."""
        positions = _widened(args.positions)
        offsets = None if args.spec == NONE else _widened(args.offsets)
        dim_strides, axis_stride = {}, 0
        if positions is not None:
            dim_strides = {
                dim: stride(positions, n) for n, dim in enumerate(tokens.position_dims())
            }
            axis_stride = 0 if tokens.axes is None else positions.stride(-1)
        seq_stride, batch_stride = dim_strides.get(tokens.seq, 0), dim_strides.get(tokens.batch, 0)
        offset_stride = 0 if offsets is None or offsets.numel() == 1 else offsets.stride(0)
        length = tokens.shape[tokens.seq]
        varies_by_batch = batch_stride or offset_stride or table_by_batch
        if varies_by_batch and length == 1:  # in decoding, the batch serves as the sequence
            sizes = TokenSizes(
                tokens.shape[tokens.batch], 0, batch_stride, axis_stride, 0, offset_stride
            )
            return Positions(positions, offsets, sizes, False, tokens.batch, None)
        sizes = TokenSizes(length, batch_stride, seq_stride, axis_stride, offset_stride, 0)
        counting = positions is None and length > 1
        batch = tokens.batch if varies_by_batch else None
        return Positions(positions, offsets, sizes, counting, tokens.seq, batch)


class TensorDesc(NamedTuple):
    """An input and its output, as (batch, seq, head, channels). All heads share a position.

    With ids, the ``in_`` strides step through the ids. A batch of 0 stands for no tensor.
    """

    batch: int = 0
    heads: int = 0
    in_batch: int = 0
    in_seq: int = 0
    in_head: int = 0
    out_batch: int = 0
    out_seq: int = 0
    out_head: int = 0

    @staticmethod
    def of(x: Tensor, out: Tensor, position_desc: Positions) -> "TensorDesc":
        position_dims = (position_desc.seq, position_desc.batch)
        shared = [d for d in range(out.dim() - 1) if d not in position_dims and size(out, d) > 1]
        shared.sort(key=out.stride)  # the innermost in the output serves as the heads
        head = shared[0] if shared else None
        batch = shared[1] if len(shared) == 2 else position_desc.batch
        rows, heads = size(out, batch), size(out, head)
        if len(shared) == 2 and all(stride(t, batch) == heads * stride(t, head) for t in (x, out)):
            rows, heads, batch = 1, rows * heads, None  # merge the two dims
        strides = [stride(t, dim) for t in (x, out) for dim in (batch, position_desc.seq, head)]
        return TensorDesc(rows, heads, *strides)


def size(x: Tensor, dim: int | None) -> int:
    return 1 if dim is None else x.shape[dim]


def stride(x: Tensor, dim: int | None) -> int:
    return 0 if dim is None or x.shape[dim] == 1 else x.stride(dim)


def with_dense_channels(x: Tensor) -> Tensor:
    """Copies only if it must, keeps the memory order, and leaves broadcast dims broadcast."""
    if layouts.has_dense_channels(x):
        return x
    distinct = x[tuple(slice(1 if each == 0 else None) for each in x.stride()[:-1])]
    strides = layouts.dense_strides(distinct.shape, layouts.memory_order(x))
    return x.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(x.shape)


def _widened(index: Tensor | None) -> Tensor | None:
    """Kernels read positions and offsets of 32 and 64 bits."""
    if index is None or index.itemsize >= 4:
        return index
    return index.float() if index.is_floating_point() else index.int()


def num_freqs(spec: Spec) -> int:
    """The length of a row of the frequency table, padded so that each row is aligned."""
    count = spec.dim // 2 if spec.kind == "rotary" else spec.dim
    return -(-count // 16) * 16


def freqs(spec: Spec, device: torch.device) -> Tensor | None:
    """The frequency table, with the rows that ``csrc/interface.h`` lists."""
    return constants.on_device(_freqs, device, spec)[0] if spec.blocks and not spec.source else None


def _freqs(device: torch.device, spec: Spec) -> tuple[Tensor]:
    increments, phases, rates, gains, axes = spec.frequency_table()
    rows = (
        array.array("i", [angles.signed(each, 32) for each in increments]),
        array.array("i", [each >> 32 for each in increments]),
        array.array("i", [phase >> 32 for phase in phases]),
        array.array("f", gains),
        array.array("f", [rate / math.tau for rate in rates]),
        array.array("i", axes),
    )
    data = b"".join(row.tobytes().ljust(4 * num_freqs(spec), b"\0") for row in rows)
    return (torch.frombuffer(bytearray(data), dtype=torch.int32).to(device, copy=True),)
