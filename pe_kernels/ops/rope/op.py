"""Registers ``rope`` and ``rope_backward``."""

from collections.abc import Sequence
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
    BIAS,
    FREQUENCIES,
    INPUT,
    NUM_GRADIENTS,
    SCHEMA,
    WEIGHT,
    Gradients,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    given,
    pair,
)

# q_weight, k_weight, q_bias, k_bias, the kind of norm, eps, weight_offset and across_heads.
Norm = tuple[Any, Any, Any, Any, str | None, float | None, float, bool]
# frequencies, cos and sin.
Angles = tuple[Tensor | None, Tensor | None, Tensor | None]

PACKAGE = "pe_kernels.ops.rope"
_NO_NORM: Norm = (None, None, None, None, None, 0.0, 0.0, False)
PARAMETERS = ("q_weight", "k_weight", "q_bias", "k_bias")
_LAYER_NORM_EPS = 1e-5  # torch's default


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
    *parameters, kind, eps, weight_offset, across_heads = norm or _NO_NORM
    if not isinstance(q, Tensor):
        checks.tensor("q" if norm else "x", q)
    if not (k is None or isinstance(k, Tensor)):
        raise checks.wrong_type("k", k, "a tensor or None")
    if norm:
        for name, each in zip(PARAMETERS, parameters, strict=False):
            if not (each is None or isinstance(each, Tensor)):
                raise checks.wrong_type(name, each, "a tensor or None")
        if kind != "rms" and kind != "layer":
            _check_no_norm(kind, parameters, across_heads)
    frequencies, cos, sin = angles or (None, None, None)
    if angles and frequencies is None and not (isinstance(cos, Tensor) and isinstance(sin, Tensor)):
        checks.tensor("cos", cos)
        checks.tensor("sin", sin)
    if type(eps) is not float or type(weight_offset) is not float or type(across_heads) is not bool:
        if eps is None and kind == "layer":
            eps = _LAYER_NORM_EPS
        elif eps is None:
            eps = torch.finfo(torch.float64 if q.dtype == torch.float64 else torch.float32).eps
        eps, weight_offset = checks.real("eps", eps), checks.real("weight_offset", weight_offset)
        across_heads = checks.flag("across_heads", across_heads)
    offsets, offset, seq_dim = tokens.from_user(q, positions, offset, seq_dim)
    return (
        q, k, *parameters, frequencies, cos, sin, positions, offsets, offset, spec, seq_dim,
        eps, weight_offset, across_heads, kind is not None, kind == "layer", 0, False, False,
        state.choice,
    )  # fmt: skip


def _check_no_norm(kind: object, parameters: Sequence[object], across_heads: object) -> None:
    if kind is not None:
        error = ValueError if isinstance(kind, str) else TypeError
        raise error(f"norm must be 'rms', 'layer' or None, got {kind!r}")
    for name, each in zip(PARAMETERS, parameters, strict=True):
        if each is not None:
            raise ValueError(
                f"{name} must be None with norm=None, got a tensor; pass norm='rms' or 'layer'"
            )
    if across_heads is True:
        raise ValueError("across_heads must be False with norm=None, got True")


class Rope(torch.autograd.Function):
    """A rotation alone keeps no input. A norm keeps its inputs, and so do frequencies that are
    trained."""

    @staticmethod
    def forward(ctx: Any, call: tuple[RopeArgs, Outputs], *inputs: Tensor | None) -> Outputs:
        (args, outputs), wanted = call, ctx.needs_input_grad[1:]
        if args.inverse and wanted[FREQUENCIES]:
            raise ValueError("inverse must be False with frequencies that are trained, got True")
        kept = list(inputs[:FREQUENCIES]) if args.norm or wanted[FREQUENCIES] else [None] * 6
        # An output has a gradient if its input, its weight, its bias or the frequencies have one.
        shared = wanted[FREQUENCIES] or (args.key_heads > 0 and wanted[INPUT])
        ctx.has_gradient = (
            shared or any(wanted[0:FREQUENCIES:2]),
            shared or any(wanted[1:FREQUENCIES:2]),
        )
        for n, y in enumerate(outputs):
            if y is not None and not ctx.has_gradient[n]:
                ctx.mark_non_differentiable(y)
                if not args.key_heads:
                    kept[INPUT + n] = kept[WEIGHT + n] = kept[BIAS + n] = None
        # An offset that backward never reads may be advanced in place before it.
        offsets = None if args.spec == NONE else args.offsets
        ctx.save_for_backward(*kept, args.frequencies, args.cos, args.sin, args.positions, offsets)
        ctx.options = (
            args.offset, args.spec, args.seq_dim, args.eps, args.weight_offset, args.across_heads,
            args.norm, args.center, args.key_heads, args.grouped,
        )  # fmt: skip
        ctx.fused_shape = args.q.shape if args.key_heads else None
        ctx.inverse, ctx.backend = args.inverse, args.backend or state.choice
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor | None, k_grad: Tensor | None) -> Gradients:
        return gradients(ctx, ctx.saved_tensors, q_grad, k_grad, None)


def gradients(
    ctx: Any, saved: Sequence[Any], q_grad: Tensor | None, k_grad: Tensor | None,
    v_grad: Tensor | None,
) -> Gradients:  # fmt: skip
    """For what ``Rope.forward`` has left in ``ctx`` and saved."""
    q, k, q_weight, k_weight, q_bias, k_bias, *angles, positions, offsets = saved
    mask, is_fused = list(ctx.needs_input_grad[1:]), ctx.fused_shape is not None
    v_grad = v_grad if mask[INPUT] else None
    if q_grad is None or not ctx.has_gradient[0]:
        q_grad, mask[INPUT] = None, is_fused and mask[INPUT]
        mask[WEIGHT] = mask[BIAS] = False
    if k_grad is None or not ctx.has_gradient[1]:
        k_grad = k = None
        mask[INPUT + 1] = mask[WEIGHT + 1] = mask[BIAS + 1] = False
    if q_grad is None and k_grad is None:
        if v_grad is None:
            return (None,) * (1 + NUM_GRADIENTS)
        mask[FREQUENCIES] = False
    if is_swapped := q_grad is None and not is_fused:  # k takes the place of q
        q, q_weight, q_bias, q_grad, k, k_grad = k, k_weight, k_bias, k_grad, None, None
        mask = [mask[1], False, mask[3], False, mask[5], False, mask[6]]
    if k_grad is None:
        k_weight = k_bias = None
    if is_fused and q is None:  # only its shape is read
        like = given((q_grad, k_grad, v_grad))[0]
        q = like.new_empty(ctx.fused_shape[-1]).expand(ctx.fused_shape)
    rest = (positions, offsets, *ctx.options)
    if q is None:
        values = (q_grad, k_grad, None, None, None, None, *angles, *rest, not ctx.inverse)
        found: Gradients = (*ROPE.run((*values, ctx.backend)), None, None, None, None, None)
    else:
        inputs = (q, k, q_weight, k_weight, q_bias, k_bias, *angles, q_grad, k_grad, v_grad)
        found = ROPE_BACKWARD.run((*inputs, *rest, mask, ctx.backend))
    if is_swapped:
        return None, None, found[0], None, found[2], None, found[4], found[6]
    return None, *found


def without_jagged(args: RopeArgs) -> tuple[RopeArgs, jagged.Rows]:
    """The call on dense tensors, and what wraps its results. q and k must share their rows."""
    q = jagged.Rows(args.name, args.q, args.seq_dim)
    k = None if args.k is None else jagged.Rows("k", args.k, q.seq).dense
    if args.cos is None or args.sin is None:
        place = q.place(args)
    else:
        check_no_positions(args)
        place = {"cos": q.align("cos", args.cos), "sin": q.align("sin", args.sin), "seq_dim": q.seq}
    return args._replace(q=q.dense, k=k, **place), q


def _jagged(args: RopeArgs) -> Outputs:
    if args.q.is_nested and args.k is not None and not jagged.share_rows(args.name, args.q, args.k):
        return pair([_jagged(each)[0] for each in args.apart()])
    dense, rows = without_jagged(args)
    return pair([rows.wrap(y) for y in given(ROPE.run(dense))])


ROPE = Op(
    PACKAGE,
    SCHEMA,
    RopeArgs,
    reference.rope,
    rearrange=rearrange.forward,
    function=Rope,
    differentiable=NUM_GRADIENTS,
    jagged=_jagged,
)
ROPE_BACKWARD = Op(
    PACKAGE,
    BACKWARD_SCHEMA,
    RopeBackwardArgs,
    reference.rope_backward,
    rearrange=rearrange.backward,
)
