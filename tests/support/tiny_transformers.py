"""Tiny random instances, with inputs, of the models in transformers that rotate.

Which models those are is read from the installed sources. Their configs are the default ones,
shrunk by a shared table of sizes, and their inputs follow from the names that ``forward`` takes.
"""

import copy
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn, randn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

ROTATION = re.compile(r"(?<!def )\b(\w*apply\w*_(rotary|rope)\w*|rotate_\w+)\(")
MOST_WEIGHTS = 10**8
LENGTH, ROWS, COLUMNS = 13, 4, 6

SMALL = {
    "hidden_size d_model n_embd": 64,
    "vocab_size vocab_size_per_layer_input": 128,
    "intermediate_size moe_intermediate_size ffn_dim ffn_hidden_size n_inner": 32,
    "shared_expert_intermediate_size decoder_ffn_dim encoder_ffn_dim expert_ffn_hidden_size": 32,
    "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads num_experts n_routed_experts num_local_experts": 4,
    "num_hidden_layers n_layer n_layers decoder_layers encoder_layers num_layers depth": 4,
    "num_experts_per_tok moe_k top_k_experts": 2,
    "n_group topk_group": 1,
    "pad_token_id audio_pad_token_id blank_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
    "init_std": 0.1,
    "embed_dim out_hidden_size hidden_size_global text_hidden_size condition_dim": 64,
    "adapter_in_dim adapter_out_dim adapter_input_size": 64,
    "projector_input_dim projector_output_dim": 64,
    "dense_intermediate_size shared_intermediate_size mamba_d_head": 32,
    "q_lora_rank kv_lora_rank o_lora_rank": 32,
    "num_heads moe_num_experts mamba_n_heads": 4,
    "encoder_hash_byte_group_vocab mamba_d_ssm": 128,
    # An indexer changes the output only if it has to leave keys out.
    "index_topk indexer_budget": 4,
    "index_topk_blocks index_block_size indexer_compress_ratio": 2,
    "memory_attention_rope_k_sizes": [3, 2],
    "position_embeddings_type": "rotary",
    "mamba_chunk_size": 8,
}


def _rope(**more: Any) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": 1e4, **more}


_MIXED = ["linear_attention", "full_attention"] * 2
_SPARSE = ["dense", "sparse"] * 2
_VIT = transformers.ViTConfig(hidden_size=48, num_hidden_layers=1, image_size=32)
# What the default config of these lacks, or holds for its full size; by model type or class.
OWN: dict[str, dict[str, Any]] = {
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0},
    "EsmFold2AtomEncoderConfig": {"hidden_size": 128, "head_dim": 32, "output_dim": 384},
    "EsmFold2DiffusionModuleConfig": {"hidden_size": 384},
    "audioflamingo3_encoder": {"max_source_positions": 16},
    "bailing_hybrid": {"layer_types": _MIXED, "n_group": 1, "num_experts_per_tok": 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 1}},
    "chameleon_vqgan": {"base_channels": 32, "channel_multiplier": [1]},
    "codegen gptj": {"rotary_dim": 8},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope(mrope_section=[4, 2, 2])}},
    "deepseek_ocr2_text": {"mlp_layer_types": _SPARSE},
    "deepseek_v4": {"index_topk": 2},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2},
    "dots3_note_vision_encoder": {"mlp_layer_types": _SPARSE},
    "efficientloftr": {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 16]},
    "esm": {"position_embedding_type": "rotary"},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm4v_text glm_image_text glm_ocr_text": {"hidden_size": 256},
    "granitemoehybrid": {"layer_types": _MIXED, "position_embedding_type": "rope"},
    "hunyuan_vl_text": {"head_dim": 16, "rope_parameters": _rope(mrope_section=[2] * 4)},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {"image_size": 56, "intermediate_size": 256},
    "mimi pocket_tts_audio_tokenizer": {"upsample_groups": 64, "layer_scale_initial_scale": 1.0},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "minimax_m3_vl_text": {"layer_types": ["indexed_attention", "full_attention"] * 2},
    "molmo3": {"image_patch_id": 2},
    "molmo3_adapter": {"vision_feature_layer": [3, 1]},
    "molmo3_vision": {"image_size": [84, 84], "num_position_embeddings": 36},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "musicflamingo": {"audio_token_id": 2},
    "pe_video_encoder": {"vision_config": _VIT},  # the default needs timm
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 32},
    "qwen4_exp_text": {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256},
    "step3p5": {"sliding_window": 8},
    "zamba2": {"use_mem_rope": True, "chunk_size": 8},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
}

# What to build in place of a model that cannot run alone, or needs far more than its rotation.
# Nothing, where a causal language model runs the same attention.
INSTEAD = {
    "BltLocalDecoder BltLocalEncoder BltGlobalTransformer BltPatcher MoshiDepthDecoder": "",
    "ClvpDecoder ClvpModelForConditionalGeneration": "ClvpEncoder",
    "DINOv3ViTEncoder": "DINOv3ViTModel",
    "DiffusionGemmaDecoderModel DiffusionGemmaEncoderTextModel": "DiffusionGemmaModel",
    "EdgeTamVideoModel": "EdgeTamVideoMemoryAttention",
    "EomtDinov3ForUniversalSegmentation": "EomtDinov3Attention",
    "EsmFold2Model": "EsmFold2AtomAttention",
    "MoonshineStreamingDecoder": "MoonshineStreamingModel",  # the decoder writes to its input
    "NeuCodecModel": "NeuCodecDecoder",
    "Sam2VideoModel": "Sam2VideoMemoryAttention",
    "Sam3TrackerVideoModel": "Sam3TrackerVideoMemoryAttention",
    "Sapiens2Encoder": "Sapiens2Model",
    "T5Gemma2Decoder T5Gemma2TextEncoder": "T5Gemma2Model",
    "T5GemmaDecoder T5GemmaEncoder": "T5GemmaModel",
    "Xcodec2Model": "Xcodec2Decoder",
}


def _spread(table: dict[str, Any]) -> dict[str, Any]:
    return {name: value for names, value in table.items() for name in names.split()}


def _size(config: Any, names: str, default: int = 0) -> int:
    """The first of these settings that the config has."""
    value = next(filter(None, (getattr(config, name, None) for name in names.split())), default)
    return value if isinstance(value, int) else value[0]


def _ids(*more: int) -> Tensor:
    return torch.randint(3, 128, (2, LENGTH, *more))


def _states(config: Any, length: int = LENGTH) -> Tensor:
    return randn(2, length, config.hidden_size)


def _grid(*shape: int) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, shape))


def _text() -> dict[str, Any]:
    mask = torch.tensor([[0] * 3 + [1] * (LENGTH - 3), [1] * LENGTH])
    return {"input_ids": _ids(), "attention_mask": mask}


def _memory(config: Any, keys: int = 2 * ROWS * COLUMNS) -> dict[str, Any]:
    """Two frames, and four object pointers that do not rotate."""
    return {
        "current_vision_features": randn(ROWS * COLUMNS, 2, 256),
        "memory": randn(keys + 4, 2, 64),
        "memory_posision_embeddings": randn(keys + 4, 2, 64),
        "num_object_pointer_tokens": 4,
    }


def _tables(config: Any, *shape: int) -> dict[str, Any]:
    angles = (3 * randn(shape)).tile(2)
    return {"hidden_states": _states(config), "position_embeddings": (angles.cos(), angles.sin())}


# Inputs that the names of the parameters do not give away, from the config.
INPUTS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "DiaDecoder": lambda c: {
        "input_ids": _ids(c.num_channels),
        "encoder_hidden_states": randn(2, 7, c.cross_hidden_size),
    },
    "EdgeTamVideoMemoryAttention": lambda c: _memory(c, 16) | {"num_spatial_memory_tokens": 2},
    "EfficientLoFTRModel": lambda c: {"pixel_values": torch.rand(1, 2, 3, 64, 96)},
    "EomtDinov3Attention": lambda c: _tables(c, LENGTH - 5, 8),
    "EsmFold2AtomAttention": lambda c: (
        _tables(c.atom_encoder, 2, LENGTH, 16) | {"attention_mask": None}
    ),
    "Gemma4VisionModel": lambda c: {
        "pixel_values": torch.rand(2, 18, 3 * c.patch_size**2),
        "pixel_position_ids": torch.stack([_grid(3, 6), _grid(6, 3)]),
    },
    "IdeficsModel": lambda c: (
        _text()
        | {"image_encoder_embeddings": randn(2, 1, 5, 64)}
        | {"image_attention_mask": torch.ones(2, LENGTH, 1, dtype=torch.long)}
    ),
    "LightGlueForKeypointMatching": lambda c: {"pixel_values": torch.rand(1, 2, 3, 48, 64)},
    "LiquidCodecDecoderModel": lambda c: {"latents": randn(2, 48, LENGTH)},
    "LiquidCodecEncoderModel": lambda c: {"input_features": randn(2, 1923, 48)},
    "MimiDecoderModel PocketTTSAudioTokenizerDecoderModel": lambda c: {"latents": _states(c, 5).mT},
    "Molmo3Model": lambda c: {
        "input_ids": torch.tensor([[3] + [c.image_patch_id] * 4 + [4, 5]]),
        "mm_token_type_ids": torch.tensor([[0] + [1] * 4 + [0, 0]]),
        "pixel_values": randn(1, 36, 588),
        "image_token_pooling": torch.arange(36).view(4, 9),
        "image_grids": torch.tensor([[0, 0, 2, 2]]),
        "image_position_ids": _grid(1, 6, 6)[None],
        "grounding_state": True,
    },
    "MusicFlamingoModel": lambda c: {
        "input_ids": torch.tensor([[3] + [c.audio_token_id] * 8 + [4]]),
        "input_features": randn(1, 128, 32),
        "input_features_mask": torch.ones(1, 32, dtype=torch.long),
    },
    "NeuCodecDecoder Xcodec2Decoder": lambda c: {"hidden_states": randn(2, LENGTH, 128)},
    "Qwen2_5OmniToken2WavDiTModel": lambda c: {
        "hidden_states": randn(2, 2 * LENGTH, c.mel_dim),
        "condition_vector": randn(2, 2 * LENGTH, c.mel_dim),
        "speaker_embedding": randn(2, 2 * LENGTH, c.enc_emb_dim),
        "quantized_code": _ids(),
        "time_step": torch.rand(2),
    },
    "Sam2VideoMemoryAttention Sam3TrackerVideoMemoryAttention": _memory,
    "TimesFm2_5Model": lambda c: {"past_values": randn(2, 5 * c.patch_length)},
    "VoxtralRealtimeTextModel": lambda c: _text() | {"t_cond": _states(c, 1)},
}
# What goes with the first input, wherever ``forward`` takes it.
BESIDES: dict[str, Callable[[Any], Any]] = {
    "context_hidden_states": lambda c: _states(c, 7).tile(len(c.target_layer_ids)),
    "decoder_input_ids": lambda c: _ids()[:, :7],
    "encoder_hidden_states": lambda c: _states(c, 7),
    "merge_sizes": lambda c: torch.tensor([2, 2]),
    "num_patches": lambda c: 5,
    "timestep_embeds": lambda c: randn(2, c.hidden_size),
}


def _guesses(config: Any, names: list[str]) -> Iterator[dict[str, Any]]:
    """First inputs that a ``forward`` with these parameters may take."""
    first, patch = names[0], _size(config, "patch_size spatial_patch_size", 16)
    if grid := next((name for name in names[:3] if name.endswith("grid_thw")), None):
        grids = torch.tensor([[1, ROWS, COLUMNS], [1, COLUMNS, 2]])
        frames = _size(config, "temporal_patch_size patch_temporal", 1)
        count, square = int(grids.prod(1).sum()), [3, patch, patch]
        flat, merged = [count, 3 * frames * patch**2], [count, 2 * patch, 2 * patch, 3]
        for shape in (flat, [count, *square], [1, count, *square], merged):
            yield {first: randn(shape), grid: grids}
    elif first == "pixel_values":
        side, image = _size(config, "image_size"), [3, ROWS * patch, COLUMNS * patch]
        yield from ({first: randn(2, *shape)} for shape in (image, [3, side, side]))
    elif first == "pixel_values_videos":
        for shape in ([ROWS * patch, COLUMNS * patch], [32, 32]):
            yield {first: randn(2, 6, 3, *shape)}
    elif first == "input_values":
        videos = {name: randn(2, 6, 3, 32, 32) for name in names if name == "pixel_values_videos"}
        for shape in ([2, 8000], [2, 1, 16000]):
            yield {first: randn(shape) / 20} | videos  # loud audio would drown the attention
    elif first == "input_features":
        bins = _size(config, "num_mel_bins feature_projection_input_dim feature_size", 80)
        lengths = {name: torch.tensor([16640, 12800]) for name in names if "sample_len" in name}
        yield from ({first: randn(shape)} | lengths for shape in ([2, 104, bins], [2, bins, 104]))
    else:
        if first == "input_ids":
            yield _text()
        yield {"inputs_embeds" if "inputs_embeds" in names else first: _states(config)}


@functools.cache
def _files() -> dict[str, dict[str, str]]:
    """The source of each class, by the name of its module, for the files with a rotation."""
    files = {}
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        parts = re.split(r"\n(class|def) (\w+)", path.read_text(encoding="utf-8"))[1:]
        blocks = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
        classes = {name: body for word, name, body in blocks if word == "class"}
        if any(map(_rotates, classes.values())):
            files[f"transformers.models.{path.parent.name}.{path.stem}"] = classes
    return files


def _rotates(source: str) -> bool:
    # The pattern alone takes seconds over all the files.
    lines = (line for line in source.split("\n") if "_ro" in line or "rota" in line)
    return any(map(ROTATION.search, lines))


def _innermost(classes: dict[str, str]) -> list[str]:
    """The models nearest to each class that rotates, but for those inside a causal one."""
    made = r"(?:= |\[|^ +|\()([A-Z]\w+)(?:\(|\._from_config|$| if )"
    parts = {name: re.findall(made, body, re.MULTILINE) for name, body in classes.items()}
    found, queue = [], [name for name, body in classes.items() if _rotates(body)]
    for name in queue:
        holders = [other for other in classes if name in parts[other]]
        if "PreTrainedModel" not in classes[name].partition(":")[0]:
            queue += [other for other in holders if other not in queue]
        elif "def forward" in classes[name] and not {name, *holders} & set(CAUSAL.values()):
            found.append(name)
    return found


def causal_families() -> list[str]:
    """The types of the causal language models whose modeling file has a rotation."""
    known = {name for classes in _files().values() for name in classes}
    return [family for family, name in CAUSAL.items() if name in known]


def other_classes() -> list[str]:
    """The names of the classes that hold the rotations which no causal language model runs."""
    found = (name for classes in _files().values() for name in _innermost(classes))
    return sorted({_spread(INSTEAD).get(name, name) for name in found} - {""})


def _shrunk(default: Any, sizes: dict[str, Any]) -> Any:
    """A config of the same class, with whichever of ``sizes`` it has."""
    kind, settings = type(default), default.to_dict()
    options = {name: value for name, value in sizes.items() if name in settings}
    # A rank of None chooses another kind of attention, so it stays.
    options = {k: v for k, v in options.items() if settings[k] is not None or "lora" not in k}
    options["initializer_range"] = 0.1  # also read from the configs that do not declare it
    for name in kind.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            options[name] = _shrunk(part, sizes)
    config = kind(**options | copy.deepcopy(_spread(OWN).get(kind.model_type or kind.__name__, {})))
    if "memory_attention_rope_feat_sizes" in settings:  # SAM 3 overwrites what it is given
        config.memory_attention_rope_feat_sizes = [COLUMNS, ROWS]
    return config


def _attempts() -> list[dict[str, Any]]:
    sizes = _spread(SMALL)
    all_layers = {name: value for name, value in sizes.items() if "layer" not in name}
    wide = sizes | {"hidden_size": 512}  # for sections of a head of 128
    return [sizes, all_layers, wide, sizes | {"head_dim": 16}]


def _recipe(name: str) -> tuple[Callable[[Any], nn.Module], Any]:
    """What makes the model from a config, and the class of that config."""
    if name in CAUSAL:
        return transformers.AutoModelForCausalLM.from_config, transformers.CONFIG_MAPPING[name]
    modules = {name: module for module, classes in _files().items() for name in classes}
    kind = getattr(importlib.import_module(modules[name]), name)
    if name == "PI05ActionExpertModel":
        return kind, transformers.GemmaConfig
    if name == "EsmFold2AtomAttention":
        return lambda config: kind(config, config.atom_encoder), transformers.EsmFold2Config
    hint = inspect.signature(kind.__init__).parameters["config"].annotation
    # A tower often inherits the config class of the whole model.
    return kind, hint if hasattr(hint, "sub_configs") else kind.config_class


def _model(make: Callable[[Any], nn.Module], config: Any) -> nn.Module:
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in make(config).parameters())
    if weights > MOST_WEIGHTS:
        raise ValueError(f"{weights} weights")
    torch.use_deterministic_algorithms(True)  # so that a weight which nothing initialises is NaN
    try:
        model = make(config).float().eval()
    finally:
        torch.use_deterministic_algorithms(False)
    for weight in model.parameters():
        # Gates and layer scales that start near zero would hide the rotation.
        if weight.is_floating_point() and weight.numel() and not weight.abs().max() > 0.011:
            weight.normal_(std=0.1)
    return model


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, dict | tuple | list):
        parts = output.values() if isinstance(output, dict) else output
        return [tensor for part in parts for tensor in _tensors(part)]
    return [output] if isinstance(output, Tensor) else []


def _inputs(name: str, model: nn.Module, config: Any) -> Iterator[dict[str, Any]]:
    if name in CAUSAL:
        yield _text()
    elif own := _spread(INPUTS).get(name):
        yield own(config)
    else:
        names = list(inspect.signature(model.forward).parameters)
        for inputs in _guesses(config, names):
            yield inputs | {name: make(config) for name, make in BESIDES.items() if name in names}


@torch.no_grad()
def build(name: str) -> tuple[nn.Module, dict[str, Any]]:
    """The first tiny form of a family or class that runs, and its keyword arguments."""
    errors: list[Exception] = []
    for sizes in _attempts():
        try:
            make, kind = _recipe(name)
            config = _shrunk(kind(), sizes)
            model = _model(make, config)
            for inputs in _inputs(name, model, config):
                try:
                    if all(tensor.isfinite().all() for tensor in _tensors(model(**inputs))):
                        return model, inputs
                    errors.append(ValueError("the output is not finite"))
                except Exception as error:
                    errors.append(error)
        except Exception as error:
            errors.append(error)
    reason = " ".join(f"{type(errors[0]).__name__}: {errors[0]}".split())[:200]
    raise ValueError(f"no tiny {name} runs: {reason}") from errors[0]
