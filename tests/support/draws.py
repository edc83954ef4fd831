"""Draws encodings, tensors of any strides, and positions from a `random.Random`."""

import math

import torch

from tests.support.oracle import DTYPES, Part, Recipe, assert_rounded

WIDTHS = [2, 4, 6, 8, 10, 16, 16, 24, 32, 32, 34, 48, 64, 64, 80, 128]
FAR = [2**20, 2**24 + 1, 2**31 - 80, -(2**31) + 80, 2**33]


def draw_part(rng, kind):
    dim = rng.choice(WIDTHS) - (kind == "sinusoidal" and rng.random() < 0.25)
    options = {}
    if rng.random() < 0.3:
        options["base"] = rng.choice([2.0, 100.0, 5e5])
    if rng.random() < 0.3:
        options["gain"] = rng.choice([0.5, 1.3, -2.0])
    if kind == "sinusoidal":
        options["cos_first"] = rng.random() < 0.3
        if dim >= 4 and rng.random() < 0.3:
            options["shift"] = rng.choice([0, 1, 0.5])
    if rng.random() < 0.2:
        options["frequencies"] = [
            rng.choice([0.0, -0.7, 1e-9, 0.3, 41.5]) for _ in range(-(-dim // 2))
        ]
    return Part(dim, rng.choice(["interleaved", "half"]), options)


def draw_recipe(rng, kinds):
    kind = rng.choice(kinds)
    if kind not in ("sinusoidal", "rotary"):
        return Recipe(kind, rng.choice([*WIDTHS, 1, 7, 33]))
    if rng.random() < 0.2:
        parts = tuple(draw_part(rng, kind) for _ in range(rng.randint(1, 3)))
        axes = tuple(rng.randint(0, 2) for _ in parts)
        return Recipe(kind, sum(part.dim for part in parts), parts, axes)
    part = draw_part(rng, kind)
    width = part.dim
    if kind == "rotary" and rng.random() < 0.35:
        before, after = rng.choice([0, 0, 3, 16]), rng.choice([0, 1, 8, 16, 48])
        width += before + after
        part.options["start"] = rng.choice([before, before - width])
    if kind == "rotary" and rng.random() < 0.15:
        part.options["axes"] = [rng.randint(0, 2) for _ in range(part.dim // 2)]
    return Recipe(kind, width, (part,))


def scatter(rng, values, device):
    """The same values with drawn strides and storage offset, in storage that is otherwise junk."""
    if rng.random() < 0.35 or values.dim() == 0:
        return values.to(device)
    order = list(range(values.dim()))
    if rng.random() < 0.85:
        order[:-1] = rng.sample(order[:-1], len(order) - 1)
    else:
        order = rng.sample(order, len(order))
    strides, extent = [0] * values.dim(), rng.choice([1] * 9 + [2])
    for dim in reversed(order):
        strides[dim] = extent
        extent = extent * max(1, values.shape[dim]) + rng.choice([0, 0, 0, 1, 8])
    offset = rng.choice([0, 0, 1, 8])
    junk = math.nan if values.is_floating_point() else 99
    storage = torch.full((offset + extent,), junk, dtype=values.dtype, device=device)
    return storage.as_strided(values.shape, strides, offset).copy_(values)


def draw_values(rng, shape, dtype, device):
    """Sometimes broadcast along one dim."""
    stored = list(shape)
    if rng.random() < 0.1 and math.prod(shape):
        stored[rng.randrange(len(shape))] = 1
    return scatter(rng, torch.randn(stored).to(dtype), device).expand(shape)


def draw_positions(rng, recipe, tokens, seq, device, per_token):
    """Keyword arguments, and the same positions and offsets as the oracle takes them."""
    rank, batch, learned = len(tokens), int(seq == 0), recipe.kind == "learned"
    spread, arguments = [1] * rank, {}
    spread[seq] = tokens[seq]
    form = rng.choice(["count", "count", "line", "shared", "rows", "tokens"])
    if recipe.kind == "none" or (form == "count" and not recipe.axes):
        positions = torch.arange(tokens[seq])
    else:
        shape = [tokens[seq]]
        if form == "tokens" and per_token:
            shape = spread = list(tokens)
        elif form in ("shared", "rows") and rank > 1:
            spread[batch] = tokens[batch] if form == "rows" else 1
            shape = [spread[dim] for dim in sorted((batch, seq))]
        shape = shape + [recipe.axes] * bool(recipe.axes)
        integers = [torch.int64] * 4 + [torch.int32, torch.int16, torch.uint8]
        dtype = rng.choice(integers + [torch.float64, *DTYPES] * (not learned))
        if dtype.is_floating_point:
            positions = (torch.randn(shape, dtype=torch.float64) * rng.choice([3, 2000])).to(dtype)
        else:
            positions = torch.randint(
                0 if learned or dtype == torch.uint8 else -20, 20, shape, dtype=dtype
            )
        arguments["positions"] = scatter(rng, positions, device)
    positions = positions.double() if positions.is_floating_point() else positions.long()
    positions = positions.reshape(*spread, recipe.axes or 1)

    far = 0 if learned or rng.random() < 0.7 else rng.choice(FAR)
    form = rng.choice(["none", "int", "int", "scalar", "rows"])
    if form == "none":
        return arguments, positions, torch.tensor(0)
    if form == "int":
        arguments["offset"] = far + rng.randint(0, 20)
        return arguments, positions, torch.tensor(arguments["offset"])
    shape = [tokens[batch]] if form == "rows" and rank > 1 else []
    offsets = torch.randint(20, shape) + far
    dtype = torch.int64 if far else rng.choice([torch.int64, torch.int32, torch.int8])
    arguments["offset"] = scatter(rng, offsets.to(dtype), device)
    spread = [offsets.numel() if dim == batch else 1 for dim in range(rank)]
    return arguments, positions, offsets.view(*spread, 1)


def exact(x):
    return x.detach().cpu().double().requires_grad_()


def draw_tokens(rng, rank):
    tokens = [rng.choice([1, 1, 2, 2, 3, 5]) for _ in range(rank)]
    seq = rng.randrange(rank)
    tokens[seq] = rng.choice([1, 2, 3, 7, 19])
    if rng.random() < 0.03:
        tokens[rng.randrange(rank)] = 0
    return tokens, seq


def check_gradient(actual, leaf, output, grad, size):
    (expected,) = torch.autograd.grad(output, leaf, grad.cpu().double(), retain_graph=True)
    assert_rounded(actual, expected, size)
