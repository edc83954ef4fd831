"""What the copy of an attention's code calls. All that was not checked runs as it was written."""

import dataclasses
import functools
import types
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from pe_kernels.core import private, symbols
from pe_kernels.hf.fusion import cache, copies, deferred, forms, origin, parts, plans
from pe_kernels.hf.fusion.cache import Cache
from pe_kernels.hf.fusion.norm_check import norm_of, parameter
from pe_kernels.hf.fusion.norm_measure import Autocast
from pe_kernels.hf.fusion.plans import Plan
from pe_kernels.hf.fusion.rotation_check import PLANS
from pe_kernels.ops.common.layouts import memory_order

# The entries of PLANS by a call's own sizes, which are quicker to look up.
_recent: dict[Any, tuple[Plan | str, origin.Snapshot]] = {}


def function_of(callee: Any) -> tuple[Any, Any]:
    """The function that a call runs, and its ``self`` if it has one."""
    if isinstance(callee, types.FunctionType):
        return callee, None
    if isinstance(callee, types.MethodType):
        return callee.__func__, callee.__self__
    return type(callee).__call__, callee


def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the copy of ``callee``, if it has one."""
    function, this = function_of(callee)
    if isinstance(function, types.FunctionType):
        copy = COPIES.get(function, None if this is None else type(this))
        if not isinstance(copy, str):
            return copy.function(*(() if this is None else (this,)), *args, **kwargs)
    return callee(*args, **kwargs)


def defer(attention: Any, module: Any, x: Any) -> Any:
    """Calls the norm ``module``, or leaves that to the rotation."""
    # A hook could keep x and write to it while we wait. Only eager training would notice.
    is_unseen = not torch.is_grad_enabled() or is_compiling()
    waiting = None if is_unseen and private.has_watched_child(attention) else _waiting(module, x)
    if waiting is None:
        return module(x)
    if needs_guards():
        module(x)
    return waiting


def needs_guards() -> bool:
    """Whether to trace the code that we replace, too. The compiler drops its unused result, and
    guards the graph on all that it would guard without the patch."""
    return is_dynamo_compiling() and not symbols.is_exporting()


def _autocast(x: Tensor) -> Autocast:
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type  # the last is slow
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return (str(x.device), torch.get_autocast_dtype(kind)) if is_on else None


def _waiting(module: Any, x: Any) -> deferred.Normed | None:
    shape: Any = x.shape if type(x) is Tensor or forms.is_plain(x) else ()
    if len(shape) < 2 or type(shape[-1]) is not int:  # under jit.trace, a size is a tensor
        return None
    norm = norm_of(
        module,
        len(shape),
        shape[-1],
        x.dtype,
        _autocast(x) if is_dynamo_compiling() or private.may_autocast() else None,
        x.requires_grad and torch.is_grad_enabled(),
    )
    if isinstance(norm, str) or (norm.heads and shape[norm.head_dim] != norm.heads):
        if isinstance(module, nn.Module) and not is_compiling():
            deferred.RAN_ALONE.add(weakref.ref(module, deferred.RAN_ALONE.discard))
        return None
    weight = None if norm.weight is None else parameter(module, norm, norm.weight)
    bias = None if norm.bias is None else parameter(module, norm, norm.bias)
    for each in (weight, bias):
        if not (each is None or type(each) is nn.Parameter or forms.is_plain(each)):
            return None
    raw = x.contiguous() if norm.is_contiguous and _is_permuted(x) else x
    return deferred.Normed(deferred.NormCall(module, norm, x, weight, bias), raw, (), norm.head_dim)


def _is_permuted(x: Tensor) -> bool:
    return list(memory_order(x)) != list(range(x.dim() - 1))


def rotate(module: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    if parts.KEYWORD in kwargs:
        return _rotate_part(module, callee, args, kwargs, *kwargs.pop(parts.KEYWORD))
    if type(callee) is functools.partial:
        callee, args, kwargs = callee.func, (*callee.args, *args), {**callee.keywords, **kwargs}
    tensors: list[Any] = []
    plan = _noted(module, callee, plan_for(callee, args, kwargs, tensors))
    if isinstance(plan, str):  # there may be a plain rotation inside
        return call(callee, *[deferred.real(each) for each in args], **kwargs)
    return plan.run(tensors)


def _noted(module: Any, callee: Any, plan: Plan | str) -> Plan | str:
    """For ``explain``. It goes by name, so as to keep no function alive."""
    if not is_compiling() and (latest := getattr(module, "__dict__", {}).get("_pe")) is not None:
        latest[name_of(callee)] = plan
    return plan


def name_of(callee: Any) -> str:
    return (callee if isinstance(callee, types.FunctionType) else type(callee)).__name__


def _rotate_part(
    module: Any, callee: Any, args: Any, kwargs: dict[str, Any], kind: str, edge: Any, count: int
) -> Any:
    """For the code that ``parts`` has merged."""
    wholes, rest = args[:count], args[count:]
    all_of = slice(None)
    index: Any = (
        (..., slice(edge)) if kind == parts.CHANNELS else (all_of, all_of, slice(edge, None))
    )
    tensors: list[Any] = []
    plan: Plan | str = "the model's own code puts the part back"
    if all(
        type(x) is deferred.Normed or (kind == parts.CHANNELS and forms.is_plain(x)) for x in wholes
    ):
        cut = [
            x[index] if isinstance(x, Tensor) else deferred.Normed(x.call, x.raw[index])
            for x in wholes
        ]
        plan = plan_for(callee, (*cut, *rest), kwargs, tensors)
    if (
        isinstance(plan, Plan)
        and plan.inputs == slice(count)
        and plan.nones == (() if count > 1 else None)
    ):
        tensors[:count], dtypes = wholes, tuple([x.dtype for x in wholes])
        if kind == parts.CHANNELS:
            fits = plans.starts_at_zero(plan)  # cat would widen the rest to the plan's dtype
        else:
            fits = plan.seq_dim == 2 and len(cut[0].shape) == 4 and not plan.unzips
            plan = dataclasses.replace(plan, skips_prefix=True, dtypes=dtypes, is_contiguous=False)
        if fits:
            _noted(module, callee, plan)
            return plan.run(tensors, is_contiguous=kind == parts.CHANNELS)  # as cat's result is
    wholes = [deferred.real(each) for each in wholes]
    rotated = rotate(module, callee, *[x[index] for x in wholes], *rest, **kwargs)
    if kind == parts.TOKENS:
        wholes[0][index] = rotated
        return wholes[0]
    both = zip([rotated] if count == 1 else rotated, wholes, strict=True)
    results = [torch.cat((y, x[..., edge:]), dim=-1) for y, x in both]
    return results[0] if count == 1 else results


def plan_for(callee: Any, args: Any, kwargs: dict[str, Any], tensors: list[Any]) -> Plan | str:
    """Or why there is none. Adds the call's tensors to ``tensors``."""
    function = callee
    if not isinstance(callee, types.FunctionType):
        if not (isinstance(callee, nn.Module) and hasattr(type(callee), "kernel_layer_name")):
            return origin.reason()
        if not private.is_untouched(callee, (function := type(callee).forward,)):
            return "it has a hook or another forward"
    if symbols.in_jit_trace():
        return "jit.trace records the model's own code"
    form = forms.exact_form((*args, *kwargs.values()) if kwargs else args, tensors)
    if form is None:
        return "an argument is neither a plain tensor nor a constant"
    needs_grad = torch.is_grad_enabled() and any([x.requires_grad for x in tensors])  # noqa: C419
    key, is_traced = (function, tuple(kwargs), form, needs_grad), is_compiling()
    entry: Any = None if is_traced else _recent.get(key)
    if entry is None or not entry[1].is_current():
        entry = PLANS.entry(function, tuple(kwargs), forms.shrink(form), needs_grad)
        if not is_traced:
            cache.store(_recent, key, entry)
    plan: Plan | str = entry[0]
    if isinstance(plan, str):
        return plan
    x = tensors[plan.inputs][0]
    device = x.device
    for table in tensors[plan.tables]:
        if isinstance(table, deferred.Deferred) or table.device != device:
            return "its tables are on another device"
        if needs_grad and table.requires_grad:
            return "its tables are trained"
        if plan.skips_prefix and table.shape[-2] > x.shape[-2]:
            return "its tables have more tokens than its input"
    if is_traced and needs_guards():
        callee(*[deferred.stand_in(each) for each in args], **kwargs)
    return plan


_HELPERS = {
    f"_pe_{each.__name__}": each for each in (call, defer, rotate, deferred.cat, deferred.real)
}
COPIES = Cache(functools.partial(copies.make, helpers=_HELPERS))
