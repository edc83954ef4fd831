"""Runs the functions in docs/angles.md against each model's own code, or its formula."""

import re
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import pe_kernels as pe
from tests.encodings.recipe_models import code, configure, diffusers
from tests.support.builds import ROOT


@pytest.fixture(scope="module")
def recipes():
    names = {"torch": torch, "pe": pe}
    page = (ROOT / "docs/angles.md").read_text(encoding="utf-8")
    for block in re.findall(r"^```python\n(def .*?)^```", page, re.M | re.S):
        exec(block, names)
    return SimpleNamespace(**names)


def times(x, z):
    """Adjacent channels, as complex numbers."""
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * z).flatten(-2).float()


def test_rope_mixed(recipes):
    frequencies, (q, k) = torch.randn(2, 3, 8), torch.randn(2, 2, 3, 1 + 4 * 5, 16)
    patch = torch.arange(4 * 5).double()[:, None]
    angles = patch % 5 * frequencies[0, :, None] + patch // 5 * frequencies[1, :, None]
    expected = [
        torch.cat((x[:, :, :1], times(x[:, :, 1:], torch.exp(1j * angles))), 2) for x in (q, k)
    ]
    assert_close(recipes.rope_mixed(frequencies, q, k, 4, 5), expected)


def test_mochi():
    theirs = diffusers("transformers.transformer_mochi").MochiRoPE(4, 4)
    frequencies, q = torch.randn(3, 2, 8, requires_grad=True), torch.randn(1, 2 * 3 * 4, 2, 16)
    expected = times(q, torch.complex(*theirs(frequencies, 2, 3, 4, dtype=torch.float32)))
    rope = pe.LearnedRotary(frequencies, layout="interleaved")
    y = rope(q, positions=theirs._get_positions(2, 3, 4, dtype=torch.float32), seq_dim=1)
    torch.autograd.backward([y, expected], [q, q])
    assert_close((y, rope.frequencies.grad), (expected, frequencies.grad), rtol=0, atol=1e-4)


def test_dinov3(recipes):
    module = code("dinov3_vit")
    config = configure("DINOv3ViT", hidden_size=64, num_attention_heads=2, patch_size=2)
    theirs = module.DINOv3ViTRotaryEmbedding(config).eval()
    periods = (1 / theirs.inv_freq).bfloat16()
    theirs.inv_freq.copy_(1 / periods.float())
    q, k = torch.randn(2, 1, 2, 5 + 3 * 4, 32)
    expected = module.apply_rotary_pos_emb(q, k, *theirs(torch.zeros(1, 3, 6, 8)))
    assert_close(recipes.dinov3(periods, q, k, 3, 4, 5), expected)


def test_xpos(recipes):
    """Its scores depend on the distance alone, and decay with it."""
    (q, k), positions = torch.randn(2, 1, 2, 40, 16), torch.arange(-20, 20)
    pair = torch.arange(8).double()
    exponent = 1j * 10000 ** (-pair / 8) + ((pair / 8 + 0.4) / 1.4).log() / 16
    distance = (positions[:, None] - positions)[..., None]
    a, b = (torch.view_as_complex(x.double().unflatten(-1, (8, 2))) for x in (q, k))
    scores = (a[:, :, :, None] * b[:, :, None].conj() * torch.exp(exponent * distance)).real
    ours, keys = recipes.xpos(q, k, positions, scale_base=16)
    assert_close(ours @ keys.mT, scores.sum(-1).float(), rtol=1e-4, atol=1e-4)


def test_vjepa2(recipes):
    config = configure("VJEPA2", crop_size=6, patch_size=2, frames_per_clip=4)
    theirs = code("vjepa2").VJEPA2RopeAttention(config, hidden_size=64, num_attention_heads=2)
    q, k = torch.randn(2, 1, 2, 2 * 3 * 3, 32)
    positions = theirs.get_position_ids(q[:, 0])
    expected = [theirs.apply_rotary_embeddings(x, positions) for x in (q, k)]
    assert_close(recipes.vjepa2(q, k, 2, 3), expected)


def test_a_complex_table(recipes):
    z = diffusers().get_1d_rotary_pos_embed(16, 9, freqs_dtype=torch.float64)
    q, k = torch.randn(2, 2, 9, 3, 16)
    assert z.dtype == torch.complex128
    assert_close(recipes.complex_table(z, q, k), [times(x, z[:, None]) for x in (q, k)])
