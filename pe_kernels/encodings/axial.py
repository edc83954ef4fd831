"""Several encodings side by side, each reading one axis."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from pe_kernels.core import checks, private, settings, symbols
from pe_kernels.core.spec import MAX_BLOCKS, Spec, changed_fields, field, parse
from pe_kernels.encodings import functional
from pe_kernels.encodings.base import Periodic, Rotating
from pe_kernels.encodings.rotary import Rotary
from pe_kernels.encodings.sinusoidal import Sinusoidal
from pe_kernels.ops.rope import op as rope_op
from pe_kernels.ops.rope import out as rope_out_op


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

    encodings = settings.read_only("encodings", lambda axial: axial._parts)
    axes = settings.read_only("axes", lambda axial: _axes(axial._spec))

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
        axes = range(len(encodings)) if axes is None else checks.sequence("axes", axes)
        if len(axes) != len(encodings):
            raise ValueError(
                f"axes must have {len(encodings)} entries, one per encoding, got {len(axes)}"
            )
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
        out: Tensor | tuple[Tensor, Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """As ``Sinusoidal.forward``, or as ``Rotary.forward``, with the arguments of that one."""
        self._check_parts()
        if self._rotates:
            if scale is not None:
                raise TypeError(f"scale is for an Axial of Sinusoidal, got {scale} for Rotary")
            if checks.probability("dropout", dropout):
                raise TypeError(f"dropout is for an Axial of Sinusoidal, got {dropout} for Rotary")
            if self._pe_seq_dim is not None:
                seq_dim = functional.or_own(seq_dim, self._pe_seq_dim)
            if out is None:
                return rope_op.rope(x, k, self._spec, positions, offset, seq_dim)
            return rope_out_op.rope_out(x, k, self._spec, positions, offset, seq_dim, out)
        if k is not None or out is not None:
            self._require_rotation("out" if k is None else "k")
        return self._add_to(x, positions, offset, seq_dim, 1.0 if scale is None else scale, dropout)

    _forwards = (forward,)

    def table(self, positions: Tensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """The encoding alone, ``(*positions.shape[:-1], dim)``."""
        if self._rotates:
            raise TypeError("table is for an Axial of Sinusoidal, got one of Rotary")
        return functional.table(positions, self._spec, dtype)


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


def parts_of(spec: Spec) -> tuple[Sinusoidal | Rotary, ...]:
    """New modules, equal to those that were given."""
    kind = Rotary if spec.kind == "rotary" else Sinusoidal
    blocks = (dataclasses.replace(block, axes=None) for block in spec.blocks)
    return tuple(kind(**changed_fields(block)) for block in blocks)
