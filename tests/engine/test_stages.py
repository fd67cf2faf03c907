from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import treadle as td

X = torch.arange(10.0)[:, None]


class Staged:
    def __init__(self, directions=None):
        self.metric_directions = directions or {"largest": "max"}

    def __call__(self, model, x):
        return model(x).square().mean()

    def start_evaluation(self, model):
        self.seen = []

    def validate(self, model, x):
        self.seen.append(x)
        return x.mean()

    def test(self, model, x):
        return -self.validate(model, x)

    def finish_evaluation(self, model, results):
        seen = torch.cat(self.seen)
        return {"largest": seen.max(), "count": len(seen), "twice": 2 * results["loss"]}


def test_each_stage_has_its_computation_and_final_metrics(tmp_path):
    class Logger(td.Callback):
        def on_log(self, trainer, name, value):
            logged[name] = value

    logged = {}
    for _ in range(2):  # A resumed script records its test once.
        callbacks = [Logger(), td.EarlyStopping("largest")]
        run = td.Run(tmp_path, resume=True)
        trainer = td.Trainer(nn.Linear(1, 1), task=Staged(), callbacks=callbacks, run=run)
        row = trainer.fit(X, X, epochs=2, batch_size=4, progress=False).rows[-1]
        tested = trainer.evaluate(X, stage="test")
    assert (row["valid_loss"], row["valid_largest"], row["valid_count"]) == (4.5, 9, 10)
    assert trainer.evaluate(X)["loss"] == 4.5
    assert tested == {"loss": -4.5, "largest": 9, "count": 10, "twice": -9}
    assert (logged["test_twice"], logged["valid_twice"]) == (-9, 9)
    assert [entry["results"] for entry in td.Run.open(tmp_path).description["tests"]] == [tested]


@pytest.mark.parametrize(
    ("directions", "message"),
    [({"fid": "min"}, r"declares the metrics \['fid'\]"), ({"count": "up"}, "direction 'up'")],
)
def test_wrong_declarations_are_refused(directions, message):
    with pytest.raises(td.TreadleError, match=message):
        td.Trainer(nn.Linear(1, 1), task=Staged(directions)).fit(X, X, progress=False)


CLASSES = torch.arange(9) % 3
WEIGHTS = torch.tensor([1.0, 2.0, 5.0])


@pytest.mark.parametrize(
    ("loss", "shape", "target"),
    [
        (F.mse_loss, (9, 3), torch.ones(9, 3)),
        (nn.L1Loss(reduction="sum"), (9, 3), torch.ones(9, 3)),
        (F.binary_cross_entropy_with_logits, (9, 1), CLASSES % 2),
        (F.cross_entropy, (9, 3), CLASSES),
        (F.cross_entropy, (9, 3), F.one_hot(CLASSES)),
        (nn.CrossEntropyLoss(WEIGHTS), (9, 3, 2), torch.stack([CLASSES, CLASSES.flip(0)], 1)),
        (partial(F.nll_loss, ignore_index=0), (9, 3, 2), torch.stack([CLASSES, CLASSES**0], 1)),
        (partial(F.kl_div, reduction="batchmean"), (9, 3), torch.full((9, 3), 1 / 3)),
        (F.multi_margin_loss, (9, 3), CLASSES),
    ],
)
def test_a_samples_loss_is_that_of_a_batch_of_its_own(loss, shape, target):
    trainer, x = td.Trainer(nn.PReLU(), loss), torch.randn(shape)
    alone = [trainer.evaluate((x[i : i + 1], target[i : i + 1]))["loss"] for i in range(9)]
    results = trainer.evaluate((x, target), batch_size=4, per_sample=True)
    assert results["losses"] == pytest.approx(alone, rel=1e-5)


def test_per_sample_losses_need_a_known_loss_and_a_known_order():
    trainer = td.Trainer(nn.PReLU(), lambda prediction, target: (prediction + target).mean())
    with pytest.raises(td.ModelError, match="Pass batch_size=1"):
        trainer.evaluate((X, X), per_sample=True)
    losses = trainer.evaluate((X, X), batch_size=1, per_sample=True)["losses"]
    assert losses.tolist() == list(range(0, 20, 2))
    with pytest.raises(td.DataError, match="which loss is whose"):
        trainer.evaluate(DataLoader(X, shuffle=True), per_sample=True)
