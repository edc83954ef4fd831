"""Tiny random instances, with inputs, of the models in transformers that rotate.

Which models those are is read from the installed sources. Their configs are the default ones,
shrunk by a shared table of sizes, and their inputs follow from the names that ``forward`` takes.
"""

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
    "num_experts_per_tok": 2,
    "n_group topk_group": 1,
    "pad_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
    "initializer_range init_std": 0.1,
    "embed_dim out_hidden_size": 64,
    "num_heads": 4,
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

# The class to build in place of one that needs its holder's tables, or is more than its rotation.
INSTEAD = {
    "DINOv3ViTEncoder": "DINOv3ViTModel",
    "Sapiens2Encoder": "Sapiens2Model",
}


def _size(config: Any, names: str, default: int = 0) -> int:
    """The first of these settings that the config has."""
    value = next(filter(None, (getattr(config, name, None) for name in names.split())), default)
    return value if isinstance(value, int) else value[0]


def _ids(*more: int) -> Tensor:
    return torch.randint(3, 128, (2, LENGTH, *more))


def _states(config: Any) -> Tensor:
    return randn(2, LENGTH, config.hidden_size)


def _text() -> dict[str, Any]:
    mask = torch.tensor([[0] * 3 + [1] * (LENGTH - 3), [1] * LENGTH])
    return {"input_ids": _ids(), "attention_mask": mask}


def _guesses(config: Any, names: list[str]) -> Iterator[dict[str, Any]]:
    """Inputs that a ``forward`` with these parameters may take."""
    patch = _size(config, "patch_size spatial_patch_size", 16)
    if grid := next((name for name in names[:2] if name.endswith("grid_thw")), None):
        grids = torch.tensor([[1, ROWS, COLUMNS], [1, COLUMNS, 2]])
        count, frames = int(grids.prod(1).sum()), _size(config, "temporal_patch_size", 1)
        for shape in ([count, 3 * frames * patch**2], [count, 3, patch, patch]):
            yield {names[0]: randn(shape), grid: grids}
        yield {names[0]: randn(1, count, 3, patch, patch), grid: grids}
    elif names[0] == "pixel_values":
        yield {names[0]: randn(2, 3, ROWS * patch, COLUMNS * patch)}
    elif names[0] == "input_values":
        yield from ({names[0]: randn(shape)} for shape in ([2, 8000], [2, 1, 16000]))
    elif names[0] == "input_features":
        bins = _size(config, "num_mel_bins feature_projection_input_dim feature_size", 80)
        yield from ({names[0]: randn(shape)} for shape in ([2, 104, bins], [2, bins, 104]))
    else:
        more = {name: _states(config) for name in names if name == "encoder_hidden_states"}
        if names[0] == "input_ids":
            yield _text() | more
        yield {"inputs_embeds" if "inputs_embeds" in names else names[0]: _states(config)} | more


# Inputs that the names do not give away, from the config.
INPUTS: dict[str, Callable[[Any], dict[str, Any]]] = {}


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
    return any(
        ROTATION.search(line) for line in source.split("\n") if "_ro" in line or "rota" in line
    )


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
    found = (INSTEAD.get(name, name) for file in _files().values() for name in _innermost(file))
    return sorted(set(filter(None, found)) | set(INPUTS))


def _shrunk(default: Any, sizes: dict[str, Any]) -> Any:
    """A config of the same class, with whichever of ``sizes`` it has."""
    kind, settings = type(default), default.to_dict()
    options = {name: value for name, value in sizes.items() if name in settings}
    for name in kind.sub_configs:
        if isinstance(part := getattr(default, name, None), transformers.PreTrainedConfig):
            options[name] = _shrunk(part, sizes).to_dict()
    return kind(**options | OWN.get(kind.model_type or kind.__name__, {}))


def _attempts() -> list[dict[str, Any]]:
    sizes = {name: value for names, value in SMALL.items() for name in names.split()}
    all_layers = {name: value for name, value in sizes.items() if "layer" not in name}
    wide = sizes | {"hidden_size": 512}  # for sections of a head of 128
    return [sizes | MAMBA, all_layers | MAMBA, wide, sizes | {"head_dim": 16}]


def _recipe(name: str) -> tuple[Callable[[Any], nn.Module], Any]:
    """What makes the model from a config, and the class of that config."""
    if name in CAUSAL:
        return transformers.AutoModelForCausalLM.from_config, transformers.CONFIG_MAPPING[name]
    module = next(module for module, classes in _files().items() if name in classes)
    kind = getattr(importlib.import_module(module), name)
    hint = inspect.signature(kind.__init__).parameters["config"].annotation
    # A tower often inherits the config class of the whole model.
    return kind, hint if hasattr(hint, "sub_configs") else kind.config_class


def _model(make: Callable[[Any], nn.Module], config: Any) -> nn.Module:
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in make(config).parameters())
    if weights > MOST_WEIGHTS:
        raise ValueError(f"{weights} weights")
    model = make(config).float().eval()
    for weight in model.parameters():
        # Gates and layer scales that start near zero would hide the rotation.
        if weight.is_floating_point() and weight.numel() and weight.abs().max() <= 0.011:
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
    elif name in INPUTS:
        yield INPUTS[name](config)
    else:
        yield from _guesses(config, list(inspect.signature(model.forward).parameters))


@torch.no_grad()
def build(name: str) -> tuple[nn.Module, dict[str, Any]]:
    """The first tiny form of a family or class that runs, and its keyword arguments."""
    errors: list[Exception] = []
    for sizes in _attempts():
        try:
            make, kind = _recipe(name)
            config = _shrunk(kind(), sizes)
            model = _model(make, config)
            guesses = list(_inputs(name, model, config))
        except Exception as error:
            errors.append(error)
            continue
        for inputs in guesses:
            try:
                if all(tensor.isfinite().all() for tensor in _tensors(model(**inputs))):
                    return model, inputs
                errors.append(ValueError("the output is not finite"))
            except Exception as error:
                errors.append(error)
    reason = " ".join(f"{type(errors[0]).__name__}: {errors[0]}".split())[:200]
    raise ValueError(f"no tiny {name} runs: {reason}") from errors[0]
