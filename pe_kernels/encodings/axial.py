"""Several encodings side by side, each reading one axis."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from pe_kernels.core import checks
from pe_kernels.core.spec import Spec
from pe_kernels.encodings.base import Periodic
from pe_kernels.encodings.rotary import Rotary, rotate
from pe_kernels.encodings.sinusoidal import Sinusoidal


class Axial(Periodic):
    """Lays encodings side by side along the channels, for images and video.

    Positions are required, and end in a dim with one entry per axis.

    Args:
        encodings: All ``Sinusoidal``, or all ``Rotary`` without ``start`` or ``axes``.
            Each pairs channels within its own block.
        axes: The axis that each encoding reads. By default the k-th reads axis k.

    Example:
        >>> Axial(Sinusoidal(2), Sinusoidal(2)).table(torch.tensor([0, 1]))
        tensor([0.0000, 1.0000, 0.8415, 0.5403])
    """

    def __init__(self, *encodings: Sinusoidal | Rotary, axes: Sequence[int] | None = None) -> None:
        super().__init__()
        if not encodings:
            raise ValueError("encodings must hold at least one encoding, got none")
        self._rotates = isinstance(encodings[0], Rotary)
        if not all(isinstance(each, Rotary if self._rotates else Sinusoidal) for each in encodings):
            names = ", ".join(type(each).__name__ for each in encodings)
            raise TypeError(f"encodings must be all Sinusoidal or all Rotary, got {names}")
        axes = range(len(encodings)) if axes is None else checks.sequence("axes", axes)
        if len(axes) != len(encodings):
            raise ValueError(
                f"axes must have {len(encodings)} entries, one per encoding, got {len(axes)}"
            )
        blocks = []
        for encoding, axis in zip(encodings, axes, strict=True):
            spec = encoding._spec
            if spec.start is not None or spec.num_axes is not None:
                raise ValueError(f"encodings must have neither start nor axes, got {encoding}")
            (block,) = spec.blocks
            blocks.append(dataclasses.replace(block, axes=(axis,) * len(block.ladder)))
        self._text = Spec(spec.kind, tuple(blocks)).text()

    def forward(
        self,
        x: Tensor,
        k: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """As ``Sinusoidal.forward``, or as ``Rotary.forward``, with the arguments of that one."""
        if self._rotates:
            if scale is not None:
                raise TypeError(f"scale is for an Axial of Sinusoidal, got {scale} for Rotary")
            if checks.probability("dropout", dropout):
                raise TypeError(f"dropout is for an Axial of Sinusoidal, got {dropout} for Rotary")
            return rotate(self._text, x, k, positions, offset, seq_dim)
        if k is not None:
            raise TypeError("k is for an Axial of Rotary, got one for Sinusoidal")
        return self._add_to(x, positions, offset, seq_dim, 1.0 if scale is None else scale, dropout)

    def table(self, positions: Tensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """The encoding alone, ``(*positions.shape[:-1], dim)``."""
        if self._rotates:
            raise TypeError("table is for an Axial of Sinusoidal, got one of Rotary")
        return self._table(positions, dtype)
