import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from safetensors.torch import load_file
from torch import nn
from toys import batches, callback, classes, fit, weights

import treadle as td

DATA = X, Y = classes(24)
VALID = X, (Y + 1) % 3
ORDER = {"batch_size": 8, "shuffle": False}


class Merging(nn.Linear):
    """Adds an update to its weight in eval mode, in place."""

    def __init__(self, frozen=True):
        super().__init__(4, 3)
        self.update, self.merged = nn.Parameter(torch.zeros(3, 4)), False
        self.weight.requires_grad_(not frozen)

    def train(self, mode=True):
        if self.merged == mode:
            self.move(self.update.detach() * (-1 if mode else 1))
            self.merged = not mode
        return super().train(mode)

    def move(self, change):
        with torch.no_grad():
            self.weight += change

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.update.T)


class Rebinding(Merging):
    def move(self, change):
        self.weight.data = self.weight.data + change


class Caching(nn.Linear):
    """Works out in eval mode what it uses there."""

    def __init__(self):
        super().__init__(4, 3)

    def train(self, mode=True):
        self.cache = None if mode else self.weight.detach().tanh()
        return super().train(mode)

    def forward(self, x):
        return F.linear(x, self.weight.tanh() if self.training else self.cache, self.bias)


class Interpolating(torch.optim.Optimizer):
    """Steps at one point and is evaluated at another, as schedule-free SGD is."""

    def __init__(self, parameters, lr=0.3):
        super().__init__(parameters, {"lr": lr, "stepping": False})

    @torch.no_grad()
    def train(self, mode=True):
        for group in self.param_groups:
            for p in group["params"] if group["stepping"] != mode else ():
                p.lerp_(self.state[p].get("z", p), 0.5 if mode else -1.0)
            group["stepping"] = mode

    def eval(self):
        self.train(False)

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            assert group["stepping"]
            for p in group["params"]:
                z = self.state[p].setdefault("z", p.clone())
                p.lerp_(z.sub_(p.grad, alpha=group["lr"]), 0.25)


KINDS = {
    "merging": (Merging, torch.optim.SGD),
    "unfrozen": (lambda: Merging(frozen=False), torch.optim.SGD),
    "rebinding": (Rebinding, torch.optim.SGD),
    "caching": (Caching, torch.optim.SGD),
    "optimizer": (lambda: nn.Linear(4, 3), Interpolating),
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def network(kind):
    torch.manual_seed(0)
    return nn.Sequential(KINDS[kind][0]())


def build(kind, **arguments):
    return toys.trainer(network(kind), optimizer=KINDS[kind][1], lr=0.3, **arguments)


def by_hand(kind, epochs, averaged=False):
    """Return a plain loop's predictions."""
    model, states = network(kind), []
    optimizer = KINDS[kind][1](model.parameters(), lr=0.3)
    getattr(optimizer, "train", list)()
    for x, y in batches(DATA, 8) * epochs:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        states.append(copy.deepcopy(model.state_dict()))
    getattr(optimizer, "eval", list)()
    if averaged:
        model.load_state_dict({k: sum(s[k] for s in states) / len(states) for k in states[0]})
    return pytest.approx(model.eval()(X).detach().numpy(), abs=1e-5)


@each_kind
def test_validating_and_saving_leave_no_rounding_error(kind, tmp_path):
    def script(epochs):
        trainer = build(kind, run=td.Run(tmp_path, resume=True, save_every=2))
        fit(trainer, DATA, VALID, epochs=epochs, **ORDER)
        return trainer

    script(1)
    trainer, unbroken = script(3), build(kind)
    fit(unbroken, DATA, epochs=3, **ORDER)
    assert weights(trainer.model).equal(weights(unbroken.model))
    assert trainer.predict(X) == by_hand(kind, 3)
    assert trainer.predict(X, at="best") == by_hand(kind, 1)
    assert weights(trainer.model).equal(weights(unbroken.model))


@each_kind
@pytest.mark.parametrize("keeper", [td.EarlyStopping, td.KeepBest])
def test_a_fit_ends_on_the_best_weights(kind, keeper):
    trainer = build(kind, callbacks=[keeper()])
    fit(trainer, DATA, VALID, epochs=3, **ORDER)
    assert trainer.predict(X) == by_hand(kind, 1)


@each_kind
def test_an_average_lasts_through_changes_of_mode(kind):
    trainer = build(kind, callbacks=[average := td.SMA()])
    for _ in range(2):
        fit(trainer, DATA, VALID, **ORDER)
    assert trainer.predict(X) == by_hand(kind, 2, averaged=True)
    average.copy_to(twin := copy.deepcopy(trainer.model))
    assert twin(X).detach().numpy() == by_hand(kind, 2, averaged=True)


@each_kind
@pytest.mark.parametrize("during", [False, True])
def test_saved_weights_serve_in_either_mode(kind, during, tmp_path):
    trainer, expected = build(kind), by_hand(kind, 1)

    def save(trainer):
        trainer.snapshot("here")
        trainer.save(tmp_path / "whole")
        trainer.save(tmp_path / "bare.safetensors")

    fit(trainer, DATA, callbacks=[callback(after_epoch=save)] * during, **ORDER)
    if not during:
        save(trainer)
    (plain := network(kind)).load_state_dict(load_file(tmp_path / "bare.safetensors"))
    assert plain.eval()(X).detach().numpy() == expected
    td.load_weights(plain := network(kind).eval(), tmp_path / "whole")
    assert plain(X).detach().numpy() == expected

    for bring_back in (
        lambda each: each.load(tmp_path / "bare.safetensors"),
        lambda each: each.load(tmp_path / "whole"),
        lambda each: each.load(tmp_path / "whole", optimizer=False),
        lambda each: trainer.reset("here") or each.load_state_dict(trainer.state_dict()),
    ):
        fit(trainer, VALID)
        for each in (trainer, build(kind)):
            bring_back(each)
            assert each.predict(X) == expected
    trainer.find_lr(DATA, steps=3)
    fit(trainer, DATA, **ORDER)
    assert trainer.predict(X) == by_hand(kind, 2)


@each_kind
def test_evaluation_may_come_between_a_forward_pass_and_its_backward_pass(kind):
    trainer = build(kind)
    for _ in trainer.steps(DATA, progress=False, **ORDER):
        loss = trainer.model(X.clone().requires_grad_()).sum()
        trainer.evaluate(VALID)
        assert torch.autograd.grad(loss, trainer.model[0].bias)[0].equal(torch.full((3,), 24.0))


def test_export_takes_the_merged_weights_and_puts_them_back(tmp_path):
    trainer = build("merging")
    fit(trainer, DATA, **ORDER)
    before = weights(trainer.model.train())
    program = torch.export.load(td.export(trainer.model, X, tmp_path / "model.pt2"))
    assert program.module()(X).detach().numpy() == by_hand("merging", 1)
    assert weights(trainer.model).equal(before)
    assert not trainer.model[0].merged


class Growing(nn.Linear):
    """Keeps the mean of each batch that it trains on, and loads any number of them."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("means", torch.zeros(0))
        self.register_load_state_dict_pre_hook(self.resize)

    @staticmethod
    def resize(module, state, prefix, *_):
        module.means = torch.empty_like(state[f"{prefix}means"])

    def forward(self, x):
        if self.training:
            self.means = torch.cat([self.means, x.mean()[None]])
        return super().forward(x) * self.means.sum()


def observed():
    from torch.ao import quantization

    observer = quantization.MovingAveragePerChannelMinMaxObserver
    fake = quantization.FakeQuantize(observer, ch_axis=1, eps=2**-4)
    return toys.mlp(3, fake)


@pytest.mark.parametrize("make", [lambda: torch.manual_seed(0) and Growing(), observed])
def test_state_may_change_its_shape_and_validation_leaves_it_alone(make, tmp_path):
    def script(epochs):
        trainer = toys.trainer(make(), run=td.Run(tmp_path, resume=True))
        fit(trainer, DATA, (X * 9, Y), epochs=epochs, **ORDER)
        return trainer

    script(1)
    resumed, unbroken, loaded = script(2), toys.trainer(make()), make()
    fit(unbroken, DATA, epochs=2, **ORDER)
    td.load_weights(loaded, tmp_path)
    assert weights(resumed.model).equal(weights(unbroken.model))
    assert weights(loaded).equal(weights(unbroken.model))
    resumed.reset()
    assert weights(resumed.model).equal(weights(make()))


def test_a_size_that_the_model_would_not_take_is_still_refused():
    model, state = Growing(), Growing().state_dict()
    with pytest.raises(td.RunError, match=r"1 mismatched \(bias is \(5,\)"):
        td.load_weights(model, state | {"means": torch.ones(2), "bias": torch.ones(5)})
    assert model.means.shape == (0,)


def test_a_buffer_that_validation_changes_is_reported():
    def count(net, x):
        net.calls += 1
        return net(x)

    model = toys.Wrapped(count)
    model.net.register_buffer("calls", torch.zeros(()))
    model.net.register_buffer("unset", torch.tensor(torch.nan))
    with pytest.warns(td.TreadleWarning, match="changed the buffer") as caught:
        fit(toys.trainer(model), DATA, VALID)
    assert all("Sequential.calls" in str(each.message) for each in caught)


def warned(trainer):
    with pytest.warns(td.TreadleWarning, match=r"\['1'\] are frozen.*eval_mode=False"):
        fit(trainer, DATA)


@pytest.mark.parametrize(
    ("settle", "batches_seen"),
    [
        (lambda trainer: trainer.model[1].eval(), 0),
        (lambda trainer: trainer.freeze("1"), 0),
        (lambda trainer: trainer.freeze("1", eval_mode=False), 2),
        (warned, 0),
    ],
)
def test_normalisation_frozen_by_hand_brings_one_warning_unless_settled(settle, batches_seen):
    trainer = toys.trainer(toys.mlp(3, nn.BatchNorm1d(8).requires_grad_(False)))
    settle(trainer)
    with warnings.catch_warnings(action="error"):
        fit(trainer, DATA), fit(trainer, DATA)
    assert trainer.model[1].num_batches_tracked == batches_seen


def test_threads_get_the_results_of_one_and_leave_the_generators_alone():
    def noisy(net, x):
        threading.Event().wait(0.001)  # Lets the other threads run.
        return net(x) + torch.rand(())

    trainers = [toys.trainer(toys.Wrapped(noisy), callbacks=[td.EMA(0.9)], lr=0.1) for _ in "ab"]
    for trainer in trainers:
        fit(trainer, DATA, **ORDER)

    def score(job):
        trainer, at = job
        scores = trainer.predict(X, at=at)
        return trainer.evaluate(DATA, at=at)["loss"], *(scores[:, 0] - scores[:, 1])

    jobs = [(trainer, at) for trainer in trainers for at in (None, "initial")] * 6
    expected, state = list(map(score, jobs)), torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        assert np.allclose(list(pool.map(score, jobs)), expected, atol=1e-6)
    assert torch.get_rng_state().equal(state)


def test_another_thread_may_not_predict_while_a_fit_runs():
    def elsewhere(trainer):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(trainer.predict, X).result()

    trainer = toys.trainer()
    with pytest.raises(td.SettingError, match="`predict` would disturb the fit"):
        fit(trainer, DATA, callbacks=[callback(after_step=elsewhere)])
    for _ in trainer.steps(DATA, progress=False):
        assert np.array_equal(elsewhere(trainer), trainer.predict(X))


def test_fits_in_threads_train_what_each_trains_alone():
    def train(trainer):
        pause = callback(after_step=lambda _: threading.Event().wait(0.001))
        fit(trainer, DATA, VALID, epochs=3, batch_size=8, callbacks=[pause])
        return weights(trainer.model)

    alone, together = ([toys.trainer(seed=seed) for seed in range(3)] for _ in "ab")
    with td.randomness.seeded(0), ThreadPoolExecutor(3) as pool:
        found = list(pool.map(train, together))
    assert all(map(torch.equal, found, map(train, alone)))
