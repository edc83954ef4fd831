"""Frequencies as 64-bit fractions of a turn.

``position * phase_increment``, wrapping at 64 bits, is the angle already reduced to one turn. No
backend ever forms a large floating-point angle.
"""

import functools

# Enough bits of 1 / (2 pi) to reduce the largest float64 and still keep 64.
_BITS = 1200


def _arccot(n: int, one: int) -> int:
    total, power, k = 0, one // n, 0
    while power:
        total += (-1) ** k * (power // (2 * k + 1))
        power, k = power // (n * n), k + 1
    return total


@functools.cache
def _turns_per_radian() -> int:
    """1 / (2 pi) with ``_BITS`` fractional bits, by Machin's formula."""
    one = 1 << (_BITS + 32)
    tau = 32 * _arccot(5, one) - 8 * _arccot(239, one)
    return (one << _BITS) // tau


def inv_freq(base: float, count: int, span: float) -> list[float]:
    """``count`` frequencies from 1 down, that fall by a factor of ``base`` over ``span``."""
    return [base ** (-i / span) for i in range(count)]


def signed(value: int, bits: int) -> int:
    """The low ``bits`` of ``value``, read as two's complement."""
    half = 1 << (bits - 1)
    return (value + half) % (2 * half) - half


def phase_increment(frequency: float, bits: int = 64) -> int:
    """``frac(frequency / (2 pi)) * 2**bits``, rounded, as a signed integer of that many bits."""
    numerator, denominator = frequency.as_integer_ratio()
    halves = numerator * _turns_per_radian() // denominator >> (_BITS - bits - 1)
    return signed((halves + 1) >> 1, bits)


def fraction_rate(frequency: float) -> float:
    """What a position's fraction multiplies: the frequency, kept finite in float32."""
    return max(-1e30, min(1e30, frequency))
