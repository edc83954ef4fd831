"""Refuses a config that does not rotate, or that holds a position key that was not read."""

import argparse
import collections
import dataclasses
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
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
_MAX_TABLES = 1024  # a config may hold itself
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
    is_visual = "1D" not in name and ("patch_size" in model or re.search("[23]D", name))
    return (bool(is_visual) and "vocab_size" not in model) or "rope_axes_dim" in model.nulls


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
        f"config must determine its rotation, got {key} {brief(value)}, whose axial layout, "
        "if it rotates, is in the model's code; build it with Axial or Rotary(axes=...)"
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


def note_unread(levels: list[Settings], rope: Settings, head: int) -> None:
    """Notes what is left of the parameters, and what looks positional in the rest, at any depth."""
    for key, value in rope.rest().items():
        if not keys.is_harmless(key, value):
            rope.leave(key, f"rope_type {rope.get('rope_type', 'default')!r} does not read it")
    for level in levels:
        for prefix, key, _ in _search(level.rest(), keys.is_positional):
            level.leave(key, f"{prefix}{key[:60]} is not a key that from_config knows")
    model = levels[-1]
    for prefix, key, width in _search(model.rest(), keys.is_head_width):
        if prefix and keys.is_head_width(prefix + key) and channels.holds_another(width, head):
            model.leave(key, f"{prefix}{key[:60]} may give some layers another width")
    if channels.axis_widths_key(model):  # then images are this model's own, and no other part
        for key, value in model.rest().items():
            if keys.is_about_image_positions(key) and not keys.is_harmless(key, value):
                model.leave(key, f"{key[:60]} is not a key that from_config knows")


def _search(
    entries: Mapping[str, Any], is_wanted: Callable[[str], bool]
) -> Iterator[tuple[str, str, Any]]:
    """The path, key and value of such keys at any depth, outside the configs of other parts."""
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
            if is_wanted(key):
                yield prefix, key, value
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
    return set(names)


def _last_parts(names: set[str]) -> set[str]:
    """A path, such as ``draft.rope_theta``, also stands for its key."""
    return {name.rpartition(".")[2] for name in names if "." in name}


def without(config: Mapping[Any, Any], ignored: set[str]) -> tuple[Mapping[Any, Any], set[str]]:
    """The config without the ``ignored`` keys, and those that stay in it.

    One that it gives repeatedly stays, since only one of its values may be the one to ignore. So
    does one that is named by a path.
    """
    if not ignored:
        return config, set()
    copy, in_paths = dict(config), _last_parts(ignored)
    counts: collections.Counter[str] = collections.Counter()
    tables = [(copy, "", 0)]
    for table, name, depth in tables:
        for key, value in table.items():
            counts[key] += value is not None
            if not (key in keys.TABLES or name in keys.ROPE_PARAMETERS):
                found = _search({key: value}, ignored.__contains__)
                counts.update(inner for prefix, inner, _ in found if prefix)
            elif loading.is_record(value) and depth < loading.DEEPEST and len(tables) < _MAX_TABLES:
                table[key] = dict(loading.mapping(key, value))
                tables.append((table[key], key, depth + 1))
    staying = {key for key in ignored if counts[key] > 1} | {key for key in in_paths if counts[key]}
    for table, _, _ in tables:
        for key in ignored - staying:
            if table.get(key) is not None:
                del table[key]
    return copy, staying


def refuse_unread(unread: Unread, ignored: set[str], staying: set[str]) -> None:
    if applied := sorted(staying - unread.keys()):
        raise ValueError(
            f"ignore must not name a key that is applied, by a path or where the config repeats "
            f"it, got {brief(applied[0])}; remove it from the config"
        )
    if left := [key for key in unread if key not in ignored | _last_parts(ignored)]:
        others = f", and {len(left) - 1} more" if len(left) > 1 else ""
        raise ValueError(
            f"config must hold no position key that is not applied, got {left[0][:60]} "
            f"({unread[left[0]]}){others}. If the rotation is right without, pass "
            f"ignore={brief(tuple(left))}"
        )
