"""What a call costs the host on a GPU backend, on the mock of CUDA: make bench-host

No kernel runs there, so nothing is checked and no figure is a GPU's. The driver's own time for each
launch is missing too, which flatters whoever launches most.
"""

import argparse
import functools
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import pe_kernels as pe
from benchmarks import contenders, measure, new_lengths, peers, recipes, results
from benchmarks.contenders import Contender
from benchmarks.recipes import Function
from benchmarks.workloads import Embed, NormRotate, Rotate, Workload

DEVICE, DTYPE = torch.device("cuda", 0), torch.bfloat16
BACKENDS = ("triton", "cuda")
CALLS, ROUNDS = 50, 60
IN_A_GRAPH = 32  # calls, which share the cost of entering it

ROTATION = Rotate(2, 16, 8, 512, 128, transposed=True)
WORK: dict[str, Workload] = {
    "rotary": ROTATION,
    "norm_rotate": NormRotate(2, 16, 8, 512, 128),
    "embed": Embed(8, 512, 1024, 32000),
    "embed with dropout": Embed(8, 512, 1024, 32000, dropout=0.1),
    "add": Embed(8, 512, 1024, 0),
}

# Inputs, our function of them, and the rivals' functions.
Case = tuple[list[Tensor], Function, dict[str, Function]]


def _of_workload(work: Workload) -> Case:
    inputs = work.tensors(DTYPE, DEVICE)
    ids = work.ids(DEVICE) if isinstance(work, Embed) else None
    rivals = {"eager": contenders.eager(work, ids, None, inputs[0])}
    if not isinstance(work, Embed):
        liger = peers.liger_norm if isinstance(work, NormRotate) else peers.liger
        rivals["Liger"] = liger(work, inputs[0], True)
    return inputs, contenders.ours(work, ids, None), rivals


def _cases() -> Iterator[tuple[str, Case]]:
    cases = {name: _of_workload(work) for name, work in WORK.items()}
    yield from cases.items()
    (q, k), _, rivals = cases["rotary"]
    rope, angle = pe.Rotary(128, layout="half"), recipes.angles(ROTATION, 128, DEVICE)
    table = pe.RotaryTable(angle.cos().to(DTYPE), angle.sin().to(DTYPE), layout="half")
    yield "RotaryTable", ([q, k], functools.partial(table, seq_dim=2), rivals)
    learned = pe.LearnedRotary(rope.frequencies, layout="half", freeze=True).to(DEVICE)
    yield "LearnedRotary, frozen", ([q, k], functools.partial(learned, seq_dim=2), rivals)

    def eager(qkv: Tensor) -> Sequence[Tensor]:
        q, k, v = qkv.unflatten(-1, (-1, 128)).transpose(1, 2).split((16, 8, 8), 1)
        return *rivals["eager"](q, k), v

    split = functools.partial(pe.split_qkv, encoding=rope, heads=(16, 8))
    yield "split_qkv", ([q.new_empty(2, 512, 32 * 128)], split, {"eager": eager})


def _bound(function: Function, inputs: list[Tensor], backward: bool) -> measure.Run:
    grads = [torch.empty_like(y) for y in function(*inputs)] if backward else None
    return contenders.bound(function, inputs, grads)


def _take_turns(everyone: dict[str, Contender], calls: int, each: int = 1) -> dict[str, Any]:
    """``each`` is the number of calls in one run."""

    def turn(contender: Contender) -> float:
        with contender.context():
            contender.run()
            return measure.wall_seconds(contender.run, DEVICE, calls) / each

    turns = measure.Turns({name: functools.partial(turn, x) for name, x in everyone.items()})
    for _ in range(ROUNDS):
        turns.round()
    return {name: results.summary(times) for name, times in turns.times.items()}


def _one_call(case: Case, backward: bool) -> dict[str, Any]:
    inputs, ours, rivals = case
    functions = dict.fromkeys(BACKENDS, ours) | rivals
    everyone = {
        name: Contender(name, _bound(function, inputs, backward))
        for name, function in functions.items()
    }
    return _take_turns(everyone, CALLS)


def _many_calls(case: Case, backward: bool) -> dict[str, Any]:
    """As in a model, each has its own weights, and takes the last one's results where they fit."""
    inputs, ours, _ = case
    outputs = ours(*inputs)
    passed_on = len(outputs) if outputs[0].shape == inputs[0].shape else 0
    own = len(inputs) - passed_on
    copies = inputs[:passed_on]
    copies += [torch.empty_like(x) for _ in range(IN_A_GRAPH) for x in inputs[passed_on:]]

    def layers(*given: Tensor) -> list[Tensor]:
        data, found = given[:passed_on], []
        for n in range(IN_A_GRAPH):
            start = passed_on + n * own
            outputs = ours(*data, *given[start : start + own])
            data, found = outputs[:passed_on], [*found, *outputs[passed_on:]]
        return [*data, *found]

    torch.compiler.reset()
    everyone = {}
    for name in BACKENDS:
        run = _bound(torch.compile(layers, fullgraph=True), copies, backward)
        everyone[f"{name}, compiled"] = Contender(name, run)
        everyone[name] = Contender(name, _bound(layers, copies, backward))
    return _take_turns(everyone, 2, IN_A_GRAPH)


def _new_lengths(name: str, backend: str) -> dict[str, Any]:
    with pe.use_backend(backend):
        rounds = [new_lengths.seconds(name, DEVICE) for _ in range(ROUNDS)]
    return {each: results.summary([x[each] for x in rounds]) for each in ("repeated", "new")}


def _rows() -> Iterator[dict[str, Any]]:
    def row(suite: str, workload: str, backward: bool, times: dict[str, Any]) -> dict[str, Any]:
        direction = "backward" if backward else "forward"
        dtype = "float32" if suite == "new length" else "bfloat16"
        case = {"suite": suite, "workload": workload, "dtype": dtype, "pass": direction}
        return {**case, "microseconds": times}

    suites: dict[str, Callable[..., dict[str, Any]]] = {
        "host": _one_call,
        "host graph": _many_calls,
    }
    for suite, timed in suites.items():
        for name, case in _cases():
            for backward in (False, True):
                yield row(suite, name, backward, timed(case, backward))
    for name in new_lengths.CALLS:
        for backend in BACKENDS:
            yield row("new length", f"{name}, on {backend}", False, _new_lengths(name, backend))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", type=Path, help="write the results to this JSON file")
    path, rows = parser.parse_args().save, []
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # autograd's thread too
    torch.set_num_threads(1)
    for row in _rows():
        rows.append(row)
        medians = ", ".join(f"{name} {x[1]:g}" for name, x in row["microseconds"].items())
        print(f"{row['workload']}, {row['pass']}, in microseconds: {medians}", flush=True)
        gc.freeze()  # what compiling has left
    if path:
        results.save(path, DEVICE, rows)


if __name__ == "__main__":
    main()
