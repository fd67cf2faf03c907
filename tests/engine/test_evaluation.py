import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import Wrapped, callback, classes, fit, mlp, weights

import treadle as td

X, Y = classes()


@pytest.mark.parametrize("batch_size", [1, 3, 4, None])
def test_accuracy_is_that_of_the_whole_set(batch_size):
    scores, labels = torch.tensor([[1.0, 0.0]] * 10), torch.tensor([0] * 8 + [1] * 2)
    trainer = toys.trainer(Wrapped(lambda _, x: x), metrics=["accuracy"])
    assert trainer.evaluate((scores, labels), batch_size=batch_size)["accuracy"] == 0.8


def test_every_sample_is_scored_or_the_number_lost_is_given():
    def count(prediction, target):
        return len(target)

    trainer = toys.trainer(metrics=[count])
    assert trainer.evaluate(classes(170))["count"] == 170
    with pytest.warns(td.TreadleWarning, match="42"):
        trainer.evaluate(DataLoader(TensorDataset(*classes(170)), 64, drop_last=True))


def test_one_off_metrics_serve_one_call():
    trainer = toys.trainer(metrics=["accuracy"])
    scores = trainer.evaluate((X, Y), batch_size=5, metrics=["f1"])
    assert list(scores) == ["loss", "f1"]
    assert scores["f1"] == pytest.approx(f1_score(Y, trainer.predict(X).argmax(1), average="macro"))
    assert list(trainer.evaluate((X, Y))) == ["loss", "accuracy"]


@pytest.mark.parametrize("event", ["before_step", "after_step", "after_batch", "after_epoch"])
def test_a_callback_may_evaluate_and_predict_without_changing_the_fit(event):
    def look(trainer):
        if trainer.state.stage in ("train", "valid"):
            trainer.evaluate((X[:5], Y[:5]))
            trainer.predict(X)

    histories = []
    for callbacks in ([], [callback(**{event: look})]):
        trainer = toys.trainer(mlp(3, nn.Dropout(), nn.BatchNorm1d(8)), metrics=["accuracy"])
        fit(
            trainer, (X, Y), (X, Y), epochs=2, batch_size=8, callbacks=callbacks, train_metrics=True
        )
        histories.append(trainer.history.epochs.drop(columns="seconds"))
    assert histories[0].equals(histories[1])


def test_missing_values_are_named_when_they_spoil_the_loss():
    with pytest.warns(td.TreadleWarning, match="`data` holds NaN") as caught:
        scores = toys.trainer().evaluate((X * torch.nan, Y), batch_size=4)
    assert math.isnan(scores["loss"])
    assert len(caught) == 1


def test_a_class_out_of_range_is_named():
    with pytest.raises(td.DataError, match=r"holds 3.*from 0 to 2"):
        toys.trainer().evaluate((X, Y + 1))


def test_predict_says_that_a_tuple_is_all_inputs():
    trainer = toys.trainer()
    fit(trainer, (X, Y))
    with pytest.raises(td.ModelError, match="inputs alone, or ask for with_targets"):
        trainer.predict((X, Y + 7))


def test_predict_refuses_a_loader_that_shuffles():
    with pytest.raises(td.DataError, match="shuffle=False"):
        toys.trainer().predict(DataLoader(TensorDataset(X, Y), 4, shuffle=True))


def test_a_model_that_samples_predicts_anew_but_scores_alike():
    trainer = toys.trainer(Wrapped(lambda net, x: net(x + torch.randn_like(x))))
    assert not np.array_equal(trainer.predict(X), trainer.predict(X))
    assert trainer.evaluate((X, Y)) == trainer.evaluate((X, Y))


@pytest.mark.parametrize(
    ("valid", "message"),
    [
        ((X[:, :3], Y), r"first batch of `valid`, \(float32\[22, 3\]"),
        ([(X[:, :3], Y)], "first batch of `valid`"),
        (X, "no target"),
        ((X, Y[:5]), r"`valid\[1\]` has 5"),
        ((X, Y + 1), "holds 3"),
        ((batch for batch in [(X, Y)]), "`valid`.*only once"),
    ],
)
def test_validation_that_cannot_work_is_refused_before_training(valid, message):
    trainer = toys.trainer()
    with pytest.raises(td.TreadleError, match=message):
        fit(trainer, (X, Y), valid, epochs=2)
    assert torch.equal(weights(trainer.model), weights(mlp()))


def test_metrics_that_cannot_read_the_output_are_refused_before_training():
    trainer = toys.trainer(metrics=["mae"])
    with pytest.raises(td.DataError, match=r"\(22, 3\)"):
        fit(trainer, (X, Y), (X, Y))
    assert trainer.state.step == 0


def test_validation_may_differ_from_training_in_ways_that_work():
    def task(model, batch):
        scores = model(batch[0].mean(1))
        loss = F.cross_entropy(scores, batch[1])
        return loss if model.training else td.Output(loss, prediction=scores, target=batch[1])

    for length in (2, 5):
        trainer = toys.trainer(task=task, metrics=["accuracy"])
        history = fit(trainer, (torch.randn(22, 2, 4), Y), (torch.randn(22, length, 4), Y))
        assert "valid_accuracy" in history.rows[0]


@pytest.mark.parametrize("valid_every", [None, 2])
def test_loaders_that_share_a_generator_train_as_without_validation(valid_every):
    def train(validate):
        shared, trainer = torch.Generator().manual_seed(0), toys.trainer()
        data, valid = (
            DataLoader(TensorDataset(X, Y), 8, shuffle, generator=shared)
            for shuffle in (True, False)
        )
        fit(trainer, data, valid if validate else None, epochs=4, valid_every=valid_every)
        return weights(trainer.model)

    assert torch.equal(train(validate=True), train(validate=False))


def test_one_reader_may_serve_training_and_validation():
    class Reader:
        def __len__(self):
            return 3

        def __iter__(self):
            self.left = toys.batches((X, Y), 8)
            while self.left:
                yield self.left.pop()

    reader = Reader()
    history = fit(toys.trainer(optimizer="sgd", lr=1e-12), reader, reader)
    assert history.rows[0]["train_loss"] == pytest.approx(history.rows[0]["valid_loss"])


def test_targets_are_not_given_for_only_some_batches():
    with pytest.raises(td.DataError, match="has no target"):
        toys.trainer().predict([(X, Y), (X,)], with_targets=True)


def test_metrics_score_each_batch_of_a_model_that_fills_one_buffer():
    (x, y), buffer = toys.classes(60), torch.zeros(6, 3)
    model = toys.Wrapped(lambda _, x: buffer.copy_(x[:, :3]))
    assert toys.trainer(model, metrics=["accuracy"]).evaluate((x, y), batch_size=6)["accuracy"] == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_torchscript_model_is_scored():
    (x, y), model = toys.classes(), torch.jit.script(toys.mlp())
    loss = toys.trainer(model).evaluate((x, y))["loss"]
    assert loss == pytest.approx(F.cross_entropy(model(x), y).item())
