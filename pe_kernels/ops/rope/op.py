"""Registers ``rope`` and ``rope_backward``."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.backends import state
from pe_kernels.core import checks
from pe_kernels.core.spec import NONE
from pe_kernels.ops.common import jagged, ranks, tokens
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import reference
from pe_kernels.ops.rope.schema import (
    BACKWARD_SCHEMA,
    SCHEMA,
    Gradients,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    given,
    pair,
)

# q_weight, k_weight, eps, weight_offset and across_heads.
Norm = tuple[Tensor | None, Tensor | None, float | None, float, bool]

_PACKAGE = "pe_kernels.ops.rope"


@fx.wrap
def rope(
    q: Tensor, k: Tensor | None, spec: str, positions: Tensor | None, offset: int | Tensor,
    seq_dim: int | None, norm: Norm | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Runs the op on a user's arguments. FX records it as one node."""
    q, k = ROPE.run(from_user(q, k, spec, positions, offset, seq_dim, norm))
    return q if k is None else (q, k)


def from_user(
    q: Tensor, k: Tensor | None, spec: str, positions: Tensor | None, offset: int | Tensor,
    seq_dim: int | None, norm: Norm | None,
) -> tuple[Any, ...]:  # fmt: skip
    """Checks the types of a user's arguments, and gives the values of ``RopeArgs``."""
    q_weight, k_weight, eps, weight_offset, across_heads = norm or (None, None, 0.0, 0.0, False)
    if not isinstance(q, Tensor):
        checks.tensor("q" if norm else "x", q)
    if not (k is None or isinstance(k, Tensor)):
        raise checks.wrong_type("k", k, "a tensor or None")
    if not (q_weight is None or isinstance(q_weight, Tensor)):
        raise checks.wrong_type("q_weight", q_weight, "a tensor or None")
    if not (k_weight is None or isinstance(k_weight, Tensor)):
        raise checks.wrong_type("k_weight", k_weight, "a tensor or None")
    if type(eps) is not float or type(weight_offset) is not float or type(across_heads) is not bool:
        if eps is None:
            eps = torch.finfo(torch.float64 if q.dtype == torch.float64 else torch.float32).eps
        eps, weight_offset = checks.real("eps", eps), checks.real("weight_offset", weight_offset)
        across_heads = checks.flag("across_heads", across_heads)
    offsets, offset, seq_dim = tokens.from_user(q, positions, offset, seq_dim)
    return (
        q, k, q_weight, k_weight, positions, offsets, offset, spec, seq_dim,
        eps, weight_offset, across_heads, norm is not None, False, state.choice,
    )  # fmt: skip


class Rope(torch.autograd.Function):
    """A rotation alone keeps no input. A norm keeps its inputs, and backward finds it again."""

    @staticmethod
    def forward(ctx: Any, call: tuple[RopeArgs, Outputs], *inputs: Tensor | None) -> Outputs:
        (args, outputs), wanted = call, ctx.needs_input_grad[1:]
        kept = list(inputs) if args.norm else [None] * 4
        for n, y in enumerate(outputs):
            if y is not None and not (wanted[n] or wanted[2 + n]):
                ctx.mark_non_differentiable(y)
                kept[n] = kept[2 + n] = None
        # An offset that backward never reads may be advanced in place before it.
        ctx.save_for_backward(*kept, args.positions, None if args.spec == NONE else args.offsets)
        ctx.options = (
            args.offset, args.spec, args.seq_dim, args.eps, args.weight_offset, args.across_heads
        )  # fmt: skip
        ctx.norm, ctx.inverse, ctx.backend = args.norm, args.inverse, args.backend or state.choice
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor | None, k_grad: Tensor | None) -> Gradients:
        q, k, q_weight, k_weight, *place = ctx.saved_tensors
        wants_q, wants_k, wants_q_weight, wants_k_weight = ctx.needs_input_grad[1:]
        has_q = q_grad is not None and (wants_q or wants_q_weight)
        has_k = k_grad is not None and (wants_k or wants_k_weight)
        if has_q and has_k:
            inputs, grads = (q, k, q_weight, k_weight), (q_grad, k_grad)
            mask = [wants_q, wants_k, wants_q_weight, wants_k_weight]
        elif has_q:
            inputs, grads = (q, None, q_weight, None), (q_grad, None)
            mask = [wants_q, False, wants_q_weight, False]
        elif has_k:  # in the place of q
            inputs, grads = (k, None, k_weight, None), (k_grad, None)
            mask = [wants_k, False, wants_k_weight, False]
        else:
            return (None,) * 5
        if ctx.norm:
            found = ROPE_BACKWARD.run((*inputs, *grads, *place, *ctx.options, mask, ctx.backend))
        else:
            options = (*ctx.options, False, not ctx.inverse, ctx.backend)
            found = (*ROPE.run((*grads, None, None, *place, *options)), None, None)
        return (None, *found) if has_q else (None, None, found[0], None, found[2])


def merge_heads(args: RopeArgs, like: Sequence[Tensor]) -> tuple[RopeArgs, list[ranks.MergedHeads]]:
    """The call in four dims. Each input's heads are merged in the memory order of its ``like``."""
    heads = [ranks.MergedHeads(x, Tokens.of_rows(args.q, args).seq) for x in like]
    k = None if args.k is None else heads[1].merge(args.k)
    return args._replace(q=heads[0].merge(args.q), k=k, seq_dim=heads[0].seq_dim), heads


def _rearrange(args: RopeArgs, kernel: Callable[[RopeArgs], Outputs]) -> Outputs:
    if args.q.dim() <= ranks.MAX_DIMS:
        return kernel(args)
    merged, heads = merge_heads(args, [each.x for each in args.inputs()])
    return pair([each.restore(y) for each, y in zip(heads, given(kernel(merged)), strict=True)])


def _rearrange_backward(
    args: RopeBackwardArgs, kernel: Callable[[RopeBackwardArgs], Gradients]
) -> Gradients:
    if args.q.dim() <= ranks.MAX_DIMS:
        return kernel(args)
    merged, heads = merge_heads(args.rope, [each.x for each in args.rope.inputs()])
    k_grad = None if args.k_grad is None else heads[1].merge(args.k_grad)
    args = args._replace(q_grad=heads[0].merge(args.q_grad), k_grad=k_grad)
    found = kernel(args._replace(q=merged.q, k=merged.k, seq_dim=merged.seq_dim))
    of_inputs = (None if y is None else heads[n].restore(y) for n, y in enumerate(found[:2]))
    return (*of_inputs, *found[2:])


def _jagged(args: RopeArgs) -> Outputs:
    name = args.inputs()[0].name
    q = jagged.Rows(name, args.q, args.seq_dim)
    if args.k is not None and not jagged.share_rows(name, args.q, args.k):
        return pair([_jagged(each)[0] for each in args.apart()])
    k = None if args.k is None else jagged.Rows("k", args.k, q.seq).dense
    outputs = ROPE.run(args._replace(q=q.dense, k=k, **q.place(args)))
    return pair([q.wrap(y) for y in given(outputs)])


ROPE = Op(
    _PACKAGE,
    SCHEMA,
    RopeArgs,
    reference.rope,
    rearrange=_rearrange,
    function=Rope,
    differentiable=4,
    jagged=_jagged,
)
ROPE_BACKWARD = Op(
    _PACKAGE,
    BACKWARD_SCHEMA,
    RopeBackwardArgs,
    reference.rope_backward,
    rearrange=_rearrange_backward,
)
