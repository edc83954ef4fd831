"""What the tests in this folder share."""

import itertools

import torch
from torch.profiler import ProfilerActivity, profile

import pe_kernels as pe
from pe_kernels.ops.common import constants
from tests.support import backends, mock_cuda
from tests.support.oracle import Part, Recipe

ROTARY = Recipe("rotary", 64, (Part(64, "half"),))
LONG = 24 if backends.MOCK else 4096  # tokens
NEW_BASES = itertools.count(7777.0)  # an encoding that a graph has captured is never evicted


class Model(torch.nn.Module):
    def __init__(self, base=10000.0):
        super().__init__()
        self.embedding = pe.Embedding(50, 64, pe.Sinusoidal(64, base=base), scale=8.0)
        self.rope = pe.Rotary(64, layout="half", base=base)

    def forward(self, ids, positions):
        x = self.embedding(ids, positions=positions)
        q, k = self.rope(x, x * 2, positions=positions)
        return q + k


def step(model, weight, ids, positions):
    y = model(ids, positions)
    return y.detach(), torch.autograd.grad(y, weight, y.detach())[0]


def evict_every_encoding(device):
    """From the caches of their constants, in C++ and in Python."""
    constants.cached.cache_clear()
    for base in torch.rand(300, dtype=torch.float64).tolist():
        pe.Sinusoidal(2, base=1 + base)(torch.ones(1, 2, device=device))


def inputs(device, length=LONG // 2):
    ids = torch.randint(50, (2, length), device=device)
    return ids, torch.randint(2**30, (length,), device=device)


def captured(run):
    """A graph of `run`, after one call on the same stream, and the graph's results."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    with torch.cuda.graph(graph, stream=side):
        return graph, run()


def launches(run):
    """How many kernels `run` launches, and its result."""
    torch.cuda.synchronize()
    if backends.MOCK:
        before, result = mock_cuda.controls().launches, run()
        return mock_cuda.controls().launches - before, result
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        result = run()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profiler.events()), result
