"""Remembers what was found out about a piece of a model's code, until that code changes."""

import contextlib
import itertools
import threading
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from torch.compiler import is_dynamo_compiling

from pe_kernels.core import private
from pe_kernels.core.backends import use_backend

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


def store(entries: dict[Any, Any], key: Hashable, value: object) -> None:
    if len(entries) >= _MAX_ENTRIES:
        entries.clear()
    entries[key] = value


class Snapshot:
    """The globals, methods and function objects that a finding rests on."""

    def __init__(self) -> None:
        self.globals: list[tuple[dict[str, Any], str, Any]] = []
        self.methods: list[tuple[type, str, Any]] = []
        self.internals: list[tuple[Any, str, Any]] = []  # such as a function's __code__

    def is_current(self) -> bool:
        for scope, name, value in self.globals:
            if scope.get(name) is not value:
                return False
        for cls, name, value in self.methods:
            if getattr(cls, name, None) is not value:
                return False
        if not is_dynamo_compiling():  # which cannot trace these
            for holder, name, value in self.internals:
                if getattr(holder, name) is not value:
                    return False
        return True


class Cache(Generic[Result]):
    """Calls ``find(snapshot, *key)`` once a key. If that raises, the result is the reason."""

    def __init__(self, find: Callable[..., Result]) -> None:
        self._find, self._number = find, len(_caches)
        self._entries: dict[Hashable, tuple[Result | str, Snapshot]] = {}
        _caches.append(self)

    def get(self, *key: object) -> Result | str:
        return self.entry(*key)[0]

    def entry(self, *key: object) -> tuple[Result | str, Snapshot]:
        if is_dynamo_compiling():
            traced: tuple[Result | str, Snapshot] = getattr(_traced, _publish(self._number, *key))
            traced[1].is_current()  # tracing this guards the graph on the same code
            return traced
        entry = self._entries.get(key)
        if entry is None or not entry[1].is_current():
            # A new thread is free of the caller's modes, such as autocast, no_grad or a tracer.
            found: list[tuple[Result | str, Snapshot]] = []
            thread = threading.Thread(target=lambda: found.append(self._try(key)))
            thread.start()
            thread.join()
            store(self._entries, key, entry := found[0])
        return entry

    def _try(self, key: tuple[object, ...]) -> tuple[Result | str, Snapshot]:
        snapshot = Snapshot()
        try:
            with use_backend("auto"):
                return self._find(snapshot, *key), snapshot
        except Exception as error:  # whatever it is, the model's own code can still run
            return str(error), snapshot


_caches: list[Cache[Any]] = []
# Dynamo guards on each attribute that it reads here, and on no other, so more can be added.
_traced = types.SimpleNamespace()
_numbers = itertools.count()


@private.constant
def _publish(number: int, *key: object) -> str:
    """Runs for real while Dynamo traces, and says where the entry can be read."""
    entry = _caches[number].entry(*key)
    names = (name for name, each in vars(_traced).items() if each is entry)
    name = next(names, None) or f"entry_{next(_numbers)}"
    setattr(_traced, name, entry)
    return name
