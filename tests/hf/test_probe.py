"""Code that no one named is measured: it is reproduced, or refused with the model untouched."""

import pytest
import torch

from pe_kernels import hf
from tests.hf import tiny

llama = pytest.importorskip("transformers.models.llama.modeling_llama")
stock_apply = llama.apply_rotary_pos_emb


def reversed_turn(q, k, cos, sin):
    return stock_apply(q, k, cos, -sin)


def tail_only(q, k, cos, sin):
    """Turns the last 8 channels as neighbours, with frequencies from the middle of the ladder."""
    turn = torch.complex(cos[:, None, :, 2:6], sin[:, None, :, 2:6])

    def rotate(x):
        pairs = torch.view_as_complex(x[..., 8:].unflatten(-1, (4, 2)).contiguous())
        return torch.cat((x[..., :8], torch.view_as_real(pairs * turn).flatten(-2)), -1)

    return rotate(q), rotate(k)


def in_place(q, k, cos, sin):
    turned = stock_apply(q, k, cos, sin)
    return q.copy_(turned[0]), k.copy_(turned[1])


@pytest.mark.parametrize("apply", [reversed_turn, tail_only, in_place])
def test_unknown_conventions_are_found(monkeypatch, apply):
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", apply)
    stock = tiny.decoder()
    tiny.assert_same(tiny.output(tiny.patched_copy(stock)), tiny.output(stock))


def opposite_for_k(q, k, cos, sin):
    return stock_apply(q, k, cos, sin)[0], stock_apply(q, k, cos, -sin)[1]


def partners_differ(q, k, cos, sin):
    return stock_apply(q, k, *(x[..., :8].repeat_interleave(2, -1) for x in (cos, sin)))


def last_head_is_still(q, k, cos, sin):
    turned, k = stock_apply(q, k, cos, sin)
    return torch.cat((turned[:, :3], q[:, 3:]), 1), k


def first_row_for_all(q, k, cos, sin):
    return stock_apply(q, k, cos[:1], sin[:1])


def clipped(q, k, cos, sin):
    return stock_apply(q.clamp(-2, 2), k, cos, sin)


@pytest.mark.parametrize(
    "apply", [opposite_for_k, partners_differ, last_head_is_still, first_row_for_all, clipped]
)
def test_look_alikes_are_refused(monkeypatch, apply):
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", apply)
    tiny.assert_refused(tiny.decoder(), "rotary_emb: apply_rotary_pos_emb differs .* by")


@pytest.mark.parametrize(
    "warp",
    [
        lambda positions: positions.clamp(max=100_000),
        lambda positions: positions + 1,
        lambda positions: positions * 1.001,
    ],
)
def test_warped_positions_are_refused(warp):
    class Warped(llama.LlamaRotaryEmbedding):
        def forward(self, x, position_ids):
            return super().forward(x, warp(position_ids))

    model = tiny.decoder()
    model.model.rotary_emb = Warped(model.config)
    tiny.assert_refused(model, "differs from the nearest rotation")


def test_positions_that_change_in_training_are_refused():
    class Jittered(llama.LlamaRotaryEmbedding):
        def forward(self, x, position_ids):
            return super().forward(x, position_ids + self.training * torch.rand(()))

    model = tiny.decoder()
    model.model.rotary_emb = Jittered(model.config)
    tiny.assert_refused(model, "differs from the nearest rotation")


def test_tables_used_outside_the_rotation_are_refused():
    class Scaled(llama.LlamaAttention):
        def forward(self, hidden_states, position_embeddings, **kwargs):
            cos, sin = position_embeddings
            return super().forward(hidden_states, (cos.half(), sin.half()), **kwargs)

    model = tiny.decoder()
    model.model.layers[1].self_attn = Scaled(model.config, 1)
    tiny.assert_refused(model, "without cosine and sine tables failed.*half")


def test_a_forward_set_on_the_instance_is_refused():
    model = tiny.decoder()
    attention = model.model.layers[1].self_attn
    attention.forward = lambda *args, **kwargs: type(attention).forward(attention, *args, **kwargs)
    tiny.assert_refused(model, "layers.1.self_attn has a forward of its own")


def test_learned_frequencies_are_refused():
    model = tiny.decoder()
    rotary = model.model.rotary_emb
    rotary.inv_freq = torch.nn.Parameter(rotary.inv_freq)
    tiny.assert_refused(model, "frequencies are weights")


def test_one_refusal_stops_every_change():
    good, bad = tiny.decoder(), tiny.seq2seq("marian")
    bad.model.decoder.embed_positions.weight.data.normal_()
    tiny.assert_refused(torch.nn.ModuleList([good, bad]), "1.model.decoder.embed_positions")


def test_models_without_such_positions_are_refused():
    tiny.assert_refused(tiny.decoder("gpt2"), "GPT2LMHeadModel: it has no rotary")


@pytest.mark.parametrize("function", [hf.patch, hf.unpatch])
def test_a_name_is_not_a_model(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        function("gpt2")


def test_probing_is_unseen_and_ignores_the_callers_settings():
    model, calls = tiny.decoder(attention_dropout=0.5), []
    expected = tiny.output(model)
    for module in model.train().modules():
        module.register_forward_hook(lambda *args: calls.append(args))
    random = torch.get_rng_state()
    with torch.autocast("cpu"), torch.device("meta"), torch.inference_mode():
        hf.patch(model)
    assert not calls
    assert torch.equal(torch.get_rng_state(), random)
    assert all(module.training for module in model.modules())
    tiny.assert_same(tiny.output(model.eval()), expected)


def test_a_large_model_on_the_meta_device():
    """Llama 70B's layers: the probe reads no weight, and allocates none."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "head_dim": 128}
    with torch.device("meta"):
        model = tiny.decoder(**sizes, num_attention_heads=64, num_key_value_heads=8)
    assert len(hf.patch(model)) == 3


def test_a_large_state_space_layer_is_not_computed():
    with torch.device("meta"):
        config = tiny.transformers.FalconH1Config(num_hidden_layers=1)
        model = tiny.transformers.FalconH1Model(config)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert hf.patch(model)
    large = {event.name for event in profile.events() if event.self_cpu_memory_usage > 2**24}
    assert not large & {"aten::cumsum", "aten::bmm", "aten::exp"}


def test_patched_on_the_meta_device_and_loaded_later():
    stock = tiny.decoder()
    with torch.device("meta"):
        model = tiny.decoder()
    hf.patch(model)
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    tiny.assert_same(tiny.output(model), tiny.output(stock))


def test_quantized_linear_layers():
    class Int8(torch.nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.out_features, self.in_features = linear.weight.shape
            packed = (linear.weight * 100).to(torch.int8)
            self.weight = torch.nn.Parameter(packed, requires_grad=False)

        def forward(self, x):
            assert self.weight.is_contiguous(), "like a real kernel, it needs its real weights"
            return x @ self.weight.float().T / 100

    stock = tiny.decoder()
    attention = stock.model.layers[0].self_attn
    attention.q_proj = Int8(attention.q_proj)
    tiny.assert_same(tiny.output(tiny.patched_copy(stock)), tiny.output(stock))
