"""What the copy of an attention's code calls. All that was not checked runs as it was written."""

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from pe_kernels.core import private, symbols
from pe_kernels.hf.fusion import cache, copies, deferred, forms
from pe_kernels.hf.fusion.cache import Cache
from pe_kernels.hf.fusion.norm_check import norm_of
from pe_kernels.hf.fusion.plans import Plan
from pe_kernels.hf.fusion.rotation_check import PLANS

# The entries of PLANS by a call's own sizes, which are quicker to look up.
_recent: dict[Any, tuple[Plan | str, cache.Snapshot]] = {}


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
    shape: Any = x.shape if type(x) is Tensor or forms.is_plain(x) else ()
    # Under jit.trace, a size is a tensor. A hook could keep x, and write to it while we wait.
    if len(shape) > 1 and type(shape[-1]) is int and not private.has_watched_child(attention):
        norm = norm_of(module, len(shape), shape[-1], x.dtype)
        if not isinstance(norm, str):
            weight = None if norm.weight is None else module._parameters[norm.weight]
            if type(weight) is nn.Parameter or weight is None or forms.is_plain(weight):
                return deferred.Normed(deferred.NormCall(module, norm, weight, x), x)
    return module(x)


def rotate(module: Any, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    if type(callee) is functools.partial:
        callee, args, kwargs = callee.func, (*callee.args, *args), {**callee.keywords, **kwargs}
    tensors: list[Any] = []
    is_traced = is_compiling()
    plan = plan_for(callee, args, kwargs, tensors, is_traced)
    if not is_traced:
        getattr(module, "__dict__", {}).get("_pe", {})[callee] = plan  # for explain
    if isinstance(plan, str):  # there may be a plain rotation inside
        return call(callee, *[deferred.real(each) for each in args], **kwargs)
    return plan.run(tensors)


def plan_for(
    callee: Any, args: Any, kwargs: dict[str, Any], tensors: list[Any], is_traced: bool = False
) -> Plan | str:
    """Or why there is none. Adds the call's tensors to ``tensors``."""
    if not isinstance(callee, types.FunctionType):
        if not (isinstance(callee, nn.Module) and hasattr(type(callee), "kernel_layer_name")):
            return "it is no plain function"
        if not private.is_untouched(callee, (type(callee).forward,)):
            return "it has a hook or another forward"
        callee = type(callee).forward
    if symbols.in_jit_trace():
        return "jit.trace records the model's own code"
    form = forms.exact_form((*args, *kwargs.values()) if kwargs else args, tensors)
    if form is None:
        return "an argument is neither a plain tensor nor a constant"
    key = (callee, tuple(kwargs), form)
    entry = None if is_traced else _recent.get(key)
    if entry is None or not entry[1].is_current():
        entry = PLANS.entry(callee, tuple(kwargs), forms.shrink(form))
        if not is_traced:
            cache.store(_recent, key, entry)
    plan = entry[0]
    if isinstance(plan, str):
        return plan
    x = tensors[plan.inputs][0]
    device = x.device
    for table in tensors[plan.tables]:
        if isinstance(table, deferred.Deferred) or table.device != device:
            return "its tables are on another device"
        if table.requires_grad and torch.is_grad_enabled():
            return "its tables are trained"
        if plan.skips_prefix and table.shape[-2] > x.shape[-2]:
            return "its tables have more tokens than its input"
    return plan


_HELPERS = {
    f"_pe_{each.__name__}": each for each in (call, defer, rotate, deferred.cat, deferred.real)
}
COPIES = Cache(functools.partial(copies.make, helpers=_HELPERS))
