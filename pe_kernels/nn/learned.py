"""A trained row for each position."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pe_kernels.core import checks, private
from pe_kernels.core.spec import LEARNED, MAX_WIDTH
from pe_kernels.nn.encoding import Additive
from pe_kernels.nn.module import EMBEDDING_SIZES, Setting
from pe_kernels.ops.common import layouts

# Options of an nn.Embedding that go by the ids of a call, and its kernel has none.
_UNSUPPORTED = {"max_norm": None, "scale_grad_by_freq": False, "sparse": False}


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

    num_positions = Setting(lambda self: self.num_embeddings)
    dim = Setting(lambda self: self.embedding_dim)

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

    def _checked(self, name: str, value: Any) -> Any:
        self._check_describes_weight(name, value, EMBEDDING_SIZES)
        if name in _UNSUPPORTED and value is not _UNSUPPORTED[name]:
            raise AttributeError(
                f"{name} must be {_UNSUPPORTED[name]} on a Learned, got {value!r:.80}; look the "
                "positions up in an nn.Embedding instead"
            )
        if name == "padding_idx" and value is not None:
            return checks.padding_index(value, self.num_embeddings)
        return value

    def _learned_rows(self) -> Tensor:
        weight = self.weight
        if private.is_quantised(weight):
            weight = functional.embedding(torch.arange(len(weight), device=weight.device), weight)
        if (at := self.padding_idx) is not None:  # whose row gets no gradient
            return layouts.cat((weight[:at], weight[at : at + 1].detach(), weight[at + 1 :]), 0)
        return weight
