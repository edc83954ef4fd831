"""Each encoding beside the few lines of ordinary torch that it replaces, with float64 angles."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

import pe_kernels as pe

WIDTH = 8
NAMES = (
    "sinusoidal",
    "rotary_half",
    "rotary_partial",
    "axial_sinusoidal",
    "axial_rotary",
    "learned",
    "normalized",
)


def _angles(positions, dim):
    exponents = torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device) / dim
    return positions.double().unsqueeze(-1) * 10000.0**-exponents


def sinusoid(positions, dim):
    angles = _angles(positions, dim)
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)


def rotate_half(x, positions):
    angles = _angles(positions, x.shape[-1])
    (u, v), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat((u * cos - v * sin, v * cos + u * sin), -1)


def _rotate_middle(x, positions):
    turned = rotate_half(x[..., [2, 4, 3, 5]], positions)[..., [0, 2, 1, 3]]
    return torch.cat((x[..., :2], turned, x[..., 6:]), -1)


def _add_by_axis(x, positions):
    return x + torch.cat([sinusoid(axis, 4) for axis in positions.unbind(-1)], -1)


def _rotate_by_axis(x, positions):
    return torch.cat(list(map(rotate_half, x.chunk(2, -1), positions.unbind(-1))), -1)


class Recipe(NamedTuple):
    encoding: torch.nn.Module
    formula: Callable  # of float64 rows (..., S, WIDTH) and positions
    axes: tuple[int, ...] = ()  # the last dims of its positions

    def plain(self, x, positions):
        return self.formula(x.double(), positions).to(x.dtype)

    def ours(self, x, positions):
        return self.encoding(x, positions=positions, seq_dim=-2)

    def positions(self, *shape, device="cpu"):
        """Random ones, as large as the encoding is meant for."""
        limit = 16 if isinstance(self.encoding, (pe.Learned, pe.Normalized)) else 2**24
        return torch.randint(limit, (*shape, *self.axes), device=device)


def make(name, device="cpu"):
    half, learned = pe.Rotary(4, layout="half"), pe.Learned(16, WIDTH, device=device)
    return {
        "sinusoidal": Recipe(pe.Sinusoidal(WIDTH), lambda x, p: x + sinusoid(p, WIDTH)),
        "rotary_half": Recipe(pe.Rotary(WIDTH, layout="half"), rotate_half),
        "rotary_partial": Recipe(pe.Rotary(4, layout="interleaved", start=2), _rotate_middle),
        "axial_sinusoidal": Recipe(
            pe.Axial(pe.Sinusoidal(4), pe.Sinusoidal(4)), _add_by_axis, (2,)
        ),
        "axial_rotary": Recipe(pe.Axial(half, half), _rotate_by_axis, (2,)),
        "learned": Recipe(learned, lambda x, p: x + functional.embedding(p, learned.weight)),
        "normalized": Recipe(pe.Normalized(16), lambda x, p: x + p.double().unsqueeze(-1) / 16),
    }[name]
