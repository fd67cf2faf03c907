import json
import time

import pytest
import torch
import toys
from torch import nn
from toys import classes, fit, mlp, weights

import treadle as td
from treadle.compile.internals import compiler


@pytest.mark.parametrize("verb", ["debug_run", "profile"])
def test_no_trace(verb, tmp_path):
    results = []
    for checking in (False, True):
        heard, run = [], tmp_path / str(checking)
        logger = toys.callback(on_log=lambda _, *log, heard=heard: heard.append(log))
        callbacks = [logger, td.EarlyStopping(), td.EMA(0.9), td.Activations()]
        model = mlp(3, nn.BatchNorm1d(8), nn.Dropout())
        trainer = toys.trainer(model, callbacks=callbacks, run=run)
        arguments = {"epochs": 2, "batch_size": 4, "schedule": td.Cosine(warmup=8)}
        if checking:
            getattr(trainer, verb)(classes(), classes(), callbacks=[logger], **arguments)
            assert (heard, run.exists(), callbacks[-1].record.layers) == ([], False, [])
        fit(trainer, classes(), classes(), **arguments)
        results.append(weights(model))
    assert torch.equal(*results)


def test_a_debug_run_is_short():
    events = []
    watcher = toys.callback(
        after_step=lambda _: events.append("step"), after_batch=lambda _: events.append("valid")
    )
    trainer = toys.trainer(metrics=["accuracy"], callbacks=[watcher], compile=True)
    results = trainer.debug_run(classes(), classes(), batches=2, batch_size=4, epochs=100)
    assert events == ["step", "step", "valid", "valid"]
    assert results.keys() == {"train_loss", "valid_loss", "valid_accuracy"}


def test_a_debug_run_gives_no_earlier_scores():
    trainer = toys.trainer()
    toys.fit(trainer, classes(), classes())
    trainer.evaluate(classes())
    assert trainer.debug_run(classes()).keys() == {"train_loss"}


def test_a_debug_run_finds_what_cannot_be_saved_or_validated():
    trainer = toys.trainer(callbacks=[toys.callback(state_dict=lambda: {"odd": object()})])
    with pytest.raises(td.RunError, match="odd"):
        trainer.debug_run(classes())
    with pytest.raises(td.ModelError, match="valid"):
        toys.trainer().debug_run(classes(), (torch.zeros(4, 5), torch.zeros(4).long()))
    assert trainer.state.step == 0


@pytest.fixture
def clock(monkeypatch):
    """A clock that stands still, but for what a test adds to it."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def test_a_profile_blames_a_slow_loader(clock):
    def spend(seconds):
        clock[0] += seconds

    class Slow:
        def __iter__(self):
            spend(1000)  # As starting workers does.
            for batch in toys.batches(classes(), 8):
                spend(30)
                yield batch

    model = toys.Wrapped(lambda net, x: spend(5 if net.training else 8) or net(x))
    watcher = toys.callback(after_step=lambda _: spend(1))
    profile = toys.trainer(model, callbacks=[watcher]).profile(Slow(), classes())
    assert profile.seconds == {"data": 60, "step": 10, "evaluation": 8, "callbacks": 2}
    assert (profile.steps, profile.shares["data"]) == (3, 0.75)
    assert profile.startup >= 1036


def test_compiling_is_startup(clock, quick_compiler, monkeypatch):
    def slow(*arguments, compile=compiler.inductor):
        clock[0] += 20
        return compile(*arguments)

    monkeypatch.setattr(compiler, "inductor", slow)
    profile = toys.trainer(compile=True).profile(classes(24), batch_size=4)
    assert (profile.startup, profile.seconds["step"]) == (20, 0)


def test_a_trace_is_written_on_request(tmp_path):
    toys.trainer().profile(classes(), trace=tmp_path / "new" / "trace.json")
    events = json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "aten::linear" for event in events)
