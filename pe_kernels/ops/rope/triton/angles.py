"""A tile's cosines and sines, from the spec, from a table or from learned frequencies."""

import dataclasses
import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from pe_kernels.core.spec import NONE
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.geometry import Positions, size, stride
from pe_kernels.ops.common.triton.kernels import (
    GAIN,
    HALF,
    INCREMENT_HIGH,
    INCREMENT_LOW,
    NUM_FIELDS,
    RATE,
    KernelConfig,
)
from pe_kernels.ops.rope import angles
from pe_kernels.ops.rope.schema import RopeArgs

TABLE = tl.constexpr("table")
FREQUENCIES = tl.constexpr("frequencies")


class TableStrides(NamedTuple):
    batch: int = 0
    seq: int = 0
    head: int = 0
    entry: int = 0


class AngleSource(NamedTuple):
    """Where a launch's tokens are, and the tensors that their angles come from, if any."""

    positions: Positions | None = None  # a lookup finds its own
    heads: int = 1  # that have angles of their own
    learned: Tensor | None = None  # the frequency tables
    cos: Tensor | None = None
    sin: Tensor | None = None
    strides: tuple[TableStrides, TableStrides] = (TableStrides(), TableStrides())

    @staticmethod
    def of(args: RopeArgs, x: Tensor, learned: Tensor | None, by_head: bool) -> "AngleSource":
        """``by_head`` is for a kernel in which something else may go by head."""
        tokens = Tokens.of_rows(x, args)._replace(seq=kernel_seq_dim(args, x))
        head = next((d for d in range(x.dim() - 1) if d not in (tokens.seq, tokens.batch)), None)
        heads = 1 if args.frequencies is None else angles.frequency_heads(args.frequencies)
        tables = [angles.spread_table(args, t) for t in (args.cos, args.sin) if t is not None]
        if any(stride(t, head) for t in tables):
            heads = size(x, head)
        varies_by_batch = x.dim() > 2 and any(stride(t, tokens.batch) for t in tables)
        place = Positions.of(tokens, args, varies_by_batch)
        if head is not None and (by_head or heads > 1):  # the batch must not join the heads
            place = place._replace(batch=tokens.batch if place.seq == tokens.seq else tokens.seq)
        if not tables:
            return AngleSource(place, heads, learned)
        dims = (place.batch, place.seq, head)
        cos, sin = (
            TableStrides._make([*(stride(t, d) for d in dims), t.stride(-1)]) for t in tables
        )
        return AngleSource(place, heads, None, args.cos, args.sin, (cos, sin))

    @property
    def _align(self) -> int:
        return math.gcd(8, *(each for table in self.strides for each in table[:3]))

    def arguments(self) -> tuple[object, ...]:
        """Those of a kernel, from ``learned`` to ``angle_heads``."""
        align = self._align
        strides = (
            TableStrides(x.batch // align, x.seq // align, x.head // align, x.entry)
            for x in self.strides
        )
        return self.learned, self.cos, self.sin, *strides, self.heads

    def configure(self, config: KernelConfig, dim: int) -> KernelConfig:
        config = dataclasses.replace(config, angles_by_head=self.heads > 1)
        if self.cos is None:
            return config
        return dataclasses.replace(
            config,
            table_align=self._align,
            table_is_dense=all(each.entry == 1 for each in self.strides),
            table_per_channel=self.cos.shape[-1] == dim,
        )


def kernel_seq_dim(args: RopeArgs, x: Tensor) -> int:
    """The kernels' sequence dim. A call that needs none gets one that tiles well."""
    if args.needs_a_sequence():
        return Tokens.of_rows(x, args).seq
    if args.spec == NONE or args.cos is None:
        return x.shape.index(max(x.shape[:-1]))
    return max((dim for dim in range(x.dim() - 1) if args.cos.shape[dim] != 1), default=0)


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
