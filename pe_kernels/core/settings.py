"""Arguments of a constructor as attributes. Assigning one applies, or raises."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pe_kernels.core import modules

EMBEDDING_SIZES = {"num_embeddings": 0, "embedding_dim": 1}

_PLAIN = (type(None), bool, int, float, str, tuple)


def setting(name: str, read: Callable[[Any], object], write: Callable[[Any, Any], None]) -> Any:
    """An attribute that is kept elsewhere than under its name."""

    def get(module: nn.Module) -> object:
        own = store_of(module, name)
        return read(module) if own is None else own[name]

    return modules.Property(get, write)


def read_only(name: str, read: Callable[[Any], object]) -> Any:
    """An attribute that can be assigned only the value that it has."""

    def refuse(module: nn.Module, value: object) -> None:
        present = getattr(module, name)
        if not (isinstance(value, _PLAIN) and isinstance(present, _PLAIN) and value == present):
            raise AttributeError(
                f"{name} cannot be changed, got {value!r:.80}; build a new {type(module).__name__}"
            )

    return setting(name, read, refuse)


def store_of(module: nn.Module, name: str) -> dict[str, Any] | None:
    """Where a subclass, or a pickle of one, holds something of its own under this name."""
    own = module.__dict__  # which lacks the others until nn.Module's constructor has run
    for store in (own, *(own.get(each, {}) for each in ("_modules", "_parameters", "_buffers"))):
        if name in store:
            return store
    return None


def check_describes_weight(module: nn.Module, name: str, value: Any, sizes: dict[str, int]) -> None:
    """Refuses a size, a device or a dtype that the weight lacks, since only the weight is read.

    ``sizes`` has the dim that each size names, and they follow a new weight. A subclass's
    constructor may store what it likes.
    """
    if name == "weight" and isinstance(value, Tensor) and value.dim() == 2:
        module.__dict__.update({size: value.shape[dim] for size, dim in sizes.items()})
    if name not in (*sizes, "device", "dtype") or modules.is_running(module, "__init__"):
        return
    weight = getattr(module, "weight", None)
    if not isinstance(weight, Tensor) or weight.dim() != 2:  # as FSDP leaves it between steps
        return
    if name in sizes:
        present, remedy = weight.shape[sizes[name]], "assign a new weight first"
    elif name in module.__dict__:
        return
    else:
        present, remedy = getattr(weight, name), "call .to()"
        if name == "device" and torch.device(value).type == present.type:
            return
    if isinstance(value, Tensor | nn.Module) or value != present:
        raise AttributeError(f"{name} must be the weight's, {present}, got {value!r:.80}; {remedy}")
