"""One autograd node for calls of ``rope`` whose results are joined, or that split a projection.

An op can neither return a view of its input, as v is, nor have autograd while it writes into a
larger tensor. So this node lies above the ops. Whatever must see through it, such as an exporter or
``torch.func``, gets ``rope`` with a slice and a ``cat``.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from pe_kernels.core import modules, private, symbols
from pe_kernels.ops.common import layouts
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import op
from pe_kernels.ops.rope.out import ROPE_OUT, results
from pe_kernels.ops.rope.schema import (
    INPUT,
    Gradients,
    RopeArgs,
    RopeOutArgs,
    given,
    pair,
)


def run(calls: Sequence[RopeArgs]) -> tuple[Tensor, ...]:
    """The outputs of calls that differ only in their tokens, joined along the sequence."""
    tensors = [x for call in calls for x in _tensors(call)]
    if any(x.layout == torch.jagged or modules.is_dtensor(x) for x in tensors):
        return _cat(calls, [_of_subclasses(call) for call in calls])
    if is_dynamo_compiling() and not symbols.is_exporting():
        from pe_kernels.ops.rope import in_graph

        return in_graph.run(*[tuple(call) for call in calls])  # type: ignore[no-any-return]
    if _must_see_through(calls, tensors):
        return _cat(calls, [results(call) for call in calls])
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return _compute(calls)
    return Joined.apply(calls, *(x for call in calls for x in call.differentiable()))  # type: ignore[no-any-return, no-untyped-call]


def _tensors(call: RopeArgs) -> list[Tensor]:
    return given(list(call.named_tensors().values()))


def _must_see_through(calls: Sequence[RopeArgs], tensors: Sequence[Tensor]) -> bool:
    if (
        symbols.is_exporting()
        or symbols.in_jit_trace()
        or private.has_transform()
        or private.dual_level() >= 0
    ):
        return True
    places = given([x for call in calls for x in (call.cos, call.sin, call.positions)])
    if torch.is_grad_enabled() and any(x.requires_grad for x in places):
        return True
    if private.is_for_a_compiler():
        return False
    if private.has_dispatch_mode():
        if len(calls) > 1:  # selective checkpointing would skip a write that it thinks it has saved
            return True
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if get_proxy_mode() is not None:  # its graph goes to a user, who may train it
            return True
    return not is_compiling() and any(type(x) not in (Tensor, nn.Parameter) for x in tensors)


def _of_subclasses(call: RopeArgs) -> Sequence[Tensor]:
    """Jagged tensors and DTensors."""
    if not call.key_heads:
        return results(call)
    tensors = _tensors(call)
    if any(x.layout == torch.jagged for x in tensors):
        dense, rows = op.without_jagged(call)
        return [rows.wrap(y) for y in run([dense])]
    from pe_kernels.ops.common import dtensor

    return dtensor.shard(op.PACKAGE, "split", dtensor.coordinates(tensors), *call)  # type: ignore[no-any-return]


def _seq(calls: Sequence[RopeArgs]) -> int:
    return Tokens.of_rows(calls[0].q, calls[0]).seq


def _likes(calls: Sequence[RopeArgs]) -> list[Tensor]:
    """For each output, the input whose order in memory it takes: the first with several tokens."""
    seq = _seq(calls)
    longer = [call for call in calls if not symbols.always_holds(call.q.shape[seq] <= 1)]
    first = (longer or calls)[0]
    return [first.q] * 3 if first.key_heads else given((first.q, first.k))


def _cat(calls: Sequence[RopeArgs], outputs: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    if len(calls) == 1:
        return tuple(outputs[0])
    return tuple(torch.cat(each, _seq(calls)) for each in zip(*outputs, strict=True))


def _lengths(calls: Sequence[RopeArgs]) -> list[list[int]]:
    """For each output, the length of each call's part."""
    seq, shapes = _seq(calls), [call.output_shapes() for call in calls]
    return [[shape[seq] for shape in each] for each in zip(*shapes, strict=True)]


def _parts(whole: Tensor, lengths: Sequence[int], seq: int) -> list[Tensor]:
    return [whole.narrow(seq, sum(lengths[:n]), each) for n, each in enumerate(lengths)]


def _compute(calls: Sequence[RopeArgs]) -> tuple[Tensor, ...]:
    if len(calls) == 1:
        return tuple(results(calls[0]))
    seq, outputs, parts = _seq(calls), [], []
    for like, shape, lengths in zip(
        _likes(calls), calls[0].output_shapes(), _lengths(calls), strict=True
    ):
        sizes = (*shape[:seq], sum(lengths), *shape[seq + 1 :])
        order = [*layouts.memory_order(like), like.dim() - 1]
        # The compiler would merge equal calls of empty_strided, and then copy their result.
        outputs.append(torch.empty_permuted(sizes, order, dtype=like.dtype, device=like.device))
        parts.append(_parts(outputs[-1], lengths, seq))
    for call, *outs in zip(calls, *parts, strict=True):
        ROPE_OUT.run(RopeOutArgs.of(call, outs, is_new=True))
    return tuple(outputs)


def _in_pieces(values: Sequence[Any], count: int) -> list[Sequence[Any]]:
    size = len(values) // count
    return [values[n * size : (n + 1) * size] for n in range(count)]


class _Context:
    """What ``Rope`` needs of a context, for one of the calls."""

    has_gradient: tuple[bool, bool]

    def __init__(self, wanted: Sequence[bool]) -> None:
        self.needs_input_grad = (False, *wanted)
        self.saved_tensors: Sequence[Tensor | None] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, output: Tensor) -> None:
        """That is known only from all the calls."""

    def set_materialize_grads(self, value: bool) -> None:
        """``Joined`` does."""


class Joined(torch.autograd.Function):
    """Runs ``Rope`` for each call, on that call's part of the gradients."""

    @staticmethod
    def forward(ctx: Any, calls: Sequence[RopeArgs], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        outputs, saved = _compute(calls), []
        ctx.each = [_Context(x) for x in _in_pieces(ctx.needs_input_grad[1:], len(calls))]
        for own, call in zip(ctx.each, calls, strict=True):
            op.Rope.forward(own, (call, pair(outputs)), *call.differentiable())
            saved += own.saved_tensors
            own.saved_tensors = ()
        ctx.save_for_backward(*saved)
        has_gradient = [(*own.has_gradient, own.needs_input_grad[1 + INPUT]) for own in ctx.each]
        ctx.mark_non_differentiable(
            *(y for n, y in enumerate(outputs) if not any(x[n] for x in has_gradient))
        )
        ctx.seq, ctx.lengths = _seq(calls), _lengths(calls)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Gradients:
        count = len(ctx.each)
        found: list[Tensor | None] = []
        parts: list[Sequence[Tensor | None]] = [[None] * count] * 3
        for n, (grad, lengths) in enumerate(zip(grads, ctx.lengths, strict=True)):
            if grad is not None:
                parts[n] = [grad] if count == 1 else _parts(grad, lengths, ctx.seq)
        for own, saved, *own_grads in zip(
            ctx.each, _in_pieces(ctx.saved_tensors, count), *parts, strict=True
        ):
            found += op.gradients(own, saved, *own_grads)[1:]
        return (None, *found)
