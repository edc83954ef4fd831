"""Options of the benchmark suite, and its printed and saved results."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch

from benchmarks import results

ROWS = pytest.StashKey[list[dict[str, Any]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cpu", choices=("cpu", "cuda"))
    parser.addoption(
        "--shape",
        action="append",
        help="measure this instead: embed:B,S,D,V, or rotary: or norm_rotate:B,HQ,HK,S,D",
    )
    parser.addoption("--skip", default="", help="contenders to leave out, separated by commas")
    parser.addoption("--save", type=Path, help="write the results to this JSON file")
    parser.addoption("--update", type=Path, help="put each result into this file as it is measured")


@pytest.fixture
def rows(pytestconfig: pytest.Config, device: torch.device) -> Iterator[list[dict[str, Any]]]:
    new: list[dict[str, Any]] = []
    yield new
    pytestconfig.stash.setdefault(ROWS, []).extend(new)
    if new and (path := pytestconfig.getoption("--update")):
        results.update(path, device, new)


@pytest.fixture
def device(pytestconfig: pytest.Config) -> torch.device:
    return torch.device(pytestconfig.getoption("--device"))


def pytest_terminal_summary(terminalreporter: Any, exitstatus: int, config: pytest.Config) -> None:
    rows = config.stash.get(ROWS, [])
    terminalreporter.section("our median, and how many times as long the others take")
    for row in rows:
        (name, (_, ours, _)), *others = row["microseconds"].items()
        ratios = ", ".join(f"{other} {times[1] / ours:.2f}" for other, times in others)
        label = f"{row['workload']} {row['dtype']} {row['pass']}"
        terminalreporter.line(f"{label}: {name} {ours:g} us; {ratios}")
    if rows and exitstatus == 0 and (path := config.getoption("--save")):
        results.save(path, torch.device(config.getoption("--device")), rows)
