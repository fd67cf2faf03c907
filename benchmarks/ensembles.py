"""Many models at once, against training them one after another."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import treadle as td
from benchmarks.contenders import EPOCHS, tuned_loop, with_skorch
from benchmarks.race import heading, row, speed, steady, take_turns
from benchmarks.workloads import BATCH_SIZE, WORKLOADS, mlp

MEMBERS = 16
TARGETS = {"tuned loop": 6, "skorch": 15}
RATES = [3e-4, 1e-3, 3e-3, 1e-2]
SEARCH_EPOCHS = 10
SEARCH_TARGET = 5


def with_ensemble(model, loss, data, lap, compile):
    class Lap(td.Callback):
        def after_epoch(self, trainer):
            lap()

    models = [model] + [mlp() for _ in range(MEMBERS - 1)]
    ensemble = td.Ensemble(
        models, loss, compile=compile, device="cpu", callbacks=lambda at: [] if at else [Lap()]
    )
    ensemble.fit(data, epochs=EPOCHS, progress=False)


def members():
    """The peers train one model, since 16 in a row take 16 times as long."""
    contenders = {
        "tuned loop": tuned_loop,
        "skorch": with_skorch,
        "treadle, compiled": partial(with_ensemble, compile=True),
        "treadle, eager": partial(with_ensemble, compile=False),
    }
    laps = take_turns(WORKLOADS["mlp"], contenders)
    shares = {name: 1 if name in TARGETS else MEMBERS for name in laps}
    steps = {name: [step / shares[name] for step in steady(laps[name])] for name in laps}
    against = [f"against {name} (target {target}x, compiled)" for name, target in TARGETS.items()]
    heading(f"{MEMBERS} `mlp` members", "µs a member's step", *against, "compile and warm-up, s")
    for name, (first, *rest) in laps.items():
        warm_up = max(first.seconds - np.median([lap.seconds for lap in rest]), 0)
        leads = [speed(steps[peer], steps[name])[1] for peer in TARGETS]
        row(name, f"{np.median(steps[name]) * 1e6:,.0f}", *leads, f"{warm_up:.1f}")


def regressor(inputs):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )


def search_with_skorch(x, y, folds):
    import skorch

    net = skorch.NeuralNetRegressor(
        partial(regressor, x.shape[1]), optimizer=torch.optim.AdamW, optimizer__fused=True,
        max_epochs=SEARCH_EPOCHS, batch_size=BATCH_SIZE, iterator_train__shuffle=True,
        train_split=None, verbose=0,
    )  # fmt: skip
    grid = {"neuralnetregressor__lr": RATES}
    found = GridSearchCV(make_pipeline(StandardScaler(), net), grid, cv=folds).fit(x, y)
    return found.best_params_["neuralnetregressor__lr"], found.best_score_


def search_with_treadle(x, y, folds):
    found = td.sweep(
        partial(regressor, x.shape[1]), F.mse_loss, (x, y), lr=RATES, cv=folds, device="cpu",
        callbacks=[td.Standardize()], metrics=["r2"], monitor="valid_r2", epochs=SEARCH_EPOCHS,
        batch_size=BATCH_SIZE, progress=False,
    )  # fmt: skip
    return found.best["lr"], found.table["valid_r2"][0]


def timed(contender, path, cache):
    """Run in a new process, with an empty compiler cache. Imports are not timed."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    import skorch  # noqa: F401
    import torch._dynamo  # Every optimizer imports it.

    torch.manual_seed(0)
    table = pd.get_dummies(pd.read_csv(path).dropna()).astype(np.float32)
    y = table.pop("median_house_value").to_numpy()[:, None] / 100_000
    started = time.perf_counter()
    found = contender(table.to_numpy(), y, KFold(5, shuffle=True, random_state=0))
    return time.perf_counter() - started, *found


def search(data):
    """Everyone scales inside each fold, and fits the best rate once more on all rows."""
    contenders = {
        "GridSearchCV over skorch": search_with_skorch,
        "td.sweep": search_with_treadle,
    }
    title = f"A search of 5 folds and 4 rates on housing.csv, {SEARCH_EPOCHS} epochs each"
    heading(
        title, "seconds, any compile included", f"speed (target {SEARCH_TARGET}x)", "rate", "R2"
    )
    times = []
    for name, contender in contenders.items():
        context = multiprocessing.get_context("spawn")
        with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, context) as process:
            seconds, rate, r2 = process.submit(
                timed, contender, data / "housing.csv", cache
            ).result()
        times.append(seconds)
        row(name, f"{seconds:.1f}", f"{times[0] / seconds:.2f}x", f"{rate:g}", f"{r2:.3f}")
