"""The checks of the three ops' arguments. ``csrc/torch/`` refuses the same calls."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from pe_kernels.core import checks, symbols
from pe_kernels.core.spec import MAX_NORM_CHANNELS, NONE, parse
from pe_kernels.ops.common import tokens
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import angles, overlap
from pe_kernels.ops.rope.schema import (
    GRADIENTS,
    RopeArgs,
    RopeBackwardArgs,
    RopeCall,
    RopeOutArgs,
    sources,
)


def rope(args: RopeArgs) -> None:
    _check_inputs(args)
    if args.inverse and (args.norm or args.key_heads):
        raise ValueError("inverse must be False with a norm or with key_heads, got True")


def rope_out(args: RopeOutArgs) -> None:
    rope(args)
    outputs(args.outputs(), args.output_shapes(), args.q)


def rope_backward(args: RopeBackwardArgs) -> None:
    _check_inputs(args)
    _check_gradients(args)
    wanted = args.wanted()
    used = [sources(args.key_heads > 0)[name] for name, x in args.grads().items() if x is not None]
    if (
        len(args.output_mask) != len(GRADIENTS)
        or any(getattr(args, name) is None for name in wanted)
        or any(wanted.isdisjoint(inputs) for inputs in used)
        or not wanted <= {"frequencies"}.union(*used)
    ):
        raise ValueError(
            "output_mask must ask for a gradient that each input has a part in, and for no "
            f"other, in the order {', '.join(GRADIENTS)}, got {args.output_mask}"
        )


def _check_inputs(args: RopeCall) -> None:
    spec, name, q = parse(args.spec), args.name, args.q
    if spec.kind != "rotary" and not ((args.norm or args.key_heads) and spec.kind == "none"):
        raise ValueError(
            f"spec must be a rotation, or with a norm or key_heads none, got a {spec.kind} one"
        )
    checks.operand(name, q, checks.FLOATS)
    if args.key_heads:
        _check_projection(args)
    elif args.grouped:
        raise ValueError("grouped must be False without key_heads, got True")
    angles.check_sources(args)
    if args.cos is not None:
        angles.check_no_positions(args)
    seq_dim = args.seq_dim if args.needs_a_sequence() else -2
    tokens.check_seq_dim(name, q, seq_dim, has_channels=True)
    spec.check_width("each head of qkv" if args.key_heads else name, q.shape[-1])
    tokens.check_dtypes(args, q.device)
    Tokens.of_rows(q, args).check_sizes()
    if args.k is not None:
        _check_k(args, name, args.k)
    elif not args.key_heads and not (args.k_weight is None and args.k_bias is None):
        name = "k_bias" if args.k_weight is None else "k_weight"
        raise ValueError(f"{name} must be None without k, got a tensor")
    angles.check(args)
    parameters = (args.q_weight, args.k_weight, args.q_bias, args.k_bias)
    if args.norm:
        _check_norm(args)
    elif args.across_heads or args.center or any(each is not None for each in parameters):
        raise ValueError(
            "norm must be True with a weight, a bias, center or across_heads, got False"
        )


def outputs(named: Mapping[str, Tensor], shapes: Sequence[tuple[int, ...]], like: Tensor) -> None:
    if len(named) != len(shapes):
        raise ValueError(f"out must hold a tensor for each input, got {len(named)}")
    for (name, out), shape in zip(named.items(), shapes, strict=True):
        checks.operand(name, out, (like.dtype,), like.device)
        if symbols.differ(out.shape, shape):
            raise ValueError(f"{name} must have its input's shape, {shape}, got {tuple(out.shape)}")
        overlap.check_strides(name, out)


def _check_gradients(args: RopeBackwardArgs) -> None:
    if args.key_heads:
        if all(each is None for each in args.grads().values()):
            raise ValueError("q_grad, k_grad or v_grad must be given, got none of them")
    elif args.q_grad is None or (args.k is None) != (args.k_grad is None):
        raise ValueError("q_grad must be given, and k_grad exactly when k is")
    elif args.v_grad is not None:
        raise ValueError("v_grad must be None without key_heads, got a tensor")
    elif not args.norm and args.frequencies is None:
        raise ValueError("norm must be True without frequencies or key_heads, got False")
    for (name, grad), shape in zip(args.grads().items(), args.output_shapes(), strict=False):
        if grad is not None:
            checks.operand(f"{name}_grad", grad, (args.q.dtype,), args.q.device)
            if symbols.differ(grad.shape, shape):
                raise ValueError(
                    f"{name}_grad must have the shape of {name}, {shape}, got {tuple(grad.shape)}"
                )


def _check_projection(args: RopeCall) -> None:
    shape, key_heads = tuple(args.q.shape), args.key_heads
    if len(shape) != 4 or args.seq_dim not in (0, 1) or args.k is not None:
        raise ValueError(
            "with key_heads, qkv must have four dims and a seq_dim of 0 or 1, and come with no k, "
            f"got shape {shape} and seq_dim={args.seq_dim}"
        )
    if not 0 < 2 * key_heads < shape[2] or (args.grouped and shape[2] % key_heads != 0):
        raise ValueError(
            "key_heads must be at least 0 and under half of the heads, and divide them if grouped, "
            f"got {key_heads} for shape {shape}"
        )
    if shape[3] > MAX_NORM_CHANNELS:
        raise ValueError(
            f"each head of qkv must have at most {MAX_NORM_CHANNELS} channels, got {shape[3]}"
        )


def _check_k(args: RopeCall, name: str, k: Tensor) -> None:
    """That it has the tokens of q, with any number of heads."""
    checks.operand("k", k, (args.q.dtype,), args.q.device)
    spec, where, shape = parse(args.spec), Tokens.of_rows(args.q, args), args.q.shape
    shared, parts = [-1], " and channels"
    if args.spec != NONE and spec.start is not None:
        shared, parts = [], ""
    if args.spec != NONE and args.needs_a_sequence():
        shared.append(where.seq)
        parts = ", batch, length and channels" if spec.start is None else ", batch and length"
        if len(shape) > 2 and not where.is_packed():
            shared.append(where.batch)
    if k.dim() != len(shape) or any(symbols.holds(shape[d] != k.shape[d]) for d in shared):
        raise ValueError(
            f"k must have the rank{parts} of {name}, {tuple(shape)}, got {tuple(k.shape)}"
        )
    spec.check_width("k", k.shape[-1])


def _check_norm(args: RopeCall) -> None:
    if not 0 <= args.eps < math.inf:
        raise ValueError(f"eps must be finite and at least 0, got {args.eps}")
    if not -math.inf < args.weight_offset < math.inf:
        raise ValueError(f"weight_offset must be finite, got {args.weight_offset}")
    has_heads = args.q.dim() == 4 and args.seq_dim is not None
    if args.across_heads and not has_heads:
        raise _needs_heads("across_heads=True", args)
    for each in args.inputs():
        width = each.shape[-1]
        heads = each.shape[angles.head_dim(args)] if has_heads else None
        channels = width * heads if args.across_heads and heads is not None else width
        if channels > MAX_NORM_CHANNELS:
            raise ValueError(
                f"{each.name} must have at most {MAX_NORM_CHANNELS} channels under one mean, "
                f"got {channels}"
            )
        for kind, parameter in (("weight", each.weight), ("bias", each.bias)):
            if parameter is not None:
                checks.operand(f"{each.name}_{kind}", parameter, checks.FLOATS, args.q.device)
                if each.goes_by_head(parameter):
                    _check_weight_per_head(args, f"{each.name}_{kind}", parameter, heads, width)


def _check_weight_per_head(
    args: RopeCall, name: str, weight: Tensor, heads: int | None, width: int
) -> None:
    shape = tuple(weight.shape)
    if heads is None:
        wrong = f"{name} must have shape ({width},), got {shape}"
        if len(shape) == 2 or (width and weight.numel() % width == 0):
            raise _needs_heads(f"{wrong}. One for each head", args)
        raise ValueError(wrong)
    if shape != ((heads, width) if len(shape) == 2 else (heads * width,)):
        raise ValueError(
            f"{name} must have shape ({width},), ({heads}, {width}) or ({heads * width},), "
            f"got {shape}"
        )


def _needs_heads(what: str, args: RopeCall) -> ValueError:
    return ValueError(
        f"{what} needs q with four dims and a seq_dim, to tell which dim holds the heads, got "
        f"shape {tuple(args.q.shape)} and seq_dim={args.seq_dim}. Pass packed (tokens, heads, "
        "channels) input as q[None], with seq_dim=1"
    )
