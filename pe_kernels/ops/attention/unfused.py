"""Attention by blocks of written-out weights, in float32: every backward, and forward with dropout.

Torch's fused kernels have no gradient of a bias by distance. Nothing is kept from forward.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.ops.attention import reference, schema
from pe_kernels.ops.attention.blocks import Block, Scores, reversed_queries
from pe_kernels.ops.attention.schema import AttentionArgs, AttentionBackwardArgs, Gradients

_CPU_SCORES, _GPU_SCORES = 2**21, 2**24  # in a block, of which a few copies exist at a time


class _Weights(NamedTuple):
    """Of one block. The tensors but ``mask`` are (batch * heads of k, group * queries, ...)."""

    block: Block
    shape: tuple[int, ...]  # of its scores, with four dims
    q: Tensor  # scaled
    k: Tensor
    v: Tensor
    mask: Tensor | None
    softmax: Tensor
    dropped: Tensor  # the softmax after dropout
    sees_none: Tensor  # the queries whose weights stand for zeros


def _weights(args: AttentionArgs) -> Iterator[_Weights]:
    scores, dtype = Scores(args), args.working_dtype
    keys, values = (x.to(dtype).contiguous() for x in (args.k, args.v))
    numbers = reference.query_numbers(args.q) if args.dropout else None
    for block in scores.blocks(*(256, _CPU_SCORES) if args.q.is_cpu else (1024, _GPU_SCORES)):
        k, v = (block.of_keys(x).flatten(0, 1) for x in (keys, values))
        q, mask = reversed_queries(block.of_queries(args.q)), scores.mask_of(block)
        shape = (*q.shape[:3], k.shape[1])
        q = _grouped(q.to(dtype) * args.scale, k)
        logits = _grouped(scores.write_bias(block, mask, q.new_empty(shape)), k).baddbmm_(q, k.mT)
        sees_none = logits.amax(-1, keepdim=True) == -math.inf
        logits[..., :1].masked_fill_(sees_none, 0)
        softmax = dropped = torch.softmax(logits, -1, out=logits)
        if numbers is not None:
            own = reversed_queries(block.of_queries(numbers))
            factors = reference.dropout_factors(args, own, block.keys.start, block.keys.stop)
            dropped = _grouped(factors, k).mul_(softmax)
        yield _Weights(block, shape, q, k, v, mask, softmax, dropped, sees_none)


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    return x.reshape(k.shape[0], -1, x.shape[3])


def _store(out: Tensor, each: _Weights, rows: Tensor) -> None:
    each.block.of_queries(out).copy_(reversed_queries(rows.view(*each.shape[:3], -1)))


def attention(args: AttentionArgs) -> Tensor:
    out = schema.allocate(args)
    for each in _weights(args):
        _store(out, each, torch.bmm(each.dropped, each.v).masked_fill_(each.sees_none, 0))
    return out


def attention_backward(args: AttentionBackwardArgs) -> Gradients:
    dtype, inputs = args.working_dtype, schema.wanted_inputs(args)
    sums = {name: x.new_zeros(x.shape, dtype=dtype) for name, x in inputs.items()}
    for each in _weights(args) if args.grad.numel() and args.k.shape[2] else ():
        block = each.block
        grad = _grouped(reversed_queries(block.of_queries(args.grad)).to(dtype), each.k)
        grad = grad.masked_fill(each.sees_none, 0)
        if "v" in sums:
            block.of_keys(sums["v"]).flatten(0, 1).baddbmm_(each.dropped.mT, grad)
        logits = torch.bmm(grad, each.v.mT).mul_(each.dropped)  # becomes their gradient
        logits.addcmul_(each.softmax, logits.sum(-1, keepdim=True), value=-1)
        if "q" in sums:
            _store(sums["q"], each, torch.bmm(logits, each.k).mul_(args.scale))
        if "k" in sums:
            block.of_keys(sums["k"]).flatten(0, 1).baddbmm_(logits.mT, each.q)
        logits = logits.view(each.shape)
        if "attn_mask" in sums:
            own = block.of_broadcast(sums["attn_mask"], block.queries, block.keys)
            own += reversed_queries(logits.sum_to_size(own.shape))
        if "bias" in sums:
            if args.masked_bias != -math.inf and each.mask is not None:
                logits = logits * each.mask if each.mask.dtype == torch.bool else logits
            own = block.of_broadcast(sums["bias"])
            diagonals = _diagonal_sums(logits.sum_to_size(*own.shape[:2], *each.shape[2:]))
            own[..., block.first : block.first + diagonals.shape[2]] += diagonals
    return schema.as_gradients(args, sums)


def _diagonal_sums(x: Tensor) -> Tensor:
    """Of ``x[..., r, c]`` over each ``r + c``. Rows that are read one shorter shift by one."""
    rows, columns = x.shape[2:]
    padded = x.new_empty(*x.shape[:3], columns + rows)
    padded[..., :columns], padded[..., columns:] = x, 0
    return padded.flatten(2)[..., :-rows].view(*x.shape[:3], -1).sum(2)
