"""The cosines and sines of a table or of learned frequencies, in torch's own ops."""

import math

import torch
from torch import Tensor

from pe_kernels.core.angles import phase_increment, signed
from pe_kernels.core.spec import parse
from pe_kernels.ops.common import reference
from pe_kernels.ops.common.reference import CosSin
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import angles
from pe_kernels.ops.rope.schema import RopeCall

_DIGIT_BITS = 20  # few enough for float32 to hold a digit's product with a fraction
_LOWEST_PLACE = -80  # what lies below adds nothing to a phase increment
_GUARD_BITS = 24


def of_table(args: RopeCall, cos: Tensor, sin: Tensor) -> tuple[CosSin, CosSin]:
    """For the first channel of each pair, and for the second."""
    spec = parse(args.spec)
    cos, sin = (angles.spread_table(args, each.to(args.working_dtype)) for each in (cos, sin))
    if cos.shape[-1] != spec.dim:
        return (cos, sin), (cos, sin)
    layout = spec.blocks[0].layout
    (cos_u, cos_v), (sin_u, sin_v) = (reference.unpair(each, layout) for each in (cos, sin))
    return (cos_u, sin_u), (cos_v, sin_v)


def table_gradients(args: RopeCall, x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """Of ``cos`` and ``sin``, for one input of the rotation and the gradient of its output."""
    assert args.cos is not None
    spec, shape = parse(args.spec), angles.spread_table(args, args.cos).shape[:-1]
    layout = spec.blocks[0].layout
    if spec.start is not None:
        x, grad = x.narrow(-1, spec.start, spec.dim), grad.narrow(-1, spec.start, spec.dim)
    (u, v), (grad_u, grad_v) = reference.unpair(x, layout), reference.unpair(grad, layout)
    of_cos = (grad * x).sum_to_size(*shape, spec.dim)
    of_first_sin = -(grad_u * v).sum_to_size(*shape, spec.dim // 2)
    of_second_sin = (grad_v * u).sum_to_size(*shape, spec.dim // 2)
    if args.cos.shape[-1] == spec.dim:
        of_sin = reference.join_pairs(of_first_sin, of_second_sin, layout)
    else:
        of_cos, of_sin = torch.add(*reference.unpair(of_cos, layout)), of_first_sin + of_second_sin
    return of_cos.reshape(args.cos.shape), of_sin.reshape(args.cos.shape)


def of_frequencies(args: RopeCall, frequencies: Tensor) -> CosSin:
    """They broadcast against the inputs, but for having the heads of the frequencies."""
    work, gain = args.working_dtype, parse(args.spec).blocks[0].gain
    whole, fraction = reference.split(Tokens.of_rows(args.q, args), work, args.q.device)
    increments = _by_axis(args, _phase_increments(frequencies.detach()))
    phase, rest = whole.new_zeros(()), fraction.new_zeros(())
    for axis, rate in enumerate(_by_axis(args, frequencies.to(work))):
        integer, part = whole.narrow(-1, axis, 1), fraction.narrow(-1, axis, 1)
        phase = phase + integer * increments[axis]  # which wraps, and so drops whole turns
        # The last term is zero, and gives the frequency its gradient.
        rest = rest + part * rate + integer.to(work) * (rate - rate.detach())
    angle = phase.to(work) * (math.tau / 2**64) + rest
    return gain * angle.cos(), gain * angle.sin()


def repeat_heads(args: RopeCall, values: Tensor, x: Tensor) -> Tensor:
    """A result of ``of_frequencies``, with each head repeated for those of ``x`` that it serves."""
    if (dim := _dim_of_heads(args)) is None or values.shape[dim] == 0:
        return values
    return values.repeat_interleave(x.shape[dim] // values.shape[dim], dim)


def frequency_gradient(args: RopeCall, frequencies: Tensor, of_angles: Tensor) -> Tensor:
    """From the gradient of each angle of one input."""
    whole, fraction = reference.split(Tokens.of_rows(args.q, args), of_angles.dtype, args.q.device)
    dim, heads, sums = _dim_of_heads(args), angles.frequency_heads(frequencies), []
    for position in (whole.to(fraction.dtype) + fraction).unbind(-1):
        terms = of_angles * position.unsqueeze(-1)
        by_head = terms.unsqueeze(0) if dim is None else terms.movedim(dim, 0)
        group = by_head.shape[0] // max(heads, 1)
        sums.append(by_head.unflatten(0, (heads, group)).flatten(1, -2).sum(1))
    return torch.stack(sums).reshape(frequencies.shape)


def _dim_of_heads(args: RopeCall) -> int | None:
    """None if all heads share their frequencies."""
    assert args.frequencies is not None
    return (
        None if angles.frequency_heads(args.frequencies) == 1 else angles.frequency_head_dim(args)
    )


def _by_axis(args: RopeCall, values: Tensor) -> tuple[Tensor, ...]:
    """For ``values`` shaped like the frequencies. Each result has the rank of the inputs."""
    shape = [*[1] * (args.q.dim() - 1), values.shape[-1]]
    if (dim := _dim_of_heads(args)) is not None:
        shape[dim] = values.shape[-2]
    return values.reshape(parse(args.spec).num_axes or 1, *shape).unbind()


def _phase_increments(frequencies: Tensor) -> Tensor:
    """``frac(frequency / (2 pi)) * 2**64`` as int64, for every finite value.

    A frequency is cut into integer digits, which is exact. Each multiplies the increment of its own
    place, whose bits below the last are kept as a fraction.
    """
    total, carry = torch.zeros_like(frequencies, dtype=torch.int64), torch.zeros_like(frequencies)
    _, past_the_largest = math.frexp(torch.finfo(frequencies.dtype).max)
    for place in reversed(range(_LOWEST_PLACE, past_the_largest, _DIGIT_BITS)):
        digit = (frequencies * 2.0**-place).trunc()
        frequencies = frequencies - digit * 2.0**place
        increment, guard = divmod(phase_increment(2.0**place, 64 + _GUARD_BITS), 2**_GUARD_BITS)
        total = total + digit.long() * signed(increment, 64)
        carry = carry + digit * (guard / 2**_GUARD_BITS)
    return total + carry.round().long()
