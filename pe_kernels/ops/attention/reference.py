"""``attention`` in torch's own ops, with all scores at once. Transforms and ONNX get this."""

import math

import torch
from torch import Tensor

from pe_kernels.core import symbols
from pe_kernels.core.spec import NONE
from pe_kernels.ops.add.op import ADD
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.attention import schema
from pe_kernels.ops.attention.schema import AttentionArgs, AttentionBackwardArgs, Gradients
from pe_kernels.ops.common import layouts

_RUN = 64  # keys, which dropout takes as one token


def spread(bias: Tensor, q_len: int, k_len: int) -> Tensor:
    """From ``(..., q_len + k_len - 1)`` by distance to a contiguous ``(..., q_len, k_len)``."""
    is_traced = torch.compiler.is_compiling() or symbols.in_jit_trace()
    if is_traced or type(q_len * k_len) is not int or q_len * k_len == 0:
        queries, keys = (torch.arange(n, device=bias.device) for n in (q_len, k_len))
        return bias[..., keys + (q_len - 1 - queries).unsqueeze(-1)].contiguous()
    if q_len == 1:
        return bias.contiguous().unsqueeze(-2)
    backwards = bias.contiguous().unfold(-1, k_len, 1)
    if q_len < k_len:  # where flip would put the queries innermost
        return backwards[..., torch.arange(q_len - 1, -1, -1, device=bias.device), :].contiguous()
    return backwards.flip(-2).contiguous()


def without_future(bias: Tensor, q_len: int, offset: int | Tensor) -> Tensor:
    """A bias by distance with -inf for the keys after each query's position."""
    distances = torch.arange(1 - q_len, 1 - q_len + bias.shape[-1], device=bias.device)
    return bias.masked_fill(distances > offset, -math.inf)


def dropout_factors(args: AttentionArgs, queries: Tensor, start: int, stop: int) -> Tensor:
    """For the keys in that range. ``queries`` has row-major numbers in ``(B, Hq, Sq)``."""
    first, runs = start // _RUN, (args.k.shape[2] + _RUN - 1) // _RUN
    own = torch.arange(first, (stop + _RUN - 1) // _RUN, device=queries.device)
    numbers = (queries.unsqueeze(-1) * runs + own).flatten()
    ones = torch.ones(_RUN, dtype=args.working_dtype, device=queries.device)
    call = AddArgs(ones.expand(numbers.shape[0], _RUN), spec=NONE, backend=args.backend)
    call.dropout, call.seed, call.token_numbers = args.dropout, args.seed, numbers
    factors = ADD.run(call).view(*queries.shape, own.shape[0] * _RUN)
    return factors[..., start - first * _RUN : stop - first * _RUN]


def query_numbers(q: Tensor) -> Tensor:
    return torch.arange(q.shape[0] * q.shape[1] * q.shape[2], device=q.device).view(q.shape[:3])


def whole_bias(args: AttentionArgs) -> Tensor:
    """All that is added to the scores."""
    bias, mask, offset = args.bias.to(args.working_dtype), args.attn_mask, args.causal_offset
    q_len, k_len = args.q.shape[2], args.k.shape[2]
    if offset is not None and not symbols.always_holds(offset >= k_len - 1):
        bias = without_future(bias, q_len, offset)
    bias = spread(bias, q_len, k_len)
    if mask is not None and mask.dtype == torch.bool:
        return torch.where(mask, bias, args.masked_bias)
    return bias if mask is None else bias + mask.to(bias.dtype)


def attention(args: AttentionArgs) -> Tensor:
    dtype, groups = args.working_dtype, args.q.shape[1] // args.k.shape[1]
    k, v = (x.to(dtype).repeat_interleave(groups, 1) for x in (args.k, args.v))
    scores = (args.q.to(dtype) * args.scale) @ k.transpose(2, 3) + whole_bias(args)
    sees_none = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(sees_none, 0).softmax(-1).masked_fill(sees_none, 0)
    if args.dropout:
        weights = weights * dropout_factors(args, query_numbers(args.q), 0, k.shape[2])
    return layouts.in_order_of(args.q, (weights @ v).to(args.q.dtype))


def attention_backward(args: AttentionBackwardArgs) -> Gradients:
    inputs = schema.wanted_inputs(args)
    pull_back = torch.func.vjp(lambda x: attention(args.replace(**x)), inputs)[1]
    return schema.as_gradients(args, pull_back(args.grad)[0])
