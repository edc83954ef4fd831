"""Which backend serves a call."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from pe_kernels.core import checks, libraries

NAMES = ("cpp", "triton", "cuda", "reference")
DEVICE_TYPES = {"cpp": "cpu", "triton": "cuda", "cuda": "cuda"}  # the reference serves any
_CHOICES = ("auto", *NAMES)
_OLDEST_FOR_TRITON = (8, 0)  # NVIDIA's compute capability; before it, bfloat16 does not compile
_PREFERENCE = {"cpu": ("cpp",), "cuda": ("cuda", "triton")}
_DEFAULT = os.environ.get("PE_KERNELS_BACKEND", "").strip().lower() or "auto"


class _State(threading.local):
    def __init__(self) -> None:
        self.choice = _DEFAULT


state = _State()


def missing(name: str, index: int | None = None) -> str | None:
    """Why a backend cannot run, if it cannot. ``index`` names a GPU other than the current one."""
    if name in ("reference", "cpp"):
        return libraries.cpu.problem if name == "cpp" else None
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    index = torch.cuda.current_device() if index is None else index
    return _cuda_problem(index) if name == "cuda" else _triton_problem(index)


@functools.cache
def _cuda_problem(index: int) -> str | None:
    if torch.version.hip:
        return "it serves NVIDIA's GPUs"
    if problem := libraries.cuda().problem:
        return problem
    with torch.cuda.device(index):  # the GPUs of one machine may differ
        problem = libraries.cuda().text("pe_cuda_obstacle")
    return problem and f"{problem}; see TORCH_CUDA_ARCH_LIST and the driver's version"


@functools.cache
def _triton_problem(index: int) -> str | None:
    if libraries.cpu.problem:  # which has the ops that launch it
        return libraries.cpu.problem
    if (
        not torch.version.hip
        and (has := torch.cuda.get_device_capability(index)) < _OLDEST_FOR_TRITON
    ):
        return "Triton needs compute capability {}.{} or later, got {}.{}".format(
            *_OLDEST_FOR_TRITON, *has
        )
    try:
        if importlib.import_module("triton").knobs.runtime.interpret:
            return "TRITON_INTERPRET is set, and Triton's interpreter cannot read a GPU's memory"
        importlib.import_module("pe_kernels.ops.triton_backend")
        # Triton builds its driver on first use, which takes a C compiler.
        importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:
        return f"Triton does not start: {error}"
    return None


@functools.cache
def _warn_once(reasons: str) -> None:
    message = f"pe_kernels is using its slower reference backend: {reasons}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _obstacle(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if name == "reference":
        return None
    if device.type != DEVICE_TYPES[name]:
        return f"it serves {DEVICE_TYPES[name]} tensors, got one on {device}"
    if dtype == torch.float64:
        return "it serves float32, bfloat16 and float16, got float64"
    return missing(name, device.index)


def select(choice: str | None, device: torch.device, dtype: torch.dtype) -> str:
    """The backend for a call that computes in ``dtype``. No choice stands for this thread's."""
    choice = state.choice if choice is None else choice
    if choice != "auto":
        checks.choice("PE_KERNELS_BACKEND" if choice == _DEFAULT else "backend", choice, _CHOICES)
        if obstacle := _obstacle(choice, device, dtype):
            raise RuntimeError(f"the {choice} backend was asked for and cannot serve: {obstacle}")
        return choice
    reasons = []
    for name in () if dtype == torch.float64 else _PREFERENCE.get(device.type, ()):
        obstacle = _obstacle(name, device, dtype)
        if obstacle is None:
            return name
        reasons.append(f"{name}: {obstacle}")
    if reasons:
        _warn_once("; ".join(reasons))
    return "reference"


@functools.cache
def kernels_for(choice: str | None, device: torch.device) -> str | None:
    """What ``select`` gives for a dtype that has kernels. None is the reference, or an error."""
    asked = [name for name in DEVICE_TYPES if name == choice]
    names = _PREFERENCE.get(device.type, ()) if choice == "auto" else asked
    return next((x for x in names if _obstacle(x, device, torch.float32) is None), None)


def check_default() -> None:
    """Raises if ``PE_KERNELS_BACKEND`` names no backend, or one that cannot run here."""
    name = checks.choice("PE_KERNELS_BACKEND", _DEFAULT, _CHOICES)
    if name != "auto" and (problem := missing(name)):
        raise RuntimeError(f"PE_KERNELS_BACKEND asks for {name}, which is not available: {problem}")


def backend_for(tensor: Tensor) -> str:
    """Name the backend that would serve ``tensor``: cpp, triton, cuda or reference.

    Raises:
        RuntimeError: A backend was asked for and cannot serve this tensor.

    Example:
        >>> backend_for(torch.zeros(2, 4, dtype=torch.float64))
        'reference'
    """
    checks.tensor("tensor", tensor)
    return select(None, tensor.device, tensor.dtype)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's calls, and later their backward passes, on one backend.

    A call that it cannot serve raises ``RuntimeError``. ``"auto"`` restores the usual choice.
    The environment variable ``PE_KERNELS_BACKEND`` sets the default for a whole process.

    Example:
        >>> with use_backend("reference"):
        ...     backend_for(torch.zeros(2, 4))
        'reference'
    """
    previous, state.choice = state.choice, checks.choice("name", name, _CHOICES)
    try:
        if name == _DEFAULT or torch.compiler.is_compiling():
            yield
        else:  # a checkpoint repeats forward in backward, and autograd's threads have no choice set
            with torch.autograd.set_multithreading_enabled(False):
                yield
    finally:
        state.choice = previous
