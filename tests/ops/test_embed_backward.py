"""The gradient of a lookup: sorting ids on a GPU, what it allocates, and its sparse form."""

import ctypes

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import pe_kernels as pe
from pe_kernels.core import libraries, private
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from tests.support import backends, masks, ops, oracle, watching
from tests.support.oracle import Part, Recipe, assert_rounded, assert_same_bits

ROTARY = Recipe("rotary", 16, (Part(16, "half"),))
GPU_BACKENDS = ["triton", *(each for each in backends.MAIN + backends.VARIANTS if "cuda" in each)]


@pytest.fixture(params=backends.parameters(GPU_BACKENDS))
def gpu(request):
    with backends.activate(request.param) as device:
        yield device


def skewed(count, rows):
    """Half of them are one id."""
    return torch.where(torch.rand(count) < 0.5, rows // 2, torch.randint(rows, (count,)))


def sort_ids(ids, rows):
    """Calls the first three of the backend's `GpuFunctions`, each with a `SortIds`."""
    if backends.current() == "triton":
        backend = backends.library_backend(libraries.cpu.functions.pe_triton_backend)
    else:
        backend = backends.library_backend(backends.cuda_library().pe_cuda_backend)
    gpu = (ctypes.c_void_p * 8).from_address(backend)[7]  # after the name and the six kernels
    functions = (ctypes.c_void_p * 3).from_address(gpu)
    count = len(ids)
    tile = max(256, 1 << ((count - 1) // 16).bit_length())
    tiles = -(-count // tile)
    found = [ids.new_empty(n, dtype=torch.int64) for n in (count, count, rows + 1, tile * tiles)]

    narrowed = torch.empty_like(ids, dtype=torch.int32)

    def launch(function, ids):
        fields = [{torch.int32: 5, torch.int64: 6}[ids.dtype], rows, count, tile, tiles]
        call = (ctypes.c_int64 * 11)(*fields, *(x.data_ptr() for x in (ids, *found, narrowed)))
        kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(function)
        assert kernel(call, None) == 0

    if count <= 65536:
        launch(functions[0], ids)
        return found[:3]
    if ids.dtype == torch.int64:
        launch(functions[1], ids)
    in_order, order = (narrowed if ids.dtype == torch.int64 else ids).sort(stable=True)
    launch(functions[2], in_order)
    return found[0], order, found[2]


@pytest.mark.parametrize("count", [1, 256, 257, 700, 4097, 20000, 65536, 65537])
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
def test_sorting_is_stable(gpu, count, dtype):
    if backends.is_interpreted() and 700 < count <= 65536 and (count, dtype) != (4097, torch.int64):
        pytest.skip("too slow to interpret")
    rows, ids = 300, skewed(count, 300)
    ids[1:count:97], ids[2:count:89] = -(2**31), 2**31 - 1 if dtype == torch.int32 else 2**32 + 1
    sorted_ids, found_order, starts = sort_ids(ids.to(gpu, dtype), rows)
    expected, order = ids.clamp(-1, rows).sort(stable=True)
    assert torch.equal(sorted_ids.cpu().clamp(-1, rows), expected)
    assert torch.equal(found_order.cpu(), order)
    assert starts.tolist() == [int((ids < row).sum()) for row in range(rows + 1)]


@pytest.mark.parametrize(("count", "width"), [(700, 6), (3000, 136), (70000, 4)])
def test_a_skewed_batch(gpu, count, width):
    if backends.is_interpreted() and count > 700:
        pytest.skip("too slow to interpret")
    ids, grad = skewed(count, 9), torch.randint(-8, 9, (count, width)).float()  # sums are exact
    expected = torch.zeros(11, width).index_add(0, ids, grad) * 0.5
    found = ops.call(EmbedBackwardArgs(ids.to(gpu), grad.to(gpu), scale=0.5, num_rows=11))
    assert torch.equal(found.cpu(), expected)


@pytest.mark.parametrize(
    "encoding", [pe.Sinusoidal(16), ROTARY.build()], ids=["sinusoid", "rotary"]
)
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_backward_calls_no_torch_op_but_allocation_and_copies_no_gradient(
    device, encoding, dropout
):
    if backends.current() == "reference" or backends.is_interpreted():
        pytest.skip("the reference is made of torch's ops, and this is too slow to interpret")
    ids, weight = torch.randint(9, (4, 512), device=device), torch.randn(9, 16, device=device)
    grad = torch.randn(512, 4, 16, device=device).transpose(0, 1)
    y = pe.embed(ids, weight.requires_grad_(), encoding, dropout=dropout)
    first = torch.autograd.grad(y, weight, grad, retain_graph=True)
    with profile(
        activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True
    ) as seen:
        second = torch.autograd.grad(y, weight, grad)
    assert_same_bits(*first, *second)
    events = [event for event in seen.events() if event.name.startswith("aten::")]
    assert {each.name for each in events} <= {
        "aten::empty",
        "aten::new_empty",
        "aten::empty_strided",
    }
    assert 0 < max(watching.allocations(seen)) <= grad.nbytes / 8


def test_a_rotated_gradient_is_rounded_only_once(device):
    ids, grad = torch.zeros(64, dtype=torch.int64, device=device), torch.randn(64, 16).bfloat16()
    weight = torch.zeros(1, 16, device=device, dtype=grad.dtype, requires_grad=True)
    seed = masks.next_seed(device)
    pe.embed(ids, weight, ROTARY.build(), dropout=0.1).backward(grad.to(device))
    positions, offset = oracle.counting(64)
    masked = grad.double() * masks.factors(seed, grad.shape, 0.1)
    turned, size = ROTARY.apply(masked, -positions, offset)
    assert_rounded(weight.grad[0], turned.sum(0), size.sum(0))


@pytest.fixture(params=["counted", "uncounted"])
def counting_or_not(request, monkeypatch):
    """The second is the way of a GPU, whose host never learns how many ids are distinct."""
    if request.param == "uncounted":
        monkeypatch.setattr(private, "is_free_to_read", lambda x: False)


@pytest.mark.parametrize("padding_idx", [None, 0, 3, 5])
def test_a_sparse_gradient_holds_each_sum_whole(device, counting_or_not, padding_idx):
    """A thousand bfloat16 gradients near 1, added one by one, would stop at 512."""
    count = 40 if backends.is_interpreted() else 1000
    ids = torch.tensor([3] * count + [7, 0, 7], device=device)
    grad, results = (1 + torch.randn(len(ids), 8, device=device) / 8).bfloat16(), []
    for sparse in (False, True):
        weight = torch.zeros(9, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
        weight.grad = torch.ones_like(weight)
        y = pe.embed(ids, weight, None, scale=2.0, padding_idx=padding_idx, sparse=sparse)
        (own,) = torch.autograd.grad(y, weight, grad, retain_graph=True)
        y.backward(grad)
        results.append(weight.grad)
    assert not results[1].is_sparse and torch.equal(*results)
    rows = own._indices()[0][own._values().any(1)].tolist()
    assert rows == [each for each in (0, 3, 7) if each != padding_idx]
    if padding_idx != 3:
        assert_close(results[1][3].float(), 1 + 2 * grad[:count].float().sum(0), rtol=2**-7, atol=0)


@pytest.mark.parametrize("ids", [[], [2, 2]], ids=["none", "only padding"])
def test_a_sparse_gradient_of_nothing(device, counting_or_not, ids):
    weight, ids = torch.ones(3, 8, device=device, requires_grad=True), torch.tensor(ids).long()
    pe.embed(ids.to(device), weight, None, padding_idx=2, sparse=True).sum().backward()
    assert weight.grad.is_sparse and not weight.grad.to_dense().any()


def test_a_compiled_sparse_gradient_accumulates_into_a_dense_one():
    torch.compiler.reset()
    embedding, ids = (
        pe.Embedding(9, 8, None, sparse=True, padding_idx=1),
        torch.tensor([4, 1, 4, 0]),
    )
    embedding.weight.grad, compiled = torch.zeros(9, 8), torch.compile(embedding, fullgraph=True)
    for _ in range(2):
        compiled(ids).sum().backward()
    assert embedding.weight.grad[:, 0].tolist() == [2, 0, 0, 0, 4, 0, 0, 0, 0]


@pytest.mark.parametrize("way", ["ensemble", "sparse under grad", "sparse with trained positions"])
def test_the_formula_sums_in_float32_too(way):
    """In bfloat16, a sum of ones stops at 256."""
    ids, weight = torch.zeros(1, 2000).long(), torch.zeros(3, 8).bfloat16().requires_grad_()

    def loss(weight, **options):
        return pe.embed(ids, weight, pe.Sinusoidal(8), **options).float().sum()

    if way == "ensemble":
        (grad,) = torch.autograd.grad(torch.vmap(loss)(weight[None]).sum(), weight)
    elif way == "sparse under grad":
        grad = torch.func.grad(loss)(weight, sparse=True)
    else:
        positions = torch.zeros(2000, requires_grad=True)
        (grad,) = torch.autograd.grad(loss(weight, sparse=True, positions=positions), weight)
    assert grad.to_dense().tolist() == [[2000] * 8, [0] * 8, [0] * 8]


@pytest.mark.parametrize("scale", [float("inf"), float("nan")])
def test_a_scale_that_is_not_finite_leaves_unused_rows_zero(device, scale):
    ids = torch.tensor([0, 1], device=device)
    weight = torch.ones(3, 2, device=device, requires_grad=True)
    ours = pe.embed(ids, weight, None, scale=scale, padding_idx=1)
    usual = torch.nn.functional.embedding(ids, weight, padding_idx=1) * scale
    found, expected = (torch.autograd.grad(y.sum(), weight) for y in (ours, usual))
    assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
