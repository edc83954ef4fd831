"""Positions, angles and rotation in torch's own ops: what the ops' formulas are made of."""

import math
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core import checks
from pe_kernels.core.interface import Pairing
from pe_kernels.core.spec import Spec
from pe_kernels.ops.parts import Fetch
from pe_kernels.ops.tokens import Tokens


def working_dtype(*tensors: Tensor | None) -> torch.dtype:
    double = any(x is not None and x.dtype == torch.float64 for x in tensors)
    return torch.float64 if double else torch.float32


def scale_of(call: Any) -> Any:
    return call.scale if call.scales is None else call.scales


def check_scales(call: Any, work: torch.dtype, device: torch.device) -> None:
    """``scales`` stands for ``scale`` in a graph in which that varies."""
    if call.scales is not None:
        checks.operand("scales", call.scales, (work,), device)
        if call.scales.dim() != 0:
            raise ValueError(f"scales must have shape (), got {tuple(call.scales.shape)}")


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
    tokens: Tokens, spec: Spec, work: torch.dtype, device: torch.device, fetch: Fetch
) -> tuple[Tensor, Tensor]:
    steps, phases, rates, gains, axes = fetch(_waves, device, spec, work)
    whole, fraction = split(tokens, work, device)
    if spec.num_axes is not None:
        whole, fraction = whole[..., axes], fraction[..., axes]
    # The product wraps, which drops whole turns and nothing else.
    return (whole * steps + phases).to(work) * (math.tau / 2**64) + fraction * rates, gains


def rotate(
    rows: list[Tensor], tokens: Tokens, spec: Spec, fetch: Fetch, inverse: bool = False
) -> list[Tensor]:
    """Each of ``rows``, which are in the working dtype."""
    angles, gains = angles_and_gains(tokens, spec, rows[0].dtype, rows[0].device, fetch)
    sin, cos = gains * angles.sin(), gains * angles.cos()
    return [_turn(x, cos, -sin if inverse else sin, spec) for x in rows]


def _waves(device: torch.device, spec: Spec, work: torch.dtype) -> tuple[Tensor, ...]:
    return tuple(
        torch.tensor(each, dtype=work if type(each[0]) is float else torch.int64, device=device)
        for each in spec.waves()
    )


def _turn(x: Tensor, cos: Tensor, sin: Tensor, spec: Spec) -> Tensor:
    parts = []
    for pairing, channel, width, slot in spec.runs(x.shape[-1]):
        part, pairs = x.narrow(-1, channel, width), width // 2
        if pairing != Pairing.COPY:
            dim, shape = (-2, (2, pairs)) if pairing == Pairing.HALF else (-1, (pairs, 2))
            part = part.reshape(*part.shape[:-1], *shape)
            u, v = part.select(dim, 0), part.select(dim, 1)
            c, s = cos.narrow(-1, slot, pairs), sin.narrow(-1, slot, pairs)
            part = torch.stack((u * c - v * s, v * c + u * s), dim).reshape(*u.shape[:-1], width)
        parts.append(part)
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)
