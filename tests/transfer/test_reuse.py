import copy
import random
import shutil
from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from runs_by_trainer import Crash, at_step, crash, outcome
from torch import nn

import treadle as td

X, Y = toys.classes(22)
DATA, VALID = (X.double(), Y), (X[:9].double() + 1, Y[:9])


class Body(nn.Module):
    def __init__(self, function=lambda self, x: x):
        super().__init__()
        self.function, self.linear, self.calls = function, nn.Linear(4, 8), 0

    def forward(self, x):
        return self.function(self, self.linear(x))


class Net(nn.Module):
    def __init__(self, function=lambda self, x: self.head(self.body(x)), inner=None):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.body = function, Body(inner) if inner else Body()
        self.middle, self.head = nn.Linear(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.function(self, x)


def flat():
    torch.manual_seed(0)
    relu = nn.ReLU(inplace=True)
    head = nn.Sequential(nn.SiLU(inplace=True), nn.Dropout(0.2), nn.Linear(8, 3))
    layers = {"a": nn.Linear(4, 8), "norm": nn.BatchNorm1d(8), "relu": relu, "b": nn.Linear(8, 8)}
    return nn.Sequential(OrderedDict(layers, again=relu, drop=nn.Dropout(), head=head))


def probe(model, data=DATA, made=None, **arguments):
    trainer = toys.trainer(model.double(), **{"lr": 0.05} | (made or {}))
    arguments = {"epochs": 3, "batch_size": 6, "progress": False} | arguments
    trainer.linear_probe(data, VALID, **arguments)
    return trainer


def compare(make, made=dict, **arguments):
    """Check a probe against one without reuse, and give what it says of reuse."""
    ours = probe(make(), made=made(), **arguments)
    plain = probe(make(), made=made(), **arguments | {"reuse_features": False})
    torch.testing.assert_close(toys.weights(ours.model), toys.weights(plain.model))
    for name in ("train_loss", "valid_loss"):
        np.testing.assert_allclose(ours.history.epochs[name], plain.history.epochs[name])
    assert not any("forward" in vars(module) for module in ours.model.modules())
    return ours.explain()


@settings(max_examples=10)
@given(st.integers(1, 25), st.integers(1, 3), st.booleans())
def test_same_as_without_at_any_batch_size(size, accumulate, shuffle):
    note = compare(flat, lambda: {"accumulate": accumulate}, batch_size=size, shuffle=shuffle)
    assert "features of 'a' to 'drop' computed once and reused" in note


def test_more_epochs_run_only_one_batch_each_through_the_backbone(monkeypatch):
    seen, norm = [], F.batch_norm
    monkeypatch.setattr(F, "batch_norm", lambda x, *rest: seen.append(len(x)) or norm(x, *rest))

    def rows(epochs):
        seen.clear()
        probe(flat(), epochs=epochs)
        return sum(seen)

    assert rows(12) - rows(2) == 10 * 6


def test_an_optimizer_that_comes_back_for_the_same_batch():
    made = {"optimizer": td.Optimizer("lbfgs", max_iter=3)}
    assert "and reused" in compare(flat, lambda: made, epochs=2)


def counting(self, x):
    self.calls += 1
    return x * self.calls


@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        (lambda self, x: F.dropout(x), "draws random numbers"),
        (lambda self, x: x + np.random.rand(), "draws random numbers"),
        (lambda self, x: x + random.random(), "draws random numbers"),
        (lambda self, x: x - x.mean(0) / 100, "depends on the rest of its batch"),
        (lambda self, x: x / len(x), "depends on the rest of its batch"),
        (lambda self, x: x.cumsum(0), "depends on the rest of its batch"),
        (counting, "changes state"),
        (lambda self, x: x + self.linear.bias.data.mul_(0.9), "changes state"),
    ],
)
def test_a_backbone_that_varies_is_not_reused(inner, reason):
    assert reason in compare(lambda: Net(inner=inner))


def trimmed(self, x):
    """As padding is cut to the longest row. Nearly every batch has a long one."""
    return x * (1 + (x[:, 0] > x.new_tensor(-0.3)).any())


def test_a_dependence_that_only_a_lone_row_shows():
    assert "depends on the rest" in compare(lambda: Net(inner=trimmed), batch_size=22)


@pytest.mark.parametrize("reach", [lambda x: x, lambda x: x.data])
def test_an_input_that_is_sometimes_changed_in_place(reach):
    def masking(self, x):
        if self.training and random.random() < 0.4:
            reach(x)[:, 0] = 0
        return self.head(self.body(x))

    assert "and reused" in compare(lambda: Net(masking))


def test_a_fit_reuses_only_on_request_and_not_under_a_scheduled_scalar():
    def fit(**arguments):
        scale = td.Scalar(1.0, name="scale")
        trainer = toys.trainer(Net(inner=lambda self, x: x * scale.tensor).double(), lr=0.05)
        trainer.freeze()
        toys.fit(trainer, DATA, epochs=3, batch_size=6, schedule={scale: td.Linear()}, **arguments)
        return trainer

    plain, asked = fit(), fit(reuse_features="auto")
    assert "reuse_features=False" in plain.explain()
    assert "the schedule may change" in asked.explain()
    torch.testing.assert_close(toys.weights(asked.model), toys.weights(plain.model))


def skip(self, x):
    early = self.body(x)
    return self.head(self.middle(early) + early)


@pytest.mark.parametrize(
    ("function", "note"),
    [
        (lambda self, x: self.head(self.middle(self.body(x))), "of 'body' to 'middle' computed"),
        (skip, "of 'body' computed"),
        (lambda self, x: self.head(self.body(x) * self.body(x.flip(1))), "of 'body' computed"),
        (lambda self, x: self.head(self.body(x + torch.randn_like(x))), "straight from the batch"),
        (lambda self, x: self.head(self.body(x.mul_(2))), "changes its input in place"),
    ],
)
def test_what_the_model_does_around_the_backbone(function, note):
    assert note in compare(lambda: Net(function))


def test_outputs_that_are_not_used_are_dropped_to_fit():
    def make():
        return Net(
            lambda self, x: self.head(self.body(x)["small"]),
            lambda self, x: {"large": x.repeat(1, 50), "small": x},
        )

    assert "and reused" in compare(make, feature_memory=31 * 64)
    assert "need 1,984 bytes, and feature_memory is 1,000" in compare(make, feature_memory=1000)


class Noise(td.Transform):
    def on_batch(self, batch, training):
        return batch[0] + training * torch.randn_like(batch[0]), batch[1]


def hooked():
    model = Net()
    model.body.register_forward_hook(lambda module, args, output: output * 2)
    return model


def test_says_why_not():
    assert "the callback Noise may change" in compare(Net, callbacks=[Noise()])
    assert "EMA has after_update" in compare(Net, lambda: {"callbacks": [td.EMA(0.5)]})
    assert "'body' has a forward hook" in compare(hooked)
    assert "each row only once" in compare(Net, epochs=1)
    assert "not arrays in memory" in compare(Net, data=toys.batches(DATA, 6), batch_size="auto")


def task(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def test_on_request():
    assert "a task of your own" in compare(Net, lambda: {"task": task})
    assert "and reused" in compare(Net, lambda: {"task": task}, reuse_features=True)
    with pytest.raises(td.SettingError, match="reuse_features=True, but no frozen module takes"):
        probe(Net(), callbacks=[Noise()], reuse_features=True)
    with pytest.raises(td.SettingError, match="reuse_features='yes' is unknown"):
        probe(Net(), reuse_features="yes")


@pytest.mark.parametrize(
    ("event", "step", "change"),
    [
        ("before_step", 5, lambda trainer: trainer.unfreeze()),
        ("before_step", 5, lambda trainer: trainer.model.b.weight.mul_(2)),
        ("before_step", 5, lambda trainer: trainer.model.norm.train()),
        ("before_step", 5, lambda trainer: trainer.state.batch[0].mul_(2)),
        ("after_step", 5, lambda trainer: trainer.model.b.weight.data.mul_(2)),
        ("before_epoch", 4, lambda trainer: trainer.model.b.weight.data.mul_(2)),
    ],
)
def test_changes_during_the_fit_take_effect(event, step, change):
    changer = toys.callback(**{event: lambda t: t.state.step == step and change(t)})
    assert "the callback Custom may change" in compare(flat, callbacks=[changer])


@pytest.mark.parametrize("change", [lambda t: t.unfreeze(), lambda t: t.state.batch[0].mul_(2)])
def test_thawing_and_changed_batches_take_effect_even_on_request(change):
    changer = toys.callback(before_step=lambda t: t.state.step == 5 and change(t))
    compare(flat, callbacks=[changer], reuse_features=True)


def test_the_model_is_as_it_was_after_an_error_and_copies_work():
    model, copies = flat(), []
    copier = at_step(2, lambda: copies.append(copy.deepcopy(model)))
    with pytest.raises(Crash):
        probe(model, callbacks=[copier, at_step(3, crash)], reuse_features=True)
    assert not any("forward" in vars(module) for module in model.modules())
    assert copies[0](DATA[0]).shape == (22, 3)


@pytest.mark.parametrize("reuse", ["auto", True])
def test_resumes_from_every_step(tmp_path, reuse):
    def script(path, callbacks=()):
        run = path and td.Run(path, resume=True, save_every=1)
        trainer = toys.trainer(flat(), lr=0.05, run=run, callbacks=callbacks)
        trainer.linear_probe(
            (X, Y), VALID, epochs=2, batch_size=6, progress=False, reuse_features=reuse
        )
        assert "and reused" in trainer.explain()
        return outcome(trainer)

    folders = []

    def keep(trainer):
        folders.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(folders))))

    expected = script(None)
    # Under a callback of the user's own, "auto" would not reuse.
    checkpointer = toys.callback(after_checkpoint=keep, __module__="treadle.trusted")
    script(tmp_path / "run", [checkpointer])
    assert len(folders) >= 8
    assert all(script(folder) == expected for folder in folders)


def test_compiled(quick_compiler, compiles):
    def make():
        model = flat()
        del model.head[1]  # Compiled dropout has draws of its own.
        return model

    ours = probe(make(), made={"compile": True})
    assert ours.explain().startswith("whole step compiled")
    assert "and reused" in ours.explain()
    assert len(compiles) == 1
    assert "batch_norm" not in compiles[0].code
    eager = probe(make(), reuse_features=False)
    torch.testing.assert_close(toys.weights(ours.model), toys.weights(eager.model))
