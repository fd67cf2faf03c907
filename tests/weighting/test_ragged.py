"""Counts that coincide in the first batches, as under a full mask, part in later ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td


def errors(z, y):
    return (z - y).square().sum(-1)


def mask_of(y):
    return (y[..., 0] != 0).to(y)


def masked(z, y):
    return errors(z, y) * mask_of(y)


def kl(z, y):
    return F.kl_div(z.log_softmax(-1), y.softmax(-1), reduction="batchmean")


def tokens(z, y):
    return F.cross_entropy(z.mT, y.argmax(-1).where(mask_of(y) > 0, -100))


ONE_NORMALIZER = {
    "over a mask's mean": lambda z, y: masked(z, y).mean() / mask_of(y).mean(),
    "with an epsilon": lambda z, y: masked(z, y).mean() / (mask_of(y).mean() + 1e-12),
    "over a number": lambda z, y: masked(z, y).mean() / mask_of(y).mean().item(),
    "a scaled mask": lambda z, y: (errors(z, y) * (mask_of(y) / mask_of(y).mean())).mean(),
    "times a reciprocal": lambda z, y: masked(z, y).sum() * (1 / mask_of(y).sum().item()),
    "times a ratio": lambda z, y: masked(z, y).mean() * (y[..., 0].numel() / mask_of(y).sum()),
    "times a power": lambda z, y: masked(z, y).sum() * mask_of(y).sum() ** -1,
    "plus a mask's mean": lambda z, y: masked(z, y).mean() + mask_of(y).mean(),
    "batchmean": kl,
    "batchmean of tokens": lambda z, y: kl(z.flatten(0, 1), y.flatten(0, 1)),
    "batchmean of a selection": lambda z, y: kl(z[mask_of(y) > 0], y[mask_of(y) > 0]),
    "distillation": lambda z, y: tokens(z, y) + 4 * kl(z[mask_of(y) > 0], y[mask_of(y) > 0]),
    "margins": lambda z, y: F.multi_margin_loss(z[mask_of(y) > 0], y[mask_of(y) > 0].argmax(-1)),
}
SEVERAL = {
    "times a mask's mean": lambda z, y: errors(z, y).mean() * mask_of(y).mean(),
    "tokens and batchmean": lambda z, y: tokens(z, y) + 0.5 * kl(z, y),
    "a mean and a masked one": lambda z, y: (
        masked(z, y).mean() / mask_of(y).mean() + z.cos().mean()
    ),
}
LOSSES = ONE_NORMALIZER | SEVERAL


def batches_with(full):
    """Return batches of several sizes, of which those after the first `full` have padding."""
    torch.manual_seed(0)
    batches = []
    for at, rows in enumerate([4, 3] * 7):
        lengths = torch.randint(1, 6, (rows, 1, 1)) if at >= full else 5
        y = torch.randn(rows, 5, 3).double() * (torch.arange(5)[:, None] < lengths)
        batches.append((torch.randn(rows, 5, 2).double(), y))
    return batches


def check(loss, way, batches, joined, **options):
    model = nn.Linear(2, 3).double()
    reference = copy.deepcopy(model)
    task = loss if way == "loss" else lambda model, batch: loss(model(batch[0]), batch[1])
    trainer = td.Trainer(model, optimizer="sgd", lr=0.1, accumulate=2, **{way: task}, **options)
    trainer.fit(batches, epochs=1, progress=False)
    optimizer = torch.optim.SGD(reference.parameters(), 0.1)
    for at in range(0, len(batches), 2):
        optimizer.zero_grad()
        joined([(reference(x), y) for x, y in batches[at : at + 2]]).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    return trainer


def concatenated(loss):
    return lambda pairs: loss(*map(torch.cat, zip(*pairs, strict=True)))


@pytest.mark.parametrize("full", [0, 8])
@pytest.mark.parametrize("way", ["loss", "task"])
@pytest.mark.parametrize("name", LOSSES)
def test_padding_that_begins_late_is_counted(name, way, full):
    arguments = LOSSES[name], way, batches_with(full), concatenated(LOSSES[name])
    if name in SEVERAL and way == "task":
        with pytest.raises(td.ModelError, match=r"neither a mean nor a sum.*weight="):
            check(*arguments)
    else:
        check(*arguments)


def of_widths(widths):
    torch.manual_seed(0)
    return [(torch.randn(4, w, 2).double(), torch.randn(4, w, 3).double()) for w in widths]


@pytest.mark.parametrize("way", ["loss", "task"])
@pytest.mark.parametrize("widths", [(2, 9, 4, 3), (*[3] * 8, 2, 9)])
def test_batchmean_goes_by_rows_whatever_their_width(way, widths):
    check(kl, way, of_widths(widths), lambda pairs: sum(kl(*pair) for pair in pairs) / 2)


@pytest.mark.parametrize("way", ["loss", "task"])
@pytest.mark.parametrize("widths", [(2, 9, 4, 3), (*[3] * 8, 2, 9)])
def test_batchmean_beside_a_mean_over_elements_is_refused_on_other_widths(way, widths):
    with pytest.raises(td.ModelError, match=r"neither a mean nor a sum.*weight="):
        check(lambda z, y: kl(z, y) + F.mse_loss(z, y), way, of_widths(widths), lambda _: 1 / 0)


@pytest.mark.parametrize("name", ["over a mask's mean", "times a power", "batchmean of tokens"])
def test_the_counts_compile_with_the_step(name, quick_compiler):
    loss = LOSSES[name]
    trainer = check(loss, "task", batches_with(8), concatenated(loss), compile=True)
    assert trainer.explain().startswith("whole step"), trainer.explain()
