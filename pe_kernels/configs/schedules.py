"""Checks the keys of each ``rope_type`` and hands them to its formula."""

from collections.abc import Callable
from typing import Any

from pe_kernels.configs import frequencies
from pe_kernels.configs.reading import Settings
from pe_kernels.core import checks

Schedule = tuple[list[float], float]  # frequencies and gain


def required(settings: Settings, key: str) -> Any:
    if key not in settings:
        raise ValueError(f"config must give {key}, got none (absent or null)")
    return settings[key]


def number(settings: Settings, key: str, default: float | None = None) -> float:
    """A positive setting, which is required unless it has a default."""
    if key not in settings and default is not None:
        return default
    return checks.positive(key, required(settings, key))


def fraction(settings: Settings) -> float:
    value = number(settings, "partial_rotary_factor", 1.0)
    if value > 1:
        raise ValueError(f"partial_rotary_factor must be in (0, 1], got {value}")
    return value


def _trained(settings: Settings) -> float:
    key = "original_max_position_embeddings"
    if key not in settings and "max_position_embeddings" in settings:
        key = "max_position_embeddings"
    return _above_one(key, number(settings, key))


def _above_one(key: str, value: float) -> float:
    if value <= 1:
        raise ValueError(f"{key} must be above 1 for this rope_type, got {value}")
    return value


def _stretch(settings: Settings) -> float:
    """``factor``, or else how far the context was extended."""
    if "factor" in settings or "max_position_embeddings" not in settings:
        return number(settings, "factor")
    return number(settings, "max_position_embeddings") / _trained(settings)


def _length(seq_len: int | None, rope_type: str) -> int:
    if seq_len is None:
        raise ValueError(
            f"seq_len must be given for rope_type {rope_type!r}, whose frequencies depend on "
            "the length, got None"
        )
    return seq_len


def _default(settings: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    return frequencies.ladder(dim, base), 1.0


def _linear(settings: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    return frequencies.linear(dim, base, number(settings, "factor")), 1.0


def _dynamic(settings: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    if settings.get("alpha"):  # Hunyuan fixes the stretch
        return frequencies.ntk(dim, base, number(settings, "alpha")), 1.0
    factor, trained = number(settings, "factor"), number(settings, "max_position_embeddings")
    return frequencies.dynamic(dim, base, factor, trained, _length(seq_len, "dynamic")), 1.0


def _yarn(settings: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    # Zero stands for "not set" in these four.
    optional = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
    given = {key: number(settings, key) for key in optional if settings.get(key, 0) != 0}
    factor = _stretch(settings)
    gain = frequencies.yarn_gain(factor)
    if "mscale" in given and "mscale_all_dim" in given:
        gain = frequencies.yarn_gain(factor, given["mscale"])
        gain /= frequencies.yarn_gain(factor, given["mscale_all_dim"])
    values = frequencies.yarn(
        dim,
        _above_one("rope_theta", base),
        factor,
        _trained(settings),
        given.get("beta_fast", 32.0),
        given.get("beta_slow", 1.0),
        checks.flag("truncate", settings.get("truncate", True)),
    )
    return values, number(settings, "attention_factor", gain)


def _longrope(settings: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    factors, pairs = {}, (dim + 1) // 2
    for key in ("short_factor", "long_factor"):
        given = checks.sequence(key, required(settings, key))
        if len(given) != pairs:
            raise ValueError(f"{key} must have {pairs} entries, one per pair, got {len(given)}")
        factors[key] = [checks.positive(key, each) for each in given]
    trained = _trained(settings)
    regime = "long" if _length(seq_len, "longrope") > trained else "short"
    values = frequencies.longrope(dim, base, factors[f"{regime}_factor"])
    for key in (f"{regime}_mscale", "attention_factor"):
        if key in settings:
            return values, number(settings, key)
    return values, frequencies.longrope_gain(_stretch(settings), trained)


def _llama3(settings: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    factor = number(settings, "factor")
    slow, fast = number(settings, "low_freq_factor"), number(settings, "high_freq_factor")
    if fast < slow:
        raise ValueError(f"high_freq_factor must be at least low_freq_factor = {slow}, got {fast}")
    return frequencies.llama3(dim, base, factor, _trained(settings), fast, slow), 1.0


def _proportional(settings: Settings, dim: int, base: float, seq_len: int | None) -> Schedule:
    factor = number(settings, "factor", 1.0)
    return frequencies.proportional(dim, base, factor, fraction(settings)), 1.0


SCHEDULES: dict[str, Callable[[Settings, int, float, int | None], Schedule]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
}
