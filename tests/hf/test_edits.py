"""A patched model equals the unpatched one, whatever is done to both, before or after."""

import contextlib
import copy
import functools
import pickle
import random
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from pe_kernels import hf
from tests.hf import tiny
from tests.hf.test_tables import DYNAMIC, LONGROPE

llama = pytest.importorskip("transformers.models.llama.modeling_llama")

_SHORT = {"max_position_embeddings": 6}
MODELS = {
    "qwen3": lambda: tiny.decoder("qwen3"),
    "dynamic": lambda: tiny.decoder("qwen3", rope_parameters=DYNAMIC, **_SHORT),
    "longrope": lambda: tiny.decoder(
        "qwen3",
        rope_parameters=LONGROPE | {"original_max_position_embeddings": 6},
        max_position_embeddings=24,
    ),
    "olmo2": lambda: tiny.decoder("olmo2"),
    "exaone4": lambda: tiny.decoder("exaone4"),
}


class Parts:
    """What an edit works on."""

    def __init__(self, model, layer):
        self.model, self.rotary = model, model.model.rotary_emb
        self.layer = model.model.layers[layer]
        self.attention = self.layer.self_attn
        self.norm = self.attention.q_norm


def write_through_data(module, args, tables):
    tables[1].data.neg_()


def scale_tensors(module, args, tables):
    return tuple(0.7 * x if isinstance(x, torch.Tensor) else x for x in tables)


def halve_positions(module, args, kwargs):
    if len(args) == 2:
        return (args[0], args[1] // 2), kwargs
    return args, kwargs | {"position_ids": kwargs["position_ids"] // 2}


def flip_tables(module, args, kwargs):
    tables = [x.flip(1) for x in kwargs["position_embeddings"]]
    return args, kwargs | {"position_embeddings": tables}


def doubled(module, args, y):
    return 2 * y


def bent(module, args):
    return args[0] + 1


def bent_gradient(module, grad_input, grad_output):
    return (2 * grad_input[0],)


def new_rotary(p):
    p.model.config.rope_parameters["rope_theta"] = 3.0
    p.model.model.rotary_emb = type(p.rotary)(p.model.config)


def set_frequencies(p, values):
    p.rotary._buffers.pop("inv_freq", None)
    p.rotary.inv_freq = values


def set_scaling(p, **values):
    p.model.config.rope_parameters.update(values)


def reparametrize(p):
    if isinstance(getattr(p.attention.k_norm, "weight", None), nn.Parameter):
        parametrize.register_parametrization(p.attention.k_norm, "weight", nn.Tanh())


def width(p):
    return next(p.norm.parameters()).numel()


# Each changes what the unpatched model computes.
EDITS = {
    "write to inv_freq": lambda p: p.rotary.inv_freq.mul_(0.25),
    "inv_freq.data": lambda p: setattr(p.rotary.inv_freq, "data", p.rotary.inv_freq / 3),
    "assign inv_freq": lambda p: setattr(p.rotary, "inv_freq", p.rotary.inv_freq / 1.005),
    "register_buffer": lambda p: p.rotary.register_buffer("inv_freq", p.rotary.inv_freq.flip(0)),
    "gain": lambda p: setattr(p.rotary, "attention_scaling", 1.3),
    "new rotary module": new_rotary,
    "hook through data": lambda p: p.rotary.register_forward_hook(write_through_data),
    "hook on tensors": lambda p: p.rotary.register_forward_hook(scale_tensors),
    "other positions": lambda p: p.rotary.register_forward_pre_hook(
        halve_positions, with_kwargs=True
    ),
    "other tables": lambda p: p.attention.register_forward_pre_hook(flip_tables, with_kwargs=True),
    "new attention": lambda p: setattr(
        p.layer, "self_attn", type(p.attention)(p.model.config, p.attention.layer_idx)
    ),
    "attention's scaling": lambda p: setattr(p.attention, "scaling", 0.6),
    "hook on a projection": lambda p: p.attention.v_proj.register_forward_hook(doubled),
    "write to a weight": lambda p: next(p.norm.parameters()).mul_(1.5),
    "new weight": lambda p: p.attention.q_proj.register_parameter(
        "weight", nn.Parameter(-p.attention.q_proj.weight)
    ),
    "eps": lambda p: setattr(p.norm, "variance_epsilon", 3.0),
    "hook on a norm": lambda p: p.norm.register_forward_hook(doubled),
    "pre-hook on a norm": lambda p: p.norm.register_forward_pre_hook(bent),
    "backward hook": lambda p: p.norm.register_full_backward_hook(bent_gradient),
    "wrapped norm": lambda p: setattr(p.attention, "q_norm", nn.Sequential(p.norm, nn.Tanh())),
    "other RMS norm": lambda p: setattr(p.attention, "q_norm", nn.RMSNorm(width(p), eps=0.5)),
    "LayerNorm": lambda p: setattr(p.attention, "q_norm", nn.LayerNorm(width(p))),
    "a norm's forward": lambda p: setattr(p.norm, "forward", torch.tanh),
    "parametrization": reparametrize,
}
# These two cannot be followed by every other edit, or by a copy.
LAST_EDITS = {
    "trained inv_freq": lambda p: set_frequencies(p, nn.Parameter(p.rotary.inv_freq * 2)),
    "pruning": lambda p: prune.l1_unstructured(p.norm, "weight", 0.5),
    "one norm for both": lambda p: setattr(p.attention.k_norm, "forward", p.norm.forward),
}


@torch.no_grad()
def apply(edit, models, layer=0):
    for model in models:
        torch.manual_seed(0)
        edit(Parts(model, layer))


@pytest.mark.parametrize("name", EDITS | LAST_EDITS)
@pytest.mark.parametrize("is_later", [False, True])
def test_one_edit(name, is_later):
    stock = tiny.decoder("qwen3")
    before, model = copy.deepcopy(stock), copy.deepcopy(stock)
    if is_later:
        hf.patch(model)
        tiny.output(model)  # so that all that can be remembered is
    apply((EDITS | LAST_EDITS)[name], (model, stock))
    if not is_later:
        hf.patch(model)
    tiny.assert_same_training(model, stock)
    with pytest.raises((AssertionError, ValueError)):  # or the comparison would prove nothing
        tiny.assert_same_training(before, stock)
    if name != "trained inv_freq":
        assert tiny.launches(model)[0] >= 1  # the other layer is still fused


def is_parametrized(model):
    return any(map(parametrize.is_parametrized, model.modules()))


def patch_again(model):
    hf.unpatch(model)
    hf.patch(model)
    return model


# What a user may do to the patched model alone.
HANDLING = [
    patch_again,
    copy.deepcopy,
    lambda model: model if is_parametrized(model) else pickle.loads(pickle.dumps(model)),
    lambda model: model.to("cpu", torch.float32),
]


@pytest.mark.parametrize("seed", range(30))
def test_random_edits(seed):
    draw = random.Random(seed)
    stock = MODELS[draw.choice(list(MODELS))]()
    model, steps = copy.deepcopy(stock), 8
    patched_at = draw.randrange(steps // 2)
    for step in range(steps):
        if step == patched_at:
            assert hf.patch(model)
        apply(EDITS[draw.choice(list(EDITS))], (model, stock), draw.randrange(2))
        if step >= patched_at and draw.random() < 0.3:
            model = draw.choice(HANDLING)(model)
        inputs = {"input_ids": tiny.ids(draw.choice([1, 2]), draw.choice([1, 4, 9, 12]))}
        with draw.choice([torch.no_grad, torch.inference_mode])():
            tiny.assert_same(model(**inputs)[0], stock(**inputs)[0])
    with torch.no_grad():  # a schedule may hold a tensor of inference mode
        for each in (model, stock):
            each.model.rotary_emb.inv_freq = each.model.rotary_emb.inv_freq.clone()
    tiny.assert_same_training(model, stock)
    hf.unpatch(model)
    assert torch.equal(tiny.output(model), tiny.output(stock))


@pytest.mark.parametrize(
    ("kind", "length", "edit"),
    [
        ("dynamic", 5, EDITS["write to inv_freq"]),
        ("dynamic", 5, EDITS["assign inv_freq"]),
        ("dynamic", 9, lambda p: set_scaling(p, factor=30.0)),
        ("longrope", 5, lambda p: p.rotary.original_inv_freq.mul_(0.25)),
        ("longrope", 9, lambda p: set_scaling(p, long_factor=[9.0] * 8)),
        ("longrope", 9, lambda p: set_scaling(p, original_max_position_embeddings=12)),
    ],
)
def test_edits_of_a_schedule(kind, length, edit):
    stock, inputs = MODELS[kind](), {"input_ids": tiny.ids(length=length)}
    patched, before = tiny.patched_copy(stock), tiny.output(copy.deepcopy(stock), **inputs)
    apply(edit, (patched, stock))
    expected = tiny.output(stock, **inputs)
    assert not torch.allclose(expected, before, atol=1e-3)
    tiny.assert_same(tiny.output(patched, **inputs), expected)


def test_phimoe_reads_its_config_at_each_call():
    scaling = LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.4}
    patched, stock = tiny.both("phimoe", rope_parameters=scaling, num_local_experts=2)
    before = tiny.output(patched)
    for model in (patched, stock):
        model.config.rope_parameters["rope_theta"] = 3.0
    assert not torch.allclose(tiny.output(stock), before, atol=1e-2)
    tiny.assert_same(tiny.output(patched), tiny.output(stock))


def halved(function):
    def changed(*args, **kwargs):
        first, second = function(*args, **kwargs)
        return first / 2, second

    return changed


def reversed_turn(function):
    return lambda x: -function(x)


def slower(function):
    return lambda self, x, position_ids: function(self, x, position_ids // 2)


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (llama.LlamaAttention, "forward", halved),
        (llama, "eager_attention_forward", halved),
        (llama, "apply_rotary_pos_emb", halved),
        (llama, "rotate_half", reversed_turn),
        (llama.LlamaRotaryEmbedding, "forward", slower),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_code_that_is_rebound(monkeypatch, owner, name, change, is_compiled):
    patched, stock = tiny.both(attn_implementation="eager", num_hidden_layers=1)
    torch.compiler.reset()
    model = torch.compile(patched, backend="eager") if is_compiled else patched
    before = tiny.output(model)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    assert not torch.allclose(tiny.output(stock), before, atol=1e-2)
    tiny.assert_same(tiny.output(model), tiny.output(stock))
    monkeypatch.undo()
    assert torch.equal(tiny.output(model), before)


def bend(function):
    """The same function with its largest results clipped. Half of them pass for the original."""

    def bent(*args, **kwargs):
        result = function(*args, **kwargs)
        if isinstance(result, tuple):
            return result[0].clamp(max=0.7 * result[0].max().detach()), *result[1:]
        return result.clamp(max=0.7 * result.max().detach())

    return (
        functools.wraps(function)(bent) if random.Random(function.__name__).random() < 0.5 else bent
    )


def edit_code(draw, models, monkeypatch):
    """One edit of all of them: on an instance, by a subclass, on the class or on the globals."""
    layer, kind = (
        draw.randrange(2),
        draw.choice(["instance", "subclass", "empty", "class", "global"]),
    )
    part = draw.choice(["rotary", "attention", "norm"])
    modules = [getattr(Parts(model, layer), part) for model in models]
    library = next(x for x in type(modules[-1]).__mro__ if x.__module__.startswith("transformers"))
    method = draw.choice([name for name in ("forward", "_norm") if hasattr(library, name)])
    if kind == "global":
        code = sys.modules[library.__module__]
        name = draw.choice(["rotate_half", "apply_rotary_pos_emb"])
        function = getattr(code, name)
        monkeypatch.setattr(
            code, name, bend(function) if name == "rotate_half" else halved(function)
        )
    elif kind == "class":
        monkeypatch.setattr(library, method, bend(getattr(library, method)))
    for module in modules if kind == "instance" else ():
        setattr(module, method, bend(getattr(module, method)))
    for module in modules if kind in ("subclass", "empty") else ():
        module.__class__ = subclass(type(module), method if kind == "subclass" else None)


def subclass(base, method):
    def inherited(self, *args, **kwargs):
        return getattr(super(cls, self), method)(*args, **kwargs)

    cls = type(base.__name__, (base,), {method: bend(inherited)} if method else {})
    return cls


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(24))
def test_random_edits_of_code(seed, monkeypatch):
    draw = random.Random(seed)
    family, steps = draw.choice(["qwen3", "gemma3_text", "olmo2"]), 3
    stock = tiny.decoder(family, use_cache=False)
    model = copy.deepcopy(stock)
    patched_at, compiled_at = (
        draw.randrange(steps),
        draw.randrange(steps) if seed % 4 == 0 else None,
    )
    torch.compiler.reset()
    for step in range(steps):
        if step == patched_at:
            with contextlib.suppress(ValueError):  # nothing of the library's is left
                hf.patch(model)
        if step == compiled_at:
            for layer in (*model.model.layers, *stock.model.layers):
                layer.compile(backend="eager")
        tiny.output(model), tiny.output(stock)  # so that all that can be remembered is
        edit_code(draw, (model, stock), monkeypatch)
        with torch.compiler.set_stance("force_eager"):
            expected = tiny.output(stock)
        if not torch.allclose(tiny.output(stock), expected, atol=1e-4):
            torch.compiler.reset()  # torch itself misses some edits of a compiled model
        tiny.assert_same(tiny.output(model), expected)
    if compiled_at is None:
        tiny.assert_same_training(model, stock)


def test_code_that_is_reloaded_in_place(monkeypatch):
    """As IPython's autoreload does."""
    patched, stock = tiny.both()
    before = tiny.output(patched)
    monkeypatch.setattr(llama.rotate_half, "__code__", (lambda x: x.flip(-1)).__code__)
    assert not torch.allclose(tiny.output(stock), before, atol=1e-2)
    tiny.assert_same(tiny.output(patched), tiny.output(stock))


@pytest.mark.parametrize("where", ["class", "instance"])
def test_a_helper_of_a_norm_that_is_replaced(monkeypatch, where):
    patched, stock = tiny.both("gemma3_text")
    before = tiny.output(patched)
    norms = [each.model.layers[0].self_attn.q_norm for each in (patched, stock)]
    if where == "class":
        monkeypatch.setattr(type(norms[0]), "_norm", lambda self, x: x.tanh())
    for norm in norms if where == "instance" else ():
        norm._norm = torch.tanh
    assert not torch.allclose(tiny.output(stock), before, atol=1e-2)
    tiny.assert_same(tiny.output(patched), tiny.output(stock))


def test_a_norms_class_that_is_changed(monkeypatch):
    patched, stock = tiny.both("qwen3")
    tiny.output(patched)
    code = sys.modules[type(stock).__module__]
    monkeypatch.setattr(code.Qwen3RMSNorm, "forward", lambda self, x: x.tanh())
    tiny.assert_same(tiny.output(patched), tiny.output(stock))


@pytest.mark.parametrize("change", ["list", "entries", "method"])
def test_lists_and_methods_of_a_rotary_module(monkeypatch, change):
    patched, stock = tiny.both("qwen2_vl_text")
    given = {"position_ids": torch.randint(30, (3, 2, 9))}
    before, kind = tiny.output(patched, **given), type(stock.rotary_emb)
    for model in (patched, stock):
        if change == "list":
            model.rotary_emb.mrope_section = [4, 2, 2]
        elif change == "entries":
            model.rotary_emb.mrope_section[:] = [4, 2, 2]
    if change == "method":
        method = kind.recomposition_frequencies
        monkeypatch.setattr(kind, method.__name__, lambda self, x: method(self, x.flip(0)))
    expected = tiny.output(stock, **given)
    assert not torch.allclose(expected, before, atol=1e-2)
    tiny.assert_same(tiny.output(patched, **given), expected)


def test_new_modules_are_unpatched_until_the_next_patch():
    patched, stock = tiny.both("qwen3")
    patched.model.rotary_emb = type(patched.model.rotary_emb)(patched.config)
    patched.model.layers[1] = copy.deepcopy(stock.model.layers[1])
    assert tiny.launches(patched) == (1, 0)
    assert hf.patch(patched) == ["model.layers.1.self_attn", "model.rotary_emb"]
    assert tiny.launches(patched) == (2, 0)
    tiny.assert_exact(patched)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_positions_that_are_refilled_before_backward(family, reentrant):
    gradients = []
    for model in tiny.both(family, use_cache=False):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        positions, mask = torch.arange(9)[None], torch.ones(2, 9)
        y = model.train()(tiny.ids(), attention_mask=mask, position_ids=positions)[0]
        positions %= 4
        y.sin().sum().backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.weight.grad)
    tiny.assert_same(*gradients)
