"""From a file, an object or a dict to the settings of its text model."""

import dataclasses
import json
import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from pe_kernels.configs import families, keys
from pe_kernels.core import checks

# The position keys that were not applied, each with the reason.
Unread = dict[str, str]

_REPR = reprlib.Repr()
_REPR.maxlevel, _REPR.maxtuple, _REPR.maxstring = 1, 8, 60
_FLAGS = {"true": True, "false": False}
FILES = ("config.json", "params.json")
DEEPEST = 8
# Their default is saved as a value, so a null means that there is none.
_NULLABLE = ("rope_theta", "local_rope_theta", "sliding_window", "attention_chunk_size")
# DBRX and MPT keep these in attn_config.
_IN_ATTN_CONFIG = ("rope_theta", "rope_scaling", "rope", "alibi")


class Settings:
    """Keys with their values. A null counts as absent.

    Attributes:
        given: What the config says.
        defaults: What its model assumes otherwise.
        read: The keys whose value has been looked up.
        unread: Those that bear on position and were not applied. All levels of a config share it.
    """

    def __init__(self, entries: Mapping[Any, Any], unread: Unread) -> None:
        self.given = cleaned(entries)
        self.defaults: dict[str, Any] = {}
        self.nulls = {key for key, value in entries.items() if value is None}
        self.read: set[str] = set()
        self.unread = unread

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

    def leave(self, key: str, reason: str) -> None:
        """Records a key that is not applied. That is an error, unless the caller ignores it."""
        self.unread.setdefault(key, reason)

    def rest(self) -> dict[str, Any]:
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


def load(config: object) -> list[Mapping[Any, Any]]:
    """The config. A folder gives one for each of ``FILES`` that it holds."""
    if not isinstance(config, str | os.PathLike):
        return [mapping("config", config, "a dict, a config object or a path")]
    name = os.path.expanduser(os.fsdecode(config))
    if name and os.path.isdir(name):
        found = [path for each in FILES if (path := Path(name, each)).is_file()]
        if not found:
            raise FileNotFoundError(
                f"config must be a folder with {' or '.join(FILES)}, got {name!r} with neither"
            )
        return [_read(path) for path in found]
    if not os.path.exists(name):
        raise FileNotFoundError(
            f"config must be the path of a JSON file or its folder, got {name[-200:]!r}, "
            "which does not exist; nothing is downloaded"
        )
    return [_read(Path(name))]


def _read(path: Path) -> Mapping[Any, Any]:
    try:
        config = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        found = brief(error.doc[error.pos : error.pos + 40]) if error.doc.strip() else "nothing"
        raise ValueError(
            f"{path} must be JSON, and is not JSON: got {found} at line {error.lineno}, column "
            f"{error.colno}. JSON has no comments, code fences or trailing commas"
        ) from None
    except (UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{path} must be JSON, and is not JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path} must be an unambiguous config: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(config).__name__}")
    return config


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON keeps the last of two equal keys, so an old null can undo a line pasted above it."""
    last = dict(pairs)
    for key, value in pairs:
        if value is not last[key] and keys.decides_rotation(key) and differ(value, last[key]):
            raise ValueError(f"{brief(key)} is given as {brief(value)} and as {brief(last[key])}")
    return last


def is_record(value: object) -> bool:
    """Whether ``value`` holds settings by name."""
    if isinstance(value, Mapping):
        return True
    if callable(value) or isinstance(value, Tensor):  # such as a class, or the model itself
        return False
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields") or hasattr(value, "to_dict"):
        return True
    return hasattr(value, "__dict__") and not isinstance(value, str | int | float | list)


def mapping(name: str, value: Any, allowed: str = "a dict") -> Mapping[Any, Any]:
    if not is_record(value):
        raise checks.wrong_type(name, value, allowed)
    for method in ("to_dict", "model_dump"):
        if callable(getattr(value, method, None)):
            value = getattr(value, method)()
            break
    if isinstance(value, Mapping):
        return value
    # Not vars(), which misses slots, properties and whatever the class sets.
    found = {key: getattr(value, key, None) for key in dir(value) if not key.startswith("_")}
    return {key: each for key, each in found.items() if not callable(each)}


def levels(config: Mapping[Any, Any], unread: Unread) -> list[Settings]:
    """The config, and each that is nested in it on the way to the text model."""
    found: list[Settings] = []
    family = ""
    while True:
        level = Settings(config, unread)
        family = _family(config) or family
        level.given["model_type"] = family
        _lift_attn_config(level)
        rename(level.given)
        found.append(level)
        nested = _text_model(level)
        if nested is None:
            _add_defaults(level)
            return found
        if len(found) == DEEPEST:
            raise ValueError(f"{nested} must nest at most {DEEPEST} deep, got more")
        config = mapping(nested, level[nested])


def _family(config: Mapping[Any, Any]) -> str:
    name = config.get("model_type") or ""
    if not isinstance(name, str):
        raise checks.wrong_type("model_type", name, "a string")
    return name.strip().lower().removesuffix("_text")


def _text_model(level: Settings) -> str | None:
    names = [name for name in keys.TEXT_MODELS if name in level]
    for name in names[1:]:
        first, other = (cleaned(mapping(each, level[each])) for each in (names[0], name))
        for key in filter(keys.decides_rotation, first | other):
            if differ(first.get(key), other.get(key)):
                raise ValueError(
                    f"config must hold one text model, got {names[0]} and {name}, which differ "
                    f"in {key[:60]}; pass the one that you mean"
                )
    return names[0] if names else None


def _lift_attn_config(level: Settings) -> None:
    if not is_record(level.given.get("attn_config")):
        return
    inner = cleaned(mapping("attn_config", level.given["attn_config"]))
    for key in _IN_ATTN_CONFIG:
        if key in inner:
            value = inner.pop(key)
            if differ(level.given.setdefault(key, value), value):
                raise contradiction(key, level.given[key], f"attn_config.{key}", value)
    level.given["attn_config"] = inner


def rename(entries: dict[str, Any]) -> None:
    """Moves each of ``keys.SYNONYMS`` to its usual name."""
    for key, others in keys.SYNONYMS.items():
        first = key
        for name in filter(entries.__contains__, others):
            value = entries.pop(name)
            if not isinstance(value, list):
                checks.positive(name, value)  # while the message can still give this name
            if key not in entries:
                entries[key], first = value, name
            elif differ(entries[key], value):
                raise contradiction(first, entries[key], name, value)


def _add_defaults(model: Settings) -> None:
    family = model["model_type"]
    defaults = families.DEFAULTS.get(family) or families.REMOTE_DEFAULTS.get(family, {})
    defaults = families.DIFFUSERS_DEFAULTS.get(class_name(model), defaults)
    for key, value in defaults.items():
        is_null = key in _NULLABLE and key in model.nulls
        if not is_null and not any(name in model.given for name in keys.SIZES.get(key, ())):
            model.defaults[key] = value


def class_name(model: Settings) -> str:
    """That of the model, in a config of diffusers. Otherwise it is empty."""
    name = model.given.get("_class_name")
    return name if isinstance(name, str) else ""


def size_name(model: Settings, size: str) -> str | None:
    """The key that holds one of ``keys.SIZES`` in this config."""
    return next((name for name in keys.SIZES[size] if name in model), None)
