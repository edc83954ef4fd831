"""The simplest baseline."""

from pe_kernels.core.spec import Spec
from pe_kernels.encodings.base import Additive


class Normalized(Additive):
    """Adds ``position / length`` to every channel.

    Example:
        >>> import torch
        >>> Normalized(4)(torch.zeros(2, 3))
        tensor([[0.0000, 0.0000, 0.0000],
                [0.2500, 0.2500, 0.2500]])
    """

    def __init__(self, length: float) -> None:
        super().__init__()
        self._text = Spec("normalized", length=length).text()

    def extra_repr(self) -> str:
        return f"length={self._spec.length:g}"
