"""Chooses tiles for the kernel of ``norm.py``, forward or backward, and launches it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from triton.language import constexpr

from pe_kernels.backends.triton import launch
from pe_kernels.backends.triton.common import Items, RunBlocks, Variant
from pe_kernels.backends.triton.launch import Variants, ceil_div, element_size, power_of_two
from pe_kernels.backends.triton.norm import Shape, Share, norm_rotate
from pe_kernels.core.interface import NormBuffers, NormOperand, NormOptions, NormSizes

_THREAD_ELEMENTS = 32  # of each tensor, in a tile that is larger than usual
_MAX_WARPS = 16


class Side(NamedTuple):
    shape: Shape
    items: Items
    share: Share


class Tiler:
    def __init__(self, options: NormOptions, ptx: bool) -> None:
        self._options, self._ptx, self._variants = options, ptx, Variants(norm_rotate, ptx)
        self._size, runs = (
            element_size(options.rows.type),
            list(map(RunBlocks.whole, options.rows.runs)),
        )
        self._runs, self._padded = tuple(map(constexpr, runs)), 2 * sum(run.pairs for run in runs)

    def tile(self, sizes: NormSizes) -> tuple[list[Side], Callable[[Any, tuple[Any, ...]], None]]:
        """Each side's tiling, and a function of the buffers and of the kernel's rows."""
        options, (tokens, *operands) = self._options, sizes
        strides = [each for x in operands for each in _strides(x).values()]
        align = math.gcd(16 // self._size, *strides)
        rows = sum(x.batch * x.length * x.heads for x in operands)
        q, k = sides = [self._side(x, rows) for x in operands]
        q_operand, k_operand = (
            x._replace(**{name: each // align for name, each in _strides(x).items()})
            for x in operands
        )
        elements = self._padded * max(q.shape.rows, k.shape.rows)
        warps = power_of_two(ceil_div(elements, 32 * _THREAD_ELEMENTS))
        warps = min(_MAX_WARPS, max(warps, 1 if options.across_heads else launch.WARPS))
        variant = Variant.of(options.rows, self._ptx, 0, align, bool(tokens.counting))
        programs, constants = q.share.programs + k.share.programs, (self._runs, variant)
        run = self._variants.launch(programs, (q.shape, k.shape, *constants), warps)
        fixed = (tokens, options.eps, options.weight_offset)
        fixed += (q_operand, q.items, q.share, k_operand, k.items, k.share)  # type: ignore[assignment]
        return sides, lambda io, rows: run(
            rows, io.positions, io.offsets, io.waves, io.offset, *fixed
        )

    def _side(self, x: NormOperand, all_rows: int) -> Side:
        across, heads = bool(self._options.across_heads), max(x.heads, 1)
        own_heads, walk, groups = 1 if across else x.weight_rows, 1, 1
        if across:
            rows, steps = power_of_two(heads), x.length
        else:
            rows = launch.TILE_BYTES // (self._size * power_of_two(self._padded))
            rows = 1 if x.length <= 1 else max(1, min(rows, 128))
            steps = ceil_div(x.length, rows)
            if own_heads == 1:
                walk = launch.walk_for(all_rows // rows, launch.MAX_WALK)
                groups = ceil_div(heads, walk)
        items = Items.of(x.batch, steps, groups, walk, x.out_head < x.out_seq)
        if x.partial_rows:  # a chunk's sums take a row of scratch, or one for each head
            rounds = ceil_div(items.total, x.partial_rows // (heads if across else own_heads))
        else:  # across heads, a token's weights take as long to load as it does
            rounds = launch.walk_for(items.total, launch.MAX_WALK) if across else 1
        fraction = 1 / (self._options.rows.width * (heads if across else 1))
        programs = ceil_div(items.total, rounds) * own_heads
        return Side(Shape(rows, across), items, Share(programs, own_heads, rounds, fraction))


def _strides(x: NormOperand) -> dict[str, int]:
    ends = ("_batch", "_seq", "_head", "_stride")
    return {name: each for name, each in zip(x._fields, x, strict=True) if name.endswith(ends)}


def launcher(
    options: NormOptions, ptx: bool
) -> Callable[[NormSizes], Callable[[NormBuffers], None]]:
    tiler = Tiler(options, ptx)

    def for_sizes(sizes: NormSizes) -> Callable[[NormBuffers], None]:
        _, run = tiler.tile(sizes)
        return lambda io: run(
            io, (io.q, io.q_out, io.q_weight, None, None, io.k, io.k_out, io.k_weight, None, None)
        )

    return for_sizes
