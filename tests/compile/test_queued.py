"""What a GPU does by default, made to happen on a CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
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
    assert max(groups) > 13 if compile else not groups  # Some were queued behind the failure.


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


@pytest.mark.parametrize("compile", [False, "auto"])
def test_an_eager_forward_pass_runs_once_for_each_batch(queueing, compile, capsys):
    class Teacher(nn.Linear):
        def forward(self, x):
            print("forward")
            if (x == 7).any():  # A write that no version counter shows, soon after a failure.
                self.bias.data.mul_(2)
            return x

    torch.manual_seed(0)
    (x, y), teacher = rows([30]), Teacher(1, 1).requires_grad_(False)
    x[60], bias = 7, teacher.bias.item()
    trainer = td.Trainer(nn.Sequential(teacher, nn.Linear(3, 1)), F.mse_loss, compile=compile)
    queueing()
    trainer.fit((x, y), batch_size=6, shuffle=False, callbacks=[td.SkipNonFinite()], progress=False)
    assert teacher.bias.item() == 2 * bias
    assert capsys.readouterr().out.count("forward") == len(x) // 6


@pytest.mark.parametrize("kind", ["frozen", "trained", "eager batch"])
def test_a_compiled_step_repeats_no_write(queueing, kind):
    class Drifting(nn.Linear):
        def forward(self, x):
            if kind != "eager batch" or len(x) < 4:
                self.bias.data.add_(1)
            return super().forward(x).relu_()

    def drift():
        torch.manual_seed(0)
        model = Drifting(3, 1)
        model.bias.requires_grad_(kind == "trained")
        trainer = td.Trainer(model, F.mse_loss, compile=True, callbacks=[td.SkipNonFinite()])
        for _ in range(2):  # The second finds its graph already verified.
            trainer.fit(rows([150]), batch_size=4, shuffle=False, progress=False)
        assert trainer.explain().startswith("whole step")
        return model.bias.item()

    plain = drift()
    groups = queueing()
    assert drift() == plain
    assert bool(groups) == (kind == "eager batch")


def test_a_graph_with_an_effect_in_python_does_not_run_behind_a_failure(queueing):
    class Counting(nn.Linear):
        count = 0

        def forward(self, x):
            if x.dtype == torch.uint8:
                self.count += 1
            return super().forward(x.float())

    x, y = rows()
    usual, other, spoilt = (x[:4], y[:4]), (x[:4].byte(), y[:4]), (x[:4] * torch.nan, y[:4])
    batches = [usual] * 3 + [other, usual] * 6 + [usual, spoilt, other, usual, usual]
    trainer = td.Trainer(Counting(3, 1), F.mse_loss, compile=True, callbacks=[td.SkipNonFinite()])
    queueing()
    trainer.fit(batches, epochs=1, progress=False)
    assert trainer.explain().startswith("whole step")
    assert trainer.model.count == 7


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
