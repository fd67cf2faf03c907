"""Time contenders side by side: each in a process of its own, taking turns epoch by epoch.

Turns cancel the drift of a shared machine, and separate processes keep apart their memory and
their compiler caches, which start empty.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import threading
import time
import warnings
from contextlib import ExitStack
from typing import NamedTuple

import psutil
import torch
from tqdm import tqdm

from benchmarks.peak import peak_megabytes
from benchmarks.workloads import batch_count

ROUNDS = 7
RESULTS = {}  # The laps of each race that has been run, by its title.


class Lap(NamedTuple):
    step: float  # Seconds for each update.
    seconds: float
    peak: float  # MB, as is `resident`.
    resident: float
    tier: str


def heading(title, *columns):
    print(f"\n### {title}\n")
    row("", *columns)
    print("|---|" + "--:|" * len(columns))


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def keep_freed_memory():
    """Once glibc has freed a block this large, it stops returning each step's buffers to the
    system. treadle sees to that by itself; here everyone has the benefit."""
    torch.empty(30_000_000, dtype=torch.uint8)


def speed(baseline, seconds):
    """Return the median and the quartiles of the ratios of times that were taken in turns."""
    ratios = [theirs / ours for theirs, ours in zip(baseline, seconds, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4, method="inclusive")
    return middle, f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def steady(laps):
    return [lap.step for lap in laps[1:]]


def alternate(functions, rounds, least=0.05):
    """Time functions in turns in this process, after a warm-up. Quick ones are repeated."""
    keep_freed_memory()
    times = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, seconds in zip(functions, times, strict=True):
            calls, started = 0, time.perf_counter()
            while not calls or time.perf_counter() - started < least:
                function()
                calls += 1
            seconds.append((time.perf_counter() - started) / calls)
    return [seconds[1:] for seconds in times]


def _compete(contender, workload, pipe, scratch, cold):
    if cold:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = scratch
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which the kill would leak.
    import torch._dynamo  # Every optimizer imports it; that is no part of a compile.

    keep_freed_memory()
    torch.manual_seed(0)
    model, data = workload.model(), workload.data()
    pipe.send("ready")
    pipe.recv()
    started = time.perf_counter()

    def lap(restart=False, tier="", peak=None):
        nonlocal started
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if not restart:
            seconds = time.perf_counter() - started
            memory = peak or peak_megabytes(), psutil.Process().memory_info().rss / 2**20
            pipe.send(Lap(seconds / batch_count(data), seconds, *memory, tier))
            pipe.recv()
        started = time.perf_counter()

    contender(model, workload.loss, data, lap)


def take_turns(workload, contenders, rounds=ROUNDS, cold=True):
    """Return each contender's laps: a warm-up and `rounds` more.

    Without `cold` they use the machine's compiler cache and warm up at once, so that lap's time
    means nothing.
    """
    context = multiprocessing.get_context("spawn")
    pipes, laps = {}, {name: [] for name in contenders}
    with ExitStack() as stack:
        for name, contender in contenders.items():
            pipes[name], far_end = context.Pipe()
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            arguments = contender, workload, far_end, scratch, cold
            process = context.Process(target=_compete, args=arguments, name=name)
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
        for pipe in pipes.values():
            pipe.recv()
        if not cold:
            for pipe in pipes.values():
                pipe.send("go")
            laps = {name: [pipe.recv()] for name, pipe in pipes.items()}
        for _ in range(rounds + cold):
            for name, pipe in pipes.items():
                if len(pipes) > 1:
                    time.sleep(0.05)  # The last contender's threads spin for a moment.
                pipe.send("go")
                laps[name].append(pipe.recv())
    return laps


def race(title, workload, contenders, rounds=ROUNDS, target=None, cold=True):
    """Print each contender's steady rate, start-up time and peak memory, and treadle's lead."""
    RESULTS[title] = laps = take_turns(workload, contenders, rounds, cold)
    steps = {name: steady(results) for name, results in laps.items()}
    baseline = next(iter(steps.values()))
    heading(title, "µs a step", "speed (quartiles)", "compile and warm-up, s", "peak MB", "tier")
    for name, (first, *rest) in laps.items():
        warm_up = max(first.seconds - statistics.median(lap.seconds for lap in rest), 0)
        row(
            name, f"{statistics.median(steps[name]) * 1e6:,.0f}", speed(baseline, steps[name])[1],
            f"{warm_up:.1f}" if cold else "", f"{rest[-1].peak:,.0f}", rest[-1].tier,
        )  # fmt: skip
    peers = [name for name in laps if not name.startswith("treadle")]
    fastest = min(peers, key=lambda name: statistics.median(steps[name]))
    _, lead = speed(steps[fastest], steps["treadle, compiled"])
    wanted = f"; the target is {target}x" if target else ""
    print(f"\ntreadle against the fastest peer ({fastest}): {lead}{wanted}.")
