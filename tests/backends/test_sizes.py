"""Sizes that cross tiles, threads, grid limits and 32-bit offsets."""

import functools

import pytest
import torch

import pe_kernels as pe
from tests.support import angle_cases, backends, draws, oracle, outs
from tests.support.oracle import Part, Recipe, assert_rounded


def recipe_of(kind, width):
    return Recipe(kind, width, (Part(width, "half"),))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
def test_rotary_across_many_heads(any_device, many_rows_per_thread, dtype, transposed):
    recipe, length = recipe_of("rotary", 64), 35 if backends.is_simulated() else 333
    inputs = [torch.randn(2, length, heads, 64).to(dtype).transpose(1, 2) for heads in (11, 3)]
    inputs = [x if transposed else x.contiguous() for x in inputs]
    outputs = recipe.build()(*(x.to(any_device) for x in inputs), offset=9, seq_dim=2)
    for x, y in zip(inputs, outputs, strict=True):
        assert_rounded(y, *recipe.apply(x.double(), *oracle.counting(length, 9)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("batch", "length", "width"), [(1, 77, 640), (2, 41, 1000), (13, 9, 1280), (5, 3, 4100)]
)
def test_embed_across_tiles(any_device, many_rows_per_thread, dtype, batch, length, width):
    recipe = recipe_of("sinusoidal", width)
    weight, ids = torch.randn(6, width).to(dtype), torch.randint(6, (batch, length))
    ids[0, : length // 2] = 4
    leaf, grad = weight.to(any_device).requires_grad_(), torch.randn(*ids.shape, width).to(dtype)
    y = pe.embed(ids.to(any_device), leaf, recipe.build(), scale=3.0)
    assert_rounded(y, *recipe.apply(weight.double()[ids] * 3, *oracle.counting(length)))
    picks = torch.nn.functional.one_hot(ids.flatten(), 6).double().T * 3
    rows = grad.double().flatten(0, 1)
    (total,) = torch.autograd.grad(y, leaf, grad.to(any_device))
    assert_rounded(total, picks @ rows, picks @ rows.abs())


@pytest.mark.parametrize("kind", ["sinusoidal", "rotary"])
def test_strided_positions_along_a_walk(any_device, many_rows_per_thread, kind):
    recipe, x = recipe_of(kind, 32), torch.randn(2, 19, 32)
    positions, offsets = torch.randint(999, (19, 2)), torch.tensor([5, 70])
    given = {"positions": positions.to(any_device).T, "offset": offsets.to(any_device)}
    y = recipe.build()(x.to(any_device), **given)
    assert_rounded(y, *recipe.apply(x.double(), positions.T[..., None], offsets[:, None, None]))


@pytest.mark.parametrize("label", backends.parameters(["cpp", "cpp-avx2", "cpp-baseline"]))
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "width", "turned", "layout", "margin"),
    [
        (torch.float32, 128, 128, "half", 16),
        (torch.bfloat16, 96, 40, "interleaved", 32),
        (torch.float32, 320, 320, "interleaved", 0),  # a row is more than is staged at once
        (torch.float32, 128, 128, "half", 1),  # most rows start inside a line
    ],
)
def test_an_out_too_large_for_the_cache(label, normed, dtype, width, turned, layout, margin):
    """From 16 MiB, the CPU writes it by other instructions."""
    call = rope = pe.Rotary(turned, layout=layout, start=0, seq_dim=1)
    if normed:
        call = functools.partial(pe.norm_rotate, encoding=rope, q_weight=torch.rand(width))
    length = 2**24 // (8 * width * dtype.itemsize) + 3
    q, k = (torch.randn(1, length, heads, width, dtype=dtype) for heads in (5, 3))
    roomy = torch.zeros(1, length, 5, width + margin, dtype=dtype)[..., :width]
    cache = torch.zeros(1, 3, length + 2, width, dtype=dtype).transpose(1, 2)[:, 1:-1]
    with backends.activate(label):
        expected = call(q, k)
        outs.check(call, [q, k], [roomy, cache], expected)
        outs.check(call, [q, k], [q, cache.zero_()], expected)


def test_the_widest_row(device):
    if backends.is_interpreted():
        pytest.skip("too slow to interpret; test_gpu_builds.py compiles it")
    recipe, x = recipe_of("rotary", 65536), torch.randn(2, 65536)
    assert_rounded(recipe.build()(x.to(device)), *recipe.apply(x.double(), *oracle.counting(2)))


@pytest.mark.parametrize("kind", ["sinusoidal", "rotary"])
@pytest.mark.parametrize(("batch", "length"), [(65537, 2), (1, 600000)])
@pytest.mark.parametrize("per_row", [False, True])
def test_past_the_limits_of_a_grid(device, kind, batch, length, per_row):
    if backends.is_interpreted():
        pytest.skip("too slow to interpret; gpu/test_launches.py checks the grid")
    recipe, x = recipe_of(kind, 2), torch.randn(batch, length, 2)
    offset = torch.arange(batch) if per_row else torch.tensor([0])
    y = recipe.build()(x.to(device), offset=offset.to(device))
    assert_rounded(
        y, *recipe.apply(x.double(), torch.arange(length)[:, None], offset[:, None, None])
    )


@pytest.mark.slow
def test_rotary_past_2_to_the_31_elements(device):
    backends.needs_room(device)
    recipe, length = recipe_of("rotary", 128), 524800
    x = torch.zeros(1, length, 32, 128, dtype=torch.bfloat16, device=device)
    x[:, -3:].normal_()
    tail = x[0, -3:].transpose(0, 1).cpu().double()
    y = recipe.build()(x.requires_grad_(), seq_dim=1)
    assert_rounded(y[0, -3:].transpose(0, 1), *recipe.apply(tail, *oracle.counting(3, length - 3)))
    (grad,) = torch.autograd.grad(y, x, x.detach())
    backward = -torch.arange(length - 3, length)[:, None]
    assert_rounded(grad[0, -3:].transpose(0, 1), *recipe.apply(tail, backward, torch.tensor(0)))


@pytest.mark.slow
def test_angles_as_tensors_past_2_to_the_31_elements(device):
    backends.needs_room(device)
    length, span = 524800, angle_cases.Span("half", 0, 128)
    x = torch.zeros(1, length, 32, 128, dtype=torch.bfloat16, device=device)
    tail = x[:, -3:].normal_().cpu().double()
    # The input is its own table, with an entry for every element.
    expected = angle_cases.Table(span, tail, tail).apply(tail, None, 0)
    assert_rounded(pe.RotaryTable(x, x, layout="half")(x)[:, -3:], *expected)

    rope = pe.LearnedRotary(torch.rand(8, 64), layout="half").to(device)
    law = angle_cases.Learned(span, draws.exact(rope.frequencies), head_dim=2)
    place = torch.arange(length - 3, length)[:, None, None], torch.tensor(0)
    y, (expected, size) = rope(x, seq_dim=1), law.apply(tail, *place)
    assert_rounded(y[:, -3:], expected, size)
    (grad,) = torch.autograd.grad(y, rope.frequencies, x)
    draws.check_gradient(
        grad, law.frequencies, expected, tail, law.gradient_size(tail, tail, *place)
    )


@pytest.mark.slow
def test_a_weight_past_2_to_the_31_elements(device):
    backends.needs_room(device)
    recipe, rows = recipe_of("sinusoidal", 4096), 524800
    weight = torch.zeros(rows, 4096, dtype=torch.bfloat16, device=device)
    weight[-2:].normal_()
    ids = torch.tensor([rows - 1, rows - 2, rows - 1], device=device)
    y = pe.embed(ids, weight.requires_grad_(), recipe.build())
    assert_rounded(y, *recipe.apply(weight.detach()[ids].cpu().double(), *oracle.counting(3)))
    (grad,) = torch.autograd.grad(y.sum(), weight)
    assert grad[-3:].unique(dim=1).flatten().tolist() == [0, 1, 2] and not grad[:1000].any()


@pytest.mark.slow
def test_an_embedding_past_2_to_the_31_elements(device):
    backends.needs_room(device)
    recipe, length = recipe_of("sinusoidal", 4096), 524800
    weight = torch.randn(2, 4096, device=device).bfloat16().requires_grad_()
    ids = (torch.arange(length, device=device) >= length - 3).long()
    y = pe.embed(ids, weight, recipe.build())
    tail = weight.detach()[[1, 1, 1]].cpu().double()
    assert_rounded(y[-3:], *recipe.apply(tail, *oracle.counting(3, length - 3)))
    (grad,) = torch.autograd.grad(y, weight, y.detach())
    rows = y.detach()[-3:].cpu().double()
    assert_rounded(grad[1], rows.sum(0), rows.abs().sum(0))
