"""Whether strided tensors share memory, exactly: slices of one projection interleave and do not."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

_MAX_TRIES = 10_000  # past them, only strides made to confuse are left, and they count as sharing

Step = tuple[int, int]  # a stride in bytes, and how many times it may be taken


class Footprint(NamedTuple):
    """The bytes of a tensor that is not empty, from its first."""

    steps: tuple[Step, ...]  # for each dim that is longer than 1, and last for an element's bytes
    size: int  # from the first byte to just past the last

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> "Footprint":
        dims = zip(strides, shape, strict=True)
        steps = (*((stride * itemsize, n - 1) for stride, n in dims if n > 1), (1, itemsize - 1))
        return Footprint(steps, 1 + _reach(steps))


@functools.lru_cache(maxsize=256)
def overlap(first: Footprint, second: Footprint, distance: int) -> bool:
    """Whether they share a byte, if ``second`` starts ``distance`` bytes after ``first``."""
    # Stepping forward from the start of one and back from the end of the other must close the gap.
    return _can_sum(first.steps + second.steps, distance + second.size - 1)


def overlaps_itself(footprint: Footprint) -> bool:
    """Whether two of its elements share a byte."""
    steps = sorted(footprint.steps, reverse=True)
    for n, (stride, count) in enumerate(steps):
        # Of two such elements, one is ahead in this dim, and they agree in the dims before it.
        rest = steps[n + 1 :]
        both_ways = [(each, 2 * times) for each, times in rest]
        if count and _can_sum([(stride, count - 1), *both_ways], _reach(rest) - stride):
            return True
    return False


def _reach(steps: Sequence[Step]) -> int:
    return sum(stride * count for stride, count in steps)


def _can_sum(steps: Sequence[Step], total: int) -> bool:
    """A search from the longest stride down. Where strides nest, each has two or three choices."""
    joined = _joined(steps)
    stack, tries = [(len(joined), total)], 0
    while stack:
        left, wanted = stack.pop()
        if left == 0:
            if wanted == 0:
                return True
            continue
        (stride, count), rest = joined[left - 1], joined[: left - 1]
        if _has_no_room(joined[:left], wanted):
            continue
        choices = range(
            max(0, -((_reach(rest) - wanted) // stride)), min(count, wanted // stride) + 1
        )
        tries += len(choices)
        if tries > _MAX_TRIES:
            return True
        stack += [(left - 1, wanted - times * stride) for times in choices]
    return False


def _has_no_room(steps: Sequence[Step], total: int) -> bool:
    """Whether the longer strides always leave more than the shorter ones can make up."""
    unit = 0
    for n in reversed(range(len(steps))):
        unit = math.gcd(unit, steps[n][0])
        if total % unit > _reach(steps[:n]):
            return True
    return False


def _joined(steps: Sequence[Step]) -> list[Step]:
    """Shortest first. A stride that leaves no gap after a shorter one only extends that one."""
    joined: list[Step] = []
    for stride, count in sorted(each for each in steps if all(each)):
        for n, (shorter, times) in enumerate(joined):
            if stride % shorter == 0 and stride <= shorter * (times + 1):
                joined[n] = (shorter, times + count * stride // shorter)
                break
        else:
            joined.append((stride, count))
    return joined
