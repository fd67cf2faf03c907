import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import batches, classes, fit, mlp, weights

import treadle as td

RATES = np.geomspace(1e-7, 10, 100)


def curve(powers, losses):
    return np.interp(np.log10(RATES), powers, losses)


@pytest.mark.parametrize(
    ("scale", "space"), [("exponential", np.geomspace), ("linear", np.linspace)]
)
def test_the_sweep_equals_a_plain_loop(scale, space):
    model, data = mlp().double(), batches(classes(), 8)
    plain = copy.deepcopy(model)
    groups = [{"params": model[0].parameters(), "lr_scale": 0.1}, {"params": model[2].parameters()}]
    trainer = toys.trainer(model, optimizer=torch.optim.SGD(groups, lr=0.3), compile=True)
    sweep = trainer.find_lr(data, start=1e-3, end=1, steps=10, scale=scale)
    losses = []
    for (x, y), rate in zip(data * 4, space(1e-3, 1, 10), strict=False):
        plain.zero_grad()
        loss = F.cross_entropy(plain(x.double()), y)
        loss.backward()
        losses.append(loss.item())
        for name, parameter in plain.named_parameters():
            parameter.data -= rate * (0.1 if name[0] == "0" else 1) * parameter.grad
    np.testing.assert_allclose(sweep.frame[["lr", "loss"]].T, [space(1e-3, 1, 10), losses])


@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("earlier", [0, 1])
@pytest.mark.parametrize("end", [1e-2, 1e30])
def test_a_fit_after_the_sweep_keeps_its_bits(loader, earlier, end):
    results = []
    for sweeping in (False, True):
        data = classes()
        if loader:
            generator = torch.Generator().manual_seed(3)
            data = DataLoader(TensorDataset(*data), 8, shuffle=True, generator=generator)
        model = mlp(3, nn.BatchNorm1d(8), nn.Dropout())
        trainer = toys.trainer(model, callbacks=[td.EMA(0.9), td.Standardize(), td.KeepBest()])
        if earlier:
            fit(trainer, data, classes())
        if sweeping:
            assert (len(trainer.find_lr(data, end=end, steps=20).rates) < 20) == (end > 1)
        history = fit(trainer, data, classes(), epochs=3, schedule=td.OneCycle())
        results.append((weights(model), history.epochs.drop(columns="seconds"), torch.rand(1)))
    assert all(one.equals(other) if i == 1 else one.equal(other)
               for i, (one, other) in enumerate(zip(*results, strict=True)))  # fmt: skip


def test_the_run_and_the_loggers_hear_nothing(tmp_path):
    heard = []
    logger = toys.callback(on_log=lambda *log: heard.append(log), after_step=heard.append)
    trainer = toys.trainer(callbacks=[logger], run=tmp_path / "run")
    trainer.find_lr(classes(), steps=5)
    assert (heard, list(tmp_path.iterdir()), trainer.state.step) == ([], [], 0)
    assert trainer.model.training


@pytest.mark.parametrize("shift", [0, -100])
def test_it_ends_at_divergence_also_below_zero(shift):
    x, _ = classes(64)
    trainer = toys.trainer(nn.Linear(4, 1), lambda p, t: F.mse_loss(p, t) + shift, optimizer="sgd")
    sweep = trainer.find_lr((x, x.sum(1, keepdim=True)), end=100)
    assert 0.5 < sweep.rates[-1] < 10
    assert 1e-3 < sweep.suggestion < 0.5
    if not shift:
        passed = sweep.smoothed > 4 * np.minimum.accumulate(sweep.smoothed)
        assert passed.nonzero()[0].tolist() == [len(passed) - 1]


def test_bad_batches_are_passed_over_but_bad_data_is_named():
    x, y = classes(32)
    x[0] = torch.nan
    assert len(toys.trainer().find_lr((x, y), batch_size=8, steps=10, end=0.1).rates) == 10
    with pytest.raises(td.NonFiniteError):
        toys.trainer().find_lr((x, y))


@given(st.integers(0, 1000), st.floats(1e-6, 1e6))
def test_suggestions_on_a_known_curve(seed, size):
    noise = np.random.default_rng(seed).normal(0, 0.02, 100)
    sweep = td.RateSweep(RATES, size * (curve([-4, -2.5, -2, -1, 1], [3, 2.5, 1.2, 1, 9]) + noise))
    assert 1e-4 < sweep.valley == sweep.suggestion < 1e-2
    assert 10**-2.5 < sweep.steepest < 10**-1.6
    assert sweep.minimum == RATES[sweep.smoothed.argmin()] / 10


def test_the_longest_descent_wins_and_the_far_side_of_a_spike_is_none():
    two = curve([-6, -5.5, -5, -4, 0, 1], [5, 4, 5, 5, 3, 9])
    assert 1e-4 < td.RateSweep(RATES, two, 0).valley < 1
    spike = curve([-6, -5, -4, 1], [5, 4, 9, 4.5])
    assert 1e-7 < td.RateSweep(RATES, spike, 0).valley < 1e-5


@pytest.mark.parametrize(
    "losses", [np.ones(100), curve([-3, 1], [1, 9]), np.random.default_rng(0).normal(5, 1, 100)]
)
def test_no_descent_gives_a_message(losses):
    sweep = td.RateSweep(RATES, losses)
    for name in ("suggestion", "steepest", "minimum"):
        with pytest.raises(td.ModelError, match=r"No usable descent.*1e-07 to 10"):
            getattr(sweep, name)
    assert "No usable descent" in repr(sweep)
    assert sweep.plot().axes[0].get_title() == "no usable descent"


def test_the_plot_marks_the_suggestions():
    sweep = td.RateSweep(RATES, curve([-4, -1, 1], [3, 1, 9]))
    labels = sweep.plot().axes[0].get_legend_handles_labels()[1]
    assert [label.split(":")[0] for label in labels[2:]] == ["valley", "steepest", "minimum"]
    assert sweep._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"start": 1, "end": 0.1}, "start=1 must be below end=0.1"),
        ({"start": 0}, "start must be above 0"),
        ({"steps": 1}, "steps must be an int, 2 or more"),
        ({"scale": "log"}, "scale='log' is unknown"),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(td.SettingError, match=message):
        toys.trainer().find_lr(classes(), **arguments)


def test_what_cannot_be_put_back_is_refused():
    stream = iter(batches(classes(), 11))
    with pytest.raises(td.DataError, match="can be read only once"):
        toys.trainer().find_lr(stream)
    assert len(list(stream)) == 2
    with pytest.raises(td.SettingError, match="lazy layers"):
        toys.trainer(nn.LazyLinear(3)).find_lr(classes())
