"""RoPE parameters: ``rope_parameters`` or ``rope_scaling``, and the keys beside them."""

from collections.abc import Iterable
from typing import Any

from pe_kernels.configs import families, keys, loading
from pe_kernels.configs.loading import Settings, brief, cleaned, contradiction, differ
from pe_kernels.core import checks

Parameters = dict[str, Any]
# Those of each layer type. They are None for layers that do not rotate.
Layered = dict[str, Parameters | None]

_LOST_BASE = "Assigning rope_scaling to a transformers config drops its rope_theta: give that too"

_OTHER_TYPES = {"su": "longrope", "deepseek_yarn": "yarn"}
_USUAL_BASE = 10_000.0


def parse(model: Settings, name: str, value: Any) -> Parameters:
    """One dict of parameters, with its keys and its type under their usual names."""
    entries = loading.mapping(name, value)
    if entries.get("rope_theta", 0) is None and "rope_theta" not in model.given:
        raise ValueError(f"{name} must give rope_theta, got null. {_LOST_BASE}")
    rope = cleaned(entries)
    loading.rename(rope)
    if "mrope_section" in rope and "interleaved" in rope:  # Qwen3-Omni
        rope = merge({"mrope_interleaved": rope.pop("interleaved")}, "interleaved", rope, name)
    types = {key: _type(model, key, rope.pop(key)) for key in ("rope_type", "type") if key in rope}
    if len(set(types.values())) == 2 and types["type"] != "mrope":
        # transformers goes by rope_type, and leaves the old key as it was.
        if types["type"] != "default":
            raise contradiction(f"{name}.rope_type", types["rope_type"], "type", types["type"])
        if types["rope_type"] != "mrope":
            model.leave("type", f"{name}.rope_type overrides it")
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


def is_scaled(rope: Parameters) -> bool:
    return rope.get("rope_type", "default") not in ("default", "mrope")


def unscaled(rope: Parameters) -> Parameters:
    return {key: rope[key] for key in keys.UNSCALED if key in rope}


def name_in(model: Settings) -> str:
    return "rope_scaling" if "rope_scaling" in model else "rope_parameters"


def merge(rope: Parameters, name: str, added: Parameters, added_name: str) -> Parameters:
    """Both together. Scaling may be added to unscaled parameters, to extend the context."""
    for key in sorted(added, key=lambda key: key != "rope_type"):  # the cause before its effects
        value = added[key]
        if key in rope and differ(rope[key], value) and (key != "rope_type" or is_scaled(rope)):
            raise contradiction(f"{name}.{key[:60]}", rope[key], f"{added_name}.{key[:60]}", value)
    return rope | added


def _is_layered(value: Any) -> bool:
    if not loading.is_record(value):
        return False
    entries = cleaned(loading.mapping("rope", value))
    nested = [
        loading.mapping(key, each) for key, each in entries.items() if loading.is_record(each)
    ]
    if any(key in each for each in nested for key in ("rope_type", "type", "rope_theta")):
        return True
    return 0 < len(nested) == len(entries)


def flat(model: Settings) -> Parameters:
    """The parameters that all layers share, which may be empty."""
    parameters, scaling = (
        {} if value is False or _is_layered(value) else parse(model, name, value)
        for name, value in ((name, model.get(name, {})) for name in keys.ROPE_PARAMETERS)
    )
    return merge(parameters, "rope_parameters", scaling, "rope_scaling")


def layered(model: Settings) -> Layered | None:
    """The parameters of a config that has some for each layer type."""
    names = [name for name in keys.ROPE_PARAMETERS if _is_layered(model.get(name))]
    if not names:
        return None
    first, *others = (_parse_layers(model, name) for name in names)
    if others and differ(first, others[0]):
        raise contradiction("rope_parameters", first, "rope_scaling", others[0])
    return first


def _parse_layers(model: Settings, name: str) -> Layered:
    layers: Layered = {}
    strays = {}
    for key, value in loading.mapping(name, model[name]).items():
        if value is None or loading.is_record(value):
            entry = f"{name}[{brief(key)}]"
            layers[str(key)] = None if value is None else parse(model, entry, value)
        else:
            strays[key] = value
    for key, value in cleaned(strays).items():
        if value != "default" and not holds(layers.values(), key, value):
            model.leave(key, f"it is outside every layer type of {name}")
    return layers


def holds(ropes: Iterable[Parameters | None], key: str, value: Any) -> bool:
    return any(rope is not None and not differ(rope.get(key), value) for rope in ropes)


def complete(model: Settings, own: Parameters) -> Settings:
    """A layer type's ``own`` parameters, with those that it takes from the rest of the config."""
    result = Settings(own, model.unread)
    by_type = layered(model)
    stated = [each for each in by_type.values() if each] if by_type else [flat(model)]
    for key in keys.UNSCALED:  # not "type" or "factor", which could mean anything out there
        _inherit(result, model, key, stated)
    _inherit_longest(result, model, stated)
    _inherit_trained(result, model, bool(by_type))
    is_remote = "swa_rope_theta" in model  # MiMo's own code, which has no such default
    if model["model_type"] in families.HAS_DEFAULT_ROPE and not any(stated) and not is_remote:
        raise ValueError(
            f"config must give rope_parameters for model_type {brief(model['model_type'])}, got "
            "none; transformers would fill in its own, so pass the config that it loads"
        )
    if "rope_theta" not in result:
        result.defaults["rope_theta"] = _missing_base(model)
    elif "rope_theta" not in result.given and "rope_parameters" in {*model.given, *model.nulls}:
        raise ValueError(  # this format always holds the base
            f"config must give rope_theta, got rope_parameters without it. {_LOST_BASE}"
        )
    return result


def _inherit(rope: Settings, model: Settings, key: str, stated: list[Parameters]) -> None:
    """As in transformers, a value in the parameters overrides the one beside them."""
    value = model.get(key)
    if key in model.defaults:
        rope.defaults[key] = model.defaults[key]
    if key not in model.given or not differ(rope.given.setdefault(key, value), value):
        return
    # The value outside may be that of another layer type.
    if all(differ(each.get(key, value), value) for each in stated):
        model.leave(
            key,
            f"it is {brief(value)}, and the {brief(rope[key])} in rope_parameters or rope_scaling "
            "overrides it",
        )


def _inherit_longest(rope: Settings, model: Settings, stated: list[Parameters]) -> None:
    """transformers' dynamic scaling never reads a length of its own. A dialect's does."""
    if name := loading.size_name(model, keys.LONGEST):
        rope.defaults[keys.LONGEST] = model[name]
        is_stated = keys.LONGEST in rope.given and any(keys.LONGEST in each for each in stated)
        if is_stated and rope.given.get("rope_type") == "dynamic":
            _override(rope, keys.LONGEST, model[name])


def _inherit_trained(rope: Settings, model: Settings, is_layered: bool) -> None:
    if keys.TRAINED not in model or not is_scaled(rope.given):
        return
    outside, inside = model[keys.TRAINED], rope.given.get(keys.TRAINED)
    if is_layered:
        if differ(outside, inside):
            model.leave(keys.TRAINED, "transformers reads it only inside each layer type's entry")
        return
    # Phi-3 keeps the true value outside, so transformers prefers that one for every model.
    _override(rope, keys.TRAINED, outside)


def _override(rope: Settings, key: str, outside: object) -> None:
    if differ(inside := rope.given.get(key, outside), outside):
        rope.leave(
            key, f"it is {brief(inside)} in the scaling, and the {brief(outside)} beside that wins"
        )
    rope.given[key] = outside


def _missing_base(model: Settings) -> float:
    if "theta" in model and any(key in model for key in keys.AXIS_WIDTHS):
        return model.number("theta")
    if _has_a_built_in_base(model) and "rope_theta" not in model.nulls:
        return _USUAL_BASE
    parts = tuple(key for key, value in model.given.items() if _has_rope(key, value))
    hint = "if the model rotates, add the base that is in its code"
    if parts:
        hint = f"pass one of its parts, {brief(parts)}"
    elif "qk_rope_head_dim" in model and "n_heads" in model:
        hint = "DeepSeek's files leave it and the scaling to the code, so pass its ModelArgs"
    raise ValueError(f"config must give rope_theta, got none (absent or null); {hint}")


def _has_a_built_in_base(model: Settings) -> bool:
    """Whether it is a config from before the base became a setting."""
    family = model["model_type"]
    if family == "baichuan":
        return bool(model.get("hidden_size") == 4096)  # the 13B models use ALiBi
    if family == "gpt_neo":  # as GPT-J was first published
        return model.get("rotary") is True
    # The params.json of Llama 1 and 2, and of the first Mistral.
    is_params = not family and "dim" in model and "n_heads" in model
    return is_params and ("multiple_of" in model or "sliding_window" in model)


def _has_rope(name: str, value: object) -> bool:
    if keys.is_positional(name) or not loading.is_record(value):
        return False
    return any(key in loading.mapping(name, value) for key in ("rope_theta", "rope_parameters"))
