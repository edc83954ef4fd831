"""Dropout whose mask is a function of a seed and of each element's index, and so is never stored.

Element ``i`` of the output, in row-major order, takes the 16 bits numbered ``i % 8`` of
Philox4x32-10, at the counter ``i // 8`` and with the seed as its key. It is kept if they are at
least the threshold.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pe_kernels.ops.common.rows import RowArgs

_WORD = 0xFFFFFFFF
_MULTIPLIERS, _KEY_STEPS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10


def token_numbers(args: RowArgs, x: Tensor) -> Tensor:
    """For each row of ``x``."""
    if args.token_numbers is not None:
        return args.token_numbers
    return torch.arange(math.prod(x.shape[:-1]), device=x.device).view(x.shape[:-1])


def apply(args: RowArgs, rows: Tensor) -> Tensor:
    """The reference."""
    if args.seed is None:
        return rows
    width, threshold = rows.shape[-1], round(args.dropout * 2**16)
    first = token_numbers(args, rows).unsqueeze(-1) * width
    straddles = width % 8 != 0
    counters = (first >> 3) + torch.arange(width // 8 + 2 * straddles, device=rows.device)
    counters = counters & (2**61 - 1)  # an index is unsigned
    zeros, key = torch.zeros_like(counters), (args.seed & _WORD, (args.seed >> 32) & _WORD)
    words = philox((counters & _WORD, counters >> 32, zeros, zeros), key)
    kept = [((word >> shift) & 0xFFFF) >= threshold for word in words for shift in (0, 16)]
    mask = torch.stack(kept, -1).flatten(-2)
    if straddles:
        mask = mask.gather(-1, (first & 7) + torch.arange(width, device=rows.device))
    return rows * (mask.to(rows.dtype) * (0.0 if args.dropout == 1 else 1 / (1 - args.dropout)))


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
