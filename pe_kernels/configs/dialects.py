"""Translates the keys of other code bases to RoPE parameters, as transformers writes them."""

import math

from pe_kernels.configs import keys, loading, parameters
from pe_kernels.configs.loading import Settings, brief, cleaned
from pe_kernels.configs.parameters import Parameters


def translate(model: Settings, seq_len: int | None) -> Parameters:
    """The parameters that all layers share, from whichever keys describe them."""
    rope, name = parameters.flat(model), parameters.name_in(model)
    _refuse_the_ambiguous(model, rope)
    translated = {
        "yarn": _mistral(model),
        "rope_scaling_factor": _gpt_oss(model),
        "rope_position_scale": _position_scale(model),
        "rope_condense_ratio": _condensed(model),
        "rope_factor": _deepseek(model),
        "rotary": _internlm(model),
        "rotary_scaling_factor": _nomic(model, seq_len),
        "use_dynamic_ntk": _qwen(model, seq_len),
    }
    for key, added in translated.items():
        if added:
            rope, name = parameters.merge(rope, name, added, key), key
    return rope


def _refuse_the_ambiguous(model: Settings, rope: Parameters) -> None:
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


def _renamed(model: Settings, key: str, names: dict[str, str]) -> Parameters:
    entries = cleaned(loading.mapping(key, model[key]))
    kept = {name: value for name, value in entries.items() if name not in names}
    moved = {new: entries[old] for old, new in names.items() if old in entries}
    return parameters.merge(kept, key, moved, key)


def _mistral(model: Settings) -> Parameters:
    if "yarn" not in model:
        return {}
    rope = _renamed(model, "yarn", {"beta": "beta_fast", "alpha": "beta_slow"})
    return {"rope_type": "yarn"} | rope if rope else {}


def _gpt_oss(model: Settings) -> Parameters:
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


def _position_scale(model: Settings) -> Parameters:
    scale = model.number("rope_position_scale", 1.0)
    return {} if scale == 1 else {"rope_type": "linear", "factor": 1 / scale}


def _condensed(model: Settings) -> Parameters:
    ratio = model.number("rope_condense_ratio", 1.0)
    return {} if ratio == 1 else {"rope_type": "linear", "factor": ratio}


def _deepseek(model: Settings) -> Parameters:
    """DeepSeek's own code puts YaRN's gain in the scale of its softmax."""
    if not all(key in model for key in ("rope_factor", "original_seq_len", "qk_rope_head_dim")):
        return {}
    trained = model.number("original_seq_len")
    yarn = {
        "rope_type": "yarn",
        "factor": model.number("rope_factor"),
        "beta_fast": model.number("beta_fast", 32.0),
        "beta_slow": model.number("beta_slow", 1.0),
        keys.TRAINED: trained,
        "attention_factor": 1.0,
    }
    model.read.add("mscale")
    is_extended = "max_seq_len" not in model or model.number("max_seq_len") > trained
    return yarn if is_extended else {}


def _internlm(model: Settings) -> Parameters:
    if not loading.is_record(model.given.get("rotary")):
        return {}
    rope = _renamed(model, "rotary", {"base": "rope_theta", "scaling_factor": "factor"})
    kind = rope.pop("type", "origin")
    if kind not in ("origin", "dynamic"):
        raise ValueError(f"rotary.type must be 'origin' or 'dynamic', got {brief(kind)}")
    factor = rope.pop("factor", 1.0)
    if kind == "origin":
        return rope
    return rope | {"rope_type": "dynamic", "factor": factor}


def _nomic(model: Settings, seq_len: int | None) -> Parameters:
    # Megatron has a key of this name too, with another meaning and no such length.
    if "max_trained_positions" not in model or not model.get("rotary_scaling_factor"):
        return {}
    factor = model.number("rotary_scaling_factor")
    if seq_len is None:
        return _without_length(model, "rotary_scaling_factor", "max_trained_positions")
    trained = model.number("max_trained_positions")
    return {"rope_type": "dynamic", "factor": factor, keys.LONGEST: trained}


def _qwen(model: Settings, seq_len: int | None) -> Parameters:
    """The first Qwen raises its base each time that the length doubles."""
    if not model.flag("use_dynamic_ntk"):
        return {}
    if seq_len is None:
        return _without_length(model, "use_dynamic_ntk", "seq_length")
    doublings = max(math.ceil(math.log2(seq_len / model.number("seq_length"))), 0)
    return {"rope_type": "dynamic", "alpha": 2 ** (doublings + 1) - 1}


def _without_length(model: Settings, key: str, trained: str) -> Parameters:
    """No scaling, which is right for a caller who stays within the trained length."""
    model.leave(key, f"it changes the frequencies past {trained}, and no seq_len was given")
    return {}
