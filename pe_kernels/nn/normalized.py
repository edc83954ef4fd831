"""The simplest baseline."""

from pe_kernels.core import checks
from pe_kernels.core.spec import describe
from pe_kernels.nn.encoding import Additive, Fixed, argument


class Normalized(Additive, Fixed):
    """Adds ``position / length`` to every channel.

    Example:
        >>> import torch
        >>> Normalized(4)(torch.zeros(2, 3))
        tensor([[0.0000, 0.0000, 0.0000],
                [0.2500, 0.2500, 0.2500]])
    """

    length = argument("length")

    def __init__(self, length: float, *, seq_dim: int | None = None) -> None:
        super().__init__()
        self._spec = describe("normalized", length=length)
        self._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)

    def extra_repr(self) -> str:
        return f"length={self.length:g}{self._described_seq_dim()}"
