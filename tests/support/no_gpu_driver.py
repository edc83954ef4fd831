"""Lets Triton's real launcher compile for a GPU that is not there. Launches do nothing.

Import this in a process of its own: interpreted and compiled kernels cannot share one.
"""

import contextlib
import os
from types import SimpleNamespace
from unittest import mock

os.environ["TRITON_INTERPRET"] = "0"

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import pe_kernels as pe
from pe_kernels.ops.common.op import Op
from tests.support import backends

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class _Driver:
    def __init__(self, name):
        self.name, self.launches = name, []
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 65536},
            load_binary=lambda name, binary, *rest: (name, binary, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_device(self):
        return list(TARGETS).index(self.name)  # Triton keeps one cache for each device

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        return TARGETS[self.name]

    def launcher_cls(self, source, metadata):
        def record(x, y, z, stream, binary, *rest):
            arguments = dict(zip(source.fn.arg_names, rest[4:], strict=True))
            self.launches.append(
                SimpleNamespace(
                    name=metadata.name,
                    grid=(x, y, z),
                    binary=binary,
                    threads=metadata.num_warps * TARGETS[self.name].warp_size,
                    arguments=arguments,
                )
            )

        return record


@contextlib.contextmanager
def compiling_for(name, device_type="cpu"):
    """Send calls to the Triton backend, and give the list that its launches are added to."""
    stand_in = _Driver(name)
    driver.set_active(stand_in)
    with contextlib.ExitStack() as stack:
        stack.enter_context(backends.simulated("triton", device_type))
        stack.enter_context(pe.use_backend("triton"))
        stack.enter_context(
            mock.patch("pe_kernels.ops.common.triton.launch.USES_PTX", name != "gfx942")
        )
        if device_type == "meta":  # as if such tensors had memory, to lay out calls of any size
            stack.enter_context(mock.patch.object(Op, "_below_autograd", Op._compute))
        yield stand_in.launches
