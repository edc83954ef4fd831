"""Positions for padded, packed and gridded input. None of these waits for a GPU."""

import torch
from torch import Tensor

from pe_kernels.core import checks, private, symbols, tracers
from pe_kernels.core.spec import MAX_AXES

__all__ = ["from_mask", "grid", "packed"]


@tracers.fx_leaf
def from_mask(mask: Tensor) -> Tensor:
    """Count 0, 1, 2 ... over the true entries of the last dim, and give the others 0.

    Args:
        mask: ``(..., S)``, bool or integer; non-zero is true. Floating masks are refused,
            because an additive one marks real tokens with zero.

    Returns:
        int64, with the shape and device of ``mask``.

    Example:
        >>> from_mask(torch.tensor([[0, 0, 1, 1, 1]]))
        tensor([[0, 0, 0, 1, 2]])
    """
    checks.operand("mask", mask, (torch.bool, *checks.INTEGERS))
    if mask.dim() == 0:
        raise ValueError("mask must have a sequence dim, got shape ()")
    real = (mask != 0).long()
    return (real.cumsum(-1) - 1) * real


@tracers.fx_leaf
def packed(cu_seqlens: Tensor, total: int) -> Tensor:
    """Positions of sequences laid end to end, restarting at 0 for each.

    Args:
        cu_seqlens: ``(sequences + 1,)`` integers that start at 0, never fall, and end at
            ``total`` or before. Tokens past the last entry count as one more sequence.
        total: The number of tokens. A tensor with no dims is read, which waits for its GPU.

    Returns:
        ``(total,)`` int64, on the device of ``cu_seqlens``.

    Raises:
        ValueError: ``cu_seqlens`` breaks those rules. On a GPU or in a traced graph, this is a
            device-side assert.

    Example:
        >>> packed(torch.tensor([0, 3, 5]), 5)
        tensor([0, 1, 2, 0, 1])
    """
    checks.operand("cu_seqlens", cu_seqlens, checks.INTEGERS)
    total = checks.integer("total", total, 0)
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens must have shape (sequences + 1,), got {tuple(cu_seqlens.shape)}"
        )
    edges = cu_seqlens.long().contiguous()
    if private.is_free_to_read(edges) and not symbols.in_jit_trace():
        _check_edges(edges, total)
    else:
        edges = _asserted(edges, total)
    tokens = torch.arange(total, device=edges.device)
    # The clamp keeps the lookup in bounds, should it run before the assert.
    return tokens - edges[(torch.searchsorted(edges, tokens, right=True) - 1).clamp(min=0)]


@tracers.fx_leaf
def grid(*sizes: int, device: torch.device | str | int | None = None) -> Tensor:
    """The coordinates of every cell of a grid, in row-major order.

    Returns:
        ``(prod(sizes), len(sizes))`` int64.

    Example:
        >>> grid(2, 3).tolist()
        [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1], [1, 2]]
    """
    checks.integer("the number of sizes", len(sizes), 1, MAX_AXES)
    axes = [torch.arange(checks.integer("sizes", size, 0), device=device) for size in sizes]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, -2)


def _asserted(edges: Tensor, total: int) -> Tensor:
    """``edges``, in a computation that fails on their device if they break the rules."""
    is_valid = (edges[0] == 0) & (edges[1:] >= edges[:-1]).all() & (edges[-1] <= total)
    message = "cu_seqlens must start at 0, never fall, and end at total or before"
    if not symbols.in_jit_trace() and private.assert_on_device(is_valid, message):
        return edges
    # Where an assert would be dropped or is not supported, an index out of range stands for it.
    return edges[None].index_select(0, (~is_valid).long()[None])[0]


def _check_edges(edges: Tensor, total: int) -> None:
    if edges[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, got {int(edges[0])}")
    falls = (edges[1:] < edges[:-1]).nonzero()
    if len(falls):
        at = int(falls[0])
        raise ValueError(
            f"cu_seqlens must never fall, got {int(edges[at])} then {int(edges[at + 1])} "
            f"at index {at}"
        )
    if edges[-1] > total:
        raise ValueError(f"cu_seqlens must end at total = {total} or before, got {int(edges[-1])}")
