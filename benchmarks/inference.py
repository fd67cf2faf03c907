"""`evaluate` and `predict`, beside a hand-written loop and Lightning."""

import copy
import statistics
import warnings
from functools import partial

import pandas as pd
import torch
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import treadle as td
from benchmarks.contenders import quiet_lightning
from benchmarks.everyday import EVERYDAY
from benchmarks.race import alternate, heading, row, speed
from benchmarks.workloads import BATCH_SIZE, THREE, WORKLOADS, batch_count

LEAST_BATCHES = 32


def in_order(data):
    if not isinstance(data, tuple):
        return data
    return zip(*(column.split(BATCH_SIZE) for column in data), strict=True)


@torch.inference_mode()
def evaluate_by_hand(model, loss, data):
    total, count = 0, 0
    for x, y in in_order(data):
        total, count = total + loss(model(x), y).item() * len(x), count + len(x)
    return total / count


@torch.inference_mode()
def accuracy_by_hand(model, loss, data):
    total = hits = count = 0
    for x, y in in_order(data):
        scores = model(x)
        total += loss(scores, y).item() * len(x)
        hits, count = hits + (scores.argmax(1) == y).sum().item(), count + len(x)
    return {"loss": total / count, "accuracy": hits / count}


@torch.inference_mode()
def predict_by_hand(model, data):
    return torch.cat([model(x) for x, *_ in in_order(data)]).numpy()


def lightning_verbs(model, loss, data):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def validation_step(self, batch):
            self.log("loss", loss(self.model(batch[0]), batch[1]))

        def predict_step(self, batch):
            return self.model(batch[0])

    trainer, module = quiet_lightning(), Module()
    loader = DataLoader(TensorDataset(*data), BATCH_SIZE)
    return {
        "evaluate": partial(trainer.validate, module, loader, verbose=False),
        "predict": lambda: torch.cat(trainer.predict(module, loader)).numpy(),
    }


class Stream:
    """Batches with no length."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return in_order(self.data)


def compare(title, by_hand, ours, rounds, peer=None):
    """Print the speed of each of `ours` against `by_hand`, having checked that they agree."""
    for function in ours:
        torch.testing.assert_close(function(), by_hand(), rtol=1e-4, atol=1e-4)
    baseline, *others = alternate([by_hand, *ours, *filter(None, [peer])], rounds)
    lightning = others.pop() if peer else None
    speeds = [speed(baseline, seconds)[1] for seconds in others]
    row(title, f"{statistics.median(baseline) * 1e3:,.2f}", *speeds)
    if lightning:
        leads = [speed(lightning, seconds)[1] for seconds in others]
        row(f"{title}, against Lightning", f"{statistics.median(lightning) * 1e3:,.2f}", *leads)


class Contest:
    """One workload, in a trainer with default settings and in one with `compile=True`."""

    def __init__(self, workload, compiled):
        torch.manual_seed(0)
        self.model, self.loss, data = workload.model().eval(), workload.loss, workload.data()
        copies = -(-LEAST_BATCHES // batch_count(data))
        self.batched = isinstance(data, list)
        self.data = data * copies if self.batched else tuple(torch.cat([c] * copies) for c in data)
        self.trainers = [
            td.Trainer(copy.deepcopy(self.model), self.loss, device="cpu", compile=setting)
            for setting in ("auto", True)[: 1 + compiled]
        ]

    def calls(self, verb, data, batched=False):
        """Return `verb(trainer, data)` as each column of the table runs it."""
        size = {} if batched or self.batched else {"batch_size": BATCH_SIZE}
        sized = [partial(verb, trainer, data, **size) for trainer in self.trainers]
        return [partial(verb, self.trainers[0], data), *sized]


def loss_of(trainer, data, **options):
    return trainer.evaluate(data, **options)["loss"]


def both_verbs(name, contest, rounds):
    model, loss, data = contest.model, contest.loss, contest.data
    peers = lightning_verbs(copy.deepcopy(model), loss, data) if name == "mlp" else {}
    inputs = data if contest.batched else data[:1]
    for verb, by_hand, ours in (
        ("evaluate", partial(evaluate_by_hand, model, loss, data), contest.calls(loss_of, data)),
        (
            "predict",
            partial(predict_by_hand, model, inputs),
            contest.calls(td.Trainer.predict, inputs),
        ),
    ):
        compare(f"{name}: {verb}", by_hand, ours, rounds, peers.get(verb))


def every_form(contest, rounds, many):
    model, loss, data = contest.model, contest.loss, contest.data
    x, y = data
    frame, dataset, rows = pd.DataFrame(x.numpy()), StackDataset(x, y), torch.randn(many, 32)
    loader = DataLoader(dataset, BATCH_SIZE)
    for title, given, plain in (
        (f"{many:,} rows", rows, lambda: (rows,)),
        ("an array", x.numpy(), lambda: (torch.from_numpy(x.numpy()),)),
        ("a DataFrame", frame, lambda: (torch.tensor(frame.to_numpy()),)),
        ("a Dataset", dataset, lambda: loader),
        ("a DataLoader", loader, lambda: loader),
        ("a stream", Stream(data), lambda: Stream(data)),
    ):
        ours = contest.calls(td.Trainer.predict, given, isinstance(given, DataLoader | Stream))
        compare(
            f"mlp: predict {title}", lambda get=plain: predict_by_hand(model, get()), ours, rounds
        )
    ours = contest.calls(partial(td.Trainer.evaluate, metrics=["accuracy"]), data)
    compare(
        "mlp: evaluate with accuracy", partial(accuracy_by_hand, model, loss, data), ours, rounds
    )


def one_row(name, contest, rounds):
    one = (contest.data[0][0] if contest.batched else contest.data[0])[:1]
    by_hand = torch.inference_mode()(lambda: contest.model(one).numpy())
    times = alternate([by_hand, partial(contest.trainers[0].predict, one)], rounds)
    theirs, ours = (statistics.median(seconds) * 1e6 for seconds in times)
    row(name, f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours - theirs:,.0f}")


def main(rounds=5, many=1_000_000, compiled=True, names=(*THREE, *EVERYDAY)):
    contests = {name: Contest((WORKLOADS | EVERYDAY)[name], compiled) for name in names}
    sized = f"batch_size={BATCH_SIZE}"
    columns = ["default settings", sized, f"{sized}, compile=True"][: 2 + compiled]
    title = f"inference, against a loop in batches of {BATCH_SIZE} (target 1x; Lightning 5x)"
    heading(title, "its time, ms", *columns)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        for name, contest in contests.items():
            both_verbs(name, contest, rounds)
    if "mlp" in contests:
        every_form(contests["mlp"], rounds, many)
    heading("inference on one row", "the model, µs", "predict, µs", "more, µs")
    for name, contest in contests.items():
        one_row(name, contest, rounds)
