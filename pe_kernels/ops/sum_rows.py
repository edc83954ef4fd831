"""``sum_rows``: the gradient of a lookup. For each id, ``scale`` times the sum of its rows.

Its own gradient is a lookup, so derivatives of any order run on the kernels.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pe_kernels.backends.base import KernelBackend, Launch, launch_zeros
from pe_kernels.backends.binding import Binding
from pe_kernels.core import checks, interface, layouts
from pe_kernels.core.interface import Chunks, GradientRows, SortedSizes, SumOptions, SumSizes
from pe_kernels.core.layouts import Layout
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops import formulas, geometry
from pe_kernels.ops.define import define
from pe_kernels.ops.parts import Fetch, Fit, Parts

_MAX_CHUNKS = 1024  # bounds a GPU's scratch for partial sums
_MIN_CHUNK_SHIFT = 4


class SumRows(NamedTuple):
    grad: Tensor
    ids: Tensor
    num_rows: int
    dtype: torch.dtype
    scale: float = 1.0
    padding_idx: int | None = None
    backend: str | None = None

    @property
    def skipped_id(self) -> int:
        """The id whose row stays zero, or -1."""
        return -1 if self.padding_idx is None else self.padding_idx % self.num_rows


def sum_rows(call: SumRows) -> Tensor:
    (total,) = _OP.route(call)
    return total


def _check(call: SumRows) -> None:
    checks.operand("grad", call.grad, checks.FLOATS)
    checks.operand("ids", call.ids, checks.IDS, call.grad.device)
    checks.dtype("dtype", call.dtype, checks.FLOATS)
    checks.integer("num_rows", call.num_rows, 0)
    if call.grad.dim() != call.ids.dim() + 1:
        raise _misfit(call)
    parse(NONE).check_width("grad", call.grad.shape[-1])
    if call.padding_idx is not None:
        checks.padding_index(call.padding_idx, call.num_rows)


def _lay_out(call: SumRows) -> list[Layout]:
    if call.grad.shape[:-1] != call.ids.shape:
        raise _misfit(call)
    checks.addressable(call.ids, call.num_rows)
    return [layouts.contiguous((call.num_rows, call.grad.shape[-1]), call.dtype)]


def _misfit(call: SumRows) -> ValueError:
    return ValueError(
        f"grad must have the shape of ids, {tuple(call.ids.shape)}, and a dim of channels, "
        f"got {tuple(call.grad.shape)}"
    )


def _formula(call: SumRows, fetch: Fetch) -> list[Tensor]:
    grad = call.grad.reshape(call.ids.numel(), call.grad.shape[-1])
    grad = grad.to(torch.float64 if call.dtype == torch.float64 else formulas.working_dtype(grad))
    ids = call.ids.reshape(-1).long()
    total = grad.new_zeros(call.num_rows, grad.shape[1])
    ids = ids.masked_fill(ids < 0, call.num_rows)  # or they would count from the end
    try:
        # Each of these adds in a fixed order only on its own kind of device.
        if grad.is_cpu:
            total = total.index_add(0, ids, grad)
        else:
            total = total.index_put((ids,), grad, accumulate=True)
    except (IndexError, RuntimeError) as error:
        if grad.is_cpu and "out of" in str(error):
            raise checks.out_of_range("ids", call.ids, call.num_rows) from None
        raise
    total = total * call.scale
    if call.padding_idx is not None:
        total[call.skipped_id].zero_()
    return [total.to(call.dtype)]


def _save(ctx: Any, call: SumRows, outputs: list[Tensor]) -> None:
    ctx.save_for_backward(call.ids)
    ctx.scale, ctx.skipped_id, ctx.dtype = call.scale, call.skipped_id, call.grad.dtype


def _gradient(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    from pe_kernels.ops.encode import look_up  # which imports this file

    (ids,) = ctx.saved_tensors
    rows = look_up(grad, ids, ctx.backend, scale=ctx.scale)
    if ctx.skipped_id >= 0:
        rows = rows.masked_fill((ids == ctx.skipped_id).unsqueeze(-1), 0)
    return {"grad": rows.to(ctx.dtype)}


def _plan(call: SumRows, backend: KernelBackend) -> Fit[SumRows]:
    for_rows = (_plan_sorted if backend.has_gpu_kernels else _plan_direct)(call, backend)

    def fit(call: SumRows, wanted: list[Layout]) -> Launch:
        if call.grad.numel() == 0:
            return launch_zeros
        if not (geometry.has_dense_channels(call.grad) and call.ids.is_contiguous()):
            return _OP.instead(_readable)
        rows = _gradient_rows(call)
        if rows is None:
            return _OP.instead(lambda call: call._replace(grad=call.grad.contiguous()))
        return for_rows(rows)  # type: ignore[no-any-return]

    return fit


def _readable(call: SumRows) -> SumRows:
    return call._replace(grad=geometry.with_dense_channels(call.grad), ids=call.ids.contiguous())


def _gradient_rows(call: SumRows) -> GradientRows | None:
    """None where the gradient has more than three independent dims before its channels."""
    each_dim = zip(call.ids.stride(), call.grad.stride(), call.ids.shape, strict=False)
    dims = geometry.merged([(*strides, size) for *strides, size in each_dim if size != 1])  # type: ignore[misc]
    if len(dims) > 3:
        return None
    _, strides, (_, middle, inner) = zip(*[geometry.UNIT] * (3 - len(dims)), *dims, strict=True)
    return GradientRows(call.ids.numel(), middle, inner, *strides)


def _options(call: SumRows, id_dtype: torch.dtype) -> SumOptions:
    return SumOptions(
        type=geometry.type_of(call.grad),
        out_type=geometry.type_of(call.dtype),
        id_type=geometry.type_of(id_dtype),
        width=call.grad.shape[-1],
        rows=call.num_rows,
        skipped_id=call.skipped_id,
    )


def _plan_direct(call: SumRows, backend: KernelBackend) -> Any:
    """The CPU's kernel groups the tokens itself."""
    binding = Binding(interface.SUM_ROWS, call, ["out"])
    launcher = backend.launcher(binding, _options(call, call.ids.dtype), call.grad.device)
    return lambda rows: launcher(SumSizes(rows))


class _Sorted(NamedTuple):
    """The call that a GPU's kernels get."""

    grad: Tensor
    ids: Tensor
    order: Tensor
    starts: Tensor
    scale: float


def _plan_sorted(call: SumRows, backend: KernelBackend) -> Any:
    """Sorts the tokens by id, on the device and without waiting for it."""
    # Narrow ids take half the radix passes.
    id_dtype, count = torch.int32 if call.num_rows < 2**31 else torch.int64, call.num_rows
    example = _Sorted(call.grad, call.ids, call.ids, call.ids, call.scale)
    binding = Binding(interface.SUM_SORTED_ROWS, example, ["out", "partials"])
    launcher = backend.launcher(binding, _options(call, id_dtype), call.grad.device)

    def for_rows(rows: GradientRows) -> Launch:
        stride = math.gcd(rows.outer_stride, rows.middle_stride, rows.inner_stride)
        shift = max(_MIN_CHUNK_SHIFT, ((rows.tokens - 1) // _MAX_CHUNKS).bit_length())
        chunks = ((rows.tokens - 1) >> shift) + 1
        launch_sorted = launcher(SortedSizes(Chunks(rows.tokens, shift, stride)))

        def launch(call: SumRows, outputs: list[Tensor]) -> int:
            ids = call.ids.view(-1)
            if ids.element_size() > id_dtype.itemsize:
                ids = ids.clamp(-1, count)  # a bad id stays bad
            ids, order = ids.to(id_dtype).sort(stable=True)
            bounds = torch.arange(count + 1, dtype=id_dtype, device=ids.device)
            starts = torch.searchsorted(ids, bounds)
            if rows.inner != rows.tokens and stride:
                rest = order // rows.inner
                order = (
                    rest // rows.middle * (rows.outer_stride // stride)
                    + rest % rows.middle * (rows.middle_stride // stride)
                    + order % rows.inner * (rows.inner_stride // stride)
                )
            partials = ids.new_empty((chunks, 2, call.grad.shape[-1]), dtype=torch.float32)
            tokens = _Sorted(call.grad, ids, order, starts, call.scale)
            return launch_sorted(tokens, [*outputs, partials])

        return launch

    return for_rows


def _blame(call: SumRows, status: int) -> Exception | None:
    if status == interface.Status.BAD_ID:
        return checks.out_of_range("ids", call.ids, call.num_rows)
    return None


_OP = define(
    Parts(
        schema="sum_rows(Tensor grad, Tensor ids, SymInt num_rows, ScalarType dtype, "
        "float scale=1.0, SymInt? padding_idx=None, str? backend=None) -> Tensor",
        arguments=SumRows,
        unplanned=("scale",),
        check=_check,
        lay_out=_lay_out,
        formula=_formula,
        dtypes=lambda call: [call.grad.dtype, call.dtype],
        plan=_plan,
        blame=_blame,
        save=_save,
        gradient=_gradient,
    )
)
