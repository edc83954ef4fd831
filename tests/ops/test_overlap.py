"""Against the sets of bytes themselves."""

import itertools
import random

from pe_kernels.ops.rope.footprints import Footprint, overlap, overlaps_itself


def draw(rng):
    shape = [rng.randint(1, 4) for _ in range(rng.randint(0, 4))]
    strides = [rng.choice([0, 1, 2, 3, 4, 5, 8, 12, 16, 24, 61]) for _ in shape]
    itemsize = rng.choice([1, 2, 4, 8])
    starts = [
        sum(i * stride * itemsize for i, stride in zip(index, strides, strict=True))
        for index in itertools.product(*map(range, shape))
    ]
    return Footprint.of(shape, strides, itemsize), [s + n for s in starts for n in range(itemsize)]


def test_small_tensors():
    rng, outcomes = random.Random(0), set()
    for _ in range(5000):
        (first, own), (second, other), distance = draw(rng), draw(rng), rng.randint(-150, 150)
        shared = not set(own).isdisjoint(each + distance for each in other)
        assert overlap(first, second, distance) == shared
        assert overlaps_itself(first) == (len(set(own)) < len(own))
        assert first.size == max(own) + 1
        outcomes.add((shared, overlaps_itself(first)))
    assert len(outcomes) == 4


def test_large_slices_of_one_buffer_are_told_apart():
    def heads(count, length=10**6, step=1):
        return Footprint.of((64, length, count, 128), (6144 * 10**6, 6144 * step, 128, 1), 2)

    assert not overlap(heads(32), heads(8), 2 * 4096) and overlap(heads(32), heads(8), 2 * 4095)
    assert not overlap(heads(8), heads(32), -2 * 4096) and not overlaps_itself(heads(48))
    assert not overlap(heads(48, 10**5, 2), heads(48, 10**5, 2), 2 * 6144)
    assert not overlap(heads(32, 10**5, 3), heads(8, 10**5, 7), 2 * 4096)
    assert not overlap(heads(48, 1000), heads(48, 1), 2 * 6144 * 1000)
