"""Sorts up to 65536 tokens by id in two launches, and finds where each row's tokens start.

A key holds an id above a token's number, so no two are equal. The first kernel sorts each tile of
keys, by counting the keys below each one. A key's rank among all keys is then the sum of its ranks
in the tiles, which the second kernel finds by binary search. It finds where a row starts in the
same way, as the rank of the smallest key that the row could have.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.launch import ceil_div, launch

TOKEN_BITS = tl.constexpr(16)
TOKEN_MASK = tl.constexpr(2**16 - 1)
MAX_KEY = tl.constexpr(2**63 - 1)
_SORT_BLOCK, _COMPARE_BLOCK = 64, 256  # keys of a program, and how many others it counts at once
_MERGE_BLOCK = 256
_MIN_TILE, _MAX_TILE, _MAX_TILES = 256, 4096, 16


class SortedIds(NamedTuple):
    """All int64. Row r has the ranks from ``starts[r]`` up to ``starts[r + 1]``."""

    ids: Tensor  # an id that was out of range is still out of range
    order: Tensor  # the token at each rank; tokens with one id keep their original order
    starts: Tensor


class _Tiles(NamedTuple):
    tokens: int
    tile: int  # a power of two
    tiles: int


def sort_ids(ids: Tensor, rows: int) -> SortedIds:
    """For contiguous ids, on the device and without waiting for it."""
    tokens = ids.numel()
    if tokens > _MAX_TILE * _MAX_TILES or rows >= 2**31 - 1:
        return _sort_by_torch(ids.view(-1), rows)
    tile = max(_MIN_TILE, 1 << ((tokens - 1) // _MAX_TILES).bit_length())
    tiles = _Tiles(tokens, tile, ceil_div(tokens, tile))
    lengths = (tile * tiles.tiles, tokens, tokens, rows + 1)
    keys, *outputs = (ids.new_empty(length, dtype=torch.int64) for length in lengths)
    launch(
        sort_tiles,
        len(keys) // _SORT_BLOCK,
        (ids, keys, tiles, rows),
        (_SORT_BLOCK, _COMPARE_BLOCK),
    )
    arguments = (keys, *outputs, tiles, rows, tile.bit_length() - 1)
    launch(
        merge_tiles,
        ceil_div(tokens + rows + 1, _MERGE_BLOCK),
        arguments,
        (_MERGE_BLOCK, _MAX_TILES),
    )
    return SortedIds(*outputs)


def _sort_by_torch(ids: Tensor, rows: int) -> SortedIds:
    if ids.dtype == torch.int64 and rows < 2**31:
        ids = ids.clamp(-1, rows).int()  # half the radix passes
    ids, order = ids.sort(stable=True)
    ids = ids.long()
    return SortedIds(ids, order, torch.searchsorted(ids, torch.arange(rows + 1, device=ids.device)))


@kernels.jit
def _load_clamped_ids(
    ids: tl.tensor, token: tl.tensor, tiles: tl.tuple, rows: tl.tensor
) -> tl.tensor:
    """Ids as int32. One out of range stays so, and padding past the last token sorts last."""
    exists = token < tiles.tokens
    loaded = tl.load(ids + token, exists, 0).to(tl.int64)
    return tl.where(exists, tl.minimum(tl.maximum(loaded, -1), rows), rows + 1).to(tl.int32)


@kernels.kernel
def sort_tiles(
    ids: tl.tensor, keys: tl.tensor, tiles: tl.tuple, rows: tl.tensor,
    BLOCK: tl.constexpr, OTHER_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    size, token = tiles.tile.to(tl.int32), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first = tl.program_id(0) * BLOCK // size * size
    own_ids = _load_clamped_ids(ids, token, tiles, rows)
    below = tl.zeros((BLOCK,), tl.int32)
    for start in range(first, first + size, OTHER_BLOCK):
        other = start + tl.arange(0, OTHER_BLOCK)
        other_ids = _load_clamped_ids(ids, other, tiles, rows)[None, :]
        is_below = tl.where(
            other[None, :] < token[:, None],
            other_ids <= own_ids[:, None],
            other_ids < own_ids[:, None],
        )
        below += tl.sum(is_below.to(tl.int32), 1)
    key = (own_ids.to(tl.int64) + 1) << TOKEN_BITS | token
    tl.store(keys + first + below, tl.where(token < tiles.tokens, key, MAX_KEY))


@kernels.kernel
def merge_tiles(
    keys: tl.tensor, sorted_ids: tl.tensor, order: tl.tensor, starts: tl.tensor,
    tiles: tl.tuple, rows: tl.tensor, halvings: tl.tensor, BLOCK: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """Finds a rank for each token, then for the start of each row and the end of the last row."""
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, size, tile = n - tiles.tokens, tiles.tile.to(tl.int32), tl.arange(0, TILES)[:, None]
    key = tl.where(row < 0, tl.load(keys + n, row < 0, 0), (row + 1) << TOKEN_BITS)
    below, step = tl.zeros((TILES, BLOCK), tl.int32), size
    for _ in range(halvings.to(tl.int32) + 1):  # the last two steps both have size 1
        step = tl.maximum(step // 2, 1)
        probe = tl.load(keys + tile * size + below + (step - 1), tile < tiles.tiles, MAX_KEY)
        below += tl.where(probe < key[None, :], step, 0)
    rank = tl.sum(below, 0)
    tl.store(starts + row, rank, (row >= 0) & (row <= rows))
    tl.store(sorted_ids + rank, (key >> TOKEN_BITS) - 1, row < 0)
    tl.store(order + rank, key & TOKEN_MASK, row < 0)
