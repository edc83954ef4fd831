"""Registers ``rope`` and ``rope_backward``, and finds the gradients of ``rope``."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core.spec import NONE
from pe_kernels.ops.common import jagged, saved
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.common.python_op import Computed
from pe_kernels.ops.rope import (
    angles,
    checks,
    projection,
    rearrange,
    reference,
    reference_angles,
    schema,
)
from pe_kernels.ops.rope.schema import (
    GRADIENTS,
    OF_K,
    OF_Q,
    SWAPPED,
    TABLE,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    given,
    pair,
)

DIFFERENTIABLE = (*GRADIENTS, *TABLE)


class Rope(torch.autograd.Function):
    """The kernel has run before it. ``inputs`` only give autograd its edges."""

    @staticmethod
    def forward(ctx: Any, call: Computed, *inputs: Tensor) -> Any:
        args, (q, k), ctx.wanted = call
        if args.inverse and "frequencies" in ctx.wanted:
            raise ValueError("inverse must be False with frequencies that are trained, got True")
        trained_outputs = schema.trained_outputs(ctx.wanted, args.key_heads > 0)
        if "q" not in trained_outputs:
            ctx.mark_non_differentiable(q)
        elif "k" not in trained_outputs and k is not None:
            ctx.mark_non_differentiable(k)
        saved.save(ctx, RopeArgs.tensor_fields, keep(args, ctx.wanted, trained_outputs))
        ctx.set_materialize_grads(False)
        return q, k

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor | None, k_grad: Tensor | None) -> tuple[Any, ...]:
        (kept,) = saved.load(ctx)
        found = gradients(kept, ctx.wanted, {"q": q_grad, "k": k_grad})
        return None, *map(found.get, ctx.wanted)


def keep(args: RopeArgs, wanted: Collection[str], trained_outputs: Collection[str]) -> saved.Kept:
    """The fields of a call, with None for each tensor that ``gradients`` would not read."""
    kept = args.by_name()
    if not args.norm and "frequencies" not in wanted and TABLE.isdisjoint(wanted):
        kept.update(q=None, k=None)  # backward only rotates the other way
    elif not args.key_heads and len(trained_outputs) == 1:  # the other of q and k has no part in it
        kept |= dict.fromkeys(OF_K if "q" in trained_outputs else OF_Q)
    if args.spec == NONE:  # an offset that backward never reads may be advanced in place before it
        kept["offsets"] = None
    kept["qkv_shape"] = args.q.shape if args.key_heads else None  # no field, and kept without q
    return kept


def gradients(
    kept: saved.Kept, wanted: tuple[str, ...], grads: dict[str, Tensor | None]
) -> dict[str, Tensor | None]:
    """Of the inputs ``wanted``, from those of the outputs. An output that went unused has None."""
    qkv_shape = kept.pop("qkv_shape")
    used = {output: grad for output, grad in grads.items() if grad is not None}
    if used and qkv_shape is not None and kept["q"] is None:  # only its shape is read
        kept["q"] = next(iter(used.values())).new_empty(qkv_shape[-1]).expand(qkv_shape)
    if TABLE.isdisjoint(wanted):
        return _kernel_gradients(kept, wanted, used)
    found = _table_gradients(RopeArgs(**kept), used)
    return _kernel_gradients(kept, wanted, used) | found


def _kernel_gradients(
    kept: saved.Kept, wanted: tuple[str, ...], grads: dict[str, Tensor]
) -> dict[str, Tensor | None]:
    """Turns ``kept`` into the arguments of ``rope_backward``, or of the inverse ``rope``."""
    outputs, mask = schema.backward_mask(wanted, tuple(grads), kept["key_heads"] > 0)
    if not outputs:
        return {}
    if outputs == ("k",) and not kept["key_heads"]:  # the ops need a q, so k takes its place
        swapped = tuple([SWAPPED.get(name, name) for name in wanted])
        found = _kernel_gradients(schema.swap(kept), swapped, {"q": grads["k"]})
        return schema.swap(found)
    if "k" not in outputs:
        kept |= dict.fromkeys(OF_K)
    if len(outputs) < len(grads):
        grads = {output: grads[output] for output in outputs}
    is_inverse = kept.pop("inverse")
    if not (kept["norm"] or kept["key_heads"] or "frequencies" in wanted):
        kept["q"], kept["k"] = grads["q"], grads.get("k")
        q_grad, k_grad = ROPE.run(RopeArgs(**kept, inverse=not is_inverse))
        return {"q": q_grad, "k": k_grad}
    args = RopeBackwardArgs(**kept)
    args.q_grad, args.k_grad, args.v_grad = grads.get("q"), grads.get("k"), grads.get("v")
    args.output_mask = mask
    return dict(zip(GRADIENTS, ROPE_BACKWARD.run(args), strict=True))


def _table_gradients(args: RopeArgs, grads: dict[str, Tensor]) -> dict[str, Tensor]:
    """No kernel has these. They are sums of products, in torch's own ops."""
    assert args.cos is not None and args.sin is not None
    terms = []
    for output, call in zip("qk", projection.unfused(args).apart(), strict=False):
        if output in grads:
            x, grad = call.q.to(args.working_dtype), grads[output].to(args.working_dtype)
            if args.norm:
                x, _ = ROPE.run(call.replace(q=x, spec=NONE, cos=None, sin=None))
            x, grad = (grad, x) if args.inverse else (x, grad)
            terms.append(reference_angles.table_gradients(call, x, grad))
    if not terms:
        return {}
    of_cos, of_sin = terms[0] if len(terms) == 1 else map(torch.add, *terms)
    return {"cos": of_cos.to(args.cos.dtype), "sin": of_sin.to(args.sin.dtype)}


def without_jagged(args: RopeArgs) -> tuple[RopeArgs, jagged.Rows]:
    """The call on dense tensors, and what wraps its results. q and k must share their rows."""
    q = jagged.Rows(args.name, args.q, args.seq_dim)
    k = None if args.k is None else jagged.Rows("k", args.k, q.seq).dense
    if args.cos is None or args.sin is None:
        place = q.place(args)
    else:
        angles.check_no_positions(args)
        place = {"cos": q.align("cos", args.cos), "sin": q.align("sin", args.sin), "seq_dim": q.seq}
    return args.replace(q=q.dense, k=k, **place), q


def _jagged(args: RopeArgs) -> Outputs:
    if args.q.is_nested and args.k is not None and not jagged.share_rows(args.name, args.q, args.k):
        return pair([_jagged(each)[0] for each in args.apart()])
    dense, rows = without_jagged(args)
    return pair([rows.wrap(y) for y in given(ROPE.run(dense))])


def results(args: RopeArgs) -> list[Tensor]:
    """q, any k, and the v of a fused projection, which is a view."""
    return given(ROPE.run(args)) + projection.values(args)


ROPE = Op(
    "rope",
    RopeArgs,
    "(Tensor, Tensor?)",
    package=__package__,
    check=checks.rope,
    allocate=schema.allocate,
    reference=reference.rope,
    rearrange=rearrange.forward,
    function=Rope,
    differentiable=DIFFERENTIABLE,
    jagged=_jagged,
)
ROPE_BACKWARD = Op(
    "rope_backward",
    RopeBackwardArgs,
    f"({', '.join(['Tensor?'] * len(GRADIENTS))})",
    package=__package__,
    check=checks.rope_backward,
    allocate=schema.allocate_gradients,
    reference=reference.rope_backward,
    rearrange=rearrange.backward,
)
