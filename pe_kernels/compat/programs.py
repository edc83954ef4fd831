"""Opens the programs that 0.1.0 and 0.2.0 exported. They name six ops that are gone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pe_kernels.compat.names import spec_from_json
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.add import schema as add_schema
from pe_kernels.ops.add.op import ADD
from pe_kernels.ops.common.python_op import define
from pe_kernels.ops.common.rows import NO_ENCODING
from pe_kernels.ops.common.tokens import PositionArgs
from pe_kernels.ops.embed.op import EMBED
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward.op import EMBED_BACKWARD
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from pe_kernels.ops.rope.op import ROPE, ROPE_BACKWARD
from pe_kernels.ops.rope.out import ROPE_OUT
from pe_kernels.ops.rope.schema import RopeArgs, given, named_gradients


def _old_op(schema: str) -> Callable[[Callable[..., object]], None]:
    """Defines an op as a composite of today's. The function gets its arguments by name."""

    def register(function: Callable[..., object]) -> None:
        library, parsed = define(schema), torch.parse_schema(schema)
        defaults = {each.name: each.default_value for each in parsed.arguments}

        def kernel(*values: object) -> object:
            return function(**(defaults | dict(zip(defaults, values, strict=False))))

        library.impl(parsed.name, kernel, "CompositeImplicitAutograd")

    return register


@_old_op(
    "encode(Tensor x, Tensor? k, Tensor? ids, Tensor? table, Tensor? positions, Tensor? offsets, "
    "SymInt offset, str encoding, int? seq_dim=None, float scale=1.0, int? padding_idx=None, "
    "bool encode_padding=True, bool sparse=False, bool inverse=False, str? backend=None, "
    "float dropout=0.0, Tensor? seed=None, Tensor? token_numbers=None, Tensor? scales=None) "
    "-> Tensor[]"
)
def _encode(
    x: Tensor, k: Tensor | None, ids: Tensor | None, encoding: str, inverse: bool, **rest: Any
) -> Any:
    spec = spec_from_json(encoding)
    rotates = ids is None and parse(spec).kind == "rotary"
    if inverse and not rotates:
        raise ValueError("inverse must be False, except to rotate without ids, got True")
    if k is not None and not rotates:
        raise ValueError("k must be None, except to rotate without ids, got a tensor")
    if ids is not None:
        return [EMBED.call_python_op(EmbedArgs(ids, x, spec=spec, **rest))]
    if (padding_idx := rest.pop("padding_idx")) is not None:
        raise ValueError(f"padding_idx must be None without ids, got {padding_idx}")
    del rest["encode_padding"], rest["sparse"]  # which are about ids
    args = add_schema.AddArgs(x, spec=spec, **rest)
    if not rotates:
        return [ADD.call_python_op(args)]
    if args.seed is not None:
        raise ValueError("seed must be None to rotate without ids, got a tensor")
    add_schema.check(args.replace(**NO_ENCODING))  # of the options left over
    rotation = RopeArgs(x, k, inverse=inverse, **args.by_name(PositionArgs))
    rotated = given(ROPE.call_python_op(rotation))
    return (
        rotated if args.scales is None and args.scale == 1 else [y * args.factor for y in rotated]
    )


@_old_op(
    "sum_rows(Tensor grad, Tensor ids, SymInt num_rows, ScalarType dtype, float scale=1.0, "
    "SymInt? padding_idx=None, str? backend=None, float dropout=0.0, Tensor? seed=None, "
    "Tensor? token_numbers=None, str? rotation=None, Tensor? positions=None, "
    "Tensor? offsets=None, SymInt offset=0, int? seq_dim=None, Tensor? scales=None) -> Tensor"
)
def _sum_rows(rotation: str | None, **rest: Any) -> Any:
    spec = NONE if rotation is None else spec_from_json(rotation)
    return EMBED_BACKWARD.call_python_op(EmbedBackwardArgs(spec=spec, **rest))


_POSITIONS = "Tensor? positions, Tensor? offsets, SymInt offset, str encoding, int? seq_dim=None"
_NORM = "float eps=1e-06, float weight_offset=0.0, bool across_heads=False"


def _norm(encoding: str, **rest: Any) -> RopeArgs:
    return RopeArgs(spec=spec_from_json(encoding), norm=True, **rest)


@_old_op(
    f"norm_rotate(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, {_POSITIONS}, {_NORM}, "
    "str? backend=None) -> Tensor[]"
)
def _norm_rotate(**arguments: Any) -> Any:
    return given(ROPE.call_python_op(_norm(**arguments)))


@_old_op(
    "norm_rotate_backward(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor q_grad, "
    f"Tensor? k_grad, {_POSITIONS}, {_NORM}, bool wants_q=True, bool wants_q_weight=False, "
    "bool wants_k=False, bool wants_k_weight=False, str? backend=None) -> Tensor[]"
)
def _norm_rotate_backward(q_grad: Tensor, k_grad: Tensor | None, **rest: Any) -> list[Tensor]:
    wanted = [name for name in ("q", "q_weight", "k", "k_weight") if rest.pop(f"wants_{name}")]
    args = _norm(**rest).as_backward(wanted, q_grad=q_grad, k_grad=k_grad)
    found = named_gradients(ROPE_BACKWARD.call_python_op(args))
    return [found[name] for name in wanted]


@_old_op(
    f"rotate_out(Tensor x, Tensor? k, Tensor(a!) out, Tensor(b!)? k_out, {_POSITIONS}, "
    "str? backend=None) -> ()"
)
def _rotate_out(x: Tensor, out: Tensor, k_out: Tensor | None, encoding: str, **rest: Any) -> None:
    args = RopeArgs(x, spec=spec_from_json(encoding), **rest)
    ROPE_OUT.call_python_op(args.into(given((out, k_out))))


@_old_op(
    "norm_rotate_out(Tensor q, Tensor? k, Tensor(a!) out, Tensor(b!)? k_out, Tensor? q_weight, "
    f"Tensor? k_weight, {_POSITIONS}, {_NORM}, str? backend=None) -> ()"
)
def _norm_rotate_out(out: Tensor, k_out: Tensor | None, **rest: Any) -> None:
    ROPE_OUT.call_python_op(_norm(**rest).into(given((out, k_out))))
