"""The types of layer that a config has, and the rope of each."""

import re

from pe_kernels.configs import families, ropes
from pe_kernels.configs.keys import CHUNKED, FULL, SLIDING
from pe_kernels.configs.ropes import Layered, Rope
from pe_kernels.configs.settings import Settings, brief, differ

_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")
_WINDOW = re.compile(r"sliding|window|^swa_|local_att")
# The keys that give one layer type a base of its own.
_OWN_BASE = {
    SLIDING: ("rope_local_base_freq", "local_rope_theta", "swa_rope_theta"),
    "compress": ("compress_rope_theta",),
}
# DeepSeek V4 names its two ropes otherwise than its layers.
_ROPE_OF = {
    SLIDING: "main",
    "compressed_sparse_attention": "compress",
    "heavily_compressed_attention": "compress",
}


def rope(model: Settings, shared: Rope, kinds: list[str], layer_type: str | None) -> Rope:
    """The rope of ``layer_type``, given the one that is ``shared`` and the type of each layer."""
    _refuse_without_rotation(model, layer_type)
    layers = ropes.layered(model)
    if layers is None:
        layers = _split(model, shared, kinds)
        if layer_type is None:
            if not any(differ(each, _with_base(model, shared)) for each in layers.values()):
                return shared
        elif not layers:
            layers = dict.fromkeys(kinds or _possible(model), shared)
        return _choose(layers, layer_type)
    if shared:
        raise ValueError(
            "rope_scaling must be null beside rope_parameters by layer type, got "
            f"{brief(shared)}; put it in the entries that it applies to"
        )
    _add_own_bases(model, layers)
    chosen = _choose(layers, layer_type)
    if chosen.pop("truncate", True) is not True:
        model.notes.append("truncate is ignored inside a layer type's entry, as by transformers")
    return chosen


def _refuse_without_rotation(model: Settings, layer_type: str | None) -> None:
    if layer_type in _WITHOUT_ATTENTION or (layer_type == FULL and _only_windows_rotate(model)):
        raise ValueError(
            f"layer_type must name layers that rotate, got {layer_type!r}, "
            f"which do not in model_type {brief(model['model_type'])}"
        )


def _only_windows_rotate(model: Settings) -> bool:
    family = model["model_type"]
    if family in families.ROTATES_WINDOWS_IF_ANY:
        return "sliding_window" in model or "sliding_window" not in model.nulls
    if family == "cohere2_moe":  # whose dense layers rotate, unless they have windows of their own
        dense = model.get("first_k_dense_replace") or "dense" in model.entries("mlp_layer_types")
        return not dense or bool(model.get("prefix_dense_sliding_window_pattern", 1) != 1)
    return family in families.ROTATES_WINDOWS


def _possible(model: Settings) -> list[str]:
    """The layer types of a config that does not list them."""
    names = [FULL]
    if model["model_type"] in families.HAS_WINDOWS or any(map(_WINDOW.search, model.given)):
        names.append(SLIDING)
    if "attention_chunk_size" in model:
        names.append(CHUNKED)
    if "index_topk" in model:
        names.append("indexed_attention")
    return names


def _choose(layers: Layered, layer_type: str | None) -> Rope:
    if layer_type is None and len(layers) == 1:
        (layer_type,) = layers
    if "compress" in layers and layer_type not in layers and layer_type in _ROPE_OF:
        layer_type = _ROPE_OF[layer_type]
    if layer_type not in layers:
        raise ValueError(
            f"layer_type must be one of {brief(tuple(layers))} for this config, "
            f"got {brief(layer_type)}"
        )
    chosen = layers[layer_type]
    if chosen is None:
        raise ValueError(
            f"layer_type must name layers that rotate, got {brief(layer_type)}, "
            "whose rope_parameters are null"
        )
    return chosen


def _with_base(model: Settings, rope: Rope) -> Rope:
    return {"rope_theta": model["rope_theta"]} | rope if "rope_theta" in model else rope


def _split(model: Settings, shared: Rope, kinds: list[str]) -> Layered:
    """The ropes that older keys give by layer type. Empty if there are no such keys."""
    shared = _with_base(model, shared)
    if "compress_rope_theta" in model:
        compress = shared | {"rope_theta": model.number("compress_rope_theta")}
        if compress.get("rope_type") == "yarn":
            compress.setdefault("attention_factor", 1.0)
        return {"main": ropes.unscaled(shared), "compress": compress}
    scaled = model.entries("yarn_only_types")
    own_base = next((key for key in _OWN_BASE[SLIDING] if key in model), None)
    if own_base == "rope_local_base_freq":  # Gemma 3 scales only the layers that see far
        scaled = [FULL]
    if not scaled and own_base is None:
        return {}
    layers: Layered = {}
    for name in dict.fromkeys((FULL, SLIDING, *kinds)):
        entry = shared if not scaled or name in scaled else ropes.unscaled(shared)
        if name == SLIDING and own_base is not None:
            entry = entry | {"rope_theta": model.number(own_base)}
        layers[name] = entry
    return layers


def _add_own_bases(model: Settings, layers: Layered) -> None:
    """Fills in ropes by layer type from the older keys, which a config may hold as well."""
    for name, own in _OWN_BASE.items():
        entry = layers.get(name)
        for key in filter(model.__contains__, own):
            if entry is not None:
                base = entry.setdefault("rope_theta", model[key])
                if key in model.given and differ(base, model[key]):
                    model.notes.append(f"{key} is ignored: rope_parameters overrides it")
    scaled = model.given.get("yarn_only_types")
    found = [name for name, entry in layers.items() if entry and ropes.is_scaled(entry)]
    if isinstance(scaled, list) and all(name in scaled for name in found):
        model.read.add("yarn_only_types")
