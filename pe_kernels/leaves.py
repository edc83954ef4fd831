"""The way from the public API to the ops, with an encoding as its text.

``torch.fx`` records each function as one node. A pickled ``GraphModule`` names them, so they stay
here, and only gain arguments with defaults.
"""

from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.core import checks
from pe_kernels.core.spec import NONE, as_cos_sin, field, without_gain
from pe_kernels.ops import jagged
from pe_kernels.ops import norm_rotate as norm_op
from pe_kernels.ops import norm_rotate_out as norm_out_op
from pe_kernels.ops import rotate_out as rotate_op
from pe_kernels.ops.encode import encode
from pe_kernels.ops.tokens import check_seq_dim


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
@fx.has_side_effect
def rotate_out(
    x: Any, k: Any, text: str, positions: Any, offset: Any, seq_dim: Any, out: Any
) -> Tensor | tuple[Tensor, Tensor]:
    if out is None:  # FX knows that only when the graph runs
        return rotate(x, k, text, positions, offset, seq_dim)
    if not isinstance(x, Tensor) or not (k is None or isinstance(k, Tensor)):
        checks.tensor("x", x)
        checks.tensor("k", k)
    rotate_op.rotate_out(x, k, out, text, positions, offset, seq_dim)
    return out if k is None else tuple(out)


@fx.wrap
@fx.has_side_effect
def move(x: Any, text: str, positions: Any, offset: Any, seq_dim: Any, out: Any) -> Any:
    if positions is None:
        positions = _zero_positions(checks.tensor("x", x), seq_dim, field(text, "num_axes"))
    return rotate_out(x, None, without_gain(text), positions, offset, seq_dim, out)


def _zero_positions(x: Tensor, seq_dim: int | None, axes: int | None) -> Tensor:
    if x.layout == torch.jagged:
        rows = jagged.Rows("x", x, seq_dim)
        length = rows.dense.shape[rows.seq]
    else:
        seq_dim = checks.optional_integer("seq_dim", seq_dim)
        check_seq_dim("x", x, seq_dim, has_channels=True)
        length = x.shape[-2 if seq_dim is None else seq_dim]
    zero = torch.zeros((), dtype=torch.int64, device=x.device)
    return zero.expand(length) if axes is None else zero.expand(length, axes)


@fx.wrap
def norm_rotate(
    q: Any, k: Any, q_weight: Any, k_weight: Any, text: str, positions: Any, offset: Any,
    seq_dim: Any, eps: Any, weight_offset: Any, across_heads: Any,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    call = norm_op.call_from_user(
        q, k, q_weight, k_weight, text, positions, offset, seq_dim, eps, weight_offset, across_heads
    )
    outputs = norm_op.OP.route(call)
    return outputs[0] if k is None else (outputs[0], outputs[1])


@fx.wrap
@fx.has_side_effect
def norm_rotate_out(out: Any, *arguments: Any) -> Tensor | tuple[Tensor, Tensor]:
    """With the arguments of ``norm_rotate``."""
    if out is None:
        return norm_rotate(*arguments)
    call = norm_op.call_from_user(*arguments)
    norm_out_op.norm_rotate_out(call, out)
    return out if call.k is None else tuple(out)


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
def cos_sin(positions: Any, text: str, dtype: Any) -> tuple[Tensor, Tensor]:
    pairs = table(positions, as_cos_sin(text), dtype).unflatten(-1, (field(text, "dim") // 2, 2))
    return pairs.select(-1, 0).contiguous(), pairs.select(-1, 1).contiguous()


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
