"""Opens the modules, programs and graphs of releases 0.1.0 and 0.2.0.

They wrote an encoding as JSON, which pickled modules, exported programs and pickled FX graphs hold.
The programs also name six ops, and the graphs name the functions of ``pe_kernels.leaves``.
"""

import functools
import json
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx

from pe_kernels import functional
from pe_kernels.core import private
from pe_kernels.core.spec import NONE, Block, Spec, parse
from pe_kernels.embedding import Embedding
from pe_kernels.encoded import Encoded
from pe_kernels.encodings import Axial, Encoding, axial
from pe_kernels.encodings import functional as traced
from pe_kernels.lookup import Lookup
from pe_kernels.ops.add.op import add
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.common.op import define
from pe_kernels.ops.embed.op import embed
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from pe_kernels.ops.rope.op import rope
from pe_kernels.ops.rope.out import rope_out
from pe_kernels.ops.rope.schema import RopeArgs, RopeBackwardArgs, RopeOutArgs, given

_OPS = torch.ops.pe_kernels


@private.constant
def _spec(encoding: str) -> str:
    return _from_json(encoding)


@functools.lru_cache(maxsize=256)
def _from_json(encoding: str) -> str:
    try:
        fields = dict(json.loads(encoding))
        blocks = tuple(Block(**block) for block in fields.pop("blocks", ()))
        return Spec(blocks=blocks, **fields).text()
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(
            f"encoding must describe an encoding, got {encoding[:200]!r}: {error}"
        ) from None


# Pickled modules


def _set_state(encoding: Encoding, state: dict[str, Any]) -> None:
    if isinstance(text := state.get("_text"), str) and text.startswith('{"kind"'):
        state = {name: value for name, value in state.items() if name != "_text"}
        state["_spec"] = _spec(text)
    if isinstance(encoding, Axial) and "_parts" not in state:
        state = state | {"_parts": axial.parts_of(parse(state["_spec"]))}
    super(Encoding, encoding).__setstate__(state)  # type: ignore[no-untyped-call]


def _set_lookup_state(lookup: Lookup, state: dict[str, Any]) -> None:
    """A ``dropout`` or ``seq_dim`` that was assigned to a lookup was stored, and never read."""
    super(Lookup, lookup).__setstate__(state)  # type: ignore[no-untyped-call]
    if type(lookup) in (Embedding, Encoded):  # a subclass may mean something else by them
        for name in {"dropout", "seq_dim"} & state.keys():
            setattr(lookup, name, lookup.__dict__.pop(name))


Encoding.__setstate__ = _set_state  # type: ignore[method-assign,assignment]
Lookup.__setstate__ = _set_lookup_state  # type: ignore[method-assign,assignment]


# Exported programs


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
    spec = _spec(encoding)
    rotates = ids is None and parse(spec).kind == "rotary"
    if inverse and not rotates:
        raise ValueError("inverse must be False, except to rotate without ids, got True")
    if k is not None and not rotates:
        raise ValueError("k must be None, except to rotate without ids, got a tensor")
    if ids is not None:
        return [_OPS.embed.default(*EmbedArgs(ids, x, spec=spec, **rest))]
    if (padding_idx := rest.pop("padding_idx")) is not None:
        raise ValueError(f"padding_idx must be None without ids, got {padding_idx}")
    del rest["encode_padding"], rest["sparse"]  # which are about ids
    args = AddArgs(x, spec=spec, **rest)
    if not rotates:
        return [_OPS.add.default(*args)]
    if args.seed is not None:
        raise ValueError("seed must be None to rotate without ids, got a tensor")
    args._replace(spec=NONE, positions=None, offsets=None).check()  # of the options left over
    place = {name: rest[name] for name in ("positions", "offsets", "offset", "seq_dim", "backend")}
    rotated = given(
        _OPS.rope.default(*_rotation(x, k, encoding, **place)._replace(inverse=inverse))
    )
    if args.scales is None and args.scale == 1:
        return rotated
    return [y * (args.scale if args.scales is None else args.scales) for y in rotated]


@_old_op(
    "sum_rows(Tensor grad, Tensor ids, SymInt num_rows, ScalarType dtype, float scale=1.0, "
    "SymInt? padding_idx=None, str? backend=None, float dropout=0.0, Tensor? seed=None, "
    "Tensor? token_numbers=None, str? rotation=None, Tensor? positions=None, "
    "Tensor? offsets=None, SymInt offset=0, int? seq_dim=None, Tensor? scales=None) -> Tensor"
)
def _sum_rows(rotation: str | None, **rest: Any) -> Any:
    spec = NONE if rotation is None else _spec(rotation)
    return _OPS.embed_backward.default(*EmbedBackwardArgs(spec=spec, **rest))


_POSITIONS = "Tensor? positions, Tensor? offsets, SymInt offset, str encoding, int? seq_dim=None"
_NORM = "float eps=1e-06, float weight_offset=0.0, bool across_heads=False"


def _rotation(x: Tensor, k: Tensor | None, encoding: str, **rest: Any) -> RopeArgs:
    no_norm = {"eps": 0.0, "weight_offset": 0.0, "across_heads": False}
    return _norm(encoding, q=x, k=k, q_weight=None, k_weight=None, **no_norm, **rest)._replace(
        norm=False
    )


def _norm(encoding: str, **rest: Any) -> RopeArgs:
    absent: dict[str, Any] = dict.fromkeys(("q_bias", "k_bias", "frequencies", "cos", "sin"))
    return RopeArgs(
        **absent,
        spec=_spec(encoding),
        norm=True,
        center=False,
        key_heads=0,
        grouped=False,
        inverse=False,
        **rest,
    )


def _write(args: RopeArgs, out: Tensor, k_out: Tensor | None) -> None:
    _OPS.rope_out.default(*RopeOutArgs.of(args, [out] if k_out is None else [out, k_out]))


@_old_op(
    f"norm_rotate(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, {_POSITIONS}, {_NORM}, "
    "str? backend=None) -> Tensor[]"
)
def _norm_rotate(**arguments: Any) -> Any:
    return given(_OPS.rope.default(*_norm(**arguments)))


@_old_op(
    "norm_rotate_backward(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor q_grad, "
    f"Tensor? k_grad, {_POSITIONS}, {_NORM}, bool wants_q=True, bool wants_q_weight=False, "
    "bool wants_k=False, bool wants_k_weight=False, str? backend=None) -> Tensor[]"
)
def _norm_rotate_backward(encoding: str, **rest: Any) -> list[Tensor]:
    wanted = {name: rest.pop(f"wants_{name}") for name in ("q", "k", "q_weight", "k_weight")}
    grads = given((rest.pop("q_grad"), rest.pop("k_grad")))
    args = RopeBackwardArgs.of(
        _norm(encoding, **rest), grads, [*wanted.values(), False, False, False]
    )
    found = dict(zip(wanted, _OPS.rope_backward.default(*args), strict=False))
    return [found[name] for name in ("q", "q_weight", "k", "k_weight") if wanted[name]]


@_old_op(
    f"rotate_out(Tensor x, Tensor? k, Tensor(a!) out, Tensor(b!)? k_out, {_POSITIONS}, "
    "str? backend=None) -> ()"
)
def _rotate_out(out: Tensor, k_out: Tensor | None, **rest: Any) -> None:
    _write(_rotation(**rest), out, k_out)


@_old_op(
    "norm_rotate_out(Tensor q, Tensor? k, Tensor(a!) out, Tensor(b!)? k_out, Tensor? q_weight, "
    f"Tensor? k_weight, {_POSITIONS}, {_NORM}, str? backend=None) -> ()"
)
def _norm_rotate_out(out: Tensor, k_out: Tensor | None, **rest: Any) -> None:
    _write(_norm(**rest), out, k_out)


# Pickled FX graphs, and pickled references to functions that have moved

_leaves = sys.modules["pe_kernels.leaves"] = ModuleType("pe_kernels.leaves")
sys.modules["pe_kernels.norm"] = functional


def _old_leaf(
    name: str, function: Callable[..., Any], encoding_at: int, writes: bool = False
) -> None:
    """``function`` under its old name, with JSON for its argument number ``encoding_at``."""

    def leaf(*values: Any) -> Any:
        spec = _spec(values[encoding_at])
        return function(*values[:encoding_at], spec, *values[encoding_at + 1 :])

    leaf.__module__, leaf.__name__, leaf.__qualname__ = _leaves.__name__, name, name
    setattr(_leaves, name, fx.has_side_effect(leaf) if writes else leaf)


def _norm_rotate_leaf(out: Any, q: Tensor, k: Any, q_weight: Any, k_weight: Any, *rest: Any) -> Any:
    spec, positions, offset, seq_dim, eps, weight_offset, across_heads = rest
    norm = (q_weight, k_weight, None, None, "rms", eps, weight_offset, across_heads)
    return rope_out(q, k, spec, positions, offset, seq_dim, out, norm)


_old_leaf("embed", embed, 2)
_old_leaf("add", add, 1)
_old_leaf("rotate", rope, 2)
_old_leaf("rotate_out", rope_out, 2, writes=True)
_old_leaf("move", traced.move, 1, writes=True)
_old_leaf("norm_rotate", functools.partial(_norm_rotate_leaf, None), 4)
_old_leaf("norm_rotate_out", _norm_rotate_leaf, 5, writes=True)
_old_leaf("table", traced.table, 1)
_old_leaf("cos_sin", traced.cos_sin, 1)
setattr(_leaves, "or_own", traced.or_own)  # noqa: B010
