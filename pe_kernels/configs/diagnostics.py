"""Refuses a config that does not rotate, or that holds a position key that was not read."""

import argparse
import dataclasses
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pe_kernels.configs import channels, families, keys, loading, parameters
from pe_kernels.configs.loading import Settings, Unread, brief, cleaned, differ
from pe_kernels.configs.parameters import Parameters
from pe_kernels.core import checks

# Flags, with the value at which the model does not rotate.
_SWITCHES = {
    **dict.fromkeys(("rope", "use_rope", "apply_rope", "use_mem_rope", "rotary"), False),
    **dict.fromkeys(("use_rotary", "use_rotary_embedding", "use_rotary_embeddings"), False),
    **dict.fromkeys(("use_rotary_position_embeddings", "use_rotary_pos_emb"), False),
    **dict.fromkeys(("alibi", "use_alibi", "mla_use_nope", "no_rope", "use_nope"), True),
}
# Keys that name the encoding.
_ENCODING = (
    *("position_embedding_type", "position_embeddings_type", "positional_embedding_type"),
    *("position_encoding_type", "positional_encoding_type", "position_embedding", "pos_emb"),
)
# Their values for a rotation, with the layout that each states.
_ROTARY = {"rope": None, "rotary": None, "rope_gptj": "interleaved", "rope_gpt_neox": "half"}
_NOT_ROTARY = ("absolute", "relative", "learn", "sin", "alibi", "nope", "none")
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


def check_rotates(model: Settings) -> None:
    family = model["model_type"]
    if family in families.NO_ROTATION:
        raise _does_not_rotate("model_type", family)
    if family in families.UNSUPPORTED or _has_axes_of_its_own(model):
        name = loading.class_name(model)
        raise _is_axial("_class_name", name) if name else _is_axial("model_type", family)
    if model.flag("position_encoding_2d"):
        raise _is_axial("position_encoding_2d", True)
    for key, off in _SWITCHES.items():
        # Some of these names also serve for a dict of options.
        if isinstance(model.given.get(key), int | float) and model.flag(key) == off:
            raise _does_not_rotate(key, off)
    for key in _ENCODING:
        _check_encoding(model, key)
    if scale := model.get("rotary_emb_scale_base"):
        raise ValueError(
            f"rotary_emb_scale_base must be null, got {brief(scale)}: it turns on xPos, whose "
            "amplitude varies with position"
        )
    if family in families.LEARNS_FREQUENCIES:
        model.leave(
            "model_type",
            f"{family!r} multiplies the frequencies by factors in its checkpoint, so pass the "
            "product to Rotary(frequencies=...)",
        )


def _has_axes_of_its_own(model: Settings) -> bool:
    """Whether it is a model of images or video whose config does not say how they rotate."""
    if (key := channels.axis_widths_key(model)) is not None:
        # In ERNIE-Image and Cosmos 3, which have no such head width, this key means other things.
        return key == "rope_axes_dim" and "attention_head_dim" not in model
    name = loading.class_name(model)
    is_visual = "patch_size" in model or (name and "1D" not in name)
    return bool(is_visual) and ("vocab_size" not in model or "rope_axes_dim" in model.nulls)


def _encoding(model: Settings, key: str) -> str:
    name = model.given.get(key, model.defaults.get(key))
    return name.strip().lower() if isinstance(name, str) else ""


def _check_encoding(model: Settings, key: str) -> None:
    name = _encoding(model, key)
    # ModernBERT's configs carry BERT's value, which its code never reads.
    is_stale = name == "absolute" and (
        "local_rope_theta" in model or "local_rope_theta" in model.nulls
    )
    if name in _ROTARY or is_stale:
        model.read.add(key)
    elif name.startswith(_NOT_ROTARY):
        raise _does_not_rotate(key, name)


def note_other_layout(model: Settings, layout: str) -> None:
    """Converted weights may need the other one, so the caller can ignore the key."""
    for key, meaning in keys.PAIRING.items():
        if key in model and model.flag(key) != (layout == meaning):
            model.leave(key, f"it is {model[key]}, which contradicts layout={layout!r}")
    for key in _ENCODING:
        if _ROTARY.get(name := _encoding(model, key)) not in (None, layout):
            model.leave(key, f"it is {name!r}, which contradicts layout={layout!r}")


def _does_not_rotate(key: str, value: object) -> ValueError:
    hint = "; use ALiBi" if "alibi" in f"{key} {value}" else ""
    return ValueError(
        f"config must describe a rotary model, got {key} = {brief(value)}, "
        f"which does not rotate{hint}"
    )


def _is_axial(key: str, value: object) -> ValueError:
    return ValueError(
        f"config must determine its rotation, got {key} {brief(value)}, whose axial layout "
        "is in the model's code; build it with Axial or Rotary(axes=...)"
    )


def check_wrapper(wrapper: Settings, model: Settings) -> None:
    """Accepts copies of the model's own settings, refuses other scaling, and notes the rest."""
    nested = next(name for name in keys.TEXT_MODELS if name in wrapper)
    for key, value in wrapper.rest().items():
        if keys.is_positional(key) and not differ(value, model.given.get(key)):
            wrapper.read.add(key)
    outer, inner = _ropes(wrapper), _ropes(model)
    if wrapper["model_type"] in families.HAS_ANOTHER_ROPE:
        return
    for rope in outer:
        _compare(wrapper, nested, rope, inner)


def _compare(wrapper: Settings, nested: str, rope: Parameters, inner: list[Parameters]) -> None:
    missing = [key for key, value in rope.items() if not parameters.holds(inner, key, value)]
    if not parameters.is_scaled(rope):
        missing = [key for key in missing if key != "rope_type"]
    elif scaling := [key for key in missing if key not in keys.UNSCALED]:
        raise ValueError(
            f"{parameters.name_in(wrapper)} beside {nested} must agree with the one inside, got "
            f"{scaling[0][:60]} = {brief(rope[scaling[0]])} only outside; the model reads "
            f"{nested}, so move it there or remove it"
        )
    for key in missing:
        wrapper.leave(key, f"it is beside {nested}, and the model reads {nested}, which differs")


def _ropes(level: Settings) -> list[Parameters]:
    shared = {key: level[key] for key in keys.UNSCALED if key in level}
    layers = parameters.layered(level) or {}
    return [
        shared | rope for rope in (parameters.flat(level), *layers.values()) if rope is not None
    ]


def note_unread(levels: list[Settings], rope: Settings) -> None:
    """Notes what is left of the parameters, and what looks positional in the rest, at any depth."""
    for key, value in rope.rest().items():
        if not keys.is_harmless(key, value):
            rope.leave(key, f"rope_type {rope.get('rope_type', 'default')!r} does not read it")
    for level in levels:
        for prefix, key in _positional(level.rest()):
            level.leave(key, f"{prefix}{key[:60]} is not a key that from_config knows")


def _positional(entries: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    # A stack, not recursion: a config may be deeper than Python allows, or hold itself.
    stack: list[tuple[str, Any]] = [("", entries)]
    seen: dict[int, Any] = {}
    while stack:
        prefix, holder = stack.pop()
        if id(holder) in seen:
            continue
        seen[id(holder)] = holder
        if not _is_table(holder):
            stack += [(prefix, each) for each in holder if _has_parts(each)]
            continue
        table = cleaned(loading.mapping(prefix, holder))
        if holder is not entries and _is_another_model(table):
            continue
        for key, value in table.items():
            if keys.is_harmless(key, value) or keys.is_other_part(key) or _is_empty(value):
                continue
            if keys.is_positional(key):
                yield prefix, key
            elif _has_parts(value):
                stack.append((f"{prefix}{key}."[-80:], value))


def _is_empty(value: object) -> bool:
    return isinstance(value, list | Mapping) and not value


def _is_table(value: object) -> bool:
    """Stricter than ``loading.is_record``: training code hangs tokenizers and more on a config."""
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, (Mapping, *_NAMESPACES))


def _has_parts(value: object) -> bool:
    return isinstance(value, list | tuple) or _is_table(value)


def _is_another_model(table: dict[str, Any]) -> bool:
    return bool(table.get("model_type")) or "hidden_size" in table


def ignored_keys(ignore: Iterable[str]) -> set[str]:
    if isinstance(ignore, str | bytes) or not isinstance(ignore, Iterable):
        raise checks.wrong_type("ignore", ignore, "a collection of keys, such as ('rope_factor',)")
    names = list(ignore)
    for name in names:
        if not isinstance(name, str):
            raise checks.wrong_type("each key in ignore", name, "a string")
    return {*names, *(name.rpartition(".")[2] for name in names)}  # a path stands for its key


def refuse_unread(unread: Unread, ignored: set[str], repeated: set[str]) -> None:
    if applied := sorted(repeated - unread.keys()):
        raise ValueError(
            f"ignore must not name a key that the config gives more than once and that is applied, "
            f"got {brief(applied[0])}; remove it from the config"
        )
    if left := [key for key in unread if key not in ignored]:
        others = f", and {len(left) - 1} more" if len(left) > 1 else ""
        raise ValueError(
            f"config must hold no position key that is not applied, got {left[0][:60]} "
            f"({unread[left[0]]}){others}. If the rotation is right without, pass "
            f"ignore={brief(tuple(left))}"
        )
