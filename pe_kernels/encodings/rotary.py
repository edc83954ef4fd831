"""Pairs of channels, rotated."""

from collections.abc import Sequence
from typing import cast, overload

from torch import Tensor

from pe_kernels.configs.rotation import rotary_arguments
from pe_kernels.core import checks
from pe_kernels.core.spec import Block, Spec
from pe_kernels.encodings.base import Periodic
from pe_kernels.ops.encode import encode


class Rotary(Periodic):
    """Rotates each pair of channels by its frequency times the position (RoPE).

    Args:
        dim: Channels that turn. Even.
        layout: ``"half"`` pairs ``(i, i + dim / 2)``, ``"interleaved"`` pairs ``(2i, 2i + 1)``.
            It has no default, because the wrong one fails silently.
        base: Frequency ``i`` is ``base ** (-2 * i / dim)``.
        frequencies: Radians per position, one per pair. Replaces ``base``.
        gain: Multiplies the channels that turn.
        start: Turns ``dim`` channels from here and copies the rest. Negative counts from the end.
        axes: The axis that each pair reads (M-RoPE). Positions then end in a dim of axes.

    Example:
        >>> import torch
        >>> Rotary(4, layout="half")(torch.tensor([[1.0, 0, 0, 0]]), offset=1)
        tensor([[0.5403, 0.0000, 0.8415, 0.0000]])
    """

    def __init__(
        self,
        dim: int,
        *,
        layout: str,
        base: float = 10000.0,
        frequencies: Sequence[float] | Tensor | None = None,
        gain: float = 1.0,
        start: int | None = None,
        axes: Sequence[int] | Tensor | None = None,
    ) -> None:
        super().__init__()
        block = Block(
            dim,
            layout,
            base,
            frequencies=cast("tuple[float, ...] | None", frequencies),
            gain=gain,
            axes=cast("tuple[int, ...] | None", axes),
        )
        self._text = Spec("rotary", (block,), start).text()

    @classmethod
    def from_config(
        cls,
        config: object,
        *,
        layout: str,
        layer_type: str | None = None,
        seq_len: int | None = None,
    ) -> "Rotary":
        """The rotation of a Hugging Face model, with its schedule evaluated in float64.

        Args:
            config: A transformers 4 or 5 config, or its dict. A ``text_config`` is followed.
            layout: The pairing, which is in the model's code and not in its config.
            layer_type: Such as ``"sliding_attention"``, where layers rotate differently.
            seq_len: The length to evaluate a dynamic or LongRoPE schedule at. Others ignore it.

        Raises:
            ValueError: The config has an unknown ``rope_type`` or lacks a key.

        Example:
            >>> scaling = {"rope_type": "linear", "factor": 2.0}
            >>> config = {"head_dim": 4, "rope_theta": 100.0, "rope_scaling": scaling}
            >>> Rotary.from_config(config, layout="half").frequencies.tolist()
            [0.5, 0.05]
        """
        return cls(layout=layout, **rotary_arguments(config, layer_type, seq_len))

    @overload
    def forward(
        self,
        x: Tensor,
        k: None = None,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        x: Tensor,
        k: Tensor,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    def forward(
        self,
        x: Tensor,
        k: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate ``x``, or ``x`` and ``k`` in one call.

        Args:
            x: ``(..., channels)``, with any strides.
            k: Like ``x``, with any number of heads.
            positions: ``(S,)``, or 2-D over the batch and sequence dims in the order of ``x``.
                None counts from 0.
            offset: Added to the positions: an int, or a tensor, scalar or ``(B,)``.
            seq_dim: The sequence dim. None is -2, and is refused for four or more dims.
        """
        return rotate(self._text, x, k, positions, offset, seq_dim)


def rotate(
    text: str,
    x: Tensor,
    k: Tensor | None,
    positions: Tensor | None,
    offset: int | Tensor,
    seq_dim: int | None,
) -> Tensor | tuple[Tensor, Tensor]:
    checks.tensor("x", x)
    if k is None:
        return encode(x, None, None, None, text, positions, offset, seq_dim)[0]
    x, k = encode(x, checks.tensor("k", k), None, None, text, positions, offset, seq_dim)
    return x, k
