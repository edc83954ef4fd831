"""Reads the configs of published models for ``Rotary.from_config``, without their libraries."""

from collections.abc import Iterable, Mapping
from typing import Any

from pe_kernels.configs import (
    channels,
    diagnostics,
    dialects,
    families,
    layers,
    loading,
    parameters,
    scaling,
)
from pe_kernels.configs.loading import Settings, Unread
from pe_kernels.core import checks
from pe_kernels.core.spec import LAYOUTS


def rotary_arguments(
    config: object, layout: str, layer_type: str | None, seq_len: int | None, ignore: Iterable[str]
) -> dict[str, Any]:
    checks.choice("layout", layout, LAYOUTS)
    if seq_len is not None:
        seq_len = checks.integer("seq_len", seq_len, 1)
    if layer_type is not None and not isinstance(layer_type, str):
        raise checks.wrong_type("layer_type", layer_type, "a string or None")
    ignored = diagnostics.ignored_keys(ignore)
    first, *others = loading.load(config)
    arguments = _arguments(first, layout, layer_type, seq_len, ignored)
    for other in others:
        refusal = (
            f"config must name one file, got {config}, whose {' and '.join(loading.FILES)} "
            "do not give the same rotation"
        )
        try:
            if _arguments(other, layout, layer_type, seq_len, ignored) == arguments:
                continue
        except (TypeError, ValueError) as error:
            raise ValueError(refusal) from error
        raise ValueError(refusal)
    return arguments


def _arguments(
    config: Mapping[Any, Any],
    layout: str,
    layer_type: str | None,
    seq_len: int | None,
    ignored: set[str],
) -> dict[str, Any]:
    config, staying = diagnostics.without(config, ignored)
    unread: Unread = {}
    *wrappers, model = loading.levels(config, unread)
    diagnostics.check_rotates(model)
    for wrapper in wrappers:
        diagnostics.check_wrapper(wrapper, model)
    rope = _parameters(model, layer_type, seq_len)
    if key := channels.axis_widths_key(model):
        arguments = _axial_rotation(model, rope, key)
    else:
        arguments = _rotation(model, rope, seq_len)
    diagnostics.note_other_layout(model, layout)
    diagnostics.note_unread([*wrappers, model], rope, channels.head_width(model, arguments["dim"]))
    diagnostics.refuse_unread(unread, ignored, staying)
    return arguments | {"layout": layout}


def _parameters(model: Settings, layer_type: str | None, seq_len: int | None) -> Settings:
    """All that the RoPE scaling of this layer type reads."""
    kinds = layers.kinds(model)
    layers.narrow(model, kinds, layer_type)
    own = layers.of_type(model, dialects.translate(model, seq_len), kinds, layer_type)
    return parameters.complete(model, layers.narrow_rope(model, own, kinds, layer_type))


def _axial_rotation(model: Settings, rope: Settings, key: str) -> dict[str, Any]:
    """Each axis has a block of channels, in which the frequencies start again."""
    if (rope_type := scaling.type_of(rope)) != "default":
        raise ValueError(f"rope_type must be 'default' beside {key}, got {rope_type!r}")
    widths, base = channels.axis_widths(model, key), rope.number("rope_theta")
    return {
        "dim": sum(widths),
        "frequencies": [each for width in widths for each in scaling.inv_freq(width, base)],
        "axes": [axis for axis, width in enumerate(widths) for _ in range(width // 2)],
    }


def _rotation(model: Settings, rope: Settings, seq_len: int | None) -> dict[str, Any]:
    rope_type, base = scaling.type_of(rope), rope.number("rope_theta")
    dim, start = channels.span(model, rope, rope_type)
    try:
        frequencies, gain = scaling.SCALINGS[rope_type](rope, dim, base, seq_len)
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
