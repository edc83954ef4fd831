"""The keys of other code bases than transformers."""

import pytest

from tests.configs.reading import (
    HEAD,
    YARN,
    YARN_GAIN,
    assert_turns,
    ladder,
    read,
    read_without,
    yarn,
)

SIZES = {"hidden_size": 32, "num_attention_heads": 4}
MISTRAL = {"factor": 4, "original_max_position_embeddings": 64, "beta": 2, "alpha": 0.5}
NOMIC = HEAD | {"rotary_scaling_factor": 2, "max_trained_positions": 64, "n_positions": 512}
QWEN = HEAD | {"use_dynamic_ntk": True, "use_logn_attn": True, "seq_length": 64}
INTERNLM = SIZES | {"max_position_embeddings": 64, "rotary": {"base": 100, "type": "dynamic"}}


@pytest.mark.parametrize(
    "config",
    [
        {"dim": 32, "n_heads": 4, "rope_theta": 100.0, "use_scaled_rope": False},
        {"d_model": 32, "n_heads": 4, "attn_config": {"kv_n_heads": 1, "rope_theta": 100}},
        SIZES | {"rope_embedding_base": 100, "rope_position_scale": 1.0},
        SIZES | {"rotary": {"base": 100, "type": "origin"}},
        {"head_dim": 8, "rope_freq_constant": 100},
        {"head_size": 8, "rope_base": 100, "rotary_percentage": 1.0, "rope_condense_ratio": 1},
        SIZES | {"rope_theta": 100.0, "qk_rope_head_dim": 0, "use_mla": False},
    ],
)
def test_other_names(config):
    assert_turns(read(config), ladder())


@pytest.mark.parametrize(
    ("config", "dim", "where"),
    [
        (SIZES | {"model_type": "internlm"}, 8, {}),
        ({"model_type": "chatglm", "kv_channels": 16, "rope_ratio": 1}, 8, {"head": 16}),
        (SIZES | {"model_type": "phi-msft", "rotary_dim": 4}, 4, {"head": 8}),
        (SIZES | {"model_type": "stablelm", "rotary_dim": 4}, 4, {"head": 8}),
        (SIZES | {"model_type": "deepseek_v2"}, 64, {"head": 192, "start": 128}),
        (SIZES | {"model_type": "deepseek_v2", "use_mla": False}, 8, {}),
        ({"model_type": "baichuan", "hidden_size": 4096, "num_attention_heads": 32}, 128, {}),
    ],
)
def test_values_that_are_built_into_the_model(config, dim, where):
    assert_turns(read(config), ladder(10_000.0, dim), **where)


@pytest.mark.parametrize(
    "config",
    [
        {"dim": 32, "n_heads": 4, "multiple_of": 256},
        {"dim": 32, "n_heads": 4, "sliding_window": 4096},
        SIZES | {"model_type": "gpt_neo", "rotary": True, "rotary_dim": 8},
    ],
)
def test_configs_from_before_the_base_was_a_setting(config):
    assert_turns(read(config), ladder(10_000.0))


@pytest.mark.parametrize(
    ("config", "hint"),
    [
        (SIZES | {"rotary_dim": 8}, "add the base"),
        (SIZES | {"position_embedding_type": "rotary"}, "add the base"),
        ({"dim": 32, "n_heads": 4, "qk_rope_head_dim": 8}, "pass its ModelArgs"),
    ],
)
def test_no_other_base_is_guessed(config, hint):
    with pytest.raises(ValueError, match=f"must give rope_theta.*{hint}"):
        read(config)


def test_the_yarn_of_deepseeks_own_code():
    """Its gain is in the scale of the softmax, and it applies only past the trained length."""
    scaling = {"rope_factor": 4, "original_seq_len": 64, "beta_fast": 2, "beta_slow": 0.5}
    config = {"qk_rope_head_dim": 8, "rope_theta": 100, "mscale": 0.707} | scaling
    for extended in (config, config | {"max_seq_len": 65}):
        assert_turns(read(extended), yarn(fast=2, slow=0.5))
    assert_turns(read(config | {"max_seq_len": 64}), ladder())
    assert_turns(read(config, ignore=[*scaling, "mscale"]), ladder())


@pytest.mark.parametrize("keys", [{}, {"rope_scaling": {"type": "linear", "factor": 8.0}}])
def test_condensed_positions(keys):
    assert_turns(read(HEAD | keys | {"rope_condense_ratio": 8}), ladder() / 8)


def test_a_scale_of_positions():
    assert_turns(read(HEAD | {"rope_position_scale": 0.25}), ladder() / 4)


@pytest.mark.parametrize(("extra", "gain"), [({}, YARN_GAIN), ({"apply_scale": False}, 1.0)])
def test_the_yarn_of_mistral(extra, gain):
    assert_turns(read(HEAD | {"yarn": MISTRAL | extra}), yarn(fast=2, slow=0.5), gain=gain)


def test_the_yarn_of_gpt_oss():
    keys = {"rope_scaling_factor": 4, "rope_ntk_alpha": 0.5, "rope_ntk_beta": 2}
    rope = read(HEAD | keys | {"initial_context_length": 64})
    assert_turns(rope, yarn(fast=2, slow=0.5, truncate=False), gain=YARN_GAIN)


def test_the_yarn_of_other_engines():
    scaling = YARN | {"rope_type": "deepseek_yarn", "attn_factor": 0.5, "extrapolation_factor": 1}
    assert_turns(read(HEAD | {"rope_scaling": scaling}), yarn(), gain=YARN_GAIN / 2)


@pytest.mark.parametrize(
    ("config", "key", "stretches"),
    [
        (NOMIC, "rotary_scaling_factor", {9: 1, 64: 1, 256: 7}),
        (QWEN, "use_dynamic_ntk", {9: 1, 64: 1, 65: 3, 128: 3, 129: 7}),
        (INTERNLM, None, {64: 1, 256: 4}),
    ],
)
def test_bases_that_grow_with_the_length(config, key, stretches):
    for seq_len, stretch in stretches.items():
        assert_turns(read(config, seq_len=seq_len), ladder(100 * stretch ** (8 / 6)))
    with pytest.raises(ValueError, match="seq_len"):
        read(config)
    if key is not None:
        assert_turns(read_without(config, key), ladder())


def test_use_scaled_rope_with_the_schedule_that_it_stands_for():
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 2  # in which no pair makes a turn
    assert_turns(read(HEAD | {"use_scaled_rope": True, "rope_scaling": scaling}), ladder() / 8)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_scaled_rope": True}, "use_scaled_rope .* factor differs by model"),
        ({"rope_ratio": 50}, "rope_ratio .* rope_theta = 500000.0"),
        ({"rotary_emb_scale_base": 512}, "rotary_emb_scale_base .* xPos"),
        ({"position_encoding_2d": True}, "position_encoding_2d .* Axial"),
        ({"rotary": {"type": "mystery"}}, "rotary.type .* 'mystery'"),
        ({"rotary_emb_fraction": 0.0}, "rotary_emb_fraction must be positive"),
    ],
)
def test_keys_that_we_know_and_cannot_apply(keys, message):
    with pytest.raises(ValueError, match=message):
        read(HEAD | keys)
