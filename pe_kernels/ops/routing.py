"""Picks the route that each call takes to its op.

=================================================  ===========================================
Call                                               Route
=================================================  ===========================================
plain eager tensors                                the short one: to the plans, past the dispatcher
DTensors                                           the op's sharding rule
jagged tensors                                     the op's rule for them
export or ``jit.trace``, on the reference backend  the op's formula
tracing, profiling, a mode, an unusual tensor      the registered op
=================================================  ===========================================

The dispatcher costs more than a whole decoding step, hence the short route.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from pe_kernels.core import modules, private, symbols
from pe_kernels.core.unrolling import unrolled
from pe_kernels.ops import plans
from pe_kernels.ops.parts import Parts

Route = Callable[[Any], list[Tensor]]

# Freed memory shows as an address that is no more than the tensor's offset into its storage.
_UNUSUAL = (
    "type({x}) is not Tensor and type({x}) is not Parameter or bits(keys({x})) & private.ODD_KEYS "
    "or private.address({x}) <= 8 * {x}.storage_offset()"
)
_is_compiling = torch.compiler.is_compiling
defined: dict[str, Parts[Any]] = {}


def router(op: Parts[Any], track: Route, dispatch: Route) -> Route:
    """The function that sends each call of ``op`` on its way.

    Args:
        op: One of those in ``defined``.
        track: Computes on real tensors, and records the gradient.
        dispatch: Calls the registered op.
    """
    name = op.name

    def long_route(call: Any) -> list[Tensor]:
        given = [each for each in call if isinstance(each, Tensor)]
        if op.jagged is not None and any(x.layout == torch.jagged for x in given):
            return op.jagged(call)
        if torch.compiler.is_exporting():
            if call.backend == "reference" and not torch.compiler.is_dynamo_compiling():
                return op.in_torch(call)
            call = call._replace(backend=None)  # a saved program picks its own where it runs
        elif call.backend == "reference" and symbols.in_jit_trace():
            return op.in_jit_trace(call)
        if op.sharding is not None and any(modules.is_dtensor(x) for x in given):
            from pe_kernels.ops import mesh

            return mesh.shard(name, mesh.coordinates(given), *call)  # type: ignore[no-any-return]
        return dispatch(call)

    eager_route = short_route(op, track, long_route)
    return lambda call: long_route(call) if _is_compiling() else eager_route(call)


def short_route(op: Parts[Any], track: Route, otherwise: Route) -> Route:
    """Runs a call on plain eager tensors, and hands on any other."""
    fit, names = plans.finding_fit(op)
    return unrolled(
        "call",
        f"otherwise(call) if needs_dispatcher() or {_any(op, _UNUSUAL)} "
        f"else track(call) if is_grad_enabled() and ({_any(op, '{x}.requires_grad')}) "
        f"else {fit}(call, None)",
        op.names,
        **names,
        otherwise=otherwise,
        track=track,
        needs_dispatcher=private.needs_dispatcher,
        is_grad_enabled=torch.is_grad_enabled,
        Tensor=Tensor,
        Parameter=Parameter,
        bits=private.key_bits,
        keys=private.dispatch_keys,
        private=private,
    )


def _any(op: Parts[Any], condition: str) -> str:
    """The expression for whether any tensor ``{x}`` of a call meets ``condition``."""
    return " or ".join(f"{x} is not None and ({condition.format(x=x)})" for x in op.tensors)
