"""Where the tokens of a call are: the arguments that every op with positions takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import checks, symbols
from pe_kernels.core.spec import NONE, field, parse
from pe_kernels.ops.common.arguments import Arguments, SymInt


@dataclass(kw_only=True)
class PositionArgs(Arguments):
    positions: Tensor | None = None
    offsets: Tensor | None = None  # a user's ``offset``, if that is a tensor
    offset: SymInt = 0
    spec: str = NONE  # the encoding, as ``core/spec.py`` writes it
    seq_dim: int | None = None

    def set_positions(self, x: Tensor, positions: Any, offset: Any, seq_dim: Any) -> None:
        """From a user's arguments for the input ``x``, whose types it checks."""
        if positions is not None:
            self.positions = checks.tensor("positions", positions)
        if seq_dim is not None:
            self.seq_dim = checks.integer("seq_dim", seq_dim)
        if type(offset) is int:
            self.offset = checks.integer("offset", offset)
        elif isinstance(offset, Tensor):
            self.offsets = offset
        elif is_dynamo_compiling() and symbols.is_numpy_scalar(offset):  # a tensor, to Dynamo
            self.offsets = torch.as_tensor(offset).to(x.device)
        else:
            self.offset = checks.integer("offset", offset)


class Tokens(NamedTuple):
    shape: tuple[int, ...]  # of the output, without its channels
    seq: int  # the sequence dim, as an index into shape
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    axes: int | None  # the size of the positions' last dim, if that is one of axes

    @staticmethod
    def of_ids(ids: Tensor, args: PositionArgs) -> "Tokens":
        return Tokens._of(tuple(ids.shape), ids.dim(), args)

    @staticmethod
    def of_shape(shape: tuple[int, ...], args: PositionArgs) -> "Tokens":
        return Tokens._of(shape, len(shape), args)

    @staticmethod
    def of_rows(x: Tensor, args: PositionArgs) -> "Tokens":
        return Tokens._of(tuple(x.shape[:-1]), x.dim(), args)

    @staticmethod
    def _of(shape: tuple[int, ...], rank: int, args: PositionArgs) -> "Tokens":
        seq = len(shape) - 1 if args.seq_dim is None else args.seq_dim % (rank or 1)
        axes = field(args.spec, "num_axes")
        return Tokens(shape, seq, args.positions, args.offsets, args.offset, axes)

    @property
    def batch(self) -> int:
        """The first dim that is not the sequence. A one-dim ``shape`` does not have it."""
        return 1 if self.seq == 0 else 0

    def position_dims(self) -> Sequence[int]:
        """The dims of ``shape`` that the dims of ``positions`` stand for."""
        if self.positions is None:
            return (self.seq,)
        rank = self.positions.dim() - (self.axes is not None)
        if rank == 1:
            return (self.seq,)
        if rank == 2:
            return (0, self.seq or 1)
        return range(rank)

    def spread(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Positions and offsets as views that broadcast against ``(*shape, axes)``."""
        rank, dims = len(self.shape), self.position_dims()
        positions, offsets = self.positions, self.offsets
        if positions is None:
            positions = torch.arange(self.shape[self.seq], device=device)
        if self.axes is None:
            positions = positions.unsqueeze(-1)
        for dim in range(rank):
            if dim not in dims:
                positions = positions.unsqueeze(dim)
        if offsets is not None:
            shape = [1] * (rank + 1)
            shape[self.batch] = offsets.numel()
            offsets = offsets.view(shape)
        return positions, offsets

    def one_by_one(self, device: torch.device) -> "Tokens":
        """The same tokens, in row-major order, as a batch of one-token sequences."""
        positions, offsets = self.spread(device)
        tail = () if self.axes is None else (self.axes,)
        positions = positions.expand(*self.shape, -1).reshape(-1, 1, *tail)
        if offsets is not None:
            offsets = offsets.expand(*self.shape, 1).reshape(-1)
        shape = (positions.shape[0], 1)
        return self._replace(shape=shape, seq=1, positions=positions, offsets=offsets)

    def integers(self, device: torch.device) -> Tensor:
        """Each token's integer position, broadcastable against ``shape``."""
        positions, offsets = self.spread(device)
        total = positions.long() + self.offset
        return (total if offsets is None else total + offsets).squeeze(-1)

    def as_arguments(self) -> dict[str, Any]:
        """To replace those of an op."""
        return {
            "positions": self.positions,
            "offsets": self.offsets,
            "offset": self.offset,
            "seq_dim": self.seq,
        }

    def check_sizes(self, per_token: bool = False) -> None:
        """``per_token`` also allows positions of the whole ``shape``."""
        shape, seq, positions, offsets = self.shape, self.seq, self.positions, self.offsets
        batch = shape[self.batch] if len(shape) > 1 else 1
        if positions is not None:
            length = shape[seq]
            allowed: list[tuple[int, ...]] = [(length,)]
            if len(shape) > 1:
                allowed += [(1, length), (batch, length)] if seq else [(length, 1), (length, batch)]
            if per_token and len(shape) > 2:
                allowed.append(tuple(shape))
            if self.axes is not None:
                allowed = [(*each, self.axes) for each in allowed]
            given = positions.shape
            for each in allowed:
                if not symbols.differ(each, given):
                    break
            else:
                shapes = " or ".join(dict.fromkeys(map(str, allowed)))
                message = f"positions must have shape {shapes}, got {tuple(given)}"
                if len(shape) == 2 and seq == 1 and not symbols.differ(given[:1], shape[:1]):
                    message += "; for packed (tokens, heads, channels) input, pass seq_dim=0"
                raise ValueError(message)
        if offsets is not None:
            count = offsets.numel()
            if offsets.dim() > 1 or symbols.holds((count != 1) & (count != batch)):
                raise ValueError(
                    f"offset must have shape () or ({batch},), got {tuple(offsets.shape)}"
                )

    def is_packed(self) -> bool:
        """Whether they are (tokens, heads), in which the would-be batch dim holds the heads."""
        return len(self.shape) == 2 and self.seq == 0 and not self.vary_by_row()

    def vary_by_row(self) -> bool:
        """Whether positions or offsets are given for each batch row."""
        if self.offsets is not None and self.offsets.numel() != 1:
            return True
        dims = self.position_dims()
        return bool(
            self.positions is not None and len(dims) > 1 and self.positions.shape[self.batch] != 1
        )


def check_seq_dim(name: str, source: Tensor, seq_dim: int | None, has_channels: bool) -> None:
    rank, shape = source.dim(), tuple(source.shape)
    last = rank - 1 - has_channels
    if last < 0:
        needed = "a sequence and channels" if has_channels else "a sequence dim"
        raise ValueError(f"{name} must have {needed}, got shape {shape}")
    if seq_dim is None:
        if has_channels and rank > 3:
            raise ValueError(
                f"seq_dim must be given for {name} of shape {shape}, got None: "
                "2 for (batch, heads, sequence, channels), 1 for (batch, sequence, heads, channels)"
            )
    elif not -rank <= seq_dim < rank or seq_dim % rank > last:
        raise ValueError(
            f"seq_dim must be in [0, {last}] or [{-rank}, {last - rank}] "
            f"for {name} of shape {shape}, got {seq_dim}"
        )


def check_dtypes(args: PositionArgs, device: torch.device) -> None:
    """All but the sizes of positions and offsets."""
    positions, offsets, spec = args.positions, args.offsets, parse(args.spec)
    if positions is not None:
        if spec.kind == "none":
            raise ValueError("positions must be None without an encoding, got a tensor")
        dtypes = checks.INTEGERS if spec.kind == "learned" else checks.INTEGERS + checks.FLOATS
        checks.operand("positions", positions, dtypes, device)
    elif spec.num_axes is not None:
        raise ValueError(
            f"positions must be given for an encoding over {spec.num_axes} axes, got None"
        )
    if offsets is not None:
        checks.operand("offset", offsets, checks.INTEGERS, device)
