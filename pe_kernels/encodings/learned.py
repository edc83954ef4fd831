"""A trained row for each position."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pe_kernels.core import checks, modules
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

    _spec = LEARNED
    _pe_unused = ("padding_idx", "max_norm", "scale_grad_by_freq", "sparse")

    def __init__(
        self,
        num_positions: int,
        dim: int,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        seq_dim: int | None = None,
    ) -> None:
        rows = checks.integer("num_positions", num_positions, 1)
        dim = checks.integer("dim", dim, 1, MAX_WIDTH)
        checks.dtype("dtype", dtype or torch.get_default_dtype(), checks.FLOATS)
        super().__init__(rows, dim, device=device, dtype=dtype)
        self._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, weight: Tensor, freeze: bool = True, *, seq_dim: int | None = None
    ) -> "Learned":
        """Use ``weight``, ``(num_positions, dim)``, as the table, without copying it."""
        learned = cls(*checks.matrix("weight", weight), device="meta")
        learned.weight = nn.Parameter(weight, requires_grad=not checks.flag("freeze", freeze))
        learned._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)
        return learned

    def extra_repr(self) -> str:
        return super().extra_repr() + self._described_seq_dim()

    def _learned_rows(self) -> Tensor:
        weight = self.weight
        if type(weight) is not nn.Parameter and modules.is_quantised(weight):
            return functional.embedding(torch.arange(len(weight), device=weight.device), weight)
        return weight
