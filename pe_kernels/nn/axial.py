"""Several encodings side by side, each reading one axis."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core import checks, private, symbols
from pe_kernels.core.spec import MAX_BLOCKS, Spec, field, parse
from pe_kernels.nn import methods
from pe_kernels.nn.encoding import Additive, Periodic, Rotating
from pe_kernels.nn.module import Setting
from pe_kernels.nn.rotary import Rotary
from pe_kernels.nn.sinusoidal import Sinusoidal


class Axial(Rotating, Periodic):
    """Lays encodings side by side along the channels, for images and video.

    Positions are required, and end in a dim with one entry per axis.

    Args:
        encodings: All ``Sinusoidal``, or all ``Rotary`` without ``start`` or ``axes``, and none
            with a ``seq_dim``, a hook or a ``forward`` of its own. Each pairs channels within its
            own block.
        axes: The axis that each encoding reads. By default the k-th reads axis k.
        seq_dim: The sequence dim, for calls that give none.

    Example:
        >>> Axial(Sinusoidal(2), Sinusoidal(2)).table(torch.tensor([0, 1]))
        tensor([0.0000, 1.0000, 0.8415, 0.5403])
    """

    encodings = Setting(lambda axial: axial._parts)
    axes = Setting(lambda axial: _axes(axial._spec))

    def __init__(
        self,
        *encodings: Sinusoidal | Rotary,
        axes: Sequence[int] | None = None,
        seq_dim: int | None = None,
    ) -> None:
        super().__init__()
        if not encodings:
            raise ValueError("encodings must hold at least one encoding, got none")
        checks.integer("the number of encodings", len(encodings), 1, MAX_BLOCKS)
        self._rotates = isinstance(encodings[0], Rotary)
        if not all(isinstance(each, Rotary if self._rotates else Sinusoidal) for each in encodings):
            names = ", ".join(type(each).__name__ for each in encodings)
            raise TypeError(f"encodings must be all Sinusoidal or all Rotary, got {names}")
        axes = range(len(encodings)) if axes is None else axes
        axes = checks.sequence("axes", axes, [len(encodings)], "one per encoding")
        for each in encodings:
            if any(field(each._spec, name) is not None for name in ("start", "num_axes")):
                raise ValueError(f"encodings must have neither start nor axes, got {each}")
            if each._pe_seq_dim is not None:
                raise ValueError(
                    f"encodings must have no seq_dim of their own, got {each}; give it to the Axial"
                )
        self._parts = encodings  # no children, since they are never called
        self._check_parts()
        self._spec = _joined(tuple(each._spec for each in encodings), symbols.constant(tuple(axes)))
        self._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        k: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        out: Tensor | tuple[Tensor, Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """As ``Sinusoidal.forward``, or as ``Rotary.forward``, with the arguments of that one."""
        self._check_parts()
        place: dict[str, Any] = {"positions": positions, "offset": offset, "seq_dim": seq_dim}
        if self._rotates:
            if scale is not None:
                raise TypeError(f"scale is for an Axial of Sinusoidal, got {scale} for Rotary")
            if checks.probability("dropout", dropout):
                raise TypeError(f"dropout is for an Axial of Sinusoidal, got {dropout} for Rotary")
            return super().forward(x, k, out=out, **place)  # type: ignore[arg-type]
        if k is not None or out is not None:
            self._require_rotation("out" if k is None else "k")
        scale = 1.0 if scale is None else scale
        return Additive.forward(self, x, scale=scale, dropout=dropout, **place)  # type: ignore[arg-type]

    _forwards = (forward,)

    def table(self, positions: Tensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """The encoding alone, ``(*positions.shape[:-1], dim)``."""
        if self._rotates:
            raise TypeError("table is for an Axial of Sinusoidal, got one of Rotary")
        return methods.table(positions, self._spec, dtype)


@private.constant
def _joined(texts: tuple[str, ...], axes: tuple[int, ...]) -> str:
    blocks = []
    for text, axis in zip(texts, axes, strict=True):
        (block,) = parse(text).blocks
        blocks.append(dataclasses.replace(block, axes=(axis,) * len(block.inv_freq)))
    return Spec(parse(texts[0]).kind, tuple(blocks)).text()


@private.constant
def _axes(text: str) -> tuple[int, ...]:
    return tuple(max(block.axes or (), default=0) for block in parse(text).blocks)
