"""The rotation, the norm and their gradients, in torch's own ops."""

import torch
from torch import Tensor
from torch.nn import functional

from pe_kernels.core import symbols
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common import layouts, reference
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import reference_angles
from pe_kernels.ops.rope.angles import head_dim
from pe_kernels.ops.rope.schema import (
    Gradients,
    Input,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    RopeOutArgs,
    given,
    pair,
)


def rope(args: RopeArgs) -> Outputs:
    inputs, rows = args.inputs(), []
    for each in inputs:
        x = each.x.to(args.working_dtype)
        rows.append(_weighted(args, each, x * _inv_rms(args, x)) if args.norm else x)
    rows = _rotate(args, rows, args.inverse)
    both = zip(inputs, rows, strict=True)
    return pair([layouts.in_order_of(x, y.to(x.dtype)) for (_, x, _), y in both])


def rope_out(args: RopeOutArgs) -> None:
    for out, y in zip(args.out, given(rope(args.rope)), strict=True):
        out.copy_(y)


def rope_backward(backward: RopeBackwardArgs) -> Gradients:
    """With ``g`` inversely rotated, ``r`` the inverse RMS and ``n = x * r``, an input's gradient is
    ``r * (w * g - n * mean(w * g * n))``, and a weight's is the sum of ``g * n``. For a pair
    ``(u, v)`` of ``w * n``, the gradient of its angle is ``u * g_v - v * g_u``.
    """
    args, mask = backward.rope, backward.output_mask
    found: list[Tensor | None] = [None] * 5
    sums = []
    grads = _rotate(args, [grad.to(args.working_dtype) for grad in backward.grads()], inverse=True)
    for n, (each, grad) in enumerate(zip(args.inputs(), grads, strict=True)):
        x = each.x.to(args.working_dtype)
        r = _inv_rms(args, x) if args.norm else x.new_ones(())
        normed = x * r
        if mask[n]:
            weighted = _weighted(args, each, grad)
            result = r * (weighted - normed * _mean(args, weighted * normed)) if args.norm else grad
            found[n] = layouts.in_order_of(each.x, result.to(each.x.dtype))
        if mask[2 + n] and each.weight is not None:
            total = (grad * normed).sum_to_size(_weight_shape(args, each))
            found[2 + n] = total.reshape(each.weight.shape).to(each.weight.dtype).contiguous()
        if mask[4] and args.frequencies is not None:
            of_angles = _angle_gradients(args, _weighted(args, each, normed), grad)
            sums.append(reference_angles.frequency_gradient(args, args.frequencies, of_angles))
    if sums and args.frequencies is not None:
        found[4] = sum(sums[1:], sums[0]).to(args.frequencies.dtype)
    return tuple(found)


def _angle_gradients(args: RopeArgs, x: Tensor, grad: Tensor) -> Tensor:
    spec = parse(args.spec)
    (u, v), (grad_u, grad_v) = (
        reference.unpair(each.narrow(-1, spec.start or 0, spec.dim), spec.blocks[0].layout)
        for each in (x, grad)
    )
    return u * grad_v - v * grad_u


def _rotate(args: RopeArgs, rows: list[Tensor], inverse: bool) -> list[Tensor]:
    spec = parse(args.spec)
    if args.cos is not None and args.sin is not None:
        first, second = reference_angles.of_table(args, args.cos, args.sin)
        return [reference.rotate_pairs(x, first, second, spec, inverse) for x in rows]
    if args.frequencies is not None:
        cos, sin = reference_angles.of_frequencies(args, args.frequencies)
        rotated = []
        for x in rows:
            own = (
                reference_angles.repeat_heads(args, cos, x),
                reference_angles.repeat_heads(args, sin, x),
            )
            rotated.append(reference.rotate_pairs(x, own, own, spec, inverse))
        return rotated
    if args.spec == NONE:
        return rows
    return reference.rotate(rows, Tokens.of_rows(args.q, args), spec, inverse)


def _mean(args: RopeArgs, values: Tensor) -> Tensor:
    """Over the channels that share a norm, with the dims kept."""
    total, count = _sum_in_halves(values, -1), values.shape[-1]
    if args.across_heads:
        heads = head_dim(args)
        total, count = _sum_in_halves(total, heads), count * values.shape[heads]
    return torch.div(total, symbols.at_least_one(count))


def _inv_rms(args: RopeArgs, x: Tensor) -> Tensor:
    """Zero where there is nothing to divide by, as for a head of zeros when eps is 0."""
    square = _mean(args, x * x) + args.eps
    vanishes = square < torch.finfo(x.dtype).tiny
    return torch.where(vanishes, 0, torch.where(vanishes, 1, square).rsqrt())


def _weighted(args: RopeArgs, each: Input, values: Tensor) -> Tensor:
    """``values``, which are shaped like the input, times ``weight_offset + weight``."""
    if each.weight is None:
        return values
    factor = each.weight.to(values.dtype) + args.weight_offset
    return values * factor.reshape(_weight_shape(args, each))


def _weight_shape(args: RopeArgs, each: Input) -> list[int]:
    """That which broadcasts against the input."""
    shape = [*[1] * (each.x.dim() - 1), each.x.shape[-1]]
    if each.has_weight_per_head:
        shape[head_dim(args)] = each.x.shape[head_dim(args)]
    return shape


def _sum_in_halves(values: Tensor, dim: int) -> Tensor:
    """Torch's own sum adds in an order that depends on the other dims and on the strides."""
    values = values.movedim(dim, -1)
    count = int(values.shape[-1])
    size = 1 << max(count - 1, 0).bit_length()
    if size != count:
        values = functional.pad(values, (0, size - count))
    while size > 1:
        size //= 2
        values = values.narrow(-1, 0, size) + values.narrow(-1, size, size)
    return values.movedim(-1, dim)
