"""A checkpoint of the module that an encoding replaces."""

import math
import warnings

import pytest
import torch
from torch import nn

import pe_kernels as pe

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def usual_table(length, dim, base=10000.0, layout="interleaved"):
    rates = torch.exp(torch.arange(0, dim, 2) * (-math.log(base) / dim))
    angles = torch.arange(length)[:, None] * rates
    return torch.stack((angles.sin(), angles.cos()), -1 if layout == "interleaved" else 1).flatten(
        1
    )


def usual_frequencies(dim, base=10000.0):
    return 1.0 / base ** (torch.arange(0, dim, 2).float() / dim)


def load(encoding, key, stored, **options):
    model, state = nn.ModuleDict({"position": encoding}), {f"position.{key}": stored}
    result = model.load_state_dict(state, **options)
    assert list(state) == [f"position.{key}"] and not model.state_dict()
    return result


@pytest.fixture
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(-1, 384), (1, -1, 384), (-1, 1, 384)])
def test_a_table_loads(quietly, shape, dtype):
    table = usual_table(5000, 384).view(shape).to(dtype)
    for stored in (table, table.float()):
        assert not load(pe.Sinusoidal(384), "pe", stored).unexpected_keys


@pytest.mark.parametrize("base", [100.0, 1e4, 1e6, 1e8])
def test_a_long_table_loads(quietly, base):
    stored = usual_table(100_000, 24, base, "half")
    assert not load(pe.Sinusoidal(24, base=base, layout="half"), "pe", stored).unexpected_keys


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("key", ["inv_freq", "freqs"])
@pytest.mark.parametrize("base", [1e4, 5e5, 1e8])
def test_frequencies_load(quietly, base, key, dtype):
    rope, stored = pe.Rotary(96, layout="half", base=base), usual_frequencies(96, base).to(dtype)
    for encoding in (rope, pe.Sinusoidal(96, base=base), pe.Axial(rope, rope)):
        assert not load(encoding, key, stored.float()).unexpected_keys


def test_a_ramp_loads(quietly):
    stored = (torch.arange(100) / 100)[:, None].expand(-1, 8)
    assert not load(pe.Normalized(100), "pe", stored).unexpected_keys


def test_the_module_of_rotary_embedding_torch_loads(quietly):
    theirs = pytest.importorskip("rotary_embedding_torch").RotaryEmbedding(32)
    assert theirs.state_dict()
    assert not pe.Rotary(32, layout="interleaved").load_state_dict(theirs.state_dict())[1]


SINUSOID, ROPE, TABLE = pe.Sinusoidal(16), pe.Rotary(16, layout="half"), usual_table(50, 16)


@pytest.mark.parametrize(
    ("encoding", "key", "stored", "reason"),
    [
        (SINUSOID, "pe", usual_table(50, 16, layout="half"), "position 0, its channel 1.*layout"),
        (SINUSOID, "pe", usual_table(50, 16, base=10010.0), "at position 1,"),
        (SINUSOID, "pe", TABLE + 1e-4 * torch.linspace(0, 1, 16), "at position 0,"),
        (SINUSOID, "pe", TABLE.index_fill(0, torch.tensor(49), math.nan), "at position 49,"),
        (SINUSOID, "pe", usual_table(50, 8), r"shape \(50, 8\), and not \(L, 16\)"),
        (SINUSOID, "pe", TABLE.view(2, 25, 16), r"shape \(2, 25, 16\)"),
        (SINUSOID, "pe", TABLE.long(), "no floating-point tensor"),
        (ROPE, "pe", TABLE, "only an encoding that is added"),
        (ROPE, "inv_freq", usual_frequencies(16, 10001.0), "its frequency 1 is"),
        (ROPE, "inv_freq", usual_frequencies(16, 5e5).bfloat16(), "its frequency 1 is"),
        (ROPE, "freqs", usual_frequencies(8), "has 8 frequencies"),
        (pe.Normalized(4), "freqs", usual_frequencies(8), "has 0 frequencies"),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_a_mismatch_fails_any_load_and_says_why(encoding, key, stored, reason, strict):
    with pytest.raises(RuntimeError, match=rf"position\.{key} .*{reason}"):
        load(encoding, key, stored, strict=strict)


def test_an_entry_without_values_stays_unexpected(quietly):
    result = load(ROPE, "inv_freq", torch.empty(8, device="meta"), strict=False)
    assert result.unexpected_keys == ["position.inv_freq"]


def test_a_subclass_keeps_a_buffer_of_that_name(quietly):
    class Keeping(pe.Rotary):
        def __init__(self):
            super().__init__(4, layout="half")
            self.register_buffer("inv_freq", torch.zeros(2))

    keeping = Keeping()
    keeping.load_state_dict({"inv_freq": torch.tensor([3.0, 4.0])})
    assert keeping.inv_freq.tolist() == [3, 4]
