"""Sorts up to 65536 tokens by id in two launches, and finds where each row's tokens start.

A key is an id and then a token's number, so no two are equal. The first kernel sorts each tile of
keys, by counting those below each. A key's place among all is then the sum of its places in the
tiles, which the second finds by bisection. It does the same for the least key of each row.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.launch import ceil_div, launch

TOKEN_BITS = tl.constexpr(16)
TOKEN_MASK = tl.constexpr(2**16 - 1)
ABOVE_ALL = tl.constexpr(2**63 - 1)
_SORTED, _COMPARED = 64, 256  # keys of a program, and how many others it counts at once
_MERGED = 256
_MIN_TILE, _MAX_TILE, _MAX_TILES = 256, 4096, 16


class SortedIds(NamedTuple):
    """All int64. Row r has the places from ``starts[r]`` up to ``starts[r + 1]``."""

    ids: Tensor  # a bad id stays bad
    order: Tensor  # the token at each place; those of one id are in their own order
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
    keys, *found = (ids.new_empty(length, dtype=torch.int64) for length in lengths)
    launch(sort_tiles, len(keys) // _SORTED, (ids, keys, tiles, rows), (_SORTED, _COMPARED))
    arguments = (keys, *found, tiles, rows, tile.bit_length() - 1)
    launch(merge_tiles, ceil_div(tokens + rows + 1, _MERGED), arguments, (_MERGED, _MAX_TILES))
    return SortedIds(*found)


def _sort_by_torch(ids: Tensor, rows: int) -> SortedIds:
    if ids.dtype == torch.int64 and rows < 2**31:
        ids = ids.clamp(-1, rows).int()  # half the radix passes
    ids, order = ids.sort(stable=True)
    ids = ids.long()
    return SortedIds(ids, order, torch.searchsorted(ids, torch.arange(rows + 1, device=ids.device)))


@kernels.jit
def _clamped(ids: tl.tensor, token: tl.tensor, tiles: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """In 32 bits. A bad id stays bad, and what lies past the last token is above all."""
    exists = token < tiles.tokens
    found = tl.load(ids + token, exists, 0).to(tl.int64)
    return tl.where(exists, tl.minimum(tl.maximum(found, -1), rows), rows + 1).to(tl.int32)


@kernels.kernel
def sort_tiles(
    ids: tl.tensor, keys: tl.tensor, tiles: tl.tuple, rows: tl.tensor,
    OWN: tl.constexpr, OTHERS: tl.constexpr,
) -> None:  # fmt: skip
    size, token = tiles.tile.to(tl.int32), tl.program_id(0) * OWN + tl.arange(0, OWN)
    first, own = tl.program_id(0) * OWN // size * size, _clamped(ids, token, tiles, rows)
    below = tl.zeros((OWN,), tl.int32)
    for start in range(first, first + size, OTHERS):
        other = start + tl.arange(0, OTHERS)
        theirs = _clamped(ids, other, tiles, rows)[None, :]
        is_below = tl.where(
            other[None, :] < token[:, None], theirs <= own[:, None], theirs < own[:, None]
        )
        below += tl.sum(is_below.to(tl.int32), 1)
    key = (own.to(tl.int64) + 1) << TOKEN_BITS | token
    tl.store(keys + first + below, tl.where(token < tiles.tokens, key, ABOVE_ALL))


@kernels.kernel
def merge_tiles(
    keys: tl.tensor, sorted_ids: tl.tensor, order: tl.tensor, starts: tl.tensor,
    tiles: tl.tuple, rows: tl.tensor, halvings: tl.tensor, OWN: tl.constexpr, TILES: tl.constexpr,
) -> None:  # fmt: skip
    """An entry for each token, and then one for each row and for the end of the last."""
    n = tl.program_id(0).to(tl.int64) * OWN + tl.arange(0, OWN)
    row, size, tile = n - tiles.tokens, tiles.tile.to(tl.int32), tl.arange(0, TILES)[:, None]
    key = tl.where(row < 0, tl.load(keys + n, row < 0, 0), (row + 1) << TOKEN_BITS)
    below, step = tl.zeros((TILES, OWN), tl.int32), size
    for _ in range(halvings.to(tl.int32) + 1):  # the last two steps are both of one
        step = tl.maximum(step // 2, 1)
        seen = tl.load(keys + tile * size + below + (step - 1), tile < tiles.tiles, ABOVE_ALL)
        below += tl.where(seen < key[None, :], step, 0)
    place = tl.sum(below, 0)
    tl.store(starts + row, place, (row >= 0) & (row <= rows))
    tl.store(sorted_ids + place, (key >> TOKEN_BITS) - 1, row < 0)
    tl.store(order + place, key & TOKEN_MASK, row < 0)
