"""From a config to the arguments of ``Rotary``."""

from collections.abc import Mapping
from typing import Any

from pe_kernels.configs import (
    channels,
    families,
    forms,
    keys,
    reading,
    refusals,
    resolving,
    schedules,
    unread,
    wrappers,
)
from pe_kernels.configs.settings import Settings
from pe_kernels.core import checks
from pe_kernels.core.spec import LAYOUTS


def rotary_arguments(
    config: object, layout: str, layer_type: str | None, seq_len: int | None
) -> dict[str, Any]:
    checks.choice("layout", layout, LAYOUTS)
    if seq_len is not None:
        seq_len = checks.integer("seq_len", seq_len, 1)
    if layer_type is not None and not isinstance(layer_type, str):
        raise checks.wrong_type("layer_type", layer_type, "a string or None")
    notes: list[str] = []
    first, *others = forms.load(config)
    arguments = _arguments(first, layout, layer_type, seq_len, notes)
    for other in others:
        try:
            agree = _arguments(other, layout, layer_type, seq_len, notes) == arguments
        except (TypeError, ValueError):
            agree = False
        if not agree:
            raise ValueError(
                f"config must name one file, got {config}, whose {' and '.join(forms.FILES)} "
                "do not give the same rotation"
            )
    unread.warn(notes)
    return arguments


def _arguments(
    config: Mapping[Any, Any],
    layout: str,
    layer_type: str | None,
    seq_len: int | None,
    notes: list[str],
) -> dict[str, Any]:
    *outer, model = reading.levels(config, notes)
    refusals.check(model)
    for wrapper in outer:
        wrappers.check(wrapper, model)
    rope = resolving.rope(model, layer_type, seq_len)
    arguments = _rotation(model, rope, seq_len)
    _note_other_layout(model, layout)
    unread.note([*outer, model], rope)
    return arguments | {"layout": layout}


def _note_other_layout(model: Settings, layout: str) -> None:
    """No error, because converted weights may need either."""
    for key, meaning in keys.PAIRING.items():
        if key in model and model.flag(key) != (layout == meaning):
            model.notes.append(f"{key} = {model[key]} is ignored: layout={layout!r} overrides it")


def _rotation(model: Settings, rope: Settings, seq_len: int | None) -> dict[str, Any]:
    rope_type, base = schedules.name(rope), rope.number("rope_theta")
    dim, start = channels.span(model, rope, rope_type)
    try:
        frequencies, gain = schedules.SCHEDULES[rope_type](rope, dim, base, seq_len)
    except ArithmeticError:
        raise ValueError(
            f"config must give finite frequencies, got an overflow from rope_theta = {base} "
            f"under rope_type {rope_type!r}"
        ) from None
    pairs = len(frequencies)
    arguments = {"dim": 2 * pairs, "gain": gain, "start": start, "axes": channels.axes(rope, pairs)}
    if model["model_type"] in families.CLOCKWISE:
        return arguments | {"frequencies": [-each for each in frequencies]}
    if rope_type == "default" and dim % 2 == 0:  # Rotary computes the same frequencies
        return arguments | {"base": base}
    return arguments | {"frequencies": frequencies}
