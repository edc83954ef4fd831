"""Stand-ins for the cosine and sine tables, which carry positions to the rotation instead."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.core import private
from pe_kernels.hf.norms import Waiting
from pe_kernels.hf.standins import StandIn

_ALL = slice(None)


class Positions:
    """The tokens that some tables are for, and how to rotate by them.

    Args:
        convention: What the probe found: a ``Convention``.
        rotate: What its schedule picked for this call of the model.
        origin: The positions that these were joined from, or cut from and by what.
    """

    def __init__(
        self, convention: Any, rotate: Any, positions: Tensor, origin: tuple[Any, ...] = ()
    ) -> None:
        self.convention, self.seq_dims = convention, convention.seq_dims
        self.rotate, self.positions, self.origin = rotate, positions, origin

    def same_as(self, other: "Positions") -> bool:
        if self is other:
            return True
        if not self.origin or len(self.origin) != len(other.origin):
            return False
        return all(_same(a, b) for a, b in zip(self.origin, other.origin, strict=True))

    def apply(self, form: Hashable, tensors: Sequence[Any]) -> Tensor | tuple[Tensor, ...]:
        positions, seq_dim, first = self.positions, self.seq_dims[form], tensors[0]
        if isinstance(first, Waiting):
            first = first.raw
        if positions.device != first.device:
            positions = positions.to(first.device)
        if self.convention.skips_leading_tokens:
            length = tensors[0].shape[seq_dim]
            positions = nn.functional.pad(positions, (0, 0, length - positions.shape[0], 0))
        results = self.rotate(tensors, positions, seq_dim)
        return results[0] if len(results) == 1 else results  # type: ignore[no-any-return]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Positions) and isinstance(b, Positions):
        return a.same_as(b)
    if isinstance(a, slice) and isinstance(b, slice):
        return (a.start, a.stop, a.step) == (b.start, b.stop, b.step)
    return a is b


class StockTables:
    """The result of a rotary module's own ``forward``, which runs only if it is asked for."""

    def __init__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self.forward, self.args, self.kwargs = forward, args, kwargs

    def get(self, index: int) -> Tensor:
        tables = self.forward(*self.args, **self.kwargs)
        return tables if isinstance(tables, Tensor) else tables[index]


class Angles(StandIn):
    """One of the tables that a rotary module returns.

    It stays a stand-in when it is moved, cast, or cut or joined along its tokens.

    Args:
        index: Its place among those tables.
        make: Gives the real table, from those of ``parents``.
    """

    def __init__(
        self,
        index: int,
        source: Positions,
        make: Callable[..., Tensor],
        parents: Sequence["Angles"] = (),
    ) -> None:
        self.index, self.source, self.make, self.parents = index, source, make, parents
        self.table: Tensor | None = None
        self.edits: int | None = None

    def real(self) -> Tensor:
        """It remembers nothing, which a compiled checkpoint would refuse as a side effect."""
        return self._made([each.real() for each in self.parents])

    def used_for(self, purpose: str) -> Tensor:
        parents = [each.used_for(purpose) for each in self.parents]
        if torch.compiler.is_compiling():
            self.table = self._made(parents)
        else:
            with torch.inference_mode(False):  # or its edits would not be counted
                is_new, self.table = self.table is None, self._made(parents)
            self.edits = private.edit_count(self.table) if is_new else self.edits
        return self.table

    def _made(self, parents: list[Tensor]) -> Tensor:
        """Made each time, because selective checkpointing counts on the same ops in each run."""
        table = self.make(*parents)
        return table if self.table is None else self.table

    def stands_for(self, source: Positions) -> bool:
        if self.source is source and self.table is None and not self.parents:
            return True
        return self.source.same_as(source) and not self.may_be_edited()

    def may_be_edited(self) -> bool:
        """Whether foreign code may have written to the real table, which then has the last word."""
        if self.table is not None and (
            self.edits is None
            or torch.compiler.is_compiling()
            or self.edits != private.edit_count(self.table)
        ):
            return True
        return bool(self.parents) and any(each.may_be_edited() for each in self.parents)

    def to(self, *args: Any, **kwargs: Any) -> "Angles":
        """Positions follow q to its device when they are used."""
        return type(self)(self.index, self.source, functools.partial(_to, args, kwargs), [self])

    def __getitem__(self, key: Any) -> Any:
        source, dim = self.source, self.source.convention.token_dim
        keys = key if isinstance(key, tuple) else (key,)
        if dim is None or not _picks_tokens(keys, dim):
            return self.used_for("indexing")[key]
        positions = source.positions[keys[: dim + 1]]
        cut = Positions(source.convention, source.rotate, positions, (source, keys[dim]))
        return type(self)(self.index, cut, functools.partial(_index, key), [self])

    def joined(self, parts: Sequence[Any], dim: int) -> "Angles | None":
        source = self.source
        if dim != source.convention.token_dim or not all(
            isinstance(each, Angles)
            and each.index == self.index
            and each.source.convention is source.convention
            and each.source.rotate is source.rotate
            for each in parts
        ):
            return None
        sources = tuple(each.source for each in parts)
        positions = torch.cat(_in_one_dtype([each.positions for each in sources]), dim)
        whole = Positions(source.convention, source.rotate, positions, sources)
        return type(self)(self.index, whole, functools.partial(_cat, dim), list(parts))


def _picks_tokens(keys: tuple[Any, ...], dim: int) -> bool:
    if not dim < len(keys) <= dim + 2:
        return False
    others = (*keys[:dim], *keys[dim + 1 :])
    picks = keys[dim]
    is_list = isinstance(picks, slice) or (isinstance(picks, Tensor) and picks.dim() == 1)
    return is_list and all(_same(each, _ALL) for each in others)


def _in_one_dtype(positions: list[Tensor]) -> list[Tensor]:
    if all(each.dtype == positions[0].dtype for each in positions):
        return positions
    return [each.double() for each in positions]  # float32 would round large integers


def _to(args: Any, kwargs: Any, table: Tensor) -> Tensor:
    return table.to(*args, **kwargs)


def _index(key: Any, table: Tensor) -> Tensor:
    return table[key]


def _cat(dim: int, *tables: Tensor) -> Tensor:
    return torch.cat(tables, dim)


def hand_out(
    sources: Sequence[Positions], tables: StockTables, count: int | None, kind: type = Angles
) -> Any:
    """Stand-ins for ``count`` tables, or for a lone one that is not in a tuple.

    The tables share one source, or else each has its own.
    """
    made = tuple(
        kind(
            index, sources[index % len(sources)], functools.partial(StockTables.get, tables, index)
        )
        for index in range(count or 1)
    )
    return made[0] if count is None else made


def read_call(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Hashable, list[Any], list[Angles]]:
    """The form of a call, its tensors with any that wait for their norm, and its tables."""
    form: list[Any] = [name, *kwargs]
    tensors: list[Any] = []
    tables: list[Angles] = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Angles):
            tables.append(value)
            value = ("angles", value.index)
        elif isinstance(value, (Tensor, Waiting)):
            tensors.append(value)
            value = ("tensor", value.dim())
        elif isinstance(value, (tuple, list)):  # the tables together, or M-RoPE's sections
            tables += [each for each in value if isinstance(each, Angles)]
            value = tuple(("angles", x.index) if isinstance(x, Angles) else x for x in value)
        form.append(value)
    return tuple(form), tensors, tables


def holds_tables(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    for value in (*args, *kwargs.values()):
        if isinstance(value[0] if isinstance(value, (tuple, list)) and value else value, Angles):
            return True
    return False
