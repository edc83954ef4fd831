"""Jagged tensors, as one long dense sequence whose positions restart for each of theirs."""

import reprlib
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core import checks, private, symbols
from pe_kernels.core.spec import NONE
from pe_kernels.ops.common.tokens import PositionArgs


def share_rows(name: str, x: Tensor, k: Tensor) -> bool:
    """Whether one set of positions is known to serve both."""
    if k.layout != x.layout:
        raise TypeError(f"k must have the layout of {name}, {x.layout}, got {k.layout}")
    first, second = ((each.offsets(), each.lengths()) for each in (x, k))  # type: ignore[attr-defined]
    return first[0] is second[0] and first[1] is None and second[1] is None


class Rows:
    """A jagged input. ``dense`` has its dims, with a batch of 1 and all tokens in one sequence."""

    def __init__(self, name: str, x: Any, seq_dim: int | None) -> None:
        if x.layout != torch.jagged:
            raise TypeError(f"{name} must be jagged if another argument is, got {x.layout}")
        self.seq = private.jagged_dim(x)
        if x.lengths() is not None:  # its sequences may overlap
            x = x.transpose(1, self.seq).contiguous().transpose(1, self.seq)
        self._bounds = private.length_bounds(x)
        if seq_dim is not None and seq_dim not in (self.seq, self.seq - x.dim()):
            raise ValueError(f"seq_dim must be {name}'s jagged dim, {self.seq}, got {seq_dim}")
        self._edges, self.dense = x.offsets(), x.values()[None]

    def place(self, args: PositionArgs) -> dict[str, Any]:
        """The arguments that say where the tokens of ``dense`` are."""
        positions, offsets, starts = args.positions, args.offsets, self._edges[:-1].long()
        if positions is not None and positions.layout == torch.jagged:
            positions = self.align("positions", positions, 1)[0]
        if args.spec == NONE:
            return {"positions": positions, "offsets": None, "seq_dim": self.seq}
        tokens = torch.arange(self.dense.shape[self.seq], device=self.dense.device)
        rows = torch.searchsorted(starts, tokens, right=True) - 1
        if positions is None:
            is_used = (rows >= 0) & (tokens < self._edges[-1])
            positions = torch.where(is_used, tokens - starts[rows], 0)
        elif symbols.differ(positions.shape[:1], tokens.shape):
            raise ValueError(
                f"positions must be jagged like the input, or have its {len(tokens)} tokens in "
                f"their first dim, got shape {tuple(positions.shape)}"
            )
        if offsets is not None and offsets.numel() != 1:
            checks.operand("offset", offsets, checks.INTEGERS, tokens.device)
            if offsets.shape != starts.shape:
                raise ValueError(
                    f"offset must have shape () or ({len(starts)},), got {tuple(offsets.shape)}"
                )
            wide = positions.double() if positions.is_floating_point() else positions.long()
            positions, offsets = wide + offsets[rows].view(-1, *[1] * (wide.dim() - 1)), None
        return {"positions": positions, "offsets": offsets, "seq_dim": self.seq}

    def align(self, name: str, other: Tensor, seq_dim: int | None = None) -> Tensor:
        """``other`` in the form of ``dense``. If it is jagged, it must have the same sequences."""
        if other.layout != torch.jagged:
            return other
        rows = Rows(name, other, seq_dim)
        own, theirs = self._edges, rows._edges
        can_compare = own is not theirs and all(map(private.is_free_to_read, (own, theirs)))
        if can_compare and not torch.equal(own, theirs):
            raise ValueError(
                f"{name} must have the input's offsets, {reprlib.repr(own.tolist())}, "
                f"got {reprlib.repr(theirs.tolist())}"
            )
        return rows.dense  # type: ignore[no-any-return]

    def wrap(self, y: Tensor) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(
            y.squeeze(0), self._edges, jagged_dim=self.seq, **self._bounds
        )
