"""Which backend serves a CUDA tensor, eagerly, in a graph and on autograd's threads."""

import re

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

import pe_kernels as pe
from tests.backends.gpu.common import ROTARY, Model, inputs
from tests.support import ops, processes

pytestmark = pytest.mark.gpu


def cpp_ops(run):
    """Those that `run` calls, on any thread."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        run()
    names = [each.name.removeprefix("pe_kernels::") for each in profiler.events()]
    return sorted(x for x in names if x.startswith(("_rope", "_embed", "_triton")))


def test_cuda_then_triton_then_the_reference():
    code = """
        import os, warnings, torch, pe_kernels as pe

        def show():
            for name in ("_cuda_problem", "_triton_problem", "kernels_for"):
                getattr(pe.core.backends, name).cache_clear()
            assert pe.Sinusoidal(2)(x).tolist() == [[0, 1]]
            print(pe.backend_for(x))

        x = torch.zeros(1, 2, device="cuda")
        show()
        pe.core.libraries.cuda().problem = "it was not built"
        show()
        os.environ["TRITON_INTERPRET"] = "1"
        show()
    """
    result = processes.script(code)
    assert result.stdout.split() == ["cuda", "triton", "reference"]
    assert "cuda: it was not built; triton: TRITON_INTERPRET is set" in result.stderr


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_backward_and_a_compiled_graph_keep_to_the_backend_of_forward(compiler):
    torch.compiler.reset()
    model, arguments = Model().cuda(), inputs("cuda")
    call = torch.compile(model, backend=compiler, fullgraph=True) if compiler else model
    for name, prefix in (("triton", "_triton_"), ("cuda", "_"), ("triton", "_triton_")):

        def run(name=name):
            with pe.use_backend(name):
                y = call(*arguments)
            y.backward(y.detach())  # on a thread of autograd's

        run()
        assert cpp_ops(run) == [prefix + x for x in ("embed", "embed_backward", "rope", "rope")]


@pytest.mark.parametrize("name", ["reference", "triton"])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_checkpoint_is_recomputed_on_the_backend_that_was_asked_for(
    name, is_reentrant, is_compiled
):
    def layer(x):
        return pe.norm_rotate(x, None, rope).sin()

    torch.compiler.reset()
    x, rope = torch.ones(3, 64, device="cuda", requires_grad=True), ROTARY.build()
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer

    def run():
        with pe.use_backend(name):
            checkpoint(call, x, use_reentrant=is_reentrant).sum().backward()

    run()
    on_triton = ["_triton_rope", "_triton_rope", "_triton_rope_backward"]
    assert cpp_ops(run) == (on_triton if name == "triton" else [])
    assert torch.autograd.is_multithreading_enabled()


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_dynamo_leaves_the_launcher_alone_under_a_frame_that_it_has_skipped(device):
    x, rope = torch.ones(5, 64, device=device), ROTARY.build()
    op, values = (
        torch.ops.pe_kernels._triton_rope.op,
        ops.bind(ops.rope_args(x, rope._spec), "_")[1],
    )
    skipped = torch.compiler.disable(lambda: op(*values), recursive=False)
    torch.compiler.reset()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # on which the op asks about a capture too
        expected = rope(x)
        counters.clear()
        y, _ = torch.compile(lambda: skipped(), backend="eager")()
        assert torch.equal(y, expected) and counters["frames"]["total"] <= 2  # of the lambda


def test_the_demo_follows_the_cpus_losses():
    pytest.importorskip("tqdm")

    def losses(device):
        options = ["--device", device, "--steps", 4, "--batch", 2, "--dropout", 0]
        output = processes.python("examples/train.py", *options).stdout
        found = re.findall(r"^  steps \S+ +(\S+) +(\S+)$", output, re.MULTILINE)
        return output.splitlines()[0], torch.tensor([list(map(float, row)) for row in found])

    (backend, found), (_, expected) = losses("cuda"), losses("cpu")
    assert backend == "backend: cuda" and len(found) == 4 and found[-1, 0] < found[0, 0]
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4)  # four places are printed
