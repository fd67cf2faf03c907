"""The time and the size of the report of a long run."""

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

import treadle as td
from benchmarks.race import heading, row

STEPS = 1_000_000
EPOCHS = 2_000


def long_run(path, steps=STEPS, epochs=EPOCHS):
    """Write a run with made-up curves, and a full record of activations from a real fit."""
    model = nn.Sequential(
        nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    trainer = td.Trainer(
        model, nn.CrossEntropyLoss(), callbacks=[td.Activations(every=1)], compile=False, run=path
    )
    data = torch.randn(640, 32), torch.randint(2, (640,))
    history = trainer.fit(data, steps=200, progress=False)

    noise = np.random.default_rng(0).lognormal(0, 0.2, (2, steps))
    step = np.arange(1, steps + 1)
    level, rate = 0.1 + step**-0.3, 1e-3 * (1 + np.cos(np.pi * step / steps))
    history.truncate(0)
    history.extend_steps(
        {"step": step, "loss": level * noise[0], "lr": rate, "grad_norm": noise[1]}
    )
    for epoch in range(1, epochs + 1):
        end = epoch * steps // epochs
        loss = float(level[end - 1])
        scores = {"train_loss": loss, "valid_loss": 1.1 * loss, "valid_accuracy": 1 - loss / 2}
        history.add_epoch({"epoch": epoch, "step": end, **scores, "seconds": 1.0})
    trainer.checkpoint("end")


def main():
    with tempfile.TemporaryDirectory() as folder:
        long_run(Path(folder, "run"))
        started = time.perf_counter()  # Importing matplotlib and jinja2 is part of it.
        page = td.report(Path(folder, "run"), Path(folder, "report.html"))
        seconds, megabytes = time.perf_counter() - started, page.stat().st_size / 1e6
    heading(f"The report of {STEPS:,} updates, with activations", "Measured", "Target")
    row("time", f"{seconds:.1f} s", "under 5 s")
    row("size", f"{megabytes:.2f} MB", "under 5 MB")
