"""The patch of a sinusoid table: the model reads its stored rows, and the kernel makes the rest."""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.core import private
from pe_kernels.core.backends import use_backend
from pe_kernels.hf import subclasses
from pe_kernels.hf.fusion import origin
from pe_kernels.hf.fusion.norm_check import foreign_code
from pe_kernels.nn.sinusoidal import Sinusoidal

_ROWS = 16  # that are compared
_PAD_RULES = [["input_ids", "inputs_embeds", x] for x in ("cache_length", "past_key_values_length")]


def _fairseq(dim: int) -> Sinusoidal:
    """Also Whisper's. The frequencies are the float32 ones that they were trained with."""
    rate = -math.log(10000) / (dim // 2 - 1)
    frequencies = torch.exp(torch.arange(dim // 2, dtype=torch.float32, device="cpu") * rate)
    return Sinusoidal(dim, layout="half", frequencies=frequencies)


def _encoding(cls: Any, dim: int) -> Sinusoidal | None:
    """What the class fills a table with. The stored one may be trained, sharded or not loaded."""
    if dim < 4:
        return None
    if cls is nn.Embedding:
        return _fairseq(dim)
    with torch.device("cpu"), torch.random.fork_rng(devices=[]), use_backend("reference"):
        if hasattr(cls, "create_weight"):
            rows = cls(_ROWS, dim).create_weight()
        elif hasattr(cls, "get_embedding"):
            rows = cls.get_embedding(_ROWS, dim)
        else:
            return None
        for each in (Sinusoidal(dim, layout="half"), Sinusoidal(dim), _fairseq(dim)):
            if torch.allclose(each.table(torch.arange(_ROWS)), rows.float(), atol=2**-8):
                return each
    return None


def _rows(stored: Tensor, encoding: Sinusoidal, positions: Tensor, count: int) -> Tensor:
    made = encoding.table(positions, dtype=stored.dtype)
    return torch.where((positions < count).unsqueeze(-1), stored, made)


class _Endless(nn.Embedding):
    def forward(self: Any, input: Tensor) -> Tensor:
        if private.is_free_to_read(input):
            with contextlib.suppress(IndexError):  # nearly always, the stored rows are enough
                return super().forward(input)
        count = self.weight.shape[0]
        return _rows(super().forward(input.clamp(max=count - 1)), self._pe, input, count)


class Lookup(subclasses.Patch):
    """An ``nn.Embedding``: Marian, Pegasus, Whisper's encoder."""

    name = "sinusoid lookup"

    def fits(self, module: nn.Module) -> bool:
        # Values cannot say whether a table is meant to be a sinusoid, so only names qualify one.
        if not isinstance(module, nn.Embedding) or "Sinusoid" not in type(module).__name__:
            return False
        makers = (type(module).__init__, getattr(type(module), "create_weight", None))
        if not all(map(origin.is_own, makers)):
            return False
        return _encoding(type(module), module.embedding_dim) is not None

    def bases(self, base: type[nn.Module]) -> tuple[type, ...]:
        # Beneath the model's class, whose forward works out the positions and then calls this one.
        return (_Endless,) if base is nn.Embedding else (base, _Endless)

    def enter(self, module: Any) -> None:
        vars(module)["_pe"] = _encoding(module._pe_base, module.embedding_dim)


class PadRule(subclasses.Patch):
    """A table of fairseq, where padding has no position: M2M100. It would grow to each length."""

    name = "sinusoid with padding"

    def fits(self, module: Any) -> bool:
        if "weights" not in module._buffers or foreign_code(module):
            return False
        if list(inspect.signature(type(module).forward).parameters)[1:] not in _PAD_RULES:
            return False
        return _encoding(type(module), module.weights.shape[1]) is not None

    def members(self, base: type[nn.Module]) -> dict[str, Callable[..., Any]]:
        past_name = list(inspect.signature(base.forward).parameters)[-1]

        def forward(
            self: Any, input_ids: Any = None, inputs_embeds: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            past = args[0] if args else kwargs.get(past_name, 0)
            pad, count = self.padding_idx, self.weights.shape[0]
            length = (inputs_embeds if input_ids is None else input_ids).shape[1]
            is_stored = not isinstance(past, Tensor) and pad + 1 + length + past <= count
            if is_stored or not hasattr(self, "_pe") or foreign_code(self):
                return base.forward(self, input_ids, inputs_embeds, *args, **kwargs)
            if input_ids is None:
                positions = self.create_position_ids_from_inputs_embeds(inputs_embeds, past, pad)
            else:
                positions = self.create_position_ids_from_input_ids(input_ids, pad, past)
            stored = self.weights.detach()[positions.clamp(max=count - 1)]
            return _rows(stored, self._pe, positions, count)

        return {"forward": forward}

    def enter(self, module: Any) -> None:
        vars(module)["_pe"] = _encoding(module._pe_base, module.weights.shape[1])
