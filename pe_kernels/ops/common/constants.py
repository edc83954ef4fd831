"""Keeps an encoding's few constants on a device, for the reference."""

import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future

import torch
from torch import Tensor

from pe_kernels.core import private, symbols

Build = Callable[..., tuple[Tensor, ...]]
_CPU = torch.device("cpu")

# A CUDA graph replays with raw addresses, and nothing tells us when the last one is gone.
_captured: dict[Hashable, tuple[Tensor, ...]] = {}


def on_device(build: Build, device: torch.device, *args: Hashable) -> tuple[Tensor, ...]:
    """``build(device, *args)``. It is made once, unless a trace or a transform must see it made."""
    is_traced = torch.compiler.is_compiling() or symbols.in_jit_trace()
    if is_traced or private.has_dispatch_mode() or private.has_transform():
        return build(device, *args)
    key = (build, device, *args)
    copies = cached(*key)
    if _is_capturing(device):
        if key not in _captured and not copies:
            raise RuntimeError(
                "an encoding must be called once before a CUDA graph captures it, and in the same "
                "way: rotating in place, move and cos_sin may each need constants of their own"
            )
        # It is never freed, so any stream's copy will do.
        return _captured.get(key) or _captured.setdefault(key, next(iter(copies.values())))
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    if stream not in copies:
        with torch.inference_mode(False):
            copies[stream] = (
                build(device, *args) if stream is None else _upload(build(_CPU, *args), stream)
            )
    return copies[stream]


@functools.lru_cache(maxsize=256)
def cached(*key: Hashable) -> dict[torch.cuda.Stream | None, tuple[Tensor, ...]]:
    """Each stream has a copy of its own, so that freeing one never waits for the device."""
    return {}


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):  # torch asks the current GPU
        return torch.cuda.is_current_stream_capturing()


def _upload(tensors: tuple[Tensor, ...], stream: torch.cuda.Stream) -> tuple[Tensor, ...]:
    # mode="reduce-overhead" sends this thread's allocations to a pool that it later reuses.
    # An executor would refuse the work once the main thread has returned.
    result: Future[tuple[Tensor, ...]] = Future()

    def elsewhere() -> None:
        try:
            torch.cuda.set_stream(stream)
            result.set_result(tuple(x.to(stream.device) for x in tensors))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=elsewhere).start()
    return result.result()
