"""Forecast ETTh1: supervised, then by masked pretraining with a linear probe and with fine-tuning.

    python examples/etth1.py ETTh1.csv

All 7 columns are forecast 96 hours ahead from the 336 before, and scored in scaled units on every
window. The settings were chosen on the validation part.
"""

import argparse
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from patchtst import PATCH_LENGTH, forecaster, reconstructor
from torch import nn

import treadle as td

LENGTH, HORIZON = 336, 96
ENDS = 8_640, 11_520, 14_400  # Of the training, validation and test rows.
BATCH_SIZE = 32
MODES = "supervised", "probe", "fine-tune"
EPOCHS = {"supervised": 4, "pretrain": 2, "probe": 6, "fine-tune": 3}
RATES = {"supervised": 5e-4, "pretrain": 3e-3, "probe": 1e-3, "fine-tune": 1e-3}


def read(path: str, ends: Sequence[int] = ENDS) -> tuple[td.Windows, ...]:
    """Return the training, validation and test windows, scaled by the training rows."""
    table = pd.read_csv(path, index_col="date")[: ends[2]]
    seen = table[: ends[0]]
    values = np.ascontiguousarray((table - seen.mean()) / seen.std(ddof=0), np.float32)
    return td.Windows(values, LENGTH, HORIZON).split(*ends[:2])


def settings(stage: str, epochs: int | None) -> dict[str, object]:
    length = EPOCHS[stage] if epochs is None else epochs
    return {"epochs": length, "lr": RATES[stage], "batch_size": BATCH_SIZE, "progress": False}


def trainer_for(seed: int, compile: bool, pretrained: nn.Module | None = None) -> td.Trainer:
    torch.manual_seed(seed)
    model = forecaster(LENGTH, HORIZON)
    if pretrained is not None:
        td.transfer_weights(model, pretrained, exclude="head")
    return td.Trainer(model, F.mse_loss, metrics=["mse", "mae"], compile=compile, seed=seed)


def train_models(
    train: td.Windows, modes: Sequence[str], seed: int, epochs: int | None, compile: bool
) -> Iterator[tuple[str, td.Trainer]]:
    """Train a forecaster in each of `modes`."""
    if "supervised" in modes:
        trainer = trainer_for(seed, compile)
        trainer.fit_one_cycle(train, **settings("supervised", epochs))
        yield "supervised", trainer
    if "probe" in modes or "fine-tune" in modes:
        torch.manual_seed(seed)
        pretrained, task = reconstructor(LENGTH), td.MaskedReconstruction(PATCH_LENGTH, 0.4)
        trainer = td.Trainer(pretrained, task=task, compile=compile, seed=seed)
        trainer.fit_one_cycle(train, **settings("pretrain", epochs))
    if "probe" in modes:
        trainer = trainer_for(seed, False, pretrained)  # Compiling gains one linear layer little.
        trainer.linear_probe(train, **settings("probe", epochs))
        yield "probe", trainer
    if "fine-tune" in modes:
        trainer = trainer_for(seed, compile, pretrained)
        trainer.fine_tune(train, **settings("fine-tune", epochs))
        yield "fine-tune", trainer


def main() -> None:
    parser = argparse.ArgumentParser(description="Forecast ETTh1 with a small PatchTST.")
    parser.add_argument("path", help="ETTh1.csv")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--epochs", type=int, help="for every stage, in place of its own number")
    parser.add_argument("--ends", type=int, nargs=3, default=ENDS, help="the row each part ends at")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    arguments = parser.parse_args()

    train, valid, test = read(arguments.path, arguments.ends)
    print(f"Windows: {len(train):,} / {len(valid):,} / {len(test):,}")
    rows = []
    for seed in arguments.seeds:
        models = train_models(train, arguments.modes, seed, arguments.epochs, not arguments.eager)
        for mode, trainer in models:
            row = {}
            for part, windows in (("valid", valid), ("test", test)):
                scores = trainer.evaluate(windows)
                row |= {f"{part}_{name}": scores[name] for name in ("mse", "mae")}
            shown = ", ".join(f"{name} {value:.4f}" for name, value in row.items())
            print(f"{mode}, seed {seed}: {shown}", flush=True)
            rows.append({"mode": mode} | row)
    means = pd.DataFrame(rows).groupby("mode", sort=False).mean()
    print(f"Means over the seeds:\n{means.round(4).to_string()}")


if __name__ == "__main__":
    main()
