"""Marian, Pegasus, M2M100 and Whisper read their stored rows, and have rows past them too."""

import copy
import math

import pytest
import torch

from pe_kernels import hf
from tests.hf import tiny

BOTH = ["model.encoder.embed_positions", "model.decoder.embed_positions"]
FAMILIES = ["marian", "pegasus", "m2m_100", "whisper"]


def stored(model):
    module = model.model.encoder.embed_positions
    return module.weights if hasattr(module, "weights") else module.weight


def inputs_of(family):
    given = {"input_features": torch.randn(2, 4, 40)} if family == "whisper" else tiny.left_padded()
    return given | {"decoder_input_ids": tiny.ids()}


@pytest.mark.parametrize("family", FAMILIES[:3])
@pytest.mark.parametrize("width", [16, 15])
def test_a_short_table_gives_what_a_long_one_does(family, width, device):
    options = {"encoder_attention_heads": 1, "decoder_attention_heads": 1, "d_model": width}
    stock = tiny.seq2seq(family, scale_embedding=True, **options).to(device)
    short = tiny.seq2seq(family, scale_embedding=True, max_position_embeddings=3, **options)
    state = {name: x for name, x in stock.state_dict().items() if "embed_positions" not in name}
    short.to(device).load_state_dict(state, strict=False)
    inputs = {name: x.to(device) for name, x in tiny.left_padded().items()}
    embeds, rows = torch.randn(2, 9, width, device=device), len(stored(short))

    def results(model):
        return [
            tiny.output(model, **inputs, decoder_input_ids=inputs["input_ids"]),
            tiny.output(model, input_ids=None, inputs_embeds=embeds, decoder_inputs_embeds=embeds),
            tiny.generate(model, **inputs),
        ]

    assert hf.patch(short) == BOTH
    for actual, expected in zip(results(short), results(stock), strict=True):
        tiny.assert_same(actual, expected)
    assert len(stored(short)) == rows


def test_whispers_encoder_but_not_its_learned_decoder():
    model = tiny.seq2seq("whisper")
    sinusoids = tiny.transformers.models.whisper.modeling_whisper.sinusoids
    assert hf.patch(model) == BOTH[:1]
    rows = model.model.encoder.embed_positions(torch.arange(50))
    torch.testing.assert_close(rows, sinusoids(50, 32), rtol=0, atol=1e-5)


def test_m2m100_keeps_its_float32_frequencies():
    model = tiny.patched_copy(tiny.seq2seq("m2m_100"))
    row = model.model.encoder.embed_positions(torch.tensor([[5]]), None, 2**24)[0, 0]
    frequencies = torch.exp(torch.arange(16).float() * -(math.log(10000) / 15))
    angles = (2**24 + 1) * frequencies.double()
    expected = torch.cat((angles.sin(), angles.cos()))
    torch.testing.assert_close(row.double(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_table_that_is_written_to_and_trained(family, is_later, dtype):
    stock, inputs = tiny.seq2seq(family), inputs_of(family)
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    model = tiny.patched_copy(stock) if is_later else copy.deepcopy(stock)
    for each in (model, stock):
        torch.manual_seed(0)
        stored(each.to(dtype).requires_grad_()).data.normal_()
    hf.patch(model)
    for each in (model, stock):
        each(**inputs).logits.sin().sum().backward()
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)
    torch.testing.assert_close(stored(model).grad, stored(stock).grad, rtol=0, atol=0)


@pytest.mark.parametrize("is_trained", [False, True])
def test_whether_a_table_is_trained_is_the_users_choice(is_trained):
    model = tiny.seq2seq("whisper").requires_grad_(not is_trained)
    hf.patch(model)
    assert stored(model).requires_grad != is_trained
    stored(model).requires_grad_(is_trained)
    hf.unpatch(model)
    assert stored(model).requires_grad == is_trained


@pytest.mark.parametrize("family", ["marian", "whisper"])
def test_patched_on_the_meta_device_and_loaded_later(family):
    stock, inputs = tiny.seq2seq(family), inputs_of(family)
    model = copy.deepcopy(stock).to("meta")
    assert hf.patch(model)
    model.load_state_dict(stock.state_dict(), assign=True)
    assert torch.equal(model(**inputs).logits, stock(**inputs).logits)


def test_another_pad_rule_is_left_as_it_is():
    model = tiny.seq2seq("m2m_100")
    table = model.model.decoder.embed_positions

    class ShiftedSinusoidal(type(table)):
        def forward(self, input_ids=None, inputs_embeds=None, cache_length=0):
            return super().forward(input_ids, inputs_embeds, cache_length + 1)

    table.__class__ = ShiftedSinusoidal
    assert hf.patch(model) == BOTH[:1]


def test_a_table_of_another_form_is_refused():
    tiny.assert_refused(tiny.seq2seq("fsmt", src_vocab_size=64, tgt_vocab_size=64), "known form")


def test_stored_rows_are_read_with_no_kernel():
    model = tiny.patched_copy(tiny.seq2seq("marian"))
    with torch.profiler.profile() as profile:
        tiny.output(model, **inputs_of("marian"))
    assert not [each.name for each in profile.events() if "pe_kernels" in each.name]
