"""Positions, angles and rotation in torch's own ops: what the references are made of."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pe_kernels.core import checks, private, symbols
from pe_kernels.core.spec import Spec
from pe_kernels.ops.common import constants
from pe_kernels.ops.common.arguments import working_dtype
from pe_kernels.ops.common.tokens import Tokens

_NO_ROW = 2**62

CosSin = tuple[Tensor, Tensor]  # with an entry for each pair


def split(tokens: Tokens, work: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each position as an int64 and a fraction. One that no int64 holds gets a NaN fraction."""
    positions, offsets = tokens.spread(device)
    if positions.is_floating_point():
        positions = positions.to(working_dtype(positions))
        valid = positions.abs() < 2.0**63
        nearest = positions.detach().round()
        fraction = torch.where(valid, positions - nearest, math.nan).to(work)
        positions = torch.where(valid, nearest, 0)
    else:
        fraction = torch.zeros_like(positions, dtype=work)
    whole = positions.long() + tokens.offset
    return (whole if offsets is None else whole + offsets), fraction


def angles_and_gains(
    tokens: Tokens, spec: Spec, work: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    whole, fraction = split(tokens, work, device)
    # An exported program takes no new constant while it is decomposed, as it is for ONNX.
    by_element = symbols.is_exporting() and private.is_functional(whole)
    table = constants.on_device(_table, device, spec, work, by_element)
    increments, phases, rates, gains, axes = table
    if spec.num_axes is not None:
        whole, fraction = whole[..., axes], fraction[..., axes]
    # The product wraps, which drops whole turns and nothing else.
    return (whole * increments + phases).to(work) * (math.tau / 2**64) + fraction * rates, gains


def _table(
    device: torch.device, spec: Spec, work: torch.dtype, by_element: bool
) -> tuple[Tensor, ...]:
    def row(values: Sequence[float]) -> Tensor:
        dtype = work if type(values[0]) is float else torch.int64
        if not by_element:
            return torch.tensor(values, dtype=dtype, device=device)
        distinct = {
            each: torch.full((1,), each, dtype=dtype, device=device) for each in set(values)
        }
        return torch.cat([distinct[each] for each in values])

    increments, phases, rates, gains, axes = spec.frequency_table()
    return row(increments), row(phases), row(rates), row(gains), row(axes)


def rotate(rows: list[Tensor], tokens: Tokens, spec: Spec, inverse: bool = False) -> list[Tensor]:
    """Each of ``rows``, which are in the working dtype."""
    angles, gains = angles_and_gains(tokens, spec, rows[0].dtype, rows[0].device)
    both = gains * angles.cos(), gains * angles.sin()
    return [rotate_pairs(x, both, both, spec, inverse) for x in rows]


def unpair(x: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """The first channel of each pair, and the second."""
    pairs = x.shape[-1] // 2
    dim, shape = (-2, (2, pairs)) if layout == "half" else (-1, (pairs, 2))
    x = x.reshape(*x.shape[:-1], *shape)
    return x.select(dim, 0), x.select(dim, 1)


def join_pairs(u: Tensor, v: Tensor, layout: str) -> Tensor:
    pairs = torch.stack((u, v), -2 if layout == "half" else -1)
    return pairs.reshape(*u.shape[:-1], 2 * u.shape[-1])


def rotate_pairs(x: Tensor, first: CosSin, second: CosSin, spec: Spec, inverse: bool) -> Tensor:
    """Each pair has angles for its ``first`` and ``second`` channel. The inverse transposes."""
    tables = (first[0], -second[1], second[0], -first[1]) if inverse else (*first, *second)
    parts = []
    for layout, channel, width, first_freq in spec.segments(x.shape[-1]):
        part = x.narrow(-1, channel, width)
        if layout != "copy":
            u, v = unpair(part, layout)
            cos_u, sin_u, cos_v, sin_v = (t.narrow(-1, first_freq, width // 2) for t in tables)
            part = join_pairs(u * cos_u - v * sin_u, v * cos_v + u * sin_v, layout)
        parts.append(part)
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def encode(rows: Tensor, tokens: Tokens, spec: Spec, table: Tensor | None) -> Tensor:
    """Any encoding of ``rows``, which are in the working dtype."""
    work, device = rows.dtype, rows.device
    if table is not None:
        return rows + look_up("positions", tokens.integers(device), table, work)
    if spec.length is not None:
        whole, fraction = split(tokens, work, device)
        return rows + (whole.to(work) + fraction) / spec.length
    if spec.kind == "sinusoidal":
        angles, gains = angles_and_gains(tokens, spec, work, device)
        return rows + gains * angles.sin()
    return rotate([rows], tokens, spec)[0] if spec.kind == "rotary" else rows


def look_up(
    name: str,
    index: Tensor,
    weight: Tensor,
    work: torch.dtype,
    padding_idx: int | None = None,
    sparse: bool = False,
) -> Tensor:
    """``weight[index]`` in the working dtype. ``name`` is that of the index, for an error."""
    is_trained = weight.requires_grad or private.may_be_transformed(weight)
    widens = weight.dtype != work and is_trained and torch.is_grad_enabled()
    if private.may_be_transformed(weight) or symbols.is_exporting() or symbols.in_onnx():
        # vmap would read another sample's rows, and ONNX counts a negative index from the end.
        index = index.long().where((index >= 0) & (index < weight.shape[0]), _NO_ROW)
    try:
        if not widens:
            return functional.embedding(index, weight, padding_idx, sparse=sparse).to(work)
        # Rows are widened before they are repeated, so that autograd sums in ``work`` too.
        if not sparse:
            return functional.embedding(index, weight.to(work), padding_idx)
        ordered = index.flatten().sort().values
        rows = functional.embedding(ordered, weight, padding_idx, sparse=True).to(work)
        return functional.embedding(torch.searchsorted(ordered, index.contiguous()), rows)
    except IndexError:
        if private.may_be_transformed(index) or private.may_be_transformed(weight):
            raise IndexError(f"{name} must be in [0, {weight.shape[0]})") from None
        raise checks.out_of_range(name, index, weight.shape[0]) from None
