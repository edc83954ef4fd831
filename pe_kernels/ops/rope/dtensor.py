"""``rope`` and ``rope_out`` on DTensors."""

import math
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from pe_kernels.ops.common.dtensor import Mesh, Split
from pe_kernels.ops.common.tokens import Tokens
from pe_kernels.ops.rope import angles, checks, joined, op, overlap
from pe_kernels.ops.rope.schema import Input, Outputs, RopeArgs, RopeOutArgs, given, pair


def rope(**fields: Any) -> Outputs:
    return pair(split(**fields))


def split(**fields: Any) -> tuple[Tensor, ...]:
    """``rope``, with the v of a fused projection."""
    args = RopeArgs(**fields)
    mesh = Mesh(args)
    checks.rope(args)  # on global shapes, so that every rank raises alike
    return tuple(_rope(args, mesh))


def in_whole_groups(qkv: Any, groups: int) -> Tensor:
    """Gathers the channels of a fused projection, unless each shard of them is whole groups."""
    assert isinstance(qkv, DTensor)
    cuts = [getattr(each, "dim", None) == qkv.dim() - 1 for each in qkv.placements]
    if groups % math.prod([qkv.device_mesh.size(n) for n, x in enumerate(cuts) if x]) == 0:
        return qkv
    placements = [Replicate() if x else each for x, each in zip(cuts, qkv.placements, strict=True)]
    return qkv.redistribute(qkv.device_mesh, placements)


def rope_out(**fields: Any) -> None:
    """Shards may have to be rearranged, so the results are computed first and copied."""
    args = RopeOutArgs(**fields)
    mesh = Mesh(args)
    checks.rope_out(args)
    overlap.refuse_gradient(args.tensors())
    local = {name: x.to_local() for name, x in args.tensors().items() if isinstance(x, DTensor)}
    overlap.check_traced(local, len(args.out))
    for out, y in zip(args.out, _rope(args.as_forward(), mesh), strict=True):
        out.copy_(y)


def _rope(args: RopeArgs, mesh: Mesh) -> list[Tensor]:
    inputs = args.inputs()
    split, *k_split = (mesh.split(each.x, Tokens.of_rows(each.x, args)) for each in inputs)
    heads, shapes = angles.head_dim(args), args.output_shapes()
    sources = [args.q] * 3 if args.key_heads else [each.x for each in inputs]
    if args.key_heads:
        groups = args.key_heads if args.grouped else 1
        if groups % mesh.count_shards(split, heads) != 0 or _cuts_a_group(args, mesh, split):
            split = [None if dim == heads else dim for dim in split]
    elif k_split and (k_split != [split] or _cuts_a_group(args, mesh, split)):
        return [y for each in args.apart() for y in _rope(each, mesh)]
    if mesh.holds_nothing:
        return [mesh.wrap_nothing(split, *each) for each in zip(sources, shapes, strict=True)]
    # A mean across heads needs them all. Each rank then keeps its own again.
    whole = [None if args.across_heads and dim == heads else dim for dim in split]
    if args.cos is None or args.sin is None:
        local = mesh.localize(Tokens.of_rows(args.q, args), whole)
    else:
        # Along a dim of 1 that broadcasts, every rank takes the whole.
        seq = None if args.table_broadcasts() else Tokens.of_rows(args.q, args).seq
        sizes = zip(angles.table_dims(args), args.cos.shape, strict=False)
        dims = [dim if size != 1 or dim == seq else None for dim, size in sizes]
        local = {"cos": mesh.local(args.cos, whole, dims), "sin": mesh.local(args.sin, whole, dims)}
    if args.frequencies is not None:
        local["frequencies"] = _local_frequencies(args, args.frequencies, mesh, whole)
    for each in inputs:
        if getattr(args, name := each.field) is not None:
            local[name] = mesh.local(each.x, whole, range(each.x.dim()))
        local[f"{name}_weight"] = _local_parameter(each, each.weight, heads, mesh, whole)
        local[f"{name}_bias"] = _local_parameter(each, each.bias, heads, mesh, whole)
    own = args.replace(**local, key_heads=args.key_heads // mesh.count_shards(whole, heads))
    outputs = joined.run([own]) if args.key_heads else given(op.ROPE.call_python_op(own))
    wrapped = [
        mesh.wrap_like(y, whole, x, shape)
        for y, x, shape in zip(outputs, sources, shapes, strict=True)
    ]
    return [mesh.respread(y, split) for y in wrapped]


def _cuts_a_group(args: RopeArgs, mesh: Mesh, split: Split) -> bool:
    """Whether a shard may end among the heads that share frequencies."""
    if args.frequencies is None or (heads := angles.frequency_heads(args.frequencies)) == 1:
        return False
    return heads % mesh.count_shards(split, angles.frequency_head_dim(args)) != 0


def _local_frequencies(args: RopeArgs, frequencies: Tensor, mesh: Mesh, split: Split) -> Tensor:
    heads, dim = angles.frequency_heads(frequencies), angles.frequency_head_dim(args)
    if heads == 1 or dim is None:
        return mesh.local(frequencies, split, ())
    if not _cuts_a_group(args, mesh, split):
        return mesh.local(frequencies, split, [*[None] * (frequencies.dim() - 2), dim])
    each = mesh.local(frequencies, split, ()).repeat_interleave(args.q.shape[dim] // heads, -2)
    return each.narrow(-2, *mesh.span(args.q.shape[dim], split, dim))


def _local_parameter(
    each: Input, weight: Tensor | None, heads: int, mesh: Mesh, split: Split
) -> Tensor | None:
    """A weight or a bias."""
    shape = each.shape
    if weight is None:
        return None
    if weight.dim() == 2 and heads in mesh.shards(weight, (heads,)):
        return mesh.local(weight, split, (heads,))
    whole = mesh.local(weight, split, ())
    if not each.goes_by_head(weight):
        return whole
    # A replicated weight gets a partial gradient. A flat one's shards need not end where heads do.
    return whole.reshape(shape[heads], shape[-1]).narrow(0, *mesh.span(shape[heads], split, heads))
