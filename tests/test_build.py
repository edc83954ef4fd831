"""How the build meets the machine: its compilers, and the GPUs that it is asked for."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils import cpp_extension

from tests.support import builds, processes
from tests.support.builds import BUILD, ROOT

flags, MissingToolError = BUILD["architecture_flags"], BUILD["MissingToolError"]
CUDA_12_0 = [f"sm_{n}" for n in (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90)]
CUDA_13_0 = [f"sm_{n}" for n in (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)]
NAMES = "Kepler Kepler+Tesla Maxwell Maxwell+Tegra Pascal Volta Volta+Tegra Turing Ampere"
NAMES += " Ampere+Tegra Ada Hopper Blackwell Blackwell+Tegra"


def codes(listed, known, gpus=()):
    return " ".join(flag.rpartition("=")[2] for flag in flags(listed, known, gpus))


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


@pytest.mark.filterwarnings("error")
def test_on_a_machine_with_gpus_the_default_is_those():
    assert codes(None, CUDA_13_0, ["9.0"]) == "sm_90 compute_90"
    assert codes("", CUDA_13_0, ["8.6", "12.0"]) == "sm_86 sm_120 compute_120"
    assert codes(None, CUDA_12_0, ["8.9", "10.0", "12.0"]) == "sm_89 sm_90 compute_90"
    assert codes("8.0", CUDA_13_0, ["9.0"]) == "sm_80"
    with pytest.raises(MissingToolError, match=r"got '7\.0\+PTX'"):
        flags(None, CUDA_13_0, ["7.0"])


@pytest.mark.gpu
def test_the_build_finds_the_gpus_that_torch_finds():
    found = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    assert BUILD["installed_gpus"]() == ["{}.{}".format(*each) for each in sorted(set(found))]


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


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    """One that lists its arguments in a file, and fails."""
    stub = tmp_path / "bin/nvcc"
    stub.parent.mkdir()
    stub.write_text(
        '#!/bin/sh\n[ "$1" = --list-gpu-code ] && echo sm_90 && exit\n'
        'echo "$@" > "$0.arguments"\necho "add.cu(7): error: planted" >&2\nexit 1\n'
    )
    stub.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    return stub.with_suffix(".arguments")


@pytest.mark.parametrize("compiler", ["", "c++"])
def test_nvcc_picks_its_own_compiler_unless_one_is_named(nvcc, compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(BUILD["CompileError"], match=r"^add\.cu\(7\): error: planted$"):
        BUILD["cuda"](nvcc.parent / "build")
    assert ("-ccbin c++" in nvcc.read_text()) == ("-ccbin" in nvcc.read_text()) == bool(compiler)


def test_check_gives_the_error_of_a_failed_cuda_build(build, nvcc, tmp_path):
    setup = tmp_path / "setup.py"  # the CPU library would take a minute
    setup.write_text(setup.read_text().replace('["cpu", "cuda"]', '["cuda"]'))
    assert build(PE_KERNELS_BUILD_CUDA="auto")[0] == 0
    assert list(tmp_path.glob("build/lib*/pe_kernels/libpe_cuda.log")), "a wheel would lack it"
    shutil.copy(ROOT / "pe_kernels/libpe_cpu.so", tmp_path / "pe_kernels")
    code = "import torch, pe_kernels.cli.check as cli; torch.cuda.is_available = lambda: True; "
    code += "torch.cuda.current_device = lambda: 0; cli.backends.NAMES = ['cuda']; cli.check()"
    expected = (
        "cuda       not available: libpe_cuda.so could not be built: add.cu(7): error: planted"
    )
    assert expected in processes.script(code, cwd=tmp_path).stdout


@pytest.mark.slow
def test_the_oldest_nvcc_that_the_docs_name_builds_the_library(tmp_path, monkeypatch):
    (version,) = re.findall(
        r"nvcc (\d+\.\d+) or later", (ROOT / "docs/backends.md").read_text("utf-8")
    )
    if shutil.which("micromamba") is None:
        builds.lacking("installing that nvcc needs micromamba")
    packages = [f"cuda-{name}={version}" for name in ("nvcc", "cudart-dev", "cudart-static")]
    options = ["--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
    subprocess.run(
        ["micromamba", "create", *options, f"--prefix={tmp_path}/cuda", *packages], check=True
    )
    monkeypatch.setenv("CUDA_HOME", f"{tmp_path}/cuda")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    assert f"release {version}," in subprocess.check_output(
        [BUILD["find_nvcc"](), "--version"], text=True
    )
    library = BUILD["cuda"](tmp_path / "build")
    load = f"ctypes.CDLL({str(library)!r}, os.RTLD_NOW).pe_cuda_backend"
    processes.script(f"import ctypes, os, pe_kernels; {load}")
