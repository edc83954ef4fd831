"""Code that is not a library's runs as it was written, eager and compiled."""

import copy
import gc
import re
import threading
import weakref

import pytest
import torch
import torch.utils.flop_counter
from torch import nn
from torch.nn import functional

from pe_kernels import hf
from tests.hf import tiny
from tests.support import processes

qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
stock_apply, stock_half = qwen3.apply_rotary_pos_emb, qwen3.rotate_half
FOREIGN = "not the code of transformers.*docs/porting.md"


def other_when_long(q, k, cos, sin):
    return stock_apply(q, k, cos, sin if q.shape[2] < 30 else -sin)


SETTINGS = {"sign": 1}


def reads_a_setting(q, k, cos, sin):
    return stock_apply(q, k, cos, SETTINGS["sign"] * sin)


_behind_a_decorator = torch.compiler.disable(reads_a_setting)


def hides_a_setting(q, k, cos, sin):
    return _behind_a_decorator(q, k, cos, sin)


def imports_a_setting(q, k, cos, sin):
    from tests.hf.test_users_code import SETTINGS as settings

    return stock_apply(q, k, cos, settings["sign"] * sin)


def other_without_gradients(q, k, cos, sin):
    return stock_apply(q, k, cos, sin if torch.is_grad_enabled() else -sin)


def other_under_autocast(q, k, cos, sin):
    return stock_apply(q, k, cos, -sin if torch.is_autocast_enabled("cpu") else sin)


def noisy(q, k, cos, sin):
    return stock_apply(functional.dropout(q, 0.001), k, cos, sin)


def cleaned(q, k, cos, sin):
    return tuple(x.nan_to_num() for x in stock_apply(q, k, cos, sin))


def reads_its_attribute(q, k, cos, sin):
    return stock_apply(q, k, cos, getattr(reads_its_attribute, "sign", 1) * sin)


@pytest.mark.parametrize(
    "apply",
    [
        *(other_when_long, reads_a_setting, hides_a_setting, imports_a_setting, noisy, cleaned),
        *(other_without_gradients, other_under_autocast, reads_its_attribute),
    ],
)
def test_a_rotation(monkeypatch, apply):
    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", apply)
    patched, stock = tiny.both("qwen3", num_hidden_layers=1)
    for sign in (1, -1):
        monkeypatch.setitem(SETTINGS, "sign", sign)
        monkeypatch.setattr(apply, "sign", sign, raising=False)
        tiny.assert_same_training(patched, stock, input_ids=tiny.ids(2, 40))
    assert tiny.launches(patched) == (0, 0)
    assert_explained(patched, "rotation")


def assert_explained(model, column):
    assert re.search(FOREIGN, getattr(hf.explain(model).rows[0], column))


def test_a_rotation_that_asserts(monkeypatch):
    def checked(q, k, cos, sin):
        if not q.isfinite().all():  # pytest would rewrite an assert
            raise AssertionError("q has a NaN")
        return stock_apply(q, k, cos, sin)

    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", checked)
    patched = tiny.patched_copy(tiny.decoder("qwen3"))
    with pytest.raises(AssertionError, match="q has a NaN"):
        patched(inputs_embeds=torch.full((1, 9, 64), torch.nan))


class Clamping(qwen3.Qwen3RMSNorm):
    limit = None

    def forward(self, x):
        return super().forward(x).clamp(-self.limit, self.limit)


class ClampingAlone(qwen3.Qwen3RMSNorm):
    def forward(self, x):
        y = self.weight * functional.rms_norm(x, x.shape[-1:], eps=self.variance_epsilon)
        return y.clamp(-self.limit, self.limit)


@pytest.mark.parametrize("cls", [Clamping, ClampingAlone])
def test_a_norm_that_clamps_only_large_values(cls):
    stock = tiny.decoder("qwen3", num_hidden_layers=1)
    norm = stock.model.layers[0].self_attn.q_norm
    norm.__class__, norm.limit = cls, 10.0
    nn.init.constant_(norm.weight, 20)
    patched = tiny.patched_copy(stock)
    tiny.assert_same(tiny.output(patched), tiny.output(stock))
    assert_explained(patched, "norm")


def test_a_function_of_torch_that_is_replaced(monkeypatch):
    patched, stock = tiny.both("phi", qk_layernorm=True)
    before, layer_norm = tiny.output(patched), functional.layer_norm

    def changed(x, *args):
        return layer_norm(x, *args) * (3 if x.dim() == 4 else 1)

    monkeypatch.setattr(functional, "layer_norm", changed)
    assert not torch.allclose(tiny.output(stock), before, atol=1e-2)
    tiny.assert_same(tiny.output(patched), tiny.output(stock))


def test_subclasses_that_override_no_code_are_still_the_librarys():
    stock = tiny.decoder("qwen3")
    for module in stock.modules():
        if isinstance(
            module, (qwen3.Qwen3Attention, qwen3.Qwen3RMSNorm, qwen3.Qwen3RotaryEmbedding)
        ):
            module.__class__ = type("Own", (type(module),), {"describe": lambda self: "mine"})
    patched = tiny.patched_copy(stock)
    tiny.assert_same_training(patched, stock)
    tiny.assert_exact(patched)
    assert tiny.launches(patched) == (2, 0)


class WritesThroughAView(qwen3.Qwen3Attention):
    def forward(self, hidden_states, position_embeddings, **kwargs):
        q = self.q_proj(hidden_states).view(2, 9, 4, 16).transpose(1, 2)
        q, _ = qwen3.apply_rotary_pos_emb(q, q, *position_embeddings)
        q = q.contiguous()
        q.view(8, 9, 16).mul_(3)
        return q.transpose(1, 2).flatten(2), None


def test_an_attention():
    stock = tiny.decoder("qwen3", num_hidden_layers=1)
    stock.model.layers[0].self_attn.__class__ = WritesThroughAView
    patched = copy.deepcopy(stock)
    assert hf.patch(patched) == ["model.rotary_emb"]
    tiny.assert_same(tiny.output(patched), tiny.output(stock))
    assert tiny.launches(patched) == (0, 0)
    assert_explained(patched, "rotation")
    tiny.assert_refused(stock.model.layers[0], FOREIGN)


def in_place(positions):
    positions = positions.float()
    positions /= 2
    return positions


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize(
    "warp",
    [
        lambda positions: (positions * 0.7).floor(),
        lambda positions: torch.arange(99)[torch.div(positions.long(), 2, rounding_mode="floor")],
        in_place,
    ],
    ids=["floors", "indexes", "divides in place"],
)
def test_a_rotary_module(warp, is_later, monkeypatch):
    stock, forward = tiny.decoder("qwen3"), qwen3.Qwen3RotaryEmbedding.forward
    model = tiny.patched_copy(stock) if is_later else copy.deepcopy(stock)
    monkeypatch.setattr(
        qwen3.Qwen3RotaryEmbedding,
        "forward",
        lambda m, x, position_ids: forward(m, x, warp(position_ids)),
    )
    hf.patch(model)
    x, expected = torch.ones(1), torch.arange(0, 100, 10)[None]
    for positions in (expected.clone(), expected.double()):
        ours = model.model.rotary_emb(x, positions)
        assert torch.equal(positions, expected.to(positions.dtype))
        torch.testing.assert_close(ours, stock.model.rotary_emb(x, positions), rtol=0, atol=0)
    assert_explained(model, "tables")


@pytest.mark.parametrize("how", ["another layer", "later"])
def test_a_compiled_layer_sees_a_forward_on_a_norm(how):
    hooks = pytest.importorskip("accelerate.hooks")

    class Bending(hooks.ModelHook):
        def post_forward(self, module, output):
            return output.tanh()

    torch.compiler.reset()
    patched, stock = tiny.both("qwen3", use_cache=False)
    for layer in patched.model.layers:
        layer.compile(backend="eager")
    if how == "later":
        tiny.output(patched)
    for model in (patched, stock):
        norm = model.model.layers[1].self_attn.q_norm
        if how == "later":
            hooks.add_hook_to_module(norm, Bending())
        else:
            norm.forward = torch.tanh
    tiny.assert_same(tiny.output(patched), tiny.output(stock))


def test_a_compiled_helper_in_a_compiled_model():
    script = """
        import torch
        from tests.hf import tiny
        from transformers.models.qwen3 import modeling_qwen3 as qwen3
        qwen3.rotate_half = torch.compile(qwen3.rotate_half, backend="eager")
        patched, stock = tiny.both("qwen3", num_hidden_layers=1)
        tiny.assert_same(tiny.output(torch.compile(patched, backend="eager")), tiny.output(stock))
    """
    processes.script(script)


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "rotate_half"])
def test_a_closure_is_not_kept_alive(monkeypatch, name):
    def closure(function, captured):
        return lambda *args: captured is not None and function(*args)

    patched, kept = tiny.patched_copy(tiny.decoder("qwen3")), []
    for _ in range(3):
        with monkeypatch.context() as patch:
            kept.append(weakref.ref(captured := torch.ones(1)))
            patch.setattr(qwen3, name, closure(getattr(qwen3, name), captured))
            tiny.output(patched)
    del captured
    gc.collect()
    assert [each() for each in kept] == [None] * 3


@pytest.mark.usefixtures("first_call")
def test_inference_starts_no_thread_and_runs_no_backward(monkeypatch):
    patched = tiny.patched_copy(tiny.decoder("qwen3"))
    started = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread))
    monkeypatch.setattr(torch.autograd, "grad", lambda *args: started.append("a backward"))
    with torch.no_grad():
        assert tiny.launches(patched) == (2, 0)
    assert not started


@pytest.mark.usefixtures("first_call")
@pytest.mark.parametrize(
    "around", ["inference", "autocast", "device", "flops", "func", "checkpoint"]
)
def test_the_first_check_is_free_of_the_callers_modes(around):
    patched, stock = tiny.both("qwen3", use_cache=False, attn_implementation="eager")
    modes = {
        "inference": torch.inference_mode,
        "autocast": lambda: torch.autocast("cpu"),
        "device": lambda: torch.device("meta"),
        "flops": lambda: torch.utils.flop_counter.FlopCounterMode(display=False),
    }
    x = torch.randn(2, 9, 64)
    inputs = {"position_embeddings": stock.model.rotary_emb(x, torch.arange(9)[None])}

    def attend(x):
        return patched.model.layers[0].self_attn(x, attention_mask=None, **inputs)[0].sum()

    if around == "func":
        torch.func.grad(attend)(x)
    elif around == "checkpoint":
        torch.utils.checkpoint.checkpoint(attend, x, use_reentrant=False).backward()
    else:
        with modes[around]():
            attend(x)
    for mode in (torch.no_grad, torch.enable_grad):
        with mode():
            assert tiny.launches(patched) == (2, 0)
