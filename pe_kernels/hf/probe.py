"""Measures what a rotary module and its rotation do together, then checks the answer."""

import bisect
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.hf import copies
from pe_kernels.hf.dry_run import BATCH, LENGTH, Call, Use
from pe_kernels.hf.rotary import Convention, positions_of
from pe_kernels.hf.schedules import Fixed, Growing, Pairs, Rotation, Schedule, Switched, signed

_SHORTEST, _LONGEST = 2, 2**24 + 1
# The stock float32 angle is exact at a power of two, so a frequency that is off by its last bit
# shows there. At the other positions it is off by at most 2^-20.
_POSITIONS = [*range(16), *(2**n for n in range(4, 25))]
_TOLERANCE = 1e-5  # of the largest output


def convention(rotary: nn.Module, layer_type: str | None, use: Use) -> Convention:
    """The convention that reproduces every call in ``use``.

    Args:
        rotary: A copy, as trained.
        layer_type: What the model passes to it.
        use: What the model does with its tables.
    """
    probe = _Probe(rotary, layer_type, use.positions)
    calls = list(use.calls.values())
    seq_dims = {call.form: probe.seq_dim(call) for call in calls}
    schedule, lengths = probe.schedule(calls[0], seq_dims[calls[0].form])
    result = Convention(schedule, probe.axes, seq_dims, use.token_dim)
    for call in calls:
        for training in (False, True):
            probe.check(result, call, lengths, training)
    return result


class _Probe:
    def __init__(self, rotary: nn.Module, layer_type: str | None, positions: Tensor) -> None:
        self.layer_type, self.rotary = layer_type, copies.bare(rotary)
        self.random = torch.Generator().manual_seed(0)
        # A short call also resets a dynamic schedule.
        zeros = torch.zeros(*positions.shape[:-2], BATCH, LENGTH, dtype=torch.int64)
        shape = self._table_shape(zeros)
        # Text alone may give one axis to a module that takes several.
        counts = [*(n for n in positions.shape[:-2] if n > 1), 3, 4, 2]
        self.axes = next((n for n in counts if self._takes_axes(n, shape)), None)

    def tables(self, rotary: nn.Module, positions: Tensor) -> Any:
        """``positions`` is ``(B, S)`` or ``(axes, B, S)``."""
        x = torch.zeros(*positions.shape[-2:], 1, dtype=torch.float32)
        return rotary(x, positions, *([] if self.layer_type is None else [self.layer_type]))

    def _table_shape(self, positions: Tensor) -> torch.Size:
        tables = self.tables(self.rotary, positions)
        return (tables if isinstance(tables, Tensor) else tables[0]).shape

    def _takes_axes(self, count: int, shape: torch.Size) -> bool:
        try:
            return self._table_shape(torch.zeros(count, BATCH, LENGTH, dtype=torch.int64)) == shape
        except (RuntimeError, ValueError, IndexError):
            return False

    def _run(self, rotary: nn.Module, call: Call, tensors: list[Tensor], positions: Tensor) -> Any:
        """``positions`` is ``(axes or 1, B, S)``."""
        tables = self.tables(rotary, positions if self.axes else positions[0])
        return call.rotated(tensors, tables)

    def seq_dim(self, call: Call) -> int:
        """The dim that may grow with the positions. Heads may have the same size by chance."""
        positions = torch.zeros(self.axes or 1, BATCH, LENGTH + 1, dtype=torch.int64)
        for dim in range(1, min(map(len, call.shapes), default=0) - 1):
            if all((shape[0], shape[dim]) == (BATCH, LENGTH) for shape in call.shapes):
                try:
                    self._run(self.rotary, call, self._noise(call, dim, LENGTH + 1), positions)
                except RuntimeError:
                    continue
                return dim
        shapes = [tuple(shape) for shape in call.shapes]
        raise ValueError(f"{call.name} takes shapes {shapes} for {BATCH} x {LENGTH} tokens")

    def _noise(self, call: Call, seq_dim: int, length: int) -> list[Tensor]:
        shapes = [(*shape[:seq_dim], length, *shape[seq_dim + 1 :]) for shape in call.shapes]
        return [torch.randn(each, generator=self.random, dtype=torch.float32) for each in shapes]

    def schedule(self, call: Call, seq_dim: int) -> tuple[Schedule, list[int]]:
        """Also gives the lengths, in order, that would tell it from a schedule like it."""
        short, long = (self._measure(call, seq_dim, n) for n in (_SHORTEST, _LONGEST))
        if short.same_as(long):
            return Fixed(short), [16, 4097, _LONGEST, 16]
        edge = bisect.bisect(
            range(_LONGEST),
            False,
            lo=_SHORTEST,
            key=lambda n: not short.same_as(self._measure(call, seq_dim, n)),
        )
        last = edge - 1
        lengths = [last, edge, 4 * last, 2 * last, last, last - 1, _LONGEST, _SHORTEST]
        if long.same_as(self._measure(call, seq_dim, edge)):
            return Switched(short, long, last), lengths
        return Growing(short), lengths

    def _measure(self, call: Call, seq_dim: int, length: int) -> Rotation:
        """Read the rotation off unit vectors, in a call whose last position is ``length - 1``."""
        axes, width = self.axes or 1, call.shapes[0][-1]
        # Tokens: the origin, one step along each axis, and the one that sets the length.
        positions = torch.eye(axes, axes + 2, dtype=torch.int64).roll(1, 1)
        positions[:, -1] = length - 1
        tensors = []
        for shape in call.shapes:
            sizes = [width, *[1] * (len(shape) - 2), shape[-1]]
            units = torch.eye(width, shape[-1], dtype=torch.float32).view(sizes)
            sizes[seq_dim] = axes + 2
            tensors.append(units.expand(sizes))
        rotary = copies.bare(self.rotary)
        result = self._run(rotary, call, tensors, positions[:, None].expand(-1, width, -1))[0]
        matrices = result.reshape(width, axes + 2, width).transpose(0, 1).double()
        prefix = f"{self.layer_type}_" if hasattr(rotary, f"{self.layer_type}_inv_freq") else ""
        # PhiMoE updates the first and then computes with the second.
        ladders = [rotary._buffers.get(prefix + name) for name in ("inv_freq", "original_inv_freq")]
        ladders = [each for each in ladders if each is not None]
        return _read_rotation(matrices[0], matrices[1:-1], ladders, self.axes is not None)

    def check(self, convention: Convention, call: Call, lengths: list[int], training: bool) -> None:
        """Compare on random tensors, with other positions for each row and axis."""
        stock, ours = copies.bare(self.rotary).train(training), copies.bare(self.rotary)
        seq_dim, rows, count = convention.seq_dims[call.form], self.axes or 1, len(_POSITIONS)
        for length in lengths:
            pool = torch.tensor([each if each < length else 1 for each in _POSITIONS])
            order = torch.rand(rows, BATCH, count, generator=self.random).argsort()
            positions = nn.functional.pad(pool[order], (0, 1))
            positions[-1, -1, -1] = length - 1  # not compared: its stock angle is rounded
            tensors = self._noise(call, seq_dim, count + 1)
            expected = self._run(stock, call, tensors, positions)
            given = positions if self.axes else positions[0]
            actual = positions_of(convention, ours, given, self.layer_type).apply(
                call.form, tensors
            )
            for y, z in zip(expected, [actual] if len(tensors) == 1 else actual, strict=True):
                error = (y - z).narrow(seq_dim, 0, count).abs().max() / y.abs().max()
                if not error <= _TOLERANCE:
                    raise ValueError(
                        f"{call.name} differs from the nearest rotation by {error:.1e} "
                        f"at length {length}, where {_TOLERANCE:.0e} is allowed"
                    )


def _read_rotation(
    origin: Tensor, steps: Tensor, ladders: list[Tensor], has_axes: bool
) -> Rotation:
    """Each matrix has a row for each input channel. A wrong guess here fails the check."""
    width = len(origin)
    unzip = bool(origin.triu(1).any())
    if unzip:
        order = [*range(0, width, 2), *range(1, width, 2)]
        origin, steps = origin[order], steps[:, order]
    partners = steps.abs().sum(0).triu(1).nonzero().tolist()
    if not partners:
        raise ValueError("its tables do not rotate any pair of channels")
    start, gap = partners[0][0], partners[0][1] - partners[0][0]
    stop = partners[-1][1] + 1 if gap == 1 else start + 2 * gap
    if stop > width or (stop - start) % 2:
        raise ValueError("its channels are paired neither as halves nor as neighbours")
    first = torch.arange(start, stop, 2) if gap == 1 else torch.arange(start, start + gap)
    angles = torch.atan2(steps[:, first, first + gap], steps[:, first, first])
    # Measured angles are only near the frequencies, so they serve to pick among the module's own.
    fits = [(each, (angles.sum(0)[:, None] - signed(each)).abs().min(1)) for each in ladders]
    if not fits:
        raise ValueError("it has no inv_freq buffer")
    inv_freq, (_, picks) = min(fits, key=lambda fit: float(fit[1].values.sum()))
    pairs = Pairs(
        layout="interleaved" if gap == 1 else "half",
        start=start,
        gain=float(origin[start, start]),
        picks=tuple(picks.tolist()),
        axes=tuple(angles.abs().argmax(0).tolist()) if has_axes else None,
        unzip=unzip,
    )
    return Rotation(pairs, inv_freq)
