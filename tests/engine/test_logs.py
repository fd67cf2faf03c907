import pytest
import torch
from torch import nn

import treadle as td

X = torch.arange(24.0)[:, None]


def task(model, x, *, step):
    logs = {"layer": {"mean": x.mean(), "values": x[:, 0]}, "first": td.Histogram(x[0])}
    return td.Output(model(x).square().mean(), logs=logs | {"seen": step + 0})


class Logger(td.Callback):
    def __init__(self, log_every=None):
        self.log_every, self.entries = log_every, {}

    def on_log(self, trainer, name, value):
        self.entries.setdefault(name, []).append((trainer.state.step, value))


def make(logger, **arguments):
    return td.Trainer(nn.Linear(1, 1), task=task, callbacks=[logger], seed=0, **arguments)


SETTINGS = {"batch_size": 4, "shuffle": False, "progress": False}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_scalars_are_averaged_and_histograms_pooled_between_writes(accumulate):
    trainer = make(logger := Logger(4 // accumulate), accumulate=accumulate)
    history = trainer.fit(X, X[:9], **SETTINGS)
    entries = logger.entries
    assert entries["train_layer/mean"] == [(4 // accumulate, 7.5), (6 // accumulate, 19.5)]
    pooled = [(each.count, each.sum) for _, each in entries["train_layer/values"]]
    assert pooled == [(16, 120), (8, 156)]
    assert [each.count for _, each in entries["train_first"]] == [4, 2]
    assert entries["valid_layer/values"][0][1].count == 9  # Its last batch has one sample.
    for name in ("train_loss", "valid_loss", "valid_layer/mean"):
        assert entries[name] == [(6 // accumulate, history.rows[0][name])]
    assert list(history.steps)[4:] == ["layer/mean", "seen"]


def test_what_has_gathered_survives_a_resume(tmp_path):
    for state in make(Logger(), run=tmp_path).steps(X, **SETTINGS):
        if state.step == 2:
            break
    history = make(logger := Logger(), run=td.Run(tmp_path, resume=True)).fit(X, **SETTINGS)
    assert logger.entries["train_layer/mean"] == [(6, 11.5)]
    assert logger.entries["train_layer/values"][0][1].count == 24
    assert history.steps["seen"].tolist() == list(range(6))


def test_the_step_and_histograms_need_one_compile(quick_compiler, compiles):
    trainer = make(logger := Logger(), compile=True)
    history = trainer.fit(X, epochs=2, **SETTINGS)
    assert trainer.explain().startswith("whole step")
    assert len(compiles) == 1
    assert history.steps["seen"].tolist() == list(range(12))
    assert [each.sum for _, each in logger.entries["train_layer/values"]] == [276, 276]
    assert trainer.evaluate(X)["seen"] == 12


def test_a_log_that_is_no_number_is_named():
    def chatty(model, x):
        return td.Output(model(x).mean(), logs={"a": {"b": "text"}})

    with pytest.raises(td.ModelError, match="log 'a/b' is 'text'"):
        td.Trainer(nn.Linear(1, 1), task=chatty).fit(X, progress=False)
