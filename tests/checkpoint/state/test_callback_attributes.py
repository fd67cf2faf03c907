"""A resume gives a callback without `state_dict` what an unbroken run would have left in it."""

import copy
import itertools
import random
import warnings

import pytest
import torch
import toys
from jobs import on_ranks, place  # noqa: F401

import treadle as td

pytestmark = pytest.mark.filterwarnings("error::treadle.TreadleWarning")
LAUNCHES = itertools.count()


class Decay(td.Callback):
    def __init__(self, factor=0.8):
        self.factor, self.updates = factor, 0

    def before_step(self, trainer):
        self.updates += 1
        trainer.set_lr(0.1 * self.factor**self.updates)


class Patience:
    best, waited = float("inf"), 0

    def is_over(self, loss):
        self.waited = 0 if loss < self.best - 1 else self.waited + 1
        self.best = min(self.best, loss)
        return self.waited == 9


class Stop(td.Callback):
    def before_fit(self, trainer):
        self.trainer, self.patience = trainer, Patience()

    def after_step(self, trainer):
        if self.patience.is_over(trainer.state.loss):
            trainer.stop()


class Lookahead(td.Callback):
    def before_fit(self, trainer):
        self.fast, self.slow = trainer.model, copy.deepcopy(trainer.model)

    @torch.no_grad()
    def after_step(self, trainer):
        for slow, fast in zip(self.slow.parameters(), self.fast.parameters(), strict=True):
            fast.copy_(slow.lerp_(fast, 0.5))


class Jitter(td.Callback):
    def __init__(self):
        self.draws = random.Random(0)

    def before_step(self, trainer):
        trainer.set_lr(self.draws.random() / 10)


class Record(td.Callback):
    def __init__(self, losses):
        self.losses = losses

    def before_fit(self, trainer):
        self.launch = next(LAUNCHES)

    def after_step(self, trainer):
        self.losses.append(trainer.state.loss)


class Crash(td.Callback):
    def after_step(self, trainer):
        if trainer.state.step == 8:
            raise InterruptedError


def script(folder, *callbacks, fits=(12,), **options):
    run = td.Run(folder, resume=True, save_every=3)
    trainer = toys.trainer(run=run, callbacks=callbacks, **options)
    for steps in fits:
        toys.fit(trainer, toys.classes(), steps=steps, batch_size=5)
    return trainer


def crashed(folder, *callbacks, **options):
    with pytest.raises(InterruptedError):
        script(folder, *callbacks, Crash(), **options)


@pytest.mark.parametrize("fits", [(12,), (4, 8)])
@pytest.mark.parametrize("kind", [Decay, Stop, Lookahead, Jitter])
def test_a_resume_trains_what_an_unbroken_run_does(tmp_path, kind, fits):
    wanted = script(tmp_path / "whole", kind(), fits=fits)
    crashed(tmp_path / "broken", kind(), fits=fits)
    found = script(tmp_path / "broken", kind(), fits=fits)
    assert found.state.step == wanted.state.step
    assert torch.equal(toys.weights(found.model), toys.weights(wanted.model))


def test_a_list_is_filled_in_place_and_what_before_fit_sets_is_not_restored(tmp_path):
    crashed(tmp_path, first := Record([]))
    for _ in ("resumed", "skipped"):
        trainer = script(tmp_path, again := Record(losses := []))
        assert losses == list(trainer.history.steps.loss)
        assert again.launch > first.launch


def test_each_of_one_class_gets_its_own_in_any_order(tmp_path):
    crashed(tmp_path, Record([]), Record([-1.0]))
    script(tmp_path, Record(marked := [-1.0]), Record(plain := []))
    assert len(plain) == 12
    assert marked == [-1.0, *plain]


def test_a_state_dict_overrides_the_search(tmp_path):
    class ThisLaunch(Decay):
        def state_dict(self):
            return {}

    crashed(tmp_path, ThisLaunch())
    script(tmp_path, counter := ThisLaunch())
    assert counter.updates == 12 - 6


def test_a_trial_leaves_what_it_recorded(tmp_path):
    trainer = script(tmp_path, Record(losses := []), fits=(2,))
    with trainer.trial():
        toys.fit(trainer, toys.classes(), steps=3)
    assert len(losses) == 5


def test_a_warning_names_what_cannot_be_stored(tmp_path):
    class Scheduling(td.Callback):
        def before_fit(self, trainer):
            self.scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 2)

        def after_step(self, trainer):
            with warnings.catch_warnings(action="ignore"):
                self.scheduler.step()

    with pytest.warns(td.TreadleWarning, match=r"Scheduling\.scheduler changed"):
        script(tmp_path, Scheduling())


def own_values(kind, folder):
    class Own(td.Callback):
        total = 0

        def after_step(self, trainer):
            self.total += 1 + place()[0]

    crashed(folder, Own(), Decay(), parallel=kind)
    script(folder, own := Own(), shared := Decay(), parallel=kind)
    return own.total, shared.updates


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_each_rank_gets_its_own_values(on_ranks, kind):  # noqa: F811
    assert on_ranks(own_values, 2, kind) == [(12, 12), (24, 12)]
