"""What computes on the mock, in the place of our own GPU kernels."""

import ctypes
import functools
import os
from unittest import mock

from pe_kernels.core import libraries
from pe_kernels.ops.common.triton import launch
from tests.support import builds, interpreter, mock_cuda


def use_cuda_for_the_host():
    """It stands for the CUDA library, whether or not that was built."""
    library = libraries.Library.__new__(libraries.Library)
    library.path, library.problem = builds.cuda_for_host(), None
    library.functions = ctypes.CDLL(library.path)
    library.functions.pe_cuda_backend.restype = ctypes.c_void_p
    install, checksum = (
        libraries.cpu.functions[name] for name in ("pe_set_cuda_backend", "pe_interface_checksum")
    )
    checksum.restype, install.argtypes = ctypes.c_int64, [ctypes.c_void_p, ctypes.c_int64]
    install(library.functions.pe_cuda_backend(), checksum())
    libraries.cuda = functools.cache(lambda: library)


def interpret_tritons():
    def load(described, compile_for_the_gpu=launch.load):
        real = compile_for_the_gpu(described) if os.environ.get(mock_cuda.COMPILES_TRITON) else None

        def run(*values, stream):
            if real:
                real(*values, stream=stream)
            work = functools.partial(interpreter.run, described, values)
            mock_cuda.enqueue(stream, work, grid=-1 if real else described.programs)

        return run

    mock.patch.object(launch, "load", load).start()
