"""``explain`` says what a call would fuse now, and why not the rest."""

import pytest
import torch

from pe_kernels import hf
from tests.hf import tiny, tiny_vision


def cells(model):
    return [row[2:] for row in hf.explain(model).rows]


def test_the_table():
    model = tiny.patched_copy(tiny.decoder("qwen3"))
    model.model.layers[1].self_attn.k_norm.register_forward_hook(lambda *args: None)
    before = tiny.snapshot(model)
    assert repr(hf.explain(model)).splitlines() == [
        "Attention       Modules  Exact tables  Fused rotation  Fused norm",
        "Qwen3Attention  1        yes           yes             yes",
        "Qwen3Attention  1        yes           yes             no (1)",
        "(1) k_norm: it has a hook or another forward, as offloading and Liger add",
    ]
    assert tiny.snapshot(model) == before


def test_before_patch_and_after_unpatch():
    model = tiny.decoder()
    unpatched = cells(model)
    names = ("LlamaRotaryEmbedding", "LlamaAttention")
    assert unpatched == [(*(f"its {name} is not patched" for name in names), "none")]
    hf.patch(model)
    assert cells(model) == [("yes", "yes", "none")]
    hf.unpatch(model)
    assert cells(model) == unpatched


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_it_agrees_with_the_kernels_that_run(family):
    model = tiny.patched_copy(tiny.decoder(family))
    with_norm, _ = tiny.launches(model)
    assert {row[:2] for row in cells(model) if row[1] == "yes"} == {("yes", "yes")}
    assert any(row[2] == "yes" for row in cells(model)) == bool(with_norm)


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("hunyuan_v1_dense", {}, "key_layernorm: its result does not go straight to a rotation"),
        ("olmoe", {"clip_qkv": 0.5}, "k_norm: its result does not go straight to a rotation"),
    ],
)
def test_why_a_norm_is_not_fused(family, options, reason):
    model = tiny.patched_copy(tiny.decoder(family, **options))
    tiny.output(model)
    ((_, rotation, norm),) = cells(model)
    assert rotation == "yes"
    assert norm.startswith(reason)


def test_what_only_a_call_shows():
    model = tiny.patched_copy(tiny.decoder()).double()
    tiny.output(model)
    assert "it takes torch.float64" in cells(model)[0][1]
    tiny.output(model.float())
    assert cells(model)[0][1] == "yes"


def test_offloaded_norms():
    model, _ = tiny_vision.build(tiny_vision.flux)
    hf.patch(model)
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    assert {(rotation, "offloading" in norm) for _, rotation, norm in cells(model)} == {
        ("yes", True)
    }


def test_a_stored_table_and_a_sinusoid():
    gptj = tiny.patched_copy(tiny.decoder("gptj", rotary_dim=8))
    assert cells(gptj)[0][0] != "yes"
    text = hf.explain(tiny.patched_copy(tiny.seq2seq("marian")))
    assert "model.encoder.embed_positions: the kernel makes the rows past" in text
