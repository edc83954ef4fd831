"""Cuts the scores into blocks of bounded size, and leaves out the keys that cannot count.

A block takes its queries last to first. Each next query then reads the bias one entry later, so
the block's bias is a view.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.ops.attention import reference
from pe_kernels.ops.attention.schema import AttentionArgs

_PRUNED_FROM = 1024  # queries; with fewer, the search costs more than it saves


class Block(NamedTuple):
    batch: slice
    q_heads: slice
    k_heads: slice
    queries: slice
    keys: slice
    first: int  # the entry of the bias for its last query and its first key

    def of_queries(self, x: Tensor) -> Tensor:
        return x[self.batch, self.q_heads, self.queries]

    def of_keys(self, x: Tensor) -> Tensor:
        return x[self.batch, self.k_heads, self.keys]

    def of_broadcast(self, x: Tensor, *last: slice) -> Tensor:
        """For a tensor whose dims are the batch, the heads and ``last``, or are of size 1."""
        cuts = zip((self.batch, self.q_heads, *last), x.shape, strict=False)
        return x[tuple(slice(None) if size == 1 else cut for cut, size in cuts)]


class Scores:
    """The scores of one call, which has at least one."""

    def __init__(self, args: AttentionArgs) -> None:
        self.args, offset = args, args.causal_offset
        self.batch, self.q_heads, self.q_len, _ = args.q.shape
        _, heads, self.k_len, _ = args.k.shape
        self.groups = self.q_heads // heads
        self.bias = args.bias.detach().to(args.working_dtype)
        reach = self.k_len - 1 if offset is None else min(offset, self.k_len - 1)
        if reach < self.k_len - 1:
            self.bias = reference.without_future(self.bias, self.q_len, reach)
        # For each head of k, the least and the greatest j - i at which query i may see key j.
        self.bands = [(1 - self.q_len, reach)] * heads
        if args.q.is_cpu and self.q_len >= _PRUNED_FROM:  # on a GPU, the host would have to wait
            self._prune()
        self.bias = self.bias.contiguous()

    def _prune(self) -> None:
        args = self.args
        if args.attn_mask is None and self.k_len >= self.q_len:
            self.bias = self.bias.masked_fill(self.bias < self._negligible(), -math.inf)
        seen = (self.bias != -math.inf).expand(-1, self.q_heads, -1).any(0)
        seen = seen.unflatten(0, (-1, self.groups)).any(1).byte()
        lows = seen.argmax(1) + 1 - self.q_len
        highs = self.k_len - 1 - seen.flip(1).argmax(1)
        self.bands = list(zip(lows.tolist(), highs.tolist(), strict=True))

    def _negligible(self) -> Tensor:
        """A bias below which all keys together weigh less than rounding, beside one that is seen.

        Such weights would also be denormal, which is slow. If an input is not finite, it is NaN.
        """
        args, dtype = self.args, self.bias.dtype
        surely_seen = self.bias[..., self.q_len - 1 : self.k_len].amax(-1, keepdim=True)
        slack = math.log(4 * self.k_len / torch.finfo(dtype).eps)
        if not (self.bias < surely_seen - slack).logical_and_(self.bias > -math.inf).any():
            return surely_seen - slack
        q, k, v = (
            torch.linalg.vector_norm(x, dim=3, dtype=dtype).amax((0, 2))
            for x in (args.q, args.k, args.v)
        )
        largest: Tensor = abs(args.scale) * q.view(-1, self.groups) * (k + 0 * v).unsqueeze(1)
        if self.bias.shape[1] == 1:
            largest = largest.amax()
        return surely_seen - slack - 2 * largest.view(-1, 1)

    def is_banded(self) -> bool:
        return set(self.bands) != {(1 - self.q_len, self.k_len - 1)}

    def blocks(self, queries: int, limit: float, fewest_heads: int = 1) -> Iterator[Block]:
        """Each has up to ``queries`` queries, and up to ``limit`` scores if one head allows."""
        if self.groups * queries * self.k_len > limit:
            queries = -(-queries // self.groups)
        queries = min(queries, self.q_len)
        for heads, (low, high) in self._head_groups(fewest_heads):
            keys = min(max(high - low, 0) + queries, self.k_len)
            fitting = max(1, int(min(limit / (self.groups * queries * keys), 2**62)))
            step = fitting // len(heads) if len(heads) == len(self.bands) else 0
            starts = itertools.product(
                range(0, self.batch, step or 1), heads[::fitting], range(0, self.q_len, queries)
            )
            for batch, head, start in starts:
                last_head, stop = min(head + fitting, heads.stop), min(start + queries, self.q_len)
                key = min(max(start + low, 0), self.k_len - 1)  # each block keeps at least one
                yield Block(
                    batch=slice(batch, batch + (step or 1)),
                    q_heads=slice(head * self.groups, last_head * self.groups),
                    k_heads=slice(head, last_head),
                    queries=slice(start, stop),
                    keys=slice(key, min(max(stop + high, key + 1), self.k_len)),
                    first=key + self.q_len - stop,
                )

    def _head_groups(self, fewest: int) -> Iterator[tuple[range, tuple[int, int]]]:
        """Runs of heads that go together, with the band that covers them."""

        def band(head: int) -> tuple[int, int]:
            lows, highs = zip(*self.bands[head - head % fewest :][:fewest], strict=True)
            return min(lows), max(highs)

        for shared, run in itertools.groupby(range(len(self.bands)), band):
            heads = list(run)
            yield range(heads[0], heads[-1] + 1), shared

    def bias_of(self, block: Block) -> Tensor:
        """With no mask, as a view of four dims."""
        bias = block.of_broadcast(self.bias)
        sizes = [each.stop - each.start for each in (block.queries, block.keys)]
        start = bias.storage_offset() + block.first
        return bias.as_strided((*bias.shape[:2], *sizes), (*bias.stride()[:2], 1, 1), start)

    def mask_of(self, block: Block) -> Tensor | None:
        if (mask := self.args.attn_mask) is None:
            return None
        return reversed_queries(block.of_broadcast(mask.detach(), block.queries, block.keys))

    def write_bias(self, block: Block, mask: Tensor | None, out: Tensor) -> Tensor:
        """With the mask."""
        bias = self.bias_of(block).expand_as(out)
        if mask is None:
            return out.copy_(bias)
        if mask.dtype != torch.bool:
            return torch.add(bias, mask, out=out)
        if self.args.masked_bias == -math.inf and mask.numel() < out.numel():  # where is slower
            return torch.add(bias, torch.where(mask, 0.0, -math.inf), out=out)
        hidden = bias.new_full((), self.args.masked_bias)
        return torch.where(mask, bias, hidden, out=out)


def reversed_queries(x: Tensor) -> Tensor:
    return x if x.shape[2] == 1 else x.flip(2)
