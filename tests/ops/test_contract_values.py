"""Points 1 to 4 of the numerical contract in docs/numerics.md: the values."""

import contextlib
import math

import mpmath
import pytest
import torch

import pe_kernels as pe
from tests.support import backends, oracle
from tests.support.oracle import DTYPES, Part, Recipe, assert_rounded, assert_same_bits

WIDTH = 32
SINUSOID = Recipe("sinusoidal", WIDTH, (Part(WIDTH),))
ROTARY = [Recipe("rotary", WIDTH, (Part(WIDTH, layout),)) for layout in ("half", "interleaved")]


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def generated(positions, device, **options):
    """Sines then cosines, as a sinusoid generates them and as a rotation does."""
    width = 2 * len(options["frequencies"]) if "frequencies" in options else WIDTH
    positions = positions.to(device)
    table = pe.Sinusoidal(width, layout="half", **options).table(positions)
    units = (torch.arange(width, device=device) < width // 2).float().expand(len(positions), -1)
    turned = pe.Rotary(width, layout="half", **options)(units, positions=positions)
    return torch.stack((table, turned.roll(width // 2, -1))).cpu().double()


def true_values(positions, frequencies):
    with mpmath.workprec(200):
        angles = [[mpmath.mpf(p) * w for w in frequencies] for p in positions.tolist()]
        rows = [[float(f(a)) for f in (mpmath.sin, mpmath.cos) for a in row] for row in angles]
    return torch.tensor(rows, dtype=torch.float64)


def test_1_sines_are_within_1e_6_up_to_2_to_the_31(any_device):
    edges = [0, 1, -1, 15, 16, 17, 2**17, 2**24 + 1, 2**31 - 1, 2**31, -(2**31)]
    positions = torch.cat((torch.tensor(edges), torch.randint(-(2**31), 2**31, (53,))))
    with mpmath.workprec(200):  # the true frequencies, not their float64 roundings
        ladder = [mpmath.mpf(10000) ** (mpmath.mpf(-2 * i) / WIDTH) for i in range(WIDTH // 2)]
    error = generated(positions, any_device) - true_values(positions, ladder)
    assert error.abs().max() <= 1e-6


def test_1_holds_all_around_the_circle(any_device):
    positions = torch.arange(256 if backends.is_interpreted() else 2**16)
    frequencies = [math.tau / len(positions) * (1 + n / 17) for n in range(16)]
    angles = positions[:, None] * torch.tensor(frequencies, dtype=torch.float64)
    values = generated(positions, any_device, frequencies=frequencies)
    assert (values - torch.cat((angles.sin(), angles.cos()), -1)).abs().max() <= 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_1_holds_for_real_positions_and_any_frequency(any_device, dtype):
    frequencies = [0.0, -0.37, 1.0, 1e-12, 6.0, 1000.0, 2e4, -77.7]
    positions = torch.tensor([0.5, -0.5, 1.5, -1e-9, 999.25, 2**23 - 0.5, 2**31 - 1.3], dtype=dtype)
    error = generated(positions, any_device, frequencies=frequencies)
    error = (error - true_values(positions, frequencies)).abs()
    assert (error <= 1e-6 * torch.tensor(frequencies * 2).abs().clamp(min=1)).all()


def test_1_holds_for_huge_frequencies_at_integer_positions(any_device):
    frequencies, positions = [1e6, 1e30, -1e40, 1.5e300], torch.tensor([1, 3, 2**31])
    with mpmath.workprec(1300):
        angles = [[mpmath.mpf(w) * p for w in frequencies] for p in positions.tolist()]
        rows = [[float(f(a)) for f in (mpmath.sin, mpmath.cos) for a in row] for row in angles]
    for given in (positions, positions.double()):
        error = generated(given, any_device, frequencies=frequencies) - torch.tensor(rows)
        assert error.abs().max() <= 1e-6


def test_1_any_int64_is_as_good_as_its_float64_frequency(any_device):
    positions = torch.tensor([2**32 + 5, -(2**40) - 3, 2**47, 2**63 - 1, -(2**63)])
    frequencies = [1.0, 0.3, 0.01, 0.7]
    error = generated(positions, any_device, frequencies=frequencies)
    error = (error - true_values(positions, frequencies)).abs()
    assert (error <= 1e-6 + positions.double().abs()[:, None] * 2.0**-60).all()


def test_1_a_fraction_is_split_off_before_the_offset_is_added(device):
    x, offset = torch.zeros(1, WIDTH, device=device), 2**30 + 1
    y = SINUSOID.build()(x, positions=torch.tensor([0.25], device=device), offset=offset)
    expected = SINUSOID.apply(x.cpu().double(), torch.tensor([[0.25]]), torch.tensor(offset))
    assert_rounded(y, *expected)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("recipe", [SINUSOID, *ROTARY], ids=["sinusoid", "half", "interleaved"])
def test_2_arithmetic_is_float32_rounded_once(any_device, recipe, dtype):
    weight = torch.randn(9, WIDTH, device=any_device).to(dtype)
    ids = torch.randint(9, (2, 24), device=any_device)
    low, high = (pe.embed(ids, w, recipe.build(), scale=1.7) for w in (weight, weight.float()))
    assert_same_bits(low, high.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("scale", [1.0, 1.5, 2.0**-9, 1.0009765625, 3.0])
def test_2_every_16_bit_value_rounds_as_torch_rounds_it(any_device, dtype, scale):
    weight = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(16, -1)
    y = pe.embed(torch.arange(16, device=any_device), weight.to(any_device), None, scale=scale)
    expected = (weight.float() * scale).to(dtype)
    assert torch.equal(y.isnan().cpu(), expected.isnan())
    assert_same_bits(y.cpu()[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("dtype", DTYPES)
def test_2_nan_and_infinity_reach_only_their_own_pair(any_device, dtype):
    x = torch.ones(2, 48, dtype=dtype, device=any_device)
    x[1, 3], x[1, 40], x[0, 41] = math.nan, math.inf, math.nan
    turned = pe.Rotary(32, layout="half", start=0)(x)
    assert turned.isnan().nonzero().tolist() == [[0, 41], [1, 3], [1, 19]]
    assert turned.isinf().nonzero().tolist() == [[1, 40]]
    added = pe.Sinusoidal(48)(x)
    assert torch.equal(added.isnan(), x.isnan()) and torch.equal(added.isinf(), x.isinf())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_2_a_position_that_no_int64_holds_gives_nan(any_device, dtype):
    positions = torch.tensor([1, math.nan, math.inf, -math.inf, 2.0**63, 2], dtype=dtype)
    x = torch.ones(6, WIDTH, dtype=torch.bfloat16, device=any_device)
    for encoding in (SINUSOID.build(), ROTARY[0].build(), ROTARY[1].build(), pe.Normalized(4)):
        y = encoding(x, positions=positions.to(any_device))
        assert y[1:5].isnan().all() and y[[0, 5]].isfinite().all()


@pytest.mark.parametrize("recipe", [SINUSOID, ROTARY[0]], ids=["sinusoid", "rotary"])
def test_2_autocast_tf32_and_casts_change_no_angle(device, recipe):
    x, positions = torch.randn(4, WIDTH, device=device), torch.tensor([256, 257, 2049, 131071])
    encoding = recipe.build()
    expected = encoding(x, positions=positions.to(device))
    assert_rounded(expected, *recipe.apply(x.cpu().double(), positions[:, None], torch.tensor(0)))
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            actual = encoding.to(torch.bfloat16).half()(x, positions=positions.to(device))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_same_bits(actual, expected)


@pytest.mark.parametrize("recipe", [SINUSOID, *ROTARY], ids=["sinusoid", "half", "interleaved"])
def test_2_float64_input_is_computed_in_float64(recipe):
    x = torch.randn(9, WIDTH, dtype=torch.float64)
    assert pe.backend_for(x) == "reference"
    expected, _ = recipe.apply(x, *oracle.counting(9, 2**21))
    assert (recipe.build()(x, offset=2**21) - expected).abs().max() < 1e-11


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("recipe", [SINUSOID, *ROTARY], ids=["sinusoid", "half", "interleaved"])
def test_3_bits_depend_on_input_and_position_alone(any_device, recipe, dtype):
    encoding, start = recipe.build(), 2**27 - 5
    batch, length = (4, 21) if backends.is_simulated() else (9, 700)
    x = torch.randn(batch, length, WIDTH, device=any_device).to(dtype)
    with threads(1):
        whole = encoding(x, offset=start)
    with threads(3):
        assert_same_bits(encoding(x, offset=start), whole)
    for s in (0, 5, 20):  # decoding
        assert_same_bits(encoding(x[:, s : s + 1], offset=start + s), whole[:, s : s + 1])
    assert_same_bits(encoding(x[1], offset=start), whole[1])
    assert_same_bits(encoding(x, offset=torch.full((batch,), start, device=any_device)), whole)
    order = torch.randperm(length, device=any_device)
    for positions in (order, order.int(), order.float(), order.double().expand(batch, -1)):
        assert_same_bits(encoding(x[:, order], positions=positions, offset=start), whole[:, order])
    unaligned = x.new_empty(batch, length, WIDTH + 3)[..., 1:-2].copy_(x)
    assert_same_bits(encoding(unaligned, offset=start), whole)
    ids = torch.arange(batch * length, device=any_device).view(batch, length)
    assert_same_bits(pe.embed(ids, x.flatten(0, 1), encoding, offset=start), whole)


def weight_gradient(ids, grad, rows, **options):
    weight = grad.new_zeros(rows, grad.shape[-1]).requires_grad_()
    return torch.autograd.grad(pe.embed(ids, weight, None, **options), weight, grad)[0]


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        pytest.param(torch.float16, marks=pytest.mark.slow_on("triton")),
        pytest.param(torch.float32, marks=pytest.mark.slow_on("triton")),
    ],
)
def test_4_weight_gradients_are_summed_in_float32(any_device, dtype):
    ids = torch.ones(4096, dtype=torch.int64, device=any_device)
    total = weight_gradient(ids, torch.ones(4096, 8, dtype=dtype, device=any_device), 3)
    assert total.tolist() == [[0.0] * 8, [4096.0] * 8, [0.0] * 8]


def test_4_a_frequent_id_gives_the_same_bits_on_every_run(any_device):
    tokens, runs = (300, 2) if backends.is_interpreted() else (4096, 20)
    ids = torch.randint(8, (tokens,)).masked_fill(torch.rand(tokens) < 0.5, 5)
    grad = torch.randn(tokens, 72)
    results = []
    for run in range(runs):
        with threads(1 + run % 3):
            results.append(weight_gradient(ids.to(any_device), grad.to(any_device), 8))
        assert_same_bits(results[-1], results[0])
    expected = torch.zeros(8, 72).double().index_add(0, ids, grad.double())
    assert_rounded(results[0], expected, torch.zeros(8, 72).index_add(0, ids, grad.abs()))
