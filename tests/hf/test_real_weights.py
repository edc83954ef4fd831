"""Published checkpoints, by name from the hub."""

import types

import pytest
import torch

import pe_kernels as pe
from pe_kernels import hf
from tests.hf import tiny

pytestmark = pytest.mark.thorough

transformers = tiny.transformers
TEXT = "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote down"


def load(cls, name, **options):
    try:
        return cls.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} is not cached and the hub is out of reach: {error}")


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"])
def test_same_text_and_no_drift_at_2_to_the_24(name):
    model = load(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
    tokenizer = load(transformers.AutoTokenizer, name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer([TEXT, "One, two,"], return_tensors="pt", padding=True)
    ids = batch["input_ids"][:1]
    positions = torch.arange(ids.shape[1])[None]

    def measure():
        near, far = (
            tiny.output(model, input_ids=ids, position_ids=positions + shift).log_softmax(-1)
            for shift in (0, 2**24)
        )
        tokens = model.generate(**batch, max_new_tokens=16, do_sample=False)
        return tokenizer.batch_decode(tokens), (far - near).abs().max()

    stock_text, stock_drift = measure()
    hf.patch(model)
    text, drift = measure()
    assert text == stock_text
    assert stock_drift > 1
    assert 100 * drift <= stock_drift


@torch.no_grad()
def test_whisper_tiny():
    model = load(transformers.WhisperForConditionalGeneration, "openai/whisper-tiny")
    extractor = load(transformers.WhisperFeatureExtractor, "openai/whisper-tiny")
    seconds = torch.arange(48_000) / 16_000
    chirp = (2 * torch.pi * 200 * seconds**2).sin().numpy()
    features = extractor(chirp, sampling_rate=16_000, return_tensors="pt").input_features
    table = model.model.encoder.embed_positions

    def transcribe():
        return model.generate(features, max_new_tokens=6, language="en", task="transcribe")

    expected = transcribe()
    assert hf.patch(model) == ["model.encoder.embed_positions"]
    assert torch.equal(transcribe(), expected)
    assert torch.equal(table(torch.arange(1500)), table.weight)


def test_flan_t5_writes_the_same_text_from_a_long_prompt():
    model = load(transformers.AutoModelForSeq2SeqLM, "google/flan-t5-small")
    tokenizer = load(transformers.AutoTokenizer, "google/flan-t5-small")
    days = " ".join(f"On day {n}, {TEXT.lower()} {7 * n} ships." for n in range(1, 40))
    prompts = [f"Summarize: {days}", f"What did the keeper light? {days[:2500]}"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True)
    expected = model.generate(**batch, max_new_tokens=16)
    hf.patch(model)
    assert tiny.ops(model.encoder, **batch).count("attention") == model.config.num_layers
    assert torch.equal(model.generate(**batch, max_new_tokens=16), expected)
    assert "lighthouse" in tokenizer.decode(expected[1])


def fused_input_layer(self, input_ids, token_type_ids, **others):
    terms = [(self.word_embeddings, input_ids), (self.token_type_embeddings, token_type_ids)]
    terms.append((self.position_embeddings, torch.arange(input_ids.shape[1])))
    return pe.embed_sum(*terms, norm=self.LayerNorm, dropout=self.dropout)


@pytest.mark.parametrize("with_lora", [False, True])
def test_minilm_fine_tunes_alike_with_embed_sum(with_lora):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    words = TEXT.split()
    texts = [" ".join(words[n : n + 4 + n % 3]) for n in range(8)]
    batch = load(transformers.AutoTokenizer, name)(texts, return_tensors="pt", padding=True)
    curves = []
    for is_fused in (True, False):
        torch.manual_seed(0)
        model = load(transformers.AutoModel, name)  # in eval mode, since the masks would differ
        if is_fused:
            model.embeddings.forward = types.MethodType(fused_input_layer, model.embeddings)
        if with_lora:
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["word_embeddings"]))
        assert ("embed_sum" in tiny.ops(model, **batch)) == is_fused
        optimizer = torch.optim.Adam(model.parameters(), 1e-2 if with_lora else 1e-4, fused=True)
        curves.append([])
        for _ in range(5):
            scores = model(**batch).last_hidden_state[:, 0, :8]
            loss = torch.nn.functional.cross_entropy(scores, torch.arange(8))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curves[-1].append(loss.item())
    assert curves[0] == pytest.approx(curves[1], abs=1e-4) and curves[0][-1] < curves[0][0] - 0.05
