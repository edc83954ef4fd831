"""Measures whether a module is an RMS norm that the kernels reproduce."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pe_kernels.core import private, symbols
from pe_kernels.functional import norm_rotate
from pe_kernels.hf.fusion import cache, purity
from pe_kernels.hf.fusion.cache import Cache, Snapshot

_CONTAINERS = frozenset(vars(nn.Module())) - {"training"}
_TINY = 2.0**-40  # whose square is lost beside any eps in use
_SCALES = (0.0, 1e-6, 1e-4, 1e-3, 1e-2, 1.0, 1e2, 1e5)
_NO_RMS_NORM = "it is no RMS norm of the last dim"


class Norm(NamedTuple):
    weight: str | None  # the parameter's name
    eps: float
    weight_offset: float
    dtype: torch.dtype  # of its result


class _Anything:
    def __eq__(self, other: object) -> bool:
        return True


# By class, the attributes of a few modules that were judged, and the verdicts by kind of call.
_known: dict[type, list[tuple[dict[str, Any], dict[Any, tuple[Norm | str, Snapshot]]]]] = {}


def norm_of(module: Any, rank: int, width: int, dtype: torch.dtype) -> Norm | str:
    """What calling ``module`` on such an input computes now, or why the kernels cannot."""
    if not isinstance(module, nn.Module):
        return "it is no module"
    attributes, call = module.__dict__, (rank, width, dtype)
    for name, weight in module._parameters.items():
        call += (name, None if weight is None else weight.shape == (width,) and weight.dtype)  # type: ignore[assignment]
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
    state = []
    for name in names:
        if name in module.__dict__ or name in module._modules or name in module._buffers:
            if not purity.is_constant(value := getattr(module, name)):
                return f"it reads {name}, which may change", snapshot
            state.append((name, value))
    weights = tuple(zip(call[3::2], call[4::2], strict=True))
    return _NORMS.entry(type(module), *symbols.constant((tuple(state), weights, *call[:3])))


def _names_read(snapshot: Snapshot, cls: type[nn.Module]) -> tuple[str, ...]:
    snapshot.methods += [(cls, name, getattr(cls, name)) for name in ("forward", "__call__")]
    return tuple(sorted(purity.check(snapshot, cls.forward, cls) - {"forward"}))


def _measure(
    snapshot: Snapshot,
    cls: type[nn.Module],
    state: tuple[tuple[str, Any], ...],
    weights: tuple[tuple[str, Any], ...],
    rank: int,
    width: int,
    dtype: torch.dtype,
) -> Norm:
    """On a new module, which has nothing but what the key holds."""
    _names_read(snapshot, cls)
    present = [(name, kind) for name, kind in weights if kind is not None]
    if len(present) > 1 or cls.__call__ is not nn.Module.__call__:
        raise ValueError(_NO_RMS_NORM)
    name, weight_dtype = present[0] if present else (None, dtype)
    if not {dtype, weight_dtype} <= {torch.float32, torch.bfloat16, torch.float16}:
        raise ValueError("it needs one weight for each channel, and at most 32 bits")

    def own(x: Tensor, weight: Tensor) -> Tensor:
        module = object.__new__(cls)
        nn.Module.__init__(module)
        vars(module).update(state)
        module._parameters.update({key: weight if key == name else None for key, _ in weights})  # type: ignore[misc]
        with cache.running():
            return module.forward(x)  # type: ignore[no-any-return]

    def first(value: float, weight: float) -> float:
        x = torch.full([1] * (rank - 1) + [width], value, dtype=torch.float32)
        return float(own(x, torch.full([width], weight, dtype=torch.float32)).flatten()[0])

    offset = round(first(2.0**20, 0.0), 5) if name else 0.0
    if not (unit := first(_TINY, 1.0)):
        raise ValueError(_NO_RMS_NORM)
    eps = max((_TINY * (offset + 1) / unit) ** 2 - _TINY**2, 0.0)
    # The measurement has six digits, so it serves to pick among the module's own numbers.
    stated = [value for _, value in state if type(value) is float]
    eps = next((x for x in stated if math.isclose(x, eps, rel_tol=1e-5, abs_tol=1e-28)), eps)
    norm = Norm(name, eps, offset, dtype)
    shape = (len(_SCALES), *[purity.MAX_NUMBER + 2] * (rank - 2), width)
    _compare(norm, own, shape, torch.float32, torch.float32)
    result = _compare(norm, own, shape, dtype, weight_dtype)  # an eps may depend on the dtype
    if result not in (dtype, torch.float32):
        raise ValueError(f"it rounds {dtype} to {result}")
    return norm._replace(dtype=result)


def _compare(
    norm: Norm, own: Callable[..., Tensor], shape: tuple[int, ...], *dtypes: torch.dtype
) -> torch.dtype:
    """Values, and in float32 gradients, on rows of every size. Returns the result's dtype."""
    is_full = set(dtypes) == {torch.float32}
    random = torch.Generator().manual_seed(0)
    x, grad = torch.randn(2, *shape, generator=random, dtype=torch.float32)
    scales = torch.tensor(_SCALES, dtype=x.dtype).view(-1, *[1] * (len(shape) - 1))
    x = (x + 0.5) * (scales if is_full else scales.clamp(max=10))
    weight = torch.randn(shape[-1], generator=random, dtype=torch.float32)
    x, weight = x.to(dtypes[0]).requires_grad_(), weight.to(dtypes[1]).requires_grad_()
    given, leaves = (weight, (x, weight)) if norm.weight else (None, (x,))
    ours = norm_rotate(x, None, None, given, eps=norm.eps, weight_offset=norm.weight_offset)
    theirs = own(x, weight)  # raises if it writes to x
    pairs = [(theirs, ours)]
    if is_full and theirs.shape == ours.shape:
        grads = (torch.autograd.grad((y * grad).sum(), leaves) for y in (theirs, ours))
        pairs += zip(*grads, strict=True)
    for expected, actual in pairs:
        allowed = (1e-5 if is_full else 0.05) * expected.abs().amax(-1, keepdim=True)
        if expected.shape != actual.shape or not ((expected - actual).abs() <= allowed).all():
            raise ValueError(_NO_RMS_NORM)
    return theirs.dtype


_NAMES, _NORMS = Cache(_names_read), Cache(_measure)
