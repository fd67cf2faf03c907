"""A loss that does not split gets the large batch's gradient, or is refused."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import global_mean_pool

import treadle as td

X, Y = torch.randn(2, 12, 3, generator=torch.Generator().manual_seed(0)).double()


def contrastive(prediction, target):
    return F.cross_entropy(prediction @ target.T, torch.arange(len(target)))


def fit(model, loss=None, parts=3, epochs=2, data=(X, Y), **options):
    trainer = td.Trainer(model, loss, optimizer="sgd", lr=0.1, accumulate=parts, seed=0, **options)
    trainer.fit(data, epochs=epochs, batch_size=12 // parts, shuffle=False, progress=False)
    return trainer


def by_hand(model, loss_of, epochs=2):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(epochs):
        optimizer.zero_grad()
        loss_of(model, epoch).backward()
        optimizer.step()
    return model.state_dict()


class Towers(nn.Linear):
    """As CLIP, it returns a learnt temperature beside its embeddings."""

    def __init__(self):
        super().__init__(3, 3, dtype=torch.float64)
        self.scale = nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.largest = 0

    def forward(self, x):
        self.largest = max(self.largest, len(x))
        return {"embedding": super().forward(x), "scale": self.scale.exp()}


@pytest.mark.parametrize("parts", [2, 12])
def test_the_model_sees_only_small_batches_and_a_shared_output_trains(parts):
    def loss(output, target):
        return contrastive(output["embedding"] * output["scale"], target)

    model = Towers()
    wanted = by_hand(copy.deepcopy(model), lambda m, _: loss(m(X), Y))
    assert "joined outputs" in fit(model, loss, parts).explain()
    torch.testing.assert_close(model.state_dict(), wanted)
    assert model.largest == 12 // parts


def test_both_passes_make_the_same_draws_and_batch_norm_counts_one():
    layers = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5)
    model = nn.Sequential(*layers).double()
    twin = copy.deepcopy(model)

    class Reseed(td.Callback):
        def before_step(self, trainer):
            torch.manual_seed(trainer.state.step)

    def large_batch(model, epoch):
        torch.manual_seed(epoch)
        return contrastive(torch.cat([model(x) for x in X.split(4)]), Y)

    fit(model, contrastive, callbacks=[Reseed()])
    torch.testing.assert_close(model.state_dict(), by_hand(twin, large_batch))


@pytest.mark.parametrize("compile", [False, True])
def test_a_term_that_is_switched_on_later_is_exact_from_its_first_update(compile, quick_compiler):
    model, share = nn.Linear(3, 3).double(), td.Scalar(0.0)

    def loss(prediction, target):
        return F.mse_loss(prediction, target) + share.tensor * contrastive(prediction, target)

    class Switch(td.Callback):
        def before_epoch(self, trainer):
            share.value = float(trainer.state.epoch >= 4)

    def large_batch(model, epoch):
        return F.mse_loss(model(X), Y) + (epoch >= 4) * contrastive(model(X), Y)

    wanted = by_hand(copy.deepcopy(model), large_batch, 6)
    fit(model, loss, epochs=6, callbacks=[Switch()], compile=compile)
    torch.testing.assert_close(model.state_dict(), wanted)


def test_a_loss_that_splits_runs_the_model_once_on_each_batch():
    model = nn.Linear(3, 3).double()
    model.calls = 0
    model.register_forward_hook(lambda *_: setattr(model, "calls", model.calls + 1))
    trainer = fit(model, lambda p, y: (p - y).abs().pow(1.5).mean())
    assert "joined" not in trainer.explain()
    assert model.calls == 6


def test_the_loss_is_scaled_and_outputs_are_scored_as_for_any_other():
    model = nn.Linear(3, 3)
    wanted = contrastive(model(X.float()), Y.float())
    norm = torch.cat([g.flatten() for g in torch.autograd.grad(wanted, model.parameters())]).norm()
    error = F.l1_loss(model(X.float()), Y.float()).item()
    trainer = td.Trainer(model, contrastive, accumulate=3, precision="fp16", metrics=["mae"])
    history = trainer.fit((X, Y), steps=1, batch_size=4, train_metrics=True, progress=False)
    assert history.steps.loss[0] == pytest.approx(wanted.item(), rel=0.01)
    assert history.steps.grad_norm[0] == pytest.approx(norm.item(), rel=0.01)
    assert history.rows[-1]["train_mae"] == pytest.approx(error, rel=0.01)


def refused(pattern, *arguments, **options):
    model = arguments[0]
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(td.ModelError, match=f"{pattern}.*weight="):
        fit(*arguments, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("parts", [2, 12])
def test_a_task_that_does_not_split_is_refused_until_it_has_a_weight(parts):
    def task(model, batch):
        return contrastive(model(batch[0]), batch[1])

    model = nn.Linear(3, 3).double()
    refused("neither a mean nor a sum", model, task=task, parts=parts)
    trainer = fit(model, task=lambda m, b: td.Output(task(m, b), len(b[1])), parts=parts)
    assert trainer.state.step == 2


def test_outputs_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr("treadle.weighting.gradient_cache.JOINED_BYTES", 200)
    refused("take more than", nn.Linear(3, 3).double(), contrastive)


def test_outputs_of_other_widths_are_refused():
    model = nn.Linear(3, 3).double()
    batches = [(X[:6, None].repeat(1, n, 1), Y[:6, None].repeat(1, n, 1)) for n in (1, 2)]
    trainer = td.Trainer(model, lambda p, y: F.mse_loss(p, y).sqrt(), accumulate=2)
    with pytest.raises(td.ModelError, match=r"the shapes.*weight="):
        trainer.fit(batches, progress=False)


def test_a_loss_that_reads_an_activation_is_weighted_if_it_splits_and_else_refused():
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double(), {}
    model[0].register_forward_hook(lambda _, __, output: seen.update(hidden=output))

    def adding(loss):
        return lambda p, y: loss(p, y) + seen["hidden"].square().mean()

    with torch.no_grad():
        model(X)  # What this leaves in `seen` must not pass for a constant.
    refused("reads activations", model, adding(contrastive))
    wanted = by_hand(copy.deepcopy(model), lambda m, _: adding(F.l1_loss)(m(X), Y))
    fit(model, adding(F.l1_loss))
    torch.testing.assert_close(model.state_dict(), wanted)


def test_batches_of_graphs_are_taken_apart_for_the_trial():
    graphs = [Data(x=X[: 2 + at], y=Y[at : at + 1]) for at in range(7)]

    def task(model, batch):
        pooled = global_mean_pool(model(batch.x), batch.batch)
        return 0.1 * (pooled - batch.y).square().sum() + pooled.abs().sum()

    model = nn.Linear(3, 3).double()
    wanted = by_hand(copy.deepcopy(model), lambda m, _: task(m, Batch.from_data_list(graphs)))
    trainer = td.Trainer(model, task=task, optimizer="sgd", lr=0.1, accumulate=3)
    trainer.fit(DataLoader(graphs, 3), epochs=2, progress=False)
    torch.testing.assert_close(model.state_dict(), wanted)


def test_a_task_that_cannot_be_tried_is_asked_for_its_weight():
    def task(model, batch):
        return 2 * (model(batch[0].view(4, 3)) - batch[1]).square().sum()

    refused("could not be tried", nn.Linear(3, 3).double(), task=task)


class WithAuxiliary(nn.Linear):
    def __init__(self, auxiliary):
        super().__init__(3, 3, dtype=torch.float64)
        self.auxiliary = auxiliary

    def forward(self, x):
        scores = super().forward(x)
        return scores, self.auxiliary(scores.square())


def test_an_auxiliary_loss_that_the_model_returns_is_no_constant():
    def loss(output, target):
        return F.mse_loss(output[0], target) + 0.01 * output[1]

    refused("neither a mean nor a sum", WithAuxiliary(torch.sum), loss)
    model = WithAuxiliary(torch.mean)
    wanted = by_hand(copy.deepcopy(model), lambda m, _: loss(m(X), Y))
    torch.testing.assert_close(fit(model, loss).model.state_dict(), wanted)


def test_a_loss_that_pairs_samples_by_their_places_is_joined_only_if_batches_are_stacked():
    def loss(prediction, target):
        first, second = prediction.chunk(2)
        return contrastive(first, second)

    model = nn.Linear(3, 3).double()
    wanted = by_hand(copy.deepcopy(model), lambda m, _: loss(m(X), Y))
    torch.testing.assert_close(fit(model, loss).model.state_dict(), wanted)
    views = [(torch.cat([x, x + 0.1]), torch.cat([x, x])) for x in X.split(4)]
    with pytest.raises(td.ModelError, match=r"places in the batch.*weight="):
        td.Trainer(model, loss, accumulate=3).fit(views, progress=False)


@pytest.mark.parametrize("compile", [False, True])
def test_terms_whose_counts_part_are_refused_in_the_update_where_they_do(compile, quick_compiler):
    def task(model, batch):
        scores = model(batch[0])
        return F.cross_entropy(scores, batch[1]) + F.cross_entropy(-scores, batch[2])

    labels = torch.arange(12) % 3
    batches = [(X, labels, labels)] * 5 + [(X, labels.where(labels > 0, -100), labels)]
    trainer = td.Trainer(nn.Linear(3, 3).double(), task=task, accumulate=2, compile=compile)
    with pytest.raises(td.ModelError, match="weight="):
        trainer.fit(batches, progress=False)
    assert trainer.state.step == 2


def test_a_sum_over_a_count_that_comes_with_the_batch_is_a_mean():
    def task(model, batch):
        return (model(batch["x"]) - batch["y"]).square().sum() / batch["count"]

    pieces = zip(X.split([2, 10]), Y.split([2, 10]), strict=True)
    batches = [{"x": x, "y": y, "count": y.numel()} for x, y in pieces]
    model = nn.Linear(3, 3).double()
    wanted = by_hand(copy.deepcopy(model), lambda m, _: F.mse_loss(m(X), Y))
    trainer = td.Trainer(model, task=task, optimizer="sgd", lr=0.1, accumulate=2)
    trainer.fit(batches, epochs=2, progress=False)
    torch.testing.assert_close(model.state_dict(), wanted)


def test_a_loss_sees_the_model_as_its_forward_left_it_and_may_change_it():
    class Constrained(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.2, 0.2)
            return super().forward(x)

    def loss_for(model):
        def loss(prediction, target):
            model.centre.lerp_(prediction.detach().mean(0), 0.5)
            return contrastive(prediction - model.centre, target) + model.weight.square().sum()

        return loss

    model = Constrained(3, 3).double()
    model.register_buffer("centre", torch.zeros(3).double())
    wanted = by_hand(copy.deepcopy(model), lambda m, _: loss_for(m)(m(X), Y))
    fit(model, loss_for(model))
    torch.testing.assert_close(model.state_dict(), wanted)
