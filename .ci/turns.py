"""A contender's side of the benchmark, for any Python."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path


def turns() -> Iterator[str]:
    """Wait to be given a load, and report the caller's time over it and its peak memory."""
    while load := sys.stdin.readline().strip():
        start = time.perf_counter()
        yield load
        status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak
        peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        print("took", time.perf_counter() - start, peak, flush=True)
