"""Patched image and video models compute what their stock models do."""

import copy
import functools
import pickle
import sys

import pytest
import torch

from pe_kernels import hf
from pe_kernels.hf.fusion.plans import Plan
from tests.hf import tiny, tiny_vision
from tests.hf.tiny_vision import FAMILIES, build, dinov3, flux, output, qwen2_vl, wan
from tests.support import processes

hf_sweep = pytest.importorskip("benchmarks.hf_sweep")
every_family = pytest.mark.parametrize("family", FAMILIES)
diffusers = tiny_vision.diffusers
flux_file = pytest.importorskip("diffusers.models.transformers.transformer_flux")


def both(family):
    stock, inputs = build(family)
    return tiny.patched_copy(stock), stock, inputs


@every_family
@pytest.mark.parametrize("training", [False, True])
def test_outputs_and_gradients(family, training):
    patched, stock, inputs = both(family)
    tiny.assert_same_training(patched.train(training), stock.train(training), **inputs)
    assert tiny.launches(patched, **inputs) == FAMILIES[family]
    tiny.assert_same(output(patched.eval(), inputs), output(stock.eval(), inputs))


@every_family
def test_the_comparison_would_show_a_wrong_angle(family, monkeypatch):
    patched, stock, inputs = both(family)
    patched(**inputs)  # the checks come first, and would see the fault
    run = Plan._call

    def with_other_sines(plan, q, k, cos, sin, dtype):
        return run(plan, q, k, cos, sin * 0.95, dtype)

    monkeypatch.setattr(Plan, "_call", with_other_sines)
    with pytest.raises(AssertionError):
        tiny.assert_same(patched(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize(
    "family", [flux, pytest.param(wan, marks=pytest.mark.slow_on("triton")), dinov3]
)
def test_on_each_backend(family, device):
    patched, stock, inputs = both(family)
    inputs = {name: x.to(device) for name, x in inputs.items()}
    tiny.assert_same_training(patched.to(device), stock.to(device), **inputs)
    tiny.assert_same(output(patched, inputs), output(stock, inputs))


@every_family
def test_unpatch_is_exact_and_no_global_changes(family):
    model, inputs = build(family)
    expected, before = output(model, inputs), tiny.snapshot(model)
    scopes = [sys.modules[type(model).__module__], *{type(each) for each in model.modules()}]
    copy.deepcopy(model)  # which leaves a cache on each class
    values, keys = [dict(vars(each)) for each in scopes], list(model.state_dict())
    names = hf.patch(model)
    assert hf.patch(model) == []
    assert list(model.state_dict()) == keys
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(output(each, inputs), output(model, inputs))
    assert [dict(vars(each)) for each in scopes] == values
    assert hf.unpatch(model) == names
    assert tiny.snapshot(model) == before
    assert torch.equal(output(model, inputs), expected)


@every_family
@pytest.mark.slow
def test_compiles_with_no_new_break(family):
    def graphs(model):
        found = []
        torch.compiler.reset()
        compiled = torch.compile(model, backend=lambda graph, _: found.append(graph.code) or graph)
        return output(compiled, inputs), found

    patched, stock, inputs = both(family)
    (actual, ours), (expected, theirs) = graphs(patched), graphs(stock)
    tiny.assert_same(actual, expected)
    assert len(ours) <= len(theirs)
    assert "pe_kernels.rope" in "".join(ours)


@pytest.mark.parametrize("family", [flux, wan])
def test_compiled_blocks_with_checkpointing(family):
    patched, stock, inputs = both(family)
    patched.enable_gradient_checkpointing()
    torch.compiler.reset()
    patched.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    tiny.assert_same_training(patched, stock, **inputs)


@pytest.mark.parametrize("family", [qwen2_vl, dinov3])
def test_a_cast_before_patching_does_not_round_frequencies(family):
    stock, inputs = build(family)
    rounded = copy.deepcopy(stock).bfloat16().float()
    stock.load_state_dict(rounded.state_dict())
    hf.patch(rounded)
    tiny.assert_same(output(rounded, inputs), output(stock, inputs))


@pytest.mark.parametrize(
    "name",
    [
        *("ZImageTransformer2DModel", "LTXVideoTransformer3DModel", "LTX2VideoTransformer3DModel"),
        *("HunyuanVideoTransformer3DModel", "HunyuanVideo15Transformer3DModel"),
        *("WanAnimateTransformer3DModel", "Krea2Transformer2DModel", "CogVideoXTransformer3DModel"),
        *("QwenImage21Transformer2DModel", "deepseek_v32", "deepseek_v4", "gptj"),
    ],
)
def test_a_sample_of_the_sweep(name):
    """Rotations that are inner functions, are imported in a method, or take complex tables."""
    assert hf_sweep.examine(name).fused in (hf_sweep.BOTH, hf_sweep.ROTATION)


@pytest.mark.parametrize("name", ["CogVideoXTransformer3DModel", "FluxTransformer2DModel"])
def test_training_with_joined_or_unrotated_text_is_one_pass(name):
    (patched, inputs), (stock, _) = hf_sweep.build(name), hf_sweep.build(name)
    hf.patch(patched)
    tiny.assert_same_training(patched, stock, **inputs)
    ours = tiny.ops(patched, **inputs)
    assert "normed rope" in ours and "rope" not in ours

    def copies(model):
        """By the profiler, since streams are joined with cat under a dispatch mode."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            model(**inputs)
        outermost = [each.name for each in profiler.events() if each.cpu_parent is None]
        return outermost.count("aten::cat") + outermost.count("aten::copy_")

    # Flux joins q and k in a double block, and CogVideoX writes into each.
    assert copies(stock) - copies(patched) >= 2


@pytest.mark.parametrize("is_later", [False, True])
def test_a_write_to_wans_table(is_later):
    stock, inputs = build(wan)
    model, before = copy.deepcopy(stock), output(stock, inputs)
    if is_later:
        hf.patch(model)
    for each in (model, stock):
        each.rope.freqs_cos[:, 4:] = 0.5
    hf.patch(model)
    assert not torch.allclose(output(stock, inputs), before, atol=1e-3)
    tiny.assert_same(output(model, inputs), output(stock, inputs))


@pytest.mark.parametrize("family", [flux, wan])
def test_bfloat16_is_as_close_to_float32_as_stock(family):
    patched, stock, inputs = both(family)
    exact = output(stock, inputs)
    inputs = {name: x.bfloat16() if "time" not in name else x for name, x in inputs.items()}
    ours, theirs = ((output(m.bfloat16(), inputs) - exact).norm() for m in (patched, stock))
    assert ours < 1.5 * theirs


def lora(model):
    peft = pytest.importorskip("peft")
    model.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_k"], init_lora_weights=False))


def offload(kind):
    options = {"offload_type": kind, "num_blocks_per_group": 1}
    return lambda model: model.enable_group_offload(torch.device("cpu"), **options)


def hook_everything(model):
    for module in list(model.modules()):
        registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(module)
        registry.register_hook(diffusers.hooks.ModelHook(), "idle")


TOOLS = {
    "lora": lora,
    "fused projections": lambda model: model.fuse_qkv_projections(),
    "block offloading": offload("block_level"),
    "leaf offloading": offload("leaf_level"),
    "accelerate": lambda model: pytest.importorskip("accelerate").cpu_offload(model, "cpu"),
    "hooks": hook_everything,
}


@pytest.mark.parametrize("family", [flux, wan])
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("is_later", [False, True])
def test_tools(family, tool, is_later):
    stock, inputs = build(family)
    patched = tiny.patched_copy(stock) if is_later else copy.deepcopy(stock)
    for model in (patched, stock):
        torch.manual_seed(0)
        TOOLS[tool](model)
    assert bool(hf.patch(patched)) != is_later
    tiny.assert_same(output(patched, inputs), output(stock, inputs))
    assert {"normed rope", "rope"} & {*tiny.ops(patched, **inputs)}
    hf.unpatch(patched)
    assert torch.equal(output(patched, inputs), output(stock, inputs))


@pytest.mark.parametrize("is_later", [False, True])
def test_the_attention_backend_is_the_users(is_later):
    model, inputs = build(flux)
    if is_later:
        hf.patch(model)
    for processor in model.attn_processors.values():
        processor._attention_backend = "_native_math"
    hf.patch(model)
    names = tiny.ops(model, **inputs)
    assert "normed rope" in names
    assert not any("flash" in name for name in names)


class Halved(flux_file.FluxAttnProcessor):
    def __call__(self, attn, x, text=None, attention_mask=None, image_rotary_emb=None):
        tables = [each / 2 for each in image_rotary_emb]
        return super().__call__(attn, x, text, attention_mask, tables)


@pytest.mark.parametrize("processor", [Halved, flux_file.FluxAttnProcessor])
def test_a_new_processor_is_followed_and_fused_if_it_is_the_librarys(processor):
    patched, stock, inputs = both(flux)
    for model in (patched, stock):
        model.set_attn_processor(processor())
    tiny.assert_same(output(patched, inputs), output(stock, inputs))
    assert tiny.launches(patched, **inputs) == ((0, 0) if processor is Halved else FAMILIES[flux])


def test_a_hook_that_changes_the_tables():
    class Flip(diffusers.hooks.ModelHook):
        def post_forward(self, module, tables):
            return tuple(each.flip(1) for each in tables)

    patched, stock, inputs = both(wan)
    for model in (patched, stock):
        registry = diffusers.hooks.HookRegistry.check_if_exists_or_initialize(model.rope)
        registry.register_hook(Flip(), "flip")
    tiny.assert_same(output(patched, inputs), output(stock, inputs))
    assert tiny.launches(patched, **inputs) == FAMILIES[wan]


def test_a_pipeline():
    (transformer, _), scheduler = build(flux), diffusers.FlowMatchEulerDiscreteScheduler()
    missing = ("vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2")
    pipeline = diffusers.FluxPipeline(scheduler, transformer=transformer, **dict.fromkeys(missing))
    prompt = {"prompt_embeds": torch.randn(1, 6, 8), "pooled_prompt_embeds": torch.randn(1, 8)}

    def image():
        torch.manual_seed(0)
        options = {"height": 48, "width": 80, "num_inference_steps": 2, "output_type": "latent"}
        return pipeline(**prompt, **options).images

    expected = image()
    names = [f"transformer.{kind}transformer_blocks.0.attn" for kind in ("", "single_")]
    assert hf.patch(pipeline) == names
    tiny.assert_same(image(), expected)
    assert [(x.modules, x.rotation, x.norm) for x in hf.explain(pipeline).rows] == [
        (2, "yes", "yes")
    ]
    assert hf.unpatch(pipeline) == names


def test_diffusers_alone_is_enough():
    processes.script(
        """
        import sys
        sys.modules["transformers"] = sys.modules["peft"] = None
        import diffusers
        from pe_kernels import hf
        sizes = {"num_attention_heads": 1, "num_layers": 1, "ffn_dim": 8}
        assert hf.patch(diffusers.WanTransformer3DModel(**sizes))
        """
    )


@pytest.mark.parametrize("what", ["theta", "helper"])
def test_a_change_to_the_rotary_module_is_followed(monkeypatch, what):
    patched, stock, inputs = both(flux)
    if what == "theta":
        patched.pos_embed.theta = stock.pos_embed.theta = 10
    else:
        slower = functools.partial(flux_file.get_1d_rotary_pos_embed, linear_factor=4)
        monkeypatch.setattr(flux_file, "get_1d_rotary_pos_embed", slower)
    tiny.assert_same(output(patched, inputs), output(stock, inputs))


@pytest.mark.slow
def test_another_processor_in_a_compiled_checkpoint():
    class Other(flux_file.FluxAttnProcessor):
        pass

    patched, stock, inputs = both(flux)
    patched.set_attn_processor(Other())
    patched.enable_gradient_checkpointing()
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    tiny.assert_same_training(compiled, stock, **inputs)


def test_controlnet():
    transformer, inputs = build(flux)
    config = {key: value for key, value in transformer.config.items() if key != "out_channels"}
    stock = diffusers.FluxControlNetModel.from_config(config).eval()
    torch.nn.init.normal_(stock.controlnet_blocks[0].weight)
    inputs["controlnet_cond"] = torch.randn(2, 15, 4)
    tiny.assert_same(output(tiny.patched_copy(stock), inputs)[0], output(stock, inputs)[0])
