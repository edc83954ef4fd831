"""`RotaryTable` and `LearnedRotary` against float64, with and without a norm, over random calls."""

from dataclasses import dataclass

import torch

import pe_kernels as pe
from tests.support import draws, norm_cases, outs
from tests.support.norm_cases import grad_of
from tests.support.oracle import ANGLE_ERROR, DTYPES, FLOAT32_ERROR, Recipe, assert_rounded


@dataclass
class Span:
    """The channels that rotate."""

    layout: str
    first: int
    dim: int

    def pairs(self, x):
        x = x[..., self.first : self.first + self.dim]
        return x.chunk(2, -1) if self.layout == "half" else (x[..., 0::2], x[..., 1::2])

    def replace(self, x, u, v):
        joined = torch.stack((u, v), -2 if self.layout == "half" else -1).flatten(-2)
        return torch.cat((x[..., : self.first], joined, x[..., self.first + self.dim :]), -1)

    def sizes(self, x, factor):
        u, v = self.pairs(x.detach().abs())
        return self.replace(x.detach().abs(), (u + v) * factor, (u + v) * factor)


@dataclass
class Table:
    """The law of a `RotaryTable`, as a `Recipe`. `cos` and `sin` broadcast against the input."""

    span: Span
    cos: torch.Tensor
    sin: torch.Tensor

    def entries(self, table):
        table = table.detach().cpu().double()
        if table.shape[-1] != self.span.dim:
            return table, table
        return Span(self.span.layout, 0, self.span.dim).pairs(table)

    def apply(self, x, positions, offsets):
        """A negative offset asks for the transpose."""
        (u, v), (cos_u, cos_v), (sin_u, sin_v) = (
            self.span.pairs(x), self.entries(self.cos), self.entries(self.sin)
        )  # fmt: skip
        if offsets < 0:
            sin_u, sin_v = -sin_v, -sin_u
        largest = torch.stack((cos_u, cos_v, sin_u, sin_v)).abs().amax(0)
        y = self.span.replace(x, u * cos_u - v * sin_u, v * cos_v + u * sin_v)
        return y, self.span.sizes(x, largest)


@dataclass
class Learned:
    """The law of a `LearnedRotary`, as a `Recipe`. `frequencies` is a float64 leaf."""

    span: Span
    frequencies: torch.Tensor
    head_dim: int | None = None
    gain: float = 1.0

    def spread(self, x, values):
        """`(axes, heads, pairs)`, with each axis broadcasting against `x`."""
        values = values[(None,) * (3 - values.dim())]
        shape = [len(values), *[1] * (x.dim() - 1), values.shape[-1]]
        if values.shape[1] > 1:
            shape[1 + self.head_dim] = x.shape[self.head_dim]
            values = values.repeat_interleave(x.shape[self.head_dim] // values.shape[1], 1)
        return values.reshape(shape)

    def error(self, positions):
        """In the oracle's unit of four roundings."""
        rates = self.frequencies.detach().abs().reshape(positions.shape[-1], -1).sum(0)
        growth = max(1.0, float(rates.max())) if positions.is_floating_point() else 1.0
        return abs(self.gain) * (1 + growth * ANGLE_ERROR / (4 * FLOAT32_ERROR))

    def apply(self, x, positions, offsets):
        whole = positions.round().long() + offsets
        # Each part's product with a float32 is exact in float64, or is small.
        parts = (whole >> 20 << 20, whole % 2**20, positions - positions.round())
        rotation = self.gain
        for axis, rates in enumerate(self.spread(x, self.frequencies)):
            for part in parts:
                rotation = rotation * torch.exp(1j * part[..., axis, None].double() * rates)
        y = torch.complex(*self.span.pairs(x)) * rotation
        return self.span.replace(x, y.real, y.imag), self.span.sizes(x, self.error(positions))

    def gradient_size(self, x, grad, positions, offsets):
        """That of the terms of the frequencies' gradient, where `x` is what rotates."""
        terms = sum(self.span.pairs(x.detach().abs())) * sum(self.span.pairs(grad.abs()))
        ones = torch.ones_like(self.frequencies, requires_grad=True)
        reach = (positions.abs() + offsets.abs()).unbind(-1)
        total = sum(
            (terms * each[..., None] * rates).sum()
            for each, rates in zip(reach, self.spread(x, ones), strict=True)
        )
        many = norm_cases.roundings(terms.numel() / ones.numel() * len(reach))
        slack = self.error(positions) + abs(self.gain) * (many + norm_cases.roundings(x.shape[-1]))
        return torch.autograd.grad(total, ones)[0] * slack


def draw_span(rng):
    """With the width of a row, and `start`."""
    dim, layout = rng.choice(draws.WIDTHS), rng.choice(["half", "interleaved"])
    if rng.random() < 0.65:
        return Span(layout, 0, dim), dim, None
    before, after = rng.choice([0, 0, 3, 16]), rng.choice([0, 1, 8, 16, 48])
    width = before + dim + after
    return Span(layout, before, dim), width, rng.choice([before, before - width])


def head_dim(tokens, seq):
    return next(d for d in (1, 2) if d != seq and d != int(seq == 0)) if len(tokens) == 3 else None


def draw_table(rng, shape, device):
    """Its entries are all different, so a pair's two channels differ too."""
    if rng.random() < 0.2:
        z = torch.randn(shape, dtype=rng.choice([torch.complex64, torch.complex128])).to(device)
        return z.real, z.imag
    dtypes = [rng.choice([torch.float32, torch.float32, torch.float64, *DTYPES])] * 2
    if rng.random() < 0.1:
        dtypes[1] = rng.choice(DTYPES)
    return [draws.draw_values(rng, shape, dtype, device) for dtype in dtypes]


def check_table(rng, device):
    torch.manual_seed(rng.randrange(2**31))
    span, width, start = draw_span(rng)
    tokens, seq = draws.draw_tokens(rng, rng.choice([1, 2, 2, 3, 3, 3, 3, 4]))
    batch, form = int(seq == 0), rng.choice(["line", "rows", "rank", "rank"])
    varies = {seq, *[batch] * (form == "rows" and len(tokens) > 2 and rng.random() < 0.7)}
    if form == "rank":
        varies = {dim for dim in range(len(tokens)) if rng.random() < 0.6}
    spread = [size if dim in varies else 1 for dim, size in enumerate(tokens)]
    shape = spread
    if form != "rank":
        dims = sorted((batch, seq)) if form == "rows" and len(tokens) > 2 else [seq]
        shape = [spread[dim] for dim in dims]
    entries = rng.choice([span.dim, span.dim // 2])
    cos, sin = draw_table(rng, [*shape, entries], device)
    is_ambiguous = start is not None and start >= 0 and entries != span.dim  # without a dim
    is_all = span.first + span.dim == width and rng.random() < 0.7 and not is_ambiguous
    table = pe.RotaryTable(
        cos, sin, layout=span.layout, dim=None if is_all else span.dim, start=start
    )
    law = Table(span, cos.reshape(*spread, entries), sin.reshape(*spread, entries))

    has_seq = form != "rank" or rng.random() < 0.5
    kept = varies | ({seq, batch} if has_seq else set())
    other = [n if dim in kept else rng.choice([1, 2, 9]) for dim, n in enumerate(tokens)]
    shapes = [[*tokens, width], [*other, width]][: rng.choice([1, 2, 2])]
    place = {"seq_dim": seq if has_seq else None}
    heads = head_dim(tokens, seq) if has_seq else None
    check_call(rng, device, table, law, shapes, heads, place, torch.tensor(0), torch.tensor(1))


def check_learned(rng, device):
    torch.manual_seed(rng.randrange(2**31))
    span, width, start = draw_span(rng)
    tokens, seq = draws.draw_tokens(rng, rng.choice([1, 2, 2, 3, 3, 3, 3, 4]))
    axes = rng.choice([None, None, None, 1, 2, 3, 6])
    recipe = Recipe("rotary", width, axial=axes and (axes - 1,))
    heads = dim = head_dim(tokens, seq)
    is_packed = len(tokens) == 2 and seq == 0 and rng.random() < 0.7
    if is_packed:
        dim = 1
    own = rng.choice([1, 2, 3]) if dim is not None else 1
    other = [n if d in (seq, int(seq == 0)) else rng.choice([1, 2]) for d, n in enumerate(tokens)]
    if dim is not None:
        tokens[dim], other[dim] = own * tokens[dim], own * rng.choice([1, 2, 4])
    shared = [tokens[0], 1] if is_packed else tokens
    place, positions, offsets = draws.draw_positions(rng, recipe, shared, seq, device, False)

    shape = [axes, own] if axes else [own] if own > 1 or rng.random() < 0.3 else []
    values = torch.randn(*shape, span.dim // 2) * 10 ** rng.choice([-4, -1, 0, 0, 1])
    gain, freeze = rng.choice([1.0, 1.0, 0.5, -2.0]), rng.random() < 0.2
    rope = pe.LearnedRotary(values, layout=span.layout, start=start, gain=gain, freeze=freeze)
    rope.frequencies.data = draws.scatter(rng, values, device)
    shapes = [[*tokens, width], [*other, width]][: rng.choice([1, 2, 2])]
    if start is not None and start >= 0 and rng.random() < 0.3:
        shapes[-1][-1] += 8
    law = Learned(span, draws.exact(values), dim, gain)
    check_call(rng, device, rope, law, shapes, heads, place | {"seq_dim": seq}, positions, offsets)


def check_one(law, x, weight, bias, y, grad, x_grad, is_trained):
    """Of q or k, normed or not. Returns its part of the frequencies' gradient, and the size
    of that part's terms."""
    recipe, place = law.recipe, (law.positions, law.offsets)
    rotating, error = (leaf := draws.exact(x)), 0
    if law.norm:
        law.check(x, weight, y, grad, x_grad, grad_of(weight), bias, grad_of(bias))
        exact = [None if each is None else draws.exact(each) for each in (weight, bias)]
        rotating, error = law.before_rotation(leaf, *exact)
    expected, size = recipe.apply(rotating, *place)
    if not law.norm:
        assert_rounded(y, expected, size)
    if grad is None:
        return 0, 0
    grad = grad.cpu().double()
    if x_grad is not None and not law.norm:
        draws.check_gradient(x_grad, leaf, expected, grad, recipe.apply(grad, *place)[1])
    if not is_trained:
        return 0, 0
    (part,) = torch.autograd.grad(expected, recipe.frequencies, grad)
    return part, recipe.gradient_size(rotating.abs() + error, grad, *place)


def check_call(rng, device, encoding, recipe, shapes, heads, place, positions, offsets):
    """On inputs of these shapes, with a drawn dtype and norm. `heads` is their dim, for a norm."""
    dtype, has_norm = rng.choice(DTYPES), rng.random() < 0.5
    inputs = [draws.draw_values(rng, shape, dtype, device) for shape in shapes]
    weights, biases, options = [None] * len(inputs), [None] * len(inputs), {}
    if has_norm:
        weights = [norm_cases.draw_weight(rng, shape, heads, dtype, device) for shape in shapes]
        options = {"across_heads": heads is not None and rng.random() < 0.35}
        options["norm"] = rng.choice(["rms", "rms", "layer"])
        biases = norm_cases.draw_biases(rng, shapes, heads, dtype, device)
    for each in inputs + weights + biases:
        if each is not None:
            each.requires_grad_(rng.random() < 0.8)

    def call(q, k=None, out=None):
        if has_norm:
            named = options | place | norm_cases.named_biases(biases)
            return pe.norm_rotate(q, k, encoding, *weights, out=out, **named)
        return encoding(q, k, out=out, **place)

    outputs = [call(*inputs)] if len(inputs) == 1 else call(*inputs)
    used = [y for y in outputs if y.requires_grad and rng.random() < 0.9]
    grads = {id(y): draws.draw_values(rng, y.shape, dtype, device) for y in used}
    if used:
        torch.autograd.backward(used, list(grads.values()))
    law = norm_cases.Law(recipe, positions, offsets, heads, **{"norm": None} | options)
    is_trained = isinstance(recipe, Learned) and not encoding.freeze
    total = size = 0
    for x, weight, bias, y in zip(inputs, weights, biases, outputs, strict=True):
        grad = grads.get(id(y))
        assert y.dtype == dtype and (x.grad is not None) == (x.requires_grad and grad is not None)
        part, part_size = check_one(law, x, weight, bias, y, grad, x.grad, is_trained)
        total, size = total + part, size + part_size
    if is_trained and used:
        assert_rounded(encoding.frequencies.grad, total, size)
    if rng.random() < 0.4:
        outs.check_drawn(rng, call, inputs, outputs)
