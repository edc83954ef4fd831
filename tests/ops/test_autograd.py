"""Gradients of every order, and who sees a call."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import pe_kernels as pe
from pe_kernels.core import backends
from pe_kernels.ops.embed.schema import EmbedArgs
from tests.support import ops, oracle, torchscript
from tests.support.oracle import Part, Recipe, assert_rounded

ROTARY = Recipe("rotary", 8, (Part(8, "half"),))
ROPE = pe.Rotary(4, layout="interleaved", start=1, gain=1.2)
IDS = torch.tensor([[0, 2, 2], [1, 3, 2]])


def learned(table):
    module = pe.Learned(5, 6)
    del module.weight
    module.weight = table
    return module


def padded(weight, encoding):
    """The padding row gets no gradient on purpose, so it is a constant here."""
    weight = torch.cat((weight, weight.new_ones(1, 6)))
    ids = IDS.to(weight.device)
    return pe.embed(
        ids, weight, encoding, scale=1.5, padding_idx=-1, encode_padding=False, offset=1
    )


FUNCTIONS = {
    "add": (lambda x: pe.Sinusoidal(6)(x, scale=1.5), [(2, 3, 6)]),
    "learned": (lambda x, table: learned(table)(x, offset=2), [(2, 3, 6), (5, 6)]),
    "rotate": (lambda q, k: ROPE(q, k, offset=9, seq_dim=1), [(1, 3, 2, 6), (1, 3, 1, 6)]),
    "embed sinusoid": (lambda weight: padded(weight, pe.Sinusoidal(6)), [(3, 6)]),
    "embed rotary": (lambda weight: padded(weight, ROPE), [(3, 6)]),
    "embed learned": (lambda weight, table: padded(weight, learned(table)), [(3, 6), (5, 6)]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradcheck(name):
    function, shapes = FUNCTIONS[name]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert gradcheck(function, inputs, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, check_batched_grad=True)


@pytest.mark.parametrize("encoding", [pe.Sinusoidal(6), ROPE, pe.Normalized(3)], ids=str)
def test_gradcheck_of_positions(encoding):
    x, positions = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(3, 6), 3])
    assert gradgradcheck(lambda x, p: encoding(x, positions=p), (x, positions))
    assert gradcheck(lambda x, p: encoding(x, positions=p), (x, positions))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_second_derivatives_on_the_kernels_equal_those_in_float64(device, name):
    function, shapes = FUNCTIONS[name]
    values = [torch.randn(shape) for shape in shapes]

    def second(*where):
        inputs = [x.to(*where).detach().requires_grad_() for x in values]
        outputs = function(*inputs)
        loss = sum(y.pow(3).sum() for y in (outputs if name == "rotate" else [outputs]))
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        return [x.cpu() for x in torch.autograd.grad(sum(g.sum() for g in first), inputs)]

    with pe.use_backend("reference"):
        expected = [x.float() for x in second(torch.float64)]
    torch.testing.assert_close(second(device), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_of_any_strides(device, transposed):
    weight = torch.randn(4, 8, requires_grad=True)
    leaf, mix = weight.detach().to(device).requires_grad_(), torch.randn(8, 3, 2)

    def loss(y):
        return (y.permute(2, 1, 0) * mix.to(y.device)).sum() if transposed else y.sum()

    (actual,) = torch.autograd.grad(loss(pe.embed(IDS.to(device), leaf, ROTARY.build())), leaf)
    expected = loss(ROTARY.apply(weight.double()[IDS], *oracle.counting(3))[0])
    torch.testing.assert_close(actual.cpu(), torch.autograd.grad(expected, weight)[0])


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("other_requires_grad", [False, True])
def test_one_output_unused(device, used, other_requires_grad):
    pair = [torch.randn(3, 8, device=device, requires_grad=other_requires_grad) for _ in range(2)]
    pair[used].requires_grad_()
    outputs, grad = ROTARY.build()(*pair), torch.randn(3, 8)
    assert outputs[1 - used].requires_grad == other_requires_grad
    outputs[used].backward(grad.to(device))
    backward = ROTARY.apply(grad.double(), -torch.arange(3)[:, None], torch.tensor(0))
    assert_rounded(pair[used].grad, *backward)
    assert pair[1 - used].grad is None


def test_changing_positions_before_backward_is_an_error():
    positions = torch.arange(3)
    y = ROPE(torch.randn(3, 6, requires_grad=True), positions=positions)
    positions += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_offset_that_backward_does_not_need_may_change():
    x, offset = torch.randn(3, 6, requires_grad=True), torch.tensor(0)
    y = pe.Sinusoidal(6)(x, offset=offset, scale=2.0)
    offset += 3
    assert torch.autograd.grad(y.sum(), x)[0].eq(2).all()


@pytest.mark.parametrize("forward", ["reference", "cpp"])
@pytest.mark.parametrize("direct", [False, True])
def test_backward_runs_on_the_backend_of_forward(monkeypatch, forward, direct):
    weight, chosen, select = torch.randn(4, 6, requires_grad=True), [], backends.select
    with pe.use_backend(forward):
        y = ops.call(EmbedArgs(IDS, weight)) if direct else pe.embed(IDS, weight, None)
    monkeypatch.setattr(backends, "kernels_for", lambda *_: None)  # so that `select` is asked
    monkeypatch.setattr(backends, "select", lambda *a: chosen.append(select(*a)) or chosen[-1])
    with pe.use_backend("cuda"):
        y.sum().backward()
    assert chosen == [forward]


@pytest.mark.parametrize("watcher", ["dispatch mode", "function mode", "subclass", "jit.trace"])
def test_whatever_watches_torch_sees_the_registered_op(watcher):
    seen, x = [], torch.randn(3, 6)

    def record(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs or {})

    if watcher == "jit.trace":
        traced = torchscript.trace(ROPE, torch.zeros(3, 6))
        assert "pe_kernels::rope" in str(traced.graph) and torch.equal(traced(x), ROPE(x))
        return
    if watcher == "subclass":
        y = ROPE(x.as_subclass(Subclass))
        assert type(y) is Subclass
    else:
        bases = {"dispatch mode": TorchDispatchMode, "function mode": TorchFunctionMode}
        hook = f"__torch_{watcher.split()[0]}__"
        with type("Mode", (bases[watcher],), {hook: record})():
            y = ROPE(x)
    assert seen.count(torch.ops.pe_kernels.rope.default) == 1 and torch.equal(y, ROPE(x))


def test_a_functional_graph_that_is_not_a_compilers_can_be_trained():
    from torch._functorch.aot_autograd import aot_export_module

    class Model(torch.nn.Module):
        def forward(self, x):
            return (ROPE(x) + x,)

    graph, _ = aot_export_module(Model(), (torch.randn(3, 6),), trace_joint=False)
    x = torch.randn(3, 6, requires_grad=True)
    found, expected = (torch.autograd.grad(f(x)[0].sum(), x) for f in (graph, Model()))
    torch.testing.assert_close(found, expected)


def test_an_error_of_a_hook_is_raised_once():
    packed = []

    def pack(x):
        packed.append(x)
        raise ValueError("no room")

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x)
    with hooks, pytest.raises(ValueError, match="no room"):
        pe.embed(IDS, torch.randn(4, 6, requires_grad=True), None)
    assert len(packed) == 1


def test_meta_tensors_give_shapes_and_gradients():
    embedding = pe.Embedding(9, 6, ROPE, device="meta")
    y = embedding(IDS.to("meta"))
    y.sum().backward()
    assert y.is_meta and y.shape == (2, 3, 6) and embedding.weight.grad.shape == (9, 6)


def test_a_result_is_no_view_whatever_its_rank():
    rope, x = pe.Rotary(8, layout="half"), torch.randn(2, 5, 2, 3, 8)
    with torch.no_grad():
        results = [rope(x, seq_dim=1), *rope.cos_sin(torch.zeros(2, 3, 2, dtype=torch.int64))]
    for y in results:
        factor = torch.ones((), requires_grad=True)
        total = y.sum()
        y.mul_(factor).sum().backward()
        torch.testing.assert_close(factor.grad, total)
