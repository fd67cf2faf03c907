"""Samples or tokens a second, on a clock that only the test moves."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td


class Slow:
    """A task that takes a second for each batch, in which a sample has three tokens."""

    def __init__(self, monkeypatch, unit=None):
        self.weight_unit, self.now = unit, 0.0
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def __call__(self, model, batch):
        self.now += 1
        return td.Output(F.mse_loss(model(batch[0]), batch[1]), weight=3 * len(batch[0]))


def fit(task, **options):
    trainer = td.Trainer(nn.Linear(2, 1), task=task, compile=False, **options)
    data = torch.randn(10, 2), torch.randn(10, 1)
    trainer.fit(data, data, batch_size=4, epochs=2, progress=False)
    return trainer


@pytest.mark.parametrize(("unit", "each"), [(None, 1), ("tokens", 3)])
def test_it_leaves_out_the_first_update_and_validation(monkeypatch, unit, each):
    history = fit(Slow(monkeypatch, unit)).history
    column = f"{unit or 'samples'}_per_second"
    assert list(history.throughput) == ["epoch", "step", column]
    assert list(history.throughput[column]) == pytest.approx([each * 6 / 2, each * 10 / 3])
    assert column not in history.epochs


def test_callbacks_see_it_within_an_epoch(monkeypatch):
    class Watch(td.Callback):
        def on_tick(self, trainer):
            seen.append(dict(trainer.state.throughput))

    seen = []
    fit(Slow(monkeypatch), callbacks=[Watch()])
    assert seen[:3] == [{}, {"samples_per_second": 4}, {"samples_per_second": 3}]


def test_a_unit_that_is_no_word_is_refused(monkeypatch):
    with pytest.raises(td.SettingError, match="weight_unit is True"):
        fit(Slow(monkeypatch, True))
