"""Kernels take (batch, seq, head, channels) in any order, or fewer dims. This merges any more."""

import itertools
from typing import Any

from torch import Tensor

from pe_kernels.core.spec import NONE, field
from pe_kernels.core.symbols import always_holds
from pe_kernels.ops.common import layouts
from pe_kernels.ops.common.rows import RowArgs
from pe_kernels.ops.common.tokens import Tokens

MAX_DIMS = 4


class MergedHeads:
    """Takes all dims of ``x`` but batch, sequence and channels for one dim of heads."""

    def __init__(self, x: Tensor, seq: int) -> None:
        first = [0, seq or 1]  # in the order of 2-D positions
        self._x, self.seq_dim = x, first.index(seq)
        self._order = first + [dim for dim in layouts.memory_order(x) if dim not in first]

    def merge(self, tensor: Tensor) -> Tensor:
        """For a tensor with the tokens of ``x``. It is a view, where the strides allow one."""
        channels = range(len(self._order), tensor.dim())
        return tensor.permute(*self._order, *channels).flatten(2, len(self._order) - 1)

    def merges_to_a_view(self) -> bool:
        """Whether ``x`` itself does."""
        sizes, strides = self._x.shape, self._x.stride()
        heads = [dim for dim in self._order[2:] if not always_holds(sizes[dim] == 1)]
        pairs = itertools.pairwise(heads)
        return all(always_holds(strides[a] == sizes[b] * strides[b]) for a, b in pairs)

    def restore(self, y: Tensor) -> Tensor:
        """A result, with the shape and the memory order of ``x``."""
        y = y.unflatten(2, [self._x.shape[dim] for dim in self._order[2:]])
        y = y.permute(*map(self._order.index, range(len(self._order))), -1)
        return layouts.in_order_of(self._x, y)


def ids_fit(ids: Tensor, args: RowArgs) -> bool:
    """Whether the C++ ops take these ids, with their positions and token numbers, as they are."""
    return tokens_fit(ids.dim(), args)


def tokens_fit(rank: int, args: RowArgs) -> bool:
    if args.token_numbers is not None or not 0 < rank < MAX_DIMS:
        return False
    if args.positions is None or args.positions.dim() <= 2:
        return True
    return args.positions.dim() == 3 and field(args.spec, "num_axes") is not None


def flatten_ids(ids: Tensor, args: RowArgs) -> dict[str, Any]:
    """Arguments for the same tokens in the same order, in a form that the C++ ops take."""
    where = Tokens.of_ids(ids, args)
    place: dict[str, Any]
    if 0 < ids.dim() < MAX_DIMS and len(where.position_dims()) <= 2:
        place = {}
    elif args.spec == NONE:
        ids, place = ids.reshape(-1, 1), {"offsets": None, "seq_dim": 1}
    elif where.seq == ids.dim() - 1 and not where.vary_by_row() and len(where.position_dims()) <= 2:
        ids, place = ids.flatten(0, -2), {"seq_dim": 1}
    else:
        ids, place = ids.reshape(-1, 1), where.one_by_one(ids.device).as_arguments()
    if args.token_numbers is not None:
        place["token_numbers"] = args.token_numbers.reshape(ids.shape).contiguous()
    return {"ids": ids, **place}
