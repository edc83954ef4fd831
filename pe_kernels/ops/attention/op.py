"""Registers ``attention`` and ``attention_backward``. A graph holds each whole, for any length."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pe_kernels.core import private
from pe_kernels.ops.attention import forward, reference, schema, unfused
from pe_kernels.ops.attention.schema import DIFFERENTIABLE, AttentionArgs, AttentionBackwardArgs
from pe_kernels.ops.common import saved
from pe_kernels.ops.common.python_op import Computed, PythonOp, Result, is_intercepted

Args = TypeVar("Args", bound=AttentionArgs)


class _InBlocks(PythonOp[Args, Result]):
    def __init__(self, *args: Any, compute: Callable[[Args], Result], **options: Any) -> None:
        super().__init__(*args, package=__package__, **options)
        self._in_blocks: Callable[[Args], Result] = compute

    def run(self, args: Args) -> Result:
        """For checked arguments. An eager call on plain tensors skips the dispatcher."""
        if is_compiling() or is_intercepted(args.q):
            return self.dispatch(args)
        trained = args.trained_tensors()
        is_plain = all(map(private.is_plain, args.tensors().values()))
        if not is_plain or not self._differentiable.issuperset(trained):
            return self.dispatch(args)
        if not trained:
            return _without_autocast(self._in_blocks, args)
        with torch.no_grad():
            result = _without_autocast(self._in_blocks, args)
        return self._with_gradient(args, result, trained)

    def dispatch(self, args: Args) -> Result:
        if any(map(private.is_dtensor, args.tensors().values())):
            raise TypeError("attention takes no DTensor; pass each rank's heads, from to_local()")
        return super().dispatch(args)

    def _compute(self, args: Args) -> Result:
        self._check_real(args)
        with torch.no_grad():
            return _without_autocast(self._in_blocks, args)

    def _trace_reference(self, args: Args) -> Result:
        return _without_autocast(super()._trace_reference, args)


def _without_autocast(compute: Callable[[Args], Result], args: Args) -> Result:
    if not (private.may_autocast() and torch.amp.is_autocast_available(args.q.device.type)):
        return compute(args)
    with torch.autocast(args.q.device.type, enabled=False):
        return compute(args)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Computed, *inputs: Tensor) -> Any:
        ctx.wanted = call.wanted
        saved.save(ctx, AttentionArgs.tensor_fields, call.args.by_name())
        return call.result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kept,), wanted = saved.load(ctx), [name in ctx.wanted for name in DIFFERENTIABLE]
        gradients = BACKWARD.dispatch(AttentionBackwardArgs(**kept, grad=grad, wanted=wanted))
        found = dict(zip(DIFFERENTIABLE, gradients, strict=True))
        return None, *[found[name] for name in ctx.wanted]


ATTENTION: _InBlocks[AttentionArgs, Tensor] = _InBlocks(
    "attention",
    AttentionArgs,
    "Tensor",
    check=schema.check,
    allocate=schema.allocate,
    reference=reference.attention,
    compute=forward.attention,
    function=Attention,
    differentiable=DIFFERENTIABLE,
)
BACKWARD: _InBlocks[AttentionBackwardArgs, schema.Gradients] = _InBlocks(
    "attention_backward",
    AttentionBackwardArgs,
    f"({', '.join(['Tensor?'] * len(DIFFERENTIABLE))})",
    check=schema.check_backward,
    allocate=schema.allocate_backward,
    reference=reference.attention_backward,
    compute=unfused.attention_backward,
)
