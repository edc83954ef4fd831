"""Refuses models that do not rotate, or whose rotation is not in their config."""

from pe_kernels.configs import families
from pe_kernels.configs.settings import Settings, brief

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
_ROTARY = ("rope", "rotary")
_NOT_ROTARY = ("absolute", "relative", "learn", "sin", "alibi", "nope", "none")


def check(model: Settings) -> None:
    family = model["model_type"]
    if family in families.NO_ROTATION:
        raise _does_not_rotate("model_type", family)
    if family in families.UNSUPPORTED or ("patch_size" in model and "vocab_size" not in model):
        raise _is_axial("model_type", family)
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
        model.notes.append(
            f"model_type {family!r} multiplies these frequencies by factors in its checkpoint; "
            "pass the product to Rotary(frequencies=...)"
        )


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


def says_that_it_rotates(model: Settings) -> bool:
    if any(_encoding(model, key) in _ROTARY for key in _ENCODING):
        return True
    return any(model.given.get(key) is True for key in ("rope", "rotary"))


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
