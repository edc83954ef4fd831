"""What each argument means, on values small enough to write out."""

from math import cos, sin

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import pe_kernels as pe
from tests.support import oracle
from tests.support.oracle import Part, Recipe, assert_rounded, assert_same_bits

SINUSOID = Recipe("sinusoidal", 8, (Part(8),))
ROTARY = Recipe("rotary", 8, (Part(8, "half"),))
BOTH = pytest.mark.parametrize("recipe", [SINUSOID, ROTARY], ids=["sinusoid", "rotary"])


def assert_values(actual, expected):
    assert actual.flatten().tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("layout", "expected"),
    [("interleaved", [cos(1), sin(1), 0, 0]), ("half", [cos(1), 0, sin(1), 0])],
)
def test_pairing(device, layout, expected):
    x = torch.tensor([[1.0, 0, 0, 0]], device=device)
    assert_values(pe.Rotary(4, layout=layout)(x, offset=1), expected)


@pytest.mark.parametrize(
    ("dim", "options", "expected"),
    [
        (4, {}, [sin(3), cos(3), sin(0.03), cos(0.03)]),
        (4, {"cos_first": True}, [cos(3), sin(3), cos(0.03), sin(0.03)]),
        (4, {"layout": "half", "shift": 1}, [sin(3), sin(3e-4), cos(3), cos(3e-4)]),
        (3, {"layout": "half", "base": 8.0}, [sin(3), sin(0.75), cos(3)]),
        (3, {"frequencies": [-2], "gain": 0.5}, [sin(-6) / 2, cos(6) / 2, 0]),
        (1, {}, [sin(3)]),
    ],
)
def test_sinusoid_options(device, dim, options, expected):
    assert_values(pe.Sinusoidal(dim, **options).table(torch.tensor(3, device=device)), expected)


def test_odd_width_has_one_more_sine(device):
    row = pe.Sinusoidal(29).table(torch.tensor([0], device=device))
    assert_values(row, [0, 1] * 14 + [0])


@pytest.mark.parametrize("start", [1, -3])
def test_partial_rotation_copies_the_rest_without_gain(device, start):
    x = torch.tensor([[5.0, 1, 0, 7]], device=device)
    y = pe.Rotary(2, layout="half", start=start, gain=0.5)(x, offset=1)
    assert_values(y, [5, cos(1) / 2, sin(1) / 2, 7])


def test_axial_blocks_read_their_own_axes(device):
    positions = torch.tensor([[2, 5]], device=device)
    swapped = pe.Axial(pe.Sinusoidal(2), pe.Sinusoidal(2), axes=(1, 0))
    assert_values(swapped.table(positions), [sin(5), cos(5), sin(2), cos(2)])
    x, rope = torch.tensor([[1.0, 0, 1, 0]], device=device), pe.Rotary(2, layout="half")
    y = pe.Axial(rope, rope)(x, positions=positions, offset=1)
    assert_values(y, [cos(3), sin(3), cos(6), sin(6)])


def test_table_keeps_the_shape_of_positions(device):
    positions = torch.randint(99, (2, 1, 3, 2))
    table = SINUSOID.build().table(positions.to(device), dtype=torch.float16)
    assert table.dtype == torch.float16
    zeros = torch.zeros(2, 1, 3, 2, 8, dtype=torch.float64)
    assert_rounded(table, *SINUSOID.apply(zeros, positions[..., None], torch.tensor(0)))


@BOTH
def test_no_state_is_kept_between_calls(device, recipe):
    x, encoding = torch.ones(6, 8, device=device), recipe.build()
    steps = [encoding(x[:1], offset=offset) for offset in (0, 5)]
    assert_same_bits(torch.cat(steps), encoding(x)[[0, 5]])


@pytest.mark.parametrize("seq_dim", [0, 1])
def test_only_the_sequence_dim_varies(device, seq_dim):
    y = pe.Sinusoidal(8)(torch.zeros(4, 4, 8, device=device), seq_dim=seq_dim)
    expected, size = SINUSOID.apply(torch.zeros(4, 4, 8).double(), *oracle.counting(4))
    assert_rounded(y.transpose(seq_dim, 1), expected, size)


@pytest.mark.parametrize(("scale", "expected"), [(3072**0.5, 498), (55.5, 500)])
def test_scale_is_not_rounded_first(device, scale, expected):
    weight = torch.full((1, 1), 9, dtype=torch.bfloat16, device=device)
    assert pe.embed(torch.tensor([0], device=device), weight, None, scale=scale).item() == expected


@BOTH
def test_left_padding(device, recipe):
    x, positions = torch.randn(1, 5, 8, device=device), torch.tensor([0, 0, 0, 1, 2], device=device)
    assert_same_bits(recipe.build()(x, positions=positions)[:, 2:], recipe.build()(x[:, 2:]))


@BOTH
@pytest.mark.parametrize("shape", [(5,), (1, 5), (2, 5)])
def test_batch_of_positions(device, recipe, shape):
    x, positions = torch.randn(2, 5, 8), torch.randint(99, shape)
    y = recipe.build()(x.to(device), positions=positions.to(device))
    assert_rounded(y, *recipe.apply(x.double(), positions[..., None], torch.tensor(0)))


def test_packed_q_and_k_may_differ_in_heads(device):
    q, k, positions = torch.randn(5, 4, 8), torch.randn(5, 2, 8), torch.tensor([0, 1, 2, 0, 1])
    pair = ROTARY.build()(q.to(device), k.to(device), positions=positions.to(device), seq_dim=0)
    for x, y in zip((q, k), pair, strict=True):
        assert_rounded(y, *ROTARY.apply(x.double(), positions[:, None, None], torch.tensor(0)))


@pytest.mark.parametrize("padding_idx", [pytest.param(3, marks=pytest.mark.slow_on("triton")), -1])
def test_padding_row_gets_exactly_no_gradient(device, padding_idx):
    weight = torch.randn(4, 8, device=device, requires_grad=True)
    ids = torch.full((3073,), 3, device=device)
    y = pe.embed(ids, weight, SINUSOID.build(), padding_idx=padding_idx, encode_padding=False)
    assert torch.equal(y, weight[ids])
    assert not torch.autograd.grad(y.sum(), weight)[0].any()


def test_lookup_of_a_single_id_without_dims(device):
    weight = torch.randn(4, 8, device=device, requires_grad=True)
    y = pe.embed(torch.tensor(2, device=device), weight, None)
    assert torch.equal(y, weight[2])
    assert torch.autograd.grad(y.sum(), weight)[0].sum(1).tolist() == [0, 0, 8, 0]


@BOTH
def test_reference_needs_no_float64(recipe):
    class NoFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            assert getattr(result, "dtype", None) != torch.float64
            return result

    x, positions = torch.randn(1, 2, 8), torch.tensor([0.5, 2.0**30])
    with NoFloat64():  # under vmap the mode sees the reference's own ops
        y = torch.vmap(lambda x: recipe.build()(x, positions=positions))(x)
    assert_rounded(y, *recipe.apply(x.double(), positions[:, None], torch.tensor(0)))


def test_embedding_is_an_nn_embedding():
    torch.manual_seed(1)
    plain = nn.Embedding(7, 8, padding_idx=-2)
    torch.manual_seed(1)
    ours = pe.Embedding(7, 8, None, padding_idx=-2)
    assert isinstance(ours, nn.Embedding) and ours.padding_idx == plain.padding_idx
    assert torch.equal(ours(torch.arange(7)), plain.weight)
    plain.load_state_dict(ours.state_dict())


def test_from_pretrained_shares_and_freezes_the_weight():
    weight, ids = torch.randn(7, 8), torch.tensor([4, 1])
    learned = pe.Learned.from_pretrained(torch.randn(2, 8), freeze=False)
    embedding = pe.Embedding.from_pretrained(weight, learned, scale=2.0, padding_idx=1)
    assert embedding.weight.data_ptr() == weight.data_ptr()
    assert [each.requires_grad for each in embedding.parameters()] == [False, True]
    assert torch.equal(embedding(ids), weight[ids] * 2 + learned.weight)


def test_frequencies_are_float64_and_a_copy():
    rope = pe.Rotary(4, layout="half", base=100.0)
    rope.frequencies.zero_()
    assert rope.frequencies.tolist() == [1.0, 0.1] and rope.dim == 4
