"""`embed_sum` against float64, over random calls."""

import torch
from torch import nn
from torch.nn import functional

import pe_kernels as pe
from tests.support import backends, cases, draws, masks
from tests.support.norm_cases import roundings
from tests.support.oracle import DTYPES, assert_rounded


class Call:
    """Draws the tensors of a call. Each leaf has a float64 twin, from which the law is computed."""

    def __init__(self, rng, device, tokens, width):
        self.rng, self.device, self.tokens, self.width = rng, device, tokens, width
        self.dtypes = [rng.choice(DTYPES)] * 6 + DTYPES
        self.twins, self.tables = {}, []

    def leaf(self, shape):
        x = draws.draw_values(self.rng, shape, self.rng.choice(self.dtypes), self.device)
        return self.twinned(nn.Parameter(x, self.rng.random() < 0.85))

    def twinned(self, x):
        self.twins[x] = draws.exact(x)
        return x

    def term(self, is_whole):
        """As the call takes it, and its rows in float64."""
        rng, shape = self.rng, list(self.tokens)
        if not is_whole:
            shape = [rng.choice([1, n, n]) for n in shape][rng.choice([0, 0, 1, len(shape)]) :]
        if rng.random() < 0.25:
            x = self.leaf([*shape, self.width])
            return x, self.twins[x]
        if not self.tables or rng.random() < 0.7:
            self.tables.append(self.leaf([rng.choice([1, 2, 11]), self.width]))
        table = weight = rng.choice(self.tables)
        ids, padding = torch.randint(len(weight), shape), None
        if rng.random() < 0.5:
            padding = rng.choice([None, 0, len(weight) - 1])
            # On the mock, torch cannot add up a table's sparse gradients.
            sparse = rng.random() < 0.2 and not (backends.MOCK and weight.is_cuda)
            table = nn.Embedding(*weight.shape, padding, sparse=sparse, device="meta")
            table.weight = weight
        given = draws.scatter(rng, ids.to(rng.choice([torch.int64, torch.int32])), self.device)
        return (table, given), functional.embedding(ids, self.twins[weight], padding)

    def norm(self):
        kind, eps = self.rng.choice([nn.LayerNorm, nn.RMSNorm]), self.rng.choice([1e-5, 0.3])
        norm = kind(self.width, eps, elementwise_affine=self.rng.random() < 0.85)
        for name, _ in list(norm.named_parameters()):
            is_absent = name == "bias" and self.rng.random() < 0.2
            setattr(norm, name, None if is_absent else self.leaf([self.width]))
        return norm


def normed(norm, twins, x, size):
    """With the size of its error, and a function from that of its gradient to that of x's."""
    centered = x - x.mean(-1, keepdim=True) if isinstance(norm, nn.LayerNorm) else x
    factor = (centered.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    unit = centered * factor
    weight, bias = twins.get(norm.weight, torch.ones(())), twins.get(getattr(norm, "bias", None), 0)
    # An error of the sum reaches every channel, through the mean and the factor.
    slack = (size.amax(-1, keepdim=True) * factor + roundings(x.shape[-1])) * (1 + unit.abs())
    y = unit * weight + bias

    def of_gradient(grad):
        largest = (grad * weight.abs()).amax(-1, keepdim=True)
        return (2 * largest * factor * slack * (1 + unit.abs())).detach()

    return y, (slack * weight.abs() + y.abs()).detach(), slack.detach(), of_gradient


def check(rng, device):
    torch.manual_seed(rng.randrange(2**31))
    recipe = draws.draw_recipe(rng, ["none"] * 5 + ["sinusoidal"] * 3 + ["learned", "normalized"])
    tokens, seq = draws.draw_tokens(rng, rng.choice([1, 2, 2, 2, 3, 4]))
    call, count = Call(rng, device, tokens, recipe.width), rng.choice([1, 2, 3, 3, 5])
    whole, scale = rng.randrange(count), rng.choice([1.0, 1.0, 22.627, -0.3])
    terms, rows = zip(*(call.term(n == whole) for n in range(count)), strict=True)
    options, positions, offsets = draws.draw_positions(rng, recipe, tokens, seq, device, True)
    encoding = recipe.build(device, rng.choice(call.dtypes))
    table = call.twins[call.twinned(encoding.weight)] if recipe.kind == "learned" else None
    # Beside a ramp in the millions, a float32 sum keeps nothing of the terms for a norm to find.
    can_norm = recipe.kind != "normalized" or (offsets.abs() < 2**19).all()
    norm = call.norm() if can_norm and rng.random() < 0.7 else None
    dropout = cases.draw_dropout(rng)
    dtype, seed = rng.choice([None, None, *DTYPES]), masks.next_seed(device)
    y = pe.embed_sum(
        *terms,
        encoding=encoding,
        norm=norm,
        dropout=dropout,
        scale=scale,
        dtype=dtype,
        seq_dim=rng.choice([seq, seq - len(tokens)]),
        **({} if encoding is None else options),
    )
    assert y.is_contiguous() and y.dtype == (dtype or y.dtype)

    parts = [rows[0] * scale, *rows[1:]]
    total, size = recipe.apply(sum(parts), positions, offsets, table)
    size = size + sum(each.detach().abs() for each in parts) * count / 2
    mask, grad = (
        masks.factors(seed, y.shape, dropout),
        draws.draw_values(rng, y.shape, y.dtype, device),
    )
    expected, grad_size = total, cases.with_mask(draws.exact(grad).detach().abs(), mask)
    sum_size = grad_size
    if norm is not None:
        expected, size, slack, of_gradient = normed(norm, call.twins, total, size)
        sum_size, grad_size = of_gradient(grad_size), grad_size * slack
    expected = expected * mask
    assert_rounded(y, expected, cases.with_mask(size, mask))

    leaves = [x for x in call.twins if x.requires_grad]
    found = torch.autograd.grad(y, leaves, grad, allow_unused=True) if y.requires_grad else ()
    summed = count * total[..., :1].numel()
    # A broadcast gradient adds one value again and again, so its roundings need not cancel.
    additions = 1 + summed / 4 if 0 in grad.stride()[:-1] else roundings(summed)
    for leaf, actual in zip(leaves, found, strict=False):
        twin, is_of_norm = call.twins[leaf], norm is not None and leaf in set(norm.parameters())
        if is_of_norm:
            size = grad_size.sum_to_size(leaf.shape)
        else:
            reached = sum(rows, total.new_zeros(total.shape)) if twin is not table else total
            (size,) = torch.autograd.grad(reached, twin, sum_size, True, allow_unused=True)
        if size is None:  # no term took that table
            assert actual is None
            continue
        size = size * max(abs(scale), 1) * additions
        draws.check_gradient(actual.to_dense(), twin, expected, grad, size)
