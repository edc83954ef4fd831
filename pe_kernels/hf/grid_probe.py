"""Measures the rotation of an image or video model, then checks the answer."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from pe_kernels.hf import copies, grids
from pe_kernels.hf.dry_run import Call, Use
from pe_kernels.hf.grids import Arguments, Grid, GridState
from pe_kernels.hf.rotary import Convention
from pe_kernels.hf.schedules import Fixed, Pairs, Rotation
from pe_kernels.hf.standins import real

_TOLERANCE = 1e-5  # of the largest output
_ANGLE_ERROR = 2.0**-22  # of a float32 angle, for each unit of position


def state(rotary: nn.Module, grid: Grid, use: Use) -> GridState:
    """The state that reproduces every call in ``use``. ``rotary`` is a copy, as trained."""
    calls, axes = list(use.calls.values()), use.positions.shape[-1]
    seq_dims: dict[Hashable, int] = {}
    leads = False
    for call in calls:
        seq_dims[call.form], extra = _seq_dim(call)
        leads = leads or extra > 0
    first = min(calls, key=lambda call: call.tables[0].index)
    errors = []
    tried = copies.bare(rotary)  # one for all checks: a cache of Qwen-Image's keeps each alive
    for layout in ("interleaved", "half"):
        rotation = _measure(rotary, grid, first, layout, axes)
        convention = Convention(Fixed(rotation), None, seq_dims, use.token_dim, leads)
        result = GridState({None: convention}, use.tables, grid, axes)
        lines = [grid.line(rotary, axis, axes) for axis in range(axes)]
        errors.append(
            max(
                _excess(result, tried.train(training), call, args)
                for call in calls
                for args in (*grid.samples(rotary, axes), *lines)
                for training in (False, True)
            )
        )
        if errors[-1] <= 1:
            return result
    raise ValueError(
        f"{first.name} differs from the nearest rotation by {min(errors):.2g} times what is allowed"
    )


def _seq_dim(call: Call) -> tuple[int, int]:
    """Also gives the number of tokens that have no row in the tables."""
    tokens, shape = len(call.tables[0].source.positions), call.shapes[0]
    tables = {each.index: each.real() for each in call.tables}
    for dim in sorted(range(len(shape) - 1), key=lambda dim: shape[dim]):
        if shape[dim] < tokens:
            continue
        # Heads may be as many by chance, but only they can change in number.
        sizes = [size if n in (dim, len(shape) - 1) else 3 for n, size in enumerate(shape)]
        try:
            call.rotated([torch.zeros(sizes, dtype=torch.float32) for _ in call.shapes], tables)
        except RuntimeError:
            continue
        return dim, shape[dim] - tokens
    raise ValueError(f"{call.name} takes shape {tuple(shape)} for {tokens} tokens")


def _shapes(call: Call, tokens: int, most: int) -> list[list[int]]:
    """Those of ``call``, for other tables, and with at most ``most`` heads and batch rows."""
    dim, extra = _seq_dim(call)
    return [
        [
            *(tokens + extra if n == dim else min(size, most) for n, size in enumerate(shape[:-1])),
            shape[-1],
        ]
        for shape in call.shapes
    ]


def _measure(rotary: nn.Module, grid: Grid, call: Call, layout: str, axes: int) -> Rotation:
    """A pair's frequency is its angle over a whole line, which is precise to about 1e-10."""
    width = call.shapes[0][-1]
    first, second = (slice(0, None, 2), slice(1, None, 2))
    if layout == "half":
        first, second = slice(width // 2), slice(width // 2, None)
    rates = []
    for axis in range(axes):
        args = grid.line(rotary, axis, axes)
        streams = grid.positions(rotary, *args)
        if streams is None:
            raise ValueError("it numbers its tokens in a way that is not known")
        along = streams[0][:, axis].double()
        units = [torch.zeros(shape, dtype=torch.float32) for shape in _shapes(call, len(along), 1)]
        units[0][..., first] = 1
        y = call.rotated(units, rotary(*args))[0].reshape(-1, width)[-len(along) :].double()
        turned = torch.complex(y[:, first], y[:, second])
        rates.append((turned[1:] * turned[:-1].conj()).angle().sum(0) / (along[-1] - along[0]))
    by_axis = torch.stack(rates).nan_to_num()
    own = by_axis.abs().argmax(0)
    picks = tuple(range(1, width // 2 + 1))
    gain = round(float(turned.abs().mean()), 6) or 1.0
    pairs = Pairs(layout, 0, gain, picks, tuple(own.tolist()), unzip=False)
    return Rotation(pairs, by_axis.gather(0, own[None])[0])


def _excess(state: GridState, module: nn.Module, call: Call, args: Arguments) -> float:
    """The error on random tensors, over what is allowed. Both sides draw the same numbers."""
    seed = torch.get_rng_state()
    tables: Any = module(*args)
    torch.set_rng_state(seed)
    ours = copies.as_tuple(grids.stand_ins(state, module, args, {}))
    source = ours[call.tables[0].index].source
    random = torch.Generator().manual_seed(0)
    shapes = _shapes(call, len(source.positions), 3)
    tensors = [torch.randn(shape, generator=random, dtype=torch.float32) for shape in shapes]
    expected = (*call.rotated(tensors, tables), *copies.as_tuple(tables))
    torch.set_rng_state(seed)
    actual = (*copies.as_tuple(source.apply(call.form, tensors)), *real(ours))
    allowed = _TOLERANCE + _ANGLE_ERROR * float(source.positions.abs().max())
    pairs = zip(expected, actual, strict=True)
    errors = torch.stack([(y - z).abs().max() / y.abs().max() for y, z in pairs])
    return float(errors.nan_to_num(torch.inf).max()) / allowed
