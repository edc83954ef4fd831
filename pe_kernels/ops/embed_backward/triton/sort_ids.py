"""Sorts up to 65536 tokens by id in two launches, and finds where each row's tokens start.

A key holds an id above a token's number, so no two are equal. The first kernel sorts each tile of
keys, by counting the keys below each one. A key's rank among all keys is then the sum of its ranks
in the tiles, which the second kernel finds by binary search. It finds where a row starts in the
same way, as the rank of the smallest key that the row could have.

Torch sorts any more tokens, between the last two kernels here.
"""

from typing import NamedTuple

import triton.language as tl

from pe_kernels.ops.common.triton import kernels
from pe_kernels.ops.common.triton.blocks import ceil_div
from pe_kernels.ops.common.triton.interface import INT32, INT64, SortIds
from pe_kernels.ops.common.triton.launch import Launch, pointer

TOKEN_BITS = tl.constexpr(16)
TOKEN_MASK = tl.constexpr(2**16 - 1)
MAX_KEY = tl.constexpr(2**63 - 1)
_SORT_BLOCK, _COMPARE_BLOCK = 64, 256  # keys of a program, and how many others it counts at once
_BLOCK = 256  # ids or rows of a program, in the other kernels
_MAX_TILES = 16  # as in csrc/interface.h


class _Tiles(NamedTuple):
    tokens: int
    tile: int  # a power of two
    tiles: int


def plan_sort(a: SortIds) -> list[Launch]:
    tiles = _Tiles(a.tokens, a.tile, a.tiles)
    keys, *outputs = (pointer(x, INT64) for x in (a.keys, a.sorted_ids, a.order, a.starts))
    to_sort = (pointer(a.ids, a.id_type), keys, tiles, a.num_rows)
    to_merge = (keys, *outputs, tiles, a.num_rows, a.tile.bit_length() - 1)
    return [
        Launch(sort_tiles, a.tile * a.tiles // _SORT_BLOCK, to_sort, (_SORT_BLOCK, _COMPARE_BLOCK)),
        Launch(
            merge_tiles, ceil_div(a.tokens + a.num_rows + 1, _BLOCK), to_merge, (_BLOCK, _MAX_TILES)
        ),
    ]


def plan_narrow(a: SortIds) -> list[Launch]:
    arguments = (pointer(a.ids, INT64), pointer(a.narrowed, INT32), a.tokens, a.num_rows)
    return [Launch(narrow_ids, ceil_div(a.tokens, _BLOCK), arguments, (_BLOCK,))]


def plan_find_starts(a: SortIds) -> list[Launch]:
    outputs = (pointer(a.sorted_ids, INT64), pointer(a.starts, INT64))
    arguments = (pointer(a.ids, a.id_type), *outputs, a.tokens, a.num_rows, a.tokens.bit_length())
    return [
        Launch(find_starts, ceil_div(max(a.tokens, a.num_rows + 1), _BLOCK), arguments, (_BLOCK,))
    ]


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


@kernels.kernel
def narrow_ids(
    ids: tl.tensor, narrowed: tl.tensor, tokens: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr
) -> None:
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    clamped = tl.minimum(tl.maximum(tl.load(ids + n, n < tokens, 0), -1), rows)
    tl.store(narrowed + n, clamped.to(tl.int32), n < tokens)


@kernels.kernel
def find_starts(
    ids: tl.tensor, sorted_ids: tl.tensor, starts: tl.tensor, tokens: tl.tensor, rows: tl.tensor,
    halvings: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Widens sorted id n, and counts the ids below row n by binary search."""
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sorted_ids + n, tl.load(ids + n, n < tokens, 0).to(tl.int64), n < tokens)
    if tl.program_id(0).to(tl.int64) * BLOCK <= rows:
        below, step = tl.zeros((BLOCK,), tl.int64), tl.full((), 1, tl.int64) << halvings
        for _ in range(halvings.to(tl.int32)):
            step = step >> 1
            exists = below + step <= tokens
            probe = tl.load(ids + below + (step - 1), exists, 0)
            below += tl.where(exists & (probe < n), step, 0)
        tl.store(starts + n, below, n <= rows)
