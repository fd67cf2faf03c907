import pytest
import runs_by_trainer as runs
import toys
from runs_by_trainer import outcome
from torch import nn

import treadle as td
from treadle.checkpoint import snapshots

DATA = toys.classes(22)


class Counter(td.Callback):
    def __init__(self):
        self.seen = []

    def after_step(self, trainer):
        self.seen.append(trainer.state.step)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_reset_gives_the_same_fit_again_and_again():
    counter = Counter()
    trainer = runs.trainer(loss=runs.noisy_loss, callbacks=[counter, td.EMA(0.5)])
    untrained, results = trainer.evaluate(DATA), []
    for _ in range(3):
        toys.fit(trainer, DATA, epochs=2, batch_size=11)
        results.append((outcome(trainer), trainer.evaluate(DATA), list(counter.seen)))
        assert trainer.evaluate(DATA, at="initial") == untrained
        trainer.reset()
        assert trainer.evaluate(DATA) == untrained
    assert results == results[:1] * 3


def test_reset_to_a_snapshot_keeps_or_drops_the_others():
    trainer = runs.trainer(callbacks=[td.Snapshots("epoch")])
    toys.fit(trainer, DATA, epochs=3, batch_size=6)
    expected = outcome(trainer)
    trainer.reset("epoch-1")
    toys.fit(trainer, DATA, epochs=2, batch_size=6)
    assert outcome(trainer) == expected
    assert trainer.snapshots == ["epoch-1", "epoch-2", "epoch-3"]
    trainer.reset("epoch-2", keep_snapshots=False)
    assert trainer.snapshots == ["epoch-2"]
    with pytest.raises(td.SettingError, match=r"no snapshot 'epoch-1'.*'epoch-2'"):
        trainer.reset("epoch-1")


def test_a_snapshot_from_within_a_schedule_has_the_base_rate():
    trainer = runs.trainer()
    toys.fit(trainer, DATA, steps=9, schedule=td.OneCycle(), callbacks=[td.Snapshots(4)])
    trainer.reset("step-8")
    group = trainer.optimizer.param_groups[0]
    assert (group["lr"], group["betas"], trainer.state.step) == (0.05, (0.9, 0.999), 8)


@pytest.mark.parametrize(
    ("callback", "expected"),
    [
        (td.Snapshots(5), ["step-5", "step-10", "step-15"]),
        (td.Snapshots(1, keep=2), ["step-15", "step-16"]),
        (td.Snapshots("2 epochs"), ["epoch-2", "epoch-4"]),
        (td.Snapshots(lambda state: state.step == 7), ["step-7"]),
    ],
)
def test_when_snapshots_are_taken(callback, expected):
    trainer = runs.trainer(callbacks=[callback])
    toys.fit(trainer, DATA, epochs=4, batch_size=6, valid_every=3)
    assert trainer.snapshots == expected


def test_predicting_at_a_snapshot_honours_its_average_and_leaves_the_model(tmp_path):
    trainer = runs.trainer(callbacks=[td.EMA(0.5)])
    toys.fit(trainer, DATA, epochs=3)
    early, _ = trainer.predict(DATA[0]), trainer.snapshot("early")
    path = trainer.save(tmp_path / "early")
    toys.fit(trainer, DATA, epochs=3)
    before, late = outcome(trainer), trainer.predict(DATA[0])
    for place in ("early", path, str(path)):
        assert (trainer.predict(DATA[0], at=place) == early).all()
    assert outcome(trainer) == before
    assert (trainer.predict(DATA[0]) == late).all()
    with pytest.raises(td.SettingError, match=r"'best' is no file.*'early'.*has no run"):
        trainer.predict(DATA[0], at="best")


def test_reset_keeps_an_optimizer_that_was_configured_since():
    trainer, fresh = runs.trainer(), runs.trainer(optimizer="adagrad")
    toys.fit(trainer, DATA)
    trainer.configure(optimizer="adagrad", lr=0.05)
    toys.fit(trainer, DATA)
    trainer.reset()
    for each in (trainer, fresh):
        toys.fit(each, DATA, epochs=2)
    assert outcome(trainer) == outcome(fresh)


@pytest.mark.parametrize(
    ("model", "why"), [(runs.model, "limit"), (lambda: nn.LazyLinear(3), "lazy")]
)
def test_without_an_initial_copy_reset_says_what_to_do(monkeypatch, model, why):
    monkeypatch.setattr(snapshots, "INITIAL_BYTES", 10)
    trainer = runs.trainer(net=model())
    toys.fit(trainer, DATA)
    with pytest.raises(td.SettingError, match=rf"{why}.*snapshot\('start'\)"):
        trainer.reset()


@pytest.mark.parametrize("callbacks", [True, False])
def test_a_trial_leaves_no_trace(tmp_path, callbacks):
    counter = Counter()
    tried = runs.trainer(tmp_path, callbacks=[counter, td.EMA(0.5)])
    with tried.trial(callbacks=callbacks):
        toys.fit(tried, DATA, steps=3, lr=9, schedule=td.OneCycle())
        assert counter.seen == [1, 2, 3] * callbacks
    assert not list(tmp_path.iterdir())
    plain = runs.trainer(callbacks=[td.EMA(0.5)])
    for each in (tried, plain):
        toys.fit(each, DATA, epochs=2)
    assert (outcome(tried), tried.evaluate(DATA)) == (outcome(plain), plain.evaluate(DATA))
    assert counter.seen == [1, 2]


def test_state_that_before_fit_makes_is_not_asked_for_too_early(tmp_path):
    class Late(Counter):
        def __init__(self):
            pass

        def before_fit(self, trainer):
            self.seen = []

    late = Late()
    trainer = runs.trainer(tmp_path, callbacks=[late])
    toys.fit(trainer, DATA, steps=2)
    trainer.reset()
    toys.fit(trainer, DATA, steps=1)
    assert late.seen == [1]
    assert td.Run.open(tmp_path).history.step_count == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: toys.trainer().snapshot("best"), "other than 'initial', 'best' or 'newest'"),
        (lambda: toys.trainer(nn.LazyLinear(3)).snapshot(), "lazy layers"),
        (lambda: td.Snapshots("5 min"), "count updates or epochs"),
        (lambda: td.Snapshots(0), "a function of the state, or text such as"),
    ],
)
def test_snapshots_that_cannot_be_taken_are_refused(mistake, message):
    with pytest.raises(td.SettingError, match=message):
        mistake()
