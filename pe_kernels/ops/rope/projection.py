"""Where q, k and v lie among the heads of a fused projection, ``(..., heads, channels)``."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from pe_kernels.core import symbols
from pe_kernels.ops.common import layouts
from pe_kernels.ops.rope.schema import RopeCall

Call = TypeVar("Call", bound=RopeCall)


def group(args: RopeCall) -> int:
    """The query heads that lie together, or 0 if they are all evenly spaced."""
    size = symbols.plain_size(args.q, -2) // args.key_heads - 2 if args.grouped else 0
    return size if size > 1 and args.key_heads > 1 else 0


def views(args: RopeCall, whole: Tensor) -> list[Tensor]:
    """Of q, k and v. With a ``group``, that of q has only the right sizes, start and strides."""
    heads, keys = symbols.plain_size(whole, -2), args.key_heads
    queries = heads - 2 * keys
    if not args.grouped:
        return [
            whole.narrow(-2, *each)
            for each in ((0, queries), (queries, keys), (queries + keys, keys))
        ]
    step = heads // keys
    q = whole[..., ::step, :] if step == 3 else whole.narrow(-2, 0, queries)
    return [q, whole[..., step - 2 :: step, :], whole[..., step - 1 :: step, :]]


def values(args: RopeCall) -> list[Tensor]:
    """v as a view, if the call has one."""
    return views(args, args.q)[2:] if args.key_heads else []


def unfused(args: Call) -> Call:
    """The same call on q and k. Groups of queries are copied."""
    if not args.key_heads:
        return args
    q, k, _ = views(args, args.q)
    if size := group(args):
        groups = args.q.reshape(*q.shape[:-2], args.key_heads, size + 2, q.shape[-1])
        q = groups.narrow(-2, 0, size).reshape(q.shape)
    return args.replace(q=q, k=k, key_heads=0, grouped=False)


def fuse(args: RopeCall, parts: Sequence[Tensor]) -> Tensor:
    """q, k and v, as one projection."""
    if not args.grouped:
        return layouts.cat(parts, -2)
    *tokens, heads, width = args.q.shape
    groups = [
        x.reshape(*tokens, args.key_heads, x.shape[-2] // args.key_heads, width) for x in parts
    ]
    return layouts.cat(groups, -2).reshape(*tokens, heads, width)
