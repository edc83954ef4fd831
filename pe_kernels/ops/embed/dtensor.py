"""``embed`` on DTensors."""

from typing import Any

import torch
from torch import Tensor

from pe_kernels.ops.common.dtensor import Mesh, Split
from pe_kernels.ops.common.rows import NO_ENCODING
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.embed.op import EMBED
from pe_kernels.ops.embed.schema import EmbedArgs, check

_embed = EMBED.call_python_op


def embed(**fields: Any) -> Tensor:
    args = EmbedArgs(**fields)
    mesh = Mesh(args)
    check(args)  # on global shapes, so that every rank raises alike
    if args.sparse and args.weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("sparse must be False to train a DTensor weight, got True")
    tokens = Tokens.of_ids(args.ids, args)
    split = mesh.split(args.ids, tokens)
    if mesh.holds_nothing:
        return _wrap(mesh.unwrap(args.weight).clone(), args, mesh, split)
    local = args.replace(**mesh.localize_rows(args, args.table, tokens, split))
    ids = mesh.local(args.ids, split, range(args.ids.dim()))
    if all(dim is None for dim in mesh.shards(args.weight, (0, 1))):
        y = _embed(local.replace(ids=ids, weight=mesh.local(args.weight, split, ())))
        return _wrap(y, args, mesh, split)
    # Whole rows first, so that each is encoded once. They then serve as a weight, in order.
    rows = mesh.local(_look_up_shards(args, mesh, split), split, range(ids.dim()))
    order = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    weight = rows.reshape(ids.numel(), rows.shape[-1])
    local = local.replace(ids=order, weight=weight, padding_idx=None)
    y = _embed(local)
    if args.unencoded_id is not None:
        plain = _embed(local.replace(table=None, **NO_ENCODING))
        y = torch.where((ids == args.unencoded_id).unsqueeze(-1), plain, y)
    return _wrap(y, args, mesh, split)


def _wrap(y: Tensor, args: EmbedArgs, mesh: Mesh, split: Split) -> Tensor:
    return mesh.wrap(y, split, (*args.ids.shape, args.weight.shape[1]), range(args.ids.dim()))


def _look_up_shards(args: EmbedArgs, mesh: Mesh, split: Split) -> Tensor:
    """``weight[ids]`` as a DTensor. The shards of the weight stay where they are.

    Torch's own sharded lookup gives zeros for an id out of range, and builds the whole gradient
    of the weight on every rank.
    """
    rank, parts = args.ids.dim(), mesh.shards(args.weight, (0, 1))
    # Ranks that share a weight between them need the same ids. Width counts as one more dim of
    # the tokens, and vocabulary as another.
    dims = (rank + 1, rank)
    joint = [dim if part is None else dims[part] for dim, part in zip(split, parts, strict=True)]
    ids, weight = mesh.local(args.ids, joint, range(rank)), mesh.local(args.weight, joint, dims)
    size, held = args.weight.shape[0], weight.shape[0]
    start, _ = mesh.span(size, parts, 0)
    padding_idx = None
    if args.padding_idx is not None and start <= args.padding_idx % size < start + held:
        padding_idx = int(args.padding_idx % size - start)
    lookup = EmbedArgs(ids, weight, padding_idx=padding_idx, backend=args.backend)
    if 0 not in parts:
        return _wrap(_embed(lookup), args, mesh, joint)
    # Looking the zeros up checks every id against the whole vocabulary, on every rank.
    zeros = _embed(lookup.replace(weight=weight.new_zeros(1).expand(size, 1), padding_idx=None))
    if held == 0:
        weight = torch.cat((weight, weight.new_zeros(1, weight.shape[1])))
    mine = (ids >= start) & (ids < start + held)
    rows = _embed(lookup.replace(ids=torch.where(mine, ids - start, 0), weight=weight))
    return _wrap(torch.where(mine.unsqueeze(-1), rows, zeros), args, mesh, joint)
