"""Points 5 to 7 of the numerical contract in docs/numerics.md: memory and state."""

import copy
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import pe_kernels as pe
from tests.support import backends, oracle, processes
from tests.support.oracle import Part, Recipe, assert_rounded, assert_same_bits

ROTARY = Recipe("rotary", 16, (Part(16, "half"),))
FIXED = {
    "sinusoidal": lambda: pe.Sinusoidal(16, shift=1, layout="half"),
    "rotary": lambda: pe.Rotary(8, layout="half", frequencies=[1, 0.3, 0, -2], start=4),
    "axial": lambda: pe.Axial(pe.Sinusoidal(8), pe.Sinusoidal(8), axes=(0, 0)),
    "normalized": lambda: pe.Normalized(7),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_5_a_long_call_takes_little_more_memory_than_its_output():
    result = processes.script(
        """
        import torch, pe_kernels as pe
        from benchmarks.measure import peak_bytes

        weight, ids = torch.randn(100, 512), torch.randint(100, (1, 2**18))
        sinusoid, rope = pe.Sinusoidal(512), pe.Rotary(512, layout="half")
        x = pe.embed(ids, weight, None)
        calls = [lambda: pe.embed(ids, weight, sinusoid), lambda: sinusoid(x), lambda: rope(x)]
        print(*(peak_bytes(call, x.device) / x.nbytes for call in calls))
        """,
        PE_KERNELS_BACKEND="cpp",
    )
    ratios = [float(each) for each in result.stdout.split()]
    assert len(ratios) == 3 and all(0.99 < ratio <= 1.03 for ratio in ratios), ratios


def test_5_backward_saves_no_activations(device):
    saved = []
    ids, positions = torch.randint(9, (2, 5), device=device), torch.arange(5, device=device)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        x = pe.Embedding(9, 16, pe.Learned(5, 16)).to(device)(ids, positions=positions)
        ROTARY.build()(pe.Sinusoidal(16)(x), x)
    assert {each.data_ptr() for each in saved} == {ids.data_ptr(), positions.data_ptr()}


def test_6_inputs_and_gradients_are_never_written(device):
    def make(*shape):
        return torch.randn(*shape, device=device)

    q, k, weight = (x.requires_grad_() for x in (make(2, 3, 5, 16), make(2, 1, 5, 16), make(7, 16)))
    ids, positions = torch.randint(7, (2, 5), device=device), torch.arange(5, device=device)
    grads = [make(2, 3, 5, 16), make(2, 1, 5, 16), make(2, 5, 16)]
    tensors = [q, k, weight, ids, positions, *grads]
    before = [x.detach().clone() for x in tensors]
    rope = ROTARY.build()
    outputs = [*rope(q, k, positions=positions, seq_dim=2), pe.embed(ids, weight, rope, scale=2.0)]
    torch.autograd.backward(outputs, grads)
    assert all(map(torch.equal, tensors, before))


VIEWS = {
    "contiguous": (lambda x: x, (0, 1, 2)),
    "transposed": (lambda x: x.transpose(1, 2), (0, 2, 1)),
    "sequence first": (lambda x: x.permute(1, 2, 0, 3), (2, 0, 1)),
    "sliced": (lambda x: x[1:, ::2, 1:].transpose(0, 1), (1, 0, 2)),
    "broadcast": (lambda x: x[:, :1].expand(-1, 2, -1, -1), (0, 1, 2)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_6_outputs_are_dense_in_the_inputs_order_and_views_are_not_copied(device, name):
    view, order = VIEWS[name]
    x = view(torch.randn(3, 4, 5, 40, device=device)[..., 8:24])
    rope, positions = ROTARY.build(), torch.randint(50, x.shape[::2], device=device)
    rope(x, positions=positions, seq_dim=2)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        y = rope(x, positions=positions, seq_dim=2)
    assert y.permute(*order, 3).is_contiguous()
    where = positions.cpu()[:, None, :, None]
    assert_rounded(y, *ROTARY.apply(x.cpu().double(), where, torch.tensor(0)))
    if backends.current() != "reference":
        ops = {event.name for event in profiler.events() if event.name.startswith("aten::")}
        assert ops <= {"aten::new_empty_strided", "aten::empty_strided", "aten::empty_like"}


def test_6_channels_end_up_innermost(device):
    x = torch.randn(2, 16, 5, device=device).transpose(1, 2)
    y = ROTARY.build()(x)
    assert y.is_contiguous()
    assert_rounded(y, *ROTARY.apply(x.cpu().double(), *oracle.counting(5)))


def test_6_outputs_may_be_written_in_place(device):
    x = torch.randn(5, 2, 16, device=device, requires_grad=True)
    for encoding in (ROTARY.build(), pe.Sinusoidal(16)):
        y = encoding(x.transpose(0, 1))
        (expected,) = torch.autograd.grad((y * 2).sum(), x, retain_graph=True)
        assert torch.equal(torch.autograd.grad(y.mul_(2).sum(), x)[0], expected)


@pytest.mark.parametrize("tokens", [(0, 3), (3, 0), (0,)])
def test_6_empty_input(device, tokens):
    embedding = pe.Embedding(4, 16, pe.Learned(3, 16)).to(device)
    x = embedding(torch.zeros(tokens, dtype=torch.int64, device=device))
    q, k = ROTARY.build()(pe.Sinusoidal(16)(x), x)
    assert q.shape == k.shape == (*tokens, 16)
    (q.sum() + k.sum()).backward()
    assert all(not weight.grad.any() for weight in embedding.parameters())


def test_6_lazily_negated_and_zero_tensors(device):
    x, rope = torch.randn(5, 16, device=device), ROTARY.build()
    assert torch.equal(rope(x._neg_view()), rope(-x))
    assert not rope(torch._efficientzerotensor(5, 16, device=device)).any()


def run(module, device):
    positions = torch.tensor([3, 70000, 9], device=device)
    if isinstance(module.encoding, pe.Axial):
        positions = positions[:, None]
    return module(torch.tensor([1, 0, 2], device=device), positions=positions)


@pytest.mark.parametrize("name", FIXED)
def test_7_fixed_encodings_have_no_state_and_survive_copies_and_meta(device, name):
    def build():
        return pe.Embedding(3, 16, FIXED[name](), scale=2.0)

    original = build().to(device)
    state, expected = original.state_dict(), run(original, device)
    assert list(state) == ["weight"]
    with torch.device("meta"):
        emptied, assigned = build(), build()
    emptied.to_empty(device=device).load_state_dict(state)
    assigned.load_state_dict(state, assign=True)
    for other in (copy.deepcopy(original), pickle.loads(pickle.dumps(original)), emptied, assigned):
        assert_same_bits(run(other, device), expected)


def test_7_survives_transformers_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.parts = nn.ModuleList(pe.Embedding(3, 16, make()) for make in FIXED.values())
            self.post_init()

    original = Model(transformers.PretrainedConfig())
    original.save_pretrained(tmp_path)
    for a, b in zip(original.parts, Model.from_pretrained(tmp_path).parts, strict=True):
        assert_same_bits(run(a, "cpu"), run(b, "cpu"))
