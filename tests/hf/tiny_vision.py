"""Tiny random image and video models, each with inputs on a grid that is not square."""

import inspect

import pytest
import torch

from pe_kernels.positions import grid
from tests.hf import tiny

diffusers = pytest.importorskip("diffusers")
transformers = tiny.transformers

_BLOCKS = {"in_channels": 4, "num_attention_heads": 3, "attention_head_dim": 32, "num_layers": 1}
_JOINT = _BLOCKS | {"joint_attention_dim": 8, "axes_dims_rope": (4, 12, 16)}


def _streams():
    return {
        "hidden_states": torch.randn(2, 15, 4),
        "encoder_hidden_states": torch.randn(2, 6, 8),
        "timestep": torch.rand(2),
    }


def flux(**sizes):
    options = _JOINT | {"num_single_layers": 1, "pooled_projection_dim": 8}
    model = diffusers.FluxTransformer2DModel(**options | sizes)
    ids = {"img_ids": grid(1, 3, 5) * 1.5, "txt_ids": torch.zeros(6, 3)}
    return model, _streams() | ids | {"pooled_projections": torch.randn(2, 8)}


def flux2(**sizes):
    options = _JOINT | {"axes_dims_rope": (8, 8, 8, 8), "timestep_guidance_channels": 8}
    model = diffusers.Flux2Transformer2DModel(**options | sizes, num_single_layers=1)
    ids = {"img_ids": grid(1, 3, 5, 1)[None] + 10, "txt_ids": grid(1, 1, 1, 6)[None]}
    return model, _streams() | ids | {"guidance": torch.rand(2)}


def wan(**sizes):
    model = diffusers.WanTransformer3DModel(
        **_BLOCKS | sizes, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=8
    )
    return model, _streams() | {"hidden_states": torch.randn(2, 4, 2, 6, 10)}


def qwen_image(**sizes):
    options = _JOINT | {"num_layers": 2, "out_channels": 1}
    model = diffusers.QwenImageTransformer2DModel(**options | sizes)
    inputs = _streams() | {"img_shapes": [[(1, 3, 3), (1, 2, 3)]] * 2}
    needs_lengths = "txt_seq_lens" in inspect.signature(model.forward).parameters  # if it is old
    return model, inputs | ({"txt_seq_lens": [6, 6]} if needs_lengths else {})


def cogvideox(**sizes):
    options = {"out_channels": 4, "time_embed_dim": 8, "text_embed_dim": 8, "sample_frames": 5}
    options |= {"sample_height": 6, "sample_width": 10, "use_rotary_positional_embeddings": True}
    model = diffusers.CogVideoXTransformer3DModel(**_BLOCKS | options | sizes)
    table = diffusers.models.embeddings.get_3d_rotary_pos_embed(32, ((0, 0), (3, 5)), (3, 5), 2)
    video = {"hidden_states": torch.randn(2, 2, 4, 6, 10), "image_rotary_emb": table}
    return model, _streams() | video


def qwen2_vl(**sizes):
    options = {"depth": 2, "embed_dim": 48, "hidden_size": 8, "num_heads": 3, "patch_size": 2}
    config = transformers.Qwen2VLVisionConfig(**options | sizes, initializer_range=0.2)
    model = transformers.models.qwen2_vl.modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel
    grids = torch.tensor([[1, 4, 6], [2, 2, 4]])
    return model(config), {"hidden_states": torch.randn(40, 24), "grid_thw": grids}


def dinov3(**sizes):
    options = {"hidden_size": 48, "num_attention_heads": 3, "intermediate_size": 8, "patch_size": 2}
    options |= {"pos_embed_shift": 0.3, "pos_embed_jitter": 1.5, "initializer_range": 0.2}
    options |= {"num_hidden_layers": 2, "num_register_tokens": 4}
    config = transformers.DINOv3ViTConfig(**options | sizes)
    return transformers.DINOv3ViTModel(config), {"pixel_values": torch.randn(2, 3, 6, 10)}


# Each with its launches of norm_rotate and of encode in a forward pass.
FAMILIES = {
    flux: (6, 0),
    flux2: (6, 0),
    wan: (2, 0),
    qwen_image: (8, 0),
    cogvideox: (2, 0),
    qwen2_vl: (0, 2),
    dinov3: (0, 2),
}


def build(family, **sizes):
    model, inputs = family(**sizes)
    for name, weight in model.named_parameters():
        if "norm_" in name and "attn" in name:  # sharp attention shows a wrong angle
            weight.data.mul_(2)
    return tiny.with_random_norms(model.eval()), inputs


@torch.no_grad()
def output(model, inputs):
    return model(**inputs)[0]
