"""A trained row for each position."""

import torch
from torch import Tensor, nn

from pe_kernels.core import checks
from pe_kernels.core.spec import LEARNED, MAX_WIDTH
from pe_kernels.encodings.base import Additive


class Learned(Additive, nn.Embedding):
    """Adds row ``position`` of a trained table, as GPT-2 and BERT do.

    It is an ``nn.Embedding``, with the same ``weight``, initialisation and state dict. Positions
    are integers in ``[0, num_positions)``; any other is an ``IndexError``.

    Example:
        >>> learned = Learned(8, 4)
        >>> torch.equal(learned(torch.zeros(3, 4), offset=5), learned.weight[5:])
        True
    """

    _text = LEARNED

    def __init__(
        self,
        num_positions: int,
        dim: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        rows = checks.integer("num_positions", num_positions, 1)
        dim = checks.integer("dim", dim, 1, MAX_WIDTH)
        checks.dtype("dtype", dtype or torch.get_default_dtype(), checks.FLOATS)
        super().__init__(rows, dim, device=device, dtype=dtype)

    @classmethod
    def from_pretrained(cls, weight: Tensor, freeze: bool = True) -> "Learned":  # type: ignore[override]
        """Use ``weight``, ``(num_positions, dim)``, as the table, without copying it."""
        learned = cls(*checks.matrix("weight", weight), device="meta")
        learned.weight = nn.Parameter(weight, requires_grad=not checks.flag("freeze", freeze))
        return learned

    def _learned_rows(self) -> Tensor:
        return self.weight
