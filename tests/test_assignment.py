"""Assigning an attribute of a module applies, in compiled code too, or raises."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pe_kernels as pe

IDS, X = torch.tensor([[0, 3, 3], [5, 1, 0], [2, 2, 4]]), torch.randn(3, 3, 8)
GRID = {"positions": torch.tensor([[0, 1], [4, 2], [3, 9]])}
PARTS = {base: [pe.Sinusoidal(4, base=base)] * 2 for base in (9.0, 50.0)}
OPTIONS = {
    "encoding": (pe.Sinusoidal(8), pe.Rotary(8, layout="half")),
    "scale": (2.0, 3.0),
    "encode_padding": (False, True),
    "dropout": (0.5, 0.25),
    "seq_dim": (None, 0),
}
WEIGHT = {"device": (None, "meta"), "dtype": (None, torch.float64)}
WAVES = {
    "dim": (8, 4),
    "base": (50.0, 9.0),
    "layout": ("half", "interleaved"),
    "frequencies": (None, [1.0, 0.5, 0.25, 0.125]),
    "gain": (1.0, 2.0),
    "seq_dim": (None, 0),
}
# For each argument of each constructor: what the module is built with, and what is assigned.
ARGUMENTS = {
    pe.Embedding: OPTIONS
    | WEIGHT
    | {"num_embeddings": (6, 7), "embedding_dim": (8, 4)}
    | {"padding_idx": (0, -1), "sparse": (False, True)},
    pe.Encoded: OPTIONS | {"lookup": (nn.Embedding(6, 8, 0), nn.Embedding(6, 8, 3))},
    pe.Sinusoidal: WAVES | {"cos_first": (False, True), "shift": (None, 1.0)},
    pe.Rotary: WAVES | {"start": (None, 0), "axes": (None, (0, 0, 1, 1))},
    pe.LearnedRotary: {name: WAVES[name] for name in ("layout", "gain", "seq_dim")}
    | {"frequencies": (torch.rand(4), nn.Parameter(torch.rand(1, 4))), "start": (None, 0)}
    | {"freeze": (False, True)},
    pe.Axial: {"encodings": tuple(PARTS.values()), "axes": (None, (1, 0)), "seq_dim": (None, 0)},
    pe.Learned: WEIGHT | {"num_positions": (5, 9), "dim": (8, 4), "seq_dim": (None, 0)},
    pe.Normalized: {"length": (4.0, 9.0), "seq_dim": (None, 0)},
    pe.ALiBi: {"num_heads": (4, 3)},
    pe.RelativeBias: {"num_heads": (2, 3), "num_buckets": (8, 16)}
    | {"max_distance": (20, 40), "bidirectional": (True, False)},
}
APPLIES = {*OPTIONS, "padding_idx", "sparse", "lookup", "max_distance", "bidirectional"}
MODULES = [
    each
    for each in map(vars(pe).get, pe.__all__)
    if isinstance(each, type) and issubclass(each, nn.Module)
]


def build(kind, subclass=False, **changes):
    torch.manual_seed(0)
    given = copy.deepcopy({name: first for name, (first, _) in ARGUMENTS[kind].items()} | changes)
    return (type("Empty", (kind,), {}) if subclass else kind)(*given.pop("encodings", ()), **given)


def behaviour(module, run=None):
    """Its result and gradients."""
    torch.manual_seed(1)
    run = module if run is None else run
    if isinstance(module, (pe.ALiBi, pe.RelativeBias)):
        y = run(2, 60, offset=30)
    elif isinstance(module, (pe.Embedding, pe.Encoded)):
        y = run(IDS)
    else:
        y = run(X, **(GRID if isinstance(module, pe.Axial) else {}))
    weights = [each for each in module.parameters() if each.requires_grad]
    grads = torch.autograd.grad(y.sin().sum(), weights) if weights else ()
    return [y.detach(), *(each.to_dense() for each in grads), *(each.is_sparse for each in grads)]


@pytest.mark.parametrize("subclass", [False, True], ids=["ours", "subclass"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in MODULES for name in inspect.signature(kind).parameters],
)
def test_every_argument_of_every_module(kind, name, subclass):
    module, value = build(kind, subclass), ARGUMENTS[kind][name][1]
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    before = behaviour(module)
    is_encoding = isinstance(module, pe.nn.encoding.Encoding)
    applies = (name in APPLIES and not is_encoding) or kind is pe.ALiBi
    if not (applies or (kind is pe.LearnedRotary and name in ("frequencies", "freeze"))):
        for each in (value, nn.Parameter(torch.ones(())), nn.Identity()):
            with pytest.raises((AttributeError, TypeError), match=name):
                setattr(module, name, each)
        assert_close(behaviour(module), before, rtol=0, atol=0)
        return
    assert_close(behaviour(module, compiled), before)
    setattr(module, name, value)
    assert getattr(module, name) is value or getattr(module, name) == value
    twin = build(kind, **{name: value})
    twin.load_state_dict(module.state_dict())
    expected = behaviour(twin)
    with pytest.raises(AssertionError):  # or the value would prove nothing
        assert_close(before, expected)
    for run in (module, compiled, copy.deepcopy(module)):
        assert_close(behaviour(module if run is compiled else run, run), expected)


@pytest.mark.parametrize("kind", MODULES)
def test_whatever_reads_back_can_be_assigned_as_it_is(kind):
    module = build(kind, subclass=True)
    before = behaviour(module)
    for name in set(ARGUMENTS[kind]) - {"frequencies", *WEIGHT}:
        setattr(module, name, getattr(module, name))
    assert_close(behaviour(module), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "changes",
    [{"max_norm": 1.0}, {"max_norm": 2.0, "norm_type": 1.0}, {"scale_grad_by_freq": True}],
    ids=str,
)
def test_an_embedding_has_the_other_options_of_torchs(changes):
    ours = build(pe.Embedding, padding_idx=-1)
    theirs = build(
        pe.Encoded, lookup=nn.Embedding(6, 8, 5, _weight=ours.weight.detach(), **changes)
    )
    for name, value in changes.items():
        setattr(ours, name, value)
    assert_close(behaviour(ours), behaviour(theirs))
    assert_close(ours.weight, theirs.weight)


def test_a_learned_table_has_torchs_padding_idx_and_refuses_the_other_options():
    learned = pe.Learned(5, 8)
    learned.padding_idx = -4
    for y in (learned(X), pe.embed(IDS, torch.ones(6, 8), learned)):
        (grad,) = torch.autograd.grad(y.sum(), learned.weight)
        assert grad[:, 0].tolist() == [3, 0, 3, 0, 0]
    assert_close(learned(X), X + learned.weight[:3])
    for name, value in (("sparse", True), ("max_norm", 1.0), ("scale_grad_by_freq", True)):
        with pytest.raises(AttributeError, match=f"{name} must be .* on a Learned"):
            setattr(learned, name, value)


def test_sizes_follow_a_new_weight():
    embedding, bias = build(pe.Embedding), build(pe.RelativeBias)
    embedding.weight.data = torch.ones(9, 8)  # as transformers resizes one
    embedding.num_embeddings = 9
    embedding.weight, embedding.padding_idx = nn.Parameter(torch.randn(6, 8)), -1
    hooked = build(pe.Encoded, lookup=nn.Embedding(9, 8))
    hooked.lookup.register_forward_hook(lambda *_: None)
    hooked.weight, hooked.lookup.padding_idx = embedding.weight, -1
    fused = behaviour(embedding)[0]
    embedding.scale_grad_by_freq = True
    assert (embedding.num_embeddings, embedding.norm_type) == (6, 2)
    assert_close([behaviour(embedding)[0], behaviour(hooked)[0]], [fused, fused])
    wider = build(pe.RelativeBias, num_buckets=16, num_heads=3)
    bias.weight = wider.weight
    assert repr(bias) == repr(wider)
    assert_close(behaviour(bias), behaviour(wider))


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (pe.Embedding, "dropout", 2),
        (pe.Embedding, "dropout", nn.Dropout()),
        (pe.Encoded, "seq_dim", 0.5),
        (pe.Encoded, "lookup", None),
        (pe.Encoded, "max_norm", 1.0),
        (pe.Encoded, "padding_idx", 1),
        (pe.Embedding, "embed_scale", 5.0),
        (pe.ALiBi, "num_heads", 0),
        (pe.ALiBi, "slopes", torch.ones(4)),
        (pe.RelativeBias, "max_distance", 2),
        (pe.RelativeBias, "bidirectional", "no"),
        (pe.Learned, "padding_idx", 5),
    ],
)
def test_a_bad_value_changes_nothing(kind, name, value):
    module = build(kind)
    before = behaviour(module)
    with pytest.raises((AttributeError, TypeError, ValueError), match=name):
        setattr(module, name, value)
    assert_close(behaviour(module), before, rtol=0, atol=0)


class OwnDropout(pe.Embedding):
    def forward(self, ids):
        rows = super().forward(ids)
        return self.dropout(rows) if callable(self.dropout) else rows * self.dropout


@pytest.mark.parametrize("inside", [False, True], ids=["assigned", "in its constructor"])
@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (OwnDropout, "dropout", 0.5),
        (pe.Embedding, "dropout", nn.Dropout()),
        (pe.Embedding, "device", None),
        (pe.Embedding, "dtype", torch.float16),
        (pe.Embedding, "embedding_dim", 4),
        (pe.Encoded, "padding_idx", 2),
        (pe.Rotary, "base", "own"),
    ],
)
def test_a_subclass_cannot_reuse_our_names(kind, name, value, inside):
    class Own(kind):
        def __init__(self):
            if kind is pe.Rotary:
                super().__init__(8, layout="half")
            else:
                super().__init__(*((nn.Embedding(6, 8),) if kind is pe.Encoded else (6, 8)), None)
            if inside:
                setattr(self, name, value)

    with pytest.raises((AttributeError, TypeError), match=f"^{name} .* give it another name"):
        setattr(Own(), name, value)


@pytest.mark.parametrize("own", [2.0, property(lambda self: 2.0)], ids=["number", "property"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (pe.ALiBi, "slopes"),
        (pe.Rotary, "frequencies"),
        (pe.Sinusoidal, "base"),
        (pe.LearnedRotary, "gain"),
        (pe.Embedding, "dropout"),
    ],
)
def test_a_subclass_cannot_override_a_setting(kind, name, own):
    with pytest.raises(TypeError, match=f"^{name} cannot be overridden"):
        type("Own", (kind,), {name: own})
    with pytest.raises(TypeError, match=f"^{name} cannot be overridden"):
        type("Own", (type("Mixin", (), {name: own}), kind), {})


def test_a_constructor_assigns_a_setting_as_anyone_does():
    class Dropping(pe.Embedding):
        def __init__(self):
            super().__init__(6, 8, None, padding_idx=1)
            self.dropout, self.device, self.embedding_dim = 1.0, "cpu", 8

    assert not Dropping()(IDS).any()
    own = OwnDropout(6, 8, None, dropout=0.5).eval()
    own.dropout = 0.25
    assert_close(own(IDS), own.weight[IDS] / 4)


def test_a_stored_subclass_keeps_a_dropout_of_its_own():
    number = as_an_earlier_release_stored(OwnDropout(6, 8, None), dropout=0.5)
    module = as_an_earlier_release_stored(OwnDropout(6, 8, None), _modules={"dropout": nn.Tanh()})
    assert_close(number(IDS), number.weight[IDS] / 2)
    assert_close(module(IDS), module.weight[IDS].tanh())


def as_an_earlier_release_stored(module, **attributes):
    stored = copy.copy(module)
    stored.__dict__.update(attributes)
    return pickle.loads(pickle.dumps(stored))


class OwnBase(pe.Rotary):
    pass


def test_what_was_assigned_before_a_module_was_stored():
    embedding = as_an_earlier_release_stored(build(pe.Embedding), dropout=0.25)
    assert_close(behaviour(embedding), behaviour(build(pe.Embedding, dropout=0.25)))
    bias = as_an_earlier_release_stored(build(pe.RelativeBias), max_distance=40, _thresholds=(3,))
    assert_close(behaviour(bias), behaviour(build(pe.RelativeBias, max_distance=40)))
    assert as_an_earlier_release_stored(OwnBase(8, layout="half"), base="own").base == "own"
