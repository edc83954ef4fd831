"""Dropout whose mask is a function of a seed and of each element's index, and so is never stored.

Element ``i`` of the output, in row-major order, takes the 16 bits numbered ``i % 8`` of
Philox4x32-10, at the counter ``i // 8`` and with the seed as its key. It is kept if they are at
least the threshold.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pe_kernels.core import checks, private_compile
from pe_kernels.core.symbols import holds

_WORD = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10


class DropoutOptions(NamedTuple):
    threshold: int
    factor: float  # of an element that is kept


class Dropout(NamedTuple):
    """An op's arguments for it, by their names."""

    dropout: float = 0.0
    seed: Tensor | None = None
    # Each token's row-major number, where the call has only some tokens or has reordered them.
    token_numbers: Tensor | None = None

    @staticmethod
    def of(args: Any) -> "Dropout":
        return Dropout(args.dropout, args.seed, args.token_numbers)

    def check(self, tokens: Sequence[int], device: torch.device) -> None:
        checks.probability("dropout", self.dropout)
        if self.seed is None:
            if self.dropout or self.token_numbers is not None:
                raise ValueError("seed must be given with dropout or token_numbers, got None")
            return
        private_compile.keep_seeds()
        checks.operand("seed", self.seed, (torch.int64,), device)
        if self.seed.dim() != 0:
            raise ValueError(f"seed must have shape (), got {tuple(self.seed.shape)}")
        if self.token_numbers is None:
            return
        checks.operand("token_numbers", self.token_numbers, (torch.int64,), device)
        if self.token_numbers.shape != tuple(tokens):
            raise ValueError(
                f"token_numbers must have shape {tuple(tokens)}, "
                f"got {tuple(self.token_numbers.shape)}"
            )

    def options(self) -> DropoutOptions:
        factor = 0.0 if self.dropout == 1 else 1 / (1 - self.dropout)
        return DropoutOptions(threshold=round(self.dropout * 2**16), factor=factor)

    def numbers_in_order(self, tokens: Sequence[int], order: Sequence[int]) -> Tensor | None:
        """Token numbers for a kernel, which finds them by their place in the output's memory.

        ``order`` has the output's dims, outermost first. None says that the place is the number.
        """
        moved = [dim for dim in order if not holds(tokens[dim] == 1)]
        if self.seed is None or (self.token_numbers is None and moved == sorted(moved)):
            return None
        numbers = self.numbers(tokens, self.seed.device).permute(*order).contiguous()
        return numbers.permute(*map(order.index, range(len(order))))

    def numbers(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        if self.token_numbers is not None:
            return self.token_numbers
        count = 1
        for size in tokens:
            count = count * size
        return torch.arange(count, device=device).view(tokens)

    def apply(self, rows: Tensor) -> Tensor:
        """The reference."""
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
