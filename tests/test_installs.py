"""Installs into new environments outside the checkout. Needs a package index.

PE_KERNELS_TEST_PYTHONS lists more interpreters to try, such as "python3.10 python3.15". Each
gets the newest torch that it can run.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.builds import ROOT, lacking
from tests.test_docs import BLOCKS

pytestmark = pytest.mark.slow
OLDEST, TORCH, NEWEST = "torch==2.11.0", "torch==2.13.0", "torch>=2.16"


def run(*command, cwd, **environment):
    clean = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    environment = {**clean, "PE_KERNELS_BUILD_CUDA": "0", **environment}
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What `make wheel` makes of what git has committed."""
    if shutil.which(os.environ.get("CONDA", "micromamba")) is None:
        lacking("make wheel needs micromamba")
    folder = tmp_path_factory.mktemp("sources")
    run("git", "clone", ROOT, "clone", cwd=folder)
    run("make", "wheel", f"PYTHON={sys.executable}", cwd=folder / "clone")
    (sdist,), (wheel,) = (folder.glob(f"clone/dist/*.{end}") for end in ("tar.gz", "whl"))
    return {"sdist": sdist, "wheel": wheel, "git": f"git+{(folder / 'clone').as_uri()}"}


@pytest.fixture
def environment(tmp_path):
    def make(*packages, python=sys.executable):
        run(python, "-m", "venv", "venv", cwd=tmp_path)
        inside = tmp_path / "venv/bin/python"
        run(inside, "-m", "pip", "install", "--no-compile", *packages, cwd=tmp_path)
        return lambda *arguments, **variables: run(inside, *arguments, cwd=tmp_path, **variables)

    yield make
    shutil.rmtree(tmp_path)  # a CUDA build of torch is 5 GB


def assert_works(python):
    assert "cpp        ok" in python("-m", "pe_kernels", "check")
    assert BLOCKS[ROOT / "README.md"]
    python("-W", "error:pe_kernels", "-c", "\n".join(BLOCKS[ROOT / "README.md"]))
    # The C++ op refuses float64, and each torch reports that in its own way.
    python("-c", "import torch, pe_kernels as pe; pe.Sinusoidal(2)(torch.ones(1, 2).double())")


def test_the_wheel_holds_both_libraries_and_no_path_of_its_builder(sources):
    wheel = sources["wheel"]
    assert wheel.name.endswith(f"-py3-none-manylinux_2_28_{platform.machine()}.whl")
    with zipfile.ZipFile(wheel) as archive:
        libraries = [archive.read(f"pe_kernels/libpe_{kind}.so") for kind in ("cpu", "cuda")]
    for library in libraries:
        assert bytes(wheel.parents[1]) not in library
        assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", library))) <= 28


@pytest.mark.parametrize("torch", [OLDEST, NEWEST])
def test_each_source_installs_and_runs_the_readme(sources, environment, torch):
    python = environment(torch)
    for name, source in sources.items():
        python("-m", "pip", "install", "--no-cache-dir", source)
        assert_works(python)
        if name == "wheel":
            python("-c", "import pe_kernels as pe; assert len(pe.library_paths()) == 2")
        python("-m", "pip", "uninstall", "--yes", "pe_kernels")


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_without_build_isolation(sources, environment, source):
    python = environment(TORCH, "setuptools>=77", "ninja")
    python("-m", "pip", "install", "--no-cache-dir", "--no-build-isolation", sources[source])
    assert_works(python)


@pytest.mark.parametrize("other", os.environ.get("PE_KERNELS_TEST_PYTHONS", "").split())
def test_one_wheel_serves_every_python(sources, environment, other):
    assert_works(environment(sources["wheel"], python=other))


def test_without_any_compiler(sources, environment):
    python = environment(TORCH)
    install = ["-m", "pip", "install", "--verbose", "--no-cache-dir", sources["sdist"]]
    log = python(*install, CXX="no-such-compiler", PE_KERNELS_BUILD_CUDA="auto")
    assert "built without its cpu library: no C++ compiler" in log
    assert "built without its cuda library" in log
    report = python("-m", "pe_kernels", "check")
    assert (
        "libpe_cpu.so could not be built: no C++ compiler" in report and "reference  ok" in report
    )
