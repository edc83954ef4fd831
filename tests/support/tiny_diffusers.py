"""A tiny random instance, with inputs, of each diffusers model that rotates its queries and keys.

    model, inputs = BUILDERS["FluxTransformer2DModel"]()
    model.eval()(**inputs)

The caller seeds torch, sets eval mode and fills the weights that start at zero.
"""

import importlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Arguments = dict[str, Any]
Builder = Callable[[], tuple[nn.Module, Arguments]]

# The sizes of the axes differ, so that a table laid along the wrong one does not fit by chance.
BATCH, HEADS, KV_HEADS, HEAD = 2, 6, 3, 16
FRAMES, ROWS, COLUMNS, WORDS = 3, 4, 5, 7
CHANNELS, WIDTH, AXES = 8, HEADS * HEAD, (4, 6, 6)
GRID = (FRAMES, ROWS, COLUMNS)
AREA, VOLUME = ROWS * COLUMNS, FRAMES * ROWS * COLUMNS
# Most models cut their latents into patches of 2 by 2.
PIXELS = (2 * ROWS, 2 * COLUMNS)

_SIZES = {
    1: """num_layers num_single_layers num_refiner_layers n_layers n_refiner_layers depth dit_depth
        num_text_blocks num_visual_blocks num_audio_blocks layers_per_block decoder_num_layers
        num_lyric_encoder_hidden_layers num_timbre_encoder_hidden_layers approximator_layers
        num_attention_pooler_hidden_layers video_connector_num_layers audio_connector_num_layers
        num_layerwise_text_blocks num_refiner_text_blocks perceiver_num_layers mmdit_layers
        n_controlnet_blocks""",
    2: "num_hidden_layers",
    HEADS: """num_attention_heads num_heads n_heads n_kv_heads dit_heads num_cross_attention_heads
        audio_num_attention_heads decoder_num_attention_heads text_num_attention_heads
        text_num_key_value_heads video_connector_num_attention_heads
        audio_connector_num_attention_heads""",
    KV_HEADS: "num_key_value_heads num_kv_heads num_key_value_attention_heads",
    HEAD: """attention_head_dim head_dim audio_attention_head_dim decoder_attention_head_dim
        cross_attention_head_dim video_connector_attention_head_dim linear_head_dim dim_heads
        audio_connector_attention_head_dim""",
    CHANNELS: """in_channels out_channels latent_channels audio_in_channels audio_out_channels
        cond_in_channels in_visual_dim out_visual_dim in_audio_dim out_audio_dim io_channels
        latent_dim audio_acoustic_hidden_dim timbre_hidden_dim vace_in_channels control_in_dim
        latent_channel in_dim out_dim""",
    WIDTH: """hidden_size dim model_dim dit_dim embed_dim model_channels intermediate_size ffn_dim
        ff_dim ff_inner_dim ffn_hidden_size text_intermediate_size moe_intermediate_dim text_dim
        text_embed_dim text_embed_2_dim text_emb_dim text_hidden_dim text_in_dim in_text_dim
        in_text_dim2 dit_text_dim joint_attention_dim context_in_dim cap_feat_dim caption_channels
        cross_attention_dim audio_cross_attention_dim cross_attention_dim_t5 llm_features_dim
        cross_attention_input_dim global_states_input_dim cond_token_dim global_cond_dim
        pooled_projection_dim image_proj_dim source_dim target_dim time_dim time_embed_dim
        time_embed_hidden_dim adaln_dim adaln_lora_dim condition_dim approximator_hidden_dim
        vocab_size target_vocab_size prior_vq_quantizer_codebook_size""",
    AXES: "axes_dims_rope axes_dim_rope rope_axes_dim axes_dims rope_dim rope_dim_list",
}
_CONFIG = {name: size for size, names in _SIZES.items() for name in names.split()}


def _noise(*shape: int) -> Callable[[], Tensor]:
    return partial(torch.randn, *shape)


def _each(*shape: int) -> Callable[[], list[Tensor]]:
    return lambda: [torch.randn(*shape) for _ in range(BATCH)]


def _count(*bounds: int) -> Callable[[], Tensor]:
    return partial(torch.arange, *bounds)


def _times(*shape: int) -> Callable[[], Tensor]:
    return partial(torch.rand, *shape)


def _token_ids(*shape: int) -> Callable[[], Tensor]:
    return partial(torch.randint, 1, WIDTH, shape)


def _mask() -> Tensor:
    return torch.ones(BATCH, WORDS, dtype=torch.bool)


def _ranges(*sizes: int) -> list[Tensor]:
    return [torch.arange(size) for size in sizes]


def _ids(*sizes: int) -> Tensor:
    return torch.cartesian_prod(*_ranges(*sizes)).float()


def _joint_ids(words: int = WORDS, frames: int = 1) -> Tensor:
    return torch.cat([_ids(words, 1, 1), _ids(frames, ROWS, COLUMNS) + words])


_TEXT, _POOLED = _noise(BATCH, WORDS, WIDTH), _noise(BATCH, WIDTH)
_IMAGE = _noise(BATCH, CHANNELS, *PIXELS)
_VIDEO = _noise(BATCH, CHANNELS, FRAMES, *PIXELS)
_FRAMES_FIRST = _noise(BATCH, FRAMES, CHANNELS, *PIXELS)
_CHANNELS_LAST = _noise(BATCH, FRAMES, *PIXELS, CHANNELS)
_TOKENS, _VIDEO_TOKENS = _noise(BATCH, AREA, CHANNELS), _noise(BATCH, VOLUME, CHANNELS)
_SOUND = _noise(BATCH, CHANNELS, AREA)

_INPUTS = {
    name: value
    for names, value in {
        """encoder_hidden_states audio_encoder_hidden_states encoder_hidden_states_t5 text_bth
            text_hidden_states lyric_hidden_states inputs_embeds source_hidden_states""": _TEXT,
        """encoder_attention_mask encoder_hidden_states_mask encoder_mask text_attention_mask
            lyric_attention_mask text_embedding_mask text_embedding_mask_t5""": _mask,
        "pooled_projections pooled_embeds global_hidden_states": _POOLED,
        "timestep timesteps t": _times(BATCH),
        "original_size target_size crop_coords": _times(BATCH, 2),
        "img_ids": partial(_ids, 1, ROWS, COLUMNS),
        "txt_ids": partial(_ids, WORDS, 1, 1),
        "text_rope_pos": _count(WORDS),
        "visual_rope_pos": partial(_ranges, *GRID),
        "img_shapes": lambda: [[(1, ROWS, COLUMNS)]] * BATCH,
        "num_frames": FRAMES,
        "height": ROWS,
        "width": COLUMNS,
        "x control_context": _each(CHANNELS, 1, *PIXELS),
        "cap_feats": _each(WORDS, WIDTH),
        "refer_audio_acoustic_hidden_states_packed": _TOKENS,
        "refer_audio_order_mask": _count(BATCH),
    }.items()
    for name in names.split()
}


def _find(name: str, module: str = "") -> Any:
    return getattr(importlib.import_module(f"diffusers{module}"), name)


def _accepted(function: Callable[..., Any], defaults: Arguments) -> Arguments:
    names = inspect.signature(function).parameters
    return {name: value for name, value in defaults.items() if name in names}


def _build(
    name: str, config: Arguments, inputs: Arguments, module: str = ""
) -> tuple[nn.Module, Arguments]:
    cls = _find(name, module)
    model = cls(**_accepted(cls.__init__, _CONFIG) | config)
    inputs = _accepted(model.forward, _INPUTS) | inputs
    return model, {key: value() if callable(value) else value for key, value in inputs.items()}


BUILDERS: dict[str, Builder] = {}


def _add(
    key: str, latents: Any, config: Arguments | None = None, module: str = "", **inputs: Any
) -> None:
    # Tensors come as callables, so that each build draws its own under the caller's seed.
    if latents is not None:
        inputs["hidden_states"] = latents
    BUILDERS[key] = partial(_build, key.partition(",")[0], config or {}, inputs, module)


def _table(kind: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    return lambda: _find(kind, ".models.embeddings")(*args, **kwargs)


_CROP = ((0, 0), (ROWS, COLUMNS))

# Flux and its relatives.
_FOUR_AXES = {"axes_dims_rope": (4, 4, 4, 4)}
_FOUR_IDS = {
    "img_ids": partial(_ids, 1, ROWS, COLUMNS, 1),
    "txt_ids": partial(_ids, 1, 1, 1, WORDS),
}
_add("FluxTransformer2DModel", _TOKENS)
_add("FluxControlNetModel", _TOKENS, controlnet_cond=_TOKENS)
_add("Flux2Transformer2DModel", _TOKENS, _FOUR_AXES, guidance=_times(BATCH), **_FOUR_IDS)
_add("Flux3Transformer2DModel", _TOKENS, _FOUR_AXES, **_FOUR_IDS)
_add("ChromaTransformer2DModel", _TOKENS)
_add("BriaTransformer2DModel", _TOKENS)
_add(
    "BriaFiboTransformer2DModel",
    _TOKENS,
    {"text_encoder_dim": WIDTH},
    text_encoder_layers=lambda: [_TEXT(), _TEXT()],
)
_add("LongCatImageTransformer2DModel", _TOKENS)
_add("OvisImageTransformer2DModel", _TOKENS)
_add(
    "Krea2Transformer2DModel",
    _TOKENS,
    {"num_text_layers": 3},
    encoder_hidden_states=_noise(BATCH, WORDS, 3, WIDTH),
    position_ids=_joint_ids,
)
_add("PRXTransformer2DModel", _IMAGE, {"axes_dim": [8, 8]})
_add(
    "HiDreamImageTransformer2DModel",
    _IMAGE,
    {
        "patch_size": 2,
        "caption_channels": [WIDTH, WIDTH],
        "llama_layers": [0, 1],
        "max_resolution": PIXELS,
    },
    encoder_hidden_states_llama3=_noise(2, BATCH, WORDS, WIDTH),
)

# Qwen-Image and its relatives.
_add("QwenImageTransformer2DModel", _TOKENS)
_add("QwenImageControlNetModel", _TOKENS, controlnet_cond=_TOKENS)
_add(
    "QwenImage21Transformer2DModel",
    _TOKENS,
    # One slot stands for four latent tokens.
    img_mask=lambda: (torch.arange(WORDS + AREA // 4) >= WORDS).repeat(BATCH, 1),
)
_add(
    "NucleusMoEImageTransformer2DModel",
    _TOKENS,
    {"num_experts": 2, "capacity_factors": 2.0},
    img_shapes=[(1, ROWS, COLUMNS)],
)

# Z-Image and Lumina.
_add("ZImageTransformer2DModel", None)
_add(
    "BriaFibo2Transformer2DModel",
    _IMAGE,
    {
        "n_layers": 2,
        "injection_layer_ids": (1,),
        "min_num_gist_tokens": 8,
        "max_num_gist_tokens": 16,
        "gist_step": 8,
    },
    encoder_hidden_states=_noise(BATCH, 2, WORDS, WIDTH),
)
_add("Lumina2Transformer2DModel", _IMAGE)
_add(
    "LuminaNextDiT2DModel",
    _IMAGE,
    image_rotary_emb=_table("get_2d_rotary_pos_embed_lumina", HEAD, *PIXELS),
    cross_attention_kwargs=dict,
)

# Wan and its relatives.
_ANIMATE = ".models.transformers.transformer_wan_animate_2"
_add("WanTransformer3DModel", _VIDEO)
_add("WanVACETransformer3DModel", _VIDEO, {"vace_layers": [0]}, control_hidden_states=_VIDEO)
_add(
    "WanAnimateTransformer3DModel",
    _noise(BATCH, 2 * CHANNELS + 4, FRAMES, *PIXELS),
    {
        "in_channels": 2 * CHANNELS + 4,
        "image_dim": WIDTH,
        "motion_encoder_channel_sizes": {"4": 8, "8": 8},
        "motion_encoder_size": 8,
        "motion_style_dim": 16,
        "motion_dim": 4,
        "motion_encoder_dim": 16,
        "face_encoder_hidden_dim": 16,
        "inject_face_latents_blocks": 1,
    },
    encoder_hidden_states_image=_TEXT,
    pose_hidden_states=_noise(BATCH, CHANNELS, FRAMES - 1, *PIXELS),
    face_pixel_values=_noise(BATCH, 3, 4 * (FRAMES - 1), 8, 8),
)
_add(
    "WanAnimate2Transformer3DModel",
    _each(CHANNELS, FRAMES, *PIXELS),
    {"in_dim": 2 * CHANNELS, "text_len": WORDS, "use_img_emb": False},
    encoder_hidden_states=_each(WORDS, WIDTH),
    condition_latents=_each(CHANNELS, FRAMES, *PIXELS),
    kv_cache=lambda: _find("WanAnimate2KVCache", _ANIMATE)(1),
    # The other mode needs flex attention.
    kv_cache_mode="extract",
    seq_len=VOLUME,
    offset_grid_sizes=partial(torch.tensor, [GRID]),
)
_add("ChronoEditTransformer3DModel", _VIDEO)
_add("SkyReelsV2Transformer3DModel", _VIDEO)
_add("HeliosTransformer3DModel", _VIDEO)
_add(
    "AnyFlowTransformer3DModel",
    _FRAMES_FIRST,
    timestep=_times(BATCH, FRAMES),
    r_timestep=_times(BATCH, FRAMES),
)

# LTX and Sana.
_add("LTXVideoTransformer3DModel", _VIDEO_TOKENS)
for _kind in ("interleaved", "split"):
    _suffix = ", split" * (_kind == "split")
    _add(
        f"LTX2VideoTransformer3DModel{_suffix}",
        _VIDEO_TOKENS,
        {"rope_type": _kind},
        audio_hidden_states=_TOKENS,
        audio_num_frames=AREA,
    )
    _add(
        f"LTX2TextConnectors{_suffix}",
        None,
        {
            "rope_type": _kind,
            "text_proj_in_factor": 3,
            "video_connector_num_learnable_registers": WORDS,
            "audio_connector_num_learnable_registers": WORDS,
        },
        module=".models.condition_embedders.condition_embedder_ltx2",
        text_encoder_hidden_states=_noise(BATCH, WORDS, WIDTH, 3),
        attention_mask=lambda: _mask().long(),
    )
_add("SanaVideoTransformer3DModel", _VIDEO)
_add(
    "SanaWMTransformer3DModel",
    _noise(BATCH, CHANNELS, *GRID),
    # One block of linear attention and one of softmax attention.
    {"num_layers": 2, "softmax_every_n": 2, "chunk_plucker_post_attn_blocks": 2},
    timestep=_times(BATCH, 1, FRAMES),
    encoder_hidden_states=_noise(BATCH, 1, WORDS, WIDTH),
    camera_conditions=lambda: torch.cat(
        [torch.eye(4).flatten(), torch.tensor([4.0, 4.0, COLUMNS / 2, ROWS / 2])]
    ).repeat(BATCH, FRAMES, 1),
    chunk_plucker=_noise(BATCH, 48, *GRID),
)

# Hunyuan and its relatives.
_add("HunyuanVideoTransformer3DModel", _VIDEO, guidance=_times(BATCH))
_add(
    "HunyuanVideo15Transformer3DModel",
    _noise(BATCH, CHANNELS, *GRID),
    {"image_embed_dim": WIDTH},
    encoder_hidden_states_2=_TEXT,
    encoder_attention_mask_2=_mask,
    image_embeds=_TEXT,
)
_add(
    "HunyuanVideoFramepackTransformer3DModel",
    _VIDEO,
    {"has_image_proj": True, "has_clean_x_embedder": True},
    guidance=_times(BATCH),
    image_embeds=_TEXT,
    indices_latents=_count(FRAMES, 2 * FRAMES),
    latents_clean=_VIDEO,
    indices_latents_clean=_count(FRAMES),
    latents_history_2x=_noise(BATCH, CHANNELS, 2, *PIXELS),
    indices_latents_history_2x=_count(2),
    latents_history_4x=_noise(BATCH, CHANNELS, 4, *PIXELS),
    indices_latents_history_4x=_count(4),
)
_add(
    "HunyuanImageTransformer2DModel",
    _noise(BATCH, CHANNELS, ROWS, COLUMNS),
    {"rope_axes_dim": (8, 8)},
    encoder_hidden_states_2=_TEXT,
    encoder_attention_mask_2=_mask,
)
_DIT = {
    "patch_size": 2,
    "text_len": WORDS,
    "text_len_t5": WORDS,
    "use_style_cond_and_image_meta_size": False,
}
_DIT_TABLE = _table("get_2d_rotary_pos_embed", HEAD, _CROP, (ROWS, COLUMNS))
_add("HunyuanDiT2DModel", _IMAGE, _DIT, image_rotary_emb=_DIT_TABLE)
_add(
    "HunyuanDiT2DControlNetModel",
    _IMAGE,
    _DIT | {"transformer_num_layers": 4},
    controlnet_cond=_IMAGE,
    image_rotary_emb=_DIT_TABLE,
)
_add("MotifVideoTransformer3DModel", _VIDEO)
_add("PAN2Transformer3DModel", _VIDEO)
_add("JoyImageEditTransformer3DModel", _VIDEO)
_add(
    "JoyImageEditPlusTransformer3DModel",
    _noise(BATCH, AREA, CHANNELS, 1, 2, 2),
    shape_list=[[(1, ROWS, COLUMNS)], [(1, COLUMNS, ROWS)]],
)

# CogVideoX and its relatives.
_COG = {"use_rotary_positional_embeddings": True, "max_text_seq_length": WORDS}
_COG_TABLE = _table("get_3d_rotary_pos_embed", HEAD, _CROP, (ROWS, COLUMNS), FRAMES)
_add("CogVideoXTransformer3DModel", _FRAMES_FIRST, _COG, image_rotary_emb=_COG_TABLE)
_add("ConsisIDTransformer3DModel", _FRAMES_FIRST, _COG, image_rotary_emb=_COG_TABLE)
_add("CogView4Transformer2DModel", _IMAGE, {"rope_axes_dim": PIXELS})
_add(
    "GlmImageTransformer2DModel",
    _IMAGE,
    prior_token_id=_token_ids(BATCH, AREA),
    prior_token_drop=partial(torch.zeros, BATCH, AREA, dtype=torch.bool),
)
_add("EasyAnimateTransformer3DModel", _VIDEO, {"patch_size": 2}, encoder_hidden_states_t5=None)

# Cosmos. Its padding mask is resized with torchvision.
_add("CosmosTransformer3DModel", _VIDEO, {"concat_padding_mask": False, "max_size": (8, 16, 16)})
_add(
    "Cosmos3OmniTransformer",
    None,
    {"dtype": "float32", "patch_latent_dim": 4 * CHANNELS, "rope_axes_dim": (4, 2, 2)},
    input_ids=_token_ids(WORDS),
    text_indexes=_count(WORDS),
    position_ids=lambda: _joint_ids(frames=FRAMES).T,
    und_len=WORDS,
    sequence_length=WORDS + VOLUME,
    vision_tokens=lambda: [_VIDEO()[:1]],
    vision_token_shapes=[GRID],
    vision_sequence_indexes=_count(WORDS, WORDS + VOLUME),
    vision_mse_loss_indexes=_count(WORDS, WORDS + VOLUME),
    vision_timesteps=_times(VOLUME),
    vision_noisy_frame_indexes=partial(_ranges, FRAMES),
)

# Kandinsky.
_add("Kandinsky5Transformer3DModel", _CHANNELS_LAST)
_add(
    "Kandinsky6Transformer3DModel",
    _CHANNELS_LAST,
    {"visual_cond": False, "ca_rope": True},
    audio_hidden_states=_TOKENS,
)
_add(
    "KandinskyS2VTransformer3DModel",
    _noise(1, FRAMES, *PIXELS, CHANNELS),
    {"enable_framepack": False, "audio_inject_layers": (0,)},
    encoder_hidden_states=_noise(1, WORDS, WIDTH),
    audio_hidden_states=_noise(1, 2 * FRAMES, CHANNELS),
    reference_hidden_states=_noise(1, 1, *PIXELS, CHANNELS),
    memory_hidden_states=lambda: torch.randn(3, 1, 1, *PIXELS, CHANNELS).unbind(),
    timestep=_times(1),
    pooled_projections=_noise(1, WIDTH),
    reference_rope_pos=partial(_ranges, 1, ROWS, COLUMNS),
    memory_rope_pos=lambda: [_ranges(1, ROWS, COLUMNS)] * 3,
    audio_rope_pos=lambda: torch.arange(2 * FRAMES) // 2,
)

# MiniMax.
_PACKED = {"patch_size": (1, 1, 1), "rope_freq_dim": 2}
_add(
    "MiniMaxH3Transformer3DModel",
    _TOKENS,
    _PACKED,
    audio_hidden_states=_TOKENS,
    timestep_indices=lambda: torch.arange(WORDS + 2 * AREA) % BATCH,
    token_tags=partial(torch.tensor, [1] * WORDS + [0] * AREA + [2] * AREA),
    position_ids=partial(_joint_ids, frames=2),
    text_indices=_count(WORDS),
    video_indices=_count(WORDS, WORDS + AREA),
    audio_indices=_count(WORDS + AREA, WORDS + 2 * AREA),
)
_add(
    "MiniMaxH3ImageTransformer2DModel",
    _TOKENS,
    _PACKED,
    timestep_indices=lambda: torch.arange(WORDS + AREA) % BATCH,
    token_tags=partial(torch.tensor, [1] * WORDS + [0] * AREA),
    position_ids=_joint_ids,
    text_indices=_count(WORDS),
    image_indices=_count(WORDS, WORDS + AREA),
    pdd_step_index=0,
)
_add(
    "MiniMaxMusic3Transformer1DModel",
    _SOUND,
    {"rotary_dim": HEAD // 2},
    encoder_hidden_states=_noise(BATCH, AREA, WIDTH),
)
_VAE = {
    "block_out_channels": (8, 8),
    "spatial_downsample_factors": (2, 1),
    "temporal_downsample_factors": (2, 2),
    "norm_num_groups": 2,
    "decoder_rope_dim_ratio": 0.75,
    "latents_mean": (0.0,) * CHANNELS,
    "latents_std": (1.0,) * CHANNELS,
}
_add("AutoencoderKLMiniMaxH3", None, _VAE, sample=_noise(BATCH, CHANNELS, 22, *PIXELS))
_add("AutoencoderKLMiniMaxH3Image", None, _VAE, sample=_IMAGE)
_add("AutoencoderKLPH3Image", None, _VAE, sample=_noise(BATCH, CHANNELS, 1, *PIXELS))

# Other image and video models.
_add("MochiTransformer3DModel", _VIDEO)
_add(
    "ErnieImageTransformer2DModel",
    _noise(BATCH, CHANNELS, ROWS, COLUMNS),
    text_lens=partial(torch.tensor, [WORDS, WORDS - 2]),
)
_add(
    "Ideogram4Transformer2DModel",
    _noise(BATCH, WORDS + AREA, CHANNELS),
    {"mrope_section": (4, 2, 2)},
    encoder_hidden_states=_noise(BATCH, WORDS + AREA, WIDTH),
    position_ids=lambda: _joint_ids().long().repeat(BATCH, 1, 1),
    segment_ids=partial(torch.ones, BATCH, WORDS + AREA, dtype=torch.long),
    indicator=partial(torch.tensor, [[3] * WORDS + [2] * AREA] * BATCH),
)
_add(
    "OmniGenTransformer2DModel",
    _IMAGE,
    {
        "num_key_value_heads": HEADS,
        "pad_token_id": 0,
        "pos_embed_max_size": 16,
        "rope_scaling": {"short_factor": [1.0] * (HEAD // 2), "long_factor": [2.0] * (HEAD // 2)},
    },
    input_ids=_token_ids(BATCH, WORDS),
    input_img_latents=list,
    input_image_sizes=dict,
    attention_mask=partial(torch.ones, BATCH, WORDS + 1 + AREA, WORDS + 1 + AREA),
    position_ids=lambda: torch.arange(WORDS + 1 + AREA).repeat(BATCH, 1),
)
_add(
    "AnimaTextConditioner",
    None,
    {"min_sequence_length": WORDS},
    target_input_ids=_token_ids(BATCH, AREA),
)


def _allegro_table() -> tuple[Any, tuple[Tensor, ...]]:
    tables = _table("get_3d_rotary_pos_embed_allegro", 24, _CROP, (ROWS, COLUMNS), FRAMES)()
    return tables[:3], _ids(*GRID).long().T[:, None].unbind()


_add(
    "AllegroTransformer3DModel",
    _VIDEO,
    # Each of three axes takes an equal share of the head.
    {"num_attention_heads": WIDTH // 24, "attention_head_dim": 24},
    image_rotary_emb=_allegro_table,
)

# Audio.
_add(
    "AceStepTransformer1DModel",
    _TOKENS,
    {"in_channels": 2 * CHANNELS},
    timestep_r=_times(BATCH),
    context_latents=_TOKENS,
)
_ACE = ".models.condition_embedders.condition_embedder_ace_step"
_add("AceStepLyricEncoder", None, module=_ACE, attention_mask=_mask)
_add("AceStepTimbreEncoder", None, module=_ACE)
_add("AceStepConditionEncoder", None)
_add("AceStepAudioTokenizer", _noise(BATCH, WORDS, 5, CHANNELS), {"fsq_dim": WIDTH})
_add("AceStepAudioTokenDetokenizer", _TEXT)
_add("LongCatAudioDiTTransformer", _TOKENS)
_add(
    "StableAudioDiTModel",
    _SOUND,
    global_hidden_states=_noise(BATCH, 1, WIDTH),
    rotary_embedding=_table(
        "get_1d_rotary_pos_embed", HEAD // 2, AREA + 1, use_real=True, repeat_interleave_real=False
    ),
)
_add("StableAudio3DiTModel", _SOUND, {"num_heads": 3, "num_memory_tokens": 2})
_add(
    "AutoencoderSAME",
    None,
    {
        "patch_size": 4,
        "encoder_channels": HEAD,
        "encoder_strides": (2,),
        "encoder_transformer_depths": (1,),
    },
    sample=_noise(BATCH, 2, 8 * AREA),
)


def _z_image_controlnet() -> tuple[nn.Module, Arguments]:
    places = {"control_layers_places": [0], "control_refiner_layers_places": [0]}
    model, inputs = _build("ZImageControlNetModel", places, {})
    # Its forward reads this flag, which its constructor does not set.
    model.gradient_checkpointing = False
    # It has no embedders or rotary table of its own.
    transformer, _ = BUILDERS["ZImageTransformer2DModel"]()
    return model.from_transformer(model, transformer), inputs


def _sana_refiner(kind: str) -> tuple[nn.Module, Arguments]:
    inputs = {"hidden_states": _VIDEO_TOKENS, "timestep": _times(BATCH, VOLUME)}
    model, inputs = _build("SanaWMLTX2RefinerTransformer3DModel", {"rope_type": kind}, inputs)
    table = model.build_rotary_emb_for_absolute_positions(
        batch_size=BATCH,
        frame_positions=list(range(FRAMES)),
        height=ROWS,
        width=COLUMNS,
        device=torch.device("cpu"),
        fps=24.0,
    )
    return model, inputs | {"video_rotary_emb": table}


def _multi_controlnet(name: str, **extra: Any) -> tuple[nn.Module, Arguments]:
    # A list of one, because that is all the Qwen-Image wrapper takes.
    model, inputs = BUILDERS[name.replace("Multi", "")]()
    inputs |= {"controlnet_cond": [inputs["controlnet_cond"]], "conditioning_scale": [1.0]}
    return _find(name)([model]), inputs | extra | {"return_dict": False}


def _flux_multi_controlnet() -> tuple[nn.Module, Arguments]:
    modes = [torch.zeros(BATCH, dtype=torch.long)]
    return _multi_controlnet("FluxMultiControlNetModel", controlnet_mode=modes)


BUILDERS |= {
    "ZImageControlNetModel": _z_image_controlnet,
    "SanaWMLTX2RefinerTransformer3DModel": partial(_sana_refiner, "interleaved"),
    "SanaWMLTX2RefinerTransformer3DModel, split": partial(_sana_refiner, "split"),
    "FluxMultiControlNetModel": _flux_multi_controlnet,
}
for _name in ("HunyuanDiT2DMultiControlNetModel", "QwenImageMultiControlNetModel"):
    BUILDERS[_name] = partial(_multi_controlnet, _name)

_FLEX = "runs only with flex attention, which has no backward on a CPU"
LEFT_OUT: dict[str, str] = {
    "AnyFlowFARTransformer3DModel": _FLEX,
    "CosmosControlNetModel": "always resizes a mask with torchvision, which is not a dependency",
    "Kandinsky6SRTransformer3DModel": _FLEX,
    "LTX2VideoDiffusionDecoderModel": "needs NATTEN, or flex attention with no backward on a CPU",
}
