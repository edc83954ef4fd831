"""What runs in the patched rotary module of a text model."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.hf import copies, rebind, swap
from pe_kernels.hf.angles import Positions, StockTables, hand_out
from pe_kernels.hf.attention import AttentionRole
from pe_kernels.hf.schedules import Fixed, Schedule
from pe_kernels.hf.standins import warn

__all__ = ["AttentionRole", "Convention", "RotaryRole", "RotaryState"]  # 0.1.0's pickles look here


@dataclass
class Convention:
    """What the probe found for one layer type."""

    schedule: Schedule
    axes: int | None  # the size of the positions' first dim, under M-RoPE
    seq_dims: dict[Hashable, int]  # for each form of call that was checked
    token_dim: int | None = None  # of the tables, if it is that of the positions too
    skips_leading_tokens: bool = False  # whether q may have more than the tables, as in DINOv3


def kept(positions: Tensor) -> Tensor:
    """Backward reads positions again, where stock has its tables, so the caller's will not do."""
    return positions.clone() if torch.is_grad_enabled() else positions


def positions_of(
    convention: Convention, module: nn.Module, position_ids: Tensor, layer_type: str | None
) -> Positions:
    rotate = convention.schedule.pick(module, position_ids, layer_type)
    if convention.axes is not None:
        position_ids = position_ids.expand(convention.axes, -1, -1).movedim(0, -1)
    return Positions(convention, rotate, position_ids)


@dataclass
class RotaryState:
    """What a patched rotary module keeps."""

    by_layer_type: dict[str | None, Convention]
    tables: int | None  # as for hand_out
    settings: swap.Settings = field(default=(), kw_only=True)

    def pairs_as(self, other: "RotaryState") -> bool:
        """Whether they agree in all but frequencies, which a cast may have rounded since."""
        return self._outline() == other._outline()

    def _outline(self) -> tuple[Any, ...]:
        return self.tables, {
            kind: (each.axes, each.seq_dims, type(each.schedule), each.schedule.pairs)
            for kind, each in self.by_layer_type.items()
        }


Conventions = RotaryState  # its name in the pickles of 0.1.0

OUTDATED = (
    "the code or a setting of a patched rotary module has changed, so it builds tables as stock "
    "does; call pe_kernels.hf.patch again"
)


class TablelessRole(swap.Role):
    """A rotary module that builds no table."""

    _pe: RotaryState

    @classmethod
    def _subclass(cls, stock: type[nn.Module], key: Any) -> type[nn.Module]:
        bindings, methods = rebind.bindings(stock.forward, None), rebind.methods_called(stock)
        return swap.derive(cls, stock, (cls, stock), key, bindings, methods=methods)

    def _is_outdated(self: Any) -> bool:
        return swap.Role._is_outdated(self) or not swap.still_has(self, self._pe.settings)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and not torch.compiler.is_compiling():
            # The other schedules assign to their own buffers as they run.
            is_fixed = all(type(x.schedule) is Fixed for x in self._pe.by_layer_type.values())
            if is_fixed and _may_differ(getattr(self, name, None), value):
                warn(
                    f"a patched rotary module keeps its frequencies, so the new {name} has no "
                    "effect; to apply it, call pe_kernels.hf.unpatch and then patch"
                )
        super().__setattr__(name, value)


def _may_differ(old: object, new: Tensor) -> bool:
    """By more than a move or a cast. ``module.inv_freq /= 4`` assigns the tensor that it wrote."""
    if not isinstance(old, Tensor) or old.is_meta or new.is_meta:
        return False
    return old is new or old.shape != new.shape or not copies.equal_but_for_a_cast(old, new)


class RotaryRole(TablelessRole):
    """That of a text model."""

    def forward(self: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        named = () if layer_type is None else (layer_type,)
        convention = self._pe.by_layer_type.get(layer_type)
        if self._is_outdated():
            warn(OUTDATED)
        elif convention is not None:  # or else layers of this type do not rotate
            position_ids = kept(position_ids)
            tables = StockTables(self._stock.forward, self, x, position_ids, *named)
            source = positions_of(convention, self, position_ids, layer_type)
            return hand_out([source], tables, self._pe.tables)
        return self._stock.forward(self, x, position_ids, *named)
