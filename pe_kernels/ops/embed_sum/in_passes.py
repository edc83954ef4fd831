"""``embed_sum`` of DTensors and jagged tensors, from the ops that have rules for them."""

from torch import Tensor

from pe_kernels.core.spec import NONE
from pe_kernels.ops.add.op import ADD
from pe_kernels.ops.add.schema import AddArgs
from pe_kernels.ops.common import rows
from pe_kernels.ops.embed.op import EMBED
from pe_kernels.ops.embed.schema import EmbedArgs
from pe_kernels.ops.embed_sum import reference, schema
from pe_kernels.ops.embed_sum.schema import EmbedSumArgs


def embed_sum(args: EmbedSumArgs) -> Tensor:
    terms, all_ids = (
        [x.values() if x.is_nested else x for x in xs] for xs in (args.terms, args.ids)
    )
    schema.check_terms(args.replace(terms=terms, ids=all_ids))
    parts = []
    for n, (term, ids) in enumerate(args.each_term()):
        if ids is not None:
            skipped = None if args.skipped_ids[n] < 0 else args.skipped_ids[n]
            lookup = EmbedArgs(ids, term, padding_idx=skipped, sparse=bool(args.sparse[n]))
            try:
                term = EMBED.run(lookup.replace(backend=args.backend))
            except IndexError as error:
                raise IndexError(f"in {schema.TERMS[n]}, {error}") from None
        parts.append(term.to(args.working_dtype))
    x = sum(parts[1:], parts[0] * args.factor)
    call = AddArgs(x, args.table, **args.by_name(rows.RowArgs))
    call.scale, call.scales = 1.0, None
    call.seq_dim = schema.sequence_dim(args, tuple(x.shape[:-1])) if x.dim() > 1 else None
    if args.spec != NONE or args.positions is not None:
        x = ADD.run(call.replace(dropout=0.0, seed=None))
    x = reference.norm(args, x)
    if args.seed is not None:
        x = ADD.run(call.replace(x=x, table=None, **rows.NO_ENCODING))
    return x.to(args.dtype)
