"""Whether compiled and eager training end equally well on real data, over several seeds."""

import statistics

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from benchmarks import rates
from benchmarks.race import heading, row
from benchmarks.workloads import cnn


def mnist(folder):
    x, y, _ = rates.mnist(folder)
    return cnn, x.reshape(-1, 1, 28, 28), y


def adult(folder):
    x, y, outputs = rates.adult(folder)

    def model():  # With dropout, because the tiers draw their masks differently.
        return nn.Sequential(
            nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Dropout(0.3),
            nn.Linear(128, 64), nn.ReLU(), nn.Dropout(0.3), nn.Linear(64, outputs),
        )  # fmt: skip

    return model, x, y


def score(model, train, test, compile, seed, epochs):
    torch.manual_seed(seed)
    trainer = td.Trainer(model(), F.cross_entropy, metrics=["accuracy"], compile=compile, seed=seed)
    trainer.fit_one_cycle(train, epochs=epochs, lr=3e-3, progress=False)
    return trainer.evaluate(test) | {"tier": trainer.explain().partition(":")[0]}


def main(data, seeds=5, epochs=2):
    columns = "compiled", "eager", "difference / deviation (target under 1)", "tier"
    heading(f"quality on held-out rows: mean ± deviation of {seeds} seeds", *columns)
    for load in (mnist, adult):
        model, x, y = load(data)
        order = np.random.default_rng(0).permutation(len(x))
        train, test = [(x[rows], y[rows]) for rows in np.split(order, [len(x) * 4 // 5])]
        sides = [
            [score(model, train, test, compile, seed, epochs) for seed in range(seeds)]
            for compile in (True, False)
        ]
        for metric in ("loss", "accuracy"):
            values = np.array([[result[metric] for result in side] for side in sides])
            means, deviations = values.mean(1), values.std(1, ddof=1)
            cells = map("{:.4f} ± {:.4f}".format, means, deviations)
            gap = abs(means[0] - means[1]) / statistics.mean(deviations)
            row(f"{load.__name__}: {metric}", *cells, f"{gap:.2f}", sides[0][-1]["tier"])
