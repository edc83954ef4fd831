"""The C++ backend, built for 64-bit Arm and run under qemu."""

import ctypes
import functools
import os
import shutil
from pathlib import Path

from tests.support import builds

SOURCE = Path(__file__).with_name("replay.cpp")


def _build(directory):
    for tool in ("aarch64-linux-gnu-g++", "qemu-aarch64"):
        if shutil.which(tool) is None:
            builds.lacking(f"{tool} is not installed")
    flags = [*builds.BUILD["HOST_FLAGS"], f"-I{builds.ROOT / 'csrc'}"]
    objects = {**builds.BUILD["cpu_kernels"]("aarch64"), "replay": (SOURCE, [])}
    ninja, host = builds.BUILD["ninja"], builds.BUILD["host_compiler"]()
    program = ninja(
        directory / "guest", "replay", ["aarch64-linux-gnu-g++", *flags], objects, ["-static"]
    )
    proxy = {"proxy": (SOURCE, ["-DPE_PROXY"])}
    return program, ninja(directory / "host", "proxy.so", [*host, *flags], proxy, ["-shared"])


@functools.cache
def proxy():
    """A library whose backend hands each call to the kernels under qemu."""
    program, library = builds.locked("arm", _build)
    os.environ["PE_REPLAY_PROGRAM"] = str(program)
    return ctypes.CDLL(library)
