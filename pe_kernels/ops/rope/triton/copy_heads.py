"""Copies v, or its gradient, out of or into a fused projection."""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from pe_kernels.ops.common.triton import geometry, kernels, launch
from pe_kernels.ops.common.triton.geometry import stride


class _Strides(NamedTuple):
    outer: int
    middle: int
    head: int


class _Sizes(NamedTuple):
    rows: int
    middle: int
    heads: int
    group: int


def launch_copy_heads(x: Tensor | None, out: Tensor, group: int) -> None:
    """None stands for zeros. With a ``group``, the heads of ``out`` lie in groups of that size."""
    if out.numel() == 0:
        return
    x = None if x is None else geometry.with_dense_channels(x)
    strides = [[0 if t is None else stride(t, dim) for dim in range(3)] for t in (x, out)]
    align = math.gcd(16 // out.itemsize, *strides[0], *strides[1])
    _, middle, heads, width = out.shape
    sizes = _Sizes(out.numel() // width, middle, heads, group or heads)
    columns = launch.power_of_two(width)
    rows = max(1, launch.TILE_BYTES // (columns * out.itemsize))
    aligned = (_Strides(*(each // align for each in own)) for own in strides)
    programs = launch.ceil_div(sizes.rows, rows)
    launch.launch(copy_heads, programs, (x, out, *aligned, sizes), (rows, columns, width, align))


@kernels.kernel
def copy_heads(
    x: tl.tensor, out: tl.tensor, in_strides: tl.tuple, out_strides: tl.tuple, sizes: tl.tuple,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = row // sizes.heads, row % sizes.heads
    outer, middle = token // sizes.middle, token % sizes.middle
    channel = tl.arange(0, COLUMNS)[None, :]
    mask = (row < sizes.rows) & (channel < WIDTH)
    if x is None:
        values = tl.zeros((ROWS, COLUMNS), out.dtype.element_ty)
    else:
        at = outer * in_strides.outer + middle * in_strides.middle + head * in_strides.head
        values = tl.load(x + at * ALIGN + channel, mask)
    stored = head + head // sizes.group * 2  # a key and a value follow each group
    to = outer * out_strides.outer + middle * out_strides.middle + stored * out_strides.head
    tl.store(out + to * ALIGN + channel, values, mask)
