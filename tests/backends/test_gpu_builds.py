"""What can be shown of the GPU backends without a GPU, beyond simulating them."""

import ctypes
import importlib.util
import json
import math
import os
import random
import re
import shutil
import subprocess

import pytest
import torch

import pe_kernels as pe
from pe_kernels.core import libraries
from pe_kernels.core.spec import KINDS
from tests.support import backends, builds, cases, processes

pytestmark = pytest.mark.thorough


@pytest.fixture
def triton():
    if importlib.util.find_spec("triton") is None:
        builds.lacking("Triton is not installed")


@pytest.fixture
def library():
    if not libraries.cuda().path.exists():
        builds.lacking("the CUDA library was not built: that needs nvcc")
    return libraries.cuda()


def test_triton_launchers_compile(triton):
    processes.python("-m", "tests.support.compile_triton", "sm_90", "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_triton_launchers_compile_for_every_target_and_dtype(triton, target):
    processes.python("-m", "tests.support.compile_triton", target, "bfloat16", "float32", "float16")


def test_the_cuda_library_loads_and_holds_each_architecture(triton, library):
    from triton import knobs

    assert library.problem is None
    listed, gpus = os.environ.get("TORCH_CUDA_ARCH_LIST"), builds.BUILD["installed_gpus"]()
    listing = subprocess.check_output(
        [knobs.nvidia.cuobjdump.path, "-lelf", library.path], text=True
    )
    known = builds.BUILD["known_architectures"](builds.BUILD["find_nvcc"]())
    for flag in builds.BUILD["architecture_flags"](listed, known, gpus):
        code = flag.rpartition("=")[2]
        assert not code.startswith("sm_") or f"{code}.cubin" in listing


def test_the_cuda_library_needs_only_the_cpu_library(library):
    """So it loads under any build of torch."""
    assert pe.library_paths() == [str(libraries.cpu.path), str(library.path)]
    loads = "; ".join(f"ctypes.CDLL({path!r}, {os.RTLD_NOW})" for path in pe.library_paths())
    processes.script(f"import ctypes, torch; {loads}")


def test_tritons_structs_are_those_of_the_header():
    from pe_kernels.ops.common.triton import interface

    lines = ['#include "interface.h"', "#include <cstddef>", "using namespace pe;"]
    lines.append("struct Encode { Geometry g; Buffers io; };")
    kinds = {ctypes.c_int64: "int64_t", ctypes.c_int32: "int32_t", ctypes.c_float: "float"}
    for name, struct in vars(interface).items():
        if ctypes.Structure not in getattr(struct, "__bases__", ()):
            continue
        lines.append(f"static_assert(sizeof({name}) == {ctypes.sizeof(struct)});")
        for field, kind in struct._fields_:
            own, offset = field.rstrip("_"), getattr(struct, field).offset
            lines.append(f"static_assert(offsetof({name}, {own}) == {offset});")
            if kind in kinds:  # so no address is taken for a number
                lines.append(f"static_assert(__is_same(decltype({name}::{own}), {kinds[kind]}));")
    for values in (KINDS, interface.LAYOUTS, [str(x)[6:] or "absent" for x in interface.DTYPES]):
        lines += [f"static_assert(k{x.capitalize()} == {n});" for n, x in enumerate(values)]
    for n, source in enumerate(interface.SOURCES):
        lines.append(f"static_assert(kFrom{(source or 'spec').capitalize()} == {n});")
    command = [*builds.BUILD["host_compiler"](), "-std=c++17", "-fsyntax-only", "-xc++", "-"]
    result = subprocess.run(
        command, input="\n".join(lines), cwd=builds.ROOT / "csrc", capture_output=True, text=True
    )
    assert len(lines) > 200 and result.returncode == 0, result.stderr[:3000]


def budget(name):
    """Instructions for each bfloat16 element. CONTRIBUTING.md says where these come from."""
    if "dropout" in name:
        return 30
    if "norm forward" in name:
        return 24
    if "norm backward" in name:
        return 44 if re.search("across heads|cuda.*(table|learned)", name) else 36
    return 16 if "embed" in name else 8


def test_machine_code_of_the_main_paths(triton, library):
    report = json.loads(
        processes.python("-m", "tests.support.machine_code", "--json").stdout.splitlines()[-1]
    )
    assert len(report) == 32
    for name, row in report.items():
        assert row["128-bit loads"] and row["128-bit stores"], name
        assert row["rows may be written"] or not re.search("rotary|forward", name), name
        # CUDA's kernel for angles from tensors has a branch that narrows a table of float64.
        conversions = 8 if re.search("cuda.*(table|learned)", name) else 0
        assert (row["spills"], row["float64"]) == (0, conversions), name
        assert row["instructions per element"] <= budget(name), (name, row)


@pytest.mark.parametrize("value", [1, 2, 3, 7, 640, 65537, 2**29 + 1, 2**31 - 1])
@pytest.mark.parametrize("bits", [32, 64])
def test_division_by_multiplication_is_exact(value, bits):
    found, rng, top = (ctypes.c_uint64 * 3)(), random.Random(0), 2 ** (bits - 1) - 1
    ctypes.CDLL(builds.cuda_tiling()).show_divisor(ctypes.c_uint64(value), bits, found)
    _, magic, shift = found
    multiples = [rng.randint(1, top // value) * value for _ in range(200)]
    assert magic < 2**bits
    for n in [0, top, *multiples, *(each - 1 for each in multiples)]:
        assert 2 * n * magic >> bits >> shift == n // value


@pytest.mark.slow
def test_the_host_simulation_catches_a_planted_indexing_fault(tmp_path):
    csrc = shutil.copytree(builds.ROOT / "csrc", tmp_path / "csrc")
    source = csrc / "cuda/pairs.cuh"
    right, wrong = "found.first_freqs[0] + V / 2", "found.first_freqs[0] + V / 2 * 0"
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    faulty = ctypes.CDLL(builds.compile_cuda_for_host(tmp_path, csrc, ["-O0"]))
    with backends.cuda_on_the_host(faulty), pytest.raises(AssertionError, match="wrong"):
        for seed in range(250):
            cases.check(random.Random(seed), torch.device("cpu"))


PROBE = """
#include PE_DEVICE_HEADER
using namespace pe;
struct Values { float of[128]; };
static void kernel(float* out, int mode) {
  const int t = threadIdx.x;
  Values& values = shared<Values>();
  if (mode == 1 && t == 77) return;
  if (mode == 2 && t == 5) shuffle_xor(0, 2);
  if (mode != 3 || t != 127) values.of[t] = shuffle_xor(t, 1);
  if (mode != 4) sync_block();
  out[t] = values.of[127 - t];
}
PE_EXPORT int run(float* out, int mode) { return launch(kernel, 1, 128, nullptr, out, mode); }
"""


@pytest.mark.parametrize("order", ["forward", "backward", "scattered"])
def test_the_host_simulation_is_strict_about_barriers_and_shuffles(order, monkeypatch):
    def build(folder):
        header, source = builds.ROOT / "tests/support/host_device.h", folder / "probe.cpp"
        if not source.exists() or source.read_text() != PROBE:
            source.write_text(PROBE)
        flags = [*builds.BUILD["HOST_FLAGS"], f"-I{builds.ROOT / 'csrc'}"]
        objects = {"probe": (source, [f'-DPE_DEVICE_HEADER="{header}"'])}
        compiler = [*builds.BUILD["host_compiler"](), *flags]
        return builds.BUILD["ninja"](folder, "probe.so", compiler, objects, ["-shared"])

    monkeypatch.setenv("PE_HOST_ORDER", order)
    run, out = ctypes.CDLL(builds.locked("probe", build)).run, (ctypes.c_float * 128)()
    assert run(out, 0) == 0 and list(out) == [(127 - t) ^ 1 for t in range(128)]
    # A thread that returns early, one at another shuffle, and one that skips a shuffle.
    assert [run(out, mode) for mode in (1, 2, 3)] == [702] * 3
    assert run(out, 4) == 0 and any(map(math.isnan, out)), "a missing barrier went unnoticed"
