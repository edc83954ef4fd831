"""Which backend serves a call."""

import contextlib
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pe_kernels.backends.base import Backend
from pe_kernels.core import checks

NAMES = ("cpp", "triton", "cuda", "reference")
_CHOICES = ("auto", *NAMES)
_PREFERENCE = {"cpu": ("cpp",), "cuda": ("cuda", "triton")}
_DEFAULT = os.environ.get("PE_KERNELS_BACKEND", "").strip().lower() or "auto"


class _State(threading.local):
    def __init__(self) -> None:
        self.choice = _DEFAULT


state = _State()
loaded = {"reference": Backend()}


def get(name: str) -> Backend:
    if name not in loaded:
        loaded.setdefault(name, importlib.import_module(f"{__name__}.{name}").BACKEND)
    return loaded[name]


@functools.cache
def _warn_once(reasons: str) -> None:
    message = f"pe_kernels is using its slower reference backend: {reasons}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _obstacle(name: str, device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    backend = get(name)
    if backend.device_type is None:
        return None
    if device.type != backend.device_type:
        return f"it serves {backend.device_type} tensors, got one on {device}"
    if torch.float64 in dtypes:
        return "it serves float32, bfloat16 and float16, got float64"
    return backend.missing(device.index)


def _resolve(choice: str, device: torch.device, dtypes: Sequence[torch.dtype]) -> str:
    if choice != "auto":
        checks.choice("PE_KERNELS_BACKEND" if choice == _DEFAULT else "backend", choice, _CHOICES)
        if obstacle := _obstacle(choice, device, dtypes):
            raise RuntimeError(f"the {choice} backend was asked for and cannot serve: {obstacle}")
        return choice
    reasons = []
    for name in () if torch.float64 in dtypes else _PREFERENCE.get(device.type, ()):
        obstacle = _obstacle(name, device, dtypes)
        if obstacle is None:
            return name
        reasons.append(f"{name}: {obstacle}")
    if reasons:
        _warn_once("; ".join(reasons))
    return "reference"


def check_default() -> None:
    """Raises if ``PE_KERNELS_BACKEND`` names no backend, or one that cannot run here."""
    name = checks.choice("PE_KERNELS_BACKEND", _DEFAULT, _CHOICES)
    if name != "auto" and (problem := get(name).missing()):
        raise RuntimeError(f"PE_KERNELS_BACKEND asks for {name}, which is not available: {problem}")


def select(choice: str | None, device: torch.device, dtypes: Sequence[torch.dtype]) -> Backend:
    return get(_resolve(state.choice if choice is None else choice, device, dtypes))


def backend_for(tensor: Tensor) -> str:
    """Name the backend that would serve ``tensor``: cpp, triton, cuda or reference.

    Raises:
        RuntimeError: A backend was asked for and cannot serve this tensor.

    Example:
        >>> backend_for(torch.zeros(2, 4, dtype=torch.float64))
        'reference'
    """
    checks.tensor("tensor", tensor)
    return _resolve(state.choice, tensor.device, [tensor.dtype])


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
        yield
    finally:
        state.choice = previous
