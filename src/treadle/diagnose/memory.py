"""Measure the host's memory, and recognise an out-of-memory error."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

from treadle.internals.heap import trim_heap

SAMPLE_SECONDS = 0.001  # A process can touch only a few megabytes in this time.
# Only the caching allocators raise torch's own class.
_MESSAGES = ("out of memory", "_ALLOC_FAILED", "can't allocate memory")
# For cgroups v2 and v1: the folder, the files of the limit and the usage, and the reclaimable part.
_CGROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "inactive_file"),
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Return whether the error, or one that caused it, is a failed allocation."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, RuntimeError) and any(text in str(error) for text in _MESSAGES):
        return True
    return error is not None and is_out_of_memory(error.__cause__)


def available_memory(root: Path = Path("/")) -> int | None:
    """Return the bytes that this process can still take without being killed, if Linux tells."""
    try:
        free = [1024 * _field(root / "proc/meminfo", "MemAvailable:")]
    except (OSError, ValueError):
        return None
    groups = [""]
    with suppress(OSError):  # A container or a cluster's job has a limit on some enclosing group.
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        paths = [Path(line.split(":", 2)[-1].lstrip("/")) for line in lines]
        groups += [str(each) for path in paths for each in (path, *path.parents)]
    for mount, limit, usage, cached in _CGROUPS:
        for folder in {root / mount / group for group in groups}:
            with suppress(OSError, ValueError):  # It is absent, or the limit is "max".
                free.append(int((folder / limit).read_text()) - int((folder / usage).read_text()))
                free[-1] += _field(folder / "memory.stat", cached)
    return min(free)


def _field(file: Path, name: str) -> int:
    words = file.read_text().split()
    return int(words[words.index(name) + 1])


def peak_memory(work: Callable[[], object]) -> int:
    """Return the most by which the process's resident memory grows during `work`, on Linux.

    The tensors' own bytes will not do: a fragmented heap can take several times as much.
    """
    # Freed memory that glibc has kept would be used again unseen.
    trim_heap()
    before, done = _resident(), threading.Event()

    def watch() -> int:
        peak = before
        while not done.wait(SAMPLE_SECONDS):
            peak = max(peak, _resident())
        return max(peak, _resident())

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            work()
        finally:
            done.set()
    return watching.result() - before


def _resident() -> int:
    return 1024 * _field(Path("/proc/self/status"), "VmRSS:")
