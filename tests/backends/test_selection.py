"""Which backend serves, and what happens when one cannot."""

import importlib
import shutil
import threading
from unittest import mock

import pytest
import torch

import pe_kernels as pe
from pe_kernels.cli.check import check
from pe_kernels.core import libraries
from pe_kernels.ops.embed_backward.op import EMBED_BACKWARD
from tests.support import backends, processes
from tests.support.builds import ROOT

X = torch.ones(2, 4)


def test_defaults():
    assert pe.backend_for(X) == pe.backend_for(X.bfloat16()) == "cpp"
    assert pe.backend_for(X.double()) == pe.backend_for(X.to("meta")) == "reference"


def test_use_backend_nests_unwinds_and_stays_in_its_thread():
    elsewhere = []
    with pytest.raises(KeyError), pe.use_backend("reference"):
        with pe.use_backend("auto"):
            assert pe.backend_for(X) == "cpp"
        assert pe.backend_for(X) == "reference"
        thread = threading.Thread(target=lambda: elsewhere.append(pe.backend_for(X)))
        thread.start()
        thread.join()
        raise KeyError
    assert [pe.backend_for(X), *elsewhere] == ["cpp", "cpp"]


@pytest.mark.parametrize(
    ("name", "x", "reason"),
    [
        ("cuda", X, "got one on cpu"),
        ("triton", X, "got one on cpu"),
        ("cpp", X.double(), "float64"),
    ],
)
def test_a_backend_that_cannot_serve_says_why(name, x, reason):
    with pe.use_backend(name), pytest.raises(RuntimeError, match=f"{name} backend.*{reason}"):
        pe.Sinusoidal(4)(x)


def test_environment_variables():
    code = "import torch, pe_kernels as pe; print(pe.backend_for(torch.ones(1)))"
    assert processes.script(code, PE_KERNELS_BACKEND="Reference").stdout == "reference\n"
    result = processes.script(code, check=False, PE_KERNELS_BACKEND="fast")
    assert "PE_KERNELS_BACKEND must be one of" in result.stderr


def test_the_instruction_set_can_be_capped():
    code = "import pe_kernels as pe; print(pe.core.libraries.instruction_set())"
    assert processes.script(code, PE_KERNELS_ISA=" BASELINE").stdout == "baseline\n"
    code = "import torch, pe_kernels as pe; pe.Sinusoidal(2)(torch.ones(1, 2))"
    result = processes.script(code, check=False, PE_KERNELS_ISA="sse")
    assert "ValueError: PE_KERNELS_ISA must be one of" in result.stderr


def test_the_best_instruction_set_is_the_one_that_torch_finds():
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    assert libraries.instruction_set() == (expected or "baseline")


@pytest.mark.parametrize(
    ("kept", "reason"), [(None, "is missing"), (0, "libpe_cpu.so"), (20000, "is truncated")]
)
def test_a_broken_library_warns_once_and_the_reference_serves(tmp_path, kept, reason):
    shutil.copytree(
        ROOT / "pe_kernels", tmp_path / "pe_kernels", ignore=lambda *_: ["libpe_cuda.so"]
    )
    library = tmp_path / "pe_kernels/libpe_cpu.so"
    library.unlink() if kept is None else library.write_bytes(library.read_bytes()[:kept])
    result = processes.script(
        """
        import math, warnings, torch
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            import pe_kernels as pe
            assert not caught
            for length in (2, 3):
                y = pe.Sinusoidal(2)(torch.zeros(length, 2))
        assert abs(y[1, 0] - math.sin(1)) < 1e-6 and pe.backend_for(y) == "reference"
        (warning,) = caught
        print(warning.message)
        """,
        cwd=tmp_path,
    )
    assert reason in result.stdout


def test_importing_is_light():
    result = processes.script(
        """
        import sys, torch
        before = set(sys.modules)
        import pe_kernels as pe
        pe.Sinusoidal(4)(torch.ones(2, 4))
        print(*(set(sys.modules) - before))
        """
    )
    heavy = ("triton", "transformers", "matplotlib", "sympy", "torch._dynamo")
    assert not [name for name in result.stdout.split() if name.startswith(heavy)]


def test_check_command():
    lines = processes.python("-m", "pe_kernels", "check").stdout.splitlines()
    assert f"torch {torch.__version__}" in lines[0]
    states = dict(line.split()[:2] for line in lines[1:])
    assert states["cpp"] == states["reference"] == "ok"
    assert states["triton"] == ("ok" if backends.GPU else "not")


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("PE_KERNELS_BACKEND", "bogus", "must be one of"),
        ("PE_KERNELS_BACKEND", "cuda", "asks for cuda, which is not available: torch sees no GPU"),
        ("PE_KERNELS_ISA", "sse", "must be one of"),
        ("PE_KERNELS_HUGE_PAGES", "maybe", "must be one of"),
    ],
)
def test_check_fails_on_a_setting_that_cannot_be_met(name, value, reason):
    environment = {name: value, "CUDA_VISIBLE_DEVICES": ""}
    result = processes.python("-m", "pe_kernels", "check", check=False, **environment)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert f"FAILED: {name} {reason}" in result.stdout


def test_triton_is_not_chosen_for_a_gpu_that_it_does_not_support(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 0), (7, 5)].__getitem__)
    triton = mock.MagicMock(**{"knobs.runtime.interpret": False})  # as if it started
    monkeypatch.setattr(importlib, "import_module", lambda name: triton)
    problem = pe.core.backends._triton_problem.__wrapped__
    assert problem(0) is None
    assert problem(1) == "Triton needs compute capability 8.0 or later, got 7.5"


def test_check_fails_on_a_wrong_backend(monkeypatch, capsys):
    right = EMBED_BACKWARD._eager_cpp_ops["cpp"]
    monkeypatch.setitem(
        EMBED_BACKWARD._eager_cpp_ops, "cpp", lambda *values: right(*values) * 1.001
    )
    assert not check()
    assert "FAILED on the CPU" in capsys.readouterr().out


def test_the_suite_refuses_a_backend_that_it_does_not_know():
    with pytest.raises(ValueError, match="got 'metal'"), backends.activate("metal"):
        pass
