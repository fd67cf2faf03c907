"""Monitors of `trainer.log`'s values, of a metric's entries and of a loss's terms."""

import jobs
import pytest
import runs_by_trainer as runs
import torch
import torch.nn.functional as F
import toys
from jobs import on_ranks  # noqa: F401

import treadle as td

DATA = toys.classes()
REWARDS = [1.0, 3.0, 2.0, 2.5, 9.0]


def test_a_reward_of_after_epoch_reaches_that_rows_monitors():
    def reward(trainer):
        trainer.log("reward", REWARDS[trainer.state.epoch - 1])
        trainer.log("unmonitored", 1.0)

    stopping = td.EarlyStopping("reward", patience=2, mode="max")
    trainer = toys.trainer(lr=0.1, callbacks=[stopping, toys.callback(after_epoch=reward)])
    schedule = td.ReduceOnPlateau("reward", mode="max", patience=1, factor=0.5)
    table = toys.fit(trainer, DATA, epochs=5, schedule=schedule).epochs
    assert table["reward"].tolist() == REWARDS[:4]
    assert table["lr"].tolist() == [0.1, 0.1, 0.1, 0.05]
    assert (stopping.best_step, trainer.state.metrics["reward"]) == (2, 2.5)
    assert "unmonitored" not in table


def test_a_row_has_the_mean_also_after_a_resume(tmp_path):
    def fit(path, *more):
        log = toys.callback(after_step=lambda t: t.log("game", {"score": t.state.step}))
        trainer = runs.trainer(path, run={"save_every": 1, "monitor": "game/score", "mode": "min"})
        return toys.fit(trainer, DATA, epochs=2, batch_size=8, callbacks=[log, *more]).epochs

    with pytest.raises(runs.Crash):
        fit(tmp_path, runs.at_step(6, runs.crash))
    assert fit(tmp_path)["game/score"].tolist() == [2, 5]
    assert td.Run.open(tmp_path).history.rows[0]["game/score"] == 2
    assert 3 in runs.steps_saved(tmp_path)


def test_a_value_that_some_rows_lack_must_be_declared():
    def rarely(trainer):
        if trainer.state.epoch % 2 == 0:
            trainer.log("reward", -trainer.state.epoch)

    callbacks = [td.KeepBest("reward", "max"), toys.callback(after_epoch=rarely)]
    with pytest.raises(td.SettingError, match="log_directions"):
        toys.fit(toys.trainer(callbacks=callbacks), DATA, epochs=4)
    declaring = toys.callback(after_epoch=rarely, log_directions={"reward": "max"})
    history = toys.fit(toys.trainer(callbacks=[td.KeepBest("reward"), declaring]), DATA, epochs=4)
    assert history.best_step == 2


def test_entries_and_terms_take_their_direction_from_the_whole():
    def loss(prediction, target):
        return {"class": F.cross_entropy(prediction, target)}

    callbacks = [td.KeepBest("recall_per_class/1"), td.EarlyStopping("loss/class")]
    trainer = toys.trainer(loss=loss, lr=0.1, metrics="recall_per_class", callbacks=callbacks)
    table = toys.fit(trainer, DATA, DATA, epochs=4).epochs
    assert callbacks[0].best == table["valid_recall_per_class/1"].max()
    assert callbacks[1].best == table["valid_loss"].min()


@pytest.mark.parametrize(
    ("monitor", "steps"), [("recall_per_class", 1), ("recall_per_class/7", 1), ("valid_los", 0)]
)
def test_a_monitor_that_would_wait_for_ever_is_an_error(monitor, steps):
    trainer = toys.trainer(metrics="recall_per_class", callbacks=td.KeepBest(monitor, "max"))
    with pytest.raises(td.SettingError, match="valid_recall_per_class"):
        toys.fit(trainer, DATA, DATA, epochs=3)
    assert trainer.state.step == steps


def test_a_misspelt_monitor_costs_no_training(tmp_path):
    def fit(path, monitor):
        log = toys.callback(after_epoch=lambda t: t.log("reward", t.state.epoch))
        trainer = runs.trainer(path, run={"monitor": monitor, "mode": "max"})
        toys.fit(trainer, DATA, epochs=3, batch_size=8, callbacks=[log])
        return toys.weights(trainer.model)

    with pytest.raises(td.SettingError, match="'rewad' is monitored"):
        fit(tmp_path / "a", "rewad")
    assert runs.steps_saved(tmp_path / "a") == [3]
    resumed, unbroken = fit(tmp_path / "a", "reward"), fit(tmp_path / "b", "reward")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_a_logged_name_that_resembles_a_metric_is_monitored_once_declared():
    def log(trainer):
        trainer.log("shifted", trainer.evaluate(DATA))

    best = td.KeepBest("shifted/loss", mode="min")
    with pytest.raises(td.SettingError, match=r"log_directions = \{'shifted/loss': 'min'"):
        toys.fit(toys.trainer(callbacks=[best, toys.callback(after_epoch=log)]), DATA)
    declaring = toys.callback(after_epoch=log, log_directions={"shifted/loss": "min"})
    history = toys.fit(toys.trainer(callbacks=[best, declaring]), DATA, DATA)
    assert best.best == history.rows[0]["valid_loss"]


def rewarded(parallel, folder):
    def terms(prediction, target):
        return {"a": F.cross_entropy(prediction, target, reduction="sum"), "b": prediction.sum()}

    def coupled(prediction, target):
        return {"a": F.cross_entropy(prediction, target), "b": prediction.std(0).mean()}

    reward = toys.callback(
        after_epoch=lambda trainer: trainer.log("reward", REWARDS[trainer.state.epoch - 1]),
        log_directions={"reward": "max"}, main_process_only=True,
    )  # fmt: skip
    return [
        jobs.fitted(
            jobs.make(parallel, loss=loss, callbacks=[reward, td.KeepBest("reward")]),
            jobs.rows(24), jobs.rows(8), epochs=3, batch_size=8,
        )
        for loss in (terms, coupled)
    ]  # fmt: skip


def test_ranks_agree_on_logged_values_and_on_a_losses_terms(on_ranks):  # noqa: F811
    for found in on_ranks(rewarded, 2, "ddp"):
        jobs.assert_close(found, rewarded(False, None), 1e-4)
