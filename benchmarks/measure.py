"""Times one call, and finds its peak memory."""

import ctypes
import functools
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

Run = Callable[[], object]
ROUNDS = 15


@functools.cache
def _cache_filler() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.uint8, device="cuda")


def device_seconds(run: Run) -> float:
    """Between CUDA events, after flushing L2. The GPU waits until all the work has been queued."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for cycles in (4_000_000, 40_000_000):
        torch.cuda._sleep(cycles)
        _cache_filler().zero_()
        start.record()
        with torch.autograd.set_multithreading_enabled(False):
            run()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            break  # else once more; a contender that itself waits for the GPU never is
    return start.elapsed_time(end) / 1000


def wall_seconds(run: Run, device: torch.device, calls: int = 1) -> float:
    """Per call, with allocating and freeing the results."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # or freed pages would count, and be reused unseen
    return _status("VmRSS")


def peak_bytes(run: Run, device: torch.device) -> int:
    """How far one call raises the peak: torch's count on a GPU, resident memory on Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")
    run()
    return _status("VmHWM") - before
