"""A small term with another normalizer is told from rounding, and ordinary losses are not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

pytestmark = pytest.mark.filterwarnings("ignore:The weights that train are bfloat16")

TOKENS = torch.randint(16, (12, 97), generator=torch.Generator().manual_seed(0))
LENGTHS = torch.tensor([11, 30, 97, 90, 85, 95, 20, 7, 60, 41, 9, 33])
DATA = TOKENS, (TOKENS % 3 + 1) * (torch.arange(97) < LENGTHS[:, None])
SETTINGS = {
    "float32": (torch.float32, 0.0, {}),
    "dropout": (torch.float32, 0.3, {}),
    "bfloat16": (torch.bfloat16, 0.0, {}),
    "autocast": (torch.float32, 0.3, {"precision": "bf16"}),
}


def each(scores, tags):
    return F.cross_entropy(scores.mT, tags, reduction="none")


def main(scores, tags):
    return F.cross_entropy(scores.mT, tags, ignore_index=0)


def masked(values, tags):
    mask = (tags > 0).to(values)
    return (values * mask).sum() / (mask.sum() + 1e-6)


def normalized_weights(scores, tags):
    mask = (tags > 0).to(scores)
    return (each(scores, tags) * (mask / mask.mean())).mean()


MIXED = {
    "a mean": lambda s, y: main(s, y) + 1e-6 * s.square().mean(),
    "a sum": lambda s, y: main(s, y) + 1e-9 * s.square().sum(),
    "a masked mean": lambda s, y: each(s, y).mean() + 1e-6 * masked(s[..., 0].square(), y),
    "stacked": lambda s, y: torch.stack([main(s, y), 1e-6 * F.l1_loss(s[..., 0], y.to(s))]).sum(),
    "a root": lambda s, y: each(s, y).mean() + 1e-6 * (s[..., 0] - y).square().sum().sqrt(),
}
ORDINARY = {
    "two masked terms": lambda s, y: main(s, y) + 1e-6 * masked(s.logsumexp(2).square(), y),
    "a masked mean": lambda s, y: masked(each(s, y), y),
    "normalized weights": normalized_weights,
    "by columns": lambda s, y: each(s, y).mean() + 1e-3 * s.square().mean(0).sum(),
    "a zero": lambda s, y: main(s, y) + 0 * s.mean(),
    "a shift that cancels": lambda s, y: main(s - s.mean(), y),
}


def tagger(dtype=torch.float32, dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Embedding(16, 8), nn.Linear(8, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 4)
    return nn.Sequential(*layers).to(dtype)


def step(model, accumulate, **options):
    trainer = td.Trainer(model, optimizer="sgd", lr=1.0, accumulate=accumulate, **options)
    trainer.fit(DATA, steps=1, batch_size=12 // accumulate, shuffle=False, progress=False)


def as_task(loss):
    def task(model, batch):
        return loss(model(batch[0]), batch[1]) + 1e-4 * model[1].weight.square().mean()

    return task


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", MIXED)
def test_a_task_with_a_small_term_of_another_normalizer_is_refused(name, setting):
    dtype, dropout, options = SETTINGS[setting]
    with pytest.raises(td.ModelError, match=r"neither a mean nor a sum.*weight="):
        step(tagger(dtype, dropout), 2, task=as_task(MIXED[name]), **options)


@pytest.mark.parametrize("name", MIXED)
def test_a_loss_with_such_a_term_gives_the_large_batch(name):
    model, reference = tagger(torch.float64), tagger(torch.float64)
    step(model, 2, loss=MIXED[name])
    MIXED[name](reference(DATA[0]), DATA[1]).backward()
    for found, start in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(found, start - start.grad, rtol=0, atol=1e-13)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_task_is_accepted(name, setting):
    dtype, dropout, options = SETTINGS[setting]
    model, task = tagger(dtype, dropout), as_task(ORDINARY[name])
    reference = copy.deepcopy(model)
    step(model, 2, task=task, **options)
    task(reference, DATA).backward()
    start = reference[-1].bias
    tolerance = 1e-5 if setting == "float32" else 0.03
    torch.testing.assert_close(model[-1].bias, start - start.grad, rtol=0, atol=tolerance)
