"""``embed`` in torch's own ops."""

import torch
from torch import Tensor

from pe_kernels.core.spec import parse
from pe_kernels.ops.common import dropout, reference
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed.schema import EmbedArgs


def embed(args: EmbedArgs) -> Tensor:
    ids, weight = args.ids, args.weight
    x = reference.look_up("ids", ids, weight, args.working_dtype, args.padding_idx, args.sparse)
    x = x * args.factor
    y = reference.encode(x, Tokens.of_ids(ids, args), parse(args.spec), args.table)
    if args.unencoded_id is not None:
        y = torch.where((ids == args.unencoded_id).unsqueeze(-1), x, y)
    return dropout.apply(args, y).to(weight.dtype).contiguous()
