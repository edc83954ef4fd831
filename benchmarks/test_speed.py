"""The benchmarks. pytest-benchmark's table shows our time; the lines after it show everyone's."""

import functools
import math
import sys
from collections.abc import Callable, Collection
from typing import Any

import pytest
import torch

from benchmarks import (
    accumulation,
    angles,
    attention,
    contenders,
    input_layers,
    measure,
    new_lengths,
    projections,
    rare_calls,
    results,
    small_calls,
    step,
    workloads,
)
from benchmarks.contenders import Contender
from benchmarks.results import Row

LARGE = 2**23  # elements, from which slow rivals get fewer rounds
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class Clock:
    """Advances only by what is measured, so that pytest-benchmark records CUDA events too."""

    now = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.now


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "work" not in metafunc.fixturenames:
        return
    both, forward = ("forward", "backward"), ("forward",)
    suites = [
        ("main", workloads.MAIN, DTYPES, both),
        ("variants", workloads.VARIANTS, DTYPES, forward),
        ("token", workloads.ONE_TOKEN, DTYPES, forward),
        ("length", workloads.LENGTHS, ["bfloat16"], forward),
    ]
    if shapes := metafunc.config.getoption("--shape"):
        suites = [("own", [workloads.parse(shape) for shape in shapes], DTYPES, both)]
    cases = [
        (suite, work, dtype, direction)
        for suite, works, dtypes, directions in suites
        for work in works
        for dtype in dtypes
        for direction in directions
    ]
    parameters = [
        pytest.param(
            *case,
            id="-".join(map(str, case)).replace(" ", "_"),
            marks=[pytest.mark.training] * (case[3] == "backward" or is_fused(case[1]))
            + [pytest.mark.small] * (case[0] == "token"),
        )
        for case in cases
    ]
    metafunc.parametrize(("suite", "work", "dtype", "direction"), parameters)


@pytest.fixture
def skip_if_shapes_are_given(pytestconfig: pytest.Config) -> None:
    if pytestconfig.getoption("--shape"):
        pytest.skip("only the given shapes were asked for")


def is_fused(work: workloads.Workload) -> bool:
    if isinstance(work, workloads.Embed):
        return work.dropout > 0
    return isinstance(work, workloads.NormRotate)


def take_turns(
    benchmark: Any,
    everyone: list[Contender],
    seconds: Callable[[measure.Run], float],
    rounds: int = measure.ROUNDS,
    allowance: float = math.inf,
) -> dict[str, list[float]]:
    """An untimed call comes first, so that none pays for the last contender's leftovers."""

    def turn(contender: Contender) -> float:
        with contender.context():
            contender.run()
            return seconds(contender.run)

    turns = measure.Turns({x.name: functools.partial(turn, x) for x in everyone}, allowance)

    def one_round() -> None:
        Clock.now += turns.round()

    benchmark.pedantic(one_round, rounds=rounds)
    return {name: results.summary(times) for name, times in turns.times.items()}


def result_row(
    benchmark: Any,
    suite: str,
    workload: str,
    dtype: str,
    times: dict[str, list[float]],
    backward: bool = True,
) -> Row:
    """pytest-benchmark's report gets it too."""
    row: Row = {"suite": suite, "workload": workload, "dtype": dtype}
    row |= {"pass": "backward" if backward else "forward", "microseconds": times}
    benchmark.extra_info.update(row)
    return row


def peak_megabytes(everyone: list[Contender], device: torch.device) -> dict[str, float]:
    """Of ours, eager and torch.compile. On a CPU, only Linux tells."""
    peaks = {}
    for each in everyone if device.type == "cuda" or sys.platform == "linux" else ():
        if each is everyone[0] or each.name in ("eager", "torch.compile"):
            with each.context():
                peaks[each.name] = round(measure.peak_bytes(each.run, device) / 1e6, 1)
    return peaks


def timer(device: torch.device, one_token: bool = False) -> Callable[[measure.Run], float]:
    if device.type == "cuda" and not one_token:
        return measure.device_seconds
    return functools.partial(measure.wall_seconds, device=device, calls=100 if one_token else 1)


@pytest.mark.benchmark(timer=Clock.read, disable_gc=True)
def test_speed(
    benchmark: Any,
    rows: list[Row],
    pytestconfig: pytest.Config,
    device: torch.device,
    suite: str,
    work: workloads.Workload,
    dtype: str,
    direction: str,
) -> None:
    skip: Collection[str] = pytestconfig.getoption("--skip").split(",")
    if suite in ("variants", "length"):
        skip = [*skip, "naive", "reference", *["torch.compile"] * (suite == "length")]
    if direction == "backward":
        skip = [*skip, "reference"]
    everyone = contenders.gather(work, DTYPES[dtype], device, direction == "backward", skip)
    row: Row = {"suite": suite, "workload": str(work), "dtype": dtype, "pass": direction}
    seconds = timer(device, work.length == 1)
    allowance = 0.15 if work.elements >= LARGE or device.type == "cuda" else math.inf
    row["microseconds"] = take_turns(benchmark, everyone, seconds, allowance=allowance)
    if device.type == "cuda" and direction == "backward":  # where the host may be the limit
        wall = functools.partial(measure.wall_seconds, device=device, calls=20)
        row["wall_microseconds"] = {}
        for each in everyone:
            with each.context():
                row["wall_microseconds"][each.name] = results.summary(
                    [wall(each.run) for _ in range(3)]
                )
    if suite in ("main", "own"):
        row["peak_megabytes"] = peak_megabytes(everyone, device)
    benchmark.extra_info.update(row)
    rows.append(row)


@pytest.mark.usefixtures("skip_if_shapes_are_given")
@pytest.mark.training
@pytest.mark.benchmark(timer=Clock.read, disable_gc=True)
def test_share_of_a_training_step(benchmark: Any, rows: list[Row], device: torch.device) -> None:
    label, dtype, everyone = step.contenders(device)
    times = take_turns(benchmark, everyone, timer(device), rounds=5)
    rows.append(result_row(benchmark, "step", label, dtype, times))


@pytest.mark.usefixtures("skip_if_shapes_are_given")
@pytest.mark.training
@pytest.mark.benchmark(timer=Clock.read, disable_gc=True)
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradient_accumulation(
    benchmark: Any, rows: list[Row], device: torch.device, dtype: str
) -> None:
    everyone, label = accumulation.contenders(DTYPES[dtype], device), str(accumulation.WORK)
    times = take_turns(benchmark, everyone, timer(device), allowance=0.5)
    rows.append(result_row(benchmark, "accumulation", label, dtype, times))


@pytest.mark.usefixtures("skip_if_shapes_are_given")
@pytest.mark.training
@pytest.mark.angles
@pytest.mark.benchmark(timer=Clock.read, disable_gc=True)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", angles.WORK)
def test_angles_as_tensors(
    benchmark: Any, rows: list[Row], device: torch.device, name: str, dtype: str
) -> None:
    everyone = angles.contenders(name, DTYPES[dtype], device)
    times = take_turns(benchmark, everyone, timer(device), allowance=1.5)
    rows.append(result_row(benchmark, "angles", name, dtype, times))


@pytest.mark.usefixtures("skip_if_shapes_are_given")
@pytest.mark.training
@pytest.mark.projections
@pytest.mark.benchmark(timer=Clock.read, disable_gc=True)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", projections.WORK)
def test_from_projections(
    benchmark: Any, rows: list[Row], device: torch.device, name: str, dtype: str
) -> None:
    everyone = projections.contenders(projections.WORK[name], DTYPES[dtype], device)
    times = take_turns(benchmark, everyone, timer(device), allowance=1.0)
    rows.append(result_row(benchmark, "projections", name, dtype, times))


@pytest.mark.usefixtures("skip_if_shapes_are_given")
@pytest.mark.training
@pytest.mark.sums
@pytest.mark.benchmark(timer=Clock.read, disable_gc=True)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", input_layers.WORK)
def test_embed_sum(
    benchmark: Any, rows: list[Row], device: torch.device, name: str, dtype: str
) -> None:
    work = input_layers.WORK[name]
    everyone = input_layers.contenders(work, DTYPES[dtype], device)
    times = take_turns(benchmark, everyone, timer(device, work.batch == 1), allowance=1.5)
    row = result_row(benchmark, "sums", name, dtype, times, work.backward)
    rows.append(row | {"peak_megabytes": peak_megabytes(everyone, device)})


@pytest.mark.usefixtures("skip_if_shapes_are_given")
@pytest.mark.training
@pytest.mark.sums
@pytest.mark.benchmark(timer=Clock.read, disable_gc=True)
def test_embed_sum_in_a_training_step(
    benchmark: Any, rows: list[Row], device: torch.device
) -> None:
    dtype = "bfloat16" if device.type == "cuda" else "float32"
    label, everyone = input_layers.whole_steps(DTYPES[dtype], device)
    times = take_turns(benchmark, everyone, timer(device))
    rows.append(result_row(benchmark, "sums step", label, dtype, times))


@pytest.mark.usefixtures("skip_if_shapes_are_given")
@pytest.mark.attention
@pytest.mark.benchmark(timer=Clock.read, disable_gc=True)
@pytest.mark.parametrize("name", attention.WORK)
def test_relative_attention(
    benchmark: Any, rows: list[Row], device: torch.device, name: str
) -> None:
    work, dtype = attention.WORK[name], "bfloat16" if device.type == "cuda" else "float32"
    everyone, is_short = attention.contenders(work, DTYPES[dtype], device), work.queries <= 512
    seconds = timer(device, one_token=work.queries == 1)
    times = take_turns(benchmark, everyone, seconds, rounds=45 if is_short else 5, allowance=2.0)
    rows.append(result_row(benchmark, "attention", name, dtype, times, work.backward))


@pytest.mark.usefixtures("skip_if_shapes_are_given")
@pytest.mark.small
@pytest.mark.benchmark(timer=Clock.read, disable_gc=True)
@pytest.mark.parametrize(
    ("name", "size"),
    [(name, None) for name in small_calls.WORK]
    + [(name, size) for name in rare_calls.WORK for size in rare_calls.SIZES],
)
def test_small_calls(
    benchmark: Any, rows: list[Row], device: torch.device, name: str, size: str | None
) -> None:
    workload = name if size is None else f"{name}, {size}"
    row: Row = {"suite": "small", "workload": workload, "dtype": "float32"}
    row["pass"] = "backward" if "backward" in name else "forward"
    threads, seconds = (
        torch.get_num_threads(),
        functools.partial(measure.wall_seconds, device=device, calls=5),
    )
    torch.set_num_threads(1)
    try:
        if size is None:
            everyone = small_calls.contenders(name, device)
        else:
            everyone = rare_calls.contenders(name, size, device)
        rounds = measure.ROUNDS * (1 if size == rare_calls.LARGE else 10)
        row["microseconds"] = take_turns(benchmark, everyone, seconds, rounds=rounds)
    finally:
        torch.set_num_threads(threads)
    benchmark.extra_info.update(row)
    rows.append(row)


@pytest.mark.usefixtures("skip_if_shapes_are_given")
@pytest.mark.small
@pytest.mark.benchmark(timer=Clock.read)
@pytest.mark.parametrize("name", new_lengths.CALLS)
def test_a_length_not_seen_before(
    benchmark: Any, rows: list[Row], device: torch.device, name: str
) -> None:
    times: dict[str, list[float]] = {"repeated": [], "new": []}

    def one_round() -> None:
        for label, seconds in new_lengths.seconds(name, device).items():
            times[label].append(seconds)
        Clock.now += times["new"][-1]

    benchmark.pedantic(one_round, rounds=4 * measure.ROUNDS)
    row: Row = {"suite": "new length", "workload": name, "dtype": "float32"}
    row["pass"] = "forward"
    row["microseconds"] = {label: results.summary(each) for label, each in times.items()}
    benchmark.extra_info.update(row)
    rows.append(row)
