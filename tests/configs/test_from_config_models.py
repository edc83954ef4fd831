"""``Rotary.from_config`` against the rotary modules that transformers builds from the same dict."""

import contextlib
import copy
import importlib
import json
import re

import pytest
import torch

import pe_kernels as pe
from pe_kernels.configs.families import DEFAULTS, LEARNS_FREQUENCIES, WHOLE_HEAD
from tests.configs.reading import FULL, SLIDING, read, read_without

transformers = pytest.importorskip("transformers", minversion="5")

SIZES = {"hidden_size": 128, "num_attention_heads": 2, "max_position_embeddings": 256}
TRAINED = {"original_max_position_embeddings": 64}
FACTORS = {"short_factor": [1 + i / 64 for i in range(32)], "long_factor": [2.0] * 31 + [9.0]}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, **TRAINED}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
NTK = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}
SCHEDULES = [
    None,
    LINEAR,
    {"type": "dynamic", "factor": 2.0},
    {"type": "yarn", "factor": 4.0},
    YARN,
    YARN | {"factor": None},
    YARN | {"factor": 0.5},
    YARN | {"truncate": False, "beta_fast": 8, "beta_slow": 2},
    YARN | {"beta_fast": None, "attention_factor": 0.8},
    YARN | {"beta_fast": 2, "beta_slow": 2, "truncate": False},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    YARN | {"mscale": 0.707, "mscale_all_dim": 0},
    YARN | {"original_max_position_embeddings": 10**7},
    LLAMA3 | TRAINED,
    LLAMA3 | TRAINED | {"high_freq_factor": 1.0},
    {"type": "longrope", **FACTORS, **TRAINED},
    {"type": "longrope", "factor": 16.0, **FACTORS, **TRAINED},
    {"type": "longrope", "attention_factor": 1.5, **FACTORS, **TRAINED},
    {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2.0},
]
BY_LAYER = {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": YARN | {"rope_theta": 900.0, "truncate": False},
    },
}
COMPRESSED = {"head_dim": 64, "qk_rope_head_dim": 16, "rope_theta": 500.0, "rope_scaling": YARN}
COMPRESSED["compress_rope_theta"] = 900.0
BY_LIST = {
    "head_dim": 64,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_theta": [50.0, 900.0],
    "partial_rotary_factors": [1.0, 0.5],
    "rope_scaling": LLAMA3 | TRAINED,
    "yarn_only_types": ["full_attention"],
}
SAVED = [
    ("llama", {"rope_scaling": None}),
    ("gpt_neox", {"rotary_emb_base": 500, "rotary_pct": 0.5, "rope_scaling": LINEAR}),
    ("phi", {"partial_rotary_factor": 0.4}),  # an odd number of channels
    ("phi3", {"rope_theta": 500.0, "rope_scaling": {"type": "yarn", **FACTORS}, **TRAINED}),
    (
        "phi3",
        {"rope_theta": 500.0, "rope_scaling": {"type": "su", **FACTORS, **TRAINED}, **TRAINED},
    ),
    ("qwen2", {"rope_scaling": YARN, "original_max_position_embeddings": 32}),
    ("minimax_m2", {"rope_theta": 500.0, "head_dim": 64, "rotary_dim": 16}),
    ("jetmoe", {"rope_theta": 500.0, "kv_channels": 32}),
    (
        "zamba2",
        {"rope_theta": 500.0, "kv_channels": 64, "attention_head_dim": 128, "use_mem_rope": True},
    ),
    ("deepseek_v4", COMPRESSED),
    ("step3p5", BY_LIST),
    ("deepseek_v3", {"rope_theta": 500.0, "qk_rope_head_dim": 16, "rope_scaling": YARN}),
    ("gemma3_text", {"rope_scaling": LINEAR}),
    ("gemma3_text", {"rope_theta": 900.0, "rope_local_base_freq": 50.0, "rope_scaling": None}),
    ("gemma3_text", BY_LAYER),
    ("gemma4_text", BY_LAYER | {"head_dim": 16, "global_head_dim": 32}),
    ("gemma4_text", BY_LAYER | {"head_dim": 16, "global_head_dim": 16}),
    ("modernbert", {"global_rope_theta": 900.0, "local_rope_theta": 50.0, "rope_scaling": LINEAR}),
    ("olmo3", {"rope_theta": 500_000.0, "rope_scaling": YARN}),
    ("nanochat", {"rope_theta": 500.0}),
    ("hunyuan_v1_dense", {"rope_theta": 500.0, "head_dim": 64, "rope_scaling": NTK}),
    *[
        (name, {"rope_theta": 500.0, "partial_rotary_factor": 0.5})
        for name in WHOLE_HEAD
        if name != "gemma3"
    ],
]


def load(saved):
    return transformers.AutoConfig.for_model(**copy.deepcopy(saved))


def rotary_module(config):
    code = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    names = [name for name in vars(code) if name.endswith("RotaryEmbedding")]
    (name,) = [name for name in names if "Vision" not in name]
    return getattr(code, name)(config)


def read_as_transformers(config, **options):
    """Some cases hold a key that transformers does not apply, and then it has to be ignored."""
    try:
        return read(config, **options)
    except ValueError as error:
        (key,) = re.findall(r"ignore=\('(\w+)',\)", str(error))
    assert key in ("mscale", "truncate", "partial_rotary_factor", *TRAINED, "rope_interleave")
    return read(config, ignore=[key], **options)


def check(saved, seq_len=100):
    """The dict, the config made from it, and that config as saved must all match the model."""
    config = load(saved)
    module, x, last = rotary_module(config), torch.zeros(1), torch.tensor([[seq_len - 1]])
    sign = -1 if saved["model_type"] == "nanochat" else 1
    for layer_type in module.rope_type if isinstance(module.rope_type, dict) else [None]:
        prefix, extra = (f"{layer_type}_", [layer_type]) if layer_type else ("", [])
        module(x, last, *extra)  # a schedule that depends on length now updates its buffer
        expected = sign * getattr(module, f"{prefix}inv_freq").double()
        for form in (saved, config, json.loads(config.to_json_string())):
            rope = read_as_transformers(form, layer_type=layer_type, seq_len=seq_len)
            # transformers works in float32, with an exponent whose rounding the base amplifies.
            torch.testing.assert_close(rope.frequencies, expected, rtol=2e-6, atol=0)
            gain = rope(torch.ones(1, rope.dim, dtype=torch.float64))[0, 0].item()
            assert gain == pytest.approx(getattr(module, f"{prefix}attention_scaling"), rel=1e-12)


@pytest.mark.parametrize("scaling", SCHEDULES, ids=lambda each: str(each)[:60])
def test_schedules(scaling):
    for seq_len in (64, 65, 256, 257, 5000):
        check(
            SIZES | {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": scaling}, seq_len
        )


@pytest.mark.parametrize(("family", "values"), SAVED, ids=[name for name, _ in SAVED])
def test_saved_forms(family, values):
    check(SIZES | {"model_type": family} | values)


def test_a_nested_config_that_omits_its_defaults():
    for saved in (
        {"model_type": "llava", "text_config": {"model_type": "llama"}},
        {"model_type": "gemma3", "text_config": {"hidden_size": 2560, "rope_scaling": LINEAR}},
    ):
        module = rotary_module(load(saved).text_config)
        rope = pe.Rotary.from_config(saved, layout="half", layer_type="full_attention")
        expected = getattr(module, "full_attention_inv_freq", None)
        expected = module.inv_freq if expected is None else expected
        torch.testing.assert_close(rope.frequencies.float(), expected, rtol=2e-6, atol=0)


@pytest.mark.parametrize("family", [name for name in DEFAULTS if "rope_theta" in DEFAULTS[name]])
def test_omitted_keys_get_the_defaults_of_transformers(family):
    name = f"{family}_text" if family in ("gemma3", "gemma3n", "t5gemma2") else family
    saved = {"model_type": name, "hidden_size": 1024, "num_attention_heads": 4}
    if family in ("gptj", "codegen"):  # which have no rotary module
        config = load(saved)
        assert pe.Rotary.from_config(saved, layout="interleaved").dim == config.rotary_dim
    elif family == "esm":  # whose module has no rope_type
        expected = rotary_module(load(saved)).inv_freq
        rope = pe.Rotary.from_config(saved, layout="half")
        torch.testing.assert_close(rope.frequencies.float(), expected, rtol=2e-6, atol=0)
    else:
        check(saved)


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("qwen2_vl", {"rope_scaling": {"type": "mrope", "mrope_section": [8, 11, 13]}}),
        ("qwen2_5_vl_text", {"hidden_size": 256}),
        ("qwen3_vl_text", {"head_dim": 128}),
        ("qwen3_5_text", {"head_dim": 256}),
        ("glm4v_moe_text", {"hidden_size": 256}),
    ],
)
def test_mrope(family, values):
    saved = SIZES | {"model_type": family, "rope_theta": 500.0} | values
    config, ids = load(saved), torch.randint(40, (3, 1, 5))
    cos, sin = rotary_module(config.get_text_config())(torch.zeros(1), ids)
    pairs = cos.shape[-1] // 2
    x = torch.cat((torch.ones(1, 5, pairs), torch.zeros(1, 5, pairs)), -1)
    for form in (saved, config):
        turned = pe.Rotary.from_config(form, layout="half")(x, positions=ids.movedim(0, -1))
        expected = torch.cat((cos[..., :pairs], sin[..., :pairs]), -1)
        torch.testing.assert_close(turned, expected, rtol=0, atol=3e-5)


def test_no_default_config_has_a_key_to_ignore():
    accepted = set()
    for name in transformers.CONFIG_MAPPING:
        try:
            config = transformers.CONFIG_MAPPING[name]()
            kinds = getattr(config.get_text_config(), "layer_types", None) or ()
        except Exception:  # some have no default, or need another package
            continue
        for layer_type in {None, *kinds} if not name.startswith(LEARNS_FREQUENCIES) else ():
            interleaves = getattr(config.get_text_config(), "rope_interleave", False)
            layout = "interleaved" if interleaves else "half"
            try:
                read(config, layout=layout, layer_type=layer_type, seq_len=9)
                accepted.add(name)
            except ValueError as error:
                assert "ignore=" not in str(error), name
    assert len(accepted) > 200


def default_configs():
    for name in transformers.CONFIG_MAPPING:
        with contextlib.suppress(Exception):  # some have no default, or need another package
            kind = transformers.CONFIG_MAPPING[name]
            if "text_config" not in kind.sub_configs and (config := kind()).rope_parameters:
                yield config


def silent_results(saved, config):
    """Ours and transformers' frequencies and gain, wherever we accept the config."""
    try:
        module = rotary_module(type(config).from_dict(copy.deepcopy(saved)))
    except Exception:  # it has no such module, or several, or refuses this dict
        return
    types = getattr(module, "rope_type", None)
    for layer_type in types if isinstance(types, dict) else [None]:
        prefix = f"{layer_type}_" if layer_type else ""
        with contextlib.suppress(ValueError):
            layout = "interleaved" if saved.get("rope_interleave") else "half"
            rope = read(saved, layout=layout, layer_type=layer_type, seq_len=9)
            if (expected := getattr(module, f"{prefix}inv_freq", None)) is not None:
                gain = getattr(module, f"{prefix}attention_scaling", 1.0)
                yield [*rope.frequencies.abs().tolist(), rope.gain], [*expected.tolist(), gain]


@pytest.mark.slow
def test_no_key_that_is_left_out_gives_another_rotation_in_silence():
    compared = 0
    for config in default_configs():
        saved = config.to_dict()
        forms = [{key: value for key, value in saved.items() if key != "head_dim"}]
        if not config.model_type.startswith(("gpt_neox", "modernbert")):  # see docs/configs.md
            older = {key: value for key, value in saved.items() if key != "rope_parameters"}
            forms.append(older | {"rope_theta": 5e5})
        for form in forms:
            for ours, theirs in silent_results(form, config):
                assert ours == pytest.approx(theirs, rel=1e-4), config.model_type
                compared += 1
    assert compared > 300


def test_a_dynamic_schedule_starts_from_the_length_beside_it():
    schedule = {"rope_type": "dynamic", "factor": 2.0, "max_position_embeddings": 4}
    saved = SIZES | {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": schedule}
    rope = read_without(saved, "max_position_embeddings", "it is 4 in the scaling", seq_len=9)
    torch.testing.assert_close(rope.frequencies.float(), rotary_module(load(saved)).inv_freq)


@pytest.mark.parametrize("layer_type", [FULL, SLIDING])
@pytest.mark.parametrize(
    ("family", "values"),
    [
        *((family, {}) for family in ("cohere2", "exaone4", "afmoe", "gemma2", "olmo3")),
        ("smollm3", {"no_rope_layers": [0]}),
        ("granite_swa", {"layer_rope_theta": [0]}),
    ],
)
def test_a_layer_is_refused_exactly_if_positions_do_not_reach_it(family, values, layer_type):
    sizes = {"vocab_size": 9, "intermediate_size": 8, "num_key_value_heads": 2, "pad_token_id": 0}
    layers = {"num_hidden_layers": 1, "layer_types": [layer_type], "sliding_window": 8}
    config = load(SIZES | sizes | layers | values | {"model_type": family})
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.arange(1, 5)[None]
    near, far = (
        model(ids, attention_mask=torch.ones_like(ids), position_ids=step * ids)[0]
        for step in (1, 9)
    )
    refusal = pytest.raises(ValueError, match="layers that rotate")
    with refusal if torch.equal(near, far) else contextlib.nullcontext():
        read(config, layer_type=layer_type)
