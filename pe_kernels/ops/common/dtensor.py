"""Runs a call on DTensors: each rank computes the tokens that it holds, at their global positions.

A sharding rule registered with torch could not do this, because no rule can give each rank its own
offset. So an op's rule unwraps the tensors with a ``Mesh``, and wraps the outputs again.

A ``split`` says how the tokens are spread: for each dim of the mesh, the dim of the tokens that it
shards, or None. This file is imported only when a DTensor is met.
"""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from pe_kernels.core import angles, private
from pe_kernels.ops.common import layouts
from pe_kernels.ops.common.arguments import Arguments
from pe_kernels.ops.common.rows import RowArgs
from pe_kernels.ops.common.tokens import Tokens

Split = list[int | None]
Dims = Sequence[int | None]

_MAY_BE_WHOLE = ("positions", "offset", "cos", "sin", "scales", "seed", "token_numbers")


def run_rule(package: str, name: str, args: Arguments) -> Any:
    """Calls ``name`` of the package's ``dtensor``, for arguments among which is a DTensor."""
    dtensors = [x for x in args.tensors().values() if isinstance(x, DTensor)]
    rank = str([x.device_mesh.get_coordinate() for x in dtensors])
    return _run_rule(package, name, rank, **args.by_name())


# Dynamo cannot trace the checks. It records one call, which AOTAutograd then traces through.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _run_rule(package: str, name: str, rank: str, **fields: object) -> object:
    """A traced graph holds this rank's offsets, and ranks share a cache. ``rank`` parts them."""
    return getattr(importlib.import_module(f"{package}.dtensor"), name)(**fields)


private.mark_cacheable(_run_rule)


class Mesh:
    """The mesh that a call is on. Plain positions, offsets, ``cos`` and ``sin`` are whole."""

    def __init__(self, args: Arguments) -> None:
        named = args.tensors()
        first, mesh = next((n, x.device_mesh) for n, x in named.items() if isinstance(x, DTensor))
        for name, x in named.items():
            if isinstance(x, DTensor):
                if x.device_mesh != mesh:
                    raise ValueError(f"{name} must be on {mesh}, like {first}, got {x.device_mesh}")
            elif name not in _MAY_BE_WHOLE:
                # It could be the whole or this rank's part, and a wrong guess would go unnoticed.
                raise TypeError(f"{name} must be a DTensor, like {first}, got {type(x).__name__}")
        self._mesh = mesh
        self.holds_nothing = mesh.get_coordinate() is None  # this rank is outside the mesh

    def shards(self, x: Tensor, dims: Dims) -> Split:
        """For each dim of the mesh, the entry of ``dims`` for the dim of ``x`` that it shards."""
        assert isinstance(x, DTensor)
        is_strided = any(type(p) is not Shard and hasattr(p, "dim") for p in x.placements)
        if is_strided or not private.is_cut_in_mesh_order(x):
            dims = ()  # its shards are not the runs of tokens that ``span`` finds
        return [
            dims[p.dim] if type(p) is Shard and p.dim < len(dims) else None for p in x.placements
        ]

    def split(self, source: Tensor, tokens: Tokens) -> Split:
        """The input's own shards. Where it has none, those of its positions or offsets."""
        split = self.shards(source, range(len(tokens.shape)))
        for x, dims in _indices(tokens):
            if isinstance(x, DTensor):
                pairs = zip(split, self.shards(x, dims), strict=True)
                split = [theirs if own is None else own for own, theirs in pairs]
        return split

    def localize(self, tokens: Tokens, split: Split) -> dict[str, Any]:
        """This rank's positions and offsets, as arguments of a call."""
        positions, offsets = (
            None if x is None else self.local(x, split, dims) for x, dims in _indices(tokens)
        )
        offset = tokens.offset
        if positions is None and tokens.shape:
            start, _ = self.span(tokens.shape[tokens.seq], split, tokens.seq)
            offset = offset + start
            if isinstance(offset, int):
                offset = angles.signed(offset, 64)  # as the sum wraps on one process
        return {"positions": positions, "offsets": offsets, "offset": offset}

    def localize_rows(
        self, args: RowArgs, table: Tensor | None, tokens: Tokens, split: Split
    ) -> dict[str, Any]:
        """The same with the learned table and the dropout, for ``embed`` and ``add``."""
        local = self.localize(tokens, split)
        local["table"] = None if table is None else self.local(table, split, ())
        if args.seed is not None:
            local["seed"] = self._of_first_rank(args.seed)
            local["token_numbers"] = self._token_numbers(tokens, split, args.seed.device)
        return local

    def _token_numbers(self, tokens: Tokens, split: Split, device: torch.device) -> Tensor:
        """Of this rank's tokens among all, in row-major order."""
        numbers = torch.zeros((), dtype=torch.int64, device=device)
        for dim, size in enumerate(tokens.shape):
            start, length = self.span(size, split, dim)
            numbers = numbers.unsqueeze(-1) * size + torch.arange(length, device=device) + start
        return numbers

    def _of_first_rank(self, number: Tensor) -> Tensor:
        """A broadcast, written as a sum to which the others add zero, since that can be traced."""
        is_first = not any(self._mesh.get_coordinate() or ())
        parts = [Partial()] * self._mesh.ndim
        return DTensor.from_local(number * int(is_first), self._mesh, parts).full_tensor()

    def count_shards(self, split: Split, dim: int | None) -> int:
        return math.prod(self._mesh.size(n) for n, each in enumerate(split) if each == dim)

    def span(self, size: int, split: Split, dim: int) -> tuple[int, int]:
        """Where this rank's part of a dim starts, and its length, as ``torch.chunk`` cuts it."""
        start = 0
        for mesh_dim, index in enumerate(self._mesh.get_coordinate() or ()):
            if split[mesh_dim] == dim:
                count = self._mesh.size(mesh_dim)
                chunk = (size + count - 1) // count
                skipped = torch.sym_min(chunk * index, size)
                start, size = start + skipped, torch.sym_min(chunk, size - skipped)
        return start, size

    def local(self, x: Tensor, split: Split, dims: Dims) -> Tensor:
        """The part of ``x`` that this rank's tokens need. ``dims`` are its dims among theirs."""
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self._mesh)
        own = [dims.index(dim) if dim is not None and dim in dims else None for dim in split]
        x = self.respread(x, own)
        # Where ranks use the same values for different tokens, each finds a part of the gradient.
        gradient = [
            Partial() if dim is not None and placement.is_replicate() else placement
            for dim, placement in zip(split, x.placements, strict=True)
        ]
        local = x.to_local(grad_placements=gradient)
        expected = tuple(self.span(size, own, dim)[1] for dim, size in enumerate(x.shape))
        if local.shape != expected:
            raise ValueError(
                f"a DTensor of shape {tuple(x.shape)} must be cut as torch.chunk cuts it, with "
                f"{expected} on this rank, got {tuple(local.shape)}"
            )
        return local

    def unwrap(self, x: Tensor) -> Tensor:
        assert isinstance(x, DTensor)
        return x.to_local()

    def wrap(
        self, local: Tensor, split: Split, shape: Sequence[int], order: Sequence[int]
    ) -> Tensor:
        """As a DTensor of ``shape``, whose dims lie in memory in ``order``.

        A split along a dim past the last is one that is summed over.
        """
        placements, size = _placements(split, len(shape)), torch.Size(shape)
        stride = layouts.dense_strides(shape, order)
        return DTensor.from_local(local, self._mesh, placements, shape=size, stride=stride)

    def wrap_like(
        self, local: Tensor, split: Split, x: Tensor, shape: Sequence[int] | None = None
    ) -> Tensor:
        """The output for the input ``x``. A collective may have changed its order in memory."""
        local, order = layouts.in_order_of(x, local), layouts.memory_order(x)
        return self.wrap(local, split, x.shape if shape is None else shape, order)

    def wrap_nothing(self, split: Split, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """The same on a rank that is outside the mesh."""
        local, order = self.unwrap(x).clone(), layouts.memory_order(x)
        return self.wrap(local, split, x.shape if shape is None else shape, order)

    def respread(self, x: Tensor, split: Split) -> DTensor:
        assert isinstance(x, DTensor)
        placements = _placements(split, x.dim())
        if not private.is_cut_in_mesh_order(x):  # equal placements would hide that
            x = x.redistribute(self._mesh, [Replicate()] * self._mesh.ndim)
        return x if x.placements == placements else x.redistribute(self._mesh, placements)


def _placements(split: Split, rank: int) -> tuple[Placement, ...]:
    return tuple(
        Replicate() if dim is None else Shard(dim) if dim < rank else Partial() for dim in split
    )


def _indices(tokens: Tokens) -> list[tuple[Tensor | None, Dims]]:
    """Positions and offsets, with the dim of the tokens for each of theirs. None broadcasts."""
    dims: list[int | None] = list(tokens.position_dims())
    if (
        len(dims) == 2
        and tokens.positions is not None
        and tokens.positions.shape[tokens.batch] == 1
    ):
        dims[tokens.batch] = None
    per_row = tokens.offsets is not None and tokens.offsets.numel() != 1
    return [(tokens.positions, dims), (tokens.offsets, [tokens.batch] if per_row else [])]
