"""The usual way to do it, with a table: what the kernels are compared with and checked against."""

from collections.abc import Callable, Sequence

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.workloads import Embed, NormRotate, Rotate, Workload

EPS = 1e-6

Function = Callable[..., Sequence[Tensor]]


def angles(work: Workload, dim: int, device: torch.device) -> Tensor:
    """In float64, so that a table costs accuracy only through its dtype."""
    frequencies = 10000.0 ** (-torch.arange(0, dim, 2, dtype=torch.float64, device=device) / dim)
    return torch.arange(work.offset + work.length, device=device)[:, None] * frequencies


def _rows(table: Tensor, work: Workload, positions: Tensor | None) -> Tensor:
    return table[work.offset : work.offset + work.length] if positions is None else table[positions]


def eager_embed(
    work: Embed, ids: Tensor | None, positions: Tensor | None, like: Tensor
) -> Function:
    angle, scale = angles(work, work.width, like.device), work.scale
    table = torch.stack((angle.sin(), angle.cos()), -1).flatten(1)[:, : work.width].to(like.dtype)

    def run(x: Tensor) -> Sequence[Tensor]:
        rows = x if ids is None else functional.embedding(ids, x)
        y = rows * scale + _rows(table, work, positions)
        return (functional.dropout(y, work.dropout) if work.dropout else y,)

    return run


def naive_embed(work: Embed, ids: Tensor) -> Function:
    """Builds the table with numpy, converts it, moves it and adds it, on every call."""

    def run(weight: Tensor) -> Sequence[Tensor]:
        where = numpy.arange(work.offset, work.offset + work.length)[:, None]
        angle = where * 10000.0 ** (-numpy.arange(0, work.width, 2) / work.width)
        table = numpy.empty((work.length, work.width))
        table[:, 0::2], table[:, 1::2] = numpy.sin(angle), numpy.cos(angle[:, : work.width // 2])
        moved = torch.from_numpy(table).to(weight.dtype).to(weight.device)
        return (functional.embedding(ids, weight) * work.scale + moved,)

    return run


def eager_rotate(work: Rotate, positions: Tensor | None, like: Tensor) -> Function:
    angle, dim, half = angles(work, work.dim, like.device), work.dim, work.layout == "half"
    if isinstance(work, NormRotate) and work.axes and positions is not None:
        columns = zip(work.axes, positions.unbind(-1), strict=True)
        angle = torch.cat([angles(work, n, like.device)[where] for n, where in columns], -1)
        positions = None  # the table has a row for each token
    angle = angle.repeat(1, 2) if half else angle.repeat_interleave(2, -1)
    cos_table, sin_table = angle.cos().to(like.dtype), angle.sin().to(like.dtype)

    def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if x.shape[-1] > dim:
            return torch.cat((turn(x[..., :dim], cos, sin), x[..., dim:]), -1)
        if half:
            partners = torch.cat((-x[..., dim // 2 :], x[..., : dim // 2]), -1)
        else:
            partners = torch.stack((-x[..., 1::2], x[..., 0::2]), -1).flatten(-2)
        return x * cos + partners * sin

    def run(q: Tensor, k: Tensor) -> Sequence[Tensor]:
        cos, sin = _rows(cos_table, work, positions), _rows(sin_table, work, positions)
        if positions is not None:
            cos, sin = cos[:, None], sin[:, None]
        return turn(q, cos, sin), turn(k, cos, sin)

    return run


def written_out_norm(x: Tensor, weight: Tensor) -> Tensor:
    """In float32, with a rounding before the weight, as most language models do it."""
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + EPS)).to(x.dtype)


def torchs_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPS)


def norm_then(
    work: NormRotate, norm: Callable[[Tensor, Tensor], Tensor], rotate: Function
) -> Function:
    def normed(x: Tensor, weight: Tensor) -> Tensor:
        if work.across_heads:
            return (
                norm(x.transpose(1, 2).flatten(2), weight)
                .unflatten(2, (-1, work.width))
                .transpose(1, 2)
            )
        return (
            norm(x.transpose(1, 2), weight).transpose(1, 2) if work.transposed else norm(x, weight)
        )

    return lambda q, k, q_weight, k_weight: rotate(normed(q, q_weight), normed(k, k_weight))
