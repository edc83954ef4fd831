"""``embed_sum`` in torch's own ops."""

import torch
from torch import Tensor
from torch.nn import functional

from pe_kernels.core.spec import parse
from pe_kernels.ops.common import dropout, reference
from pe_kernels.ops.embed_sum import schema
from pe_kernels.ops.embed_sum.schema import EmbedSumArgs, EmbedSumBackwardArgs


def _sum(args: EmbedSumArgs) -> Tensor:
    work, parts = args.working_dtype, []
    for n, (term, ids) in enumerate(args.each_term()):
        if ids is not None:
            skipped = None if args.skipped_ids[n] < 0 else args.skipped_ids[n]
            term = reference.look_up(schema.IDS[n], ids, term, work, skipped, bool(args.sparse[n]))
        parts.append(term.to(work))
    total = sum(parts[1:], parts[0] * args.factor)
    return reference.encode(total, schema.tokens_of(args), parse(args.spec), args.table)


def normalize(args: EmbedSumArgs, x: Tensor) -> tuple[Tensor, Tensor]:
    """Before the weight and the bias, with its factor."""
    for _ in range(2 * args.center):  # the second mean is what rounding has left
        x = x - x.mean(-1, keepdim=True)
    square = x.square().mean(-1, keepdim=True) + args.eps
    vanishes = square < torch.finfo(x.dtype).tiny
    factor = torch.where(vanishes, 0, torch.where(vanishes, 1, square).rsqrt())
    return x * factor, factor


def norm(args: EmbedSumArgs, x: Tensor) -> Tensor:
    x = normalize(args, x)[0] if args.norm else x
    x = x if args.norm_weight is None else x * args.norm_weight.to(x.dtype)
    return x if args.norm_bias is None else x + args.norm_bias.to(x.dtype)


def embed_sum(args: EmbedSumArgs) -> Tensor:
    return dropout.apply(args, norm(args, _sum(args))).to(args.dtype).contiguous()


def embed_sum_backward(args: EmbedSumBackwardArgs) -> tuple[Tensor, Tensor]:
    normed, factor = normalize(args, _sum(args))
    grad = dropout.apply(args, args.grad.to(normed.dtype))
    sums = torch.stack([x.sum_to_size(x.shape[-1:]) for x in (grad * normed, grad)])
    grad = grad if args.norm_weight is None else grad * args.norm_weight.to(grad.dtype)
    centered = grad - grad.mean(-1, keepdim=True) if args.center else grad
    of_sum = (centered - normed * (grad * normed).mean(-1, keepdim=True)) * factor
    return of_sum.contiguous(), functional.pad(sums[None], (0, 0, 0, 0, 0, args.chunks - 1))
