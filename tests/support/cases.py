"""Random calls over shapes, strides, dtypes, options and positions, checked against the oracle.

A case is drawn from a `random.Random`, so its seed repeats it.
"""

import functools

import torch

import pe_kernels as pe
from tests.support import masks, outs
from tests.support.draws import (
    check_gradient,
    draw_positions,
    draw_recipe,
    draw_tokens,
    draw_values,
    exact,
    scatter,
)
from tests.support.oracle import DTYPES, assert_rounded


def sum_size(index, size, rows):
    """The size of a row's float32 sum: each of its additions may round."""
    index, size = index.reshape(-1), size.reshape(index.numel(), size.shape[-1])
    total = size.new_zeros(rows, size.shape[1]).index_add(0, index, size)
    return total * (1 + torch.bincount(index, minlength=rows)[:, None] / 4)


def draw_dropout(rng):
    return rng.choice([0.0] * 6 + [0.1, 0.5, 0.9, 1.0])


def with_mask(size, mask):
    """Two more float32 roundings: of the factor, and of the product."""
    return size * mask * 1.5 if (mask != 1).any() else size


def check_table_gradient(actual, table, output, grad, rows, mask):
    size = with_mask(grad.cpu().double().abs(), mask)
    size = sum_size(rows.expand(*grad.shape[:-1], 1), size, len(table))
    check_gradient(actual, table, output, grad, size)


def check_direct(rng, device):
    recipe = draw_recipe(rng, ["sinusoidal"] * 3 + ["rotary"] * 5 + ["learned", "normalized"])
    dtype, rotary = rng.choice(DTYPES), recipe.kind == "rotary"
    tokens, seq = draw_tokens(rng, rng.choice([1, 2, 2, 3, 3, 3, 4]))
    shapes = [[*tokens, recipe.width]]
    if rotary and rng.random() < 0.6:
        kept = (seq, int(seq == 0), len(tokens))
        shapes.append([n if d in kept else rng.choice([1, 2, 9]) for d, n in enumerate(shapes[0])])
    inputs = [draw_values(rng, shape, dtype, device).requires_grad_() for shape in shapes]
    arguments, positions, offsets = draw_positions(rng, recipe, tokens, seq, device, False)
    scale = 1.0 if rotary else rng.choice([1.0, 22.627, -0.3])
    dropout = 0.0 if rotary else draw_dropout(rng)
    if not rotary:
        arguments |= {"scale": scale, "dropout": dropout}
    encoding = recipe.build(device, rng.choice([dtype, dtype, *DTYPES]))
    tables = list(encoding.parameters())
    table = exact(tables[0]) if tables else None

    seed = masks.next_seed(device)
    call = functools.partial(
        encoding, seq_dim=rng.choice([seq, seq - len(tokens) - 1]), **arguments
    )
    outputs = call(*inputs)
    outputs = outputs if len(inputs) == 2 else [outputs]
    grads = [draw_values(rng, shape, dtype, device) for shape in shapes]
    results = torch.autograd.grad(outputs, inputs + tables, grads)
    for x, y, grad, result in zip(inputs, outputs, grads, results, strict=False):
        assert y.dtype == dtype
        leaf = exact(x)
        expected, size = recipe.apply(leaf * scale, positions, offsets, table)
        mask = masks.factors(seed, y.shape, dropout)
        expected = expected * mask
        assert_rounded(y, expected, with_mask(size, mask))
        size = exact(grad).detach() * scale
        size = recipe.apply(size, positions, offsets)[1] if rotary else size.abs()
        check_gradient(result, leaf, expected, grad, with_mask(size, mask))
    if tables:
        check_table_gradient(results[-1], table, expected, grad, positions + offsets, mask)
    if rotary and rng.random() < 0.7:
        outs.check_drawn(rng, call, inputs, outputs)


def check_embed(rng, device):
    recipe = draw_recipe(
        rng, ["sinusoidal"] * 4 + ["rotary", "learned"] * 2 + ["none", "normalized"]
    )
    dtype, rows = rng.choice(DTYPES), rng.choice([1, 3, 11])
    tokens, seq = draw_tokens(rng, rng.choice([1, 2, 2, 2, 3, 4]))
    ids = torch.randint(rows, tokens)
    weight = draw_values(rng, [rows, recipe.width], dtype, device).requires_grad_()
    arguments, positions, offsets = draw_positions(rng, recipe, tokens, seq, device, True)
    scale, padding = rng.choice([1.0, 22.627, -0.3]), rng.choice([None, None, 0, -1])
    encode_padding = rng.random() < 0.5
    encoding = recipe.build(device, rng.choice([dtype, dtype, *DTYPES]))
    tables = list(encoding.parameters()) if encoding is not None else []
    table = exact(tables[0]) if tables else None

    dropout, sparse, seed = draw_dropout(rng), rng.random() < 0.15, masks.next_seed(device)
    y = pe.embed(
        scatter(rng, ids.to(rng.choice([torch.int64, torch.int32])), device),
        weight,
        encoding,
        seq_dim=rng.choice([seq, seq - len(tokens)]),
        scale=scale,
        padding_idx=padding,
        encode_padding=encode_padding,
        sparse=sparse,
        dropout=dropout,
        **arguments,
    )
    assert y.dtype == dtype and y.is_contiguous()
    leaf = exact(weight)
    scaled = torch.nn.functional.embedding(ids, leaf, padding) * scale
    expected, size = recipe.apply(scaled, positions, offsets, table)
    if padding is not None and not encode_padding:
        expected = torch.where((ids == padding % rows)[..., None], scaled, expected)
    mask = masks.factors(seed, y.shape, dropout)
    expected = expected * mask
    assert_rounded(y, expected, with_mask(size, mask))

    grad = draw_values(rng, y.shape, dtype, device)
    results = torch.autograd.grad(y, [weight, *tables], grad)
    size = with_mask(exact(grad).detach().abs() * abs(scale), mask)
    if recipe.kind == "rotary":
        size = recipe.apply(size, positions, offsets)[1]
    assert results[0].is_sparse == sparse
    check_gradient(results[0].to_dense(), leaf, expected, grad, sum_size(ids, size, rows))
    if tables:
        check_table_gradient(results[1], table, expected, grad, positions + offsets, mask)


def check(rng, device):
    torch.manual_seed(rng.randrange(2**31))
    (check_embed if rng.random() < 0.45 else check_direct)(rng, device)
