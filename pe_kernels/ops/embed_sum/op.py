"""Registers ``embed_sum`` and ``embed_sum_backward``, with the gradient of the first."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core import private
from pe_kernels.core.spec import NONE
from pe_kernels.ops.common import rows, saved
from pe_kernels.ops.common.op import Op
from pe_kernels.ops.common.python_op import Computed, Result
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed_backward.op import table_gradient
from pe_kernels.ops.embed_sum import gradients, in_passes, reference, schema
from pe_kernels.ops.embed_sum.schema import EmbedSumArgs, EmbedSumBackwardArgs

_FEWEST_IN_A_CHUNK, _MOST_PARTIAL_SUMS = 8, 2**22


class EmbedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Computed, *inputs: Tensor) -> Any:
        args, ctx.wanted = call.args, call.wanted
        ctx.sources, ctx.work = gradients.sources(args.terms, call.wanted), args.working_dtype
        kept = args.by_name()
        if "table" in ctx.wanted:
            ctx.table_rows, ctx.table_dtype = args.table.shape[0], args.table.dtype
        if not args.norm:  # then no value of the sum is read again
            kept |= {"terms": [], "table": None}
            kept |= {} if "table" in ctx.wanted else rows.NO_ENCODING
        saved.save_with_lists(ctx, EmbedSumArgs.tensor_fields, ("terms", "ids"), kept)
        return call.result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, found = saved.load_with_lists(ctx), dict[str, Tensor]()
        args = EmbedSumArgs(**kept)
        if args.norm:
            grad, partials = BACKWARD.run(
                EmbedSumBackwardArgs(**kept, grad=grad, chunks=_chunks(grad))
            )
            for n, name in enumerate(("norm_weight", "norm_bias")):
                if name in ctx.wanted:
                    found[name] = partials[:, n].sum(0).to(kept[name].dtype)
        elif args.seed is not None:
            grad = EMBED_SUM.run(_dropout_alone(args, grad, ctx.work))
        if "table" in ctx.wanted:
            tokens = Tokens.of_shape(tuple(grad.shape[:-1]), args)
            plain = rows.RowArgs(backend=args.backend)
            found["table"] = table_gradient(plain, grad, tokens, ctx.table_rows, ctx.table_dtype)
        for source in ctx.sources:  # its other terms get None
            found[schema.TERMS[source.terms[0]]] = gradients.gradient(args, source, grad, ctx.work)
        return None, *map(found.get, ctx.wanted)


def _chunks(grad: Tensor) -> int:
    """Enough to keep the device busy, in bounded scratch."""
    most = torch.sym_min(256 if grad.is_cpu else 2048, _MOST_PARTIAL_SUMS // (grad.shape[-1] + 1))
    return torch.sym_min(most, math.prod(grad.shape[:-1]) // _FEWEST_IN_A_CHUNK + 1)  # type: ignore[no-any-return]


def _dropout_alone(args: EmbedSumArgs, x: Tensor, dtype: torch.dtype) -> EmbedSumArgs:
    call = EmbedSumArgs(terms=[x], ids=[], is_lookup=[0])
    call.dropout, call.seed, call.dtype, call.backend = args.dropout, args.seed, dtype, args.backend
    return call


def _rearrange(args: Any, cpp_op: Callable[[Any], Any]) -> Any:
    """Takes the tokens for a batch of sequences of one."""

    def kernel(call: Any) -> Any:
        """An AOTInductor package would pass None for an empty list."""
        return cpp_op(call if call.ids else call.replace(ids=call.terms[:1]))

    if args.fits_cpp_op():
        return kernel(args)
    tokens, width = schema.tokens_of(args), args.terms[0].shape[-1]
    shape, count = tokens.shape, math.prod(tokens.shape)

    def flat(x: Tensor) -> Tensor:
        return x.expand(*shape, width).reshape(count, 1, width)

    own = args.replace(terms=[flat(x) if ids is None else x for x, ids in args.each_term()])
    own.ids = [
        ids.expand(shape).reshape(count, 1) for _, ids in args.each_term() if ids is not None
    ]
    if args.spec == NONE:
        own = own.replace(offsets=None, seq_dim=1)
    else:
        own = own.replace(**tokens.one_by_one(args.terms[0].device).as_arguments())
    if not isinstance(args, EmbedSumBackwardArgs):
        return kernel(own).view(*shape, width)
    of_sum, partials = kernel(own.replace(grad=flat(args.grad)))
    return of_sum.view(*shape, width), partials


class _OfTerms(Op[Any, Result]):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, package=__package__, rearrange=_rearrange, **options)
        others = self._tensors
        self._tensors = lambda args: (*args.terms, *args.ids, *others(args))

    def dispatch(self, args: EmbedSumArgs) -> Any:
        if any(x.is_nested or private.is_dtensor(x) for x in args.tensors().values()):
            return in_passes.embed_sum(args)
        return super().dispatch(args)


EMBED_SUM: _OfTerms[Tensor] = _OfTerms(
    "embed_sum",
    EmbedSumArgs,
    "Tensor",
    check=schema.check,
    allocate=schema.allocate,
    reference=reference.embed_sum,
    function=EmbedSum,
    differentiable=(*schema.TERMS, "table", "norm_weight", "norm_bias"),
)
BACKWARD: _OfTerms[tuple[Tensor, Tensor]] = _OfTerms(
    "embed_sum_backward",
    EmbedSumBackwardArgs,
    "(Tensor, Tensor)",
    check=schema.check_backward,
    allocate=schema.allocate_backward,
    reference=reference.embed_sum_backward,
)
