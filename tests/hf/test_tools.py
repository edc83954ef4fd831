"""Other libraries change a model too, before the patch or after it."""

import copy
import types

import pytest
import torch

from pe_kernels import hf
from tests.hf import tiny

qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
stock_apply = qwen3.apply_rotary_pos_emb


class Opaque(torch.autograd.Function):
    """In place of a GPU kernel. It halves, so that a model which skipped it would differ."""

    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


def opaque_rotation(q, k, cos, sin):
    return stock_apply(Opaque.apply(q), k, cos, sin)


def like_liger(model, monkeypatch):
    """It rebinds the rotation in the model's file, and each norm's forward on the instance."""
    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", opaque_rotation)
    for module in model.modules():
        if isinstance(module, qwen3.Qwen3RMSNorm):
            module.forward = types.MethodType(lambda m, x: Opaque.apply(m.weight * x), module)


def hub_kernel(model, monkeypatch):
    """What ``use_kernels=True`` does once it has fetched one, here to the first layer."""
    function = model.model.layers[0].self_attn._kernel_funcs["rotary_pos_emb"]
    function.forward = types.MethodType(lambda m, q, k, *_: (Opaque.apply(q), k), function)


def lora(model, monkeypatch, **options):
    peft = pytest.importorskip("peft")
    options |= {"target_modules": ["q_proj", "k_proj"], "init_lora_weights": False}
    peft.get_peft_model(model, peft.LoraConfig(**options))
    for layer in model.model.layers:
        layer.self_attn.k_norm.requires_grad_()


def offload(model, monkeypatch):
    pytest.importorskip("accelerate").cpu_offload(model.requires_grad_(False), torch.device("cpu"))


# Each with the launches that are left, with a norm and without.
TOOLS = {
    "liger": (like_liger, (0, 0)),
    "use_kernels": (hub_kernel, (1, 0)),
    "lora": (lora, (2, 0)),
    "a norm that PEFT saves": (lambda *args: lora(*args, modules_to_save=["q_norm"]), (2, 2)),
    "offloading": (offload, (0, 2)),
}


@pytest.mark.parametrize("name", TOOLS)
@pytest.mark.parametrize("is_later", [False, True])
def test_tools(name, is_later, monkeypatch):
    (tool, launches), stock = TOOLS[name], tiny.decoder("qwen3")
    model = copy.deepcopy(stock)
    if is_later:
        hf.patch(model)
        tiny.output(model)
    for each in (model, stock):
        torch.manual_seed(0)
        tool(each, monkeypatch)
    assert bool(hf.patch(model)) != is_later
    inputs = {"input_ids": tiny.ids()}
    if tool is not offload:
        tiny.assert_same_training(model, stock)
    tiny.assert_same(model(**inputs)[0], stock(**inputs)[0])
    tiny.assert_same(
        model(**inputs, position_ids=torch.arange(9)[None] + 2**30)[0], model(**inputs)[0]
    )
    assert tiny.launches(model) == launches
    hf.unpatch(model)
    assert torch.equal(model(**inputs)[0], stock(**inputs)[0])


def test_a_kernel_of_the_hub_that_needs_a_gpu():
    model = tiny.decoder("qwen3", num_hidden_layers=1)
    function = model.model.layers[0].self_attn._kernel_funcs["rotary_pos_emb"]
    function.forward = types.MethodType(lambda *args: pytest.fail("it was called"), function)
    assert "model.rotary_emb" in hf.patch(model)
    assert "use_kernels=True" in hf.explain(model)


def test_adaption_prompt():
    peft, results = pytest.importorskip("peft"), []
    for model in tiny.both():
        torch.manual_seed(0)
        config = peft.AdaptionPromptConfig(adapter_layers=2, adapter_len=4, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
        for layer in model.get_base_model().model.layers:
            layer.self_attn.adaption_gate.data.fill_(1)
        results.append(model(input_ids=tiny.ids())[0])
    tiny.assert_same(*results)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("phi3", "gpt_neox", "llama", "glm4_moe", "stablelm")),
        ("phi", {"qk_layernorm": True, "partial_rotary_factor": 1.0}),
        ("cohere", {"use_qk_norm": True}),
    ],
)
def test_a_registered_attention_function_gets_the_models_own_strides(family, options):
    seen = []

    def noting(module, q, k, v, *args, **kwargs):
        seen.append((q.stride(), k.stride()))
        return q.transpose(1, 2).contiguous(), None

    tiny.transformers.AttentionInterface.register("noting", noting)
    for model in tiny.both(family, attn_implementation="noting", use_cache=False, **options):
        tiny.output(model)
    assert seen[:2] == seen[2:]


def test_a_patched_class_has_its_bases_forward():
    """modelopt quantises a subclass of an attention that it knows only then."""
    ours, theirs = (type(model.model.layers[0].self_attn) for model in tiny.both())
    assert ours is not theirs and ours.forward is theirs.forward
