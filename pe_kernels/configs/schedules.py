"""Checks the keys of each ``rope_type`` and hands them to its formula."""

import math
from collections.abc import Callable

from pe_kernels.configs import frequencies
from pe_kernels.configs.keys import LONGEST, TRAINED
from pe_kernels.configs.settings import Settings, brief, contradiction
from pe_kernels.core import checks

Schedule = tuple[list[float], float]  # frequencies and gain

_YARN_OPTIONS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def name(rope: Settings) -> str:
    """The rope's key in ``SCHEDULES``."""
    rope_type: str = rope.get("rope_type", "default")
    if rope_type == "mrope":
        return "default"
    if rope_type not in SCHEDULES:
        raise ValueError(f"rope_type must be one of {tuple(SCHEDULES)}, got {brief(rope_type)}")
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


def _default(rope: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    return frequencies.inv_freq(dim, base), 1.0


def _linear(rope: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    return frequencies.linear(dim, base, rope.number("factor")), 1.0


def _dynamic(rope: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    if rope.get("alpha"):  # Hunyuan fixes the stretch, and ships YaRN's keys unused
        rope.read.update(_YARN_OPTIONS)
        return frequencies.ntk(dim, base, rope.number("alpha")), 1.0
    factor, trained = rope.number("factor"), rope.number(LONGEST)
    if rope.get(TRAINED, trained) != trained:
        rope.notes.append(f"{TRAINED} is ignored: rope_type 'dynamic' starts from {LONGEST}")
    return frequencies.dynamic(dim, base, factor, trained, _length(seq_len, "dynamic")), 1.0


def _yarn(rope: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    # Zero stands for "not set" in these.
    given = {key: rope.number(key) for key in _YARN_OPTIONS if rope.get(key, 0) != 0}
    factor = _stretch(rope)
    values = frequencies.yarn(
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
    gain = frequencies.yarn_gain(factor)
    if mscale and all_dim:
        gain = frequencies.yarn_gain(factor, mscale) / frequencies.yarn_gain(factor, all_dim)
    elif (all_dim or mscale not in (None, 1)) and "attention_factor" not in rope:
        rope.notes.append(
            "one of mscale and mscale_all_dim is ignored without the other, as by transformers"
        )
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


def _longrope(rope: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    factors, pairs = {}, (dim + 1) // 2
    for key in ("short_factor", "long_factor"):
        given = checks.sequence(key, rope[key])
        if len(given) != pairs:
            raise ValueError(f"{key} must have {pairs} entries, one per pair, got {len(given)}")
        factors[key] = [checks.positive(key, each) for each in given]
    trained = _trained(rope)
    regime = "long" if _length(seq_len, "longrope") > trained else "short"
    values = frequencies.longrope(dim, base, factors[f"{regime}_factor"])
    # These only set the gain, of one regime or where it is not stated.
    rope.read.update(("short_mscale", "long_mscale", "factor"))
    for key in (f"{regime}_mscale", "attention_factor"):
        if key in rope:
            return values, rope.number(key)
    return values, frequencies.longrope_gain(_stretch(rope), trained)


def _llama3(rope: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    factor = rope.number("factor")
    slow, fast = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if fast < slow:
        raise ValueError(f"high_freq_factor must be at least low_freq_factor = {slow}, got {fast}")
    return frequencies.llama3(dim, base, factor, _trained(rope), fast, slow), 1.0


def _proportional(rope: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    return frequencies.proportional(dim, base, rope.number("factor", 1.0), fraction(rope)), 1.0


SCHEDULES: dict[str, Callable[[Settings, int, float, int | None], Schedule]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
}
