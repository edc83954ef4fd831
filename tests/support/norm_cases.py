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

    def mean(self, x):
        return x.mean((self.heads, -1) if self.across_heads else -1, keepdim=True)

    def factor(self, x, weight):
        if weight is None:
            return torch.ones((), dtype=torch.float64)
        shape = [1] * (x.dim() - 1) + [x.shape[-1]]
        if weight.shape != x.shape[-1:]:
            shape[self.heads] = x.shape[self.heads]
        return self.weight_offset + weight.reshape(shape)

    def check(self, x, weight, y, grad=None, x_grad=None, weight_grad=None):
        """`y` is right for `x`, and so are the gradients that are given."""
        x, weight = draws.exact(x), None if weight is None else draws.exact(weight)
        factor, r = self.factor(x, weight), (self.mean(x * x) + self.eps).rsqrt()
        normed = x * r
        scaled = normed * factor
        expected, size = self.recipe.apply(scaled, self.positions, self.offsets)
        slack = roundings(x.shape[-1] * (x.shape[self.heads] if self.across_heads else 1))
        assert_rounded(y, expected, size + (1 + slack) * self.magnitude(scaled))
        if grad is None:
            return
        grad = grad.detach().cpu().double()
        turned_size = self.recipe.apply(grad, self.positions, self.offsets)[1]
        turned_size = turned_size + (1 + slack) * self.magnitude(grad)
        if x_grad is not None:
            size = turned_size * factor.abs()
            size = r * (size + 3 * normed.abs() * self.mean(size * normed.abs()))
            draws.check_gradient(x_grad, x, expected, grad, size.detach())
        if weight_grad is not None:
            many = roundings(x.numel() / max(1, weight.numel()))
            size = (turned_size + many * self.magnitude(grad)) * normed.abs()
            size = size.sum_to_size(factor.shape).reshape(weight.shape)
            draws.check_gradient(weight_grad, weight, expected, grad, size.detach())

    def magnitude(self, x):
        """A bound on each element of `x` once it is turned, either way."""
        x = x.detach()
        turned = [
            self.recipe.apply(x, sign * self.positions, sign * self.offsets) for sign in (1, -1)
        ]
        return x.abs() + turned[0][0].abs() + turned[1][0].abs()


def draw_weight(rng, shape, heads, dtype, device):
    width, form = shape[-1], rng.choice(["none", "shared", "shared", "shared", "rows", "flat"])
    if form == "none":
        return None
    size = [width]
    if form != "shared" and heads is not None:
        size = [shape[heads], width] if form == "rows" else [shape[heads] * width]
    return draws.draw_values(rng, size, rng.choice([dtype, torch.float32, *DTYPES]), device)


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
    arguments, positions, offsets = draws.draw_positions(rng, recipe, tokens, seq, device, False)
    options = {
        "across_heads": heads is not None and rng.random() < 0.35,
        "eps": rng.choice([1e-6, 1e-6, 0.3]),
        "weight_offset": rng.choice([0.0, 0.0, 1.0]),
    }
    leaves = [x.requires_grad_() for x in inputs + weights if x is not None and rng.random() < 0.8]

    options_and_place = options | arguments | {"seq_dim": rng.choice([seq, seq - len(tokens) - 1])}

    def call(q, k=None, out=None):
        return pe.norm_rotate(q, k, recipe.build(), *weights, out=out, **options_and_place)

    outputs = [call(*inputs)] if len(inputs) == 1 else call(*inputs)
    used = [y for y in outputs if y.requires_grad and rng.random() < 0.9]
    grads = {id(y): draws.draw_values(rng, y.shape, dtype, device) for y in used}
    if used:
        torch.autograd.backward(used, list(grads.values()), inputs=leaves)
    law = Law(recipe, positions, offsets, heads, **options)
    for x, weight, y in zip(inputs, weights, outputs, strict=True):
        own = [each for each in (x, weight) if each is not None]
        assert y.dtype == dtype and y.requires_grad == any(each.requires_grad for each in own)
        assert all(
            (each.grad is not None) == (each.requires_grad and id(y) in grads) for each in own
        )
        law.check(x, weight, y, grads.get(id(y)), x.grad, None if weight is None else weight.grad)
    if rng.random() < 0.5:
        outs.check_drawn(rng, call, inputs, outputs)
