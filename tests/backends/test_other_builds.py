"""The kernels' own tests again, under sanitizers and on Arm."""

import platform
import shutil
import subprocess

import pytest

from tests.support import arm, builds, processes

pytestmark = pytest.mark.slow
SUITE = [
    "tests/backends/test_differential.py",
    "tests/backends/test_sizes.py",
    "tests/ops/test_contract_values.py",
    "tests/ops/test_errors.py",
    "tests/ops/test_dropout.py",
    "tests/ops/test_embed_backward.py",
    "tests/ops/test_cpp_ops.py",
    "tests/ops/test_overlap.py",
    "tests/test_norm.py",
    "tests/test_split.py",
    "tests/test_embed_sum.py",
    "tests/encodings/test_rotary_table.py",
    "tests/encodings/test_learned_rotary.py",
]


def run_suite(selection, package=builds.ROOT, **environment):
    """`package` is the folder to import pe_kernels from."""
    code = "import sys; sys.path.insert(0, sys.argv[1]); import pe_kernels, pytest; "
    code += "sys.exit(pytest.main(sys.argv[2:]))"
    result = processes.python("-c", code, package, "-qxs", *SUITE, "-k", selection, **environment)
    assert " passed" in result.stdout


@pytest.mark.parametrize("backend", ["cpp", "cuda"])
def test_under_address_and_undefined_behaviour_sanitizers(backend, tmp_path):
    """The C++ ops are under them too, on both backends."""
    package = shutil.copytree(builds.ROOT / "pe_kernels", tmp_path / "pe_kernels")
    shutil.copy(builds.sanitized_cpu(), package)
    if backend == "cuda":
        builds.cuda_for_host(sanitized=True)
    compiler, runtimes = builds.BUILD["host_compiler"](), []
    for name in ("libasan.so", "libstdc++.so"):
        path = subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        if path == name:
            builds.lacking(f"the compiler has no {name}")
        runtimes.append(path)
    run_suite(
        f"{backend} and not (grid or scattered or circle or transformers or opcheck)",
        tmp_path,
        LD_PRELOAD=" ".join(runtimes),
        # Python and torch leak by design, and one test runs out of memory on purpose.
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1",
        CUDA_VISIBLE_DEVICES="",
        PE_KERNELS_CASES="100",
    )


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm the suite runs natively")
def test_on_arm():
    arm.proxy()
    run_suite(
        "cpp and not (avx2 or baseline or grid or transformers or opcheck)",
        PE_KERNELS_TEST_ARM="1",
        PE_KERNELS_CASES="100",
    )
