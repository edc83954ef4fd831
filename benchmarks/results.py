"""Saved benchmark results. A reader must open every format that was ever written."""

import importlib.metadata
import json
import operator
import os
import platform
import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks import peers
from pe_kernels.core import libraries

FORMAT = 1
DIRECTORY = Path(__file__).with_name("results")

Row = dict[str, Any]


def summary(seconds: list[float]) -> list[float]:
    """Lower quartile, median and upper quartile, in microseconds."""
    quartiles = statistics.quantiles(seconds, n=4, method="inclusive")
    return [float(f"{each * 1e6:.4g}") for each in quartiles]


def machine(device: torch.device) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    name, threads = names[0] if names else platform.machine(), torch.get_num_threads()
    if device.type != "cuda":
        hardware = f"{name}, {threads} threads, {libraries.instruction_set()}"
    elif (hardware := torch.cuda.get_device_name(device)).startswith("Mock"):
        hardware = f"{name}, with a mock of CUDA and no GPU"
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton",) * (device.type == "cuda") + peers.PACKAGES:
        for found in importlib.metadata.distributions(name=package):
            versions[package] = found.version
    huge_pages = os.environ.get("THP_MEM_ALLOC_ENABLE") == "1"
    return {
        "device": device.type,
        "hardware": hardware,
        "huge_pages": huge_pages,
        "versions": versions,
    }


def save(path: Path, device: torch.device, rows: list[Row]) -> None:
    """One row to a line, so that a change reads well in a diff."""
    head = json.dumps({"format": FORMAT, "machine": machine(device)})
    lines = ",\n".join(json.dumps(row) for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{head[:-1]}, "rows": [\n{lines}\n]}}\n')


def update(path: Path, device: torch.device, rows: list[Row]) -> None:
    """Saves ``rows`` with the file's others, if those are from the same kind of machine."""
    saved = load(path) if path.exists() else {}
    older = saved["rows"] if saved.get("machine") == machine(device) else []
    case = operator.itemgetter("suite", "workload", "dtype", "pass")
    save(path, device, list({case(row): row for row in (*older, *rows)}.values()))


def load(path: Path) -> dict[str, Any]:
    saved = json.loads(path.read_text(encoding="utf-8-sig"))
    if saved.get("format") != FORMAT:
        raise ValueError(f"{path} must have format {FORMAT}, got {saved.get('format')}")
    return saved


def ours(row: Row) -> list[float]:
    return next(iter(row["microseconds"].values()))


def ratio(row: Row, name: str) -> float | None:
    times = row["microseconds"].get(name)
    return times and times[1] / ours(row)[1]


def mean_ratio(rows: Iterable[Row], name: str) -> float | None:
    ratios = [each for row in rows if (each := ratio(row, name))]
    return statistics.geometric_mean(ratios) if ratios else None


def select(run: Row, suite: str, op: str = "", direction: str = "") -> list[Row]:
    rows = [row for row in run["rows"] if row["suite"] == suite and row["workload"].startswith(op)]
    return [row for row in rows if direction in ("", row["pass"])]


def table(head: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    """Markdown, with the columns after the first ``labels`` aligned right."""
    rule = ["---"] * labels + ["---:"] * (len(head) - labels)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *rows))
