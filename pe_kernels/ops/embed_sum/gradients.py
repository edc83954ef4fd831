"""From the gradient of the sum to that of each term."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pe_kernels.ops.embed_backward.op import EMBED_BACKWARD, sparse_gradient
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from pe_kernels.ops.embed_sum.schema import TERMS, EmbedSumArgs


class Source(NamedTuple):
    """A tensor that needs a gradient, and the terms that it serves."""

    shape: torch.Size
    dtype: torch.dtype
    terms: list[int]


def sources(terms: Sequence[Tensor], wanted: Collection[str]) -> list[Source]:
    found: dict[int, Source] = {}
    for n, term in enumerate(terms):
        if TERMS[n] in wanted:
            found.setdefault(id(term), Source(term.shape, term.dtype, [])).terms.append(n)
    return list(found.values())


def gradient(args: EmbedSumArgs, source: Source, grad: Tensor, work: torch.dtype) -> Tensor:
    """Lookups that differ only in their ids are summed as one. ``args`` may lack its terms."""
    is_scaled = args.scales is not None or args.scale != 1
    groups: dict[object, list[int]] = {}
    for n in source.terms:
        options = (args.skipped_ids[n], args.sparse[n], n == 0 and is_scaled)
        groups.setdefault(options if args.is_lookup[n] else n, []).append(n)
    dtype, parts = source.dtype if len(groups) == 1 else work, []
    for group in groups.values():
        if args.is_lookup[group[0]]:
            parts.append(_of_table(args, group, grad, source.shape[0], dtype))
        elif group[0] == 0 and is_scaled:
            parts.append(grad.to(work).sum_to_size(source.shape) * args.factor)
        else:
            parts.append(
                (grad if grad.shape == source.shape else grad.to(work)).sum_to_size(source.shape)
            )
    parts.sort(key=lambda part: part.is_sparse)  # torch adds a sparse one only to a dense one
    total = sum(parts[1:], parts[0])
    return (total.coalesce() if total.is_sparse and parts[1:] else total).to(source.dtype)


def _of_table(
    args: EmbedSumArgs, terms: list[int], grad: Tensor, num_rows: int, dtype: torch.dtype
) -> Tensor:
    first, (*shape, width) = terms[0], grad.shape
    ids = [args.ids[sum(map(bool, args.is_lookup[:n]))].expand(shape) for n in terms]
    call = EmbedBackwardArgs(ids[0], grad, num_rows=num_rows, dtype=dtype, backend=args.backend)
    if len(ids) > 1:
        call.ids = torch.stack(ids).view(len(ids), math.prod(shape))
        call.grad = grad.reshape(math.prod(shape), width).expand(len(ids), -1, -1)
    if first == 0:
        call.scale = args.scale
        call.scales = None if args.scales is None else args.scales.to(call.working_dtype)
    call.padding_idx = None if args.skipped_ids[first] < 0 else args.skipped_ids[first]
    return sparse_gradient(call) if args.sparse[first] else EMBED_BACKWARD.run(call)
