"""Brings inputs of five or more dims to the four that kernels take."""

from collections.abc import Callable, Sequence

from torch import Tensor

from pe_kernels.core.symbols import always_holds
from pe_kernels.ops.common import layouts, ranks
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope.angles import table_broadcasts
from pe_kernels.ops.rope.schema import (
    FREQUENCIES,
    Gradients,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    RopeOutArgs,
    given,
    pair,
)


def forward(args: RopeArgs, kernel: Callable[[RopeArgs], Outputs]) -> Outputs:
    if args.q.dim() <= ranks.MAX_DIMS:
        return kernel(args)
    if _must_part(args):
        return pair([forward(each, kernel)[0] for each in args.apart()])
    merged, heads = _merge_heads(args, [each.x for each in args.inputs()])
    return pair([each.restore(y) for each, y in zip(heads, given(kernel(merged)), strict=True)])


def out(args: RopeOutArgs, kernel: Callable[[RopeOutArgs], None]) -> None:
    if args.q.dim() <= ranks.MAX_DIMS:
        return kernel(args)
    if _must_part(args.rope):
        for call, own in zip(args.rope.apart(), args.out, strict=True):
            out(RopeOutArgs.of(call, [own]), kernel)
        return None
    merged, heads = _merge_heads(args.rope, args.out)
    outs = [
        each.merge(own) if each.merges_to_a_view() else layouts.empty_like(x.x)
        for each, own, x in zip(heads, args.out, merged.inputs(), strict=True)
    ]
    kernel(RopeOutArgs.of(merged, outs))
    for each, own, y in zip(heads, args.out, outs, strict=True):
        if not each.merges_to_a_view():
            own.copy_(each.restore(y))


def backward(args: RopeBackwardArgs, kernel: Callable[[RopeBackwardArgs], Gradients]) -> Gradients:
    if args.q.dim() <= ranks.MAX_DIMS:
        return kernel(args)
    call, mask, grads = args.rope, args.output_mask, given((args.q_grad, args.k_grad))
    if _must_part(call):
        masks = [[x for wanted in mask[n:FREQUENCIES:2] for x in (wanted, False)] for n in (0, 1)]
        of_q, of_k = (
            backward(RopeBackwardArgs.of(each, [grad], [*own, False]), kernel)[:FREQUENCIES:2]
            for each, grad, own in zip(call.apart(), grads, masks, strict=True)
        )
        return (*(x for both in zip(of_q, of_k, strict=True) for x in both), None)
    merged, heads = _merge_heads(call, [each.x for each in call.inputs()])
    grads = [each.merge(grad) for each, grad in zip(heads, grads, strict=True)]
    found = kernel(RopeBackwardArgs.of(merged, grads, mask))
    of_inputs = (None if y is None else heads[n].restore(y) for n, y in enumerate(found[:2]))
    return (*of_inputs, *found[2:])


def _must_part(args: RopeArgs) -> bool:
    """A table that broadcasts is merged as its input is, and k may be merged otherwise than q."""
    return args.k is not None and table_broadcasts(args)


def _merge_heads(
    args: RopeArgs, like: Sequence[Tensor]
) -> tuple[RopeArgs, list[ranks.MergedHeads]]:
    """The call in four dims. Each input's heads are merged in the memory order of its ``like``."""
    seq = Tokens.of_rows(args.q, args).seq
    heads = [ranks.MergedHeads(x, seq) for x in like]
    k = None if args.k is None else heads[1].merge(args.k)
    merged = args._replace(q=heads[0].merge(args.q), k=k, seq_dim=heads[0].seq_dim)
    if args.cos is None or args.sin is None or not table_broadcasts(args):
        return merged, heads
    shape = list(args.cos.shape)
    head_dims = [dim for dim in range(1, args.q.dim() - 1) if dim != (seq or 1)]
    if not all(always_holds(shape[dim] == 1) for dim in head_dims):
        for dim in head_dims:
            shape[dim] = args.q.shape[dim]
    cos, sin = (heads[0].merge(each.expand(shape)) for each in (args.cos, args.sin))
    return merged._replace(cos=cos, sin=sin), heads
