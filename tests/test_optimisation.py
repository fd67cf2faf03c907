"""Optimizers and schedules in real fits, against plain torch loops."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from by_hand import assert_close, assert_tier, fit, problem, trainer_for, updates
from torch import nn
from torch.optim.lr_scheduler import StepLR

import treadle as td

DENSE = sorted(
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
)
# Each with its multiple of the peak at step t of 12, in epochs of 4.
SCHEDULES = [
    (
        td.Cosine(warmup=2, floor=0.1),
        lambda t: t / 2 if t < 2 else 0.1 + 0.45 * (1 + math.cos(math.pi * (t - 2) / 10)),
    ),
    (td.StepDecay(at=[0.5, 0.75]), lambda t: 0.1 ** ((t >= 6) + (t >= 9))),
    (td.Linear(per_epoch=True), lambda t: 1 - t // 4 / 3),
    (td.Exponential(0.5), lambda t: 0.5 ** (t / 4)),
    (td.WarmupStableDecay("1 epoch", decay=4), lambda t: min(t / 4, 1, (12 - t) / 4)),
    (lambda progress: 1 - progress**2, lambda t: 1 - (t / 12) ** 2),
    (td.TorchSchedule(partial(StepLR, step_size=5), every="step"), lambda t: 0.1 ** (t // 5)),
    (td.TorchSchedule(partial(StepLR, step_size=1), every="epoch"), lambda t: 0.1 ** (t // 4)),
    (td.ReduceOnPlateau("train_loss", patience=1, min_delta=9), lambda t: 0.1 if t >= 8 else 1),
]


def train_at(rates, model, optimizer, data):
    steps = updates(model, optimizer, data, epochs=len(rates))
    for rate in rates:
        optimizer.param_groups[0]["lr"] = rate
        next(steps)


@pytest.mark.parametrize("name", DENSE)
def test_every_torch_optimizer_by_name(name):
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.Linear(4, 1, bias=False)).double()
    twin, data = copy.deepcopy(model), problem()[2]
    fit(trainer_for(model, optimizer=name.lower(), lr=None), data, epochs=2)
    list(updates(twin, getattr(torch.optim, name)(twin.parameters()), data, 2))
    assert_close(model, twin)


@pytest.mark.parametrize("compiled", [False, True])
def test_schedules_set_the_rate_of_each_update(compiled, quick_compiler, compiles):
    model, twin, data = problem()
    trainer = trainer_for(model, compile=compiled)
    optimizer = torch.optim.AdamW(twin.parameters())
    for schedule, multiple in SCHEDULES:
        rates = [0.05 * multiple(step) for step in range(12)]
        history = fit(trainer, data, epochs=3, schedule=schedule)
        assert_tier(trainer, compiled)
        assert history.step_columns()["lr"][-12:] == pytest.approx(rates), schedule
        train_at(rates, twin, optimizer, data)
        assert_close(model, twin)
    assert len(compiles) == compiled


def test_a_schedule_counts_updates_and_keeps_the_groups_ratios():
    model, twin, data = problem(20)
    recipe = td.Optimizer("sgd", momentum=0.9, groups={"0": {"lr_scale": 0.1}})
    trainer = trainer_for(model, optimizer=recipe, accumulate=2)
    trainer.fit_one_cycle(data, epochs=3, batch_size=2, shuffle=False, progress=False)
    groups = [{"params": twin[0].parameters()}, {"params": twin[2].parameters()}]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.005, 0.05], total_steps=15)
    for _ in updates(twin, optimizer, data, 3):
        cycle.step()
    assert_close(model, twin)


@pytest.mark.parametrize("compiled", [False, True])
def test_scheduled_decay_and_scalars_recompile_nothing(compiled, quick_compiler, compiles):
    def task(model, batch):
        prediction = model(batch[0])
        return F.mse_loss(prediction, batch[1]) + beta.tensor * prediction.abs().mean()

    def loss(prediction, target):
        optimizer.param_groups[0]["weight_decay"] = 0.3 * (1 - len(done) / 12)
        return F.mse_loss(prediction, target) + 2 * len(done) / 12 * prediction.abs().mean()

    model, twin, data = problem()
    beta, recipe = td.Scalar(2.0, name="beta"), td.Optimizer(weight_decay=0.3)
    trainer = trainer_for(model, None, task=task, optimizer=recipe, compile=compiled)
    schedule = {"weight_decay": td.Linear(), beta: td.Linear(0, 1)}
    steps = trainer.steps(data, epochs=3, batch_size=4, shuffle=False, schedule=schedule)
    counts = [len(compiles) for _ in steps]
    assert_tier(trainer, compiled)
    assert counts[1] == counts[-1]
    optimizer, done = torch.optim.AdamW(twin.parameters(), 0.05), []
    for value in updates(twin, optimizer, data, 3, loss=loss):
        done.append(value)
    assert_close(model, twin)
    assert trainer.history.step_columns()["beta"] == pytest.approx([t / 6 for t in range(12)])


@pytest.mark.parametrize("compiled", [False, True])
def test_the_rate_can_be_set_in_mid_run(compiled, quick_compiler, compiles):
    model, twin, data = problem()
    trainer = trainer_for(model, compile=compiled)
    for state in trainer.steps(data, epochs=2, batch_size=4, shuffle=False, progress=False):
        if state.step == 5:
            trainer.set_lr(0.2)
    assert_tier(trainer, compiled)
    assert len(compiles) == compiled
    train_at([0.05] * 5 + [0.2] * 3, twin, torch.optim.AdamW(twin.parameters()), data)
    assert_close(model, twin)


@pytest.mark.parametrize("compiled", [False, True])
def test_parts_can_be_replaced_between_fits(compiled, quick_compiler):
    model, twin, data = problem()
    trainer = trainer_for(model, compile=compiled)
    for _ in range(2):
        fit(trainer, data)
        trainer.reset_optimizer()
        list(updates(twin, torch.optim.AdamW(twin.parameters(), 0.05), data))
        assert_close(model, twin)

    trainer.configure(optimizer="rmsprop", lr=0.01, loss=F.l1_loss, clip=td.ClipValue(0.1))
    history = fit(trainer, data)
    assert_tier(trainer, compiled)
    clip = partial(nn.utils.clip_grad_value_, clip_value=0.1)
    list(updates(twin, torch.optim.RMSprop(twin.parameters(), 0.01), data, 1, clip, F.l1_loss))
    assert_close(model, twin)
    assert history.epochs["step"].tolist() == [4, 8, 12]


@pytest.mark.parametrize(
    ("name", "compiled"), [("SGD", False), ("Adagrad", False), ("SparseAdam", False), ("SGD", True)]
)
def test_sparse_gradients_accumulate(name, compiled, quick_compiler):
    model = nn.Embedding(6, 1, sparse=True).double()
    twin, data = copy.deepcopy(model), (torch.randint(6, (16,)), torch.randn(16, 1).double())
    trainer = trainer_for(model, optimizer=name, accumulate=2, compile=compiled)
    fit(trainer, data, epochs=2, batch_size=2)
    list(updates(twin, getattr(torch.optim, name)(twin.parameters(), 0.05), data, 2))
    assert_close(model, twin)


@pytest.mark.parametrize("clip", [0.1, td.ClipValue(0.1)])
def test_sparse_gradients_are_clipped_as_dense_ones_are(clip):
    sparse, dense = nn.Embedding(3, 1, sparse=True).double(), nn.Embedding(3, 1).double()
    dense.load_state_dict(sparse.state_dict())
    data = torch.randint(3, (16,)), torch.randn(16, 1).double()
    for model in (sparse, dense):
        fit(trainer_for(model, optimizer="sgd", clip=clip), data)
    assert_close(sparse, dense)
