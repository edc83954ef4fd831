"""An encoding around a lookup that other tools may own."""

from typing import Any

from torch import Tensor, nn

from pe_kernels import unfused
from pe_kernels.core import checks, modules, private
from pe_kernels.embedding import check_width, describe_options
from pe_kernels.encodings import Encoding
from pe_kernels.encodings import functional as traced
from pe_kernels.functional import check_encoding, embed

_FORWARDS = (nn.Embedding.forward,)


class Encoded(modules.Module):
    """``encoding(lookup(ids) * scale)``, for fine-tuning, quantising, offloading and sharding.

    While ``lookup`` is a plain ``nn.Embedding`` with nothing attached, this is one pass. Once a
    tool has wrapped, hooked or replaced it, it is called as a module, and its result is encoded.

    Args:
        lookup: Gives ``(*ids.shape, D)`` for ids.
        encoding: None looks up and scales only.
        scale: Multiplies the token's row before it is encoded.
        encode_padding: False leaves tokens at the lookup's ``padding_idx`` without a position.
        dropout: In training mode, the probability that an element of the result is dropped.
        seq_dim: The sequence dim of ``ids``, for calls that give none. None is the last.

    Example:
        >>> import torch
        >>> from pe_kernels import Sinusoidal
        >>> embedding = Encoded(nn.Embedding(100, 16), Sinusoidal(16), scale=4.0)
        >>> embedding(torch.tensor([[7, 3, 9]])).shape, list(embedding.state_dict())
        (torch.Size([1, 3, 16]), ['lookup.weight'])
    """

    # Of the last lookup that had them. What a tool puts in its place may not.
    _width: int | None = None
    _padding_idx: Any = None

    def __init__(
        self,
        lookup: nn.Module,
        encoding: Encoding | None,
        *,
        scale: float = 1.0,
        encode_padding: bool = True,
        dropout: float = 0.0,
        seq_dim: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(lookup, nn.Module):
            raise checks.wrong_type("lookup", lookup, "a module, such as an nn.Embedding")
        self.lookup = lookup
        check_encoding(encoding)
        if self._width is not None:
            check_width(encoding, self._width)
        self.encoding = encoding
        self.scale = checks.real("scale", scale)
        self.encode_padding = checks.flag("encode_padding", encode_padding)
        self._pe_dropout = checks.probability("dropout", dropout)
        self._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)

    @property
    def weight(self) -> Any:
        """The lookup's. It can be assigned, to tie it to an output layer."""
        return self.lookup.weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self.lookup.weight = value
            return
        super().__setattr__(name, value)
        if name == "lookup" and isinstance(value, nn.Module):
            self._width = _width_of(value, self._width)
            inner = (each.padding_idx for each in value.modules() if hasattr(each, "padding_idx"))
            self._padding_idx = next(inner, self._padding_idx)

    def forward(
        self,
        ids: Tensor,
        *,
        positions: Tensor | None = None,
        offset: int | Tensor = 0,
        seq_dim: int | None = None,
    ) -> Tensor:
        """The arguments are those of ``embed``."""
        lookup: Any = self.lookup
        encoding, dropout = self.encoding, self._pe_dropout if self.training else 0.0
        if self._pe_seq_dim is not None:
            seq_dim = traced.or_own(seq_dim, self._pe_seq_dim)
        if (
            type(lookup) is nn.Embedding
            and private.is_untouched(lookup, _FORWARDS)
            and lookup.max_norm is None
            and not lookup.scale_grad_by_freq
        ):
            return embed(
                ids,
                lookup.weight,
                encoding,
                positions=positions,
                offset=offset,
                seq_dim=seq_dim,  # type: ignore[arg-type]
                scale=self.scale,
                padding_idx=lookup.padding_idx,
                encode_padding=self.encode_padding,
                sparse=lookup.sparse,
                dropout=dropout,
            )
        check_encoding(encoding)
        width = _width_of(lookup, self._width)
        padding_idx = getattr(lookup, "padding_idx", None)
        if padding_idx is None and type(lookup) is not nn.Embedding:
            padding_idx = self._padding_idx
        unencoded_id = None if self.encode_padding else padding_idx
        return unfused.encode_rows(
            lookup(ids), ids, width, encoding, positions, offset, seq_dim, self.scale,
            unencoded_id, dropout,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return ", ".join(describe_options(self))


def _width_of(lookup: nn.Module, otherwise: int | None) -> int | None:
    """A ``forward`` of its own may project the rows, as a factorised embedding does."""
    return lookup.embedding_dim if type(lookup).forward in _FORWARDS else otherwise  # type: ignore[return-value]
