"""Biases on attention scores that depend on the distance from query to key."""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from pe_kernels.core import checks, private, symbols
from pe_kernels.nn.module import Module, SelfInitialising, Setting
from pe_kernels.ops.attention.reference import spread
from pe_kernels.ops.common import constants

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
# Of a RelativeBias: the buckets in each direction, whether there are two, and ``_thresholds``.
Buckets = tuple[int, bool, tuple[int, ...]]

_MAX_HEADS = 65536
_MAX_BUCKETS = 1024
_MAX_DISTANCE = 2**62  # leaves room to add an index without wrapping
_BUCKET_SETTINGS = ("num_buckets", "max_distance", "bidirectional")


class Bias(Module):
    """What the biases share. Query ``i`` is at ``offset + i`` and key ``j`` at ``j``."""

    def __init__(self, num_heads: int) -> None:
        super().__init__()
        self.num_heads = num_heads

    def _checked(self, name: str, value: Any) -> Any:
        return checks.integer(name, value, 1, _MAX_HEADS) if name == "num_heads" else value

    def forward(self, q_len: int, k_len: int, *, offset: int | Tensor = 0) -> Tensor:
        """The bias of every score, which ``relative_attention`` never builds. It masks nothing.

        Args:
            q_len: The number of queries.
            k_len: The number of keys.
            offset: The position of the first query: an int, or a tensor, scalar or ``(B,)``.

        Returns:
            ``(num_heads, q_len, k_len)``, with a batch dim in front for a ``(B,)`` offset.
        """
        return self._mask(q_len, k_len, offset)

    def score_mod(self, *, offset: int | Tensor = 0) -> ScoreMod:
        """The bias as a ``score_mod`` for ``flex_attention``, which builds no mask.

        The function reads the module and a tensor ``offset`` when attention runs, so one can
        serve a whole training or decoding loop.
        """
        start = checked_offset(offset, self._device())

        def add_bias(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
            first = start
            if isinstance(start, Tensor) and start.dim() == 1:
                first = start[batch * 0 if start.shape[0] == 1 else batch]
            return score + self._at(head, (k - q).long() - first)

        return add_bias

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}"

    def _device(self) -> torch.device:
        raise NotImplementedError

    def _at(self, head: Tensor, distance: Tensor) -> Tensor:
        """The bias of one score. A distance is the key's position less the query's."""
        raise NotImplementedError

    def _by_distance(self, q_len: int, k_len: int, offset: int | Tensor) -> Tensor:
        """``(num_heads, q_len + k_len - 1)``, with a batch dim in front for a ``(B,)`` offset."""
        raise NotImplementedError

    def _mask(self, q_len: Any, k_len: Any, offset: Any) -> Tensor:
        raise NotImplementedError


class ALiBi(Bias):
    """Subtracts ``slope * abs(distance)``, with one fixed slope per head (BLOOM, MPT).

    It has no state-dict keys. The bias is float32 whatever the module is cast to.

    Example:
        >>> ALiBi(8)(1, 4, offset=3)[0]
        tensor([[-1.5000, -1.0000, -0.5000,  0.0000]])
    """

    _anchor: Tensor

    def __init__(self, num_heads: int) -> None:
        super().__init__(num_heads)
        # Only this buffer's device is ever read, so no cast or loader can damage a slope. It
        # avoids the meta device, which no state dict would bring it back from.
        anchor = torch.zeros(1, dtype=torch.uint8)
        if anchor.is_meta:
            anchor = torch.zeros(1, dtype=torch.uint8, device="cpu")
        self.register_buffer("_anchor", anchor, persistent=False)

    def _slopes(self) -> Tensor:
        """``(num_heads,)``, as a new float32 tensor on the module's device."""
        return _all_slopes(self._device(), self.num_heads)[0]

    slopes = Setting(_slopes)

    def _device(self) -> torch.device:
        return self._anchor.device

    def _at(self, head: Tensor, distance: Tensor) -> Tensor:
        # Nothing can raise here, and a head that has no slope must not get a plausible one.
        bias = _slope(head, self.num_heads) * (-distance.abs()).float()
        return bias.masked_fill(head >= self.num_heads, torch.nan)

    def _by_distance(self, q_len: int, k_len: int, offset: int | Tensor) -> Tensor:
        return _alibi_row(self.num_heads, _distances(q_len, k_len, offset, self._device()))

    def _mask(self, q_len: Any, k_len: Any, offset: Any) -> Tensor:
        return alibi_mask(self._anchor, self.num_heads, q_len, k_len, offset)


class RelativeBias(Bias, SelfInitialising):
    """Adds a trained value for each head and each bucket of distances (T5).

    ``weight`` is ``(num_buckets, num_heads)``, like T5's ``relative_attention_bias.weight``,
    and starts normal with a standard deviation of 0.02. The bias has its dtype.

    Args:
        num_heads: Attention heads.
        num_buckets: Half of each direction's buckets hold one distance each, and the others
            widen logarithmically.
        max_distance: Distances from here on share the last bucket.
        bidirectional: False gives every bucket to earlier keys; later ones read bucket 0.

    Example:
        >>> bias = RelativeBias(2, bidirectional=False)
        >>> torch.equal(bias(1, 3, offset=2)[:, 0], bias.weight[[2, 1, 0]].T)
        True
    """

    def __init__(
        self,
        num_heads: int,
        *,
        num_buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
    ) -> None:
        super().__init__(num_heads)
        self.bidirectional, self.num_buckets = bidirectional, num_buckets
        self.max_distance = max_distance
        self.weight = nn.Parameter(torch.empty(self.num_buckets, self.num_heads))
        self._was_built_empty = self.weight.is_meta
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, num_buckets={self.num_buckets}, "
            f"max_distance={self.max_distance}, bidirectional={self.bidirectional}"
        )

    def _checked(self, name: str, value: Any) -> Any:
        value = super()._checked(name, value)
        if name == "weight" and isinstance(value, Tensor) and value.dim() == 2:
            _buckets(value.shape[0], self.max_distance, self.bidirectional)
        if name in _BUCKET_SETTINGS:
            value = (checks.flag if name == "bidirectional" else checks.integer)(name, value)
            given = self.__dict__ | {name: value}
            if all(each in given for each in _BUCKET_SETTINGS):
                _buckets(*(given[each] for each in _BUCKET_SETTINGS))
        self._check_describes_weight(name, value, {"num_buckets": 0, "num_heads": 1})
        return value

    def _buckets(self) -> Buckets:
        num_buckets, max_distance = symbols.constant((self.num_buckets, self.max_distance))
        return _buckets(num_buckets, max_distance, self.bidirectional)

    def _device(self) -> torch.device:
        return self.weight.device

    def _at(self, head: Tensor, distance: Tensor) -> Tensor:
        return self.weight[_bucket(distance, self._buckets()), head]

    def _by_distance(self, q_len: int, k_len: int, offset: int | Tensor) -> Tensor:
        distances = _distances(q_len, k_len, offset, self._device())
        return _relative_row(self.weight, self._buckets(), distances)

    def _mask(self, q_len: Any, k_len: Any, offset: Any) -> Tensor:
        return relative_mask(self.weight, self._buckets(), q_len, k_len, offset)


# Pickled FX graphs name these two, and hold their arguments.


@fx.wrap
def alibi_mask(anchor: Tensor, num_heads: int, q_len: Any, k_len: Any, offset: Any) -> Tensor:
    q_len, k_len, offset = _checked_sizes(q_len, k_len, offset, anchor.device)
    row = _alibi_row(num_heads, _distances(q_len, k_len, offset, anchor.device))
    return spread(row, q_len, k_len)


@fx.wrap
def relative_mask(weight: Tensor, buckets: Buckets, q_len: Any, k_len: Any, offset: Any) -> Tensor:
    q_len, k_len, offset = _checked_sizes(q_len, k_len, offset, weight.device)
    row = _relative_row(weight, buckets, _distances(q_len, k_len, offset, weight.device))
    return spread(row, q_len, k_len).to(weight.dtype)


def _checked_sizes(q_len: Any, k_len: Any, offset: Any, device: torch.device) -> tuple[Any, ...]:
    q_len, k_len = checks.integer("q_len", q_len, 0), checks.integer("k_len", k_len, 0)
    return q_len, k_len, checked_offset(offset, device)


def _distances(q_len: int, k_len: int, offset: int | Tensor, device: torch.device) -> Tensor:
    """From the last query's to the first key, to the first query's to the last key."""
    count = symbols.at_least_one(q_len + k_len) - 1
    if isinstance(offset, Tensor):
        return torch.arange(count, device=device) - (offset.long().unsqueeze(-1) + (q_len - 1))
    return torch.arange(1 - q_len - offset, 1 - q_len - offset + count, device=device)


def _alibi_row(num_heads: int, distances: Tensor) -> Tensor:
    (slopes,) = constants.on_device(_all_slopes, distances.device, num_heads)
    return slopes.unsqueeze(-1) * distances.abs().neg_().float().unsqueeze(-2)


def _all_slopes(device: torch.device, num_heads: int) -> tuple[Tensor]:
    return (_slope(torch.arange(num_heads, device=device), num_heads),)


def _relative_row(weight: Tensor, buckets: Buckets, distances: Tensor) -> Tensor:
    if weight.requires_grad and (torch.is_grad_enabled() or symbols.in_jit_trace()):
        # A bucket sums thousands of gradients, and a bfloat16 sum of ones stops at 256.
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
    if torch.compiler.is_compiling():  # which fuses the comparisons
        return functional.embedding(_bucket(distances, buckets), weight).transpose(-1, -2)
    edges, between = constants.on_device(_edges, weight.device, buckets)
    rows = functional.embedding(between, weight)
    return functional.embedding(torch.bucketize(distances, edges), rows).transpose(-1, -2)


def _edges(device: torch.device, buckets: Buckets) -> tuple[Tensor, Tensor]:
    """The greatest distance of each run that has one bucket, and the bucket of each run."""
    per_direction, _, thresholds = buckets
    starts = sorted({*range(1, per_direction // 2 + 1), *thresholds, 1})
    edges = [*(-each for each in reversed(starts)), *(each - 1 for each in starts)]
    inside = torch.tensor([*edges, starts[-1]], device=device)
    return inside[:-1], _bucket(inside, buckets)


def _slope(head: Tensor, num_heads: int) -> Tensor:
    # Heads past a power of two take the slopes that lie between those of the others.
    power = 1 << (num_heads.bit_length() - 1)
    halves = torch.where(head < power, 2 * head + 2, 2 * (head - power) + 1)
    return torch.exp2(halves.float() * (-4 / power))


def _bucket(distance: Tensor, buckets: Buckets) -> Tensor:
    per_direction, bidirectional, thresholds = buckets
    length = distance.abs() if bidirectional else (-distance).clamp(min=0)
    bucket = length.clamp(max=per_direction // 2)
    # Comparing with constants needs no table, which would have to follow the device.
    for threshold in thresholds:
        bucket = bucket + (length >= threshold)
    return bucket + (distance > 0) * per_direction if bidirectional else bucket


def checked_offset(offset: int | Tensor, device: torch.device) -> int | Tensor:
    if not isinstance(offset, Tensor):
        return checks.integer("offset", offset, -_MAX_DISTANCE, _MAX_DISTANCE)
    checks.operand("offset", offset, checks.INTEGERS)
    if offset.device != device:
        raise ValueError(f"offset must be on {device}, like the bias, got {offset.device}")
    if offset.dim() > 1:
        raise ValueError(f"offset must have shape () or (batch,), got {tuple(offset.shape)}")
    return offset


@private.constant
def _buckets(num_buckets: int, max_distance: int, bidirectional: bool) -> Buckets:
    directions = 2 if bidirectional else 1
    each = checks.integer("num_buckets", num_buckets, 2 * directions, _MAX_BUCKETS) // directions
    checks.integer("max_distance", max_distance, each // 2 + 1, _MAX_DISTANCE)
    return each, bidirectional, _thresholds(each, max_distance)


@functools.lru_cache(maxsize=64)
def _thresholds(buckets: int, max_distance: int) -> tuple[int, ...]:
    """The least distance in each logarithmic bucket but the first.

    Step ``j`` starts where ``(n / exact) ** steps >= (max_distance / exact) ** j``. Distances
    such as 16, 32 and 64 lie exactly on an edge, so this compares integers, not logarithms.
    """
    exact = buckets // 2
    steps = buckets - exact
    return tuple(
        bisect.bisect_left(
            range(max_distance), max_distance**j * exact ** (steps - j), key=lambda n: n**steps
        )
        for j in range(1, steps)
    )
