"""Warns of the settings that bear on position and were not applied."""

import argparse
import dataclasses
import sys
import types
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from pe_kernels.configs import forms, keys
from pe_kernels.configs.settings import Settings, cleaned, listed

_MOST_WARNINGS = 8
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


def note(levels: list[Settings], rope: Settings) -> None:
    """Notes what is left of the rope, and what looks positional in the rest, at any depth."""
    left = [key for key, value in rope.unread().items() if not keys.is_harmless(key, value)]
    if left:
        rope_type = rope.get("rope_type", "default")
        rope.notes.append(f"{listed(left)} is ignored: rope_type {rope_type!r} does not read it")
    found = [name for level in levels for name in _positional(level.unread())]
    if found:
        rope.notes.append(
            f"{listed(found)} may bear on position, and is ignored; compare the result with the "
            "model's own code"
        )


def _positional(entries: Mapping[str, Any]) -> Iterator[str]:
    # A stack, not recursion: a config may be deeper than Python allows, or hold itself.
    stack: list[tuple[str, Any]] = [("", entries)]
    seen: dict[int, Any] = {}
    while stack:
        prefix, holder = stack.pop()
        if id(holder) in seen:
            continue
        seen[id(holder)] = holder
        if not _is_table(holder):
            stack += [(prefix, each) for each in holder if _has_parts(each)]
            continue
        table = cleaned(forms.mapping(prefix, holder))
        if holder is not entries and _is_another_model(table):
            continue
        for key, value in table.items():
            if keys.is_harmless(key, value) or keys.is_other_part(key) or _is_empty(value):
                continue
            if keys.is_positional(key):
                yield prefix + key
            elif _has_parts(value):
                stack.append((f"{prefix}{key}."[-80:], value))


def _is_empty(value: object) -> bool:
    return isinstance(value, list | Mapping) and not value


def _is_table(value: object) -> bool:
    """Stricter than ``forms.is_record``: training code hangs tokenizers and more on a config."""
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, (Mapping, *_NAMESPACES))


def _has_parts(value: object) -> bool:
    return isinstance(value, list | tuple) or _is_table(value)


def _is_another_model(table: dict[str, Any]) -> bool:
    return bool(table.get("model_type")) or "hidden_size" in table


def warn(notes: list[str]) -> None:
    """Warns from the nearest line that is outside this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "pe_kernels":
        frame, level = frame.f_back, level + 1
    for message in list(dict.fromkeys(notes))[:_MOST_WARNINGS]:
        warnings.warn(f"from_config: {message}", UserWarning, stacklevel=level)
