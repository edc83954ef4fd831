"""The norm of q and k joins their rotation where that is proven equal, and else runs as it did."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from tests.hf import tiny


def fused(model):
    return tiny.launches(model)[0]


def with_norm(make):
    model = tiny.decoder("qwen3", num_hidden_layers=1)
    attention = model.model.layers[0].self_attn
    attention.q_norm, attention.k_norm = make(), make()
    return tiny.with_random_norms(model)


@pytest.mark.parametrize("family", tiny.FUSED)
def test_outputs_and_gradients(family):
    stock = tiny.decoder(family, rms_norm_eps=0.05)
    patched = tiny.patched_copy(stock)
    tiny.assert_same_training(patched, stock)
    launches = 2 if family == "gemma4_text" else 1  # which rotates q and k apart
    assert fused(patched) == tiny.FUSED[family] * launches


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("hunyuan_v1_dense", {}),  # a weight after the rotation
        ("olmoe", {"clip_qkv": 0.5}),  # writes to the norm's result
    ],
)
def test_what_cannot_be_fused_still_rotates(family, options):
    stock = tiny.decoder(family, **options)
    patched = tiny.patched_copy(stock)
    tiny.assert_same_training(patched, stock)
    assert tiny.launches(patched) == (0, 2)


@pytest.mark.parametrize(
    ("family", "options"),
    [("cohere", {"use_qk_norm": True}), ("phi", {"qk_layernorm": True}), ("stablelm", {})],
)
def test_layer_norms(family, options):
    patched, stock = tiny.both(family, **options)
    tiny.assert_same_training(patched, stock)
    assert tiny.launches(patched) == (2, 0)
    assert "native_layer_norm" not in tiny.ops(
        patched.model.layers[0].self_attn, **layer_inputs(patched)
    )
    torch.compiler.reset()
    tiny.assert_same_training(torch.compile(patched, fullgraph=True, backend="aot_eager"), stock)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_layer_norms_under_autocast(dtype, as_on_a_gpu):
    def in_float32(x, shape, weight=None, bias=None, eps=1e-5, cudnn=True):
        with torch.autocast("cpu", enabled=False):
            return torch.layer_norm(x.float(), shape, weight.float(), bias.float(), eps)

    found, stock = [], tiny.decoder("phi", qk_layernorm=True, layer_norm_eps=1e-5 + as_on_a_gpu)
    patched = tiny.patched_copy(stock.to(dtype))  # its eps keeps the other cases' verdicts apart
    with torch.library._scoped_library("aten", "IMPL") as library, torch.autocast("cpu"):
        if as_on_a_gpu:
            library.impl("layer_norm", in_float32, "AutocastCPU")
        for model in (patched, stock):
            cache = tiny.transformers.DynamicCache(config=model.config)
            model(tiny.ids(), cache=cache)
            found.append(cache.layers[0].keys)
        assert tiny.launches(patched) == (2, 0)
    torch.testing.assert_close(*found, rtol=0.02, atol=0.05)


def layer_inputs(model):
    x = torch.randn(2, 9, 64)
    tables = model.model.rotary_emb(x, torch.arange(9)[None])
    return {"hidden_states": x, "position_embeddings": tables, "attention_mask": None}


@pytest.mark.parametrize("edit", ["hook", "eps", "bias"])
def test_one_of_stablelms_norms_that_is_changed(edit):
    patched, stock = tiny.both("stablelm")
    tiny.output(patched)
    for model in (patched, stock):
        norm = model.model.layers[0].self_attn.q_layernorm.norms[1]
        if edit == "hook":
            norm.register_forward_hook(lambda module, args, y: 2 * y)
        else:
            setattr(norm, edit, 3.0 if edit == "eps" else nn.Parameter(torch.ones(16)))
    tiny.assert_same_training(patched, stock)


@pytest.mark.parametrize("hooked", ["o_proj", "q_proj", "q_norm", "all"])
def test_a_hook_that_is_removed_before_a_checkpoint_runs_again(hooked):
    gradients = []
    for model in tiny.both("qwen3", use_cache=False):
        model.train().gradient_checkpointing_enable()
        attention, register = (
            model.model.layers[0].self_attn,
            nn.modules.module.register_module_forward_hook,
        )
        if hooked != "all":
            register = getattr(attention, hooked).register_forward_hook
        with register(lambda *args: None):
            loss = model(tiny.ids())[0].sin().sum()
        gradients += torch.autograd.grad(loss, attention.q_proj.weight)
    tiny.assert_same(*gradients)


@pytest.mark.parametrize("hooked", [0, 1])
def test_a_norm_that_is_hooked_in_one_of_two_checkpointed_forwards(hooked):
    gradients = []
    for model in tiny.both("qwen3", use_cache=False):
        model.train().gradient_checkpointing_enable()
        attention, loss = model.model.layers[0].self_attn, 0
        for n in range(2):
            handle = attention.q_norm.register_forward_hook(lambda *args: None)
            if n != hooked:
                handle.remove()
            loss = loss + model(tiny.ids() + n - 1)[0].sin().sum()
            handle.remove()
        gradients += torch.autograd.grad(loss, attention.q_proj.weight)
    tiny.assert_same(*gradients)


def test_counting_the_flops_of_a_checkpointed_backward_alone():
    gradients = []
    for model in tiny.both("qwen3", use_cache=False):
        model.train().gradient_checkpointing_enable()
        loss = model(tiny.ids())[0].sin().sum()
        with FlopCounterMode(display=False):
            loss.backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.weight.grad)
    tiny.assert_same(*gradients)


def custom(formula):
    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            self.gamma = nn.Parameter(torch.ones(16))

        def forward(self, x):
            return formula(self, x, x.square().mean(-1, keepdim=True))

    return Custom()


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RMSNorm(16, eps=0.1),
        lambda: nn.RMSNorm(16),
        lambda: nn.LayerNorm(16, eps=0.1),
        lambda: nn.LayerNorm(16, elementwise_affine=False),
        lambda: nn.RMSNorm(16, eps=1e-5, elementwise_affine=False),
        lambda: custom(lambda m, x, square: x / (square + 0.3).sqrt() * (2 + m.gamma)),
    ],
)
@pytest.mark.usefixtures("as_a_library")
def test_a_norm_is_known_by_what_it_computes(make):
    stock = with_norm(make)
    patched = tiny.patched_copy(stock)
    tiny.assert_same_training(patched, stock)
    assert fused(patched) == 1


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x, square: x / (square.sqrt() + 1e-3) * m.gamma,
        lambda m, x, square: x / square.clamp(min=1e-3).sqrt() * m.gamma,
        lambda m, x, square: x / (square + 1e-6).sqrt().detach() * m.gamma,
        lambda m, x, square: x / (square + 1e-6).sqrt() * m.gamma.abs(),
        lambda m, x, square: x / (square.mean(-2, keepdim=True) + 1e-6).sqrt() * m.gamma,
    ],
)
@pytest.mark.usefixtures("as_a_library")
def test_look_alikes_run_as_they_did(formula):
    stock = with_norm(lambda: custom(formula))
    patched = tiny.patched_copy(stock)
    tiny.assert_same_training(patched, stock)
    assert fused(patched) == 0


@pytest.mark.usefixtures("as_a_library")
def test_a_norm_that_differs_in_training():
    stock = with_norm(
        lambda: custom(lambda m, x, s: x / (s + 1).sqrt() * m.gamma * (1 + m.training))
    )
    patched = tiny.patched_copy(stock)
    for training in (False, True, False):
        tiny.assert_same_training(patched.train(training), stock.train(training))
        assert fused(patched) == (not training)


@pytest.mark.usefixtures("as_a_library")
def test_two_norms_of_one_class_that_differ():
    class Formula(nn.RMSNorm):
        def forward(self, x):
            return self.formula(x) * self.weight

    stock = with_norm(lambda: Formula(16))
    attention = stock.model.layers[0].self_attn
    attention.q_norm.formula = lambda x: nn.functional.rms_norm(x, (16,))
    attention.k_norm.formula = torch.tanh
    tiny.assert_same_training(tiny.patched_copy(stock), stock)


def test_hooks_on_all_modules_see_the_norms():
    patched, seen = tiny.patched_copy(tiny.decoder("qwen3")), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        tiny.output(patched)
    assert patched.model.layers[0].self_attn.k_norm in seen


def test_copies_stay_fused():
    patched = tiny.patched_copy(tiny.decoder("qwen3"))
    assert fused(copy.deepcopy(patched)) == fused(pickle.loads(pickle.dumps(patched))) == 2


def test_backward_keeps_less():
    def kept(model):
        storages = {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            model(tiny.ids(length=64))
        return sum(storages.values())

    stock = tiny.decoder("qwen3").bfloat16()
    # Stock keeps q and k in float32 and normed in bfloat16, where we keep them raw.
    assert kept(stock) - kept(tiny.patched_copy(stock)) >= 2 * (2 * 64 * 6 * 16) * 4
