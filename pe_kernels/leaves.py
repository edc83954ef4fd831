"""The way from the public API to the ops, with an encoding as its text.

``torch.fx`` records each function as one node. A pickled ``GraphModule`` names them, so they stay
here, and only gain arguments with defaults.
"""

from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.core import checks
from pe_kernels.core.spec import NONE, field
from pe_kernels.ops import jagged
from pe_kernels.ops import norm_rotate as norm_op
from pe_kernels.ops.encode import encode


@fx.wrap
def embed(
    ids: Any, weight: Any, text: str, table: Tensor | None, positions: Any, offset: Any,
    seq_dim: Any, scale: Any, padding_idx: Any, encode_padding: Any, sparse: Any, dropout: Any,
) -> Tensor:  # fmt: skip
    if not (isinstance(ids, Tensor) and isinstance(weight, Tensor)):
        checks.tensor("ids", ids)
        checks.tensor("weight", weight)
    if encode_padding is not True or sparse is not False:
        encode_padding = checks.flag("encode_padding", encode_padding)
        sparse = checks.flag("sparse", sparse)
    return encode(
        weight, None, ids, table, text, positions, offset, seq_dim, scale,
        padding_idx, encode_padding, sparse, dropout,
    )[0]  # fmt: skip


@fx.wrap
def add(
    x: Any, text: str, table: Tensor | None, positions: Any, offset: Any, seq_dim: Any,
    scale: Any, dropout: Any, training: bool,
) -> Tensor:  # fmt: skip
    if not training:
        checks.probability("dropout", dropout)
        dropout = 0.0
    x = checks.tensor("x", x)
    return encode(x, None, None, table, text, positions, offset, seq_dim, scale, dropout=dropout)[0]


@fx.wrap
def rotate(
    x: Any, k: Any, text: str, positions: Any, offset: Any, seq_dim: Any
) -> Tensor | tuple[Tensor, Tensor]:
    checks.tensor("x", x)
    if k is None:
        return encode(x, None, None, None, text, positions, offset, seq_dim)[0]
    x, k = encode(x, checks.tensor("k", k), None, None, text, positions, offset, seq_dim)
    return x, k


@fx.wrap
def norm_rotate(
    q: Any, k: Any, q_weight: Any, k_weight: Any, text: str, positions: Any, offset: Any,
    seq_dim: Any, eps: Any, weight_offset: Any, across_heads: Any,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    outputs = norm_op.norm_rotate(
        q, k, q_weight, k_weight, text, positions, offset, seq_dim, eps, weight_offset, across_heads
    )
    return outputs[0] if k is None else (outputs[0], outputs[1])


@fx.wrap
def table(positions: Any, text: str, dtype: Any) -> Tensor:
    checks.tensor("positions", positions)
    checks.dtype("dtype", dtype, checks.FLOATS)
    if positions.layout == torch.jagged:
        rows = jagged.Rows("positions", positions, None)
        return rows.wrap(table(rows.dense, text, dtype))
    shape, axes, dim = positions.shape, field(text, "num_axes"), field(text, "dim")
    if axes is not None:
        if positions.dim() == 0 or shape[-1] != axes:
            raise ValueError(f"positions must have shape (..., {axes}), got {tuple(shape)}")
        shape = shape[:-1]
    flat = positions.reshape(-1) if axes is None else positions.reshape(-1, axes)
    zeros = flat.new_zeros(dim, dtype=dtype).expand(flat.shape[0], dim)
    return encode(zeros, None, None, None, text, flat, 0, 0)[0].view(*shape, dim)


@fx.wrap
def or_own(seq_dim: Any, own: int) -> Any:
    """A call's ``seq_dim``, or else its module's. FX knows which only when the graph runs."""
    return own if seq_dim is None else seq_dim


def scale_and_drop(x: Tensor, scale: Any, dropout: Any) -> Tensor:
    """For ``x`` of any rank. It is ``x`` itself where there is nothing to do."""
    if type(scale) is float and scale == 1 and not checks.probability("dropout", dropout):
        return x
    if x.dim() == 1:
        return scale_and_drop(x[None], scale, dropout)[0]
    return add(x, NONE, None, None, 0, None if x.is_nested else -2, scale, dropout, True)
