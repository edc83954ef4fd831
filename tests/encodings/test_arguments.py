"""Constructor arguments: reading them back, and ``seq_dim``."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pe_kernels as pe
from tests.support.oracle import Part, Recipe, assert_rounded, assert_same_bits, counting

GIVEN = {
    pe.Sinusoidal: {
        "dim": 8, "base": 50.0, "layout": "half", "cos_first": True, "shift": 1.0, "gain": 2.0,
        "seq_dim": 1,
    },
    pe.Rotary: {
        "dim": 4, "layout": "interleaved", "base": 50.0, "gain": 2.0, "start": -4, "axes": (1, 0),
        "seq_dim": -2,
    },
    pe.Normalized: {"length": 7.0, "seq_dim": 0},
}  # fmt: skip


@pytest.mark.parametrize("kind", GIVEN)
def test_arguments_read_back(kind):
    encoding = pickle.loads(pickle.dumps(kind(**GIVEN[kind])))
    for name, value in GIVEN[kind].items():
        assert getattr(encoding, name) == value


def test_defaults_read_back():
    sinusoid, rope = pe.Sinusoidal(4), pe.Rotary(4, layout="half")
    assert (sinusoid.base, sinusoid.shift, sinusoid.cos_first) == (10000.0, None, False)
    assert (rope.gain, rope.start, rope.axes, rope.seq_dim) == (1.0, None, None, None)


def test_base_and_shift_are_none_beside_frequencies():
    sinusoid = pe.Sinusoidal(4, base=5.0, shift=1, frequencies=[1, 0.5])
    assert (sinusoid.base, sinusoid.shift, sinusoid.frequencies.tolist()) == (None, None, [1, 0.5])
    config = {"head_dim": 4, "rope_theta": 100.0, "rope_scaling": {"type": "linear", "factor": 2}}
    assert pe.Rotary.from_config(config, layout="half").base is None


def test_an_axial_reads_back():
    parts = pe.Rotary(4, layout="half", base=9.0), pe.Rotary(2, layout="interleaved", gain=2.0)
    axial = pe.Axial(*parts, axes=[2, 0], seq_dim=1)
    assert (axial.axes, axial.seq_dim, pe.Axial(*parts).axes) == ((2, 0), 1, (0, 1))
    assert list(map(repr, axial.encodings)) == list(map(repr, parts))
    with pytest.raises(AttributeError, match="axes cannot be changed"):
        axial.axes = (0, 1)


def test_embed_scale_is_the_scale():
    assert pe.Embedding(4, 8, None, scale=2.0).embed_scale == 2


SINUSOID, ROPE = Recipe("sinusoidal", 8, (Part(8),)), Recipe("rotary", 8, (Part(8, "half"),))
TABLE, CONFIG = torch.randn(9, 8), {"head_dim": 8, "rope_theta": 10000}
WITH_SEQ_DIM = {
    "Sinusoidal": (SINUSOID, lambda n: pe.Sinusoidal(8, seq_dim=n)),
    "Rotary": (ROPE, lambda n: pe.Rotary(8, layout="half", seq_dim=n)),
    "from_config": (ROPE, lambda n: pe.Rotary.from_config(CONFIG, layout="half", seq_dim=n)),
    "Axial": (SINUSOID, lambda n: pe.Axial(pe.Sinusoidal(8), seq_dim=n)),
    "rotating Axial": (ROPE, lambda n: pe.Axial(pe.Rotary(8, layout="half"), seq_dim=n)),
    "Normalized": (Recipe("normalized", 8), lambda n: pe.Normalized(40, seq_dim=n)),
    "Learned": (Recipe("learned", 8), lambda n: pe.Learned(9, 8, seq_dim=n)),
    "pretrained": (Recipe("learned", 8), lambda n: pe.Learned.from_pretrained(TABLE, seq_dim=n)),
}


@pytest.mark.parametrize("name", WITH_SEQ_DIM)
def test_an_encoding_remembers_its_seq_dim_and_a_call_overrides_it(name):
    recipe, build = WITH_SEQ_DIM[name]
    encoding, x = build(1), torch.randn(2, 3, 3, 8)
    place = {"positions": torch.arange(3)[:, None]} if "Axial" in name else {}
    tables = [each.detach().double() for each in encoding.parameters()]
    expected = recipe.apply(x.double(), *counting(3), *tables)
    assert_rounded(encoding(x.transpose(1, 2), **place).transpose(1, 2), *expected)
    assert_rounded(encoding(x, seq_dim=2, **place), *expected)
    assert "seq_dim=1" in repr(encoding)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pe.Embedding(9, 8, pe.Sinusoidal(8), seq_dim=0),
        lambda: pe.Embedding.from_pretrained(TABLE, pe.Sinusoidal(8), seq_dim=0),
        lambda: pe.Encoded(nn.Embedding(9, 8), pe.Sinusoidal(8), seq_dim=0),
    ],
)
def test_a_lookup_remembers_its_seq_dim_and_a_call_overrides_it(build):
    lookup, ids = build(), torch.randint(9, (2, 3))
    expected = SINUSOID.apply(lookup.weight.detach().double()[ids], *counting(3))
    assert_rounded(lookup(ids.T).transpose(0, 1), *expected)
    assert_rounded(lookup(ids, seq_dim=-1), *expected)


def test_norm_rotate_follows_its_encoding():
    q, weight = torch.randn(2, 3, 3, 8), torch.rand(3, 8)
    own = pe.norm_rotate(q, None, pe.Rotary(8, layout="half", seq_dim=1), weight)
    assert_same_bits(own, pe.norm_rotate(q, None, ROPE.build(), weight, seq_dim=1))


def test_numpy_scalars_and_integer_tensors_are_taken_as_torch_takes_them():
    sinusoid = pe.Sinusoidal(np.int64(8), cos_first=np.True_, base=np.float32(50))
    assert repr(sinusoid) == repr(pe.Sinusoidal(8, cos_first=True, base=50.0))
    ids, edges = torch.tensor([0, 1]), torch.tensor([0, 2, 3])
    y = pe.embed(ids, TABLE, sinusoid, padding_idx=0, encode_padding=np.False_, sparse=np.False_)
    assert_close(y[0], TABLE[0])
    assert pe.positions.packed(edges, edges[-1]).tolist() == [0, 1, 0]
    assert pe.positions.grid(*torch.tensor([1, 2])).tolist() == [[0, 0], [0, 1]]
    assert pe.RelativeBias(2, bidirectional=np.False_)(edges[1], edges[2]).shape == (2, 2, 3)


@pytest.mark.parametrize("normed", [False, True])
def test_with_start_q_and_k_may_differ_in_width(device, normed):
    exact = [torch.randn(shape).double().requires_grad_() for shape in ((5, 4, 24), (5, 1, 72))]
    q, k = leaves = [each.detach().float().to(device).requires_grad_() for each in exact]
    rope = pe.Rotary(8, layout="half", start=-8, seq_dim=0)
    outputs = pe.norm_rotate(q, k, rope) if normed else rope(q, k)
    expected = []
    for x in exact:
        x = nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6) if normed else x
        recipe = Recipe("rotary", x.shape[-1], (Part(8, "half", {"start": -8}),))
        expected.append(recipe.apply(x.transpose(0, 1), *counting(5))[0].transpose(0, 1))
    grads = [torch.randn(each.shape) for each in exact]
    found = torch.autograd.grad(outputs, leaves, [each.to(device) for each in grads])
    wanted = torch.autograd.grad(expected, exact, grads)
    options = {"check_dtype": False, "check_device": False, "rtol": 1e-5, "atol": 1e-5}
    assert_close([*outputs, *found], [*expected, *wanted], **options)
