"""What the encodings share."""

from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.core import checks, private
from pe_kernels.core.spec import Spec, changed_fields, parse
from pe_kernels.ops.encode import encode


class Encoding(nn.Module):
    """An encoding keeps its conventions as one string, and so never changes."""

    _text: str

    @property
    def _spec(self) -> Spec:
        return parse(self._text)

    def _learned_rows(self) -> Tensor | None:
        return None

    def _add_to(
        self, x: Any, positions: Any, offset: Any, seq_dim: Any, scale: Any, dropout: Any
    ) -> Tensor:
        if not self.training:
            checks.probability("dropout", dropout)
            dropout = 0.0
        x, rows = checks.tensor("x", x), self._learned_rows()
        return encode(
            x, None, None, rows, self._text, positions, offset, seq_dim, scale, dropout=dropout
        )[0]


class Additive(Encoding):
    """An encoding that is added to its input."""

    def forward(
        self,
        x: Tensor,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
        scale: float = 1.0,
        dropout: float = 0.0,
    ) -> Tensor:
        """Return ``scale * x + encoding``, rounded once.

        Args:
            x: ``(..., channels)``, with any strides.
            positions: ``(S,)``, or 2-D over the batch and sequence dims in the order of ``x``.
                None counts from 0.
            offset: Added to the positions: an int, or a tensor, scalar or ``(B,)``.
            seq_dim: The sequence dim. None is -2, and is refused for four or more dims.
            scale: Multiplies ``x``, not the encoding.
            dropout: In training mode, the probability that an element of the result is dropped.
        """
        return self._add_to(x, positions, offset, seq_dim, scale, dropout)


class Periodic(Encoding):
    """An encoding made of sines and cosines."""

    @property
    def dim(self) -> int:
        """The number of channels that it covers."""
        return _dim(self._text)

    @property
    def frequencies(self) -> Tensor:
        """Radians per position, one per pair, as a new float64 tensor on the CPU."""
        values = [each for block in self._spec.blocks for each in block.ladder]
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    def extra_repr(self) -> str:
        spec = self._spec
        described = [changed_fields(block) for block in spec.blocks]
        if spec.start is not None:
            described[0]["start"] = spec.start
        return "\n".join(
            ", ".join(
                f"{name}=({len(value)} values)" if isinstance(value, tuple) else f"{name}={value!r}"
                for name, value in fields.items()
            )
            for fields in described
        )

    def _table(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        checks.tensor("positions", positions)
        checks.dtype("dtype", dtype, checks.FLOATS)
        shape, axes, dim = positions.shape, _num_axes(self._text), self.dim
        if axes is not None:
            if positions.dim() == 0 or shape[-1] != axes:
                raise ValueError(f"positions must have shape (..., {axes}), got {tuple(shape)}")
            shape = shape[:-1]
        flat = positions.reshape(-1) if axes is None else positions.reshape(-1, axes)
        zeros = flat.new_zeros(dim, dtype=dtype).expand(flat.shape[0], dim)
        return encode(zeros, None, None, None, self._text, flat, 0, 0)[0].view(*shape, dim)


@private.constant
def _dim(text: str) -> int:
    return parse(text).dim


@private.constant
def _num_axes(text: str) -> int | None:
    return parse(text).num_axes
