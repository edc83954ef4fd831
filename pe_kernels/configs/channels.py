"""Which channels of a head rotate, and by which axis."""

from pe_kernels.configs import families, keys, loading
from pe_kernels.configs.loading import Settings, brief, contradiction, count, differ
from pe_kernels.configs.scaling import fraction
from pe_kernels.core.spec import MAX_AXES, MAX_WIDTH

_FRACTION, _LATENT = "partial_rotary_factor", "qk_rope_head_dim"
# Older names that never mean anything else.
_SAME_AS = {"hidden_size": ("n_embd", "d_model"), "num_attention_heads": ("n_head", "n_heads")}


def span(model: Settings, rope: Settings, rope_type: str) -> tuple[int, int | None]:
    """The width that the frequencies span, and where the rotation starts if it is partial."""
    latent = model.get(_LATENT)
    if latent is not None and model.flag("use_mla", True):
        # Counting from the end serves a whole latent-attention head and its rotary part alike.
        dim = _latent_width(model, rope)
        return dim, -dim
    head = _head_width(model)
    _note_other_heads(model, head)
    dim = head if rope_type == "proportional" else _rotating_width(model, rope, rope_type, head)
    rotating = dim + dim % 2
    if not 0 < rotating <= head:
        raise ValueError(
            f"config must rotate whole pairs within head_dim, got {dim} of {head} channels"
        )
    if model["model_type"] in families.ROTATES_THE_END:
        return dim, -rotating
    return dim, None if rotating == head else 0


def _latent_width(model: Settings, rope: Settings) -> int:
    if model[_LATENT] == 0:
        raise ValueError(
            f"config must describe a rotary model, got {_LATENT} = 0, which does not rotate"
        )
    dim = count(_LATENT, model[_LATENT], MAX_WIDTH)
    if "rotary_dim" in model and model["rotary_dim"] != dim:
        raise contradiction(_LATENT, dim, "rotary_dim", model["rotary_dim"])
    if (share := fraction(rope)) != 1 and _FRACTION in rope.given:
        wholes = [model.number("head_dim", dim), model.number("qk_nope_head_dim", dim) + dim]
        if all(abs(whole * share - dim) >= 1 for whole in wholes):
            raise contradiction(_LATENT, dim, _FRACTION, share)
    return dim


def head_width(model: Settings, rotating: int) -> int:
    """That of the model's heads. Not every config that says what rotates also says that."""
    try:
        return _head_width(model)
    except ValueError:
        return rotating


def _head_width(model: Settings) -> int:
    name, is_double = (
        loading.size_name(model, "head_dim"),
        model["model_type"] in families.DOUBLE_WIDTH,
    )
    if name and not (is_double and name == "kv_channels"):
        return count(name, model[name], MAX_WIDTH)
    if loading.size_name(model, "hidden_size") is None:
        raise ValueError("config must give head_dim, or hidden_size and num_attention_heads")
    head = (
        (2 if is_double else 1) * _size(model, "hidden_size") // _size(model, "num_attention_heads")
    )
    return count("hidden_size // num_attention_heads", head, MAX_WIDTH)


def _note_other_heads(model: Settings, head: int) -> None:
    """Keys that we do not know, and that may give some layers heads of another width."""
    is_derived = loading.size_name(model, "head_dim") is None
    heads = _size(model, "num_attention_heads") if is_derived else None
    known = [name for names in keys.SIZES.values() for name in names]
    for key, value in model.rest().items():
        if key in known or not (keys.is_head_width(key) or (heads and keys.is_head_count(key))):
            continue
        own = head if keys.is_head_width(key) else heads
        if holds_another(value, own):
            model.leave(key, f"it may give some layers heads that are not {head} wide")


def holds_another(value: object, size: int | None) -> bool:
    """Whether a number, or one in a list or a dict, is a size other than this."""
    values = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    )
    return any(type(each) in (int, float) and each not in (0, size) for each in values)


def _size(model: Settings, size: str) -> int:
    name = loading.size_name(model, size) or size
    for other in _SAME_AS[size]:
        if other in model and differ(model[other], model[name]):
            raise contradiction(name, model[name], other, model[other])
    return count(name, model[name])


def _rotating_width(model: Settings, rope: Settings, rope_type: str, head: int) -> int:
    family, share = model["model_type"], fraction(rope)
    dim = int(head * share)
    if rope_type == "default" and family in families.WHOLE_HEAD:
        if share != 1:
            model.leave(_FRACTION, f"model_type {family!r} rotates whole heads unless scaled")
        if model.given.get("rotary_dim") == head:
            model.read.add("rotary_dim")
        return head
    if model.get("rotary_dim") is None or family in families.IGNORES_ROTARY_DIM:
        return dim
    stated = count("rotary_dim", model["rotary_dim"], MAX_WIDTH)
    if _FRACTION not in rope.given:
        return stated
    if "rotary_dim" in model.given and stated != dim:
        raise contradiction("rotary_dim", stated, f"{_FRACTION} * head_dim", dim)
    return dim


def axis_widths_key(model: Settings) -> str | None:
    """The key that gives each axis its channels, if there is one."""
    found = [key for key in keys.AXIS_WIDTHS if isinstance(model.given.get(key), list)]
    for key in found[1:]:
        if differ(model[key], model[found[0]]):
            raise contradiction(found[0], model[found[0]], key, model[key])
    return next(iter(found or [key for key in keys.AXIS_WIDTHS if key in model.defaults]), None)


def axis_widths(model: Settings, key: str) -> list[int]:
    widths = [count(key, each, MAX_WIDTH) for each in model.entries(key)[: MAX_AXES + 1]]
    if not 0 < len(widths) <= MAX_AXES or any(width % 2 for width in widths):
        raise ValueError(f"{key} must hold 1 to {MAX_AXES} even widths, got {brief(model[key])}")
    has_head = loading.size_name(model, "head_dim") or loading.size_name(
        model, "num_attention_heads"
    )
    if has_head and (head := _head_width(model)) != sum(widths):
        raise ValueError(
            f"{key} must sum to the head's {head} channels, got {brief(widths)}; if it means "
            "something else in this model, build the rotation with Axial or Rotary(axes=...)"
        )
    return widths


def axes(rope: Settings, pairs: int) -> list[int] | None:
    """The M-RoPE axis of each pair."""
    if "mrope_section" not in rope and rope.get("rope_type") != "mrope":
        return None
    given = rope["mrope_section"]
    if len(rope.entries("mrope_section")) != 3:
        raise ValueError(
            f"mrope_section must have 3 entries (time, height, width), got {brief(given)}"
        )
    sizes = [count("mrope_section", each, MAX_WIDTH) for each in given]
    is_interleaved = rope.flag("mrope_interleaved")
    if rope.defaults.get("mrope_interleaved") and not is_interleaved:
        rope.leave("mrope_interleaved", "it is false, and this model_type always interleaves")
        is_interleaved = True
    if is_interleaved:
        return [i % 3 if i < 3 * sizes[i % 3] else 0 for i in range(pairs)]
    if sum(sizes) != pairs:
        raise ValueError(f"mrope_section must sum to {pairs}, the number of pairs, got {sizes}")
    return [axis for axis, size in enumerate(sizes) for _ in range(size)]
