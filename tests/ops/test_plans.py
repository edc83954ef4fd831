"""What is remembered between calls, and what must not be."""

import gc
import weakref

import pytest
import torch

import pe_kernels as pe
from pe_kernels import backends
from pe_kernels.ops import plans
from tests.support import oracle
from tests.support.oracle import Part, Recipe, assert_rounded

SINUSOID = Recipe("sinusoidal", 8, (Part(8),))


@pytest.fixture
def planned(monkeypatch):
    """Gains an entry for each plan, since a plan is what selects a backend."""
    made, select = [], backends.select
    monkeypatch.setattr(backends, "select", lambda *call: made.append(call) or select(*call))
    plans.forget()
    return made


def test_lengths_batches_scales_and_offsets_share_one_plan(device, planned):
    weight, encoding = torch.randn(5, 8, device=device, requires_grad=True), SINUSOID.build()
    for n in range(1, 7):
        ids, scale = torch.randint(5, (1 + n % 3, n)), 1 + n / 4
        y = pe.embed(ids.to(device), weight, encoding, scale=scale, offset=n)
        rows = weight.detach().cpu().double()[ids] * scale
        assert_rounded(y, *SINUSOID.apply(rows, *oracle.counting(n, n)))
        (grad,) = torch.autograd.grad(y, weight, torch.ones_like(y))
        assert grad[:, 0].tolist() == (ids.flatten().bincount(minlength=5) * scale).tolist()
    assert len(planned) == 2  # forward and backward


def test_scales_and_offsets_share_one_fit(planned):
    x, encoding = torch.zeros(3, 8), SINUSOID.build()
    for n in range(5):
        encoding(x, scale=n + 0.5, offset=n)
    assert len(plans._fits) == 1


def test_a_full_cache_drops_only_its_oldest_entry(planned, monkeypatch):
    monkeypatch.setattr(plans, "_CAPACITY", 4)
    encoding, sizes = SINUSOID.build(), []
    for length in range(1, 9):
        encoding(torch.zeros(length, 8))
        sizes.append(len(plans._fits))
    assert sizes == [1, 2, 3, 4, 4, 4, 4, 4] and len(planned) == 1


X, IDS = torch.ones(2, 3, 8), torch.ones(2, 3, dtype=torch.int64)
ROPE, LEARNED = pe.Rotary(8, layout="half"), pe.Learned(4, 8)
# A good call, and a bad one that differs from it only in sizes or layout.
TWINS = {
    "width": (lambda x: ROPE(x), X, X[..., :6]),
    "positions": (lambda p: ROPE(X, positions=p), IDS, IDS[:, :2]),
    "offset": (lambda o: ROPE(X, offset=o), IDS[:, 0], IDS[0]),
    "k length": (lambda k: ROPE(X, k), X, X[:, :2]),
    "k width": (lambda k: ROPE(X, k), X, X[..., :4]),
    "table": (lambda t: pe.Learned.from_pretrained(t)(X), X[0], X[0, :, :4]),
    "padding": (lambda w: pe.embed(IDS, w, None, padding_idx=2), X[0], X[0, :2]),
    "no rows": (lambda w: pe.embed(IDS, w, None), X[0], X[0, :0]),
    "sparse": (lambda x: ROPE(x), X[0, 0, 0].expand(2, 3, 8), X.to_sparse()),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_plan_does_not_excuse_a_later_call_from_its_checks(name):
    call, good, bad = TWINS[name]
    call(good)
    with pytest.raises((ValueError, TypeError, IndexError), match="must"):
        call(bad)


def test_no_plan_keeps_a_tensor_alive(device, planned):
    weight = torch.randn(8, 5, device=device).T.requires_grad_()
    ids, positions = IDS.to(device).clone(), IDS.to(device, torch.int16)
    y = pe.embed(ids, weight, ROPE, positions=positions)
    (grad,) = torch.autograd.grad(y, weight, y)
    watched = [weakref.ref(x) for x in (weight, ids, positions, y, grad)]
    del weight, ids, positions, y, grad
    gc.collect()
    assert [each() for each in watched] == [None] * 5


def test_sparse_gradients_of_many_batches_share_few_plans(planned):
    weight = torch.randn(300, 8, requires_grad=True)
    for count in range(129, 257):
        y = pe.embed(torch.arange(count), weight, None, sparse=True)
        (grad,) = torch.autograd.grad(y, weight, torch.ones_like(y))
        assert torch.equal(grad.values(), torch.ones(count, 8))
    assert len(planned) == 1 + 8
