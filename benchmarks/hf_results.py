"""The rows that the benchmarks of hf.patch measure, and their tables.

A row's suite names its table, and the marker in the docs where `make report` puts that.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

import torch

from benchmarks import results
from benchmarks.results import Row

SHIFTS = {"0": 0, "8k": 2**13, "128k": 2**17, "1M": 2**20, "16M": 2**24}


def parser(description: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description.partition("\n")[0])
    options.add_argument("--device", type=torch.device, default="cpu")
    options.add_argument("--update", type=Path, help="put the results into this JSON file")
    return options


def counts(workload: str, mode: str, unpatched: float, patched: float) -> Row:
    found = {"unpatched": round(unpatched), "patched": round(patched)}
    return {"suite": "counts", "workload": workload, "pass": mode, "counts": found}


def saving(row: Row) -> float:
    return 1 - row["counts"]["patched"] / row["counts"]["unpatched"]


def _cells(row: Row) -> dict[str, str]:
    if row["suite"] == "drift":
        label = {"Model": row["workload"], "dtype": row["dtype"], "Code": row["pass"]}
        return label | {shift: f"{each:.2g}" for shift, each in row["drifts"].items()}
    label = {"Work": row["workload"], "dtype": row["dtype"], "Mode": row["pass"]}
    if row["suite"] == "counts":
        found = {name.title(): str(each) for name, each in row["counts"].items()}
        return label | found | {"Fewer by": f"{round(100 * saving(row))}%"}
    times = {f"{name.title()}, ms": f"{x[1] / 1000:.1f}" for name, x in row["microseconds"].items()}
    low, median, high = row["speed_up"]
    return label | times | {"Speed-up": f"{median:.2f} ({low:.2f} to {high:.2f})"}


def tables(rows: Iterable[Row]) -> dict[str, str]:
    suites: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        suites.setdefault(row["suite"], []).append(_cells(row))
    return {
        suite: results.table(list(lines[0]), [list(line.values()) for line in lines], 3)
        for suite, lines in suites.items()
    }


def publish(rows: list[Row], args: argparse.Namespace) -> None:
    print(results.machine(args.device), *tables(rows).values(), sep="\n\n")
    if args.update:
        results.update(args.update, args.device, rows)
