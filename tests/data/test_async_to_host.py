import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from toys import Wrapped, classes, mlp

import treadle as td
from treadle.data import async_to_host

X, Y = classes(70)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Treat the CPU as a GPU, and list the times that the host waits for it."""
    calls = []
    monkeypatch.setattr(async_to_host, "DEFERRING_DEVICES", ("cpu",))
    monkeypatch.setattr(torch.cpu, "synchronize", calls.append)
    monkeypatch.setattr(async_to_host, "MAX_BATCHES", 25)
    return calls


def test_results_are_read_in_groups_and_are_the_plain_ones(waits):
    latest = torch.zeros(())

    def task(model, batch):
        scores, target = model(batch[0]), batch[1]
        logs = {"mean": latest.copy_(scores.mean())}  # The next batch writes over it.
        return td.Output(F.cross_entropy(scores, target), None, "mean", scores, target, logs)

    trainer, wanted = toys.trainer(task=task, metrics=["accuracy"]), mlp()(X).detach()
    scores = trainer.evaluate((X, Y), batch_size=1, per_sample=True)
    assert len(waits) == 3  # 70 batches, in groups of 25.
    losses = F.cross_entropy(wanted, Y, reduction="none")
    np.testing.assert_allclose(scores.pop("losses"), losses, atol=1e-6)
    accuracy = (wanted.argmax(1) == Y).double().mean().item()
    plain = {"loss": losses.mean().item(), "mean": wanted.mean().item(), "accuracy": accuracy}
    assert scores == pytest.approx(plain, abs=1e-6)


def test_large_predictions_do_not_pile_up(waits, monkeypatch):
    monkeypatch.setattr(async_to_host, "MOST_VALUES", 80)
    predictions = toys.trainer(Wrapped(lambda _, x: x)).predict(X, batch_size=10)
    np.testing.assert_array_equal(predictions, X)
    assert len(waits) == 4


def test_a_fault_in_a_batch_that_waited_is_still_named():
    wrong = Y.float()
    wrong[5] = 7
    with pytest.raises(td.DataError, match="holds 7"):
        toys.trainer().evaluate((X, wrong), batch_size=2)
