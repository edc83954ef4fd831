"""Finds a model's rotary text models, and what to change in them."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.hf import copies, probe, search, swap
from pe_kernels.hf.dry_run import BATCH, LENGTH, Use
from pe_kernels.hf.rotary import RotaryRole, RotaryState


def rotaries_in(owner: nn.Module, modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """There are none unless it reads tokens."""
    if not {"input_ids", "inputs_embeds"} & {*inspect.signature(type(owner).forward).parameters}:
        return {}
    return {
        name: module
        for name, module in modules.items()
        if any(each.endswith("inv_freq") for each in (*module._buffers, *module._parameters))
    }


def changes(
    model: nn.Module, owner: nn.Module, rotaries: dict[str, nn.Module]
) -> list[swap.Change]:
    trained = copies.all_as_trained(rotaries)

    def measure(rotary: nn.Module, uses: dict[str | None, Use]) -> tuple[Any, RotaryState]:
        found = {kind: probe.convention(trained[rotary], kind, use) for kind, use in uses.items()}
        (tables,) = {use.tables for use in uses.values()}
        return RotaryRole, RotaryState(found, tables)

    readers = {each: functools.partial(_read, copies.bare(trained[each])) for each in trained}
    return search.changes(model, owner, functools.partial(_inputs, owner), readers, measure)


def _inputs(model: Any) -> dict[str, Any]:
    accepted = inspect.signature(type(model).forward).parameters
    names = ["input_ids" if "input_ids" in accepted else "inputs_embeds"]
    if "encoder_hidden_states" in accepted and type(model).__name__.endswith("Decoder"):
        names.append("encoder_hidden_states")
    return {
        name: torch.ones(BATCH, LENGTH, dtype=torch.int64)
        if name == "input_ids"
        else torch.zeros(BATCH, LENGTH, model.config.hidden_size, dtype=torch.float32)
        for name in names
    }


def _read(rotary: nn.Module, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
    tables = rotary(x, position_ids, *([] if layer_type is None else [layer_type]))
    tokens = position_ids.shape[-2:]
    is_by_token = all(each.shape[:-1] == tokens for each in copies.as_tuple(tables))
    return tables, layer_type, position_ids, [torch.zeros(tokens)], 1 if is_by_token else None
