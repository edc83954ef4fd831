"""Pairs of channels, rotated."""

from collections.abc import Iterable, Sequence

from torch import Tensor

from pe_kernels.configs import rotary_arguments
from pe_kernels.core import checks
from pe_kernels.core.spec import describe
from pe_kernels.nn.encoding import Periodic, Rotating, argument, frequency_argument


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
        self._spec = describe(
            "rotary",
            dim=dim,
            layout=layout,
            base=base,
            frequencies=frequencies,
            gain=gain,
            axes=axes,
            start=start,
        )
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
