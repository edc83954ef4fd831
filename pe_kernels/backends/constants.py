"""Keeps an encoding's few constants on a device, safely for streams and CUDA graphs."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from pe_kernels.backends import gpus
from pe_kernels.core import private

Build = Callable[..., tuple[Tensor, ...]]

# A graph replays with raw addresses, and nothing tells us when the last one is gone.
_captured: set["Constants"] = set()


def _is_capturing(device: torch.device) -> bool:
    with gpus.on(device):  # torch asks the current GPU
        return torch.cuda.is_current_stream_capturing()


class Constants:
    def __init__(self, tensors: tuple[Tensor, ...]) -> None:
        self.tensors = tensors
        self._streams: set[int] = set()

    def hold(self, index: int) -> int:
        """Note a use on GPU ``index``, and return the handle of its current stream."""
        stream = private.current_stream(index)
        if not self.tensors:
            return stream
        if stream not in self._streams:
            for tensor in self.tensors:
                tensor.record_stream(torch.cuda.current_stream(index))
            self._streams.add(stream)
        if stream and _is_capturing(self.tensors[0].device):
            _captured.add(self)
        return stream


NO_CONSTANTS = Constants(())


@functools.lru_cache(maxsize=256)
def resident(build: Build, device: torch.device, *args: Any) -> Constants:
    """``build(device, *args)``, made once."""
    if device.type != "cuda":
        with torch.inference_mode(False):
            return Constants(build(device, *args))
    if _is_capturing(device):
        raise RuntimeError(
            "an encoding must be called once before a CUDA graph captures it, and in the same "
            "way: turning in place, move and cos_sin may each need constants of their own"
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
    return Constants(result.result())


def held(build: Build, device: torch.device, *args: Any) -> tuple[Tensor, ...]:
    """The ``resident`` tensors, for use on the current stream."""
    constants = resident(build, device, *args)
    if device.type == "cuda":
        constants.hold(device.index)
    return constants.tensors
