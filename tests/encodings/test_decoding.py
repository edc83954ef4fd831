"""`move` and `cos_sin`, against float64."""

import pytest
import torch

import pe_kernels as pe
from tests.support import outs
from tests.support.oracle import DTYPES, Part, Recipe, assert_rounded, counting, waves

RECIPES = {
    "gain": Recipe("rotary", 16, (Part(16, "half", {"gain": 1.4}),)),
    "partial": Recipe("rotary", 24, (Part(8, options={"gain": 0.5, "start": -8}),)),
    "axes": Recipe("rotary", 8, (Part(8, "half", {"axes": [0, 1, 2, 1], "gain": 2.0}),)),
    "axial": Recipe("rotary", 16, (Part(8, "half", {"gain": 3.0}), Part(8)), axial=(1, 0)),
}
each_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)


@each_recipe
@pytest.mark.parametrize("form", ["int", "rows", "tokens"])
def test_a_moved_key_is_the_key_at_its_new_position(device, recipe, form):
    rope, x = recipe.build(), torch.randn(2, 5, 3, recipe.width)
    start, steps = torch.randint(-99, 99, (2, 5, recipe.axes or 1))
    given = (lambda p: p.to(device)) if recipe.axes else (lambda p: p[:, 0].to(device))
    offset = torch.tensor([-7, 2**30] if form == "rows" else [-(2**30)])
    options = {"offset": offset.to(device) if form == "rows" else int(offset), "seq_dim": 1}
    if form == "tokens":
        options["positions"] = given(steps)
    keys = rope(x.to(device), positions=given(start), seq_dim=1)
    moved, end = rope.move(keys, **options), start + steps * (form == "tokens")
    expected, size = recipe.apply(x.double(), end[:, None], offset.view(-1, 1, 1, 1))
    assert_rounded(moved, expected, 3 * size)  # the first result's error is turned too
    outs.check(lambda x, out: rope.move(x, out=out, **options), [keys], [keys], [moved])


def test_move_follows_its_encoding_and_compiles_and_trains():
    recipe = RECIPES["gain"]
    rope, x = pe.Rotary(16, layout="half", gain=1.4, seq_dim=0), torch.randn(5, 16)
    expected, size = recipe.apply(x.double(), *counting(5, 3))
    for move in (rope.move, torch.compile(rope.move, fullgraph=True)):
        assert_rounded(move(rope(x[:, None, None]), offset=3)[:, 0, 0], expected, 3 * size)
    assert torch.autograd.gradcheck(lambda x: rope.move(x, offset=3), x.double().requires_grad_())
    jagged = torch.nested.nested_tensor([x[:2], x[2:]], layout=torch.jagged)
    assert torch.equal(recipe.build().move(jagged, offset=3).values(), rope.move(x, offset=3))


def test_the_error_of_moves_adds_up_as_the_docs_say():
    rope, x = pe.Rotary(128, layout="half"), torch.randn(64, 128)
    keys, errors = rope(x.bfloat16()), {}
    for count in range(1, 1001):
        rope.move(keys, offset=-1, out=keys)
        if count in (1, 100, 1000):
            errors[count] = float((keys - rope(x, offset=-count)).norm() / x.norm())
    assert errors[1] < 0.004 and 0.03 < errors[100] < 0.07 and 0.3 < errors[1000] < 0.7, errors


@each_recipe
@pytest.mark.parametrize("dtype", DTYPES)
def test_cos_sin(device, recipe, dtype):
    positions = torch.randint(-(2**31), 2**31, (2, 3, recipe.axes or 1))
    columns = []
    for n, part in enumerate(recipe.parts):
        axes = part.options.get("axes") or [recipe.axial[n] if recipe.axial else 0] * (
            part.dim // 2
        )
        sin, cos = waves(positions[..., axes], torch.tensor(0), part.frequencies())
        columns.append(torch.stack((cos, sin, torch.ones_like(cos))) * part.options.get("gain", 1))
    *expected, gain = torch.cat(columns, -1)
    given = positions if recipe.axes else positions[..., 0]
    for actual, each in zip(
        recipe.build().cos_sin(given.to(device), dtype=dtype), expected, strict=True
    ):
        assert actual.dtype == dtype and actual.is_contiguous()
        assert_rounded(actual, each, 4.2 * gain)  # 1e-6, in the oracle's unit


def test_cos_sin_of_other_positions():
    rope, t = pe.Rotary(2, layout="half"), torch.tensor([0.5, 7.25], dtype=torch.float64)
    for cos_sin in (rope.cos_sin, torch.compile(rope.cos_sin, fullgraph=True)):
        found = cos_sin(t, dtype=torch.float64)
        torch.testing.assert_close(found, (t.cos()[:, None], t.sin()[:, None]))
    assert [each.shape for each in rope.cos_sin(t[0])] == [(1,)] * 2
    assert [each.shape for each in rope.cos_sin(t[:0])] == [(0, 1)] * 2
    jagged = torch.nested.nested_tensor([t, t[:1]], layout=torch.jagged)
    torch.testing.assert_close(rope.cos_sin(jagged)[1].values(), t[[0, 1, 0], None].sin().float())


def test_an_axial_of_sinusoids_refuses_them():
    axial, x, positions = pe.Axial(pe.Sinusoidal(8)), torch.zeros(1, 8), torch.zeros(1, 1)
    for call in (
        lambda: axial.move(x),
        lambda: axial.cos_sin(positions),
        lambda: axial(x, positions=positions, out=x),
    ):
        with pytest.raises(TypeError, match="is for an Axial of Rotary"):
            call()
