"""From a config's settings to the arguments of ``Rotary``."""

from typing import Any

from pe_kernels.configs import families, reading
from pe_kernels.configs.reading import Settings
from pe_kernels.configs.schedules import SCHEDULES, fraction, number, required
from pe_kernels.core import checks
from pe_kernels.core.spec import MAX_WIDTH


def rotary_arguments(config: object, layer_type: str | None, seq_len: int | None) -> dict[str, Any]:
    """Every argument but ``layout``, which configs do not hold."""
    if seq_len is not None:
        seq_len = checks.integer("seq_len", seq_len, 1)
    settings = reading.settings(config, layer_type)
    rope_type, base = _rope_type(settings), number(settings, "rope_theta")
    dim, start = _channels(settings, rope_type)
    try:
        frequencies, gain = SCHEDULES[rope_type](settings, dim, base, seq_len)
    except ArithmeticError:
        raise ValueError(f"config must give finite frequencies, got {settings}") from None
    if settings["model_type"] in families.CLOCKWISE:
        frequencies = [-each for each in frequencies]
    return {
        "dim": 2 * len(frequencies),
        "frequencies": frequencies,
        "gain": gain,
        "start": start,
        "axes": _axes(settings, len(frequencies)),
    }


def _rope_type(settings: Settings) -> str:
    name = settings.get("rope_type", "default")
    if name == "mrope":
        required(settings, "mrope_section")
        return "default"
    if name == "su" or (name == "yarn" and settings["model_type"] in families.YARN_IS_LONGROPE):
        return "longrope"
    return checks.choice("rope_type", name, tuple(SCHEDULES))


def _size(settings: Settings, key: str) -> int:
    return _count(key, required(settings, key))


def _count(key: str, value: Any) -> int:
    if isinstance(value, float) and value.is_integer():  # JSON has one kind of number
        value = int(value)
    return checks.integer(key, value, 1, MAX_WIDTH)


def _channels(settings: Settings, rope_type: str) -> tuple[int, int | None]:
    """The width that the schedule spans, and where the rotation starts if it is partial."""
    if "qk_rope_head_dim" in settings:
        # Counting from the end serves a whole latent-attention head and its rotary part alike.
        dim = _size(settings, "qk_rope_head_dim")
        return dim, -dim
    if "head_dim" in settings:
        head = _size(settings, "head_dim")
    elif "hidden_size" in settings:
        head = _size(settings, "hidden_size") // _size(settings, "num_attention_heads")
    else:
        raise ValueError("config must give head_dim, or hidden_size and num_attention_heads")
    if rope_type == "proportional" or (
        rope_type == "default" and settings["model_type"] in families.WHOLE_HEAD
    ):
        dim = head
    elif (
        "rotary_dim" in settings
        and "partial_rotary_factor" not in settings
        and settings["model_type"] not in families.IGNORES_ROTARY_DIM
    ):
        dim = _size(settings, "rotary_dim")
    else:
        dim = int(head * fraction(settings))
    turning = dim + dim % 2
    if not 0 < turning <= head:
        raise ValueError(
            f"config must rotate whole pairs within head_dim, got {dim} of {head} channels"
        )
    return dim, None if turning == head else 0


def _axes(settings: Settings, pairs: int) -> list[int] | None:
    """The M-RoPE axis of each pair."""
    if "mrope_section" not in settings:
        return None
    given = checks.sequence("mrope_section", settings["mrope_section"])
    sizes = [_count("mrope_section", each) for each in given]
    if len(sizes) != 3:
        raise ValueError(f"mrope_section must have 3 entries (time, height, width), got {sizes}")
    if checks.flag("mrope_interleaved", settings.get("mrope_interleaved", False)):
        return [i % 3 if i < 3 * sizes[i % 3] else 0 for i in range(pairs)]
    if sum(sizes) != pairs:
        raise ValueError(f"mrope_section must sum to {pairs}, the number of pairs, got {sizes}")
    return [axis for axis, size in enumerate(sizes) for _ in range(size)]
