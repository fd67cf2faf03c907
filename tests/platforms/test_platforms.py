"""Ordinary programs on simulated platforms give what they give here."""

import io
import re
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from platforms.simulated import apple_gpu, windows
from tiered import EAGER, assert_compiled_means_the_same
from torch import nn

import treadle as td
from treadle.engine.precision import choose_device
from treadle.sklearn import Regressor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulations need Linux")


def network(outputs):
    return nn.Sequential(
        nn.Linear(4, 8, False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, outputs)
    )


def table():
    features = torch.randn(40, 4, dtype=torch.float64).numpy()
    return features, features[:, 0] + 3


def readme(folder):
    text = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1].replace("=10)", "=1)"), names := {})
    return names["trainer"].evaluate(names["valid"])


def resumed_run(folder):
    data = table()
    for _ in range(2):
        callbacks = [td.Standardize(target=True), td.ClipNorm(1), td.EMA(0.5), td.KeepBest()]
        callbacks += [td.Activations(every=2), td.CSVLogger()]
        trainer = td.Trainer(
            network(1), F.mse_loss, metrics=["r2", "spearman"], callbacks=callbacks, accumulate=2,
            run=td.Run(folder / "run", resume=True, keep=1), compile=False, seed=0,
        )  # fmt: skip
        trainer.fit(data, data, epochs=3, batch_size=8)
    td.report(folder / "run", folder / "report.html")
    return trainer.evaluate(data), trainer.predict(data[0]).tolist()


def classification(folder):
    features, targets = table()
    data = features, (targets > 3).astype(int)
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0]))
    trainer = td.Trainer(network(2), loss, metrics=["f1", "auroc"], accumulate=2, seed=0)
    trainer.find_lr(data, batch_size=8, steps=12)
    trainer.fine_tune(data, data, head="3", epochs=1, batch_size=8)
    for _ in range(2):
        trainer.load(trainer.save(folder / "saved"))
    return trainer.evaluate(data)


def ensemble(folder):
    data = table()
    members = td.Ensemble([network(1), network(1)], F.mse_loss, seed=0)
    members.fit(data, epochs=2, batch_size=8)
    return members.predict(data[0]).tolist()


def estimator(folder):
    features, targets = table()
    return Regressor(epochs=2, random_state=0).fit(features, targets).predict(features).tolist()


@pytest.mark.parametrize("platform", [apple_gpu, windows])
@pytest.mark.parametrize("program", [readme, resumed_run, classification, ensemble, estimator])
def test_a_program_gives_the_same_results(platform, program, tmp_path, monkeypatch):
    # A redirected stream on Windows has an encoding as narrow as this.
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    results = []
    for place, context in enumerate((nullcontext, platform)):
        torch.manual_seed(0)
        with context():
            results.append(program(tmp_path / str(place)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_the_simulated_gpu_is_chosen_and_refuses_float64():
    with apple_gpu():
        trainer = td.Trainer(network(1), F.mse_loss, compile=True)
        trainer.fit(table(), batch_size=8, progress=False)
        assert "mps" in trainer.explain()
        with pytest.raises(TypeError, match="float64"):
            trainer.model[0].weight.double()


def test_the_cpu_takes_what_an_apple_gpu_cannot(monkeypatch):
    wide = network(1)
    wide.register_buffer("total", torch.zeros((), dtype=torch.float64))
    with apple_gpu():
        assert choose_device("auto", wide).type == "cpu"
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_world_size", lambda: 2)
        assert choose_device("auto", network(1)).type == "cpu"


@pytest.mark.parametrize("script", [None, "no program", '#!/bin/sh\ntest "$1" = --version\n'])
def test_a_fit_is_eager_with_a_missing_or_broken_compiler(script, tmp_path, monkeypatch):
    from torch._inductor import config
    from torch._inductor.utils import fresh_cache

    if script is not None:
        (tmp_path / "c++").write_text(script)
        (tmp_path / "c++").chmod(0o755)
    with (
        fresh_cache(),
        config.patch({"cpp.cxx": (str(tmp_path / "c++"),), "cpp.vec_isa_ok": False}),
    ):
        assert_compiled_means_the_same(nn.Linear(4, 3).double(), EAGER)
