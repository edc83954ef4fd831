"""Angles that come as tensors, a table or learned frequencies: how they line up with the inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pe_kernels.core import checks, symbols
from pe_kernels.core.spec import MAX_NORM_CHANNELS, parse
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope.schema import RopeCall


def table_dims(args: RopeCall) -> Sequence[int]:
    """The dims of the inputs that the dims of the table stand for, but for its last."""
    assert args.cos is not None
    if args.table_broadcasts():
        return range(args.q.dim() - 1)
    seq = Tokens.of_rows(args.q, args).seq
    return (seq,) if args.cos.dim() == 2 else (0, seq or 1)


def spread_table(args: RopeCall, table: Tensor) -> Tensor:
    """``cos`` or ``sin``, as a view that broadcasts against the inputs."""
    dims = table_dims(args)
    for dim in range(args.q.dim() - 1):
        if dim not in dims:
            table = table.unsqueeze(dim)
    return table


def frequency_heads(frequencies: Tensor) -> int:
    return frequencies.shape[-2] if frequencies.dim() > 1 else 1


def head_dim(args: RopeCall) -> int:
    """Of four dims, the one that is neither batch, sequence nor channels."""
    return 1 if Tokens.of_rows(args.q, args).seq == 2 else 2


def frequency_head_dim(args: RopeCall) -> int | None:
    """The dim of the inputs that the heads of the frequencies serve, if there is one."""
    if Tokens.of_rows(args.q, args).is_packed():
        return 1
    return head_dim(args) if args.q.dim() == 4 else None


def check_sources(args: RopeCall) -> None:
    source = parse(args.spec).source
    for name, own in (("cos", "table"), ("sin", "table"), ("frequencies", "frequencies")):
        if (getattr(args, name) is not None) != (source == own):
            raise ValueError(f"{name} must be given exactly when spec has source={own}")


def check(args: RopeCall) -> None:
    """For inputs that have been checked."""
    if args.cos is not None and args.sin is not None:
        _check_table(args, args.cos, args.sin)
    if args.frequencies is not None:
        _check_frequencies(args, args.frequencies)


def check_no_positions(args: RopeCall) -> None:
    for name, is_given in (
        ("positions", args.positions is not None),
        ("offset", args.offsets is not None or symbols.holds(args.offset != 0)),
    ):
        if is_given:
            raise ValueError(
                f"{name} must be left out with a RotaryTable, got one; index cos and sin instead"
            )


def _check_table(args: RopeCall, cos: Tensor, sin: Tensor) -> None:
    checks.operand("cos", cos, checks.FLOATS, args.q.device)
    checks.operand("sin", sin, checks.FLOATS, args.q.device)
    if symbols.differ(cos.shape, sin.shape):
        raise ValueError(
            f"sin must have the shape of cos, {tuple(cos.shape)}, got {tuple(sin.shape)}"
        )
    dim = parse(args.spec).dim
    for each in args.inputs():
        wrong = f"for {each.name} of shape {each.shape}, got {tuple(cos.shape)}"
        if cos.dim() and cos.shape[-1] not in (dim, dim // 2):
            raise ValueError(
                f"cos and sin must end in {dim} entries, one for each channel that rotates, or in "
                f"{dim // 2}, one for each pair, {wrong}; pass dim= and start= to rotate only some"
            )
        if not _table_fits(args, cos, each.shape):
            raise ValueError(
                "cos and sin must be over the sequence, or over batch and sequence, or have the "
                f"input's rank and broadcast, with seq_dim={args.seq_dim} {wrong}"
            )


def _table_fits(args: RopeCall, cos: Tensor, shape: Sequence[int]) -> bool:
    if cos.dim() not in (2, 3, len(shape)) or cos.dim() > len(shape):
        return False
    whole = None if args.table_broadcasts() else Tokens.of_rows(args.q, args).seq
    return not any(
        symbols.holds(size != shape[dim]) and (dim == whole or symbols.holds(size != 1))
        for size, dim in zip(cos.shape, table_dims(args), strict=False)
    )


def _check_frequencies(args: RopeCall, frequencies: Tensor) -> None:
    if frequencies.dtype in (torch.bfloat16, torch.float16):
        raise TypeError(
            f"frequencies must be float32, got {frequencies.dtype}, which has lost the angles at "
            "far positions. Under FSDP's mixed precision, call fully_shard on the LearnedRotary "
            "first, with no param_dtype. In diffusers, list it in _keep_in_fp32_modules. To go on "
            "with the rounded values, call its .float()"
        )
    checks.operand("frequencies", frequencies, (torch.float32, torch.float64), args.q.device)
    spec, shape = parse(args.spec), tuple(frequencies.shape)
    axes, pairs = spec.num_axes, spec.dim // 2
    fits_axes = len(shape) in (1, 2) if axes is None else len(shape) == 3 and shape[0] == axes
    if not fits_axes or shape[-1] != pairs:
        allowed = f"({pairs},) or (heads, {pairs})" if axes is None else f"({axes}, heads, {pairs})"
        raise ValueError(f"frequencies must have shape {allowed}, got {shape}")
    heads, dim = frequency_heads(frequencies), frequency_head_dim(args)
    for x in args.inputs():
        name = x.name
        if x.shape[-1] > MAX_NORM_CHANNELS:
            raise ValueError(
                f"{name} must have at most {MAX_NORM_CHANNELS} channels for a LearnedRotary, "
                f"got {x.shape[-1]}"
            )
        if heads == 1:
            continue
        if dim is None:
            raise ValueError(
                f"{name} must have four dims, or be (tokens, heads, channels) with seq_dim=0, for "
                f"frequencies of shape {shape}, which go by head; got shape {tuple(x.shape)}"
            )
        if (x.shape[dim] % heads if heads else x.shape[dim]) != 0:
            raise ValueError(
                f"{name} must have a multiple of {heads} heads in dim {dim} for frequencies of "
                f"shape {shape}, got shape {tuple(x.shape)}"
            )
