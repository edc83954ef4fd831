"""Remembers what was found out about a piece of a library's code, until that code changes."""

import contextlib
import itertools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import private
from pe_kernels.core.backends import use_backend
from pe_kernels.hf.fusion.origin import ForeignCodeError, Snapshot

Result = TypeVar("Result")
CANNOT_RUN = "it fails on small random CPU tensors"
_MAX_ENTRIES = 1024


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Around a call of a model's code."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{CANNOT_RUN} ({type(error).__name__})") from error


def reversed_in_memory(x: Tensor) -> Tensor:
    """A copy, which shows whether a result follows the order of its input or is contiguous."""
    order = (*reversed(range(x.dim() - 1)), -1)[: x.dim()]
    return x.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


def store(entries: dict[Any, Any], key: object, entry: tuple[Any, Snapshot | None]) -> None:
    """One without a snapshot is about a user's code, which its key would keep alive."""
    if len(entries) >= _MAX_ENTRIES:
        entries.clear()
    if entry[1] is not None:
        entries[key] = entry


class Cache(Generic[Result]):
    """Calls ``find(snapshot, *key)`` once a key. If that raises, the result is the reason.

    A compiled graph is not guarded on the snapshot. Its caller must have Dynamo trace the code.
    """

    def __init__(self, find: Callable[..., Result]) -> None:
        self._find, self._number = find, len(_caches)
        self._entries: dict[Hashable, tuple[Result | str, Snapshot]] = {}
        _caches.append(self)

    def get(self, *key: object) -> Result | str:
        return self.entry(*key)[0]

    def entry(self, *key: object) -> tuple[Result | str, Snapshot | None]:
        if is_dynamo_compiling():
            return getattr(_traced, _publish(self._number, *key)), None
        if (known := self._entries.get(key)) is not None and known[1].is_current():
            return known
        store(self._entries, key, entry := torch.compiler.disable(self._try)(key))
        return entry  # type: ignore[no-any-return]

    def _try(self, key: tuple[object, ...]) -> tuple[Result | str, Snapshot | None]:
        snapshot = Snapshot()
        try:
            with private.isolated(), use_backend("auto"):
                return self._find(snapshot, *key), snapshot
        except Exception as error:  # whatever it is, the model's own code can still run
            return str(error), None if isinstance(error, ForeignCodeError) else snapshot


_caches: list[Cache[Any]] = []
# Dynamo guards on each attribute that it reads here, and on no other, so more can be added.
_traced = types.SimpleNamespace()
_numbers = itertools.count()


@private.constant
def _publish(number: int, *key: object) -> str:
    """Runs for real while Dynamo traces, and says where the result can be read."""
    result = _caches[number].get(*key)
    names = (name for name, each in vars(_traced).items() if each is result)
    name = next(names, None) or f"result_{next(_numbers)}"
    setattr(_traced, name, result)
    return name
