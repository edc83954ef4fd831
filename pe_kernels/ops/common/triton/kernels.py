"""What the Triton kernels share: positions, angles and lookups.

Tiles are (tokens, channels). Per-token values are columns and per-channel values are rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from pe_kernels.core.spec import KINDS
from pe_kernels.ops.common.triton import launch
from pe_kernels.ops.common.triton.blocks import ceil_div, power_of_two
from pe_kernels.ops.common.triton.interface import (
    DTYPES,
    INT32,
    LAYOUTS,
    SOURCES,
    Angles,
    Buffers,
    Geometry,
    Segment,
)
from pe_kernels.ops.common.triton.launch import Slot, integer, pointer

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
INCREMENT_LOW, INCREMENT_HIGH, PHASE, GAIN, RATE, AXIS = map(tl.constexpr, range(6))
NUM_FIELDS = tl.constexpr(6)


@dataclass(frozen=True)
class KernelConfig:
    """What a kernel is compiled for. It includes no length, batch size or offset."""

    kind: str
    width: int
    tokens: int  # in a tile
    align: int  # strides between rows arrive divided by this, so the compiler knows it divides them
    row_stride: int  # of the weight
    num_freqs: int
    axes: int
    unit_gain: bool
    counting: bool  # the index along the sequence is the position
    float_positions: bool
    has_unencoded_id: bool  # the tokens of one id get no position
    maybe_in_place: bool  # an output may be its input
    ptx: bool  # NVIDIA's assembly is allowed
    source: str | None  # of a rotation's angles, as in the spec
    angles_by_head: bool
    table_align: int  # as align, for the caller's cosines and sines
    table_is_dense: bool  # their entries are adjacent
    table_per_channel: bool  # and not per pair

    @staticmethod
    def of(g: Geometry, align: int, tokens: int = 1) -> "KernelConfig":
        angles, position_dtype = g.angles, DTYPES[g.position_type]
        has_table = SOURCES[angles.source] == "table"
        return KernelConfig(
            kind=KINDS[g.kind],
            width=g.width,
            tokens=tokens,
            align=align,
            row_stride=g.row_stride,
            num_freqs=g.num_freqs,
            axes=g.axes,
            unit_gain=bool(g.unit_gain),
            counting=bool(g.counting),
            float_positions=position_dtype is not None and position_dtype.is_floating_point,
            has_unencoded_id=g.unencoded_id >= 0,
            maybe_in_place=bool(g.given_out),
            ptx=launch.USES_PTX,
            source=SOURCES[angles.source],
            angles_by_head=angles.heads > 1,
            table_align=table_align(angles) if has_table else 1,
            table_is_dense=has_table and angles.cos.entry == angles.sin.entry == 1,
            table_per_channel=bool(angles.per_channel),
        )


def table_align(angles: Angles) -> int:
    cos, sin = angles.cos, angles.sin
    return math.gcd(8, cos.batch, cos.seq, cos.head, sin.batch, sin.seq, sin.head)


class TokenSizes(NamedTuple):
    """The length, and the strides of positions and offsets over (batch, seq, axis)."""

    length: int
    position_batch: int
    position_seq: int
    position_axis: int
    offset_batch: int
    offset_seq: int


class Positions(NamedTuple):
    """The arguments from which a kernel finds the tokens' angles, if the spec holds them."""

    positions: Slot | None
    offsets: Slot | None
    freqs: Slot | None
    offset: Slot | int
    sizes: TokenSizes

    @staticmethod
    def of(g: Geometry, io: Buffers) -> "Positions":
        return Positions(
            pointer(io.positions, g.position_type),
            pointer(io.offsets, g.offset_type),
            None if g.angles.source else pointer(io.freqs, INT32),
            integer(io.offset),
            TokenSizes(
                g.length,
                g.position_batch,
                g.position_seq,
                g.position_axis,
                g.offset_batch,
                g.offset_seq,
            ),
        )


@dataclass(frozen=True)
class SegmentBlocks:
    """A ``Segment``, covered by blocks ``first`` up to ``end``, of ``pairs`` pairs each."""

    layout: str
    channel: int
    width: int
    first_freq: int
    pairs: int
    first: int
    end: int

    @staticmethod
    def of(segment: Segment, pairs: int, first: int, end: int) -> "SegmentBlocks":
        layout = LAYOUTS[segment.pairing]
        return SegmentBlocks(
            layout, segment.channel, segment.width, segment.first_freq, pairs, first, end
        )

    @staticmethod
    def whole(g: Geometry) -> list["SegmentBlocks"]:
        """Covers each segment with one block."""
        return [
            SegmentBlocks.of(each, power_of_two(ceil_div(each.width, 2)), first=0, end=1)
            for each in g.segments[: g.num_segments]
        ]


class WorkItems(NamedTuple):
    """The work items of one tensor. Each is up to ``tiles_per_item`` tiles.

    They are numbered through (batch, middle, inner), the last two being seq and head in the
    output's order.
    """

    total: int
    tiles_per_item: int
    middle: int
    inner: int
    heads_inner: int

    @staticmethod
    def of(
        batch: int, steps: int, head_groups: int, tiles_per_item: int, heads_inner: bool
    ) -> "WorkItems":
        middle, inner = (steps, head_groups) if heads_inner else (head_groups, steps)
        total = batch * steps * head_groups
        return WorkItems(total, tiles_per_item, middle, inner, int(heads_inner))


def kernel(function: Callable[..., None]) -> Any:
    """``triton.jit``, without specializing on the alignment of any tensor of indices."""
    return triton.jit(
        function,
        do_not_specialize_on_alignment=["ids", "positions", "offsets", "seed", "token_numbers"],
    )


@jit
def locate_work_item(work_item: tl.tensor, work_items: tl.tuple) -> tl.tuple:
    """A work item's batch row, step along the sequence, and group of heads."""
    middle, inner = work_items.middle.to(tl.int32), work_items.inner.to(tl.int32)
    heads_inner = work_items.heads_inner.to(tl.int32) != 0
    rest = work_item // inner
    i, b = work_item - rest * inner, rest // middle
    m = rest - b * middle
    step, head_group = tl.where(heads_inner, m, i), tl.where(heads_inner, i, m)
    return b.to(tl.int64), step.to(tl.int64), head_group.to(tl.int64)


@jit
def row_offsets(desc: tl.tuple, b: tl.tensor, s: tl.tensor, h: tl.tensor) -> tl.tuple:
    """The offsets of the rows at (batch, seq, head), in the input and in the output."""
    in_offset = b * desc.in_batch + s * desc.in_seq + h * desc.in_head
    return in_offset, b * desc.out_batch + s * desc.out_seq + h * desc.out_head


@jit
def read_position(
    position_args: tl.tuple,
    s: tl.tensor,
    row_mask: tl.tensor,
    AXIS_INDEX: tl.constexpr,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Each token's position, as an int64 and a fraction in [-0.5, 0.5].

    The third result is NaN where the position does not fit an int64, and zero elsewhere.
    """
    b, positions, offsets, offset, sizes = position_args
    fraction = tl.zeros(s.shape, tl.float32)
    nan_if_invalid = fraction
    if positions is None:
        whole = s if CONFIG.counting else tl.zeros_like(s)
    else:
        row = positions + b * sizes.position_batch + AXIS_INDEX * sizes.position_axis
        value = tl.load(row + s * sizes.position_seq, row_mask, 0)
        if value.dtype.is_floating():
            valid = tl.abs(value) < 9223372036854775808.0
            value = tl.where(valid, value, 0.0)
            nearest = tl.floor(value)
            nearest = tl.where(value - nearest > 0.5, nearest + 1.0, nearest)
            whole, fraction = nearest.to(tl.int64), (value - nearest).to(tl.float32)
            nan_if_invalid = tl.where(valid, 0.0, float("nan"))
        else:
            whole = value.to(tl.int64)
    whole += offset
    if offsets is not None:
        index = b * sizes.offset_batch + s * sizes.offset_seq
        whole += tl.load(offsets + index, row_mask, 0).to(tl.int64)
    return whole, fraction, nan_if_invalid


@jit
def load_freqs(column: tl.tensor, mask: tl.tensor, CONFIG: tl.constexpr) -> tl.tuple:
    low = tl.load(column + INCREMENT_LOW * CONFIG.num_freqs, mask, 0).to(tl.uint32, bitcast=True)
    high = tl.load(column + INCREMENT_HIGH * CONFIG.num_freqs, mask, 0).to(tl.uint32, bitcast=True)
    if CONFIG.unit_gain:
        gain = tl.full(column.shape, 1.0, tl.float32)
    else:
        gain = tl.load(column + GAIN * CONFIG.num_freqs, mask, 0).to(tl.float32, bitcast=True)
    rate = tl.load(column + RATE * CONFIG.num_freqs, mask, 0).to(tl.float32, bitcast=True)
    return (low, high, rate, tl.load(column + AXIS * CONFIG.num_freqs, mask, 0)), gain


@jit
def phase_at(whole: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The top 32 bits of position * increment. It wraps, which drops only whole turns."""
    p_low, p_high = whole.to(tl.uint32), (whole >> 32).to(tl.uint32)
    return tl.umulhi(p_low, low) + p_low * high + p_high * low


@jit
def phase_of_fraction(fraction: tl.tensor, rate: tl.tensor) -> tl.tensor:
    turns = fraction * rate
    turns -= tl.floor(turns + 0.5)
    return (turns * 2147483648.0).to(tl.int32).to(tl.uint32, bitcast=True) << 1


@jit
def compute_phases(
    position_args: tl.tuple,
    s: tl.tensor,
    row_mask: tl.tensor,
    increments: tl.tuple,
    gain: tl.tensor,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Each angle in 2**-32 turns, and the gain, made NaN where the position is not a number."""
    low, high, rate, axes = increments
    whole, fraction, nan_if_invalid = read_position(position_args, s, row_mask, 0, CONFIG)
    for axis in tl.static_range(1, tl.constexpr(CONFIG.axes)):
        other_whole, other_fraction, other_nan = read_position(
            position_args, s, row_mask, axis, CONFIG
        )
        whole = tl.where(axes == axis, other_whole, whole)
        fraction = tl.where(axes == axis, other_fraction, fraction)
        nan_if_invalid = tl.where(axes == axis, other_nan, nan_if_invalid)
    phase = phase_at(whole, low, high)
    if CONFIG.float_positions:
        phase += phase_of_fraction(fraction, rate)
        gain += nan_if_invalid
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
def compute_cos_sin(
    position_args: tl.tuple, s: tl.tensor, row_mask: tl.tensor, freqs: tl.tensor, pair: tl.tensor,
    scale: tl.tensor, sign: tl.tensor, BOXED_SEGMENT: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The cosine and the sine, for the given pairs of a segment."""
    increments, gain = load_freqs(
        freqs + BOXED_SEGMENT.value.first_freq + pair, pair < BOXED_SEGMENT.value.width // 2, CONFIG
    )
    phase, gain = compute_phases(position_args, s, row_mask, increments, gain * scale, CONFIG)
    sin = gain * sign * sine(phase, False, CONFIG.ptx)
    return gain * sine(phase, True, CONFIG.ptx), sin


@jit
def barrier_if_in_place(CONFIG: tl.constexpr) -> None:
    """Call between loads and stores: the compiler may have several warps load one element."""
    if CONFIG.maybe_in_place:
        tl.debug_barrier()


@jit
def input_pointers(
    x: tl.tensor, ids: tl.tensor, in_offset: tl.tensor, c: tl.tensor, CONFIG: tl.constexpr
) -> tl.tensor:
    """Pointers to the first tile's ids or, without ids, to its rows. The caller advances them."""
    return x + in_offset * CONFIG.align + c if ids is None else ids + in_offset


@jit
def find_rows(
    x: tl.tensor,
    ids: tl.tensor,
    in_ptrs: tl.tensor,
    c: tl.tensor,
    row_mask: tl.tensor,
    lookup: tl.tuple,
    CONFIG: tl.constexpr,
) -> tl.tuple:
    """Pointers to a tile's rows, which of them may be read, and which get no position."""
    if ids is None:
        pointers, readable, unencoded = in_ptrs, row_mask, tl.zeros_like(row_mask)
    else:
        token = tl.load(in_ptrs, row_mask, 0).to(tl.int64)
        readable = token.to(tl.uint64) < lookup.rows.to(tl.uint64)
        pointers, unencoded = x + c + token * CONFIG.row_stride, token == lookup.unencoded_id
    return pointers, readable, unencoded
