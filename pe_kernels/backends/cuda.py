"""The CUDA kernels of ``csrc/cuda``."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pe_kernels.backends import gpus, native, packing
from pe_kernels.backends.base import KernelBackend, Launch, Launcher
from pe_kernels.backends.binding import Binding
from pe_kernels.backends.constants import Constants
from pe_kernels.core.interface import Target

BUSY_THREADS = 2**16  # enough to fill an H100


class Cuda(KernelBackend):
    device_type = "cuda"
    has_gpu_kernels = True

    def __init__(self, path: Path) -> None:
        self.library = native.Library(path, "nvcc")
        self._statuses: dict[int, int] = {}

    def missing(self, index: int | None = None) -> str | None:
        if problem := self.library.problem or gpus.no_device():
            return problem
        index = torch.cuda.current_device() if index is None else index
        if index not in self._statuses:  # the GPUs of one machine may differ
            with gpus.on(torch.device("cuda", index)):
                self._statuses[index] = self.library.functions.pe_can_run()
        if status := self._statuses[index]:
            return f"{self._describe(status)}; see TORCH_CUDA_ARCH_LIST and the driver's version"
        return None

    def _describe(self, status: int) -> str:
        return str(self.library.functions.pe_describe_error(status).decode())

    def explain(self, status: int) -> Exception:
        return RuntimeError(f"a pe_kernels CUDA kernel did not launch: {self._describe(status)}")

    def stream(self, constants: Constants, index: int) -> int:
        return constants.hold(index)

    def launcher(self, binding: Binding, options: Any, device: torch.device) -> Launcher:
        kernel, buffers = self.library.kernel(binding.kernel), packing.buffer_packer(binding)
        packed_options, pack_sizes = (
            packing.pack(options),
            packing.flat_packer(binding.kernel.sizes),
        )
        index, targets = device.index or 0, dict[int, bytes]()

        def for_sizes(sizes: Any) -> Launch:
            packed_sizes = pack_sizes(*sum(sizes, ()))

            def launch(call: Any, outputs: list[Tensor]) -> int:
                stream = self.stream(binding.constants, index)
                if stream not in targets:
                    targets[stream] = packing.pack(Target(stream=stream, busy_threads=BUSY_THREADS))
                with gpus.on(device):
                    return kernel(
                        packed_options, packed_sizes, buffers(call, outputs), targets[stream]
                    )

            return launch

        return for_sizes


BACKEND = Cuda(native.installed("pe_cuda"))
