"""Whole processes, from start to exit, with an empty compiler cache.

python -m benchmarks.jobs MODEL... [--seconds 2 20]
"""

import argparse
import compileall
import contextlib
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch

from benchmarks.contenders import tuned_loop
from benchmarks.everyday import EVERYDAY
from benchmarks.profiled import PROFILED
from benchmarks.race import heading, keep_freed_memory, row
from benchmarks.unseen import UNSEEN
from benchmarks.workloads import THREE, WORKLOADS

MODELS = WORKLOADS | EVERYDAY | PROFILED | UNSEEN
TARGET = 1.1  # treadle's time over the tuned loop's, for a job of any length.


def tuned_job(workload, epochs):
    """Return the time at which each epoch ended."""
    ends = []

    def lap():
        ends.append(time.perf_counter())
        if len(ends) == epochs:
            raise InterruptedError

    keep_freed_memory()
    with contextlib.suppress(InterruptedError):
        tuned_loop(workload.model(), workload.loss, workload.data(), lap)
    return ends


def treadle_job(workload, epochs):
    import treadle as td

    trainer = td.Trainer(workload.model(), workload.loss, device="cpu")
    trainer.fit(workload.data(), epochs=epochs)
    print(trainer.explain().partition(":")[0])


def python(*arguments):
    """Return the seconds that a new Python takes, and the last line that it prints."""
    # pip gave torch its bytecode, while an editable treadle may have none.
    (source,) = importlib.util.find_spec("treadle").submodule_search_locations
    compileall.compile_dir(source, quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        cold = os.environ | {"TORCHINDUCTOR_CACHE_DIR": scratch, "TMPDIR": scratch}
        started = time.perf_counter()
        done = subprocess.run(
            [sys.executable, *arguments], env=cold, text=True, capture_output=True
        )
        seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(done.stderr)
    return seconds, done.stdout.strip().rpartition("\n")[2]


def jobs(names, lengths):
    """Time jobs in which the tuned loop trains for about each of `lengths` seconds."""
    heading("whole jobs", "epochs", "tuned loop, s", "treadle, s", "time", "target", "tier")
    for name in names:
        ends = tuned_job(MODELS[name], 5)
        epoch = (ends[-1] - ends[1]) / 3
        for length in lengths:
            epochs = str(max(round(length / epoch), 1))
            times, tiers = {"tuned": [], "treadle": []}, {}
            for side in [*times, *reversed(times)] if length < 10 else times:
                job = "-m", "benchmarks.jobs", name, "--job", side, epochs
                seconds, tiers[side] = python(*job)
                times[side].append(seconds)
            theirs, ours = map(statistics.mean, times.values())
            cells = f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}x", f"at most {TARGET}x"
            row(f"{name}, {length} s of training", epochs, *cells, tiers["treadle"])


def short():
    jobs(THREE, (2, 20))


def long():
    jobs(("mlp", "transformer"), (180,))


def importing(rounds=5):
    script = (
        "from time import perf_counter as now; a = now(); import torch; b = now(); "
        "import treadle; print(b - a, now() - b)"
    )
    times = [map(float, python("-c", script)[1].split()) for _ in range(rounds)]
    theirs, ours = map(statistics.median, zip(*times, strict=True))
    heading("import", "seconds", "target")
    row("`import torch`", f"{theirs:.3f}", "")
    row("`import treadle` adds", f"{ours:.3f}", "under 0.2")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=MODELS)
    parser.add_argument("--seconds", nargs="+", type=int, default=(2, 20))
    parser.add_argument("--job", nargs=2, metavar=("SIDE", "EPOCHS"), help="be one timed process")
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.job:
        job = {"tuned": tuned_job, "treadle": treadle_job}[options.job[0]]
        job(MODELS[options.names[0]], int(options.job[1]))
    else:
        jobs(options.names, options.seconds)
