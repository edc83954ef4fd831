"""Keeps an encoding's few constants on a device, for Triton and for the reference."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future

import torch
from torch import Tensor

from pe_kernels.core import private, symbols

Build = Callable[..., tuple[Tensor, ...]]

# A CUDA graph replays with raw addresses, and nothing tells us when the last one is gone.
_captured: dict[Hashable, tuple[Tensor, ...]] = {}


def on_device(build: Build, device: torch.device, *args: Hashable) -> tuple[Tensor, ...]:
    """``build(device, *args)``. It is made once, unless a trace or a transform must see it made."""
    is_traced = torch.compiler.is_compiling() or symbols.in_jit_trace()
    if is_traced or private.has_dispatch_mode() or private.has_transform():
        return build(device, *args)
    key = (build, device, *args)
    tensors = _captured.get(key) or cached(*key)
    if _is_capturing(device):
        _captured[key] = tensors
    return tensors


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):  # torch asks the current GPU
        return torch.cuda.is_current_stream_capturing()


@functools.lru_cache(maxsize=256)
def cached(build: Build, device: torch.device, *args: Hashable) -> tuple[Tensor, ...]:
    if device.type != "cuda":
        with torch.inference_mode(False):
            return build(device, *args)
    if _is_capturing(device):
        raise RuntimeError(
            "an encoding must be called once before a CUDA graph captures it, and in the same "
            "way: rotating in place, move and cos_sin may each need constants of their own"
        )
    # mode="reduce-overhead" sends this thread's allocations to a pool that it later reuses.
    # An executor would refuse the work once the main thread has returned.
    result: Future[tuple[Tensor, ...]] = Future()

    def elsewhere() -> None:
        try:
            result.set_result(build(device, *args))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=elsewhere).start()
    tensors = result.result()
    # Any stream may still be reading them when they are dropped. record_stream would have the
    # allocator use that stream later, when it may have been destroyed, so we wait for the device.
    for each in tensors:
        weakref.finalize(each, torch.cuda.synchronize, device).atexit = False
    return tensors
