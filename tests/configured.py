"""Jobs for other ranks in the tests of configs."""

import sys
from pathlib import Path

import pytest
import toys

import treadle as td
from treadle.configs.training import plan, train_all


def numbered_runs(parallel, folder):
    trainers = [
        toys.trainer(run=td.Run(folder / "a", numbered=True), parallel=parallel) for _ in "ab"
    ]
    toys.fit(trainers[0], toys.classes())
    return [trainer.run_folder.name for trainer in trainers]


def sweep_twice(_, folder):
    """Run the sweep of `folder`'s config, one run of which diverges, and then resume it longer."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        for epochs in (1, 2):
            overrides = ["model.drop=0", "sweep.trainer.lr=[1e30, 0.01]", f"fit.epochs={epochs}"]
            with pytest.raises(td.NonFiniteError, match="These runs"):
                train_all(plan(Path("a.yaml"), overrides), print)
