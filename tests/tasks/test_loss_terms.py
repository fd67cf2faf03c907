"""Losses that are dicts of terms, and metrics that take another part of the output."""

import copy

import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Metric

import treadle as td

DATA = X, Y = toys.classes()


def means(prediction, target):
    return {"class": F.cross_entropy(prediction, target), "size": prediction.square().mean()}


def sums(prediction, target):
    return {"class": F.cross_entropy(prediction, target, reduction="sum"), "size": prediction.sum()}


def unlike(prediction, target):
    some = F.cross_entropy(prediction, target, ignore_index=0)
    return {"class": some, "size": prediction.std(0).mean()}


def with_total(prediction, target):
    terms = means(prediction, target)
    return terms | {"loss": terms["class"] + 0.1 * terms["size"]}


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = toys.mlp()

    def forward(self, x, y):
        return means(self.net(x), y)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("how", [means, sums, unlike, with_total, "model", "task"])
def test_terms_are_summed_and_logged_as_the_large_batchs(how, accumulate):
    model, terms = OwnLoss() if how == "model" else toys.mlp(), how if callable(how) else means
    twin = copy.deepcopy(getattr(model, "net", model))
    wanted = terms(twin(X), Y)
    total = wanted.pop("loss") if "loss" in wanted else sum(wanted.values())
    total.backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()

    options = {"loss": None if how == "model" else terms}
    if how == "task":
        options = {"task": lambda model, batch: means(model(batch[0]), batch[1])}
    trainer = toys.trainer(model, optimizer="sgd", lr=0.1, accumulate=accumulate, **options)
    history = toys.fit(trainer, DATA, DATA, batch_size=8 if accumulate > 1 else 22, shuffle=False)
    torch.testing.assert_close(toys.weights(model), toys.weights(twin), rtol=1e-5, atol=1e-6)
    row = history.rows[-1]
    assert row["train_loss"] == pytest.approx(total.item(), rel=1e-5)
    for name, term in wanted.items():
        column = name if how is with_total else f"loss/{name}"
        logged = row[f"train_{column}"], history.steps[column].item()
        assert logged == pytest.approx((term.item(), term.item()), rel=1e-5)
    if how is not with_total:
        assert row["valid_loss/class"] + row["valid_loss/size"] == pytest.approx(row["valid_loss"])


@pytest.mark.parametrize("terms", [means, sums, lambda p, _: {"spread": p.std(0).mean()}])
def test_an_accuracy_beside_the_total_is_a_mean_without_a_direction(terms):
    def loss(prediction, target):
        hits = (prediction.argmax(1) == target).float().mean()
        return {"loss": sum(terms(prediction, target).values()), "hits": hits}

    best = td.KeepBest("valid_hits", mode="max")
    trainer = toys.trainer(loss=loss, accumulate=3, metrics="accuracy", callbacks=best)
    row = toys.fit(trainer, DATA, DATA, batch_size=8, train_metrics=True).rows[-1]
    assert row["train_hits"] == pytest.approx(row["train_accuracy"])
    assert best.best == pytest.approx(row["valid_accuracy"])
    with pytest.raises(td.SettingError, match="valid_hits"):
        toys.fit(trainer, DATA, DATA, callbacks=td.EarlyStopping("valid_hits"))


def test_a_total_is_not_added_to_its_own_terms():
    def loss(prediction, target):
        terms = means(prediction, target)
        return terms | {"total_loss": sum(terms.values())}

    with pytest.raises(td.ModelError, match="Name the total 'loss'"):
        toys.fit(toys.trainer(loss=loss), DATA)


def test_terms_under_mixup_and_compiled(quick_compiler):
    def summed(prediction, target):
        return sum(means(prediction, target).values())

    trainers = [
        toys.trainer(loss=loss, callbacks=td.Mixup(), compile=compile)
        for loss, compile in ((summed, False), (means, False), (means, True))
    ]
    tables = [toys.fit(each, DATA, epochs=2, batch_size=11).steps for each in trainers]
    assert trainers[2].explain().startswith("whole step")
    for table in tables[1:]:
        torch.testing.assert_close(*(torch.tensor(t["loss"]).float() for t in (table, tables[0])))
        assert (table["loss/class"] + table["loss/size"]).tolist() == pytest.approx(table["loss"])


def test_a_dict_of_other_things_is_refused():
    trainer = toys.trainer(loss=lambda prediction, target: {"all": prediction})
    with pytest.raises(td.ModelError, match="each entry must be a scalar tensor"):
        toys.fit(trainer, DATA)


class Detector(nn.Module):
    """As torchvision's: losses in train mode, and a list of detections in eval mode."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 4)

    def forward(self, images, targets=None):
        boxes = self.head(torch.stack(list(images)))
        if not self.training:
            return [{"boxes": box[None], "scores": box[:1]} for box in boxes]
        wanted = torch.cat([target["boxes"] for target in targets])
        return {"box": F.l1_loss(boxes, wanted), "size": boxes.square().mean()}


class BoxErrors(Metric):
    def __init__(self):
        super().__init__()
        self.add_state("errors", [])

    def update(self, found, wanted):
        self.errors += [a["boxes"] - b["boxes"] for a, b in zip(found, wanted, strict=True)]

    def compute(self):
        return {"mean": torch.cat(self.errors).abs().mean(), "count": len(self.errors)}


@pytest.mark.parametrize(
    ("kind", "accumulate", "weight"),
    [(tuple, 1, None), (list, 2, None), (tuple, 2, lambda _, targets: len(targets))],
)
def test_a_detection_model_trains_and_validates_as_it_is(kind, accumulate, weight):
    samples = [(x, {"boxes": 2 * x[None]}) for x in X]
    loader = DataLoader(
        samples, 5, collate_fn=lambda rows: tuple(map(kind, zip(*rows, strict=True)))
    )
    trainer = toys.trainer(
        Detector(),
        td.Supervised(weight=weight),
        metrics={"boxes": BoxErrors()},
        accumulate=accumulate,
    )
    row = toys.fit(trainer, loader, loader).rows[-1]
    assert row["train_loss"] == pytest.approx(row["train_loss/box"] + row["train_loss/size"])
    wanted = F.l1_loss(trainer.model.head(X), 2 * X).item()
    found = {name: value for name, value in row.items() if name.startswith("valid_")}
    assert found == pytest.approx({"valid_boxes/mean": wanted, "valid_boxes/count": 22})


class TwoHeads(OwnLoss):
    def forward(self, x):
        return {"logits": self.net(x), "decoded": x[:, :3].argmax(1)}


@pytest.mark.parametrize(
    "options",
    [{"loss": F.cross_entropy}, {"loss": unlike, "output": "logits"},
     {"loss": lambda output, target: F.cross_entropy(output["logits"], target)}],
)  # fmt: skip
def test_metrics_take_another_part_than_the_loss(options):
    trainers = [
        toys.trainer(TwoHeads(), td.Supervised(**options, **more), accumulate=2, metrics="accuracy")
        for more in ({"metric_output": "decoded"}, {})
    ]
    rows = [toys.fit(t, DATA, DATA, batch_size=6, train_metrics=True).rows[-1] for t in trainers]
    assert rows[0]["valid_loss"] == pytest.approx(rows[1]["valid_loss"])
    assert rows[0]["train_accuracy"] == rows[0]["valid_accuracy"] == 1 > rows[1]["valid_accuracy"]
