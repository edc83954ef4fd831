"""How outputs lie in memory: dense, channels innermost, other dims in the input's order."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from pe_kernels.core.symbols import at_least_one, holds


def memory_order(x: Tensor) -> Sequence[int]:
    """The dims before the channels, outermost first. Broadcast and unit dims keep their place."""
    shape, strides, dims = x.shape, x.stride(), range(x.dim() - 1)
    if type(sum(shape) + sum(strides)) is int:
        if x.is_contiguous():
            return dims
        if 1 not in shape and 0 not in strides:
            return sorted(dims, key=strides.__getitem__, reverse=True)
    order = list(dims)
    movable = [dim for dim in dims if not (holds(shape[dim] == 1) or holds(strides[dim] == 0))]
    inner_last = functools.cmp_to_key(lambda a, b: -_is_larger(strides[a], strides[b]))  # type: ignore[call-overload]
    for place, dim in zip(movable, sorted(movable, key=inner_last), strict=True):
        order[place] = dim
    return order


def _is_larger(stride: int, other: int) -> bool:
    """A stride that holds a data-dependent length is known only as a multiple of others."""
    if holds(stride <= other):
        return False
    return holds(stride > other) or holds(stride % other == 0)


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """With the channels innermost, and the other dims in ``order``."""
    strides, stride, size = [1] * len(shape), 1, shape[-1]
    for dim in reversed(order):
        stride = stride * ((size or 1) if type(size) is int else at_least_one(size))
        strides[dim], size = stride, shape[dim]
    return tuple(strides)


def empty_like(x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """With other sizes, if ``shape`` is given."""
    shape = x.shape if shape is None else shape
    return x.new_empty_strided(shape, dense_strides(shape, memory_order(x)))


def has_dense_channels(x: Tensor) -> bool:
    return x.stride()[-1] == 1 or x.shape[-1] == 1


def in_order_of(x: Tensor, y: Tensor) -> Tensor:
    """``y``, laid out as ``empty_like(x)``, by ops that any transform understands."""
    order = [*memory_order(x), x.dim() - 1]
    if order == sorted(order):
        return y.contiguous()
    return y.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def cat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """For tensors of one dtype. The CPU's autocast refuses a half dtype that is not its own."""
    if tensors[0].is_cpu and torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return torch.cat(list(tensors), dim)
    return torch.cat(list(tensors), dim)
