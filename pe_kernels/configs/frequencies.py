"""Rotary frequency schedules, in float64. Each gives radians per position, one per pair."""

import math
from collections.abc import Sequence

from pe_kernels.core import angles


def inv_freq(dim: int, base: float) -> list[float]:
    """``base ** (-2 * i / dim)``, which the other schedules start from."""
    return angles.inv_freq(base, (dim + 1) // 2, dim / 2)


def linear(dim: int, base: float, factor: float) -> list[float]:
    return [each / factor for each in inv_freq(dim, base)]


def ntk(dim: int, base: float, alpha: float) -> list[float]:
    """Raises the base until the slowest pair is ``alpha`` times slower."""
    # A lone pair has frequency 1 under any base.
    return inv_freq(dim, base * alpha ** (dim / (dim - 2)) if dim > 2 else base)


def dynamic(dim: int, base: float, factor: float, trained: float, length: int) -> list[float]:
    """``ntk`` by as much as ``length`` exceeds the ``trained`` length."""
    return ntk(dim, base, 1 + factor * max(length / trained - 1, 0))


def yarn(
    dim: int, base: float, factor: float, trained: float, fast: float, slow: float, truncate: bool
) -> list[float]:
    """Keeps pairs that turn ``fast`` times in training, and slows those that turn ``slow``."""
    low, high = (
        dim * math.log(trained / (turns * math.tau)) / (2 * math.log(base))
        for turns in (fast, slow)
    )
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    # Checkpoints were trained with this bound, though there are only dim / 2 pairs.
    low, high = max(low, 0), min(high, dim - 1)
    span = (high - low) or 0.001
    return [_slowed(each, factor, (i - low) / span) for i, each in enumerate(inv_freq(dim, base))]


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def longrope(dim: int, base: float, factors: Sequence[float]) -> list[float]:
    return [each / factor for each, factor in zip(inv_freq(dim, base), factors, strict=True)]


def longrope_gain(factor: float, trained: float) -> float:
    return math.sqrt(1 + math.log(factor) / math.log(trained)) if factor > 1 else 1.0


def llama3(
    dim: int, base: float, factor: float, trained: float, fast: float, slow: float
) -> list[float]:
    """As ``yarn``, with a ramp that is linear in the number of turns."""

    def share(turns: float) -> float:
        return (fast - turns) / (fast - slow) if fast > slow else float(turns < slow)

    return [_slowed(each, factor, share(trained * each / math.tau)) for each in inv_freq(dim, base)]


def proportional(dim: int, base: float, factor: float, fraction: float) -> list[float]:
    """``linear`` for the fastest ``fraction`` of the pairs. The others stand still."""
    turning = int(fraction * dim // 2)
    return [each if i < turning else 0.0 for i, each in enumerate(linear(dim, base, factor))]


def _slowed(frequency: float, factor: float, share: float) -> float:
    share = min(max(share, 0), 1)
    return frequency * (1 - share + share / factor)
