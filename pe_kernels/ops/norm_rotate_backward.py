"""``norm_rotate_backward``: the gradients of ``norm_rotate``, from its inputs and its outputs' own.

It gives those that are wanted, in the order q, q's weight, k, k's weight. With ``g`` turned back,
``r`` the inverse RMS and ``n = x * r``, they are ``r * (w * g - n * mean(w * g * n))`` and the sum
of ``g * n``. Its own derivatives come from that formula.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.backends.base import KernelBackend, Launch, launch_zeros
from pe_kernels.backends.binding import Binding
from pe_kernels.core import checks, interface, layouts, symbols
from pe_kernels.core.interface import NormOperand, NormSizes
from pe_kernels.core.layouts import Layout
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops import formulas, geometry, norms
from pe_kernels.ops.define import define
from pe_kernels.ops.parts import Fetch, Fit, Parts

_DATA = ("q", "k", "q_weight", "k_weight", "q_grad", "k_grad")
# Bounds on the partial sums of a weight's gradient.
_MAX_FLOATS = 2**22
_MAX_CHUNKS = 2048
_MIN_TERMS = 8  # in a sum


class NormRotateBackward(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_grad: Tensor
    k_grad: Tensor | None
    positions: Tensor | None
    offsets: Tensor | None
    offset: int
    encoding: str
    seq_dim: int | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    across_heads: bool = False
    wants_q: bool = True
    wants_q_weight: bool = False
    wants_k: bool = False
    wants_k_weight: bool = False
    backend: str | None = None

    def wants(self, side: norms.Side) -> tuple[bool, bool]:
        """The gradient of its input, and that of its weight."""
        if side.name == "q":
            return self.wants_q, self.wants_q_weight
        return self.wants_k, self.wants_k_weight

    def grad(self, side: norms.Side) -> Tensor:
        """That of its output."""
        return self.q_grad if side.name == "q" or self.k_grad is None else self.k_grad


def norm_rotate_backward(call: NormRotateBackward) -> list[Tensor]:
    return _OP.route(call)


def _check(call: NormRotateBackward) -> None:
    norms.check(call)
    if (call.k is None) != (call.k_grad is None):
        raise ValueError("k_grad must be given exactly when k is, got only one of them")
    for name in ("k", "q_weight", "k_weight"):
        if getattr(call, f"wants_{name}") and getattr(call, name) is None:
            raise ValueError(f"wants_{name} must be False without {name}, got True")
    for side in norms.sides(call):
        checks.operand(f"{side.name}_grad", call.grad(side), (call.q.dtype,), call.q.device)
        if not any(call.wants(side)):
            raise ValueError(f"wants_{side.name} or wants_{side.name}_weight must be True")


def _lay_out(call: NormRotateBackward) -> list[Layout]:
    norms.check_sizes(call)
    wanted = []
    for side in norms.sides(call):
        (name, x, weight), (wants_x, wants_weight) = side, call.wants(side)
        if symbols.differ(call.grad(side).shape, x.shape):
            raise ValueError(
                f"{name}_grad must have the shape of {name}, {tuple(x.shape)}, "
                f"got {tuple(call.grad(side).shape)}"
            )
        if wants_x:
            wanted.append(layouts.like(x))
        if wants_weight and weight is not None:
            wanted.append(layouts.contiguous(tuple(weight.shape), weight.dtype))
    return wanted


def _formula(call: NormRotateBackward, fetch: Fetch) -> list[Tensor]:
    work, sides = formulas.working_dtype(call.q, call.q_weight, call.k_weight), norms.sides(call)
    grads = [call.grad(side).to(work) for side in sides]
    if call.encoding != NONE:
        tokens = norms.tokens_of(call, call.q)
        grads = formulas.rotate(grads, tokens, parse(call.encoding), fetch, inverse=True)
    results = []
    for side, grad in zip(sides, grads, strict=True):
        x, (wants_x, wants_weight) = side.x.to(work), call.wants(side)
        r = norms.inverse_rms(call, x)
        normed = x * r
        if wants_x:
            weighted = norms.weighted(call, side, grad)
            result = r * (weighted - normed * norms.mean(call, weighted * normed))
            results.append(layouts.in_order_of(side.x, result.to(side.x.dtype)))
        if wants_weight and side.weight is not None:
            total = (grad * normed).sum_to_size(norms.weight_shape(call, side))
            results.append(total.reshape(side.weight.shape).to(side.weight.dtype).contiguous())
    return results


def _plan(call: NormRotateBackward, backend: KernelBackend) -> Fit[NormRotateBackward]:
    make_readable = _OP.instead(lambda call: geometry.readable(call, _DATA))
    if not geometry.is_readable(call, ()):
        return lambda call, wanted: make_readable
    results = [
        name for name in ("q", "q_weight", "k", "k_weight") if getattr(call, f"wants_{name}")
    ]
    summed = [name for name in "qk" if f"{name}_weight" in results]
    outputs = [*(f"{name}_out" for name in results), *(f"{name}_partials" for name in summed)]
    device, width = call.q.device, call.q.shape[-1]
    waves = geometry.waves(parse(call.encoding), device)
    binding = Binding(interface.NORM_ROTATE_BACKWARD, call, outputs, waves)
    launcher = backend.launcher(binding, norms.options(call, inverse=True), device)

    def fit(call: NormRotateBackward, wanted: list[Layout]) -> Launch:
        outs = [layouts.like(x) for _, x, _ in norms.sides(call)]
        if (sizes := norms.sizes(call, outs, (call.q_grad, call.k_grad))) is not None:
            return launch_with(sizes, call.across_heads)
        if call.k is not None:
            return _launch_apart
        if call.q.numel() == 0:
            return launch_zeros
        if not geometry.is_readable(call, _DATA):
            return make_readable
        return _OP.instead(lambda call: norms.one_by_one(call, ["q", "q_grad"]))

    def launch_with(sizes: NormSizes, across_heads: bool) -> Launch:
        operands = {
            name: _with_partials(getattr(sizes, name), width, across_heads) for name in summed
        }
        launch = launcher(sizes._replace(**operands))  # type: ignore[arg-type]
        shapes = [(each.partial_rows, width) for each in operands.values()]

        def with_scratch(call: NormRotateBackward, outputs: list[Tensor]) -> int:
            partials = [call.q.new_empty(shape, dtype=torch.float32) for shape in shapes]
            return launch(call, outputs + partials)

        return with_scratch

    return fit


def _with_partials(x: NormOperand, width: int, across_heads: bool) -> NormOperand:
    """Room for enough partial sums to keep a device busy."""
    rows_each = x.heads if across_heads else x.weight_rows
    worth = x.batch * x.length * x.heads // (rows_each * _MIN_TERMS)
    chunks = min(worth, _MAX_CHUNKS, _MAX_FLOATS // (rows_each * width))
    return x._replace(partial_rows=max(chunks, 1) * rows_each)


def _launch_apart(call: NormRotateBackward, outputs: list[Tensor]) -> int:
    for side in norms.sides(call):
        wants_x, wants_weight = call.wants(side)
        alone = call._replace(
            q=side.x, q_weight=side.weight, q_grad=call.grad(side),
            k=None, k_weight=None, k_grad=None,
            wants_q=wants_x, wants_q_weight=wants_weight, wants_k=False, wants_k_weight=False,
        )  # fmt: skip
        count = wants_x + wants_weight
        _OP.fill(alone, outputs[:count])
        outputs = outputs[count:]
    return interface.Status.OK


_OP = define(
    Parts(
        schema="norm_rotate_backward(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, "
        "Tensor q_grad, Tensor? k_grad, Tensor? positions, Tensor? offsets, SymInt offset, "
        "str encoding, int? seq_dim=None, float eps=1e-06, float weight_offset=0.0, "
        "bool across_heads=False, bool wants_q=True, bool wants_q_weight=False, "
        "bool wants_k=False, bool wants_k_weight=False, str? backend=None) -> Tensor[]",
        arguments=NormRotateBackward,
        unplanned=("offset",),
        check=_check,
        lay_out=_lay_out,
        formula=_formula,
        dtypes=norms.dtypes,
        plan=_plan,
        formula_only=(*_DATA, "positions"),
    )
)
