"""What ``Embedding`` and ``Encoded`` share."""

from collections.abc import Callable
from typing import Any

from torch import nn

from pe_kernels.core import checks
from pe_kernels.core.spec import parse
from pe_kernels.nn.encoding import Encoding
from pe_kernels.nn.learned import Learned
from pe_kernels.nn.module import RENAME, Module, Setting


def check_width(encoding: object, width: int) -> None:
    if isinstance(encoding, Encoding):
        parse(encoding._spec).check_width("the embedding", width)
    if isinstance(encoding, Learned) and encoding.embedding_dim != width:
        raise ValueError(f"the embedding must have {encoding.embedding_dim} channels, got {width}")


def _assign_dropout(lookup: "Lookup", value: object) -> None:
    if isinstance(value, nn.Module):
        raise TypeError(f"dropout must be a real number, got {type(value).__name__}. {RENAME}")
    dropout = checks.probability("dropout", value)
    if dropout and not lookup._pe_dropout and type(lookup).forward not in lookup._forwards:
        raise AttributeError(
            f"dropout cannot be turned on by assignment, got {dropout}: {type(lookup).__name__} "
            f"has its own forward, which may apply it too. Pass it to super().__init__. {RENAME}"
        )
    lookup._pe_dropout = dropout


def _assign_seq_dim(lookup: "Lookup", value: object) -> None:
    lookup._pe_seq_dim = checks.optional_integer("seq_dim", value)


class Lookup(Module):
    """A lookup with an encoding. Its options are read at each call."""

    encoding: Encoding | None
    scale: float
    encode_padding: bool
    _pe_dropout: float
    _pe_seq_dim: int | None
    _forwards: tuple[Callable[..., Any], ...]  # our own

    dropout: Setting[float] = Setting(lambda self: self._pe_dropout, _assign_dropout)
    seq_dim: Setting[int | None] = Setting(lambda self: self._pe_seq_dim, _assign_seq_dim)

    def _set_options(
        self, scale: float, encode_padding: bool, dropout: float, seq_dim: int | None
    ) -> None:
        self.scale = checks.real("scale", scale)
        self.encode_padding = checks.flag("encode_padding", encode_padding)
        self._pe_dropout = checks.probability("dropout", dropout)
        self._pe_seq_dim = checks.optional_integer("seq_dim", seq_dim)

    def _changed_options(self) -> list[str]:
        options = {
            f"scale={self.scale:g}": self.scale != 1,
            "encode_padding=False": not self.encode_padding,
            f"dropout={self._pe_dropout:g}": self._pe_dropout,
            f"seq_dim={self._pe_seq_dim}": self._pe_seq_dim is not None,
        }
        return [text for text, differs in options.items() if differs]
