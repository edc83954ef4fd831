"""From the forms that a config is held in, files included, to a mapping."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from pe_kernels.configs import keys
from pe_kernels.configs.settings import brief, differ
from pe_kernels.core import checks

FILES = ("config.json", "params.json")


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
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} must be a config in JSON: {error}") from None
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
