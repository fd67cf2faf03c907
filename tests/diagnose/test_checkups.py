import json
import time

import pytest
import torch
import toys
from torch import nn
from toys import classes, fit, mlp, weights

import treadle as td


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


def test_a_debug_run_finds_what_cannot_be_saved_or_validated():
    trainer = toys.trainer(callbacks=[toys.callback(state_dict=lambda: {"odd": object()})])
    with pytest.raises(td.RunError, match="odd"):
        trainer.debug_run(classes())
    with pytest.raises(td.ModelError, match="valid"):
        toys.trainer().debug_run(classes(), (torch.zeros(4, 5), torch.zeros(4).long()))
    assert trainer.state.step == 0


def test_a_profile_blames_a_slow_loader(monkeypatch):
    real, lost = time.perf_counter, [0]
    monkeypatch.setattr(time, "perf_counter", lambda: real() + lost[0])

    class Slow:
        def __iter__(self):
            for batch in toys.batches(classes(), 8):
                lost[0] += 1000
                yield batch

    profile = toys.trainer().profile(Slow(), classes())
    assert list(profile.seconds) == ["data", "step", "evaluation", "callbacks"]
    assert (profile.steps, round(profile.shares["data"], 1)) == (3, 1.0)


def test_a_trace_is_written_on_request(tmp_path):
    toys.trainer().profile(classes(), trace=tmp_path / "new" / "trace.json")
    events = json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "aten::linear" for event in events)
