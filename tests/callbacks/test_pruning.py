import optuna
import pytest
import torch
import torch.nn.functional as F
from sklearn.model_selection import cross_val_score
from torch import nn

import treadle as td
from treadle.sklearn import Regressor

X = torch.linspace(-1, 1, 16)[:, None]
DATA = X, 3 * X


def trainer_for(trial, lr=0.3, monitor="valid_loss"):
    torch.manual_seed(0)
    return td.Trainer(
        nn.Linear(1, 1), F.mse_loss, optimizer="sgd", lr=lr, metrics=["r2"],
        callbacks=[td.OptunaPruning(trial, monitor)],
    )  # fmt: skip


@pytest.mark.parametrize(("monitor", "direction"), [("loss", "minimize"), ("r2", "maximize")])
def test_a_study_prunes_the_bad_trial_and_gets_every_value(monitor, direction):
    trainers = []

    def objective(trial):
        trainers.append(trainer_for(trial, [0.3, 1e-4, 0.5][trial.number], monitor))
        return trainers[-1].fit(DATA, DATA, epochs=4, progress=False).rows[-1][f"valid_{monitor}"]

    pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=1)
    study = optuna.create_study(direction=direction, pruner=pruner)
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert [trainer.state.epoch for trainer in trainers] == [4, 2, 4]
    for trial, trainer in zip(study.trials, trainers, strict=True):
        assert trial.intermediate_values == trainer.history.epochs[f"valid_{monitor}"].to_dict()


def test_clones_report_to_the_same_trial_and_count_on():
    study = optuna.create_study()
    estimator = Regressor(epochs=2, callbacks=[td.OptunaPruning(study.ask(), "train_loss")])
    cross_val_score(estimator, X.numpy(), X[:, 0].numpy(), cv=2)
    assert list(study.trials[0].intermediate_values) == [0, 1, 2, 3]


def test_an_objective_can_be_run_again_on_a_fixed_trial():
    trainer = trainer_for(optuna.trial.FixedTrial({}), monitor="r2")
    assert len(trainer.fit(DATA, DATA, epochs=2, progress=False).rows) == 2


@pytest.mark.parametrize(
    ("monitor", "message"), [("r2", "direction='maximize'"), ("accuracy", "not measured")]
)
def test_a_wrong_monitor_is_refused_before_training(monitor, message):
    trainer = trainer_for(optuna.create_study().ask(), monitor=monitor)
    with pytest.raises(td.SettingError, match=message):
        trainer.fit(DATA, DATA, progress=False)
    assert trainer.state.step == 0


def test_what_cannot_be_pruned_is_refused():
    study = optuna.create_study(directions=["minimize", "maximize"])
    with pytest.raises(td.SettingError, match="several objectives"):
        td.OptunaPruning(study.ask())
    with pytest.raises(td.SettingError, match="trial is a Study"):
        td.OptunaPruning(study)
