"""One autograd node for calls of ``rope`` whose results are joined, or that split a projection.

An op can neither return a view of its input, as v is, nor have autograd while it writes into a
larger tensor. So this node lies above the ops. Whatever must see through it, such as an exporter or
``torch.func``, gets ``rope`` with a slice and a ``cat``.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from pe_kernels.core import checks, private, symbols
from pe_kernels.core.spec import MAX_WIDTH
from pe_kernels.ops.common import layouts, saved
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import op
from pe_kernels.ops.rope.out import ROPE_OUT
from pe_kernels.ops.rope.schema import RopeArgs, given, trained_outputs


def run(calls: Sequence[RopeArgs]) -> tuple[Tensor, ...]:
    """The outputs of dense calls that differ only in their tokens, joined along the sequence."""
    if _must_see_through(calls):
        return cat(calls, [op.results(call) for call in calls])
    trained = [call.trained_tensors() for call in calls]
    if not any(trained):
        return _compute(calls)
    wanted, inputs = [tuple(x) for x in trained], [x for each in trained for x in each.values()]
    return Joined.apply(calls, wanted, *inputs)  # type: ignore[no-any-return, no-untyped-call]


def cat(calls: Sequence[RopeArgs], outputs: Sequence[Sequence[Tensor]]) -> tuple[Tensor, ...]:
    """Joins what each call has given by itself."""
    if len(calls) == 1:
        return tuple(outputs[0])
    return tuple([layouts.cat(each, _seq(calls)) for each in zip(*outputs, strict=True)])


def _must_see_through(calls: Sequence[RopeArgs]) -> bool:
    if (
        symbols.is_exporting()
        or symbols.in_jit_trace()
        or private.has_transform()
        or private.dual_level() >= 0
    ):
        return True
    positions = given([call.positions for call in calls])
    if torch.is_grad_enabled() and any(x.requires_grad for x in positions):
        return True
    if private.is_for_a_compiler():
        return False
    if private.has_dispatch_mode():
        if len(calls) > 1:  # selective checkpointing would skip a write that it thinks it has saved
            return True
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if get_proxy_mode() is not None:  # its graph goes to a user, who may train it
            return True
    tensors = (x for call in calls for x in call.tensors().values())
    return not is_compiling() and any(type(x) not in (Tensor, nn.Parameter) for x in tensors)


def _seq(calls: Sequence[RopeArgs]) -> int:
    return Tokens.of_rows(calls[0].q, calls[0]).seq


def _likes(calls: Sequence[RopeArgs]) -> list[Tensor]:
    """For each output, the input whose order in memory it takes: the first with several tokens."""
    seq = _seq(calls)
    longer = [call for call in calls if not symbols.always_holds(call.q.shape[seq] <= 1)]
    first = (longer or calls)[0]
    return [first.q] * 3 if first.key_heads else given((first.q, first.k))


def _lengths(calls: Sequence[RopeArgs]) -> list[list[int]]:
    """For each output, the length of each call's part."""
    seq, shapes = _seq(calls), [call.output_shapes() for call in calls]
    return [[shape[seq] for shape in each] for each in zip(*shapes, strict=True)]


def _parts(whole: Tensor, lengths: Sequence[int], seq: int) -> list[Tensor]:
    starts = itertools.accumulate(lengths, initial=0)
    return [
        whole.narrow(seq, start, length) for start, length in zip(starts, lengths, strict=False)
    ]


def _compute(calls: Sequence[RopeArgs]) -> tuple[Tensor, ...]:
    if len(calls) == 1:
        return tuple(op.results(calls[0]))
    for x in given((calls[0].q, calls[0].k)):  # before outputs of that width are allocated
        checks.integer("the channels of each stream", x.shape[-1], 0, MAX_WIDTH)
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
        ROPE_OUT.run(call.into(outs, is_new=True))
    return tuple(outputs)


class Joined(torch.autograd.Function):
    """As ``op.Rope`` for each call, on that call's part of the gradients."""

    @staticmethod
    def forward(
        ctx: Any, calls: Sequence[RopeArgs], wanted: Sequence[tuple[str, ...]], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        outputs = _compute(calls)
        trained = [trained_outputs(each, calls[0].key_heads > 0) for each in wanted]
        saved.save(ctx, RopeArgs.tensor_fields, *map(op.keep, calls, wanted, trained))
        named = zip("qkv", outputs, strict=False)
        ctx.mark_non_differentiable(
            *(y for name, y in named if all(name not in x for x in trained))
        )
        ctx.wanted = wanted
        if len(calls) > 1:
            ctx.seq, ctx.lengths = _seq(calls), _lengths(calls)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        parts = {}  # for each output that was used, the gradient of each call's part
        for n, (name, grad) in enumerate(zip("qkv", grads, strict=False)):
            if grad is not None:
                parts[name] = (
                    _parts(grad, ctx.lengths[n], ctx.seq) if len(ctx.wanted) > 1 else [grad]
                )
        results: list[Tensor | None] = []
        for n, (kept, wanted) in enumerate(zip(saved.load(ctx), ctx.wanted, strict=True)):
            found = op.gradients(kept, wanted, {name: each[n] for name, each in parts.items()})
            results += [found.get(name) for name in wanted]
        return None, None, *results
