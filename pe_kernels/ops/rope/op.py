"""Registers ``rope`` and ``rope_backward``."""

from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.backends import state
from pe_kernels.core import checks
from pe_kernels.core.spec import NONE
from pe_kernels.ops.common import jagged, tokens
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.rope import rearrange, reference
from pe_kernels.ops.rope.angles import check_no_positions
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
# frequencies, cos and sin.
Angles = tuple[Tensor | None, Tensor | None, Tensor | None]

_PACKAGE = "pe_kernels.ops.rope"


@fx.wrap
def rope(
    q: Tensor, k: Tensor | None, spec: str, positions: Tensor | None, offset: int | Tensor,
    seq_dim: int | None, norm: Norm | None = None, angles: Angles | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Runs the op on a user's arguments. FX records it as one node."""
    q, k = ROPE.run(from_user(q, k, spec, positions, offset, seq_dim, norm, angles))
    return q if k is None else (q, k)


def from_user(
    q: Tensor, k: Tensor | None, spec: str, positions: Tensor | None, offset: int | Tensor,
    seq_dim: int | None, norm: Norm | None, angles: Angles | None,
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
    frequencies, cos, sin = angles or (None, None, None)
    if angles and frequencies is None and not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        checks.tensor("cos", cos)
        checks.tensor("sin", sin)
    if type(eps) is not float or type(weight_offset) is not float or type(across_heads) is not bool:
        if eps is None:
            eps = torch.finfo(torch.float64 if q.dtype == torch.float64 else torch.float32).eps
        eps, weight_offset = checks.real("eps", eps), checks.real("weight_offset", weight_offset)
        across_heads = checks.flag("across_heads", across_heads)
    offsets, offset, seq_dim = tokens.from_user(q, positions, offset, seq_dim)
    return (
        q, k, q_weight, k_weight, frequencies, cos, sin, positions, offsets, offset, spec, seq_dim,
        eps, weight_offset, across_heads, norm is not None, False, state.choice,
    )  # fmt: skip


class Rope(torch.autograd.Function):
    """A rotation alone keeps no input. A norm keeps its inputs, and so do frequencies that are
    trained."""

    @staticmethod
    def forward(ctx: Any, call: tuple[RopeArgs, Outputs], *inputs: Tensor | None) -> Outputs:
        (args, outputs), wanted = call, ctx.needs_input_grad[1:]
        wants_angles = wanted[-1]  # after q, k and their weights
        if args.inverse and wants_angles:
            raise ValueError("inverse must be False with frequencies that are trained, got True")
        ctx.reads_inputs = args.norm or wants_angles
        kept = list(inputs[:4]) if ctx.reads_inputs else [None] * 4
        for n, y in enumerate(outputs):
            if y is not None and not (wanted[n] or wanted[2 + n] or wants_angles):
                ctx.mark_non_differentiable(y)
                kept[n] = kept[2 + n] = None
        # An offset that backward never reads may be advanced in place before it.
        offsets = None if args.spec == NONE else args.offsets
        ctx.save_for_backward(*kept, args.frequencies, args.cos, args.sin, args.positions, offsets)
        ctx.options = (
            args.offset, args.spec, args.seq_dim,
            args.eps, args.weight_offset, args.across_heads, args.norm,
        )  # fmt: skip
        ctx.inverse, ctx.backend = args.inverse, args.backend or state.choice
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor | None, k_grad: Tensor | None) -> Gradients:
        q, k, q_weight, k_weight, *angles, positions, offsets = ctx.saved_tensors
        wants_q, wants_k, wants_q_weight, wants_k_weight, wants_angles = ctx.needs_input_grad[1:]
        has_q = q_grad is not None and (wants_q or wants_q_weight or wants_angles)
        has_k = k_grad is not None and (wants_k or wants_k_weight or wants_angles)
        if has_q and has_k:
            inputs, grads = (q, k, q_weight, k_weight), (q_grad, k_grad)
            mask = [wants_q, wants_k, wants_q_weight, wants_k_weight, wants_angles]
        elif has_q:
            inputs, grads = (q, None, q_weight, None), (q_grad, None)
            mask = [wants_q, False, wants_q_weight, False, wants_angles]
        elif has_k:  # in the place of q
            inputs, grads = (k, None, k_weight, None), (k_grad, None)
            mask = [wants_k, False, wants_k_weight, False, wants_angles]
        else:
            return (None,) * 6
        rest = (positions, offsets, *ctx.options)
        if ctx.reads_inputs:
            found = ROPE_BACKWARD.run((*inputs, *angles, *grads, *rest, mask, ctx.backend))
        else:
            values = (*grads, None, None, *angles, *rest, not ctx.inverse, ctx.backend)
            found = (*ROPE.run(values), None, None, None)
        return (None, *found) if has_q else (None, None, found[0], None, found[2], found[4])


def _jagged(args: RopeArgs) -> Outputs:
    name = args.inputs()[0].name
    q = jagged.Rows(name, args.q, args.seq_dim)
    if args.k is not None and not jagged.share_rows(name, args.q, args.k):
        return pair([_jagged(each)[0] for each in args.apart()])
    k = None if args.k is None else jagged.Rows("k", args.k, q.seq).dense
    if args.cos is None or args.sin is None:
        place = q.place(args)
    else:
        check_no_positions(args)
        place = {"cos": q.align("cos", args.cos), "sin": q.align("sin", args.sin), "seq_dim": q.seq}
    outputs = ROPE.run(args._replace(q=q.dense, k=k, **place))
    return pair([q.wrap(y) for y in given(outputs)])


ROPE = Op(
    _PACKAGE,
    SCHEMA,
    RopeArgs,
    reference.rope,
    rearrange=rearrange.forward,
    function=Rope,
    differentiable=5,
    jagged=_jagged,
)
ROPE_BACKWARD = Op(
    _PACKAGE,
    BACKWARD_SCHEMA,
    RopeBackwardArgs,
    reference.rope_backward,
    rearrange=rearrange.backward,
)
