"""Positions, angles and rotation in torch's own ops: what the references are made of."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pe_kernels.core import checks, private, symbols
from pe_kernels.core.spec import Spec
from pe_kernels.ops.common import constants
from pe_kernels.ops.common.tokens import Tokens

_NO_ROW = 2**62


def working_dtype(*tensors: Tensor | None) -> torch.dtype:
    double = any(x is not None and x.dtype == torch.float64 for x in tensors)
    return torch.float64 if double else torch.float32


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
    by_element = torch.compiler.is_exporting() and private.is_functional(whole)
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
    sin, cos = gains * angles.sin(), gains * angles.cos()
    return [_rotate_pairs(x, cos, -sin if inverse else sin, spec) for x in rows]


def _rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, spec: Spec) -> Tensor:
    parts = []
    for layout, channel, width, first_freq in spec.segments(x.shape[-1]):
        part, pairs = x.narrow(-1, channel, width), width // 2
        if layout != "copy":
            dim, shape = (-2, (2, pairs)) if layout == "half" else (-1, (pairs, 2))
            part = part.reshape(*part.shape[:-1], *shape)
            u, v = part.select(dim, 0), part.select(dim, 1)
            c, s = cos.narrow(-1, first_freq, pairs), sin.narrow(-1, first_freq, pairs)
            part = torch.stack((u * c - v * s, v * c + u * s), dim).reshape(*u.shape[:-1], width)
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
    if private.may_be_transformed(weight) or torch.compiler.is_exporting() or symbols.in_onnx():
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
