"""What it costs to watch a compiled run: activation statistics, and TensorBoard."""

import statistics
import tempfile
from dataclasses import replace
from functools import partial

import treadle as td
from benchmarks.contenders import EPOCHS
from benchmarks.race import heading, row, steady, take_turns
from benchmarks.workloads import BATCH_SIZE, WORKLOADS, classes


def watched(model, loss, data, lap, watcher=None):
    class Lap(td.Callback):
        def after_epoch(self, trainer):
            lap(tier=trainer.explain().partition(":")[0])

    callbacks = [Lap(), watcher()] if watcher else [Lap()]
    td.Trainer(model, loss, compile=True, device="cpu", callbacks=callbacks).fit(
        data, epochs=EPOCHS
    )


def compare(title, workload, watcher, rounds, target):
    contenders = {"without": watched, "with": partial(watched, watcher=watcher)}
    laps = take_turns(workload, contenders, rounds, cold=False)
    without, watching = map(steady, laps.values())
    costs = [ours / theirs - 1 for ours, theirs in zip(watching, without, strict=True)]
    low, middle, high = statistics.quantiles(costs, n=4, method="inclusive")
    row(
        title, *(f"{statistics.median(steps) * 1e6:,.1f}" for steps in (without, watching)),
        f"{middle:.1%} ({low:.1%} to {high:.1%})", f"under {target:.0%}", laps["with"][-1].tier,
    )  # fmt: skip


def main():
    heading("Watching a run", "µs a step without", "with", "cost (quartiles)", "target", "tier")
    # Each lap is as long as the default interval, and so holds exactly one sample.
    rows = td.Activations().every * BATCH_SIZE
    cnn = replace(WORKLOADS["cnn"], data=partial(classes, (1, 28, 28), 10, rows))
    compare("`td.Activations()` on cnn", cnn, td.Activations, 15, 0.10)
    # Each lap is an epoch, at whose end the logger writes all that it has gathered.
    with tempfile.TemporaryDirectory() as folder:
        logger = partial(td.TensorBoardLogger, folder)
        compare("`td.TensorBoardLogger()` on mlp", WORKLOADS["mlp"], logger, 101, 0.05)
