"""Gathers everything that the schedule of one layer type reads."""

from pe_kernels.configs import (
    dialects,
    families,
    forms,
    keys,
    layer_types,
    layers,
    reading,
    refusals,
    ropes,
)
from pe_kernels.configs.ropes import Rope
from pe_kernels.configs.settings import Settings, brief, differ

_USUAL_BASE = 10_000.0


def rope(model: Settings, layer_type: str | None, seq_len: int | None) -> Settings:
    kinds = layers.kinds(model)
    layers.narrow(model, kinds, layer_type)
    own = layer_types.rope(model, dialects.translate(model, seq_len), kinds, layer_type)
    result = Settings(layers.narrow_rope(model, own, kinds, layer_type), model.notes)
    by_type = ropes.layered(model)
    stated = [each for each in by_type.values() if each] if by_type else [ropes.flat(model)]
    for key in keys.UNSCALED:  # not "type" or "factor", which could mean anything out there
        _inherit(result, model, key, stated)
    _inherit_longest(result, model, stated)
    _inherit_trained(result, model, bool(by_type))
    if model["model_type"] in families.HAS_DEFAULT_ROPE and not any(stated):
        model.notes.append(
            "rope_parameters and rope_scaling are absent, so the other keys decide; transformers "
            f"would give model_type {brief(model['model_type'])} a default rope_parameters"
        )
    if "rope_theta" not in result:
        result.defaults["rope_theta"] = _missing_base(model)
    elif "rope_theta" not in result.given and "rope_parameters" in {*model.given, *model.nulls}:
        model.notes.append(  # this format always holds the base
            f"rope_theta is absent, so {result['rope_theta']} is assumed. {ropes.LOST_BASE}"
        )
    return result


def _inherit(rope: Settings, model: Settings, key: str, stated: list[Rope]) -> None:
    """As in transformers, a rope's own value overrides the one beside it."""
    value = model.get(key)
    if key in model.defaults:
        rope.defaults[key] = model.defaults[key]
    if key not in model.given or not differ(rope.given.setdefault(key, value), value):
        return
    # The value outside may be that of another layer type.
    if all(differ(each.get(key, value), value) for each in stated):
        model.notes.append(
            f"{key} = {brief(value)} is ignored: the {brief(rope[key])} in rope_parameters or "
            "rope_scaling overrides it"
        )


def _inherit_longest(rope: Settings, model: Settings, stated: list[Rope]) -> None:
    """transformers' dynamic schedule never reads a length of its own. A dialect's does."""
    if name := reading.size_name(model, keys.LONGEST):
        rope.defaults[keys.LONGEST] = model[name]
        is_stated = keys.LONGEST in rope.given and any(keys.LONGEST in each for each in stated)
        if is_stated and rope.given.get("rope_type") == "dynamic":
            _override(rope, keys.LONGEST, model[name])


def _inherit_trained(rope: Settings, model: Settings, is_layered: bool) -> None:
    if keys.TRAINED not in model or not ropes.is_scaled(rope.given):
        return
    outside, inside = model[keys.TRAINED], rope.given.get(keys.TRAINED)
    if is_layered:
        if differ(outside, inside):
            model.notes.append(
                f"{keys.TRAINED} is ignored outside the entries by layer type, as by transformers"
            )
        return
    # Phi-3 keeps the true value outside, so transformers prefers that one for every model.
    _override(rope, keys.TRAINED, outside)


def _override(rope: Settings, key: str, outside: object) -> None:
    if differ(inside := rope.given.get(key, outside), outside):
        rope.notes.append(
            f"{key} = {brief(inside)} in the schedule is ignored: "
            f"the {brief(outside)} beside it overrides it"
        )
    rope.given[key] = outside


def _missing_base(model: Settings) -> float:
    family = model["model_type"]
    if family == "baichuan" and model.get("hidden_size") == 4096:  # the 13B models use ALiBi
        return _USUAL_BASE
    # Code from before the base became a setting has it built in.
    is_old_params = not family and "dim" in model and "n_heads" in model
    is_old = is_old_params or "rotary_dim" in model or refusals.says_that_it_rotates(model)
    if is_old and "rope_theta" not in model.nulls:
        model.notes.append(f"rope_theta is absent, so the usual {_USUAL_BASE} is assumed")
        return _USUAL_BASE
    parts = tuple(key for key, value in model.given.items() if _has_rope(key, value))
    hint = f"pass one of its parts, {brief(parts)}" if parts else "the model may not rotate"
    raise ValueError(f"config must give rope_theta, got none (absent or null); {hint}")


def _has_rope(name: str, value: object) -> bool:
    if keys.is_positional(name) or not forms.is_record(value):
        return False
    return any(key in forms.mapping(name, value) for key in ("rope_theta", "rope_parameters"))
