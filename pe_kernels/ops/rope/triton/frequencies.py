"""Converts learned frequencies to frequency tables, as ``csrc/frequencies.h`` does."""

from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.blocks import ceil_div
from pe_kernels.ops.common.triton.interface import FLOAT32, INT32, Frequencies
from pe_kernels.ops.common.triton.kernels import (
    GAIN,
    INCREMENT_HIGH,
    INCREMENT_LOW,
    NUM_FIELDS,
    RATE,
)
from pe_kernels.ops.common.triton.launch import Launch, pointer

_BLOCK = 128

# 1 / (2 pi), 32 bits at a time, after its integer part.
_TURNS_PER_RADIAN = tl.constexpr(
    (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA)
)


class _Layout(NamedTuple):
    heads: int
    pairs: int
    axis_stride: int
    head_stride: int
    pair_stride: int


def plan_convert(a: Frequencies) -> list[Launch]:
    """Of each table, only the rows that a rotation by learned frequencies reads are filled."""
    layout = _Layout(a.heads, a.pairs, a.axis_stride, a.head_stride, a.pair_stride)
    arguments = (pointer(a.in_, FLOAT32), pointer(a.out, INT32), layout, a.gain)
    programs = ceil_div(a.heads * a.pairs, _BLOCK)
    return [Launch(convert_frequencies, programs, arguments, (a.axes, a.num_freqs, _BLOCK))]


@kernels.jit
def _turn_bits(shift: tl.tensor) -> tl.tensor:
    """``floor(2**shift / (2 pi))``, modulo 2**32."""
    word, high, low = shift >> 5, tl.zeros_like(shift), tl.zeros_like(shift)
    for i in tl.static_range(7):
        high = tl.where(word == i, tl.full((), _TURNS_PER_RADIAN[i], tl.int64), high)
        low = tl.where(word == i, tl.full((), _TURNS_PER_RADIAN[i + 1], tl.int64), low)
    return ((high << (shift & 31)) | (low >> (32 - (shift & 31)))) & 0xFFFFFFFF


@kernels.jit
def _phase_increment(frequency: tl.tensor) -> tl.tensor:
    bits = frequency.to(tl.int32, bitcast=True).to(tl.int64)
    exponent, mantissa = ((bits >> 23) & 0xFF) - 150, (bits & 0x7FFFFF) | 0x800000
    increment = mantissa * ((_turn_bits(exponent + 32) << 32) | _turn_bits(exponent + 64))
    increment += (((mantissa * _turn_bits(exponent + 96)) >> 31) + 1) >> 1
    return tl.where(bits < 0, -increment, increment)


@kernels.kernel
def convert_frequencies(
    frequencies: tl.tensor, tables: tl.tensor, layout: tl.tuple, gain: tl.tensor,
    AXES: tl.constexpr, NUM_FREQS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    head, pair = index // layout.pairs, index % layout.pairs
    source, mask = (
        frequencies + head * layout.head_stride + pair * layout.pair_stride,
        head < layout.heads,
    )
    gains = tl.zeros((BLOCK,), tl.float32) + gain
    for axis in range(AXES):
        frequency = tl.load(source + axis * layout.axis_stride, mask, 0)
        gains += frequency * 0.0  # NaN for one that is not finite
        column = tables + (head * AXES + axis) * (NUM_FIELDS * NUM_FREQS) + pair
        increment, rate = _phase_increment(frequency), frequency * 0.15915494309189535
        tl.store(column + INCREMENT_LOW * NUM_FREQS, increment.to(tl.int32), mask)
        tl.store(column + INCREMENT_HIGH * NUM_FREQS, (increment >> 32).to(tl.int32), mask)
        tl.store(column + RATE * NUM_FREQS, rate.to(tl.int32, bitcast=True), mask)
    first = tables + head * (AXES * NUM_FIELDS * NUM_FREQS) + pair
    tl.store(first + GAIN * NUM_FREQS, gains.to(tl.int32, bitcast=True), mask)
