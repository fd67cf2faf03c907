import copy
import random
import signal

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._C._functorch import is_batchedtensor
from torch.utils.data import DataLoader, TensorDataset

import treadle as td
from treadle.compile.internals import compiler

RATES = [0.01, 0.03, 0.002]


def net(middle=None, dtype=torch.float64):
    middle = nn.BatchNorm1d(8) if middle is None else middle
    return nn.Sequential(nn.Linear(5, 8, bias=False), middle, nn.Tanh(), nn.Linear(8, 2)).to(dtype)


def data(rows=70, dtype=torch.float64):
    x = torch.randn(rows, 5, dtype=dtype)
    return x, (x[:, 0] + torch.randn(rows) > 0).long()


def assert_same(one, other, tolerance=1e-9):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def race(models, train, valid=None, *, loss=F.cross_entropy, fit=(), rows=None, **arguments):
    """Train an ensemble, and check each member against the same model trained alone."""
    alone, fit = copy.deepcopy(models), {"epochs": 3, "batch_size": 16, **dict(fit)}
    fit = {name: value for name, value in fit.items() if value is not None}
    ensemble = td.Ensemble(models, loss, lr=RATES, seed=[4, 5, 6], **arguments)
    ensemble.fit(train, valid, rows=rows, **fit)
    arguments.pop("vectorize", None)
    tolerance = 1e-9 if next(models[0].parameters()).dtype == torch.float64 else 1e-4
    for at, model in enumerate(alone):
        own = copy.deepcopy(arguments) | {"compile": False}
        trainer = td.Trainer(model, copy.deepcopy(loss), lr=RATES[at], seed=4 + at, **own)
        part = train if rows is None else tuple(array[rows[at]] for array in train)
        history = trainer.fit(part, valid, progress=False, **fit)
        assert_same(models[at], model, tolerance)
        for table in ("steps", "epochs"):
            ours, theirs = (
                getattr(each, table).drop(columns="seconds", errors="ignore")
                for each in (ensemble.histories[at], history)
            )
            pd.testing.assert_frame_equal(ours, theirs, atol=tolerance)
    return ensemble


def three(make=net):
    return [make() for _ in range(3)]


@pytest.mark.parametrize("compile", [False, True])
def test_members_match_a_plain_torch_loop(compile, quick_compiler):
    models, (x, y), decays = three(), data(), [0.0, 0.5, 0.1]
    alone = copy.deepcopy(models)
    ensemble = td.Ensemble(models, F.cross_entropy, lr=RATES, weight_decay=decays, compile=compile)
    ensemble.fit((x, y), epochs=3, batch_size=16, shuffle=False)
    assert ("vectorised, whole step" if compile else "vectorised, eager") in ensemble.explain()
    for member, model, rate, decay in zip(models, alone, RATES, decays, strict=True):
        optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=decay)
        for rows in torch.arange(70).split(16) * 3:
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        assert_same(member, model)
        assert not member.training
        assert member[0].weight.untyped_storage().nbytes() == 5 * 8 * 8  # It is its own.


def test_a_later_fit_traces_again_only_after_a_change(quick_compiler, compiles):
    models, train = three(lambda: net(nn.LeakyReLU())), data(64)
    compiled, eager = (
        td.Ensemble(copy.deepcopy(models), F.cross_entropy, lr=RATES, seed=0, compile=setting)
        for setting in (True, False)
    )
    for slope, lr in [(0.1, None), (0.1, 0.05), (0.5, None)]:
        for ensemble in (compiled, eager):
            for model in ensemble.models:
                model[1].negative_slope = slope
            ensemble.fit(train, batch_size=16, lr=lr)
        assert "whole step" in compiled.explain()
        assert (len(compiles) == 1) == (slope == 0.1)
        for one, other in zip(compiled.models, eager.models, strict=True):
            assert_same(one, other)


def test_float32_convolutions_with_batch_norm_match():
    def make():
        layers = nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(12, 2)).to(memory_format=torch.channels_last)

    ensemble = race(three(make), (torch.randn(70, 2, 4, 4), torch.randint(2, (70,))))
    assert "vectorised" in ensemble.explain()


@pytest.mark.parametrize(
    "arguments",
    [
        {"clip": 0.1, "fit": {"schedule": td.OneCycle()}},
        {"optimizer": td.Optimizer("adam", amsgrad=True, groups={"0": {"weight_decay": 1}})},
        {"optimizer": "radam", "metrics": ["accuracy"]},
        {"callbacks": [td.Standardize(), td.EMA(0.9)]},
        {"callbacks": [td.EarlyStopping(patience=1)], "fit": {"epochs": 12}},
        {"fit": {"epochs": None, "steps": 13, "valid_every": 3}},
        {"fit": {"schedule": {"lr": td.ReduceOnPlateau(patience=1), "weight_decay": td.Linear()}}},
        {"rows": [np.arange(70), np.arange(5, 54), np.arange(60) // 2]},
        {"rows": [np.arange(40), np.arange(40) + 9, np.arange(41)], "fit": {"batch_size": 99}},
        {"loss": lambda scores, y: (scores[:, 0] - y).square().mean().sqrt()},
        {"loss": lambda scores, y: (scores[:, 0].square() * y).sum() / y.sum().clamp(min=1)},
        {"loss": lambda scores, y: (scores[:, 0] - y).square().sum(), "compile": True},
        {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]), reduction="sum")},
        {
            "optimizer": td.Optimizer("sgd", momentum=0.9, groups={"0": {"lr_scale": 0.5}}),
            "compile": True, "clip": 0.1, "fit": {"schedule": td.OneCycle()},
            "rows": [np.arange(70), np.arange(5, 54), np.arange(60) // 2],
        },
    ],
)  # fmt: skip
def test_members_match_trainers_alone(arguments, quick_compiler):
    ensemble = race(three(), data(), data(30), **arguments)
    assert ensemble.explain().startswith("3 members vectorised")
    assert ("whole step" in ensemble.explain()) == ("compile" in arguments)


@settings(max_examples=8)
@given(st.lists(st.integers(2, 30), min_size=3, max_size=3), st.integers(2, 12))
def test_any_lengths_match(lengths, size):
    rows = [np.arange(length) for length in lengths]
    race(three(lambda: net(nn.Identity())), data(30), rows=rows, fit={"batch_size": size})


def test_most_updates_are_not_the_members_own(monkeypatch):
    from treadle.engine.step import Step

    own, update = [], Step.update
    monkeypatch.setattr(Step, "update", lambda *given: own.append(1) or update(*given))
    histories = td.Ensemble(three(), F.cross_entropy).fit(data(), epochs=4, batch_size=16)
    assert [history.step_count for history in histories] == [20] * 3
    assert len(own) == 3


def test_frozen_unused_and_tied_parameters_and_replaced_buffers():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.frozen, self.unused = (nn.Linear(8, 8) for _ in range(4))
            self.b.weight = self.a.weight
            self.frozen.requires_grad_(False)
            self.register_buffer("level", torch.zeros(8))

        def forward(self, x):
            self.level = 0.9 * self.level + 0.1 * x.detach().mean(0)
            return self.frozen(self.b(self.a(x - self.level)))

    assert "vectorised" in race(three(lambda: net(Odd())), data()).explain()


@pytest.mark.parametrize("compile", [False, True])
def test_each_embedding_keeps_its_padding_row_and_its_bounds(compile, quick_compiler):
    def make():
        return nn.Sequential(nn.Embedding(6, 2, padding_idx=1), nn.Flatten()).double()

    x, y = torch.randint(6, (64, 2)), torch.randint(4, (64,))
    explanation = race(three(make), (x, y), optimizer="sgd", compile=compile).explain()
    assert ("vectorised, whole step" if compile else "vectorised, eager") in explanation
    x[40], rows = 6, [np.arange(64), np.arange(40), np.arange(40)]
    with pytest.raises(IndexError):
        td.Ensemble(three(make), F.cross_entropy).fit(
            (x, y), rows=rows, batch_size=8, shuffle=False
        )


def test_attention_matches():
    def make():
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        return nn.Sequential(layer, nn.Flatten(), nn.Linear(12, 2))

    ensemble = race(three(make), (torch.randn(70, 3, 4), torch.randint(2, (70,))), optimizer="sgd")
    assert "vectorised" in ensemble.explain()


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / self.calls


class Drawing(nn.Module):
    def forward(self, x):
        return x * random.random()


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8))
        self.hidden = [self.scale]

    def forward(self, x):
        return x * self.hidden[0]


class Hooking(nn.Module):
    def forward(self, x):
        if x.requires_grad:  # The bound is far off, so no comparison would show it.
            x.register_hook(lambda gradient: gradient.clamp(-1e3, 1e3))
        return x


class Damping(nn.Module):
    """A planted fault: under vmap, the gradient is 1% off."""

    def __init__(self, start=0, dropout=0.0):
        super().__init__()
        self.start, self.dropout = start, dropout
        self.register_buffer("calls", torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        self.calls += self.training
        share = 0.01 * (self.calls > self.start) * is_batchedtensor(x)
        return F.dropout(x + share * (x.detach() - x), self.dropout, self.training)


class Counted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += is_batchedtensor(x)
        return x


class EachStep(td.Callback):
    def after_step(self, trainer):
        trainer.set_lr(trainer.state.lr * 0.9)


def logging_task(model, batch):
    return td.Output(F.cross_entropy(model(batch[0]), batch[1]), logs={"x": batch[0].mean()})


@pytest.mark.parametrize(
    ("middles", "arguments", "reason"),
    [
        ([Branching] * 3, {}, "cannot be mapped"),
        ([Counting] * 3, {}, "each update changes the attribute '1.calls'"),
        ([Drawing] * 3, {}, "Python's or NumPy's generator"),
        ([Hooking] * 3, {}, "requires_grad"),
        ([Damping] * 3, {}, "the gradient of '0.weight' differed from eager's by 1.0"),
        ([lambda: Damping(dropout=0.5)] * 3, {}, "the gradient of '0.weight'"),
        ([Counted] * 3, {}, "the buffer '1.seen'"),
        ([Listed] * 3, {}, "differ in the attribute '1.hidden'"),
        ([nn.ReLU, nn.ReLU, nn.GELU], {}, "differ in the layer '1'"),
        ([nn.Dropout, nn.Dropout, lambda: nn.Dropout(0.1)], {}, "'1.p'"),
        ([nn.ReLU] * 3, {"callbacks": [EachStep()]}, "EachStep runs at each update"),
        ([nn.ReLU().train] * 3, {}, "share a layer"),
        ([nn.ReLU] * 3, {"accumulate": 2}, "accumulated"),
        ([nn.ReLU] * 3, {"vectorize": False}, "vectorize=False"),
        ([nn.ReLU] * 3, {"loss": None, "task": logging_task}, "gives logs"),
        ([nn.ReLU] * 3, {"optimizer": td.Optimizer("lbfgs", max_iter=2)}, "evaluates the loss"),
    ],
)
def test_what_cannot_be_mapped_trains_member_by_member(middles, arguments, reason):
    ensemble = race([net(middle()) for middle in middles], data(), **arguments)
    assert ensemble.explain().startswith("member by member")
    assert reason in ensemble.explain()


@pytest.mark.parametrize("start", [2, 9])
def test_later_batches_are_checked_too(start):
    ensemble = td.Ensemble(three(lambda: net(Damping(start))), F.cross_entropy)
    histories = ensemble.fit(data(), epochs=5, batch_size=7)
    assert "the gradient of '0.weight'" in ensemble.explain()
    assert [history.step_count for history in histories] == [50] * 3


def test_dropout_in_any_layout_passes_the_check():
    def make():
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.3, batch_first=True)
        return nn.Sequential(nn.Dropout1d(0.2), layer, nn.Flatten(), nn.Linear(12, 2))

    ensemble = td.Ensemble(three(make), F.cross_entropy)
    ensemble.fit((torch.randn(70, 3, 4), torch.randint(2, (70,))), batch_size=16)
    assert ensemble.explain().startswith("3 members vectorised")


def test_other_threads_never_see_a_compilation(monkeypatch):
    seen, relu = [], F.relu
    monkeypatch.setattr(
        F, "relu", lambda x, **_: seen.append(torch.compiler.is_compiling()) or relu(x)
    )
    ensemble = td.Ensemble(three(lambda: net(nn.ReLU())), F.cross_entropy)
    ensemble.fit(data(), batch_size=16)
    assert "vectorised, eager" in ensemble.explain()
    assert set(seen) == {False}


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, scores, target):
        return F.cross_entropy(scores * self.scale, target)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(2, dtype=torch.float64))

    def forward(self, scores, target):
        self.centre = 0.5 * self.centre + 0.5 * scores.detach().mean(0)
        return F.cross_entropy(scores - self.centre, target)


@pytest.mark.parametrize("loss", [Tempered, Centred])
def test_each_member_has_its_own_state_of_the_loss(loss):
    assert race(three(), data(), loss=loss()).explain().startswith("member by member")


def test_a_loader_trains_member_by_member():
    loader = DataLoader(TensorDataset(*data()), 16, shuffle=True)
    assert "not arrays" in race(three(), loader, fit={"batch_size": None}).explain()


def test_a_member_that_a_callback_changes_goes_on_by_itself():
    class Steepen(td.Callback):
        def after_epoch(self, trainer):
            if trainer.seed == 5:
                trainer.model[1].negative_slope = 0.9

    ensemble = race(three(lambda: net(nn.LeakyReLU())), data(), callbacks=[Steepen()])
    assert "member 1 went on by itself" in ensemble.explain()


def test_a_scheduled_scalar_reaches_each_members_task():
    class Task:
        def __init__(self):
            self.scale = td.Scalar(1.0, name="scale")

        def __call__(self, model, batch):
            return self.scale.tensor + 0 * model(batch[0]).sum()

    task = Task()
    ensemble = td.Ensemble(three(), task=task)
    for history in ensemble.fit(data(), steps=4, schedule={task.scale: td.Linear()}):
        assert history.steps["loss"].tolist() == [1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("compile", [False, True])
def test_a_member_that_diverges_harms_no_other(compile, quick_compiler):
    models, (x, y) = three(), data()
    alone, x[40] = copy.deepcopy(models), torch.nan
    rows = [np.arange(70), np.delete(np.arange(70), 40), np.arange(39)]
    ensemble = td.Ensemble(models, F.cross_entropy, seed=0, compile=compile)
    with pytest.warns(td.TreadleWarning, match="Member 0 diverged"):
        ensemble.fit((x, y), rows=rows, epochs=2, batch_size=8, shuffle=False)
    assert ("whole step" in ensemble.explain()) == compile
    assert (list(ensemble.failures), ensemble.healthy) == ([0], [1, 2])
    for member, model, own, steps in zip(models, alone, rows, [5, 18, 10], strict=True):
        trainer = td.Trainer(model, F.cross_entropy)
        trainer.fit((x[own], y[own]), steps=steps, batch_size=8, shuffle=False, progress=False)
        assert_same(member, model)
    expected = (alone[1](x[:9]) + alone[2](x[:9])).detach() / 2
    np.testing.assert_allclose(ensemble.predict(x[:9]), expected)


def test_skipped_batches_are_each_members_own():
    x, y = data()
    x[40] = torch.nan
    ensemble = race(three(), (x, y), callbacks=[td.SkipNonFinite()], fit={"batch_size": 8})
    assert "vectorised" in ensemble.explain()
    with pytest.raises(td.NonFiniteError):
        td.Ensemble(three(), F.cross_entropy).fit((x, y))


def test_members_draw_differently_and_a_seed_repeats():
    model, train = net(nn.Dropout()), data()
    before, results = torch.get_rng_state(), []
    for _ in range(2):
        models = [copy.deepcopy(model) for _ in range(2)]
        ensemble = td.Ensemble(models, F.cross_entropy, seed=[1, 1], callbacks=[td.Mixup()])
        ensemble.fit(train, epochs=2, batch_size=16)
        assert "vectorised" in ensemble.explain()
        results.append(ensemble.predict(train[0], reduce=None))
    assert np.array_equal(*results)
    assert not np.array_equal(*results[0])
    assert torch.equal(before, torch.get_rng_state())


class Trip(td.Callback):
    def __init__(self, act):
        self.act = act

    def before_epoch(self, trainer):
        if trainer.state.epoch == 2 and trainer.seed == 2:
            self.act()


@pytest.mark.parametrize(
    ("act", "error"),
    [(lambda: signal.raise_signal(signal.SIGTERM), SystemExit), (lambda: 1 / 0, ZeroDivisionError)],
)
def test_a_resumed_ensemble_equals_an_unbroken_one(act, error, tmp_path):
    models, train = three(lambda: net(nn.Dropout(), torch.float32)), data(70, torch.float32)

    def fit(folder, act=lambda: None):
        run = td.Run(tmp_path / folder, resume=True, save_every=7)
        ensemble = td.Ensemble(
            copy.deepcopy(models), F.cross_entropy, seed=[1, 2, 3], run=run, callbacks=[Trip(act)]
        )
        rows = [np.arange(70), np.arange(60), np.arange(39)]
        ensemble.fit_one_cycle(train, train, rows=rows, epochs=4, batch_size=16)
        return ensemble

    handler = signal.getsignal(signal.SIGTERM)
    whole = fit("whole")
    with pytest.raises(error):
        fit("broken", act)
    assert signal.getsignal(signal.SIGTERM) is handler
    if error is SystemExit:
        runs = [td.Run.open(tmp_path / f"broken/member-{at}") for at in range(3)]
        assert [run.checkpoint().info["step"] for run in runs] == [8, 8, 6]
    for ours, theirs in zip(fit("broken").trainers, whole.trainers, strict=True):
        assert_same(ours.model, theirs.model, 0)
        assert ours.history.steps.equals(theirs.history.steps)


def test_predictions_scores_and_states():
    (x, y), models = data(), three()
    ensemble = td.Ensemble(models, F.cross_entropy, metrics=["accuracy"])
    ensemble.fit((x, y), epochs=2)
    outputs = torch.stack([model(x) for model in models]).detach()
    np.testing.assert_allclose(ensemble.predict(x, reduce=None), outputs)
    np.testing.assert_allclose(ensemble.predict(x, reduce="std"), outputs.std(0, correction=0))
    mean, targets = ensemble.predict((x, y), with_targets=True)
    np.testing.assert_allclose(mean, outputs.mean(0))
    np.testing.assert_array_equal(targets, y)
    accuracy = (outputs.argmax(2) == y).double().mean(1)
    np.testing.assert_allclose(ensemble.evaluate((x, y))["accuracy"], accuracy)

    other = td.Ensemble(three(), F.cross_entropy)
    other.load_state_dict(ensemble.state_dict())
    np.testing.assert_array_equal(other.predict(x), mean)
    member = ensemble.trainers[0]
    assert len(list(member.steps((x, y), steps=3, progress=False))) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: td.Ensemble(net(), F.cross_entropy), "list of modules"),
        (lambda: td.Ensemble([net()] * 2, F.cross_entropy), "share the parameter"),
        (lambda: td.Ensemble(three(), F.cross_entropy, lr=[1, 2]), "lr has 2 items"),
        (lambda: td.Ensemble(three(), optimizer="rprop", weight_decay=1), "no weight_decay"),
        (lambda: td.Ensemble(three()).fit(data(), rows=[[0], [1], [70]]), r"rows\[2\]"),
        (lambda: td.Ensemble(three()).fit(iter([data()])), "read only once"),
        (lambda: td.Ensemble(three()).fit([data()], rows=[[0]] * 3), "Rows cannot be chosen"),
        (lambda: td.Ensemble(three()).predict(data()[0], reduce="max"), "reduce='max'"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(td.TreadleError, match=message):
        call()


def test_many_processes_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(td.SettingError, match="torchrun"):
        td.Ensemble(three(), F.cross_entropy)


def test_a_fault_of_the_compiler_never_reaches_the_members(quick_compiler, monkeypatch):
    build = compiler.inductor

    def faulty(module, *arguments, **options):
        for node in module.graph.nodes:
            if node.target is torch.tanh:
                node.target = torch.sin
        module.recompile()
        return build(module, *arguments, **options)

    monkeypatch.setattr(compiler, "inductor", faulty)
    explanation = race(three(), data(), compile=True).explain()
    assert explanation.startswith("3 members vectorised, eager: cannot compile: in verification")
