"""Which GPU code has really run.

    python -m benchmarks.gpu_record FILE STAGE COMMAND...

runs one stage of ``make gpu``, and records in FILE how it ended and a hash of each GPU source.
"""

import argparse
import contextlib
import hashlib
import json
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

from benchmarks import results

ROOT = Path(__file__).parent.parent
SAVED = results.DIRECTORY / "gpu-record.json"
STAGES = ("check", "tests", "training", "triton-tests", "benchmarks", "slow-tests")
SECONDS = 510  # for a stage: with the build before it, that is inside ten minutes
PARTS = {
    "CUDA kernels": ["csrc/*.h", "csrc/cuda/*", "csrc/build.py"],
    "Triton kernels": [
        "pe_kernels/ops/triton_backend.py",
        "pe_kernels/ops/*/triton.py",
        "pe_kernels/ops/*/triton/*.py",
    ],
    "Launch code": [
        "csrc/torch/*",
        "pe_kernels/ops/*/*.py",
        "pe_kernels/core/*.py",
    ],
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


def _run(command: list[str], seconds: float) -> int | None:
    """The exit status, or None if time ran out. pytest stops its workers on an interrupt."""
    with subprocess.Popen(command) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            return None


def record(
    path: Path, stage: str, command: list[str], machine: Record, seconds: float = SECONDS
) -> int:
    """A stage is on record as cut off until it ends, in case this process is killed with it."""
    if stage not in STAGES:
        raise ValueError(f"stage must be one of {STAGES}, got {stage!r}")
    saved = results.load(path) if path.exists() else {"format": results.FORMAT, "stages": {}}
    sources = hashes()

    def write(**outcome: bool) -> None:
        saved["stages"][stage] = {"machine": machine, **outcome, "sources": sources}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")

    write(passed=False, cut_off=True)
    status = _run(command, seconds)
    if status is None:
        print(f"{stage} was cut off after {seconds:g} seconds", file=sys.stderr)
        return 1
    write(passed=status == 0)
    return status


def _row(stage: str, run: Record | None, current: dict[str, dict[str, str]]) -> list[str]:
    if run is None:
        return [stage, "not run", ""]
    outcome = "cut off" if run.get("cut_off") else "passed" if run["passed"] else "failed"
    changed = [part for part, files in current.items() if run["sources"].get(part) != files]
    return [stage, f"{outcome} on {run['machine']['hardware']}", ", ".join(changed) or "nothing"]


def table(path: Path = SAVED, root: Path = ROOT) -> str:
    stages, current = results.load(path)["stages"], hashes(root)
    rows = [_row(stage, stages.get(stage), current) for stage in STAGES]
    return results.table(["Stage", "How it last ended", "Changed since"], rows, 3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    return record(args.file, args.stage, args.command, results.machine(torch.device("cuda")))


if __name__ == "__main__":
    sys.exit(main())
