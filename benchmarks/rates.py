"""Compare training at the rate that `find_lr` suggests with the best of a grid of rates.

    python -m benchmarks rates --data FOLDER

The folder holds mnist_10k.npz, housing.csv and adult-train.csv.
"""

import math
import statistics

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from benchmarks.race import heading, row

GRID = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
SEEDS = (0, 1, 2)
EPOCHS = 3


def mnist(folder):
    with np.load(folder / "mnist_10k.npz") as data:
        return data["x"].reshape(-1, 784) / 255, data["y"].astype(np.int64), 10


def housing(folder):
    table = pd.read_csv(folder / "housing.csv").dropna()
    value = table.pop("median_house_value")
    return features(table), (value / 100_000).to_numpy(), 1


def adult(folder):
    table = pd.read_csv(folder / "adult-train.csv", header=None, skipinitialspace=True)
    rich = table.pop(14) == ">50K"
    return features(table), rich.to_numpy(np.int64), 2


def features(table):
    numbers = table.select_dtypes("number")
    categories = pd.get_dummies(table.drop(columns=numbers.columns))
    return np.hstack([(numbers - numbers.mean()) / numbers.std(), categories])


def compare(x, y, outputs):
    """Return the suggestions, and the mean last validation loss at them and on `GRID`."""
    order = np.random.default_rng(0).permutation(len(x))
    train, valid = [(x[rows], y[rows]) for rows in np.split(order, [len(x) * 4 // 5])]

    def trainer(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(
            nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(),
            nn.Linear(64, outputs),
        )  # fmt: skip
        loss = F.mse_loss if outputs == 1 else F.cross_entropy
        return td.Trainer(model, loss, compile=False, seed=seed)

    def loss_at(rate, seed):
        fresh = trainer(seed)
        try:
            fresh.fit(train, epochs=EPOCHS, lr=rate, progress=False)
        except td.NonFiniteError:
            return math.inf
        return fresh.evaluate(valid, batch_size=None)["loss"]

    suggested = [trainer(seed).find_lr(train).suggestion for seed in SEEDS]
    found = statistics.mean(map(loss_at, suggested, SEEDS))
    grid = {rate: statistics.mean(loss_at(rate, seed) for seed in SEEDS) for rate in GRID}
    return suggested, found, grid


def main(data):
    columns = "Suggested rates", "Loss", "Best rate of the grid", "Its loss", "Ratio", "Target"
    heading("Training at the suggested rate", *columns)
    for load in (mnist, housing, adult):
        suggested, found, grid = compare(*load(data))
        rates, best = ", ".join(f"{rate:.2g}" for rate in suggested), min(grid, key=grid.get)
        losses = f"{found:.4f}", f"{best:g}", f"{grid[best]:.4f}", f"{found / grid[best]:.3f}"
        row(load.__name__, rates, *losses, "at most 1.10")
