"""The supervised training of examples/etth1.py, beside the same training in Lightning.

    python -m benchmarks.forecasting ETTh1.csv

Each side has a process of its own and an empty compiler cache. Lightning has its progress bar,
logger and checkpoints off and a fused AdamW. Neither validates during the training.
"""

import argparse
import importlib
import json
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import treadle as td
from benchmarks.contenders import quiet_lightning
from benchmarks.jobs import python
from benchmarks.race import heading, keep_freed_memory, row

TARGET = 2.5


def with_treadle(example, train, epochs, lap, compile):
    class Lap(td.Callback):
        def after_epoch(self, trainer):
            lap()

    trainer = example.trainer_for(seed=0, compile=compile)
    trainer.fit_one_cycle(train, callbacks=[Lap()], **example.settings("supervised", epochs))
    return trainer.model


def with_lightning(example, train, epochs, lap):
    import lightning

    settings = example.settings("supervised", epochs)
    windows = TensorDataset(*map(torch.stack, zip(*train, strict=True)))
    batches = DataLoader(windows, settings["batch_size"], shuffle=True)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.model = example.forecaster(example.LENGTH, example.HORIZON)

        def training_step(self, batch):
            return F.mse_loss(self.model(batch[0]), batch[1])

        def on_train_start(self):
            lap(restart=True)

        def on_train_epoch_end(self):
            lap()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), fused=True)
            steps = settings["epochs"] * len(batches)
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, settings["lr"], steps)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    module = Module()
    quiet_lightning(max_epochs=settings["epochs"]).fit(module, batches)
    return module.model


SIDES = {
    "Lightning": with_lightning,
    "treadle, compiled": partial(with_treadle, compile=True),
    "treadle, eager": partial(with_treadle, compile=False),
}


def run_side(side, path, epochs):
    """Print the seconds of the whole training and of its last epoch, and the validation MSE."""
    import torch._dynamo  # noqa: F401  Every optimizer imports it; that is no part of a compile.

    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    example = importlib.import_module("etth1")
    train, valid, _ = example.read(path)
    keep_freed_memory()
    times = [time.perf_counter()]

    def lap(restart=False):
        if restart:
            times.clear()
        times.append(time.perf_counter())

    model = SIDES[side](example, train, epochs, lap)
    error = td.Trainer(model, F.mse_loss, compile=False).evaluate(valid)["loss"]
    print(json.dumps([times[-1] - times[0], times[-1] - times[-2], error]))


def compare(path, epochs=None):
    columns = "whole training, s", "speed", "last epoch, s", "speed", "validation MSE"
    heading("ETTh1, supervised", *columns)
    length, baseline = ["--epochs", str(epochs)] if epochs else [], None
    for side in SIDES:
        _, line = python("-m", "benchmarks.forecasting", str(path), "--side", side, *length)
        whole, last, error = json.loads(line)
        baseline = baseline or (whole, last)
        row(
            side, f"{whole:.1f}", f"{baseline[0] / whole:.2f}x", f"{last:.2f}",
            f"{baseline[1] / last:.2f}x", f"{error:.4f}",
        )  # fmt: skip
    print(f"\nThe target is {TARGET}x for the whole training, compiling included.")


def main(data):
    compare(data / "ETTh1.csv")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="ETTh1.csv")
    parser.add_argument("--epochs", type=int, help="in place of the example's number")
    parser.add_argument("--side", choices=SIDES, help="run only this side, in this process")
    options = parser.parse_args()
    if options.side:
        run_side(options.side, options.path, options.epochs)
    else:
        compare(options.path, options.epochs)
