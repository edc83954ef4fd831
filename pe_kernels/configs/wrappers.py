"""Checks the position keys beside a nested text model, which that model never sees."""

from pe_kernels.configs import families, keys, ropes
from pe_kernels.configs.ropes import Rope
from pe_kernels.configs.settings import Settings, brief, differ, listed


def check(wrapper: Settings, model: Settings) -> None:
    """Accepts copies of the model's own settings, refuses another schedule, and notes the rest."""
    nested = next(name for name in keys.TEXT_MODELS if name in wrapper)
    for key, value in wrapper.unread().items():
        if keys.is_positional(key) and not differ(value, model.given.get(key)):
            wrapper.read.add(key)
    outer, inner = _ropes(wrapper), _ropes(model)
    if wrapper["model_type"] in families.HAS_ANOTHER_ROPE:
        return
    for rope in outer:
        _compare(wrapper, nested, rope, inner)


def _compare(wrapper: Settings, nested: str, rope: Rope, inner: list[Rope]) -> None:
    missing = [key for key, value in rope.items() if not ropes.holds(inner, key, value)]
    if not ropes.is_scaled(rope):
        missing = [key for key in missing if key != "rope_type"]
    elif schedule := [key for key in missing if key not in keys.UNSCALED]:
        raise ValueError(
            f"{ropes.name_in(wrapper)} beside {nested} must agree with the one inside, got "
            f"{schedule[0][:60]} = {brief(rope[schedule[0]])} only outside; the model reads "
            f"{nested}, so move it there or remove it"
        )
    if missing:
        wrapper.notes.append(
            f"{listed(missing)} beside {nested} is ignored: the model reads {nested}, which differs"
        )


def _ropes(level: Settings) -> list[Rope]:
    shared = {key: level[key] for key in keys.UNSCALED if key in level}
    layers = ropes.layered(level) or {}
    return [shared | rope for rope in (ropes.flat(level), *layers.values()) if rope is not None]
