"""Registers ``rope_out``, which writes into the caller's tensors and returns nothing.

An output may be its input. That is found by address at each call, so a compiler is free to alias
the two or to keep them apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling, is_dynamo_compiling

from pe_kernels.core import checks, private, private_compile, symbols
from pe_kernels.core.spec import parse
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.rope import checks as op_checks
from pe_kernels.ops.rope import op, overlap, rearrange, reference
from pe_kernels.ops.rope.schema import RopeOutArgs, given


class RopeOut(Op[RopeOutArgs, None]):
    """An ``Op`` that also sees to the tensors in ``out``."""

    def run(self, args: RopeOutArgs) -> None:
        if is_compiling():
            if is_dynamo_compiling():
                private_compile.require("out")
            return self.dispatch(args)
        is_plain = True
        for out in args.out:
            if out.is_neg():  # torch would hand the op a copy
                raise ValueError("out must not be a lazily negated view, got one")
            if type(out) is not Tensor or out.requires_grad or _is_read_only(out):
                is_plain = False
        return super().run(args) if is_plain else self.dispatch(args)

    def dispatch(self, args: RopeOutArgs) -> None:
        if not symbols.in_jit_trace():
            return super().dispatch(args)
        # TorchScript loses track of a write to a tensor in a list, and would drop the op.
        overlap.refuse_gradient(args.tensors())
        with symbols.reading_sizes():
            self._fake(args)
        _copy(args.out, op.results(args.as_forward()))

    def _launch(self, backend: str, args: RopeOutArgs) -> None:
        super()._launch(backend, args)
        increment_version(args.out)  # which the stable ABI cannot

    def _autograd(self, args: RopeOutArgs) -> None:
        overlap.refuse_gradient(args.tensors())
        super()._autograd(args)

    def _below_autograd(self, args: RopeOutArgs) -> None:
        if not any(map(_may_be_misplaced, args.out)):
            return super()._below_autograd(args)
        self._compute_and_copy(args)

    def _check_real(self, args: RopeOutArgs) -> None:
        super()._check_real(args)
        if any(map(_is_read_only, args.out)):
            raise RuntimeError(
                "out must be a normal tensor outside inference mode, got one made inside it"
            )
        overlap.check(args.tensors(), len(args.out))

    def _compute_on(self, backend: str, args: RopeOutArgs) -> None:
        spec = parse(args.spec)
        increment_version(args.out)
        if backend != "reference" or args.norm or args.key_heads or spec.start is None:
            return super()._compute_on(backend, args)
        # In place, a partial rotation writes only the channels that it rotates, as a kernel does.
        for each, out, y in zip(args.inputs(), args.out, given(reference.rope(args)), strict=True):
            if out.data_ptr() == each.x.data_ptr():
                out, y = out.narrow(-1, spec.start, spec.dim), y.narrow(-1, spec.start, spec.dim)
            out.copy_(y)

    def _fake(self, args: RopeOutArgs) -> None:
        super()._fake(args)
        overlap.check_traced(args.tensors(), len(args.out))
        if not any(map(private.may_be_transformed, args.out)):
            private_compile.guard_aliased_inputs(args.out)

    def _trace_reference(self, args: RopeOutArgs) -> None:
        overlap.refuse_gradient(args.tensors())
        self._fake(args)
        reference.rope_out(args)

    def _lower(
        self, mode: Any, op: object, types: object, values: Sequence[Any], kwargs: object
    ) -> None:
        args = self._named(self.signature, values)
        if not any(map(_may_be_misplaced, args.out)):
            return super()._lower(mode, op, types, values, kwargs)
        with mode:  # in inference mode, where autograd's kernel has not run
            self._compute_and_copy(args)

    def _compute_and_copy(self, args: RopeOutArgs) -> None:
        self._fake(args)
        _copy(args.out, op.results(args.as_forward()))


def _is_read_only(out: Tensor) -> bool:
    return out.is_inference() and not torch.is_inference_mode_enabled()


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
    overlap.refuse_gradient(args.tensors())
    found = op.results(args.as_forward())
    for (name, out), y in zip(args.outputs().items(), found, strict=True):
        checks.dtype(f"the dtype of {name}", out.dtype, (y.dtype,))
        if out.layout != y.layout or out.shape != y.shape:
            raise ValueError(
                f"{name} must have its input's layout and offsets, with no gaps: "
                f"{tuple(y.shape)}, got {tuple(out.shape)}"
            )
    if not is_dynamo_compiling():
        dense = {name: x.values() if x.is_nested else x for name, x in args.tensors().items()}
        overlap.check_traced(dense, len(found))
    _copy(args.out, found)


ROPE_OUT = RopeOut(
    "rope_out",
    RopeOutArgs,
    "()",
    package=__package__,
    check=op_checks.rope_out,
    allocate=lambda args: None,
    reference=reference.rope_out,
    rearrange=rearrange.out,
    jagged=_jagged,
)
