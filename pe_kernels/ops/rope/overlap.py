"""Checks the tensors that a caller gives as ``out``."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from pe_kernels.core import private, symbols
from pe_kernels.ops.common import layouts
from pe_kernels.ops.rope import footprints
from pe_kernels.ops.rope.footprints import Footprint

Named = Mapping[str, Tensor]  # by the names that errors use, with the outputs first

# Torch 2.11 has only the way that copies a lazy clone.
_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", Tensor.data_ptr)


def refuse_gradient(named: Named) -> None:
    for name, x in named.items() if torch.is_grad_enabled() else ():
        if x.requires_grad:
            raise ValueError(
                f"out must be None in a call that needs a gradient, got {name} that requires one; "
                "use torch.no_grad()"
            )


def check_strides(name: str, out: Tensor) -> None:
    if (footprint := _footprint(out)) is None:
        return
    if not layouts.has_dense_channels(out):
        raise ValueError(f"{name} must have a last stride of 1, got strides {out.stride()}")
    if footprints.overlaps_itself(footprint):
        raise ValueError(
            f"{name} must have memory of its own for each element, got strides {out.stride()} "
            f"for shape {tuple(out.shape)}"
        )


def check(named: Named, outputs: int) -> None:
    """Refuses overlap among real tensors, except that an output may be its own input."""
    for out in list(named.values())[:outputs]:
        out.data_ptr()  # gives a lazy clone memory of its own, before addresses are compared
    _check(named, [_address(x) for x in named.values()], outputs)


def check_traced(named: Named, outputs: int) -> None:
    """For tensors that may have no address. It goes by the sizes at hand, and adds no guard."""
    if any(map(private.may_be_transformed, named.values())):
        return  # the reference reads everything before it writes
    storages = [x.untyped_storage() for x in named.values()]
    addresses = []
    for n, x in enumerate(named.values()):
        first_user = next(i for i, each in enumerate(storages) if each is storages[n])
        start = symbols.example(x.storage_offset())
        addresses.append(n << 64 if start is None else (first_user << 64) + start * x.itemsize)
    _check(named, addresses, outputs)


def _check(named: Named, addresses: list[int], outputs: int) -> None:
    names, found = list(named), [_footprint(x) for x in named.values()]
    inputs = [name for name in ("x", "q", "k") if name in named]
    for i, out in enumerate(found[:outputs]):
        own = inputs[i] if i < len(inputs) else None
        for j, other in enumerate(found):
            if j <= i or out is None or other is None:
                continue
            distance = addresses[j] - addresses[i]
            if names[j] == own and distance == 0 and out == other:
                continue
            if -other.size < distance < out.size and footprints.overlap(out, other, distance):
                raise ValueError(
                    f"{names[i]} must {f'be {own} itself or ' if own else ''}overlap no other "
                    f"argument, got one that overlaps {names[j]}"
                )


def _footprint(x: Tensor) -> Footprint | None:
    """None if it is empty, or if its sizes are known only when a traced graph runs."""
    shape = [size for each in x.shape if (size := symbols.example(each))]
    strides = [stride for each in x.stride() if (stride := symbols.example(each)) is not None]
    if not len(shape) == len(strides) == x.dim():
        return None
    return Footprint.of(shape, strides, x.itemsize)
