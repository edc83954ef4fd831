"""A mock of CUDA's driver and runtime, on which a CUDA build of torch runs without a GPU.

    python -m tests.support.mock_cuda [--idle] (-m MODULE | -c CODE | SCRIPT) ARGUMENTS...

Torch's allocator, streams, graphs and autograd threads are the real ones. Its kernels are replaced
by those for the CPU, our CUDA kernels are compiled for the host, and Triton's are interpreted. With
`--idle` nothing is replaced, and no kernel computes: that is for timing the host.

docs/backends.md says what it can show. `machine.h` has its rules. PYTEST_DONT_REWRITE
"""

import ctypes
import functools
import importlib.util
import itertools
import os
import sys
import traceback
from pathlib import Path

from tests.support import builds

VARIABLE = "PE_KERNELS_TEST_MOCK"  # "computing" or "idle", so that child processes follow
MODE = os.environ.get(VARIABLE)
# With this set, Triton's kernels are also compiled, and go through its real launcher. That takes
# seconds for each variant.
COMPILES_TRITON = "PE_KERNELS_TEST_COMPILE_TRITON"
ASSERTION, LAUNCH_FAILURE = 710, 719  # CUDA's errors


class Controls(ctypes.Structure):
    """As in machine.h."""

    _fields_ = (
        *(
            (x, ctypes.c_int64)
            for x in ("launches", "device_waits", "free_bytes", "fault", "is_idle")
        ),
        ("has_context", ctypes.c_int64 * 2),
    )


def _build(directory):
    """With the headers of torch's own runtime. Triton has the few that those leave to nvcc."""
    nvidia, triton = (importlib.util.find_spec(name) for name in ("nvidia", "triton"))
    folders = nvidia.submodule_search_locations if nvidia and triton else ()
    headers = [x for each in folders for x in Path(each).glob("cu13/include/cuda_runtime_api.h")]
    if not headers:
        raise builds.BUILD["MissingToolError"]("the mock needs a build of torch for CUDA 13")
    others = Path(triton.origin).parent / "backends/nvidia/include"
    flags = [f"-isystem{headers[0].parent}", f"-idirafter{others}"]
    compiler = [*builds.BUILD["host_compiler"](), *builds.BUILD["HOST_FLAGS"], *flags]
    objects = {source.stem: (source, []) for source in sorted(Path(__file__).parent.glob("*.cpp"))}
    link = ["-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic", "-ldl", "-pthread"]
    return builds.BUILD["ninja"](directory, "libcuda.so.1", compiler, objects, link)


@functools.cache
def library():
    """Loaded before torch, its functions take the place of the runtime's."""
    assert "torch" not in sys.modules, "the mock must be loaded before torch"
    path = builds.locked(f"mock{Path(sys.prefix).name}", _build)
    os.environ["TRITON_LIBCUDA_PATH"] = str(path.parent)
    loaded = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    loaded.mock_controls.restype = ctypes.POINTER(Controls)
    loaded.mock_describe.restype = ctypes.c_char_p
    loaded.mock_finish.argtypes = [ctypes.c_void_p]
    loaded.mock_enqueue.argtypes = [ctypes.c_void_p, ctypes.c_int64, type(_do), ctypes.c_int64]
    return loaded


def controls():
    return library().mock_controls().contents


_queued, _keys = {}, itertools.count()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int64)
def _do(key):
    work, is_captured = _queued[key]
    if not is_captured:
        del _queued[key]
    try:
        work()
    except BaseException as error:
        traceback.print_exc()
        return ASSERTION if "AssertionError" in repr(error) else LAUNCH_FAILURE
    return 0


def enqueue(stream, work, grid=-1):
    """Puts a Python function on a stream of the current device. With a grid, it is a launch."""
    status, key = ctypes.c_int(), next(_keys)
    library().cudaStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    _queued[key] = (work, status.value != 0)
    _check(library().mock_enqueue(stream, grid, _do, key))


def finish(stream):
    """Does the work that is on a stream."""
    _check(library().mock_finish(stream))


def _check(status):
    if status:
        raise RuntimeError(f"CUDA error: {library().mock_describe(status).decode()}")


@functools.cache
def install():
    """Before torch is imported."""
    library()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its workers would have no mock
    controls().is_idle = MODE == "idle"
    from tests.support.mock_cuda import aten, kernels

    kernels.use_cuda_for_the_host()
    if MODE != "idle":
        aten.replace_kernels()
        kernels.interpret_tritons()


if MODE:
    install()
