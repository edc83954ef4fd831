"""Runs a stage of `make gpu` on the mock of CUDA, with small shapes.

    python -m tests.support.mock_cuda -m tests.support.rehearse -m MODULE ARGUMENTS...

It shows that the stage runs and saves its results. Its times mean nothing.
"""

import dataclasses
import runpy
import sys

import torch
from torch._inductor import config

from benchmarks import (
    accumulation,
    angles,
    attention,
    input_layers,
    measure,
    peers,
    projections,
    small_calls,
    step,
    workloads,
)
from examples.model import Size
from tests.support import backends


def small(work):
    sizes = {"batch": 2, "length": 3, "vocabulary": 50, "q_heads": 2, "k_heads": 2}
    fields = vars(work)
    sizes = {name: min(size, fields[name]) for name, size in sizes.items() if name in fields}
    if fields.get("dropout"):
        sizes["length"] = 32  # enough elements to show the rate
    if fields["per_row"]:
        sizes["length"] = 8  # room for padding
    return dataclasses.replace(work, **sizes)


def main():
    _, flag, module, *arguments = sys.argv
    assert flag == "-m" and backends.MOCK, "give -m MODULE, on the mock"
    for works in (workloads.MAIN, workloads.VARIANTS, workloads.ONE_TOKEN, workloads.LENGTHS):
        works[:] = dict.fromkeys(map(small, works))
    accumulation.WORK = small(accumulation.WORK)
    for name, (work, shape) in angles.WORK.items():
        grid = dataclasses.replace(small(work), length=4)
        angles.WORK[name] = (grid, (*(min(size, 2) for size in shape[:-1]), *shape[-1:]))
    for name, work in projections.WORK.items():
        sizes = {"batch": min(work.batch, 2), "lengths": (3,) * len(work.lengths)}
        projections.WORK[name] = dataclasses.replace(work, **sizes, q_heads=4, k_heads=2)
    for name, work in attention.WORK.items():  # too short for FlexAttention, which needs Inductor
        attention.WORK[name] = work._replace(queries=min(work.queries, 4), keys=4, batch=1)
    for name, work in input_layers.WORK.items():
        input_layers.WORK[name] = work._replace(batch=min(work.batch, 2), length=4, width=16)
    input_layers.STEP = input_layers.STEP._replace(batch=2, length=4, width=24)
    input_layers.VOCABULARY, input_layers.LAYERS = 50, 1
    small_calls.CHAINED = small_calls.LAYERS = 1
    size = Size(length=8, width=32, heads=2, layers=1, vocabulary=50)
    step.SETTINGS["cuda"] = (2, size, torch.float32)
    measure.ROUNDS, wall_seconds = 2, measure.wall_seconds
    measure.wall_seconds = lambda run, device, calls=1: wall_seconds(run, device)
    # Neither their kernels nor Inductor's would compute.
    peers.PEERS["cuda"], peers.NORM_PEERS["cuda"], config.fallback_by_default = {}, {}, True
    sys.argv[:] = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
