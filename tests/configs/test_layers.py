"""Configs whose layers rotate differently, or not at all."""

import pytest

from tests.configs.reading import (
    FULL,
    HEAD,
    LINEAR,
    SLIDING,
    YARN,
    assert_turns,
    ladder,
    read,
    yarn,
)

MIXED = HEAD | {"layer_types": [FULL, SLIDING, SLIDING, FULL]}
SCALED = {"rope_scaling": LINEAR}
LLAMA4 = HEAD | {"model_type": "llama4_text", "no_rope_layers": []}


def test_compressed_layers_have_their_own_base_and_the_schedule_without_its_gain():
    config = {"head_dim": 32, "qk_rope_head_dim": 8, "rope_theta": 100, "rope_scaling": YARN}
    config["compress_rope_theta"] = 900
    for name in ("main", SLIDING):
        assert_turns(read(config, layer_type=name), ladder(), head=32, start=24)
    for name in ("compress", "heavily_compressed_attention"):
        assert_turns(read(config, layer_type=name), yarn(900.0), head=32, start=24)
    with pytest.raises(ValueError, match=r"\('main', 'compress'\) .* got None"):
        read(config)


@pytest.mark.parametrize(
    ("config", "full", "sliding"),
    [
        (HEAD | {"swa_rope_theta": 50}, ladder(), ladder(50.0)),
        (HEAD | {"swa_head_dim": 4}, ladder(), ladder(dim=4)),
        (HEAD | {"global_head_dim": 4, "sliding_window": 9}, ladder(dim=4), ladder()),
        (MIXED | {"attention_other_setting": {"head_dim": 4}}, ladder(), ladder(dim=4)),
        (MIXED | {"rope_theta": [100, 50, 50, 100, 7]}, ladder(), ladder(50.0)),
        (MIXED | {"layer_rope_theta": [100, 50, 0, 100]}, ladder(), ladder(50.0)),
        (MIXED | SCALED | {"yarn_only_types": [FULL]}, ladder() / 2, ladder()),
        (MIXED | SCALED | {"rope_scaling_layers": [1, 2]}, ladder(), ladder() / 2),
        (
            HEAD | {"hybrid_layer_pattern": [0, 1], "rope_theta": [100, 50]},
            ladder(),
            ladder(50.0),
        ),
        (
            MIXED | {"per_layer_config": dict.fromkeys((0, 3), SCALED)},
            ladder() / 2,
            ladder(),
        ),
    ],
)
def test_layer_types_that_differ(config, full, sliding):
    assert_turns(read(config, layer_type=FULL), full)
    assert_turns(read(config, layer_type=SLIDING), sliding)
    with pytest.raises(ValueError, match=r"layer_type must .* None"):
        read(config)


def test_a_share_of_the_channels_for_each_layer():
    config = MIXED | {"partial_rotary_factors": [0.5, 1, 1, 0.5]}
    assert_turns(read(config, layer_type=FULL), ladder(dim=4), head=8)
    assert_turns(read(config, layer_type=SLIDING), ladder())


def test_layers_that_differ_only_in_being_scaled():
    config = HEAD | SCALED | {"num_hidden_layers": 4, "rope_scaling_layers": [3]}
    assert_turns(read(config, layer_type="scaled"), ladder() / 2)
    assert_turns(read(config, layer_type="unscaled"), ladder())
    with pytest.raises(ValueError, match=r"rope_scaling_layers.*'scaled', 'unscaled'"):
        read(config)


@pytest.mark.parametrize(
    "config",
    [
        HEAD | {"swa_rope_theta": 100, "swa_head_dim": 8, "swa_num_attention_heads": 3},
        MIXED | {"rope_theta": [100] * 4, "use_rope_layers": [], "yarn_only_types": [FULL]},
        HEAD | {"layer_rope_theta": [100, 0], "no_rope_layers": [1, 0]},
        LLAMA4,
    ],
)
def test_no_layer_type_is_needed_where_all_that_rotate_agree(config):
    assert_turns(read(config), ladder())


@pytest.mark.parametrize(
    ("config", "rotates", "does_not"),
    [
        (MIXED | {"no_rope_layers": [0, 1, 1, 0]}, SLIDING, FULL),
        (MIXED | {"use_rope_layers": [True, False, False, True]}, FULL, SLIDING),
        (MIXED | {"layer_rope_theta": [0, 100, 100, 0]}, SLIDING, FULL),
        (LLAMA4, "chunked_attention", FULL),
        (HEAD | {"model_type": "cohere2"}, SLIDING, FULL),
        (MIXED | {"model_type": "exaone4", "sliding_window": 9}, SLIDING, FULL),
        (HEAD | {"layer_types": [FULL, "linear_attention"]}, FULL, "linear_attention"),
    ],
)
def test_layer_types_that_do_not_rotate(config, rotates, does_not):
    assert_turns(read(config, layer_type=rotates), ladder())
    with pytest.raises(ValueError, match=f"layers that rotate, got '{does_not}'"):
        read(config, layer_type=does_not)


def test_full_attention_rotates_where_these_models_have_nothing_else():
    exaone = HEAD | {"model_type": "exaone4", "sliding_window": None}
    for config in (exaone, LLAMA4 | {"attention_chunk_size": None}):
        assert_turns(read(config, layer_type=FULL), ladder())


@pytest.mark.parametrize(
    "layer_type", [SLIDING, "chunked_attention", "sliding", "x" * 500], ids=len
)
def test_a_layer_type_that_the_config_cannot_have(layer_type):
    with pytest.raises(ValueError, match=r"layer_type must be one of \('full_attention',\)") as e:
        read(HEAD | {"model_type": "llama", "sliding_window": None}, layer_type=layer_type)
    assert len(str(e.value)) < 200


@pytest.mark.parametrize("keys", [{"sliding_window": 9}, {"model_type": "gemma2"}])
def test_sliding_layers_that_are_not_listed(keys):
    assert_turns(read(HEAD | keys, layer_type=SLIDING), ladder())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_theta": [100, 50, 50, 7]}, "agree in rope_theta"),
        ({"rope_theta": [100, 50]}, "rope_theta must have an entry for each layer"),
        ({"rope_scaling_layers": [0]} | SCALED, "agree in rope_scaling_layers"),
    ],
)
def test_lists_that_do_not_follow_the_layer_types(keys, message):
    with pytest.raises(ValueError, match=message):
        read(MIXED | keys, layer_type=FULL)
