"""The arguments of ``attention`` and ``attention_backward``, their checks, and their outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pe_kernels.core import checks, private_compile
from pe_kernels.core.symbols import at_least_one, differ, holds
from pe_kernels.ops.common import layouts
from pe_kernels.ops.common.arguments import Arguments, SymInt, working_dtype

DIFFERENTIABLE = ("q", "k", "v", "bias", "attn_mask")
Gradients = tuple[Tensor | None, ...]  # of those


@dataclass
class AttentionArgs(Arguments):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor  # (B or 1, Hq or 1, Sq + Sk - 1), by distance
    attn_mask: Tensor | None = None  # with four dims
    seed: Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0
    causal_offset: SymInt | None = None  # query i sees the keys up to this plus i
    masked_bias: float = -math.inf  # takes the bias's place where a boolean mask is False

    @property
    def working_dtype(self) -> torch.dtype:
        return working_dtype(self.q)


@dataclass(kw_only=True)
class AttentionBackwardArgs(AttentionArgs):
    grad: Tensor
    wanted: Sequence[bool]  # for each of DIFFERENTIABLE


def check_inputs(q: Tensor, k: Tensor, v: Tensor) -> None:
    checks.operand("q", q, checks.FLOATS)
    checks.operand("k", k, (q.dtype,), q.device)
    checks.operand("v", v, (q.dtype,), q.device)
    if not q.dim() == k.dim() == v.dim() == 4 or not shapes_agree(q.shape, k.shape, v.shape):
        raise ValueError(
            "q, k and v must be (B, Hq, Sq, D), (B, Hk, Sk, D) and (B, Hk, Sk, Dv), where Hk "
            f"divides Hq and D > 0, got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )


def shapes_agree(q: torch.Size, k: torch.Size, v: torch.Size) -> bool:
    are_equal = q[0] == k[0] == v[0] and q[3] == k[3] and k[1] == v[1] and k[2] == v[2]
    return are_equal and k[1] > 0 and k[3] > 0 and q[1] % k[1] == 0


def scores_shape(q: Tensor, k: Tensor) -> tuple[int, ...]:
    return *q.shape[:3], k.shape[2]


def broadcasts(shape: Sequence[int], whole: Sequence[int]) -> bool:
    sizes = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and not any(holds(a != b) and holds(a != 1) for a, b in sizes)


def check_mask(name: str, mask: Tensor, q: Tensor, k: Tensor) -> None:
    checks.operand(name, mask, (torch.bool, *checks.FLOATS), q.device)
    if not broadcasts(mask.shape, shape := scores_shape(q, k)):
        raise ValueError(
            f"{name} must broadcast to (B, Hq, Sq, Sk), which is {shape}, got {tuple(mask.shape)}"
        )


def check(args: AttentionArgs) -> None:
    q, k, bias = args.q, args.k, args.bias
    check_inputs(q, k, args.v)
    checks.operand("bias", bias, checks.FLOATS, q.device)
    shape = (*q.shape[:2], at_least_one(q.shape[2] + k.shape[2]) - 1)
    if bias.dim() != 3 or holds(bias.shape[2] != shape[2]) or not broadcasts(bias.shape, shape):
        raise ValueError(
            f"bias must be (B or 1, Hq or 1, Sq + Sk - 1), for {shape}, got {tuple(bias.shape)}"
        )
    if args.attn_mask is not None:
        check_mask("attn_mask", args.attn_mask, q, k)
        if args.attn_mask.dim() != 4:
            raise ValueError(f"attn_mask must have four dims, got {tuple(args.attn_mask.shape)}")
    if checks.probability("dropout", args.dropout):
        checks.operand("seed", args.seed, (torch.int64,), q.device)
        private_compile.keep_seeds()


def check_backward(args: AttentionBackwardArgs) -> None:
    check(args)
    checks.operand("grad", args.grad, (args.q.dtype,), args.q.device)
    if differ(args.grad.shape, shape := (*args.q.shape[:3], args.v.shape[3])):
        raise ValueError(f"grad must have shape {shape}, got {tuple(args.grad.shape)}")
    checks.sequence("wanted", args.wanted, [len(DIFFERENTIABLE)], f"for {DIFFERENTIABLE}")


def wanted_inputs(args: AttentionBackwardArgs) -> dict[str, Tensor]:
    names = zip(DIFFERENTIABLE, args.wanted, strict=True)
    return {name: getattr(args, name) for name, is_wanted in names if is_wanted}


def as_gradients(args: AttentionArgs, found: dict[str, Tensor]) -> Gradients:
    """Each with the dtype and the layout that ``allocate_backward`` promises."""
    inputs = {name: getattr(args, name) for name in found}
    laid = {name: layouts.in_order_of(x, found[name].to(x.dtype)) for name, x in inputs.items()}
    return tuple(map(laid.get, DIFFERENTIABLE))


def allocate(args: AttentionArgs) -> Tensor:
    return layouts.empty_like(args.q, (*args.q.shape[:3], args.v.shape[3]))


def allocate_backward(args: AttentionBackwardArgs) -> Gradients:
    empty = {name: layouts.empty_like(x) for name, x in wanted_inputs(args).items()}
    return tuple(map(empty.get, DIFFERENTIABLE))
