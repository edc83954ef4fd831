"""Each sequence of a jagged tensor is encoded as it would be alone."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pe_kernels as pe
from tests.support.oracle import Part, Recipe, assert_rounded, counting

LENGTHS = [3, 0, 5, 1]
SINUSOID, ROPE = Recipe("sinusoidal", 8, (Part(8),)), Recipe("rotary", 8, (Part(8, "half"),))


def jagged(values, edges=None):
    if edges is None:
        edges = torch.tensor([0, *LENGTHS], device=values.device).cumsum(0)
    return torch.nested.nested_tensor_from_jagged(values, edges)


def each_alone(recipe, values, offsets=(0,) * 4, *table):
    """Of float64 values, with the sequence first."""
    found = [
        recipe.apply(x.movedim(0, -2), *counting(len(x), offset), *table)
        for x, offset in zip(values.cpu().split(LENGTHS), offsets, strict=True)
    ]
    return [torch.cat([x.movedim(-2, 0) for x in each]) for each in zip(*found, strict=True)]


@pytest.mark.parametrize("recipe", [SINUSOID, ROPE, Recipe("learned", 8), Recipe("none", 8)])
@pytest.mark.parametrize("hooked", [False, True])
def test_ids(device, recipe, hooked):
    model = pe.Encoded(nn.Embedding(6, 8, device=device), recipe.build(device), scale=2.0)
    if hooked:
        model.lookup.register_forward_hook(lambda *_: None)
    ids, offsets = jagged(torch.randint(6, (9,), device=device)), [1, 2, 30, 0]
    y = model(ids, offset=torch.tensor(offsets, device=device))
    assert y.shape == (*ids.shape, 8)
    exact = [each.detach().cpu().double().requires_grad_() for each in model.parameters()]
    expected, size = each_alone(recipe, 2 * exact[0][ids.values().cpu()], offsets, *exact[1:])
    assert_rounded(y.values(), expected, size)
    found = torch.autograd.grad(y.values().square().sum(), list(model.parameters()))
    wanted = torch.autograd.grad(expected.square().sum(), exact)
    assert_close(found, wanted, check_dtype=False, check_device=False, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("normed", [False, True])
def test_q_and_k(device, heads_first, shared, normed):
    values = [torch.randn(9, heads, 8, device=device, requires_grad=True) for heads in (4, 2)]
    q = jagged(values[0])
    k = jagged(values[1], q.offsets() if shared else None)
    if heads_first:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    outputs = pe.norm_rotate(q, k, ROPE.build()) if normed else ROPE.build()(q, k)
    for x, y, leaf in zip((q, k), outputs, values, strict=True):
        assert y.shape == x.shape
        exact = leaf.detach().cpu().double().requires_grad_()
        expected, _ = each_alone(ROPE, torch.rms_norm(exact, [8], eps=1e-6) if normed else exact)
        y, grad = (y.transpose(1, 2) if heads_first else y).values(), torch.randn(leaf.shape)
        found = y, *torch.autograd.grad(y, leaf, grad.to(device), retain_graph=True)
        wanted = expected, *torch.autograd.grad(expected, exact, grad)
        assert_close(found, wanted, check_dtype=False, check_device=False, rtol=1e-5, atol=1e-5)


def test_positions_are_jagged_or_flat():
    x, flat = jagged(torch.randn(9, 8)), torch.randint(99, (9,))
    expected = SINUSOID.apply(x.values().double(), flat[:, None], torch.tensor(0))
    for positions in (flat, jagged(flat, x.offsets())):
        assert_rounded(SINUSOID.build()(x, positions=positions).values(), *expected)
    assert_rounded((x + SINUSOID.build().table(positions)).values(), *expected)


def test_sequences_with_gaps_between_them():
    padded, starts, lengths = torch.randn(2, 6, 8), torch.tensor([2, 1]), torch.tensor([3, 5])
    x = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    for y, alone in zip(ROPE.build()(x).unbind(), x.unbind(), strict=True):
        assert_rounded(y, *ROPE.apply(alone.double(), *counting(len(alone))))


def test_it_compiles():
    embedding, rope = pe.Embedding(6, 8, pe.Sinusoidal(8)), ROPE.build()

    def function(ids):
        x = embedding(ids).unflatten(-1, (1, 8)).transpose(1, 2)
        q, k = rope(x, 2 * x)
        return (q + k + x).values()

    ids = jagged(torch.randint(6, (9,)))
    torch.compiler.reset()
    assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(ids), function(ids))


def test_what_is_refused():
    rope, x = ROPE.build(), jagged(torch.randn(9, 2, 8))
    with pytest.raises(ValueError, match="seq_dim must be x's jagged dim, 1, got 2"):
        rope(x, seq_dim=2)
    with pytest.raises(TypeError, match="k must have the layout of x"):
        rope(x, torch.ones(4, 5, 2, 8))
    with pytest.raises(TypeError, match="x must be jagged if another argument is"):
        rope(torch.ones(4, 5, 8), positions=jagged(torch.arange(9)))
    with pytest.raises(ValueError, match="positions must be jagged like the input, or have its 9"):
        rope(x, positions=torch.arange(5))
    with pytest.raises(ValueError, match=r"offset must have shape \(\) or \(4,\), got \(3,\)"):
        rope(x, offset=torch.arange(3))


def test_positions_must_have_the_rows_of_the_input():
    x = jagged(torch.randn(9, 8))
    same = jagged(torch.arange(9), x.offsets().clone())
    assert_close(ROPE.build()(x, positions=same).values(), ROPE.build()(x.values()))
    with pytest.raises(
        ValueError, match=r"input's offsets, \[0, 3, 3, 8, 9\], got \[0, 5, 5, 8, 9"
    ):
        ROPE.build()(x, positions=jagged(torch.arange(9), torch.tensor([0, 5, 5, 8, 9])))


@pytest.mark.parametrize("edges", [[0, 3, 6], [5, 8, 12]])
def test_values_that_no_sequence_uses(edges):
    learned, x = pe.Learned(4, 8), jagged(torch.randn(12, 8), torch.tensor(edges))
    for start, end in itertools.pairwise(edges):
        expected = x.values()[start:end] + learned.weight[: end - start]
        assert_close(learned(x).values()[start:end], expected)


def test_gaps_with_the_heads_first():
    values, edges = torch.randn(12, 2, 8), torch.tensor([0, 5, 12])
    x = torch.nested.nested_tensor_from_jagged(values, edges, lengths=torch.tensor([3, 4]))
    y = ROPE.build()(x.transpose(1, 2), seq_dim=2)
    for actual, rows in zip(y.unbind(), (values[:3], values[5:9]), strict=True):
        assert_rounded(actual, *ROPE.apply(rows.transpose(0, 1).double(), *counting(len(rows))))
