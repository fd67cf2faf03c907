from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn
from toys import Wrapped, callback, classes, fit, mlp

import treadle as td

X, Y = classes(5000)


@pytest.fixture
def sizes(monkeypatch):
    """The rows that each call of the last layer gets, seen without a hook."""
    seen, linear = [], F.linear

    def noting(x, weight, bias):
        seen.extend([len(x)] * (len(weight) == 3))
        return linear(x, weight, bias)

    monkeypatch.setattr(F, "linear", noting)
    return seen


def wide(*middle):
    return nn.Sequential(nn.Linear(4, 128), *middle, nn.Linear(128, 3))


@pytest.mark.parametrize("form", [torch.as_tensor, np.asarray, pd.DataFrame])
def test_plain_layers_get_large_batches_and_give_the_same(form, sizes):
    model = wide(nn.BatchNorm1d(128), nn.GELU(), nn.LayerNorm(128), nn.Dropout())
    loss = partial(F.cross_entropy, weight=torch.tensor([1.0, 2.0, 3.0]), ignore_index=1)
    trainer = toys.trainer(model, loss)
    predictions, scores = trainer.predict(form(X.numpy())), trainer.evaluate((form(X.numpy()), Y))
    assert sizes == [2048, 2048, 904] * 2
    wanted = model.eval()(X).detach()
    np.testing.assert_allclose(predictions, wanted, atol=1e-5)
    assert scores["loss"] == pytest.approx(loss(wanted, Y).item())


def test_validation_gets_them_too_and_scores_as_evaluate_does(sizes):
    trainer = toys.trainer(wide())
    row = fit(trainer, (X[:64], Y[:64]), (X, Y)).rows[0]
    assert sizes == [64, 2048, 2048, 904]
    assert row["valid_loss"] == trainer.evaluate((X, Y))["loss"]


def test_rows_that_are_sequences_get_smaller_ones(sizes):
    toys.trainer(wide()).predict(torch.zeros(4096, 8, 4))
    assert set(sizes) == {256}


def hooked():
    model = mlp()
    model[0].register_forward_pre_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"model": Wrapped(lambda net, x: net(x - x.mean(0)))},
        lambda: {"model": mlp(3, nn.Softmax(0))},
        lambda: {"model": mlp(3, nn.BatchNorm1d(8, track_running_stats=False))},
        lambda: {"model": hooked()},
        lambda: {"loss": lambda scores, target: scores.std(0).mean()},
        lambda: {"loss": td.Supervised(F.cross_entropy, output=lambda s: s - s.mean(0))},
        lambda: {"callbacks": [callback(after_batch=lambda trainer: None)]},
        lambda: {"callbacks": [td.Augment(torch.neg)]},
    ],
)
def test_whatever_could_tell_the_difference_keeps_batches_of_64(arguments, sizes):
    toys.trainer(**arguments()).evaluate((X, Y))
    assert max(sizes) == 64


def test_a_size_that_is_given_and_a_small_set_keep_theirs(sizes):
    toys.trainer().predict(X, batch_size=64)
    toys.trainer().predict(X[:4000])
    assert max(sizes) == 64
