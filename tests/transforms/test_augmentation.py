import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

import treadle as td
from treadle.transforms.augmentation import draw_lambda

QUIET = {"progress": False, "batch_size": 8}


@pytest.mark.parametrize("compile", [False, True])
def test_augment_changes_training_inputs_only(compile, quick_compiler):
    x, y, model = torch.randn(32, 3), torch.randn(32), nn.Linear(3, 1)
    plain = td.Trainer(copy.deepcopy(model), F.mse_loss, seed=0)
    flip = td.Augment(lambda inputs: inputs.flip(1))
    trainer = td.Trainer(model, F.mse_loss, callbacks=[flip], compile=compile, seed=0)
    trainer.fit((x, y), **QUIET)
    plain.fit((x.flip(1), y), **QUIET)
    assert trainer.explain().startswith("whole step" if compile else "eager")
    np.testing.assert_allclose(trainer.predict(x), plain.predict(x), atol=1e-6)
    assert trainer.evaluate((x, y)) == pytest.approx(plain.evaluate((x, y)))


def test_augment_splits_a_batch_as_the_task_does():
    augment = td.Augment(lambda inputs: inputs * 10)
    augment.attach(nn.Linear(1, 1), td.Supervised(F.mse_loss, n_inputs=1))
    assert augment.on_batch((1, 2, 3), True) == (10, 2, 3)
    assert td.Augment(lambda b: b[::-1], whole_batch=True).on_batch((1, 2), True) == (2, 1)
    with pytest.raises(td.ModelError, match="Return them all"):
        td.Augment(lambda inputs: inputs[0]).on_batch((1, 2, 3), True)
    with pytest.raises(td.ModelError, match="returned None"):
        td.Augment(lambda inputs: None).on_batch((1, 2), True)


@pytest.mark.parametrize("alpha", [0.2, 1.0, 8.0])
def test_the_share_follows_a_folded_beta(alpha):
    shares = draw_lambda(alpha, (50_000,), torch.device("cpu")).numpy()
    for point in (0.55, 0.7, 0.9, 0.99):
        expected = 2 * stats.beta.cdf(point, alpha, alpha) - 1
        assert (shares <= point).mean() == pytest.approx(expected, abs=0.01)


class Outputs(td.Callback):
    needs_output = True

    def __init__(self):
        self.seen = []

    def after_step(self, trainer):
        self.seen.append(trainer.state.output)


def mixed_outputs(loss, target, compile):
    """Give each step's output and shares, which a model that changes nothing predicts."""
    model, outputs = nn.Linear(8, 8), Outputs()
    nn.init.eye_(model.weight), nn.init.zeros_(model.bias)
    callbacks = [td.Mixup(2.0), outputs]
    trainer = td.Trainer(
        model, loss, optimizer="sgd", lr=1e-20, callbacks=callbacks, compile=compile, seed=0
    )
    trainer.fit((torch.eye(8), target), epochs=4, shuffle=False, **QUIET)
    assert trainer.explain().startswith("whole step" if compile else "eager")
    assert len({output.loss.item() for output in outputs.seen}) == 4
    return [(output, output.prediction) for output in outputs.seen]


@pytest.mark.parametrize("compile", [False, True])
def test_mixup_honours_class_weights_ignored_targets_and_smoothing(compile, quick_compiler):
    y, weight = torch.tensor([0, 1, 2, -100, 7, 7, 3, 1]), torch.arange(1.0, 9)
    loss = partial(F.cross_entropy, weight=weight, label_smoothing=0.1)
    for output, blends in mixed_outputs(loss, y, compile):
        each = torch.stack([loss(row.expand(8, 8), y, reduction="none") for row in blends])
        torch.testing.assert_close(output.loss, (blends * each).sum() / weight[y[y >= 0]].sum())
        assert torch.equal(output.target, y[blends.argmax(1)])


@pytest.mark.parametrize("compile", [False, True])
def test_mixup_blends_regression_targets(compile, quick_compiler):
    y = torch.randn(8, 8)
    for output, blends in mixed_outputs(nn.L1Loss(), y, compile):
        torch.testing.assert_close(output.target, blends @ y)
        torch.testing.assert_close(output.loss, (blends - blends @ y).abs().mean())


def test_mixup_refuses_what_it_cannot_blend():
    ids, model = torch.zeros(4, dtype=torch.long), nn.Embedding(2, 2)
    with pytest.raises(td.DataError, match=r"found torch\.int64"):
        td.Trainer(model, F.cross_entropy, callbacks=[td.Mixup()]).fit((ids, ids), **QUIET)
    with pytest.raises(td.SettingError, match="mix in the task"):
        td.Trainer(model, task=lambda m, b: m(b).sum(), callbacks=[td.Mixup()]).fit(ids, **QUIET)
    with pytest.raises(td.SettingError, match="alpha=0 must"):
        td.Mixup(0)
