"""Lets Triton's real launcher compile for any GPU, with any build of torch. Launches do nothing."""

import contextlib
from types import SimpleNamespace

from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from tests.support import backends

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


_DRIVERS = {}  # a compiled kernel keeps the one that first loaded it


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
            self.launches.append(
                SimpleNamespace(
                    name=metadata.name,
                    grid=(x, y, z),
                    binary=binary,
                    threads=metadata.num_warps * TARGETS[self.name].warp_size,
                )
            )

        return record


@contextlib.contextmanager
def compiling_for(name):
    """Send calls to the Triton backend, and give the list that its launches are added to.

    The driver stays in place, so use this in a process of its own.
    """
    driver.set_active(stand_in := _DRIVERS.setdefault(name, _Driver(name)))
    stand_in.launches = []
    with backends.triton_on_the_host(USES_PTX=name != "gfx942"):
        yield stand_in.launches
