"""What the methods of encodings compute from a spec. FX records each function as one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels.core import checks, private, symbols
from pe_kernels.core.spec import as_halves, as_sinusoid, describe_source, field, without_gain
from pe_kernels.ops.add.call import add
from pe_kernels.ops.common import jagged
from pe_kernels.ops.common.tokens import check_seq_dim
from pe_kernels.ops.rope.angles import frequency_heads
from pe_kernels.ops.rope.call import Angles, rope


@fx.wrap
def or_own(seq_dim: int | None, own: int | None) -> int | None:
    """A call's ``seq_dim``, or else its module's. FX knows which only when the graph runs."""
    return own if seq_dim is None else seq_dim


@fx.wrap
def table_spec(
    x: Tensor,
    k: Tensor | None,
    layout: str,
    dim: int | None,
    start: int | None,
    cos: Tensor | None = None,
) -> str:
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
    is_half = isinstance(cos, Tensor) and cos.dim() and 2 * symbols.plain_size(cos, -1) == dim
    if start is not None and first >= 0 and is_half:
        raise ValueError(
            f"dim must be given with start={start} and a table of {dim // 2} entries, got None: "
            f"dim={dim // 2} rotates that many channels, and dim={dim} takes an entry for each pair"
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
    x: Tensor,
    spec: str,
    *,
    positions: Tensor | None,
    offset: int | Tensor,
    seq_dim: int | None,
    out: Tensor | None,
    angles: Angles | None = None,
) -> Tensor:
    if positions is None:
        positions = _zero_positions(checks.tensor("x", x), seq_dim, field(spec, "num_axes"))
    spec = without_gain(spec)
    return rope(  # type: ignore[no-any-return]
        x, None, spec, positions=positions, offset=offset, seq_dim=seq_dim, out=out, angles=angles
    )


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
    """A sinusoid's rows. With learned frequencies, the cosines and then the sines."""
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
    if angles is None and len(shape) in (1, 2):
        zeros = positions.new_zeros(dim, dtype=dtype).expand(*shape, dim)
        return add(zeros, spec, positions=positions)
    flat = positions.reshape(-1) if axes is None else positions.reshape(-1, axes)
    if angles is None:
        return private.view_of_temporary(table(flat, spec, dtype), (*shape, dim))
    # The pair (1, 0) rotates to (cos, sin).
    frequencies = angles["frequencies"]
    units = (torch.arange(dim, device=flat.device) < dim // 2).to(dtype)
    units = units.expand(flat.shape[0], frequency_heads(frequencies), dim)
    rotated: Tensor = rope(units, None, spec, positions=flat, seq_dim=0, angles=angles)
    return rotated.reshape(*shape, *frequencies.shape[-2:-1], dim)


@fx.wrap
def cos_sin(
    positions: Tensor, spec: str, dtype: torch.dtype, angles: Angles | None = None
) -> tuple[Tensor, Tensor]:
    if angles is None:
        cos = table(positions, as_sinusoid(spec, "cos"), dtype)
        return cos, table(positions, as_sinusoid(spec, "sin"), dtype)
    cos, sin = table(positions, as_halves(spec), dtype, angles).chunk(2, -1)
    dense = torch.contiguous_format
    return cos.clone(memory_format=dense), sin.clone(memory_format=dense)
