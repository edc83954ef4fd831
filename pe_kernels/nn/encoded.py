"""An encoding around a lookup that other tools may own."""

from typing import Any

from torch import Tensor, nn

from pe_kernels.core import checks, private
from pe_kernels.nn import methods, unfused
from pe_kernels.nn.encoding import Encoding
from pe_kernels.nn.functional import check_encoding, embed
from pe_kernels.nn.lookup import Lookup, check_width
from pe_kernels.nn.module import RENAME, Setting

_FORWARDS = (nn.Embedding.forward,)
_OF_THE_LOOKUP = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")


class Encoded(Lookup):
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
    _rows: int | None = None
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
        self.lookup = lookup
        check_encoding(encoding)
        if self._width is not None:
            check_width(encoding, self._width)
        self.encoding = encoding
        self._set_options(scale, encode_padding, dropout, seq_dim)

    def _get_weight(self) -> Any:
        """The lookup's. It can be assigned, to tie it to an output layer."""
        return self.lookup.weight

    def _set_weight(self, weight: Any) -> None:
        if not hasattr(self.lookup, "weight"):
            raise AttributeError(
                f"weight needs a lookup that has one, got a {type(self.lookup).__name__}; "
                "assign it to the part that does"
            )
        self.lookup.weight = weight

    weight: Any = Setting(_get_weight, _set_weight)

    def _checked(self, name: str, value: Any) -> Any:
        if name == "lookup":
            if not isinstance(value, nn.Module):
                raise checks.wrong_type("lookup", value, "a module, such as an nn.Embedding")
            for lookup in (self._modules.get("lookup"), value):
                self._remember(lookup)
        if name in _OF_THE_LOOKUP and not (
            hasattr(self.lookup, name) and value == getattr(self.lookup, name)
        ):
            raise AttributeError(
                f"{name} is the lookup's, got {value!r:.80}; assign lookup.{name}. {RENAME}"
            )
        return value

    def train(self, mode: bool = True) -> "Encoded":
        # torch.ao calls this, and then replaces the lookup behind ``__setattr__``.
        self._remember(self._modules.get("lookup"))
        return super().train(mode)

    def _remember(self, lookup: nn.Module | None) -> None:
        if lookup is not None:
            self._width = _width_of(lookup, self._width)
            self._padding_idx, self._rows = self._padding_of(lookup)

    def _padding_of(self, lookup: nn.Module) -> tuple[Any, int | None]:
        """The ``padding_idx`` of the lookup, or of one that it wraps, and its number of rows."""
        for each in lookup.modules():
            if hasattr(each, "padding_idx"):
                weight = each._parameters.get("weight") if type(each) is nn.Embedding else None
                if weight is not None and weight.dim() == 2:  # which may have been replaced
                    return each.padding_idx, weight.shape[0]
                return each.padding_idx, getattr(each, "num_embeddings", None)
        return self._padding_idx, self._rows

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
        encoding, seq_dim = self.encoding, methods.or_own(seq_dim, self._pe_seq_dim)
        if (
            type(lookup) is nn.Embedding
            and private.is_untouched(lookup, _FORWARDS)
            and lookup.max_norm is None
            and not lookup.scale_grad_by_freq
        ):
            weight = lookup.weight
            return embed(
                ids,
                weight,
                encoding,
                positions=positions,
                offset=offset,
                seq_dim=seq_dim,  # type: ignore[arg-type]
                scale=self.scale,
                padding_idx=lookup.padding_idx,
                encode_padding=self.encode_padding,
                sparse=lookup.sparse,
                dropout=self._dropout_in_mode(self._pe_dropout, ids, weight),
            )
        check_encoding(encoding)
        rows = lookup(ids)
        return unfused.encode_rows(
            rows,
            ids,
            encoding,
            width=_width_of(lookup, self._width),
            positions=positions,
            offset=offset,
            seq_dim=seq_dim,
            scale=self.scale,
            unencoded_id=unfused.unencoded_id(self.encode_padding, *self._padding_of(lookup)),
            dropout=self._dropout_in_mode(self._pe_dropout, rows),
        )

    _forwards = (forward,)

    def extra_repr(self) -> str:
        return ", ".join(self._changed_options())


def _width_of(lookup: nn.Module, otherwise: int | None) -> int | None:
    """A ``forward`` of its own may project the rows, as a factorised embedding does."""
    return lookup.embedding_dim if type(lookup).forward in _FORWARDS else otherwise  # type: ignore[return-value]
