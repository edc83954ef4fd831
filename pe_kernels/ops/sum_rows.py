"""``sum_rows``: the gradient of a lookup. For each id, ``scale`` times the sum of its rows.

Each row is first masked as dropout masked it, and turned back if the lookup rotated. The op's own
gradient is that lookup, so derivatives of any order run on the kernels.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pe_kernels.backends.base import KernelBackend, Launch, Launcher, launch_zeros
from pe_kernels.backends.binding import Binding
from pe_kernels.core import checks, interface, layouts, private, symbols
from pe_kernels.core.interface import (
    Chunks,
    GradientRows,
    SumOptions,
    SumSizes,
    TokenPlaces,
    TokenSizes,
)
from pe_kernels.core.layouts import Layout
from pe_kernels.core.spec import NONE, Spec, parse
from pe_kernels.ops import formulas, geometry, grouping
from pe_kernels.ops.define import define
from pe_kernels.ops.dropout import Dropout
from pe_kernels.ops.parts import Fetch, Fit, Parts
from pe_kernels.ops.tokens import Tokens, check_indices, check_seq_dim

_MAX_CHUNKS = 1024  # bounds a GPU's scratch for partial sums
_MIN_CHUNK_SHIFT = 4
_SAVED = ("seed", "token_numbers", "positions", "offsets", "scales")


class SumRows(NamedTuple):
    grad: Tensor
    ids: Tensor
    num_rows: int
    dtype: torch.dtype
    scale: float = 1.0
    padding_idx: int | None = None
    backend: str | None = None
    dropout: float = 0.0
    seed: Tensor | None = None
    token_numbers: Tensor | None = None
    rotation: str | None = None  # a Spec's text
    positions: Tensor | None = None
    offsets: Tensor | None = None
    offset: int = 0
    seq_dim: int | None = None
    scales: Tensor | None = None

    @property
    def skipped_id(self) -> int:
        """The id whose row stays zero, or -1."""
        return -1 if self.padding_idx is None else self.padding_idx % self.num_rows

    @property
    def spec(self) -> Spec:
        return parse(NONE if self.rotation is None else self.rotation)

    def tokens(self) -> Tokens:
        return Tokens.of_ids(self.ids, self, self.spec)


def sparse_sums(call: SumRows) -> Tensor:
    """The same sums as a sparse tensor, in which each id's is whole, in one row."""
    ids, skipped_id, shape = call.ids, call.skipped_id, (call.num_rows, call.grad.shape[-1])
    is_readable = private.is_free_to_read(ids)
    if is_readable:
        rows, places = ids.unique(return_inverse=True)
        if skipped_id >= 0 and (rows == skipped_id).any():
            rows, places = rows[rows != skipped_id], places - (ids > skipped_id).long()
    else:  # a row for each token, of which an id's later ones stay zero
        rows = ids.reshape(-1).sort().values
        places = torch.searchsorted(rows, ids.contiguous())
    call = call._replace(ids=places, num_rows=_rounded_up(rows.shape[0]), padding_idx=None)
    sums = sum_rows_except(call, None if skipped_id < 0 else ids == skipped_id)[: rows.shape[0]]
    return torch.sparse_coo_tensor(
        rows.long()[None], sums, shape, is_coalesced=is_readable, check_invariants=False
    )


def _rounded_up(count: int) -> int:
    """By an eighth at most. Each number of rows takes a plan, and every batch has another."""
    if type(count) is not int:
        return count
    step = 1 << max(count.bit_length() - 4, 0)
    return -(-count // step) * step


def sum_rows_except(call: SumRows, left_out: Tensor | None) -> Tensor:
    """Leaves out the tokens that are marked. They go to one more row, which is dropped."""
    if left_out is None:
        return sum_rows(call)
    rows, ids = call.num_rows, call.ids.masked_fill(left_out, call.num_rows)
    return sum_rows(call._replace(ids=ids, num_rows=rows + 1, padding_idx=rows))[:rows]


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
    if call.rotation is not None:
        if call.spec.kind != "rotary":
            raise ValueError(f"rotation must be None or a rotary encoding, got {call.spec.kind}")
        check_seq_dim("ids", call.ids, call.seq_dim, has_channels=False)
    elif call.offsets is not None:
        raise ValueError("offsets must be None without a rotation, got a tensor")
    call.spec.check_width("grad", call.grad.shape[-1])
    check_indices(call.positions, call.offsets, call.spec, call.grad.device)
    Dropout.of(call).check(call.grad.device)
    formulas.check_scales(call, _working_dtype(call), call.grad.device)
    if call.padding_idx is not None:
        checks.padding_index(call.padding_idx, call.num_rows)


def _lay_out(call: SumRows) -> list[Layout]:
    if symbols.differ(call.grad.shape[:-1], call.ids.shape):
        raise _misfit(call)
    checks.addressable(call.ids, call.num_rows)
    Dropout.of(call).check_sizes(call.ids.shape)
    if call.rotation is not None:
        call.tokens().check_sizes(per_token=True)
    return [layouts.contiguous((call.num_rows, call.grad.shape[-1]), call.dtype)]


def _misfit(call: SumRows) -> ValueError:
    return ValueError(
        f"grad must have the shape of ids, {tuple(call.ids.shape)}, and a dim of channels, "
        f"got {tuple(call.grad.shape)}"
    )


def _working_dtype(call: SumRows) -> torch.dtype:
    return torch.float64 if call.dtype == torch.float64 else formulas.working_dtype(call.grad)


def _formula(call: SumRows, fetch: Fetch) -> list[Tensor]:
    grad = Dropout.of(call).apply(call.grad.to(_working_dtype(call)))
    if call.rotation is not None:
        (grad,) = formulas.rotate([grad], call.tokens(), call.spec, fetch, inverse=True)
    grad = grad.reshape(call.ids.numel(), grad.shape[-1])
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
    total = total * formulas.scale_of(call)
    if call.padding_idx is not None:
        total[call.skipped_id].zero_()
    return [total.to(call.dtype)]


def _save(ctx: Any, call: SumRows, outputs: list[Tensor]) -> None:
    ctx.save_for_backward(call.ids, *(getattr(call, name) for name in _SAVED))
    ctx.skipped_id, ctx.dtype = call.skipped_id, call.grad.dtype
    names = ("scale", "dropout", "offset", "seq_dim")
    ctx.options = {name: getattr(call, name) for name in names}
    ctx.options["encoding"] = call.rotation or NONE


def _gradient(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    from pe_kernels.ops.encode import look_up  # which imports this file

    ids, *given = ctx.saved_tensors
    tensors = dict(zip(_SAVED, given, strict=True))
    rows = look_up(grad, ids, ctx.backend, **tensors, **ctx.options)
    if ctx.skipped_id >= 0:
        rows = rows.masked_fill((ids == ctx.skipped_id).unsqueeze(-1), 0)
    return {"grad": rows.to(ctx.dtype)}


def _plan(call: SumRows, backend: KernelBackend) -> Fit[SumRows]:
    if geometry.is_narrow(call.positions) or geometry.is_narrow(call.offsets):
        return lambda call, wanted: _OP.instead(_readable)
    spec, device = call.spec, call.grad.device
    options = SumOptions(
        rows=geometry.row_options(spec, call.grad, call.positions, call.offsets, inverse=True),
        dropout=Dropout.of(call).options(),
        out_type=geometry.type_of(call.dtype),
        id_type=geometry.type_of(call.ids),
        num_rows=call.num_rows,
        skipped_id=call.skipped_id,
    )
    scratch = [*grouping.Groups._fields, "partials"] if backend.has_gpu_kernels else []
    binding = Binding(interface.SUM_ROWS, call, ["out", *scratch], geometry.waves(spec, device))
    launcher = backend.launcher(binding, options, device)
    if scratch:  # the CPU's kernel groups the tokens itself
        launcher = _after_grouping(launcher, grouping.grouper(call.ids, call.num_rows, backend))

    def fit(call: SumRows, wanted: list[Layout]) -> Launch:
        if call.grad.numel() == 0:
            return launch_zeros
        are_dense = all(x is None or x.is_contiguous() for x in (call.ids, call.token_numbers))
        if not (are_dense and geometry.has_dense_channels(call.grad)):
            return _OP.instead(_readable)
        if (rows := _gradient_rows(call)) is None:
            return _OP.instead(lambda call: call._replace(grad=call.grad.contiguous()))
        if (places := _places(call)) is None:
            return _OP.instead(_with_every_position)
        return launcher(SumSizes(rows, *places, Chunks()))

    return fit


def _after_grouping(
    launcher: Launcher, grouper: Callable[[int], Callable[[Tensor], grouping.Groups]]
) -> Launcher:
    def for_sizes(sizes: SumSizes) -> Launch:
        tokens = sizes.grad.tokens
        shift = max(_MIN_CHUNK_SHIFT, ((tokens - 1) // _MAX_CHUNKS).bit_length())
        chunks = Chunks(shift, chunks=((tokens - 1) >> shift) + 1)
        group, launch_sums = grouper(tokens), launcher(sizes._replace(chunks=chunks))

        def launch(call: SumRows, outputs: list[Tensor]) -> int:
            shape = (chunks.chunks, 2, call.grad.shape[-1])
            partials = call.grad.new_empty(shape, dtype=torch.float32)
            return launch_sums(call, [*outputs, *group(call.ids), partials])

        return launch

    return for_sizes


def _readable(call: SumRows) -> SumRows:
    return call._replace(
        grad=geometry.with_dense_channels(call.grad),
        ids=call.ids.contiguous(),
        token_numbers=None if call.token_numbers is None else call.token_numbers.contiguous(),
        positions=geometry.widened(call.positions),
        offsets=geometry.widened(call.offsets),
    )


def _places(call: SumRows) -> tuple[TokenSizes, TokenPlaces] | None:
    """None where positions vary along more dims than two."""
    if call.rotation is None:
        return TokenSizes(length=1, counting=0), TokenPlaces()
    tokens = call.tokens()
    if (found := geometry.token_sizes(tokens)) is None:
        return None
    (sizes, seq, batch), shape = found, tokens.shape
    seq_step = math.prod(shape[seq + 1 :])
    if batch is None:
        return sizes, TokenPlaces(seq_step=seq_step)
    return sizes, TokenPlaces(shape[batch], math.prod(shape[batch + 1 :]), seq_step)


def _with_every_position(call: SumRows) -> SumRows:
    """The same tokens as a batch of one-token sequences."""
    numbers = call.token_numbers
    return call._replace(
        grad=call.grad.reshape(-1, 1, call.grad.shape[-1]),
        ids=call.ids.view(-1, 1),
        token_numbers=None if numbers is None else numbers.view(-1, 1),
        **call.tokens().one_by_one(call.grad.device).as_arguments(),
    )


def _gradient_rows(call: SumRows) -> GradientRows | None:
    """None where the gradient has more than three independent dims before its channels."""
    each_dim = zip(call.ids.stride(), call.grad.stride(), call.ids.shape, strict=False)
    dims = geometry.merged([(*strides, size) for *strides, size in each_dim if size != 1])  # type: ignore[misc]
    if len(dims) > 3:
        return None
    _, strides, (_, middle, inner) = zip(*[geometry.UNIT] * (3 - len(dims)), *dims, strict=True)
    return GradientRows(call.ids.numel(), middle, inner, *strides)


def _blame(call: SumRows, status: int) -> Exception | None:
    if status == interface.Status.BAD_ID:
        return checks.out_of_range("ids", call.ids, call.num_rows)
    return None


_OP = define(
    Parts(
        schema="sum_rows(Tensor grad, Tensor ids, SymInt num_rows, ScalarType dtype, "
        "float scale=1.0, SymInt? padding_idx=None, str? backend=None, float dropout=0.0, "
        "Tensor? seed=None, Tensor? token_numbers=None, str? rotation=None, "
        "Tensor? positions=None, Tensor? offsets=None, SymInt offset=0, int? seq_dim=None, "
        "Tensor? scales=None) -> Tensor",
        arguments=SumRows,
        unplanned=("scale", "offset"),
        check=_check,
        lay_out=_lay_out,
        formula=_formula,
        dtypes=lambda call: [call.grad.dtype, call.dtype],
        plan=_plan,
        blame=_blame,
        save=_save,
        gradient=_gradient,
        formula_only=("positions", "scales"),
    )
)
