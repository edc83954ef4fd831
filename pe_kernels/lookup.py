"""What ``Embedding`` and ``Encoded`` share."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from pe_kernels.core import checks, modules, settings
from pe_kernels.core.spec import parse
from pe_kernels.encodings import Encoding, Learned


def check_width(encoding: Encoding | None, width: int) -> None:
    if encoding is not None:
        parse(encoding._spec).check_width("the embedding", width)
    if isinstance(encoding, Learned) and encoding.embedding_dim != width:
        raise ValueError(f"the embedding must have {encoding.embedding_dim} channels, got {width}")


def _option(name: str, check: Callable[[str, Any], object]) -> Any:
    """An attribute whose name the constructor of a subclass may take for something of its own."""
    hidden = f"_pe_{name}"

    def write(lookup: nn.Module, value: object) -> None:
        is_own = settings.store_of(lookup, name) is not None or (
            modules.is_running(lookup, "__init__")
            and (value != getattr(lookup, hidden) or _forward_reads(type(lookup), name))
        )
        if is_own:
            _store_for_subclass(lookup, name, value)
        else:
            setattr(lookup, hidden, check(name, value))

    return settings.setting(name, lambda lookup: getattr(lookup, hidden), write)


def _store_for_subclass(lookup: nn.Module, name: str, value: object) -> None:
    """A module is the subclass's to call. A number is its own only if its ``forward`` reads it."""
    is_module = isinstance(value, nn.Module)
    if not is_module and not _forward_reads(type(lookup), name):
        raise AttributeError(
            f"{name} = {value!r:.80} may be meant for {type(lookup).__name__} or for pe_kernels; "
            f"rename the attribute, or pass {name} to super().__init__"
        )
    (settings.store_of(lookup, name) or {}).pop(name, None)
    store: dict[str, Any] = lookup._modules if is_module else lookup.__dict__
    store[name] = value


def _forward_reads(kind: type, name: str) -> bool:
    forwards = [
        inspect.unwrap(vars(each)["forward"]) for each in kind.__mro__ if "forward" in vars(each)
    ]
    return any(name in each.__code__.co_names for each in forwards)


class Lookup(modules.Module):
    """A lookup with an encoding. Its options are read at each call."""

    encoding: Encoding | None
    scale: float
    encode_padding: bool
    # Defaults for older pickles.
    _pe_dropout = 0.0
    _pe_seq_dim: int | None = None

    dropout = _option("dropout", checks.probability)
    seq_dim = _option("seq_dim", checks.optional_integer)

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
