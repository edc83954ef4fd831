"""Layers that rotate differently, or not at all."""

import re
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

from pe_kernels.configs import families, keys, loading, parameters
from pe_kernels.configs.keys import CHUNKED, FULL, SLIDING
from pe_kernels.configs.loading import Settings, brief, cleaned, count, differ
from pe_kernels.configs.parameters import Layered, Parameters

_WIDTHS = ("head_dim", "num_attention_heads", "qk_rope_head_dim", "partial_rotary_factor")
_PER_LAYER = (
    *(*_WIDTHS, "hidden_size", "rotary_dim", "rope_theta", "rope_parameters", "rope_scaling"),
    *(keys.LONGEST, keys.TRAINED, "mrope_section", "mrope_interleaved"),
)
_PREFIXES = {SLIDING: "swa_", FULL: "global_"}
# Lists with an entry for each layer, and the setting that an entry is.
_LISTS = {
    "rope_theta": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "partial_rotary_factors": "partial_rotary_factor",
}
# Lists in which 0 marks a layer that does not rotate, whatever their names suggest.
_MASKS = ("no_rope_layers", "use_rope_layers", "layer_rope_theta")
_INTERVALS = ("no_rope_layer_interval", "nope_layer_interval")
_MAX_LAYERS = 2**16
_WITHOUT_ATTENTION = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")
_WINDOW = re.compile(r"sliding|window|^swa_|local_att")
# The keys that give one layer type a base of its own.
_OWN_BASE = {
    SLIDING: ("rope_local_base_freq", "local_rope_theta", "swa_rope_theta"),
    "compress": ("compress_rope_theta",),
}
# DeepSeek V4 names its two rotations otherwise than its layers.
_ROPE_OF = {
    SLIDING: "main",
    "compressed_sparse_attention": "compress",
    "heavily_compressed_attention": "compress",
}


def kinds(model: Settings) -> list[str]:
    """The type of each layer. Empty if the config does not say."""
    if "layer_types" in model:
        names = model.entries("layer_types")
        return [name if isinstance(name, str) else brief(name) for name in names]
    if "hybrid_layer_pattern" in model:
        return [SLIDING if each else FULL for each in model.entries("hybrid_layer_pattern")]
    if "rope_local_base_freq" in model and model.get("sliding_window_pattern") == 1:
        return [FULL] * count("num_hidden_layers", model.get("num_hidden_layers", 1), _MAX_LAYERS)
    if "attention_chunk_size" in model and (mask := _no_rope_layers(model, [])):  # Llama 4
        return [CHUNKED if each else FULL for each in mask]
    if "rope_scaling_layers" in model and not all(mask := _scaled_layers(model)):  # Molmo 2
        return ["scaled" if each else "unscaled" for each in mask]
    return []


def _scaled_layers(model: Settings) -> list[bool]:
    total = len(model.entries("layer_types")) or model["num_hidden_layers"]
    numbers = {each for each in model.entries("rope_scaling_layers") if isinstance(each, Real)}
    return [i in numbers for i in range(count("num_hidden_layers", total, _MAX_LAYERS))]


def _no_rope_layers(model: Settings, names: list[str]) -> Sequence[Any]:
    intervals = [count(key, model[key], _MAX_LAYERS) for key in _INTERVALS if model.get(key)]
    if model.entries("no_rope_layers") or not intervals:
        return model.entries("no_rope_layers")
    return [(i + 1) % intervals[0] for i in range(len(names) or intervals[0])]


def narrow(model: Settings, names: list[str], layer_type: str | None) -> None:
    """Replaces what ``model`` says by layer with what holds for the layers of ``layer_type``."""
    _by_type(model, layer_type)
    chosen = _rotating(model, names, layer_type)
    for name, key in _LISTS.items():
        if isinstance(model.given.get(name), list) and (column := model.entries(name)):
            model.given[key] = _common(name, _pick(name, column, chosen), names, layer_type)
    if "per_layer_config" in model:
        model.given |= _per_layer_config(model, names, chosen, layer_type)


def narrow_rope(
    model: Settings, rope: Parameters, names: list[str], layer_type: str | None
) -> Parameters:
    """``rope`` as the layers of ``layer_type`` change it."""
    chosen = _rotating(model, names, layer_type)
    if bases := model.entries("layer_rope_theta"):
        general = rope.get("rope_theta", model.given.get("rope_theta"))
        if general is not None and all(differ(each, general) for each in bases):
            model.leave("rope_theta", "layer_rope_theta overrides it")
        base = _common(
            "layer_rope_theta", _pick("layer_rope_theta", bases, chosen), names, layer_type
        )
        rope = rope | {"rope_theta": base}
        model.given["rope_theta"] = base
    if model.get("rope_scaling_layers") is not None and parameters.is_scaled(rope):
        scaled = _pick("rope_scaling_layers", _scaled_layers(model), chosen)
        if not _common("rope_scaling_layers", scaled, names, layer_type):
            return parameters.unscaled(rope)
    return rope


def _by_type(model: Settings, layer_type: str | None) -> None:
    """Applies widths such as ``swa_head_dim``."""
    for kind, name, widths in _widths_by_type(model):
        if kind == layer_type:
            model.given |= widths
        elif layer_type is None and any(
            _matters(model, key) and differ(value, model.get(key)) for key, value in widths.items()
        ):
            raise ValueError(
                f"layer_type must be given, such as {brief(kind)}, because {name} gives those "
                "layers another width, got None"
            )


def _widths_by_type(model: Settings) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """A layer type, the key that speaks of it, and the widths that this key sets."""
    for kind, prefix in _PREFIXES.items():
        # transformers saves global_head_dim as per_layer_config.
        if kind == FULL and "per_layer_config" in model:
            model.read.update(prefix + key for key in _WIDTHS)
            continue
        for key in _WIDTHS:
            if prefix + key in model:
                yield kind, prefix + key, {key: model[prefix + key]}
    name = "attention_other_setting"
    if name in model:
        other = model.given[name] = cleaned(loading.mapping(name, model.given[name]))
        widths = {key: other.pop(key) for key in _WIDTHS if key in other}
        yield other.get("attention_type", SLIDING), name, widths


def _matters(model: Settings, key: str) -> bool:
    return key != "num_attention_heads" or loading.size_name(model, "head_dim") is None


def _rotating(model: Settings, names: list[str], layer_type: str | None) -> list[int] | None:
    """The numbers of the layers of ``layer_type`` that rotate. None stands for all layers."""
    chosen = [i for i, name in enumerate(names) if layer_type in (None, name)] or None
    for key in _MASKS:
        mask = _no_rope_layers(model, names) if key == "no_rope_layers" else model.entries(key)
        if not mask:
            continue
        numbers = chosen or range(len(mask))
        chosen = [i for i, on in zip(numbers, _pick(key, mask, chosen), strict=True) if on]
        if not chosen:
            raise ValueError(
                f"layer_type must name layers that rotate, got {brief(layer_type)}, "
                f"for which {key} has only zeros"
            )
    return chosen


def _pick(name: str, column: Sequence[Any], chosen: list[int] | None) -> Sequence[Any]:
    if chosen is None:
        return column
    # A longer list also covers the layers that predict further tokens.
    if len(column) <= chosen[-1]:
        raise ValueError(
            f"{name} must have an entry for each layer, got {len(column)} "
            f"and none for layer {chosen[-1]}"
        )
    return [column[i] for i in chosen]


def _common(name: str, values: Sequence[Any], names: list[str], layer_type: str | None) -> Any:
    if not values or any(differ(each, values[0]) for each in values[1:]):
        raise ValueError(
            f"layer_type must name layers that agree in {name}, got {brief(layer_type)}; "
            f"layer_types has {brief(sorted(set(names)))}"
        )
    return values[0]


def _per_layer_config(
    model: Settings, names: list[str], chosen: list[int] | None, layer_type: str | None
) -> dict[str, Any]:
    by_layer = {}
    entries = cleaned(loading.mapping("per_layer_config", model["per_layer_config"]))
    for index, values in entries.items():
        if not index.isdecimal():
            raise ValueError(f"per_layer_config must be keyed by layer number, got {brief(index)}")
        values = cleaned(loading.mapping(f"per_layer_config[{brief(index)}]", values))
        loading.rename(values)
        # Other positional keys go along, to be applied or reported as if they were the model's.
        by_layer[int(index)] = {
            key: value
            for key, value in values.items()
            if (key in _PER_LAYER or keys.is_positional(key))
            and _matters(model, key)
            and not key.endswith("nope_head_dim")
        }
    if not any(by_layer.values()):
        return {}
    values = [by_layer.get(i, {}) for i in chosen or ()]
    return dict(_common("per_layer_config", values, names, layer_type))


def of_type(
    model: Settings, shared: Parameters, kinds: list[str], layer_type: str | None
) -> Parameters:
    """The parameters of ``layer_type``, given the ``shared`` ones and the type of each layer."""
    _refuse_without_rotation(model, layer_type)
    layers = parameters.layered(model)
    if layers is None:
        layers = _split(model, shared, kinds)
        if layer_type is None:
            if not any(differ(each, _with_base(model, shared)) for each in layers.values()):
                return shared
        elif not layers:
            layers = dict.fromkeys(kinds or _possible(model), shared)
        return _choose(layers, kinds, layer_type)
    if shared:
        raise ValueError(
            "rope_scaling must be null beside rope_parameters by layer type, got "
            f"{brief(shared)}; put it in the entries that it applies to"
        )
    _add_own_bases(model, layers)
    chosen = _choose(layers, kinds, layer_type)
    if chosen.pop("truncate", True) is not True:
        model.leave("truncate", "transformers does not read it inside a layer type's entry")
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


def _choose(layers: Layered, kinds: list[str], layer_type: str | None) -> Parameters:
    if layer_type is None and len(set(kinds)) == 1 and kinds[0] in layers:
        layer_type = kinds[0]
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


def _with_base(model: Settings, rope: Parameters) -> Parameters:
    return {"rope_theta": model["rope_theta"]} | rope if "rope_theta" in model else rope


def _split(model: Settings, shared: Parameters, kinds: list[str]) -> Layered:
    """The parameters that older keys give by layer type. Empty if there are no such keys."""
    shared = _with_base(model, shared)
    if "compress_rope_theta" in model:
        compress = shared | {"rope_theta": model.number("compress_rope_theta")}
        name = "compress_rope_parameters"  # which some tools save as well
        if name in model and differ(parameters.parse(model, name, model[name]), compress):
            model.leave(name, "it differs from what the other keys say")
        if compress.get("rope_type") == "yarn":
            compress.setdefault("attention_factor", 1.0)
        return {"main": parameters.unscaled(shared), "compress": compress}
    scaled = model.entries("yarn_only_types")
    own_base = next((key for key in _OWN_BASE[SLIDING] if key in model), None)
    if own_base == "rope_local_base_freq":  # Gemma 3 scales only the layers that see far
        scaled = [FULL]
    if not scaled and own_base is None:
        return {}
    layers: Layered = {}
    for name in dict.fromkeys((FULL, SLIDING, *kinds)):
        entry = shared if not scaled or name in scaled else parameters.unscaled(shared)
        if name == SLIDING and own_base is not None:
            entry = entry | {"rope_theta": model.number(own_base)}
        layers[name] = entry
    return layers


def _add_own_bases(model: Settings, layers: Layered) -> None:
    """Fills in parameters by layer type from the older keys, which a config may hold as well."""
    for name, own in _OWN_BASE.items():
        entry = layers.get(name)
        for key in filter(model.__contains__, own):
            if entry is not None:
                base = entry.setdefault("rope_theta", model[key])
                if key in model.given and differ(base, model[key]):
                    model.leave(key, "rope_parameters overrides it")
    scaled = model.given.get("yarn_only_types")
    found = [name for name, entry in layers.items() if entry and parameters.is_scaled(entry)]
    if isinstance(scaled, list) and all(name in scaled for name in found):
        model.read.add("yarn_only_types")
