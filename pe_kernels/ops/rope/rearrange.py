"""Brings inputs of five or more dims to the four that kernels take."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from pe_kernels.core.symbols import always_holds
from pe_kernels.ops.common import layouts, ranks
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope.schema import (
    OF_K,
    OF_Q,
    SWAPPED,
    Gradients,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    RopeCall,
    RopeOutArgs,
    given,
    in_order,
    named_gradients,
    pair,
    swap,
)

Call = TypeVar("Call", bound=RopeCall)


def forward(args: RopeArgs, kernel: Callable[[RopeArgs], Outputs]) -> Outputs:
    if args.q.dim() <= ranks.MAX_DIMS:
        return kernel(args)
    if _must_part(args):
        return pair([forward(each, kernel)[0] for each in args.apart()])
    merged, heads = _merge_heads(args, given((args.q, args.k)))
    return pair([each.restore(y) for each, y in zip(heads, given(kernel(merged)), strict=True)])


def out(args: RopeOutArgs, kernel: Callable[[RopeOutArgs], None]) -> None:
    if args.q.dim() <= ranks.MAX_DIMS:
        return kernel(args)
    if _must_part(args):
        for call, own in zip(args.apart(), args.out, strict=True):
            out(call.into([own]), kernel)
        return None
    merged, heads = _merge_heads(args, args.out)
    merged.out = [
        each.merge(own) if each.merges_to_a_view() else layouts.empty_like(x.x)
        for each, own, x in zip(heads, args.out, merged.inputs(), strict=True)
    ]
    kernel(merged)
    for each, own, y in zip(heads, args.out, merged.out, strict=True):
        if not each.merges_to_a_view():
            own.copy_(each.restore(y))


def backward(args: RopeBackwardArgs, kernel: Callable[[RopeBackwardArgs], Gradients]) -> Gradients:
    if args.q.dim() <= ranks.MAX_DIMS:
        return kernel(args)
    if _must_part(args):  # there are no frequencies then
        (q_call, k_call), wanted = args.apart(), args.wanted()
        q_wanted, k_wanted = wanted & set(OF_Q), {SWAPPED[name] for name in wanted & set(OF_K)}
        of_q = named_gradients(backward(q_call.as_backward(q_wanted, q_grad=args.q_grad), kernel))
        of_k = named_gradients(backward(k_call.as_backward(k_wanted, q_grad=args.k_grad), kernel))
        return in_order(of_q | swap(of_k))
    merged, heads = _merge_heads(args, given((args.q, args.k)))
    grads = given((args.q_grad, args.k_grad))
    merged.q_grad, merged.k_grad = pair([x.merge(g) for x, g in zip(heads, grads, strict=True)])
    found = named_gradients(kernel(merged))
    for name, each in zip("qk", heads, strict=False):
        if name in found:
            found[name] = each.restore(found[name])
    return in_order(found)


def by_views(args: RopeArgs) -> RopeArgs | None:
    """The call in four dims, if its heads merge into a view and nothing else has to change.

    Unlike the functions above, it takes a call that has not been checked, and so is quick.
    """
    q, k, rank = args.q, args.k, args.q.dim()
    if args.seq_dim in (0, 1, -rank, 1 - rank):
        first, last, seq_dim = 2, rank - 2, args.seq_dim % rank
    elif args.seq_dim in (rank - 2, -2):
        first, last, seq_dim = 1, rank - 3, 2
    else:
        return None
    if not _merges(q, rank, first, last) or not (k is None or _merges(k, rank, first, last)):
        return None
    # Four dims would give these a meaning that more dims lack.
    if (
        (args.norm and (args.across_heads or _has_parameters_by_head(args)))
        or (args.frequencies is not None and args.frequencies.dim() > 1)
        or (args.cos is not None and args.cos.dim() > 3)
    ):
        return None
    k = None if k is None else k.flatten(first, last)
    return args.replace(q=q.flatten(first, last), k=k, seq_dim=seq_dim)


def _merges(x: Tensor, rank: int, first: int, last: int) -> bool:
    """Whether it is a plain tensor of this rank whose dims ``first`` to ``last`` nest in memory."""
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.dim() != rank:
        return False
    return x.is_contiguous() or all(
        x.stride(dim) == x.size(dim + 1) * x.stride(dim + 1) for dim in range(first, last)
    )


def _has_parameters_by_head(args: RopeArgs) -> bool:
    return any(x.goes_by_head(x.weight) or x.goes_by_head(x.bias) for x in args.inputs())


def _must_part(args: RopeCall) -> bool:
    """A table that broadcasts is merged as its input is, and k may be merged otherwise than q."""
    return args.k is not None and args.table_broadcasts()


def _merge_heads(args: Call, like: Sequence[Tensor]) -> tuple[Call, list[ranks.MergedHeads]]:
    """The call in four dims. Each input's heads are merged in the memory order of its ``like``."""
    seq = Tokens.of_rows(args.q, args).seq
    heads = [ranks.MergedHeads(x, seq) for x in like]
    k = None if args.k is None else heads[1].merge(args.k)
    merged = args.replace(q=heads[0].merge(args.q), k=k, seq_dim=heads[0].seq_dim)
    if args.cos is None or args.sin is None or not args.table_broadcasts():
        return merged, heads
    shape = list(args.cos.shape)
    head_dims = [dim for dim in range(1, args.q.dim() - 1) if dim != (seq or 1)]
    if not all(always_holds(shape[dim] == 1) for dim in head_dims):
        for dim in head_dims:
            shape[dim] = args.q.shape[dim]
    cos, sin = (heads[0].merge(each.expand(shape)) for each in (args.cos, args.sin))
    return merged.replace(cos=cos, sin=sin), heads
