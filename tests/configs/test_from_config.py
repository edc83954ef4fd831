"""``Rotary.from_config`` on plain dicts. Comparisons with transformers have their own file."""

import copy
import subprocess
import sys

import mpmath
import pytest
import torch

import pe_kernels as pe

HEAD = {"head_dim": 8, "rope_theta": 100.0}
LAYERED = {"head_dim": 8, "rope_parameters": {"a": {"rope_theta": 100.0}, "b": None}}
LONGROPE = {"type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4, "factor": 2}


def read(config, **options):
    return pe.Rotary.from_config(config, layout="half", **options)


def scaled(**scaling):
    return HEAD | {"max_position_embeddings": 64, "rope_scaling": scaling}


def test_frequencies_have_float64_precision():
    scaling = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaling["original_max_position_embeddings"] = 8192
    with mpmath.workdps(40):
        plain = [mpmath.mpf(500000) ** (mpmath.mpf(-i) / 64) for i in range(64)]
        kept = [min(max((8192 * g / (2 * mpmath.pi) - 1) / 3, 0), 1) for g in plain]
        exact = [float(g * (t + (1 - t) / 8)) for g, t in zip(plain, kept, strict=True)]
    rope = read({"head_dim": 128, "rope_theta": 500000, "rope_scaling": scaling})
    assert rope.frequencies.tolist() == pytest.approx(exact, rel=2e-15, abs=0)


@pytest.mark.parametrize(
    "config",
    [
        HEAD | {"rope_scaling": None, "rope_parameters": None, "partial_rotary_factor": None},
        HEAD | {"rope_scaling": {}, "text_config": None, "type": "unrelated", "factor": 3},
        HEAD | {"rope_scaling": {"rope_type": None, "type": "default"}, "rope_theta": 100},
        {"head_dim": None, "hidden_size": 32, "num_attention_heads": 4, "rope_theta": 100.0},
        {"hidden_size": 32.0, "num_attention_heads": 4.0, "rope_theta": 100.0},
        {"n_embd": 32, "n_head": 4, "rotary_emb_base": 100, "rotary_pct": 1.0},
        {"head_dim": 8, "rope_theta": 100, "rope_parameters": {"rope_theta": 100.0}},
        {"head_dim": 2, "rope_theta": 100, "text_config": HEAD},
        {"head_dim": 8, "rope_parameters": {"full_attention": {"rope_theta": 100.0}}},
    ],
)
def test_forms_of_one_config(config):
    before, x = copy.deepcopy(config), torch.randn(5, 8)
    assert torch.equal(read(config)(x), pe.Rotary(8, layout="half", base=100.0)(x))
    assert config == before


def test_rope_scaling_added_to_a_version_5_config_applies():
    config = {"head_dim": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 100.0}}
    config["rope_scaling"] = {"type": "linear", "factor": 2}
    assert read(config).frequencies.tolist() == [0.5, 0.05]


def test_longrope_takes_its_gain_from_mscales():
    config = scaled(**LONGROPE, short_mscale=1.25, long_mscale=1.5)
    assert [read(config, seq_len=n)(torch.ones(1, 8))[0, 0] for n in (64, 65)] == [1.25, 1.5]


def test_a_whole_rotation_still_checks_the_width():
    with pytest.raises(ValueError, match="must have 8 channels"):
        read(HEAD)(torch.ones(2, 16))


def test_transformers_is_not_imported():
    script = (
        f"import sys, pe_kernels as pe; pe.Rotary.from_config({HEAD}, layout='half');"
        "sys.exit('transformers' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"head_dim": 8}, "must give rope_theta"),
        ({"model_type": "gpt2", "n_embd": 8, "n_head": 2}, "must give rope_theta"),
        ({"model_type": "llama", "rope_theta": None}, "must give rope_theta"),
        ({"rope_theta": 100.0}, "must give head_dim"),
        ({"rope_theta": 100.0, "hidden_size": 8}, "must give num_attention_heads"),
        (HEAD | {"rope_theta": 0}, "rope_theta must be positive"),
        (HEAD | {"rope_theta": float("nan")}, "rope_theta must be finite"),
        (HEAD | {"head_dim": 7}, "whole pairs .* 7 of 7"),
        (HEAD | {"rotary_dim": 10}, "whole pairs .* 10 of 8"),
        (HEAD | {"partial_rotary_factor": 0.01}, "whole pairs .* 0 of 8"),
        (HEAD | {"partial_rotary_factor": 25}, "partial_rotary_factor must be in"),
        (HEAD | {"alibi": True}, "use ALiBi"),
        (HEAD | {"model_type": "pixtral", "patch_size": 16}, "'pixtral'.*Axial"),
        (HEAD | {"model_type": "hunyuan_vl_text"}, "'hunyuan_vl'.*Axial"),
        (HEAD | {"per_layer_config": {"1": {"head_dim": 4}}}, "agree in per_layer_config"),
        (HEAD | {"per_layer_config": {"x": {}}}, "keyed by layer number, got 'x'"),
        (scaled(type="mystery"), "rope_type must be one of .* got 'mystery'"),
        (scaled(factor=2), "must have a rope_type"),
        (HEAD | {"rope_parameters": {"factor": 2}}, "must have a rope_type"),
        (scaled(type="linear"), "must give factor"),
        (scaled(type="linear", factor=None), "must give factor"),
        (scaled(type="linear", factor=-2), "factor must be positive"),
        (scaled(type="dynamic", factor=2), "seq_len must be given for rope_type 'dynamic'"),
        (scaled(type="dynamic", alpha=1e300), "finite frequencies"),
        (scaled(**LONGROPE), "seq_len must be given for rope_type 'longrope'"),
        (scaled(**LONGROPE | {"long_factor": None}), "must give long_factor"),
        (scaled(**LONGROPE | {"short_factor": [1]}), "short_factor must have 4 entries"),
        (scaled(type="llama3", factor=2, low_freq_factor=1), "must give high_freq_factor"),
        (scaled(type="llama3", factor=2, low_freq_factor=4, high_freq_factor=1), "at least low"),
        (scaled(type="yarn") | {"rope_theta": 1}, "rope_theta must be above 1"),
        (HEAD | {"rope_scaling": {"type": "yarn", "factor": 2}}, "must give original_max_pos"),
        (scaled(type="mrope"), "must give mrope_section"),
        (scaled(mrope_section=[1, 1, 1]), "mrope_section must sum to 4"),
        (scaled(mrope_section=[2, 2]), "mrope_section must have 3 entries"),
        (LAYERED, r"layer_type must be one of \('a', 'b'\) .* got None"),
        (LAYERED | {"rope_scaling": {"type": "linear"}}, "rope_scaling must be null"),
    ],
)
def test_bad_values(config, message):
    with pytest.raises(ValueError, match=message):
        read(config)


@pytest.mark.parametrize(
    ("config", "options", "error", "message"),
    [
        (b"{}", {}, TypeError, "config must be a dict, a config object or a path, got bytes"),
        (None, {}, TypeError, "config must be"),
        (HEAD | {"text_config": []}, {}, TypeError, "text_config must be"),
        (HEAD | {"rope_scaling": "linear"}, {}, TypeError, "rope_scaling must be a dict"),
        (HEAD | {"rope_theta": "10,000"}, {}, TypeError, "rope_theta must be a real number"),
        (HEAD | {"head_dim": 8.5}, {}, TypeError, "head_dim must be an int"),
        (HEAD, {"seq_len": 0}, ValueError, "seq_len must be in"),
        (HEAD, {"seq_len": 2.5}, TypeError, "seq_len must be an int"),
        (HEAD, {"layer_type": 0}, TypeError, "layer_type must be a string"),
        (HEAD, {"ignore": "rope_x"}, TypeError, "ignore must be a collection of keys"),
        (HEAD, {"ignore": [1]}, TypeError, "each key in ignore must be a string"),
        (HEAD, {"layout": "neox"}, ValueError, "layout must be one of"),
        (HEAD | {"layer_types": ["a"]}, {"layer_type": "c"}, ValueError, "layer_type .* got 'c'"),
        (LAYERED, {"layer_type": "c"}, ValueError, "layer_type .* got 'c'"),
        (LAYERED, {"layer_type": "b"}, ValueError, "'b', whose rope_parameters are null"),
    ],
)
def test_bad_arguments(config, options, error, message):
    with pytest.raises(error, match=message):
        pe.Rotary.from_config(config, **{"layout": "half"} | options)
