"""A model runs where our Python does not: as an AOTInductor package, and under `cpp_wrapper`."""

import subprocess
from pathlib import Path

import pytest
import torch

import pe_kernels as pe
from examples.ship import package as example
from tests.support import builds, processes

IDS = torch.arange(5)[None]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """Its path, and the libraries to load."""
    path = tmp_path_factory.mktemp("shipping") / "model.pt2"
    result = processes.python("examples/ship/package.py", path, PYTHONPATH=str(builds.ROOT))
    assert result.stdout.splitlines() == pe.library_paths()
    return path, pe.library_paths()


def assert_is_the_models(values):
    expected = example.build()(IDS).detach().flatten()
    torch.testing.assert_close(torch.tensor([float(each) for each in values.split()]), expected)


@pytest.mark.slow
def test_a_cpp_program_runs_a_package(package, tmp_path):
    root, program = Path(torch.__file__).parent, tmp_path / "run"
    source = builds.ROOT / "examples/ship/run.cpp"
    flags = ["-std=c++20", f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
    links = ["-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10", "-ldl"]
    compiler = builds.BUILD["host_compiler"]()
    subprocess.run([*compiler, source, "-o", program, *flags, *links], check=True)
    path, libraries = package
    for file in (program, *libraries):
        linked = subprocess.check_output(["readelf", "--dynamic", file], text=True)
        assert not [line for line in linked.splitlines() if "NEEDED" in line and "python" in line]
    assert_is_the_models(subprocess.check_output([program, path, *libraries], text=True))


@pytest.mark.slow
def test_a_python_process_without_the_package_runs_one(package, tmp_path):
    code = """
import sys, torch
path, *libraries = sys.argv[1:]
for library in libraries:
    torch.ops.load_library(library)
y = torch._inductor.aoti_load_package(path)(torch.arange(5)[None])
assert "pe_kernels" not in sys.modules
print(*y.flatten().tolist())
"""
    path, libraries = package
    assert_is_the_models(processes.python("-c", code, path, *libraries, cwd=tmp_path).stdout)


@pytest.mark.parametrize("backend", ["cpp", pytest.param("reference", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_cpp_wrapper(backend):
    """With one result and with two, forward and backward."""
    rope = pe.Rotary(4, layout="half", frequencies=[1.5, -1e-3], start=2)

    def step(weight):
        x = pe.norm_rotate(pe.embed(IDS, weight, rope, offset=7), None, rope)
        return rope(*rope(rope(x), x[:1]))[0]

    torch.compiler.reset()
    weight, results = torch.randn(5, 8, requires_grad=True), []
    for function in (step, torch.compile(step, fullgraph=True, options={"cpp_wrapper": True})):
        with pe.use_backend(backend):
            y = function(weight)
        results.append([y, *torch.autograd.grad(y, weight, y.detach())])
    assert all(map(torch.equal, *results))
