"""What the methods of encodings compute from a spec. FX records each function as one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.core import checks
from pe_kernels.core.spec import as_cos_sin, field, without_gain
from pe_kernels.ops.add import op as add_op
from pe_kernels.ops.common import jagged
from pe_kernels.ops.common.tokens import check_seq_dim
from pe_kernels.ops.rope import out as rope_out_op


@fx.wrap
def or_own(seq_dim: int | None, own: int) -> int:
    """A call's ``seq_dim``, or else its module's. FX knows which only when the graph runs."""
    return own if seq_dim is None else seq_dim


@fx.wrap
@fx.has_side_effect
def move(
    x: Tensor, spec: str, positions: Tensor | None, offset: int | Tensor, seq_dim: int | None,
    out: Tensor | None,
) -> Tensor:  # fmt: skip
    if positions is None:
        positions = _zero_positions(checks.tensor("x", x), seq_dim, field(spec, "num_axes"))
    moved = rope_out_op.rope_out(x, None, without_gain(spec), positions, offset, seq_dim, out)
    assert isinstance(moved, Tensor)
    return moved


@fx.wrap
@fx.has_side_effect
def copy_to_out(result: Any, out: Tensor | Sequence[Tensor] | None) -> Any:
    """Leaves in ``out`` what a hook, or the ``forward`` of a subclass, returned in its place."""
    if out is None:  # FX knows that only when the graph runs
        return result
    outs, results = ([out], [result]) if isinstance(out, Tensor) else (list(out), result)
    shapes = [each.shape for each in outs]
    found = (
        [getattr(y, "shape", None) for y in results] if isinstance(results, (tuple, list)) else None
    )
    if found != shapes:
        raise ValueError(
            f"a hook or a subclass must return tensors that fit out, {shapes}, got "
            f"{found or type(result).__name__}"
        )
    # All are read before any is written, since a result may be a view of the other output.
    for each, y in [
        (each, y.clone()) for each, y in zip(outs, results, strict=True) if y is not each
    ]:
        each.copy_(y)
    return out if isinstance(out, Tensor) else tuple(outs)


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
def table(positions: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    checks.tensor("positions", positions)
    checks.dtype("dtype", dtype, checks.FLOATS)
    if positions.layout == torch.jagged:
        rows = jagged.Rows("positions", positions, None)
        return rows.wrap(table(rows.dense, spec, dtype))
    shape, axes, dim = positions.shape, field(spec, "num_axes"), field(spec, "dim")
    if axes is not None:
        if positions.dim() == 0 or shape[-1] != axes:
            raise ValueError(f"positions must have shape (..., {axes}), got {tuple(shape)}")
        shape = shape[:-1]
    flat = positions.reshape(-1) if axes is None else positions.reshape(-1, axes)
    zeros = flat.new_zeros(dim, dtype=dtype).expand(flat.shape[0], dim)
    return add_op.add(zeros, spec, None, flat, 0, 0, 1.0, 0.0, True).view(*shape, dim)


@fx.wrap
def cos_sin(positions: Tensor, spec: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    pairs = table(positions, as_cos_sin(spec), dtype).unflatten(-1, (field(spec, "dim") // 2, 2))
    return pairs.select(-1, 0).contiguous(), pairs.select(-1, 1).contiguous()
