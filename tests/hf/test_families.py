"""Each family's patched model computes what its stock model does."""

import pytest
import torch

from pe_kernels import hf
from tests.hf import tiny


def scattered(family):
    """Other positions for each row, and for each axis where there are several."""
    return torch.randint(0, 32, (3, 2, 9) if "_vl_" in family else (2, 9))


@pytest.mark.parametrize("family", tiny.DECODERS)
def test_matches_stock(family):
    stock = tiny.decoder(family)
    patched, positions = tiny.patched_copy(stock), scattered(family)
    plain, moved = tiny.output(stock), tiny.output(stock, position_ids=positions)
    with pytest.raises(AssertionError):
        tiny.assert_same(moved, plain)  # or the comparisons below would prove nothing

    with tiny.Ops() as ops:
        tiny.assert_same(tiny.output(patched), plain)
    assert ("normed rope" if family in tiny.FUSED else "rope") in ops.names
    tiny.assert_same(tiny.output(patched, position_ids=positions), moved)
    if stock.can_generate():
        inputs = tiny.left_padded()
        tiny.assert_same(tiny.generate(patched, **inputs), tiny.generate(stock, **inputs))


@pytest.mark.parametrize("family", ["llama", "glm", "qwen2_vl_text", "qwen3", "olmo2"])
def test_forward_and_gradients_on_each_backend(family, device):
    stock = tiny.decoder(family, num_hidden_layers=1).to(device)
    patched, positions = tiny.patched_copy(stock), scattered(family).to(device)
    results = []
    for model in (patched, stock):
        y = model(tiny.ids().to(device), position_ids=positions)[0]
        y.sin().sum().backward()
        results.append([y, *(each.grad for each in model.parameters())])
    for actual, expected in zip(*results, strict=True):
        tiny.assert_same(actual, expected)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_neox", "cohere"])
def test_output_depends_on_distances_alone(family):
    stock = tiny.decoder(family)
    far = torch.arange(9)[None] + 2**30
    tiny.assert_same(tiny.output(tiny.patched_copy(stock), position_ids=far), tiny.output(stock))


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16])
def test_sizes_that_are_equal_by_chance(size):
    """The batch, the length and the heads, and then half or all of a head's width."""
    heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), size)
    patched, stock = tiny.both("qwen3", **heads, num_hidden_layers=1)
    inputs = {"input_ids": tiny.ids(size, size), "position_ids": torch.randint(32, (size, size))}
    inputs["attention_mask"] = torch.ones(size, size)
    tiny.assert_same(tiny.output(patched, **inputs), tiny.output(stock, **inputs))
    assert tiny.launches(patched, **inputs) == (1, 0)


def test_encoder_and_decoder_that_both_rotate():
    stack = tiny.config("t5_gemma_module").to_dict()
    config = tiny.transformers.T5GemmaConfig(encoder=stack, decoder=stack, vocab_size=64)
    stock = tiny.transformers.T5GemmaForConditionalGeneration(config).eval()
    inputs = tiny.left_padded()
    tiny.assert_same(
        tiny.generate(tiny.patched_copy(stock), **inputs), tiny.generate(stock, **inputs)
    )


def test_vision_language_model():
    config = tiny.transformers.Qwen2VLConfig(
        text_config=tiny.config("qwen2_vl_text").to_dict(),
        vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2},
        image_token_id=60,
        vision_start_token_id=61,
    )
    stock = tiny.transformers.Qwen2VLForConditionalGeneration(config).eval()
    ids = torch.tensor([[5, 61, *[60] * 6, 7, 8]])
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 60).int(),
        "pixel_values": torch.randn(24, 3 * 2 * 14 * 14),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
    }
    expected = tiny.generate(stock, **inputs)
    parts = {name.split(".")[1] for name in hf.patch(stock)}
    assert parts == {"visual", "language_model"}
    tiny.assert_same(tiny.generate(stock, **inputs), expected)


def test_gemma4_cuts_its_tables_for_the_layers_that_share_keys():
    types = ["sliding_attention", "full_attention"] * 2
    stock = tiny.decoder(
        "gemma4_text", num_hidden_layers=4, layer_types=types, num_kv_shared_layers=2
    )
    patched, inputs = tiny.patched_copy(stock), tiny.left_padded()
    tiny.assert_same(tiny.generate(patched, **inputs), tiny.generate(stock, **inputs))
    tiny.assert_same_training(patched, stock)
