"""Forecast ETTh1 with PatchTST: supervised, and pretrained with a linear probe or fine-tuning.

    python examples/etth1.py ETTh1.csv

All 7 columns are forecast 96 hours ahead, and scored in scaled units. The models are the paper's.
The losses, learning rates, epochs and fine-tuning's dropout were chosen on the validation part.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from patchtst import Encoder, Forecaster, Reconstructor
from torch import Tensor, nn
from torch.utils.data import Subset

import treadle as td

HORIZON, BATCH_SIZE = 96, 32
ENDS = 8_640, 11_520, 14_400  # Of the training, validation and test rows.
PAPERS_BATCH_SIZE = 128  # Its supervised code leaves out the last, short batch of test windows.


def blended_loss(forecast: Tensor, target: Tensor) -> Tensor:
    error = forecast - target
    return (error.square() + error.abs()).mean() / 2


class Stage(NamedTuple):
    length: int
    patch: int
    stride: int
    dropout: float
    loss: Callable[[Tensor, Tensor], Tensor]
    lr: float
    epochs: int


STAGES = {
    "supervised": Stage(336, 16, 8, 0.3, blended_loss, 1e-3, 6),
    "pretrain": Stage(512, 12, 12, 0.2, F.mse_loss, 5e-3, 8),
    "probe": Stage(512, 12, 12, 0.2, F.mse_loss, 1e-3, 6),
    "fine-tune": Stage(512, 12, 12, 0.05, blended_loss, 3e-4, 2),
}


def read(path: str, ends: Sequence[int] = ENDS) -> dict[int, tuple[td.Windows, ...]]:
    """Return the training, validation and test windows for each input length."""
    table = pd.read_csv(path, index_col="date")[: ends[2]]
    seen = table[: ends[0]]
    values = np.ascontiguousarray((table - seen.mean()) / seen.std(ddof=0), np.float32)
    lengths = {stage.length for stage in STAGES.values()}
    return {length: td.Windows(values, length, HORIZON).split(*ends[:2]) for length in lengths}


def masked(stage: Stage) -> td.MaskedReconstruction:
    return td.MaskedReconstruction(stage.patch, 0.4, loss=stage.loss)


def train(name: str, stage: Stage, model: nn.Module, windows: td.Windows, **options) -> None:
    objective = {"task": masked(stage)} if name == "pretrain" else {"loss": stage.loss}
    trainer = td.Trainer(model, lr=stage.lr, **objective, **options)
    fit = trainer.linear_probe if name == "probe" else trainer.fit_one_cycle
    fit(windows, epochs=stage.epochs, batch_size=BATCH_SIZE, progress=False)


def score(model: nn.Module, valid: td.Windows, test: td.Windows) -> dict[str, float]:
    trainer = td.Trainer(model, F.mse_loss, metrics=["mse", "mae"])
    papers = Subset(test, range(len(test) - len(test) % PAPERS_BATCH_SIZE))
    scores = {}
    for part, windows in ("valid", valid), ("test", test), ("papers", papers):
        found = trainer.evaluate(windows, batch_size=BATCH_SIZE)
        scores |= {f"{part}_{name}": found[name] for name in ("mse", "mae")}
    return scores


def forecasters(
    windows: dict[int, tuple[td.Windows, ...]], stages: dict[str, Stage], seed: int, train: Callable
) -> Iterator[tuple[str, dict[str, float]]]:
    """Train each stage's model, and yield the forecasters' scores."""
    pretrained = None
    for name, stage in stages.items():
        torch.manual_seed(seed)
        encoder = Encoder(stage.length, stage.patch, stage.stride, stage.dropout)
        training, *held_out = windows[stage.length]
        if name == "pretrain":
            pretrained = td.RevIN(Reconstructor(encoder))
            train(name, stage, pretrained, training)
            continue
        model = td.RevIN(Forecaster(encoder, HORIZON))
        if pretrained is not None:
            td.transfer_weights(model, pretrained, exclude="head")
        train(name, stage, model, training)
        yield name, score(model, *held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description="Forecast ETTh1 with PatchTST.")
    parser.add_argument("path", help="ETTh1.csv")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--epochs", type=int, help="for every stage, in place of its own number")
    parser.add_argument("--ends", type=int, nargs=3, default=ENDS, help="the row each part ends at")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    arguments = parser.parse_args()

    windows = read(arguments.path, arguments.ends)
    stages = {
        name: stage._replace(epochs=arguments.epochs or stage.epochs)
        for name, stage in STAGES.items()
    }
    for seed in arguments.seeds:
        fit = partial(train, compile=not arguments.eager, seed=seed)
        for name, scores in forecasters(windows, stages, seed, fit):
            shown = ", ".join(f"{column} {value:.4f}" for column, value in scores.items())
            print(f"{name}, seed {seed}: {shown}", flush=True)


if __name__ == "__main__":
    main()
