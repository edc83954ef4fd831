"""Pairs of channels, rotated."""

from collections.abc import Iterable, Sequence
from typing import overload

from torch import Tensor

from pe_kernels.configs import rotary_arguments
from pe_kernels.core import checks
from pe_kernels.core.spec import describe
from pe_kernels.encodings import functional
from pe_kernels.encodings.base import Periodic, Rotating, argument, frequency_argument
from pe_kernels.ops.rope import op as rope_op
from pe_kernels.ops.rope import out as rope_out_op


class Rotary(Rotating, Periodic):
    """Rotates each pair of channels by its frequency times the position (RoPE).

    Args:
        dim: Channels that rotate. Even.
        layout: ``"half"`` pairs ``(i, i + dim / 2)``, ``"interleaved"`` pairs ``(2i, 2i + 1)``.
            It has no default, because the wrong one fails silently.
        base: Frequency ``i`` is ``base ** (-2 * i / dim)``.
        frequencies: Radians per position, one per pair. Replaces ``base``.
        gain: Multiplies the channels that rotate.
        start: Rotates ``dim`` channels from here and copies the rest. Negative counts from the end.
        axes: The axis that each pair reads (M-RoPE). Positions then end in a dim of axes.
        seq_dim: The sequence dim, for calls that give none.

    Example:
        >>> import torch
        >>> Rotary(4, layout="half")(torch.tensor([[1.0, 0, 0, 0]]), offset=1)
        tensor([[0.5403, 0.0000, 0.8415, 0.0000]])
    """

    _rotates = True

    base = frequency_argument("base")
    layout = argument("layout")
    gain = argument("gain")
    start = argument("start")
    axes = argument("axes")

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
        seq_dim: int | None = None,
    ) -> None:
        super().__init__()
        block = (dim, layout, base, None, frequencies, gain, False, axes)
        self._spec = describe("rotary", block, start)
        self._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)

    @classmethod
    def from_config(
        cls,
        config: object,
        *,
        layout: str,
        layer_type: str | None = None,
        seq_len: int | None = None,
        seq_dim: int | None = None,
        ignore: Iterable[str] = (),
    ) -> "Rotary":
        """The rotation of a published model, with its RoPE scaling evaluated in float64.

        A key that bears on position is applied or refused.

        Args:
            config: A config of transformers or diffusers, a dict, a namespace or a dataclass, or
                the path of a ``config.json``, a ``params.json`` or their folder. A nested text
                model is followed.
            layout: The pairing, which is in the model's code and seldom in its config.
            layer_type: Such as ``"sliding_attention"``, where layers rotate differently.
            seq_len: The length to evaluate dynamic or LongRoPE scaling at. Others ignore it.
            seq_dim: The sequence dim, for calls that give none.
            ignore: Keys to go without.

        Raises:
            ValueError: The config lacks a key, has one that cannot be applied, contradicts itself,
                or does not rotate.

        Example:
            >>> scaling = {"rope_type": "linear", "factor": 2.0}
            >>> config = {"head_dim": 4, "rope_theta": 100.0, "rope_scaling": scaling}
            >>> Rotary.from_config(config, layout="half").frequencies.tolist()
            [0.5, 0.05]
        """
        arguments = rotary_arguments(config, layout, layer_type, seq_len, ignore)
        if seq_dim is not None:  # the constructor of a subclass may not take it
            arguments["seq_dim"] = seq_dim
        return cls(**arguments)

    @overload
    def forward(
        self,
        x: Tensor,
        k: None = None,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
        out: Tensor | None = None,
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
        out: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]: ...

    def forward(
        self,
        x: Tensor,
        k: Tensor | None = None,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
        out: Tensor | tuple[Tensor, Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate ``x``, or ``x`` and ``k`` in one call.

        Args:
            x: ``(..., channels)``, with any strides.
            k: Like ``x``, with any number of heads. With ``start``, its width may differ too.
            positions: ``(S,)``, or 2-D over the batch and sequence dims in the order of ``x``.
                None counts from 0.
            offset: Added to the positions: an int, or a tensor, scalar or ``(B,)``.
            seq_dim: The sequence dim. None is the module's own, or else -2, which is refused for
                four or more dims.
            out: Where to write: a tensor, or a pair if ``k`` is given. Each is its input, to rotate
                it in place, or overlaps no other argument. The call must need no gradient.
        """
        if self._pe_seq_dim is not None:
            seq_dim = functional.or_own(seq_dim, self._pe_seq_dim)
        if out is None:
            return rope_op.rope(x, k, self._spec, positions, offset, seq_dim)
        return rope_out_op.rope_out(x, k, self._spec, positions, offset, seq_dim, out)

    _forwards = (forward,)
