"""Flattens any saved form of a transformers config to the settings of one kind of layer."""

from collections.abc import Mapping
from typing import Any

from pe_kernels.configs import families
from pe_kernels.core import checks

Settings = dict[str, Any]

_FULL, _SLIDING = "full_attention", "sliding_attention"
_TRAINED = "original_max_position_embeddings"
_OTHER_NAMES = {
    "rope_type": ("type",),
    "rope_theta": ("rotary_emb_base", "global_rope_theta"),
    "partial_rotary_factor": ("rotary_pct", "rope_pct", "rotary_emb_fraction"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "max_position_embeddings": ("n_positions", "max_seq_len"),
}
# The keys that are read outside the rope dict. There, "type" or "factor" could mean anything.
_TOP_LEVEL = (
    *(key for key in _OTHER_NAMES if key != "rope_type"),
    *(_TRAINED, "model_type", "rotary_dim", "qk_rope_head_dim"),
    *("mrope_section", "mrope_interleaved"),
)


def settings(config: object, layer_type: str | None) -> Settings:
    """The keys that decide a rotation, under their current names and without nulls."""
    top = _language_model(config)
    _refuse_other_encodings(top)
    top |= _layer_overrides(top, layer_type)
    layers = _rope_by_layer_type(top)
    if layers is None:
        if layer_type is not None and "layer_types" in top:
            kinds = checks.sequence("layer_types", top["layer_types"])
            checks.choice("layer_type", layer_type, sorted(set(map(str, kinds))))
        rope = _flat_rope(top)
        if _TRAINED in top:  # Phi-3 keeps the true value outside
            rope[_TRAINED] = top[_TRAINED]
    else:
        if layer_type is None and len(layers) == 1:
            (layer_type,) = layers
        if layer_type not in layers:
            raise ValueError(
                f"layer_type must be one of {tuple(layers)} for this config, got {layer_type!r}"
            )
        if layers[layer_type] is None:
            raise ValueError(
                f"layer_type must name layers that rotate, got {layer_type!r}, "
                "whose rope_parameters are null"
            )
        rope = _rope(f"rope_parameters[{layer_type!r}]", layers[layer_type])
        # transformers reads neither from where a layered config would put it.
        rope.pop("truncate", None)
        top.pop(_TRAINED, None)
    return {key: top[key] for key in _TOP_LEVEL if key in top} | rope


def _entries(name: str, value: Any) -> Settings:
    if not isinstance(value, Mapping):
        raise checks.wrong_type(name, value, "a dict")
    entries = {key: each for key, each in value.items() if each is not None}
    for key, others in _OTHER_NAMES.items():
        for other in others:
            if other in entries:
                entries.setdefault(key, entries[other])
    return entries


def _as_dict(name: str, config: Any) -> Mapping[str, Any]:
    if not isinstance(config, type) and callable(getattr(config, "to_dict", None)):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise checks.wrong_type(name, config, "a transformers config or its dict")
    return config


def _language_model(config: object) -> Settings:
    """The keys of the config or of its ``text_config``, and the defaults of its family."""
    top = _as_dict("config", config)
    family = top.get("model_type") or ""
    if top.get("text_config") is not None:
        top = _as_dict("text_config", top["text_config"])
        family = top.get("model_type") or family
    if not isinstance(family, str):
        raise checks.wrong_type("model_type", family, "a string")
    family = family.removesuffix("_text")
    defaults = dict(families.DEFAULTS.get(family, {}))
    if "rope_theta" in top:  # no model saves its default as null, so a null one was lost
        defaults.pop("rope_theta", None)
    return defaults | _entries("config", top) | {"model_type": family}


def _refuse_other_encodings(top: Settings) -> None:
    family = top["model_type"]
    if top.get("alibi") is True:
        raise ValueError("config must describe a rotary model, got one with alibi set; use ALiBi")
    if family in families.UNSUPPORTED or ("patch_size" in top and "vocab_size" not in top):
        raise ValueError(
            f"config must determine its rotation, got model_type {family!r}, whose axial layout "
            "is in the model's code; build it with Axial or Rotary(axes=...)"
        )


def _layer_overrides(top: Settings, layer_type: str | None) -> Settings:
    """The keys that layers of this type set for themselves, such as Gemma 4's head width."""
    if layer_type is not None and not isinstance(layer_type, str):
        raise checks.wrong_type("layer_type", layer_type, "a string or None")
    if "per_layer_config" not in top:
        wider = layer_type == _FULL and "global_head_dim" in top
        return {"head_dim": top["global_head_dim"]} if wider else {}
    by_layer = {}
    for index, values in _entries("per_layer_config", top["per_layer_config"]).items():
        if not str(index).isdecimal():
            raise ValueError(f"per_layer_config must be keyed by layer number, got {index!r}")
        values = _entries(f"per_layer_config[{index!r}]", values)
        by_layer[int(index)] = {
            key: each for key, each in values.items() if key in (*_TOP_LEVEL, "rope_parameters")
        }
    if "head_dim" in top:  # the number of heads then decides nothing
        for values in by_layer.values():
            values.pop("num_attention_heads", None)
    if not any(by_layer.values()):
        return {}
    kinds = checks.sequence("layer_types", top.get("layer_types", ()))
    chosen = [by_layer.get(i, {}) for i, kind in enumerate(kinds) if layer_type in (None, kind)]
    if not chosen or any(each != chosen[0] for each in chosen):
        raise ValueError(
            f"layer_type must name layers that agree in per_layer_config, got {layer_type!r}; "
            f"layer_types has {sorted(set(map(str, kinds)))}"
        )
    return chosen[0]


def _is_layered(rope: Any) -> bool:
    return isinstance(rope, Mapping) and any(isinstance(each, Mapping) for each in rope.values())


def _flat_rope(top: Settings) -> Settings:
    return _rope("rope_parameters", top.get("rope_parameters", {})) | _scaling(top)


def _rope(name: str, value: Any) -> Settings:
    rope = _entries(name, value)
    if "factor" in rope and "rope_type" not in rope:
        raise ValueError(f"{name} must have a rope_type, got only {list(rope)}")
    return rope


def _scaling(top: Settings) -> Settings:
    """``rope_scaling``, which users also add to a version 5 config to extend its context."""
    return _rope("rope_scaling", top.get("rope_scaling", {}))


def _rope_by_layer_type(top: Settings) -> Settings | None:
    """The rope dict of each layer type, or None where all layers share one."""
    if _is_layered(top.get("rope_scaling")):
        return dict(top["rope_scaling"])
    if _is_layered(top.get("rope_parameters")):
        layers = top["rope_parameters"]
        layers = {key: each for key, each in layers.items() if isinstance(each, Mapping | None)}
        if scaling := _scaling(top):
            raise ValueError(
                f"rope_scaling must be null beside rope_parameters by layer type, got {scaling}; "
                "put it in the entries that it applies to"
            )
        if layers.get(_SLIDING) is not None and "rope_local_base_freq" in top:
            layers[_SLIDING] = {"rope_theta": top["rope_local_base_freq"]} | _entries(
                "rope_parameters", layers[_SLIDING]
            )
        return layers
    rope = _flat_rope(top)
    if "rope_local_base_freq" in top:  # Gemma 3
        return {_FULL: rope, _SLIDING: {"rope_theta": top["rope_local_base_freq"]}}
    if "local_rope_theta" in top:  # ModernBERT
        return {_FULL: rope, _SLIDING: rope | {"rope_theta": top["local_rope_theta"]}}
    if top["model_type"] in families.SCALES_FULL_ATTENTION:
        return {_FULL: rope, _SLIDING: {"rope_theta": rope.get("rope_theta")}}
    return None
