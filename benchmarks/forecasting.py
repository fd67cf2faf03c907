"""All of examples/etth1.py, beside the same training in Lightning.

    python -m benchmarks.forecasting ETTh1.csv

Each side has a process of its own and an empty compiler cache, and both are scored by the example's
code. Lightning has its progress bar, logger and checkpoints off and a fused AdamW.
"""

import argparse
import importlib
import json
import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.contenders import quiet_lightning
from benchmarks.jobs import python
from benchmarks.race import heading, keep_freed_memory, row

TARGET = 2.5


def with_treadle(example, *arguments):
    example.train(*arguments, compile=True, seed=0)


def with_lightning(example, name, stage, model, windows):
    import lightning

    rows = TensorDataset(*map(torch.stack, zip(*windows, strict=True)))
    batches = DataLoader(rows, example.BATCH_SIZE, shuffle=True)
    task = example.masked(stage) if name == "pretrain" else None
    if name == "probe":
        model.model.encoder.requires_grad_(False).eval()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return task(model, batch[0]).loss if task else stage.loss(model(batch[0]), batch[1])

        def configure_optimizers(self):
            trained = [each for each in self.parameters() if each.requires_grad]
            optimizer, steps = torch.optim.AdamW(trained, fused=True), stage.epochs * len(batches)
            cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, stage.lr, steps)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]

    quiet_lightning(max_epochs=stage.epochs).fit(Module(), batches)


SIDES = {"treadle": with_treadle, "Lightning": with_lightning}


def run_side(side, path):
    """Print each stage's seconds of training, and each forecaster's scores."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
    example, seconds = importlib.import_module("etth1"), {}
    keep_freed_memory()

    def timed(train, name, *arguments):
        started = time.perf_counter()
        train(example, name, *arguments)
        seconds[name] = time.perf_counter() - started

    trained = example.forecasters(
        example.read(path), example.STAGES, 0, partial(timed, SIDES[side])
    )
    scores = dict(trained)
    print(json.dumps([seconds, scores]))


def compare(path):
    columns = "test_mse", "test_mae", "papers_mse", "papers_mae", "valid_mse"
    heading("ETTh1", "seconds", *columns)
    wholes = {}
    for side in SIDES:
        wholes[side], line = python("-m", "benchmarks.forecasting", str(path), "--side", side)
        seconds, scores = json.loads(line)
        for name, taken in seconds.items():
            cells = (f"{scores[name][each]:.4f}" if name in scores else "" for each in columns)
            row(f"{side}, {name}", f"{taken:.1f}", *cells)
        row(f"{side}, the whole process", f"{wholes[side]:.1f}", *[""] * len(columns))
    speed = wholes["Lightning"] / wholes["treadle"]
    print(f"\ntreadle is {speed:.2f}x as fast; the target is {TARGET}x.")


def main(data):
    compare(data / "ETTh1.csv")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="ETTh1.csv")
    parser.add_argument("--side", choices=SIDES, help="run only this side, in this process")
    options = parser.parse_args()
    if options.side:
        run_side(options.side, options.path)
    else:
        compare(options.path)
