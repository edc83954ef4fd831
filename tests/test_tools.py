"""Fine-tuning, quantising, pruning and offloading, with the real tools.

The expected value is the same tool on a plain ``nn.Embedding``, then the float64 encoding.
"""

import copy
import inspect
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import pe_kernels as pe
from tests.support import watching
from tests.support.oracle import Part, Recipe, counting

peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")
ao = pytest.importorskip("torchao.quantization")
qat = pytest.importorskip("torchao.quantization.qat")

RECIPES = {
    "none": Recipe("none", 32),
    "sinusoidal": Recipe("sinusoidal", 32, (Part(32),)),
    "rotary": Recipe("rotary", 32, (Part(32, "half"),)),
    "learned": Recipe("learned", 32),
    "normalized": Recipe("normalized", 32),
    "axial": Recipe("rotary", 32, (Part(16, "half"), Part(16)), axial=(0, 1)),
}
IDS = torch.tensor([[0, 3, 29, 1, 3], [2, 0, 0, 3, 5]])
GRID = torch.tensor([[0, 1], [0, 2], [1, 0], [1, 1], [4, 2]])


class Model(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def forward(self, ids, **place):
        return self.embedding(ids, **place)


def adapted(model, config):
    model = peft.get_peft_model(model, config)
    torch.manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_embedding" in name or "trainable_tokens_delta" in name:
            nn.init.normal_(parameter, std=0.3)
    return model


def lora(model, name, **options):
    return adapted(model, peft.LoraConfig(target_modules=[name], r=2, **options))


def trainable_tokens(model, name):
    return adapted(model, peft.TrainableTokensConfig(target_modules=[name], token_indices=[0, 3]))


def int8(model, name):
    config = ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0))
    ao.quantize_(model, config, lambda module, path: path == name)
    return model


def int8_weight_only(model, name):
    ao.quantize_(model, ao.Int8WeightOnlyConfig(), lambda module, path: path == name)
    return model


def fake_quantised(model, name):
    config = qat.QATConfig(weight_config=qat.IntxFakeQuantizeConfig(torch.int4, group_size=8))
    ao.quantize_(model, config, lambda module, path: path == name)
    return model


def torch_ao(model, name):
    config = {name: torch.ao.quantization.float_qparams_weight_only_qconfig}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*deprecated")
        return torch.ao.quantization.quantize_dynamic(model, config)


def pruned(model, name):
    prune.l1_unstructured(model.get_submodule(name), "weight", 0.5)
    return model


def weight_normed(model, name):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*deprecated")
        nn.init.constant_(nn.utils.weight_norm(model.get_submodule(name)).weight_g, 2.0)
    return model


def offloaded(model, name):
    return accelerate.cpu_offload(model, torch.device("cpu"))


TOOLS = {
    "lora": lora,
    "merged": lambda model, name: lora(model, name).merge_and_unload(),
    "dora": lambda model, name: lora(model, name, use_dora=True),
    **{
        tool.__name__: tool
        for tool in (
            *(trainable_tokens, int8, int8_weight_only, fake_quantised, torch_ao),
            *(pruned, weight_normed, offloaded),
        )
    },
}


def expected_of(tool, weight, recipe, table):
    plain = tool(Model(nn.Embedding.from_pretrained(weight.clone(), freeze=False)), "embedding")
    place = (GRID, torch.tensor(2)) if recipe.axes else counting(5, 2)
    return recipe.apply(plain(IDS).double() * 3, *place, table)[0], plain


def parts(name):
    recipe = RECIPES[name]
    encoding, weight = recipe.build(), torch.randn(30, 32)
    table = encoding.weight.detach().double() if name == "learned" else None
    place = {"offset": 2, **({"positions": GRID} if recipe.axes else {})}
    return recipe, encoding, weight, table, place


def assert_like(y, expected):
    assert_close(y, expected, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("tool", TOOLS)
def test_encoded_is_right(tool, name):
    recipe, encoding, weight, table, place = parts(name)
    expected, plain = expected_of(TOOLS[tool], weight, recipe, table)
    lookup = nn.Embedding.from_pretrained(weight.clone(), freeze=False)
    model = TOOLS[tool](Model(pe.Encoded(lookup, encoding, scale=3.0)), "embedding.lookup")
    y = model(IDS, **place)
    assert_like(y, expected)
    trained = [each for each in plain.parameters() if each.requires_grad and not each.is_meta]
    if trained and expected.requires_grad:
        ours = [x for key, x in model.named_parameters() if x.requires_grad and "lookup" in key]
        grad = torch.randn(y.shape)
        assert_like(
            torch.autograd.grad(y, ours, grad), torch.autograd.grad(expected, trained, grad)
        )


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("tool", TOOLS)
def test_embedding_is_right_or_points_to_encoded(tool, name):
    recipe, encoding, weight, table, place = parts(name)
    # torch.ao goes by exact type, and leaves ours in float32.
    reference = (lambda model, name: model) if tool == "torch_ao" else TOOLS[tool]
    expected, _ = expected_of(reference, weight, recipe, table)
    model = Model(pe.Embedding.from_pretrained(weight.clone(), encoding, freeze=False, scale=3.0))
    rebuilds = tool in ("dora", "trainable_tokens", "fake_quantised")
    if rebuilds or (tool == "lora" and recipe.kind == "rotary"):
        with pytest.raises(TypeError, match=r"pe\.Encoded"):
            TOOLS[tool](model, "embedding")(IDS, **(place if "ora" in tool else {}))
    else:
        assert_like(TOOLS[tool](model, "embedding")(IDS, **place), expected)


@pytest.mark.parametrize("encoding", [pe.Sinusoidal(32), pe.Rotary(32, layout="half")])
def test_lora_compiles(encoding):
    model = lora(Model(pe.Encoded(nn.Embedding(30, 32), encoding, scale=3.0)), "lookup")
    torch.compiler.reset()
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(IDS), model(IDS))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_lora_on_an_embedding_is_right_or_refused_as_it_is_eagerly(fullgraph):
    def compiled(encoding, **options):
        model = lora(Model(pe.Embedding(30, 32, encoding, scale=3.0)), "embedding", **options)
        torch.compiler.reset()
        return torch.compile(model, fullgraph=fullgraph, backend="eager")(IDS), model

    y, model = compiled(pe.Sinusoidal(32))
    assert_like(y, model.merge_and_unload()(IDS))
    for encoding, use_dora in ((pe.Sinusoidal(32), True), (pe.Rotary(32, layout="half"), False)):
        with pytest.raises(Exception if fullgraph else TypeError, match=r"pe\.Encoded"):
            compiled(encoding, use_dora=use_dora)


def test_lora_is_refused_only_while_an_embedding_drops_out():
    model = lora(Model(pe.Embedding(30, 32, pe.Sinusoidal(32), dropout=0.5)), "embedding")
    with pytest.raises(TypeError, match=r"pe\.Encoded"):
        model.train()(IDS)
    assert_like(model.eval()(IDS), model.merge_and_unload()(IDS))


@pytest.mark.parametrize("name", ["TinyLoraConfig", "HiraConfig", "OFTConfig"])
def test_other_adapters_are_refused_as_they_wrap_an_embedding(name):
    config = getattr(peft, name)(target_modules=["embedding"])
    with pytest.raises(TypeError, match=r"peft\.tuners.*pe\.Encoded"):
        peft.get_peft_model(Model(pe.Embedding(64, 32, None, scale=2.0)), config)


def test_an_embedding_that_only_looks_up_takes_any_tool():
    weight = torch.randn(30, 32)
    ours, theirs = pe.Embedding.from_pretrained(weight, None), nn.Embedding.from_pretrained(weight)
    assert_close(*(trainable_tokens(Model(each), "embedding")(IDS) for each in (ours, theirs)))


def test_lora_leaves_padding_without_a_position():
    lookup = nn.Embedding(30, 32, padding_idx=0)
    model = lora(Model(pe.Encoded(lookup, pe.Sinusoidal(32), encode_padding=False)), "lookup")
    y = model(IDS)
    assert_close(y[1, 1], y[0, 0])
    assert_close(model.merge_and_unload()(IDS), y)


def test_ordinary_use_of_an_embedding_is_not_refused():
    embedding = pe.Embedding(30, 32, pe.Sinusoidal(32))
    embedding.max_norm = 1.0
    assert "max_norm=1.0" in repr(copy.deepcopy(embedding))
    assert dict(inspect.getmembers(embedding))["norm_type"] == 2
    assert not hasattr(embedding, "base_layer")
    saving = peft.LoraConfig(target_modules=["head"], modules_to_save=["embedding"])
    model = Model(embedding)
    model.head = nn.Linear(2, 2)
    assert_close(peft.get_peft_model(model, saving)(IDS), embedding(IDS))


def around(kind, learned):
    weight = torch.linspace(-1, 1, 960).view(30, 32)
    if kind == "Encoded":
        return Model(pe.Encoded(nn.Embedding.from_pretrained(weight), learned, scale=3.0)), weight
    return Model(pe.Embedding.from_pretrained(weight, learned, scale=3.0)), weight


@pytest.mark.parametrize("kind", ["Embedding", "Encoded"])
@pytest.mark.parametrize("tool", ["pruned", "weight_normed", "offloaded", "int8_weight_only"])
def test_a_learned_table_follows_its_tool(kind, tool):
    table = torch.randn(9, 32)
    plain = TOOLS[tool](Model(nn.Embedding.from_pretrained(table.clone(), False)), "embedding")
    model, weight = around(kind, pe.Learned.from_pretrained(table.clone(), freeze=False))
    model = TOOLS[tool](model, "embedding.encoding")
    for _ in range(2):
        y = model(IDS, offset=2)
        assert_close(y, 3 * weight[IDS] + plain(torch.arange(2, 7)))
        if y.requires_grad:
            y.sum().backward()


@pytest.mark.parametrize("kind", ["Embedding", "Encoded"])
def test_a_pruned_table_has_the_rows_that_were_loaded(kind):
    saved, model = (pruned(around(kind, pe.Learned(9, 32))[0], "embedding.encoding") for _ in "ab")
    model.load_state_dict(saved.state_dict())
    learned = saved.embedding.encoding
    rows = (learned.weight_orig * learned.weight_mask)[:5]
    assert_close(model(IDS), 3 * model.embedding.weight[IDS] + rows)


@pytest.mark.parametrize("kind", ["Embedding", "Encoded"])
@pytest.mark.parametrize("tool", ["lora", "trainable_tokens", "fake_quantised"])
def test_a_learned_table_that_was_replaced_is_refused(kind, tool):
    model = TOOLS[tool](around(kind, pe.Learned(9, 32))[0], "embedding.encoding")
    with pytest.raises(TypeError, match="exclude it from that tool"):
        model(IDS)


def test_it_fuses_again_when_offloading_ends():
    model = Model(pe.Encoded(nn.Embedding(30, 32), pe.Learned(9, 32)))
    expected = model(IDS)
    accelerate.hooks.remove_hook_from_submodules(offloaded(model, None))
    assert watching.ops(model, IDS) == ["pe_kernels.embed"]
    assert_close(model(IDS), expected)


def test_a_relative_bias_that_a_checkpoint_lacks_is_initialised(tmp_path, request):
    transformers = pytest.importorskip("transformers")

    class WithBias(transformers.LlamaModel):
        def __init__(self, config):
            super().__init__(config)
            self.bias = pe.RelativeBias(64)

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 4}
    config = transformers.LlamaConfig(num_hidden_layers=1, initializer_range=1.0, **sizes)
    transformers.LlamaModel(config).save_pretrained(tmp_path / "without")
    torch.use_deterministic_algorithms(True)  # which fills empty memory with NaN
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    model = WithBias.from_pretrained(tmp_path / "without")
    assert 0.018 < model.bias.weight.std() < 0.022

    model.save_pretrained(tmp_path / "with")
    assert torch.equal(WithBias.from_pretrained(tmp_path / "with").bias.weight, model.bias.weight)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, rope: pe.split_qkv(x, rope, heads=(2, 1), offset=3),
        lambda x, rope: pe.norm_rotate(x[..., :8], x[..., 8:16], rope, offset=3),
        lambda x, rope: [pe.embed(IDS, x[0, :, :8].repeat(6, 1), rope, offset=3)],
    ],
    ids=["split_qkv", "norm_rotate", "embed"],
)
def test_a_rotation_that_peft_saves_is_called(function):
    x, model = torch.randn(2, 5, 32), nn.ModuleDict({"head": nn.Linear(2, 2)})
    model.rope = pe.LearnedRotary(torch.rand(4), layout="half")
    peft.get_peft_model(model, peft.LoraConfig(target_modules=["head"], modules_to_save=["rope"]))
    trained, twin = (
        model.rope.modules_to_save["default"],
        pe.LearnedRotary([0.5] * 4, layout="half"),
    )
    trained.load_state_dict(twin.state_dict())
    found, expected = function(x, model.rope), function(x, twin)
    assert_close(found, expected)
    for y in (found[0], expected[0]):
        y.sin().sum().backward()
    assert_close(trained.frequencies.grad, twin.frequencies.grad)
