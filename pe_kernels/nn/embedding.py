"""Token lookup fused with an encoding."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from pe_kernels.core import checks
from pe_kernels.core.spec import MAX_WIDTH
from pe_kernels.nn import methods, tool_checks, unfused
from pe_kernels.nn.encoding import Encoding
from pe_kernels.nn.functional import check_encoding, embed
from pe_kernels.nn.lookup import Lookup, check_width
from pe_kernels.nn.module import EMBEDDING_SIZES, Setting


class Embedding(Lookup, nn.Embedding):
    """An ``nn.Embedding`` that also scales its rows and encodes their positions.

    It has the same ``weight``, initialisation and state dict, and keeps the encoding as
    ``.encoding``. The other arguments are those of ``embed``. It drops out only in training mode.
    A tool that rebuilds a lookup from its weight is refused: ``Encoded`` is for those.

    Example:
        >>> from pe_kernels import Sinusoidal
        >>> embedding = Embedding(100, 16, Sinusoidal(16), scale=4.0)
        >>> embedding(torch.tensor([[7, 3, 9]])).shape
        torch.Size([1, 3, 16])
    """

    embed_scale = Setting(lambda self: self.scale)  # PEFT reads it

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        encoding: Encoding | None,
        *,
        scale: float = 1.0,
        padding_idx: int | None = None,
        encode_padding: bool = True,
        sparse: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        dropout: float = 0.0,
        seq_dim: int | None = None,
    ) -> None:
        rows = checks.integer("num_embeddings", num_embeddings, 0)
        width = checks.integer("embedding_dim", embedding_dim, 0, MAX_WIDTH)
        check_encoding(encoding)
        check_width(encoding, width)
        if padding_idx is not None:
            padding_idx = checks.padding_index(padding_idx, rows)
        checks.dtype("dtype", dtype or torch.get_default_dtype(), checks.FLOATS)
        sparse = checks.flag("sparse", sparse)
        super().__init__(rows, width, padding_idx, sparse=sparse, device=device, dtype=dtype)
        self.encoding = encoding
        self._set_options(scale, encode_padding, dropout, seq_dim)

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls,
        weight: Tensor,
        encoding: Encoding | None,
        *,
        freeze: bool = True,
        scale: float = 1.0,
        padding_idx: int | None = None,
        encode_padding: bool = True,
        sparse: bool = False,
        dropout: float = 0.0,
        seq_dim: int | None = None,
    ) -> "Embedding":
        """Use ``weight`` as it is, without copying it. ``freeze=False`` lets it train."""
        embedding = cls(
            *checks.matrix("weight", weight),
            encoding,
            scale=scale,
            padding_idx=padding_idx,
            encode_padding=encode_padding,
            sparse=sparse,
            device="meta",
        )
        embedding.weight = nn.Parameter(weight, requires_grad=not checks.flag("freeze", freeze))
        # The constructor of a subclass may lack these two.
        embedding._pe_dropout = checks.probability("dropout", dropout)
        embedding._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)
        return embedding

    def forward(
        self,
        ids: Tensor,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
    ) -> Tensor:
        """``embed`` with this module's weight, encoding and options."""
        weight, seq_dim = self.weight, methods.or_own(seq_dim, self._pe_seq_dim)
        dropout = self._dropout_in_mode(self._pe_dropout, ids, weight)
        if self.max_norm is not None or self.scale_grad_by_freq:  # which only torch's lookup has
            check_encoding(self.encoding)
            rows = functional.embedding(
                ids,
                weight,
                padding_idx=self.padding_idx,
                max_norm=self.max_norm,
                norm_type=self.__dict__["norm_type"],
                scale_grad_by_freq=self.scale_grad_by_freq,
                sparse=self.sparse,
            )
            return unfused.encode_rows(
                rows,
                ids,
                self.encoding,
                positions=positions,
                offset=offset,
                seq_dim=seq_dim,
                scale=self.scale,
                unencoded_id=unfused.unencoded_id(
                    self.encode_padding, self.padding_idx, self.num_embeddings
                ),
                dropout=dropout,
            )
        return embed(
            ids,
            weight,
            self.encoding,
            positions=positions,
            offset=offset,
            seq_dim=seq_dim,  # type: ignore[arg-type]
            scale=self.scale,
            padding_idx=self.padding_idx,
            encode_padding=self.encode_padding,
            sparse=self.sparse,
            dropout=dropout,
        )

    _forwards = (forward,)

    def extra_repr(self) -> str:
        return ", ".join([super().extra_repr(), *self._changed_options()])

    def _checked(self, name: str, value: Any) -> Any:
        self._check_describes_weight(name, value, EMBEDDING_SIZES)
        return value

    @property
    def norm_type(self) -> float:
        tool_checks.check_rebuilding(self)
        return self.__dict__["norm_type"]  # type: ignore[no-any-return]

    @norm_type.setter
    def norm_type(self, value: float) -> None:
        self.__dict__["norm_type"] = value

    @property
    def base_layer(self) -> NoReturn:
        tool_checks.check_wrapping(self)
        raise AttributeError("base_layer")

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        # Torch's parallel styles take every parameter for a lookup's.
        if name.startswith("encoding."):
            raise KeyError(
                f"a tool took {name} for a weight of the lookup. {tool_checks.USE_ENCODED}"
            )
        super().register_parameter(name, param)
