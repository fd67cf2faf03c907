"""Whole calls that train `mlp` through each interface, beside the matching hand-written loop."""

import contextlib
import copy
import io
import statistics
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

import treadle as td
from benchmarks.contenders import adamw, loader, shuffled
from benchmarks.inference import in_order
from benchmarks.race import alternate, heading, row, speed
from benchmarks.storage import Rows
from benchmarks.workloads import BATCH_SIZE, classes, mlp

SWEEP = {"start": 1e-7, "end": 0.1, "steps": 100}


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        # Iterating over a tensor makes all of its rows at once. That sets off a full garbage
        # collection every few epochs, which would fall on whichever contender is running.
        return ((self.x[row], self.y[row]) for row in range(len(self.x)))


class Losses(td.Callback):
    def after_step(self, trainer):
        self.latest = trainer.state.loss


class ByHand:
    def __init__(self):
        self.model = mlp()
        self.optimizer = adamw(self.model)

    def fit(self, batches, after_step=None):
        model, optimizer = self.model, self.optimizer
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            if after_step:
                after_step(loss)

    def validated(self, train, valid):
        self.fit(shuffled(train))
        with torch.inference_mode():
            scores = torch.cat([self.model(x) for x, _ in in_order(valid)])
            return F.cross_entropy(scores, valid[1]), (scores.argmax(1) == valid[1]).float().mean()

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()

    def saved(self, train, path):
        self.fit(shuffled(train))
        torch.save(self.state(), path)

    def find_lr(self, train):
        before, losses = copy.deepcopy(self.state()), []
        (group,) = self.optimizer.param_groups
        group["lr"] = SWEEP["start"]

        def record(loss):
            losses.append(loss.item())
            group["lr"] *= (SWEEP["end"] / SWEEP["start"]) ** (1 / (SWEEP["steps"] - 1))

        batches = zip(range(SWEEP["steps"]), shuffled(train), strict=False)
        self.fit((batch for _, batch in batches), record)
        self.model.load_state_dict(before[0])
        self.optimizer.load_state_dict(before[1])


def cases(rows, scratch):
    """Give, for each case, what is done by hand and what with a trainer."""
    hand = ByHand()
    data, large = classes((32,), 2, rows), classes((32,), 2, 10 * rows)
    valid = tuple(column[: rows // 5] for column in data)
    arrays = tuple(column.numpy() for column in data)
    frames = pd.DataFrame(arrays[0]), pd.Series(arrays[1])
    dataset, stream, batches = Rows(*data), Stream(*data), loader(data)

    def fit(*data, progress=False, **options):
        return lambda trainer: trainer.fit(*data, progress=progress, **options)

    def loop(data, after_step=None):
        return lambda: hand.fit(shuffled(data), after_step)

    return {
        "fit on tensors": (loop(data), fit(data)),
        "ten times the data": (loop(large), fit(large)),
        "NumPy arrays": (lambda: loop(tuple(map(torch.from_numpy, arrays)))(), fit(arrays)),
        "DataFrames": (
            lambda: loop(tuple(torch.tensor(frame.to_numpy()).contiguous() for frame in frames))(),
            fit(frames),
        ),
        "a Dataset": (lambda: hand.fit(DataLoader(dataset, BATCH_SIZE, True)), fit(dataset)),
        "a DataLoader": (lambda: hand.fit(batches), fit(batches)),
        "a stream": (lambda: hand.fit(DataLoader(stream, BATCH_SIZE)), fit(stream)),
        "steps": (
            loop(data, torch.Tensor.item),
            lambda trainer: [state.loss for state in trainer.steps(data, progress=False)],
        ),
        "a callback on every step": (
            loop(data, torch.Tensor.item),
            fit(data, callbacks=[Losses()]),
        ),
        "validation with accuracy": (partial(hand.validated, data, valid), fit(data, valid)),
        "the bar": (
            lambda: hand.fit(tqdm(shuffled(data), total=rows // BATCH_SIZE)),
            fit(data, progress=True),
        ),
        "find_lr": (
            partial(hand.find_lr, data),
            lambda trainer: trainer.find_lr(data, divergence=None, **SWEEP),
        ),
        "a run folder": (partial(hand.saved, data, scratch / "state.pt"), fit(data)),
    }


class Terminal(io.StringIO):
    """Takes the output, and has a bar drawn as on a screen."""

    def isatty(self):
        return True


def main(rows=32_000, rounds=5):
    heading("interfaces: a call of one `mlp` epoch", "by hand, ms", "compiled", "eager", "tier")
    torch.manual_seed(0)

    def pair(folder=None):
        return [
            td.Trainer(
                mlp(), F.cross_entropy, metrics=["accuracy"], compile=compile, device="cpu",
                run=folder and folder / str(compile),
            )
            for compile in (True, False)
        ]  # fmt: skip

    with tempfile.TemporaryDirectory() as scratch:
        plain, saving = pair(), pair(Path(scratch))
        for name, (by_hand, call) in cases(rows, Path(scratch)).items():
            trainers = saving if name == "a run folder" else plain
            functions = [by_hand, *(partial(call, trainer) for trainer in trainers)]
            with contextlib.redirect_stdout(Terminal()), contextlib.redirect_stderr(Terminal()):
                baseline, *ours = alternate(functions, rounds)
            tier = "" if name == "find_lr" else trainers[0].explain().partition(":")[0]
            cells = (speed(baseline, seconds)[1] for seconds in ours)
            row(name, f"{statistics.median(baseline) * 1e3:,.0f}", *cells, tier)
