"""Runs a call on real tensors, and remembers the work that does not depend on their values.

A *plan* serves every call with the same options, dtypes, devices, ranks and width: it has checked
those, chosen a backend and described them to a kernel. A *fit* adds sizes and strides. It is cheap,
because batches of varying length need new ones all the time. Offsets and scales change neither.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from pe_kernels import backends
from pe_kernels.backends import constants
from pe_kernels.backends.base import KernelBackend
from pe_kernels.core import layouts, private
from pe_kernels.core.unrolling import unrolled
from pe_kernels.ops.parts import Call, Parts, Run

Plan = Callable[[Any], Run]
Key = tuple[Any, ...]
Value = TypeVar("Value")

_CAPACITY = 512
_plans: OrderedDict[Key, Plan] = OrderedDict()
_fits: OrderedDict[Key, Run] = OrderedDict()


def finding_fit(op: Parts[Any]) -> tuple[str, dict[str, Any]]:
    """For ``unrolled``: the expression for the ``Run`` of a call, and the names that it needs."""
    ignored = (*op.tensors, *op.unplanned, "backend")
    options = "".join(f"{name}, " for name in op.names if name not in ignored)
    tensors = "".join(
        f"{x} is None or ({x}.shape, {x}.stride(), {x}.dtype, {x}.is_cpu or {x}.device), "
        for x in op.tensors
    )
    signature = f"(({op.name!r}, backend or state.choice, {options}), {tensors})"

    def fit_anew(call: Any, signature: Key) -> Run:
        run = _find_plan(op, call, signature)(call)
        return _remember(_fits, signature, op.around(call, run))

    names = {"state": backends.state, "find": _fits.get, "fit_anew": fit_anew}
    return f"(find(signature := {signature}) or fit_anew(call, signature))", names


def runner(op: Parts[Any]) -> Run:
    fit, names = finding_fit(op)
    return unrolled("call, outputs=None", f"{fit}(call, outputs)", op.names, **names)


def forget() -> None:
    """Drop every plan, after a backend has been replaced."""
    _plans.clear()
    _fits.clear()


def _remember(cache: OrderedDict[Key, Value], key: Key, value: Value) -> Value:
    cache[key] = value
    if len(cache) > _CAPACITY:
        cache.popitem(last=False)
    return value


def _find_plan(op: Parts[Call], call: Call, signature: Key) -> Plan:
    options, *tensors = signature
    first_shape, *_ = tensors[0]
    kept = [options, first_shape[-1] if first_shape else None]
    for each in tensors:
        if each is not True:  # which stands for no tensor
            shape, _, dtype, device = each
            each = (len(shape), dtype, device)
        kept.append(each)
    key = tuple(kept)
    return _plans.get(key) or _remember(_plans, key, _plan(op, call))


def _plan(op: Parts[Any], call: Any) -> Plan:
    op.check(call)
    device = call[0].device
    backend = backends.select(call.backend, device, op.dtypes(call))
    if not isinstance(backend, KernelBackend):
        return functools.partial(_fit_formula, op)
    fit, allocate, lay_out = op.plan(call, backend), _allocator(device), op.lay_out

    def fit_kernel(call: Any) -> Run:
        wanted = lay_out(call)
        launch, (shape, strides, dtype), others = fit(call, wanted), wanted[0], wanted[1:]

        def run(call: Any, outputs: list[Tensor] | None) -> list[Tensor]:
            if outputs is None:
                outputs = [allocate(shape, strides, dtype)]
                for layout in others:
                    outputs.append(allocate(*layout))
            if status := launch(call, outputs):
                raise op.blame(call, status) or backend.explain(status)
            return outputs

        return run

    return fit_kernel


def _fit_formula(op: Parts[Call], call: Call) -> Run:
    wanted = op.lay_out(call)

    def run(call: Call, outputs: list[Tensor] | None) -> list[Tensor]:
        with torch.no_grad():
            results = op.formula(call, constants.held)
            if outputs is not None:
                return [out.copy_(y) for out, y in zip(outputs, results, strict=True)]
        # Autograd forbids writing to a view that an op returns.
        return [
            layouts.empty(y, layout).copy_(y) if private.is_view(y) else y
            for y, layout in zip(results, wanted, strict=True)
        ]

    return run


def _allocator(device: torch.device) -> Callable[..., Tensor]:
    if device.type == "cpu" and private.empty_on_cpu is not None:
        return private.empty_on_cpu
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )
