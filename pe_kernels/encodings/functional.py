"""What the methods of encodings compute from a spec. FX records each function as one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.core import checks, symbols
from pe_kernels.core.spec import as_cos_sin, describe_source, field, without_gain
from pe_kernels.ops.add import op as add_op
from pe_kernels.ops.common import jagged
from pe_kernels.ops.common.tokens import check_seq_dim
from pe_kernels.ops.rope import op as rope_op
from pe_kernels.ops.rope import out as rope_out_op
from pe_kernels.ops.rope.angles import frequency_heads
from pe_kernels.ops.rope.op import Angles


@fx.wrap
def or_own(seq_dim: int | None, own: int) -> int:
    """A call's ``seq_dim``, or else its module's. FX knows which only when the graph runs."""
    return own if seq_dim is None else seq_dim


@fx.wrap
def table_spec(x: Tensor, k: Tensor | None, layout: str, dim: int | None, start: int | None) -> str:
    """That of a ``RotaryTable``, which rotates all the channels from ``start`` unless told less."""
    if dim is not None:
        return describe_source("table", dim, layout, start)
    width = symbols.plain_size(x, -1) if checks.tensor("x", x).dim() else 0
    first = 0 if start is None else checks.integer("start", start)
    dim = -first if first < 0 else width - first
    k_differs = isinstance(k, Tensor) and k.dim() and symbols.plain_size(k, -1) != width
    if dim <= 0 or dim % 2 or (k_differs and first >= 0):
        shapes = " and ".join(str(tuple(each.shape)) for each in (x, k) if isinstance(each, Tensor))
        raise ValueError(
            f"the inputs must have one even number of channels from start={start} on, got "
            f"{shapes}; pass dim= and start= to rotate only some"
        )
    return describe_source("table", dim, layout, start)


@fx.wrap
def learned_spec(frequencies: Tensor, layout: str, start: int | None, gain: float) -> str:
    """That of a ``LearnedRotary``, whose frequencies may have been given another shape."""
    rank = checks.tensor("frequencies", frequencies).dim()
    if not 1 <= rank <= 3:
        raise ValueError(
            "frequencies must have shape (pairs,), (heads, pairs) or (axes, heads, pairs), got "
            f"{tuple(frequencies.shape)}"
        )
    dim = 2 * symbols.plain_size(frequencies, -1)
    axes = symbols.plain_size(frequencies, 0) if rank == 3 else None
    return describe_source("frequencies", dim, layout, start, gain, axes)


@fx.wrap
@fx.has_side_effect
def move(
    x: Tensor, spec: str, positions: Tensor | None, offset: int | Tensor, seq_dim: int | None,
    out: Tensor | None, angles: Angles | None = None,
) -> Tensor:  # fmt: skip
    if positions is None:
        positions = _zero_positions(checks.tensor("x", x), seq_dim, field(spec, "num_axes"))
    spec = without_gain(spec)
    moved = rope_out_op.rope_out(x, None, spec, positions, offset, seq_dim, out, None, angles)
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
def table(positions: Tensor, spec: str, dtype: torch.dtype, angles: Angles | None = None) -> Tensor:
    """A sinusoid's rows. With learned frequencies, each pair's cosine and sine, interleaved."""
    checks.tensor("positions", positions)
    checks.dtype("dtype", dtype, checks.FLOATS)
    if positions.layout == torch.jagged:
        rows = jagged.Rows("positions", positions, None)
        return rows.wrap(table(rows.dense, spec, dtype, angles))
    shape, axes, dim = positions.shape, field(spec, "num_axes"), field(spec, "dim")
    if axes is not None:
        if positions.dim() == 0 or shape[-1] != axes:
            raise ValueError(f"positions must have shape (..., {axes}), got {tuple(shape)}")
        shape = shape[:-1]
    flat = positions.reshape(-1) if axes is None else positions.reshape(-1, axes)
    if angles is None or (frequencies := angles[0]) is None:
        zeros = flat.new_zeros(dim, dtype=dtype).expand(flat.shape[0], dim)
        return add_op.add(zeros, spec, None, flat, 0, 0, 1.0, 0.0, True).view(*shape, dim)
    # The pair (1, 0) rotates to (cos, sin).
    units = (torch.arange(dim, device=flat.device) % 2 == 0).to(dtype)
    units = units.expand(flat.shape[0], frequency_heads(frequencies), dim)
    rotated = rope_op.rope(units, None, spec, flat, 0, 0, None, angles)
    assert isinstance(rotated, Tensor)
    return rotated.reshape(*shape, *frequencies.shape[-2:-1], dim)


@fx.wrap
def cos_sin(
    positions: Tensor, spec: str, dtype: torch.dtype, angles: Angles | None = None
) -> tuple[Tensor, Tensor]:
    pairs = table(positions, as_cos_sin(spec), dtype, angles).unflatten(
        -1, (field(spec, "dim") // 2, 2)
    )
    return pairs.select(-1, 0).contiguous(), pairs.select(-1, 1).contiguous()
