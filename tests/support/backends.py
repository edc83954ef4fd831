"""Puts each backend in place for a test: the real thing, or a simulation where there is no GPU."""

import contextlib
import importlib.util
import os
from unittest import mock

import pytest
import torch

import pe_kernels as pe
from pe_kernels import backends
from pe_kernels.backends import cpp, cuda, triton
from pe_kernels.core import private
from pe_kernels.ops import plans
from tests.support import arm, builds

GPU = torch.cuda.is_available()
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")

MAIN = ["reference", "cpp", "triton", "cuda"] + ["reference-gpu"] * GPU
VARIANTS = ["cpp-avx2", "cpp-baseline"] + ["cuda-backward", "cuda-scattered"] * (not GPU)


class HostCuda(cuda.Cuda):
    device_type = "cpu"

    def missing(self, index=None):
        return self.library.problem

    def stream(self, constants, index):
        return 0


class InterpretedTriton(triton.Triton):
    device_type = "cpu"
    ptx = False

    def missing(self, index=None):
        return None


def _cpp(variant, stack):
    if os.environ.get("PE_KERNELS_TEST_ARM"):
        return arm.EmulatedArm()
    stack.enter_context(mock.patch.dict(os.environ, {"PE_KERNELS_ISA": variant} if variant else {}))
    backend = cpp.Cpp(builds.sanitized_cpu() if SANITIZED else cpp.BACKEND.library.path)
    if variant and backend.instruction_set() != variant:
        pytest.skip(f"this processor lacks {variant}")
    return backend


def _cuda(variant, stack):
    if GPU:
        return cuda.BACKEND
    stack.enter_context(mock.patch.dict(os.environ, PE_HOST_ORDER=variant or "forward"))
    return HostCuda(builds.cuda_for_host(SANITIZED))


def _triton(variant, stack):
    if GPU:
        return triton.BACKEND
    if importlib.util.find_spec("triton") is None:
        builds.lacking("Triton is not installed")
    from tests.support import interpreter

    stack.enter_context(interpreter.adjusted())
    return InterpretedTriton()


STAND_INS = {
    "reference": lambda variant, stack: backends.get("reference"),
    "cpp": _cpp,
    "cuda": _cuda,
    "triton": _triton,
}


@contextlib.contextmanager
def activate(label, backend=None):
    """Force the backend of a label in MAIN or VARIANTS, and give the device for its tensors."""
    if label not in MAIN + VARIANTS:
        raise ValueError(f"label must be one of {MAIN + VARIANTS}, got {label!r}")
    name, _, variant = label.partition("-")
    with contextlib.ExitStack() as stack:
        backend = backend or STAND_INS[name](variant, stack)
        if problem := backend.missing():
            builds.lacking(problem)
        stack.enter_context(mock.patch.dict(backends.loaded, {name: backend}))
        stack.callback(plans.forget)
        plans.forget()
        stack.enter_context(pe.use_backend(name))
        on_gpu = backend.device_type == "cuda" or variant == "gpu"
        yield torch.device("cuda", 0) if on_gpu else torch.device("cpu")


def launching_on_meta():
    """Sends meta tensors to the backend, as if they had memory, to lay out calls of any size."""
    return mock.patch.multiple(private, ODD_KEYS=0, address=lambda x: 2**48 + x.data_ptr())


def current():
    return backends.state.choice


def is_simulated():
    return current() in ("triton", "cuda") and not GPU


def is_interpreted():
    return current() == "triton" and not GPU


def needs_room(device):
    if is_simulated():
        pytest.skip("too slow to simulate")
    if current() == "reference":
        pytest.skip("the reference's float32 temporaries would take over 40 GB")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if (torch.cuda.mem_get_info()[1] if device.type == "cuda" else memory) < 20e9:
        pytest.skip("needs 20 GB of memory")


def parameters(labels):
    on_gpu = ("triton", "cuda", "reference-gpu") if GPU else ()
    return [pytest.param(each, marks=[pytest.mark.gpu] * (each in on_gpu)) for each in labels]
