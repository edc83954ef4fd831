"""The RMS norm and rotation of q and k in one launch, or their gradients.

A program holds whole rows, as a tile for each run. Where each head has its own mean, a tile's rows
are positions, and the program generates their cosines and sines once and walks across heads. Where
heads share a mean, the rows are one token's heads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.kernels import COPY, INTERLEAVED

SMALLEST_SQUARE = tl.constexpr(2.0**-126)  # below it a mean square counts as zero


@dataclass(frozen=True)
class Shape:
    """What one side is compiled for."""

    rows: int  # in a tile
    across_heads: bool


class Share(NamedTuple):
    """A side's programs count through (chunk, own head). A chunk is ``rounds`` items."""

    programs: int
    own_heads: int  # 1, unless each program keeps to one head
    rounds: int
    fraction: float  # of one channel in a mean


@kernels.jit
def _channels(BOXED: tl.constexpr) -> tl.tuple:
    """Those of a run's first tile and which of them exist, and the same for its second."""
    RUN: tl.constexpr = BOXED.value
    if RUN.pairing == INTERLEAVED:  # the first holds it all
        c = tl.arange(0, 2 * RUN.pairs)[None, :]
        found = (RUN.channel + c, c < RUN.width, c, c < 0)
    else:  # a run that is copied may be odd
        HALF: tl.constexpr = (RUN.width + 1) // 2
        c = tl.arange(0, RUN.pairs)[None, :]
        found = (RUN.channel + c, c < HALF, RUN.channel + HALF + c, c < RUN.width - HALF)
    return found


@kernels.jit
def _load(rows: tl.tensor, live: tl.tensor, BOXED: tl.constexpr) -> tl.tuple:
    """The first and the second of each pair of a run, and zeros beyond it."""
    first, has_first, second, has_second = _channels(BOXED)
    PAIRS: tl.constexpr = BOXED.value.pairs
    u = tl.load(rows + first, live & has_first, 0).to(tl.float32)
    if BOXED.value.pairing == INTERLEAVED:
        u, v = tl.split(tl.reshape(u, (u.shape[0], PAIRS, 2)))
    else:
        v = tl.load(rows + second, live & has_second, 0).to(tl.float32)
    return u, v


@kernels.jit
def _store(
    rows: tl.tensor, live: tl.tensor, u: tl.tensor, v: tl.tensor, BOXED: tl.constexpr
) -> None:
    first, has_first, second, has_second = _channels(BOXED)
    if BOXED.value.pairing == INTERLEAVED:
        u = tl.reshape(tl.join(u, v), (u.shape[0], 2 * u.shape[1]))
    else:
        tl.store(rows + second, v.to(rows.dtype.element_ty), live & has_second)
    tl.store(rows + first, u.to(rows.dtype.element_ty), live & has_first)


@kernels.jit
def _zeros(column: tl.tensor, BOXED: tl.constexpr) -> tl.tensor:
    PAIRS: tl.constexpr = BOXED.value.pairs
    return tl.zeros((column.shape[0], PAIRS), tl.float32)


@kernels.jit
def _sum_columns(x: tl.tensor) -> tl.tensor:
    """Neighbours first. The order of ``tl.sum`` would follow the tile's size and alignment."""
    for _ in tl.static_range(16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return x


@kernels.jit
def _mean(a: tl.tuple, b: tl.tuple, fraction: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Of the products of two rows, each given as the pairs of its runs."""
    ROWS: tl.constexpr = SHAPE.rows
    total = tl.zeros((ROWS, 1), tl.float32)
    for r in tl.static_range(len(a)):
        total += _sum_columns(tl.fma(a[r][0], b[r][0], a[r][1] * b[r][1]))
    if SHAPE.across_heads:
        total = _sum_columns(tl.reshape(total, (1, ROWS)))
    return total * fraction


@kernels.jit
def _turn(u: tl.tensor, v: tl.tensor, angle: tl.tuple, BOXED: tl.constexpr) -> tl.tuple:
    if BOXED.value.pairing != COPY:
        cos, sin, minus_sin = angle
        u, v = tl.fma(u, cos, v * minus_sin), tl.fma(v, cos, u * sin)
    return u, v


@kernels.jit
def _angle(
    place: tl.tuple, s: tl.tensor, live: tl.tensor, waves: tl.tensor,
    SIGN: tl.constexpr, BOXED: tl.constexpr, V: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    RUN: tl.constexpr = BOXED.value
    if RUN.pairing == COPY:
        angle = (s, s, s)  # unused
    else:
        pair = tl.arange(0, RUN.pairs)[None, :]
        angle = kernels.turning(place, s, live, waves, pair, 1.0, SIGN, BOXED, V)
    return angle


@kernels.jit
def _side(
    program: tl.tensor, tensors: tl.tuple, given: tl.tuple,
    operand: tl.tuple, items: tl.tuple, share: tl.tuple,
    SHAPE: tl.constexpr, RUNS: tl.constexpr, V: tl.constexpr,
) -> None:  # fmt: skip
    x, out, weight, grad, partials = tensors
    positions, offsets, waves, offset, sizes, eps, weight_offset = given
    own_heads, rounds = share.own_heads.to(tl.int32), share.rounds.to(tl.int32)
    chunk, own_head = program // own_heads, (program % own_heads).to(tl.int64)
    row, one = tl.arange(0, SHAPE.rows)[:, None], tl.zeros((1, 1), tl.int64)
    heads = row.to(tl.int64) if SHAPE.across_heads else one + own_head
    is_head = heads < operand.heads

    weights, sums = (), ()  # type: tuple[tl.tuple, ...], tuple[tl.tensor, ...]
    for r in tl.static_range(len(RUNS)):
        if weight is not None:
            u, v = _load(weight + heads * operand.weight_stride * V.align, is_head, RUNS[r])
            weights += ((u + weight_offset, v + weight_offset),)
        if partials is not None:
            zeros = _zeros(row, RUNS[r])
            sums += (zeros, zeros)

    for item in range(chunk * rounds, tl.minimum((chunk + 1) * rounds, items.total.to(tl.int32))):
        b, step, group = kernels.locate(tl.cast(item, tl.int32), items)
        if SHAPE.across_heads:
            s, h, count = one + step, heads, 1
        else:
            walk = items.walk.to(tl.int32)
            s, h = step * SHAPE.rows + row, own_head + group * walk
            count = tl.minimum(walk, operand.heads - h).to(tl.int32)
        is_token = s < operand.length
        live = is_token & is_head
        place, angles = (b, positions, offsets, offset, sizes), ()  # type: tl.tuple, tl.tuple
        for r in tl.static_range(len(RUNS)):
            angles += (
                _angle(place, s, is_token, waves, 1.0 if grad is None else -1.0, RUNS[r], V),
            )
        at, to = kernels.row_offsets(operand, b, s, h)
        grad_at = b * operand.grad_batch + s * operand.grad_seq + h * operand.grad_head

        for _ in range(count):
            values, loaded = (), ()  # type: tuple[tl.tuple, ...], tuple[tl.tuple, ...]
            for r in tl.static_range(len(RUNS)):
                values += (_load(x + at * V.align, live, RUNS[r]),)
                if grad is not None:  # no load moves up past the barriers of a mean
                    loaded += (_load(grad + grad_at * V.align, live, RUNS[r]),)
            square = _mean(values, values, share.fraction, SHAPE) + eps
            factor = tl.where(square < SMALLEST_SQUARE, 0.0, tl.rsqrt(square))
            if grad is None:
                kernels.finish_loads(V)
                _forward(values, factor, weights, angles, out + to * V.align, live, RUNS)
            else:
                grads = ()  # type: tuple[tl.tuple, ...]
                for r in tl.static_range(len(RUNS)):
                    grads += (_turn(loaded[r][0], loaded[r][1], angles[r], RUNS[r]),)
                if partials is not None:
                    sums = _add_products(sums, grads, values, factor)
                if out is not None:
                    rows = (out + to * V.align, live, share.fraction)
                    _input_gradient(values, factor, weights, grads, rows, SHAPE, RUNS)
                grad_at += operand.grad_head
            at += operand.in_head
            to += operand.out_head

    if partials is not None:
        first = chunk * operand.heads + heads if SHAPE.across_heads else one + program
        for r in tl.static_range(len(RUNS)):
            sum_u, sum_v = sums[2 * r], sums[2 * r + 1]
            if not SHAPE.across_heads:
                sum_u, sum_v = tl.sum(sum_u, 0, keep_dims=True), tl.sum(sum_v, 0, keep_dims=True)
            _store(partials + first * V.width, is_head, sum_u, sum_v, RUNS[r])


@kernels.jit
def _forward(
    values: tl.tuple, factor: tl.tensor, weights: tl.tuple, angles: tl.tuple,
    out: tl.tensor, live: tl.tensor, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    for r in tl.static_range(len(RUNS)):
        u, v = values[r][0] * factor, values[r][1] * factor
        if len(weights) > 0:
            u, v = u * weights[r][0], v * weights[r][1]
        u, v = _turn(u, v, angles[r], RUNS[r])
        _store(out, live, u, v, RUNS[r])


@kernels.jit
def _add_products(sums: tl.tuple, grads: tl.tuple, values: tl.tuple, factor: tl.tensor) -> tl.tuple:
    added = ()  # type: tuple[tl.tensor, ...]
    for r in tl.static_range(len(grads)):
        for n in tl.static_range(2):
            added += (tl.fma(grads[r][n], values[r][n] * factor, sums[2 * r + n]),)
    return added


@kernels.jit
def _input_gradient(
    values: tl.tuple, factor: tl.tensor, weights: tl.tuple, grads: tl.tuple, rows: tl.tuple,
    SHAPE: tl.constexpr, RUNS: tl.constexpr,
) -> None:  # fmt: skip
    out, live, fraction = rows
    weighted = ()  # type: tuple[tl.tuple, ...]
    for r in tl.static_range(len(RUNS)):
        u, v = grads[r]
        if len(weights) > 0:
            u, v = u * weights[r][0], v * weights[r][1]
        weighted += ((u, v),)
    slope = _mean(weighted, values, fraction, SHAPE) * factor * factor * -1.0
    for r in tl.static_range(len(RUNS)):
        u = tl.fma(values[r][0], slope, weighted[r][0]) * factor
        v = tl.fma(values[r][1], slope, weighted[r][1]) * factor
        _store(out, live, u, v, RUNS[r])


@kernels.kernel
def norm_rotate(
    q: tl.tensor, q_out: tl.tensor, q_weight: tl.tensor, q_grad: tl.tensor, q_partials: tl.tensor,
    k: tl.tensor, k_out: tl.tensor, k_weight: tl.tensor, k_grad: tl.tensor, k_partials: tl.tensor,
    positions: tl.tensor, offsets: tl.tensor, waves: tl.tensor, offset: tl.tensor,
    sizes: tl.tuple, eps: tl.tensor, weight_offset: tl.tensor,
    q_operand: tl.tuple, q_items: tl.tuple, q_share: tl.tuple,
    k_operand: tl.tuple, k_items: tl.tuple, k_share: tl.tuple,
    Q: tl.constexpr, K: tl.constexpr, RUNS: tl.constexpr, V: tl.constexpr,
) -> None:  # fmt: skip
    """Backward if it is given gradients."""
    program, q_programs = tl.program_id(0), q_share.programs.to(tl.int32)
    given = (positions, offsets, waves, offset, sizes, eps, weight_offset)
    if program < q_programs:
        q_tensors = (q, q_out, q_weight, q_grad, q_partials)
        _side(program, q_tensors, given, q_operand, q_items, q_share, Q, RUNS, V)
    elif k is not None:
        k_tensors = (k, k_out, k_weight, k_grad, k_partials)
        _side(program - q_programs, k_tensors, given, k_operand, k_items, k_share, K, RUNS, V)
