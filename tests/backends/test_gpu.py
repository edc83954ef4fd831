"""What only real hardware can show."""

import functools
import gc

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import pe_kernels as pe
from pe_kernels.ops.common import constants
from tests.support import backends, processes
from tests.support.oracle import Part, Recipe, assert_rounded, assert_same_bits

pytestmark = pytest.mark.gpu
ROTARY = Recipe("rotary", 64, (Part(64, "half"),))


@pytest.fixture(params=["cuda", "triton"])
def device(request):
    with backends.activate(request.param) as device:
        yield device


class Model(torch.nn.Module):
    def __init__(self, base=10000.0):
        super().__init__()
        self.embedding = pe.Embedding(50, 64, pe.Sinusoidal(64, base=base), scale=8.0)
        self.rope = pe.Rotary(64, layout="half", base=base)

    def forward(self, ids, positions):
        x = self.embedding(ids, positions=positions)
        q, k = self.rope(x, x * 2, positions=positions)
        return q + k


def step(model, weight, ids, positions):
    y = model(ids, positions)
    return y.detach(), torch.autograd.grad(y, weight, y.detach())[0]


def evict_every_encoding(device):
    """From the caches of their constants, in C++ and in Python."""
    constants.cached.cache_clear()
    for base in torch.rand(300, dtype=torch.float64).tolist():
        pe.Sinusoidal(2, base=1 + base)(torch.ones(1, 2, device=device))


def inputs(device, length=300):
    ids = torch.randint(50, (2, length), device=device)
    return ids, torch.randint(2**30, (length,), device=device)


def test_a_graph_replays_at_new_positions_after_every_cache_is_dropped(device):
    model, (ids, positions) = Model().to(device), inputs(device)
    weight, graph, side = model.embedding.weight, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(model, weight, ids, positions)
    with torch.cuda.graph(graph, stream=side):
        results = step(model, weight, ids, positions)
    evict_every_encoding(device)
    gc.collect()
    torch.cuda.synchronize()
    junk = [torch.full((n * 128,), -1, device=device) for n in range(1, 5) for _ in range(200)]
    for old, new in zip((ids, positions), inputs(device), strict=True):
        old.copy_(new)
    graph.replay()
    for actual, expected in zip(results, step(model, weight, ids, positions), strict=True):
        assert_same_bits(actual, expected)
    assert all((each == -1).all() for each in junk[::50])


@pytest.mark.parametrize("normed", [False, True])
def test_a_graph_turns_in_place_at_a_tensor_offset(device, normed):
    rope, offset = pe.Rotary(32, layout="half", start=0), torch.tensor(0, device=device)
    turn = functools.partial(pe.norm_rotate, encoding=rope) if normed else rope
    q, k, cache = torch.randn(3, 4, 1, 64, device=device)
    graph = torch.cuda.CUDAGraph()
    turn(q, k, offset=offset, out=(q, cache))
    with torch.cuda.graph(graph):
        turn(q, k, offset=offset, out=(q, cache))
    for position in (5, 2**30):
        expected = turn(q, k, offset=position)
        offset.fill_(position)
        graph.replay()
        assert torch.equal(q, expected[0]) and torch.equal(cache, expected[1])


def test_capturing_before_any_call_is_refused(device):
    x, rope = torch.ones(2, 64, device=device), pe.Rotary(64, layout="half", base=12345.0)
    evict_every_encoding(device)
    with (
        pytest.raises(RuntimeError, match="called once before"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        rope(x + 1)
    assert rope(x).isfinite().all()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_from_the_first_call(device, mode):
    torch.compiler.reset()
    evict_every_encoding(device)
    model = Model(base=777.0).to(device)
    compiled, weight = torch.compile(model, mode=mode, fullgraph=True), model.embedding.weight
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        arguments = inputs(device)
        results = [each.clone() for each in step(compiled, weight, *arguments)]
        for actual, expected in zip(results, step(model, weight, *arguments), strict=True):
            assert_same_bits(actual, expected)


def test_work_goes_to_the_current_stream(device):
    model, (ids, positions) = Model().to(device), inputs(device)
    expected = step(model, model.embedding.weight, ids, positions)
    late = torch.zeros_like(positions)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(positions)
        results = step(model, model.embedding.weight, ids, late)
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("backend", ["cuda", "triton", "reference"])
def test_no_stream_is_used_after_its_call(backend):
    """A stream that was destroyed would crash whatever touched it."""
    code = """
        import ctypes, torch, pe_kernels as pe
        from tests.backends.test_gpu import evict_every_encoding

        x, rope = torch.ones(4, 64, device="cuda"), pe.Rotary(64, layout="half")
        expected, driver, handle = rope(x), ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
        torch.cuda.synchronize()
        assert driver.cuStreamCreate(ctypes.byref(handle), 1) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            y = rope(x)
        assert driver.cuStreamSynchronize(handle) == driver.cuStreamDestroy_v2(handle) == 0
        evict_every_encoding(x.device)
        assert torch.equal(y, expected) and torch.equal(rope(x), expected)
    """
    processes.script(code, PE_KERNELS_BACKEND=backend)


def test_a_second_device_and_a_side_stream(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(3, 64, device="cuda:1", requires_grad=True)
    torch.cuda.synchronize(1)
    with torch.cuda.stream(torch.cuda.Stream(1)), torch.cuda.device(0):
        y = pe.embed(torch.arange(3, device="cuda:1"), x, ROTARY.build())
        (grad,) = torch.autograd.grad(y, x, y)
        assert torch.cuda.current_device() == 0
    torch.cuda.synchronize(1)
    assert y.device == grad.device == x.device
    expected = ROTARY.apply(x.detach().cpu().double(), torch.arange(3)[:, None], torch.tensor(0))
    assert_rounded(y, *expected)
    torch.testing.assert_close(grad, x)


def test_a_first_call_after_the_main_thread_has_returned(device):
    code = """
        import threading, torch, pe_kernels as pe

        def serve():
            threading.main_thread().join()
            print(pe.Sinusoidal(2)(x).tolist())

        x = torch.zeros(1, 2, device="cuda")
        threading.Thread(target=serve).start()
    """
    assert "[[0.0, 1.0]]" in processes.script(code, PE_KERNELS_BACKEND=backends.current()).stdout


def test_no_host_synchronisation(device):
    model, (ids, positions) = Model().to(device), inputs(device, 5000)
    learned, offset = pe.Learned(5005, 64).to(device), torch.tensor([0, 5], device=device)

    def run():
        learned(model(ids, positions), offset=offset).sum().backward()
        y = pe.embed(ids, model.embedding.weight, None, padding_idx=0, sparse=True, dropout=0.1)
        torch.autograd.grad(y.sum(), model.embedding.weight)

    run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learned.weight.grad[5].tolist() == [4.0] * 64


def test_a_forward_call_is_one_launch_and_allocates_only_its_outputs(device):
    q, k = (torch.randn(2, 4096, heads, 64, device=device).transpose(1, 2) for heads in (8, 2))
    embedding, (ids, _) = Model().embedding.to(device), inputs(device, 4096)
    rope, offset = ROTARY.build(), torch.tensor([3, 4], device=device)
    for call in (lambda: rope(q, k, offset=offset, seq_dim=2), lambda: [embedding(ids)]):
        call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            size = sum(y.nbytes for y in call())
            torch.cuda.synchronize()
        assert sum(event.device_type.name == "CUDA" for event in profiler.events()) == 1
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before == size


def captured(run):
    """A graph of `run`, after one call on the same stream, and the graph's results."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    with torch.cuda.graph(graph, stream=side):
        return graph, run()


def test_a_graph_reads_the_learned_frequencies_at_each_replay(device):
    q = torch.randn(2, 512, 8, 64, device=device, requires_grad=True)
    rope = pe.LearnedRotary(torch.rand(4, 32, device=device), layout="half", seq_dim=1)

    def run():
        y = rope(q)
        return [y.detach(), *torch.autograd.grad(y, [q, rope.frequencies], q.detach())]

    graph, results = captured(run)
    rope.frequencies.detach().mul_(0.5)
    graph.replay()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        expected = run()
        torch.cuda.synchronize()
    # Forward is one launch and backward two, each after the conversion of the frequencies.
    assert sum(event.device_type.name == "CUDA" for event in profiler.events()) == 5
    assert all(map(torch.equal, results, expected))


@pytest.mark.parametrize("across_heads", [False, True])
def test_norm_rotate_is_one_launch_forward_and_two_backward_and_replays(device, across_heads):
    q, k = (torch.randn(2, 512, heads, 64, device=device).requires_grad_() for heads in (8, 2))
    weights = [torch.randn(64, device=device, requires_grad=True) for _ in range(2)]
    rope, offset = ROTARY.build(), torch.tensor(3, device=device)

    def run():
        options = {"across_heads": across_heads, "offset": offset, "seq_dim": 1}
        outputs = pe.norm_rotate(q, k, rope, *weights, **options)
        grads = [y.detach() for y in outputs]
        return [*grads, *torch.autograd.grad(outputs, [q, k, *weights], grads)]

    graph, results = captured(run)
    offset += 2**30
    graph.replay()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        expected = run()
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profiler.events()) == 3
    list(map(assert_same_bits, results, expected))


def test_dropout_replays_with_new_masks_and_its_backward_is_four_launches(device):
    weight = torch.ones(600, 64, device=device, requires_grad=True)
    ids = torch.randperm(600, device=device)

    def run():
        y = pe.embed(ids, weight, None, dropout=0.5)
        return y.detach(), torch.autograd.grad(y, weight, y.detach())[0]

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    with torch.cuda.graph(graph, stream=side):
        y, grad = run()
    seen = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(grad[ids], y.square())
        seen.append(y.clone())
    assert not torch.equal(*seen)
    y = pe.embed(ids, weight, None, dropout=0.5)
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        torch.autograd.grad(y, weight, y.detach())
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profiler.events()) == 4


def test_the_hardware_sine_keeps_the_contract_at_every_phase(device):
    """With a step of 2**-32 turns, 2**32 positions visit every angle that a kernel can form."""
    frequency, count = 2 * torch.pi / 2**32, 2**26
    rope = pe.Rotary(2, layout="half", frequencies=[frequency])
    x, worst = torch.tensor([1.0, 0], device=device).expand(count, 2), 0.0
    for start in range(-(2**31), 2**31, count):
        angles = torch.arange(start, start + count, device=device).double() * frequency
        error = rope(x, offset=start) - torch.stack((angles.cos(), angles.sin()), -1)
        worst = max(worst, error.abs().max().item())
    print(f"largest error {worst:.3g}")
    # What is left of 1e-6 covers a frequency's rounding to float64, at 2**31, and a fraction.
    assert worst < 7e-7


BAD_ROWS = {
    "id": "pe.embed(torch.tensor([0, 2**40]).cuda(), weight, pe.Sinusoidal(64))",
    "rotated id": "pe.embed(torch.tensor([-1, 0]).cuda(), weight, pe.Rotary(64, layout='half'))",
    "position": "pe.Learned(2, 64).cuda()(weight, offset=2**40)",
    "summed id": "torch.ops.pe_kernels.sum_rows(weight, torch.arange(4).cuda(), 3, weight.dtype)",
}


@pytest.mark.parametrize("name", BAD_ROWS)
def test_a_bad_row_is_a_device_side_assert(device, name):
    code = (
        f"import torch, pe_kernels as pe; weight = torch.ones(4, 64).cuda(); {BAD_ROWS[name]}.cpu()"
    )
    result = processes.script(code, check=False, PE_KERNELS_BACKEND=backends.current())
    assert "must be rows of the" in result.stdout + result.stderr
    assert "device-side assert" in result.stderr and "illegal" not in result.stderr
