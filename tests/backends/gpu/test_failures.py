"""Device-side asserts, exhaustion and interrupts: each arrives as what it is."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pe_kernels as pe
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from tests.backends.gpu.common import ROTARY
from tests.support import backends, ops, processes

pytestmark = pytest.mark.gpu

BAD_ROWS = {
    "a term": "pe.embed_sum(weight, (weight, torch.arange(1, 5).cuda()))",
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


def test_after_a_device_side_assert_a_cpp_op_reports_it_and_not_a_lack_of_memory(device):
    code = """
        import contextlib, torch, pe_kernels as pe

        def run(x, positions):
            return pe.Sinusoidal(64)(x, positions=positions)

        x = torch.ones(4, 64).cuda()
        compiled = torch.compile(run, backend="aot_eager", dynamic=False)
        calls = [(x[:1].expand(2**13, 64), None), (x, torch.arange(4, dtype=torch.int16).cuda())]
        for arguments in calls:
            compiled(*arguments)
        torch.cuda.empty_cache()
        with contextlib.suppress(RuntimeError):
            pe.embed(torch.tensor([9]).cuda(), x, None).cpu()
        for function in (run, compiled):
            for arguments in calls:  # one fails to allocate, and one to copy
                try:
                    function(*arguments)
                except RuntimeError as error:
                    print("raised:", repr(str(error)), flush=True)
    """
    output = processes.script(code, check=False, PE_KERNELS_BACKEND=backends.current()).stdout
    errors = [line for line in output.splitlines() if line.startswith("raised:")]
    assert len(errors) == 4 and all("device-side assert" in each for each in errors), errors
    assert "out of memory" not in output


@pytest.fixture
def leave_room():
    def leave(size):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)

    yield leave
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_a_result_that_does_not_fit(device, leave_room):
    x, sinusoid = torch.ones(1, 64, device=device), pe.Sinusoidal(64)
    torch.compiler.reset()
    compiled = torch.compile(sinusoid, backend="aot_eager", fullgraph=True)
    leave_room(32 << 20)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        sinusoid(x.expand(2**22, 64))
    with pytest.raises(RuntimeError, match="CUDA out of memory"):
        compiled(x.expand(2**22, 64))
    assert sinusoid(x)[0, :2].tolist() == [1, 2]


def test_memory_that_runs_out_while_torch_sorts_the_ids(device, leave_room):
    count = 2**23
    ids = torch.zeros(count, dtype=torch.int32, device=device)
    grad = torch.ones(1, 8, device=device).expand(count, 8)
    leave_room(8 * count + (24 << 20))  # for our sorted ids, and not for torch's
    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*could not sort"):
        ops.call(EmbedBackwardArgs(ids, grad, num_rows=3))


@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "error", [KeyboardInterrupt(), SystemExit(3), OSError("no space left")], ids=repr
)
def test_an_exception_in_tritons_launch_reaches_the_caller(device, monkeypatch, error, is_compiled):
    def fail(*_):
        raise error

    torch.compiler.reset()
    x, rope = torch.ones(2, 64, device=device), ROTARY.build()
    call = torch.compile(rope, backend="aot_eager", fullgraph=True) if is_compiled else rope
    expected = call(x)
    with monkeypatch.context() as patch:
        patch.setattr("pe_kernels.ops.triton_backend.encode", fail)
        with pytest.raises(RuntimeError if type(error) is OSError else type(error)) as raised:
            call(x)
    assert raised.value is error or "OSError'>: no space left" in str(raised.value)
    assert torch.equal(call(x), expected)


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_the_exit_of_another_thread_does_not_end_the_main_one(device, monkeypatch):
    def work():
        with pe.use_backend("triton"):
            ROTARY.build()(torch.ones(2, 64, device=device))

    monkeypatch.setattr("pe_kernels.ops.triton_backend.encode", lambda *_: sys.exit(7))
    with ThreadPoolExecutor(1) as pool:
        assert "SystemExit" in str(pool.submit(work).exception())
    time.sleep(0.01)  # by which time the main thread has run whatever was pending
