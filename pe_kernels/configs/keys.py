"""What keys are called, and which of them bear on position."""

import re

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
TRAINED, LONGEST = "original_max_position_embeddings", "max_position_embeddings"
# What RoPE parameters hold besides their scaling. These may also be at the top level.
UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")

# Names for one setting, which must agree.
SYNONYMS = {
    "rope_theta": (
        *("rotary_emb_base", "global_rope_theta", "rope_embedding_base", "rope_base"),
        *("rotary_base", "rotary_embedding_base", "rope_freq_constant"),
    ),
    "swa_num_attention_heads": ("num_swa_attention_heads",),
    "partial_rotary_factor": (
        *("rotary_pct", "rope_pct", "rotary_emb_fraction", "rotary_percent", "rotary_percentage"),
    ),
}
# Names that may stand for a size, best first. Some mean another thing beside a better one.
SIZES = {
    "head_dim": (
        *("head_dim", "attention_head_dim", "kv_channels", "head_size", "d_head"),
        "hidden_size_per_head",
    ),
    "hidden_size": ("hidden_size", "n_embd", "d_model", "dim", "model_dim"),
    "num_attention_heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    LONGEST: (LONGEST, "n_positions", "max_seq_len"),
}
TEXT_MODELS = (
    *("text_config", "llm_config", "language_config", "language_model_config"),
    "thinker_config",
)
ROPE_PARAMETERS = ("rope_parameters", "rope_scaling")
# Keys that hold further keys which are read.
TABLES = (*TEXT_MODELS, *ROPE_PARAMETERS, "attn_config", "yarn", "rotary")
# The channels of each axis, in models of images and video.
AXIS_WIDTHS = (
    *("axes_dims_rope", "axes_dims", "axes_dim_rope", "axes_dim", "rope_axes_dim"),
    *("rope_dim_list", "rope_dim"),
)
# Flags for the pairing, with the layout that each means when it is true.
PAIRING = {
    "rope_interleave": "interleaved",
    "rope_interleaved": "interleaved",
    "rope_traditional": "interleaved",
    "rotary_interleaved": "interleaved",
    "rotary_emb_interleaved": "interleaved",
    "is_neox_style": "half",
    "rope_is_neox_style": "half",
}

_POSITIONAL = re.compile(
    r"(?<![a-z])((m|xd|long|no|use)?rope|nope|theta|yarn|ntk|xpos|alibi|logn|mscale|position)"
    r"|rotary|(?<![a-z])pos_?(emb|enc|scal|interp)|(inv|base|low|high)_freq|freq_(base|scale)"
    r"|^(scaling|attn|attention|short|long|interpolate|interpolation|extrapolation)_factor$"
    r"|^beta_(fast|slow)$|^original_seq_len$|(?<![a-z])ax[ei]s_(dim|len)"
)
_OTHER_PART = re.compile(
    r"(?<![a-z])(vision|visual|vit|image|img|video|audio|speech|codec|vae|mm|multimodal|talker"
    r"|projector|perceiver|resampler|patch|indexer|index|quantization|auto_map|label2id)(?![a-z])"
)
_HEAD_WIDTH = re.compile(r"head_?(dim|size|width)|(^|_)(d|dim)_head|per_head|kv_channels|qk_dim")
_HEAD_COUNT = re.compile(
    r"(^|_)(n|num)_(\w+_)?heads?(_|$)|(attention|attn|query)_heads|head_count|heads_per_layer"
)
# Heads that hold no query, or that belong to something other than self-attention.
_OTHER_HEADS = re.compile(
    r"(?<![a-z])(k?v|key|value|multi_query|nope|mamba|ssm|linear|lightning|kda|conv|cross|encoder"
    r"|n_local|lm|mtp|medusa|classifier|prediction|router)(?![a-z])"
)
# Lengths, which only some kinds of scaling need.
_LENGTH = re.compile(r"^(n_positions|(original_)?max_(\w+_)?pos(itions|ition_embeddings|_emb))$")
# They sound positional, and leave the rotation as it is.
_BESIDE_THE_ROTATION = (
    *PAIRING,
    *("qk_nope_head_dim", "swa_qk_nope_head_dim", "alibi_bias_max", "position_id_per_seconds"),
    "dropout_positions",
    # These size the model's own tables.
    *("axes_lens", "rope_max_seq_len"),
    # Bria's, for the embedding of its timestep.
    "time_theta",
    # OmniGen's, for a table that it adds to its patches.
    "pos_embed_max_size",
    # Qwen-Image's, which chooses the positions.
    "use_layer3d_rope",
    # These choose a kernel or a precision.
    *("flash_rotary", "original_rope", "rope_full_precision", "apply_rope_fusion", "fuse_rope"),
    # These scale queries by their position, which is the attention's job.
    *("llama_4_scaling", "llama_4_scaling_beta", "use_logn_attn"),
    # YaRN's authors need it only for their dynamic variant.
    "finetuned",
)
# Options that we do not apply, at the value that leaves the rotation as it is.
_NEUTRAL = {
    "rope_type": ("default", "rope"),
    "use_mrope": False,
    "mrope_interleaved": False,
    "rotary_value": False,
    "factor": 1,
    "interpolate_factor": 1,
    "extrapolation_factor": 1,
    "position_embedding_xdrope": False,
    "scaling_factor": 1,
    "use_pos_enc": True,
    "use_position_ids": True,
    "rotary_scaling_factor": 1,
}


def is_positional(key: str) -> bool:
    """Whether the name suggests that the key bears on the text model's positions."""
    return bool(_POSITIONAL.search(key.lower())) and not is_other_part(key)


def is_about_image_positions(key: str) -> bool:
    return bool(_POSITIONAL.search(key.lower()) and re.search("image|img|video|patch", key.lower()))


def is_other_part(key: str) -> bool:
    return bool(_OTHER_PART.search(key.lower()))


def is_head_width(key: str) -> bool:
    return bool(_HEAD_WIDTH.search(key.lower())) and _is_about_queries(key)


def is_head_count(key: str) -> bool:
    return bool(_HEAD_COUNT.search(key.lower())) and _is_about_queries(key)


def _is_about_queries(key: str) -> bool:
    return not (_OTHER_HEADS.search(key.lower()) or is_other_part(key))


def is_harmless(key: str, value: object) -> bool:
    """Whether the rotation is right without this setting."""
    if key in _NEUTRAL:
        neutral = _NEUTRAL[key]
        return isinstance(value, str | int | float) and value in (
            neutral if isinstance(neutral, tuple) else (neutral,)
        )
    return key in _BESIDE_THE_ROTATION or bool(_LENGTH.match(key))


def decides_rotation(key: str) -> bool:
    sizes = (name for names in SIZES.values() for name in names)
    return is_positional(key) or key in ("type", "factor", *TEXT_MODELS, *sizes)
