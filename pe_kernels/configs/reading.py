"""Finds the text model in a config, and gives its keys their usual names and defaults."""

from collections.abc import Mapping
from typing import Any

from pe_kernels.configs import families, forms, keys
from pe_kernels.configs.settings import Settings, cleaned, contradiction, differ
from pe_kernels.core import checks

_DEEPEST = 8
# Their default is saved as a value, so a null means that there is none.
_NULLABLE = ("rope_theta", "local_rope_theta", "sliding_window", "attention_chunk_size")
# DBRX and MPT keep these in attn_config.
_IN_ATTN_CONFIG = ("rope_theta", "rope_scaling", "rope", "alibi")


def levels(config: Mapping[Any, Any], notes: list[str]) -> list[Settings]:
    """The config, and each that is nested in it on the way to the text model."""
    found: list[Settings] = []
    family = ""
    while True:
        level = Settings(config, notes)
        family = _family(config) or family
        level.given["model_type"] = family
        _lift_attn_config(level)
        rename(level.given)
        found.append(level)
        nested = _text_model(level)
        if nested is None:
            _add_defaults(level)
            return found
        if len(found) == _DEEPEST:
            raise ValueError(f"{nested} must nest at most {_DEEPEST} deep, got more")
        config = forms.mapping(nested, level[nested])


def _family(config: Mapping[Any, Any]) -> str:
    name = config.get("model_type") or ""
    if not isinstance(name, str):
        raise checks.wrong_type("model_type", name, "a string")
    return name.strip().lower().removesuffix("_text")


def _text_model(level: Settings) -> str | None:
    names = [name for name in keys.TEXT_MODELS if name in level]
    for name in names[1:]:
        first, other = (cleaned(forms.mapping(each, level[each])) for each in (names[0], name))
        for key in filter(keys.decides_rotation, first | other):
            if differ(first.get(key), other.get(key)):
                raise ValueError(
                    f"config must hold one text model, got {names[0]} and {name}, which differ "
                    f"in {key[:60]}; pass the one that you mean"
                )
    return names[0] if names else None


def _lift_attn_config(level: Settings) -> None:
    if not forms.is_record(level.given.get("attn_config")):
        return
    inner = cleaned(forms.mapping("attn_config", level.given["attn_config"]))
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
    for key, value in defaults.items():
        is_null = key in _NULLABLE and key in model.nulls
        if not is_null and not any(name in model.given for name in keys.SIZES.get(key, ())):
            model.defaults[key] = value


def size_name(model: Settings, size: str) -> str | None:
    """The key that holds one of ``keys.SIZES`` in this config."""
    return next((name for name in keys.SIZES[size] if name in model), None)
