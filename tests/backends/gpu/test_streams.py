"""Streams, devices and threads."""

import pytest
import torch

import pe_kernels as pe
from tests.backends.gpu.common import (
    LONG,
    NEW_BASES,
    ROTARY,
    Model,
    evict_every_encoding,
    inputs,
    step,
)
from tests.support import backends, mock_cuda, processes
from tests.support.oracle import assert_rounded

pytestmark = pytest.mark.gpu


def test_work_goes_to_the_current_stream(device):
    model, (ids, positions) = Model().to(device), inputs(device)
    expected = step(model, model.embedding.weight, ids, positions)
    late = torch.zeros_like(positions)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step(model, model.embedding.weight, ids, late)  # a stream's first call waits for it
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
        from tests.backends.gpu.common import evict_every_encoding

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


@pytest.mark.parametrize("has_side_stream", [False, True])
def test_a_second_device(device, has_side_stream):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x = torch.randn(3, 64, device="cuda:1", requires_grad=True)
    pe.embed(torch.arange(3, device=device), x.to(device), ROTARY.build())  # the same, on the first
    torch.cuda.synchronize(1)
    with torch.cuda.stream(torch.cuda.Stream(1) if has_side_stream else None), torch.cuda.device(0):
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
    model, (ids, positions) = Model().to(device), inputs(device, LONG)
    learned, offset = pe.Learned(LONG + 5, 64).to(device), torch.tensor([0, 5], device=device)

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


@pytest.mark.parametrize("device", ["cuda", "triton", "reference-gpu"], indirect=True)
def test_an_encoding_may_be_evicted_while_a_stream_has_yet_to_read_it(device):
    x, side = torch.ones(3, 64, device=device), torch.cuda.Stream()
    rope = pe.Rotary(64, layout="half", base=next(NEW_BASES))
    expected = rope(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        rope(x)  # a stream's first call waits for it
        torch.cuda._sleep(500_000_000)
        y = rope(x)
    evict_every_encoding(device)
    junk = [torch.full((96,), -1, device=device) for _ in range(600)]
    torch.cuda.synchronize()
    assert torch.equal(y, expected) and junk[0][0] == -1


@pytest.mark.skipif(not backends.MOCK, reason="only the mock counts the host's waits")
@pytest.mark.parametrize("device", ["cuda", "triton", "reference-gpu"], indirect=True)
def test_no_eviction_waits_for_the_device_and_memory_stays_bounded(device):
    evict_every_encoding(device)
    waits, memory = mock_cuda.controls().device_waits, torch.cuda.memory_allocated()
    evict_every_encoding(device)
    assert mock_cuda.controls().device_waits == waits and torch.cuda.memory_allocated() <= memory
    torch.cuda.synchronize()
    assert mock_cuda.controls().device_waits == waits + 1


@pytest.mark.parametrize("backend", ["cuda", "triton", "reference"])
def test_work_on_the_second_device_makes_no_context_on_the_first(backend):
    """Each would take hundreds of megabytes, in each process of a job."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    code = """
        import torch, pe_kernels as pe

        torch.cuda.set_device(1)
        x = torch.randn(3, 64).cuda().requires_grad_()
        y = pe.embed(torch.arange(3).cuda(), x, pe.Rotary(64, layout="half"))
        torch.testing.assert_close(torch.autograd.grad(y, x, y)[0], x)
        assert [torch._C._cuda_hasPrimaryContext(n) for n in range(2)] == [False, True]
    """
    processes.script(code, PE_KERNELS_BACKEND=backend)
