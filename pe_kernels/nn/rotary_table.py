"""A rotation by the caller's own cosines and sines."""

import copy
from typing import Any, overload

from torch import Tensor, fx

from pe_kernels.core import checks, private
from pe_kernels.core.spec import LAYOUTS
from pe_kernels.nn import methods
from pe_kernels.ops.rope import call as rope_call


class RotaryTable:
    """Rotates as ``x * cos + swap(x) * sin``, where ``swap(u, v) = (-v, u)`` for each pair.

    It is not a module, and costs almost nothing to build: make one in each forward.

    Args:
        cos: Its last dim has an entry for each channel that rotates, or for each pair. Its other
            dims are those of ``positions``, or else it has the input's rank and broadcasts. Any
            floating dtype and any strides.
        sin: Of the same shape. Nothing is assumed of the values of either.
        layout: As for ``Rotary``.
        dim: Channels that rotate. None is all, from ``start`` on. With a ``start`` of 0 or more and
            an entry for each pair, it must be given.
        start: As for ``Rotary``.

    Example:
        >>> import torch
        >>> table = RotaryTable(torch.tensor([[0.0]]), torch.tensor([[1.0]]), layout="half")
        >>> table(torch.tensor([[3.0, 4.0]]))
        tensor([[-4.,  3.]])
    """

    _pe_seq_dim = None  # unlike the other rotations, it has none of its own

    def __init__(
        self,
        cos: Tensor,
        sin: Tensor,
        *,
        layout: str,
        dim: int | None = None,
        start: int | None = None,
    ) -> None:
        for name, table in (("cos", cos), ("sin", sin)):
            if not isinstance(table, (Tensor, fx.Proxy)):
                raise checks.wrong_type(name, table, "a tensor")
        self.cos, self.sin = cos, sin
        self.layout = checks.choice("layout", layout, LAYOUTS)
        self.dim, self.start = dim, start

    @overload
    def __call__(
        self, x: Tensor, k: None = None, *, seq_dim: int | None = None, out: Tensor | None = None
    ) -> Tensor: ...

    @overload
    def __call__(
        self,
        x: Tensor,
        k: Tensor,
        *,
        seq_dim: int | None = None,
        out: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    def __call__(
        self,
        x: Tensor,
        k: Tensor | None = None,
        *,
        seq_dim: int | None = None,
        out: Tensor | tuple[Tensor, Tensor] | None = None,
        positions: None = None,
        offset: int = 0,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """As ``Rotary.forward``. The table stands for ``positions`` and ``offset``, which raise."""
        spec, angles = self._describe(x, k)
        return rope_call.rope(  # type: ignore[no-any-return]
            x, k, spec, positions=positions, offset=offset, seq_dim=seq_dim, out=out, angles=angles
        )

    def to(self, *args: Any, **kwargs: Any) -> "RotaryTable":
        """A table of ``cos.to(...)`` and ``sin.to(...)``. accelerate moves arguments by it."""
        moved = copy.copy(self)
        moved.cos, moved.sin = self.cos.to(*args, **kwargs), self.sin.to(*args, **kwargs)
        return moved

    def _is_fusable(self) -> bool:
        return type(self).__call__ is RotaryTable.__call__

    def _describe(self, x: Tensor, k: Tensor | None) -> tuple[str, rope_call.Angles]:
        spec = methods.table_spec(x, k, self.layout, self.dim, self.start, self.cos)
        return spec, {"cos": self.cos, "sin": self.sin}

    def __repr__(self) -> str:
        shape = tuple(self.cos.shape) if isinstance(self.cos, Tensor) else self.cos
        return f"RotaryTable({shape}, layout={self.layout!r}, dim={self.dim}, start={self.start})"


# So that one can be an argument of a function that is exported, mapped or pipelined.
private.register_container(RotaryTable, ("cos", "sin"), ("layout", "dim", "start"))
