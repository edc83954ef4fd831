"""Lookups and encodings that something else has claimed, and that are therefore called in turn."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from pe_kernels.core import checks, private, symbols
from pe_kernels.core.spec import NONE, field
from pe_kernels.nn.encoding import Encoding, rotation_in
from pe_kernels.ops.add.call import add
from pe_kernels.ops.common.tokens import check_seq_dim
from pe_kernels.ops.rope.call import rope


class _Calls(threading.local):
    def __init__(self) -> None:
        self.encodings: set[int] = set()


_unfinished = _Calls()


@contextlib.contextmanager
def calling(encoding: object) -> Iterator[None]:
    """Refuses an encoding that hands itself back to us when we call it, which would never end."""
    if torch.compiler.is_dynamo_compiling():
        yield
        return
    if id(encoding) in _unfinished.encodings:
        raise TypeError(
            f"encoding must not hand itself to embed, norm_rotate or split_qkv, got a "
            f"{type(encoding).__name__} that does: they call one that has a hook or its own "
            "forward. Keep a plain encoding as a child of your module, and pass that"
        )
    _unfinished.encodings.add(id(encoding))
    try:
        yield
    finally:
        _unfinished.encodings.remove(id(encoding))


def given(**options: Any) -> dict[str, Any]:
    """Those that differ from their defaults, since a subclass's ``forward`` may lack the others."""
    if type(options["offset"]) is int and symbols.always_holds(options["offset"] == 0):
        del options["offset"]
    return {name: value for name, value in options.items() if value is not None}


def unencoded_id(encode_padding: bool, padding_idx: int | None, rows: int | None) -> int | None:
    """The id of the tokens that get no position, in a lookup with this many ``rows``."""
    if checks.flag("encode_padding", encode_padding) or padding_idx is None:
        return None
    if rows is None:
        return checks.integer("the padding_idx of a lookup without num_embeddings", padding_idx, 0)
    return checks.padding_index(padding_idx, rows)


@fx.wrap
def encode_rows(
    rows: Tensor,
    ids: Tensor,
    encoding: nn.Module | None,
    *,
    width: int | None = None,
    positions: Tensor | None,
    offset: int | Tensor,
    seq_dim: int | None,
    scale: float,
    unencoded_id: int | None,
    dropout: float = 0.0,
) -> Tensor:
    """What ``embed`` does to the rows that it has looked up."""
    checks.tensor("the result of the lookup", rows)
    if not private.is_dtensor(rows):  # a style may have joined the ids of all ranks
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
            flat_rows,
            flat_ids,
            encoding,
            positions=flat,
            offset=offset,
            seq_dim=1,
            scale=scale,
            unencoded_id=unencoded_id,
        )
        y = y.view(rows.shape).movedim(0, batch).contiguous()
        return _scale_and_drop(y, 1.0, dropout)

    place: dict[str, Any] = {"positions": positions, "offset": offset, "seq_dim": seq_dim}
    if not (isinstance(encoding, Encoding) and encoding._is_fusable()):
        if ids.dim() <= 2 and seq_dim == ids.dim() - 1:  # the default
            place["seq_dim"] = None
        scaled = _scale_and_drop(rows, scale, 0.0)
        y = encoding(scaled, **given(**place))
        _check_shape("the encoding", y, scaled.shape)
    elif encoding._rotates:
        scaled, (spec, angles) = _scale_and_drop(rows, scale, 0.0), encoding._describe()
        y = rope(scaled, None, spec, angles=angles, **place)
    else:
        table = _beside(rows, encoding._learned_rows())
        if unencoded_id is None:
            return add(rows, encoding._spec, table, scale=scale, dropout=dropout, **place)
        scaled = _scale_and_drop(rows, scale, 0.0)
        y = add(scaled, encoding._spec, table, **place)
    if unencoded_id is not None:
        y = torch.where(_beside(rows, (ids == unencoded_id).unsqueeze(-1)), scaled, y)
    return _scale_and_drop(y, 1.0, dropout)


def _scale_and_drop(x: Tensor, scale: float, dropout: float) -> Tensor:
    """For ``x`` of any rank. It is ``x`` itself where there is nothing to do."""
    if type(scale) is float and scale == 1 and not checks.probability("dropout", dropout):
        return x
    if x.dim() == 1:
        return _scale_and_drop(x[None], scale, dropout)[0]
    return add(x, NONE, seq_dim=None if x.is_nested else -2, scale=scale, dropout=dropout)


def _check_shape(source: str, result: Tensor, shape: Sequence[int]) -> None:
    if symbols.differ(result.shape, shape):
        raise ValueError(
            f"the result of {source} must have shape {tuple(shape)}, got {tuple(result.shape)}. "
            "If it is one rank's slice, pass use_local_output=False to the parallel style"
        )


def _are_per_token(positions: Tensor, ids: Tensor, encoding: nn.Module) -> bool:
    if ids.dim() <= 2 or ids.is_nested:
        return False
    ours = rotation_in(encoding) or next(
        (x for x in encoding.modules() if isinstance(x, Encoding)), None
    )
    if ours is None:  # the user's own module gets them as they are
        return False
    has_axes = field(ours._spec, "num_axes") is not None
    return positions.dim() == ids.dim() + has_axes and positions.shape[: ids.dim()] == ids.shape


def _beside(rows: Any, whole: Any) -> Any:
    """A parallel style leaves the rest of a module as plain tensors, which all ranks hold alike."""
    if whole is None or not private.is_dtensor(rows) or private.is_dtensor(whole):
        return whole
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(whole, rows.device_mesh)
