"""The position keys of published configs, with the rotation that each model's own code makes."""

import inspect
import json
import re

import pytest
import torch

import pe_kernels as pe
from pe_kernels.configs.families import DIFFUSERS_DEFAULTS
from tests.configs.reading import FULL, SLIDING, YARN, assert_turns, ladder, read, yarn

Z_IMAGE = {"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "dim": 3840, "n_heads": 30}
KREA = {"axes_dims_rope": [32, 48, 48], "attention_head_dim": 128, "num_attention_heads": 48}


@pytest.mark.parametrize(
    ("config", "base"),
    [
        (Z_IMAGE | {"_class_name": "ZImageTransformer2DModel", "rope_theta": 256.0}, 256.0),
        (KREA | {"rope_theta": 1000.0}, 1000.0),
        ({"axes_dim": [32, 48, 48], "hidden_size": 256, "num_heads": 2, "theta": 2000}, 2000.0),
    ],
)
def test_each_axis_has_a_block_of_channels(config, base):
    rope = read(config, layout="interleaved")
    axial = pe.Axial(*[pe.Rotary(n, layout="interleaved", base=base) for n in (32, 48, 48)])
    x, positions = torch.randn(6, 128), torch.randint(99, (6, 3))
    assert torch.equal(rope(x, positions=positions), axial(x, positions=positions))
    torch.testing.assert_close(rope.frequencies, torch.cat([ladder(base, n) for n in (32, 48, 48)]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"axes_dims_rope": [32, 32]}, "must sum to the head's 128 channels"),
        ({"axes_dims_rope": [63, 65]}, "must hold 1 to 16 even widths"),
        ({"axes_dims": [64, 64]}, "axes_dims_rope and axes_dims must agree"),
        ({"rope_scaling": YARN}, "rope_type must be 'default' beside axes_dims_rope"),
        ({"partial_rotary_factor": 0.5}, "got partial_rotary_factor"),
        ({"rope_temporal_scale": 0.5}, "got rope_temporal_scale"),
        ({"rope_theta": None}, "must give rope_theta"),
        ({"axes_dims_rope": None, "_class_name": "LTX2VideoTransformer3DModel"}, "'LTX2.*Axial"),
    ],
)
def test_axes_that_the_config_does_not_settle(keys, message):
    with pytest.raises(ValueError, match=message):
        read(KREA | {"rope_theta": 1000.0} | keys)


def rope_settings(model):
    """The base and widths that a model of diffusers has handed to its own rotary module."""
    for module in [*model.modules(), *vars(model).values()]:
        names = getattr(module, "__dict__", {})
        if "DT" in names:  # Helios
            return module.theta, (module.DT, module.DY, module.DX)
        base = next((names[key] for key in ("theta", "max_period") if key in names), None)
        for key in ("axes_dim", "axes_dims", "rope_dim", "rope_dim_list"):
            if base is not None and isinstance(names.get(key), list | tuple):
                return base, names[key]
    return None


def test_the_models_of_diffusers():
    diffusers, accepted, plain = pytest.importorskip("diffusers"), set(), set()
    for name in dir(diffusers.models):
        kind = getattr(diffusers.models, name)
        if "Transformer" not in name and name not in DIFFUSERS_DEFAULTS:
            continue
        defaults = getattr(kind.__init__, "__wrapped__", kind.__init__)
        config = {
            key: each.default
            for key, each in inspect.signature(defaults).parameters.items()
            if each.default is not each.empty
        }
        try:
            rope = read(json.loads(json.dumps(config, default=str)) | {"_class_name": name})
        except ValueError as error:
            assert "ignore=" not in str(error) or name.startswith("PAN2")  # which scales its time
            continue
        if rope.axes is None:
            assert "1D" in name or name.startswith("OmniGen")
            plain.add(name)
            continue
        with torch.device("meta"):
            model = kind(**{key: 1 for key in config if re.fullmatch(r"n(um)?_\w*layers", key)})
        base, widths = rope_settings(model)
        torch.testing.assert_close(rope.frequencies, torch.cat([ladder(base, n) for n in widths]))
        assert [rope.axes.count(axis) * 2 for axis in range(len(widths))] == list(widths)
        accepted.add(name)
    assert len(accepted) > 20 and "AceStepTransformer1DModel" in plain
    assert not any(name.startswith(("Ernie", "Cosmos", "CogView")) for name in accepted)


def test_a_model_whose_layers_are_all_of_one_type_needs_no_layer_type():
    """Rnj-1, which is a Gemma 3 without windows."""
    config = {"model_type": "gemma3_text", "head_dim": 8, "rope_theta": 100, "rope_scaling": YARN}
    config |= {"rope_local_base_freq": 10, "sliding_window_pattern": 1, "layer_type": [FULL] * 2}
    torch.testing.assert_close(read(config).frequencies, yarn())
    with pytest.raises(ValueError, match="layer_type must be one of"):
        read(config | {"sliding_window_pattern": 6})


@pytest.mark.filterwarnings("error")
def test_command_a_plus():
    text = {"model_type": "cohere2_moe", "head_dim": 8, "layer_types": [SLIDING, FULL]}
    text |= {"position_embedding_type": "rope_gptj", "rope_theta": 100, "rotary_pct": 1.0}
    text |= {"rope_parameters": {"rope_theta": 100, "rope_type": "default"}}
    config = {"model_type": "cohere2_vision", "text_config": text}
    rope = read(config, layout="interleaved", layer_type=SLIDING)
    torch.testing.assert_close(rope.frequencies, ladder())


@pytest.mark.filterwarnings("error")
def test_mimo_v2_flash():
    config = {"model_type": "mimo_v2_flash", "head_dim": 24, "swa_head_dim": 24}
    config |= {"rope_theta": 100, "swa_rope_theta": 10, "partial_rotary_factor": 0.334}
    config |= {"hybrid_layer_pattern": [0, 1], "swa_num_attention_heads": 64}
    assert_turns(read(config, layer_type=FULL), ladder(), head=24)
    assert_turns(read(config, layer_type=SLIDING), ladder(10.0), head=24)


def test_baichuan_m1_has_narrower_heads_in_its_sliding_layers():
    config = {"hidden_size": 32, "num_attention_heads": 2, "num_swa_attention_heads": 4}
    config |= {"sliding_window": 8192, "sliding_window_layers": [1, 3], "rope_theta": 100.0}
    assert_turns(read(config, layer_type=FULL), ladder(dim=16))
    assert_turns(read(config, layer_type=SLIDING), ladder())
    with pytest.raises(ValueError, match="layer_type must be given"):
        read(config)


def test_zamba2s_attention_is_twice_as_wide_as_its_kv_channels():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 3584, "num_attention_heads": 32, "use_mem_rope": True}
    config = {"model_type": "zamba2", "kv_channels": 112, "rope_theta": 10000, **sizes}
    width = transformers.Zamba2Config(**sizes).attention_head_dim
    assert pe.Rotary.from_config(config, layout="half").dim == width == 224
