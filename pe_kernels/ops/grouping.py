"""Groups tokens by id for a GPU's ``sum_rows``, on the device and without waiting for it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.backends.base import KernelBackend
from pe_kernels.backends.binding import Binding
from pe_kernels.core import interface
from pe_kernels.core.interface import MAX_TILE, MAX_TILES, GroupOptions, GroupSizes, Tiles
from pe_kernels.ops import geometry

_MIN_TILE = 256


class Groups(NamedTuple):
    """All int64. Row r has the places from ``starts[r]`` up to ``starts[r + 1]``."""

    sorted_ids: Tensor  # a bad id stays bad
    order: Tensor  # the token at each place; those of one id are in their own order
    starts: Tensor


class _Ids(NamedTuple):
    ids: Tensor


def grouper(
    ids: Tensor, rows: int, backend: KernelBackend
) -> Callable[[int], Callable[[Tensor], Groups]]:
    """From a number of tokens to the function that groups that many contiguous ids."""
    binding = Binding(interface.GROUP_IDS, _Ids(ids), [*Groups._fields, "keys"])
    launcher = backend.launcher(binding, GroupOptions(geometry.type_of(ids), rows), ids.device)

    def for_count(tokens: int) -> Callable[[Tensor], Groups]:
        if tokens > MAX_TILE * MAX_TILES or rows >= 2**31 - 1:
            return lambda ids: _by_torch(ids, rows)
        tile = max(_MIN_TILE, 1 << ((tokens - 1) // MAX_TILES).bit_length())
        count = (tokens - 1) // tile + 1
        launch = launcher(GroupSizes(Tiles(tokens, tile, count)))
        lengths = (tokens, tokens, rows + 1, tile * count)

        def group(ids: Tensor) -> Groups:
            outputs = [ids.new_empty(length, dtype=torch.int64) for length in lengths]
            if status := launch(_Ids(ids), outputs):
                raise backend.explain(status)
            return Groups(*outputs[: len(Groups._fields)])

        return group

    return for_count


def _by_torch(ids: Tensor, rows: int) -> Groups:
    ids = ids.view(-1)
    if ids.dtype == torch.int64 and rows < 2**31:
        ids = ids.clamp(-1, rows).int()  # half the radix passes
    ids, order = ids.sort(stable=True)
    ids = ids.long()
    return Groups(ids, order, torch.searchsorted(ids, torch.arange(rows + 1, device=ids.device)))
