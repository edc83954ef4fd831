"""Tiny random models, and comparisons of a patched one with its stock copy."""

import copy

import pytest
import torch

from benchmarks.watch import Ops
from pe_kernels import hf

transformers = pytest.importorskip("transformers")

# Weights large enough that attention is sharp, so that a wrong angle shows in the logits.
_COMMON = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _COMMON | {
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
}
_SEQ2SEQ = _COMMON | {
    "d_model": 32,
    "init_std": 0.2,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 16 for side in ("encoder", "decoder")},
}
_LATENT = {
    **{"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "first_k_dense_replace": 2},
    **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8},
}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1}
_TWO_TYPES = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}

DECODERS = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": _TWO_TYPES,
    "phi3": {"partial_rotary_factor": 0.75},
    "gpt_neox": {},
    "glm": {},
    "cohere": {},
    "qwen2_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "qwen3_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}},
    "nanochat": {},  # turns the other way
    "phi": {},  # slices in the caller
    "cohere2": _TWO_TYPES,  # one layer does not rotate
    "gpt_oss": _TWO_TYPES | {"num_local_experts": 2, "num_experts_per_tok": 1},  # half a table
    "deepseek_v2": _LATENT,  # one complex table
    "deepseek_v3": _LATENT,  # reads neighbours, writes halves
    "gemma4_text": _TWO_TYPES | {"global_head_dim": 32, "vocab_size_per_layer_input": 64},
    "qwen3_moe": _EXPERTS | {"moe_intermediate_size": 16},
    "olmo2": {},  # norms across heads
    "exaone4": _TWO_TYPES,  # one layer norms without rotating
    "glm4_moe": {"use_qk_norm": True, "first_k_dense_replace": 2},  # norms all, and turns half
    "olmoe": _EXPERTS,
    "stablelm": {"qk_layernorm": True, "partial_rotary_factor": 0.5},  # a LayerNorm for each head
}
# In how many of their two layers the norm is fused.
FUSED = dict.fromkeys(["qwen3", "qwen3_moe", "qwen3_vl_text", "gemma3_text", "gemma4_text"], 2)
FUSED |= {"olmo2": 2, "olmoe": 2, "glm4_moe": 2, "exaone4": 1, "stablelm": 2}


def config(family, **options):
    options = copy.deepcopy(_DECODER | DECODERS.get(family, {}) | options)
    return transformers.AutoConfig.for_model(family, **options)


def decoder(family="llama", **options):
    auto = transformers.AutoModel if "_vl_" in family else transformers.AutoModelForCausalLM
    return with_random_norms(auto.from_config(config(family, **options)).eval())


@torch.no_grad()
def with_random_norms(model):
    for name, weight in model.named_parameters():
        if "norm" in name and weight.dim() == 1 and not weight.is_meta:
            weight.add_(torch.rand_like(weight) - 0.5)
    return model


def seq2seq(family, **options):
    whisper = family == "whisper"
    if whisper:
        options |= {"num_mel_bins": 4, "max_source_positions": 20, "max_target_positions": 20}
    auto = transformers.AutoModelForSpeechSeq2Seq if whisper else transformers.AutoModelForSeq2SeqLM
    return auto.from_config(transformers.AutoConfig.for_model(family, **_SEQ2SEQ | options)).eval()


def patched_copy(model):
    result = copy.deepcopy(model)
    assert hf.patch(result)
    return result


def both(family="llama", **options):
    """A patched model, and the same unpatched."""
    stock = decoder(family, **options)
    return patched_copy(stock), stock


def ids(batch=2, length=9):
    return torch.randint(3, 64, (batch, length), generator=torch.Generator().manual_seed(length))


def left_padded():
    mask = torch.tensor([[0] * 3 + [1] * 6, [1] * 9])
    return {"input_ids": ids() * mask, "attention_mask": mask}


@torch.no_grad()
def output(model, **inputs):
    return model(**{"input_ids": ids().to(model.device)} | inputs)[0]


def generate(model, **inputs):
    """The logits of each step of greedy decoding."""
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    result = model.generate(**options | inputs, output_logits=True, return_dict_in_generate=True)
    return torch.stack(result.logits)


def assert_same(actual, expected):
    """Equal up to float32 rounding, as a few sharp layers amplify it. A wrong angle gives 0.1."""
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=1e-4 * scale)


def assert_exact(patched):
    far = torch.arange(9)[None] + 2**30
    assert_same(output(patched, position_ids=far), output(patched))


def snapshot(model):
    """What must be equal for a model to count as untouched."""
    return [
        (
            name,
            type(module),
            {key: id(value) for key, value in vars(module).items()},
            [
                (id(x), x._version, x.requires_grad)
                for x in module.state_dict(keep_vars=True).values()
            ],
            [(id(x), x._version) for x in module.buffers(recurse=False)],
            repr(vars(module).get("config")),
        )
        for name, module in model.named_modules()
    ]


def assert_refused(model, match):
    before = snapshot(model)
    with pytest.raises(ValueError, match=match):
        hf.patch(model)
    assert snapshot(model) == before


def ops(model, **inputs):
    with Ops() as watched:
        model(**inputs or {"input_ids": ids()})
    return watched.names


def launches(model, **inputs):
    """Of the kernel with a norm, and without."""
    names = ops(model, **inputs)
    return names.count("normed rope"), names.count("rope")


def assert_same_training(patched, stock, **inputs):
    """The output, and the gradient of every weight."""
    results = []
    for model in (patched, stock):
        torch.manual_seed(1)
        y = model(**inputs or {"input_ids": ids()})[0]
        weights = [each for each in model.parameters() if each.requires_grad]
        results.append([y, *torch.autograd.grad(y.sin().sum(), weights, materialize_grads=True)])
    largest = max(float(each.detach().abs().max()) for each in results[1])
    for actual, expected in zip(*results, strict=True):
        if expected.abs().max() > 1e-5 * largest:
            assert_same(actual, expected)
        else:  # it is zero but for rounding, as that of a key's bias is
            assert actual.abs().max() < 2e-5 * largest
