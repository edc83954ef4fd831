"""The C++ kernels of ``csrc/cpu``."""

import ctypes
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pe_kernels.backends import native, packing
from pe_kernels.backends.base import KernelBackend, Launch, Launcher
from pe_kernels.backends.binding import Binding
from pe_kernels.core import checks, private
from pe_kernels.core.interface import InstructionSet, Target

INSTRUCTION_SETS = tuple(each.name.lower() for each in InstructionSet)


def _share_threads(library: ctypes.CDLL) -> None:
    libtorch = private.libtorch()
    library.pe_use_threads(libtorch.torch_get_num_threads, libtorch.torch_parallel_for)


def _setting(name: str, allowed: Sequence[str]) -> str | None:
    value = os.environ.get(name, "").strip().lower()
    return checks.choice(name, value, allowed) if value else None


def _must_ask() -> bool:
    """Whether Linux gives huge pages only on request, and torch's allocator makes none."""
    if os.environ.get("THP_MEM_ALLOC_ENABLE", "0") != "0":
        return False
    try:
        return "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    except OSError:
        return False


class Cpp(KernelBackend):
    device_type = "cpu"
    has_gpu_kernels = False

    def __init__(self, path: Path) -> None:
        self.library = native.Library(path, "a C++ compiler", _share_threads)
        cap = _setting("PE_KERNELS_ISA", INSTRUCTION_SETS) or INSTRUCTION_SETS[-1]
        self._cap = InstructionSet[cap.upper()]
        self._huge_pages = _setting("PE_KERNELS_HUGE_PAGES", ("0", "1")) != "0" and _must_ask()

    def missing(self, index: int | None = None) -> str | None:
        return self.library.problem

    def instruction_set(self) -> str:
        """The best that the processor has and ``PE_KERNELS_ISA`` allows."""
        return str(self.library.functions.pe_instruction_set(self._cap).decode())

    def launcher(self, binding: Binding, options: Any, device: torch.device) -> Launcher:
        kernel, buffers = self.library.kernel(binding.kernel), packing.buffer_packer(binding)
        packed_options = packing.pack(options)
        target = packing.pack(Target(self._cap, self._huge_pages))
        pack_sizes = packing.flat_packer(binding.kernel.sizes)

        def for_sizes(sizes: Any) -> Launch:
            packed_sizes = pack_sizes(*sum(sizes, ()))

            def launch(call: Any, outputs: list[Tensor]) -> int:
                return kernel(packed_options, packed_sizes, buffers(call, outputs), target)

            return launch

        return for_sizes


BACKEND = Cpp(native.installed("pe_cpu"))
