"""A patched model that is changed afterwards, or whose tables meet code that was not probed."""

import copy
import functools

import pytest
import torch
from torch.utils import checkpoint

from pe_kernels import hf
from tests.hf import tiny

llama = pytest.importorskip("transformers.models.llama.modeling_llama")


def both(family="llama", **options):
    stock = tiny.decoder(family, **options)
    return tiny.patched_copy(stock), stock


def assert_exact(patched):
    far = torch.arange(9)[None] + 2**30
    tiny.assert_same(tiny.output(patched, position_ids=far), tiny.output(patched))


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x * 2 + 1 - x / 3,
        lambda x: torch.ones(16) * x,
        lambda x: 2 - x,
        lambda x: -x,
        lambda x: x > 0.5,
        lambda x: x == 1,
        lambda x: x.unsqueeze(1),
        lambda x: x[..., :4],
        lambda x: x[0],
        lambda x: x[:, 2:5].clone(),
        lambda x: x[:, torch.tensor([3, 1]), :].exp(),
        lambda x: x.to(torch.float64).sum(),
        lambda x: torch.stack([x, x]),
        lambda x: torch.cat([x, x], 1) + 0,
        lambda x: torch.cat([x, torch.ones(1, 1, 16)], dim=1),
        lambda x: torch.add(torch.ones(16), other=x),
        lambda x: torch.tensor([*x.shape, len(x), x.ndim]),
        lambda x: next(iter(x)),
        copy.deepcopy,
    ],
)
def test_a_table_that_is_used_as_a_tensor_becomes_one(use):
    x, positions = torch.zeros(1, 9, 64), torch.arange(9)[None] * 7
    ours, theirs = (model.model.rotary_emb(x, positions) for model in both())
    for actual, expected in zip(ours, theirs, strict=True):
        torch.testing.assert_close(use(actual), use(expected), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.filterwarnings("ignore:apply_rotary_pos_emb got other tables")
def test_tables_that_a_hook_edits(mode):
    def edit(module, args, tables):
        tables[1][..., :4].neg_()

    patched, stock = both()
    for model in (patched, stock):
        model.model.rotary_emb.register_forward_hook(edit)
    with mode():
        tiny.assert_same(tiny.output(patched), tiny.output(stock))


def test_tables_that_a_hook_only_reads_cost_no_exactness():
    patched, _ = both()
    patched.model.rotary_emb.register_forward_hook(lambda m, args, y: print(y[0].shape))
    assert_exact(patched)


def test_tables_that_are_cut_in_two_ways():
    def cut(module, args, tables):
        return tables[0][:, torch.arange(9)], tables[1][:, torch.arange(9).flip(0)]

    patched, stock = both()
    for model in (patched, stock):
        model.model.rotary_emb.register_forward_hook(cut)
    with pytest.warns(UserWarning, match="got other tables"):
        tiny.assert_same(tiny.output(patched), tiny.output(stock))


def test_adaption_prompt():
    peft, results = pytest.importorskip("peft"), []
    for model in both():
        torch.manual_seed(0)
        config = peft.AdaptionPromptConfig(adapter_layers=2, adapter_len=4, task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, config)
        for layer in model.get_base_model().model.layers:
            layer.self_attn.adaption_gate.data.fill_(1)
        results.append(model(input_ids=tiny.ids())[0])
    tiny.assert_same(*results)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_new_layer(family):
    patched, stock = both(family)
    stock.model.layers[1] = type(stock.model.layers[1])(stock.config, 1)
    patched.model.layers[1] = copy.deepcopy(stock.model.layers[1])
    tiny.assert_same(tiny.output(patched), tiny.output(stock))
    assert hf.patch(patched) == ["model.layers.1.self_attn"]
    tiny.assert_same(tiny.output(patched), tiny.output(stock))
    assert_exact(patched)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_new_rotary_module_of_the_same_class(family):
    patched, stock = both(family)
    patched.model.rotary_emb = type(patched.model.rotary_emb)(patched.config)
    assert torch.equal(tiny.output(patched), tiny.output(stock))
    assert hf.patch(patched) == ["model.rotary_emb"]
    assert_exact(patched)
    patched.model.rotary_emb = type(patched.model.rotary_emb)(patched.config)
    assert len(hf.unpatch(patched)) == 2
    assert torch.equal(tiny.output(patched), tiny.output(stock))


def halved(function):
    def changed(*args, **kwargs):
        first, second = function(*args, **kwargs)
        return first / 2, second

    return changed


def reversed_turn(function):
    return lambda x: -function(x)


def slower(function):
    return lambda self, x, position_ids: function(self, x, position_ids // 2)


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (llama.LlamaAttention, "forward", halved),
        (llama, "eager_attention_forward", halved),
        (llama, "apply_rotary_pos_emb", halved),
        (llama, "rotate_half", reversed_turn),
        (llama.LlamaRotaryEmbedding, "forward", slower),
    ],
)
@pytest.mark.parametrize("is_compiled", [False, True])
def test_code_that_is_rebound_is_followed(monkeypatch, owner, name, change, is_compiled):
    patched, stock = both(attn_implementation="eager", num_hidden_layers=1)
    torch.compiler.reset()
    model = torch.compile(patched, backend="eager") if is_compiled else patched
    before = tiny.output(model)
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    assert not torch.allclose(tiny.output(stock), before, atol=1e-2)
    with pytest.warns(UserWarning, match=r"has changed.*hf\.patch again"):
        tiny.assert_same(tiny.output(model), tiny.output(stock))
    with pytest.warns(UserWarning, match="has changed"):
        tiny.assert_same(tiny.output(copy.deepcopy(patched)), tiny.output(stock))


@pytest.mark.filterwarnings("error:.*has changed")
@pytest.mark.parametrize(
    ("name", "change"), [("eager_attention_forward", halved), ("rotate_half", reversed_turn)]
)
def test_patching_again_takes_up_rebound_code(monkeypatch, name, change):
    patched, stock = both(attn_implementation="eager")
    monkeypatch.setattr(llama, name, change(getattr(llama, name)))
    assert hf.patch(patched)
    tiny.assert_same(tiny.output(patched), tiny.output(stock))
    assert_exact(patched)


def test_patching_again_leaves_a_model_that_can_no_longer_be_probed(monkeypatch):
    patched, _ = both()
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", halved(llama.apply_rotary_pos_emb))
    with pytest.warns(UserWarning, match="LlamaModel is left as it was.*differs"):
        assert hf.patch(patched) == []


def test_transformers_4_is_refused_by_name(monkeypatch):
    model = tiny.decoder()
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    tiny.assert_refused(model, r"needs transformers 5 or later, got 4\.57\.1")


def test_a_refusal_says_what_the_model_does():
    with torch.device("meta"):
        config = tiny.transformers.AutoConfig.for_model("deepseek_v4", num_hidden_layers=1)
        model = tiny.transformers.AutoModel.from_config(config)
    tiny.assert_refused(model, "the model uses its cosines or sines outside a rotation function")


def test_a_setting_that_is_changed_is_followed():
    patched, stock = both("qwen3")
    for model in (patched, stock):
        model.model.rotary_emb.attention_scaling = 1.3
    with pytest.warns(UserWarning, match="has changed"):
        tiny.assert_same(tiny.output(patched), tiny.output(stock))
    assert hf.patch(patched) == ["model.rotary_emb"]
    tiny.assert_same(tiny.output(patched), tiny.output(stock))
    assert_exact(patched)


def test_a_stock_layer_under_selective_checkpointing():
    saved = [torch.ops.aten.mm.default, torch.ops.aten.mul.Tensor]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    patched, stock = both(use_cache=False)
    patched.model.layers[0] = copy.deepcopy(stock.model.layers[0])
    patched.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    tiny.assert_same_training(patched.train(), stock.train())


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_positions_that_are_refilled_before_backward(family, reentrant):
    gradients = []
    for model in both(family, use_cache=False):
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        positions, mask = torch.arange(9)[None], torch.ones(2, 9)
        y = model.train()(tiny.ids(), attention_mask=mask, position_ids=positions)[0]
        positions %= 4
        y.sin().sum().backward()
        gradients.append(model.model.layers[0].self_attn.q_proj.weight.grad)
    tiny.assert_same(*gradients)


@pytest.mark.parametrize("change", ["list", "entries", "method"])
def test_lists_and_methods_of_a_rotary_module_are_followed(monkeypatch, change):
    patched, stock = both("qwen2_vl_text")
    given = {"position_ids": torch.randint(30, (3, 2, 9))}
    before, kind = tiny.output(stock, **given), type(stock.rotary_emb)
    for model in (patched, stock):
        if change == "list":
            model.rotary_emb.mrope_section = [4, 2, 2]
        elif change == "entries":
            model.rotary_emb.mrope_section[:] = [4, 2, 2]
    if change == "method":
        method = kind.recomposition_frequencies
        monkeypatch.setattr(kind, method.__name__, lambda self, x: method(self, x.flip(0)))
    expected = tiny.output(stock, **given)
    assert not torch.allclose(expected, before, atol=1e-2)
    with pytest.warns(UserWarning, match="has changed"):
        tiny.assert_same(tiny.output(patched, **given), expected)
    assert hf.patch(patched) == ["rotary_emb"]
    tiny.assert_same(tiny.output(patched, **given), expected)


@pytest.mark.filterwarnings("error:.*has no effect")
@pytest.mark.parametrize("divide", [torch.Tensor.div, torch.Tensor.div_])
def test_frequencies_that_are_assigned_give_a_warning(divide):
    patched, stock = both()
    rotary = patched.model.rotary_emb
    rotary.inv_freq = rotary.inv_freq.bfloat16().float()
    rotary.inv_freq = stock.model.rotary_emb.inv_freq.clone()
    with pytest.warns(UserWarning, match="new inv_freq has no effect.*unpatch and then patch"):
        rotary.inv_freq = divide(rotary.inv_freq, 4)
    stock.model.rotary_emb.inv_freq /= 4
    assert hf.unpatch(patched) == hf.patch(patched)
    tiny.assert_same(tiny.output(patched), tiny.output(stock))
