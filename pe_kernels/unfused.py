"""Lookups and encodings that something else has claimed, and that are therefore called in turn."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from pe_kernels.core import checks, modules, symbols
from pe_kernels.core.spec import NONE, field
from pe_kernels.encodings import Encoding
from pe_kernels.ops.add import op as add_op
from pe_kernels.ops.common.tokens import check_seq_dim
from pe_kernels.ops.rope import op as rope_op


def given(
    positions: Tensor | None, offset: int | Tensor, seq_dim: int | None, out: object = None
) -> dict[str, object]:
    """Those that differ from their defaults, since a subclass's ``forward`` may lack the others."""
    found = {"positions": positions, "offset": offset, "seq_dim": seq_dim, "out": out}
    if type(offset) is int and symbols.always_holds(offset == 0):
        found["offset"] = None
    return {name: value for name, value in found.items() if value is not None}


def unencoded_id(encode_padding: bool, padding_idx: int | None, rows: int | None) -> int | None:
    """The id of the tokens that get no position, in a lookup with this many ``rows``."""
    if checks.flag("encode_padding", encode_padding) or padding_idx is None:
        return None
    if rows is None:
        return checks.integer("the padding_idx of a lookup without num_embeddings", padding_idx, 0)
    return checks.padding_index(padding_idx, rows)


@fx.wrap
def encode_rows(
    rows: Tensor, ids: Tensor, width: int | None, encoding: Encoding | None,
    positions: Tensor | None, offset: int | Tensor, seq_dim: int | None, scale: float,
    unencoded_id: int | None, dropout: float,
) -> Tensor:  # fmt: skip
    """What ``embed`` does to the rows that it has looked up. Pickled FX graphs name it."""
    checks.tensor("the result of the lookup", rows)
    if not modules.is_dtensor(rows):  # a style may have joined the ids of all ranks
        _check_shape("the lookup", rows, (*ids.shape, rows.shape[-1] if width is None else width))
    if encoding is None:
        if positions is not None:
            raise ValueError("positions must be None without an encoding, got a tensor")
        return _scale_and_drop(rows, scale, dropout)
    if seq_dim is not None:
        seq_dim = checks.integer("seq_dim", seq_dim)
    check_seq_dim("ids", ids, seq_dim, has_channels=False)
    if not ids.is_nested:
        seq_dim = (-1 if seq_dim is None else seq_dim) % ids.dim()
    elif seq_dim is not None:
        seq_dim %= ids.dim()

    if isinstance(positions, Tensor) and _are_per_token(positions, ids, encoding):
        # An encoding takes positions along two dims: the batch, and here all the others as one.
        batch = 1 if seq_dim == 0 else 0
        ids, rows, positions = (x.movedim(batch, 0) for x in (ids, rows, positions))
        flat_ids, flat_rows, flat = (x.flatten(1, ids.dim() - 1) for x in (ids, rows, positions))
        y = encode_rows(
            flat_rows, flat_ids, width, encoding, flat, offset, 1, scale, unencoded_id, 0.0
        )
        y = y.view(rows.shape).movedim(0, batch).contiguous()
        return _scale_and_drop(y, 1.0, dropout)

    is_fusable = encoding._is_fusable()
    table = _beside(rows, encoding._learned_rows()) if is_fusable else None
    place = (positions, offset, seq_dim)
    if is_fusable and unencoded_id is None and not encoding._rotates:
        return add_op.add(rows, encoding._spec, table, *place, scale, dropout, True)
    scaled = _scale_and_drop(rows, scale, 0.0)
    if is_fusable and encoding._rotates:
        spec, angles = encoding._describe()
        y = cast(Tensor, rope_op.rope(scaled, None, spec, *place, None, angles))
    elif is_fusable:
        y = add_op.add(scaled, encoding._spec, table, *place, 1.0, 0.0, True)
    else:
        is_default = ids.dim() <= 2 and seq_dim == ids.dim() - 1
        y = encoding(scaled, **given(positions, offset, None if is_default else seq_dim))
        _check_shape("the encoding", y, scaled.shape)
    if unencoded_id is not None:
        y = torch.where(_beside(rows, (ids == unencoded_id).unsqueeze(-1)), scaled, y)
    return _scale_and_drop(y, 1.0, dropout)


def _scale_and_drop(x: Tensor, scale: float, dropout: float) -> Tensor:
    """For ``x`` of any rank. It is ``x`` itself where there is nothing to do."""
    if type(scale) is float and scale == 1 and not checks.probability("dropout", dropout):
        return x
    if x.dim() == 1:
        return _scale_and_drop(x[None], scale, dropout)[0]
    return add_op.add(x, NONE, None, None, 0, None if x.is_nested else -2, scale, dropout, True)


def _check_shape(source: str, result: Tensor, shape: Sequence[int]) -> None:
    if symbols.differ(result.shape, shape):
        raise ValueError(
            f"the result of {source} must have shape {tuple(shape)}, got {tuple(result.shape)}. "
            "If it is one rank's slice, pass use_local_output=False to the parallel style"
        )


def _are_per_token(positions: Tensor, ids: Tensor, encoding: Encoding) -> bool:
    if ids.dim() <= 2 or ids.is_nested:
        return False
    has_axes = field(encoding._spec, "num_axes") is not None
    return positions.dim() == ids.dim() + has_axes and positions.shape[: ids.dim()] == ids.shape


def _beside(rows: Any, whole: Any) -> Any:
    """A parallel style leaves the rest of a module as plain tensors, which all ranks hold alike."""
    if whole is None or not modules.is_dtensor(rows) or modules.is_dtensor(whole):
        return whole
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(whole, rows.device_mesh)
