"""Copies v, or its gradient, out of or into a fused projection."""

import math
from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.blocks import TILE_BYTES, ceil_div, power_of_two
from pe_kernels.ops.common.triton.interface import Geometry, HeadCopy, itemsize
from pe_kernels.ops.common.triton.launch import Launch, pointer


class _Strides(NamedTuple):
    outer: int
    middle: int
    head: int


class _Sizes(NamedTuple):
    rows: int
    middle: int
    heads: int
    group: int


def plan_copy_heads(x: HeadCopy, g: Geometry) -> Launch:
    strides = (x.in_batch, x.in_seq, x.in_head), (x.out_batch, x.out_seq, x.out_head)
    align = math.gcd(16 // itemsize(g.type), *strides[0], *strides[1])
    aligned = (_Strides(*(each // align for each in own)) for own in strides)
    sizes = _Sizes(x.batch * x.length * x.heads, x.length, x.heads, x.group or x.heads)
    columns = power_of_two(g.width)
    rows = max(1, TILE_BYTES // (columns * itemsize(g.type)))
    arguments = (pointer(x.in_, g.type), pointer(x.out, g.type), *aligned, sizes)
    return Launch(
        copy_heads, ceil_div(sizes.rows, rows), arguments, (rows, columns, g.width, align)
    )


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
