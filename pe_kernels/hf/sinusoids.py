"""Finds a model's sinusoid tables, and the encoding that each one holds."""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.encodings import Sinusoidal
from pe_kernels.hf import copies, swap
from pe_kernels.hf.refusal import probing
from pe_kernels.hf.tables import EmbeddingRole, PadRuleRole, Table, is_readable, mismatch


def changes(model: nn.Module) -> list[swap.Change]:
    # Values cannot say whether a table is meant to stay fixed, so only names qualify one.
    whisper = [
        each.embed_positions for each in model.modules() if type(each).__name__ == "WhisperEncoder"
    ]
    result = []
    for name, module in model.named_modules():
        named = "Sinusoid" in type(module).__name__ or module in whisper
        if not named or swap.is_patched(module):
            continue
        with probing(name):
            if isinstance(module, nn.Embedding) and _looks_up(type(module)):
                if _has_padding_row(module):  # another form, as in FSMT
                    continue
                table = Table(_encoding(module.weight, None))
                result.append(swap.Change(name, module, EmbeddingRole, table))
            elif _has_pad_rule(module):
                result.append(swap.Change(name, module, PadRuleRole, _checked_pad_rule(module)))
    return result


def _looks_up(cls: type[nn.Embedding]) -> bool:
    """Whether its rows come from ``nn.Embedding.forward``."""
    names = inspect.unwrap(cls.forward).__code__.co_names
    return cls.forward is nn.Embedding.forward or ("super" in names and "forward" in names)


def _has_padding_row(module: nn.Embedding) -> bool:
    row, table = module.padding_idx, module.weight
    return row is not None and is_readable(table) and not table[row].any()


def _has_pad_rule(module: nn.Module) -> bool:
    parameters = list(inspect.signature(type(module).forward).parameters)[1:]
    return "weights" in module._buffers and any(
        parameters == ["input_ids", "inputs_embeds", past]
        for past in ("cache_length", "past_key_values_length")
    )


def _encoding(table: Tensor, zero_row: int | None) -> Sinusoidal:
    if not is_readable(table):
        raise ValueError("its table is sharded, offloaded or not loaded, so it cannot be compared")
    dim = table.shape[1]
    candidates = [Sinusoidal(dim, layout="half"), Sinusoidal(dim)]
    if dim >= 4:
        # fairseq's and Whisper's ladder, in the float32 that they were trained with.
        rate = -math.log(10000) / (dim // 2 - 1)
        ladder = torch.exp(torch.arange(dim // 2, dtype=torch.float32) * rate)
        candidates.append(Sinusoidal(dim, layout="half", frequencies=ladder))
    head = table[:16].to("cpu", torch.float32)
    positions = torch.arange(len(head))
    nearest = min(candidates, key=lambda each: float((each.table(positions) - head).abs().sum()))
    reason = mismatch(table, nearest, zero_row)
    if reason is not None:
        raise ValueError(reason)
    return nearest


def _checked_pad_rule(module: Any) -> Table:
    table = Table(_encoding(module.weights, module.padding_idx))
    stock, ours = copies.bare(module), copies.bare(module)
    swap.install(swap.Change("", ours, PadRuleRole, table))
    ids = module.padding_idx + torch.tensor([[0, 0, 1, 2, 3], [1, 0, 2, 3, 0]])
    embeds = torch.zeros(*ids.shape, module.weights.shape[1])
    for args in ((ids, None, 0), (ids, embeds, 3), (None, embeds, 0), (None, embeds, 3)):
        expected, actual = stock(*args), ours(*args)
        # The values were compared above; a wrong position is off by about 1.
        if expected.shape != actual.shape or not torch.allclose(expected, actual, atol=0.01):
            raise ValueError("it numbers its tokens differently from M2M100")
    return table
