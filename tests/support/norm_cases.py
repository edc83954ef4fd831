"""`norm_rotate` against float64: the law, its error bounds, and random calls.

Expected values are the law's formula and autograd's gradients of it. A float32 sum of n terms may
be off by a rounding for each, so bounds are sums of absolute values times `roundings(n)`.
"""

import math
from dataclasses import dataclass

import torch

import pe_kernels as pe
from tests.support import draws, outs
from tests.support.oracle import DTYPES, Recipe, assert_rounded


def roundings(terms):
    """In the oracle's unit of four roundings. Errors of random sign grow as the root."""
    return 1 + math.sqrt(terms) / 4


@dataclass
class Law:
    recipe: Recipe
    positions: torch.Tensor  # with offsets, as `Recipe.apply` takes them
    offsets: torch.Tensor
    heads: int | None = None  # the dim
    across_heads: bool = False
    eps: float = 1e-6
    weight_offset: float = 0.0
    norm: str = "rms"

    def mean(self, x):
        return x.mean((self.heads, -1) if self.across_heads else -1, keepdim=True)

    def spread(self, x, parameter):
        shape = [1] * (x.dim() - 1) + [x.shape[-1]]
        if parameter.shape != x.shape[-1:]:
            shape[self.heads] = x.shape[self.heads]
        return parameter.reshape(shape)

    def factor(self, x, weight):
        if weight is None:
            return torch.ones((), dtype=torch.float64)
        return self.weight_offset + self.spread(x, weight)

    def normed(self, x):
        """With its inverse RMS, and what the subtraction of a mean may add to its error."""
        centered = x - self.mean(x) if self.norm == "layer" else x
        r = (self.mean(centered * centered) + self.eps).rsqrt()
        normed = centered * r
        if self.norm != "layer" or x.numel() == 0:
            return normed, r, torch.zeros_like(x)
        # It grows with the spread of a row, and not with its mean.
        largest = normed.detach().abs().amax((self.heads, -1) if self.across_heads else -1, True)
        return normed, r, largest * (1 + self.slack(x)) * (1 + normed.detach().abs())

    def slack(self, x):
        return roundings(x.shape[-1] * (x.shape[self.heads] if self.across_heads else 1))

    def before_rotation(self, x, weight, bias):
        """With what a mean and a bias may add to its error."""
        normed, _, error = self.normed(x)
        factor, shift = self.factor(x, weight), 0 * normed if bias is None else self.spread(x, bias)
        cancelled = 0 if bias is None else (1 + self.slack(x)) * (normed * factor).abs()
        return normed * factor + shift, (error * factor.abs() + cancelled).detach()

    def check(
        self, x, weight, y, grad=None, x_grad=None, weight_grad=None, bias=None, bias_grad=None
    ):
        """`y` is right for `x`, and so are the gradients that are given."""
        x, weight, bias = (
            None if each is None else draws.exact(each) for each in (x, weight, bias)
        )
        factor, slack, (normed, r, error) = self.factor(x, weight), self.slack(x), self.normed(x)
        scaled, scaled_error = self.before_rotation(x, weight, bias)
        expected, size = self.recipe.apply(scaled, self.positions, self.offsets)
        size = size + self.recipe.apply(scaled_error, self.positions, self.offsets)[1]
        assert_rounded(y, expected, size + (1 + slack) * self.magnitude(scaled, expected))
        if grad is None:
            return
        grad = grad.detach().cpu().double()
        turned, turned_size = self.recipe.apply(grad, self.positions, self.offsets)
        magnitude = self.magnitude(grad, turned)
        turned_size = turned_size + (1 + slack) * magnitude
        if x_grad is not None:
            size, reach = turned_size * factor.abs(), normed.abs() + error
            size = r * (
                size
                + 3 * reach * self.mean(size * reach)
                + (self.norm == "layer") * self.mean(size)
            )
            draws.check_gradient(x_grad, x, expected, grad, size.detach())
        for parameter, found, terms in (
            (weight, weight_grad, normed.abs() + error),
            (bias, bias_grad, 1),
        ):
            if found is not None:
                many = roundings(x.numel() / max(1, parameter.numel()))
                size = (turned_size + many * magnitude) * terms
                size = size.sum_to_size(self.spread(x, parameter).shape).reshape(parameter.shape)
                draws.check_gradient(found, parameter, expected, grad, size.detach())

    def magnitude(self, x, turned):
        """A bound on each element of `x` once it is turned, either way."""
        back = self.recipe.apply(x.detach(), -self.positions, -self.offsets)[0]
        return (x.abs() + turned.abs() + back.abs()).detach()


def draw_weight(rng, shape, heads, dtype, device):
    width, form = shape[-1], rng.choice(["none", "shared", "shared", "shared", "rows", "flat"])
    if form == "none":
        return None
    size = [width]
    if form != "shared" and heads is not None:
        size = [shape[heads], width] if form == "rows" else [shape[heads] * width]
    return draws.draw_values(rng, size, rng.choice([dtype, torch.float32, *DTYPES]), device)


def draw_biases(rng, shapes, heads, dtype, device):
    """For q and any k."""
    has_some = rng.random() < 0.35
    return [draw_weight(rng, shape, heads, dtype, device) if has_some else None for shape in shapes]


def named_biases(biases):
    return dict(zip(("q_bias", "k_bias"), biases, strict=False))


def grad_of(x):
    return None if x is None else x.grad


def check(rng, device):
    torch.manual_seed(rng.randrange(2**31))
    recipe = draws.draw_recipe(rng, ["rotary"] * 5 + ["none"])
    dtype = rng.choice(DTYPES)
    tokens, seq = draws.draw_tokens(rng, rng.choice([1, 2, 3, 3, 3, 3, 3, 4]))
    shapes = [[*tokens, recipe.width]]
    if rng.random() < 0.6:
        kept = (seq, int(seq == 0), len(tokens))
        shapes.append([n if d in kept else rng.choice([1, 2, 9]) for d, n in enumerate(shapes[0])])
    heads = next(d for d in (1, 2) if d != seq and d != int(seq == 0)) if len(tokens) == 3 else None
    inputs = [draws.draw_values(rng, shape, dtype, device) for shape in shapes]
    weights = [draw_weight(rng, shape, heads, dtype, device) for shape in shapes]
    biases = draw_biases(rng, shapes, heads, dtype, device)
    arguments, positions, offsets = draws.draw_positions(rng, recipe, tokens, seq, device, False)
    options = {
        "across_heads": heads is not None and rng.random() < 0.35,
        "eps": rng.choice([1e-6, 1e-6, 0.3]),
        "weight_offset": rng.choice([0.0, 0.0, 1.0]),
        "norm": rng.choice(["rms", "rms", "layer"]),
    }
    leaves = [
        x.requires_grad_()
        for x in inputs + weights + biases
        if x is not None and rng.random() < 0.8
    ]

    options_and_place = options | arguments | {"seq_dim": rng.choice([seq, seq - len(tokens) - 1])}

    options_and_place |= named_biases(biases)

    def call(q, k=None, out=None):
        return pe.norm_rotate(q, k, recipe.build(), *weights, out=out, **options_and_place)

    outputs = [call(*inputs)] if len(inputs) == 1 else call(*inputs)
    used = [y for y in outputs if y.requires_grad and rng.random() < 0.9]
    grads = {id(y): draws.draw_values(rng, y.shape, dtype, device) for y in used}
    if used:
        torch.autograd.backward(used, list(grads.values()), inputs=leaves)
    law = Law(recipe, positions, offsets, heads, **options)
    for x, weight, bias, y in zip(inputs, weights, biases, outputs, strict=True):
        own = [each for each in (x, weight, bias) if each is not None]
        assert y.dtype == dtype and y.requires_grad == any(each.requires_grad for each in own)
        assert all(
            (each.grad is not None) == (each.requires_grad and id(y) in grads) for each in own
        )
        law.check(x, weight, y, grads.get(id(y)), x.grad, grad_of(weight), bias, grad_of(bias))
    if rng.random() < 0.5:
        outs.check_drawn(rng, call, inputs, outputs)
