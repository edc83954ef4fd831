"""``relative_attention`` against attention in float64, written out."""

import math
import random

import pytest
import torch
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import pe_kernels as pe
from pe_kernels.ops.attention import blocks, forward, op, schema
from tests.support import backends, processes
from tests.test_bias import formula, trained

HEADS = 3


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return torch.device(request.param)


def small_blocks(monkeypatch, queries, scores):
    """A call of a few tokens then goes the way of a long one."""
    cut = blocks.Scores.blocks
    monkeypatch.setattr(forward, "_AT_ONCE", 0)
    monkeypatch.setattr(blocks, "_PRUNED_FROM", 0)
    monkeypatch.setattr(
        blocks.Scores, "blocks", lambda self, _, __, *rest: cut(self, queries, scores, *rest)
    )


def whole(row, q_len, k_len):
    return row[:, torch.arange(k_len) - torch.arange(q_len)[:, None] + q_len - 1]


def exact(q, k, v, bias, mask=None, offset=None, scale=None, factors=1):
    """``bias`` is whole, and an ``offset`` makes it causal."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale) + bias
    if offset is not None:
        last = torch.as_tensor(offset).view(-1, 1, 1, 1) + torch.arange(q.shape[2])[:, None]
        scores = scores.masked_fill(torch.arange(k.shape[2]) > last, -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    blind = scores.isneginf().all(-1, keepdim=True)
    return (scores.masked_fill(blind, 0).softmax(-1) * ~blind * factors) @ v


def wide(*tensors):
    return [x.detach().cpu().double().requires_grad_() for x in tensors]


def assert_close(found, expected, dtype=torch.float32):
    """Half precision rounds the weights before it sums the values, and then the result."""
    tolerance = {torch.float64: 1e-12, torch.float32: 1e-5}.get(dtype, 2 * torch.finfo(dtype).eps)
    largest = max(float(expected.detach().abs().max()), 1.0)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=0, atol=tolerance * largest)


def assert_trains_alike(y, leaves, expected, exact_leaves):
    assert_close(y, expected, y.dtype)
    grad = torch.randn(y.shape).to(y)
    found = torch.autograd.grad(y, leaves, grad)
    wanted = torch.autograd.grad(expected, exact_leaves, grad.cpu().double())
    for x, own, other in zip(leaves, found, wanted, strict=True):
        assert own.dtype == x.dtype
        assert_close(own, other, x.dtype if y.dtype == torch.float64 else y.dtype)


def qkv(q_len=7, k_len=7, **options):
    shapes = [(2, HEADS, length, 8) for length in (q_len, k_len, k_len)]
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def strided(draw, shape, dtype, device):
    order = draw.choice([(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 3, 2)])
    x = torch.randn([shape[dim] for dim in order], device=device).to(dtype)
    return x.permute([order.index(dim) for dim in range(4)]).requires_grad_()


@pytest.mark.parametrize("seed", range(12))
def test_drawn_calls(seed, place, monkeypatch):
    draw = random.Random(seed)
    for _ in range(3 if backends.MOCK else 15):
        with monkeypatch.context() as patches:
            if draw.random() < 0.8:
                small_blocks(patches, draw.choice([3, 8, 64]), draw.choice([50, 2000, math.inf]))
            drawn_call(draw, place)


def drawn_call(draw, device):
    dtype = draw.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.half])
    batch, heads, groups = draw.choice([1, 3]), draw.choice([1, 2, 3]), draw.choice([1, 1, 2])
    q_len = draw.choice([1, 2, 9, 21])
    k_len, width = draw.choice([q_len, q_len, 1, 13, 30]), draw.choice([8, 8, 5])
    shapes = [(heads * groups, q_len, 8), (heads, k_len, 8), (heads, k_len, width)]
    leaves = [strided(draw, (batch, *shape), dtype, device) for shape in shapes]
    row = torch.randn(draw.choice([1, heads * groups]), q_len + k_len - 1)
    distances = (torch.arange(row.shape[1]) - draw.randrange(row.shape[1])).abs()
    if (kind := draw.choice(["any", "window", "steep"])) == "window":
        row[distances > torch.randint(8, (len(row), 1))] = -math.inf
    elif kind == "steep" and (device.type == "cpu" or dtype.itemsize > 2):  # a GPU rounds the bias
        row -= (torch.arange(row.shape[1]) - q_len + 1).abs() * (q_len <= k_len) * 9.0
    leaves.append(row.to(device, torch.promote_types(dtype, torch.float32)).requires_grad_())
    sizes = [draw.choice([1, size]) for size in (batch, heads * groups, q_len, k_len)]
    mask = draw.choice(
        [None, None, torch.rand(sizes) < 0.7, torch.randn(sizes[draw.randrange(4) :])]
    )
    if mask is not None and mask.is_floating_point():
        leaves.append(mask := mask.to(device, dtype).requires_grad_())
    offset = draw.choice([None, 0, k_len - q_len, -3, 99, torch.randint(-2, 9, (batch,))])
    scale, exacts = draw.choice([None, 0.2, -0.1]), wide(*leaves)
    y = pe.relative_attention(
        *leaves[:4],
        attn_mask=None if mask is None else mask.to(device),
        is_causal=offset is not None,
        offset=offset.to(device) if isinstance(offset, torch.Tensor) else offset,
        scale=scale,
    )
    bias, mask = whole(exacts[3], q_len, k_len), exacts[4] if len(exacts) == 5 else mask
    assert y.dtype == dtype
    if 1 not in y.shape:
        orders = [sorted(range(3), key=x.stride) for x in (y, leaves[0])]
        assert orders[0] == orders[1] and y.stride(3) == 1
    assert_trains_alike(y, leaves, exact(*exacts[:3], bias, mask, offset, scale), exacts)


@pytest.mark.parametrize("kind", ["alibi", "encoder", "decoder"])
@pytest.mark.parametrize(
    "offset", [0, 141, -5, 2**33, torch.tensor(7), torch.tensor([2, 99])], ids=str
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_modules(kind, offset, is_causal):
    if kind == "alibi" and isinstance(offset, int) and offset > 2**24:
        offset = 200  # a float32 bias of a billion has no room for a score
    bias = pe.ALiBi(HEADS) if kind == "alibi" else trained(bidirectional=kind == "encoder")
    leaves, weights = qkv(5, 150), list(bias.parameters())
    y = pe.relative_attention(*leaves, bias, is_causal=is_causal, offset=offset)
    exacts, table = wide(*leaves), formula(bias, 5, 150, offset).double()
    expected = exact(*exacts, table, offset=offset if is_causal else None)
    found, wanted = (
        torch.autograd.grad(out.sin().sum(), [*own, *weights])
        for out, own in ((y, leaves), (expected, exacts))
    )
    for own, other in zip((y, *found), (expected, *wanted), strict=True):
        assert_close(own, other.double())


@pytest.mark.parametrize("kind", ["alibi", "t5"])
def test_a_long_call_as_it_is_cut(kind, place):
    bias = (pe.ALiBi(4) if kind == "alibi" else pe.RelativeBias(4)).to(place)
    leaves = [torch.randn(1, n, 1100, 8, device=place, requires_grad=True) for n in (4, 2, 2)]
    y, exacts = pe.relative_attention(*leaves, bias, is_causal=kind == "alibi"), wide(*leaves)
    table = bias(1100, 1100).detach().cpu()
    assert_trains_alike(
        y, leaves, exact(*exacts, table, offset=0 if kind == "alibi" else None), exacts
    )


def skipped_share(q, k, v, bias):
    args = schema.AttentionArgs(q, k, v, bias[None], scale=1.0)
    sizes = [
        each.of_queries(q)[..., 0].numel() * (each.keys.stop - each.keys.start)
        for each in blocks.Scores(args).blocks(64, math.inf)
    ]
    return 1 - sum(sizes) / (q[..., 0].numel() * k.shape[2])


@pytest.mark.parametrize("far", ["plain", "large score", "infinite value", "only one that is seen"])
def test_a_far_key_is_skipped_only_if_it_cannot_count(far):
    q, k, v = torch.randn(3, 1, 1, 1024, 4) / 2
    row, mask = -(torch.arange(2047.0) - 1023).abs()[None], None
    if far == "plain":
        assert skipped_share(q, k, v, row) > 0.8
    elif far == "large score":
        q[0, 0, -1] = k[0, 0, 0] = 32
    elif far == "infinite value":
        v[0, 0, 0] = math.inf
    else:
        mask = torch.arange(1024) == 0
    y = pe.relative_attention(q, k, v, row, attn_mask=mask)
    expected = exact(q.double(), k.double(), v.double(), whole(row, 1024, 1024), mask)
    if far == "infinite value":
        assert not y.isfinite().any()
    else:
        assert_close(y, expected)


def test_the_bias_is_not_rounded_to_the_inputs_dtype():
    q, v = torch.zeros(1, 1, 1, 8).bfloat16(), torch.eye(2, 8).bfloat16()[None, None]
    y = pe.relative_attention(q, v, v, torch.tensor([[1000.0, 1001.0]]))
    assert y[0, 0, 0, 1].item() == pytest.approx(1 / (1 + math.exp(-1)), abs=0.004)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "mask", [torch.arange(600) < 100, torch.finfo().min * torch.ones(600)], ids=["far", "lowest"]
)
def test_keys_that_all_have_a_large_bias(place, dtype, mask):
    q, k, v = (torch.randn(1, 8, n, 16).to(place, dtype) for n in (1, 600, 600))
    y = pe.relative_attention(q, k, v, pe.ALiBi(8).to(place), offset=599, attn_mask=mask.to(place))
    assert_close(y, exact(*wide(q, k, v), pe.ALiBi(8)(1, 600, offset=599), mask), dtype)


def test_a_half_precision_bias_gets_a_float32_sum():
    bias, (q, k, v) = trained().bfloat16(), (x.bfloat16() for x in qkv(600, 600))
    gradients = []
    for cast in (torch.bfloat16, torch.bfloat16, torch.float64):
        y = pe.relative_attention(q.to(cast), k.to(cast), v.to(cast), bias.to(cast))
        gradients += torch.autograd.grad(y[..., 0].sum(), bias.weight)
    assert torch.equal(*gradients[:2])
    torch.testing.assert_close(gradients[0].double(), gradients[2], rtol=2**-8, atol=1e-4)


def dropout_factors(shape, p, device):
    """From a call whose weights are equal, and whose values show them."""
    batch, heads, q_len, k_len = shape
    q, k = (torch.zeros(batch, heads, n, 1, device=device) for n in (q_len, k_len))
    v = torch.eye(k_len, device=device).expand(batch, heads, -1, -1)
    torch.manual_seed(5)
    y = pe.relative_attention(q, k, v, q.new_zeros(1, q_len + k_len - 1), dropout_p=p)
    return (y > 0).cpu().double() / (1 - p)


@pytest.mark.parametrize("is_cut", [False, True])
def test_dropout(place, is_cut, monkeypatch):
    factors = dropout_factors((2, HEADS, 150, 150), 0.25, place)
    kept = factors > 0
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.005)
    assert len(kept.flatten(0, 2).unique(dim=0)) == 2 * HEADS * 150
    if is_cut:
        small_blocks(monkeypatch, 40, 10**4)
    row = torch.randn(HEADS, 299).masked_fill(torch.arange(299) < 100, -math.inf)
    leaves = [*qkv(150, 150, device=place), row.to(place).requires_grad_()]
    torch.manual_seed(5)
    y, exacts = pe.relative_attention(*leaves, is_causal=True, dropout_p=0.25), wide(*leaves)
    expected = exact(*exacts[:3], whole(exacts[3], 150, 150), offset=0, factors=factors)
    assert_trains_alike(y, leaves, expected, exacts)
    assert not pe.relative_attention(*leaves, dropout_p=1.0).any()


@pytest.mark.parametrize(
    "shape", [(0, 3, 3, 8), (2, 0, 3, 8), (2, 3, 0, 8), (2, 0, 0, 8), (2, 3, 3, 0)]
)
def test_empty(shape):
    (batch, q_len, k_len, width), bias = shape, trained()
    sizes = ((q_len, 8), (k_len, 8), (k_len, width))
    leaves = [torch.randn(batch, HEADS, *each, requires_grad=True) for each in sizes]
    y = pe.relative_attention(*leaves, bias, offset=0, is_causal=True)
    assert y.shape == (batch, HEADS, q_len, width) and not y.any()
    assert not any(each.any() for each in torch.autograd.grad(y.sum(), [*leaves, bias.weight]))


def test_inputs_are_not_written():
    leaves = [*qkv(), torch.randn(HEADS, 13, requires_grad=True), torch.randn(2, HEADS, 7, 7)]
    tensors = [*leaves, torch.randn(2, HEADS, 7, 8)]
    before = [x.clone() for x in tensors]
    pe.relative_attention(*leaves[:4], attn_mask=leaves[4], dropout_p=0.5).backward(tensors[5])
    assert all(map(torch.equal, tensors, before))


def test_autocast(place):
    leaves, bias = qkv(device=place), trained().to(place)
    with torch.autocast(place.type, torch.bfloat16):
        y = pe.relative_attention(*leaves, bias)
        inside = torch.autograd.grad(y.sum(), bias.weight)
    expected = pe.relative_attention(*[x.bfloat16() for x in leaves], bias)
    assert torch.equal(y, expected)
    assert torch.equal(*inside, *torch.autograd.grad(expected.sum(), bias.weight))


class Layer(nn.Module):
    def __init__(self, bias=None, dropout=0.0):
        super().__init__()
        self.bias, self.dropout = bias or trained(), dropout

    def forward(self, q, k, v, mask):
        options = {"is_causal": True, "dropout_p": self.dropout, "offset": k.shape[2] - q.shape[2]}
        return pe.relative_attention(q, k, v, self.bias, attn_mask=mask, **options)


def example(q_len=7, k_len=9, device="cpu"):
    return *qkv(q_len, k_len, device=device), torch.rand(2, 1, 1, k_len, device=device) < 0.8


def assert_same_step(function, layer, given):
    results = []
    for each in (function, layer):
        torch.manual_seed(1)
        for x in (leaves := [*given[:3], *layer.parameters()]):
            x.grad = None
        (y := each(*given)).sin().sum().backward()
        results.append([y, *(x.grad for x in leaves)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    layer = Layer(dropout=0.5)
    assert_same_step(lambda *x: checkpoint(layer, *x, use_reentrant=reentrant), layer, example())


@pytest.mark.parametrize("kind", ["alibi", "t5"])
def test_one_compiled_graph_serves_every_length(kind, place):
    layer = Layer(pe.ALiBi(HEADS) if kind == "alibi" else None, 0.5).to(place)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_step(compiled, layer, example(7, 9, place))
    with torch.compiler.set_stance("fail_on_recompile"):
        for lengths in ((20, 20), (300, 1300)):
            assert_same_step(compiled, layer, example(*lengths, place))


def test_inductor():
    layer, (q, *rest) = Layer(), example()
    torch.compiler.reset()
    q = q.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    assert_same_step(torch.compile(layer, fullgraph=True), layer, (q, *rest))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict, tmp_path):
    layer, (queries, keys) = Layer(), (torch.export.Dim(name, min=2) for name in "qk")
    shapes = ({2: queries}, {2: keys}, {2: keys}, {3: keys})
    given = tuple(x.detach() for x in example())
    program = torch.export.export(layer, given, dynamic_shapes=shapes, strict=strict)
    assert "pe_kernels.attention" in str(program.graph)
    assert_same_step(program.module(), layer, example(30, 41))
    torch.export.save(program, tmp_path / "layer.pt2")
    torch.testing.assert_close(
        torch.export.load(tmp_path / "layer.pt2").module()(*given), layer(*given)
    )


def test_an_export_on_the_reference_has_only_torchs_ops():
    layer, given = Layer(), example()
    with pe.use_backend("reference"):
        program = torch.export.export(layer, given)
    assert "pe_kernels" not in program.graph_module.code
    assert_same_step(program.module(), layer, given)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_jit_trace(backend):
    layer = Layer()
    with pe.use_backend(backend):
        traced = torch.jit.trace(layer, example())
    assert_same_step(traced, layer, example(4, 12))


def test_symbolic_trace():
    layer = Layer()
    assert_same_step(fx.symbolic_trace(layer), layer, example())


def test_opcheck():
    (q, k, v, mask), row = example(), torch.randn(1, HEADS, 15, requires_grad=True)
    args = schema.AttentionArgs(q, k, v, row, mask, torch.tensor(3), dropout=0.5, causal_offset=2)
    values = [getattr(args, name) for name in op.ATTENTION.signature.names]
    torch.library.opcheck(torch.ops.pe_kernels.attention.default, values)


def test_transforms_and_second_derivatives():
    q, k, v = qkv(3, 4, dtype=torch.float64)
    leaves = [x.detach()[:1, :, :, :2].requires_grad_() for x in (q, k, v)]
    leaves.append(torch.randn(HEADS, 6, dtype=torch.float64, requires_grad=True))

    def attend(*x):
        torch.manual_seed(0)
        return pe.relative_attention(*x, is_causal=True, offset=-1, dropout_p=0.3)

    assert torch.autograd.gradcheck(attend, leaves, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True)
    each = torch.vmap(lambda *x: pe.relative_attention(*x, leaves[3]))(
        *[x[:, None] for x in (q, k, v)]
    )
    torch.testing.assert_close(each[:, 0], pe.relative_attention(q, k, v, leaves[3]))


def test_on_the_meta_device():
    y = pe.relative_attention(*qkv(device="meta"), trained().to("meta"), is_causal=True)
    assert y.is_meta and y.shape == (2, HEADS, 7, 8)


class Tilted(pe.ALiBi):
    def forward(self, q_len, k_len, *, offset=0):
        return super().forward(q_len, k_len, offset=offset) * torch.arange(q_len)[:, None]


@pytest.mark.parametrize("how", ["subclass", "hook", "parametrization"])
@pytest.mark.parametrize("is_added", [False, True])
def test_a_bias_that_is_not_plain_is_called(how, is_added):
    bias, (q, k, v, mask) = Tilted(HEADS) if how == "subclass" else trained(), example()
    if how == "hook":
        bias.register_forward_hook(lambda _, args, y: y.cumsum(1))
    elif how == "parametrization":
        nn.utils.parametrize.register_parametrization(bias, "weight", nn.Tanh())
    mask = mask.float() if is_added else mask
    expected = exact(*wide(q, k, v), bias(7, 9, offset=2), mask, 2)
    assert_close(Layer(bias)(q, k, v, mask), expected)


Q, K = torch.zeros(2, 4, 3, 8), torch.zeros(2, 2, 5, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
        ({"q": Q[0]}, ValueError, r"must be \(B, Hq, Sq, D\).* got \(4, 3, 8\), \(2, 2, 5, 8\)"),
        ({"q": Q[:, :3]}, ValueError, r"Hk divides Hq.* got \(2, 3, 3, 8\)"),
        ({"q": Q[:1]}, ValueError, r"got \(1, 4, 3, 8\)"),
        ({"k": K[..., :4]}, ValueError, r"\(2, 2, 5, 4\) and"),
        ({"v": K[:, :, :4]}, ValueError, r"and \(2, 2, 4, 8\)"),
        ({"k": K[:, :0], "v": K[:, :0]}, ValueError, "Hk divides Hq"),
        ({"v": K.half()}, TypeError, "the dtype of v must be one of float32, got torch.float16"),
        ({"k": K.to("meta")}, ValueError, "k must be on cpu"),
        ({"bias": None}, TypeError, "bias must be an ALiBi, a RelativeBias or a tensor"),
        ({"bias": pe.Rotary(8, layout="half")}, TypeError, "bias must be an ALiBi.* got Rotary"),
        ({"bias": pe.ALiBi(1)}, ValueError, "bias must have q's 4 heads, got 1"),
        ({"bias": pe.ALiBi(4).to("meta")}, ValueError, "bias must be on cpu, like q, got meta"),
        ({"bias": torch.zeros(4, 8)}, ValueError, r"which is \(4 or 1, 7\), got \(4, 8\)"),
        ({"bias": torch.zeros(2, 7)}, ValueError, r"which is \(4 or 1, 7\), got \(2, 7\)"),
        ({"bias": torch.zeros(4, 3, 5)}, ValueError, r"got \(4, 3, 5\)"),
        ({"bias": torch.zeros(4, 7).long()}, TypeError, "the dtype of bias"),
        ({"offset": None}, ValueError, "offset must be given for 3 queries and 5 keys.* 2 if"),
        ({"offset": None, "bias": torch.zeros(1, 7), "is_causal": True}, ValueError, "offset must"),
        ({"offset": 1.5}, TypeError, "offset must be an int"),
        ({"offset": torch.zeros(3).long()}, ValueError, r"shape \(\) or \(2,\).* got \(3,\)"),
        ({"attn_mask": torch.ones(2, 5).bool()}, ValueError, r"\(2, 4, 3, 5\), got \(2, 5\)"),
        ({"attn_mask": torch.ones(5).long()}, TypeError, "the dtype of attn_mask"),
        ({"is_causal": 1}, TypeError, "is_causal must be a bool"),
        ({"dropout_p": 1.5}, ValueError, r"dropout_p must be in \[0, 1\], got 1.5"),
        ({"scale": "1"}, TypeError, "scale must be a real number"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        pe.relative_attention(
            **{"q": Q, "k": K, "v": K, "bias": pe.ALiBi(4), "offset": 0} | changes
        )


STEP = """
    import torch
    import pe_kernels as pe
    from benchmarks import measure

    def beside_inputs_and_results(length, heads, width):
        bias = pe.RelativeBias(heads)
        leaves = [torch.randn(1, heads, length, width, requires_grad=True) for _ in range(4)]
        mask = torch.arange(length) < length - 100

        def step():
            y = pe.relative_attention(*leaves[:3], bias, attn_mask=mask, dropout_p=0.1)
            torch.autograd.grad(y, [*leaves[:3], bias.weight], leaves[3])

        return measure.peak_bytes(step, torch.device("cpu")) - 4 * leaves[0].nbytes

    beside_inputs_and_results(200, 1, 8)
"""


def test_a_step_of_8192_tokens_takes_little_memory():
    """The scores alone would take 537 MB."""
    processes.script(f"{STEP}\n    assert beside_inputs_and_results(8192, 2, 16) < 200e6")


@pytest.mark.slow
def test_memory_is_linear_in_the_length():
    processes.script(f"""{STEP}
    assert beside_inputs_and_results(8192, 8, 64) < 200e6
    short, long = (beside_inputs_and_results(n, 1, 16) for n in (8192, 81920))
    assert long < 10 * short, (short, long)
    """)
