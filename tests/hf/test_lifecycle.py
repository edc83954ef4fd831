"""A patched model is copied, saved and trained like any other."""

import copy
import functools
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pe_kernels import hf
from tests.hf import tiny

FAMILIES = ["llama", "qwen3", "marian", "m2m_100", "whisper"]


def build(family):
    """A model and its inputs."""
    if family in tiny.DECODERS:
        return tiny.decoder(family), {"input_ids": tiny.ids()}
    inputs = (
        {"input_features": torch.randn(2, 4, 40)} if family == "whisper" else tiny.left_padded()
    )
    return tiny.seq2seq(family), inputs | {"decoder_input_ids": tiny.ids()}


@torch.no_grad()
def run(model, inputs):
    return model(**inputs).logits


def test_names_of_what_was_replaced():
    model = tiny.decoder()
    names = ["model.layers.0.self_attn", "model.layers.1.self_attn", "model.rotary_emb"]
    assert hf.patch(model) == names
    assert hf.unpatch(model) == names


@pytest.mark.parametrize("family", FAMILIES)
def test_twice_is_once_and_unpatch_is_exact(family):
    model, inputs = build(family)
    expected, stock = run(model, inputs), tiny.snapshot(model)
    assert hf.patch(model)
    once = tiny.snapshot(model)
    assert hf.patch(model) == []
    assert tiny.snapshot(model) == once != stock
    tiny.assert_same(run(model, inputs), expected)
    assert hf.unpatch(model)
    assert hf.unpatch(model) == []
    assert tiny.snapshot(model) == stock
    assert torch.equal(run(model, inputs), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_other_models_and_transformers_are_unaffected(family):
    other, inputs = build(family)
    expected = run(other, inputs)
    scopes = [sys.modules[type(other).__module__], *{type(each) for each in other.modules()}]
    model = copy.deepcopy(other)
    before = [dict(vars(each)) for each in scopes]
    hf.patch(model)
    run(model, inputs)
    assert [dict(vars(each)) for each in scopes] == before
    assert torch.equal(run(other, inputs), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_saved_while_patched_loads_without_the_patch(family, tmp_path):
    stock, inputs = build(family)
    patched = tiny.patched_copy(stock)
    assert list(patched.state_dict()) == list(stock.state_dict())
    patched.load_state_dict(stock.state_dict())
    patched.save_pretrained(tmp_path)
    loaded, report = type(stock).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(run(loaded, inputs), run(stock, inputs))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_patched_and_independent(family, clone):
    model, inputs = build(family)
    stock = run(model, inputs)
    names = hf.patch(model)
    expected, copied = run(model, inputs), clone(model)
    hf.unpatch(model)
    for weight in model.parameters():
        weight.data.zero_()
    assert torch.equal(run(copied, inputs), expected)
    assert hf.unpatch(copied) == names
    assert torch.equal(run(copied, inputs), stock)


def test_pickles_load_in_a_fresh_process(tmp_path):
    cases = [build(family) for family in FAMILIES]
    cases[0][1]["position_ids"] = torch.arange(9)[None] + 2**30  # which stock gets wrong
    models = [(tiny.patched_copy(model), inputs) for model, inputs in cases]
    torch.save([(*case, run(*case)) for case in models], tmp_path / "models.pt")
    script = (
        "import sys, torch\n"
        "for model, inputs, expected in torch.load(sys.argv[1], weights_only=False):\n"
        "    torch.testing.assert_close(model(**inputs).logits, expected, rtol=0, atol=1e-4)"
    )
    command = [sys.executable, "-c", script, tmp_path / "models.pt"]
    subprocess.run(command, check=True, cwd=Path(hf.__file__).parents[2])


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
def test_a_pickle_names_one_function_of_this_package(family):
    model = tiny.patched_copy(tiny.decoder(family)).bfloat16()
    tiny.output(model)
    steps = pickletools.genops(pickle.dumps(model, protocol=2))
    names = {name for step, name, _ in steps if step.name == "GLOBAL" and "pe_kernels" in name}
    assert names == {"pe_kernels.hf.subclasses blank"}


def gradients(model):
    model(tiny.ids(), labels=tiny.ids(), use_cache=False).loss.backward()
    return torch.cat([each.grad.flatten() for each in model.parameters()])


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    stock = tiny.decoder(family).train()
    patched = tiny.patched_copy(stock)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tiny.assert_same(gradients(patched), gradients(stock))


@pytest.mark.parametrize("family", ["llama", "qwen3", "cohere", "gpt_neox"])
@pytest.mark.parametrize("autocast", [True, False])
def test_bfloat16_is_as_close_to_float32_as_stock(family, autocast):
    stock = tiny.decoder(family, initializer_range=0.1)
    exact = gradients(copy.deepcopy(stock))
    stock = stock if autocast else stock.bfloat16()
    patched = tiny.patched_copy(stock)
    with torch.autocast("cpu", enabled=autocast):
        ours, theirs = ((gradients(model) - exact).norm() for model in (patched, stock))
        assert tiny.generate(patched, **tiny.left_padded()).isfinite().all()
    # Both are rounding noise, of which the rotation is a small part.
    assert ours < 1.5 * theirs


def test_hooks_and_outputs_survive():
    stock = tiny.decoder(attn_implementation="eager")
    patched, calls = copy.deepcopy(stock), []
    attention = patched.model.layers[0].self_attn
    attention.register_forward_hook(lambda *args: calls.append(args))
    # How accelerate wraps the modules of a model that is spread over devices.
    attention._old_forward = attention.forward
    attention.forward = functools.partial(lambda m, **kwargs: m._old_forward(**kwargs), attention)
    expected = stock(tiny.ids(), output_attentions=True).attentions
    for change in (hf.patch, hf.unpatch):
        change(patched)
        actual = patched(tiny.ids(), output_attentions=True).attentions
        tiny.assert_same(torch.stack(actual), torch.stack(expected))
    assert len(calls) == 2


def test_a_subclass_of_a_patched_class_keeps_its_own_code():
    outputs = []
    for model in tiny.both("qwen3"):

        class Halved(type(model.model.layers[0].self_attn)):
            def forward(self, *args, **kwargs):
                return super().forward(*args, **kwargs)[0] / 2, None

        torch.manual_seed(0)
        model.model.layers[0].self_attn = Halved(model.config, 0)
        outputs.append(tiny.output(copy.deepcopy(model)))
    tiny.assert_same(*outputs)


def test_a_patched_class_is_of_its_own_library():
    """Or transformers would take a patched model for custom code, and save it with other keys."""
    ours, theirs = (type(model.model.layers[0].self_attn) for model in tiny.both())
    assert (ours.__module__, ours.__name__) == (theirs.__module__, theirs.__name__)


def test_a_first_call_leaves_the_random_numbers_of_other_threads_alone(monkeypatch):
    model = tiny.patched_copy(tiny.decoder("qwen3", head_dim=12))
    monkeypatch.setattr(torch, "set_rng_state", lambda state: pytest.fail("it was rewound"))
    before = torch.get_rng_state()
    assert tiny.launches(model) == (2, 0)
    assert torch.equal(torch.get_rng_state(), before)


def test_unpatch_refuses_a_class_that_was_changed_again():
    model = tiny.patched_copy(tiny.decoder())
    attention = model.model.layers[1].self_attn
    attention.__class__ = type("Sharded", (type(attention),), {})
    before = tiny.snapshot(model)
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn: it became a Sharded"):
        hf.unpatch(model)
    assert tiny.snapshot(model) == before


def test_an_edit_of_a_patched_class_stays_with_the_models_that_had_it():
    edited, stock = tiny.both("mistral")
    cls = type(edited.model.layers[0].self_attn)
    forward = cls.forward
    cls.forward = lambda *args, **kwargs: (2 * forward(*args, **kwargs)[0], None)
    expected = tiny.output(edited)
    assert not torch.allclose(expected, tiny.output(stock), atol=1e-2)
    assert torch.equal(tiny.output(copy.deepcopy(edited)), expected)
    hf.unpatch(edited)
    later = tiny.patched_copy(stock)
    tiny.assert_same(tiny.output(later), tiny.output(stock))
    assert tiny.launches(later) == (0, 2)
