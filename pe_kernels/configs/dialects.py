"""Translates the keys of other code bases to a rope, as transformers would write it."""

import math

from pe_kernels.configs import forms, keys, ropes
from pe_kernels.configs.ropes import Rope
from pe_kernels.configs.settings import Settings, brief, cleaned


def translate(model: Settings, seq_len: int | None) -> Rope:
    """The rope that all layers share, from whichever keys describe it."""
    rope, name = ropes.flat(model), ropes.name_in(model)
    _refuse_the_ambiguous(model, rope)
    translated = {
        "yarn": _mistral(model),
        "rope_scaling_factor": _gpt_oss(model),
        "rope_position_scale": _position_scale(model),
        "rotary": _internlm(model, seq_len),
        "rotary_scaling_factor": _nomic(model, seq_len),
        "use_dynamic_ntk": _qwen(model, seq_len),
    }
    for key, added in translated.items():
        if added:
            rope, name = ropes.merge(rope, name, added, key), key
    return rope


def _refuse_the_ambiguous(model: Settings, rope: Rope) -> None:
    if model.flag("use_scaled_rope") and rope.get("rope_type") != "llama3":
        raise ValueError(
            "use_scaled_rope must come with a rope_scaling of rope_type 'llama3', because the "
            "factor differs by model (8 for Llama 3.1, 32 for 3.2 1B and 3B); copy it from the "
            "model's config.json"
        )
    if (ratio := model.number("rope_ratio", 1.0)) != 1:
        raise ValueError(
            f"rope_ratio must be 1, got {ratio}, which ChatGLM versions read differently; replace "
            f"it by rope_theta = {10_000 * ratio} (ChatGLM3, GLM-4) or by a linear rope_scaling "
            f"with factor {ratio} (ChatGLM2)"
        )


def _renamed(model: Settings, key: str, names: dict[str, str]) -> Rope:
    entries = cleaned(forms.mapping(key, model[key]))
    kept = {name: value for name, value in entries.items() if name not in names}
    moved = {new: entries[old] for old, new in names.items() if old in entries}
    return ropes.merge(kept, key, moved, key)


def _mistral(model: Settings) -> Rope:
    if "yarn" not in model:
        return {}
    rope = _renamed(model, "yarn", {"beta": "beta_fast", "alpha": "beta_slow"})
    return {"rope_type": "yarn"} | rope if rope else {}


def _gpt_oss(model: Settings) -> Rope:
    if "rope_ntk_beta" not in model:
        return {}
    return {
        "rope_type": "yarn",
        "factor": model.number("rope_scaling_factor"),
        "beta_fast": model.number("rope_ntk_beta"),
        "beta_slow": model.number("rope_ntk_alpha"),
        keys.TRAINED: model.number("initial_context_length"),
        "truncate": False,
    }


def _position_scale(model: Settings) -> Rope:
    scale = model.number("rope_position_scale", 1.0)
    return {} if scale == 1 else {"rope_type": "linear", "factor": 1 / scale}


def _internlm(model: Settings, seq_len: int | None) -> Rope:
    if not forms.is_record(model.given.get("rotary")):
        return {}
    rope = _renamed(model, "rotary", {"base": "rope_theta", "scaling_factor": "factor"})
    kind = rope.pop("type", "origin")
    if kind not in ("origin", "dynamic"):
        raise ValueError(f"rotary.type must be 'origin' or 'dynamic', got {brief(kind)}")
    factor = rope.pop("factor", 1.0)
    if kind == "origin":
        return rope
    if seq_len is None:
        return rope | _without_length(model, "rotary.type", keys.LONGEST)
    return rope | {"rope_type": "dynamic", "factor": factor}


def _nomic(model: Settings, seq_len: int | None) -> Rope:
    # Megatron has a key of this name too, with another meaning and no such length.
    if "max_trained_positions" not in model or not model.get("rotary_scaling_factor"):
        return {}
    factor = model.number("rotary_scaling_factor")
    if seq_len is None:
        return _without_length(model, "rotary_scaling_factor", "max_trained_positions")
    trained = model.number("max_trained_positions")
    return {"rope_type": "dynamic", "factor": factor, keys.LONGEST: trained}


def _qwen(model: Settings, seq_len: int | None) -> Rope:
    """The first Qwen raises its base each time that the length doubles."""
    if not model.flag("use_dynamic_ntk"):
        return {}
    if seq_len is None:
        return _without_length(model, "use_dynamic_ntk", "seq_length")
    doublings = max(math.ceil(math.log2(seq_len / model.number("seq_length"))), 0)
    return {"rope_type": "dynamic", "alpha": 2 ** (doublings + 1) - 1}


def _without_length(model: Settings, key: str, trained: str) -> Rope:
    """No schedule. These models ship with it on, and most callers stay within their length."""
    model.notes.append(f"{key} is ignored, which is right only up to {trained}; pass seq_len")
    return {}
