"""Makes an op of its parts: registers it with torch, and gives it autograd, plans and routes."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic

import torch
from torch import Tensor

from pe_kernels import backends
from pe_kernels.backends.base import Launch
from pe_kernels.core import checks, private
from pe_kernels.core.interface import Status
from pe_kernels.ops import plans, routing
from pe_kernels.ops.parts import Call, Parts
from pe_kernels.ops.routing import Route

_LIBRARY = torch.library.Library("pe_kernels", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


@dataclass(frozen=True)
class Op(Generic[Call]):
    """A defined op.

    Attributes:
        parts: What it was made of.
        route: Runs any call.
        fill: Runs a call on real tensors, into the outputs that it is given, if any.
    """

    parts: Parts[Call]
    route: Callable[[Call], list[Tensor]]
    fill: Callable[[Call, list[Tensor] | None], list[Tensor]]

    def instead(self, rewrite: Callable[[Call], Call]) -> Launch:
        """Launches a rewritten call, whose outputs lie in memory just as the original's do."""

        def launch(call: Call, outputs: list[Tensor]) -> int:
            self.fill(rewrite(call), outputs)
            return Status.OK

        return launch


def define(op: Parts[Call]) -> Op[Call]:
    assert op.names == op.arguments._fields, f"{op.arguments} differs from the schema"  # type: ignore[attr-defined]
    name, returns, get_tensors = op.name, op.schema.partition(" -> ")[2], attrgetter(*op.tensors)
    _LIBRARY.define(op.schema, tags=_TAGS)
    registered = getattr(torch.ops.pe_kernels, name).default
    run: Any = plans.runner(op)
    function = _function(op, lambda call: route(call))

    def dispatch(call: Any) -> list[Tensor]:
        result = registered(*call)
        return [result] if returns == "Tensor" else [] if result is None else result

    def track(call: Any) -> list[Tensor]:
        for argument in op.formula_only:
            if (x := getattr(call, argument)) is not None and x.requires_grad:
                return op.in_torch(call)
        return list(function.apply(*get_tensors(call), call))

    def compute(call: Any) -> list[Tensor]:
        if any(x is not None and x.layout != torch.strided for x in get_tensors(call)):
            op.check(call)  # raises; plans know only dense tensors
        for argument, x in zip(op.tensors, get_tensors(call), strict=True):
            if x is not None:
                checks.allocated(op.user_name(call, argument), x)
        return run(call)  # type: ignore[no-any-return]

    def autograd(call: Any) -> list[Tensor]:
        given = [x for x in get_tensors(call) if x is not None]
        if private.may_have_tangent(given):
            return op.in_torch(call)
        if torch.is_grad_enabled() and any(x.requires_grad for x in given):
            return track(call)
        if (outputs := op.detour(call)) is not None:
            return outputs
        with private.below_autograd():
            return dispatch(call)

    def kernel(body: Route) -> Callable[..., Any]:
        def unpacked(*args: Any) -> Any:
            outputs = body(op.arguments(*args))
            return outputs[0] if returns == "Tensor" else None if returns == "()" else outputs

        return unpacked

    torch.library.register_fake(registered, kernel(op.fake), lib=_LIBRARY)
    _LIBRARY.impl(name, kernel(compute), "CompositeExplicitAutograd")
    # A compiled graph calls the op on plain tensors, which need no second trip to get here.
    _LIBRARY.impl(name, kernel(routing.short_route(op, track, autograd)), "Autograd")
    private.register_for_transforms(_LIBRARY, name, kernel(op.in_torch))
    routing.defined[name] = op
    route = routing.router(op, track, dispatch)
    return Op(op, route, run)


def _function(op: Parts[Any], route: Route) -> Any:
    """The ``autograd.Function``. It takes the call's tensors, and then the whole call."""

    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        *_, call = args
        outputs = route(call)
        needs = zip(op.tensors, ctx.needs_input_grad, strict=False)
        ctx.wanted = {each for each, needed in needs if needed}
        ctx.backend = call.backend or backends.state.choice
        ctx.set_materialize_grads(False)
        op.save(ctx, call, outputs)
        return tuple(outputs)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        found = op.gradient(ctx, *grads) if any(each is not None for each in grads) else {}
        return *(found.get(each) if each in ctx.wanted else None for each in op.tensors), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods)
