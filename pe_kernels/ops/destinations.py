"""Checks the tensors that a caller gives as ``out``."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pe_kernels.core import checks, overlap, private, symbols
from pe_kernels.core.overlap import Footprint
from pe_kernels.ops import geometry

# By the names that errors use. The outputs come first, and then their inputs, in the same order.
Named = Sequence[tuple[str, Tensor]]


def from_user(out: Any, k: Any) -> tuple[Tensor, Tensor | None]:
    if k is None:
        return checks.tensor("out", out), None
    if not isinstance(out, (tuple, list)):
        raise checks.wrong_type("out", out, "a pair of tensors if k is given")
    if len(out) != 2:
        raise ValueError(f"out must hold two tensors if k is given, got {len(out)}")
    return checks.tensor("out[0]", out[0]), checks.tensor("out[1]", out[1])


def check_shape(name: str, out: Tensor, x: Tensor) -> None:
    if symbols.differ(out.shape, x.shape):
        raise ValueError(
            f"{name} must have its input's shape, {tuple(x.shape)}, got {tuple(out.shape)}"
        )


def check_strides(name: str, out: Tensor) -> None:
    if (footprint := _footprint(out)) is None:
        return
    if not geometry.has_dense_channels(out):
        raise ValueError(f"{name} must have a last stride of 1, got strides {out.stride()}")
    if overlap.meets_itself(footprint):
        raise ValueError(
            f"{name} must have memory of its own for each element, got strides {out.stride()} "
            f"for shape {tuple(out.shape)}"
        )


def refuse_gradient(named: Named) -> None:
    for name, x in named if torch.is_grad_enabled() else ():
        if x.requires_grad:
            raise ValueError(
                f"out must be None in a call that needs a gradient, got {name} that requires one; "
                "use torch.no_grad()"
            )


def claim(out: Tensor) -> None:
    """Before a write, and before addresses are compared."""
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            "out must be a normal tensor outside inference mode, got one that was made inside it"
        )
    out.data_ptr()  # gives a lazy clone memory of its own


class Guard:
    """Refuses overlap, for all calls whose tensors have these sizes and strides."""

    def __init__(self, named: Named, outputs: int) -> None:
        self._names, self._outputs = [name for name, _ in named], outputs
        footprints = [_footprint(x) for _, x in named]
        self._pairs = [
            (i, j, first, second, j == i + outputs and first == second)
            for i, first in enumerate(footprints[:outputs])
            for j, second in enumerate(footprints)
            if j > i and first is not None and second is not None
        ]

    def in_place(self, addresses: Sequence[int]) -> list[int]:
        """The numbers of the outputs that are their inputs."""
        found = []
        for i, j, first, second, may_be_same in self._pairs:
            distance = addresses[j] - addresses[i]
            if distance == 0 and may_be_same:
                found.append(i)
            elif -second.size < distance < first.size and overlap.meet(first, second, distance):
                raise ValueError(
                    f"{self._names[i]} must be {self._names[i + self._outputs]} itself or overlap "
                    f"no other argument, got one that overlaps {self._names[j]}"
                )
        return found


def check_traced(named: Named, outputs: int) -> None:
    """For tensors that may have no address. It goes by the sizes at hand, and adds no guard."""
    if any(private.may_be_transformed(x) for _, x in named):
        return  # the formula reads everything before it writes
    storages = [x.untyped_storage() for _, x in named]
    addresses = []
    for n, (_, x) in enumerate(named):
        first_user = next(i for i, each in enumerate(storages) if each is storages[n])
        start = symbols.example(x.storage_offset())
        addresses.append(n << 64 if start is None else (first_user << 64) + start * x.itemsize)
    Guard(named, outputs).in_place(addresses)


def may_be_misplaced(out: Tensor) -> bool:
    """Whether a functional graph could write elsewhere than to ``out``.

    Torch records a view that an op writes to by its offset in storage, and replays that from the
    start of the viewed tensor. An exported program may meet inputs at any offset.
    """
    if (base := private.functional_base(out)) is None:
        return False
    return torch.compiler.is_exporting() or not symbols.always_holds(base.storage_offset() == 0)


def _footprint(x: Tensor) -> Footprint | None:
    """None if it is empty, or if its sizes are known only when a traced graph runs."""
    shape: list[Any] = [symbols.example(each) for each in x.shape]
    strides: list[Any] = [symbols.example(each) for each in x.stride()]
    if 0 in shape or None in shape or None in strides:
        return None
    return Footprint.of(shape, strides, x.itemsize)
