"""Puts each backend in place for a test: the real thing, or a simulation where there is no GPU."""

import contextlib
import ctypes
import importlib.util
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import pe_kernels as pe
from pe_kernels.core import backends, libraries
from tests.support import arm, builds, mock_cuda

GPU = torch.cuda.is_available()  # a real one, or the mock
MOCK = mock_cuda.MODE is not None
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")

MAIN = ["reference", "cpp", "triton", "cuda"] + ["reference-gpu"] * GPU
VARIANTS = ["cpp-avx2", "cpp-baseline"] + ["cuda-backward", "cuda-scattered"] * (not GPU)


_on_the_cpu = [None]  # the kernels behind the C++ ops on CPU tensors; None is the default


def library_backend(function, *arguments):
    """The address of the `Backend` that a function of a library returns."""
    function.restype = ctypes.c_void_p
    return function(*arguments)


@contextlib.contextmanager
def behind_the_cpu_ops(backend):
    install = libraries.cpu.functions.pe_set_cpu_backend
    _on_the_cpu.append(backend)
    install(ctypes.c_void_p(backend))
    try:
        yield
    finally:
        _on_the_cpu.pop()
        install(ctypes.c_void_p(_on_the_cpu[-1]))


@contextlib.contextmanager
def simulated(name):
    """Has a GPU backend serve tensors on the CPU."""
    missing = backends.missing
    with (
        mock.patch.dict(backends.DEVICE_TYPES, {name: "cpu"}),
        mock.patch.object(
            backends, "missing", lambda each, *gpu: None if each == name else missing(each, *gpu)
        ),
    ):
        backends.kernels_for.cache_clear()
        try:
            yield
        finally:
            backends.kernels_for.cache_clear()


def cuda_library():
    """The one whose kernels the label `cuda` runs."""
    return libraries.cuda().functions if GPU else ctypes.CDLL(builds.cuda_for_host(SANITIZED))


@contextlib.contextmanager
def cuda_on_the_host(library):
    backend = library_backend(library.pe_cuda_backend)
    with simulated("cuda"), behind_the_cpu_ops(backend), pe.use_backend("cuda"):
        yield


def forget_plans():
    """Those of Triton's launches, which outlive a change to how they are tiled or loaded."""
    module = sys.modules.get("pe_kernels.ops.triton_backend")
    for each in vars(module).values() if module else ():
        if isinstance(each, module.Launcher):
            each.cache.cache_clear()


@contextlib.contextmanager
def triton_on_the_host(**replaced):
    """With some names of the launcher's module replaced."""
    backend = library_backend(libraries.cpu.functions.pe_triton_backend)
    with (
        simulated("triton"),
        behind_the_cpu_ops(backend),
        pe.use_backend("triton"),
        mock.patch.multiple("pe_kernels.ops.common.triton.launch", **replaced),
    ):
        forget_plans()
        yield


def _cpp(variant, stack):
    if os.environ.get("PE_KERNELS_TEST_ARM"):
        stack.enter_context(behind_the_cpu_ops(library_backend(arm.proxy().pe_arm_backend)))
    elif variant and not libraries.cpu.problem:
        if variant == libraries.instruction_set():
            pytest.skip(f"the label cpp runs {variant} on this processor")
        backend = library_backend(libraries.cpu.functions.pe_cpu_backend, variant.encode())
        if ctypes.c_char_p.from_address(backend).value != variant.encode():  # its name
            pytest.skip(f"this processor lacks {variant}")
        stack.enter_context(behind_the_cpu_ops(backend))


def _cuda(variant, stack):
    if not GPU:
        if libraries.cpu.problem:
            builds.lacking(libraries.cpu.problem)
        stack.enter_context(mock.patch.dict(os.environ, PE_HOST_ORDER=variant or "forward"))
        stack.enter_context(cuda_on_the_host(cuda_library()))


def _triton(variant, stack):
    if GPU:
        forget_plans()
        return
    if importlib.util.find_spec("triton") is None:
        builds.lacking("Triton is not installed")
    if libraries.cpu.problem:
        builds.lacking(libraries.cpu.problem)
    from tests.support import interpreter

    driver = SimpleNamespace(active=SimpleNamespace(get_current_device=lambda: 0))
    stack.enter_context(triton_on_the_host(load=interpreter.load, driver=driver, USES_PTX=False))


SET_UP = {"reference": lambda variant, stack: None, "cpp": _cpp, "cuda": _cuda, "triton": _triton}


@contextlib.contextmanager
def activate(label):
    """Force the backend of a label in MAIN or VARIANTS, and give the device for its tensors."""
    if label not in MAIN + VARIANTS:
        raise ValueError(f"label must be one of {MAIN + VARIANTS}, got {label!r}")
    name, _, variant = label.partition("-")
    with contextlib.ExitStack() as stack:
        SET_UP[name](variant, stack)
        if problem := backends.missing(name):
            builds.lacking(problem)
        stack.enter_context(pe.use_backend(name))
        # As it is for users, who do not name a backend.
        stack.enter_context(torch.autograd.set_multithreading_enabled(True))
        on_gpu = backends.DEVICE_TYPES.get(name) == "cuda" or variant == "gpu"
        yield torch.device("cuda", 0) if on_gpu else torch.device("cpu")


@contextlib.contextmanager
def tuned(library, name, value):
    """Sets a variable of a library for a while."""
    variable = ctypes.c_int64.in_dll(library, name)
    usual, variable.value = variable.value, value
    try:
        yield
    finally:
        variable.value = usual


def current():
    return backends.state.choice


def is_simulated():
    return current() in ("triton", "cuda") and (MOCK or not GPU)


def is_interpreted():
    return current() == "triton" and (MOCK or not GPU)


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
    marks = dict.fromkeys(on_gpu, pytest.mark.gpu) | dict.fromkeys(VARIANTS, pytest.mark.thorough)
    return [pytest.param(each, marks=marks.get(each, ())) for each in labels]
