"""A loss of the user's own gives, in pieces, what it gives on the whole set."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import treadle as td

TOKENS = torch.randint(6, (7, 5), generator=torch.Generator().manual_seed(0))
# The first two samples are all padding, and the third has none.
TAGS = (TOKENS % 3 + 1) * (torch.arange(5) < torch.tensor([0, 0, 5, 1, 4, 2, 3])[:, None])
DATA = TOKENS, TAGS
CLASS_WEIGHTS = torch.tensor([1.0, 5, 0.5, 2], dtype=torch.float64)
PENALTY = torch.tensor([0.3, 0.4], dtype=torch.float64, requires_grad=True)


def tagger():
    torch.manual_seed(0)
    return nn.Embedding(6, 4).double()


def each(scores, tags):
    return F.cross_entropy(scores.mT, tags, reduction="none")


def padded(scores, tags, **options):
    return F.cross_entropy(scores.mT, tags, ignore_index=0, **options)


def in_place(scores, tags):
    loss = padded(scores, tags, reduction="sum")
    loss /= tags.count_nonzero()
    return loss


def two_masked_terms(scores, tags):
    mask = (tags > 0).to(scores)
    return padded(scores, tags) + 0.1 * (scores.logsumexp(2).square() * mask).sum() / mask.sum()


TRACEABLE = {
    "scaled": lambda s, y: 2 * padded(s, y),
    "penalised": lambda s, y: padded(s, y) + PENALTY.square().mean(),
    "class weights": lambda s, y: nn.functional.nll_loss(s.mT, y, CLASS_WEIGHTS, None, 0) / 2,
    "shifted": lambda s, y: padded(s[:, :-1], y[:, 1:]),
    "a product": lambda s, y: (each(s, y) * (y > 0)).sum() / (y > 0).sum(),
    "clamped": lambda s, y: torch.sum(each(s, y) * (y > 0)) / (y > 0).sum().clamp(min=1),
    "two means": lambda s, y: (each(s, y) * (y > 0)).mean() / (y > 0).double().mean(),
    "stacked": lambda s, y: torch.stack([padded(s, y), padded(2 * s, y)]).mean(),
    "a sum": lambda s, y: (each(s, y) * (y > 0)).sum() / 2,
    "in place": in_place,
    "shares": lambda s, y: (each(s, y) * ((y > 0).to(s) / (y > 0).sum())).sum(),
    "a reciprocal": lambda s, y: (each(s, y) * (y > 0)).sum() * (1 / (y > 0).to(s).sum()),
    "nanmean": lambda s, y: each(s, y).where(y > 0, torch.nan).nanmean(),
    "over a constant": lambda s, y: each(s, y).sum() / 64,
    "a squared norm": lambda s, y: (s[..., 0] - y).norm() ** 2,
    "two masked terms": two_masked_terms,
}
LOSSES = TRACEABLE | {
    "selected": lambda s, y: F.cross_entropy(s[y > 0], y[y > 0]),
    "selected elements": lambda s, y: F.l1_loss(s[..., 0][y > 0], y[y > 0].double()),
    "a number": lambda s, y: (each(s, y) * (y > 0)).sum() / max((y > 0).sum().item(), 1),
    "guarded": lambda s, y: each(s, y)[y > 0].mean() if y.any() else s.mean() * 0,
    "guarded weights": lambda s, y: padded(s, y, weight=CLASS_WEIGHTS) if y.any() else 0 * s.sum(),
    "by samples": lambda s, y: each(s, y).sum() / len(y),
    "by columns": lambda s, y: each(s, y).mean(0).mean(),
    "a loop": lambda s, y: sum(F.cross_entropy(*pair) for pair in zip(s, y, strict=True)) / len(y),
}


def as_task(loss):
    return lambda model, batch: loss(model(batch[0]), batch[1])


@pytest.mark.parametrize("way", ["loss", "task"])
@pytest.mark.parametrize("name", LOSSES)
def test_evaluation_scores_the_whole_set(name, way):
    model, loss = tagger(), LOSSES[name]
    for batch_size in (1, 2, 3):
        trainer = td.Trainer(model, **{way: loss if way == "loss" else as_task(loss)})
        found = trainer.evaluate(DATA, batch_size=batch_size)["loss"]
        assert found == pytest.approx(loss(model(TOKENS), TAGS).item(), rel=1e-7)


@given(st.sampled_from(list(LOSSES)), st.permutations(range(7)), st.integers(1, 4))
def test_accumulation_equals_the_large_batch(name, order, batch_size):
    assert_accumulates(LOSSES[name], order, batch_size, compile=False)


@pytest.mark.parametrize("name", ["class weights", "clamped", "in place", "two masked terms"])
def test_counting_compiles_with_the_step(name, quick_compiler):
    trainer = assert_accumulates(TRACEABLE[name], [0, 1, 2, 3, 4, 5], 2, compile=True)
    assert trainer.explain().startswith("whole step"), trainer.explain()


def assert_accumulates(loss, order, batch_size, compile):
    model, reference, data = tagger(), tagger(), (TOKENS[order], TAGS[order])
    trainer = td.Trainer(model, loss, optimizer="sgd", lr=0.3, accumulate=7, compile=compile)
    trainer.fit(data, epochs=3, batch_size=batch_size, shuffle=False, progress=False)
    for _ in range(3):
        (gradient,) = torch.autograd.grad(loss(reference(data[0]), data[1]), reference.weight)
        reference.weight.data -= 0.3 * gradient
    torch.testing.assert_close(model.weight, reference.weight)
    return trainer


def test_a_mean_over_elements_counts_each_of_batches_of_other_lengths():
    batches = [(torch.ones(2, 1 + 4 * at, 1), torch.full((2, 1 + 4 * at, 1), at)) for at in (1, 0)]
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    found = td.Trainer(model, lambda p, y: (p - y).square().mean()).evaluate(batches)
    assert found["loss"] == pytest.approx(2 / 12)


def test_a_mask_may_come_beside_the_target_and_the_function_may_be_compiled():
    def loss(prediction, target):
        values, mask = target
        return ((prediction[:, 0] - values).abs() * mask).sum() / (mask.sum() + 1e-9)

    x, model = torch.randn(9, 2), nn.Linear(2, 1)
    target = torch.randn(9), (torch.arange(9) > 4).float()
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    for function in (loss, compiled):
        found = td.Trainer(model, function).evaluate((x, target), batch_size=3)["loss"]
        assert found == pytest.approx(loss(model(x), target).item())


@pytest.mark.parametrize("number", [lambda count: count, torch.Tensor.item])
def test_batches_without_positives_train_a_loss_that_is_divided_by_them(number):
    def detection(scores, tags):
        return each(scores, tags).sum() / max(1, number((tags > 0).sum()))

    assert_accumulates(detection, list(range(7)), 2, compile=False)


@pytest.mark.parametrize(
    "loss",
    [
        lambda s, y: (s[..., 0] - y).square().mean().sqrt(),
        lambda s, y: (s[..., 0] - y).norm(),
        lambda s, y: 1 - (s[..., 0] * y).sum() / (s[..., 0].square() + y).sum(),
    ],
    ids=["a root of a mean", "a norm", "dice"],
)
def test_what_is_no_mean_or_sum_is_reported_by_its_batches(loss):
    model, (tokens, tags) = tagger(), (TOKENS[2:], TAGS[2:])
    pieces = zip(tokens.split(3), tags.split(3), strict=True)
    wanted = sum(loss(model(x), y).item() * len(y) for x, y in pieces) / 5
    found = td.Trainer(model, loss).evaluate((tokens, tags), batch_size=3)["loss"]
    assert found == pytest.approx(wanted)


def test_a_true_zero_counts_in_the_mean():
    data = torch.tensor([[5.0], [5.0], [0.0], [0.5]]), torch.ones(4, 1)
    trainer = td.Trainer(nn.PReLU(), lambda p, y: (1 - p * y).relu().mean())
    assert trainer.evaluate(data, batch_size=2)["loss"] == pytest.approx(1.5 / 4)


def test_trials_leave_a_counter_and_a_generator_as_a_plain_loop_does():
    def run(train):
        calls, rng, model = 0, np.random.default_rng(0), tagger()

        def task(model, batch):
            nonlocal calls
            calls += 1
            return each(model(batch[0]), batch[1]).sum() * calls * rng.random()

        train(model, task)
        return calls, model.weight

    def by_hand(model, task):
        for batch in zip(TOKENS.split(4), TAGS.split(4), strict=True):
            model.weight.data -= 0.1 * torch.autograd.grad(task(model, batch), model.weight)[0]

    def by_treadle(model, task):
        trainer = td.Trainer(model, task=task, optimizer="sgd", lr=0.1)
        trainer.fit(DATA, batch_size=4, shuffle=False, progress=False)

    torch.testing.assert_close(run(by_treadle), run(by_hand))


def test_a_task_that_reads_an_iterator_is_never_called_for_a_trial():
    others = iter(range(1, 9))

    def task(model, batch):
        return F.cross_entropy(model(batch[0]).mT * next(others), batch[1])

    td.Trainer(tagger(), task=task, accumulate=2).fit(DATA, batch_size=2, progress=False)
    assert next(others) == 4


def test_a_summed_task_with_noise_and_dropout_is_seen_to_be_a_sum():
    def task(model, x):
        return (model(x + 1e-3 * torch.randn_like(x)) - x).square().sum()

    x, model = torch.randn(64, 4), nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.01))
    found = [
        td.Trainer(copy.deepcopy(model), task=task, accumulate=parts)
        .fit(x, batch_size=64 // parts, progress=False)
        .steps.grad_norm[0]
        for parts in (1, 4)
    ]
    assert found[1] == pytest.approx(found[0], rel=0.1)


def test_a_compiled_resume_counts_as_before(tmp_path, quick_compiler):
    def train(epochs, folder):
        run = td.Run(tmp_path / folder, resume=True)
        trainer = td.Trainer(tagger(), two_masked_terms, accumulate=3, compile=True, run=run)
        trainer.fit((TOKENS[1:], TAGS[1:]), epochs=epochs, batch_size=2, progress=False)
        return trainer.model.weight

    train(2, "broken")
    assert train(3, "broken").equal(train(3, "whole"))


def test_the_count_that_is_given_holds():
    task = td.Supervised(LOSSES["a sum"], weight=lambda scores, tags: 3)
    output = task(tagger(), DATA)
    assert (output.weight, output.reduction) == (3, "mean")


def test_a_sum_that_is_declared_a_mean_goes_by_the_samples():
    model, (tokens, tags) = tagger(), (TOKENS[:6], TAGS[:6])
    task = td.Supervised(lambda s, y: each(s, y).sum() / 3, reduction="mean")
    found = td.Trainer(model, task).evaluate((tokens, tags), batch_size=3)["loss"]
    assert found == pytest.approx(each(model(tokens), tags).sum(1).mean().item())


def test_a_resume_with_another_loss_finds_its_rule_anew(tmp_path):
    def train(loss, epochs, **options):
        run = td.Run(tmp_path, resume=True, save_every=1, **options)
        trainer = td.Trainer(tagger(), loss, optimizer="sgd", lr=1e-12, run=run)
        return trainer.fit(DATA, epochs=epochs, batch_size=4, progress=False).rows[-1]["train_loss"]

    def mean(scores, tags):
        return each(scores, tags).mean()

    def total(scores, tags):
        return each(scores, tags).sum()

    train(mean, 1)
    assert train(total, 2, allow="loss") == pytest.approx(total(tagger()(TOKENS), TAGS).item())
