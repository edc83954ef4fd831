"""`RotaryTable` and `LearnedRotary` under the compiler, the exporters and the transforms."""

import io
import pickle

import pytest
import torch
from torch import func, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.export import Dim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pe_kernels as pe
from tests.support import ops, torchscript


class Layer(nn.Module):
    """Each source of angles, with and without a norm."""

    def __init__(self):
        super().__init__()
        self.mixed = pe.LearnedRotary(torch.randn(2, 2, 4), layout="half", gain=2.0, seq_dim=1)
        self.shared = pe.LearnedRotary(torch.randn(2), layout="interleaved", start=-4, seq_dim=1)
        self.weight = nn.Parameter(torch.randn(8))

    def forward(self, x, cos, sin, positions):
        q, k = self.mixed(x, x[:, :, :2], positions=positions)
        q, k = pe.norm_rotate(q, k, self.shared, self.weight, offset=3)
        q, k = pe.RotaryTable(cos, sin, layout="interleaved")(q, k, seq_dim=1)
        table = pe.RotaryTable(cos[None, :, None], sin[None, :, None], layout="half")
        return torch.cat(pe.norm_rotate(q, k, table, None, self.weight), 2)


def inputs(batch=2, length=5):
    x, (cos, sin) = torch.randn(batch, length, 4, 8), torch.randn(2, length, 8)
    return x.requires_grad_(), cos.clone(), sin.clone(), torch.randint(9, (length, 2))


def results(run, module, arguments):
    y = run(*arguments)
    return y, *torch.autograd.grad(y.sin().sum(), [arguments[0], *module.parameters()])


def assert_trains_alike(run, layer, arguments, module=None):
    expected = results(layer, layer, arguments)
    assert_close(results(run, module or layer, arguments), expected, rtol=1e-4, atol=1e-4)


def test_twenty_changes_of_the_frequencies_compile_once():
    torch.compiler.reset()
    rope, x = pe.LearnedRotary(torch.ones(4), layout="half", freeze=True), torch.randn(5, 8)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(rope, fullgraph=True, backend=counter)
    for step in range(20):
        values = torch.rand(4)
        if step % 3 == 0:
            rope.frequencies.copy_(values)
        elif step % 3 == 1:
            rope.load_state_dict({"frequencies": values})
        else:
            rope.frequencies = nn.Parameter(values, requires_grad=False)
        assert_close(compiled(x), pe.Rotary(8, layout="half", frequencies=values)(x))
    assert counter.frame_count == 1


@pytest.mark.slow_on("triton", "cuda")
def test_compiled_with_dynamic_shapes(device):
    torch.compiler.reset()
    layer = Layer().to(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in (((3, 5), "default"), ((6, 11), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_trains_alike(compiled, layer, [each.to(device) for each in inputs(*sizes)])


def test_a_table_as_an_argument_with_out_and_with_a_gradient():
    def step(table, q, k, cache):
        table(q, k, seq_dim=1, out=(q, cache[:, 1:6]))
        return pe.RotaryTable(table.cos * scale, table.sin, layout="half")(q, seq_dim=1)

    torch.compiler.reset()
    table, scale = pe.RotaryTable(*torch.randn(2, 5, 8), layout="half"), torch.tensor(2.0)
    tensors = [torch.randn(2, n, 3, 8) for n in (5, 5, 9)]
    found, scale = [], scale.requires_grad_()
    for run in (step, torch.compile(step, fullgraph=True, backend="aot_eager")):
        own = [each.clone() for each in tensors]
        y = run(table, *own)
        found.append([y, *own, *torch.autograd.grad(y.sum(), scale)])
    assert_close(*found)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_stored_and_trains(strict):
    layer, length, file = Layer(), Dim("length"), io.BytesIO()
    shapes = ({0: Dim("batch"), 1: length}, {0: length}, {0: length}, {0: length})
    program = torch.export.export(layer, inputs(), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program.run_decompositions(), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    named = dict(loaded.named_parameters())
    same_order = nn.ParameterList(named[name] for name, _ in layer.named_parameters())
    assert_trains_alike(loaded, layer, inputs(3, 7), same_order)


def test_a_table_is_an_input_of_an_exported_program():
    class Rotate(nn.Module):
        def forward(self, x, table):
            return table(x)

    first, second = (pe.RotaryTable(*torch.randn(2, 5, 4), layout="half") for _ in range(2))
    x, file = torch.randn(5, 8), io.BytesIO()
    program = torch.export.export(Rotate(), (x, first))
    program.example_inputs = None  # which torch would have to unpickle
    torch.export.save(program, file)
    assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(x, second), second(x))


def test_onnx_keeps_far_angles():
    runtime = pytest.importorskip("onnxruntime")
    layer, (x, cos, sin, positions) = Layer().eval(), inputs()
    arguments = (x.detach(), cos, sin, positions + 2**30)
    model = torch.onnx.export(layer, arguments, verbose=False).model_proto
    session = runtime.InferenceSession(model.SerializeToString())
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), arguments, strict=True)}
    assert_close(torch.from_numpy(session.run(None, feed)[0]), layer(*arguments), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_jit_trace():
    layer = Layer()
    assert_trains_alike(torchscript.trace(layer, inputs()), layer, inputs(3, 7))


def test_fx_and_checkpointing():
    layer = Layer()
    graph = pickle.loads(pickle.dumps(torch.fx.symbolic_trace(layer)))
    assert_close(graph(*(arguments := inputs(3, 7))), layer(*arguments))
    assert_trains_alike(lambda *a: checkpoint(layer, *a, use_reentrant=False), layer, arguments)
    expected = results(layer, layer, arguments)[2:]
    checkpoint(layer, *arguments, use_reentrant=True).sin().sum().backward()
    assert_close([each.grad for each in layer.parameters()], list(expected))


def test_gradcheck_in_both_modes_and_to_the_second_order():
    layer, (x, cos, sin, positions) = Layer(), inputs(1, 2)
    named = dict(layer.named_parameters())
    leaves = [
        each.detach().double().requires_grad_()
        for each in (x, cos, sin, positions + 0.25, *named.values())
    ]

    def run(x, cos, sin, positions, *parameters):
        own = dict(zip(named, parameters, strict=True))
        return func.functional_call(layer, own, (x, cos, sin, positions))

    assert torch.autograd.gradcheck(run, leaves, check_forward_ad=True, fast_mode=True)
    fixed = [each.detach() for each in leaves[1:4]]  # so that the op's own backward runs
    trained = [leaves[0], *leaves[4:]]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, *own: run(x, *fixed, *own), trained, fast_mode=True)


def test_vmap_and_grad():
    layer, (x, cos, sin, positions) = Layer(), inputs()
    stacked = {name: torch.randn(3, *each.shape) for name, each in layer.named_parameters()}
    tables = pe.RotaryTable(*torch.randn(2, 3, 5, 8), layout="half")

    def loss(parameters, table):
        y = func.functional_call(layer, parameters, (x.detach(), cos, sin, positions))
        return table(y, seq_dim=1).sin().sum()

    found = func.vmap(func.grad(loss))(stacked, tables)
    for n in range(3):
        own = {name: each[n].requires_grad_() for name, each in stacked.items()}
        total = loss(own, pe.RotaryTable(tables.cos[n], tables.sin[n], layout="half"))
        expected = torch.autograd.grad(total, list(own.values()))
        assert_close([each[n] for each in found.values()], list(expected), rtol=1e-3, atol=1e-3)


def test_autocast_changes_nothing():
    layer, arguments = Layer(), inputs()
    for backend in ("cpp", "reference"):
        with pe.use_backend(backend):
            expected = results(layer, layer, arguments)
            with torch.autocast("cpu"):
                assert_close(results(layer, layer, arguments), expected, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["table", "frequencies"])
def test_opcheck(source):
    q, k = (torch.randn(2, 3, heads, 8, requires_grad=True) for heads in (4, 2))
    angles = {"cos": torch.randn(3, 8), "sin": torch.randn(3, 8)}
    if source == "frequencies":
        angles = {"frequencies": torch.randn(2, 4, requires_grad=True)}
    args = ops.rope_args(q, f"rotary source={source} dim=8 layout=half", k=k, seq_dim=1, **angles)
    ops.opcheck(args)
    plain = args.replace(
        **{n: x.detach() for n, x in {"q": q, "k": k, **angles}.items()}, norm=True
    )
    mask = ["q", "k", source]
    ops.opcheck(ops.backward_args(plain, torch.randn_like(q), torch.randn_like(k), mask))
