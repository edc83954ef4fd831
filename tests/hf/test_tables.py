"""A patched model makes its own tables, from its float32 frequencies and exact positions."""

import copy
import io
import pickle

import pytest
import torch

from pe_kernels import hf
from tests.hf import tiny

_BASE = {"rope_theta": 100.0, "factor": 4.0}
_SHORT = _BASE | {"original_max_position_embeddings": 16}
LONGROPE = _SHORT | {
    "rope_type": "longrope",
    "short_factor": [1 + i / 10 for i in range(8)],
    "long_factor": [2.0 + i for i in range(8)],
}
DYNAMIC = _BASE | {"rope_type": "dynamic"}
_LLAMA3 = _SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCHEDULES = {
    "linear": ("llama", _BASE | {"rope_type": "linear"}, {}),
    "yarn": ("qwen2", _SHORT | {"rope_type": "yarn"}, {}),
    "llama3": ("llama", _LLAMA3, {}),
    "dynamic": ("llama", DYNAMIC, {"max_position_embeddings": 16}),
    "dynamic in one layer type": (
        "gemma3_text",
        {"full_attention": DYNAMIC, "sliding_attention": {"rope_type": "default"}},
        {"max_position_embeddings": 16},
    ),
    "longrope": (
        "phi3",
        LONGROPE,
        {"partial_rotary_factor": 1.0, "original_max_position_embeddings": 16},
    ),
    "gain by length": (
        "phimoe",
        LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.4},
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


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_a_compiled_schedule_is_followed_and_exact(name):
    stock = build(name)
    patched = tiny.patched_copy(stock)
    torch.compiler.reset()
    compiled = torch.compile(copy.deepcopy(patched), backend="eager")
    for length in (16, 17, 9):
        tiny.assert_same(at_length(compiled, length), at_length(stock, length))
    tiny.assert_same(at_length(compiled, 2**30), at_length(patched, 2**30))


def test_dynamic_scaling_with_fractional_positions():
    stock = build("dynamic")
    patched, given = tiny.patched_copy(stock), {"position_ids": torch.arange(9)[None] * 3.7}
    tiny.assert_same(tiny.output(patched, **given), tiny.output(stock, **given))


def test_one_position_for_several_tokens():
    patched, stock = tiny.both("qwen3")
    given = {"position_ids": torch.tensor([[3], [8]]), "attention_mask": torch.ones(2, 9)}
    tiny.assert_same(tiny.output(patched, **given), tiny.output(stock, **given))


@torch.no_grad()
def test_tables_are_plain_tensors_that_stay_as_they_were_made():
    x, positions = torch.zeros(1, 9, 64, dtype=torch.bfloat16), torch.arange(9)[None] * 7
    ours, theirs = (model.model.rotary_emb(x, positions) for model in tiny.both())
    positions += 1
    assert [type(each) for each in ours] == [torch.Tensor] * 2
    torch.testing.assert_close(ours, theirs)


def test_a_layers_arguments_can_be_saved_and_batched():
    """As quantisers do, to calibrate one layer at a time."""
    concatenate = pytest.importorskip("accelerate.utils").concatenate
    patched, stock = tiny.both("qwen3", use_cache=False)
    caught, file = [], io.BytesIO()
    patched.model.layers[0].register_forward_pre_hook(
        lambda module, args, kwargs: caught.append((args[0], kwargs["position_embeddings"])),
        with_kwargs=True,
    )
    for shift in (0, 5):
        tiny.output(patched, input_ids=tiny.ids(1), position_ids=torch.arange(9)[None] + shift)
    torch.save(caught, file)
    file.seek(0)
    x, tables = concatenate(torch.load(file))
    tiny.assert_same(*(m.model.layers[0](x, position_embeddings=tables) for m in (patched, stock)))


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
        x, positions = torch.ones(1, 1, 64), torch.tensor([[position]])
        stock(x, positions)
        angle = position * stock.inv_freq.double().repeat(2)
        expected = torch.stack((angle.cos(), angle.sin())) * stock.attention_scaling
        actual = torch.cat(model.model.rotary_emb(x, positions)).flatten(1)
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-7)


@pytest.mark.parametrize("casts", [(torch.bfloat16,), (torch.float16, torch.float32)])
@pytest.mark.parametrize("cast_first", [True, False])
def test_unpatch_applies_the_casts_that_the_frequencies_were_spared(casts, cast_first):
    stock = tiny.decoder()
    model = copy.deepcopy(stock) if cast_first else tiny.patched_copy(stock)
    for dtype in casts:
        model.to(dtype)
        stock.to(dtype)
    hf.patch(model)
    model = pickle.loads(pickle.dumps(model))
    hf.unpatch(model)
    torch.testing.assert_close(*(dict(x.named_buffers()) for x in (model, stock)), rtol=0, atol=0)


@pytest.mark.parametrize("order", ["patch, to_empty", "to_empty, patch"])
@pytest.mark.parametrize("garbage", [0.0, 1e30, float("nan")])
def test_built_on_the_meta_device_then_initialised_and_loaded(order, garbage):
    stock = tiny.decoder("qwen3")
    with torch.device("meta"):
        model = tiny.decoder("qwen3")
    for step in order.split(", "):
        if step == "patch":
            hf.patch(model)
        else:
            model.to_empty(device="cpu").model.rotary_emb.inv_freq.fill_(garbage)
    model.apply(model._init_weights).load_state_dict(stock.state_dict())
    tiny.assert_same(tiny.output(model), tiny.output(stock))
    tiny.assert_exact(model)


def test_frequencies_set_by_hand_are_kept():
    stock = tiny.decoder()
    stock.model.rotary_emb.inv_freq[1:] *= 1.003
    stock.model.rotary_emb.attention_scaling = 1.25
    tiny.assert_same(tiny.output(tiny.patched_copy(stock)), tiny.output(stock))


def test_runs_on_the_meta_device():
    patched = tiny.patched_copy(build("llama3"))
    mask = torch.zeros(2, 1, 9, 9, device="meta")
    assert tiny.output(patched.to("meta"), attention_mask=mask).shape == (2, 9, 64)
