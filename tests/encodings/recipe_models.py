"""For each model in docs/models.md: the names that its recipe reads, and its own result."""

import copy
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch

B, S, V, PAD, PAST, HEADS = 2, 6, 11, 1, 3, 3
SMALL = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
MODELS = {}


@dataclass
class Case:
    names: dict
    expected: object
    state: dict | None = None  # loaded into the encoding
    view: Callable = lambda result: result  # the part of ours that must equal `expected`
    # These models round each angle to float32 a few times, and no angle here passes 40.
    tolerance: float = 3e-5
    gradients: dict = field(default_factory=dict)  # of `loss`, by an expression for each leaf


def needs_the_cache_argument():
    pytest.importorskip(
        "transformers", minversion="5.27", reason="`cache=` needs transformers 5.27"
    )


def loss(y):
    return y.sin().sum()


def trained_case(names, y, leaves, state=None):
    gradients = torch.autograd.grad(loss(y), list(leaves.values()))
    return Case(names, y.detach(), state, gradients=dict(zip(leaves, gradients, strict=True)))


def model(name, *args, **kwargs):
    def register(function):
        MODELS[name] = partial(function, *args, **kwargs)
        return function

    return register


def code(family):
    pytest.importorskip("transformers", minversion="5")
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def configure(name, **values):
    transformers = pytest.importorskip("transformers", minversion="5")
    return getattr(transformers, f"{name}Config")(**copy.deepcopy(values))  # it writes to dicts


def diffusers(module="embeddings"):
    return pytest.importorskip(f"diffusers.models.{module}")


def tokens(width):
    ids = torch.randint(2, V, (B, S))
    ids[0, :2] = ids[1, -1] = PAD
    return {
        **{"ids": ids, "weight": torch.randn(V, width), "x": torch.randn(B, S, width)},
        **{"D": width, "s": width**0.5, "pad": PAD, "past": PAST, "mask": (ids != PAD).long()},
    }


def scaled(names):
    return names["weight"][names["ids"]] * names["s"]


# Sinusoids. An odd width is used wherever the model allows one, since conventions differ there.


@model("DistilBERT")
def distilbert():
    names, table = tokens(15), torch.empty(S, 15)
    code("distilbert").create_sinusoidal_embeddings(S, 15, table)
    return Case(names, names["weight"][names["ids"]] + table)


@model("Marian", "marian", "Marian")
@model("Pegasus", "pegasus", "Pegasus")
def marian(family, prefix):
    names, module = tokens(15), getattr(code(family), f"{prefix}SinusoidalPositionalEmbedding")
    positions = module(20, 15)
    positions.weight.copy_(positions.create_weight())
    return Case(names, scaled(names) + positions((B, S), PAST))


def fairseq_table(family, prefix):
    return getattr(code(family), f"{prefix}SinusoidalPositionalEmbedding")(40, 15, PAD)


@model("M2M100", "m2m_100", "M2M100")
@model("NLLB-MoE", "nllb_moe", "NllbMoe")
def m2m100(family, prefix):
    names = tokens(15)
    return Case(names, scaled(names) + fairseq_table(family, prefix)(names["ids"], None, PAST))


@model("M2M100 from embeddings")
def m2m100_from_embeddings():
    names = tokens(15)
    return Case(names, names["x"] + fairseq_table("m2m_100", "M2M100")(None, names["x"], PAST))


@model("Speech2Text decoder")
def speech_decoder():
    names, table = tokens(15), fairseq_table("speech_to_text", "Speech2Text")
    return Case(names, scaled(names) + table(names["ids"], PAST))


@model("Speech2Text encoder")
def speech_encoder():
    names, table = tokens(15), fairseq_table("speech_to_text", "Speech2Text")
    return Case(names, names["s"] * names["x"] + table(names["mask"].ne(1).long()))


@model("XGLM")
def xglm():
    names = tokens(15) | {"p": torch.randint(30, (B, S))}
    return Case(names, scaled(names) + fairseq_table("xglm", "XGLM")(names["p"]))


@model("Whisper encoder")
def whisper():
    names = tokens(16)
    return Case(names, names["x"] + code("whisper").sinusoids(S, 16))


@model("Diffusion timesteps")
def timesteps():
    times = torch.tensor([0.0, 0.37, 12.5])
    options = [
        {"max_period": 500, "downscale_freq_shift": 1, "flip_sin_to_cos": False, "scale": 1},
        {"max_period": 10000, "downscale_freq_shift": 0, "flip_sin_to_cos": True, "scale": 2.5},
    ]
    table = diffusers().get_timestep_embedding
    return [
        Case({"D": 15, "timesteps": times, **each}, table(times, 15, **each)) for each in options
    ]


@model("MAE")
def mae():
    config = configure("ViTMAE", hidden_size=16, num_attention_heads=2, image_size=6, patch_size=2)
    embeddings, x = code("vit_mae").ViTMAEEmbeddings(config), torch.randn(B, 9, 16)
    embeddings.initialize_weights()
    assert not embeddings.position_embeddings[:, 0].any()
    return Case({"D": 16, "H": 3, "W": 3, "x": x}, x + embeddings.position_embeddings[:, 1:])


@model("DiT")
def dit():
    x, options = torch.randn(B, 15, 16), {"base_size": 8, "interpolation_scale": 1.5}
    table = diffusers().get_2d_sincos_pos_embed(16, (3, 5), output_type="pt", **options)
    return Case({"D": 16, "H": 3, "W": 5, "x": x, **options}, x + table.float())


@model("DETR", "detr", "Detr", real_only=False)
@model("Deformable DETR", "deformable_detr", "DeformableDetr", real_only=True)
def detr(family, prefix, real_only):
    mask = torch.ones(B, 4, 5, dtype=torch.bool)
    mask[1, 3:], mask[1, :, 2:] = False, False
    module = getattr(code(family), f"{prefix}SinePositionEmbedding")(8, normalize=True)
    table = module((B, 16, 4, 5), torch.device("cpu"), torch.float32, mask).permute(0, 2, 3, 1)
    kept = mask if real_only else torch.ones_like(mask)
    return Case({"D": 16, "mask": mask}, table[kept], view=lambda ours: ours[kept])


@model("CogVideoX")
def cogvideox():
    x = torch.randn(B, 24, 32)
    table = diffusers().get_3d_sincos_pos_embed(32, (4, 3), 2, 1.875, 1.25, output_type="pt")
    names = {"D": 32, "T": 2, "H": 3, "W": 4, "spatial_scale": 1.875, "temporal_scale": 1.25}
    return Case(names | {"x": x}, x + table.flatten(0, 1).float())


# Rotations


def heads(width, seq_dim=2):
    q, k = (torch.randn(B, count, S, width).movedim(2, seq_dim) for count in (4, 2))
    return q, k, torch.randint(1, 40, (B, S))


def rope(theta=500.0, **values):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": theta, **values}}


def stretched(rope_type, **values):
    return rope(rope_type=rope_type, original_max_position_embeddings=64, **values)


_LONGROPE = {
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 16,
    **rope(rope_type="longrope", short_factor=[1.5] * 16, long_factor=[*map(float, range(1, 17))]),
}
_LLAMA3 = stretched("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
_DYNAMIC = {"max_position_embeddings": 16, **rope(rope_type="dynamic", factor=4.0)}
_YARN = stretched("yarn", factor=4.0, beta_fast=8.0, truncate=False)
_MLA = {"qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "kv_lora_rank": 20}


@model("Llama", "llama", "Llama", **rope())
@model("GPT-NeoX", "gpt_neox", "GPTNeoX", **rope(partial_rotary_factor=1.0))
@model("Llama 3.1", "llama", "Llama", **_LLAMA3)
@model("Llama linear", "llama", "Llama", **rope(rope_type="linear", factor=4.0))
@model("Llama dynamic", "llama", "Llama", **_DYNAMIC)
@model("GPT-OSS", "gpt_oss", "GptOss", head_dim=32, **_YARN)
@model("Phi-3", "phi3", "Phi3", **_LONGROPE)
@model("Pythia", "gpt_neox", "GPTNeoX")
@model("GLM-4 MoE", "glm4_moe", "Glm4Moe")
@model("GLM", "glm", "Glm", head_dim=32)
@model("GLM-4", "glm4", "Glm4", head_dim=32)
@model("Cohere", "cohere", "Cohere")
@model("Helium", "helium", "Helium", head_dim=32)
@model("ERNIE 4.5", "ernie4_5", "Ernie4_5", head_dim=32)
@model("BLT", "blt", "Blt", part="GlobalTransformer")
@model("NanoChat", "nanochat", "NanoChat", **rope())
def llama_like(family, prefix, part="", **values):
    config, module = configure(prefix + part, **SMALL, **values), code(family)
    q, k, p = heads(32)
    cos, sin = getattr(module, f"{prefix}RotaryEmbedding")(config)(q, p)
    names = {"config": config, "d": 32, "base": 500.0, "length": int(p.max()) + 1}
    return Case(names | {"q": q, "k": k, "p": p}, module.apply_rotary_pos_emb(q, k, cos, sin))


def with_rest(turned, q, k):
    pairs = zip(turned, (q, k), strict=True)
    return tuple(torch.cat((part, x[..., part.shape[-1] :]), -1) for part, x in pairs)


@model("Phi")
def phi():
    config, module, (q, k, p) = configure("Phi", **SMALL), code("phi"), heads(32)
    count = module.PhiAttention(config, 0).rotary_ndims
    tables = module.PhiRotaryEmbedding(config)(q, p)
    turned = module.apply_rotary_pos_emb(q[..., :count], k[..., :count], *tables)
    return Case({"config": config, "q": q, "k": k, "p": p}, with_rest(turned, q, k))


@model("GPT-J")
def gptj():
    config, module, (q, k, p) = configure("GPTJ", rotary_dim=8), code("gptj"), heads(32, 1)
    sin, cos = module.create_sinusoidal_positions(40, 8)[p].chunk(2, -1)
    turned = [module.apply_rotary_pos_emb(x[..., :8], sin, cos) for x in (q, k)]
    return Case({"config": config, "q": q, "k": k, "p": p}, with_rest(turned, q, k))


@model("Llama 4")
def llama4():
    config, module = configure("Llama4Text", head_dim=32), code("llama4")
    q, k, p = heads(32, 1)
    turned = module.apply_rotary_emb(q, k, module.Llama4TextRotaryEmbedding(config)(q, p))
    return Case({"config": config, "q": q, "k": k, "p": p}, turned)


def latent(config):
    q, k, p = heads(20)[0], torch.randn(B, 1, S, 28), torch.randint(40, (B, S))
    return q, k, p, {"config": config, "q": q, "k": k, "p": p}


@model("DeepSeek V2")
def deepseek_v2():
    config, module = configure("DeepseekV2", **_MLA), code("deepseek_v2")
    q, k, p, names = latent(config)
    table = module.DeepseekV2RotaryEmbedding(config)(q, p)
    tails = module.apply_rotary_emb(q[..., -8:], k[..., -8:], table)
    pairs = zip((q, k), tails, strict=True)
    return Case(names, tuple(torch.cat((x[..., :-8], tail), -1) for x, tail in pairs))


@model("DeepSeek V3")
def deepseek_v3():
    def scores(pair):
        return pair[0][..., -8:] @ pair[1][..., -8:].mT / 8

    module = code("deepseek_v3")
    yarn = stretched("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.7)
    applies = {True: module.apply_rotary_pos_emb_interleave, False: module.apply_rotary_pos_emb}
    cases = []
    for interleave, apply in applies.items():
        config = configure("DeepseekV3", rope_interleave=interleave, **_MLA, **yarn)
        q, k, p, names = latent(config)
        tables = module.DeepseekV3RotaryEmbedding(config)(q, p)
        cases.append(Case(names, scores(apply(q[..., -8:], k[..., -8:], *tables)), view=scores))
    return cases


@model("Gemma 3")
def gemma3():
    config = configure("Gemma3Text", head_dim=32, rope_scaling={"rope_type": "linear", "factor": 8})
    module, cases = code("gemma3"), []
    for layer_type in ("full_attention", "sliding_attention"):
        q, k, p = heads(32)
        tables = module.Gemma3RotaryEmbedding(config)(q, p, layer_type)
        names = {"config": config, "layer_type": layer_type, "q": q, "k": k, "p": p}
        cases.append(Case(names, module.apply_rotary_pos_emb(q, k, *tables)))
    return cases


@model("Gemma 4")
def gemma4():
    config = configure("Gemma4Text", head_dim=16, global_head_dim=32)
    module, cases = code("gemma4"), []
    for layer_type, width in (("full_attention", 32), ("sliding_attention", 16)):
        q, k, p = heads(width)
        tables = module.Gemma4TextRotaryEmbedding(config)(q, p, layer_type)
        names = {"config": config, "layer_type": layer_type, "q": q, "k": k, "p": p}
        cases.append(Case(names, tuple(module.apply_rotary_pos_emb(x, *tables) for x in (q, k))))
    return cases


@model("Qwen2-VL", "qwen2_vl", "Qwen2VL", "Qwen2VLRotaryEmbedding", [4, 5, 7])
@model("Qwen3-VL", "qwen3_vl", "Qwen3VL", "Qwen3VLTextRotaryEmbedding", [9, 4, 3], head_dim=32)
def mrope(family, prefix, rotary, sections, **values):
    config = configure(prefix, text_config=SMALL | values | rope(mrope_section=sections))
    module, (q, k, _), ids = code(family), heads(32), torch.randint(40, (3, B, S))
    tables = getattr(module, rotary)(config.text_config)(q, ids)
    names = {"config": config, "q": q, "k": k, "position_ids": ids}
    return Case(names, module.apply_rotary_pos_emb(q, k, *tables))


def vision(name, **values):
    config = configure(name, **values)
    return config, {"d": 32, "base": config.rope_parameters["rope_theta"]}


@model("Qwen2-VL vision")
def qwen2_vision():
    module, (config, names) = code("qwen2_vl"), vision("Qwen2VLVision", embed_dim=64, num_heads=2)
    (q, k), p = torch.randn(2, S, 2, 32), torch.randint(40, (S, 2))
    tables = module.Qwen2VLVisionRotaryEmbedding(config)(q, p)
    return Case(names | {"q": q, "k": k, "p": p}, module.apply_rotary_pos_emb_vision(q, k, *tables))


@model("Pixtral")
def pixtral():
    module, (config, names) = code("pixtral"), vision("PixtralVision", **SMALL)
    (q, k, _), p = heads(32), torch.cartesian_prod(torch.arange(2), torch.arange(3))
    tables = module.PixtralVisionRotaryEmbedding(config)(q, p)
    turned = module.apply_rotary_pos_emb(q, k, *tables, unsqueeze_dim=0)
    return Case(names | {"q": q, "k": k, "H": 2, "W": 3}, turned)


@model("Gemma 4 vision")
def gemma4_vision():
    module, (config, names) = code("gemma4"), vision("Gemma4Vision", head_dim=32)
    (q, k, _), p = heads(32, 1), torch.randint(40, (B, S, 2))
    tables = module.Gemma4VisionRotaryEmbedding(config)(q, p)
    turned = tuple(module.apply_multidimensional_rope(x, *tables, p) for x in (q, k))
    return Case(names | {"q": q, "k": k, "p": p}, turned)


@model("Flux")
def flux():
    (q, k, _), p = heads(128, 1), torch.rand(S, 3) * 40
    tables = diffusers("transformers.transformer_flux").FluxPosEmbed(10000, [16, 56, 56])(p)
    turned = tuple(diffusers().apply_rotary_emb(x, tables, sequence_dim=1) for x in (q, k))
    return Case({"q": q, "k": k, "p": p}, turned)


# Learned rows and scales


def layer_case(names, module, y, *children):
    """With the gradients of the parameters of those children. The recipe gets a copy, as ``m``."""
    weights = {
        f"m.get_parameter({name!r})": weight
        for name, weight in module.named_parameters()
        if name.startswith(children or "")
    }
    return trained_case(names | {"m": copy.deepcopy(module)}, y, weights)


def randomized(module):
    """A checkpoint's padding row need not be zero, nor its norm's weight one."""
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return module.eval()


def layer_names():
    at = torch.arange(PAST, PAST + S)[None]
    return tokens(16) | {"types": torch.randint(2, (B, S)), "p": at}


def decoder_case(network, names, *children):
    """What a decoder feeds its first layer for ``ids``, after ``PAST`` cached tokens."""
    needs_the_cache_argument()
    names["mask"] = torch.cat((torch.ones(B, PAST, dtype=torch.long), names["mask"]), 1)
    before = torch.full((len(names["ids"]), PAST), 2)
    cache = randomized(network)(input_ids=before, use_cache=True).past_key_values
    unhooked = copy.deepcopy(network)
    options = {"attention_mask": names["mask"], "output_hidden_states": True}
    y = network(input_ids=names["ids"], cache=cache, **options).hidden_states[0]
    case = layer_case(names, network, y, *children)
    case.names["m"] = unhooked
    return case


@model("GPT-2")
@torch.enable_grad()
def gpt2():
    config = configure("GPT2", vocab_size=V, n_embd=16, n_head=2, n_layer=1, n_positions=20)
    return decoder_case(code("gpt2").GPT2Model(config), layer_names(), "wte", "wpe")


@model("OPT")
@torch.enable_grad()
def opt():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "ffn_dim": 4}
    network = code("opt").OPTDecoder(configure("OPT", vocab_size=V, **sizes))
    return decoder_case(network, layer_names(), "embed_")


@model("BART")
@torch.enable_grad()
def bart():
    sizes = {"d_model": 16, "decoder_attention_heads": 2, "decoder_layers": 1, "encoder_layers": 1}
    config = configure("Bart", vocab_size=V, scale_embedding=True, **sizes)
    return decoder_case(code("bart").BartDecoder(config), layer_names(), "embed_", "layernorm_emb")


@model("MusicGen")
@torch.enable_grad()
def musicgen():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "ffn_dim": 4}
    config = configure("MusicgenDecoder", vocab_size=V, pad_token_id=V, bos_token_id=V, **sizes)
    names = layer_names() | {"codes": torch.randint(V, (B, 4, S))}
    names["ids"] = names["codes"].flatten(0, 1)
    return decoder_case(code("musicgen").MusicgenDecoder(config), names, "embed_tokens")


@model("BERT", "bert", "Bert")
@model("RoBERTa", "roberta", "Roberta")
@model("LayoutLM", "layoutlm", "LayoutLM")
@model("ModernBERT", "modernbert", "ModernBert")
@torch.enable_grad()
def bert(family, prefix):
    config = configure(
        prefix, vocab_size=V, hidden_size=16, num_attention_heads=2, pad_token_id=PAD
    )
    module, names = randomized(getattr(code(family), f"{prefix}Embeddings")(config)), layer_names()
    box = torch.randint(6, (B, S, 4)).sort().values
    given = {"token_type_ids": names["types"]}
    given |= {"position_ids": names["p"]} if family != "roberta" else {}
    given |= {"bbox": box} if family == "layoutlm" else {}
    y = module(names["ids"], **{} if family == "modernbert" else given)
    return layer_case(
        names | dict(zip(("x0", "y0", "x1", "y1"), box.unbind(-1), strict=True)), module, y
    )


@model("Gemma")
def gemma():
    module = code("gemma").GemmaTextScaledWordEmbedding(V, 48, PAD, 48**0.5).bfloat16()
    names = tokens(48) | {"weight": module.weight}
    return Case(names, module(names["ids"]), tolerance=0)


# Biases


class Constant(torch.nn.Module):
    """In the place of a projection."""

    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        return self.value


def attention_inputs(heads, length, past):
    """With padding at either end, and a cache that holds the first keys."""
    q, k, v = (torch.randn(B, heads, n, 4).requires_grad_() for n in (length, *[past + length] * 2))
    mask = torch.ones(B, past + length, dtype=torch.long)
    mask[0, :2] = mask[1, -2:] = 0
    cache = pytest.importorskip("transformers").DynamicCache()
    cache.update(k[:, :, :past], v[:, :, :past], 0)
    names = {"q": q, "k": k, "v": v, "heads": heads, "past": past, "mask": mask}
    names["seen"] = mask.bool()[:, None, None]
    new = [x[:, :, -length:].transpose(1, 2) for x in (q, k, v)]
    return names, new, cache, torch.zeros(B, length, 4 * heads)


def attention_case(names, y, weight=None):
    leaves = {name: names[name] for name in "qkv"} | (
        {} if weight is None else {"enc.weight": weight}
    )
    y = y.unflatten(-1, (names["heads"], -1)).transpose(1, 2)
    return trained_case(names, y, leaves, None if weight is None else {"weight": weight})


def added(seen):
    return torch.where(seen, 0.0, -torch.inf)


@model("BLOOM", "bloom")
@model("MPT", "mpt")
@torch.enable_grad()
def alibi(family):
    cases = []
    for heads in (1, 3, 8, 12, 112):
        names, new, cache, x = attention_inputs(heads, S, PAST)
        seen = torch.ones(S, PAST + S, dtype=torch.bool).tril(PAST) & names["seen"]
        if family == "mpt":
            own = code("mpt").MptAttention(configure("Mpt", d_model=4 * heads, n_heads=heads), 0)
            own.Wqkv, own.out_proj = Constant(torch.stack(new, 2).flatten(2)), torch.nn.Identity()
            y = own(x, code("mpt").build_mpt_alibi_tensor(heads, PAST + S), cache, ~seen)[0]
        else:
            config = configure("Bloom", hidden_size=4 * heads, n_head=heads)
            own = code("bloom").BloomAttention(config, 0)
            own.query_key_value = Constant(torch.stack(new, 3).flatten(2))
            own.dense = torch.nn.Identity()
            bias = code("bloom").build_alibi_tensor(names["mask"], heads, torch.float32)
            y = own(x, x, bias, added(seen), cache)[0]
        cases.append(attention_case(names, y))
    return cases


def without_projections(attention, new):
    attention.q, attention.k, attention.v = (Constant(x.flatten(2)) for x in new)
    attention.o = torch.nn.Identity()
    return attention.eval()


@model("T5 encoder", decoder=False, past=0)
@model("T5 decoder", decoder=True, past=PAST)
@torch.enable_grad()
def t5(decoder, past):
    if decoder:
        needs_the_cache_argument()
    names, new, cache, x = attention_inputs(HEADS, 150, past)
    config = configure("T5", d_model=4 * HEADS, d_kv=4, num_heads=HEADS, is_decoder=decoder)
    own = without_projections(code("t5").T5Attention(config, True, layer_idx=0), new)
    seen = torch.ones(150, past + 150, dtype=torch.bool).tril(past if decoder else 150)
    y = own(x, added(seen & names["seen"]), cache=cache if decoder else None)[0]
    return attention_case(names, y, own.relative_attention_bias.weight)


@model("MPNet")
@torch.enable_grad()
def mpnet():
    names, new, _, x = attention_inputs(HEADS, 150, 0)
    sizes = {"hidden_size": 4 * HEADS, "num_attention_heads": HEADS, "num_hidden_layers": 1}
    encoder = code("mpnet").MPNetEncoder(configure("MPNet", **sizes))
    own = without_projections(encoder.layer[0].attention.attn, new)
    y = own(x, added(names["seen"]), encoder.compute_position_bias(x))[0]
    return attention_case(names, y, encoder.relative_attention_bias.weight)
