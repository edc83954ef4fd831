"""The weight gradient, from tokens sorted by id. No atomics: every sum has a fixed order.

The first kernel gives every program an equal chunk of tokens, however skewed the ids are. It
writes the row of each id that lies within the chunk, and a partial sum for one that crosses its
edge. The second writes the remaining rows: zeros, or the sum of an id's partial sums.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import triton.language as tl

from pe_kernels.backends.triton import common
from pe_kernels.backends.triton.launch import (
    BLOCK_BYTES,
    Variants,
    block_for,
    ceil_div,
    element_size,
)
from pe_kernels.core.interface import SortedBuffers, SortedSizes, SumOptions

IN_FLIGHT = tl.constexpr(4)  # rows loaded before the first is needed


class _Rows(NamedTuple):
    total: int
    skipped_id: int


def launcher(
    options: SumOptions, ptx: bool
) -> Callable[[SortedSizes], Callable[[SortedBuffers], None]]:
    size, rows = element_size(options.type), _Rows(options.rows, options.skipped_id)
    block = block_for(options.width, BLOCK_BYTES // size)
    blocks, warps = ceil_div(options.width, block), max(1, block * size // 512)
    finish = Variants(finish_rows, ptx).launch(rows.total * blocks, (options.width, block), warps)
    variants = Variants(sum_chunks, ptx)

    def for_sizes(sizes: SortedSizes) -> Callable[[SortedBuffers], None]:
        align = math.gcd(16 // size, sizes.chunks.stride)
        chunks = sizes.chunks._replace(stride=sizes.chunks.stride // align)
        programs = ceil_div(chunks.tokens, 1 << chunks.shift) * blocks
        start = variants.launch(programs, (options.width, block, align), warps)

        def launch(io: SortedBuffers) -> None:
            start((io.out, io.partials, io.grad), io.ids, io.order, rows, chunks, io.scale)
            finish((io.out, io.partials), io.starts, rows, chunks, io.scale)

        return launch

    return for_sizes


@common.jit
def _place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    c = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // BLOCKS).to(tl.int64), c, c < WIDTH


@common.kernel
def sum_chunks(
    out: tl.tensor, partials: tl.tensor, grad: tl.tensor, ids: tl.tensor, order: tl.tensor,
    rows: tl.tuple, chunks: tl.tuple, scale: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    chunk, c, inside = _place(WIDTH, BLOCK)
    at = chunk << chunks.shift
    end = tl.minimum((chunk + 1) << chunks.shift, chunks.tokens)
    token = tl.load(ids + at)
    continued = tl.load(ids + at - 1, at > 0, -1) == token
    not_continued = tl.zeros_like(continued)  # False would change the loop variable's type
    total = tl.zeros((BLOCK,), tl.float32)
    while at < end:
        loaded, after = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
        for n in tl.static_range(IN_FLIGHT):
            row = tl.load(order + at + n, at + n < end, 0)
            loaded += (tl.load(grad + row * chunks.stride * ALIGN + c, inside),)
            after += (tl.load(ids + at + n + 1, at + n + 1 < chunks.tokens, -1),)
        for n in tl.static_range(IN_FLIGHT):
            total += loaded[n].to(tl.float32)
            if (at + n < end) & ((after[n] != token) | (at + n + 1 == end)):
                if continued | (after[n] == token):
                    slot = 2 * chunk + tl.where(continued, 0, 1)
                    tl.store(partials + slot * WIDTH + c, total, inside)
                elif (token >= 0) & (token < rows.total) & (token != rows.skipped_id):
                    result = (total * scale).to(out.dtype.element_ty)
                    tl.store(out + token.to(tl.int64) * WIDTH + c, result, inside)
                total = tl.zeros((BLOCK,), tl.float32)
                token, continued = after[n], not_continued
        at += IN_FLIGHT


@common.kernel
def finish_rows(
    out: tl.tensor, partials: tl.tensor, starts: tl.tensor,
    rows: tl.tuple, chunks: tl.tuple, scale: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, c, inside = _place(WIDTH, BLOCK)
    begin, end = tl.load(starts + row), tl.load(starts + row + 1)
    chunk, last = begin >> chunks.shift, (end - 1) >> chunks.shift
    if (begin == end) | (row == rows.skipped_id):
        tl.store(out + row * WIDTH + c, tl.zeros((BLOCK,), out.dtype.element_ty), inside)
    elif chunk < last:
        total = tl.load(partials + (2 * chunk + 1) * WIDTH + c, inside)
        while chunk < last:
            for n in tl.static_range(1, IN_FLIGHT + 1):
                wanted = chunk + n <= tl.where(inside, last, -1)
                total += tl.load(partials + 2 * (chunk + n) * WIDTH + c, wanted, 0)
            chunk += IN_FLIGHT
        tl.store(out + row * WIDTH + c, (total * scale).to(out.dtype.element_ty), inside)
    # A bad id sorts before the first row or after the last.
    good = ((row != 0) | (begin == 0)) & ((row + 1 != rows.total) | (end == chunks.tokens))
    tl.device_assert(good, "ids must be rows of the weight")
