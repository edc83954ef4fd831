"""A rotation by the caller's own cosines and sines."""

import copy
from typing import Any, overload

from torch import Tensor, fx, serialization

from pe_kernels.core import checks, private
from pe_kernels.core.spec import LAYOUTS
from pe_kernels.encodings import functional
from pe_kernels.ops.rope import out as rope_out_op
from pe_kernels.ops.rope.op import Angles


class RotaryTable:
    """Rotates as ``x * cos + swap(x) * sin``, where ``swap(u, v) = (-v, u)`` for each pair.

    It is not a module, and costs almost nothing to build: make one in each forward.

    Args:
        cos: Its last dim has an entry for each channel that rotates, or for each pair. Its other
            dims are those of ``positions``, or else it has the input's rank and broadcasts. Any
            floating dtype and any strides.
        sin: Of the same shape. Nothing is assumed of the values of either.
        layout: As for ``Rotary``.
        dim: Channels that rotate. None is all, from ``start`` on.
        start: As for ``Rotary``.

    Example:
        >>> import torch
        >>> table = RotaryTable(torch.tensor([[0.0]]), torch.tensor([[1.0]]), layout="half")
        >>> table(torch.tensor([[3.0, 4.0]]))
        tensor([[-4.,  3.]])
    """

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
        return rope_out_op.rope_out(x, k, spec, positions, offset, seq_dim, out, None, angles)

    def to(self, *args: Any, **kwargs: Any) -> "RotaryTable":
        """A table of ``cos.to(...)`` and ``sin.to(...)``. accelerate moves arguments by it."""
        moved = copy.copy(self)
        moved.cos, moved.sin = self.cos.to(*args, **kwargs), self.sin.to(*args, **kwargs)
        return moved

    def _describe(self, x: Tensor, k: Tensor | None) -> tuple[str, Angles]:
        spec = functional.table_spec(x, k, self.layout, self.dim, self.start)
        return spec, (None, self.cos, self.sin)

    def __repr__(self) -> str:
        shape = tuple(self.cos.shape) if isinstance(self.cos, Tensor) else self.cos
        return f"RotaryTable({shape}, layout={self.layout!r}, dim={self.dim}, start={self.start})"


# So that one can be an argument of a function that is exported, mapped or pipelined.
private.register_container(RotaryTable, ("cos", "sin"), ("layout", "dim", "start"))
# Loading one runs no code. An exported program stores its example inputs.
serialization.add_safe_globals([RotaryTable])
