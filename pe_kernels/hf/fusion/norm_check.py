"""Says what calling a module computes now, if that is a norm that the kernels reproduce."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import private, symbols
from pe_kernels.hf.fusion import cache, norm_measure, origin
from pe_kernels.hf.fusion.cache import Cache
from pe_kernels.hf.fusion.norm_measure import Autocast, Norm
from pe_kernels.hf.fusion.origin import Snapshot

_NAMES = Cache(origin.check)
_NORMS, _HEAD_DIMS = Cache(norm_measure.measure), Cache(norm_measure.find_head_dim)
# By class and kind of call: the verdict, with the settings that it was for. It is quick to look up.
_recent: dict[Any, tuple[tuple[Norm | str, tuple[str, ...], list[Any]], Snapshot]] = {}


def norm_of(
    module: Any, rank: int, width: int, dtype: torch.dtype, autocast: Autocast, needs_grad: bool
) -> Norm | str:
    """For such an input. A string says why the kernels cannot do the same."""
    if not isinstance(module, nn.Module):
        return "it is no module"
    if not private.is_untouched(module, (type(module).forward,)):
        return "it has a hook or another forward, as offloading and Liger add"
    attributes, weights = module.__dict__, []
    for name, x in attributes["_parameters"].items():
        weights.append((name, None if x is None else (x.shape, x.dtype)))
        needs_grad = needs_grad or (x is not None and x.requires_grad and torch.is_grad_enabled())
    call = (tuple(weights), rank, width, dtype, autocast, needs_grad)
    if is_dynamo_compiling() or attributes["_modules"] or attributes["_buffers"]:
        return _judge(module, call)[0]
    key = (type(module), call)
    if entry := _recent.get(key):
        (verdict, names, settings), snapshot = entry
        if list(map(attributes.get, names)) == settings and snapshot.is_current():
            return verdict
    verdict, snapshot, names = _judge(module, call)  # type: ignore[assignment]
    cache.store(_recent, key, ((verdict, names, list(map(attributes.get, names))), snapshot))
    return verdict


def foreign_code(module: nn.Module) -> str | None:
    """Says so if its ``forward`` would run code that is not a library's."""
    if isinstance(names := _NAMES.get(type(module)), str):
        return names
    for name in names:
        value = getattr(module, name) if name in module.__dict__ and name != "forward" else None
        value = value.func if type(value) is functools.partial else value  # as checkpointing's is
        if callable(value) and not origin.is_own(value):
            return origin.reason(name)
    return None


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return value is None or isinstance(value, (int, float, str, torch.dtype))


def _judge(module: nn.Module, call: Any) -> tuple[Norm | str, Snapshot | None, tuple[str, ...]]:
    """With what the verdict rests on: code, and the attributes of these names."""
    if isinstance(names := _NAMES.get(type(module)), str):
        return names, None, ()
    state, lists = [], []
    for name in names:
        if name in module.__dict__ or name in module._modules or name in module._buffers:
            if type(value := getattr(module, name)) is nn.ModuleList and len(value):
                lists.append(name)
            elif _is_constant(value):
                state.append((name, value))
            elif name != "forward":  # which is_untouched has seen
                return f"it reads {name}, which is neither a weight nor a number", None, ()
    settings, call = symbols.constant(tuple(state)), symbols.constant(call)
    if not lists:
        return *_NORMS.entry(type(module), settings, *call), names
    children = getattr(module, lists[0])
    dim = _HEAD_DIMS.get(type(module), settings, lists[0], len(children))
    first, *others = [norm_of(each, *call[1:]) for each in children]
    if isinstance(dim, str) or isinstance(first, str):
        return dim if isinstance(dim, str) else first, None, ()
    if call[1] != 4 or first.heads or any(each != first for each in others):
        return "its heads have norms of different kinds", None, ()
    return first._replace(head_dim=dim, heads=len(children), children=lists[0]), None, ()


def parameter(module: Any, norm: Norm, name: str) -> Tensor:
    """The weight or the bias."""
    if norm.children is None:
        return module._parameters[name]  # type: ignore[no-any-return]
    return torch.stack([each._parameters[name] for each in getattr(module, norm.children)])
