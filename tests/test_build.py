"""How the build meets the machine: its compilers, and the GPUs that it is asked for."""

import os
import shutil
import subprocess
import sys

import pytest
from torch.utils import cpp_extension

from tests.support.builds import BUILD, ROOT

flags, MissingToolError = BUILD["architecture_flags"], BUILD["MissingToolError"]
CUDA_12_0 = [f"sm_{n}" for n in (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90)]
CUDA_13_0 = [f"sm_{n}" for n in (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)]
NAMES = "Kepler Kepler+Tesla Maxwell Maxwell+Tegra Pascal Volta Volta+Tegra Turing Ampere"
NAMES += " Ampere+Tegra Ada Hopper Blackwell Blackwell+Tegra"


def codes(listed, known):
    return " ".join(flag.rpartition("=")[2] for flag in flags(listed, known))


@pytest.mark.parametrize("listed", [*NAMES.split(), "8.6;Ampere 9.0a", "12.1a+PTX;10.0"])
def test_a_list_means_what_it_means_to_torch(listed, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    known = ["sm_35", "sm_37", *CUDA_12_0, *CUDA_13_0]
    assert sorted(flags(listed, known)) == cpp_extension._get_cuda_arch_flags()


@pytest.mark.filterwarnings("error")
def test_the_default_is_what_nvcc_knows_of_ours():
    assert codes(None, CUDA_13_0) == "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"
    assert codes("", CUDA_12_0) == "sm_75 sm_80 sm_90 compute_90"
    assert flags("native", CUDA_13_0) == ["-arch=native"]


def test_a_gpu_that_nvcc_lacks_is_left_out_and_named():
    with pytest.warns(UserWarning, match=r"cannot build 7\.0\+PTX of TORCH_CUDA_ARCH_LIST"):
        assert codes("Volta, 8.6", CUDA_13_0) == "sm_86"
    with pytest.raises(MissingToolError, match=r"this nvcc's sm_75, .* got 'Pascal'"):
        flags("Pascal", CUDA_13_0)
    with pytest.raises(MissingToolError, match="got 'sm_90'"):
        flags("8.0 sm_90", CUDA_13_0)


@pytest.fixture
def build(tmp_path):
    """Builds the libraries of a copy of the sources."""
    for folder in ("csrc", "pe_kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, tmp_path)

    def run(**variables):
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        environment = {**os.environ, **variables}
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert not list(tmp_path.glob("pe_kernels/*.so"))
        return result.returncode, result.stdout + result.stderr

    return run


def test_a_compiler_that_cannot_compile_is_as_good_as_none(build, tmp_path):
    stub = tmp_path / "c++"
    stub.write_text("#!/bin/sh\necho 'No developer tools were found' >&2\nexit 1\n")
    stub.chmod(0o755)
    status, log = build(CXX=str(stub), PE_KERNELS_BUILD_CUDA="auto")
    assert status == 0 and "built without its cuda library" in log
    assert f"built without its cpu library: {stub} cannot build a C++17 library" in log
    assert "No developer tools were found" in log
    assert build(CXX=str(stub), PE_KERNELS_BUILD_CUDA="1")[0] != 0


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_a_fault_in_our_source_stops_the_install(build, tmp_path):
    for source in tmp_path.glob("csrc/cpu/*.cpp"):
        source.write_text("#error planted\n")
    status, log = build(CXX="c++", PE_KERNELS_BUILD_CUDA="0")
    assert status != 0 and "planted" in log and "built without" not in log
