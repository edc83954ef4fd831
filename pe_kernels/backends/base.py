"""What a backend is. It launches kernels by their description, and knows no op."""

import abc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pe_kernels.backends.binding import Binding
from pe_kernels.core.interface import Status

# From a call and its outputs to a status, zero for success.
Launch = Callable[[Any, list[Tensor]], int]
# From a kernel's sizes to its launch.
Launcher = Callable[[Any], Launch]


def launch_zeros(call: Any, outputs: list[Tensor]) -> int:
    """For a call with no tokens, whose outputs are empty or are sums of nothing."""
    for y in outputs:
        y.zero_()
    return Status.OK


class Backend:
    """As it stands, the reference: it has no kernels, so an op runs its formula."""

    device_type: str | None = None  # None for any

    def missing(self, index: int | None = None) -> str | None:
        """Why it cannot run, if it cannot. ``index`` names a GPU other than the current one."""
        return None


class KernelBackend(Backend, abc.ABC):
    has_gpu_kernels: bool

    @abc.abstractmethod
    def launcher(self, binding: Binding, options: Any, device: torch.device) -> Launcher:
        """For every call of ``binding.kernel`` with these options."""

    def explain(self, status: int) -> Exception:
        """The error for a status that does not blame an input."""
        return MemoryError("pe_kernels could not allocate its working memory")
