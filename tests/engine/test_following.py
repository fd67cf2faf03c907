"""A compiled step follows whatever Python does to the model."""

import copy
import random
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiered import (
    EAGER,
    MODEL,
    REGIONS,
    WHOLE,
    assert_compiled_means_the_same,
    assert_same,
    fit,
    quick,
    rows,
    small,
)
from torch import nn

import treadle as td
from treadle.compile.internals import dynamo


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.linear = nn.Linear(4, 3).double()
        self.factor = factor
        self.calls, self.rng = 0, random.Random(0)
        self.temperature = 1.0

    def forward(self, x):
        return self.linear(x) * self.factor(self, x)


def counter(model, x):
    model.calls += 1
    return 1 + model.calls % 3


@quick
@pytest.mark.parametrize(
    ("factor", "tier"),
    [
        (lambda model, x: random.uniform(0, 1), WHOLE),
        (lambda model, x: np.random.rand(), REGIONS),
        (lambda model, x: 1 + (model.rng.random() > 0.9), REGIONS),
        (counter, WHOLE),
        (lambda model, x: 2 if x.sum() > 0 else 1, REGIONS),
    ],
    ids=["random", "numpy", "own generator", "counter", "branch"],
)
def test_python_in_forward_is_followed(factor, tier):
    model = Scaled(factor)
    assert assert_compiled_means_the_same(model, tier).calls == model.calls


class At(td.Callback):
    """Acts after every fifth step, so that the steps between run without guards."""

    every = 5

    def __init__(self, action):
        self.action = action

    def after_step(self, trainer):
        self.action(trainer)


def heat(trainer):
    trainer.model.temperature += 0.5


def hook_module(trainer):
    trainer.model.linear.register_forward_hook(lambda module, inputs, output: output * 2)


def hook_gradient(trainer):
    trainer.model.linear.weight.register_hook(lambda gradient: gradient.clamp(min=0))


def hook_optimizer(trainer):
    trainer.optimizer.register_step_post_hook(lambda *_: trainer.model.linear.bias.data.zero_())


def toggle_freezing(trainer):
    trainer.model.linear.bias.requires_grad_(not trainer.model.linear.bias.requires_grad)


def replace_data(trainer):
    trainer.model.linear.weight.data = trainer.model.linear.weight.data * 0.5


def edit_groups(trainer):
    trainer.optimizer.param_groups[0].update(lr=0.1, eps=0.01)


@quick
@pytest.mark.parametrize(
    ("action", "tier"),
    [
        (heat, WHOLE),
        (hook_module, WHOLE),
        (hook_gradient, MODEL),
        (hook_optimizer, MODEL),
        (toggle_freezing, WHOLE),
        (replace_data, WHOLE),
        (edit_groups, WHOLE),
        (lambda trainer: trainer.optimizer.state.clear(), WHOLE),
    ],
)
def test_changes_between_steps_are_followed(action, tier):
    model = Scaled(lambda model, x: model.temperature)
    assert_compiled_means_the_same(model, tier, callbacks=lambda: [At(action)])


@quick
def test_a_change_in_the_body_of_steps_is_followed():
    data, model = rows(), Scaled(lambda model, x: 1 if model.training else 3)
    twin = copy.deepcopy(model)
    for trained, compile in ((model, True), (twin, False)):
        trainer = td.Trainer(trained, F.cross_entropy, compile=compile, seed=0)
        for state in trainer.steps(data, epochs=1, batch_size=4, progress=False):
            trained.train(state.step < 4)
    assert_same(model, twin)


@quick
def test_a_hook_that_collects_sees_every_step():
    model, means = small(), []
    model[0].register_forward_hook(lambda *call: means.append(call[2].detach().mean()))
    explanation = fit(model, rows(), compile=True).explain()
    # Some versions of torch can follow the list without a compile for each length.
    assert "changes at every step" in explanation or explanation.startswith("whole step")
    assert len({mean.item() for mean in means}) == len(means) == 12


@quick
def test_parameters_that_join_late_or_never_are_followed():
    model = Scaled(lambda model, x: model.gain if model.temperature > 1 else 1)
    model.gain, model.idle = (nn.Parameter(torch.ones(3).double()) for _ in range(2))
    assert_compiled_means_the_same(model, WHOLE, callbacks=lambda: [At(heat)])
    assert model.idle.tolist() == [1, 1, 1]


def test_the_guards_are_skipped_only_while_no_user_code_runs(quick_compiler, monkeypatch):
    guarded, run = [], dynamo.without_compiling
    monkeypatch.setattr(dynamo, "without_compiling", lambda *a: guarded.append(1) or run(*a))
    fit(small(), rows(400), steps=100, compile=True)
    assert len(guarded) < 15
    fit(small(), [rows(4)] * 100, steps=100, compile=True)
    assert len(guarded) < 30
    fit(small(), iter([rows(4)] * 100), steps=100, compile=True)
    assert len(guarded) >= 99


def test_a_schedule_function_that_changes_the_model_is_followed(quick_compiler):
    class Gated(nn.Linear):
        open = True

        def forward(self, x):
            return super().forward(x if self.open else -x)

    def weights(compile):
        torch.manual_seed(0)
        model = Gated(2, 1).double()

        def schedule(progress):
            model.open = progress < 0.6
            return 1.0

        data = torch.randn(64, 2), torch.randn(64)
        trainer = td.Trainer(model, nn.MSELoss(), lr=0.1, compile=compile, seed=0)
        trainer.fit(data, batch_size=4, schedule=schedule, progress=False)
        return model.weight

    torch.testing.assert_close(weights(True), weights(False))


READINGS = {
    "step": (lambda trainer, _: trainer.state.step > 8, None),
    "epoch": (lambda trainer, _: trainer.state.epoch > 0, None),
    "group": (lambda _, held: held["group"]["lr"] < 0.005, "lr"),
    "scalar": (lambda _, held: held["scalar"].value < 0.5, "scalar"),
    "option": (lambda *_: 0, "eps"),
}


@quick
@pytest.mark.parametrize("name", READINGS)
def test_a_number_that_the_loop_changes_is_not_frozen(name):
    """Each changes only after the first two calls, when the guards could be skipped."""
    read, scheduled = READINGS[name]

    def run(compile):
        def loss(scores, target):
            return F.cross_entropy(scores, target) + scores.square().mean() * read(trainer, held)

        torch.manual_seed(0)
        optimizer = td.Optimizer("adagrad", eps=0.1)
        model = nn.Linear(4, 3, bias=False).double()
        trainer = td.Trainer(model, loss, optimizer=optimizer, lr=0.01, compile=compile, seed=0)
        held = {"group": trainer.optimizer.param_groups[0], "scalar": td.Scalar(1.0)}
        schedule = scheduled and {held.get(scheduled, scheduled): td.StepDecay((0.7,))}
        trainer.fit(
            rows(32), steps=12, batch_size=4, schedule=schedule, valid_every=12, progress=False
        )
        return model

    assert_same(run(True), run(False))


@quick
def test_a_batch_that_requires_grad_gets_its_gradient():
    def run(compile):
        torch.manual_seed(0)
        table, (x, y) = torch.ones(4, dtype=torch.float64, requires_grad=True), rows(4)
        batches = ((x * table, y) for _ in range(4))
        fit(nn.Linear(4, 3).double(), batches, steps=4, compile=compile)
        return table.grad

    torch.testing.assert_close(run(True), run(False))


@pytest.mark.parametrize(("optimizer", "best"), [("sgd", WHOLE), (torch.optim.Adamax, MODEL)])
def test_a_weight_that_forward_rebinds_is_followed(optimizer, best, either_compiler):
    class MaxNorm(nn.Linear):
        def forward(self, x):
            self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
            return super().forward(x)

    tier = best if torch.__version__ >= "2.14" else EAGER  # From then, Dynamo traces it.
    assert_compiled_means_the_same(MaxNorm(4, 3).double(), tier, rows(48), optimizer=optimizer)


@quick
def test_a_loss_that_forward_builds_is_weighted_by_its_targets():
    def task(model, batch):
        return nn.CrossEntropyLoss(ignore_index=1)(model(batch[0]), batch[1])

    model, (x, y) = nn.Linear(4, 3).double(), rows(32)
    y[::4] = 0
    settings = {"loss": None, "task": task, "accumulate": 2, "optimizer": "sgd"}
    assert_compiled_means_the_same(model, WHOLE, (x, y), **settings)


def share_memory(trainer, undo):
    trainer.model.slow.data = trainer.model.bias.data


def move_a_view(trainer, undo):
    trainer.model.row = trainer.model.table[1]


def become_a_view(trainer, undo):
    trainer.model.slow = trainer.model.table[2]


def hide_a_buffer(trainer, undo):
    object.__setattr__(trainer.model, "slow", torch.arange(3.0).double())


def hook_all_modules(trainer, undo):
    undo.enter_context(nn.modules.module.register_module_forward_hook(lambda m, x, y: 2 * y))


def patch_the_class(trainer, undo):
    kind = type(trainer.model)
    undo.enter_context(patch.object(kind, "forward", lambda self, x: x[:, 1:] * self.bias))


@quick
@pytest.mark.parametrize(
    "change",
    [share_memory, move_a_view, become_a_view, hide_a_buffer, hook_all_modules, patch_the_class],
)
def test_a_change_that_no_guard_sees_is_followed(change):
    class Trailing(nn.Linear):
        def forward(self, x):
            self.slow.mul_(0.9)
            return super().forward(x) + self.slow + self.row + self.table.sum(0)

    def run(compile):
        torch.manual_seed(0)
        model = Trailing(4, 3).double()
        model.register_buffer("slow", torch.ones(3).double())
        model.register_buffer("table", torch.randn(3, 3).double())
        model.row = model.table[0]
        trainer = td.Trainer(model, F.cross_entropy, lr=0.1, compile=compile)
        with ExitStack() as undo:
            for state in trainer.steps(rows(48), steps=12, batch_size=4, progress=False):
                if state.step == 6:
                    assert trainer.explain().startswith(WHOLE) == compile
                    change(trainer, undo)
        return model.state_dict()

    torch.testing.assert_close(run(True), run(False))
