"""Registers ``rope_out``, which writes into the caller's tensors and returns nothing.

An output may be its input. That is found by address at each call, so a compiler is free to alias
the two or to keep them apart.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.graph import increment_version

from pe_kernels.core import checks, private, private_compile, symbols
from pe_kernels.core.spec import parse, without_start
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.rope import op, overlap, projection, rearrange, reference
from pe_kernels.ops.rope.schema import OUT_SCHEMA, RopeArgs, RopeOutArgs, given


@fx.wrap
@fx.has_side_effect
def rope_out(
    q: Tensor, k: Tensor | None, spec: str, positions: Tensor | None, offset: int | Tensor,
    seq_dim: int | None, out: Tensor | Sequence[Tensor] | None, norm: op.Norm | None = None,
    angles: op.Angles | None = None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    """Runs the op on a user's arguments. FX records it as one node."""
    if out is None:  # FX knows that only when the graph runs
        return op.rope(q, k, spec, positions, offset, seq_dim, norm, angles)
    *values, backend = op.from_user(q, k, spec, positions, offset, seq_dim, norm, angles)
    outs: list[Any] = [out] if k is None else list(out) if isinstance(out, (tuple, list)) else []
    if len(outs) != 1 + (k is not None) or not (
        isinstance(outs[0], Tensor) and isinstance(outs[-1], Tensor)
    ):
        outputs_from_user(out, k is not None)  # raises
    is_plain = not torch.compiler.is_compiling()
    for name, each in zip(("out",) if k is None else ("out[0]", "out[1]"), outs, strict=True):
        if is_plain and each.is_neg():
            raise ValueError(f"{name} must not be a lazily negated view, got one")
        is_plain = is_plain and type(each) is Tensor and not each.requires_grad
        is_plain = is_plain and (torch.is_inference_mode_enabled() or not each.is_inference())
    if is_plain:
        ROPE_OUT.run((*values, False, outs, backend))
    else:
        ROPE_OUT.dispatch(RopeOutArgs._make((*values, False, outs, backend)))
    return outs[0] if k is None else (outs[0], outs[1])


def outputs_from_user(out: Any, has_k: bool) -> list[Tensor]:
    if not has_k:
        return [checks.tensor("out", out)]
    if not isinstance(out, (tuple, list)):
        raise checks.wrong_type("out", out, "a pair of tensors if k is given")
    if len(out) != 2:
        raise ValueError(f"out must hold two tensors if k is given, got {len(out)}")
    return [checks.tensor("out[0]", out[0]), checks.tensor("out[1]", out[1])]


def results(args: RopeArgs) -> list[Tensor]:
    """What ``rope_out`` would write, by ``rope`` and a view."""
    return given(op.ROPE.run(args)) + projection.values(args)


class RopeOut(Op[RopeOutArgs, None]):
    def __init__(self) -> None:
        super().__init__(
            op.PACKAGE,
            OUT_SCHEMA,
            RopeOutArgs,
            reference.rope_out,
            rearrange=rearrange.out,
            jagged=_jagged,
        )
        for backend, cpp_op in self._cpp_ops.items():
            self._eager_cpp_ops[backend] = functools.partial(_write, cpp_op)

    def dispatch(self, args: RopeOutArgs) -> None:
        if not symbols.in_jit_trace():
            return super().dispatch(args)
        # TorchScript loses track of a write to a tensor in a list, and would drop the op.
        overlap.refuse_gradient(args.named_tensors())
        with symbols.reading_sizes():
            self._fake(args)
        _copy(args.out, results(args.rope))

    def _fake(self, args: RopeOutArgs) -> None:
        super()._fake(args)
        overlap.check_traced(args.named_tensors(), len(args.out))
        if not any(map(private.may_be_transformed, args.out)):
            private_compile.guard_aliased_inputs(args.out)

    def _trace_reference(self, args: RopeOutArgs) -> None:
        overlap.refuse_gradient(args.named_tensors())
        self._fake(args)
        reference.rope_out(args)

    def _below_autograd(self, args: RopeOutArgs) -> None:
        if not any(map(_may_be_misplaced, args.out)):
            return super()._below_autograd(args)
        self._compute_and_copy(args)

    def _lower(
        self, mode: Any, op: object, types: object, values: Sequence[Any], kwargs: object
    ) -> None:
        args = RopeOutArgs(*values)
        if not any(map(_may_be_misplaced, args.out)):
            return super()._lower(mode, op, types, values, kwargs)
        with mode:  # in inference mode, where autograd's kernel has not run
            self._compute_and_copy(args)

    def _compute_and_copy(self, args: RopeOutArgs) -> None:
        self._fake(args)
        _copy(args.out, results(args.rope))

    def _compute(self, args: RopeOutArgs) -> None:
        self._check_real(args)
        if not torch.is_inference_mode_enabled() and any(map(Tensor.is_inference, args.out)):
            raise RuntimeError(
                "out must be a normal tensor outside inference mode, got one made inside it"
            )
        in_place = overlap.check(args.named_tensors(), len(args.out))
        backend = self._backend(args)
        increment_version(args.out)
        for each in _rotated_channels(args, in_place) if backend == "reference" else [args]:
            self._run(backend, each)


def _write(cpp_op: Callable[..., None], *values: Any) -> None:
    """The C++ op, and what it cannot do through the stable ABI."""
    cpp_op(*values)
    increment_version(values[-1])


def _rotated_channels(args: RopeOutArgs, in_place: Sequence[bool]) -> list[RopeOutArgs]:
    """Calls that leave alone what a partial rotation in place would copy, as the C++ op does."""
    spec = parse(args.spec)
    if args.norm or spec.start is None or not any(in_place):
        return [args]
    if not all(in_place):
        calls = zip(args.rope.apart(), args.out, in_place, strict=True)
        return [
            each
            for call, out, is_in_place in calls
            for each in _rotated_channels(RopeOutArgs.of(call, [out]), [is_in_place])
        ]
    views = [out.detach().narrow(-1, spec.start, spec.dim) for out in args.out]
    k = None if args.k is None else views[1]
    return [args._replace(q=views[0], k=k, out=views, spec=without_start(args.spec))]


def _may_be_misplaced(out: Tensor) -> bool:
    """Whether a functional graph could write elsewhere than to ``out``.

    Torch records a view that an op writes to by its offset in storage. Inductor replays that from
    the start of the viewed tensor, and all else from the start of the storage, though a later
    call's input may lie elsewhere in it.
    """
    if not private.is_functional(out):
        return False
    if not private_compile.is_for_inductor():
        return True
    base = private.view_base(out)
    return base is not None and not symbols.always_holds(base.storage_offset() == 0)


def _copy(outs: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for out, y in zip(outs, values, strict=True):
        out.copy_(y)


def _jagged(args: RopeOutArgs) -> None:
    """Jagged tensors may have to be rearranged, so the results are computed first and copied."""
    overlap.refuse_gradient(args.named_tensors())
    found = results(args.rope)
    for (name, out), y in zip(args.outputs().items(), found, strict=True):
        checks.dtype(f"the dtype of {name}", out.dtype, (y.dtype,))
        if out.layout != y.layout or out.shape != y.shape:
            raise ValueError(
                f"{name} must have its input's layout and offsets, with no gaps: "
                f"{tuple(y.shape)}, got {tuple(out.shape)}"
            )
    if not torch.compiler.is_dynamo_compiling():
        named = args.named_tensors().items()
        dense = {name: x.values() if x.is_nested else x for name, x in named if x is not None}
        overlap.check_traced(dense, len(found))
    _copy(args.out, found)


ROPE_OUT = RopeOut()
