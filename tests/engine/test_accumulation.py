import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_close, assert_tier, batches, problem, trainer_for
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import treadle as td

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


def check(model, pieces, accumulate, loss, by_hand=None, compiled=False, clip=None):
    """Compare accumulation with plain steps on the joined batches of each window."""
    twin = copy.deepcopy(model)
    trainer = trainer_for(
        model, loss, optimizer="sgd", accumulate=accumulate, compile=compiled, clip=clip
    )
    history = trainer.fit(pieces, progress=False)
    assert_tier(trainer, compiled)
    optimizer, losses = torch.optim.SGD(twin.parameters(), 0.05), []
    for start in range(0, len(pieces), accumulate):
        x, y = map(torch.cat, zip(*pieces[start : start + accumulate], strict=True))
        if (y != -100).any():
            optimizer.zero_grad()
            value = (by_hand or loss)(twin(x), y)
            value.backward()
            if clip is not None:
                nn.utils.clip_grad_norm_(twin.parameters(), clip)
            optimizer.step()
            losses.append(value.item())
    assert_close(model, twin)
    assert history.step_columns()["loss"] == pytest.approx(losses)
    return history


def masked(mask):
    labels = torch.randint(3, (len(mask),)).where(torch.tensor(mask), -100)
    return torch.randn(len(mask), 2).double(), labels


@pytest.mark.parametrize("compiled", [False, True])
def test_a_short_last_window_is_an_update_of_its_own(compiled, quick_compiler):
    model, _, data = problem(20)
    assert check(model, batches(data), 4, F.mse_loss, compiled=compiled).step_count == 2


def test_batches_weigh_as_many_targets_as_count_in_the_compiled_step(either_compiler):
    counts = [3, 30, 0, 5, 30, 3, 0, 0, 7, 0, 1]
    pieces = [masked([index < count for index in range(32)]) for count in counts]
    check(nn.Linear(2, 3).double(), pieces, 2, F.cross_entropy, compiled=True, clip=0.5)


@given(
    masks=st.lists(st.lists(st.booleans(), min_size=1, max_size=9), min_size=1, max_size=7),
    accumulate=st.integers(1, 5),
    weight=st.sampled_from([None, CLASS_WEIGHTS]),
    reduction=st.sampled_from(["mean", "sum"]),
    clip=st.sampled_from([None, 0.3]),
)
def test_accumulation_equals_the_large_batch(masks, accumulate, weight, reduction, clip):
    torch.manual_seed(0)
    pieces = [masked(mask) for mask in [*masks, [True]]]
    loss = partial(F.cross_entropy, weight=weight, reduction=reduction)
    check(nn.Linear(2, 3).double(), pieces, accumulate, loss, clip=clip)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loss_of_ones_own_is_weighed_as_it_says(compiled, quick_compiler):
    def loss(prediction, target):
        counts = target != -100
        return ((prediction[:, 0] - target).square() * counts).sum() / counts.sum()

    pieces = [masked([index < count for index in range(6)]) for count in (1, 6, 0, 2, 5, 1)]
    task = td.Supervised(loss, weight=lambda _, target: (target != -100).sum())
    check(nn.Linear(2, 1).double(), pieces, 2, task, loss, compiled)


def test_a_non_finite_batch_drops_its_whole_window():
    model, twin, (x, y) = problem(norm=True)
    x[5] = torch.nan
    with pytest.raises(td.NonFiniteError):
        trainer_for(model, accumulate=3).fit(batches((x, y)), progress=False)
    assert_close(model, twin, 0)


class Carrying(nn.Module):
    """Each batch but the first needs the hidden state that the one before it left."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 1, dtype=torch.float64)

    def forward(self, x, first):
        hidden = self.cell(x, None if first else self.hidden)
        self.hidden = hidden.detach()
        return hidden


def squared(prediction, target):
    return (prediction - target).square().mean()


@pytest.mark.parametrize("form", ["task", "loss"])
def test_a_micro_batch_may_need_the_state_that_the_last_one_left(form):
    model, twin = Carrying(), Carrying()
    twin.load_state_dict(model.state_dict())
    chunks = [
        ({"x": x, "first": at == 0}, x.sum(1, keepdim=True))
        for at, x in enumerate(torch.randn(6, 4, 3).double())
    ]

    def task(model, batch):
        return squared(model(**batch[0]), batch[1])

    scoring = {"task": task} if form == "task" else {"loss": squared}
    trainer = td.Trainer(model, **scoring, optimizer="sgd", lr=0.1, accumulate=3)
    trainer.fit(chunks, epochs=2, progress=False)

    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for window in [chunks[:3], chunks[3:]] * 2:
        optimizer.zero_grad()
        for chunk in window:
            (task(twin, chunk) / 3).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
