"""Repeats a call with `out`, and checks every byte of the memory around it."""

import torch

from tests.support.draws import scatter
from tests.support.oracle import assert_same_bits


def whole(x):
    """All of its storage, as a flat tensor."""
    return x.new_empty(0).set_(x.untyped_storage())


def check(call, inputs, outs, expected):
    """`call(*inputs, out=...)` writes `expected`, and nothing else."""
    wanted = {}
    for x in (*inputs, *outs):
        wanted.setdefault(x.untyped_storage(), (whole(x), whole(x).clone()))
    for out, y in zip(outs, expected, strict=True):
        _, memory = wanted[out.untyped_storage()]
        memory.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(y.detach())
    with torch.no_grad():
        returned = call(*inputs, out=tuple(outs) if len(outs) == 2 else outs[0])
    returned = returned if len(outs) == 2 else [returned]
    assert all(a is b for a, b in zip(returned, outs, strict=True))
    for actual, memory in wanted.values():
        assert_same_bits(actual, memory)


def check_drawn(rng, call, inputs, expected):
    """Each output is in place or not, with drawn strides and alignment."""
    inputs, outs = [x.detach() for x in inputs], []
    for n, x in enumerate(inputs):
        out = None
        while out is None or (out.stride(-1) != 1 and out.shape[-1] != 1):
            out = scatter(rng, x.clone(memory_format=torch.contiguous_format), x.device)
        if rng.random() < 0.6:
            inputs[n] = out if rng.random() < 0.5 else out.view_as(out)
        else:
            out.fill_(7)
        outs.append(out)
    check(call, inputs, outs, expected)
