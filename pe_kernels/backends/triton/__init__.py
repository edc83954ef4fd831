"""The Triton kernels. Triton itself is imported only when this backend is asked about.

Each kernel of ``core/interface.py`` is a module here, by the same name, with a ``launcher``.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from pe_kernels.backends import gpus
from pe_kernels.backends.base import KernelBackend, Launch, Launcher
from pe_kernels.backends.binding import Binding

_OLDEST_NVIDIA = (8, 0)  # that Triton supports; before it, bfloat16 does not compile


def _unsupported(index: int | None) -> str | None:
    if torch.version.hip or (found := torch.cuda.get_device_capability(index)) >= _OLDEST_NVIDIA:
        return None
    return "Triton needs compute capability {}.{} or later, got {}.{}".format(
        *_OLDEST_NVIDIA, *found
    )


class Triton(KernelBackend):
    device_type = "cuda"
    has_gpu_kernels = True
    ptx = torch.version.hip is None  # whether kernels may hold NVIDIA's assembly

    def missing(self, index: int | None = None) -> str | None:
        return gpus.no_device() or _unsupported(index) or self._problem

    @functools.cached_property
    def _problem(self) -> str | None:
        try:
            importlib.import_module(f"{__name__}.common")
            # Triton builds its driver on first use, which takes a C compiler.
            importlib.import_module("triton.runtime").driver.active.get_current_target()
        except Exception as error:
            return f"Triton does not start: {error}"
        return None

    def launcher(self, binding: Binding, options: Any, device: torch.device) -> Launcher:
        module = importlib.import_module(f"{__name__}.{binding.kernel.name}")
        tile, on_gpu = module.launcher(options, self.ptx), device.type == "cuda"
        buffers = binding.tensors()

        def for_sizes(sizes: Any) -> Launch:
            run = tile(sizes)

            def launch(call: Any, outputs: list[Tensor]) -> int:
                if on_gpu:
                    binding.constants.hold(device.index)
                with gpus.on(device):
                    run(buffers(call, outputs))
                return 0

            return launch

        return for_sizes


BACKEND = Triton()
