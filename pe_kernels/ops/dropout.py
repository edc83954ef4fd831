"""Dropout whose mask is a function of a seed and of each element's index, and so is never stored.

Element ``i`` of the output, in row-major order, takes the 16 bits numbered ``i % 8`` of
Philox4x32-10, at the counter ``i // 8`` and with the seed as its key. It is kept if they are at
least the threshold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pe_kernels.core import checks
from pe_kernels.core.interface import DropoutOptions

_WORD = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10


class Dropout(NamedTuple):
    """An op's arguments for it, by their names."""

    dropout: float = 0.0
    seed: Tensor | None = None
    # Each token's row-major number, where the call has only some tokens or has reordered them.
    token_numbers: Tensor | None = None

    @staticmethod
    def of(call: Any) -> "Dropout":
        return Dropout(call.dropout, call.seed, call.token_numbers)

    def check(self, device: torch.device) -> None:
        checks.probability("dropout", self.dropout)
        if self.seed is None:
            if self.dropout or self.token_numbers is not None:
                raise ValueError("seed must be given with dropout or token_numbers, got None")
            return
        checks.operand("seed", self.seed, (torch.int64,), device)
        if self.seed.dim() != 0:
            raise ValueError(f"seed must have shape (), got {tuple(self.seed.shape)}")
        if self.token_numbers is not None:
            checks.operand("token_numbers", self.token_numbers, (torch.int64,), device)

    def check_sizes(self, tokens: Sequence[int]) -> None:
        if self.token_numbers is not None and self.token_numbers.shape != tuple(tokens):
            raise ValueError(
                f"token_numbers must have shape {tuple(tokens)}, "
                f"got {tuple(self.token_numbers.shape)}"
            )

    def options(self) -> DropoutOptions:
        factor = 0.0 if self.dropout == 1 else 1 / (1 - self.dropout)
        return DropoutOptions(threshold=round(self.dropout * 2**16), factor=factor)

    def numbers(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        if self.token_numbers is not None:
            return self.token_numbers
        count = 1
        for size in tokens:
            count = count * size
        return torch.arange(count, device=device).view(tokens)

    def apply(self, rows: Tensor) -> Tensor:
        """The formula."""
        if self.seed is None:
            return rows
        width, (threshold, factor) = rows.shape[-1], self.options()
        first = self.numbers(rows.shape[:-1], rows.device).unsqueeze(-1) * width
        straddles = width % 8 != 0
        counters = (first >> 3) + torch.arange(width // 8 + 2 * straddles, device=rows.device)
        counters = counters & (2**61 - 1)  # an index is unsigned
        zeros, key = torch.zeros_like(counters), (self.seed & _WORD, (self.seed >> 32) & _WORD)
        words = philox((counters & _WORD, counters >> 32, zeros, zeros), key)
        kept = [((word >> shift) & 0xFFFF) >= threshold for word in words for shift in (0, 16)]
        mask = torch.stack(kept, -1).flatten(-2)
        if straddles:
            mask = mask.gather(-1, (first & 7) + torch.arange(width, device=rows.device))
        return rows * (mask.to(rows.dtype) * factor)


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator, and as a tensor, so that torch replays it as it does its own."""
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=device)


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> Sequence[Tensor]:
    """Philox4x32-10, with each 32-bit word in an int64."""
    for _ in range(_ROUNDS):
        first, second = counter[0] * _MULTIPLIERS[0], counter[2] * _MULTIPLIERS[1]  # may wrap
        counter = (
            ((second >> 32) & _WORD) ^ counter[1] ^ key[0],
            second & _WORD,
            ((first >> 32) & _WORD) ^ counter[3] ^ key[1],
            first & _WORD,
        )
        key = [(word + step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter
