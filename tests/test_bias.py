import copy
import math
import pickle
import shutil
from fractions import Fraction

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import pe_kernels as pe

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
HEADS = 3
OFFSETS = [0, 141, -5, 2**33, torch.tensor(7), torch.tensor([9]), torch.tensor([2, 99]).int()]


def trained(**options):
    bias = pe.RelativeBias(HEADS, **options)
    torch.nn.init.normal_(bias.weight)
    return bias


@pytest.fixture(params=["alibi", "encoder", "decoder"])
def bias(request):
    if request.param == "alibi":
        return pe.ALiBi(HEADS)
    return trained(bidirectional=request.param == "encoder")


def bucket(distance, num_buckets=32, max_distance=128, bidirectional=True):
    """T5's formula, with the floor of the logarithm found in exact fractions."""
    count = num_buckets // 2 if bidirectional else num_buckets
    first = count if bidirectional and distance > 0 else 0
    n, exact = abs(distance) if bidirectional else max(-distance, 0), count // 2
    if n < exact:
        return first + n
    steps = range(count - exact)
    reached = Fraction(n, exact) ** len(steps)
    return first + exact + max(j for j in steps if Fraction(max_distance, exact) ** j <= reached)


def formula(bias, q_len, k_len, offset):
    if isinstance(offset, torch.Tensor) and offset.dim():
        return torch.stack([formula(bias, q_len, k_len, each) for each in offset.tolist()])
    distances = [[j - int(offset) - i for j in range(k_len)] for i in range(q_len)]
    if isinstance(bias, pe.ALiBi):
        slopes = torch.tensor([2.0**-4, 2.0**-8, 2.0**-2]).view(-1, 1, 1)
        return -slopes * torch.tensor(distances).abs()
    buckets = [[bucket(d, bidirectional=bias.bidirectional) for d in row] for row in distances]
    return bias.weight[torch.tensor(buckets)].permute(2, 0, 1)


def test_alibi_slopes_of_12_heads():
    expected = torch.tensor([2.0**-k for k in (*range(1, 9), 0.5, 1.5, 2.5, 3.5)])
    torch.testing.assert_close(pe.ALiBi(12).slopes, expected, rtol=2**-23, atol=0)


def test_alibi_slopes_of_any_number_of_heads():
    for heads in range(1, 130):
        n = 2 ** math.floor(math.log2(heads))
        powers = [8 * k / n for k in range(1, n + 1)] + [4 * k / n for k in range(1, 2 * n, 2)]
        expected = torch.tensor([2.0**-each for each in powers[:heads]])
        torch.testing.assert_close(pe.ALiBi(heads).slopes, expected, rtol=2**-23, atol=0)


@pytest.mark.parametrize("offset", OFFSETS, ids=str)
def test_mask(bias, offset):
    mask = bias(4, 150, offset=offset)
    torch.testing.assert_close(mask, formula(bias, 4, 150, offset), rtol=0, atol=0)
    assert mask.is_contiguous()


@pytest.mark.parametrize(("q_len", "k_len"), [(0, 0), (0, 3), (3, 0)])
def test_empty_mask(bias, q_len, k_len):
    assert bias(q_len, k_len).shape == (HEADS, q_len, k_len)


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize(("count", "far"), [(32, 128), (4, 3), (7, 20), (18, 128), (64, 256)])
def test_bucket_edges_are_exact(count, far, bidirectional):
    bias = pe.RelativeBias(1, num_buckets=count, max_distance=far, bidirectional=bidirectional)
    bias.load_state_dict({"weight": torch.arange(count).view(-1, 1)})
    expected = [bucket(d, count, far, bidirectional) for d in range(-300, 301)]
    assert bias(1, 601, offset=300).flatten().tolist() == expected


@pytest.mark.parametrize("offset", OFFSETS, ids=str)
@torch.no_grad()
def test_score_mod_adds_the_mask(bias, offset):
    q, (k, v) = torch.randn(2, HEADS, 4, 16), torch.randn(2, 2, HEADS, 150, 16)
    expected = scaled_dot_product_attention(q, k, v, formula(bias, 4, 150, offset))
    torch.testing.assert_close(flex_attention(q, k, v, bias.score_mod(offset=offset)), expected)


@pytest.mark.skipif(not shutil.which("g++"), reason="compiling for the CPU needs g++")
@pytest.mark.slow
@torch.no_grad()
def test_compiled_flex_attention(bias):
    torch.compiler.reset()
    offset, (q, k, v) = torch.tensor([3, 50]), torch.randn(3, 2, HEADS, 70, 16)
    score_mod, compiled = bias.score_mod(offset=offset), torch.compile(flex_attention)
    for _ in range(2):
        expected = scaled_dot_product_attention(q, k, v, formula(bias, 70, 70, offset))
        torch.testing.assert_close(compiled(q, k, v, score_mod), expected)
        offset += 1


def test_score_mod_is_pointwise(bias):
    sizes = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel())
            return result

    index = torch.tensor([1])
    with Record():
        bias.score_mod(offset=10**6)(torch.zeros(1), index, index, index, index)
    assert max(sizes) == 1


def test_a_head_without_a_slope_gets_nan():
    result = flex_attention(*torch.randn(3, 1, 3, 4, 16), pe.ALiBi(2).score_mod())
    assert result.isnan().flatten(2).all(2).tolist() == [[False, False, True]]


def test_score_mod_sees_later_changes_to_weight_and_offset():
    bias, offset, zero = trained(), torch.tensor(0), torch.tensor(0)
    score_mod = bias.score_mod(offset=offset)
    torch.nn.init.normal_(bias.weight)
    offset += 3
    assert score_mod(torch.tensor(0.0), zero, zero, zero, zero) == bias.weight[3, 0]


@pytest.mark.parametrize("route", ["mask", "score_mod", "compiled"])
def test_weight_gradient(route):
    bias, (q, k, v) = trained().double(), torch.randn(3, 2, HEADS, 20, 16, dtype=torch.float64)
    reference = scaled_dot_product_attention(q, k, v, formula(bias, 20, 20, 4))
    if route == "score_mod":
        result = flex_attention(q, k, v, bias.score_mod(offset=4))
    else:
        module = bias if route == "mask" else torch.compile(bias, backend="aot_eager")
        result = scaled_dot_product_attention(q, k, v, module(20, 20, offset=4))
    ours, expected = (
        torch.autograd.grad(x.square().sum(), bias.weight) for x in (result, reference)
    )
    torch.testing.assert_close(ours, expected)


def test_a_bfloat16_gradient_is_summed_in_float32():
    bias = pe.RelativeBias(1, bidirectional=False).bfloat16()
    mask = bias(1, 4096)
    mask.sum().backward()
    assert mask.dtype == torch.bfloat16
    assert bias.weight.grad[0, 0] == 4096


def test_lengths_and_offsets_do_not_recompile(bias):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        bias, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for n in range(2, 22):
        assert torch.equal(compiled(n, 2 * n, offset=n), bias(n, 2 * n, offset=n))
    assert len(graphs) <= 3


def test_copies_and_pickles(bias):
    for other in (copy.deepcopy(bias), pickle.loads(pickle.dumps(bias))):
        assert torch.equal(other(5, 40), bias(5, 40))


def test_state_dict_keys():
    assert not pe.ALiBi(4).state_dict()
    assert list(pe.RelativeBias(4).state_dict()) == ["weight"]


def test_alibi_ignores_casts_and_follows_devices():
    expected = pe.ALiBi(12)(2, 300)
    bias = torch.nn.Sequential(pe.ALiBi(12)).to(torch.bfloat16)[0]
    with torch.autocast("cpu"):
        torch.testing.assert_close(bias(2, 300), expected, rtol=0, atol=0)
    bias.to("meta")
    assert bias.slopes.is_meta
    assert bias(2, 300).is_meta
    assert torch.equal(bias.to_empty(device="cpu")(2, 300), expected)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("kind", [pe.ALiBi, pe.RelativeBias])
def test_built_on_the_meta_device(kind, assign):
    normal = kind(12)
    with torch.device("meta"):
        bias = kind(12)
    if not assign:
        bias.to_empty(device="cpu")
    bias.load_state_dict(normal.state_dict(), assign=assign)
    assert torch.equal(bias.to("cpu")(3, 200), normal(3, 200))


def test_from_pretrained(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.biases = torch.nn.ModuleList([pe.ALiBi(12), pe.RelativeBias(12)])
            self.post_init()

    saved = Model(transformers.PreTrainedConfig())
    saved.save_pretrained(tmp_path)
    for before, after in zip(saved.biases, Model.from_pretrained(tmp_path).biases, strict=True):
        assert torch.equal(before(3, 200), after(3, 200))


@pytest.mark.gpu
@pytest.mark.not_on_the_mock("Inductor's kernels do nothing")
def test_compiled_flex_attention_on_a_gpu(bias):
    torch.compiler.reset()
    bias.cuda()
    q, k, v = torch.randn(3, 2, HEADS, 200, 16, device="cuda", requires_grad=True)
    offset = torch.tensor([0, 30], device="cuda")
    results = (
        torch.compile(flex_attention)(q, k, v, bias.score_mod(offset=offset)),
        scaled_dot_product_attention(q, k, v, bias(200, 200, offset=offset)),
    )
    flex, sdpa = ((x, *torch.autograd.grad(x.sum(), [q, *bias.parameters()])) for x in results)
    # A weight's gradient sums up to 40,000 float32 terms, in any order.
    torch.testing.assert_close(flex, sdpa, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "heads", "options", "error", "message"),
    [
        (pe.ALiBi, 0, {}, ValueError, "num_heads .* got 0"),
        (pe.ALiBi, 8.0, {}, TypeError, "num_heads must be an int, got float"),
        (pe.RelativeBias, True, {}, TypeError, "num_heads must be an int, got bool"),
        (pe.RelativeBias, 2, {"num_buckets": 3}, ValueError, r"num_buckets must be in \[4, "),
        (pe.RelativeBias, 2, {"max_distance": 8}, ValueError, r"max_distance must be in \[9, "),
        (pe.RelativeBias, 2, {"bidirectional": 0}, TypeError, "bidirectional must be a bool"),
    ],
)
def test_bad_construction(kind, heads, options, error, message):
    with pytest.raises(error, match=message):
        kind(heads, **options)


def test_bad_lengths(bias):
    with pytest.raises(ValueError, match=r"q_len .* got -1"):
        bias(-1, 2)
    with pytest.raises(TypeError, match="k_len must be an int, got Tensor"):
        bias(2, torch.ones(2))


@pytest.mark.parametrize(
    ("offset", "error", "message"),
    [
        (0.5, TypeError, "offset must be an int, got float"),
        (2**63 - 1, ValueError, "offset must be in"),
        (torch.tensor(0.5), TypeError, "dtype of offset"),
        (torch.tensor([[1]]), ValueError, r"offset must have shape .* got \(1, 1\)"),
        (torch.tensor(1, device="meta"), ValueError, "offset must be on cpu"),
    ],
    ids=str,
)
def test_bad_offset(bias, offset, error, message):
    with pytest.raises(error, match=message):
        bias(2, 2, offset=offset)
    with pytest.raises(error, match=message):
        bias.score_mod(offset=offset)
