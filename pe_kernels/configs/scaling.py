"""RoPE scaling: the keys of each ``rope_type``, and its formula in float64."""

import math
from collections.abc import Callable, Sequence

from pe_kernels.configs.keys import LONGEST, TRAINED
from pe_kernels.configs.loading import Settings, brief, contradiction
from pe_kernels.core import angles, checks

Scaling = tuple[list[float], float]  # frequencies and gain

_YARN_OPTIONS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def type_of(rope: Settings) -> str:
    """The key in ``SCALINGS``."""
    rope_type: str = rope.get("rope_type", "default")
    if rope_type == "mrope":
        return "default"
    if rope_type not in SCALINGS:
        raise ValueError(f"rope_type must be one of {tuple(SCALINGS)}, got {brief(rope_type)}")
    return rope_type


def fraction(rope: Settings) -> float:
    value = rope.number("partial_rotary_factor", 1.0)
    if value > 1:
        raise ValueError(f"partial_rotary_factor must be in (0, 1], got {value}")
    return value


def _trained(rope: Settings) -> float:
    key = LONGEST if TRAINED not in rope and LONGEST in rope else TRAINED
    return _above_one(key, rope.number(key))


def _above_one(key: str, value: float) -> float:
    if value <= 1:
        raise ValueError(f"{key} must be above 1 for this rope_type, got {value}")
    return value


def _stretch(rope: Settings) -> float:
    """``factor``, or else how far the context was extended."""
    if "factor" in rope or LONGEST not in rope:
        return rope.number("factor")
    return rope.number(LONGEST) / _trained(rope)


def _length(seq_len: int | None, rope_type: str) -> int:
    if seq_len is None:
        raise ValueError(
            f"seq_len must be given for rope_type {rope_type!r}, whose frequencies depend on "
            "the length, got None"
        )
    return seq_len


def _default(rope: Settings, dim: int, base: float, seq_len: int | None) -> Scaling:
    return inv_freq(dim, base), 1.0


def _linear(rope: Settings, dim: int, base: float, seq_len: int | None) -> Scaling:
    return linear(dim, base, rope.number("factor")), 1.0


def _dynamic(rope: Settings, dim: int, base: float, seq_len: int | None) -> Scaling:
    if rope.get("alpha"):  # Hunyuan fixes the stretch, and ships YaRN's keys unused
        rope.read.update(_YARN_OPTIONS)
        return ntk(dim, base, rope.number("alpha")), 1.0
    factor, trained = rope.number("factor"), rope.number(LONGEST)
    if rope.get(TRAINED, trained) != trained:
        rope.leave(TRAINED, f"rope_type 'dynamic' starts from {LONGEST}")
    return dynamic(dim, base, factor, trained, _length(seq_len, "dynamic")), 1.0


def _yarn(rope: Settings, dim: int, base: float, seq_len: int | None) -> Scaling:
    # Zero stands for "not set" in these.
    given = {key: rope.number(key) for key in _YARN_OPTIONS if rope.get(key, 0) != 0}
    factor = _stretch(rope)
    values = yarn(
        dim,
        _above_one("rope_theta", base),
        factor,
        _trained(rope),
        given.get("beta_fast", 32.0),
        given.get("beta_slow", 1.0),
        rope.flag("truncate", True),
    )
    return values, _yarn_gain(rope, factor, given.get("mscale"), given.get("mscale_all_dim"))


def _yarn_gain(rope: Settings, factor: float, mscale: float | None, all_dim: float | None) -> float:
    gain = yarn_gain(factor)
    if mscale and all_dim:
        gain = yarn_gain(factor, mscale) / yarn_gain(factor, all_dim)
    elif (all_dim or mscale not in (None, 1)) and "attention_factor" not in rope:
        given, other = ("mscale_all_dim", "mscale") if all_dim else ("mscale", "mscale_all_dim")
        rope.leave(given, f"transformers does not read it without {other}")
    # Other engines say with these what transformers says with attention_factor.
    changed_by = [key for key in ("apply_scale", "apply_yarn_scaling") if not rope.flag(key, True)]
    if changed_by:
        gain = 1.0
    if rope.number("attn_factor", 1.0) != 1:
        gain *= rope.number("attn_factor")
        changed_by.append("attn_factor")
    stated = rope.number("attention_factor", gain)
    if changed_by and not math.isclose(stated, gain, rel_tol=1e-6):
        raise contradiction("attention_factor", stated, f"the gain from {changed_by[-1]}", gain)
    return stated


def _longrope(rope: Settings, dim: int, base: float, seq_len: int | None) -> Scaling:
    factors, pairs = {}, (dim + 1) // 2
    for key in ("short_factor", "long_factor"):
        given = checks.sequence(key, rope[key], [pairs], "one per pair")
        factors[key] = [checks.positive(key, each) for each in given]
    trained = _trained(rope)
    regime = "long" if _length(seq_len, "longrope") > trained else "short"
    values = longrope(dim, base, factors[f"{regime}_factor"])
    # These only set the gain, of one regime or where it is not stated.
    rope.read.update(("short_mscale", "long_mscale", "factor"))
    for key in (f"{regime}_mscale", "attention_factor"):
        if key in rope:
            return values, rope.number(key)
    return values, longrope_gain(_stretch(rope), trained)


def _llama3(rope: Settings, dim: int, base: float, seq_len: int | None) -> Scaling:
    factor = rope.number("factor")
    slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if fast < slow:
        raise ValueError(f"high_freq_factor must be at least low_freq_factor = {slow}, got {fast}")
    return llama3(dim, base, factor, _trained(rope), fast, slow), 1.0


def _proportional(rope: Settings, dim: int, base: float, seq_len: int | None) -> Scaling:
    return proportional(dim, base, rope.number("factor", 1.0), fraction(rope)), 1.0


SCALINGS: dict[str, Callable[[Settings, int, float, int | None], Scaling]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
}


# The formulas. Each gives radians per position, one per pair.


def inv_freq(dim: int, base: float) -> list[float]:
    """``base ** (-2 * i / dim)``, which all scaling starts from."""
    return angles.inv_freq(base, (dim + 1) // 2, dim / 2)


def linear(dim: int, base: float, factor: float) -> list[float]:
    return [each / factor for each in inv_freq(dim, base)]


def ntk(dim: int, base: float, alpha: float) -> list[float]:
    """Raises the base until the slowest pair is ``alpha`` times slower."""
    # A lone pair has frequency 1 under any base.
    return inv_freq(dim, base * alpha ** (dim / (dim - 2)) if dim > 2 else base)


def dynamic(dim: int, base: float, factor: float, trained: float, length: int) -> list[float]:
    """``ntk`` by as much as ``length`` exceeds the ``trained`` length."""
    return ntk(dim, base, 1 + factor * max(length / trained - 1, 0))


def yarn(
    dim: int, base: float, factor: float, trained: float, fast: float, slow: float, truncate: bool
) -> list[float]:
    """Keeps pairs that turn ``fast`` times in training, and slows those that turn ``slow``."""
    low, high = (
        dim * math.log(trained / (turns * math.tau)) / (2 * math.log(base))
        for turns in (fast, slow)
    )
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    # Checkpoints were trained with this bound, though there are only dim / 2 pairs.
    low, high = max(low, 0), min(high, dim - 1)
    span = (high - low) or 0.001
    return [_slowed(each, factor, (i - low) / span) for i, each in enumerate(inv_freq(dim, base))]


def yarn_gain(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def longrope(dim: int, base: float, factors: Sequence[float]) -> list[float]:
    return [each / factor for each, factor in zip(inv_freq(dim, base), factors, strict=True)]


def longrope_gain(factor: float, trained: float) -> float:
    return math.sqrt(1 + math.log(factor) / math.log(trained)) if factor > 1 else 1.0


def llama3(
    dim: int, base: float, factor: float, trained: float, fast: float, slow: float
) -> list[float]:
    """As ``yarn``, with a ramp that is linear in the number of turns."""

    def share(turns: float) -> float:
        return (fast - turns) / (fast - slow) if fast > slow else float(turns < slow)

    return [_slowed(each, factor, share(trained * each / math.tau)) for each in inv_freq(dim, base)]


def proportional(dim: int, base: float, factor: float, fraction: float) -> list[float]:
    """``linear`` for the fastest ``fraction`` of the pairs. The others stand still."""
    turning = int(fraction * dim // 2)
    return [each if i < turning else 0.0 for i, each in enumerate(linear(dim, base, factor))]


def _slowed(frequency: float, factor: float, share: float) -> float:
    share = min(max(share, 0), 1)
    return frequency * (1 - share + share / factor)
