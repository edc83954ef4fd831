"""Tiny random instances, with inputs, of the models in transformers that have a relative bias."""

from typing import Any

import torch
import transformers
from torch import nn

FAMILIES = {
    "longt5": "LongT5ForConditionalGeneration",
    "mt5": "MT5ForConditionalGeneration",
    "pix2struct_text_model": "Pix2StructTextModel",
    "pop2piano": "Pop2PianoForConditionalGeneration",
    "switch_transformers": "SwitchTransformersForConditionalGeneration",
    "t5": "T5ForConditionalGeneration",
    "udop": "UdopForConditionalGeneration",
    "umt5": "UMT5ForConditionalGeneration",
}
ONLY_DECODERS = ("longt5", "pix2struct_text_model", "udop")  # their encoders have other biases
WIDTH, VOCABULARY = 32, 128

_SIZES = {"vocab_size": VOCABULARY, "d_kv": 8, "d_ff": 32, "num_heads": 4, "num_layers": 2}
_SIZES |= {"decoder_start_token_id": 0, "dropout_rate": 0.0}
_OWN: dict[str, dict[str, Any]] = {
    "switch_transformers": {"num_decoder_layers": 2, "num_experts": 2, "expert_capacity": 4096}
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "pix2struct_text_model": {"initializer_range": 0.1},
    "udop": {"image_size": 32},
}


def model(family: str, **options: Any) -> nn.Module:
    width = {"hidden_size" if family == "pix2struct_text_model" else "d_model": WIDTH}
    config = transformers.AutoConfig.for_model(
        family, **_SIZES | width | _OWN.get(family, {}) | options
    )
    torch.manual_seed(0)
    built = getattr(transformers, FAMILIES[family])(config).eval()
    for name, weight in built.named_parameters():
        if "relative_attention_bias" in name:  # so that a wrong bias shows
            nn.init.normal_(weight)
    return built


def inputs(family: str, source: int, target: int) -> dict[str, Any]:
    """Two sequences of those lengths, with padding in the first."""
    generator = torch.Generator().manual_seed(0)
    ids, own = (torch.randint(3, VOCABULARY, (2, n), generator=generator) for n in (source, target))
    mask = torch.ones_like(ids)
    mask[0, -5:] = 0
    if family == "pix2struct_text_model":
        states = torch.randn(2, source, WIDTH, generator=generator)
        return {"input_ids": own, "encoder_hidden_states": states, "encoder_attention_mask": mask}
    given = {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": own}
    if family == "udop":
        given["bbox"] = torch.rand(2, source, 4, generator=generator)
        given["pixel_values"] = torch.randn(2, 3, 32, 32, generator=generator)
    return given


def other(family: str, heads: int = 4) -> nn.Module:
    """BLOOM, MPT or MPNet."""
    sizes = {"hidden_size": 8 * heads, "num_attention_heads": heads, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, vocab_size=VOCABULARY, **sizes)
    return transformers.AutoModel.from_config(config).eval()
