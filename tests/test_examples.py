import contextlib
import importlib
import io
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pe_kernels as pe

ROOT = Path(__file__).parents[1]
TEXT = "Déjà vu, 位置 and 🙂.\nA second line.\n" * 8

for package in ("matplotlib", "tqdm"):
    pytest.importorskip(package)

# The examples import their neighbours, as scripts do.
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "examples")
    corpus, model, demo, compare, encoder_decoder, qk_norm, decode = map(
        importlib.import_module,
        ["corpus", "model", "train", "compare_encodings", "encoder_decoder", "qk_norm", "decode"],
    )
    learn_frequencies, recommender = map(
        importlib.import_module, ["learn_frequencies", "recommender"]
    )


def output_of(example, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        example.main([str(each) for each in arguments])
    return output.getvalue()


def rows(output, label):
    """The demo's two columns, ours and the usual, on each line that starts with the label."""
    found = re.findall(rf"^  {label} +(\S+) +(\S+)$", output, re.MULTILINE)
    return torch.tensor([[float(each) for each in row] for row in found], dtype=torch.float64)


def curves(output):
    return rows(output, r"steps \d+-\d+")


@pytest.fixture(scope="module")
def report():
    with pe.use_backend("auto"):
        return output_of(demo, "--steps", 10, "--batch", 4, "--device", "cpu", "--dropout", 0)


def test_demo_runs_on_the_cpp_backend(report):
    assert report.startswith("backend: cpp\n")


def test_demo_loss_falls_and_the_curves_agree(report):
    ours, usual = curves(report).T
    assert len(ours) == 10
    assert ours[0] == pytest.approx(math.log(256), abs=0.5)
    assert ours[-1] < 3.5
    assert (ours - usual).abs().max() < 2e-4  # they are printed to 1e-4


def test_demo_drops_out_by_default_and_the_curves_stay_close(report):
    ours, usual = curves(output_of(demo, "--steps", 10, "--batch", 4, "--device", "cpu")).T
    assert (
        1e-3 < (ours - curves(report).T[0]).abs().max() < 0.2 and (ours - usual).abs().max() < 0.1
    )


def test_demo_reports_times_and_far_errors(report):
    for label in ("position layers", "whole step"):
        assert (rows(report, label) > 0).tolist() == [[True, True]]
    for label, dim in (("sinusoidal", 128), ("rotary", 32)):
        ((ours, usual),) = rows(report, label).tolist()
        rounded = (1 / 10000 ** (torch.arange(0, dim, 2) / dim)).tolist()
        expected = max(
            abs(wave(2**20 * frequency) - wave(2**20 * 10000 ** (-2 * i / dim)))
            for i, frequency in enumerate(rounded)
            for wave in (math.sin, math.cos)
        )
        assert ours < 1e-6
        assert usual == pytest.approx(expected, rel=0.05)  # it is printed to two digits


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed")
@pytest.mark.slow
def test_two_processes_train_as_one_does_on_their_joint_batch(report):
    launcher = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    script = "examples/train.py --steps 10 --batch 2 --device cpu --dropout 0"
    result = subprocess.run(
        [sys.executable, *f"{launcher} {rendezvous} {script}".split()],
        cwd=ROOT,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("processes: 2") == 1
    assert "10/10" in result.stderr  # the progress bar
    torch.testing.assert_close(curves(result.stdout), curves(report), rtol=0, atol=1e-3)


def test_both_models_give_the_same_logits_and_gradients(device):
    size = model.Size(length=6, width=16, heads=2, layers=1, vocabulary=11)
    ids, results = torch.randint(11, (2, 6), device=device), []
    for build in (model.with_kernels, model.the_usual_way):
        torch.manual_seed(1)
        built = build(size).to(device)
        logits = built(ids)
        logits.square().mean().backward()
        results.append((logits, {name: each.grad for name, each in built.named_parameters()}))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        ("", "utf-8"),
        *(
            ("\ufeff", name)
            for name in ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
        ),
    ],
)
def test_text_gives_the_same_tokens_however_it_was_saved(tmp_path, mark, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes((mark + TEXT.replace("\n", newline)).encode(encoding))
    assert bytes(corpus.load(path, None, 1).tolist()) == TEXT.encode()


def test_combining_accents_give_the_same_tokens(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("cafe\u0301", encoding="utf-8")
    assert bytes(corpus.load(path, None, 1).tolist()) == b"caf\xc3\xa9"


def test_demo_trains_on_the_shortest_file_in_a_named_encoding(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(("é" + "a" * 127).encode("cp1252"))
    output = output_of(demo, path, "--encoding", "cp1252", "--steps", 1, "--batch", 1)
    assert "text: 129 bytes" in output
    assert curves(output).shape == (1, 2)


@pytest.mark.parametrize(
    ("example", "content", "options", "message"),
    [
        (demo, None, "", "cannot read .*text.txt"),
        (demo, b"", "", "at least 129 bytes of text, got 0"),
        (demo, b"\xef\xbb\xbf" + b"a" * 128, "", "at least 129 bytes of text, got 128"),
        (demo, b"caf\xe9 " * 50, "", "not utf-8 at byte 3.*--encoding"),
        (demo, "no mark".encode("utf-16-le"), "", "NUL characters.*--encoding"),
        (demo, b"text", "--encoding nonsense", "got 'nonsense'"),
        (demo, b"text", "--steps 0", "--steps: must be a whole number, 1 or more"),
        (compare, b"a" * 5119, "", "at least 5120 bytes of text, got 5119"),
        (compare, b"", "--figure missing/figure.png", "a directory that exists"),
        (compare, b"", "--figure figure.txt", "must end in .png"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_ends_with_its_cause(tmp_path, capsys, example, content, options, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        example.main([str(path), *options.split()])
    assert re.search(message, capsys.readouterr().err)


def test_held_out_prose_shares_no_paragraph_with_the_training_text():
    tokens = corpus.load(None, None, 1)
    seen, unseen = compare.split(tokens)
    assert torch.equal(torch.cat((seen, unseen)), tokens)
    # The cut falls inside a paragraph, whose two pieces are left out.
    before, after = (bytes(part.tolist()).split(b"\n") for part in (seen, unseen))
    assert len(after) > 100
    assert not set(before[:-1]) & set(after[1:])


@pytest.mark.parametrize("length", compare.LENGTHS)
def test_every_length_scores_each_held_out_byte_once(length):
    _, tokens = compare.split(torch.randint(256, (16000,), dtype=torch.uint8))
    bigram = torch.nn.Embedding(256, 256)
    scores = bigram.weight.detach().double().log_softmax(1)
    expected = -scores[tokens[:-1].long(), tokens[1:].long()].mean().item()
    assert compare.held_out_loss(bigram, tokens, length) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", list(compare.ENCODINGS)[1:])
def test_each_encoding_acts_on_the_same_weights_and_is_causal(name):
    tokens = torch.arange(100, dtype=torch.uint8)
    plain, encoded = (compare.build(each, seed=0) for each in ("none", name))
    for key, value in plain.state_dict().items():
        assert torch.equal(encoded.state_dict()[key], value)
    ids = tokens[None, :20].long()
    assert (encoded(ids) - plain(ids)).abs().max() > 1e-4
    torch.testing.assert_close(encoded(ids)[:, :9], encoded(ids[:, :9]))


def test_learned_rows_past_the_training_length_stay_as_they_began():
    before = compare.build("learned", seed=0)
    after = compare.train("learned", 0, torch.arange(100, dtype=torch.uint8), steps=2)
    moved = (after.embedding.encoding.weight != before.embedding.encoding.weight).any(1)
    assert moved.tolist() == [True] * 64 + [False] * 448


def test_table_and_figure_show_mean_and_spread():
    losses = torch.tensor([[1.0], [2.0], [6.0]]) + torch.arange(4)
    results = dict.fromkeys(compare.ENCODINGS, losses)
    cells = " | ".join(f"{mean}.000 ± {math.sqrt(7):.3f}" for mean in (3, 4, 5, 6))
    assert compare.table(results).splitlines()[2] == f"| none | {cells} |"
    line, _, (bars,) = compare.figure(results).axes[1].containers[0]
    assert line.get_xydata().tolist() == [[64, 3], [128, 4], [256, 5], [512, 6]]
    assert bars.get_segments()[0].tolist() == [[64, 1], [64, 6]]


def test_experiment_at_a_tiny_setting(tmp_path):
    text, figure = tmp_path / "text.txt", tmp_path / "figure.png"
    text.write_text(TEXT * 16, encoding="utf-8")
    output = output_of(compare, text, "--steps", 3, "--seeds", 2, "--figure", figure)
    table = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|")]
    names = ["none", "sinusoidal", "rotary", "learned", "normalized", "ALiBi", "T5 bias"]
    assert [row[0] for row in table[2:]] == names
    cells = torch.tensor([[[*map(float, c.split(" ± "))] for c in row[1:]] for row in table[2:]])
    assert cells.shape == (7, 4, 2)
    assert (cells[..., 0] < math.log(256) - 0.5).all()
    assert (cells[..., 1].amax(1) > 0).all()
    assert figure.read_bytes().startswith(b"\x89PNG")


def test_decoding_token_by_token_equals_the_full_pass(device):
    reverser = encoder_decoder.Reverser().to(device).eval()
    source = torch.randint(10, (2, 5), device=device)
    logits = torch.stack(list(reverser.generate(source)), 1)
    torch.testing.assert_close(logits, reverser(source, logits.argmax(-1)))


def test_a_model_with_norm_rotate_follows_the_unfused_loss_curve(monkeypatch):
    calls, fused = [], pe.norm_rotate
    monkeypatch.setattr(pe, "norm_rotate", lambda *a, **k: calls.append(1) or fused(*a, **k))
    ours, usual = rows(output_of(qk_norm, "--steps", 30), r"loss at \d+").T
    assert len(calls) == 30 * qk_norm.LAYERS and len(ours) == 11 and ours[-1] < 0.6 * ours[0]
    torch.testing.assert_close(ours, usual, rtol=0, atol=1e-4)


def test_the_recommender_follows_the_loss_of_plain_torch():
    found = re.findall(r"loss at \d+(.*)", output_of(recommender, "--steps", 20, "--items", 2000))
    plain, *ours = torch.tensor([[float(x) for x in row.split()] for row in found]).T
    assert len(plain) == 11 and plain[-1] < 0.6 * plain[0]
    torch.testing.assert_close(ours, [plain, plain], rtol=0, atol=2e-3)


def test_learned_frequencies_follow_the_loss_of_plain_torch():
    found = re.findall(r"loss at \d+(.*)", output_of(learn_frequencies, "--steps", 120))
    ours, plain, frozen = torch.tensor([[float(x) for x in row.split()] for row in found]).T
    assert len(ours) == 11 and ours[-1] < 0.15 * frozen[-1]
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-3)


def test_encoder_decoder_learns_to_reverse():
    output = output_of(encoder_decoder)
    assert int(re.search(r"reversed exactly: (\d+) of 500", output)[1]) >= 490
    before, after = output.splitlines()[0].split(" -> ")
    assert after == before[::-1]


def test_decoding_with_moved_keys_matches_a_recomputation(monkeypatch):
    output = output_of(decode, "--tokens", 200)
    assert 0 < float(re.search(r"in a logit: (\S+),", output)[1]) <= 1e-5

    def with_the_gain_again(self, keys, destination):
        decode.ROPE(keys, positions=torch.full((decode.HALF,), -decode.HALF), out=destination)

    monkeypatch.setattr(decode.Cache, "move", with_the_gain_again)
    with pytest.raises(SystemExit, match="the logits differ"):
        output_of(decode, "--tokens", 200)
