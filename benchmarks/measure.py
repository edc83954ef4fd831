"""Times calls that take turns, and finds a call's peak memory."""

import ctypes
import functools
import math
import random
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch

Run = Callable[[], object]
ROUNDS = 15


class Turns:
    """Runs contenders in rounds, so that a change in the machine's speed meets them all alike.

    Args:
        timers: For each contender, a function that runs it and gives the seconds. Ours is first.
        allowance: After three rounds, a rival that has used this many seconds sits out the rest.
    """

    def __init__(self, timers: dict[str, Callable[[], float]], allowance: float = math.inf) -> None:
        self.timers, self.allowance, self.order = timers, allowance, random.Random(0)
        self.times: dict[str, list[float]] = {name: [] for name in timers}

    def round(self) -> float:
        """Times each once, in a new order. Returns the time of the first."""
        first, *_ = names = list(self.timers)
        for name in self.order.sample(names, len(names)):
            times = self.times[name]
            if name == first or len(times) < 3 or sum(times) < self.allowance:
                times.append(self.timers[name]())
        return self.times[first][-1]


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
