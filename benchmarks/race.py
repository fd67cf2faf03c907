"""Time contenders side by side: each in a process of its own, taking turns epoch by epoch.

Turns cancel the drift of a shared machine, and separate processes keep apart their memory and
their compiler caches, which start empty.
"""

import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack

from benchmarks.workloads import BATCH_SIZE


def _compete(contender, workload, pipe, scratch):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.tempdir = scratch
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    import torch._dynamo  # Every optimizer imports it; that is no part of a compile.

    # Once glibc has freed a block this large it stops returning each step's buffers to the
    # system. treadle sees to that when it compiles; here everyone has the benefit.
    torch.empty(30_000_000, dtype=torch.uint8)
    torch.manual_seed(0)
    model, data = workload.model(), workload.data()
    pipe.send(len(data[0]) // BATCH_SIZE)
    pipe.recv()
    started = time.perf_counter()

    def lap(restart=False):
        nonlocal started
        if not restart:
            seconds = time.perf_counter() - started
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            pipe.send((seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)))
            pipe.recv()
        started = time.perf_counter()

    contender(model, workload.loss, data, lap)


def race(title, workload, contenders, rounds):
    """Print a table of each contender's steady rate, start-up time and peak memory."""
    context = multiprocessing.get_context("spawn")
    pipes, laps = {}, {name: [] for name in contenders}
    with ExitStack() as stack:
        for name, contender in contenders.items():
            pipes[name], far_end = context.Pipe()
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            process = context.Process(target=_compete, args=(contender, workload, far_end, scratch))
            process.start()
            far_end.close()
            stack.callback(process.join)
            stack.callback(process.kill)
        (steps,) = {pipe.recv() for pipe in pipes.values()}
        for _ in range(rounds + 1):
            for name, pipe in pipes.items():
                time.sleep(0.05)  # The last contender's threads spin for a moment.
                pipe.send("go")
                laps[name].append(pipe.recv())

    print(f"\n### {title}\n")
    print("| | µs a step | speed | (quartiles) | compile and warm-up, s | peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    baseline = [seconds for seconds, _ in next(iter(laps.values()))[1:]]
    for name, results in laps.items():
        first, *steady = (seconds for seconds, _ in results)
        epoch = statistics.median(steady)
        ratios = [theirs / ours for theirs, ours in zip(baseline, steady, strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        print(
            f"| {name} | {epoch / steps * 1e6:,.0f} | {middle:.2f}x | {low:.2f} to {high:.2f} "
            f"| {max(first - epoch, 0):.1f} | {results[-1][1]:,.0f} |",
            flush=True,
        )
