"""What runs in place of a stored sinusoid table. The table stays, for the state dict."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.backends import use_backend
from pe_kernels.encodings import Sinusoidal
from pe_kernels.hf import swap
from pe_kernels.hf.standins import warn


def is_readable(table: object) -> bool:
    """Whether all of its values are here: a DTensor holds a shard, a meta tensor none."""
    return isinstance(table, Tensor) and not table.is_meta and not hasattr(table, "placements")


def mismatch(table: Tensor, encoding: Sinusoidal, zero_row: int | None = None) -> str | None:
    """How a stored table differs from an encoding by more than rounding, or None."""
    table = table.detach().to("cpu", torch.float32)
    positions = torch.arange(len(table), device="cpu")
    with use_backend("reference"):  # the caller's may serve only a GPU
        expected = encoding.table(positions)
    if zero_row is not None:
        expected[zero_row] = 0
    # Checkpoints hold tables that went through float16, whatever their dtype now.
    rounding = 2.0**-11 + (2.0**-9 if torch.equal(table.bfloat16().float(), table) else 0)
    angle_error = 2.0**-22 * positions[:, None]
    error = (table - expected).abs()
    if (error <= rounding + angle_error).all():
        return None
    return f"its table is {error.max():.1e} away from the sinusoid, so it may have been trained"


@dataclass
class Table:
    encoding: Sinusoidal
    was_trainable: bool = False


class EmbeddingRole(swap.Role, nn.Embedding):
    """Generates the rows of an ``nn.Embedding`` (Marian, Whisper's encoder)."""

    _pe: Table

    @classmethod
    def _subclass(cls, stock: type[nn.Module], key: Any) -> type[nn.Module]:
        # Beneath the stock class, whose forward works out the positions and then calls this one.
        return swap.derive(cls, stock, (cls,) if stock is nn.Embedding else (stock, cls), key)

    def _enter(self) -> None:
        # It gets no gradient, and DDP would wait for one.
        self._pe.was_trainable = self.weight.requires_grad
        self.weight.requires_grad_(False)

    def _leave(self) -> None:
        self.weight.requires_grad_(self._pe.was_trainable)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight.requires_grad and torch.is_grad_enabled():
            warn("a patched sinusoid table gets no gradient; pe_kernels.hf.unpatch lets it train")
        return self._pe.encoding.table(input, dtype=self.weight.dtype)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """Refuse a table that would be stored and then ignored."""
        table = state_dict.get(prefix + "weight")
        if is_readable(table) and table.shape == self.weight.shape:  # torch reports other shapes
            reason = mismatch(table, self._pe.encoding)
            if reason is not None:
                errors = args[-1]
                errors.append(f"cannot load {prefix}weight while it is patched: {reason}")
                return
        super()._load_from_state_dict(state_dict, prefix, *args)


class PadRuleRole(swap.Role):
    """Generates the rows of a fairseq table, where padding has no position (M2M100)."""

    _pe: Table

    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        cache_length: int | Tensor = 0,
        past_key_values_length: int | Tensor | None = None,  # its name in earlier releases
    ) -> Tensor:
        pad = self.padding_idx
        if past_key_values_length is not None:
            cache_length = past_key_values_length
        if input_ids is not None:
            positions = self.create_position_ids_from_input_ids(input_ids, pad, cache_length)
        else:
            positions = self.create_position_ids_from_inputs_embeds(
                inputs_embeds, cache_length, pad
            )
        rows: Tensor = self._pe.encoding.table(positions, dtype=self.weights.dtype)
        return rows.masked_fill((positions == pad).unsqueeze(-1), 0)
