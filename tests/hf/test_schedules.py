"""Frequencies are the stock model's float32 ones, at every length and after any cast."""

import copy
import pickle

import pytest
import torch

from pe_kernels import hf
from tests.hf import tiny

_BASE = {"rope_theta": 100.0, "factor": 4.0}
_SHORT = _BASE | {"original_max_position_embeddings": 16}
_LONGROPE = _SHORT | {
    "rope_type": "longrope",
    "short_factor": [1 + i / 10 for i in range(8)],
    "long_factor": [2.0 + i for i in range(8)],
}
_DYNAMIC = _BASE | {"rope_type": "dynamic"}
_LLAMA3 = _SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCHEDULES = {
    "linear": ("llama", _BASE | {"rope_type": "linear"}, {}),
    "yarn": ("qwen2", _SHORT | {"rope_type": "yarn"}, {}),
    "llama3": ("llama", _LLAMA3, {}),
    "dynamic": ("llama", _DYNAMIC, {"max_position_embeddings": 16}),
    "dynamic in one layer type": (
        "gemma3_text",
        {"full_attention": _DYNAMIC, "sliding_attention": {"rope_type": "default"}},
        {"max_position_embeddings": 16},
    ),
    "longrope": (
        "phi3",
        _LONGROPE,
        {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 16},
    ),
    "gain by length": (
        "phimoe",
        _LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.4},
        {"num_local_experts": 2},
    ),
}
# Both sides of the threshold, growth, a shorter call that keeps the growth, and the reset.
LENGTHS = [9, 16, 17, 40, 24, 16, 15, 24]


def build(name):
    family, rope, options = SCHEDULES[name]
    options = options | {"num_hidden_layers": 2 if family == "gemma3_text" else 1}
    return tiny.decoder(family, rope_parameters=rope, **{"max_position_embeddings": 64} | options)


def at_length(model, length):
    """Only the second row is long: the whole batch follows it."""
    positions = torch.stack((torch.arange(9), torch.arange(length - 9, length)))
    return tiny.output(model, position_ids=positions)


@pytest.mark.parametrize("name", SCHEDULES)
def test_follows_stock_through_lengths(name):
    stock = build(name)
    patched = tiny.patched_copy(stock)
    for length in LENGTHS:
        tiny.assert_same(at_length(patched, length), at_length(stock, length))
    inputs = tiny.left_padded() | {"max_new_tokens": 10}
    tiny.assert_same(tiny.generate(patched, **inputs), tiny.generate(stock, **inputs))


def test_growth_carries_across_patch_copies_and_unpatch():
    stock = build("dynamic")
    at_length(stock, 30)
    patched = tiny.patched_copy(stock)
    for length in (20, 40):
        tiny.assert_same(at_length(patched, length), at_length(stock, length))
    expected = at_length(stock, 20)
    tiny.assert_same(at_length(pickle.loads(pickle.dumps(patched)), 20), expected)
    hf.unpatch(patched)
    assert torch.equal(at_length(patched, 20), expected)


def test_longrope_is_one_graph_for_both_sides():
    stock = build("longrope")
    torch.compiler.reset()
    compiled = torch.compile(tiny.patched_copy(stock), fullgraph=True, backend="eager")
    tiny.assert_same(at_length(compiled, 16), at_length(stock, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        tiny.assert_same(at_length(compiled, 17), at_length(stock, 17))


def test_dynamic_is_not_compiled_for_each_length():
    stock = build("dynamic")
    torch.compiler.reset()
    compiled = torch.compile(tiny.patched_copy(stock), backend="eager")
    for length in (9, 20, 9):
        tiny.assert_same(at_length(compiled, length), at_length(stock, length))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (21, 40, 9):
            tiny.assert_same(at_length(compiled, length), at_length(stock, length))


@pytest.mark.slow
def test_dynamic_breaks_the_graph_in_no_layer():
    def graphs(layers):
        options = {"max_position_embeddings": 16, "num_hidden_layers": layers}
        stock, found = tiny.decoder("qwen3", rope_parameters=_DYNAMIC, **options), []
        torch.compiler.reset()
        compiled = torch.compile(
            tiny.patched_copy(stock), backend=lambda g, _: found.append(g) or g
        )
        tiny.assert_same(at_length(compiled, 40), at_length(stock, 40))
        return len(found)

    assert graphs(3) == graphs(1)


def rotated(model, x, positions):
    """What the patched model's attention does to ``x``."""
    cos, _ = model.model.rotary_emb(x, positions)
    (form,) = cos.source.seq_dims
    return cos.source.apply(form, [x, x])[0]


@pytest.mark.parametrize("name", ["llama3", "dynamic", "longrope"])
@pytest.mark.parametrize("casts", [(), (torch.bfloat16,), (torch.float16, torch.float32)])
@pytest.mark.parametrize("cast_first", [True, False])
def test_float32_frequencies_times_exact_positions(name, casts, cast_first):
    model = build(name)
    stock = copy.deepcopy(model.model.rotary_emb)
    if not cast_first:
        hf.patch(model)
    for dtype in casts:
        model.to(dtype)
    hf.patch(model)
    for position in (15, 2**24 + 3):
        x, positions = torch.ones(1, 1, 1, 16), torch.tensor([[position]])
        stock(x, positions)
        angle = position * stock.inv_freq.double()
        expected = torch.cat((angle.cos() - angle.sin(), angle.cos() + angle.sin()))
        actual = rotated(model, x, positions).flatten().double() / stock.attention_scaling
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


def test_frequencies_set_by_hand_are_kept():
    stock = tiny.decoder()
    stock.model.rotary_emb.inv_freq[1:] *= 1.003
    stock.model.rotary_emb.attention_scaling = 1.25
    tiny.assert_same(tiny.output(tiny.patched_copy(stock)), tiny.output(stock))


def test_longrope_runs_on_the_meta_device():
    patched = tiny.patched_copy(build("longrope"))
    mask = torch.zeros(2, 1, 9, 9, device="meta")
    assert tiny.output(patched.to("meta"), attention_mask=mask).shape == (2, 9, 64)
