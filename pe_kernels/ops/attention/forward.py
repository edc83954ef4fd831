"""``attention`` by blocks, in torch's fused kernel."""

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pe_kernels.ops.attention import reference, schema, unfused
from pe_kernels.ops.attention.blocks import Scores, reversed_queries
from pe_kernels.ops.attention.schema import AttentionArgs
from pe_kernels.ops.common import layouts

# The most scores of a block whose bias is written out: to stay in cache, and to fill a GPU.
_CPU_SCORES, _GPU_SCORES = 2**22, 2**26
_ABSORBING = 2.0**28  # beside such a bias, as finfo.min is, float32 keeps nothing of a score
_AT_ONCE = 2**19  # up to this many, writing the whole bias costs less than cutting it


def attention(args: AttentionArgs) -> Tensor:
    count = math.prod(schema.scores_shape(args.q, args.k))
    if count == 0 or args.v.shape[3] == 0:
        return schema.allocate(args).zero_()
    if args.dropout:  # torch's kernels cannot give backward the same mask
        return unfused.attention(args)
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (args.q, args.k, args.v))
    if count <= _AT_ONCE or q.shape[2] == 1:
        bias = reference.whole_bias(args).detach()
        return layouts.in_order_of(args.q, _attend(q, k, v, bias, args.scale))
    scores, out = Scores(args), schema.allocate(args)
    for block in scores.blocks(*_sizes(scores)):
        own, mask, bias = block.of_queries(q), scores.mask_of(block), scores.bias_of(block)
        if mask is not None or not q.is_cpu:
            shape = bias.shape if mask is None else torch.broadcast_shapes(bias.shape, mask.shape)
            bias = scores.write_bias(block, mask, bias.new_empty(shape))
        found = _attend(reversed_queries(own), block.of_keys(k), block.of_keys(v), bias, args.scale)
        block.of_queries(out).copy_(reversed_queries(found))
    return out


def _sizes(scores: Scores) -> tuple[int, float, int]:
    """Torch's CPU kernel is fastest from 768 queries, and gives a thread 64 of 256."""
    args = scores.args
    if not args.q.is_cpu:
        return 1024, _GPU_SCORES, 1
    is_a_view = args.attn_mask is None and args.q.shape[3] == args.v.shape[3]
    if is_a_view and not scores.is_banded():
        return 2048, math.inf, 1
    queries = 64 if scores.is_banded() and scores.k_len <= 256 else 256
    return queries, math.inf if is_a_view else _CPU_SCORES, -(-torch.get_num_threads() // 4)


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    heads = k.shape[1]
    if q.shape[1] != heads and (q.shape[2] == 1 or not q.is_cpu):
        # A head of k takes its group as queries. It is then read once, and by any kernel.
        bias = bias.expand(-1, *q.shape[1:3], -1)
        own, bias = (x.reshape(x.shape[0], heads, -1, x.shape[3]) for x in (q, bias))
        return _attend(own, k, v, bias, scale).reshape(*q.shape[:3], -1)
    if q.is_cpu:
        return scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)
    # A GPU's kernels want it aligned and in q's dtype, where values near a query's largest must
    # stay apart. Not all of them give zeros to a query that sees no key.
    largest = bias.amax(-1, keepdim=True)
    near = torch.empty_like(bias, dtype=q.dtype, memory_format=torch.contiguous_format)
    torch.sub(bias, largest.nan_to_num(neginf=0), out=near)
    out = scaled_dot_product_attention(q * (largest.abs() < _ABSORBING), k, v, near, scale=scale)
    return out.masked_fill(largest == -math.inf, 0)
