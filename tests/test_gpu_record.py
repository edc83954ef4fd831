"""The docs claim no more of a GPU than the record of `make gpu` shows."""

import re
import shutil
import sys

import pytest
import torch

from benchmarks import gpu_record, results
from tests.support import processes
from tests.support.builds import ROOT

MACHINE = {"hardware": "Some GPU"}
CLAIM = r"\b(verified|tested|passed|pass|passes|ha(ve|s) run|ran)\b"
CLAIM += r"[^.|]{0,30} on [^.|]{0,20}\b[ABH]\d{2,3}\b"


def test_only_that_table_says_what_has_run():
    assert re.search(CLAIM, "The kernels have run on one H100") and re.search(
        CLAIM, "verified on an H200"
    )
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        prose = re.sub(r"<!-- gpu_runs -->.*?<!-- end -->", "", page.read_text("utf-8"), flags=re.S)
        assert not re.search(CLAIM, prose, re.IGNORECASE), page.name


@pytest.mark.parametrize("change", ["edit", "add", "remove"])
def test_a_run_counts_only_for_the_sources_that_it_saw(tmp_path, change):
    path = tmp_path / "record.json"
    for stage, status in (("check", 0), ("tests", 3)):
        command = [sys.executable, "-c", f"raise SystemExit({status})"]
        assert gpu_record.record(path, stage, command, MACHINE) == status
    for folder in ("csrc", "pe_kernels"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    ran = "| check | passed on Some GPU | {0} |\n| tests | failed on Some GPU | {0} |\n"
    ran += "| training | not run |  |"
    assert ran.format("nothing") in gpu_record.table(path, tmp_path)

    file = tmp_path / "csrc/cuda" / ("new.cu" if change == "add" else "add.cu")
    file.unlink() if change == "remove" else file.write_text("// changed")
    assert ran.format("CUDA kernels") in gpu_record.table(path, tmp_path)


@pytest.mark.slow
def test_a_stage_that_runs_out_of_time_is_stopped_and_says_so(tmp_path):
    path, command = tmp_path / "record.json", [sys.executable, "-c", "import time; time.sleep(600)"]
    assert gpu_record.record(path, "training", command, MACHINE, seconds=0.2) == 1
    assert "| training | cut off on Some GPU | nothing |" in gpu_record.table(path)


def test_the_gpu_tests_are_collected_with_only_the_packages_that_are_named():
    optional = "accelerate diffusers matplotlib onnx onnxruntime onnxscript peft torchao tqdm"
    code = f"""
        import sys, pytest

        sys.modules.update(dict.fromkeys({optional!r}.split() + ["transformers"]))
        sys.exit(pytest.main(["-q", "--collect-only", "tests", "benchmarks/test_speed.py"]))
    """
    assert "tests/backends/gpu/test_graphs.py" in processes.script(code).stdout


def test_a_stage_keeps_the_rows_of_other_stages_but_not_of_other_machines(tmp_path):
    def row(workload, time):
        case = {"suite": "main", "workload": workload, "dtype": "float32", "pass": "forward"}
        return {**case, "microseconds": {"cuda": [time] * 3}}

    path, cpu = tmp_path / "gpu.json", torch.device("cpu")
    shutil.copy(ROOT / "tests/stored/0.1.0/benchmark.json", path)
    path.write_text(path.read_text().replace('"hardware": "', '"hardware": "Another '))
    for each in (row("a", 1), row("b", 2), row("a", 3)):
        results.update(path, cpu, [each])
    assert results.load(path)["rows"] == [row("a", 3), row("b", 2)]
