"""One level of a config, which remembers what was read so that the rest can be reported."""

import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from pe_kernels.core import checks

_REPR = reprlib.Repr()
_REPR.maxlevel, _REPR.maxtuple, _REPR.maxstring = 1, 8, 60
_MOST_NAMED = 8
_FLAGS = {"true": True, "false": False}


class Settings:
    """Keys with their values. A null counts as absent.

    Attributes:
        given: What the config says.
        defaults: What its model assumes otherwise.
        read: The keys whose value has been looked up.
        notes: What to warn of. All levels of one config share the list.
    """

    def __init__(self, entries: Mapping[Any, Any], notes: list[str]) -> None:
        self.given = cleaned(entries)
        self.defaults: dict[str, Any] = {}
        self.nulls = {key for key, value in entries.items() if value is None}
        self.read: set[str] = set()
        self.notes = notes

    def __contains__(self, key: str) -> bool:
        return key in self.given or key in self.defaults

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise ValueError(f"config must give {key}, got none (absent or null)")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.given.get(key, self.defaults.get(key, default))

    def number(self, key: str, default: float | None = None) -> float:
        """A positive setting, which is required unless it has a default."""
        return checks.positive(key, self[key] if default is None else self.get(key, default))

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        return bool(value) if value in (0, 1) else checks.flag(key, value)

    def entries(self, key: str) -> Sequence[Any]:
        """A list, which is empty if it is absent."""
        return checks.sequence(key, self.get(key, ()))

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self.given.items() if key not in self.read}


def cleaned(entries: Mapping[Any, Any]) -> dict[str, Any]:
    """The entries that are not null, as JSON would have typed them."""
    return {str(key): _typed(value) for key, value in entries.items() if value is not None}


def _typed(value: Any) -> Any:
    if hasattr(value, "tolist") and getattr(value, "ndim", None) in (0, 1):
        return value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return value if hasattr(value, "_fields") else [_scalar(each) for each in value]
    return _scalar(value)


def _scalar(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > 1023:  # no float64 holds it
        return math.inf
    if not isinstance(value, str):
        return value
    try:
        return float(value)  # YAML 1.1 leaves 1e6 as text
    except ValueError:
        return _FLAGS.get(value.strip().lower(), value)


def count(key: str, value: Any, most: int = checks.INT64_MAX) -> int:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        value = int(value)  # JSON has one kind of number
    return checks.integer(key, value, 1, most)


def brief(value: object) -> str:
    """A value as a message shows it: short, however long or deep it is."""
    return _REPR.repr(value)


def listed(names: list[str]) -> str:
    """Keys as a message shows them."""
    names = list(dict.fromkeys(names))
    shown = ", ".join(name[-80:] for name in names[:_MOST_NAMED])
    return shown + (f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else "")


def differ(first: Any, second: Any) -> bool:
    try:
        return bool(first != second)
    except RecursionError:
        return True


def contradiction(name: str, value: object, other_name: str, other: object) -> ValueError:
    return ValueError(
        f"{name} and {other_name} must agree, got {brief(value)} and {brief(other)}; "
        "remove the one that is wrong"
    )
