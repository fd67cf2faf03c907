"""Draw a combination of features, and train it with treadle and with a plain torch loop."""

import copy
import itertools
import math
import random
import shutil
import signal
import warnings
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest import mock

import jobs
import numpy as np
import pandas as pd
import runs_by_trainer as runs
import torch
import torch.distributed as dist
import torch.nn.functional as F
import toys
from torch import nn, optim
from torch.utils.data import DataLoader, IterableDataset

import treadle as td
from treadle.compile import queued

CLASS_WEIGHTS = torch.tensor([0.5, 1.0, 3.0])
LEAST_ROWS = 3  # In a batch: BatchNorm on fewer amplifies rounding.


class Samples(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


# We batch the first kind, and shuffle it if asked to; the second comes in batches.
ROWS = {
    "tensors": lambda x, y: (x, y),
    "arrays": lambda x, y: (x.numpy(), y.numpy()),
    "frames": lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
    "two inputs": lambda x, y: ((x[:, :1], x[:, 1:]), y),
    "dict": lambda x, y: {"x": x, "labels": y},
    "dataset": lambda x, y: td.Batches(list(zip(x, y, strict=True))),
    "iterable dataset": Samples,
}
BATCHES = {
    "loader": lambda data, size, shuffle: DataLoader(list(zip(*data, strict=True)), size, shuffle),
    "list": lambda data, size, _: toys.batches(data, size),
    "stream": lambda data, size, _: toys.Stream(toys.batches(data, size)),
}
OPTIMIZERS = {
    "sgd": (optim.SGD, {}),
    "nesterov": (optim.SGD, {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    "adam": (optim.Adam, {"amsgrad": True, "weight_decay": 0.1}),
    "adamw": (optim.AdamW, {}),
    "nadam": (optim.NAdam, {}),
    "radam": (optim.RAdam, {}),
    "rmsprop": (optim.RMSprop, {"alpha": 0.7, "momentum": 0.5}),
    "adagrad": (optim.Adagrad, {"lr_decay": 0.1}),
    "adadelta": (optim.Adadelta, {}),
    "adamax": (optim.Adamax, {}),
    "asgd": (optim.ASGD, {}),
    "lbfgs": (optim.LBFGS, {"max_iter": 2}),
}


def cosine(t, total):
    return t / 2 if t < 2 else 0.1 + 0.9 * (1 + math.cos(math.pi * (t - 2) / (total - 2))) / 2


# Each with its multiple of the peak, by step and length.
SCHEDULES = {
    "none": (lambda: None, lambda t, total: 1),
    "one cycle": (td.OneCycle, None),
    "cosine": (lambda: td.Cosine(warmup=2, floor=0.1), cosine),
    "steps": (lambda: td.StepDecay(at=[2], factor=0.5), lambda t, total: 0.5 if t >= 2 else 1),
    "function": (lambda: lambda progress: 1 - progress / 2, lambda t, total: 1 - t / total / 2),
    "torch": (
        lambda: td.TorchSchedule(partial(optim.lr_scheduler.ExponentialLR, gamma=0.9), "step"),
        lambda t, total: 0.9**t,
    ),
}


def draw(seed, tier="eager", processes=1):
    """Give one combination that treadle must serve."""
    rng = random.Random(seed)
    pick = lambda *options: rng.choice(options)  # noqa: E731
    d = SimpleNamespace(seed=seed, tier=tier, processes=processes)
    d.parallel = pick("ddp", "fsdp") if processes > 1 else None
    d.form, d.size = pick(*ROWS, *BATCHES), rng.randint(4, 7)
    leftovers = [0, *range(LEAST_ROWS, d.size)] + [1] * (d.form in list(ROWS)[:-1])
    d.rows = d.size * rng.randint(3, 6) + pick(*leftovers)
    d.shuffle, d.accumulate = pick(False, True), pick(1, 1, 2, 3)
    d.loss = pick("classes", "weights and gaps", "sum", "squares")
    d.optimizer, d.lr_scale = pick(*OPTIMIZERS), pick(1, 0.3)
    d.schedule, d.clip = pick(*SCHEDULES), pick(None, "norm", "value")
    d.precision = pick(*["fp64"] * 4, "fp32", "bf16", "fp16")
    d.average, d.start = pick(None, "ema", "sma"), pick(0, 2)
    d.lookahead, d.batch_norm = pick(False, False, True), pick(False, True)
    d.freezing = pick(None, None, "throughout", "first fit")
    d.spoilt = pick(None, None, rng.randrange(d.rows))
    d.noise = pick(*[None] * 6, "dropout", "own generator" if tier == "eager" else "dropout")
    d.length = pick({"epochs": rng.randint(2, 3)}, {"steps": rng.randint(5, 12)})
    d.valid_every, d.save_every = pick(None, None, 3), pick(1, 2, 3, "1 epoch")
    d.ending = pick("kill", "break", *["error", "signal"] * (processes == 1))
    d.place, d.queued = rng.random(), processes == 1 and pick(False, True)
    if d.form in ("stream", "iterable dataset") and d.schedule not in ("none", "steps", "torch"):
        d.length = {"steps": 7}
    if d.rows // d.size <= d.accumulate:  # It could spoil every update.
        d.spoilt = None
    if d.optimizer == "lbfgs":  # Its curvature amplifies rounding, and it has one group.
        d.precision, d.lr_scale, d.parallel = "fp64", 1, d.parallel and "ddp"
    return d


class Network(nn.Module):
    def __init__(self, d):
        super().__init__()
        torch.manual_seed(d.seed)
        norm = [nn.BatchNorm1d(6)] if d.batch_norm else []
        self.body = nn.Sequential(nn.Linear(4, 6, bias=not norm), *norm, nn.Tanh())
        self.dropout = nn.Dropout(0.3 if d.noise == "dropout" else 0)
        self.head = nn.Linear(6, 1 if d.loss == "squares" else 3)
        self.generator = torch.Generator().manual_seed(0) if d.noise == "own generator" else None
        self.to(torch.float64 if d.precision == "fp64" else torch.float32)

    def forward(self, x, rest=None):
        x = self.dropout(self.body(x if rest is None else torch.cat([x, rest], 1)))
        if self.generator is not None:
            x = x + torch.rand(6, generator=self.generator)
        return self.head(x)


def tensors(d, training):
    generator = torch.Generator().manual_seed(2 * d.seed + training)
    x = torch.randn(d.rows if training else 9, 4, generator=generator)
    y = x.sum(1) if d.loss == "squares" else x[:, :3].argmax(1)
    if d.loss == "weights and gaps":
        y[2:][x[2:, 3] > 0] = -100
    if training and d.spoilt is not None:
        x[d.spoilt, 0], y[d.spoilt] = torch.nan, 0  # With a target that counts.
    return x, y


def in_form(d, data, shuffle):
    """Return the data in the drawn form, and the arguments that go with it."""
    if d.form in BATCHES:
        return BATCHES[d.form](data, d.size, shuffle), {}
    return ROWS[d.form](*data), {"batch_size": d.size, "shuffle": shuffle}


def passes(d):
    """Yield each epoch's batches of row numbers. A trainer with the same seed tells the order."""
    numbers = torch.arange(d.rows)
    data, arguments = in_form(d, (torch.zeros(d.rows, 4), numbers), d.shuffle)
    seen = []

    def listen(model, batch):
        seen.extend((batch["labels"] if d.form == "dict" else batch[1]).tolist())
        return model.bias.sum()

    spy = toys.trainer(nn.Linear(1, 1), task=listen, seed=d.seed, optimizer="sgd")
    while True:
        order = numbers
        if d.shuffle:
            seen.clear()
            toys.fit(spy, data, **arguments)
            assert sorted(seen) == numbers.tolist()
            order = torch.tensor(seen)
        batches = list(order.split(d.size))
        yield [*batches[:-2], torch.cat(batches[-2:])] if len(batches[-1]) == 1 else batches


def total_loss(d, model, x, y):
    """Return a batch's summed loss, and the count that makes it a mean."""
    output = model(x.double())
    if d.loss == "squares":
        return (output[:, 0] - y.double()).square().sum(), len(y)
    kept = y >= 0
    weights = CLASS_WEIGHTS.double()[y[kept]] if d.loss == "weights and gaps" else kept.double()
    losses = -output.log_softmax(1)[kept].gather(1, y[kept, None])[:, 0]
    return (losses * weights).sum(), weights.sum().item()


def by_hand(d, overflows):
    """Train in float64 with torch alone, passing over the attempts that overflowed in fp16."""
    model, (x, y), epochs = Network(d).double(), tensors(d, True), passes(d)
    kind, options = OPTIMIZERS[d.optimizer]
    groups = [{"params": list(part.parameters())} for part in (model.body, model.head)]
    optimizer = kind(model.parameters() if d.optimizer == "lbfgs" else groups, **options)
    peaks = [0.03 * d.lr_scale, 0.03][-len(optimizer.param_groups) :]
    slow, trail, losses, attempts = copy.deepcopy(model), [], [], itertools.count()

    def closure():
        optimizer.zero_grad()
        sums, counts = zip(*(total_loss(d, model, x[at], y[at]) for at in window), strict=True)
        loss = sum(sums) / (1 if d.loss == "sum" else sum(counts))
        loss.backward()
        if d.clip == "norm":
            nn.utils.clip_grad_norm_(model.parameters(), 0.4)
        elif d.clip == "value":
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
        return loss

    for frozen in fits(d):
        model.body.requires_grad_(not frozen).train(not frozen)
        first, done = next(epochs), 0
        total = d.length.get("steps") or d.length["epochs"] * math.ceil(len(first) / d.accumulate)
        if d.schedule == "one cycle":
            moves = "betas" in optimizer.defaults or bool(options.get("momentum"))
            cycle = optim.lr_scheduler.OneCycleLR(optimizer, peaks, total, cycle_momentum=moves)
        for batches in itertools.islice(itertools.chain([first], epochs), d.length.get("epochs")):
            for at in range(0, len(batches), d.accumulate):
                window = batches[at : at + d.accumulate]
                rows = torch.cat(window)
                empty = d.loss == "weights and gaps" and (y[rows] < 0).all()
                if next(attempts) in overflows or empty or x[rows].isnan().any():
                    continue
                if d.schedule != "one cycle":
                    for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                        group["lr"] = peak * SCHEDULES[d.schedule][1](done, total)
                losses.append(optimizer.step(closure).item())
                if d.lookahead and len(losses) % 3 == 0:
                    for behind, ahead in zip(slow.parameters(), model.parameters(), strict=True):
                        ahead.data.copy_(behind.data.lerp_(ahead.data, 0.5))
                trail.append(copy.deepcopy(model.state_dict()))
                if (done := done + 1) == total:
                    break
                if d.schedule == "one cycle":
                    cycle.step()
            if done == total:
                break

    served, trail = copy.deepcopy(model).eval(), trail[d.start :]
    if d.average and trail:
        shares = (0.8 if d.average == "ema" else 1) ** torch.arange(len(trail)).flip(0).double()
        for key, value in served.state_dict().items():
            if value.is_floating_point():
                mean = sum(share * past[key] for share, past in zip(shares, trail, strict=True))
                value.copy_(mean / shares.sum())
    score, count = total_loss(d, served, *tensors(d, False))
    return toys.weights(model).numpy(), losses, score.item() / (1 if d.loss == "sum" else count)


def fits(d):
    """Tell, for each fit of the script, whether the body is frozen."""
    return {None: [False], "throughout": [True], "first fit": [True, False]}[d.freezing]


def script(d, run=None, callbacks=(), leave_at=None):
    """Train as a user would."""
    model = Network(d)
    loss = {
        "classes": F.cross_entropy,
        "weights and gaps": nn.CrossEntropyLoss(CLASS_WEIGHTS.to(model.head.weight.dtype)),
        "sum": partial(F.cross_entropy, reduction="sum"),
        "squares": F.mse_loss,
    }[d.loss]
    kind, options = OPTIMIZERS[d.optimizer]
    groups = {} if d.lr_scale == 1 else {"groups": {"body": {"lr_scale": d.lr_scale}}}
    own = {None: [], "ema": [td.EMA(0.8, d.start)], "sma": [td.SMA(d.start)]}[d.average]
    own += [td.Lookahead(3)] * d.lookahead + [td.SkipNonFinite()] * (d.spoilt is not None)
    layout = {"ddp": td.DDP, "fsdp": td.FSDP}.get(d.parallel)
    trainer = td.Trainer(
        model, loss, optimizer=td.Optimizer(kind, **options, **groups), lr=0.03,
        metrics=["mae" if d.loss == "squares" else "accuracy"], callbacks=[*own, *callbacks],
        accumulate=d.accumulate, clip={None: None, "norm": 0.4, "value": td.ClipValue(0.1)}[d.clip],
        precision=d.precision.replace("64", "32"), compile=d.tier != "eager", device="cpu",
        parallel=layout(sync_batch_norm=d.batch_norm) if layout else False, seed=d.seed, run=run,
    )  # fmt: skip
    train, arguments = in_form(d, tensors(d, True), d.shuffle)
    valid, _ = in_form(d, tensors(d, False), False)
    arguments |= d.length | {"valid_every": d.valid_every, "progress": False}
    for frozen in fits(d):
        (trainer.freeze if frozen else trainer.unfreeze)()
        arguments["schedule"] = SCHEDULES[d.schedule][0]()
        if leave_at is None:
            trainer.fit(train, valid, **arguments)
        elif any(state.step == leave_at for state in trainer.steps(train, valid, **arguments)):
            break
    return trainer


def outcome(trainer):
    columns = trainer.history.step_columns()
    return jobs.outcome(trainer) | {"steps": {name: columns[name].copy() for name in columns}}


def interrupt(d, folder, step):
    """Leave in `folder` a run that was cut short at `step`, or at the first save from there on."""
    run = td.Run(folder, save_every=d.save_every)
    if d.ending == "kill":
        run = td.Run(folder.with_suffix(".live"), save_every=d.save_every)

        def keep_a_copy(trainer):
            if trainer.state.step >= step and not folder.exists():
                shutil.copytree(run.path, folder)

        script(d, run, [toys.callback(after_checkpoint=keep_a_copy, main_process_only=True)])
    elif d.ending == "break":
        script(d, run, leave_at=step)
    else:
        act = runs.crash if d.ending == "error" else partial(runs.send, signal.SIGTERM)
        with suppress(runs.Crash, SystemExit):
            script(d, run, [toys.callback(after_step=lambda trainer: act(), every=step)])
    if d.processes > 1:
        dist.barrier()


def play(d, folder):
    """Return an unbroken run, a resumed one, and how the first was made."""
    before = []  # The updates done, at each attempt to make one.
    watchers = [toys.callback(before_step=lambda trainer: before.append(trainer.state.step))]
    with warnings.catch_warnings(action="ignore"):
        unbroken = script(d, callbacks=watchers if d.precision == "fp16" else ())
        steps = unbroken.state.step
        # As on a GPU, which reads its results late.
        with mock.patch.object(queued, "QUEUED_DEVICES", ("cpu",) if d.queued else ()):
            interrupt(d, folder, 1 + int(d.place * steps))
            resumed = script(d, td.Run(folder, resume=True))
    pairs = enumerate(itertools.pairwise([*before, steps]))
    overflows = {attempt for attempt, (then, now) in pairs if then == now}
    return outcome(unbroken), outcome(resumed), overflows, unbroken.explain()


def as_job(d, _, folder):
    return play(d, folder)


def check(d, unbroken, resumed, overflows, explanation):
    np.testing.assert_equal(resumed, unbroken)
    if d.tier != "eager" and d.processes == 1 and unbroken["step"] > 1:
        whole = d.optimizer not in ("radam", "adamax", "asgd", "lbfgs")
        assert explanation.startswith("whole step" if whole else "model and loss"), explanation
    if d.noise:  # The reference cannot make the same draws.
        return
    weights, losses, score = by_hand(d, overflows)
    tolerance = {"fp64": 1e-7, "fp32": 1e-3, "fp16": 0.1, "bf16": 0.25}[d.precision]
    found = np.concatenate([value.ravel() for value in unbroken["weights"].values()])
    moved = np.linalg.norm(weights - toys.weights(Network(d)).numpy())
    assert np.linalg.norm(found - weights) <= tolerance * moved + 1e-6 * (d.precision != "fp64")
    close = partial(np.testing.assert_allclose, rtol=tolerance, atol=tolerance / 10)
    close(unbroken["steps"]["loss"], losses)
    close(unbroken["rows"][-1]["valid_loss"], score)
