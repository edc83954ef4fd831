"""Patches a tiny random model of every causal language model in the installed transformers.

    python benchmarks/hf_sweep.py [MODEL_TYPE...]

Prints each outcome and their counts, and fails if a model crashes or gives another result.
"""

import collections
import contextlib
import copy
import multiprocessing
import resource
import sys
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pe_kernels import hf
from pe_kernels.ops.rope.schema import RopeArgs

SECONDS, BYTES, MOST_WEIGHTS = 90, 12 << 30, 10**8
TOLERANCE = 1e-3  # of the largest logit; a wrong angle gives about 0.1
SMALL = {
    "hidden_size d_model n_embd": 64,
    "vocab_size vocab_size_per_layer_input": 128,
    "intermediate_size moe_intermediate_size ffn_dim ffn_hidden_size n_inner": 32,
    "shared_expert_intermediate_size decoder_ffn_dim encoder_ffn_dim expert_ffn_hidden_size": 32,
    "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads num_experts n_routed_experts num_local_experts": 4,
    "num_hidden_layers n_layer n_layers decoder_layers encoder_layers num_layers depth": 4,
    "num_experts_per_tok": 2,
    "n_group topk_group": 1,
    "pad_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
    "initializer_range init_std": 0.1,
}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_ssm": 128, "mamba_chunk_size": 8}

_MIXED = ["linear_attention", "full_attention"] * 2
# What the default config of these lacks, or holds for its full size.
OWN: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"layer_types": _MIXED},
    "bamba": {"attn_layer_indices": [1, 3]},
    "codegen": {"rotary_dim": 8},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gptj": {"rotary_dim": 8},
    "granitemoehybrid": {"layer_types": _MIXED, "position_embedding_type": "rope"},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "zaya": {"num_experts_per_tok": 1, "num_key_value_heads": 2},
}


def shrunk(kind: Any, sizes: dict[str, Any]) -> Any:
    """The default config of a class, with whichever of ``sizes`` it has."""
    default = kind()
    options = {name: value for name, value in sizes.items() if name in default.to_dict()}
    for name in kind.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            options[name] = shrunk(type(part), sizes).to_dict()
    return kind(**options | OWN.get(kind.model_type, {}))


def logits(model: nn.Module) -> Tensor:
    """Of a left-padded batch, and of decoding after it if the stock model can."""
    ids = torch.randint(3, 128, (2, 13), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor([[0] * 3 + [1] * 10, [1] * 13])
    torch.manual_seed(0)
    parts = [model(input_ids=ids, attention_mask=mask).logits[mask.bool()].flatten()]
    if getattr(model, "decodes", True):
        options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None}
        options |= {"output_logits": True, "return_dict_in_generate": True}
        parts += [x.flatten() for x in model.generate(ids, attention_mask=mask, **options).logits]
    return torch.cat(parts)


def stock_model(family: str) -> tuple[nn.Module, Tensor] | None:
    """The first of a few shrunk forms that runs, and its logits."""
    sizes = {name: value for names, value in SMALL.items() for name in names.split()}
    all_layers = {name: value for name, value in sizes.items() if "layer" not in name}
    wide = sizes | {"hidden_size": 512}  # for sections of a head of 128
    for attempt in (sizes | MAMBA, sizes, all_layers | MAMBA, wide, sizes | {"head_dim": 16}):
        for decodes in (True, False):
            with contextlib.suppress(Exception):
                config = shrunk(transformers.CONFIG_MAPPING[family], attempt)
                with torch.device("meta"):
                    weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
                if weights > MOST_WEIGHTS:
                    break
                model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
                model.decodes = decodes
                for name, weight in model.named_parameters():
                    if "norm" in name:
                        weight.add_(torch.rand_like(weight) - 0.5)
                if (expected := logits(model)).isfinite().all():
                    return model, expected
    return None


@torch.no_grad()
def _has_norm(event: Any) -> bool:
    is_rope = event.name == "pe_kernels::_rope"
    return is_rope and event.concrete_inputs[RopeArgs._fields.index("norm")]


def examine(family: str, report: Connection) -> None:
    """Reports the outcome so far, so that the last word stands if the process dies."""
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    report.send(("did not run as stock", ""))
    if (found := stock_model(family)) is None:
        return
    model, expected = found
    report.send(("CRASHED", ""))
    try:
        hf.patch(model)
    except ValueError as error:
        report.send(("refused", str(error)))
        return
    with warnings.catch_warnings(), torch.profiler.profile(record_shapes=True) as profile:
        warnings.filterwarnings("error", ".*as stock")
        error = float((logits(copy.deepcopy(model)) - expected).abs().max() / expected.abs().max())
    hf.unpatch(model)
    if not (error <= TOLERANCE and torch.equal(logits(model), expected)):
        report.send(("DIFFERENT", f"{error:.1e}"))
    elif any(map(_has_norm, profile.events())):
        report.send(("patched, with its norms", f"{error:.1e}"))
    else:
        report.send(("patched", f"{error:.1e}"))


def outcome(family: str) -> tuple[str, str]:
    reader, writer = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=examine, args=(family, writer))
    process.start()
    process.join(SECONDS)
    process.kill()
    last = ("CRASHED", "")
    while reader.poll():
        last = reader.recv()
    return last


def main() -> int:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    transformers.LlamaForCausalLM  # noqa: B018 - imports what all models need, before the forks
    counts: collections.Counter[str] = collections.Counter()
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        result, detail = outcome(family)
        counts[result] += 1
        print(f"{family:28} {result}  {detail}", flush=True)
    print(f"transformers {transformers.__version__}: {dict(counts)}")
    return counts["CRASHED"] + counts["DIFFERENT"]


if __name__ == "__main__":
    sys.exit(main())
