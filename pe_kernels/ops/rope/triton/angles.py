"""A tile's cosines and sines, from the spec, from a table or from learned frequencies."""

from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.interface import INT32, Buffers, Geometry
from pe_kernels.ops.common.triton.kernels import (
    GAIN,
    HALF,
    INCREMENT_HIGH,
    INCREMENT_LOW,
    NUM_FIELDS,
    RATE,
)
from pe_kernels.ops.common.triton.launch import pointer

TABLE = tl.constexpr("table")
FREQUENCIES = tl.constexpr("frequencies")


class TableStrides(NamedTuple):
    batch: int = 0
    seq: int = 0
    head: int = 0
    entry: int = 0


def arguments(g: Geometry, io: Buffers) -> tuple[object, ...]:
    """Those of a kernel, from ``learned`` to ``angle_heads``."""
    angles = g.angles
    if io.cos is None:
        learned = pointer(io.freqs, INT32) if angles.source else None
        return learned, None, None, TableStrides(), TableStrides(), angles.heads
    align = kernels.table_align(angles)
    strides = (
        TableStrides(x.batch // align, x.seq // align, x.head // align, x.entry)
        for x in (angles.cos, angles.sin)
    )
    cos, sin = pointer(io.cos, angles.cos.type), pointer(io.sin, angles.sin.type)
    return None, cos, sin, *strides, angles.heads


@kernels.jit
def _load_entries(
    table: tl.tensor, strides: tl.tuple, place: tl.tuple, pair: tl.tensor,
    BOXED_SEGMENT: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The entries of each pair's first and second channel."""
    b, s, head, row_mask = place
    PAIRS: tl.constexpr = BOXED_SEGMENT.value.width // 2
    rows = table + (b * strides.batch + s * strides.seq + head * strides.head) * CONFIG.table_align
    step = 1 if CONFIG.table_is_dense else strides.entry
    if not CONFIG.table_per_channel:
        u = tl.load(rows + pair * step, row_mask & (pair < PAIRS), 0).to(tl.float32)
        v = u
    elif BOXED_SEGMENT.value.layout == HALF:
        u = tl.load(rows + pair * step, row_mask & (pair < PAIRS), 0).to(tl.float32)
        v = tl.load(rows + (PAIRS + pair) * step, row_mask & (pair < PAIRS), 0).to(tl.float32)
    else:
        c = 2 * pair[:, :, None] + tl.arange(0, 2)[None, None, :]
        both = tl.load(rows[:, :, None] + c * step, row_mask[:, :, None] & (c < 2 * PAIRS), 0)
        u, v = tl.split(both.to(tl.float32))
    return u, v


@kernels.jit
def _learned_cos_sin(
    tables: tl.tensor, position_args: tl.tuple, place: tl.tuple, pair: tl.tensor,
    BOXED_SEGMENT: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each axis adds to every pair's angle, by a frequency table of its own."""
    s, is_token, head, is_head = place
    SIZE: tl.constexpr = NUM_FIELDS * CONFIG.num_freqs
    column = tables + head * (CONFIG.axes * SIZE) + pair
    mask = is_head & (pair < BOXED_SEGMENT.value.width // 2)
    gain = tl.load(column + GAIN * CONFIG.num_freqs, mask, 0).to(tl.float32, bitcast=True)
    phase = tl.zeros((1, 1), tl.uint32)
    for axis in tl.static_range(tl.constexpr(CONFIG.axes)):
        own = column + axis * SIZE
        low = tl.load(own + INCREMENT_LOW * CONFIG.num_freqs, mask, 0).to(tl.uint32, bitcast=True)
        high = tl.load(own + INCREMENT_HIGH * CONFIG.num_freqs, mask, 0).to(tl.uint32, bitcast=True)
        whole, fraction, nan_if_invalid = kernels.read_position(
            position_args, s, is_token, axis, CONFIG
        )
        phase = phase + kernels.phase_at(whole, low, high)
        if CONFIG.float_positions:
            rate = tl.load(own + RATE * CONFIG.num_freqs, mask, 0).to(tl.float32, bitcast=True)
            phase += kernels.phase_of_fraction(fraction, rate)
            gain = gain + nan_if_invalid
    return gain * kernels.sine(phase, True, CONFIG.ptx), gain * kernels.sine(
        phase, False, CONFIG.ptx
    )


@kernels.jit
def cos_sin(
    angle_args: tl.tuple, position_args: tl.tuple, tile: tl.tuple, pair: tl.tensor,
    scale: tl.tensor, sign: tl.tensor, BOXED_SEGMENT: tl.constexpr, CONFIG: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """What ``rotate_pairs`` takes, for head ``h`` of ``heads``. A negative sign is the inverse."""
    freqs, learned, cos, sin, cos_strides, sin_strides, angle_heads = angle_args
    s, is_token, h, heads = tile
    head, is_head = tl.zeros((1, 1), tl.int64), tl.full((1, 1), True, tl.int1)
    if CONFIG.angles_by_head:
        head, is_head = head + h // (heads // angle_heads), is_head & (h < heads)
    if CONFIG.source == TABLE:
        place = (position_args[0], s, head, is_token & is_head)
        cos_u, cos_v = _load_entries(cos, cos_strides, place, pair, BOXED_SEGMENT, CONFIG)
        sin_u, sin_v = _load_entries(sin, sin_strides, place, pair, BOXED_SEGMENT, CONFIG)
        # The inverse of a table is its transpose, in which a pair's channels swap their sines.
        sin_u, sin_v = (
            tl.where(sign < 0, sin_v, sin_u) * sign,
            tl.where(sign < 0, sin_u, sin_v) * sign,
        )
    else:
        if CONFIG.source == FREQUENCIES:
            place = (s, is_token, head, is_head)
            cos_u, sin_u = _learned_cos_sin(
                learned, position_args, place, pair, BOXED_SEGMENT, CONFIG
            )
            sin_u *= sign
        else:
            cos_u, sin_u = kernels.compute_cos_sin(
                position_args, s, is_token, freqs, pair, scale, sign, BOXED_SEGMENT, CONFIG
            )
        cos_v, sin_v = cos_u, sin_u
    return cos_u, sin_u * -1.0, cos_v, sin_v


@kernels.jit
def rotate_pairs(u: tl.tensor, v: tl.tensor, factors: tl.tuple) -> tl.tuple:
    cos_u, minus_sin_u, cos_v, sin_v = factors
    return tl.fma(u, cos_u, v * minus_sin_u), tl.fma(v, cos_v, u * sin_v)
