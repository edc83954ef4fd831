"""`split_qkv`, LayerNorm and streams, beside the attention code of real models.

Each is compared from the projections' outputs to what attention gets, on every backend.
"""

from unittest import mock

import pytest
import torch
from torch.nn import functional

import pe_kernels as pe
from pe_kernels.positions import grid
from tests.hf import tiny, tiny_vision


def check(device, run, projections, parameters, ours):
    """`ours` takes the projections' outputs and the parameters, and gives (B, S, H, D)."""
    seen, attend = {}, functional.scaled_dot_product_attention

    def note(*args, **named):
        seen.setdefault("inputs", args[:3] or [named[x] for x in ("query", "key", "value")])
        return attend(*args, **named)

    for each in parameters:
        torch.nn.init.normal_(each)
    for each in projections:
        each.register_forward_hook(lambda module, args, output: seen.update({module: output}))
    with mock.patch.object(functional, "scaled_dot_product_attention", note):
        run()
    given = [seen[each] for each in projections] + parameters
    expected = [x.transpose(1, 2) for x in seen["inputs"]]
    grads = [torch.randn_like(y) for y in expected]
    leaves = [x.detach().to(device).requires_grad_() for x in given]
    outputs = ours(*leaves)
    found = torch.autograd.grad(outputs, leaves, [each.to(device) for each in grads])
    torch.testing.assert_close(
        [x.cpu() for x in (*outputs, *found)],
        [*expected, *torch.autograd.grad(expected, given, grads)],
        rtol=1e-5,
        atol=2e-5,
    )


def test_gpt_neox(device):
    model = tiny.decoder("gpt_neox").gpt_neox
    rope = pe.Rotary.from_config(model.config, layout="half")

    def ours(qkv):
        return pe.split_qkv(qkv, rope, heads=model.config.num_attention_heads, grouped=True)

    projection = model.layers[0].attention.query_key_value
    check(device, lambda: model(tiny.ids(2, 4)), [projection], [], ours)


def test_cohere(device):
    model = tiny.decoder("cohere", use_qk_norm=True).model
    attention, rope = (
        model.layers[0].self_attn,
        pe.Rotary.from_config(model.config, layout="interleaved"),
    )

    def ours(q, k, v, *weights):
        options = {"heads": (4, 2), "norm": "layer", "eps": model.config.layer_norm_eps}
        return pe.split_qkv(torch.cat((q, k, v), -1), rope, *weights, **options)

    projections = [attention.q_proj, attention.k_proj, attention.v_proj]
    weights = [attention.q_norm.weight, attention.k_norm.weight]
    check(device, lambda: model(tiny.ids(2, 4)), projections, weights, ours)


def axial(*widths):
    return pe.Axial(*[pe.Rotary(n, layout="interleaved") for n in widths])


def test_cogvideox(device):
    """The text leads, and position 0 leaves it unrotated."""
    model, inputs = tiny_vision.cogvideox()
    attention = model.transformer_blocks[0].attn1
    positions = torch.cat((torch.zeros(6, 3, dtype=torch.int64), grid(2, 3, 5))).to(device)

    def ours(q, k, v, q_weight, q_bias, k_weight, k_bias):
        q, k, v = (x.unflatten(-1, (3, 32)) for x in (q, k, v))
        options = {"q_bias": q_bias, "k_bias": k_bias, "positions": positions, "seq_dim": 1}
        rope = axial(8, 12, 12)
        return *pe.norm_rotate(q, k, rope, q_weight, k_weight, norm="layer", **options), v

    parameters = [*attention.norm_q.parameters(), *attention.norm_k.parameters()]
    projections = [attention.to_q, attention.to_k, attention.to_v]
    check(device, lambda: model(**inputs), projections, parameters, ours)


@pytest.mark.parametrize("fused", [False, True])
def test_a_double_block_of_flux(device, fused):
    model, inputs = tiny_vision.flux()
    attention, rope = model.transformer_blocks[0].attn, axial(4, 12, 16)
    positions = torch.cat((inputs["txt_ids"], inputs["img_ids"])).to(device)

    def ours(*leaves):
        text, image, weights = leaves[:3], leaves[3:6], (leaves[6:8], leaves[8:])
        if fused:
            qkv = [torch.cat(text, -1), torch.cat(image, -1)]
            return pe.split_qkv(qkv, rope, *weights, heads=3, norm="rms", positions=positions)
        q, k, v = (
            [x.unflatten(-1, (3, 32)) for x in pair] for pair in zip(text, image, strict=True)
        )
        return *pe.norm_rotate(q, k, rope, *weights, positions=positions, seq_dim=1), torch.cat(
            v, 1
        )

    names = ["add_q_proj", "add_k_proj", "add_v_proj", "to_q", "to_k", "to_v"]
    norms = ["norm_added_q", "norm_q", "norm_added_k", "norm_k"]
    weights = [getattr(attention, name).weight for name in norms]
    check(device, lambda: model(**inputs), [getattr(attention, x) for x in names], weights, ours)
