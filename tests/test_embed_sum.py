"""``embed_sum`` with a model's own modules. Its values are in ``backends/test_differential.py``."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import pe_kernels as pe
from benchmarks.watch import Ops
from pe_kernels.ops.embed_sum import op, schema
from tests.support import backends, masks
from tests.support.oracle import assert_same_bits

WIDTH = 16


class Layer(nn.Module):
    """BERT's, with an encoding too."""

    def __init__(self, width=WIDTH, dropout=0.0, encoding=None):
        super().__init__()
        self.words, self.types = nn.Embedding(11, width, padding_idx=0), nn.Embedding(2, width)
        self.encoding, self.norm = encoding or pe.Sinusoidal(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        for weight in self.norm.parameters():
            nn.init.normal_(weight)

    def forward(self, ids, types):
        modules = {"encoding": self.encoding, "norm": self.norm, "dropout": self.dropout}
        return pe.embed_sum((self.words, ids), (self.types, types), **modules, scale=2.0, offset=3)

    def plain(self, ids, types):
        x = self.encoding(2 * self.words(ids) + self.types(types), offset=3)
        return self.dropout(self.norm(x))


def inputs(batch=2, length=5, device="cpu"):
    return torch.randint(11, (batch, length), device=device), torch.randint(
        2, (length,), device=device
    )


def step(function, module, *given):
    torch.manual_seed(1)
    module.zero_grad()
    (y := function(*given)).sin().sum().backward()
    return [y, *(x.grad.to_dense() for x in module.parameters() if x.requires_grad)]


def assert_same_step(function, expected, module, *given):
    assert_close(
        step(function, module, *given), step(expected, module, *given), rtol=1e-4, atol=2e-5
    )


def ops(function, *given):
    with Ops() as watched:
        function(*given)
    return watched.names


def test_plain_modules_are_one_op(device):
    layer, given = Layer().to(device), inputs(device=device)
    assert_same_step(layer, layer.plain, layer, *given)
    assert ops(layer, *given) == ["embed_sum"]


@pytest.mark.slow_on("triton")
@pytest.mark.parametrize("width", [1, 7, 768, 4104, 8191, 8192, 8200])
def test_widths(any_device, width):
    """The last is past the kernels' norm, which is then called."""
    layer = Layer(width, encoding=pe.Learned(9, width)).to(any_device)
    exact, given = copy.deepcopy(layer).cpu().double(), inputs(2, 2, any_device)
    expected = step(
        lambda *x: exact.norm(
            2 * exact.words(x[0]) + exact.types(x[1]) + exact.encoding.weight[3:5]
        ),
        exact,
        *[x.cpu() for x in given],
    )
    for found, wanted in zip(step(layer, layer, *given), expected, strict=True):
        assert_close(found.cpu().double(), wanted, rtol=1e-4, atol=1e-4)


def test_wide_rows_whose_sums_for_the_norm_take_several_steps(device):
    layer, given = Layer(2048).to(device), inputs(3, 5, device)
    assert_same_step(layer, layer.plain, layer, *given)


def test_32_terms_in_one_table(device):
    table = torch.randn(40, 8, device=device).bfloat16().requires_grad_()
    ids = torch.randint(40, (32, 1, 30), device=device)
    y = pe.embed_sum(*[(table, each) for each in ids])
    exact = table.detach().cpu().double().requires_grad_()
    expected = exact[ids.cpu()].sum(0)
    assert_same_bits(y.cpu(), expected.bfloat16())
    found, wanted = (
        torch.autograd.grad(a, b, y.to(a))[0] for a, b in ((y, table), (expected, exact))
    )
    assert_same_bits(found.cpu(), wanted.bfloat16())  # as only a sum that is rounded once has


def test_a_row_with_a_large_mean(device):
    x, norm = torch.randn(3, 40, device=device) + 1e5, nn.LayerNorm(40, 1e-12, device=device)
    x[0] = 12345.678
    expected = nn.functional.layer_norm(x.cpu().double(), [40], eps=1e-12)
    assert_close(pe.embed_sum(x, norm=norm).cpu().double(), expected, rtol=0, atol=2e-6)


def test_nan_and_infinity_propagate(device):
    x = torch.randn(3, 8, device=device)
    x[0, 0], x[1, 1] = torch.nan, torch.inf
    for dtype in (torch.float32, torch.bfloat16):
        y = pe.embed_sum(x, norm=nn.LayerNorm(8, device=device), dtype=dtype)
        assert y.isnan().all(1).tolist() == [True, True, False]


def test_a_tokens_bits_depend_on_it_alone(device):
    layer, (ids, types) = Layer(40).to(device), inputs(3, 9, device)
    terms = [(layer.words, ids), (layer.types, types)]
    whole = pe.embed_sum(*terms, encoding=layer.encoding, norm=layer.norm)
    shifted = torch.empty(11 * 40 + 1, device=device)[1:].view(11, 40).copy_(layer.words.weight)
    terms = [(shifted, ids[1, 7:8]), (layer.types, types[7:8])]
    assert_same_bits(
        pe.embed_sum(*terms, encoding=layer.encoding, norm=layer.norm, offset=7)[0], whole[1, 7]
    )


def test_gradients_do_not_depend_on_the_threads():
    layer, given, usual, results = Layer(96, 0.2), inputs(16, 300), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(step(layer, layer, *given))
    torch.set_num_threads(usual)
    for pair in zip(*results, strict=True):
        assert_same_bits(*pair)


def test_a_dropout_module_drops_only_in_training(device):
    layer, given = Layer(dropout=0.25).to(device), inputs(device=device)
    kept = layer.eval()(*given).cpu()
    factors = masks.factors(masks.next_seed(device), kept.shape, 0.25)
    assert_close(layer.train()(*given).cpu(), kept * factors.float())


class Doubled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


def hooked(name):
    return lambda layer: getattr(layer, name).register_forward_hook(lambda _, args, y: y.tanh())


def replaced(name, make):
    return lambda layer: setattr(layer, name, make(layer))


def with_lora(layer):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["types"]), layer).requires_grad_()
    nn.init.normal_(layer.types.lora_embedding_A["default"])


NOT_PLAIN = {
    **{f"hook on {name}": hooked(name) for name in ("types", "encoding", "norm", "dropout")},
    "subclass": replaced("types", lambda layer: Doubled(2, WIDTH)),
    "max_norm": replaced("types", lambda layer: nn.Embedding(2, WIDTH, max_norm=1.0)),
    "by frequency": replaced(
        "types", lambda layer: nn.Embedding(2, WIDTH, scale_grad_by_freq=True)
    ),
    "parametrization": lambda layer: nn.utils.parametrizations.weight_norm(layer.types),
    "forward": lambda layer: setattr(
        layer.norm, "forward", lambda x, f=layer.norm.forward: f(x) * 2
    ),
    "LoRA": with_lora,
    "norm of two dims": replaced("norm", lambda layer: nn.LayerNorm([5, WIDTH])),
    "another norm": replaced("norm", lambda layer: nn.BatchNorm1d(5)),
    "another dropout": replaced("dropout", lambda layer: nn.Dropout1d(0.5)),
}


@pytest.mark.parametrize("name", NOT_PLAIN)
def test_a_module_that_is_not_plain_is_called(name):
    layer, given = Layer(), inputs()
    NOT_PLAIN[name](layer)
    assert_same_step(layer, layer.plain, layer, *given)
    assert "embed_sum" in ops(layer, *given)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, **options):
        return self.inner(x, **options)


@pytest.mark.parametrize("shape", [(5,), (2, 3, 5)])
def test_a_wrapped_encoding_gets_the_positions(shape):
    x, at, sines = torch.randn(2, 3, 5, 8), torch.randint(99, shape), pe.Sinusoidal(8)
    assert_close(pe.embed_sum(x, encoding=Wrapper(sines), positions=at), x + sines.table(at))


@pytest.mark.parametrize("name", ["encoding", "norm", "dropout"])
def test_an_identity_adds_no_rounding(name):
    x = torch.full((1, 1, 1, 8), 51200.0, dtype=torch.float16)
    y = pe.embed_sum(x, x, dtype=torch.float32, **{name: nn.Identity()})
    assert torch.equal(y, torch.full(x.shape, 102400.0))


@pytest.mark.parametrize("has_norm", [False, True])
def test_terms_of_inference_mode_beside_trained_ones(has_norm):
    layer, (ids, _) = Layer(), inputs()
    layer.norm = norm = layer.norm if has_norm else nn.Identity()
    with torch.inference_mode():
        features, types = torch.randn(2, 5, WIDTH), inputs()[1]
    layer.types.requires_grad_(False)
    assert_same_step(
        lambda: pe.embed_sum(features, (layer.types, types), (layer.words, ids), norm=norm),
        lambda: norm(features + layer.types(types) + layer.words(ids)),
        layer,
    )


def test_the_norms_gradients_are_tensors_of_their_own():
    layer = Layer()
    weight, bias = torch.autograd.grad(layer(*inputs()).sum(), list(layer.norm.parameters()))
    assert weight.untyped_storage().data_ptr() != bias.untyped_storage().data_ptr()


@pytest.mark.parametrize("wrap", [lambda table: table, nn.Sequential], ids=["table", "wrapped"])
@pytest.mark.parametrize(
    "alias",
    [lambda w: w, lambda w: w[:5], torch.detach, nn.Embedding.from_pretrained],
    ids=["weight", "view", "detached", "module"],
)
def test_an_earlier_term_is_read_before_max_norm_rewrites_its_rows(alias, wrap):
    table, ids, x = nn.Embedding(6, 8, max_norm=1.0), torch.arange(5), torch.randn(8)
    rows = table.weight.detach()[ids]
    y = pe.embed_sum((alias(table.weight), ids), x, (wrap(table), ids), scale=2.0)
    assert_close(y, 2 * rows + x + rows / rows.norm(dim=-1, keepdim=True))


def test_a_table_and_an_encoding_in_each_others_place():
    table, ids = nn.Embedding(5, 8), torch.arange(5)
    with pytest.raises(TypeError, match=r"terms\[1\] must be a table.* encoding=, got Learned"):
        pe.embed_sum((table, ids), (pe.Learned(5, 8), ids))
    with pytest.raises(TypeError, match=r"encoding must be one that adds.* got Embedding"):
        pe.embed_sum((table, ids), encoding=table)


def test_a_quantised_table_is_called():
    quantization = pytest.importorskip("torchao.quantization")
    layer, given = Layer(32), inputs()
    config = quantization.IntxWeightOnlyConfig(torch.int8)
    quantization.quantize_(layer, config, lambda module, _: module is layer.words)
    assert_close(layer(*given), layer.plain(*given))
    assert_close(pe.embed_sum((layer.words.weight, given[0])), layer.words(given[0]))


def test_sparse_and_frozen_tables(device):
    layer, given = Layer().to(device), inputs(device=device)
    layer.words.sparse = True
    layer.types.requires_grad_(False)
    assert_same_step(layer, layer.plain, layer, *given)
    layer.zero_grad()
    layer(*given).sum().backward()
    assert layer.words.weight.grad.is_sparse and layer.types.weight.grad is None


def test_backward_keeps_only_its_arguments():
    layer, given, kept = Layer(dropout=0.5), inputs(), []
    x = torch.randn(2, 5, WIDTH, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        layer(*given)
        assert {x.data_ptr() for x in kept if x.dim()} == {
            x.data_ptr() for x in (*given, *layer.parameters())
        }
        kept.clear()
        pe.embed_sum(x, (layer.words, given[0]), dropout=0.5)
        assert [x.shape for x in kept if x.dim()] == [given[0].shape]


@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm, nn.Identity])
@pytest.mark.parametrize("other", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_result_has_the_dtype_that_torch_gives(place, other, kind, is_autocast):
    x, y = (torch.randn(3, 8, dtype=each, device=place) for each in (torch.bfloat16, other))
    norm = kind(8).to(x + y)
    with torch.autocast(place, torch.bfloat16, enabled=is_autocast):
        assert pe.embed_sum(x, y, norm=norm).dtype == norm(x + y).dtype


def test_tokens_with_no_dims(device):
    layer, ids = Layer().to(device), torch.tensor(4, device=device)
    assert_close(pe.embed_sum((layer.words, ids), norm=layer.norm), layer.norm(layer.words(ids)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    layer, given, anchor = Layer(dropout=0.5), inputs(), torch.zeros((), requires_grad=True)

    def again(*x):
        return checkpoint(lambda zero: layer(*x) + zero, anchor, use_reentrant=reentrant)

    assert_same_step(again, layer, layer, *given)


def test_one_compiled_graph_serves_every_size(device):
    layer = Layer(dropout=0.5, encoding=pe.Learned(30, WIDTH)).to(device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_step(compiled, layer, layer, *inputs(3, 5, device))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, layer, layer, *inputs(4, 21, device))


def test_inductor_calls_the_cpp_ops():
    layer, given = Layer(), inputs()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True)
    assert_same_step(compiled, layer.plain, layer, *given)
    with torch.profiler.profile() as profile:
        step(compiled, layer, *given)
    names = {
        each.name.removeprefix("pe_kernels::")
        for each in profile.events()
        if "pe_kernels" in each.name
    }
    assert names == {"_embed_sum", "_embed_sum_backward", "_embed_backward"}


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, tmp_path):
    layer, length = Layer(), torch.export.Dim("length")
    shapes = ({0: torch.export.Dim("batch"), 1: length}, {0: length})
    torch.export.save(
        torch.export.export(layer, inputs(), dynamic_shapes=shapes, strict=strict),
        tmp_path / "a.pt2",
    )
    loaded, given = torch.export.load(tmp_path / "a.pt2").module(), inputs(3, 8)
    assert "pe_kernels.embed_sum" in loaded.code
    assert_close(step(loaded, loaded, *given), step(layer, layer, *given))


@pytest.mark.slow
def test_aot_inductor(tmp_path):
    class Both(Layer):
        def forward(self, ids, types):
            return pe.embed_sum(super().forward(ids, types), dtype=torch.bfloat16)  # with no ids

    layer, length = Both(), torch.export.Dim("length")
    program = torch.export.export(layer, inputs(), dynamic_shapes=({1: length}, {0: length}))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "a.pt2"))
    given = inputs(2, 9)
    assert torch.equal(torch._inductor.aoti_load_package(path)(*given), layer(*given))


@pytest.mark.slow
def test_onnx():
    pytest.importorskip("onnxscript")
    layer, given = Layer().eval(), inputs()
    assert_close(torch.onnx.export(layer, given, verbose=False)(*given)[0], layer(*given))


def test_symbolic_trace_follows_the_mode():
    layer, given = Layer(dropout=0.5), inputs()
    graph = fx.symbolic_trace(layer)
    assert_same_step(graph, layer, layer, *given)
    assert_close(graph.eval()(*given), layer.eval()(*given))


def test_symbolic_trace_of_terms_in_lists():
    class Listing(Layer):
        def forward(self, ids, types):
            return pe.embed_sum([self.words, ids], [self.types, types])

    layer, (ids, types) = Listing(), inputs()
    assert_close(fx.symbolic_trace(layer)(ids, types), layer.words(ids) + layer.types(types))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_jit_trace(backend):
    layer = Layer()
    with pe.use_backend(backend):
        traced = torch.jit.trace(layer, inputs())
    assert_same_step(traced, layer.plain, layer, *inputs(3, 8))


def test_opcheck():
    table, rows, weight = (torch.randn(x, requires_grad=True) for x in ((5, 8), (3, 1, 8), 8))
    args = schema.EmbedSumArgs(
        terms=[table, rows, table],
        ids=[torch.randint(5, (3, 4)), torch.randint(5, (4,))],
        is_lookup=[1, 0, 1],
        skipped_ids=[0, -1, -1],
        sparse=[0] * 3,
    ).replace(norm=True, norm_weight=weight, seed=torch.tensor(3), dropout=0.5)
    backward = schema.EmbedSumBackwardArgs(**args.by_name(), grad=torch.randn(3, 4, 8), chunks=2)
    for each, given in ((op.EMBED_SUM, args), (op.BACKWARD, backward)):
        values = [getattr(given, name) for name in each.signature.names]
        if each is op.BACKWARD:
            values = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, values)
        torch.library.opcheck(getattr(torch.ops.pe_kernels, each.name).default, values)


@pytest.mark.parametrize("has_norm", [False, True])
def test_transforms_and_second_derivatives(has_norm):
    layer, given = Layer(4, 0.3).double(), inputs(2, 3)
    layer.norm, layer.words.padding_idx = layer.norm if has_norm else None, None
    names, weights = zip(*layer.named_parameters(), strict=True)

    def run(*values):
        torch.manual_seed(0)
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), given)

    assert torch.autograd.gradcheck(run, weights, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, weights, fast_mode=True)
    found = torch.func.grad(lambda x: run(*x).sin().sum())(weights)
    assert_close(found, torch.autograd.grad(run(*weights).sin().sum(), weights))
    each = torch.vmap(layer.eval(), (0, None))(*given)
    assert_close(each, layer(*given))


def test_jagged_ids():
    layer, rows = Layer(), [torch.randint(11, (n,)) for n in (3, 5)]
    ids = torch.nested.nested_tensor(rows, layout=torch.jagged)
    assert_same_step(
        lambda: layer(ids, ids.clamp(max=1)).values(),
        lambda: torch.cat([layer.plain(x, x.clamp(max=1)) for x in rows]),
        layer,
    )


def test_bad_input_with_jagged_ids():
    ids = torch.nested.nested_tensor([torch.arange(3), torch.arange(5)], layout=torch.jagged)
    with pytest.raises(ValueError, match=r"terms\[1\] must have the 8 channels"):
        pe.embed_sum((TABLE, ids), (TABLE[:, :1], ids))
    with pytest.raises(TypeError, match=r"the dtype of terms\[1\]"):
        pe.embed_sum((TABLE, ids), TABLE[0].long())
    with pytest.raises(ValueError, match="seq_dim must be a dim of the tokens"):
        pe.embed_sum((TABLE, ids), seq_dim=7)
    with pytest.raises(IndexError, match=r"terms\[1\], ids must be in \[0, 1\)"):
        pe.embed_sum((TABLE, ids), (TABLE[:1], ids))


def test_on_the_meta_device():
    assert Layer().to("meta")(*inputs(device="meta")).shape == (2, 5, WIDTH)


@pytest.mark.parametrize("bad", [-1, 2])
def test_an_id_out_of_range_names_its_term(device, bad):
    if device.type == "cuda":
        pytest.skip("on a GPU it is a device-side assert, which ends the process's use of it")
    layer, (ids, types) = Layer(), inputs()
    types[3] = bad
    with pytest.raises((IndexError, RuntimeError), match=r"the ids of terms\[1\] must be"):
        layer(ids, types)


TABLE, IDS, X = torch.zeros(5, 8), torch.zeros(2, 3).long(), torch.zeros(2, 3, 8)


@pytest.mark.parametrize(
    ("terms", "options", "error", "message"),
    [
        ([], {}, ValueError, "terms must be 1 to 32, got 0"),
        ([X] * 33, {}, ValueError, "terms must be 1 to 32, got 33"),
        ([X, None], {}, TypeError, r"terms\[1\] must be a tensor, or \(table, ids\)"),
        ([nn.Embedding(5, 8)], {}, TypeError, r"terms\[0\] must be a tensor, or .* got Embedding"),
        ([(TABLE,)], {}, ValueError, r"terms\[0\] must be \(table, ids\), got 1 entries"),
        ([X, (TABLE, [0])], {}, TypeError, r"the ids of terms\[1\] must be a tensor"),
        ([X, (TABLE, IDS.float())], {}, TypeError, r"the dtype of the ids of terms\[1\]"),
        ([(IDS, TABLE)], {}, TypeError, r"the dtype of terms\[0\]"),
        ([X, (X, IDS)], {}, ValueError, r"the table of terms\[1\] must have shape \(rows"),
        ([X, (TABLE[:0], IDS)], {}, IndexError, "must be empty for a weight with no rows"),
        (
            [X, X, (TABLE, IDS.T)],
            {},
            ValueError,
            r"terms\[2\] must broadcast.*\(2, 3\), got \(3, 2",
        ),
        ([X, X[..., :1]], {}, ValueError, r"terms\[1\] must have the 8 channels of terms\[0\]"),
        ([X.sum()], {}, ValueError, r"terms\[0\] must have a dim of channels"),
        ([X, X.to("meta")], {}, ValueError, r"terms\[1\] must be on cpu"),
        (
            [X],
            {"encoding": pe.Rotary(8, layout="half")},
            TypeError,
            "encoding must be one that adds",
        ),
        ([X], {"encoding": Wrapper(pe.Sinusoidal(8, seq_dim=0))}, ValueError, "no seq_dim of its"),
        ([X, X.to(torch.float8_e5m2)], {}, TypeError, r"the dtype of terms\[1\]"),
        ([X], {"encoding": pe.Sinusoidal(4)}, ValueError, "4 channels"),
        ([X], {"encoding": pe.Learned(2, 8)}, IndexError, r"positions must be in \[0, 2\), got 2"),
        ([X], {"positions": IDS}, ValueError, "positions must be None without an encoding"),
        ([X], {"offset": 3}, ValueError, "offset must be 0 without an encoding, got 3"),
        ([X], {"seq_dim": 2}, ValueError, r"seq_dim must be a dim of the tokens, \(2, 3\), got 2"),
        ([X], {"seq_dim": -3}, ValueError, "seq_dim must be a dim of the tokens"),
        ([X], {"norm": nn.LayerNorm(4)}, ValueError, "norm must have the terms' 8 channels, got 4"),
        ([X], {"norm": "layer"}, TypeError, "norm must be an nn.Module or None, got str"),
        ([X], {"dropout": 2}, ValueError, r"dropout must be in \[0, 1\]"),
        ([X], {"dtype": torch.int64}, TypeError, "dtype must be one of"),
    ],
)
@pytest.mark.parametrize("backend", ["cpp", "reference"])
def test_bad_input(backend, terms, options, error, message):
    with pe.use_backend(backend), pytest.raises(error, match=message):
        pe.embed_sum(*terms, **options)


@pytest.mark.slow
def test_past_2_to_the_31_elements(device):
    backends.needs_room(device)
    layer, length = Layer(4096).to(device, torch.bfloat16), 524800
    ids = (torch.arange(length, device=device) >= length - 3).long()
    y = pe.embed_sum((layer.types, ids), norm=layer.norm)
    tail = pe.embed_sum((layer.types, ids[-3:]), norm=layer.norm)
    assert_same_bits(y[-3:], tail)
    found, expected = (torch.autograd.grad(x, layer.types.weight, x.detach())[0] for x in (y, tail))
    assert_same_bits(found[1], expected[1])
