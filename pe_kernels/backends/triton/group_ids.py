"""Sorts up to 65536 tokens by id in two launches, and finds where each row's tokens start.

A key is an id and then a token's number, so no two are equal. The first kernel sorts each tile of
keys, by counting those below each. A key's place among all is then the sum of its places in the
tiles, which the second finds by bisection. It does the same for the least key of each row.
"""

from collections.abc import Callable

import triton.language as tl

from pe_kernels.backends.triton import common
from pe_kernels.backends.triton.launch import Variants, ceil_div
from pe_kernels.core.interface import MAX_TILES, GroupBuffers, GroupOptions, GroupSizes

TOKEN_BITS = tl.constexpr(16)
TOKEN_MASK = tl.constexpr(2**16 - 1)
ABOVE_ALL = tl.constexpr(2**63 - 1)
_SORTED, _COMPARED = 64, 256  # keys of a program, and how many others it counts at once
_MERGED = 256


def launcher(
    options: GroupOptions, ptx: bool
) -> Callable[[GroupSizes], Callable[[GroupBuffers], None]]:
    sorts, merges, rows = Variants(sort_tiles, ptx), Variants(merge_tiles, ptx), options.num_rows

    def for_sizes(sizes: GroupSizes) -> Callable[[GroupBuffers], None]:
        tiles = sizes.ids
        sort = sorts.launch(tiles.tiles * tiles.tile // _SORTED, (_SORTED, _COMPARED))
        merge = merges.launch(ceil_div(tiles.tokens + rows + 1, _MERGED), (_MERGED, MAX_TILES))
        halvings = tiles.tile.bit_length() - 1

        def launch(io: GroupBuffers) -> None:
            sort((), io.ids, io.keys, tiles, rows)
            merge((), io.keys, io.sorted_ids, io.order, io.starts, tiles, rows, halvings)

        return launch

    return for_sizes


@common.jit
def _clamped(ids: tl.tensor, token: tl.tensor, tiles: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """In 32 bits. A bad id stays bad, and what lies past the last token is above all."""
    exists = token < tiles.tokens
    found = tl.load(ids + token, exists, 0).to(tl.int64)
    return tl.where(exists, tl.minimum(tl.maximum(found, -1), rows), rows + 1).to(tl.int32)


@common.kernel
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


@common.kernel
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
