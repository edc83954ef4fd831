"""Streams, such as text and image: a call for each, at its place in the joined sequence."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from pe_kernels.core import checks, private, symbols
from pe_kernels.core.angles import signed
from pe_kernels.core.spec import NONE
from pe_kernels.ops.common import tokens
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import angles, joined, op, overlap
from pe_kernels.ops.rope import checks as op_checks
from pe_kernels.ops.rope.call import PARAMETERS, Angles, Norm, arguments, outputs
from pe_kernels.ops.rope.schema import RopeArgs, given, name_outputs


def listed(name: str, value: Any) -> list[Any]:
    """The streams of an argument. A tensor is one."""
    streams = list(value) if isinstance(value, (list, tuple)) else [value]
    if not streams:
        raise ValueError(f"{name} must hold at least one stream, got an empty list")
    return streams


def firsts(q: Any, k: Any) -> tuple[Any, Any]:
    """The first stream of each, where q is a list."""
    if k is not None and not isinstance(k, (list, tuple)):
        raise checks.wrong_type("k", k, "a list if q is one, or None")
    return listed("q", q)[0], listed("k", k)[0]


@fx.wrap
@fx.has_side_effect
def rope_streams(
    q: Sequence[Tensor],
    k: Sequence[Tensor] | None,
    spec: str,
    *,
    positions: Tensor | None = None,
    offset: int | Tensor = 0,
    seq_dim: int | None = None,
    out: Any = None,
    norm: Norm,
    angles: Angles | None = None,
) -> Any:
    """``call.rope`` for lists."""
    calls = calls_for("q", q, k, spec, norm, angles)
    for call in calls:
        call.set_positions(call.q, positions, offset, seq_dim)
    results = run(placed("q", calls))
    if out is not None:
        results = _copied(results, outputs(out, k is not None), calls)
    return results[0] if k is None else results


def calls_for(
    name: str,
    q: Sequence[Tensor],
    k: Sequence[Tensor] | None,
    spec: str,
    norm: Norm,
    angles: Angles | None,
) -> list[RopeArgs]:
    """A call for each stream, with no positions yet. One weight or bias serves all."""
    options: dict[str, Any] = {"k": k, **norm}
    lists = {}
    for other in ("k", *PARAMETERS):
        if isinstance(options[other], (list, tuple, nn.ParameterList)):
            lists[other] = list(options[other])
            if len(lists[other]) != len(q):
                raise ValueError(
                    f"{other} must have an entry for each of the {len(q)} streams of {name}, "
                    f"got {len(lists[other])}"
                )
    calls = []
    for n, x in enumerate(q):
        own: Any = options | {other: each[n] for other, each in lists.items()}
        checks.tensor(f"{name}[{n}]", x)
        if k is not None:
            checks.tensor(f"k[{n}]", own["k"])
        calls.append(arguments(RopeArgs, x, own.pop("k"), spec, own, angles))
    return calls


def run(calls: Sequence[RopeArgs]) -> tuple[Tensor, ...]:
    """The outputs of calls that have been ``placed``, joined along the sequence."""
    tensors = [x for call in calls for x in call.tensors().values()]
    subclassed = [x for x in tensors if type(x) is not Tensor and type(x) is not nn.Parameter]
    if any(x.layout == torch.jagged or private.is_dtensor(x) for x in subclassed):
        return joined.cat(calls, [_of_subclasses(call) for call in calls])
    if torch.compiler.is_dynamo_compiling() and not symbols.is_exporting():
        from pe_kernels.ops.rope import in_graph

        return in_graph.run(*[call.by_name() for call in calls])  # type: ignore[no-any-return]
    return joined.run(calls)


def _of_subclasses(call: RopeArgs) -> Sequence[Tensor]:
    """Jagged tensors and DTensors."""
    if not call.key_heads:
        return op.results(call)
    if any(x.layout == torch.jagged for x in call.tensors().values()):
        dense, rows = op.without_jagged(call)
        return [rows.wrap(y) for y in run([dense])]
    from pe_kernels.ops.common import dtensor

    return dtensor.run_rule(__package__, "split", call)  # type: ignore[no-any-return]


def placed(name: str, calls: list[RopeArgs]) -> list[RopeArgs]:
    """Each with its own part of the positions or of the table."""
    if len(calls) == 1:
        return calls
    first = calls[0]
    with symbols.reading_sizes() if symbols.in_jit_trace() else contextlib.nullcontext():
        tokens.check_seq_dim(name, first.q, first.seq_dim, has_channels=True)
        where = Tokens.of_rows(first.q, first)
        _check_alike(name, [call.q for call in calls], where.seq)
        _check_alike("k", given([call.k for call in calls]), where.seq)
        lengths = [call.q.shape[where.seq] for call in calls]
        cuts = _dims_to_cut(first, where, sum(lengths))
    pieces = {x: getattr(first, x).split_with_sizes(lengths, dim) for x, dim in cuts.items()}
    result, start = [], 0
    for n, (call, length) in enumerate(zip(calls, lengths, strict=True)):
        place: dict[str, Any] = {x: each[n] for x, each in pieces.items()}
        if first.spec != NONE and first.cos is None and first.positions is None:
            offset = call.offset + start
            is_number = type(offset) is int and not symbols.varies(offset)
            place["offset"] = signed(offset, 64) if is_number else offset  # as a position wraps
        result.append(call.replace(**place))
        start = start + length
    return result


def _check_alike(name: str, streams: Sequence[Tensor], seq: int) -> None:
    for n, x in enumerate(streams):
        if x.is_nested:
            raise TypeError(f"{name}[{n}] must be a dense tensor to be joined, got a nested one")
        checks.operand(f"{name}[{n}]", x, (streams[0].dtype,), streams[0].device)
        sizes = [(*each.shape[:seq], *each.shape[seq + 1 :]) for each in (x, streams[0])]
        if x.dim() <= seq or symbols.differ(*sizes):
            raise ValueError(
                f"{name}[{n}] must have the sizes of {name}[0], {tuple(streams[0].shape)}, in "
                f"every dim but the sequence, which is dim {seq}, got {tuple(x.shape)}"
            )


def _dims_to_cut(call: RopeArgs, where: Tokens, length: int) -> dict[str, int]:
    """Of the arguments that go by token, the dim of each that is over the sequence."""
    found, shape = {}, (*where.shape[: where.seq], length, *where.shape[where.seq + 1 :])
    if call.spec != NONE and call.cos is None:  # so that an error shows the sizes before the cut
        where._replace(shape=shape).check_sizes()
    for name, x in (("positions", call.positions), ("cos", call.cos), ("sin", call.sin)):
        if x is None:
            continue
        dims = list(where.position_dims() if name == "positions" else angles.table_dims(call))
        dim = dims.index(where.seq) if where.seq in dims else 0
        size = x.shape[dim] if dim < x.dim() else -1
        if name != "positions" and call.table_broadcasts() and symbols.always_holds(size == 1):
            continue
        if symbols.holds(size != length):
            raise ValueError(
                f"{name} must cover the {length} tokens of the joined streams, along its dim "
                f"{dim}, got shape {tuple(x.shape)}"
            )
        found[name] = dim
    return found


def _copied(
    results: Sequence[Tensor], outs: Sequence[Tensor], calls: Sequence[RopeArgs]
) -> tuple[Tensor, ...]:
    """``out`` may overlap any stream, so all are read before it is written."""
    named = name_outputs(outs)
    for call in calls:
        overlap.refuse_gradient(named | call.tensors())
    op_checks.outputs(named, [tuple(y.shape) for y in results], results[0])
    if not torch.compiler.is_dynamo_compiling():
        overlap.check_traced(named, len(outs))
    return tuple([out.copy_(y) for out, y in zip(outs, results, strict=True)])
