import copy
import warnings
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn
from toys import batches, fit, weights

import treadle as td
from treadle.sklearn import Regressor

X = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
DATA, VALID = (X, X[:, :3] * 2), (X, X[:, :3] * -2)
ORDER = {"batch_size": 8, "shuffle": False}


class Learnt(nn.Module):
    """A loss with a parameter, a running statistic, and a layer that reads its mode."""

    def __init__(self):
        super().__init__()
        self.spread = nn.Parameter(torch.zeros(3))
        self.norm = nn.BatchNorm1d(3, affine=False)

    def forward(self, prediction, target):
        error = prediction - self.norm(target)
        return (error.square() * (-self.spread).exp() + self.spread).mean()


class Holder:
    def __init__(self, loss):
        self.terms = {"main": loss}

    def __call__(self, prediction, target):
        return self.terms["main"](prediction, target)


class PlainTask:
    def __init__(self, loss):
        self.criterion = loss

    def __call__(self, model, batch):
        return self.criterion(model(batch[0]), batch[1])


class ModuleTask(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.criterion = loss

    def forward(self, model, batch):
        return self.criterion(model(batch[0]), batch[1])


FORMS = {
    "module": lambda loss: {"loss": loss},
    "method": lambda loss: {"loss": loss.forward},
    "partial": lambda loss: {"loss": partial(loss)},
    "holder": lambda loss: {"loss": Holder(loss)},
    "task": lambda loss: {"task": PlainTask(loss)},
    "module task": lambda loss: {"task": ModuleTask(loss)},
    "phase": lambda loss: {"task": td.Phases(only=td.Phase(PlainTask(loss), "*"))},
}
each_form = pytest.mark.parametrize("form", FORMS)


def build(form="module", **arguments):
    loss = Learnt()
    arguments = {"optimizer": "adam", "lr": 0.05} | arguments
    return toys.trainer(**FORMS[form](loss), **arguments), loss


def by_hand(model, loss, parameters, epochs=2):
    optimizer = torch.optim.Adam(parameters, lr=0.05)
    for x, y in batches(DATA, 8) * epochs:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return weights(nn.ModuleList([model, loss]))


def both(trainer, loss):
    return weights(nn.ModuleList([trainer.model, loss]))


def close(one, other):
    return torch.allclose(one, other, atol=1e-5)


@each_form
def test_a_loss_trains_and_changes_mode_as_in_a_plain_loop(form):
    trainer, loss = build(form)
    model, twin = toys.mlp(), Learnt()
    for _ in range(2):
        history = fit(trainer, DATA, VALID, **ORDER)
    assert close(both(trainer, loss), by_hand(model, twin, [*model.parameters(), twin.spread]))
    assert history.rows[-1]["valid_loss"] == pytest.approx(
        twin.eval()(model(X), VALID[1]).item(), rel=1e-5
    )
    assert not loss.training
    assert not loss.norm.training


@each_form
def test_a_loss_is_saved_and_restored_with_the_model(form, tmp_path):
    trainer, loss = build(form, callbacks=[td.EarlyStopping()], run=tmp_path / "run")
    first = both(trainer, loss)
    trainer.find_lr(DATA, steps=4)
    assert both(trainer, loss).equal(first)
    assert loss.training

    losses = fit(trainer, DATA, VALID, epochs=4, **ORDER).epochs["valid_loss"]
    assert losses.idxmin() != losses.index[-1]
    assert trainer.evaluate(VALID)["loss"] == pytest.approx(losses.min())

    other, other_loss = build(form)
    other.load(trainer.save(tmp_path / "saved"))
    assert both(other, other_loss).equal(both(trainer, loss))

    trainer.reset()
    assert trainer.evaluate(VALID, at="best")["loss"] == pytest.approx(losses.min())
    assert both(trainer, loss).equal(first)


@pytest.mark.parametrize("form", ["module", "task", "phase"])
def test_a_resumed_run_equals_an_unbroken_one(form, tmp_path):
    def script(epochs, name):
        trainer, loss = build(form, run=td.Run(tmp_path / name, resume=True))
        fit(trainer, DATA, VALID, epochs=epochs, **ORDER)
        return both(trainer, loss)

    script(1, "broken")
    assert script(3, "broken").equal(script(3, "whole"))


@pytest.mark.parametrize("kind", ["adam", "adagrad"])
def test_a_run_whose_optimizer_lacked_the_loss_goes_on_and_trains_it(kind, tmp_path):
    def script(epochs, trains, run):
        loss = Learnt()
        loss.spread.requires_grad_(trains)
        trainer = toys.trainer(loss=loss, optimizer=kind, run=td.Run(tmp_path / run, resume=True))
        fit(trainer, DATA, epochs=epochs, **ORDER)
        return trainer, loss

    old, _ = script(1, False, "run")
    trainer, loss = script(2, True, "run")
    steps = [int(trainer.optimizer.state[p]["step"]) for p in (trainer.model[0].bias, loss.spread)]
    assert steps == [6, 3]
    assert loss.spread.any()
    trainer.load(old.save(tmp_path / "saved"))
    assert int(trainer.optimizer.state[trainer.model[0].bias]["step"]) == 3


def test_a_loss_that_a_fit_left_in_eval_mode_trains_on_in_another_trainer():
    trainer, loss = build()
    fit(trainer, DATA)
    loss = copy.deepcopy(loss)
    before = loss.spread.clone()
    fit(toys.trainer(loss=loss), DATA)
    assert not loss.spread.equal(before)
    assert loss.norm.num_batches_tracked == 2


class Perceptual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.network = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout())
        self.gain = nn.Parameter(torch.ones(5))

    def forward(self, prediction, target):
        return F.mse_loss(self.network(prediction) * self.gain, self.network(target))


@pytest.mark.parametrize("whole", [False, True])
def test_what_arrives_in_eval_mode_stays_as_it_is(whole):
    loss, twin, model = Perceptual(), Perceptual(), toys.mlp()
    for each in (loss, twin):
        (each if whole else each.network).eval()
    trainer = toys.trainer(loss=loss, optimizer="adam", lr=0.05)
    with pytest.warns(td.TreadleWarning, match="is in eval mode") if whole else nullcontext():
        fit(trainer, DATA, VALID, **ORDER)
    with warnings.catch_warnings(action="error"):
        fit(trainer, DATA, VALID, **ORDER)
    trained = [*model.parameters(), *([] if whole else [twin.gain])]
    assert close(both(trainer, loss), by_hand(model, twin, trained))


@each_form
def test_probing_a_step_leaves_no_trace_in_the_loss(form):
    (trainer, loss), (probed, other) = build(form), build(form)
    fit(trainer, DATA, **ORDER)
    fit(probed, DATA, callbacks=[toys.callback(before_step=td.Trainer.probe_step)], **ORDER)
    assert both(probed, other).equal(both(trainer, loss))


def test_a_loss_may_hold_the_model():
    class Penalised(Learnt):
        def forward(self, prediction, target):
            return super().forward(prediction, target) + self.model[0].weight.square().sum()

    losses = [Penalised(), Penalised()]
    for loss in losses:
        loss.model = toys.mlp(3, nn.Dropout().eval())
    (loss, twin), model = losses, losses[1].model
    trainer = toys.trainer(loss.model, loss, optimizer="adam", lr=0.05)
    for _ in range(2):
        fit(trainer, DATA, VALID, **ORDER)
    assert close(both(trainer, loss), by_hand(model, twin, twin.parameters()))


def test_a_built_optimizer_trains_what_it_holds_and_a_factory_gets_each_parameter_once():
    model, loss = toys.mlp(), Learnt()
    with pytest.warns(td.TreadleWarning, match=r"does not hold \['task.loss.spread'\]"):
        fit(toys.trainer(model, loss, optimizer=torch.optim.Adam(model.parameters())), DATA)
    assert not loss.spread.any()
    for factory in (torch.optim.Adam, lambda given: torch.optim.Adam([*given, loss.spread])):
        trainer = toys.trainer(model, loss, optimizer=partial(factory))
        assert trainer.optimizer.param_groups[0]["params"] == [*model.parameters(), loss.spread]


def test_configure_swaps_the_parameters_of_the_loss():
    trainer, old = build()
    fit(trainer, DATA)
    trainer.snapshot("old")
    trainer.configure(loss=(new := Learnt()))
    assert not trainer.optimizer.state.get(new.spread)
    fit(trainer, DATA)
    assert new.spread.any()
    assert old.spread not in trainer.optimizer.state
    trainer.configure(loss=F.mse_loss)
    trainer.reset("old")
    fit(trainer, DATA)
    assert trainer.optimizer.param_groups[0]["params"] == list(trainer.model.parameters())


def test_an_estimator_trains_a_copy_of_its_loss_and_goes_on_with_it():
    seen = []

    class Seen(Learnt):
        def forward(self, prediction, target):
            seen.append(self.spread.detach().clone())
            return super().forward(prediction, target)

    loss = Seen()
    estimator = Regressor(loss=loss, random_state=0).partial_fit(*map(np.asarray, DATA))
    seen.clear()
    estimator.partial_fit(*map(np.asarray, DATA)).predict(X.numpy())
    assert seen[0].all()
    assert not loss.spread.any()
    assert loss.training
