import jobs
import pytest
import torch
import torch.nn.functional as F
import toys
from jobs import on_ranks  # noqa: F401
from torch import nn
from torchmetrics.text import WordErrorRate

import treadle as td

DATA = toys.classes()


def margin(model, batch):
    best = model(batch[0]).topk(2).values
    return best[:, 0] - best[:, 1]


def spell(model, batch):
    """Call the model a number of times that depends on the batch, as generating text does."""
    x, y = batch
    steps = [model(x * step).argmax(1) for step in range(1, 2 + int(y.max()))]
    texts = [" ".join(str(int(s[row])) for s in steps[: 1 + y[row]]) for row in range(len(x))]
    return texts, [" ".join(str(int(label)) * (1 + label)) for label in y]


@pytest.mark.parametrize("batch_size", [1, 5, None])
def test_the_value_is_that_of_the_whole_set(batch_size):
    def both(model, batch):
        return {"margin": margin(model, batch), "one": [1] * len(batch[0])}

    metrics = [td.ModelMetric(margin), td.ModelMetric(both), td.ModelMetric(spell, WordErrorRate())]
    trainer = toys.trainer(metrics=["accuracy", *metrics])
    found = trainer.evaluate(DATA, batch_size=batch_size)
    wanted = margin(trainer.model, DATA).mean().item()
    assert (found["margin"], found["both/margin"]) == pytest.approx((wanted, wanted))
    assert found["both/one"] == 1
    rate = WordErrorRate()(*spell(trainer.model, DATA)).item()
    assert found["word_error_rate"] == pytest.approx(rate)


def test_it_sees_what_evaluation_sees_and_can_be_monitored():
    def own_loss(model, batch):
        assert not model.training
        assert not torch.is_grad_enabled()
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    best = td.KeepBest("own_loss")
    trainer = toys.trainer(
        toys.mlp(3, nn.Dropout()), lr=0.1, callbacks=[td.EMA(0.5), td.Standardize(), best],
        metrics=["accuracy", td.ModelMetric(own_loss, higher_is_better=False)],
    )  # fmt: skip
    data = 9 * DATA[0] + 5, DATA[1]
    table = toys.fit(trainer, data, data, epochs=3, batch_size=8, train_metrics=True).epochs
    assert table["valid_own_loss"].tolist() == pytest.approx(table["valid_loss"].tolist())
    assert best.best == table["valid_own_loss"].min()
    assert "train_accuracy" in table
    assert "train_own_loss" not in table


def test_its_draws_repeat_and_change_nothing_else():
    def draws(model, batch):
        return torch.rand(len(batch[0]))

    def noisy(model, batch):
        return F.cross_entropy(model(batch[0] + torch.randn(4)), batch[1])

    plain, more = (
        toys.fit(toys.trainer(task=noisy, metrics=each), DATA, DATA, epochs=2, batch_size=8).epochs
        for each in ((), td.ModelMetric(draws))
    )
    assert more["valid_draws"].nunique() == 1
    assert plain[["train_loss", "valid_loss"]].equals(more[["train_loss", "valid_loss"]])


def test_its_predictions_are_not_read_as_the_losses_are():
    def chance(model, batch):
        return model(batch[0]).sigmoid(), batch[1]

    trainer = toys.trainer(toys.mlp(1), F.binary_cross_entropy_with_logits)
    data = DATA[0], (DATA[1] > 0).float()
    with pytest.raises(td.SettingError, match="ModelMetric takes its own scores="):
        trainer.evaluate(data, metrics=td.ModelMetric(chance, "accuracy"))
    own = td.ModelMetric(chance, "accuracy", scores="probabilities")
    found = trainer.evaluate(data, metrics=["accuracy", {"own": own}])
    assert found["own"] == found["accuracy"]


def test_mistakes_name_their_remedy():
    with pytest.raises(td.SettingError, match=r"Pass td.ModelMetric\(margin\)"):
        toys.trainer(metrics=[margin])
    for function in (spell, lambda model, batch: margin(model, batch).mean()):
        with pytest.raises(td.ModelError, match="a number for each sample"):
            toys.trainer().evaluate(DATA, metrics=td.ModelMetric(function))
    with pytest.raises(td.ModelError, match=r"Return the tuple \(prediction, target\)"):
        toys.trainer().evaluate(DATA, metrics=td.ModelMetric(margin, "mae"))


def scored_on_two_sets(parallel, folder):
    metrics = [td.ModelMetric(margin), td.ModelMetric(spell, WordErrorRate()), "recall_per_class"]
    trainer = jobs.make(parallel, metrics=metrics)
    valid = {"a": jobs.rows(7, 2), "b": td.ValidationSet(jobs.rows(10, 3), batch_size=3)}
    matrix = trainer.evaluate(jobs.rows(), metrics="confusion_matrix")["confusion_matrix"]
    return jobs.fitted(trainer, jobs.rows(), valid, batch_size=6), matrix


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_many_ranks_give_the_value_of_one(on_ranks, kind):  # noqa: F811
    for found in on_ranks(scored_on_two_sets, 2, kind):
        jobs.assert_close(found, scored_on_two_sets(False, None), 1e-5)
