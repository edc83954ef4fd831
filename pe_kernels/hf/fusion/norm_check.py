"""Says what calling a module computes now, if that is a norm that the kernels reproduce."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import private, symbols
from pe_kernels.hf.fusion import norm_measure, purity
from pe_kernels.hf.fusion.cache import Cache, Snapshot
from pe_kernels.hf.fusion.norm_measure import Autocast, Norm

_CONTAINERS = frozenset(vars(nn.Module())) - {"training"}
_NAMES, _NORMS = Cache(norm_measure.names_read), Cache(norm_measure.measure)
_HEAD_DIMS = Cache(norm_measure.find_head_dim)


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


# By class, the attributes of a few modules that were judged, and the verdicts by kind of call.
_known: dict[type, list[tuple[dict[str, Any], dict[Any, tuple[Norm | str, Snapshot]]]]] = {}


def norm_of(
    module: Any, rank: int, width: int, dtype: torch.dtype, autocast: Autocast = None
) -> Norm | str:
    """For such an input. A string says why the kernels cannot do the same."""
    if not isinstance(module, nn.Module):
        return "it is no module"
    attributes, call = module.__dict__, (rank, width, dtype, autocast)
    for name, weight in module._parameters.items():
        call += (name, None if weight is None else (weight.shape, weight.dtype))  # type: ignore[assignment]
    if is_dynamo_compiling() or private.has_global_hooks():
        return _judge(module, call)[0]
    # Decoding pays for this at every token, so one comparison covers all settings and hooks.
    known = _known.setdefault(type(module), [])
    for before, verdicts in known:
        if before == attributes:
            if (entry := verdicts.get(call)) is None or not entry[1].is_current():
                entry = verdicts[call] = _judge(module, call)
            return entry[0]
    entry = _judge(module, call)
    others = {name: value for name, value in attributes.items() if name != "_parameters"}
    if all(purity.is_constant(x) or (name in _CONTAINERS and not x) for name, x in others.items()):
        others = copy.deepcopy(others) | {"_parameters": _Anything()}
        known[:] = [(others, {call: entry}), *known[:7]]
    return entry[0]


def _judge(module: nn.Module, call: tuple[Any, ...]) -> tuple[Norm | str, Snapshot]:
    if not private.is_untouched(module, (type(module).forward,)):
        return "it has a hook or another forward, as offloading and Liger add", Snapshot()
    names, snapshot = _NAMES.entry(type(module))
    if isinstance(names, str):
        return names, snapshot
    state, lists = [], []
    for name in names:
        if name in module.__dict__ or name in module._modules or name in module._buffers:
            if (
                type(value := getattr(module, name)) is nn.ModuleList
                and len(value)
                and call[0] == 4
            ):
                lists.append(name)
            elif purity.is_constant(value):
                state.append((name, value))
            else:
                return f"it reads {name}, which may change", snapshot
    settings = symbols.constant(tuple(state))
    if not lists:
        parameters = tuple(zip(call[4::2], call[5::2], strict=True))
        return _NORMS.entry(type(module), settings, *symbols.constant((parameters, *call[:4])))
    children = getattr(module, lists[0])
    dim, snapshot = _HEAD_DIMS.entry(type(module), settings, lists[0], len(children))
    first, *others = [norm_of(each, *call[:4]) for each in children]
    if isinstance(dim, str) or isinstance(first, str):
        return dim if isinstance(dim, str) else first, snapshot
    if first.heads or any(each != first for each in others):
        return "its heads have norms of different kinds", snapshot
    return first._replace(head_dim=dim, heads=len(children), children=lists[0]), snapshot


def parameter(module: Any, norm: Norm, name: str) -> Tensor:
    """The weight or the bias."""
    if norm.children is None:
        return module._parameters[name]  # type: ignore[no-any-return]
    return torch.stack([each._parameters[name] for each in getattr(module, norm.children)])
