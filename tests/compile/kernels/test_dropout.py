"""Each bound is five standard errors of a fair, independent draw."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from treadle.compile.kernels.dropout import keep_mask, native_dropout

SHAPE = torch.Size([512, 1024])


def assert_independent(one, other):
    pair = torch.stack([one.flatten(), other.flatten()]).double()
    assert abs(torch.corrcoef(pair)[0, 1]) < 5 / math.sqrt(one.numel())


def assert_rate(mask, keep):
    assert abs(mask.double().mean() - keep) < 5 * math.sqrt(keep * (1 - keep) / mask.numel())


@pytest.mark.parametrize("drop", [0.001, 0.1, 0.3, 0.5, 0.9])
def test_the_keep_rate(drop):
    assert_rate(keep_mask(SHAPE, 1 - drop), 1 - drop)


@pytest.mark.parametrize("drop", [0.1, 0.5])
def test_elements_are_independent(drop):
    mask = keep_mask(SHAPE, 1 - drop).flatten()
    for lag in [3, 5, 41, 1000, *(2**power for power in range(19))]:
        assert_independent(mask[:-lag], mask[lag:])


def test_patterns_of_eight_neighbours_are_uniform():
    for stride in (1, 16, 1024):
        bits = keep_mask(SHAPE, 0.5).view(-1, 8, stride).transpose(1, 2).reshape(-1, 8)
        counts = torch.bincount((bits * 2 ** torch.arange(8)).sum(1), minlength=256).double()
        chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        assert abs(chi_square - 255) < 5 * math.sqrt(2 * 255)


def test_the_number_kept_varies_as_a_binomial_does():
    kept = torch.stack([keep_mask(torch.Size([256]), 0.3).sum() for _ in range(2000)]).double()
    assert abs(kept.var() / (256 * 0.21) - 1) < 5 * math.sqrt(2 / 2000)


def test_each_element_is_fair_and_independent_over_draws():
    masks = torch.stack([keep_mask(torch.Size([8]), 0.7) for _ in range(4000)]).T
    for element in masks:
        assert_rate(element, 0.7)
        assert_independent(element[1:], element[:-1])
    for one, other in itertools.combinations(masks, 2):
        assert_independent(one, other)


@pytest.mark.parametrize(("drop", "train", "value"), [(0, True, 1), (1, True, 0), (0.5, False, 1)])
def test_the_limits(drop, train, value):
    output, mask = native_dropout(torch.ones(9), drop, train)
    assert output.tolist() == mask.tolist() == [value] * 9


def test_compiled_masks_differ_between_layers_and_steps_and_reach_the_gradient():
    class Masks(nn.Module):
        def __init__(self):
            super().__init__()
            self.ones = nn.Parameter(torch.ones(2, 256, 256))

        def forward(self):
            return torch.stack([F.dropout(layer, 0.3) for layer in self.ones])

    def task(model, batch):
        outputs = model()
        return td.Output(outputs.sum(), prediction=outputs)

    class Collect(td.Callback):
        needs_output = True

        def before_step(self, trainer):
            trainer.model.ones.data.fill_(1)

        def after_step(self, trainer):
            output = trainer.state.output.prediction
            torch.testing.assert_close(1 - trainer.model.ones.detach(), output)
            seen.append(output)

    def masks():
        seen.clear()
        trainer = td.Trainer(Masks(), task=task, optimizer="sgd", lr=1, compile=True, seed=1)
        trainer.fit(torch.zeros(2), steps=4, callbacks=[Collect()], progress=False)
        assert trainer.explain().startswith("whole step")
        return torch.cat(seen[1:])  # The first update is eager.

    seen = []
    outputs = masks()
    assert outputs.unique().tolist() == pytest.approx([0, 1 / 0.7])
    for mask in outputs > 0:
        assert_rate(mask, 0.7)
    for one, other in itertools.combinations(outputs > 0, 2):
        assert_independent(one, other)
    assert torch.equal(masks(), outputs)
