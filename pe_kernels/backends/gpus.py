"""Whether there is a GPU, and which one is current."""

import contextlib
from typing import Any

import torch

from pe_kernels.core import private

_ALREADY = contextlib.nullcontext()


def no_device() -> str | None:
    return None if torch.cuda.is_available() else "torch sees no GPU"


def on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Makes ``device`` current. Torch's way back creates no context on a GPU that has none."""
    if device.type != "cuda" or private.current_gpu() == device.index:
        return _ALREADY
    return torch.cuda.device(device)
