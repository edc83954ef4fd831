"""What plain torch code can do under compile, export, FX and jit.trace, ours can too."""

import io
import pickle

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.testing import assert_close

import pe_kernels as pe
from pe_kernels.positions import from_mask, grid, packed
from tests.support import backends, torchscript
from tests.support.oracle import assert_same_bits

SINUSOID, ROPE = pe.Sinusoidal(8), pe.Rotary(8, layout="half")
WEIGHT = torch.linspace(-1, 1, 72).view(9, 8)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.alibi, self.relative = pe.ALiBi(2), pe.RelativeBias(2)
        self.embedding = pe.Embedding(9, 8, pe.Learned(40, 8), scale=2.0)
        self.encoded = pe.Encoded(nn.Embedding(9, 8), pe.Rotary(8, layout="half"), scale=2.0)
        self.rope, self.sinusoid = pe.Rotary(8, layout="half"), pe.Sinusoidal(8)
        self.axial = pe.Axial(pe.Sinusoidal(4), pe.Sinusoidal(4))

    def forward(self, x, ids):
        return self.function(self, x, ids)


def inputs(length):
    return torch.randn(2, length, 8), torch.arange(2 * length).view(2, length) % 9


def assert_exports(function, strict):
    model, length = Calling(function), Dim("length")
    program = torch.export.export(model, inputs(5), dynamic_shapes=[{1: length}] * 2, strict=strict)
    for given in (inputs(3), inputs(12)):
        assert_close(program.module()(*given), model(*given))


BY_LENGTH = {
    "offset": lambda m, x, ids: m.rope(x, offset=ids.shape[1]),
    "norm_rotate": lambda m, x, ids: pe.norm_rotate(x, x, m.rope, offset=ids.shape[1]),
    "scale": lambda m, x, ids: m.sinusoid(x, scale=x.shape[1] ** 0.5),
    "whole scale": lambda m, x, ids: pe.embed(ids, m.embedding.weight, m.rope, scale=x.shape[1]),
    "ALiBi": lambda m, x, ids: m.alibi(x.shape[1], x.shape[1], offset=x.shape[1]),
    "RelativeBias": lambda m, x, ids: m.relative(1, x.shape[1]),
    "grid": lambda m, x, ids: grid(x.shape[1], 3),
    "packed": lambda m, x, ids: packed(ids[0, :2], x.shape[1]),
}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", BY_LENGTH)
def test_export_with_an_unbounded_dim(name, strict):
    assert_exports(BY_LENGTH[name], strict)


def heads(x, ids):
    return x[ids > 1].view(-1, 2, 4).repeat(1, 1, 2)[None].transpose(1, 2)


BY_VALUES = {
    "rotary": lambda m, x, ids: m.rope(heads(x, ids), seq_dim=2),
    "positions": lambda m, x, ids: m.rope(
        heads(x, ids), heads(x, ids)[:, :1], positions=ids[ids > 1], seq_dim=2
    )[1],
    "norm_rotate": lambda m, x, ids: pe.norm_rotate(heads(x, ids), None, m.rope, seq_dim=2),
    "add": lambda m, x, ids: m.sinusoid(x[ids > 1]),
    "batch": lambda m, x, ids: m.sinusoid(x[ids[:, 1] > 0], offset=ids[ids[:, 1] > 0, 0]),
    "table": lambda m, x, ids: m.sinusoid.table(ids[ids > 0]),
    "embed": lambda m, x, ids: m.embedding(ids[ids > 1]),
    "offset": lambda m, x, ids: m.rope(x, offset=ids[0, 1].item()),
    "packed": lambda m, x, ids: packed(ids[0, :3], ids[0, 2].item()),
    "packed by a tensor": lambda m, x, ids: packed(ids[0, :3], ids[0, 2]),
    "grid": lambda m, x, ids: grid(*ids[0, 1:3]),
}


@pytest.mark.parametrize("name", BY_VALUES)
def test_lengths_that_depend_on_values(name):
    model = Calling(BY_VALUES[name])
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    x, ids = inputs(5)
    program = torch.export.export(model, (x, ids), strict=True).module()
    for given in (ids, ids * 2 % 9, ids.clamp(max=1)):
        assert_close(program(x, given), model(x, given))
        results = []
        for function in (compiled, model):
            y = function(leaf := x.clone().requires_grad_(), given)
            wanted = [leaf, *model.parameters()]
            grads = torch.autograd.grad(y, wanted, y, allow_unused=True) if y.requires_grad else []
            results.append([y, *(each for each in grads if each is not None and each.any())])
        assert_close(*results)


def test_inductor_takes_a_length_that_depends_on_values():
    model, given = Calling(BY_VALUES["rotary"]), inputs(5)
    assert_close(torch.compile(model, fullgraph=True)(*given), model(*given))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["add", "dropout", "embed", "rotary"])
@pytest.mark.slow
def test_a_scale_that_changes_makes_two_graphs(device, name, dtype):
    ids = torch.randint(9, (2, 3), device=device)
    function = {
        "add": lambda x, scale: SINUSOID(x, scale=scale),
        "dropout": lambda x, scale: SINUSOID(x, scale=scale, dropout=0.5),
        "embed": lambda x, scale: pe.embed(ids, x, SINUSOID, scale=scale),
        "rotary": lambda x, scale: pe.embed(
            ids, x, pe.Rotary(4, layout="half", start=2), scale=scale
        ),
    }[name]
    counter, x = CompileCounterWithBackend("aot_eager"), WEIGHT.to(device, dtype, copy=True)
    compiled = torch.compile(function, fullgraph=True, backend=counter)
    for step in range(4 if backends.is_interpreted() else 12):
        results = []
        for each in (compiled, function):
            torch.manual_seed(step)
            y = each(x.requires_grad_(), 1.1 + step / 7)
            results.append(torch.cat((y.flatten(0, -2), *torch.autograd.grad(y, x, y))))
        assert_same_bits(*results)
    assert counter.frame_count <= 2


def test_inductor_takes_a_scale_that_changes():
    compiled, x = torch.compile(lambda x, c: SINUSOID(x, scale=c), fullgraph=True), WEIGHT.double()
    with torch._dynamo.config.patch(recompile_limit=2):
        for step in range(12):
            assert_same_bits(compiled(x, 0.1 + step), SINUSOID(x, scale=0.1 + step))


@pytest.mark.parametrize("fullgraph", [True, False])
def test_numpy_scalars(fullgraph):
    def function(x, scale, offset):
        y = SINUSOID(x, scale=np.sqrt(8), offset=np.int64(1))
        return pe.norm_rotate(SINUSOID(y, scale=scale), None, ROPE, offset=offset)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, fullgraph=fullgraph, backend=counter)
    for given in ((np.float32(2), np.int32(5)), (np.float32(3), np.int32(6))):
        assert_close(compiled(WEIGHT, *given), function(WEIGHT, *given))
    assert counter.frame_count == 1


INSIDE = {
    "Rotary": lambda x: pe.Rotary(8, layout="half")(x),
    "by width": lambda x: pe.Rotary(x.shape[-1] - 2, layout="half", start=2, seq_dim=0)(x),
    "frequencies": lambda x: pe.Rotary(2, layout="half", frequencies=[0.3], start=0)(x),
    "Sinusoidal": lambda x: pe.Sinusoidal(x.shape[-1], base=50.0, cos_first=True)(x),
    "Normalized": lambda x: pe.Normalized(7)(x),
    "Axial": lambda x: pe.Axial(SINUSOID, pe.Sinusoidal(2)).table(x[:, :2]),
    "read back": lambda x: x[:, :4] * ROPE.frequencies * ROPE.base + (ROPE.start is None),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", INSIDE)
def test_building_and_reading_an_encoding_inside_a_graph(name, dynamic):
    compiled = torch.compile(INSIDE[name], fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for x in (WEIGHT, WEIGHT[:5].repeat(1, 2) if name != "Rotary" else WEIGHT[:5]):
        assert_close(compiled(x), INSIDE[name](x))


def test_a_graph_does_not_keep_the_frequencies_of_its_first_call():
    def function(x, frequencies, base):
        return pe.Rotary(8, layout="half", frequencies=frequencies)(pe.Sinusoidal(8, base=base)(x))

    compiled = torch.compile(function, backend="aot_eager")
    for base in (10.0, 20.0, 30.0):
        given = (WEIGHT, torch.rand(4), base)
        assert_close(compiled(*given), function(*given))


def test_compiled_autograd_after_an_eager_forward():
    def loss(m, x, ids):
        y = m.sinusoid(m.embedding(ids) + m.encoded(ids), scale=2.0, dropout=0.5)
        q, k = pe.norm_rotate(*m.rope(y, x), m.rope, m.embedding.weight[0])
        return (q * k).sum()

    model, given, results = Calling(loss), inputs(5), []
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    for context in (torch._dynamo.compiled_autograd._enable(compiler), torch.enable_grad()):
        torch.manual_seed(1)
        y = model(*given)
        with context:
            y.backward()
        results.append([each.grad for each in model.parameters()])
        model.zero_grad()
    assert_close(*results)


ONE_NODE = {
    "Embedding": lambda m, x, ids: m.embedding(ids, offset=3),
    "Encoded": lambda m, x, ids: m.encoded(ids, positions=ids),
    "embed": lambda m, x, ids: pe.embed(ids, m.embedding.weight, SINUSOID, scale=2.0),
    "Sinusoidal": lambda m, x, ids: m.sinusoid(x, scale=2.0),
    "Learned": lambda m, x, ids: m.embedding.encoding(x),
    "Axial": lambda m, x, ids: m.axial(x, positions=torch.ones(5, 2)),
    "table": lambda m, x, ids: m.sinusoid.table(ids),
    "Rotary": lambda m, x, ids: m.rope(x, x, positions=ids),
    "norm_rotate": lambda m, x, ids: pe.norm_rotate(x, None, m.rope),
    "RelativeBias": lambda m, x, ids: m.relative(2, 3),
    "ALiBi": lambda m, x, ids: m.alibi(ids.size(1), 3),
    "from_mask": lambda m, x, ids: from_mask(ids),
    "grid": lambda m, x, ids: grid(ids.size(1), 2),
}


@pytest.mark.parametrize("name", ONE_NODE)
def test_fx_records_one_function(name):
    model, given = Calling(ONE_NODE[name]), inputs(5)
    traced = fx.symbolic_trace(model)
    assert [node.op for node in traced.graph.nodes].count("call_function") == 1
    assert_close(pickle.loads(pickle.dumps(traced))(*given), model(*given))


def test_fx_calls_a_lookup_that_has_a_hook():
    model, given = Calling(ONE_NODE["Encoded"]), inputs(5)
    model.encoded.lookup.register_forward_hook(lambda module, ids, rows: rows + 1)
    assert_close(fx.symbolic_trace(model)(*given), model(*given))


@pytest.mark.parametrize("seq_dim", [None, 0])
def test_fx_traces_a_module_alone(seq_dim):
    for module, x in (
        (pe.Rotary(8, layout="half", seq_dim=seq_dim), inputs(5)[0]),
        (pe.Sinusoidal(8, seq_dim=seq_dim), inputs(5)[0]),
        (pe.Embedding(9, 8, SINUSOID, seq_dim=seq_dim), inputs(5)[1]),
    ):
        assert_close(fx.symbolic_trace(module)(x), module(x))


def whole(m, x, ids):
    y = m.sinusoid(m.embedding(ids) + m.encoded(ids), offset=2**30, scale=2.0)
    q = (y + x + m.sinusoid.table(ids)).view(2, -1, 2, 4).repeat(1, 1, 1, 2).transpose(1, 2)
    q, k = pe.norm_rotate(*m.rope(q, q[:, :1], offset=x.shape[1], seq_dim=2), m.rope, seq_dim=2)
    return q @ k.transpose(2, 3) + m.alibi(x.shape[1], x.shape[1])


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("backend", ["reference", "auto"])
def test_jit_trace(backend):
    model, given = Calling(whole), inputs(7)
    with pe.use_backend(backend):
        traced = torchscript.trace(model, inputs(5))
    assert ("pe_kernels::" in str(traced.inlined_graph)) == (backend == "auto")
    assert_close(traced(*given), model(*given), rtol=1e-5, atol=1e-5)


def test_the_legacy_onnx_exporter():
    runtime = pytest.importorskip("onnxruntime")
    model, file, (x, ids) = Calling(whole).eval(), io.BytesIO(), inputs(7)
    names = {"input_names": ["x", "ids"], "dynamic_axes": {"x": [1], "ids": [1]}}
    torch.onnx.export(model, inputs(5), file, dynamo=False, **names)
    feed = {"x": x.numpy(), "ids": ids.numpy()}
    (y,) = runtime.InferenceSession(file.getvalue()).run(None, feed)
    assert_close(torch.from_numpy(y), model(x, ids), rtol=1e-5, atol=1e-5)


def test_scripting_says_what_to_use():
    def function(ids: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return pe.embed(ids, weight, None)

    for each in (ROPE, nn.Sequential(pe.Embedding(9, 8, None)), pe.ALiBi(2), function, packed):
        with pytest.raises(RuntimeError, match=r"use torch\.export"):
            torchscript.script(each)


def test_the_profiler_names_the_ops():
    weight = WEIGHT.clone().requires_grad_()
    with torch.profiler.profile() as profile:
        with torch.no_grad():
            ROPE(weight)
        first = pe.norm_rotate(pe.embed(torch.tensor([1, 2]), weight, SINUSOID), None, ROPE)
        first.sum().backward()
    names = {event.name for event in profile.events()}
    ops = ("_embed", "_embed_backward", "_rope", "_rope_backward")
    assert {f"pe_kernels::{name}" for name in ops} <= names
