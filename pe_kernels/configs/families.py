"""What a saved config leaves unsaid, by ``model_type``.

Old configs predate some keys, and a nested one omits those that have their default value.
"""

from typing import Any

_7B = {"hidden_size": 4096, "num_attention_heads": 32}
_BASE = {"rope_theta": 10_000.0}
_HALF = {"partial_rotary_factor": 0.5}
_QUARTER = {"partial_rotary_factor": 0.25}
_WIDE = {"head_dim": 256}
_GEMMA3 = {"head_dim": 256, "rope_theta": 1_000_000.0, "rope_local_base_freq": 10_000.0}
_FLUX = _BASE | {"axes_dims_rope": [16, 56, 56]}
_SCALES_FULL_ATTENTION = {"yarn_only_types": ["full_attention"]}


def _by_name(table: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {name: values for names, values in table.items() for name in names.split()}


# Each entry: model types of transformers, then the values of the keys that their configs may omit.
DEFAULTS = _by_name(
    {
        "llama": _7B | _BASE | {"max_position_embeddings": 2048},
        "mistral qwen2": _7B | _BASE,
        "qwen3": _BASE | {"head_dim": 128},
        "falcon esm olmo phi3 gpt_neox_japanese": _BASE,
        "gemma gemma2": _BASE | {"head_dim": 256},
        "gemma3 gemma3n t5gemma2 t5gemma2_decoder": _GEMMA3,
        "gemma4 gemma4_unified diffusion_gemma embedding_gemma2": {
            "head_dim": 256,
            "global_head_dim": 512,
        },
        "modernbert modernbert-decoder": {"rope_theta": 160_000.0, "local_rope_theta": 10_000.0},
        "gptj codegen": _BASE | {"rotary_dim": 64},
        "gpt_neox stablelm": _BASE | _QUARTER,
        "phi persimmon nemotron recurrent_gemma glm4_moe bamba": _BASE | _HALF,
        "glm glm4": _BASE | _HALF | {"head_dim": 128},
        "qwen3_next": _QUARTER | _WIDE,
        "ernie4_5 minimax_m2 minimax_m3_vl beam dia_encoder flint hy_v3 laguna": {"head_dim": 128},
        "lara_mini mellum minicpm5_moe molmo3 solar_open step3p5 zaya": {"head_dim": 128},
        "muse_glimmer muse_glimmer_assistant": {"head_dim": 128},
        "mimo_v2_flash": {"head_dim": 192},
        "voxtral_realtime_encoder": {"head_dim": 64},
        "t5_gemma_module vaultgemma dory": _WIDE,
        "glmasr_encoder dots3_note_audio_encoder": _HALF,
        "deepseek_v2 deepseek_v3": _BASE | {"qk_rope_head_dim": 64},
        "deepseek_v4": {"compress_rope_theta": 160_000.0, "partial_rotary_factor": 0.125},
        "minicpm3": _BASE | {"qk_rope_head_dim": 32},
        "olmo3 step3p7": _SCALES_FULL_ATTENTION,
        "llama4": {"attention_chunk_size": 8192, "no_rope_layer_interval": 4},
        "granitemoehybrid": {"position_embedding_type": "nope"},
        "nomic_bert": {"max_trained_positions": 2048},
        "qwen2_vl qwen2_5_vl qwen2_5_omni qwen2_5_omni_talker paddleocr_vl": {
            "mrope_section": [16, 24, 24]
        },
        "glm4v glm_ocr glm_image": {"mrope_section": [8, 12, 12]},
        "glm4v_moe": _HALF | {"mrope_section": [8, 12, 12]},
        "qwen3_vl qwen3_vl_moe qwen3_omni_moe qwen3_omni_moe_talker cosmos3_edge hy_v4_vl": {
            "mrope_section": [24, 20, 20],
            "mrope_interleaved": True,
        },
        "cohere_compass": {"mrope_section": [24, 20, 20], "mrope_interleaved": True},
        "qwen3_5 qwen3_5_moe": {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
        | _QUARTER
        | _WIDE,
        "qwen4 qwen4_exp qwen4_moe": {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
        | _WIDE,
    }
)
# Likewise for models that ship their own code.
REMOTE_DEFAULTS = _by_name(
    {
        "internlm internlm2 minicpm deepseek qwen phi-msft mixformer-sequential": _BASE,
        "refinedweb refinedwebmodel aquila xverse orion skywork": _BASE,
        "openelm plamo plamo2 hf_olmo moss": _BASE,
        "chatglm": _BASE | _HALF,
    }
)

# Likewise for the models of diffusers, by ``_class_name``. Their base is in their code.
DIFFUSERS_DEFAULTS = _by_name(
    {
        "FluxTransformer2DModel FluxControlNetModel ChromaTransformer2DModel": _FLUX,
        "LongCatImageTransformer2DModel OvisImageTransformer2DModel": _FLUX,
        "QwenImageTransformer2DModel QwenImageControlNetModel QwenImage21Transformer2DModel": _FLUX,
        "NucleusMoEImageTransformer2DModel": _FLUX,
        "HiDreamImageTransformer2DModel Lumina2Transformer2DModel": _BASE,
        "Kandinsky5Transformer3DModel MiniMaxMusic3Transformer1DModel": _BASE,
    }
)

# With neither rope_parameters nor rope_scaling, transformers gives them parameters of their own.
HAS_DEFAULT_ROPE = (
    *("apertus", "apertus1p5", "cosmos3_edge", "cwm", "dory", "dots3_note", "efficientloftr"),
    *("gpt_oss", "higgs_audio_v2", "lfm3", "liquid_codec_decoder", "liquid_codec_encoder"),
    *("ministral3", "mistral4", "moonshine_streaming", "openai_privacy_filter", "ovis2_5_vision"),
    *("nemotron3_5_transcribe_asr_audio", "nemotron3_5_transcribe_word_timestamp"),
    *("beam", "diffusion_gemma", "embedding_gemma2", "gemma4", "gemma4_unified", "laguna"),
    *("mellum", "mimo_v2_flash", "zaya"),
)
# Their unscaled rotation covers the whole head, whatever partial_rotary_factor says.
WHOLE_HEAD = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "gemma", "gemma2"),
    *("gemma3", "olmo2", "granite", "cohere", "smollm3"),
)
# Their configs hold a rotary_dim that their code never reads.
IGNORES_ROTARY_DIM = ("minimax_m3_vl",)
# Their attention takes twice the hidden size, so their kv_channels is half a head.
DOUBLE_WIDTH = ("zamba2",)
ROTATES_THE_END = ("deepseek_v4",)
# They saved LongRoPE under the name "yarn".
YARN_IS_LONGROPE = ("phi3", "phi4_multimodal")
CLOCKWISE = ("nanochat",)
LEARNS_FREQUENCIES = ("mistral_large4",)
# The RoPE parameters beside their text model are not meant for it.
HAS_ANOTHER_ROPE = ("fuyu", "molmo3", "musicflamingo")

# Their full-attention layers do not rotate.
ROTATES_WINDOWS = ("afmoe", "beam", "cohere2", "ergo", "flint", "kolibri1_1", "lara_mini")
# The same, unless sliding_window is null.
ROTATES_WINDOWS_IF_ANY = ("exaone4", "exaone4_5", "exaone_moe", "kolibri1")
# They have sliding-window layers even if their config does not mention any.
HAS_WINDOWS = (
    "gemma2",
    "gpt_oss",
    "mistral",
    "modernbert",
    "modernbert-decoder",
    *ROTATES_WINDOWS,
    *ROTATES_WINDOWS_IF_ANY,
)

# Their configs may hold a rope_theta that their code never reads.
NO_ROTATION = ("nemotron_h", "jamba", "zamba", "kimi_linear", "glm5_next")
# Their configs look ordinary, but their code shares channels among axes in its own way.
UNSUPPORTED = ("ernie4_5_vl_moe", "ernie4_5_moe_vl", "hunyuan_vl", "neomme", "musicflamingo")
