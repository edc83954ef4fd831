"""From a user's arguments to a call of ``rope`` or ``rope_out``."""

from collections.abc import Sequence
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor, fx

from pe_kernels.core import backends, checks, private
from pe_kernels.ops.common import ranks
from pe_kernels.ops.rope import checks as op_checks
from pe_kernels.ops.rope import rearrange
from pe_kernels.ops.rope.op import ROPE
from pe_kernels.ops.rope.out import ROPE_OUT
from pe_kernels.ops.rope.schema import Outputs, RopeArgs, RopeOutArgs

Args = TypeVar("Args", bound=RopeArgs)

PARAMETERS = ("q_weight", "k_weight", "q_bias", "k_bias")
_LAYER_NORM_EPS = 1e-5  # torch's default


class Norm(TypedDict):
    """Arguments of ``norm_rotate``, not yet checked. It is a dict, since FX looks inside those."""

    kind: str | None
    q_weight: Any
    k_weight: Any
    q_bias: Any
    k_bias: Any
    eps: float | None
    weight_offset: float
    across_heads: bool


class Angles(TypedDict, total=False):
    """The tensors of a ``LearnedRotary`` or of a ``RotaryTable``."""

    frequencies: Tensor
    cos: Tensor
    sin: Tensor


@fx.wrap
@fx.has_side_effect
def rope(
    q: Tensor,
    k: Tensor | None,
    spec: str,
    *,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    norm: Norm | None = None,
    angles: Angles | None = None,
) -> Any:
    """Returns a tensor, or a pair if ``k`` is given."""
    if out is None:
        args = arguments(RopeArgs, q, k, spec, norm, angles)
        args.set_positions(q, positions, offset, seq_dim)
        results = ROPE.run(args) if q.dim() <= ranks.MAX_DIMS else _run_with_more_dims(args)
        return results[0] if k is None else results
    into = arguments(RopeOutArgs, q, k, spec, norm, angles)
    into.set_positions(q, positions, offset, seq_dim)
    into.out = outputs(out, k is not None)
    ROPE_OUT.run(into)
    return out if k is None else tuple(out)


def _run_with_more_dims(args: RopeArgs) -> Outputs:
    """The Python op would serve it too, in four times the time of a small call."""
    if torch.compiler.is_compiling() or (merged := rearrange.by_views(args)) is None:
        return ROPE.run(args)
    try:
        q, k = ROPE.run(merged)
    except ValueError:
        op_checks.rope(args)  # whose message has the caller's own shapes
        raise
    view = private.view_of_temporary
    return view(q, args.q.shape), None if k is None or args.k is None else view(k, args.k.shape)


def arguments(
    cls: type[Args], q: Any, k: Any, spec: str, norm: Norm | None, angles: Angles | None
) -> Args:
    """Checks the types of all but the positions, which are left to be set."""
    args = cls(checks.tensor("x" if norm is None else "q", q), checks.optional_tensor("k", k))
    args.spec, args.backend = spec, backends.state.choice
    if angles is not None:
        for name, x in angles.items():
            setattr(args, name, checks.tensor(name, x))
    if norm is not None:
        _set_norm(args, norm)
    return args


def _set_norm(args: RopeArgs, norm: Norm) -> None:
    kind, eps = norm["kind"], norm["eps"]
    args.norm, args.center = kind is not None, kind == "layer"
    args.q_weight = checks.optional_tensor("q_weight", norm["q_weight"])
    args.k_weight = checks.optional_tensor("k_weight", norm["k_weight"])
    args.q_bias = checks.optional_tensor("q_bias", norm["q_bias"])
    args.k_bias = checks.optional_tensor("k_bias", norm["k_bias"])
    if eps is None:
        dtype = torch.float64 if args.q.dtype == torch.float64 else torch.float32
        eps = _LAYER_NORM_EPS if args.center else torch.finfo(dtype).eps
    args.eps = checks.real("eps", eps)
    args.weight_offset = checks.real("weight_offset", norm["weight_offset"])
    args.across_heads = checks.flag("across_heads", norm["across_heads"])
    if kind is None:
        _check_no_norm(args)
    elif kind != "rms" and kind != "layer":
        error = ValueError if isinstance(kind, str) else TypeError
        raise error(f"norm must be 'rms', 'layer' or None, got {kind!r}")


def _check_no_norm(args: RopeArgs) -> None:
    for name in PARAMETERS:
        if getattr(args, name) is not None:
            raise ValueError(
                f"{name} must be None with norm=None, got a tensor; pass norm='rms' or 'layer'"
            )
    if args.across_heads:
        raise ValueError("across_heads must be False with norm=None, got True")


def outputs(out: Any, has_k: bool) -> list[Tensor]:
    if not has_k:
        return [checks.tensor("out", out)]
    if not isinstance(out, (tuple, list)):
        raise checks.wrong_type("out", out, "a pair of tensors if k is given")
    if len(out) != 2:
        raise ValueError(f"out must hold two tensors if k is given, got {len(out)}")
    return [checks.tensor("out[0]", out[0]), checks.tensor("out[1]", out[1])]
