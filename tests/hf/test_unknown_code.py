"""Code that a library may ship tomorrow is fused where a check finds it equal, and else runs."""

import pytest
import torch
from torch.nn import functional

from pe_kernels import hf
from tests.hf import tiny

llama = pytest.importorskip("transformers.models.llama.modeling_llama")
qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
stock_apply = llama.apply_rotary_pos_emb
pytestmark = pytest.mark.usefixtures("as_a_library")


def reversed_turn(q, k, cos, sin):
    return stock_apply(q, k, cos, -sin)


def partners_differ(q, k, cos, sin):
    half = cos.shape[-1] // 2
    return stock_apply(q, k, *(x[..., :half].repeat_interleave(2, -1) for x in (cos, sin)))


def in_place(q, k, cos, sin):
    turned = stock_apply(q.clone(), k.clone(), cos, sin)
    return q.copy_(turned[0]), k.copy_(turned[1])


def opposite_for_k(q, k, cos, sin):
    return stock_apply(q, k, cos, sin)[0], stock_apply(q, k, cos, -sin)[1]


def last_head_is_still(q, k, cos, sin):
    turned, k = stock_apply(q, k, cos, sin)
    return torch.cat((turned[:, :3], q[:, 3:]), 1), k


def first_row_for_all(q, k, cos, sin):
    return stock_apply(q, k, cos[:1], sin[:1])


def clipped(q, k, cos, sin):
    return stock_apply(q.clamp(-2, 2), k, cos, sin)


def no_gradient_for_k(q, k, cos, sin):
    return stock_apply(q, k.detach() + 0 * k, cos, sin)


@pytest.mark.parametrize(
    "apply",
    [
        *(reversed_turn, partners_differ, in_place, opposite_for_k, last_head_is_still, clipped),
        *(first_row_for_all, no_gradient_for_k),
    ],
)
def test_another_rotation_function(monkeypatch, apply):
    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", apply)
    patched, stock = tiny.both("qwen3", num_hidden_layers=1)
    inputs = {"input_ids": tiny.ids(2, 40), "position_ids": torch.randint(30, (2, 40))}
    inputs["attention_mask"] = torch.ones(2, 40)
    tiny.assert_same(*(seeded_output(each, **inputs) for each in (patched, stock)))
    tiny.assert_same_training(patched, stock, **inputs)


def seeded_output(model, **inputs):
    torch.manual_seed(0)
    return tiny.output(model, **inputs)


def test_a_new_convention_is_fused_with_its_norm(monkeypatch):
    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", reversed_turn)
    assert tiny.launches(tiny.both("qwen3")[0]) == (2, 0)


class Unusual(qwen3.Qwen3Attention):
    """Each ``forward`` returns something of the size of the hidden states."""

    def heads(self, x):
        return self.q_proj(x).unflatten(-1, (-1, 16)).transpose(1, 2)

    def result(self, *parts):
        return sum(n * x for n, x in enumerate(parts, 1)).transpose(1, 2).flatten(2), None


class WritesToTheInput(Unusual):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        kv = self.heads(hidden_states) + 0
        k = self.k_norm(kv)
        v = functional.silu(kv, inplace=True)
        k, _ = qwen3.apply_rotary_pos_emb(k, k, *position_embeddings)
        return self.result(k, v)


class WritesToAView(Unusual):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        x = self.heads(hidden_states) + 0
        first = x[:, 0]
        q, k = self.q_norm(x), self.k_norm(x)
        first *= -2
        return self.result(*qwen3.apply_rotary_pos_emb(q, k, *position_embeddings))


class WritesToTheWeight(Unusual):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        x = self.heads(hidden_states)
        q, k = self.q_norm(x), self.k_norm(x)
        self.q_norm.weight.data.neg_()
        return self.result(*qwen3.apply_rotary_pos_emb(q, k, *position_embeddings))


class WritesToTheResult(Unusual):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        x = self.heads(hidden_states)
        q, k = self.q_norm(x), self.k_norm(x)
        same = q.transpose(1, 2)
        same.mul_(2)
        return self.result(*qwen3.apply_rotary_pos_emb(q, k, *position_embeddings))


class AsksForTensors(Unusual):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        cos, sin = position_embeddings
        q = k = self.q_norm(self.heads(hidden_states))
        if torch.is_tensor(cos) and isinstance(q, torch.Tensor):
            q, k = qwen3.apply_rotary_pos_emb(q, k, cos, sin)
        return self.result(q, k)


class KeepsTheNormed(Unusual):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        x = self.heads(hidden_states)
        q, k = self.q_norm(x), self.k_norm(x)
        return self.result(*qwen3.apply_rotary_pos_emb(q, k, *position_embeddings), q)


class Loops(Unusual):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        q = k = self.heads(hidden_states)
        for _ in range(2):
            q, k = qwen3.apply_rotary_pos_emb(q, k, *position_embeddings)
            q, k = self.q_norm(q), self.k_norm(k)
        return self.result(q, k)


class RoundsItsTables(qwen3.Qwen3Attention):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        tables = [x.half().float() for x in position_embeddings]
        return super().forward(hidden_states, tables, **kwargs)


@pytest.mark.parametrize("cls", [*Unusual.__subclasses__(), RoundsItsTables])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_another_attention(cls, mode):
    stock = tiny.decoder("qwen3", num_hidden_layers=1)
    stock.model.layers[0].self_attn.__class__ = cls
    patched = tiny.patched_copy(stock)
    with mode():
        tiny.assert_same(patched(tiny.ids())[0], stock(tiny.ids())[0])
        assert sum(tiny.launches(patched))


def test_a_hook_that_writes_to_the_input_of_a_norm_that_has_been_called():
    patched, stock = tiny.both("qwen3", num_hidden_layers=1)
    for model in (patched, stock):
        attention, kept = model.model.layers[0].self_attn, []
        attention.q_proj.register_forward_hook(lambda m, args, y, kept=kept: kept.append(y))
        attention.v_proj.register_forward_hook(
            lambda m, args, y, kept=kept: kept.pop().neg_()[:0].sum() + y
        )
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            tiny.assert_same(patched(tiny.ids())[0], stock(tiny.ids())[0])


@pytest.mark.parametrize(
    "warp",
    [
        lambda positions: positions.clamp(max=5),
        lambda positions: positions * 1.001,
        lambda positions: positions / 3,
        lambda positions: torch.where(positions > 3, positions.float().sqrt(), positions),
        lambda positions: positions + torch.rand(positions.shape),
        lambda positions: positions.float() @ torch.eye(9).flip(0),
        lambda positions: functional.linear(positions.float(), torch.eye(9).flip(0)),
        lambda positions: torch.zeros(1, 9).index_add(1, positions[0] // 2, positions.float()),
        lambda positions: torch.lerp(positions.float(), torch.ones(9), 0.3),
    ],
)
def test_another_rotary_module(warp):
    class Warped(llama.LlamaRotaryEmbedding):
        def forward(self, x, position_ids):
            return super().forward(x, warp(position_ids))

    stock = tiny.decoder(num_hidden_layers=1)
    stock.model.rotary_emb = Warped(stock.config)
    tiny.assert_same(seeded_output(tiny.patched_copy(stock)), seeded_output(stock))


def test_a_forward_on_the_instance_keeps_that_module_as_it_is():
    model = tiny.decoder()
    attention = model.model.layers[1].self_attn
    attention.forward = lambda *args, **kwargs: type(attention).forward(attention, *args, **kwargs)
    assert hf.patch(model) == ["model.layers.0.self_attn", "model.rotary_emb"]
    tiny.assert_refused(attention, "another library has set a forward on it")


def test_a_pipeline_stage_without_an_embedding():
    stock, inputs = tiny.decoder("qwen3"), {"inputs_embeds": torch.randn(2, 9, 64)}
    stock.model.embed_tokens = None
    patched = tiny.patched_copy(stock)
    tiny.assert_same(patched(**inputs)[0], stock(**inputs)[0])
    assert tiny.launches(patched, **inputs) == (2, 0)


def test_models_without_such_positions_are_refused():
    tiny.assert_refused(tiny.decoder("gpt2"), "GPT2LMHeadModel: it has no rotation function")


@pytest.mark.parametrize("function", [hf.patch, hf.unpatch, hf.explain])
def test_a_name_is_not_a_model(function):
    with pytest.raises(
        TypeError, match=r"model must be a torch\.nn\.Module or a pipeline.*got str"
    ):
        function("gpt2")


def test_patching_is_unseen_and_ignores_the_callers_settings():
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
    """Llama 70B's layers: no weight is read or allocated."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "head_dim": 128}
    with torch.device("meta"):
        model = tiny.decoder(**sizes, num_attention_heads=64, num_key_value_heads=8)
    assert len(hf.patch(model)) == 3


def test_quantized_linear_layers():
    class Int8(torch.nn.Module):
        def __init__(self, linear):
            super().__init__()
            self.out_features, self.in_features = linear.weight.shape
            packed = (linear.weight * 100).to(torch.int8)
            self.weight = torch.nn.Parameter(packed, requires_grad=False)

        def forward(self, x):
            return x @ self.weight.float().T / 100

    stock = tiny.decoder()
    attention = stock.model.layers[0].self_attn
    attention.q_proj = Int8(attention.q_proj)
    tiny.assert_same(tiny.output(tiny.patched_copy(stock)), tiny.output(stock))
