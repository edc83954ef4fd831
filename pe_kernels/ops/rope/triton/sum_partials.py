"""Adds up the partial sums of the weights' and the frequencies' gradients, in a fixed order."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.blocks import ceil_div
from pe_kernels.ops.common.triton.interface import FLOAT32, Norm
from pe_kernels.ops.common.triton.launch import Launch, Slot, pointer

_ENTRIES, _ROWS = 8, 256  # of a tile


class _FrequencySums(NamedTuple):
    axes: int = 0
    heads: int = 0
    pairs: int = 0
    adds: int = 0
    q_chunks: int = 0
    q_group: int = 0
    k_chunks: int = 0
    k_group: int = 0


class _Sums(NamedTuple):
    programs: int = 0
    entries: int = 0
    rows: int = 0


class _Parameter(NamedTuple):
    """A weight or a bias whose gradient is wanted."""

    partials: Slot | None = None
    out: Slot | None = None
    sums: _Sums = _Sums()


def plan_sum_partials(a: Norm, chunks: Sequence[int]) -> Iterator[Launch]:
    """``chunks`` are those that q and k fill. A launch sums two parameters and the frequencies."""
    parameters = []
    for x, count in zip(a.tensors, chunks, strict=True):
        for each in (x.weight, x.bias):
            if each.grad is not None:
                entries, rows = each.rows * a.g.width, count * x.rows_per_chunk // each.rows
                sums = _Sums(ceil_div(entries, _ENTRIES), entries, rows)
                partials, out = pointer(each.partials, FLOAT32), pointer(each.grad, each.type)
                parameters.append(_Parameter(partials, out, sums))
    if a.freq_grad is not None:
        (q, k), angles = a.tensors, a.g.angles
        frequency_sums = _FrequencySums(
            axes=a.g.axes,
            heads=angles.heads,
            pairs=angles.pairs,
            adds=int(a.adds_to_freq_grad),
            q_chunks=chunks[0],
            q_group=q.rows_per_chunk // angles.heads,
            k_chunks=chunks[1],
            k_group=k.rows_per_chunk // angles.heads,
        )
        pointers = [pointer(x, FLOAT32) for x in (q.freq_partials, k.freq_partials, a.freq_grad)]
        yield _launch(parameters[:2], pointers, frequency_sums)
        del parameters[:2]
    for first in range(0, len(parameters), 2):
        yield _launch(parameters[first : first + 2], [None] * 3, _FrequencySums())


def _launch(
    parameters: list[_Parameter], of_frequencies: Sequence[Slot | None], sums: _FrequencySums
) -> Launch:
    one, other, *_ = *parameters, _Parameter(), _Parameter()
    programs = one.sums.programs + other.sums.programs
    programs += ceil_div(sums.axes * sums.heads * sums.pairs, _ENTRIES)
    pointers = (one.partials, one.out, other.partials, other.out, *of_frequencies)
    return Launch(
        sum_partials, programs, (*pointers, one.sums, other.sums, sums), (_ENTRIES, _ROWS)
    )


@kernels.jit
def _add_rows(
    total: tl.tensor, first_row: tl.tensor, entry_mask: tl.tensor, rows: tl.tensor,
    stride: tl.tensor,
) -> tl.tensor:  # fmt: skip
    for first in range(0, rows.to(tl.int32), total.shape[0]):
        row = first + tl.arange(0, total.shape[0])[:, None].to(tl.int64)
        total += tl.load(first_row + row * stride, entry_mask & (row < rows), 0)
    return total


@kernels.jit
def _sum_weight(
    program: tl.tensor, partials: tl.tensor, out: tl.tensor, sums: tl.tuple,
    ENTRIES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    entry = program.to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)[None, :]
    total, entry_mask = tl.zeros((ROWS, ENTRIES), tl.float32), entry < sums.entries
    total = _add_rows(total, partials + entry, entry_mask, sums.rows, sums.entries)
    tl.store(out + entry, tl.sum(total, 0, keep_dims=True).to(out.dtype.element_ty), entry_mask)


@kernels.jit
def _add_groups(
    total: tl.tensor, partials: tl.tensor, place: tl.tuple, chunks: tl.tensor, group: tl.tensor,
    sums: tl.tuple,
) -> tl.tensor:  # fmt: skip
    head, within = place
    size = sums.axes * sums.pairs
    for member in range(group.to(tl.int32)):
        first_row = partials + (head * group + member) * size + within
        total = _add_rows(total, first_row, head < sums.heads, chunks, sums.heads * group * size)
    return total


@kernels.jit
def _sum_frequencies(
    program: tl.tensor, of_q: tl.tensor, of_k: tl.tensor, out: tl.tensor, sums: tl.tuple,
    ENTRIES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    entry = program.to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)[None, :]
    head, within = entry // (sums.axes * sums.pairs), entry % (sums.axes * sums.pairs)
    total = tl.zeros((ROWS, ENTRIES), tl.float32)
    total = _add_groups(total, of_q, (head, within), sums.q_chunks, sums.q_group, sums)
    if of_k is not None:
        total = _add_groups(total, of_k, (head, within), sums.k_chunks, sums.k_group, sums)
    own = out + (within // sums.pairs * sums.heads + head) * sums.pairs + within % sums.pairs
    before = tl.load(own, head < sums.heads * sums.adds, 0)
    tl.store(own, before + tl.sum(total, 0, keep_dims=True), head < sums.heads)


@kernels.kernel
def sum_partials(
    partials: tl.tensor, out: tl.tensor, other_partials: tl.tensor, other_out: tl.tensor,
    of_q: tl.tensor, of_k: tl.tensor, frequencies_out: tl.tensor,
    sums: tl.tuple, other_sums: tl.tuple, frequency_sums: tl.tuple,
    ENTRIES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program, of_weights = tl.program_id(0), sums.programs + other_sums.programs
    if program < sums.programs:
        if out is not None:
            _sum_weight(program, partials, out, sums, ENTRIES, ROWS)
    elif program < of_weights:
        if other_out is not None:
            own = program - sums.programs
            _sum_weight(own, other_partials, other_out, other_sums, ENTRIES, ROWS)
    elif frequencies_out is not None:
        _sum_frequencies(
            program - of_weights, of_q, of_k, frequencies_out, frequency_sums, ENTRIES, ROWS
        )
