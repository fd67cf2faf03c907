import functools
import json
import os

import pytest
import runs_by_trainer as runs
import torch
import torch.nn.functional as F
import toys
from runs_by_trainer import Crash, at_step, crash
from torch import nn

import treadle as td

DATA = toys.classes(22)


def frozen():
    model = runs.model()
    model[0].requires_grad_(False)
    return model


# The name, the trainer's arguments, the fit's, and words of the refusal.
CHANGES = [
    ("model", lambda: {"net": toys.mlp(3, nn.BatchNorm1d(8), nn.Dropout(0.5))}, {}, "p=0.5"),
    ("model", lambda: {"net": toys.mlp(5, nn.BatchNorm1d(8), nn.Dropout(0.3))}, {}, r"\[5, 8\]"),
    ("frozen", lambda: {"net": frozen()}, {}, "0.weight"),
    ("data", dict, {"train": (DATA[0] + 1, DATA[1])}, r"content of train\[0\]"),
    ("data", dict, {"train": toys.classes(8)}, "rows was 22 and is now 8"),
    ("data", dict, {"valid": DATA}, "valid was None"),
    ("batch_size", dict, {"batch_size": 11}, "was 6 and is now 11"),
    ("shuffle", dict, {"shuffle": False}, "was True"),
    ("loss", lambda: {"loss": functools.partial(F.cross_entropy, label_smoothing=0.1)}, {}, "0.1"),
    ("optimizer", lambda: {"optimizer": "sgd"}, {}, "'AdamW' and is now 'SGD'"),
    ("optimizer", lambda: {"optimizer": td.Optimizer("adamw", betas=(0.5, 0.9))}, {}, "betas"),
    ("lr", lambda: {"lr": 0.5}, {}, "was 0.05 and is now 0.5"),
    ("lr", dict, {"lr": 0.5}, "was 0.05 and is now 0.5"),
    ("schedule", dict, {"schedule": td.Cosine()}, "Cosine"),
    ("accumulate", lambda: {"accumulate": 2}, {}, "was 1"),
    ("clip", lambda: {"clip": 0.01}, {}, "ClipNorm"),
    ("precision", lambda: {"precision": "bf16"}, {}, "bf16"),
    ("transforms", lambda: {"callbacks": [td.EMA(0.5)]}, {}, "EMA"),
    ("seed", lambda: {"seed": 1}, {}, "was 0"),
    ("compile", lambda: {"compile": "auto"}, {}, "auto"),
    ("valid_every", dict, {"valid_every": 1}, "was None"),
    ("epochs", dict, {"epochs": 1}, "was 2"),
]


def fit(trainer, **arguments):
    return toys.fit(trainer, **{"train": DATA, "epochs": 2, "batch_size": 6} | arguments)


def final(trainer):
    return runs.outcome(trainer), trainer.evaluate(DATA), trainer.state.metrics.keys()


@pytest.fixture
def stopped(tmp_path):
    with pytest.raises(Crash):
        fit(runs.trainer(tmp_path, run={"save_every": 1}), callbacks=[at_step(3, crash)])
    return tmp_path


@pytest.mark.parametrize(("name", "made", "fitted", "words"), CHANGES)
def test_a_change_is_refused_until_allowed_and_then_takes_effect(
    stopped, name, made, fitted, words
):
    trainer, on_disk = runs.trainer(stopped, **made()), runs.contents(stopped)
    before = runs.outcome(trainer), trainer.model.training, trainer.optimizer.param_groups[0]["lr"]
    with pytest.raises(td.RunError, match=rf"{words}.*allow=\['{name}'\]"):
        fit(trainer, **fitted)
    after = runs.outcome(trainer), trainer.model.training, trainer.optimizer.param_groups[0]["lr"]
    assert after == before
    assert runs.contents(stopped) == on_disk

    unchanged, allowed = runs.trainer(), runs.trainer(stopped, run={"allow": name}, **made())
    fit(unchanged)
    fit(allowed, **fitted)
    assert allowed.history.steps.loss[:2].tolist() == unchanged.history.steps.loss[:2].tolist()
    assert (final(allowed) == final(unchanged)) == (name == "compile")
    if name == "lr":
        assert allowed.history.steps.lr.tolist() == [0.05] * 2 + [0.5] * 6
    fit(runs.trainer(stopped, **made()), **fitted)  # The new settings are now the run's.


def test_an_allowed_rate_outlasts_the_fits_that_are_passed_over(tmp_path):
    def script(fits, **arguments):
        trainer = runs.trainer(tmp_path, run={"allow": "lr"}, **arguments)
        return [fit(trainer, epochs=1) for _ in range(fits)][-1].epochs.lr.tolist()

    script(1)
    assert script(2, lr=0.5) == [0.05, 0.5]


def test_an_unknown_name_to_allow_is_refused():
    with pytest.raises(td.SettingError, match=r"allow must be among.*'lr'.*'rate'"):
        td.Run("folder", allow="rate")


def test_descriptions_hold_no_addresses(tmp_path):
    class Layer(nn.Identity):
        def extra_repr(self):
            return repr(object())

    task = functools.partial(lambda net, batch, marker: net(batch[0]).sum(), marker=object())
    fit(runs.trainer(tmp_path, toys.mlp(3, Layer()), task=task))
    assert "0x" not in json.dumps(td.Run.open(tmp_path).settings)


@pytest.mark.skipif(os.cpu_count() < 2, reason="It needs two thread counts.")
def test_the_thread_count_is_reused_for_the_fit_alone(stopped):
    seen = set()
    torch.set_num_threads(2)
    try:
        note = toys.callback(after_step=lambda _: seen.add(torch.get_num_threads()))
        fit(runs.trainer(stopped), callbacks=[note])
        assert (seen, torch.get_num_threads()) == ({1}, 2)
    finally:
        torch.set_num_threads(1)


def test_another_torch_is_named(stopped, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "9.9.0")
    with pytest.warns(td.TreadleWarning, match=r"torch was .* and is now '9.9.0'"):
        fit(runs.trainer(stopped))


@pytest.mark.parametrize("eps", [1e-5, 1e-3])
def test_another_torch_may_describe_a_layer_with_more_options(tmp_path, monkeypatch, eps):
    def model(eps):
        return toys.mlp(3, nn.LayerNorm(8, eps))

    fit(runs.trainer(tmp_path, model(1e-5)))
    usual = nn.LayerNorm.extra_repr
    monkeypatch.setattr(torch, "__version__", "9.9.0")
    monkeypatch.setattr(nn.LayerNorm, "extra_repr", lambda self: f"{usual(self)}, novel=True")
    trainer = runs.trainer(tmp_path, model(eps))
    if eps == 1e-5:
        fit(trainer)
        assert trainer.resumed
    else:
        with pytest.raises(td.RunError, match=r"eps=0\.001"):
            fit(trainer)


class Summed(nn.Module):
    """Layers of one shape, defined in the given order, as they would be from a set."""

    def __init__(self, order):
        super().__init__()
        for name in order:
            torch.manual_seed(ord(name))
            self.add_module(name, nn.Linear(3, 3))

    def forward(self, x, target=None):
        x = self.a(x).tanh() + self.b(x).sin() + self.c(x)
        return x if target is None else F.mse_loss(x, target)


@pytest.mark.parametrize("allow", [(), "lr"])
@pytest.mark.parametrize("orders", [("bca", "abc"), ("abc", "cab")])
def test_optimizer_state_follows_parameters_that_come_in_another_order(tmp_path, orders, allow):
    batches = [(torch.randn(8, 3), torch.randn(8, 3))]

    def script(model, loss, epochs, lr, run=None):
        trainer = td.Trainer(Summed(model), Summed(loss), optimizer="adam", lr=lr, run=run)
        trainer.fit(batches, epochs=epochs, progress=False)
        return trainer

    lr, run = 0.2 if allow else 0.1, functools.partial(td.Run, tmp_path, resume=True, allow=allow)
    script("abc", "abc", 3, 0.1, run())
    resumed = script(*orders, 6, lr, run()).model

    model, loss = Summed("abc"), Summed("abc")
    optimizer = torch.optim.Adam([*model.parameters(), *loss.parameters()])
    for optimizer.param_groups[0]["lr"] in [0.1] * 3 + [lr] * 3:
        optimizer.zero_grad()
        loss(model(batches[0][0]), batches[0][1]).backward()
        optimizer.step()
    torch.testing.assert_close(dict(resumed.state_dict()), dict(model.state_dict()))


def test_another_first_validation_set_is_refused(tmp_path):
    def script(names, epochs):
        trainer = toys.trainer(run=td.Run(tmp_path, resume=True))
        toys.fit(trainer, toys.classes(), dict.fromkeys(names, toys.classes()), epochs=epochs)

    script("abc", 1)
    script("acb", 2)
    with pytest.raises(td.RunError, match="first validation set was 'a' and is now 'b'"):
        script("bac", 3)
