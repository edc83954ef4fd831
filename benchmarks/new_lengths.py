"""What a call costs when its length has not been seen, as in batches of varying length."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

import pe_kernels as pe
from benchmarks import measure

WIDTH, BATCH, LENGTHS = 16, 2, range(3, 67)
SINUSOID, ROPE = pe.Sinusoidal(WIDTH), pe.Rotary(WIDTH, layout="half")
_GAPS = itertools.count(1)


def _unseen(x: Tensor) -> Tensor:
    """With a stride between its batch rows that no earlier call has had."""
    strides = (x[0].numel() + next(_GAPS), *x.stride()[1:])
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _embed(length: int) -> measure.Run:
    ids, weight = _unseen(torch.randint(100, (BATCH, length))), torch.randn(100, WIDTH)
    return functools.partial(pe.embed, ids, weight, SINUSOID, scale=length**0.5)


def _rotary(length: int, per_row: bool = False) -> measure.Run:
    q, k = (_unseen(torch.randn(BATCH, length, heads, WIDTH)).transpose(1, 2) for heads in (2, 1))
    positions = torch.arange(length).repeat(BATCH, 1) if per_row else None
    return functools.partial(ROPE, q, k, positions=positions, seq_dim=2)


CALLS: dict[str, Callable[[int], measure.Run]] = {
    "embed, with a new scale too": _embed,
    "rotary, transposed": _rotary,
    "rotary, transposed, per-row": functools.partial(_rotary, per_row=True),
}


def seconds(name: str, device: torch.device) -> dict[str, float]:
    """Per call, for one pass over the lengths and then for a second."""
    with device:
        first, *calls = map(CALLS[name], LENGTHS)
    first()

    def run() -> None:
        for call in calls:
            call()

    return {each: measure.wall_seconds(run, device) / len(calls) for each in ("new", "repeated")}
