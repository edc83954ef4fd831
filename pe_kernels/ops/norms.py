"""What ``norm_rotate`` and its backward share: checks, the norm's formula, and kernel geometry."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from pe_kernels.core import checks, layouts, symbols
from pe_kernels.core.interface import NormOperand, NormOptions, NormSizes
from pe_kernels.core.layouts import Layout
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops import geometry
from pe_kernels.ops.tokens import Tokens, check_indices, check_seq_dim

MAX_CHANNELS = 16384  # under one mean: a Triton program holds them all at once
NO_OPERAND = NormOperand()


class Call(Protocol):
    """The arguments that both ops have."""

    @property
    def q(self) -> Tensor: ...
    @property
    def k(self) -> Tensor | None: ...
    @property
    def q_weight(self) -> Tensor | None: ...
    @property
    def k_weight(self) -> Tensor | None: ...
    @property
    def positions(self) -> Tensor | None: ...
    @property
    def offsets(self) -> Tensor | None: ...
    @property
    def offset(self) -> int: ...
    @property
    def encoding(self) -> str: ...
    @property
    def seq_dim(self) -> int | None: ...
    @property
    def eps(self) -> float: ...
    @property
    def weight_offset(self) -> float: ...
    @property
    def across_heads(self) -> bool: ...


class Side(NamedTuple):
    """q or k, with its weight."""

    name: str
    x: Tensor
    weight: Tensor | None

    @property
    def is_per_head(self) -> bool:
        return self.weight is not None and self.weight.shape != (self.x.shape[-1],)


def sides(call: Call) -> list[Side]:
    first = Side("q", call.q, call.q_weight)
    return [first] if call.k is None else [first, Side("k", call.k, call.k_weight)]


def tokens_of(call: Call, x: Tensor) -> Tokens:
    shape = tuple(x.shape)
    seq = len(shape) - 2 if call.seq_dim is None else call.seq_dim % len(shape)
    if call.encoding == NONE:
        return Tokens(shape[:-1], seq, None, None, 0, None)
    axes = parse(call.encoding).num_axes
    return Tokens(shape[:-1], seq, call.positions, call.offsets, call.offset, axes)


def head_dim(tokens: Tokens) -> int:
    """Of four dims, the one that is neither batch, sequence nor channels."""
    return 1 if tokens.seq == 2 else 2


def dtypes(call: Call) -> list[torch.dtype]:
    return [x.dtype for x in (call.q, call.q_weight, call.k_weight) if x is not None]


# Checks


def check(call: Call) -> None:
    spec, q = parse(call.encoding), call.q
    if spec.kind not in ("rotary", "none"):
        raise ValueError(f"encoding must be a rotation or none, got a {spec.kind} one")
    checks.operand("q", q, checks.FLOATS)
    # Without positions, only the heads need the sequence to be known.
    needless = spec.kind == "none" and call.seq_dim is None
    check_seq_dim("q", q, -2 if needless else call.seq_dim, has_channels=True)
    spec.check_width("q", q.shape[-1])
    check_indices(call.positions, call.offsets, spec, q.device)
    if call.k is not None:
        checks.operand("k", call.k, (q.dtype,), q.device)
    elif call.k_weight is not None:
        raise ValueError("k_weight must be None without k, got a tensor")
    for name, _, weight in sides(call):
        if weight is not None:
            checks.operand(f"{name}_weight", weight, checks.FLOATS, q.device)
    if not 0 <= call.eps < math.inf:
        raise ValueError(f"eps must be finite and at least 0, got {call.eps}")
    if not -math.inf < call.weight_offset < math.inf:
        raise ValueError(f"weight_offset must be finite, got {call.weight_offset}")
    if call.across_heads and not _has_heads(call):
        raise _needs_heads("across_heads=True", call)


def check_sizes(call: Call) -> None:
    q, k = call.q, call.k
    tokens = tokens_of(call, q)
    (tokens._replace(offsets=call.offsets) if call.encoding == NONE else tokens).check_sizes()
    if k is not None and call.encoding != NONE:
        tokens.check_partner("q", q, k, parse(call.encoding))
    elif k is not None and (k.dim() != q.dim() or k.shape[-1] != q.shape[-1]):
        raise ValueError(
            f"k must have the rank and channels of q, {tuple(q.shape)}, got {tuple(k.shape)}"
        )
    for side in sides(call):
        width = side.x.shape[-1]
        heads = side.x.shape[head_dim(tokens)] if _has_heads(call) else None
        channels = width * heads if call.across_heads and heads is not None else width
        if channels > MAX_CHANNELS:
            raise ValueError(
                f"{side.name} must have at most {MAX_CHANNELS} channels under one mean, "
                f"got {channels}"
            )
        if side.is_per_head:
            _check_per_head(call, side, heads)


def _check_per_head(call: Call, side: Side, heads: int | None) -> None:
    assert side.weight is not None
    name, shape, width = f"{side.name}_weight", tuple(side.weight.shape), side.x.shape[-1]
    if heads is None:
        wrong = f"{name} must have shape ({width},), got {shape}"
        if len(shape) == 2 or (width and side.weight.numel() % width == 0):
            raise _needs_heads(f"{wrong}. One for each head", call)
        raise ValueError(wrong)
    if shape != ((heads, width) if len(shape) == 2 else (heads * width,)):
        raise ValueError(
            f"{name} must have shape ({width},), ({heads}, {width}) or ({heads * width},), "
            f"got {shape}"
        )


def _has_heads(call: Call) -> bool:
    return call.q.dim() == 4 and call.seq_dim is not None


def _needs_heads(what: str, call: Call) -> ValueError:
    return ValueError(
        f"{what} needs q with four dims and a seq_dim, to tell which dim holds the heads, got "
        f"shape {tuple(call.q.shape)} and seq_dim={call.seq_dim}. Pass packed (tokens, heads, "
        "channels) input as q[None], with seq_dim=1"
    )


# The formula


def mean(call: Call, values: Tensor) -> Tensor:
    """Over the channels that share a norm, with the dims kept."""
    total, count = _sum_in_halves(values, -1), values.shape[-1]
    if call.across_heads:
        heads = head_dim(tokens_of(call, values))
        total, count = _sum_in_halves(total, heads), count * values.shape[heads]
    return torch.div(total, symbols.at_least_one(count))


def inverse_rms(call: Call, x: Tensor) -> Tensor:
    """Zero where there is nothing to divide by, as for a head of zeros when eps is 0."""
    square = mean(call, x * x) + call.eps
    vanishes = square < torch.finfo(x.dtype).tiny
    return torch.where(vanishes, 0, torch.where(vanishes, 1, square).rsqrt())


def weighted(call: Call, side: Side, values: Tensor) -> Tensor:
    """``values``, which are shaped like the side's input, times ``weight_offset + weight``."""
    if side.weight is None:
        return values
    factor = side.weight.to(values.dtype) + call.weight_offset
    return values * factor.reshape(weight_shape(call, side))


def weight_shape(call: Call, side: Side) -> list[int]:
    """That which broadcasts against the side's input."""
    shape = [*[1] * (side.x.dim() - 1), side.x.shape[-1]]
    if side.is_per_head:
        heads = head_dim(tokens_of(call, side.x))
        shape[heads] = side.x.shape[heads]
    return shape


def _sum_in_halves(values: Tensor, dim: int) -> Tensor:
    """Torch's own sum adds in an order that depends on the other dims and on the strides."""
    values = values.movedim(dim, -1)
    count = int(values.shape[-1])
    size = 1 << max(count - 1, 0).bit_length()
    if size != count:
        values = functional.pad(values, (0, size - count))
    while size > 1:
        size //= 2
        values = values.narrow(-1, 0, size) + values.narrow(-1, size, size)
    return values.movedim(-1, dim)


# The kernels


def options(call: Call, inverse: bool, given_out: bool = False) -> NormOptions:
    spec = parse(call.encoding)
    rows = geometry.row_options(spec, call.q, call.positions, call.offsets, inverse)
    runs = tuple(spec.runs(rows.width))  # with no encoding, one that copies
    return NormOptions(
        rows=rows._replace(run_count=len(runs), runs=runs, given_out=given_out),
        q_weight_type=geometry.type_of(call.q_weight),
        k_weight_type=geometry.type_of(call.k_weight),
        across_heads=call.across_heads,
        eps=call.eps,
        weight_offset=call.weight_offset,
    )


def sizes(
    call: Call, outs: Sequence[Layout], grads: Sequence[Tensor | None] = (None, None)
) -> NormSizes | None:
    """None where the call must be rearranged for the kernels."""
    if call.k is not None and call.k.shape[-1] != call.q.shape[-1]:  # a kernel has one width
        return None
    tokens = tokens_of(call, call.q)
    if call.encoding == NONE and call.seq_dim is None:  # any dim will do, and tiles like a long one
        tokens = tokens._replace(seq=tokens.shape.index(max(tokens.shape)))
    found = geometry.token_sizes(tokens)
    assert found is not None  # only a lookup's positions vary along three dims
    token_sizes, seq, batch = found
    if len(tokens.shape) > 2 and batch is None:  # or it would be merged into the true heads
        batch = tokens.batch if seq == tokens.seq else tokens.seq
    operands = [NO_OPERAND, NO_OPERAND]
    for n, side in enumerate(sides(call)):
        operand = _operand(side, outs[n], grads[n], seq, batch)
        if operand is None:
            return None
        operands[n] = operand
    return NormSizes(token_sizes, *operands)


def _operand(
    side: Side, layout: Layout, grad: Tensor | None, seq: int, batch: int | None
) -> NormOperand | None:
    shape, out, _ = layout
    source = side.x.stride()
    each = (source, out, source if grad is None else grad.stride())
    if 0 in shape or not all(map(geometry.has_dense_channels, (side.x, side.weight, grad))):
        return None
    rest = [d for d in range(len(shape) - 1) if d != seq and d != batch and shape[d] != 1]
    rest.sort(key=out.__getitem__)
    heads = 1
    for dim in rest:
        if any(strides[dim] != heads * strides[rest[0]] for strides in each):
            return None
        heads *= shape[dim]
    strides = [
        0 if dim is None or shape[dim] == 1 else tensor[dim]
        for tensor in each
        for dim in (batch, seq, rest[0] if rest else None)
    ]
    weight_rows, weight_stride = 1, 0
    if side.weight is not None and side.is_per_head:
        weight_rows = heads
        weight_stride = side.weight.stride(0) if side.weight.dim() == 2 else shape[-1]
    rows = 1 if batch is None else shape[batch]
    return NormOperand(rows, shape[seq], heads, weight_rows, weight_stride, *strides)


def one_by_one(call: Any, names: Sequence[str]) -> Any:
    """A call without k as a batch of one-token sequences, in the output's order."""
    order, width = layouts.memory_order(call.q), call.q.shape[-1]
    flat = {name: getattr(call, name).permute(*order, -1).reshape(-1, 1, width) for name in names}
    if call.encoding == NONE:
        return call._replace(**flat, offsets=None, seq_dim=1)
    tokens = tokens_of(call, call.q).one_by_one(call.q.device, order)
    return call._replace(**flat, **tokens.as_arguments())
