"""Settings that differ from layer to layer, reduced to those of one layer type."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

from pe_kernels.configs import forms, keys, reading, ropes
from pe_kernels.configs.keys import CHUNKED, FULL, SLIDING
from pe_kernels.configs.ropes import Rope
from pe_kernels.configs.settings import Settings, brief, cleaned, count, differ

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
_MOST_LAYERS = 2**16


def kinds(model: Settings) -> list[str]:
    """The type of each layer. Empty if the config does not say."""
    if "layer_types" in model:
        names = model.entries("layer_types")
        return [name if isinstance(name, str) else brief(name) for name in names]
    if "hybrid_layer_pattern" in model:
        return [SLIDING if each else FULL for each in model.entries("hybrid_layer_pattern")]
    if "attention_chunk_size" in model and (mask := _no_rope_layers(model, [])):  # Llama 4
        return [CHUNKED if each else FULL for each in mask]
    if "rope_scaling_layers" in model and not all(mask := _scaled_layers(model)):  # Molmo 2
        return ["scaled" if each else "unscaled" for each in mask]
    return []


def _scaled_layers(model: Settings) -> list[bool]:
    total = len(model.entries("layer_types")) or model["num_hidden_layers"]
    numbers = {each for each in model.entries("rope_scaling_layers") if isinstance(each, Real)}
    return [i in numbers for i in range(count("num_hidden_layers", total, _MOST_LAYERS))]


def _no_rope_layers(model: Settings, names: list[str]) -> Sequence[Any]:
    intervals = [count(key, model[key], _MOST_LAYERS) for key in _INTERVALS if model.get(key)]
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


def narrow_rope(model: Settings, rope: Rope, names: list[str], layer_type: str | None) -> Rope:
    """``rope`` as the layers of ``layer_type`` change it."""
    chosen = _rotating(model, names, layer_type)
    if bases := model.entries("layer_rope_theta"):
        general = rope.get("rope_theta", model.given.get("rope_theta"))
        if general is not None and all(differ(each, general) for each in bases):
            model.notes.append(
                f"rope_theta = {brief(general)} is ignored: layer_rope_theta overrides it"
            )
        base = _common(
            "layer_rope_theta", _pick("layer_rope_theta", bases, chosen), names, layer_type
        )
        rope = rope | {"rope_theta": base}
        model.given["rope_theta"] = base
    if model.get("rope_scaling_layers") is not None and ropes.is_scaled(rope):
        scaled = _pick("rope_scaling_layers", _scaled_layers(model), chosen)
        if not _common("rope_scaling_layers", scaled, names, layer_type):
            return ropes.unscaled(rope)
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
            continue
        for key in _WIDTHS:
            if prefix + key in model:
                yield kind, prefix + key, {key: model[prefix + key]}
    name = "attention_other_setting"
    if name in model:
        other = model.given[name] = cleaned(forms.mapping(name, model.given[name]))
        widths = {key: other.pop(key) for key in _WIDTHS if key in other}
        yield other.get("attention_type", SLIDING), name, widths


def _matters(model: Settings, key: str) -> bool:
    return key != "num_attention_heads" or reading.size_name(model, "head_dim") is None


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
    entries = cleaned(forms.mapping("per_layer_config", model["per_layer_config"]))
    for index, values in entries.items():
        if not index.isdecimal():
            raise ValueError(f"per_layer_config must be keyed by layer number, got {brief(index)}")
        values = cleaned(forms.mapping(f"per_layer_config[{brief(index)}]", values))
        reading.rename(values)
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
