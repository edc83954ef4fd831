"""Marian, M2M100 and Whisper's encoder generate the rows that they stored."""

import math

import pytest
import torch

from pe_kernels import hf
from tests.hf import tiny

BOTH = ["model.encoder.embed_positions", "model.decoder.embed_positions"]


def stored(module):
    return module.weights if hasattr(module, "weights") else module.weight


def spoil_tables(model, names):
    """So that a model which still read them could not pass."""
    for name in names:
        stored(model.get_submodule(name)).data.fill_(math.nan)


@pytest.mark.parametrize("family", ["marian", "m2m_100", "pegasus"])
@pytest.mark.parametrize("width", [16, 15])
def test_translation_models(family, width, device):
    heads = {"encoder_attention_heads": 1, "decoder_attention_heads": 1}
    model = tiny.seq2seq(family, d_model=width, scale_embedding=True, **heads).to(device)
    inputs = {name: x.to(device) for name, x in tiny.left_padded().items()}
    embeds = torch.randn(2, 9, width, device=device)

    def results():
        return [
            tiny.output(model, **inputs, decoder_input_ids=inputs["input_ids"]),
            tiny.output(model, input_ids=None, inputs_embeds=embeds, decoder_inputs_embeds=embeds),
            tiny.generate(model, **inputs),
        ]

    expected = results()
    assert hf.patch(model) == BOTH
    spoil_tables(model, BOTH)
    for actual, stock in zip(results(), expected, strict=True):
        tiny.assert_same(actual, stock)


def test_whisper_encoder_but_not_its_learned_decoder(device):
    model = tiny.seq2seq("whisper").to(device)
    inputs = {"input_features": torch.randn(2, 4, 40), "decoder_input_ids": tiny.ids()}
    inputs = {name: x.to(device) for name, x in inputs.items()}
    expected = model(**inputs).logits
    assert hf.patch(model) == BOTH[:1]
    spoil_tables(model, BOTH[:1])
    tiny.assert_same(model(**inputs).logits, expected)


def test_m2m100_keeps_its_float32_frequencies():
    model = tiny.patched_copy(tiny.seq2seq("m2m_100"))
    row = model.model.encoder.embed_positions(torch.tensor([[5]]), None, 2**24)[0, 0]
    frequencies = torch.exp(torch.arange(16).float() * -(math.log(10000) / 15))
    angles = (2**24 + 1) * frequencies.double()
    expected = torch.cat((angles.sin(), angles.cos()))
    torch.testing.assert_close(row.double(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", ["marian", "m2m_100", "whisper"])
@pytest.mark.parametrize(
    "casts", [(torch.bfloat16,), (torch.float16, torch.bfloat16), (torch.half,)]
)
def test_rounded_tables_are_accepted(family, casts):
    model = tiny.seq2seq(family)
    for dtype in casts:
        model.to(dtype)
    assert hf.patch(model)
    inputs = torch.randn(2, 4, 40, dtype=casts[-1]) if family == "whisper" else tiny.ids()
    assert model.model.encoder(inputs)[0].dtype == casts[-1]


@pytest.mark.parametrize("family", ["marian", "m2m_100", "whisper"])
def test_trained_tables_are_refused(family):
    model = tiny.seq2seq(family)
    stored(model.model.encoder.embed_positions).data[17, 3] += 0.002
    tiny.assert_refused(model, "encoder.embed_positions: its table is 2.0e-03 away")


def test_a_table_that_is_not_loaded_is_refused():
    tiny.assert_refused(tiny.seq2seq("whisper").to("meta"), "not loaded")


def test_other_pad_rules_are_refused():
    model = tiny.seq2seq("m2m_100")
    table = model.model.decoder.embed_positions

    class ShiftedSinusoidal(type(table)):
        def forward(self, input_ids=None, inputs_embeds=None, cache_length=0):
            return super().forward(input_ids, inputs_embeds, cache_length + 1)

    table.__class__ = ShiftedSinusoidal
    tiny.assert_refused(model, "numbers its tokens differently")


def test_a_trained_table_cannot_be_loaded_and_ignored():
    model = tiny.patched_copy(tiny.seq2seq("whisper"))
    state = model.state_dict()
    state[BOTH[0] + ".weight"] = torch.randn(20, 32)
    with pytest.raises(RuntimeError, match="while it is patched"):
        model.load_state_dict(state)


def test_a_trainable_table_is_frozen_until_unpatch():
    model = tiny.seq2seq("whisper").requires_grad_()
    weight = model.model.encoder.embed_positions.weight
    hf.patch(model)
    assert not weight.requires_grad
    hf.unpatch(model)
    assert weight.requires_grad


def test_a_table_that_is_unfrozen_gives_a_warning():
    model = tiny.patched_copy(tiny.seq2seq("whisper")).requires_grad_()
    with pytest.warns(UserWarning, match="gets no gradient"):
        model.model.encoder(torch.randn(1, 4, 40))


def test_a_table_with_a_padding_row_is_not_taken_for_a_trained_one():
    model = tiny.seq2seq("fsmt", src_vocab_size=64, tgt_vocab_size=64)
    tiny.assert_refused(model, "^(?!.*trained).*FSMT")
