"""Expected values, from formulas alone: mpmath for angles and float64 for the rest.

Nothing here calls pe_kernels, except `build`, which makes the encoding that a recipe describes.
"""

import functools
import math
from dataclasses import dataclass, field

import mpmath
import torch

import pe_kernels as pe

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ANGLE_ERROR = 1e-6  # the contract's
FLOAT32_ERROR = 2.0**-24


@functools.lru_cache(maxsize=1 << 16)
def sin_cos(position, offset, frequency):
    with mpmath.workprec(200):
        angle = (mpmath.mpf(position) + offset) * mpmath.mpf(frequency)
        cos, sin = mpmath.cos_sin(angle)
        return float(sin), float(cos)


def waves(positions, offsets, frequencies):
    """Sines and cosines, `(..., len(frequencies))`, of `(positions + offsets) * frequencies`."""
    frequencies = torch.tensor(frequencies, dtype=torch.float64)
    positions, offsets, frequencies = torch.broadcast_tensors(positions, offsets, frequencies)
    angles = (positions.double() + offsets) * frequencies
    if angles.numel() == 0 or angles.abs().max() < 2**20:  # float64 is then within 3e-10
        return angles.sin(), angles.cos()
    columns = (each.flatten().tolist() for each in (positions, offsets, frequencies))
    values = torch.tensor(list(map(sin_cos, *columns)), dtype=torch.float64)
    return values[:, 0].view(angles.shape), values[:, 1].view(angles.shape)


@dataclass
class Part:
    dim: int
    layout: str = "interleaved"
    options: dict = field(default_factory=dict)

    def frequencies(self):
        base, shift = self.options.get("base", 10000.0), self.options.get("shift")
        if "frequencies" in self.options:
            return list(self.options["frequencies"])
        if shift is not None:
            return [base ** (-i / (self.dim // 2 - shift)) for i in range(self.dim // 2)]
        return [base ** (-2 * i / self.dim) for i in range((self.dim + 1) // 2)]


@dataclass
class Recipe:
    kind: str  # "none", "sinusoidal", "rotary", "learned" or "normalized"
    width: int
    parts: tuple = ()
    axial: tuple | None = None  # the axis of each part
    length: int = 40  # of "learned" and "normalized"

    @property
    def axes(self):
        named = self.axial or (self.parts[0].options.get("axes") if self.parts else None)
        return max(named) + 1 if named else None

    def build(self, device="cpu", dtype=None):
        if self.kind == "learned":
            return pe.Learned(self.length, self.width, device=device, dtype=dtype)
        if self.kind in ("none", "normalized"):
            return pe.Normalized(self.length) if self.kind == "normalized" else None
        kind = pe.Rotary if self.kind == "rotary" else pe.Sinusoidal
        parts = [kind(part.dim, layout=part.layout, **part.options) for part in self.parts]
        return pe.Axial(*parts, axes=self.axial) if self.axial else parts[0]

    def apply(self, x, positions, offsets, table=None):
        """The encoding of float64 `x`, with the size of the terms that make each element.

        `positions` and `offsets` broadcast against `(*x.shape[:-1], axes)`.
        """
        if self.kind == "none":
            return x, x.detach().abs()
        if self.kind in ("learned", "normalized"):
            where = positions + offsets if table is not None else positions.double() + offsets
            term = where / self.length if table is None else table[where.squeeze(-1)]
            size = (positions.abs() + offsets.abs()) / self.length if table is None else term.abs()
            return x + term, (x.abs() + size).detach()
        channel = self.parts[0].options.get("start", 0) % self.width
        y, size = x.clone(), x.detach().abs()
        for n, part in enumerate(self.parts):
            frequencies = part.frequencies()
            axes = part.options.get("axes") or [self.axial[n] if self.axial else 0] * len(
                frequencies
            )
            sin, cos = waves(positions[..., list(axes)], offsets, frequencies)
            gain = part.options.get("gain", 1.0)
            error = abs(gain) * ANGLE_ERROR / (4 * FLOAT32_ERROR)
            if positions.is_floating_point():
                error *= max([1.0, *map(abs, frequencies)])
            place = _add if self.kind == "sinusoidal" else _rotate
            span = slice(channel, channel + part.dim)
            y[..., span], extra = place(x[..., span], gain * sin, gain * cos, part)
            size[..., span] += extra * (error + abs(gain))
            channel += part.dim
        return y, size


def _add(x, sin, cos, part):
    sines, cosines = list(sin.unbind(-1)), list(cos.unbind(-1))[: part.dim // 2]
    first, second = (cosines, sines) if part.options.get("cos_first") else (sines, cosines)
    if part.layout == "half":
        columns = first + second
    else:
        columns = [each[i] for i in range(len(sines)) for each in (first, second) if i < len(each)]
    columns += [sin.new_zeros(sin.shape[:-1])] * (part.dim - len(columns))
    return x + torch.stack(columns, -1), 1.0


def _rotate(x, sin, cos, part):
    half = part.dim // 2
    first, second = (
        (slice(0, half), slice(half, None))
        if part.layout == "half"
        else (slice(0, None, 2), slice(1, None, 2))
    )
    turned = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin)
    y, size = torch.empty_like(x), torch.empty_like(x)
    y[..., first], y[..., second] = turned.real, turned.imag
    size[..., first] = size[..., second] = (x[..., first].abs() + x[..., second].abs()).detach()
    return y, size


def assert_rounded(actual, expected, size):
    """`actual` is `expected`, after a few float32 steps on terms of `size` and one rounding."""
    assert actual.shape == expected.shape
    info, expected = torch.finfo(actual.dtype), expected.detach()
    slack = 4 * FLOAT32_ERROR * size
    exponent = (expected.abs() + slack).clamp(min=info.tiny).log2().floor()
    allowed = slack + 2.0**exponent * info.eps / 2
    error = (actual.detach().cpu().double() - expected).abs()
    overflows = (expected.abs() + allowed > info.max) & (actual.cpu() == expected * math.inf)
    wrong = ~((error <= allowed) | overflows)
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} wrong, first at {wrong.nonzero()[0].tolist()}: "
        f"got {actual.detach().cpu()[wrong][0].item()}, expected {expected[wrong][0].item()}"
    )


def assert_same_bits(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    words = {2: torch.int16, 4: torch.int32, 8: torch.int64}[a.element_size()]
    assert torch.equal(a.detach().view(words), b.detach().view(words))


def counting(length, offset=0):
    """Positions and offsets for `Recipe.apply`, along the last dim before the channels."""
    return torch.arange(length)[:, None], torch.tensor(offset)
