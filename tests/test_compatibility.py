"""What programs and saved files rely on. A line here may be added to, and never changed."""

import dataclasses
import importlib
import inspect
import pickle
import re

import pytest
import torch

import pe_kernels as pe
from benchmarks import gpu_record, results
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.common import arguments
from tests.support import stored

VERSIONS = sorted(each.name for each in stored.FOLDER.iterdir())
PLACE = "positions=None, offset=0"
NORM_OPTIONS = "q_bias=None, k_bias=None, eps=1e-06, weight_offset=0.0, across_heads=False, "
NORM_OPTIONS += f"{PLACE}, seq_dim=None"
SIGNATURES = {
    "embed": f"ids, weight, encoding, *, {PLACE}, seq_dim=-1, scale=1.0, padding_idx=None, "
    "encode_padding=True, sparse=False, dropout=0.0",
    "Embedding": "num_embeddings, embedding_dim, encoding, *, scale=1.0, padding_idx=None, "
    "encode_padding=True, sparse=False, device=None, dtype=None, dropout=0.0, seq_dim=None",
    "Embedding.forward": f"self, ids, *, {PLACE}, seq_dim=None",
    "Embedding.from_pretrained": "weight, encoding, *, freeze=True, scale=1.0, padding_idx=None, "
    "encode_padding=True, sparse=False, dropout=0.0, seq_dim=None",
    "Encoded": "lookup, encoding, *, scale=1.0, encode_padding=True, dropout=0.0, seq_dim=None",
    "Encoded.forward": f"self, ids, *, {PLACE}, seq_dim=None",
    "Sinusoidal": "dim, *, base=10000.0, layout='interleaved', cos_first=False, shift=None, "
    "frequencies=None, gain=1.0, seq_dim=None",
    "Sinusoidal.forward": f"self, x, *, {PLACE}, seq_dim=None, scale=1.0, dropout=0.0",
    "Sinusoidal.table": "self, positions, *, dtype=torch.float32",
    "Rotary": "dim, *, layout, base=10000.0, frequencies=None, gain=1.0, start=None, axes=None, "
    "seq_dim=None",
    "Rotary.forward": f"self, x, k=None, *, {PLACE}, seq_dim=None, out=None",
    "Rotary.move": "self, x, *, offset=0, positions=None, seq_dim=None, out=None",
    "Rotary.cos_sin": "self, positions, *, dtype=torch.float32",
    "Rotary.from_config": "config, *, layout, layer_type=None, seq_len=None, seq_dim=None, "
    "ignore=()",
    "RotaryTable": "cos, sin, *, layout, dim=None, start=None",
    "RotaryTable.__call__": f"self, x, k=None, *, seq_dim=None, out=None, {PLACE}",
    "LearnedRotary": "frequencies, *, layout, start=None, gain=1.0, freeze=False, seq_dim=None",
    "LearnedRotary.forward": f"self, x, k=None, *, {PLACE}, seq_dim=None, out=None",
    "Axial": "*encodings, axes=None, seq_dim=None",
    "Axial.forward": f"self, x, k=None, *, {PLACE}, seq_dim=None, scale=None, dropout=0.0, "
    "out=None",
    "Axial.table": "self, positions, *, dtype=torch.float32",
    "Learned": "num_positions, dim, *, device=None, dtype=None, seq_dim=None",
    "Learned.forward": f"self, x, *, {PLACE}, seq_dim=None, scale=1.0, dropout=0.0",
    "Learned.from_pretrained": "weight, freeze=True, *, seq_dim=None",
    "Normalized": "length, *, seq_dim=None",
    "Normalized.forward": f"self, x, *, {PLACE}, seq_dim=None, scale=1.0, dropout=0.0",
    "norm_rotate": "q, k, encoding, q_weight=None, k_weight=None, *, norm='rms', "
    f"{NORM_OPTIONS}, out=None",
    "split_qkv": "qkv, encoding, q_weight=None, k_weight=None, *, heads, norm=None, "
    f"grouped=False, {NORM_OPTIONS}",
    "embed_sum": "*terms, encoding=None, norm=None, dropout=0.0, scale=1.0, dtype=None, "
    "positions=None, offset=0, seq_dim=-1",
    "relative_attention": "q, k, v, bias, *, attn_mask=None, is_causal=False, dropout_p=0.0, "
    "scale=None, offset=None",
    "ALiBi": "num_heads",
    "ALiBi.forward": "self, q_len, k_len, *, offset=0",
    "ALiBi.score_mod": "self, *, offset=0",
    "RelativeBias": "num_heads, *, num_buckets=32, max_distance=128, bidirectional=True",
    "RelativeBias.forward": "self, q_len, k_len, *, offset=0",
    "RelativeBias.score_mod": "self, *, offset=0",
    "positions.from_mask": "mask",
    "positions.packed": "cu_seqlens, total",
    "positions.grid": "*sizes, device=None",
    "backend_for": "tensor",
    "library_paths": "",
    "use_backend": "name",
    "hf.patch": "model",
    "hf.unpatch": "model",
    "hf.explain": "model",
}
SCHEMAS = [
    "encode(Tensor x, Tensor? k, Tensor? ids, Tensor? table, Tensor? positions, Tensor? offsets, "
    "SymInt offset, str encoding, int? seq_dim=None, float scale=1., int? padding_idx=None, "
    "bool encode_padding=True, bool sparse=False, bool inverse=False, str? backend=None, "
    "float dropout=0., Tensor? seed=None, Tensor? token_numbers=None, "
    "Tensor? scales=None) -> Tensor[]",
    "sum_rows(Tensor grad, Tensor ids, SymInt num_rows, ScalarType dtype, float scale=1., "
    "SymInt? padding_idx=None, str? backend=None, float dropout=0., Tensor? seed=None, "
    "Tensor? token_numbers=None, str? rotation=None, Tensor? positions=None, Tensor? offsets=None, "
    "SymInt offset=0, int? seq_dim=None, Tensor? scales=None) -> Tensor",
    "norm_rotate(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? positions, "
    "Tensor? offsets, SymInt offset, str encoding, int? seq_dim=None, "
    "float eps=9.9999999999999995e-07, float weight_offset=0., bool across_heads=False, "
    "str? backend=None) -> Tensor[]",
    "norm_rotate_backward(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor q_grad, "
    "Tensor? k_grad, Tensor? positions, Tensor? offsets, SymInt offset, str encoding, "
    "int? seq_dim=None, float eps=9.9999999999999995e-07, float weight_offset=0., "
    "bool across_heads=False, bool wants_q=True, bool wants_q_weight=False, bool wants_k=False, "
    "bool wants_k_weight=False, str? backend=None) -> Tensor[]",
    "rotate_out(Tensor x, Tensor? k, Tensor(a!) out, Tensor(b!)? k_out, Tensor? positions, "
    "Tensor? offsets, SymInt offset, str encoding, int? seq_dim=None, str? backend=None) -> ()",
    "norm_rotate_out(Tensor q, Tensor? k, Tensor(a!) out, Tensor(b!)? k_out, Tensor? q_weight, "
    "Tensor? k_weight, Tensor? positions, Tensor? offsets, SymInt offset, str encoding, "
    "int? seq_dim=None, float eps=9.9999999999999995e-07, float weight_offset=0., "
    "bool across_heads=False, str? backend=None) -> ()",
]

PLACE_ARGUMENTS = "Tensor? positions, Tensor? offsets, SymInt offset, str spec, int? seq_dim"
ROWS = f"Tensor? scales, Tensor? seed, Tensor? token_numbers, {PLACE_ARGUMENTS}, "
ROWS += "float scale, float dropout"
Q_AND_K = "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, "
Q_AND_K += "Tensor? q_bias, Tensor? k_bias, Tensor? frequencies, Tensor? cos, Tensor? sin"
NORM = f"{PLACE_ARGUMENTS}, float eps, float weight_offset, bool across_heads, bool norm, "
NORM += "bool center, int key_heads, bool grouped"
# The arguments of the C++ op, those that the Python op adds, and the C++ op's results.
NORMED = "Tensor? table, Tensor? norm_weight, Tensor? norm_bias"
TERMS = f"{ROWS}, Tensor[] terms, Tensor[] ids, int[] is_lookup, bool norm, bool center, "
TERMS += "float eps, ScalarType dtype"
GRADIENTS_OF_TERMS = ", int[] skipped_ids, int[] sparse"
for name, listed, more, returns in [
    (
        "embed",
        f"Tensor ids, Tensor weight, Tensor? table, {ROWS}, int? padding_idx, bool encode_padding",
        ", bool sparse",
        "Tensor",
    ),
    ("add", f"Tensor x, Tensor? table, {ROWS}", "", "Tensor"),
    (
        "embed_backward",
        f"Tensor ids, Tensor grad, {ROWS}, SymInt? padding_idx, SymInt num_rows, ScalarType dtype",
        "",
        "Tensor",
    ),
    ("embed_sum", f"{NORMED}, {TERMS}", GRADIENTS_OF_TERMS, "Tensor"),
    ("rope", f"{Q_AND_K}, {NORM}, bool inverse", "", "(Tensor, Tensor?)"),
    ("rope_out", f"{Q_AND_K}, {NORM}, bool inverse, bool out_is_new, Tensor(a!)[] out", "", "()"),
    (
        "rope_backward",
        f"{Q_AND_K}, Tensor? q_grad, Tensor? k_grad, Tensor? v_grad, {NORM}, bool[] output_mask",
        "",
        "(Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    ),
]:
    SCHEMAS += [f"{prefix}{name}({listed}) -> {returns}" for prefix in ("_", "_triton_")]
    SCHEMAS.append(f"{name}({listed}{more}, str? backend) -> {returns.replace('?', '')}")
_BACKWARD = f"embed_sum_backward({NORMED}, Tensor grad, {TERMS}"
SCHEMAS += [f"{x}{_BACKWARD}, SymInt chunks) -> (Tensor, Tensor)" for x in ("_", "_triton_")]
SCHEMAS += [f"{_BACKWARD}{GRADIENTS_OF_TERMS}, SymInt chunks, str? backend) -> (Tensor, Tensor)"]
ATTENDED = "Tensor q, Tensor k, Tensor v, Tensor bias, Tensor? attn_mask"
OPTIONS = "Tensor? seed, float scale, float dropout, SymInt? causal_offset, float masked_bias"
SCHEMAS += [
    f"attention({ATTENDED}, {OPTIONS}, str? backend) -> Tensor",
    f"attention_backward({ATTENDED}, Tensor grad, {OPTIONS}, bool[] wanted, str? backend) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
]


def test_public_names():
    assert set(pe.__all__) == {name.split(".")[0] for name in SIGNATURES} - {"hf"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(eval(f"pe.{name}")).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: re.match(r"\w+", schema)[0])
def test_op_schemas(schema):
    op = getattr(torch.ops.pe_kernels, re.match(r"\w+", schema)[0]).default
    assert str(op._schema) == f"pe_kernels::{schema}"


JSON = '{"kind":"rotary","blocks":[{"dim":4,"layout":"half","base":50.0}],"start":2}'
SINES = '{"kind":"sinusoidal","blocks":[{"dim":8,"layout":"half","cos_first":true}]}'
ROPE = pe.Rotary(4, layout="half", base=50.0, start=2)
SINUSOID = pe.Sinusoidal(8, layout="half", cos_first=True)


def test_the_strings_of_encodings():
    assert ROPE._spec == "rotary start=2 dim=4 layout=half base=50.0"
    assert SINUSOID._spec == "sinusoidal dim=8 layout=half cos_first=True"
    part = pe.Sinusoidal(2, shift=0.5, frequencies=[1e-7], gain=2)
    block = "dim=2 layout=interleaved shift=0.5 frequencies=1e-07 gain=2.0"
    assert pe.Axial(part, part)._spec == f"sinusoidal {block} axes=0 {block} axes=1"
    learned = pe.LearnedRotary(torch.ones(3, 1, 2), layout="half", start=0, gain=2)
    fields = "start=0 source=frequencies position_axes=3 dim=4 layout=half gain=2.0"
    assert learned._spec == f"rotary {fields}"
    table = pe.RotaryTable(torch.ones(2), torch.ones(2), layout="half")
    assert table._describe(torch.ones(4), None)[0] == "rotary source=table dim=4 layout=half"
    assert pe.Normalized(3)._spec == "normalized length=3.0"


def test_the_old_ops_compute_what_the_public_functions_do():
    old, ids = torch.ops.pe_kernels, torch.tensor([[0, 2, 2]])
    q, k, weight = (torch.randn(s, requires_grad=True) for s in ((2, 3, 8), (2, 3, 8), (3, 8)))
    norms, place = (weight[0], weight[1]), (None, None, 5, JSON)
    rotated, normed = ROPE(q, k, offset=5), pe.norm_rotate(q, k, ROPE, *norms, offset=5)
    rows = pe.embed(ids, weight, ROPE, offset=5, scale=2.0, padding_idx=0)
    same = torch.testing.assert_close
    same(old.encode(q, k, None, None, *place), rotated)
    same(old.encode(*rotated, None, None, *place, scale=2.0, inverse=True), (2 * q, 2 * k))
    same(old.encode(q, None, None, None, None, None, 5, SINES)[0], SINUSOID(q, offset=5))
    same(old.encode(weight, None, ids, None, *place, None, 2.0, 0)[0], rows)
    sums = old.sum_rows(rows, ids, 3, rows.dtype, 2.0, 0, rotation=JSON, offset=5)
    same(sums, torch.autograd.grad(rows, weight, rows)[0])
    same(old.norm_rotate(q, k, *norms, *place), normed)
    wants = dict.fromkeys(("wants_q_weight", "wants_k", "wants_k_weight"), True)
    grads = torch.autograd.grad(normed, (q, norms[0], k, norms[1]), (k, q))
    same(old.norm_rotate_backward(q, k, *norms, k, q, *place, **wants), grads)
    with torch.no_grad():
        outs = torch.empty(2, 2, 3, 8).unbind()
        old.rotate_out(q, k, *outs, *place)
        same(outs, rotated)
        old.norm_rotate_out(q, k, *outs, *norms, *place)
        same(outs, normed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"encoding": "[1]"}, "encoding must describe an encoding"),
        ({"encoding": '{"kind":"none","later":1}'}, "encoding must describe an encoding"),
        ({"k": torch.ones(3, 8)}, "k must be None"),
        ({"inverse": True}, "inverse must be False"),
        ({"padding_idx": 0}, "padding_idx must be None without ids"),
        ({"encoding": JSON, "seed": torch.tensor(0)}, "seed must be None to rotate"),
        ({"encoding": JSON, "dropout": 0.5}, "seed must be given with dropout"),
        ({"encoding": JSON, "table": torch.ones(3, 8)}, "table must be None"),
    ],
)
def test_the_old_encode_ignores_no_argument(changes, message):
    arguments = dict.fromkeys(("k", "ids", "table", "positions", "offsets"))
    arguments |= {"offset": 0, "encoding": SINES, **changes}
    with pytest.raises(ValueError, match=message):
        torch.ops.pe_kernels.encode(torch.ones(3, 8), **arguments)


def test_the_functions_that_old_fx_graphs_name():
    """Those that the stored graph does not."""
    leaves, x, at = importlib.import_module("pe_kernels.leaves"), torch.randn(3, 8), torch.arange(3)
    assert torch.equal(
        leaves.add(x, SINES, None, None, 5, None, 2.0, 0.5, False), SINUSOID(x, offset=5, scale=2.0)
    )
    assert torch.equal(
        leaves.rotate(x, None, JSON, at, 5, leaves.or_own(None, 0)), ROPE(x, offset=5)
    )
    assert torch.equal(leaves.rotate_out(x, None, JSON, at, 0, 0, torch.empty_like(x)), ROPE(x))
    assert torch.equal(leaves.table(at, SINES, torch.float32), SINUSOID.table(at))
    assert torch.equal(leaves.cos_sin(at, JSON, torch.float32)[1], ROPE.cos_sin(at)[1])
    assert pickle.loads(b"cpe_kernels.norm\nnorm_rotate\n.") is pe.norm_rotate


def test_an_old_graph_and_an_old_program_compile_and_are_stored_again():
    folder = stored.FOLDER / "0.2.0"
    graph = torch.load(folder / "layer_graph.pt", weights_only=False)
    program = torch.export.load(folder / "layer.pt2").module()
    again = [pickle.loads(pickle.dumps(graph)), torch.fx.symbolic_trace(graph)]
    torch.compiler.reset()
    compiled = [
        torch.compile(each, fullgraph=True, backend="aot_eager") for each in (graph, program)
    ]
    expected = torch.load(folder / "layer_results.pt")["output"]
    for layer in (*again, *compiled):
        torch.manual_seed(0)
        torch.testing.assert_close(layer(stored.IDS), expected)


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_files_still_load(version):
    """Each folder was written by the release that it is named after."""
    folder = stored.FOLDER / version
    expected, fresh = torch.load(folder / "results.pt"), stored.build()
    fresh.load_state_dict(torch.load(folder / "state_dict.pt"))
    for model in (fresh, torch.load(folder / "module.pt", weights_only=False)):
        torch.testing.assert_close(stored.run(model), expected)
    program = torch.export.load(folder / "program.pt2").module()
    torch.testing.assert_close(program(stored.IDS), fresh["sinusoidal"](stored.IDS))
    assert results.load(folder / "benchmark.json")["rows"][0]["microseconds"]["cpp"][1] > 0


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (version, name)
        for first, name in enumerate(("layer", "attention", "encoder"), 1)
        for version in VERSIONS[first:]
    ],
)
def test_stored_layers_still_train(version, name):
    folder, fresh = stored.FOLDER / version, getattr(stored, name.title())()
    fresh.load_state_dict(torch.load(folder / f"{name}_state_dict.pt"))
    layers = [torch.load(folder / f"{name}{x}.pt", weights_only=False) for x in ("", "_graph")]
    expected = torch.load(folder / f"{name}_results.pt")
    for layer in (fresh, *layers, torch.export.load(folder / f"{name}.pt2").module()):
        torch.testing.assert_close(stored.run_layer(layer), expected)


@pytest.mark.parametrize("version", VERSIONS[2:])
def test_stored_tables_still_rotate(version):
    table, x, expected = torch.load(stored.FOLDER / version / "table.pt", weights_only=True)
    program = torch.export.load(stored.FOLDER / version / "table.pt2").module()
    torch.testing.assert_close((table(x), program(table, x)), (expected, expected))


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_stored_gpu_records_still_load(version):
    table = gpu_record.table(stored.FOLDER / version / "gpu-record.json")
    assert "| tests | failed on NVIDIA H100 80GB HBM3 | CUDA kernels, Triton kernels," in table


@pytest.mark.parametrize("version", VERSIONS)
def test_stored_patched_models_still_load(version):
    """Between them they hold every role and schedule."""
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    models = torch.load(stored.FOLDER / version / "patched.pt", weights_only=False)
    for model, names, inputs, expected in models.values():
        for each in (model, pickle.loads(pickle.dumps(model))):
            torch.testing.assert_close(each(**inputs)[0], expected, rtol=0, atol=1e-5)
            # A module that makes an image's or a video's table is no longer changed.
            assert pe.hf.unpatch(each) == [x for x in names if x not in ("pos_embed", "rope")]


def test_an_op_can_gain_an_argument():
    @dataclasses.dataclass
    class Later(AddArgs):
        mask: torch.Tensor | None = dataclasses.field(default=None, metadata=arguments.ADDED)
        twice: bool = dataclasses.field(default=False, metadata=arguments.ADDED)

    for in_cpp, stored_op in ((False, "add"), (True, "_add")):
        text = arguments.Signature(Later, in_cpp=in_cpp).text
        schema = torch.parse_schema(f"pe_kernels::{stored_op}({text}) -> Tensor")
        old = getattr(torch.ops.pe_kernels, stored_op).default._schema
        assert schema.is_backward_compatible_with(old)
        assert text.endswith(", Tensor? mask=None, bool twice=False")


def test_a_new_pickle_names_no_file_of_ours():
    table = pe.RotaryTable(torch.ones(2), torch.ones(2), layout="half")
    everything = (
        stored.build(),
        stored.Layer(),
        stored.Attention(),
        stored.Encoder(),
        table,
        pe.embed,
    )
    names = set(re.findall(rb"c(pe_kernels[\w.]*)\n", pickle.dumps(everything, protocol=2)))
    assert names == {b"pe_kernels"}


def test_the_functions_that_the_fx_graphs_of_0_3_0_name():
    """Those that the stored graphs do not."""

    def old(path):
        module, _, name = f"pe_kernels.{path}".rpartition(".")
        return pickle.loads(f"c{module}\n{name}\n.".encode())

    x, at, sines = torch.randn(3, 8), torch.arange(3), SINUSOID._spec
    learned = pe.LearnedRotary(torch.rand(4), layout="half")
    rows = old("unfused.encode_rows")(x, at, 8, SINUSOID, None, 5, None, 2.0, None, 0.0)
    added = old("ops.add.op.add")(x, sines, None, None, 5, None, 2.0, 0.5, False)
    assert torch.equal(rows, added) and torch.equal(added, SINUSOID(x, offset=5, scale=2.0))
    assert torch.equal(old("encodings.functional.table")(at, sines, x.dtype), SINUSOID.table(at))
    angles = (learned.frequencies, None, None)
    found = old("encodings.functional.cos_sin")(at, learned._spec, x.dtype, angles)
    torch.testing.assert_close(found, learned.cos_sin(at))
    assert old("encodings.functional.or_own")(None, 2) == 2
    assert old("encodings.functional.copy_to_out")(x, torch.empty_like(x)).equal(x)
    alibi, relative = pe.ALiBi(2), pe.RelativeBias(2, num_buckets=4, max_distance=3)
    assert torch.equal(old("bias.alibi_mask")(alibi._anchor, 2, 2, 3, 1), alibi(2, 3, offset=1))
    mask = old("bias.relative_mask")(relative.weight, (2, True, ()), 2, 3, 1)
    assert torch.equal(mask, relative(2, 3, offset=1))
