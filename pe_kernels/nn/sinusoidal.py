"""Sines and cosines, added."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pe_kernels.core import checks
from pe_kernels.core.spec import describe
from pe_kernels.nn import methods
from pe_kernels.nn.encoding import Additive, Periodic, argument, frequency_argument


class Sinusoidal(Additive, Periodic):
    """Adds sines and cosines of the position, as in "Attention Is All You Need".

    Args:
        dim: Channels. An odd one has one more sine than cosines, or ends on a zero channel
            where there are only ``dim // 2`` frequencies.
        base: Frequency ``i`` is ``base ** (-2 * i / dim)``.
        layout: ``"interleaved"`` (sin, cos, sin, ...) or ``"half"`` (all sines, all cosines).
        cos_first: Puts the cosines before the sines.
        shift: Gives ``dim // 2`` frequencies, ``base ** (-i / (dim // 2 - shift))``.
        frequencies: Radians per position, one per pair. Replaces ``base`` and ``shift``.
        gain: Multiplies sine and cosine.
        seq_dim: The sequence dim, for calls that give none.

    Example:
        >>> Sinusoidal(2)(torch.ones(2, 2), scale=2.0)
        tensor([[2.0000, 3.0000],
                [2.8415, 2.5403]])
    """

    base = frequency_argument("base")
    shift = frequency_argument("shift")
    layout = argument("layout")
    cos_first = argument("cos_first")
    gain = argument("gain")

    def __init__(
        self,
        dim: int,
        *,
        base: float = 10000.0,
        layout: str = "interleaved",
        cos_first: bool = False,
        shift: float | None = None,
        frequencies: Sequence[float] | Tensor | None = None,
        gain: float = 1.0,
        seq_dim: int | None = None,
    ) -> None:
        super().__init__()
        self._spec = describe(
            "sinusoidal",
            dim=dim,
            layout=layout,
            base=base,
            shift=shift,
            frequencies=frequencies,
            gain=gain,
            cos_first=cos_first,
        )
        self._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)

    def table(self, positions: Tensor, *, dtype: torch.dtype = torch.float32) -> Tensor:
        """The encoding alone, ``(*positions.shape, dim)``.

        Example:
            >>> Sinusoidal(2).table(torch.tensor(0.5))
            tensor([0.4794, 0.8776])
        """
        return methods.table(positions, self._spec, dtype)
