"""A patched model is compiled, traced and exported like any other."""

import copy
import functools

import pytest
import torch
from torch.export import Dim
from torch.utils import checkpoint

from pe_kernels import hf
from tests.hf import tiny
from tests.hf.test_lifecycle import build, gradients, run
from tests.support import torchscript


def recording(graphs):
    def backend(graph, example_inputs):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    return backend


def test_compiles_whole_beside_a_stock_model():
    stock, inputs = tiny.decoder(num_hidden_layers=1), {"input_ids": tiny.ids()}
    patched, graphs = tiny.patched_copy(stock), []

    backend = recording(graphs)
    for model in (stock, patched):
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        assert torch.equal(run(compiled, inputs), run(model, inputs))
    assert ["pe_kernels.rope" in code for code in graphs] == [False, True]
    hf.unpatch(patched)
    assert torch.equal(run(compiled, inputs), run(stock, inputs))


@pytest.mark.parametrize(
    "family",
    ["gemma3_text", "olmo2", "gemma4_text", "qwen2_vl_text", "marian", "m2m_100", "whisper"],
)
def test_compiles_whole(family):
    model, inputs = build(family)
    if model.config.is_encoder_decoder:
        model, inputs = model.model.encoder, {model.main_input_name: inputs[model.main_input_name]}
    expected = model(**inputs)[0]
    assert hf.patch(model)
    torch.compiler.reset()
    tiny.assert_same(torch.compile(model, fullgraph=True, backend="eager")(**inputs)[0], expected)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_compiled_training_with_checkpointing(family, backend):
    stock = tiny.decoder(family, num_hidden_layers=1).train()
    patched = tiny.patched_copy(stock)
    patched.gradient_checkpointing_enable()
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend=backend)
    # With the `kernels` package, stock attention sets a variable, which checkpointing refuses.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        tiny.assert_same(gradients(compiled), gradients(stock))


def test_compiled_generate_with_a_static_cache():
    stock = tiny.decoder(num_hidden_layers=1)
    patched, inputs = tiny.patched_copy(stock), tiny.left_padded()
    torch.compiler.reset()
    patched.forward = torch.compile(patched.forward, fullgraph=True, backend="aot_eager")
    actual = tiny.generate(patched, **inputs, cache_implementation="static")
    tiny.assert_same(actual, tiny.generate(stock, **inputs))


def test_new_lengths_compile_no_more_often_than_unpatched():
    counts = []
    for model in tiny.both("qwen3", num_hidden_layers=1, use_cache=False):
        graphs = []
        compiled = torch.compile(model, fullgraph=True, backend=recording(graphs))
        for length in (9, 20, 30, 4, 16, 2):
            inputs = {"input_ids": tiny.ids(length=length)}
            tiny.assert_same(run(compiled, inputs), run(model, inputs))
        counts.append(len(graphs))
    assert counts == [2, 2]


def test_a_compiled_decoding_step_is_the_models_own_code_on_exact_tables():
    patched, graphs = tiny.patched_copy(tiny.decoder("qwen3", num_hidden_layers=1)), []
    compiled = torch.compile(patched, fullgraph=True, backend=recording(graphs))
    near = {"input_ids": tiny.ids(1, 4), "attention_mask": torch.ones(1, 4)}
    far = near | {"position_ids": torch.arange(4)[None] + 2**30}
    tiny.assert_same(run(compiled, far), run(patched, near))
    assert "pe_kernels.rope" not in graphs[0]


def test_a_compiled_model_follows_a_norm_that_changes():
    patched, stock = tiny.both("qwen3", num_hidden_layers=1)
    compiled = torch.compile(patched, fullgraph=True, backend=recording([]))
    before = tiny.output(compiled)
    for model in (patched, stock):
        model.model.layers[0].self_attn.q_norm.variance_epsilon = 3.0
    assert not torch.allclose(tiny.output(stock), before, atol=1e-2)
    tiny.assert_same(tiny.output(compiled), tiny.output(stock))


def test_an_unpatched_layer_under_selective_checkpointing():
    saved = [torch.ops.aten.mm.default, torch.ops.aten.mul.Tensor]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    patched, stock = tiny.both(use_cache=False)
    patched.model.layers[0] = copy.deepcopy(stock.model.layers[0])
    patched.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    tiny.assert_same_training(patched.train(), stock.train())


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, offset):
        mask, positions = torch.ones_like(ids), torch.arange(ids.shape[1])[None] + offset
        return self.model(ids, mask, position_ids=positions, use_cache=False).logits


def by_export(model, args, **options):
    program = torch.export.export(model, args, dynamic_shapes=[{1: Dim.DYNAMIC}, None], **options)
    assert "pe_kernels.rope" in str(program.graph)
    return program.module()


def by_onnx(model, args):
    pytest.importorskip("onnxruntime")
    program = torch.onnx.export(model, args, dynamic_shapes=[{1: "length"}, None], verbose=False)
    return lambda *args: program(*args)[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(functools.partial(torchscript.trace, check_trace=False), id="jit"),
        by_export,
        pytest.param(functools.partial(by_export, strict=True), id="strict"),
        pytest.param(by_onnx, marks=pytest.mark.slow),
    ],
)
def test_captured_with_gradients_on(capture):
    patched, stock = (Logits(each).eval() for each in tiny.both("qwen3", num_hidden_layers=1))
    captured = capture(patched, (tiny.ids(), torch.tensor([3])))
    ids = tiny.ids(length=12)
    tiny.assert_same(captured(ids, torch.tensor([2**24])), stock(ids, 0))


def test_torch_func():
    patched, stock = tiny.both("qwen3", num_hidden_layers=1, attn_implementation="eager")

    def each_gradient(model):
        def loss(weights, x):
            given = {"inputs_embeds": x[None], "attention_mask": torch.zeros(1, 1, 9, 9)}
            return torch.func.functional_call(model, weights, (), given)[0].sin().sum()

        weights = {name: x for name, x in model.named_parameters() if "q_norm" in name}
        return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, embeds)

    embeds = torch.randn(3, 9, 64)
    tiny.assert_same(*(next(iter(each_gradient(model).values())) for model in (patched, stock)))


def test_an_exported_model_takes_no_sine_of_a_float64():
    """onnxruntime 1.24 has none."""
    patched = Logits(tiny.patched_copy(tiny.decoder("qwen3", num_hidden_layers=1))).eval()
    program = torch.export.export(patched, (tiny.ids(), torch.tensor([3])))
    graphs = [each.graph for each in program.graph_module.modules()]
    sines = [x for graph in graphs for x in graph.nodes if x.name.startswith(("sin", "cos"))]
    assert sines and {x.meta["val"].dtype for x in sines} == {torch.float32}
