"""T5 and its relatives: a patched model builds no table of its bias, and computes the same."""

import copy
import itertools
import pickle

import pytest
import torch
from torch import nn

from pe_kernels import hf
from pe_kernels.hf import relative
from tests.hf import tiny
from tests.support import tiny_t5

t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
ALL = 6  # attentions in two layers of an encoder and two of a decoder


@pytest.fixture(autouse=True)
def _short_calls_too(monkeypatch):
    monkeypatch.setattr(relative, "FEWEST_TOKENS", {"cpu": 4, "other": 4})


def both(family="t5", **options):
    stock = tiny_t5.model(family, **options)
    return tiny.patched_copy(stock), stock


def inputs(family="t5"):
    return tiny_t5.inputs(family, 40, 23)


def calls(model, **given):
    return tiny.ops(model, **given or inputs()).count("attention")


@pytest.mark.parametrize("family", tiny_t5.FAMILIES)
def test_each_family(family):
    patched, stock = both(family)
    tiny.assert_same_training(patched, stock, **inputs(family))
    assert calls(patched, **inputs(family)) == (4 if family in tiny_t5.ONLY_DECODERS else ALL)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("padding", ["none", "left", "whole", "added"])
def test_masks(implementation, padding):
    """A query that sees no key gets the mean of the values in transformers, and not zeros."""
    given = inputs()
    given["decoder_attention_mask"] = torch.ones(2, 23, dtype=torch.long)
    if padding == "none":
        del given["attention_mask"], given["decoder_attention_mask"]
    elif padding == "left":
        given["decoder_attention_mask"][0, :5] = 0
    elif padding == "whole":
        given["attention_mask"][0] = 0
    else:
        given["attention_mask"] = torch.randn(2, 1, 1, 40)
    patched, stock = both(attn_implementation=implementation)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # right for those
        tiny.assert_same_training(patched, stock, **given)
    assert calls(patched, **given) == ALL


def test_a_batch_that_broadcasts_and_a_mask_of_integers():
    patched, stock = both()
    given = inputs() | {"input_ids": tiny.ids(1, 40), "attention_mask": None}
    tiny.assert_same_training(patched, stock, **given)
    given = {"input_ids": tiny.ids(), "attention_mask": torch.randint(5, (2, 1, 9, 9))}
    tiny.assert_same_training(patched.encoder, stock.encoder, **given)


def test_nothing_of_the_size_of_the_bias_is_made():
    patched, stock = (each.encoder for each in both())
    largest = []
    for model in (patched, stock):
        with torch.profiler.profile(profile_memory=True) as profile:
            model(tiny.ids(1, 2048))[0].sum().backward()
        largest.append(max(each.self_cpu_memory_usage for each in profile.events()))
    assert largest[0] < 4 * 4 * 2048**2 / 4 and largest[1] >= 4 * 4 * 2048**2


def test_short_calls_run_the_models_own_code(monkeypatch):
    monkeypatch.undo()
    patched, stock = both()
    assert calls(patched) == 0
    assert torch.equal(tiny.output(patched, **inputs()), tiny.output(stock, **inputs()))
    assert calls(patched, **tiny_t5.inputs("t5", 512, 3)) == 2


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}])
def test_generate(options):
    options = options | {
        "max_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    found, expected = (each.generate(**inputs(), **options, do_sample=False) for each in both())
    assert torch.equal(found.sequences, expected.sequences)
    tiny.assert_same(torch.stack(found.logits), torch.stack(expected.logits))


def test_a_chunk_after_a_cache():
    results, given = [], inputs()
    for model in both():
        first, second = given["decoder_input_ids"].split([9, 14], 1)
        cache = model(**given | {"decoder_input_ids": first}, use_cache=True).cache
        results.append(model(**given | {"decoder_input_ids": second}, cache=cache)[0])
    tiny.assert_same(*results)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_checkpointing(reentrant, dropout):
    patched, stock = both(dropout_rate=dropout, use_cache=False)
    plain = copy.deepcopy(patched) if dropout else stock
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (patched, plain):
        torch.manual_seed(1)
        model.train()(**inputs())[0].sin().sum().backward()
    for found, expected in zip(patched.parameters(), plain.parameters(), strict=True):
        tiny.assert_same(found.grad, expected.grad)
    assert calls(patched) == ALL


def test_dropout_has_the_models_rate():
    spreads = []
    for model in both(num_layers=1):
        attention, outputs = model.encoder.train().block[0].layer[0].SelfAttention, []
        attention.dropout = 0.4
        attention.o.register_forward_pre_hook(lambda _, args, seen=outputs: seen.append(args[0]))
        model.encoder(tiny.ids(1, 40).expand(300, -1))
        spreads.append(outputs[0].var(0).mean().item())
    assert spreads[0] == pytest.approx(spreads[1], rel=0.05) and spreads[0] > 0


@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("table", [None, "target_modules", "modules_to_save"])
def test_peft(is_later, table):
    peft = pytest.importorskip("peft")
    options = {"target_modules": ["q", "v", "wi"], "modules_to_save": []}
    if table:
        options[table].append("relative_attention_bias")
    models = []
    for model in both() if is_later else (tiny_t5.model("t5"), tiny_t5.model("t5")):
        torch.manual_seed(0)
        models.append(
            peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))
        )
    hf.patch(models[0])
    tiny.assert_same_training(*models, **inputs())
    assert calls(models[0]) == (0 if table else ALL)


@pytest.mark.parametrize("mode", ["autocast", "bfloat16", "float16"])
def test_half_precision(mode):
    patched, stock = both()
    exact, results = tiny.output(stock, **inputs()), []
    for model in (patched, stock):
        with torch.autocast("cpu", enabled=mode == "autocast"):
            model.to(torch.float32 if mode == "autocast" else getattr(torch, mode))
            results.append(tiny.output(model, **inputs()))
    assert results[0].dtype == results[1].dtype
    assert (results[0] - exact).norm() < 1.3 * (results[1] - exact).norm()


def test_a_call_that_wants_the_weights():
    found, expected = (
        model(**inputs(), output_attentions=True) for model in both(attn_implementation="eager")
    )
    assert torch.equal(found.encoder_attentions[1], expected.encoder_attentions[1])


def test_hidden_states_leave_it_on():
    patched, stock = both()
    found, expected = (x(**inputs(), output_hidden_states=True) for x in (patched, stock))
    tiny.assert_same(found.decoder_hidden_states[1], expected.decoder_hidden_states[1])
    assert calls(patched) == ALL


def tilted(bias):
    return bias + torch.arange(bias.shape[3]) * torch.arange(bias.shape[2])[:, None] / 100


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, position_bias, **kwargs):
        return self.inner(*args, position_bias=tilted(position_bias), **kwargs)


def attention_of(stack, layer):
    return stack.block[layer].layer[0].SelfAttention


def own_bias(stack):
    attention = attention_of(stack, 0)
    before = attention.compute_bias
    attention.compute_bias = lambda *args, **kwargs: tilted(before(*args, **kwargs))


def subclassed(stack):
    class Tilted(type(attention_of(stack, 0))):
        def compute_bias(self, *args, **kwargs):
            return tilted(super().compute_bias(*args, **kwargs))

    attention_of(stack, 0).__class__ = Tilted


def wrapped(stack):
    stack.block[1].layer[0].SelfAttention = Wrapper(attention_of(stack, 1))


def new_attention(stack):
    stack.block[1].layer[0].SelfAttention = t5.T5Attention(stack.config).eval()


WATCHERS = {
    "hook on an attention": lambda stack: attention_of(stack, 0).register_forward_hook(
        lambda _, args, y: (y[0], tilted(y[1]), y[2])
    ),
    "pre-hook on a block": lambda stack: stack.block[1].register_forward_pre_hook(
        lambda _, args: (*args[:2], tilted(args[2]), *args[3:])
    ),
    "hook on the table": lambda stack: attention_of(
        stack, 0
    ).relative_attention_bias.register_forward_hook(lambda _, args, y: y.cumsum(0)),
    "compute_bias of an instance": own_bias,
    "subclass": subclassed,
    "wrapper": wrapped,
    "new attention": new_attention,
}


@pytest.mark.parametrize("name", WATCHERS)
@pytest.mark.parametrize("is_later", [False, True])
def test_whatever_would_see_the_bias_gets_it_whole(name, is_later):
    patched, stock = tiny_t5.model("t5"), tiny_t5.model("t5")
    if is_later:
        hf.patch(patched)
        assert calls(patched) == ALL
    for model in (patched, stock):
        torch.manual_seed(0)
        WATCHERS[name](model.encoder)
    if not is_later:
        hf.patch(patched)
    tiny.assert_same_training(patched, stock, **inputs())
    if is_later or name != "new attention":
        assert calls(patched) == 4  # the decoder's
        assert "encoder builds its whole relative bias: block." in hf.explain(patched)


@pytest.mark.parametrize(
    ("name", "is_compiled"),
    # A compiled model misses a new compute_bias, unpatched too.
    [
        ("compute_bias", False),
        *itertools.product(["eager_attention_forward", "sdpa"], [False, True]),
    ],
)
def test_code_that_is_replaced(monkeypatch, name, is_compiled):
    patched, stock = both(attn_implementation="sdpa" if name == "sdpa" else "eager", num_layers=1)
    torch.compiler.reset()
    model = torch.compile(patched.encoder, backend="eager") if is_compiled else patched.encoder
    before = tiny.output(model)
    owner = {"compute_bias": t5.T5Attention, "sdpa": nn.functional}.get(name, t5)
    function = getattr(owner, name := name.replace("sdpa", "scaled_dot_product_attention"))

    def changed(*args, **kwargs):
        y = function(*args, **kwargs)
        return (y[0] * 3, y[1]) if isinstance(y, tuple) else tilted(y)

    monkeypatch.setattr(owner, name, changed)
    assert not torch.allclose(tiny.output(stock.encoder), before, atol=1e-2)
    tiny.assert_same(tiny.output(model), tiny.output(stock.encoder))


def test_a_registered_attention_function_gets_the_whole_bias():
    seen = []

    def noting(module, q, k, v, mask, position_bias, **kwargs):
        seen.append(position_bias)
        return q.transpose(1, 2).contiguous(), None

    tiny.transformers.AttentionInterface.register("noting_the_bias", noting)
    for model in both(attn_implementation="noting_the_bias"):
        tiny.output(model, **inputs())
    assert len(seen) == 2 * ALL and all(map(torch.equal, seen[:ALL], seen[ALL:]))


def test_a_block_that_is_called_alone_returns_the_whole_bias():
    patched, _ = both()
    assert patched.encoder.block[0](torch.randn(1, 9, 32))[1].shape == (1, 4, 9, 9)


def test_one_compiled_graph_serves_every_length():
    (patched, stock), graphs = both(num_layers=1, num_decoder_layers=1, use_cache=False), []
    torch.compiler.reset()

    def backend(graph, example):
        graphs.append(graph)
        return graph

    compiled = torch.compile(patched, fullgraph=True, dynamic=True, backend=backend)
    for lengths in ((40, 23), (57, 11)):
        tiny.assert_same_training(compiled, stock, **tiny_t5.inputs("t5", *lengths))
    assert len(graphs) == 1 and graphs[0].code.count("pe_kernels.attention.default") == 3


def test_export():
    patched, stock = (each.encoder for each in both(num_layers=1))
    shapes = [{1: torch.export.Dim("length", min=2, max=10**5)}]
    program = torch.export.export(patched, (tiny.ids(),), dynamic_shapes=shapes)
    assert "pe_kernels.attention" in str(program.graph)
    tiny.assert_same(program.module()(tiny.ids(2, 30))[0], stock(tiny.ids(2, 30))[0])


def test_copies_and_unpatch():
    patched, stock = both()
    for model in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert calls(model) == ALL and hf.patch(model) == []
    assert list(patched.state_dict()) == list(stock.state_dict())
    assert len(hf.unpatch(patched)) == ALL + 2 and calls(patched) == 0


def test_explain():
    patched, stock = both()
    assert "decoder builds no table of its relative bias" in hf.explain(patched)
    assert "its T5Stack is not patched" in hf.explain(stock)
    assert "encoder builds its whole relative bias" in hf.explain(both("udop")[0])


@pytest.mark.parametrize("family", ["bloom", "mpt", "mpnet"])
def test_those_that_add_the_bias_themselves_are_left(family):
    model = tiny_t5.other(family)
    tiny.assert_refused(model, "adds its bias to the scores in its own code.*docs/biases.md")
    assert "keeps its relative bias: it adds" in hf.explain(model)
