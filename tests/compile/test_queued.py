"""What a GPU does by default, made to happen on a CPU."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

import treadle as td
from treadle.compile import queued
from treadle.data import transfers
from treadle.engine import control


def rows(spoilt=()):
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(162, 3, generator=generator), torch.randn(162, 1, generator=generator)
    x[list(spoilt)] = torch.nan
    return x, y


class Witness(td.Callback):
    every = 7

    def __init__(self):
        self.seen = []

    def after_step(self, trainer):
        self.seen.append((trainer.state.step, trainer.state.loss, trainer.model[0].bias[0].item()))


def build(*callbacks, compile=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 1))
    return td.Trainer(model, F.mse_loss, lr=0.01, compile=compile, seed=0, callbacks=callbacks)


@pytest.fixture
def queueing(monkeypatch, quick_compiler):
    """Call it to queue from then on. It gives the sizes of the groups that are read."""
    groups, read = [], queued.QueuedRunner._read

    def counting(self):
        groups.append(len(self._queue))
        return read(self)

    def begin():
        monkeypatch.setattr(control, "TICK_SECONDS", 1000)
        monkeypatch.setattr(queued, "QUEUED_DEVICES", ("cpu",))
        monkeypatch.setattr(queued.QueuedRunner, "_read", counting)
        return groups

    return begin


def assert_same(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    # A CPU that reads each result at once has a quicker way to the norm.
    steps = [each.history.steps for each in (one, other)]
    norms = [each.pop("grad_norm").tolist() for each in steps]
    assert norms[0] == pytest.approx(norms[1], rel=1e-6)
    assert steps[0].equals(steps[1])
    epochs = [each.history.epochs.drop(columns="seconds") for each in (one, other)]
    assert epochs[0].equals(epochs[1])


@pytest.mark.parametrize("batched", [False, True])
def test_the_outcome_is_that_of_reading_each_result_at_once(queueing, batched):
    def fit():
        data, arguments = rows(spoilt=(30, 37, 101, 159)), {"batch_size": 4}
        if batched:
            data, arguments = DataLoader(TensorDataset(*data), 4), {}
        trainer = build(witness := Witness(), td.SkipNonFinite(), td.EMA(0.9))
        trainer.fit(
            data, rows(), steps=90, valid_every=25, schedule=td.OneCycle(), progress=False,
            **arguments,
        )  # fmt: skip
        return trainer, witness.seen

    plain, seen = fit()
    groups = queueing()
    ahead, seen_ahead = fit()
    assert_same(ahead, plain)
    assert seen_ahead == seen
    assert max(groups) == Witness.every - 1


@pytest.mark.parametrize("every", ["step", "epoch"])
def test_a_torch_scheduler_does_not_run_ahead_of_a_failure(queueing, every):
    def fit():
        trainer = build(td.SkipNonFinite())
        schedule = td.TorchSchedule(lambda optimizer: ExponentialLR(optimizer, 0.9), every)
        trainer.fit(rows([30]), epochs=2, batch_size=9, schedule=schedule, progress=False)
        return trainer

    plain = fit()
    groups = queueing()
    assert_same(fit(), plain)
    assert bool(groups) == (every == "epoch")


@pytest.mark.parametrize("compile", [False, True])
def test_a_failure_is_named_and_nothing_follows_it(queueing, compile):
    def fit():
        trainer = build(compile=compile)
        with pytest.raises(td.NonFiniteError) as caught:
            trainer.fit(rows(spoilt=[50]), batch_size=4, shuffle=False, progress=False)
        return trainer, (caught.value.step, caught.value.rows)

    plain, _ = fit()
    groups = queueing()
    ahead, found = fit()
    assert found == (13, [50])
    assert_same(ahead, plain)
    assert max(groups) == queued.MOST_UPDATES


@pytest.mark.parametrize("compile", [False, True])
def test_a_batch_that_the_model_changes_is_changed_once(queueing, compile):
    class Halve(nn.Module):
        def forward(self, x):
            return x.div_(2)

    def fit():
        torch.manual_seed(0)
        model = nn.Sequential(Halve(), nn.Linear(3, 1))
        trainer = td.Trainer(model, F.mse_loss, compile=compile, seed=0)
        skip = [td.SkipNonFinite()]
        trainer.fit(rows([30]), batch_size=6, shuffle=False, callbacks=skip, progress=False)
        return trainer

    plain = fit()
    queueing()
    assert_same(fit(), plain)


@pytest.mark.parametrize(
    "settings",
    [{}, {"compile": "auto"}, {"clip": 0.1}, {"precision": "fp16"}, {"optimizer": "rmsprop"}],
    ids=str,
)
def test_queued_eager_updates_equal_those_that_wait(queueing, settings):
    def loss(prediction, target):  # Some batches have no target, with a loss of zero or of NaN.
        known = target.abs() < 0.8
        total = ((prediction - target).square() * known).sum() * (1 + random.random())
        count = known.sum()
        return td.Output(total / (count + (target[0, 0] > 0)), count)

    def fit():
        trainer = td.Trainer(
            build().model, task=lambda model, batch: loss(model(batch[0]), batch[1]), seed=0,
            callbacks=[td.SkipNonFinite()], **{"compile": False} | settings,
        )  # fmt: skip
        data = rows(spoilt=(30, 37, 101, 159))
        trainer.fit(data, steps=120, batch_size=3, schedule=td.OneCycle(), progress=False)
        return trainer

    plain = fit()
    groups = queueing()
    ahead = fit()
    assert_same(ahead, plain)
    torch.testing.assert_close(*(t.optimizer.state_dict()["state"] for t in (ahead, plain)))
    assert max(groups, default=0) == (0 if "optimizer" in settings else queued.MOST_UPDATES)


def test_a_queued_eager_update_reads_nothing_from_the_device(queueing):
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            names = ("item", "tolist", "__bool__", "__float__", "__int__", "cpu")
            self.count += getattr(func, "__name__", "") in names
            return func(*args, **kwargs or {})

    def reads(steps):
        trainer, x = build(compile=False), torch.randn(400, 3)
        with Reads() as seen:
            trainer.fit((x, x[:, :1]), steps=steps, batch_size=4, progress=False)
        return seen.count

    queueing()
    assert reads(5 + queued.MOST_UPDATES) - reads(5) == 1


class Effect(nn.Module):
    """Has a side effect on which its output depends."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.calls, self.total = kind, 0, torch.ones(())
        self.teacher = nn.Parameter(torch.ones(()), requires_grad=False)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        if self.kind == "counter" or (self.kind == "late" and (x == 7).any()):
            self.calls += 1
        elif self.kind == "tensor":
            self.total += 0.01
        elif self.kind == "data":
            self.teacher.data.mul_(0.99)
        elif self.kind == "new data":
            self.teacher.data = self.teacher.data * 0.99
        elif self.kind == "generator":
            x = x + torch.rand((), generator=self.generator)
        return x * self.total * self.teacher + 0.01 * self.calls


@pytest.mark.parametrize(
    "kind", ["counter", "late", "tensor", "data", "new data", "generator", "hook"]
)
@pytest.mark.parametrize("in_loss", [False, True])
def test_an_eager_side_effect_is_not_repeated(queueing, kind, in_loss):
    def fit():
        torch.manual_seed(0)
        effect, (x, y) = Effect(kind), rows([30])
        x[60] = y[60] = 7
        model = nn.Sequential(nn.Identity() if in_loss else effect, nn.Linear(3, 1))
        if kind == "hook":
            seen = []
            model[1].bias.register_hook(lambda grad: seen.append(0) or grad / len(seen))
        loss = (lambda p, y: F.mse_loss(p, effect(y))) if in_loss else F.mse_loss
        trainer = td.Trainer(model, loss, compile=False, seed=0, callbacks=[td.SkipNonFinite()])
        trainer.fit((x, y), batch_size=6, shuffle=False, progress=False)
        return trainer

    plain = fit()
    queueing()
    assert_same(fit(), plain)


def test_steps_yields_every_update(queueing):
    queueing()
    states = build(td.SkipNonFinite()).steps(rows([20]), steps=50, batch_size=4, progress=False)
    assert [state.step for state in states] == list(range(1, 51))


def test_updates_before_a_loaders_error_are_on_record(queueing):
    def batches():
        yield from zip(*(column[:40].split(4) for column in rows()), strict=True)
        raise OSError("the disk is gone")

    queueing()
    trainer = build()
    with pytest.raises(OSError, match="disk"):
        trainer.fit(batches(), progress=False)
    assert trainer.history.steps.step.tolist() == list(range(1, 11))


def test_data_kept_on_the_device_gives_the_same_batches(monkeypatch):
    x, y = rows()
    trainers = build(compile=False), build(compile=False)
    for trainer in trainers:
        trainer.fit((x.double().numpy(), y), (x, y), epochs=3, batch_size=8, progress=False)
        monkeypatch.setattr(transfers, "fits_on", lambda device, size: True)
    assert_same(*trainers)
