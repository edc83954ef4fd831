"""Exported programs save and load, and models export to ONNX."""

import io
import pathlib
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional
from torch.testing import assert_close

import pe_kernels as pe
from tests.support import plain_recipes
from tests.support.plain_recipes import WIDTH

ROWS, PADDING = 11, 3
BATCH, LENGTH = Dim("batch"), Dim("length")
DYNAMIC = {"ids": {0: BATCH, 1: LENGTH}, "positions": {0: BATCH, 1: LENGTH}}


class EveryEncoding(nn.Module):
    """Each one fused with a lookup, and then on its own."""

    def __init__(self, names=plain_recipes.NAMES):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(ROWS, WIDTH))
        self.recipes = [plain_recipes.make(name) for name in names]
        self.encodings = nn.ModuleList(recipe.encoding for recipe in self.recipes)

    def positions_for(self, encoding, positions):
        if isinstance(encoding, pe.Axial):
            return torch.stack((positions, positions // 3), -1)
        return positions % 16 if isinstance(encoding, (pe.Learned, pe.Normalized)) else positions

    def forward(self, ids, positions):
        outputs = []
        options = {"scale": 2.0, "padding_idx": PADDING, "encode_padding": False}
        for encoding in self.encodings:
            own = self.positions_for(encoding, positions)
            x = pe.embed(ids, self.weight, encoding, positions=own, **options)
            outputs.append(encoding(x, positions=own))
        return outputs

    def plain(self, ids, positions):
        outputs, rows = [], 2 * functional.embedding(ids, self.weight, PADDING).double()
        for recipe in self.recipes:
            own = self.positions_for(recipe.encoding, positions)
            x = torch.where((ids == PADDING).unsqueeze(-1), rows, recipe.plain(rows, own))
            outputs.append(recipe.plain(x, own).float())
        return outputs


def tokens(batch, length, limit=2**24):
    ids = torch.randperm(batch * length).view(batch, length) % ROWS
    return ids, torch.randint(limit, (batch, length))


class Attention(nn.Module):
    """What a decoder does: default positions, an offset, and strided views of unequal heads."""

    def __init__(self):
        super().__init__()
        self.rope = pe.Rotary(WIDTH, layout="half")

    def forward(self, qk, offset):
        q, k = qk.transpose(1, 2).split((2, 1), 1)
        return self.rope(q, k, offset=offset, seq_dim=2)

    def plain(self, qk, offset):
        positions = torch.arange(qk.shape[1]) + torch.as_tensor(offset).view(-1, 1, 1)
        return plain_recipes.rotate_half(qk.transpose(1, 2), positions).float().split((2, 1), 1)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.sinusoid = pe.Sinusoidal(64)

    def forward(self, positions):
        return self.sinusoid.table(positions)


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def our_nodes(program):
    return [node for node in program.graph.nodes if "pe_kernels" in str(node.target)]


both_ways = pytest.mark.parametrize("strict", [False, True], ids=["nonstrict", "strict"])


@pytest.mark.parametrize("form", ["nonstrict", "strict", "decomposed"])
def test_a_saved_program_runs_and_trains_at_other_shapes(form):
    model = EveryEncoding()
    program = torch.export.export(
        model, tokens(2, 5), dynamic_shapes=DYNAMIC, strict=form == "strict"
    )
    program = reloaded(program.run_decompositions() if form == "decomposed" else program)
    if pe.backend_for(model.weight) != "reference":
        assert len(our_nodes(program)) == 2 * len(model.encodings)
    loaded = program.module()
    for inputs in (tokens(1, 1), tokens(5, 2), tokens(3, 7)):
        outputs, expected = loaded(*inputs), model.plain(*inputs)
        assert_close(outputs, expected)
    incoming = [torch.randn_like(y) for y in outputs]
    torch.autograd.backward([*outputs, *expected], incoming * 2)
    for name, parameter in model.named_parameters():
        assert_close(loaded.get_parameter(name).grad, parameter.grad)


@both_ways
@pytest.mark.parametrize("per_row", [False, True], ids=["int", "tensor"])
def test_the_offset_stays_an_input(strict, per_row):
    def inputs(batch, length, offset):
        offset = offset + torch.arange(batch) if per_row else offset
        return torch.randn(batch, length, 3, WIDTH), offset

    model, shapes = Attention(), ({0: BATCH, 1: LENGTH}, {0: BATCH} if per_row else Dim.DYNAMIC)
    program = torch.export.export(model, inputs(2, 5, 7), dynamic_shapes=shapes, strict=strict)
    loaded = reloaded(program).module()
    for each in (inputs(4, 9, 0), inputs(1, 1, 2**24)):
        assert_close(loaded(*each), model.plain(*each))


def test_a_saved_program_picks_its_backend_where_it_runs():
    model, inputs = Attention(), (torch.randn(2, 5, 3, WIDTH), torch.tensor(7))
    with pe.use_backend("cuda"):  # which cannot serve CPU tensors
        program = torch.export.export(model, inputs)
    assert_close(program.module()(*inputs), model.plain(*inputs))


def test_programs_load_in_a_fresh_process(tmp_path):
    model, inputs = EveryEncoding(["rotary_half", "learned"]), tokens(3, 7)
    for name, backend, strict in [
        ("standard", "reference", False),
        ("nonstrict", "auto", False),
        ("strict", "auto", True),
    ]:
        with pe.use_backend(backend):
            program = torch.export.export(
                model, tokens(2, 5), dynamic_shapes=DYNAMIC, strict=strict
            )
        assert bool(our_nodes(program)) == (name != "standard")
        torch.export.save(program, tmp_path / f"{name}.pt2")
    torch.save(inputs, tmp_path / "inputs.pt")
    script = """
import sys, torch
folder = sys.argv[1]
inputs = torch.load(f"{folder}/inputs.pt")
def run(name):
    return torch.export.load(f"{folder}/{name}.pt2").module()(*inputs)
results = [run("standard")]
assert "pe_kernels" not in sys.modules
import pe_kernels
torch.save([*results, run("nonstrict"), run("strict")], f"{folder}/results.pt")
"""
    root = pathlib.Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=root, check=True)
    assert_close(torch.load(tmp_path / "results.pt"), [model.plain(*inputs)] * 3)


def through_onnx(model, inputs, shapes):
    """The model as a function that runs in onnxruntime."""
    reason = "ONNX export needs onnx, onnxscript and onnxruntime"
    onnx, _, onnxruntime = (
        pytest.importorskip(name, reason=reason) for name in ("onnx", "onnxscript", "onnxruntime")
    )
    program = torch.onnx.export(model, inputs, dynamic_shapes=shapes, verbose=False)
    proto = program.model_proto
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), providers=["CPUExecutionProvider"]
    )

    def run(*inputs):
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(y) for y in session.run(None, feed)]

    return run


@pytest.mark.slow
def test_onnx_of_every_encoding():
    model = EveryEncoding()
    run = through_onnx(model.eval(), tokens(2, 5), DYNAMIC)
    for inputs in (tokens(1, 1), tokens(3, 7, limit=16), tokens(4, 9, limit=2**31)):
        assert_close(run(*inputs), model.plain(*inputs))


def test_onnx_of_a_program_that_holds_our_ops():
    model = EveryEncoding(["rotary_half", "learned"])
    program = torch.export.export(model, tokens(2, 5), dynamic_shapes=DYNAMIC)
    assert our_nodes(program)
    inputs = tokens(4, 9, limit=2**31)
    assert_close(through_onnx(program, (), None)(*inputs), model.plain(*inputs))


def test_onnx_refuses_a_negative_id():
    run = through_onnx(pe.Embedding(5, 8, None).eval(), (torch.tensor([1, 2]),), None)
    assert run(torch.tensor([0, 4]))[0].shape == (2, 8)
    with pytest.raises(Exception, match="out of data bounds"):
        run(torch.tensor([0, -1]))


def test_onnx_of_a_decoding_step():
    model, shapes = Attention(), ({0: BATCH, 1: LENGTH}, {0: BATCH})
    run = through_onnx(model.eval(), (torch.randn(2, 5, 3, WIDTH), torch.tensor([0, 1])), shapes)
    for length in (1, 6):
        inputs = torch.randn(3, length, 3, WIDTH), torch.tensor([0, 2**24 + 1, 2**31 - 7])
        assert_close(run(*inputs), model.plain(*inputs))


def test_onnx_of_a_fixed_shape_and_offset():
    """Here the exporter folds the angles into constants, with arithmetic of its own."""

    class Fixed(Attention):
        def forward(self, qk):
            return super().forward(qk, 2**31 - 7)

    model, qk = Fixed(), torch.randn(2, 5, 3, WIDTH, dtype=torch.float16)
    expected = [y.half() for y in model.plain(qk, 2**31 - 7)]
    assert_close(through_onnx(model.eval(), (qk,), None)(qk), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.float64], ids=str)
def test_onnx_angles_are_exact_at_large_positions(dtype):
    run = through_onnx(Table().eval(), (torch.arange(5).to(dtype),), ({0: LENGTH},))
    scales = 2.0 ** torch.arange(32, dtype=torch.float64).repeat(8)
    positions = ((2 * torch.rand_like(scales) - 1) * scales).to(dtype)
    (table,) = run(positions)
    assert_close(table.double(), plain_recipes.sinusoid(positions, 64), rtol=0, atol=1e-6)
