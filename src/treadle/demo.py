"""A whole small run: train on scikit-learn's bundled digits, score, plot and report."""

from itertools import count
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from treadle.extras import require


def demo(output: Path) -> None:
    """Train a classifier, and leave its run, curves and report in a new folder under `output`."""
    require("sklearn", "The demo")
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    rest, test = td.split((pixels / 16, labels), 0.2, stratify=True)
    train, valid = td.split(rest, 0.15, stratify=True)
    run = next(path for n in count(1) if not (path := output / f"digits-{n}").exists())

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
    trainer = td.Trainer(
        model,
        F.cross_entropy,
        lr=2e-2,
        metrics=["accuracy"],
        callbacks=[td.Activations(every=10)],
        seed=0,
        run=run,
    )
    history = trainer.fit_one_cycle(train, valid, epochs=20)

    print(f"Held-out accuracy: {trainer.evaluate(test, stage='test')['accuracy']:.4f}")
    history.plot(run / "curves.png")
    print(f"The curves are in {run / 'curves.png'}")
    print(f"The report is in {td.report(run, run / 'report.html')}")
