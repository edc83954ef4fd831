"""Adds up the partial sums of the weights' and the frequencies' gradients, in a fixed order."""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.launch import ceil_div, launch

_ENTRIES, _ROWS = 8, 256  # of a tile


class Partials(NamedTuple):
    sums: Tensor  # a row for each chunk of tokens
    out: Tensor


class FrequencyPartials(NamedTuple):
    sums: list[Tensor]  # of q and of k, as (chunks, heads, group, axes, pairs)
    out: Tensor
    adds: bool  # to what ``out`` holds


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


def launch_sum_partials(weights: list[Partials], frequencies: FrequencyPartials | None) -> None:
    """In one launch."""
    padded = [*weights, None, None][:2]
    sums = [_Sums() if each is None else _sums(each) for each in padded]
    pointers = [x for each in padded for x in each or (None, None)]
    programs, own = sum(each.programs for each in sums), _FrequencySums()
    if frequencies is None:
        pointers += [None] * 3
    else:
        _, heads, _, axes, pairs = frequencies.sums[0].shape
        counts = [count for each in frequencies.sums for count in (each.shape[0], each.shape[2])]
        own = _FrequencySums(axes, heads, pairs, int(frequencies.adds), *counts)
        pointers += [*[*frequencies.sums, None][:2], frequencies.out]
        programs += ceil_div(frequencies.out.numel(), _ENTRIES)
    launch(sum_partials, programs, (*pointers, *sums, own), (_ENTRIES, _ROWS))


def _sums(partials: Partials) -> _Sums:
    rows, entries = partials.sums.shape
    return _Sums(ceil_div(entries, _ENTRIES), entries, rows)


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
