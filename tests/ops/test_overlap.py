"""Against the sets of bytes themselves."""

import contextlib
import itertools
import random

import pytest
import torch

import pe_kernels as pe
from pe_kernels.ops.rope.footprints import Footprint, overlap, overlaps_itself
from tests.support import ops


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


def test_the_cpp_op_tells_the_same():
    rng, outcomes, memory = random.Random(0), set(), torch.zeros(1000)
    rope = pe.Rotary(2, layout="half")._spec

    def view(shape):
        strides = [*(rng.choice([0, 1, 2, 3, 4, 5, 8, 12, 16, 24, 61]) for _ in shape[1:]), 1]
        start = rng.randint(0, 30)
        cells = torch.arange(1000).as_strided(shape, strides, start).flatten().tolist()
        return memory.as_strided(shape, strides, start), cells

    for _ in range(3000):
        shape = [*(rng.randint(1, 4) for _ in range(rng.randint(1, 3))), 2]
        (x, read), (out, written) = view(shape), view(shape)
        expected = None
        if len(set(written)) < len(written):
            expected = "memory of its own"
        elif read != written and not set(read).isdisjoint(written):
            expected = "overlaps x"
        outcomes.add(expected)
        with pytest.raises(ValueError, match=expected) if expected else contextlib.nullcontext():
            ops.call_cpp(ops.rope_args(x, rope, seq_dim=0).into([out]))
    assert len(outcomes) == 3


def test_the_cpp_op_tells_large_slices_apart():
    fused, rope = torch.zeros(2, 600, 48, 16), pe.Rotary(16, layout="half")._spec
    q, k, _ = fused.split((32, 8, 8), 2)
    ops.call_cpp(ops.rope_args(q, rope, k=k, seq_dim=1).into([q, k]))
    ops.call_cpp(ops.rope_args(fused[:, ::2], rope, seq_dim=1).into([fused[:, 1::2]]))
    ops.call_cpp(ops.rope_args(q[:, :240:3, :8], rope, seq_dim=1).into([k[:, :560:7]]))
