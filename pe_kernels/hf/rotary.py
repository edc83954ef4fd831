"""What runs in a patched decoder.

The rotary module hands out ``Angles`` where it gave cosine and sine tables, and attention's
rotation is replaced by one that takes them.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pe_kernels.hf import rebind, swap
from pe_kernels.hf.schedules import Schedule


class Angles:
    """Stands in for one of the tables that a rotary module returns.

    It is no tensor, so code that was not probed fails on it instead of computing something else.
    """

    def __init__(self, index: int, source: Any) -> None:
        self.index = index
        self.source = source

    def to(self, *args: Any, **kwargs: Any) -> "Angles":
        """Positions follow q to its device when they are used."""
        return self


def hand_out(source: Any, count: int | None) -> Angles | tuple[Angles, ...]:
    """Stand-ins for ``count`` tables, or for a lone one that is not in a tuple."""
    if count is None:
        return Angles(0, source)
    return tuple(Angles(index, source) for index in range(count))


def read_call(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Hashable, list[Tensor], Any]:
    """The form of a call, its tensors, and the source of its ``Angles`` if it has any."""
    form, tensors, source = [name, *kwargs], [], None
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            tensors.append(value)
            value = ("tensor", value.dim())
        elif isinstance(value, Angles):
            source = value.source
            value = ("angles", value.index)
        elif isinstance(value, list):  # M-RoPE's sections
            value = tuple(value)
        form.append(value)
    return tuple(form), tensors, source


@dataclass
class Convention:
    """What the probe found for one layer type."""

    schedule: Schedule
    axes: int | None  # the size of the positions' first dim, under M-RoPE
    seq_dims: dict[Hashable, int]  # for each form of call that was checked


class Positions:
    """The positions of one call of the model, and how to rotate by them."""

    def __init__(
        self, convention: Convention, module: nn.Module, positions: Tensor, layer_type: str | None
    ) -> None:
        self.seq_dims = convention.seq_dims
        self.rotate = convention.schedule.pick(module, positions, layer_type)
        if convention.axes is not None:
            positions = positions.expand(convention.axes, -1, -1).movedim(0, -1)
        self.positions = positions

    def apply(self, form: Hashable, tensors: list[Tensor]) -> Tensor | tuple[Tensor, ...]:
        if form not in self.seq_dims:
            raise RuntimeError(f"patch did not check a rotation called as {form}; use unpatch")
        positions = self.positions
        if positions.device != tensors[0].device:
            positions = positions.to(tensors[0].device)
        results = self.rotate(tensors, positions, self.seq_dims[form])
        return results[0] if len(results) == 1 else results


@dataclass
class RotaryState:
    """What a patched rotary module keeps."""

    by_layer_type: dict[str | None, Convention]
    tables: int | None  # as for hand_out


Conventions = RotaryState  # its name in the pickles of 0.1.0


class RotaryRole(swap.Role):
    """A rotary module that builds no table."""

    _pe: RotaryState

    def forward(
        self: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None
    ) -> Angles | tuple[Angles, ...]:
        convention = self._pe.by_layer_type.get(layer_type)
        if convention is None:  # layers of this type do not rotate
            return hand_out(None, self._pe.tables)
        return hand_out(Positions(convention, self, position_ids, layer_type), self._pe.tables)


class AttentionRole(swap.Role):
    """A module whose own ``forward`` runs with the globals named in the key replaced."""

    @classmethod
    def _subclass(cls, stock: type[nn.Module], key: tuple[str, ...]) -> type[nn.Module]:
        # A copy is reused only while the globals that it froze are still the file's.
        frozen = tuple(map(id, rebind.globals_read(stock.forward).values()))
        forward = _rotating(stock.forward, key, frozen)
        return swap.derive(cls, stock, (cls, stock), key, forward=forward)


@functools.cache
def _rotating(
    forward: Callable[..., Any], names: tuple[str, ...], frozen: tuple[int, ...]
) -> Callable[..., Any]:
    stock = rebind.globals_read(forward)
    return rebind.with_globals(forward, {name: _replacement(name, stock[name]) for name in names})


def _replacement(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    def rotate(*args: Any, **kwargs: Any) -> Any:
        form, tensors, positions = read_call(name, args, kwargs)
        return stock(*args, **kwargs) if positions is None else positions.apply(form, tensors)

    return rotate
