"""Reads and merges *ropes*: dicts such as ``rope_scaling``, which describe a schedule."""

from collections.abc import Iterable
from typing import Any

from pe_kernels.configs import families, forms, keys, reading
from pe_kernels.configs.settings import Settings, brief, cleaned, contradiction, differ
from pe_kernels.core import checks

Rope = dict[str, Any]
# The rope of each layer type. It is None for layers that do not rotate.
Layered = dict[str, Rope | None]

LOST_BASE = "Assigning rope_scaling to a transformers config drops its rope_theta: give that too"

_NAMES = ("rope_parameters", "rope_scaling")
_OTHER_TYPES = {"su": "longrope", "deepseek_yarn": "yarn"}


def parse(model: Settings, name: str, value: Any) -> Rope:
    """One rope, with its keys and its type under their usual names."""
    entries = forms.mapping(name, value)
    if entries.get("rope_theta", 0) is None and "rope_theta" not in model.given:
        raise ValueError(f"{name} must give rope_theta, got null. {LOST_BASE}")
    rope = cleaned(entries)
    reading.rename(rope)
    if "mrope_section" in rope and "interleaved" in rope:  # Qwen3-Omni
        rope = merge({"mrope_interleaved": rope.pop("interleaved")}, "interleaved", rope, name)
    types = {key: _type(model, key, rope.pop(key)) for key in ("rope_type", "type") if key in rope}
    if len(set(types.values())) == 2 and types["type"] != "mrope":
        # transformers goes by rope_type, and leaves the old key as it was.
        if types["type"] != "default":
            raise contradiction(f"{name}.rope_type", types["rope_type"], "type", types["type"])
        if types["rope_type"] != "mrope":
            model.notes.append(f"{name}.type is ignored: rope_type overrides it")
    if types:
        rope["rope_type"] = types.get("rope_type", types.get("type"))
    elif "factor" in rope:
        raise ValueError(f"{name} must have a rope_type, got only {brief(list(rope))}")
    return rope


def _type(model: Settings, key: str, value: Any) -> str:
    if not isinstance(value, str):
        raise checks.wrong_type(key, value, "a string")
    name = value.strip().lower()
    if name == "yarn" and model["model_type"] in families.YARN_IS_LONGROPE:
        return "longrope"
    return _OTHER_TYPES.get(name, name)


def is_scaled(rope: Rope) -> bool:
    return rope.get("rope_type", "default") not in ("default", "mrope")


def unscaled(rope: Rope) -> Rope:
    return {key: rope[key] for key in keys.UNSCALED if key in rope}


def name_in(model: Settings) -> str:
    return "rope_scaling" if "rope_scaling" in model else "rope_parameters"


def merge(rope: Rope, name: str, added: Rope, added_name: str) -> Rope:
    """Both together. A schedule may be added to an unscaled rope, to extend its context."""
    for key in sorted(added, key=lambda key: key != "rope_type"):  # the cause before its effects
        value = added[key]
        if key in rope and differ(rope[key], value) and (key != "rope_type" or is_scaled(rope)):
            raise contradiction(f"{name}.{key[:60]}", rope[key], f"{added_name}.{key[:60]}", value)
    return rope | added


def _is_layered(value: Any) -> bool:
    if not forms.is_record(value):
        return False
    entries = cleaned(forms.mapping("rope", value))
    nested = [forms.mapping(key, each) for key, each in entries.items() if forms.is_record(each)]
    if any(key in each for each in nested for key in ("rope_type", "type", "rope_theta")):
        return True
    return 0 < len(nested) == len(entries)


def flat(model: Settings) -> Rope:
    """The rope that all layers share, which is empty if there is none."""
    parameters, scaling = (
        {} if value is False or _is_layered(value) else parse(model, name, value)
        for name, value in ((name, model.get(name, {})) for name in _NAMES)
    )
    return merge(parameters, "rope_parameters", scaling, "rope_scaling")


def layered(model: Settings) -> Layered | None:
    """The ropes of a config that has one for each layer type."""
    names = [name for name in _NAMES if _is_layered(model.get(name))]
    if not names:
        return None
    first, *others = (_parse_layers(model, name) for name in names)
    if others and differ(first, others[0]):
        raise contradiction("rope_parameters", first, "rope_scaling", others[0])
    return first


def _parse_layers(model: Settings, name: str) -> Layered:
    layers: Layered = {}
    strays = {}
    for key, value in forms.mapping(name, model[name]).items():
        if value is None or forms.is_record(value):
            entry = f"{name}[{brief(key)}]"
            layers[str(key)] = None if value is None else parse(model, entry, value)
        else:
            strays[key] = value
    for key, value in cleaned(strays).items():
        if value != "default" and not holds(layers.values(), key, value):
            model.notes.append(f"{name}.{key[:60]} is ignored: it is outside every layer type")
    return layers


def holds(ropes: Iterable[Rope | None], key: str, value: Any) -> bool:
    return any(rope is not None and not differ(rope.get(key), value) for rope in ropes)
