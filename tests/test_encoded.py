"""``Encoded``, and encodings that something else has claimed inside a lookup."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.testing import assert_close

import pe_kernels as pe
from tests.support import watching
from tests.support.oracle import Part, Recipe, assert_rounded, assert_same_bits, counting

RECIPES = {
    "none": Recipe("none", 8),
    "sinusoidal": Recipe("sinusoidal", 8, (Part(8),)),
    "rotary": Recipe("rotary", 8, (Part(4, "half", {"start": 2}),)),
    "learned": Recipe("learned", 8),
    "normalized": Recipe("normalized", 8),
}
IDS = torch.tensor([[0, 3, 4, 1, 3], [2, 0, 0, 3, 5]])


def hooked(module):
    module.register_forward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize("claimed", ["nothing", "lookup", "encoding"])
@pytest.mark.parametrize("encode_padding", [True, False])
@pytest.mark.parametrize("name", RECIPES)
def test_values_and_gradients(device, name, encode_padding, claimed):
    recipe, lookup = RECIPES[name], nn.Embedding(6, 8, padding_idx=3, device=device)
    nn.init.normal_(lookup.weight)
    model = pe.Encoded(lookup, recipe.build(device), scale=2.0, encode_padding=encode_padding)
    if getattr(model, claimed, None) is not None:
        hooked(getattr(model, claimed))
    y = model(IDS.to(device), offset=7)

    exact = [each.detach().cpu().double().requires_grad_() for each in model.parameters()]
    rows = 2 * nn.functional.embedding(IDS, exact[0], padding_idx=3)
    expected, size = recipe.apply(rows, *counting(5, 7), *exact[1:])
    if not encode_padding:
        expected = torch.where((IDS == 3)[..., None], rows, expected)
    assert_rounded(y, expected, size)
    grad = torch.randn(y.shape)
    found = torch.autograd.grad(y, list(model.parameters()), grad.to(device))
    wanted = torch.autograd.grad(expected, exact, grad.double())
    assert_close(found, wanted, check_dtype=False, check_device=False, rtol=1e-5, atol=1e-5)


def test_it_is_one_pass_until_the_lookup_is_claimed_and_again_afterwards():
    model = pe.Encoded(nn.Embedding(6, 8), pe.Sinusoidal(8), scale=3.0)
    assert watching.ops(model, IDS) == ["pe_kernels.embed"]
    handle = model.lookup.register_forward_hook(lambda module, ids, rows: rows + 1)
    assert watching.ops(model, IDS) == ["aten.embedding", "aten.add", "pe_kernels.add"]
    assert_close(model(IDS), model.encoding((model.weight[IDS] + 1) * 3))
    handle.remove()
    assert watching.ops(model, IDS) == ["pe_kernels.embed"]


class Doubling(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Embedding(6, 8, max_norm=0.5),
        lambda: nn.Embedding(6, 8, scale_grad_by_freq=True),
        lambda: nn.Embedding(6, 8, sparse=True),
        lambda: Doubling(6, 8),
        lambda: nn.Sequential(nn.Embedding(6, 8), nn.Tanh()),
        lambda: nn.Sequential(nn.Embedding(6, 2), nn.Linear(2, 8)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Embedding(6, 8)),
    ],
)
def test_any_lookup_keeps_its_own_meaning(build):
    lookup, rope = build(), pe.Rotary(8, layout="half")
    twin = copy.deepcopy(lookup)
    y, expected = pe.Encoded(lookup, rope, scale=3.0)(IDS), rope(twin(IDS) * 3)
    assert_close(y, expected)
    torch.autograd.backward([y, expected], [torch.randn(y.shape)] * 2)
    for ours, theirs in zip(lookup.parameters(), twin.parameters(), strict=True):
        assert ours.grad.layout == theirs.grad.layout
        assert_close(ours.grad.to_dense(), theirs.grad.to_dense())


def test_a_backward_hook_on_the_lookup_runs():
    model, seen = pe.Encoded(nn.Embedding(6, 8), pe.Sinusoidal(8), scale=3.0), []
    model.lookup.register_full_backward_pre_hook(lambda module, grads: seen.extend(grads))
    model(IDS).sum().backward()
    assert_close(seen, [torch.full((2, 5, 8), 3.0)])


@pytest.mark.parametrize("claimed", ["lookup", "encoding"])
@pytest.mark.parametrize("name", ["sinusoidal", "rotary", "axial"])
@pytest.mark.parametrize(
    ("shape", "seq_dim", "positions"),
    [
        ((5,), None, (5,)),
        ((5, 2), 0, (5, 2)),
        ((2, 5, 3), -2, (2, 5)),
        ((2, 3, 5), None, (2, 3, 5)),
        ((5, 2, 3), 0, (5, 2, 3)),
    ],
)
def test_a_claim_changes_no_meaning_of_an_argument(claimed, name, shape, seq_dim, positions):
    encoding = pe.Axial(*[pe.Sinusoidal(4)] * 2) if name == "axial" else RECIPES[name].build()
    model = pe.Encoded(nn.Embedding(6, 8), encoding, scale=2.0, dropout=0.5, seq_dim=seq_dim)
    ids, positions = (
        torch.randint(6, shape),
        torch.randint(99, positions + (2,) * (name == "axial")),
    )
    offset = torch.tensor([3, 2**30] if len(shape) > 1 else 3)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(model(ids, positions=positions, offset=offset))
        hooked(getattr(model, claimed))
    assert_close(*results, check_stride=True)
    assert 0.25 < results[1].eq(0).float().mean() < 0.75
    assert model.eval()(ids, positions=positions).ne(0).all()


def test_weight_ties_and_the_state_dict_has_the_lookups_key():
    model, head = pe.Encoded(nn.Embedding(6, 8), pe.Sinusoidal(8)), nn.Linear(8, 6, bias=False)
    model.weight = head.weight
    assert model.lookup.weight is head.weight is model.weight
    assert list(model.state_dict()) == ["lookup.weight"]
    assert_same_bits(pickle.loads(pickle.dumps(model))(IDS), model(IDS))


@pytest.mark.parametrize("claimed", [False, True])
def test_it_compiles_and_exports(claimed):
    model = pe.Encoded(nn.Embedding(6, 8, padding_idx=0), pe.Learned(9, 8), scale=3.0)
    model.encode_padding = False
    if claimed:
        model.lookup.register_forward_hook(lambda module, ids, rows: rows + 1)
    torch.compiler.reset()
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(IDS), model(IDS))
    shapes = {"ids": {1: torch.export.Dim("length")}}
    for strict in (False, True):
        program = torch.export.export(model, (IDS,), dynamic_shapes=shapes, strict=strict)
        assert_close(program.module()(IDS[:, :3]), model(IDS[:, :3]))


@pytest.mark.parametrize("part", [(..., slice(4)), (slice(None), slice(2)), (slice(1),)])
def test_a_slice_of_the_lookups_result_is_refused(part):
    model = pe.Encoded(nn.Embedding(6, 8), None)
    model.lookup.register_forward_hook(lambda module, ids, rows: rows[part])
    with pytest.raises(ValueError, match=r"shape \(2, 5, 8\), got .*use_local_output=False"):
        model(IDS)


class Halved(pe.Sinusoidal):
    def forward(self, x, offset=0):
        return super().forward(x, offset=offset) / 2


class Swapped(pe.Rotary):
    def forward(self, x, k, seq_dim):
        return super().forward(k, x, seq_dim=seq_dim)


def test_a_subclass_with_its_own_forward_is_called():
    embedding = pe.Embedding(6, 8, Halved(8), scale=3.0)
    expected = pe.Sinusoidal(8)(embedding.weight[IDS] * 3, offset=4) / 2
    assert_close(embedding(IDS, offset=4), expected)
    assert_close(pe.embed(IDS, embedding.weight, Halved(8), scale=3.0, offset=4), expected)

    q, k, weight = *torch.randn(2, 1, 2, 3, 8), torch.rand(8)
    expected = pe.norm_rotate(k, q, pe.Rotary(8, layout="half"), None, weight, seq_dim=2)
    assert_close(pe.norm_rotate(q, k, Swapped(8, layout="half"), weight, seq_dim=2), expected)


def test_a_subclass_with_its_own_call_is_called():
    class Doubling:
        def __call__(self, x, **options):
            return 2 * super().__call__(x, **options)

    class Adding(Doubling, pe.Sinusoidal):
        pass

    class Turning(Doubling, pe.Rotary):
        pass

    embedding = pe.Embedding(6, 8, Adding(8), scale=1.0)
    plain = pe.Sinusoidal(8)(embedding.weight[IDS])
    assert_close(embedding(IDS), 2 * plain)
    assert_close(pe.embed(IDS, embedding.weight, Adding(8)), 2 * plain)

    q = torch.randn(2, 5, 8)
    expected = 2 * pe.Rotary(8, layout="half")(nn.functional.rms_norm(q, [8], eps=1e-6))
    assert_close(pe.norm_rotate(q, None, Turning(8, layout="half")), expected)
    with pytest.raises(TypeError, match="hook or subclass the Axial"):
        pe.Axial(Adding(4), Adding(4))


def test_an_axial_refuses_a_part_that_it_would_have_to_call():
    for part in (Halved(4), hooked(pe.Sinusoidal(4))):
        with pytest.raises(TypeError, match="encodings must have no hook and no forward"):
            pe.Axial(part, part)
    axial, x = pe.Axial(*[pe.Rotary(4, layout="half")] * 2), torch.randn(6, 8)
    place = {"positions": pe.positions.grid(2, 3)}
    calls = [
        lambda: axial(x, **place),
        lambda: pe.norm_rotate(x, None, axial, **place),
        lambda: pe.embed(torch.arange(6), x, axial, **place),
    ]
    with axial.encodings[1].register_forward_hook(lambda *_: None):
        for call in calls:
            with pytest.raises(TypeError, match="hook or subclass the Axial"):
                call()
    assert all(call().shape == (6, 8) for call in calls)


@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_a_hook_on_every_module_fires_for_the_lookup_and_the_encoding(kind):
    rope, seen = pe.Axial(pe.Rotary(8, layout="half")), []
    model, place = pe.Encoded(nn.Embedding(6, 8), rope), {"positions": torch.arange(5)[:, None]}
    expected = model(IDS, **place)
    register = getattr(nn.modules.module, f"register_module_{kind}_hook")
    with register(lambda module, *_: seen.append(module)):
        assert_close(model(IDS, **place), expected)
        pe.norm_rotate(expected, None, rope, **place)
    assert [seen.count(each) for each in (model, model.lookup, rope)] == [1, 1, 2]
    assert watching.ops(lambda: model(IDS, **place)) == ["pe_kernels.embed"]


@pytest.mark.parametrize("how", ["plain", "hooked", "wrapped", "quantised"])
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_later_padding_idx_applies_on_every_path(how):
    lookup = nn.Embedding(6, 8, padding_idx=0)
    inner = {"hooked": hooked, "wrapped": nn.Sequential}.get(how, lambda x: x)(lookup)
    model = pe.Encoded(inner, pe.Normalized(1), encode_padding=False)
    for padding_idx, row in ((-1, 5), (None, 99)):
        lookup.padding_idx, used = padding_idx, model
        if how == "quantised":
            config = {"lookup": torch.ao.quantization.float_qparams_weight_only_qconfig}
            used = torch.ao.quantization.quantize_dynamic(model, config)
        added = (used(IDS) - used.lookup(IDS))[..., 0]
        assert_close(added, torch.arange(5.0) * (row != IDS))


def test_a_weight_that_the_lookup_would_not_read_is_refused():
    model = pe.Encoded(nn.Sequential(nn.Embedding(6, 8)), None)
    with pytest.raises(AttributeError, match="needs a lookup that has one, got a Sequential"):
        model.weight = nn.Parameter(torch.ones(6, 8))


def test_a_subclass_without_one_stays_in_the_pass():
    class Usual(pe.Sinusoidal):
        def __init__(self):
            super().__init__(8)

    assert watching.ops(pe.Embedding(6, 8, Usual()), IDS) == ["pe_kernels.embed"]


def test_a_lookup_that_projects_its_rows():
    class Factorised(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).repeat(1, 1, 2)

    lookup, encoding, ids = Factorised(7, 4), pe.Sinusoidal(8), torch.tensor([[1, 5, 2]])
    assert torch.equal(pe.Encoded(lookup, encoding)(ids), encoding(lookup(ids)))


@pytest.mark.parametrize("method", ["forward", "__call__"])
@pytest.mark.parametrize(
    ("given", "function"),
    [
        (IDS, lambda ids, encoding: pe.embed(ids, torch.ones(6, 8), encoding)),
        (torch.ones(5, 8), lambda x, encoding: pe.norm_rotate(x, None, encoding)),
        (torch.ones(5, 24), lambda qkv, encoding: pe.split_qkv(qkv, encoding, heads=1)),
    ],
    ids=["embed", "norm_rotate", "split_qkv"],
)
def test_a_subclass_cannot_hand_itself_to_the_fused_functions(method, given, function):
    def handing(self, *inputs, **options):
        return function(given, self)

    own = type("Own", (pe.Rotary,), {method: handing})(8, layout="half")
    for _ in range(2):
        with pytest.raises(TypeError, match="Keep a plain encoding as a child"):
            own(given)


def test_a_new_lookup_brings_its_own_padding_and_width():
    model = pe.Encoded(nn.Embedding(6, 4), pe.Normalized(5), encode_padding=False)
    model.lookup = nn.Embedding(6, 8, padding_idx=3)
    expected = model(IDS)
    model.lookup = nn.Sequential(model.lookup)
    assert_close(model(IDS), expected)
    assert not expected[IDS == 3].any()


def test_a_hooked_encoding_does_not_hide_a_weight_without_its_input():
    rope = hooked(pe.Rotary(8, layout="half"))
    with pytest.raises(ValueError, match="k_weight"):
        pe.norm_rotate(torch.randn(5, 8), None, rope, None, torch.ones(8))


def test_a_compiled_lookup_sees_a_forward_that_is_set_on_its_encoding():
    torch.compiler.reset()
    model = pe.Embedding(6, 8, pe.Sinusoidal(8))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(IDS)
    model.encoding.forward = torch.tanh
    assert_close(compiled(IDS), model.weight[IDS].tanh())


@pytest.mark.parametrize("hooked", ["forward", "backward"])
def test_a_checkpoint_that_is_hooked_in_only_one_of_its_runs(hooked):
    rope, q = pe.Rotary(8, layout="half"), torch.randn(5, 8, requires_grad=True)

    def step(q):
        return pe.norm_rotate(q, None, rope, positions=torch.arange(5)).sin().sum()

    def hook(run):
        is_hooked = run == hooked
        return (
            rope.register_forward_hook(lambda *_: None) if is_hooked else contextlib.nullcontext()
        )

    with hook("forward"):
        loss = torch.utils.checkpoint.checkpoint(step, q, use_reentrant=False)
    with hook("backward"):
        found = torch.autograd.grad(loss, q)
    assert_close(found, torch.autograd.grad(step(q), q))
