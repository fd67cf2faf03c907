"""A graph break costs only its own statement, and changes nothing that a fit does."""

import copy
import functools
import inspect
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiered import (
    NO_REGION,
    REGIONS,
    OwnAdamW,
    assert_compiled_means_the_same,
    assert_same,
    fit,
    quick,
    rows,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import treadle as td
from treadle.compile import backward, cost_model, regions
from treadle.compile.internals import compiler

pytestmark = quick


@pytest.fixture(autouse=True)
def every_region_pays(monkeypatch):
    monkeypatch.setattr(regions, "CALL", 0)


def compiled_regions(trainer):
    explained = trainer.explain()
    assert explained.startswith(REGIONS) or NO_REGION in explained, explained
    return int(explained.partition(":")[0].partition(", in ")[2].partition(" ")[0] or 0)


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6).double(), nn.Linear(6, 6).double()
        self.head, self.calls, self.seen = nn.Linear(6, 3).double(), 0, []


class Talkative(Layers):
    def forward(self, x):
        x = self.first(x).tanh()
        self.calls += 1
        self.seen.append(x.mean().item())
        print("forward")
        if np.random.rand() < 2 and self.calls > 7:
            x = self.second(x).sin()
        return self.head(x)


def test_side_effects_happen_once_and_a_late_branch_is_compiled(capsys):
    model = Talkative()
    twin, data = copy.deepcopy(model), rows()
    trainer = fit(model, data, compile=True)
    printed = capsys.readouterr().out.count("forward")
    fit(twin, data, compile=False)
    assert printed == capsys.readouterr().out.count("forward")
    assert model.calls == twin.calls == 12
    assert model.seen == pytest.approx(twin.seen)
    assert_same(model, twin)
    assert compiled_regions(trainer) == 3
    assert '(`print("forward")`) prints or logs' in trainer.explain()
    assert all("forward" not in vars(module) for module in model.modules())


def test_a_wrong_graph_on_a_late_branch_is_never_used(monkeypatch, caplog):
    build = compiler.inductor

    def wrong(graph, *arguments):
        for node in graph.graph.find_nodes(op="call_method", target="sin"):
            node.target = "cos"
        graph.recompile()
        return build(graph, *arguments)

    monkeypatch.setattr(compiler, "inductor", wrong)
    assert_compiled_means_the_same(Talkative(), REGIONS)
    assert "differed from eager's" in caplog.text


class Routed(Layers):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6).double() for _ in range(2))

    def forward(self, x):
        x = self.first(x)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            chosen = (x[:, 0] > 0) == number
            if chosen.any():
                mixed[chosen] += F.dropout(expert(x[chosen]), 0.0).tanh()
        return self.head(mixed)


def routed_batches():
    return [rows(count) for count in (9, 12, 7, 14, 10, 1, 13, 8)]


def test_sizes_that_depend_on_the_data_do_not_keep_compiling(compiles):
    data = routed_batches()
    assert_compiled_means_the_same(Routed(), REGIONS, data, steps=8, accumulate=2)
    assert 2 < len(compiles) < 8


def test_a_resumed_run_makes_the_same_calls(tmp_path):
    class Dropping(Layers):
        def forward(self, x):
            x = F.dropout(self.first(x), 0.3)  # Compiled code draws other masks.
            if x.sum() > 0:
                x = F.dropout(self.second(x), 0.3)
            return self.head(x)

    class Stop(td.Callback):
        def after_step(self, trainer):
            if trainer.state.step in stops:
                stops.remove(trainer.state.step)
                raise KeyboardInterrupt

    data, unbroken, stops = routed_batches(), Dropping(), {3, 4, 8}
    start = copy.deepcopy(unbroken)
    assert compiled_regions(fit(unbroken, data, compile=True, optimizer="sgd")) > 1
    for _ in range(4):
        model, run = copy.deepcopy(start), td.Run(tmp_path, resume=True, save_every=1)
        try:
            fit(model, data, compile=True, optimizer="sgd", run=run, callbacks=[Stop()])
        except KeyboardInterrupt:
            continue
    assert_same(model, unbroken, 0)


def test_a_result_that_is_not_used_gives_no_gradient():
    class Unused(Layers):
        def forward(self, x):
            x = self.first(x)
            spare = (0 * self.second(x)).sqrt().sum()  # Its slope is infinite.
            if spare > 1:
                x = x + spare
            return self.head(x)

    model = Unused()
    before = model.second.weight.clone()
    assert_compiled_means_the_same(model, REGIONS)
    assert torch.equal(model.second.weight, before)


def test_a_loss_that_a_module_keeps_has_its_gradient():
    class Keeping(Layers):
        def forward(self, x):
            x = self.first(x)
            self.penalty = self.second(x).square().mean()
            return self.head(x)

    def task(model, batch):
        loss = F.cross_entropy(model[0](batch[0]), batch[1])
        return loss + model[0].penalty if loss > 0 else loss

    assert_compiled_means_the_same(nn.ModuleList([Keeping()]), REGIONS, loss=None, task=task)


@pytest.mark.parametrize("start", [0, 8])
def test_a_region_can_be_differentiated_twice(start):
    def task(model, batch, *, step):
        x = batch[0].detach().requires_grad_()
        loss = F.cross_entropy(model(x), batch[1])
        if step >= start:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return loss

    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3)).double()
    assert_compiled_means_the_same(model, REGIONS, loss=None, task=task)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


class Penalised(Layers):
    """From its eighth call on, it differentiates a gradient of `inner`, after `disturb`."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.register_buffer("centre", torch.zeros(6).double())
        self.register_buffer("table", torch.randn(99, 6).double())
        if kind == "spectral norm":
            nn.utils.parametrizations.spectral_norm(self.second)

    def forward(self, x):
        start = self.first(x)
        x = start * 2
        self.calls += 1
        with sdpa_kernel(SDPBackend.MATH):
            y = self.inner(x)
        if self.calls > 7:
            self.disturb(x)
            for part in y.unbind(1)[:2]:
                y = y + torch.autograd.grad(part.sum(), start, create_graph=True)[0].square()
        print(end="")
        return self.head(y)

    def inner(self, x):
        x = self.second(x - self.centre + self.table[0]).sin()
        if self.kind == "attention":
            x = F.scaled_dot_product_attention(*[x[None, None]] * 3)[0, 0]
        if self.kind == "checkpoint":
            x = checkpoint(torch.sin, x, use_reentrant=False)
        return Cube.apply(x).sin() if self.kind == "function" else x

    def disturb(self, x):
        if self.kind == "activation":
            x.relu_()
        if self.kind == "buffer":
            self.centre.data.add_(1)
        if self.kind == "table":
            self.table.data.add_(1)


@pytest.mark.parametrize(
    "kind", ["activation", "buffer", "spectral norm", "attention", "checkpoint", "function"]
)
def test_a_late_second_derivative_is_of_the_forward_pass_that_was_made(kind):
    assert_compiled_means_the_same(Penalised(kind), REGIONS, steps=9)


def test_a_table_that_is_too_large_to_copy_is_read_eagerly(monkeypatch, compiles):
    monkeypatch.setattr(backward, "CHEAP_TO_COPY", 100)
    assert_compiled_means_the_same(Penalised("table"), REGIONS, steps=9)
    assert not any("table" in each.code and "linear" in each.code for each in compiles)


def test_an_item_is_read_before_the_call_that_is_added_to_it():
    class Summing(Layers):
        def forward(self, x):
            parts = self.parts = {"sum": self.first(x) * 2}
            parts["sum"] += self.replace(x)
            return self.head(parts["sum"])

        def replace(self, x):
            self.parts["sum"] = self.first(x).cos()
            return self.second(self.parts["sum"]) if x.any() else 0

    assert_compiled_means_the_same(Summing(), REGIONS, steps=7)


def test_a_tensor_may_be_overwritten_after_its_region():
    class Overwriting(Layers):
        def forward(self, x):
            x = self.first(x)
            y = (x + 1).sin()
            x.relu_()
            return self.head(x + y) if x.sum() >= 0 else None

    assert_compiled_means_the_same(Overwriting(), REGIONS)


@pytest.mark.parametrize("edit", ["replace", "reload", "override"])
@pytest.mark.parametrize("breaks", [False, True])
def test_a_method_that_is_edited_between_fits_is_followed(edit, breaks):
    def trained(compile):
        class Base(Layers):
            def activate(self, x):
                return x.tanh()

        class Edited(Base):
            def forward(self, x):
                x = self.activate(self.first(x))
                if breaks:
                    print(end="")
                return self.head(x)

        def activate(self, x):
            return x.cos()

        torch.manual_seed(0)
        trainer = fit(model := Edited(), rows(), compile=compile)
        if edit == "reload":
            Base.activate.__code__ = activate.__code__
        else:
            (Base if edit == "replace" else Edited).activate = activate
        trainer.fit(rows(), batch_size=8, progress=False)
        return model

    assert_same(trained(True), trained(False))


@pytest.mark.parametrize("unseen", [False, True])
def test_what_a_backward_pass_recomputes_from_may_be_overwritten_late(monkeypatch, unseen):
    def recomputing(graph, inputs, *_):
        options = {"fw_compiler": boxed_nop, "partition_fn": min_cut_rematerialization_partition}
        return aot_autograd(**options)(graph, inputs)

    class Centring(Layers):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(12).double()[::2])

        def forward(self, x):
            x = self.first(x)
            print(end="")
            y = self.head((x - self.centre).sin())
            self.calls += 1
            if y.any() and self.calls > 7:
                (self.centre.data if unseen else self.centre).add_(1)
                (x.data if unseen else x).relu_()
            return y

    monkeypatch.setattr(compiler, "inductor", recomputing)
    assert_compiled_means_the_same(Centring(), REGIONS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_repeats_its_own_draws(reentrant):
    class Checkpointed(Layers):
        def __init__(self):
            super().__init__()
            self.drop = nn.Sequential(nn.Dropout(0.5), self.second)

        def forward(self, x):
            x = self.first(x)
            print(end="")
            x = checkpoint(self.noisy, x, use_reentrant=reentrant)
            x = checkpoint(self.drop.forward, x, use_reentrant=reentrant) if x.any() else x
            return self.head(x)

        def noisy(self, x):
            return self.drop(x) if x.isfinite().all() else x

    assert_compiled_means_the_same(Checkpointed(), REGIONS)


def test_a_batch_with_an_odd_object_is_compiled_from_its_tensors_on():
    class Sample:
        def __init__(self):
            self.features, self.name = rows(4)[0], str(random.random())

    class Reading(Layers):
        def forward(self, sample):
            self.seen.append(sample.name)
            x = sample.features
            return self.head(self.first(x).tanh())

    data, model = [(Sample(), rows(4)[1]) for _ in range(12)], Reading()
    twin = copy.deepcopy(model)
    assert compiled_regions(fit(model, data, compile=True, optimizer=OwnAdamW)) == 1
    fit(twin, data, compile=False, optimizer=OwnAdamW)
    assert_same(model, twin)
    assert model.seen == twin.seen


def test_a_method_that_forward_calls_is_divided_too(compiles):
    class Helped(Layers):
        def forward(self, x):
            return self.decode(self.second(x @ self.first.weight.T))

        def decode(self, x):
            x = x.tanh() if x.max() > 1 else x
            return self.head(x.sin()).cos()

    model = Helped()
    twin, data = copy.deepcopy(model), rows()
    trainer = fit(model, data, compile=True)
    fit(twin, data, compile=False)
    assert_same(model, twin)
    assert "decode" not in vars(model)
    assert compiled_regions(trainer) == 2
    assert any(node.target == "cos" for graph in compiles for node in graph.graph.nodes)


@pytest.mark.parametrize("kind", ["plain", "recomputing", "registering"])
def test_a_decorated_forward_is_divided_if_its_decorator_cannot_tell(kind, compiles):
    def plain(function):
        @functools.wraps(function)
        def wrapper(self, x, *, gain=2):
            function.calls += 1
            return function(self, x) * gain

        function.calls = 0
        return wrapper

    def recomputing(function):
        @functools.wraps(function)
        def wrapper(self, x):
            return checkpoint(lambda x: function(self, x), x, use_reentrant=False)

        return wrapper

    def registering(function):
        @functools.wraps(function)
        def wrapper(self, x):
            return function(self, x) * gains.get(function, 1)

        gains = {function: 2}
        return wrapper

    class Decorated(Layers):
        @torch.enable_grad()
        @{"plain": plain, "recomputing": recomputing}.get(kind, registering)
        def forward(self, x):
            x = self.first(x).cos()
            print(end="")
            return x[:, :3]

    assert_compiled_means_the_same(Decorated(), REGIONS, steps=6)
    found = any(node.target == "cos" for graph in compiles for node in graph.graph.nodes)
    assert found == (kind == "plain")
    assert kind != "plain" or inspect.unwrap(Decorated.forward).calls >= 12


def test_a_loss_inside_the_model_keeps_its_weight_under_accumulation():
    class Scoring(Layers):
        def forward(self, x, y):
            x = self.head(self.first(x))
            loss = (F.cross_entropy(x, y, reduction="none") * (y > 0)).sum() / (y > 0).sum()
            if y.sum() % 2:
                self.seen.append(float(self.second(self.first.bias).sum() / 2 + x.sum() / 3))
            return loss

    data = [(rows(6)[0], torch.tensor([1, *torch.randint(3, (5,))])) for _ in range(8)]
    settings = {"loss": None, "task": lambda model, batch: model(*batch), "accumulate": 2}
    assert_compiled_means_the_same(Scoring(), REGIONS, data, **settings)


def test_the_layers_of_a_sequential_stay_together_around_a_break(compiles):
    class Clipped(nn.Module):
        def forward(self, x):
            return x / 2 if x.max() > 1 else x

    model = nn.Sequential(
        nn.Linear(4, 6), nn.Tanh(), Clipped(), nn.Tanh(), nn.Linear(6, 3)
    ).double()
    trainer = fit(model, rows(), compile=True)
    assert [len(graph.graph.find_nodes(op="placeholder")) for graph in compiles[:2]] == [3, 3]
    count = len(compiles)
    trainer.fit(rows(), steps=12, batch_size=4, progress=False)
    assert len(compiles) == count


def test_a_small_region_is_not_compiled(monkeypatch):
    monkeypatch.undo()
    stood_in = []
    model = Talkative()
    model.register_forward_pre_hook(lambda *_: stood_in.append("forward" in vars(model)))
    assert fit(model, rows(), compile=True).explain().startswith("eager: test_regions.py")
    assert any(stood_in)
    assert not stood_in[-1]


def test_auto_compiles_between_graph_breaks_only_for_a_longer_job(monkeypatch):
    monkeypatch.setattr(cost_model, "break_even", lambda *_: 3)
    assert "too few updates" in fit(Talkative(), rows(), steps=3).explain()
    assert compiled_regions(fit(Talkative(), rows(), steps=30))


class Branching(Layers):
    def forward(self, x):
        x = self.first(x)
        self.calls += 1
        if x.isfinite().all() and self.calls % 4 == 3:
            return self.head(x)
        return self.head(self.second(x))


def logging_task(model, batch):
    loss = F.cross_entropy(model(batch[0]), batch[1])
    return td.Output(loss, logs={"seen": loss.item()})


def test_a_compiled_optimizer_follows_schedules_and_leaves_out_what_has_no_gradient():
    class Freeze(td.Callback):
        def after_step(self, trainer):
            trainer.optimizer.param_groups[0]["lr"] *= 0.9
            trainer.model.first.bias.requires_grad_(trainer.state.step < 9)

    def run(model, compile):
        callbacks = [average := td.EMA(0.5), Freeze()]
        settings = {"loss": None, "task": logging_task, "clip": 0.1, "callbacks": callbacks}
        return fit(model, data, compile=compile, **settings), average.weights()

    model, data = Branching(), rows()
    twin = copy.deepcopy(model)
    (trainer, average), (eager, wanted) = run(model, True), run(twin, False)
    assert "the optimizer is compiled" in trainer.explain()
    assert_same(model, twin)
    torch.testing.assert_close(average, wanted, rtol=0, atol=1e-8)
    assert trainer.history.step_columns()["seen"] == pytest.approx(
        eager.history.step_columns()["seen"]
    )


def test_a_transform_with_a_graph_break_costs_only_the_optimizer():
    class Halving(td.Transform):
        def on_gradients(self, gradients, norm):
            return {name: each / 2 for name, each in gradients.items()} if norm > 0.5 else gradients

    settings = {"callbacks": lambda: [Halving()], "optimizer": "sgd"}
    assert_compiled_means_the_same(Branching(), f"{REGIONS}, in", **settings)


def test_regions_run_under_autocast():
    model, (x, y) = Talkative().float(), rows()
    twin, settings = copy.deepcopy(model), {"precision": "bf16", "optimizer": "sgd", "clip": 1.0}
    assert compiled_regions(fit(model, (x.float(), y), compile=True, **settings)) == 3
    fit(twin, (x.float(), y), compile=False, **settings)
    assert_same(model, twin, 1e-6)


def test_each_phase_has_its_own_regions():
    def criticize(model, batch):
        return model["critic"](model["maker"](batch[0]).detach()).square().mean()

    def make(model, batch):
        return F.cross_entropy(model["critic"](model["maker"](batch[0])), batch[1])

    critic = nn.Sequential(nn.Linear(3, 4).double(), Branching())
    model = nn.ModuleDict({"maker": Branching(), "critic": critic})
    task = td.Phases(critic=td.Phase(criticize, "critic"), maker=td.Phase(make, "maker"))
    settings = {"loss": None, "task": task, "optimizer": "sgd"}
    assert_compiled_means_the_same(model, f"critic: {REGIONS}, in", **settings)


def test_a_lone_large_matmul_is_a_region_where_the_blas_is_slow(monkeypatch):
    class Wide(nn.Linear):
        def forward(self, x):
            return super().forward(x) if x.any() else x

    monkeypatch.setattr(regions, "CALL", 1.5e-4)
    monkeypatch.setattr(regions, "blas_is_slow", lambda: slow)
    for slow in (False, True):
        model = nn.Sequential(nn.Linear(1024, 256), Wide(256, 3)).double()
        trainer = fit(model, [rows(64, (1024,))], steps=8, compile=True)
        assert compiled_regions(trainer) == slow


@pytest.mark.parametrize("start", [0, 7])
def test_a_weight_that_is_swapped_around_its_layer_is_differentiated_as_in_eager_mode(start):
    class BinaryConnect(Layers):
        def forward(self, x):
            print("forward")
            x, self.calls, real = self.first(x), self.calls + 1, self.second.weight.data
            if self.calls > start:
                self.second.weight.data = real.sign()
            x = self.second(x)
            self.second.weight.data = real
            return self.head(x)

    assert_compiled_means_the_same(BinaryConnect(), "eager")
