"""Capture and replay."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pe_kernels as pe
from tests.backends.gpu.common import (
    LONG,
    NEW_BASES,
    ROTARY,
    Model,
    captured,
    evict_every_encoding,
    inputs,
    step,
)
from tests.support import backends
from tests.support.oracle import assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("device", ["cuda", "triton", "reference-gpu"], indirect=True)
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


@pytest.mark.parametrize("device", ["cuda", "triton", "reference-gpu"], indirect=True)
def test_capturing_before_any_call_is_refused(device):
    x, rope = torch.ones(2, 64, device=device), pe.Rotary(64, layout="half", base=next(NEW_BASES))
    with (
        pytest.raises(RuntimeError, match="called once before"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        rope(x + 1)
    assert rope(x).isfinite().all()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_from_the_first_call(device, mode):
    torch.compiler.reset()
    model = Model(base=next(NEW_BASES)).to(device)
    compiled, weight = torch.compile(model, mode=mode, fullgraph=True), model.embedding.weight
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        arguments = inputs(device)
        results = [each.clone() for each in step(compiled, weight, *arguments)]
        for actual, expected in zip(results, step(model, weight, *arguments), strict=True):
            assert_same_bits(actual, expected)


def test_a_graph_reads_the_learned_frequencies_at_each_replay(device):
    q = torch.randn(2, LONG // 8, 8, 64, device=device, requires_grad=True)
    rope = pe.LearnedRotary(torch.rand(4, 32, device=device), layout="half", seq_dim=1)

    def run():
        y = rope(q)
        return [y.detach(), *torch.autograd.grad(y, [q, rope.frequencies], q.detach())]

    graph, results = captured(run)
    rope.frequencies.detach().mul_(0.5)
    graph.replay()
    assert all(map(torch.equal, results, run()))


@pytest.mark.parametrize("across_heads", [False, True])
def test_norm_rotate_replays_with_its_gradients(device, across_heads):
    q, k = (torch.randn(2, LONG // 8, n, 64, device=device).requires_grad_() for n in (8, 2))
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
    list(map(assert_same_bits, results, run()))


def test_dropout_replays_with_new_masks(device):
    weight = torch.ones(LONG, 64, device=device, requires_grad=True)
    ids = torch.randperm(LONG, device=device)

    def run():
        y = pe.embed(ids, weight, None, dropout=0.5)
        return y.detach(), torch.autograd.grad(y, weight, y.detach())[0]

    graph, (y, grad) = captured(run)
    seen = []
    for _ in range(2):
        graph.replay()
        assert torch.equal(grad[ids], y.square())
        seen.append(y.clone())
    assert not torch.equal(*seen)


def on_another_thread_during_a_capture(run, stream, mode):
    def elsewhere(name):
        with pe.use_backend(name), torch.cuda.stream(stream):
            return run()

    x, graph = torch.zeros(2, device="cuda"), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph, capture_error_mode=mode):
        y = x + 1
        result = pool.submit(elsewhere, backends.current()).result()
    graph.replay()
    torch.cuda.synchronize()
    assert y.tolist() == [1, 1]
    return result


@pytest.mark.parametrize("device", ["cuda", "triton", "reference-gpu"], indirect=True)
def test_evicting_an_encoding_leaves_the_capture_of_another_thread_whole(device):
    x, new = torch.zeros(1, 2, device=device), pe.Sinusoidal(2, base=next(NEW_BASES))
    evict_every_encoding(device)  # so the caches are full
    y = on_another_thread_during_a_capture(lambda: new(x), torch.cuda.Stream(), "thread_local")
    assert y.tolist() == [[0, 1]]


def test_a_first_call_that_allocates_no_result_leaves_even_a_global_capture_whole(device):
    x, rope = torch.ones(3, 64, device=device), pe.Rotary(64, layout="half", base=next(NEW_BASES))
    expected = rope(rope(x))
    rope(x, out=x)
    evict_every_encoding(device)  # so that no other stream keeps memory
    on_another_thread_during_a_capture(lambda: rope(x, out=x), torch.cuda.Stream(), "global")
    assert torch.equal(x, expected)


@pytest.mark.parametrize("device", ["cuda", "triton", "reference-gpu"], indirect=True)
def test_a_graph_may_be_captured_while_the_stream_of_the_first_call_is_busy(device):
    x, rope = torch.ones(3, 64, device=device), pe.Rotary(64, layout="half", base=next(NEW_BASES))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        expected = rope(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()  # torch.cuda.graph would wait for the device
        y = rope(x)
        graph.capture_end()
        graph.replay()
        found = y.cpu()
    torch.cuda.synchronize()
    assert torch.equal(found, expected.cpu())
