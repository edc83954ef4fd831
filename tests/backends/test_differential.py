"""Every backend against float64, and so against each other, over random calls."""

import os
import random

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.support import angle_cases, backends, cases, norm_cases, oracle, split_cases, sum_cases

# Each Triton case is a compilation, or seconds in the interpreter.
COUNTS = {"reference": 200, "cpp": 400, "cuda": 250, "triton": 60}
NORM_COUNTS = {"reference": 200, "cpp": 300, "cuda": 120, "triton": 12}
SPLIT_COUNTS = {"reference": 120, "cpp": 250, "cuda": 80, "triton": 8}
ANGLE_COUNTS = {"reference": 100, "cpp": 150, "cuda": 50, "triton": 8}
SUM_COUNTS = {"reference": 120, "cpp": 250, "cuda": 100, "triton": 16}
CHECKS = {
    "encode": (cases.check, COUNTS),
    "norm_rotate": (norm_cases.check, NORM_COUNTS),
    "split_qkv": (split_cases.check, SPLIT_COUNTS),
    "embed_sum": (sum_cases.check, SUM_COUNTS),
    "table": (angle_cases.check_table, ANGLE_COUNTS),
    "learned": (angle_cases.check_learned, ANGLE_COUNTS),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CHECKS)
def test_drawn_calls(any_device, name):
    check, counts = CHECKS[name]
    count = int(os.environ.get("PE_KERNELS_CASES") or counts[backends.current()])

    @settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # a smaller seed is no simpler a call
        suppress_health_check=list(HealthCheck),
    )
    @given(st.randoms(note_method_calls=False, use_true_random=True))
    def run(rng):
        check(rng, any_device)

    run()


@pytest.mark.parametrize("batch", range(4))
def test_numbered_calls(device, batch):
    count = COUNTS[backends.current()] // 8
    for seed in range(batch * count, (batch + 1) * count):
        cases.check(random.Random(seed), device)


def test_the_check_can_fail(monkeypatch):
    lookup = torch.nn.functional.embedding
    monkeypatch.setattr(cases.pe, "embed", lambda ids, weight, *_, **__: lookup(ids, weight) * 1.01)
    with pytest.raises(AssertionError, match="wrong"):
        cases.check_embed(random.Random(1), torch.device("cpu"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spoiled", range(3), ids=["values", "gradient", "weight's gradient"])
def test_the_check_of_a_norm_can_fail(dtype, spoiled):
    x, weight = (torch.randn(shape).to(dtype).requires_grad_() for shape in [(4, 16), 16])
    y, grad = (
        torch.nn.functional.rms_norm(x.double(), [16], weight.double(), 1e-6),
        x.detach().cos(),
    )
    results = [each.to(dtype) for each in (y, *torch.autograd.grad(y, (x, weight), grad))]
    law = norm_cases.Law(oracle.Recipe("none", 16), *oracle.counting(4))
    law.check(x, weight, results[0], grad, *results[1:])
    results[spoiled] = results[spoiled] * (1 + max(torch.finfo(dtype).eps, 2e-5))
    with pytest.raises(AssertionError, match="wrong"):
        law.check(x, weight, results[0], grad, *results[1:])
