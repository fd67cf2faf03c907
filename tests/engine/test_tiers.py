"""Compiling changes the speed of a fit, and nothing else."""

import copy
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td
from treadle.engine import payoff
from treadle.internals import compiler

WHOLE, MODEL, EAGER = "whole step compiled", "model and loss compiled", "eager"
quick = pytest.mark.usefixtures("quick_compiler")


class OwnAdamW(torch.optim.AdamW):
    """treadle cannot know that a subclass updates as its parent does."""


class Mixed(nn.Module):
    """Reaches each of the CPU rewrites."""

    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.head = nn.Linear(72, 3)

    def forward(self, x):
        tokens = self.image(x).view(len(x), 8, 9).reshape(-1, 18, 4)
        return self.head((torch.softmax(tokens @ tokens.mT, -1) @ tokens).flatten(1))


def small():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()


def rows(count=24, shape=(4,)):
    return torch.randn(count, *shape, dtype=torch.float64), torch.randint(3, (count,))


def fit(model, data, *, steps=12, callbacks=(), loss=F.cross_entropy, **settings):
    trainer = td.Trainer(model, loss, lr=0.01, seed=0, **settings)
    size = 4 if isinstance(data, tuple) else "auto"
    trainer.fit(data, steps=steps, batch_size=size, callbacks=callbacks, progress=False)
    return trainer


def assert_same(one, other, tolerance=1e-8):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def assert_compiled_means_the_same(model, tier, data=None, callbacks=tuple, **settings):
    data, twin = data or rows(), copy.deepcopy(model)
    trainer = fit(model, data, compile=True, callbacks=callbacks(), **settings)
    fit(twin, data, compile=False, callbacks=callbacks(), **settings)
    assert trainer.explain().startswith(tier), trainer.explain()
    assert_same(model, twin)
    return twin


def assert_matches_a_plain_loop(model, data, kind, tier, compile=True, **options):
    twin = copy.deepcopy(model)
    optimizer = kind(twin.parameters(), lr=0.01, **options)
    batches = list(zip(data[0].split(4), data[1].split(4), strict=True))
    for step in range(50):
        x, y = batches[step % len(batches)]
        optimizer.zero_grad()
        F.cross_entropy(twin(x), y).backward()
        optimizer.step()

    recipe = td.Optimizer(kind, **options)
    trainer = td.Trainer(model, F.cross_entropy, optimizer=recipe, lr=0.01, compile=compile)
    trainer.fit(data, steps=50, batch_size=4, shuffle=False, progress=False)
    assert trainer.explain().startswith(tier), trainer.explain()
    assert_same(model, twin)


@pytest.mark.parametrize(
    ("kind", "compile", "tier"),
    [(torch.optim.AdamW, True, WHOLE), (OwnAdamW, True, MODEL), (torch.optim.AdamW, False, EAGER)],
)
def test_each_tier_matches_a_plain_loop(kind, compile, tier):
    assert_matches_a_plain_loop(Mixed().double(), rows(22, (1, 6, 6)), kind, tier, compile)


@quick
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1}),
        ("NAdam", {}),
        ("RMSprop", {"momentum": 0.5}),
        ("Adagrad", {}),
        ("Adadelta", {}),
    ],
)
def test_optimizers_of_the_top_tier_match_a_plain_loop(name, options):
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()
    assert_matches_a_plain_loop(model, rows(), getattr(torch.optim, name), WHOLE, **options)


def test_a_short_last_batch_and_a_second_fit_compile_nothing_more(compiles):
    x, y = rows(22)
    data, model = (x.float(), y), nn.Linear(4, 3)
    twin, counts = copy.deepcopy(model), []

    class Count(td.Callback):
        def after_epoch(self, trainer):
            counts.append(len(compiles))

    for trained, compile in ((model, True), (twin, False)):
        trainer = td.Trainer(trained, F.cross_entropy, compile=compile, seed=0, callbacks=[Count()])
        trainer.fit(data, epochs=2, batch_size=4, progress=False)
        trainer.fit(data, epochs=1, batch_size=4, lr=0.02, progress=False)
    assert counts == [1] * 6
    assert_same(model, twin, 1e-5)


@quick
def test_twenty_models_in_one_process_reach_the_top_tier():
    for width in range(3, 23):
        trainer = fit(
            nn.Linear(4, width, bias=False).double(), rows(), steps=2, optimizer="sgd", compile=True
        )
        assert trainer.explain().startswith(WHOLE), trainer.explain()


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.linear = nn.Linear(4, 3).double()
        self.factor = factor
        self.calls = 0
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
        (lambda model, x: np.random.rand(), EAGER),
        (counter, WHOLE),
        (lambda model, x: 2 if x.sum() > 0 else 1, EAGER),
    ],
    ids=["random", "numpy", "counter", "branch"],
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


def test_varying_lengths_share_one_program(compiles):
    class Pooled(nn.Linear):
        def forward(self, x):
            features = super().forward(x).tanh()
            peaks = features.gather(1, x[..., :3].argmax(1, keepdim=True))[:, 0]
            return features.mean(1) + peaks + features[torch.arange(len(x)), x[..., 0].argmin(1)]

    batches = [rows(4, (length, 4)) for length in (3, 5, 8, 2, 13, 4)] + [rows(3, (6, 4))]
    assert_compiled_means_the_same(Pooled(4, 3).double(), WHOLE, batches, optimizer="sgd")
    assert len(compiles) == 1


@quick
def test_a_recurrent_model_falls_with_a_reason(caplog):
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][:, -1]

    model = Recurrent(4, 3, batch_first=True).double()
    assert_compiled_means_the_same(model, EAGER, rows(24, (5, 4)))
    (line,) = [record.getMessage() for record in caplog.records if record.name == "treadle"]
    assert "\n" not in line
    assert line.startswith("treadle: eager: cannot compile: ")
    assert "GRU" in line or "line" in line  # It names the layer, or else the place.


def test_without_a_cpp_compiler_the_step_is_eager():
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert fit(small(), rows(), compile=True).explain().startswith("eager: no C++ compiler")


@quick
def test_auto_goes_by_the_planned_work(monkeypatch):
    assert "but 12 are planned" in fit(small(), rows()).explain()
    monkeypatch.setattr(payoff, "break_even", lambda *_: 20)
    assert fit(small(), rows(), steps=19).explain().startswith(EAGER)
    assert fit(small(), rows(), steps=20).explain().startswith(WHOLE)


def test_more_work_in_a_step_repays_compiling_sooner():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 1))
    light, heavy = (payoff.break_even(model(torch.ones(n, 64)).sum(), 1) for n in (4, 40_000))
    assert heavy * 50 < light


@quick
def test_nothing_global_stays_changed():
    def settings():
        configs = (torch._dynamo.config, torch._inductor.config, torch.compiler.config)
        return [config.get_config_copy() for config in configs], torch.get_num_threads()

    model, data = small(), rows()
    before, generator = settings(), torch.get_rng_state()
    fit(model, data, compile=True)
    assert settings() == before
    assert torch.equal(torch.get_rng_state(), generator)


def test_the_guards_are_passed_over_only_while_no_user_code_runs(quick_compiler, monkeypatch):
    guarded, run = [], compiler.without_compiling
    monkeypatch.setattr(compiler, "without_compiling", lambda *a: guarded.append(1) or run(*a))
    fit(small(), rows(400), steps=100, compile=True)
    assert len(guarded) < 5
    fit(small(), [rows(4)], steps=100, compile=True)
    assert len(guarded) >= 99


@pytest.mark.parametrize(
    ("settings", "tier"),
    [({"compile": True}, WHOLE), ({"compile": True, "optimizer": OwnAdamW}, MODEL), ({}, EAGER)],
)
def test_bad_batches_never_reach_the_state(settings, tier, request):
    if tier != WHOLE:
        request.getfixturevalue("quick_compiler")

    class Rooted(nn.Sequential):
        def forward(self, x):
            # At 0 the root is finite, and its gradient is not.
            return super().forward(x) + (x[:, :1] * self[0].bias[0]).abs().sqrt()

    trainer = td.Trainer(Rooted(*small()), F.cross_entropy, **settings)
    for value, label, error, message in [
        (math.nan, 0, td.NonFiniteError, "holds NaN"),
        (0.0, 0, td.NonFiniteError, "gradient"),
        (1e200, 0, td.NonFiniteError, "not applied"),  # Only the running variance overflows.
        (1.0, 3, td.DataError, "holds 3, but the model scores 3 classes"),
        (1.0, -1, td.DataError, "holds -1"),
    ]:
        batches = [rows(4) for _ in range(4)]
        batches[3][0][0, 0], batches[3][1][0] = value, label
        updates = trainer.steps(batches, progress=False)
        for _ in range(3):
            next(updates)
        before = copy.deepcopy(
            [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]]
        )
        with pytest.raises(error, match=message):
            next(updates)
        after = [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]]
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert trainer.explain().startswith(tier), trainer.explain()


@pytest.mark.parametrize("compile", [False, True])
def test_a_replaced_buffer_is_put_back_and_an_infinite_mask_is_no_fault(compile, quick_compiler):
    class Centred(nn.Linear):
        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x.mean()
            return super().forward(x - self.mean) + self.mask.exp()

    model = Centred(4, 3).double()
    model.register_buffer("mean", torch.tensor(0.0).double())
    model.register_buffer("mask", torch.tensor([0.0, -math.inf, 0.0]).double())
    batches = [rows(4) for _ in range(3)]
    batches[2][0][0, 0] = math.inf
    with pytest.raises(td.NonFiniteError, match="Step 3"):
        fit(model, batches, compile=compile)
    assert model.mean.item() == pytest.approx(
        0.09 * batches[0][0].mean() + 0.1 * batches[1][0].mean()
    )


def test_an_embedding_index_out_of_range_is_an_error_on_many_threads():
    model = nn.Sequential(nn.Embedding(10, 64), nn.Tanh(), nn.Flatten(), nn.Linear(64 * 32, 3))
    trainer = td.Trainer(model, F.cross_entropy, optimizer="sgd", compile=True)
    torch.set_num_threads(2)
    try:
        for wrong in (10, -1):
            batches = [(torch.randint(10, (16, 32)), torch.randint(3, (16,))) for _ in range(3)]
            batches[2][0][5, 5] = wrong
            with pytest.raises(IndexError, match="index out of range"):
                trainer.fit(batches, progress=False)
            assert trainer.explain().startswith(WHOLE)
    finally:
        torch.set_num_threads(1)
    assert trainer.state.step == 4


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


def test_a_varying_size_of_one_does_not_lower_the_tier(quick_compiler):
    batches = [(torch.randn(4, n, 2), torch.randn(4, n, 1)) for n in (3, 1, 5, 1, 4, 2)]
    trainer = td.Trainer(nn.Linear(2, 1), nn.MSELoss(), compile=True)
    trainer.fit(batches, epochs=2, progress=False)
    assert trainer.explain().startswith("whole step")
