"""Finds a model's rotary image and video models, and what to change in them."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.hf import copies, grid_probe, grids, libraries, search, swap
from pe_kernels.hf.dry_run import BATCH, LENGTH, Use
from pe_kernels.hf.grids import Grid, GridRole

_FRAMES, _ROWS, _COLUMNS = 1, 2, 7  # in patches


def _grid_of(module: nn.Module) -> Grid | None:
    if module._modules:
        return None
    return next((kind() for kind in grids.GRIDS if kind.fits(module)), None)


def rotaries_in(owner: nn.Module, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """There are none unless it reads images."""
    accepted = inspect.signature(type(owner).forward).parameters
    if not libraries.is_of_diffusers(owner) and not {"pixel_values", "grid_thw"} & {*accepted}:
        return {}
    return {name: module for name, module in modules.items() if _grid_of(module)}


def changes(
    model: nn.Module, owner: nn.Module, rotaries: dict[str, nn.Module]
) -> list[swap.Change]:
    for name, rotary in rotaries.items():
        if grids.is_split_among_ranks(rotary):
            raise ValueError(f"context parallelism cuts the tables of {name}")
    trained = copies.all_as_trained(rotaries)
    found: dict[nn.Module, Any] = {each: _grid_of(each) for each in trained}

    def measure(rotary: nn.Module, uses: dict[str | None, Use]) -> tuple[Any, Any]:
        return GridRole, grid_probe.state(trained[rotary], found[rotary], uses[None])

    readers = {each: functools.partial(_read, trained[each], found[each]) for each in trained}
    return search.changes(model, owner, functools.partial(_inputs, owner), readers, measure)


def _read(rotary: nn.Module, grid: Grid, /, *args: Any, **kwargs: Any) -> Any:
    tables, streams = rotary(*args, **kwargs), grid.positions(rotary, *args, **kwargs)
    if streams is None:
        raise ValueError("its rotary module numbers its tokens in a way that is not known")
    is_by_token = all(each.dim() == 2 for each in copies.as_tuple(tables))
    return tables, None, streams[0], streams, 0 if is_by_token else None


def _zeros(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.float32)


def _inputs(model: Any) -> dict[str, Any]:
    """A small image, and whatever else the model's ``forward`` names."""
    config, accepted = model.config, inspect.signature(type(model).forward).parameters
    if "pixel_values" in accepted:
        height, width = grids.as_pair(config.patch_size)
        return {
            "pixel_values": _zeros(BATCH, config.num_channels, _ROWS * height, _COLUMNS * width)
        }
    if "grid_thw" in accepted:
        merged = config.spatial_merge_size
        sizes = (_FRAMES, _ROWS * merged, _COLUMNS * merged)
        patch = (
            config.in_channels * getattr(config, "temporal_patch_size", 1) * config.patch_size**2
        )
        return {
            next(iter(list(accepted)[1:])): _zeros(sizes[0] * sizes[1] * sizes[2], patch),
            "grid_thw": torch.tensor([sizes]),
        }
    tokens, axes = _FRAMES * _ROWS * _COLUMNS, len(config.get("axes_dims_rope", ()))
    text = config.get("joint_attention_dim") or config.get("text_dim") or 0
    has_guidance = config.get("guidance_embeds")
    inputs = {
        "hidden_states": _zeros(BATCH, tokens, config.in_channels),
        "encoder_hidden_states": _zeros(BATCH, LENGTH, text),
        "pooled_projections": _zeros(BATCH, config.get("pooled_projection_dim") or 0),
        "timestep": _zeros(BATCH),
        "guidance": _zeros(BATCH) if has_guidance else None,
        "img_ids": _zeros(tokens, axes),
        "txt_ids": _zeros(LENGTH, axes),
        "img_shapes": [[(_FRAMES, _ROWS, _COLUMNS)]] * BATCH,
    }
    channels = config.in_channels + (config.get("extra_condition_channels") or 0)
    inputs["controlnet_cond"] = _zeros(BATCH, tokens, channels)
    if config.get("use_additional_t_cond"):
        inputs["additional_t_cond"] = torch.zeros(BATCH, dtype=torch.int64)
    if isinstance(patch := config.get("patch_size"), (tuple, list)):
        sizes = tuple(a * b for a, b in zip((_FRAMES, _ROWS, _COLUMNS), patch, strict=True))
        inputs["hidden_states"] = _zeros(BATCH, config.in_channels, *sizes)
        inputs["control_hidden_states"] = _zeros(BATCH, config.get("vace_in_channels") or 0, *sizes)
    return {name: value for name, value in inputs.items() if name in accepted}
