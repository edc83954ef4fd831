"""The C++ backend, built for 64-bit Arm and run under qemu."""

import ctypes
import functools
import shutil
import struct
import subprocess
from pathlib import Path

import torch

from pe_kernels.backends import packing
from pe_kernels.backends.base import KernelBackend
from tests.support import builds


def _build(directory):
    for tool in ("aarch64-linux-gnu-g++", "qemu-aarch64"):
        if shutil.which(tool) is None:
            builds.lacking(f"{tool} is not installed")
    compiler = ["aarch64-linux-gnu-g++", *builds.BUILD["HOST_FLAGS"], f"-I{builds.ROOT / 'csrc'}"]
    objects = builds.BUILD["cpu_objects"]("aarch64")
    objects["replay"] = (Path(__file__).with_name("replay.cpp"), [])
    return builds.BUILD["ninja"](directory, "replay", compiler, objects, ["-static"])


def _blob(data, offset=0):
    return struct.pack("2q", len(data), offset) + data


class EmulatedArm(KernelBackend):
    device_type = "cpu"
    has_gpu_kernels = False

    def __init__(self):
        self.program = builds.locked("arm", _build)

    def launcher(self, binding, options, device):
        def launch(sizes, call, outputs):
            pack = packing.buffer_packer(binding)
            request = b"".join(
                map(_blob, (packing.pack(options), packing.pack(sizes), pack(call, outputs)))
            )
            written, end = [], 8
            for tensor in binding.tensors()(call, outputs):
                if not isinstance(tensor, torch.Tensor):
                    request += _blob(b"")
                    continue
                storage = tensor.untyped_storage()
                data = ctypes.string_at(storage.data_ptr(), storage.nbytes())
                request += _blob(data, tensor.storage_offset() * tensor.itemsize)
                written += [(storage, end)] * any(tensor is each for each in outputs)
                end += storage.nbytes()
            command = ["qemu-aarch64", self.program, binding.kernel.name]
            reply = subprocess.run(command, input=request, capture_output=True, check=True).stdout
            for storage, start in written:
                ctypes.memmove(storage.data_ptr(), reply[start:], storage.nbytes())
            return struct.unpack_from("q", reply)[0]

        return lambda sizes: functools.partial(launch, sizes)
