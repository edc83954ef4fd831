"""``embed_backward`` on Triton: sort the tokens by id, and then sum them in chunks."""

from torch import Tensor

from pe_kernels.ops.embed_backward.schema import EmbedBackwardArgs
from pe_kernels.ops.embed_backward.triton.sort_ids import sort_ids
from pe_kernels.ops.embed_backward.triton.sums import launch_sums


def embed_backward(args: EmbedBackwardArgs) -> Tensor:
    out = args.allocate()
    if args.grad.numel() == 0:
        return out.zero_()
    args = args._replace(ids=args.ids.contiguous())
    launch_sums(args, sort_ids(args.ids, args.num_rows), out)
    return out
