from datetime import timedelta
from types import SimpleNamespace

import pytest
from by_hand import fit, problem, trainer_for

import treadle as td
from treadle.callbacks import limits
from treadle.engine import control


@pytest.fixture
def trainer(monkeypatch):
    """A trainer on whose clock an update takes one second."""
    made = trainer_for(problem()[0])
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: made.state.step))
    monkeypatch.setattr(control, "TICK_SECONDS", 0)
    return made


@pytest.mark.parametrize("limit", [6, timedelta(seconds=6), "0.1 min"])
def test_each_fit_stops_at_the_limit_and_is_validated(limit, trainer):
    data = problem()[2]
    trainer.add_callback(td.TimeLimit(limit))
    for steps in (6, 12):
        row = fit(trainer, data, data, epochs=10).rows[-1]
        assert row["step"] == steps
        assert row["valid_loss"] == pytest.approx(trainer.evaluate(data)["loss"], rel=1e-12)
    assert trainer.state.stop_reason == "the time limit of 6 s was reached"


def test_time_adds_up_across_a_resume(trainer):
    class Resume(td.Callback):
        order = 900

        def before_fit(self, trainer):
            resumed.load_state_dict(first.state_dict())

    first, resumed, data = td.TimeLimit(6), td.TimeLimit(6), problem()[2]
    fit(trainer, data, callbacks=[first])
    fit(trainer, data, epochs=10, callbacks=[resumed, Resume()])
    assert (first.elapsed, resumed.elapsed, trainer.state.step) == (4, 6, 6)


@pytest.mark.parametrize(("mode", "epochs"), [(None, 3), ("max", 1)])
def test_a_target_stops_the_fit_when_it_is_met(mode, epochs):
    model, twin, data = problem()
    rows = fit(trainer_for(twin, optimizer="sgd"), data, data, epochs=3).rows
    stop = td.StopAtTarget("loss", rows[2]["valid_loss"], mode)
    trainer = trainer_for(model, optimizer="sgd", callbacks=[stop])
    assert len(fit(trainer, data, data, epochs=9).rows) == epochs


def test_bad_limits_are_refused():
    with pytest.raises(td.SettingError, match="must be above 0"):
        td.TimeLimit(0)
    with pytest.raises(td.SettingError, match="is not a time"):
        td.TimeLimit("3 epochs")
    with pytest.raises(td.SettingError, match="must be seconds above 0, a timedelta, or text"):
        td.TimeLimit("soon")
