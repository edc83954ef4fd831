"""The rotation, the norm and their gradients, in torch's own ops."""

import torch
from torch import Tensor
from torch.nn import functional

from pe_kernels.core import symbols
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common import layouts, reference
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import projection, reference_angles
from pe_kernels.ops.rope.angles import head_dim
from pe_kernels.ops.rope.schema import (
    Gradients,
    Input,
    Outputs,
    RopeArgs,
    RopeBackwardArgs,
    RopeCall,
    RopeOutArgs,
    given,
    in_order,
    pair,
)


def rope(args: RopeArgs) -> Outputs:
    likes = [each.x for each in args.inputs()]
    args, rows = projection.unfused(args), []
    for each in args.inputs():
        x = each.x.to(args.working_dtype)
        if args.norm:
            x = _centered(args, x)
            x = _affine(args, each, x * _inv_rms(args, x))
        rows.append(x if args.norm or args.spec != NONE else x.clone())
    both = zip(likes, _rotate(args, rows, args.inverse), strict=True)
    return pair([layouts.in_order_of(x, y.to(x.dtype)) for x, y in both])


def rope_out(args: RopeOutArgs) -> None:
    for out, y in zip(args.out, given(rope(args)) + projection.values(args), strict=True):
        out.copy_(y)


def rope_backward(args: RopeBackwardArgs) -> Gradients:
    wanted = args.wanted()
    if not (args.key_heads and "q" in wanted):
        return in_order(_gradients(projection.unfused(args), wanted))
    found = _gradients(projection.unfused(args), wanted | {"k"})
    of_parts = (found.pop("q", None), found.pop("k", None), args.v_grad)
    both = zip(of_parts, args.output_shapes(), strict=True)
    parts = [args.q.new_zeros(shape) if x is None else x for x, shape in both]
    return in_order(found | {"q": layouts.in_order_of(args.q, projection.fuse(args, parts))})


def _gradients(args: RopeBackwardArgs, wanted: set[str]) -> dict[str, Tensor]:
    """With ``g`` inversely rotated, ``r`` the inverse RMS and ``n = x * r``, an input's gradient is
    ``r * (w * g - n * mean(w * g * n))``. For LayerNorm, ``x`` and the first ``w * g`` are centred.
    A weight's is the sum of ``g * n``, and a bias's that of ``g``. For a pair ``(u, v)`` of
    ``w * n + b``, the gradient of its angle is ``u * g_v - v * g_u``.
    """
    used = [each for each in args.inputs() if args.grads()[each.field] is not None]
    grads = [x.to(args.working_dtype) for x in given((args.q_grad, args.k_grad))]
    found, sums = {}, []
    for each, grad in zip(used, _rotate(args, grads, inverse=True), strict=True):
        x = _centered(args, each.x.to(args.working_dtype))
        r = _inv_rms(args, x) if args.norm else x.new_ones(())
        normed = x * r
        if each.field in wanted:
            weighted = _weighted(args, each, grad)
            centered = weighted - _mean(args, weighted) if args.center else weighted
            result = r * (centered - normed * _mean(args, weighted * normed)) if args.norm else grad
            found[each.field] = layouts.in_order_of(each.x, result.to(each.x.dtype))
        # A product, even by one, so that no result can be a view of an argument.
        for kind, parameter, factor in (("weight", each.weight, normed), ("bias", each.bias, 1)):
            if (name := f"{each.field}_{kind}") in wanted and parameter is not None:
                total = (grad * factor).sum_to_size(_parameter_shape(args, each, parameter))
                found[name] = total.reshape(parameter.shape).to(parameter.dtype).contiguous()
        if "frequencies" in wanted and args.frequencies is not None:
            of_angles = _angle_gradients(args, _affine(args, each, normed), grad)
            sums.append(reference_angles.frequency_gradient(args, args.frequencies, of_angles))
    if "frequencies" in wanted and args.frequencies is not None:
        zeros = args.frequencies.new_zeros(args.frequencies.shape)
        found["frequencies"] = sum(sums, zeros).to(args.frequencies.dtype)
    return found


def _angle_gradients(args: RopeCall, x: Tensor, grad: Tensor) -> Tensor:
    spec = parse(args.spec)
    (u, v), (grad_u, grad_v) = (
        reference.unpair(each.narrow(-1, spec.start or 0, spec.dim), spec.blocks[0].layout)
        for each in (x, grad)
    )
    return u * grad_v - v * grad_u


def _rotate(args: RopeCall, rows: list[Tensor], inverse: bool) -> list[Tensor]:
    spec = parse(args.spec)
    if args.spec == NONE or not rows:
        return rows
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
    return reference.rotate(rows, Tokens.of_rows(args.q, args), spec, inverse)


def _mean(args: RopeCall, values: Tensor) -> Tensor:
    """Over the channels that share a norm, with the dims kept."""
    total, count = _sum_in_halves(values, -1), values.shape[-1]
    if args.across_heads:
        heads = head_dim(args)
        total, count = _sum_in_halves(total, heads), count * values.shape[heads]
    return torch.div(total, symbols.at_least_one(count))


def _centered(args: RopeCall, x: Tensor) -> Tensor:
    """Less its first element, a row with a large mean is exact, and so its mean rounds no worse."""
    if not args.center:
        return x
    first = x.detach()[..., :1]
    if args.across_heads:
        first = first[:, :1] if head_dim(args) == 1 else first[:, :, :1]
    x = x - first
    return x - _mean(args, x)


def _inv_rms(args: RopeCall, x: Tensor) -> Tensor:
    """Zero where there is nothing to divide by, as for a head of zeros when eps is 0."""
    square = _mean(args, x * x) + args.eps
    vanishes = square < torch.finfo(x.dtype).tiny
    return torch.where(vanishes, 0, torch.where(vanishes, 1, square).rsqrt())


def _weighted(args: RopeCall, each: Input, values: Tensor) -> Tensor:
    """``values``, which are shaped like the input, times ``weight_offset + weight``."""
    if each.weight is None:
        return values
    factor = each.weight.to(values.dtype) + args.weight_offset
    return values * factor.reshape(_parameter_shape(args, each, each.weight))


def _affine(args: RopeCall, each: Input, normed: Tensor) -> Tensor:
    weighted = _weighted(args, each, normed)
    if each.bias is None:
        return weighted
    return weighted + each.bias.to(normed.dtype).reshape(_parameter_shape(args, each, each.bias))


def _parameter_shape(args: RopeCall, each: Input, parameter: Tensor) -> list[int]:
    """That of a weight or a bias which broadcasts against the input."""
    shape = [*[1] * (len(each.shape) - 1), each.shape[-1]]
    if each.goes_by_head(parameter):
        shape[head_dim(args)] = each.shape[head_dim(args)]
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
