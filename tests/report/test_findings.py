import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_diabetes, load_digits
from torch import nn

import treadle as td
from treadle.report.findings import waiting_for_data


def kinds(run):
    return [finding.kind for finding in td.findings(run)]


def network(inputs=4, outputs=3, width=32):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


def curves(losses=(), train=(), valid=()):
    history = td.History()
    for step, loss in enumerate(losses, 1):
        history.add_step(step, loss, 0.1, 1.0)
    for epoch, pair in enumerate(zip(train, valid, strict=True), 1):
        history.add_epoch(
            {"epoch": epoch, "step": epoch, "train_loss": pair[0], "valid_loss": pair[1]}
        )
    return history


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["digits", "diabetes"])
def test_a_healthy_run_brings_no_finding(tmp_path, name, seed):
    torch.manual_seed(seed)
    if name == "digits":
        x, y = load_digits(return_X_y=True)
        data, model, loss, size = (x / 16, y), network(64, 10), F.cross_entropy, 64
    else:
        x, y = load_diabetes(return_X_y=True)
        data, model, loss, size = (x * 20, (y - y.mean()) / y.std()), network(10, 1), F.mse_loss, 8
    callbacks = [td.Activations(every=20)]
    trainer = toys.trainer(model, loss, lr=3e-3, seed=seed, callbacks=callbacks, run=tmp_path)
    toys.fit(trainer, *td.split(data, 0.2, seed=seed), epochs=8, batch_size=size)
    assert td.findings(tmp_path) == []


@given(st.integers(0, 10**6), st.sampled_from([25, 300, 5000]), st.sampled_from([0.0, -3.0]))
def test_noise_alone_is_no_finding(seed, count, offset):
    random = np.random.default_rng(seed)
    level = 0.3 + random.uniform(0, 2) * np.exp(-np.linspace(0, 8, count))
    losses = level * random.chisquare(8, count) / 8 + offset
    epochs = level[:: count // 25]
    valid = epochs * random.normal(1.2, 0.1, len(epochs))
    assert kinds(curves(losses, epochs * np.linspace(1, 0.5, len(epochs)) + offset, valid)) == []


def test_a_spike_that_passes_is_no_divergence():
    losses = np.linspace(2, 0.1, 200)
    losses[120:125] = 1e4
    assert kinds(curves(losses)) == []


def test_a_loss_that_falls_back_is_divergence():
    [finding] = td.findings(curves([*np.geomspace(2.3, 0.2, 100), *[2.3] * 20]))
    assert finding.kind == "diverging"
    assert "by step 100, and is about 2.3" in finding.evidence


def test_a_loss_that_jumps_at_once_and_stays_high_is_divergence():
    [finding] = td.findings(curves([1.1, *np.geomspace(900, 30, 60)]))
    assert "began at 1.1, and stayed above 30" in finding.evidence


def test_a_loss_that_blows_up_and_settles_at_chance_is_divergence():
    [finding] = td.findings(curves([2.3, 900, 60, *[2.3, 2.4] * 30]))
    assert "shot up to 900 at step 2, and is still about 2.35" in finding.evidence


def test_a_rate_far_too_high_diverges_and_crashes(tmp_path):
    x, _ = toys.classes(64)
    trainer = toys.trainer(nn.Linear(4, 1), F.mse_loss, optimizer="sgd", lr=5, run=tmp_path)
    with pytest.raises(td.NonFiniteError):
        toys.fit(trainer, (x, x.sum(1)), steps=200)
    crashed, diverging = td.findings(tmp_path)
    assert (crashed.kind, diverging.kind) == ("crashed", "diverging")
    assert crashed.evidence.startswith("NonFiniteError")


def test_learning_noise_by_heart_is_overfitting(tmp_path):
    x, y = torch.randn(240, 4), torch.randint(3, (240,))
    trainer = toys.trainer(network(width=128), lr=1e-2, run=tmp_path)
    history = toys.fit(trainer, (x[:40], y[:40]), (x[40:], y[40:]), epochs=60)
    [finding] = td.findings(tmp_path)
    assert finding.title == f"Overfitting since epoch {history.epochs.valid_loss.idxmin() + 1}"


def test_a_validation_loss_that_rises_with_the_training_loss_is_not_overfitting():
    rising = [1, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1]
    assert kinds(curves(train=rising, valid=rising)) == []


def test_losses_of_different_tasks_are_not_compared(tmp_path):
    data = toys.classes(64)
    trainer = toys.trainer(lr=1e-2, run=tmp_path)
    toys.fit(trainer, data, data, epochs=20)
    trainer.configure(loss=lambda output, target: 50 * F.cross_entropy(output, target))
    toys.fit(trainer, data, data, epochs=20)
    assert kinds(trainer.history) != []
    assert kinds(tmp_path) == []


@pytest.mark.parametrize("alive", [0, 1])
def test_a_dead_layer_is_named_once(tmp_path, alive):
    model = nn.Sequential(*network(4, 1, width=256), nn.Linear(1, 3))
    model[0].bias.data[alive:] = -50
    trainer = toys.trainer(model, run=tmp_path)
    toys.fit(trainer, toys.classes(64), steps=10, callbacks=[td.Activations(every=5)])
    [finding] = td.findings(tmp_path)
    assert finding.title == "Dead layer '1'"
    assert "since step 1." in finding.evidence


def test_small_outputs_and_a_start_from_zero_are_not_death(tmp_path):
    model = nn.Sequential(*network(), nn.Dropout(0.1))
    nn.init.zeros_(model[2].weight), nn.init.zeros_(model[2].bias)
    model[0].weight.data *= 0.01
    model[0].bias.data *= 0.01
    trainer = toys.trainer(model, callbacks=[td.Activations()], run=tmp_path)
    toys.fit(trainer, toys.classes(64), steps=3)
    assert kinds(tmp_path) == []


def test_a_slow_loader_is_named(tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Slow(toys.Stream):
        def __iter__(self):
            for batch in self.items:
                now[0] += 0.1
                yield batch

    toys.fit(toys.trainer(run=tmp_path), Slow(toys.batches(toys.classes(40), 4)))
    assert kinds(tmp_path) == ["waiting for data"]


def test_waiting_counts_only_if_it_is_long_and_most_of_the_time():
    assert waiting_for_data({"data": 0.02, "step": 0.01}) == []
    assert waiting_for_data({"data": 30, "step": 70}) == []
    [finding] = waiting_for_data({"data": 60, "step": 15, "evaluation": 5, "startup": 99})
    assert "took 60 s, 75% of the time" in finding.evidence
