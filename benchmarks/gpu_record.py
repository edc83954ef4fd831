"""Which GPU code has really run.

    python -m benchmarks.gpu_record FILE STAGE COMMAND...

runs one stage of ``make gpu``, and records in FILE how it ended and a hash of each GPU source.
"""

import hashlib
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import results

ROOT = Path(__file__).parent.parent
SAVED = results.DIRECTORY / "gpu-record.json"
STAGES = ("check", "tests", "benchmarks")
PARTS = {
    "CUDA kernels": ["csrc/*.h", "csrc/cuda/*", "csrc/build.py"],
    "Triton kernels": ["pe_kernels/backends/triton/*.py"],
    "Launch code": ["pe_kernels/backends/*.py", "pe_kernels/ops/*.py", "pe_kernels/core/*.py"],
}

Record = dict[str, Any]


def hashes(root: Path = ROOT) -> dict[str, dict[str, str]]:
    """For each part, a hash of each of its files."""
    return {
        part: {
            path.relative_to(root).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()[:16]
            for pattern in patterns
            for path in sorted(root.glob(pattern))
        }
        for part, patterns in PARTS.items()
    }


def record(path: Path, stage: str, command: list[str], machine: Record) -> int:
    if stage not in STAGES:
        raise ValueError(f"stage must be one of {STAGES}, got {stage!r}")
    sources = hashes()
    status = subprocess.run(command, check=False).returncode
    saved = results.load(path) if path.exists() else {"format": results.FORMAT, "stages": {}}
    saved["stages"][stage] = {"machine": machine, "passed": status == 0, "sources": sources}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
    return status


def verdict(run: Record | None, part: str, current: dict[str, str]) -> str:
    if run is None:
        return "not run"
    if run["sources"].get(part) != current:
        return "not run as it stands"
    return f"{'passed' if run['passed'] else 'failed'} on {run['machine']['hardware']}"


def table(path: Path = SAVED, root: Path = ROOT) -> str:
    stages = results.load(path)["stages"]
    rows = [
        [part, *(verdict(stages.get(stage), part, current) for stage in STAGES)]
        for part, current in hashes(root).items()
    ]
    return results.table(["Code", *STAGES], rows, 1 + len(STAGES))


if __name__ == "__main__":
    file, stage, *command = sys.argv[1:]
    sys.exit(record(Path(file), stage, command, results.machine(torch.device("cuda"))))
