"""`evaluate` and `predict`, with default settings, beside a hand-written loop and Lightning."""

import copy
import statistics
import warnings
from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

import treadle as td
from benchmarks.contenders import quiet_lightning
from benchmarks.race import alternate, heading, row, speed
from benchmarks.untuned import UNTUNED
from benchmarks.workloads import BATCH_SIZE, THREE, WORKLOADS


def in_order(data):
    if isinstance(data, list):
        return data
    return zip(*(column.split(BATCH_SIZE) for column in data), strict=True)


@torch.inference_mode()
def evaluate_by_hand(model, loss, data):
    total, count = 0, 0
    for x, y in in_order(data):
        total, count = total + loss(model(x), y).item() * len(x), count + len(x)
    return total / count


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


def compare(name, workload, rounds, many):
    torch.manual_seed(0)
    model, loss, data = workload.model().eval(), workload.loss, workload.data()
    trainer = td.Trainer(copy.deepcopy(model), loss, device="cpu")
    batched = isinstance(data, list)
    size = {} if batched else {"batch_size": BATCH_SIZE}
    one = (data[0][0] if batched else data[0])[:1]

    def predictions(inputs):
        return partial(predict_by_hand, model, inputs), partial(trainer.predict, inputs, **size)

    cases = {
        "evaluate": (
            partial(evaluate_by_hand, model, loss, data),
            lambda: trainer.evaluate(data, **size)["loss"],
        ),
        "predict": predictions(data if batched else data[:1]),
        "predict one row": (
            torch.inference_mode()(lambda: model(one).numpy()),
            partial(trainer.predict, one),
        ),
    }
    peers = {}
    if name == "mlp":
        cases[f"predict {many:,} rows"] = predictions((torch.randn(many, 32),))
        peers = lightning_verbs(copy.deepcopy(model), loss, data)
    for case, (by_hand, ours) in cases.items():
        torch.testing.assert_close(ours(), by_hand(), rtol=1e-4, atol=1e-4)
        functions = [by_hand, ours] + ([peers[case]] if case in peers else [])
        baseline, seconds, *peer = alternate(functions, rounds)
        times = (f"{statistics.median(side) * 1e3:,.3f}" for side in (baseline, seconds))
        lead = speed(peer[0], seconds)[1] if peer else ""
        row(f"{name}: {case}", *times, speed(baseline, seconds)[1], lead)


def main(rounds=5, many=1_000_000):
    targets = "against the loop (target 1x)", "against Lightning (target 5x)"
    heading(f"inference, in batches of {BATCH_SIZE}", "by hand, ms", "treadle, ms", *targets)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        for name, workload in ({name: WORKLOADS[name] for name in THREE} | UNTUNED).items():
            compare(name, workload, rounds, many)
