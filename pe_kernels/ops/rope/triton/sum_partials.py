"""Adds up the partial sums of both weights' gradients, in one launch and a fixed order."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.launch import ceil_div, launch

_ENTRIES, _ROWS = 8, 256  # of a tile


class Partials(NamedTuple):
    sums: Tensor  # a row for each chunk of tokens
    out: Tensor


class _Sums(NamedTuple):
    programs: int = 0
    entries: int = 0
    rows: int = 0


def launch_sum_weights(first: Partials, second: Partials | None = None) -> None:
    one, other = _sums(first), _Sums() if second is None else _sums(second)
    arguments = (*first, *(second or (None, None)), one, other)
    launch(sum_weights, one.programs + other.programs, arguments, (_ENTRIES, _ROWS))


def _sums(partials: Partials) -> _Sums:
    rows, entries = partials.sums.shape
    return _Sums(ceil_div(entries, _ENTRIES), entries, rows)


@kernels.jit
def _sum(
    program: tl.tensor, partials: tl.tensor, out: tl.tensor, sums: tl.tuple,
    ENTRIES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    entry = program.to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)[None, :]
    total, entry_mask = tl.zeros((ROWS, ENTRIES), tl.float32), entry < sums.entries
    for first in range(0, sums.rows.to(tl.int32), ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        total += tl.load(partials + row * sums.entries + entry, entry_mask & (row < sums.rows), 0)
    tl.store(out + entry, tl.sum(total, 0, keep_dims=True).to(out.dtype.element_ty), entry_mask)


@kernels.kernel
def sum_weights(
    partials: tl.tensor, out: tl.tensor, other_partials: tl.tensor, other_out: tl.tensor,
    sums: tl.tuple, other_sums: tl.tuple, ENTRIES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if program < sums.programs:
        _sum(program, partials, out, sums, ENTRIES, ROWS)
    elif other_out is not None:
        _sum(program - sums.programs, other_partials, other_out, other_sums, ENTRIES, ROWS)
