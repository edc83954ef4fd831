"""A library that does not fit the package is refused, and the package can be imported again."""

import shutil

import pytest

from tests.support import builds, processes

REPORT = """
import math, torch, pe_kernels as pe
y = pe.Sinusoidal(2)(torch.zeros(2, 2))
assert abs(y[1, 0] - math.sin(1)) < 1e-6
print(pe.backend_for(y), pe.core.libraries.cpu.problem)
pe.library_paths()
"""


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(builds.ROOT / "pe_kernels", tmp_path / "pe_kernels")


def compiled(folder, source):
    (folder / "old.cpp").write_text(f'extern "C" {source}')
    objects = {"old": (folder / "old.cpp", ["-fPIC"])}
    return builds.BUILD["ninja"](
        folder, "old.so", builds.BUILD["host_compiler"](), objects, ["-shared"]
    )


def assert_refused(package):
    result = processes.script(REPORT, cwd=package.parent, check=False)
    assert result.stdout.startswith("reference") and "built for another version" in result.stdout
    assert "RuntimeError: pe_kernels has no library to load" in result.stderr


def test_a_library_whose_ops_have_other_schemas(package):
    file = package / "ops/rope/schema.py"
    assert "    key_heads: int" in file.read_text()
    file.write_text(file.read_text().replace("    key_heads: int", "    key_heads: int | None"))
    assert_refused(package)


def test_a_library_of_an_earlier_release(package):
    old = compiled(package.parent, "long pe_interface_digest() { return 1; }")
    shutil.copy(old, package / "libpe_cpu.so")
    assert_refused(package)


def test_a_cuda_library_with_other_structs(package):
    other = compiled(package.parent, "long pe_interface_checksum() { return 1; }")
    shutil.copy(other, package / "libpe_cuda.so")
    code = (
        "import pe_kernels as pe; print(len(pe.library_paths()), pe.core.libraries.cuda().problem)"
    )
    output = processes.script(code, cwd=package.parent).stdout
    assert output.startswith("1 ") and "built for another version" in output


def test_importing_again():
    result = processes.script(
        """
        import gc, sys, torch, pe_kernels as first

        x = torch.randn(3, 8, dtype=torch.float64, requires_grad=True)
        older = first.Rotary(8, layout="half")
        expected = older(x)
        for name in [name for name in sys.modules if name.startswith("pe_kernels")]:
            del sys.modules[name]
        import pe_kernels as second

        assert second is not first and torch.equal(older(x), expected)
        del first, older
        gc.collect()
        rope = second.Rotary(8, layout="half")
        for each in (rope, torch.compile(rope, fullgraph=True, backend="aot_eager")):
            y = each(x.float())
            torch.testing.assert_close(y, expected.float())
            torch.testing.assert_close(torch.autograd.grad(y, x, y)[0].float(), x.float())
        """
    )
    assert "Overriding" not in result.stderr


@pytest.mark.slow
def test_the_compile_cache_does_not_serve_the_gradient_of_another_version(package):
    code = """
        import torch, pe_kernels as pe
        from torch._dynamo.utils import counters

        torch.compiler.config.cache_key_tag = "the user's own"
        rope, x = pe.Rotary(2, layout="half"), torch.ones(1, 2, requires_grad=True)
        torch.compile(rope, fullgraph=True)(x, offset=1).backward(torch.tensor([[1.0, 0]]))
        print(round(x.grad[0, 1].item(), 2), counters["aot_autograd"]["autograd_cache_hit"])
    """

    def run():
        cache = str(package.parent / "cache")
        return processes.script(code, cwd=package.parent, TORCHINDUCTOR_CACHE_DIR=cache).stdout

    assert (run(), run()) == ("-0.84 0\n", "-0.84 1\n")
    file = package / "ops/rope/op.py"
    file.write_text(file.read_text().replace("not is_inverse", "is_inverse"))
    assert run() == "0.84 0\n"
