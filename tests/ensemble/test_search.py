import copy
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    RepeatedKFold,
    StratifiedKFold,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)
from torch import nn
from torch.utils.data import TensorDataset

import treadle as td
from treadle.ensemble.folds import holdout_split

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(62, 3))
Y = X @ [1.0, -2.0, 0.5] + RANDOM.normal(size=62)


def line():
    return nn.Linear(3, 1).double()


def test_cross_validation_equals_scikit_learns_with_scaling_inside_each_fold():
    x, y, cv = pd.DataFrame(50 * X + 1000), pd.Series(Y), KFold(3, shuffle=True, random_state=0)
    found = td.cross_validate(
        line, F.mse_loss, (x, y), cv=cv, metrics=["r2"], callbacks=[td.Standardize(target=True)],
        optimizer="sgd", lr=0.4, epochs=40, batch_size=None,
    )  # fmt: skip
    assert "vectorised" in found.ensemble.explain()
    scores = cross_val_score(LinearRegression(), x, y, cv=cv)
    np.testing.assert_allclose(found.scores["r2"], scores, atol=1e-6)
    np.testing.assert_allclose(found.summary.loc["r2"], [scores.mean(), scores.std(ddof=1)], 1e-4)
    expected = cross_val_predict(LinearRegression(), x, y, cv=cv)
    np.testing.assert_allclose(found.predictions[:, 0], expected, atol=1e-6)


def test_held_out_rows_never_reach_a_member():
    def first_member(x, y):
        callbacks = [td.Standardize(target=True), td.EarlyStopping(patience=1)]
        found = td.cross_validate(
            line, F.mse_loss, (x, y), cv=KFold(2), holdout=0.2, callbacks=callbacks,
            lr=0.3, epochs=6, batch_size=8,
        )  # fmt: skip
        return found.ensemble.trainers[0].predict(X)

    x, y = X.copy(), Y.copy()
    x[:31], y[:31] = 9 * x[:31], -y[:31]
    np.testing.assert_array_equal(first_member(X, Y), first_member(x, y))


def test_splitters_get_labels_and_groups():
    labels, groups = (np.arange(62) < 12).astype(int), np.arange(62) // 10
    data = TensorDataset(torch.tensor(X), torch.tensor(labels))
    found = td.cross_validate(nn.Linear(3, 2), F.cross_entropy, data, cv=StratifiedKFold(3))
    assert [labels[test].sum() for _, test in found.folds] == [4, 4, 4]
    found = td.cross_validate(line, F.mse_loss, (X, Y), cv=GroupKFold(3), groups=groups)
    assert all(set(groups[train]).isdisjoint(groups[test]) for train, test in found.folds)


def test_rows_held_out_twice_or_never():
    found = td.cross_validate(line, F.mse_loss, (X, Y), cv=RepeatedKFold(n_splits=2, n_repeats=2))
    everyone = found.ensemble.predict(X, reduce=None)
    holders = [at for at, (_, test) in enumerate(found.folds) if 7 in test]
    np.testing.assert_allclose(found.predictions[7], everyone[holders, 7].mean())
    found = td.cross_validate(line, F.mse_loss, (X, Y), cv=TimeSeriesSplit(2))
    assert np.isnan(found.predictions[:, 0]).tolist() == [True] * 22 + [False] * 40


def test_a_sweep_equals_one_fit_for_each_setting():
    model, train, valid = line(), (X[:40], Y[:40]), (X[40:], Y[40:])
    before, fit = copy.deepcopy(model), {"epochs": 3, "batch_size": 8}
    found = td.sweep(
        model, F.mse_loss, train, [valid], lr=[0.001, 0.2], weight_decay=[3.0, 0.0], seed=[1, 2],
        metrics=["r2"], monitor="r2", **fit,
    )  # fmt: skip
    assert torch.equal(model.weight, before.weight)
    for row in found.scores.itertuples():
        optimizer = td.Optimizer(weight_decay=row.weight_decay)
        trainer = td.Trainer(copy.deepcopy(model), F.mse_loss, optimizer=optimizer, seed=row.seed)
        trainer.fit(train, lr=row.lr, progress=False, **fit)
        assert trainer.evaluate(valid)["loss"] == pytest.approx(row.valid_loss)
    assert found.best == {"lr": 0.2, "weight_decay": 0.0}
    winners = found.scores["valid_r2"][6:]
    assert found.table.loc[0, "valid_r2"] == pytest.approx(winners.mean())
    assert found.table.loc[0, "valid_r2_std"] == pytest.approx(winners.std())
    assert found.model is found.ensemble.models[winners.idxmax()]


def test_a_sweep_over_folds_passes_over_divergence_and_refits(tmp_path):
    with pytest.warns(td.TreadleWarning, match="diverged"):
        found = td.sweep(
            line, F.mse_loss, (X, Y), cv=2, lr=[1e30, 0.4], optimizer="sgd", epochs=30, run=tmp_path
        )
    assert found.table["lr"].tolist() == [0.4, 1e30]
    assert np.isnan(found.table["valid_loss"][1])
    expected = LinearRegression().fit(X, Y).coef_
    np.testing.assert_allclose(found.model.weight.detach()[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Pass one"),
        ({"cv": 1}, "cv=1"),
        ({"cv": [([0, 1], [1, 2])]}, "both trains on row 1"),
        ({"cv": 3, "groups": Y}, "groups needs a splitter"),
        ({"cv": 3, "lr": []}, "lr is empty"),
        ({"cv": 3, "monitor": "r2"}, "not measured"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(td.TreadleError, match=message):
        td.sweep(line, F.mse_loss, (X, Y), **arguments)


def test_the_solubility_example(tmp_path, monkeypatch, capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/solubility.py"))
    table = pd.DataFrame(RANDOM.uniform(0, 5, (150, 6)), columns=example["DESCRIPTORS"])
    table["smiles"] = ["CCO ", "c1ccccc1Cl", "CC(=O)N"] * 50
    table[example["TARGET"]] = 2 - table["Molecular Weight"]
    table.to_csv(tmp_path / "delaney.csv", index=False)
    arguments = [str(tmp_path / "delaney.csv"), "--epochs", "10", "--repeats", "2"]
    monkeypatch.setattr(sys, "argv", ["solubility.py", *arguments])
    example["main"]()
    assert float(re.search(r"R2: ([\d.]+) ±", capsys.readouterr().out)[1]) > 0.8


def test_a_scaling_that_was_fitted_before_is_fitted_again_in_each_fold():
    scaling = td.Standardize()
    td.Trainer(line(), F.mse_loss, callbacks=[scaling]).fit((X, Y), progress=False)
    found = td.cross_validate(line, F.mse_loss, (X, Y), cv=2, callbacks=[scaling])
    for trainer, (train, _) in zip(found.ensemble.trainers, found.folds, strict=True):
        mean = trainer.callbacks[0].state_dict()["inputs"]["0"][0]
        np.testing.assert_allclose(mean[0], X[train].mean(0))
    np.testing.assert_allclose(scaling.state_dict()["inputs"]["0"][0][0], X.mean(0))


@pytest.mark.parametrize("shared", [td.Standardize(), td.EarlyStopping(), td.EMA(0.9)])
def test_folds_may_not_share_a_callback_with_state(shared):
    with pytest.raises(td.SettingError, match="Members 0 and 1 share one"):
        td.cross_validate(line, F.mse_loss, (X, Y), cv=2, callbacks=lambda member: [shared])


def test_windows_need_folds_that_keep_the_targets_apart():
    windows = td.Windows(X, 4, 4)
    for cv in (2, KFold(2), TimeSeriesSplit(2, gap=2)):
        with pytest.raises(td.DataError, match=r"Windows overlap.*gap=3"):
            td.cross_validate(line, F.mse_loss, windows, cv=cv)
    for data, cv in ((windows, TimeSeriesSplit(2, gap=3)), (td.Windows(X, 4, 4, stride=8), 2)):
        found = td.cross_validate(lambda: nn.Linear(3, 3), F.mse_loss, data, cv=cv)
        assert found.scores["loss"].notna().all()


def test_a_stratifying_splitter_gets_the_labels_of_a_dict():
    labels = np.arange(62) % 2
    data = {"input": X, "labels": labels}
    found = td.cross_validate(lambda: nn.Linear(3, 2), F.cross_entropy, data, cv=StratifiedKFold(2))
    np.testing.assert_equal(found.folds, list(StratifiedKFold(2).split(X, labels)))


def test_a_swept_decay_spares_exempt_groups_and_never_goes_unused():
    recipe = td.Optimizer("sgd", decay_norms_and_biases=False)
    found = td.sweep(line, F.mse_loss, (X, Y), (X, Y), weight_decay=[0.1, 0.2], optimizer=recipe)
    groups = [trainer.optimizer.param_groups for trainer in found.ensemble.trainers]
    assert [[group["weight_decay"] for group in own] for own in groups] == [[0.1, 0], [0.2, 0]]

    def grouped(parameters):
        pairs = zip(parameters, (0.1, 0.0), strict=True)
        return torch.optim.AdamW([{"params": [p], "weight_decay": decay} for p, decay in pairs])

    with pytest.raises(td.SettingError, match="which are to take it"):
        td.sweep(line, F.mse_loss, (X, Y), (X, Y), weight_decay=[0.1, 0.2], optimizer=grouped)


def test_rows_set_aside_share_no_group_and_no_window_with_those_trained_on():
    rows, groups = np.arange(10, 70), np.arange(80) % 10
    kept, aside = holdout_split(np.zeros(80), rows, 0.2, groups, seed=0)
    assert sorted([*kept, *aside]) == rows.tolist()
    assert len(set(groups[aside])) == 2
    assert set(groups[aside]).isdisjoint(groups[kept])
    windows = td.Windows(np.arange(100.0), 5, 3)
    kept, aside = holdout_split(windows, rows, 0.2, None, seed=0)
    assert aside.tolist() == list(range(58, 70))
    assert windows[kept[-1]][1].max() + 1 == windows[aside[0]][1].min()
