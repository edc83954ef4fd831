"""Launches the backward of ``norm.py``, and then adds up the partial sums of both weights."""

from collections.abc import Callable
from typing import NamedTuple

import triton.language as tl

from pe_kernels.backends.triton import common
from pe_kernels.backends.triton.launch import Variants, ceil_div
from pe_kernels.backends.triton.norm_rotate import Side, Tiler
from pe_kernels.core.interface import NormGradientBuffers, NormOperand, NormOptions, NormSizes

_ENTRIES, _ROWS = 8, 256  # of a tile


class _Sums(NamedTuple):
    """The partial sums of one weight."""

    programs: int
    entries: int
    rows: int


def launcher(
    options: NormOptions, ptx: bool
) -> Callable[[NormSizes], Callable[[NormGradientBuffers], None]]:
    tiler, variants = Tiler(options, ptx), Variants(sum_weights, ptx)

    def sums_of(x: NormOperand, side: Side) -> _Sums:
        entries = x.weight_rows * options.rows.width if x.partial_rows else 0
        rows = side.share.programs * (x.heads if options.across_heads else 1) // x.weight_rows
        return _Sums(ceil_div(entries, _ENTRIES), entries, rows)

    def for_sizes(sizes: NormSizes) -> Callable[[NormGradientBuffers], None]:
        sides, run = tiler.tile(sizes)
        q_sums, k_sums = map(sums_of, (sizes.q, sizes.k), sides)
        programs = q_sums.programs + k_sums.programs
        finish = variants.launch(programs, (_ENTRIES, _ROWS))

        def launch(io: NormGradientBuffers) -> None:
            q = (io.q, io.q_out, io.q_weight, io.q_grad, io.q_partials)
            run(io, (*q, io.k, io.k_out, io.k_weight, io.k_grad, io.k_partials))
            if programs:
                rows = (io.q_partials, io.q_weight_out, io.k_partials, io.k_weight_out)
                finish(rows, q_sums, k_sums)

        return launch

    return for_sizes


@common.jit
def _sum(
    program: tl.tensor, partials: tl.tensor, out: tl.tensor, sums: tl.tuple,
    ENTRIES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    entry = program.to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)[None, :]
    total, inside = tl.zeros((ROWS, ENTRIES), tl.float32), entry < sums.entries
    for first in range(0, sums.rows.to(tl.int32), ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        total += tl.load(partials + row * sums.entries + entry, inside & (row < sums.rows), 0)
    tl.store(out + entry, tl.sum(total, 0, keep_dims=True).to(out.dtype.element_ty), inside)


@common.kernel
def sum_weights(
    q_partials: tl.tensor, q_out: tl.tensor, k_partials: tl.tensor, k_out: tl.tensor,
    q_sums: tl.tuple, k_sums: tl.tuple, ENTRIES: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    if program < q_sums.programs:
        if q_out is not None:
            _sum(program, q_partials, q_out, q_sums, ENTRIES, ROWS)
    elif k_out is not None:
        _sum(program - q_sums.programs, k_partials, k_out, k_sums, ENTRIES, ROWS)
