"""What the Triton kernels share: positions, angles and lookups.

Tiles are (tokens, channels). Per-token values are columns and per-channel values are rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from pe_kernels.core.spec import Segment, Spec
from pe_kernels.ops.common.triton import geometry, launch
from pe_kernels.ops.common.triton.geometry import Positions
from pe_kernels.ops.common.triton.launch import ceil_div, power_of_two

jit: Callable[[Callable[..., Any]], Any] = triton.jit

RADIANS_PER_UNIT = tl.constexpr(6.283185307179586 / 2**32)

# A kernel can read a global only if it is a constexpr.
NONE = tl.constexpr("none")
SINUSOIDAL = tl.constexpr("sinusoidal")
LEARNED = tl.constexpr("learned")
NORMALIZED = tl.constexpr("normalized")
COPY = tl.constexpr("copy")
HALF = tl.constexpr("half")
INTERLEAVED = tl.constexpr("interleaved")
# The rows of the frequency table.
STEP_LOW, STEP_HIGH, PHASE, GAIN, RATE, AXIS = map(tl.constexpr, range(6))


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for. No length, batch size or offset is among it."""

    kind: str
    width: int
    tokens: int  # in a tile
    align: int  # strides between rows arrive divided by this, so the compiler knows it divides them
    row_stride: int  # of the weight
    slots: int
    axes: int
    unit_gain: bool
    counts: bool  # the index along the sequence is the position
    real: bool  # positions are floating-point
    skips: bool  # one id gets no position
    overwrites: bool  # an output may be its input
    ptx: bool  # NVIDIA's assembly is allowed

    @staticmethod
    def of(
        spec: Spec,
        width: int,
        at: Positions,
        align: int,
        tokens: int = 1,
        row_stride: int = 0,
        skips: bool = False,
        overwrites: bool = False,
    ) -> "Variant":
        return Variant(
            kind=spec.kind,
            width=width,
            tokens=tokens,
            align=align,
            row_stride=row_stride,
            slots=geometry.num_freqs(spec),
            axes=spec.num_axes or 1,
            unit_gain=all(b.gain == 1 and 2 * len(b.inv_freq) >= b.dim for b in spec.blocks),
            counts=at.counts,
            real=at.positions is not None and at.positions.is_floating_point(),
            skips=skips,
            overwrites=overwrites,
            ptx=launch.USES_PTX,
        )


@dataclass(frozen=True)
class RunBlocks:
    """A ``Segment``, covered by blocks ``first`` up to ``end``, of ``pairs`` pairs each."""

    pairing: str
    channel: int
    width: int
    slot: int
    pairs: int
    first: int
    end: int

    @staticmethod
    def whole(run: Segment) -> "RunBlocks":
        """In one block."""
        pairs = power_of_two(ceil_div(run.width, 2))
        return RunBlocks(*run, pairs, first=0, end=1)


class Items(NamedTuple):
    """One operand's items, as (batch, middle, inner): seq and head, in the output's order."""

    total: int
    walk: int
    middle: int
    inner: int
    heads_inner: int

    @staticmethod
    def of(batch: int, steps: int, groups: int, walk: int, heads_inner: bool) -> "Items":
        middle, inner = (steps, groups) if heads_inner else (groups, steps)
        return Items(batch * steps * groups, walk, middle, inner, int(heads_inner))


def kernel(function: Callable[..., None]) -> Any:
    """Compile ``function`` with no variant for the alignment of any tensor of indices."""
    return triton.jit(
        function, do_not_specialize_on_alignment=["ids", "positions", "offsets", "seed", "numbers"]
    )


@jit
def locate(item: tl.tensor, items: tl.tuple) -> tl.tuple:
    """An item's batch row, step along the sequence, and group of heads."""
    middle, inner = items.middle.to(tl.int32), items.inner.to(tl.int32)
    heads_inner = items.heads_inner.to(tl.int32) != 0
    rest = item // inner
    i, b = item - rest * inner, rest // middle
    m = rest - b * middle
    step, group = tl.where(heads_inner, m, i), tl.where(heads_inner, i, m)
    return b.to(tl.int64), step.to(tl.int64), group.to(tl.int64)


@jit
def row_offsets(operand: tl.tuple, b: tl.tensor, s: tl.tensor, h: tl.tensor) -> tl.tuple:
    """In the input and in the output."""
    at = b * operand.in_batch + s * operand.in_seq + h * operand.in_head
    return at, b * operand.out_batch + s * operand.out_seq + h * operand.out_head


@jit
def read_position(
    place: tl.tuple, s: tl.tensor, live: tl.tensor, AXIS_INDEX: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """An int64, a fraction in [-0.5, 0.5], and NaN where no int64 holds the value, else zero."""
    b, positions, offsets, offset, sizes = place
    fraction = tl.zeros(s.shape, tl.float32)
    poison = fraction
    if positions is None:
        whole = s if V.counts else tl.zeros_like(s)
    else:
        row = positions + b * sizes.position_batch + AXIS_INDEX * sizes.position_axis
        value = tl.load(row + s * sizes.position_seq, live, 0)
        if value.dtype.is_floating():
            valid = tl.abs(value) < 9223372036854775808.0
            value = tl.where(valid, value, 0.0)
            nearest = tl.floor(value)
            nearest = tl.where(value - nearest > 0.5, nearest + 1.0, nearest)
            whole, fraction = nearest.to(tl.int64), (value - nearest).to(tl.float32)
            poison = tl.where(valid, 0.0, float("nan"))
        else:
            whole = value.to(tl.int64)
    whole += offset
    if offsets is not None:
        at = b * sizes.offset_batch + s * sizes.offset_seq
        whole += tl.load(offsets + at, live, 0).to(tl.int64)
    return whole, fraction, poison


@jit
def load_waves(column: tl.tensor, inside: tl.tensor, V: tl.constexpr) -> tl.tuple:
    low = tl.load(column + STEP_LOW * V.slots, inside, 0).to(tl.uint32, bitcast=True)
    high = tl.load(column + STEP_HIGH * V.slots, inside, 0).to(tl.uint32, bitcast=True)
    if V.unit_gain:
        gain = tl.full(column.shape, 1.0, tl.float32)
    else:
        gain = tl.load(column + GAIN * V.slots, inside, 0).to(tl.float32, bitcast=True)
    rate = tl.load(column + RATE * V.slots, inside, 0).to(tl.float32, bitcast=True)
    return (low, high, rate, tl.load(column + AXIS * V.slots, inside, 0)), gain


@jit
def phases(
    place: tl.tuple,
    s: tl.tensor,
    live: tl.tensor,
    waves: tl.tuple,
    gain: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """Each angle in 2**-32 turns, and the gain, made NaN where the position is not a number."""
    low, high, rate, axes = waves
    whole, fraction, poison = read_position(place, s, live, 0, V)
    for axis in tl.static_range(1, tl.constexpr(V.axes)):
        other_whole, other_fraction, other_poison = read_position(place, s, live, axis, V)
        whole = tl.where(axes == axis, other_whole, whole)
        fraction = tl.where(axes == axis, other_fraction, fraction)
        poison = tl.where(axes == axis, other_poison, poison)
    # The top half of position * step. It wraps, which drops whole turns and nothing else.
    p_low, p_high = whole.to(tl.uint32), (whole >> 32).to(tl.uint32)
    phase = tl.umulhi(p_low, low) + p_low * high + p_high * low
    if V.real:
        turns = fraction * rate
        turns -= tl.floor(turns + 0.5)
        phase += (turns * 2147483648.0).to(tl.int32).to(tl.uint32, bitcast=True) << 1
        gain += poison
    return phase, gain


@jit
def sine(phase: tl.tensor, COSINE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    if PTX:  # within 2**-21.19 on [-pi, pi], by the CUDA programming guide
        x = phase.to(tl.int32, bitcast=True).to(tl.float32) * RADIANS_PER_UNIT
        code: tl.constexpr = "cos.approx.f32 $0, $1;" if COSINE else "sin.approx.f32 $0, $1;"
        value = tl.inline_asm_elementwise(code, "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:  # the Taylor series, on the half turn around zero
        if COSINE:
            phase += 1 << 30
        beyond = (phase + (1 << 30)).to(tl.int32, bitcast=True) < 0
        folded = tl.where(beyond, ((phase ^ 0x7FFFFFFF) + 1), phase)
        x = folded.to(tl.int32, bitcast=True).to(tl.float32) * RADIANS_PER_UNIT
        y = x * x
        series = y * (1 / 6227020800) - 1 / 39916800
        series = (series * y + 1 / 362880) * y - 1 / 5040
        series = (series * y + 1 / 120) * y - 1 / 6
        value = tl.fma(series, x * y, x)
    return value


@jit
def turning(
    place: tl.tuple, s: tl.tensor, live: tl.tensor, waves: tl.tensor, pair: tl.tensor,
    scale: tl.tensor, sign: tl.tensor, BOXED: tl.constexpr, V: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The cosine, the sine and its negative, for some pairs of the ``RunBlocks`` in ``BOXED``."""
    steps, gain = load_waves(waves + BOXED.value.slot + pair, pair < BOXED.value.width // 2, V)
    phase, gain = phases(place, s, live, steps, gain * scale, V)
    sin = gain * sign * sine(phase, False, V.ptx)
    return gain * sine(phase, True, V.ptx), sin, sin * -1.0


@jit
def finish_loads(V: tl.constexpr) -> None:
    """Before a store in place. The compiler may have several warps load one element."""
    if V.overwrites:
        tl.debug_barrier()


@jit
def first_rows(
    x: tl.tensor, ids: tl.tensor, at: tl.tensor, c: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Pointers to step from tile to tile: to the ids, or else to the rows themselves."""
    return x + at * V.align + c if ids is None else ids + at


@jit
def find_rows(
    x: tl.tensor,
    ids: tl.tensor,
    cursor: tl.tensor,
    c: tl.tensor,
    live: tl.tensor,
    lookup: tl.tuple,
    V: tl.constexpr,
) -> tl.tuple:
    """Pointers to a tile's rows, which of them may be read, and which get no position."""
    if ids is None:
        pointers, readable, plain = cursor, live, tl.zeros_like(live)
    else:
        token = tl.load(cursor, live, 0).to(tl.int64)
        readable = token.to(tl.uint64) < lookup.rows.to(tl.uint64)
        pointers, plain = x + c + token * V.row_stride, token == lookup.unencoded_id
    return pointers, readable, plain
