"""A key that bears on position is applied or refused, unless the caller ignores it."""

import copy
import types

import pytest

import pe_kernels as pe
from tests.configs.reading import (
    HEAD,
    LINEAR,
    YARN,
    assert_turns,
    ladder,
    read,
    read_without,
)

DYNAMIC = {"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        *(({key: 2}, key) for key in ("rope_magic", "ntk_alpha", "ropeTheta", "rotary-pct")),
        *(({key: 2}, key) for key in ("compress_pos_emb", "position_scale", "beta_fast")),
        ({"interpolate_factor": 2}, "interpolate_factor"),
        ({"rope_type": "linear"}, "rope_type"),
        ({"rotary_scaling_factor": 2}, "rotary_scaling_factor"),
        ({"position_embedding_type": "mystery"}, "position_embedding_type"),
        ({"attn_config": {"rope_impl": "mystery"}}, "rope_impl"),
        ({"a": {"b": {"rope_base": 7}}}, "rope_base"),
        ({"head_sizes": [8, 16]}, "head_sizes"),
        ({"local_attention_head_dim": 4}, "local_attention_head_dim"),
        ({"axes_lengths": [4, 4]}, "axes_lengths"),
        ({"blocks": [{}, types.SimpleNamespace(xpos=True)]}, "xpos"),
        ({"text_config": HEAD | {"yarn_magic": 2}}, "yarn_magic"),
        ({"text_config": HEAD, "yarn_magic": 2}, "yarn_magic"),
        ({"layer_types": ["a"], "per_layer_config": {0: {"rope_magic": 2}}}, "rope_magic"),
        ({"rope_scaling": {"anything": 2}}, "anything"),
        ({"rope_scaling": {"rope_type": "default", "factor": 2}}, "factor"),
        ({"rope_scaling": {"rope_type": "default", "extra": {"a": 1}}}, "extra"),
        ({"rope_parameters": {"a": {"rope_theta": 100, "anything": 2}}}, "anything"),
        ({"rope_parameters": {"a": {"rope_theta": 100}, "factor": 2}}, "factor"),
    ],
)
def test_an_unknown_key_is_refused_until_it_is_ignored(keys, name):
    assert_turns(read_without(HEAD | keys, name), ladder())


L0 = "original_max_position_embeddings"
MROPE = {"model_type": "qwen3_vl", "mrope_section": [2, 1, 1]}


@pytest.mark.parametrize(
    ("keys", "key", "as_if"),
    [
        ({"rope_parameters": {"rope_theta": 7}}, "rope_theta", {"rope_theta": 7}),
        ({"rope_parameters": {"a": {"rope_theta": 7}}}, "rope_theta", {"rope_theta": 7}),
        ({"layer_rope_theta": [7, 7]}, "rope_theta", {"rope_theta": 7}),
        ({"text_config": HEAD | {"rope_theta": 7}}, "rope_theta", {"rope_theta": 7}),
        ({"rope_scaling": LINEAR | {"type": "default"}}, "type", {"rope_scaling": LINEAR}),
        ({"rope_scaling": LINEAR | {"beta_fast": 8}}, "beta_fast", {"rope_scaling": LINEAR}),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale", {"rope_scaling": YARN}),
        ({"rope_scaling": YARN, L0: 32}, L0, {"rope_scaling": YARN | {L0: 32}}),
        ({"rope_scaling": DYNAMIC | {L0: 9}}, L0, {"rope_scaling": DYNAMIC}),
        (
            {"rope_parameters": {"a": YARN | {"truncate": False}}},
            "truncate",
            {"rope_scaling": YARN},
        ),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, "partial_rotary_factor", {}),
        ({"model_type": "llama", "rotary_dim": 4}, "rotary_dim", {}),
        ({"model_type": "mistral_large4"}, "model_type", {}),
        (MROPE | {"mrope_interleaved": False}, "mrope_interleaved", MROPE),
    ],
)
def test_so_is_a_key_that_transformers_overrides_or_does_not_read(keys, key, as_if):
    config = HEAD | keys
    before = copy.deepcopy(config)
    assert read_without(config, key, seq_len=99)._spec == read(HEAD | as_if, seq_len=99)._spec
    assert config == before


def test_a_key_that_could_be_applied_is_ignored_too():
    config = {"text_config": HEAD | {"rope_scaling": LINEAR, "use_scaled_rope": True}}
    assert_turns(read(config, ignore={"rope_scaling", "use_scaled_rope", "absent"}), ladder())
    nested = HEAD | {"attn_config": {"rope_impl": "mystery"}}
    assert_turns(read(nested, ignore=["attn_config.rope_impl"]), ladder())
    with pytest.raises(ValueError, match=r"ignore must not name .* got 'rope_theta'"):
        read(HEAD | {"rope_parameters": {"rope_theta": 100.0}}, ignore=["rope_theta"])


def test_ignoring_one_key_hides_no_other():
    with pytest.raises(ValueError, match=r"got rope_b .* ignore=\('rope_b',\)"):
        read(HEAD | {"rope_a": 1, "rope_b": 1}, ignore=["rope_a"])


def test_an_unknown_number_of_heads_matters_only_if_it_sets_their_width():
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "rope_theta": 100.0}
    assert_turns(read_without(sizes | {"n_window_heads": 8}, "n_window_heads"), ladder())
    others = {"num_key_value_heads": 2, "mamba_n_heads": 9, "v_head_dim": 4, "n_window_heads": 4}
    assert_turns(read(sizes | others), ladder())
    assert_turns(read(HEAD | {"n_window_heads": 8}), ladder())


@pytest.mark.parametrize(
    "keys",
    [
        {"routed_scaling_factor": 2.5, "properties": 1, "positive_weight": 2, "composition": 1},
        {"max_position_embeddings": 9, "original_max_position_embeddings": 4, "rope_magic": None},
        {"use_mrope": False, "interpolate_factor": 1, "rotary": True, "alibi": False},
        {"use_pos_enc": True, "use_position_ids": True, "position_embedding_xdrope": False},
        {"llama_4_scaling": {"beta": 0.1}, "indexer_rope_interleave": True},
        {"vision_config": {"rope_theta": 7}, "drafter": {"model_type": "a", "rope_theta": 7}},
        {"label2id": {"rope": 0}, "position_embedding_type": "RoPE"},
        {"position_embedding_type": "absolute", "local_rope_theta": 100.0},
        {"rope_scaling": {"type": "dynamic", "alpha": 1, "factor": 1, "beta_fast": 32}},
    ],
)
def test_keys_that_leave_the_rotation_alone_pass(keys):
    assert_turns(read(HEAD | keys), ladder())


def test_a_refusal_is_short():
    with pytest.raises(ValueError, match=r"rope_0 .* and 999 more.*'rope_1'") as caught:
        read(HEAD | {f"rope_{i}": 1 for i in range(1000)})
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("key", "value", "stated", "other"),
    [
        ("rope_interleave", True, "interleaved", "half"),
        ("rotary_emb_interleaved", False, "half", "interleaved"),
        ("is_neox_style", True, "half", "interleaved"),
        ("position_embedding_type", "rope_gptj", "interleaved", "half"),
    ],
)
def test_a_layout_other_than_the_config_states(key, value, stated, other):
    config = {"text_config": HEAD | {key: value}}
    assert read(config, layout=stated).layout == stated
    assert read_without(config, key, f"layout='{other}'", layout=other).layout == other


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("model_type", name) for name in ("nemotron_h", "jamba", "kimi_linear")),
        *(("position_embedding_type", name) for name in ("absolute", "relative_key", "nope")),
        *((name, False) for name in ("rotary", "use_rope", "use_mem_rope")),
        ("mla_use_nope", True),
        ("alibi", "true"),
        ("alibi", 1),
        ("qk_rope_head_dim", 0),
    ],
)
def test_a_model_that_does_not_rotate(key, value):
    with pytest.raises(ValueError, match=f"got {key} = .* does not rotate"):
        read(HEAD | {key: value})


@pytest.mark.parametrize(
    "keys",
    [
        {"attn_config": {"alibi": True}},
        {"attn_config": {"rope": False}},
        {"model_type": "granitemoehybrid", "position_embedding_type": None},
    ],
)
def test_a_model_that_says_so_less_plainly(keys):
    with pytest.raises(ValueError, match="does not rotate"):
        read(HEAD | keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rotary_emb_base": 7}, "rope_theta and rotary_emb_base"),
        ({"attn_config": {"rope_theta": 7}}, "rope_theta and attn_config.rope_theta"),
        ({"rotary_pct": 0.5, "rope_pct": 0.25}, "rotary_pct and rope_pct"),
        ({"rotary_dim": 2, "partial_rotary_factor": 0.5}, "rotary_dim and partial_rotary_factor"),
        ({"qk_rope_head_dim": 2, "partial_rotary_factor": 0.75}, "qk_rope_head_dim and partial"),
        ({"head_dim": None, "hidden_size": 8, "n_embd": 16}, "hidden_size and n_embd"),
        ({"rope_scaling": YARN | {"type": "linear"}}, "rope_type and type"),
        ({"rope_scaling": LINEAR, "rope_parameters": YARN}, "rope_type and rope_scaling.rope_type"),
        ({"rope_scaling": LINEAR, "rope_parameters": LINEAR | {"factor": 3}}, "factor and rope_s"),
        ({"rope_scaling": {"a": LINEAR}, "rope_parameters": {"a": YARN}}, "and rope_scaling"),
        ({"rope_scaling": LINEAR, "yarn": {"factor": 2}}, "and yarn.rope_type"),
        ({"rope_scaling": YARN | {"attention_factor": 2, "attn_factor": 3}}, "from attn_factor"),
        ({"rope_scaling": YARN, "text_config": HEAD}, "rope_scaling beside text_config"),
        ({"text_config": HEAD, "llm_config": {"head_dim": 8}}, "text_config and llm_config"),
    ],
)
def test_settings_that_contradict_each_other(keys, message):
    with pytest.raises(ValueError, match=message):
        read(HEAD | keys)


def test_a_config_of_several_models_names_them():
    with pytest.raises(ValueError, match=r"pass one of its parts, \('encoder', 'decoder'\)"):
        read({"encoder": HEAD, "decoder": HEAD})


def test_a_base_that_transformers_dropped_is_not_replaced_in_silence():
    config = pytest.importorskip("transformers").Qwen3Config(rope_theta=1e6)
    config.rope_scaling = {"rope_type": "linear", "factor": 4.0}
    config.standardize_rope_params()
    with pytest.raises(ValueError, match=r"must give rope_theta.*Assigning rope_scaling"):
        pe.Rotary.from_config(config, layout="half")
    config.rope_scaling = None
    with pytest.raises(ValueError, match=r"must give rope_theta.*Assigning rope_scaling"):
        pe.Rotary.from_config(config, layout="half")


def test_modernbert_without_a_local_base_uses_the_global_one():
    config = {"model_type": "modernbert", "head_dim": 64, "position_embedding_type": "absolute"}
    config |= {"global_rope_theta": 5e4, "local_rope_theta": None}
    assert pe.Rotary.from_config(config, layout="half", layer_type="sliding_attention").base == 5e4


def test_rope_scaling_may_be_false():
    config = {"head_dim": 64, "rope_theta": 5e4, "rope_scaling": False}
    assert pe.Rotary.from_config(config, layout="half").base == 5e4


@pytest.mark.parametrize(
    "family",
    ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "ernie4_5", "minimax_m2", "vaultgemma"],
)
def test_a_trimmed_config_has_its_familys_head(family):
    given = {"hidden_size": 1024, "num_attention_heads": 16, "rope_theta": 1e7}
    whole = pytest.importorskip("transformers").AutoConfig.for_model(family, **given)
    turning = int(whole.head_dim * whole.rope_parameters.get("partial_rotary_factor", 1))
    assert pe.Rotary.from_config(given | {"model_type": family}, layout="half").dim == turning


def test_ignoring_a_key_in_an_unknown_table_leaves_the_one_that_is_read():
    config = {"model_type": "llama", "head_dim": 8, "rope_theta": 5e5, "draft": {"rope_theta": 1e4}}
    for name in ("rope_theta", "draft.rope_theta"):
        assert read(config, ignore=[name]).base == 5e5
    with pytest.raises(ValueError, match=r"ignore must not name .* got 'rope_theta'"):
        read(config | {"draft": {}}, ignore=["draft.rope_theta"])


@pytest.mark.parametrize(
    "keys",
    [
        {"head_dims": {"sliding_attention": 64}},
        {"swa_config": {"head_dim": 64}},
        {"block_configs": [{"head_dim": 64}]},
        {"heads_per_layer": [16, 32]},
        {"axes_dims_rope": [32, 48, 48], "video_rope_scale": 2.0},
    ],
    ids=lambda keys: list(keys)[-1],
)
def test_another_width_or_an_image_key_is_refused_at_any_depth(keys):
    config = {"hidden_size": 4096, "num_attention_heads": 32, "rope_theta": 1e4}
    assert read(config | {"n_local_heads": 8, "linear_attn_config": {"head_dim": 64}}).dim == 128
    with pytest.raises(ValueError, match="ignore="):
        read(config | keys)
