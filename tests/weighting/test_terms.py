"""A small term with another normalizer is told from rounding, and ordinary losses are not."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from jobs import on_ranks  # noqa: F401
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


def logged(z):
    return {"positive": (z > 0).sum() / z.numel(), "size": z.abs().mean()}


def by_widths(loss, widths, logs=lambda z: {}):
    """Train on pairs of batches, and check each update against the loss of their joined outputs."""
    torch.manual_seed(0)
    model, batches = nn.Linear(3, 1), [{"x": torch.randn(4, width, 3)} for width in widths]
    reference = copy.deepcopy(model)

    def task(model, batch):
        z = model(batch["x"])
        return td.Output(loss([z]), logs=logs(z))

    trainer = td.Trainer(model, task=task, optimizer="sgd", lr=0.1, accumulate=2)
    trainer.fit(batches, epochs=1, progress=False)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for at in range(0, len(batches), 2):
        optimizer.zero_grad()
        loss([reference(batch["x"]) for batch in batches[at : at + 2]]).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def flat(outputs):
    return torch.cat([z.flatten() for z in outputs]).square()


def rows(outputs):
    return torch.cat([z.abs().mean(1) for z in outputs])


def by_mask(values):
    return values.sum() / torch.ones_like(values).sum()


TWO_NORMALIZERS = {
    "means": lambda zs: flat(zs).mean() + 0.1 * rows(zs).mean(),
    "a divisor": lambda zs: flat(zs).mean() + rows(zs).sum() / len(rows(zs)),
    "a mask and a divisor": lambda zs: by_mask(flat(zs)) + rows(zs).sum() / len(rows(zs)),
}
ONE_NORMALIZER = {
    "elements": lambda zs: flat(zs).mean() + flat(zs).cos().mean(),
    "an inner mean": lambda zs: rows(zs).mean(),
    "two inner means": lambda zs: rows(zs).mean() + rows(zs).square().mean(),
    "a zero": lambda zs: 0 * flat(zs).mean() + rows(zs).mean(),
}


@pytest.mark.parametrize("widths", [(2, 9), (2, 2, 2, 2, 5, 5, 5, 5, 2, 9)])
@pytest.mark.parametrize("name", TWO_NORMALIZERS)
def test_normalizers_in_proportion_only_within_each_batch_are_refused(name, widths):
    with pytest.raises(td.ModelError, match=r"neither a mean nor a sum.*weight="):
        by_widths(TWO_NORMALIZERS[name], widths)


@pytest.mark.parametrize("name", TWO_NORMALIZERS)
def test_normalizers_in_proportion_within_each_update_are_accepted(name):
    by_widths(TWO_NORMALIZERS[name], (2, 2, 9, 9, 5, 5))


@pytest.mark.parametrize("name", ONE_NORMALIZER)
def test_counts_that_normalize_no_term_may_vary(name):
    by_widths(ONE_NORMALIZER[name], (2, 9, 5, 3, 4, 7), logged)


@pytest.mark.parametrize("name", ["means", "two inner means"])
def test_the_same_holds_for_a_loss_whose_outputs_cannot_be_joined(name):
    loss = (TWO_NORMALIZERS | ONE_NORMALIZER)[name]
    batches = [(torch.randn(4, width, 3), torch.randn(4, width, 1)) for width in (2, 9)]
    trainer = td.Trainer(nn.Linear(3, 1), lambda z, y: loss([z - y]), accumulate=2)
    refused = pytest.raises(td.ModelError, match=r"cannot be joined.*weight=")
    with refused if name in TWO_NORMALIZERS else nullcontext():
        trainer.fit(batches, epochs=1, progress=False)


def each_rank_has_its_width(parallel, folder):
    def fit(loss):
        batches = [{"x": torch.randn(4, 2 + 7 * torch.distributed.get_rank(), 3)}]
        trainer = td.Trainer(
            nn.Linear(3, 1), task=lambda m, b: loss([m(b["x"])]), parallel=parallel
        )
        trainer.fit(td.Sharded(batches), epochs=1, progress=False)

    fit(ONE_NORMALIZER["two inner means"])
    with pytest.raises(td.ModelError, match=r"neither a mean nor a sum.*weight="):
        fit(TWO_NORMALIZERS["means"])


def test_all_ranks_refuse_normalizers_that_differ_between_them(on_ranks):  # noqa: F811
    on_ranks(each_rank_has_its_width, 2, "ddp")
