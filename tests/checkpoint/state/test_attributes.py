"""State that no state_dict lists comes back on a resume, and goes back on a reset."""

import enum
import random
import sys
import warnings
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import runs_by_trainer as runs
import torch
import torch.nn.functional as F
import toys
from torch import nn

import treadle as td
from treadle.checkpoint.state import attributes, tracking
from treadle.checkpoint.state.scalar_search import find_scalars

pytestmark = pytest.mark.filterwarnings("error::treadle.TreadleWarning")
X = torch.linspace(-1, 1, 48).view(16, 3).sin()
DATA = X, X[:, :1] * 2
settings = SimpleNamespace(weight=None)
GLOBAL_WEIGHT = None
GLOBAL_CALLS = 0
GLOBAL_OPTIONS = {}


class Stage(enum.Enum):
    EARLY = 1
    LATE = 3


@dataclass(slots=True)
class Meter:
    total: float = 0.0


def counter(self):
    self.calls += 1
    return self.calls


def flag_and_text(self):
    self.on, self.text = not self.on, self.text + "x"
    return self.on + len(self.text)


def carried_tensor(self):
    self.hidden = torch.ones(2) if self.hidden is None else self.hidden * 1.1
    return self.hidden.sum()


def tensor_in_place(self):
    self.bank.data.mul_(1.1)
    return self.view.sum()


def large_tensor_in_place(self):
    self.large = getattr(self, "large", torch.zeros(2**20 + 3)).add_(1)
    return self.large[-1]


def containers(self):
    self.recent.append(len(self.seen))
    self.seen.append((torch.tensor(1.5), np.float32(2), {3}))
    self.counts[len(self.seen) % 3] += 1
    self.groups["a"].append(1.0)
    return sum(self.recent) + self.counts[0] + self.groups["b"][0] + len(self.groups["a"])


def created_and_deleted(self):
    if hasattr(self, "text"):
        del self.text
        self.made, self.kind = {"array": np.ones(2), "queue": deque([1], 2)}, torch.float64
    self.made["array"] += 1
    self.made["queue"].append(self.made["array"][0])
    return torch.tensor(sum(self.made["queue"]), dtype=self.kind).float()


def generators(self):
    self.late = getattr(self, "late", None) or np.random.default_rng(1)
    draws = self.python.random(), self.numpy[0].random(), self.late.random()
    return sum(draws) + torch.rand((), generator=self.torch)


def helpers(self):
    self.meter.total += 1
    self.options = SimpleNamespace(scale=self.options.scale * 1.1)
    self.mixed["count"] += 1
    return self.meter.total + self.options.scale + self.mixed["function"](self.mixed["count"])


def stage(self):
    before, self.stage = self.stage, Stage.LATE
    return before.value


def target_network(self):
    self.targets[0].bias.data.add_(1)
    return self.targets[0].bias.detach().sum()


def shared_record(self):
    if not self.seen:
        self.current = {"calls": 0, "sum": torch.zeros(1)}
        self.seen += [self.current, (self.current["sum"], self.current["sum"])]
    self.current["calls"] += 1
    self.seen[1][0].add_(1)
    return self.seen[0]["calls"] + self.current["sum"][0] + self.seen[1][1][0]


def shared_with_a_setting(self):
    self.calls += 1
    if self.calls == 1:
        self.hidden = self.bank
    if self.calls > 7:  # The checkpoints before this see no change in `bank`.
        self.hidden += 1
    return self.bank.sum()


HABITS = [
    counter, flag_and_text, carried_tensor, tensor_in_place, large_tensor_in_place, containers,
    created_and_deleted, generators, helpers, stage, target_network, shared_record,
    shared_with_a_setting,
]  # fmt: skip


class Habits:
    calls = 0

    def prepare_habits(self):
        self.on, self.text, self.hidden, self.stage = False, "", None, Stage.EARLY
        self.bank = torch.ones(4)
        self.view = self.bank[:2]
        self.recent, self.seen, self.counts = deque(maxlen=3), [], Counter()
        self.groups = defaultdict(lambda: [2.0])
        self.python, self.numpy = random.Random(0), [np.random.RandomState(0)]
        self.torch = torch.Generator().manual_seed(0)
        self.meter, self.options = Meter(), SimpleNamespace(scale=1.0)
        self.mixed = {"function": abs, "count": 0}
        self.targets = [nn.Linear(1, 1).requires_grad_(False)]

    def factor(self):
        return 1 + self.habit(self) / 50


class Net(nn.Linear, Habits):
    def __init__(self, habit=None):
        torch.manual_seed(0)
        super().__init__(3, 1)
        self.habit = habit
        self.prepare_habits()

    def forward(self, x):
        return super().forward(x) * (self.factor() if self.habit else 1)


class Loss(nn.Module, Habits):
    def __init__(self, chosen):
        super().__init__()
        self.habit = chosen
        self.prepare_habits()

    def forward(self, prediction, target):
        return F.mse_loss(prediction * self.factor(), target)


class Task(Habits):
    def __init__(self, chosen):
        self.habit = chosen
        self.prepare_habits()

    def __call__(self, model, batch):
        return F.mse_loss(model(batch[0]) * self.factor(), batch[1])


class OwnSupervised(td.Supervised, Habits):
    def __init__(self, chosen):
        super().__init__(F.mse_loss)
        self.habit = chosen
        self.prepare_habits()

    def call(self, *arguments):
        return super().call(*arguments) * self.factor()


HOLDERS = {
    "model": lambda habit: {"model": nn.Sequential(Net(habit)), "loss": F.mse_loss},
    "loss": lambda habit: {"model": Net(), "loss": Loss(habit)},
    "task": lambda habit: {"model": Net(), "task": Task(habit)},
    "subclass": lambda habit: {"model": Net(), "task": OwnSupervised(habit)},
}


def trainer(path=None, allow=(), **arguments):
    run = path and td.Run(path, resume=True, save_every=6, allow=allow)
    return td.Trainer(**arguments, optimizer="sgd", lr=0.02, seed=0, compile=False, run=run)


def fit(trainer, *callbacks, epochs=3, **arguments):
    options = {"batch_size": 4, "shuffle": False, "callbacks": callbacks} | arguments
    toys.fit(trainer, DATA, epochs=epochs, **options)
    return trainer


def crash(trainer, step=7, **arguments):
    with pytest.raises(runs.Crash):
        fit(trainer, runs.at_step(step, runs.crash), **arguments)


def plain(model, loss_of, before_epoch=lambda epoch: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for epoch in range(3):
        before_epoch(epoch)
        for batch in zip(*(each.split(4) for each in DATA), strict=True):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    return toys.weights(model)


def assert_resumes(path, make):
    crash(trainer(path, **make()))
    assert runs.outcome(fit(trainer(path, **make()))) == runs.outcome(fit(trainer(**make())))


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("habit", HABITS)
def test_attributes_come_back(tmp_path, holder, habit):
    assert_resumes(tmp_path, partial(HOLDERS[holder], habit))


@pytest.mark.parametrize("habit", HABITS)
def test_a_resumed_task_trains_as_a_plain_loop(tmp_path, habit):
    def make():
        arguments = HOLDERS["task"](habit)
        optimizer = torch.optim.SGD(arguments["model"].parameters(), lr=0.02)
        run = td.Run(tmp_path, resume=True, save_every=6)
        return td.Trainer(**arguments, optimizer=optimizer, compile=False, run=run)

    crash(make())
    torch.testing.assert_close(toys.weights(fit(make()).model), plain(Net(), Task(habit)))


@pytest.mark.parametrize("habit", HABITS)
def test_a_trial_a_reset_and_a_load_carry_attributes(tmp_path, habit):
    make = partial(HOLDERS["task"], habit)
    wanted, tried = runs.outcome(fit(trainer(**make()))), trainer(**make())
    tried.find_lr(DATA, steps=12, batch_size=4, divergence=None, end=1e-3)
    assert runs.outcome(fit(tried)) == wanted
    tried.reset()
    fit(tried, epochs=1).snapshot("first")
    tried.save(tmp_path / "first.pt")
    fit(tried, epochs=1).reset("first")
    assert runs.outcome(fit(tried, epochs=2)) == wanted
    (loaded := trainer(**make())).load(tmp_path / "first.pt")
    assert runs.outcome(fit(loaded, epochs=2)) == wanted


def test_a_closure_and_a_bound_method_come_back(tmp_path):
    def closure():
        calls = 0

        def loss(prediction, target, scales):
            nonlocal calls
            calls += 1
            scales.append(scales[-1] * 1.01)
            return F.mse_loss(prediction * scales[-1], target + calls / 9)

        return {"model": Net(), "loss": partial(loss, scales=[1.0])}

    assert_resumes(tmp_path / "closure", closure)
    assert_resumes(tmp_path / "method", lambda: {"model": Net(), "loss": Loss(counter).forward})


def test_globals_and_class_attributes_come_back(tmp_path, monkeypatch):
    def make():
        monkeypatch.setattr(this, "GLOBAL_CALLS", 0)
        monkeypatch.setattr(this, "GLOBAL_OPTIONS", {"scale": 1.0})

        class Shared(nn.Module):
            calls = 0

            def forward(self, prediction, target):
                global GLOBAL_CALLS
                GLOBAL_CALLS += 1
                type(self).calls += 2
                shift = (GLOBAL_CALLS + self.calls) / 50
                return F.mse_loss(prediction * GLOBAL_OPTIONS["scale"], target + shift)

        rise = toys.callback(before_epoch=lambda t: GLOBAL_OPTIONS.update(scale=t.state.epoch + 1))
        return {"model": Net(), "loss": Shared(), "callbacks": [rise]}

    assert_resumes(tmp_path, make)


def test_a_cache_comes_back_with_its_length(tmp_path):
    def grow(self):
        self.calls += 1
        if self.calls > getattr(self, "length", 0):
            self.length = 2 * self.calls
            self.register_buffer("table", torch.arange(self.length + 1.0), persistent=False)
        return self.table[self.calls]

    assert_resumes(tmp_path, partial(HOLDERS["model"], grow))


def read_global(prediction, target):
    return F.mse_loss(prediction, target + GLOBAL_WEIGHT.tensor)


def read_through_a_module(prediction, target):
    return F.mse_loss(prediction, target + this.settings.weight.tensor)


this = sys.modules[__name__]


@pytest.mark.parametrize("place", ["closure", "global", "module", "tensor", "list", "class"])
def test_a_scalar_comes_back_wherever_it_is(tmp_path, monkeypatch, place):
    def make():
        unused, scalar = td.Scalar(9.0), td.Scalar(0.0)
        model, tensor = Net(), scalar.tensor
        monkeypatch.setattr(this, "GLOBAL_WEIGHT", scalar if place == "global" else unused)
        monkeypatch.setattr(settings, "weight", scalar if place == "module" else unused)
        model.scalars = [unused, scalar] if place == "list" else []

        class Held:
            weight = scalar

            def __call__(self, prediction, target):
                return F.mse_loss(prediction, target + self.weight.tensor)

        loss = {
            "closure": lambda p, y: F.mse_loss(p, y + scalar.value),
            "global": read_global,
            "module": read_through_a_module,
            "tensor": lambda p, y: F.mse_loss(p, y + tensor),
            "list": lambda p, y: F.mse_loss(p, y + model.scalars[1].tensor),
            "class": Held(),
        }[place]
        return trainer(tmp_path, model=model, loss=loss), scalar

    def train(crashing):
        made, scalar = make()
        for state in made.steps(DATA, epochs=3, batch_size=4, shuffle=False, progress=False):
            if state.step % 4 == 0:
                scalar.value += 0.5
            if state.step == crashing:
                break
        return made

    train(6)
    shift = SimpleNamespace()
    wanted = plain(
        Net(),
        lambda model, batch: F.mse_loss(model(batch[0]), batch[1] + shift.value),
        lambda epoch: setattr(shift, "value", epoch / 2),
    )
    torch.testing.assert_close(toys.weights(train(None).model), wanted)


def test_a_scheduled_scalar_keeps_its_peak():
    beta = td.Scalar(2.0, name="beta")
    made = trainer(model=Net(), loss=lambda p, y: beta.tensor * F.mse_loss(p, y))
    fit(made, td.Snapshots(5), schedule={beta: td.Cosine()}).reset("step-10")
    assert beta.value == 2


class Cooling(td.Callback):
    def before_epoch(self, trainer):
        trainer.model.temperature *= 0.5


def cooled(path, temperature, allow=(), other=1):
    model = Net(lambda self: self.temperature * self.other)
    model.temperature, model.other = temperature, other
    return trainer(path, allow, model=model, loss=F.mse_loss, callbacks=[Cooling()])


def test_an_edited_starting_value_is_named_or_kept(tmp_path):
    for name in ("named", "kept"):
        crash(cooled(tmp_path / name, 8.0))
    with pytest.warns(td.TreadleWarning, match=r"starts model\.temperature from other values"):
        model = fit(cooled(tmp_path / "named", 80.0, other=2)).model
    assert (model.temperature, model.other) == (1, 2)
    assert fit(cooled(tmp_path / "kept", 80.0, "attributes")).model.temperature == 40


def test_an_edit_between_fits_is_named(tmp_path):
    def script(second, *callbacks):
        made = fit(cooled(tmp_path, 8.0), epochs=1)
        assert made.model.temperature == 4
        made.model.temperature = second
        return fit(made, *callbacks)

    with pytest.raises(runs.Crash):
        script(16.0, runs.at_step(7, runs.crash))
    with pytest.warns(td.TreadleWarning, match=r"model\.temperature"):
        assert script(6.0).model.temperature == 2


def test_a_load_names_the_setting_that_it_replaces(tmp_path):
    fit(cooled(None, 8.0)).save(tmp_path / "saved")
    with pytest.warns(td.TreadleWarning, match=r"replaces the values .* model\.temperature"):
        cooled(None, 5.0).load(tmp_path / "saved")


def test_a_reset_leaves_what_was_set_by_hand():
    made = fit(cooled(None, 8.0))
    made.model.other = 3
    made.reset()
    assert (made.model.temperature, made.model.other) == (8, 3)


def test_keeping_the_best_weights_leaves_attributes_alone():
    made = cooled(None, 8.0)
    fit(made, td.KeepBest("train_loss", "max"))
    assert (made.history.best_step, made.model.temperature) == (4, 1)


def test_what_before_fit_set_and_the_fit_undid_stays_undone(tmp_path):
    class Later(td.Callback):
        def before_fit(self, trainer):
            trainer.model.on = True

        def after_epoch(self, trainer):
            trainer.model.on = False

    def make():
        return {"model": Net(lambda self: self.on), "loss": F.mse_loss, "callbacks": [Later()]}

    assert_resumes(tmp_path, make)


def test_what_cannot_be_stored_is_named_at_the_save_and_at_the_resume(tmp_path):
    def stash(self):
        self.posterior = torch.distributions.Normal(0.0, 1.0)
        return counter(self)

    crashed = trainer(tmp_path, **HOLDERS["model"](stash))
    with pytest.warns(td.TreadleWarning, match=r"model\.0\.posterior changed") as caught:
        crash(crashed)
    assert len(caught) == 1
    with pytest.warns(td.TreadleWarning, match=r"model\.0\.posterior, which cannot be restored"):
        resumed = fit(trainer(tmp_path, **HOLDERS["model"](stash)))
    assert runs.outcome(resumed) == runs.outcome(fit(trainer(**HOLDERS["model"](stash))))


def test_a_task_that_saves_itself_is_believed(tmp_path):
    class Scheduled(Task):
        def __init__(self):
            super().__init__(lambda self: self.inner.step() or self.inner.last_epoch)
            self.inner = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
            self.inner.optimizer.step()

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)

    assert_resumes(tmp_path / "saved", lambda: {"model": Net(), "task": Scheduled()})
    del Scheduled.state_dict
    with pytest.warns(td.TreadleWarning, match=r"task\.inner changed"):
        fit(trainer(tmp_path / "unsaved", model=Net(), task=Scheduled()))


def test_a_tensor_that_was_too_large_to_copy_is_named_on_a_reset(monkeypatch):
    monkeypatch.setattr(tracking.Changes, "copied_bytes", 0)
    made = fit(trainer(**HOLDERS["task"](tensor_in_place)))
    with pytest.warns(td.TreadleWarning, match=r"task\.bank, task\.view could not be set"):
        made.reset()


def test_torchs_own_layers_bring_no_warning_and_no_stale_weights(tmp_path):
    class Recurrent(nn.LSTM):
        def forward(self, x):
            result, state = super().forward(x, getattr(self, "state", None))
            self.state = tuple(each.detach() for each in state)
            return result

    def make():
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            normed = nn.utils.weight_norm(nn.Linear(4, 4))
        model = nn.Sequential(Recurrent(3, 4), normed, nn.LazyLinear(1))
        return trainer(path, model=model, loss=F.mse_loss, callbacks=[td.EMA(0.5)])

    path = tmp_path
    crash(make(), valid=DATA)
    resumed, path = fit(make(), valid=DATA), None
    assert runs.outcome(resumed) == runs.outcome(fit(make(), valid=DATA))


def test_a_compiled_step_reads_the_restored_scalar(tmp_path, quick_compiler):
    def make(path):
        beta, run = td.Scalar(1.0), path and td.Run(path, resume=True, save_every=6)
        halve = toys.callback(before_epoch=lambda trainer: setattr(beta, "value", beta.value / 2))

        def task(model, batch):
            return beta.tensor * F.mse_loss(model(batch[0]), batch[1])

        return td.Trainer(Net(), task=task, callbacks=[halve], seed=0, compile=True, run=run)

    crash(make(tmp_path))
    assert runs.outcome(fit(make(tmp_path))) == runs.outcome(fit(make(None)))


def test_another_number_of_ranks_keeps_only_what_they_shared(tmp_path):
    states = []
    for start in (1.0, 2.0):
        model = Net(lambda self: counter(self) * carried_tensor(self))
        model.hidden = torch.full((2,), start)
        states.append(fit(trainer(model=model, loss=F.mse_loss)).state_dict()["attributes"])
    shared = attributes.common(states)
    assert [entry["place"] for entry in shared["changed"]] == ["model.calls"]
    assert [entry["place"] for entry in shared["lost"]] == ["model.hidden"]


def test_the_search_for_scalars_runs_none_of_the_users_code():
    class Lazy(dict):
        def items(self):
            calls.append("items")
            return super().items()

    calls, model, scalar = [], Net(), td.Scalar()
    model.table = Lazy(a=scalar)
    assert find_scalars({"model": model}) == {"model.table.a": scalar}
    assert not calls


def augmented():
    noise = np.random.default_rng(0)
    return {"callbacks": [td.Augment(lambda x: x * noise.uniform(0.5, 1.5))]}


def own_transform():
    class Jitter(td.Transform):
        calls, generator = 0, torch.Generator().manual_seed(0)

        def attach(self, model, task):
            self.model = model

        def on_batch(self, batch, training):
            self.calls += 1
            return batch[0] + torch.rand((), generator=self.generator) / self.calls, batch[1]

    return {"callbacks": [Jitter()]}


def nested_settings():
    options = {"shift": 0.0}

    def loss(prediction, target, everything, seen=[0]):  # noqa: B006
        seen[0] += 1
        return F.mse_loss(prediction, target + everything[0]["shift"] + seen[0] / 20)

    rise = toys.callback(after_epoch=lambda _: options.update(shift=options["shift"] + 1))
    return {"loss": partial(loss, everything=(options,)), "callbacks": [rise]}


def counting_function():
    class Scaled(torch.autograd.Function):
        calls = 0

        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            Scaled.calls += 1
            return gradient / Scaled.calls

    return {"loss": lambda prediction, target: F.mse_loss(Scaled.apply(prediction), target)}


class Fading:
    calls = 0

    def __call__(self, *arguments):
        self.calls += 1
        return arguments[-1] / self.calls


def hooked():
    model = Net()
    model.register_forward_hook(Fading())
    model.weight.register_hook(Fading())
    return {"model": model}


def counting_optimizer():
    class Slowing(torch.optim.SGD):
        calls = 0

        def step(self):
            self.calls += 1
            self.param_groups[0]["params"][0].grad.div_(self.calls)
            super().step()

    return {"optimizer": Slowing}


@pytest.mark.parametrize(
    "place",
    [augmented, own_transform, nested_settings, counting_function, hooked, counting_optimizer],
)
def test_state_around_the_model_comes_back_and_is_left_by_no_diagnosis(tmp_path, place):
    def make(path=None):
        run = path and td.Run(path, resume=True, save_every=6)
        arguments = {"model": Net(), "loss": F.mse_loss, "optimizer": "sgd"} | place()
        return td.Trainer(**arguments, lr=0.02, seed=0, compile=False, run=run)

    wanted = runs.outcome(fit(make()))
    crash(make(tmp_path))
    assert runs.outcome(fit(make(tmp_path))) == wanted
    tried = make()
    tried.find_lr(DATA, steps=12, batch_size=4, divergence=None, end=1e-3)
    tried.summary(DATA)
    with tried.trial():
        fit(tried)
    assert runs.outcome(fit(tried)) == wanted


def test_a_hook_that_a_resume_lacks_is_named(tmp_path):
    def make():
        def add(trainer):
            if trainer.state.epoch == 1:
                trainer.model.register_forward_hook(lambda module, inputs, output: 2 * output)

        callbacks = [toys.callback(after_epoch=add)]
        return trainer(tmp_path, model=Net(), loss=F.mse_loss, callbacks=callbacks)

    crash(make())
    with pytest.warns(td.TreadleWarning, match=r"model\.<hook .*cannot be restored"):
        fit(make())
