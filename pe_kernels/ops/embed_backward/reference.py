"""``embed_backward`` in torch's own ops."""

import torch
from torch import Tensor

from pe_kernels.core import checks, private
from pe_kernels.core.spec import NONE, parse
from pe_kernels.ops.common import dropout, reference
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs


def embed_backward(args: EmbedBackwardArgs) -> Tensor:
    grad = dropout.apply(args, args.grad.to(args.working_dtype))
    if args.spec != NONE:
        tokens = Tokens.of_ids(args.ids, args)
        (grad,) = reference.rotate([grad], tokens, parse(args.spec), inverse=True)
    grad = grad.reshape(args.ids.numel(), grad.shape[-1])
    ids = args.ids.reshape(-1).long()
    total = grad.new_zeros(args.num_rows, grad.shape[1])
    if private.is_free_to_read(ids) and ((ids < 0) | (ids >= args.num_rows)).any():
        raise checks.out_of_range("ids", ids, args.num_rows)
    ids = ids.masked_fill(ids < 0, args.num_rows)  # or they would count from the end
    # Each of these adds in a fixed order only on its own kind of device.
    if grad.is_cpu:
        total = total.index_add(0, ids, grad)
    else:
        total = total.index_put((ids,), grad, accumulate=True)
    # An unused row stays zero, even if the scale is not finite.
    is_used = ids.new_zeros(args.num_rows, 1, dtype=torch.bool).index_fill(0, ids, True)
    total = torch.where(is_used, total * args.factor, 0)
    if args.padding_idx is not None:
        total[args.skipped_id].zero_()
    return total.to(args.dtype)
