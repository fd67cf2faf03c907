import copy
import math

import pytest
import torch
from by_hand import assert_close, assert_tier, fit, problem, snapshot, trainer_for

import treadle as td


class Script(td.Callback):
    """Writes given scores into each row, and keeps the weights that each row had."""

    def __init__(self, **scores):
        self.scores = scores
        self.weights = []

    def after_epoch(self, trainer):
        index = len(trainer.history.rows) - 1
        if index == len(self.scores["valid_loss"]):
            raise RuntimeError("out of scores")
        trainer.history.rows[-1].update({name: s[index] for name, s in self.scores.items()})
        self.weights.append(snapshot(trainer.model))


def scripted(callback, losses, **scores):
    model, _, data = problem(8)
    script = Script(valid_loss=losses, **scores)
    return trainer_for(model, callbacks=[callback, script]), data, script.weights


@pytest.mark.parametrize(
    ("options", "losses", "best"),
    [
        ({"patience": 2}, [3, 2, 2, 4], 1),
        ({"patience": 2}, [3, 4, 2, math.nan, math.nan], 2),
        ({"patience": 2}, [math.nan, 5, 6, 7], 1),
        ({"patience": 0}, [3, 2, 2], 1),
        ({"patience": 2, "min_delta": 0.5}, [3, 2.75, 2.5], 0),
        ({"patience": 1, "min_epochs": 4}, [1, 2, 3, 4], 0),
        ({"patience": 1, "mode": "max"}, [1, 2, 1], 1),
    ],
)
def test_early_stopping_ends_on_the_best_weights(options, losses, best):
    trainer, data, weights = scripted(td.EarlyStopping(**options), losses)
    history = fit(trainer, data, data, epochs=20)
    assert history.epochs["best"].tolist() == [row == best for row in range(len(losses))]
    assert_close(trainer.model, weights[best], 0)
    assert trainer.state.stop_reason.startswith("no improvement in valid_loss for")


def test_any_monitor_renews_the_patience_and_the_first_picks_the_weights():
    stopping = td.EarlyStopping(["valid_loss", "train_loss"], 2, ["min", "max"])
    trainer, data, weights = scripted(stopping, [2, 1, 3, 3, 3, 3], train_loss=[1, 1, 1, 2, 1, 1])
    assert len(fit(trainer, data, data, epochs=20).rows) == 6
    assert_close(trainer.model, weights[1], 0)


@pytest.mark.parametrize(("restore", "ending"), [(True, 0), (False, 2)])
def test_a_fit_that_runs_out_of_epochs_is_restored_too(restore, ending):
    trainer, data, weights = scripted(td.EarlyStopping(restore=restore), [1, 2, 3])
    fit(trainer, data, data, epochs=3)
    assert_close(trainer.model, weights[ending], 0)


@pytest.mark.parametrize(("callback", "restores"), [(td.EarlyStopping, False), (td.KeepBest, True)])
def test_only_keep_best_restores_an_interrupted_fit(callback, restores):
    trainer, data, weights = scripted(callback(), [1, 2])
    with pytest.raises(RuntimeError, match="out of scores"):
        fit(trainer, data, data, epochs=5)
    assert torch.equal(trainer.model[0].weight, weights[0]["0.weight"]) == restores


def test_each_fit_and_each_trainer_starts_afresh():
    stopping = td.EarlyStopping(patience=1)
    for _ in range(2):
        trainer, data, weights = scripted(stopping, [1, 2, 9, 8, 9])
        fit(trainer, data, data, epochs=20)
        assert len(fit(trainer, data, data, epochs=20).rows) == 5
        assert_close(trainer.model, weights[3], 0)
        assert (stopping.best, stopping.best_step) == (8, 8)


def test_patience_and_the_best_weights_survive_a_resume():
    losses = [2, 1, 3, 3, 3]
    trainer, data, weights = scripted(td.EarlyStopping(patience=3), losses)
    for state in trainer.steps(data, data, epochs=20, batch_size=4, progress=False):
        if state.step == 9:  # Two bad evaluations are past.
            saved = copy.deepcopy(trainer.state_dict())
            break

    class Resume(td.Callback):
        def before_epoch(self, trainer):
            if not trainer.history.rows:
                trainer.load_state_dict(saved)

    resumed, _, _ = scripted(td.EarlyStopping(patience=3), losses)
    assert len(fit(resumed, data, data, epochs=20, callbacks=[Resume()]).rows) == 5
    assert_close(resumed.model, weights[1], 0)


@pytest.mark.parametrize("compiled", [False, True])
def test_keep_best_goes_on_as_if_the_fit_had_ended_there(compiled, quick_compiler):
    model, twin, data = problem(norm=True)
    ema, expected, bests = td.EMA(0.9), td.EMA(0.9), []
    keep = td.KeepBest(cut_history=True, on_best=lambda trainer: bests.append(trainer.state.step))
    trainer = trainer_for(model, callbacks=[ema], compile=compiled)
    history = fit(trainer, data, data, epochs=4, callbacks=[keep, Script(valid_loss=[2, 1, 3, 4])])
    assert (bests, len(history.rows), history.step_count, history.best_step) == ([4, 8], 2, 8, 8)
    fit(trainer, data)
    assert_tier(trainer, compiled)
    fit(trainer_for(twin, callbacks=[expected]), data, epochs=3)
    assert_close(model, twin)
    assert_close(ema.weights(), expected.weights())


def test_keep_best_brings_back_no_old_lr_or_momentum():
    class Lower(td.Callback):
        def after_epoch(self, trainer):
            trainer.set_lr(0.1 ** len(trainer.history.rows))

    trainer, data, _ = scripted(td.KeepBest(), [1, 2, 3, 1, 2])
    fit(trainer, data, data, epochs=3, callbacks=[Lower()])
    fit(trainer, data, data, epochs=2, lr=0.5, schedule=td.OneCycle())
    group = trainer.optimizer.param_groups[0]
    assert (group["lr"], group["betas"][0]) == (pytest.approx(0.001), 0.9)


@pytest.mark.parametrize(
    "make", [td.EarlyStopping, td.KeepBest, lambda name: td.StopAtTarget(name, 0)]
)
def test_an_unknown_monitor_is_an_error_before_training(make):
    model, twin, data = problem()
    with pytest.raises(td.SettingError, match=r"'val_loss' is not.*train_loss, valid_loss"):
        fit(trainer_for(model, callbacks=[make("val_loss")]), data, data)
    with pytest.raises(td.SettingError, match="pass validation data to fit"):
        fit(trainer_for(model, callbacks=[make("valid_loss")]), data)
    assert_close(model, twin, 0)


def test_bad_settings_are_refused():
    with pytest.raises(td.SettingError, match="one for each of"):
        td.EarlyStopping(["a", "b"], mode=["min"])
    with pytest.raises(td.SettingError, match="monitor must be a name"):
        td.EarlyStopping(3)
    with pytest.raises(td.SettingError, match="on_best must be a function"):
        td.KeepBest(on_best="save")


def test_patience_survives_a_resume_that_adds_another_stopper_in_front(tmp_path):
    data = torch.ones(4, 1), torch.ones(4, 1)
    for epochs, added in ((3, []), (20, [td.EarlyStopping("train_loss", patience=50)])):
        run = td.Run(tmp_path, resume=True)
        trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), lr=0, run=run)
        callbacks = [*added, td.EarlyStopping(patience=4)]
        trainer.fit(data, data, epochs=epochs, callbacks=callbacks, progress=False)
    assert trainer.state.epoch == 1 + 4
