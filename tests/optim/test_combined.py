import copy
import math

import pytest
import torch
import torch.nn.functional as F
import toys
from jobs import on_ranks  # noqa: F401
from torch import nn, optim
from two_optimizers import ADAM, SGD, X, Y, fit, make, mlp, on_a_rank

import treadle as td
from treadle.errors import NonFiniteError, RunError, SettingError, TreadleWarning


def built(model):
    first = optim.SGD(model[0].parameters(), 0.1, momentum=0.9)
    return [first, optim.Adam(model[2].parameters(), 0.01)]


def by_hand(optimizers_for=built, clip=math.inf, scheduler=None):
    optimizers = optimizers_for(model := mlp())
    schedulers = [scheduler(each) for each in optimizers] if scheduler else []
    for x, y in 2 * list(zip(X.split(8), Y.split(8), strict=True)):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        for each in (*optimizers, *schedulers):
            each.step()
    return model


def assert_same(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=tolerance)


def owners(trainer):
    groups = trainer.optimizer.param_groups
    found = {p: group["optimizer"] for group in groups for p in group["params"]}
    return {name: found[p] for name, p in trainer.model.named_parameters()}


@pytest.mark.parametrize(
    "specs",
    [
        built,
        lambda model: [SGD, ADAM],
        lambda model: [ADAM, SGD],
        lambda model: [lambda rest: optim.Adam(rest, 0.01), built(model)[0]],
        lambda model: [lambda given: optim.SGD(given[:2], 0.1, momentum=0.9), ADAM],
    ],
)
def test_each_form_trains_as_a_plain_loop(specs):
    model = mlp()
    assert_same(fit(make(specs(model), model)), by_hand())


def test_schedule_clipping_and_accumulation_follow_a_plain_loop():
    def one_cycle(optimizer):
        return optim.lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], total_steps=6)

    found = fit(make(clip=0.1, accumulate=2), batch_size=4, schedule=td.OneCycle())
    assert_same(found, by_hand(clip=0.1, scheduler=one_cycle), 1e-7)


def test_a_torch_scheduler_scales_each():
    def halving(optimizer):
        return optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    found = fit(make(), schedule=td.TorchSchedule(halving, every="step"))
    assert_same(found, by_hand(scheduler=halving))


@pytest.mark.filterwarnings("ignore::treadle.errors.TreadleWarning")
def test_a_compiled_model_trains_alike(quick_compiler):
    assert_same(fit(make(compile=True)), by_hand())


@pytest.mark.parametrize(
    ("specs", "lr", "expected"),
    [
        ([SGD, ADAM], 0.5, [0.5, 0.05]),
        ([SGD, "adam"], 0.5, [0.5, 0.5]),
        ([SGD, "adadelta"], None, [0.1, 1.0]),
        ([td.Optimizer("sgd", parameters="0"), ADAM], 0.5, [0.5, 0.01]),
    ],
)
def test_lr_is_the_first_optimizers(specs, lr, expected):
    groups = make(specs, lr=lr).optimizer.param_groups
    assert [group["lr"] for group in groups] == pytest.approx(expected)


def test_built_optimizers_go_on_in_a_second_trainer():
    optimizers = built(model := mlp())
    fit(first := make(optimizers, model), epochs=1)
    assert_same(fit(make(optimizers, model), epochs=1), by_hand())
    with pytest.raises(SettingError, match="joined another trainer"):
        fit(first)


def test_a_copy_steps_by_itself():
    fit(trainer := make(), epochs=1)
    model, optimizer = copy.deepcopy((trainer.model, trainer.optimizer))
    assert_same(fit(make(optimizer, model), epochs=1), by_hand())


def test_a_step_that_is_not_finite_reaches_neither():
    fit(trainer := make())
    before = copy.deepcopy(trainer.state_dict(["model", "optimizer"]))
    with pytest.raises(NonFiniteError):
        trainer.fit((X, Y * math.nan), progress=False)
    after = trainer.state_dict(["model", "optimizer"])
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
    states = (each["optimizer"]["state"] for each in (after, before))
    torch.testing.assert_close(*states, rtol=0, atol=0)


class Crash(td.Callback):
    def __init__(self, step):
        self.step = step

    def after_step(self, trainer):
        if trainer.state.step == self.step:
            raise ZeroDivisionError


class Counting(optim.SGD):
    """Its updates depend on an attribute that its state dict lacks."""

    count = 0

    def step(self):
        self.count += 1
        if self.count % 3:
            super().step()


@pytest.mark.parametrize("spec", [(SGD, Counting), "muon"])
def test_fine_tuning_resumes_bit_for_bit(spec, tmp_path):
    def tune(folder, crash=None):
        trainer = make(spec, run=td.Run(tmp_path / folder, resume=True, save_every=1))
        trainer.fine_tune(
            (X, Y), head="2", epochs=2, layer_decay=0.5, batch_size=8, progress=False,
            callbacks=[Crash(crash)],
        )  # fmt: skip
        return trainer.model

    with pytest.raises(ZeroDivisionError):
        tune("broken", crash=5)
    assert_same(tune("broken"), tune("whole"), 0)


def test_a_saved_state_loads_only_into_the_same_optimizers(tmp_path):
    fit(first := make(), epochs=1)
    path, second = first.save(tmp_path / "state"), make()
    for _ in range(2):
        second.load(path)
    assert_same(fit(second, epochs=1), by_hand())
    with pytest.raises(RunError, match="RAdam"):
        make([SGD, "radam"]).load(path)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_equal_the_large_batch(parallel, on_ranks):  # noqa: F811
    for found in on_ranks(on_a_rank, 2, parallel):
        assert found == pytest.approx(by_hand(clip=0.1)(X).detach().numpy(), abs=1e-7)


def test_the_members_of_an_ensemble_each_have_their_own():
    ensemble = td.Ensemble([mlp(), mlp()], F.mse_loss, optimizer=[SGD, ADAM])
    ensemble.fit((X, Y), epochs=2, batch_size=8, shuffle=False, progress=False)
    for trainer in ensemble.trainers:
        assert_same(trainer.model, by_hand())


def test_a_phase_takes_a_list():
    model = nn.ModuleDict({"other": nn.Linear(1, 1).double(), "net": mlp()})
    specs = [td.Optimizer("sgd", parameters="net.0", momentum=0.9, lr=0.1), ADAM]
    task = td.Phases(
        other=td.Phase(lambda model, batch: model.other.weight.sum(), "other"),
        net=td.Phase(
            lambda m, batch: F.mse_loss(m.net(batch[0]), batch[1]), "net", optimizer=specs
        ),
    )
    fit(trainer := td.Trainer(model, task=task), epochs=1)
    trainer.reset(trainer.snapshot())
    assert_same(fit(trainer, epochs=1).net, by_hand())


def test_muon_leaves_the_biases_to_adamw():
    def both(model):
        weights, biases = ([getattr(model[i], key) for i in (0, 2)] for key in ("weight", "bias"))
        return [optim.Muon(weights, 0.02, 0.3, 0.8), optim.AdamW(biases, 0.02, weight_decay=0.3)]

    spec = td.Optimizer("muon", weight_decay=0.3, momentum=0.8)
    assert_same(fit(make(spec, lr=0.02)), by_hand(both))


def language_model(bias):
    sizes = {"hidden": (4, 4), "tied": (4, 5), "head": (4, 5)}
    model = nn.ModuleDict({name: nn.Linear(*size, bias=bias) for name, size in sizes.items()})
    model.embed = nn.Embedding(5, 4)
    model.embed.weight = model.tied.weight
    return model


def test_muon_takes_the_hidden_matrices():
    def taken(spec):
        return [name for name, kind in owners(make(spec, model)).items() if kind == "Muon"]

    model = language_model(bias=True)
    assert taken("muon") == taken(["adamw", optim.Muon]) == ["hidden.weight", "head.weight"]
    assert taken(td.Optimizer("muon", parameters="hidden")) == ["hidden.weight"]
    model.get_output_embeddings = lambda: model.head
    assert taken("muon") == ["hidden.weight"]


def test_a_model_of_matrices_has_muon_alone():
    with pytest.warns(TreadleWarning, match=r"\['muon', 'adamw'\]"):
        assert type(make("muon", language_model(bias=False)).optimizer) is optim.Muon
    assert owners(make(["muon", "adamw"], language_model(bias=False)))["tied.weight"] == "AdamW"


def test_sparse_adam_takes_the_sparse_embeddings():
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 2, bias=False))
    found = owners(make(["adamw", "sparseadam"], model))
    assert found == {"0.weight": "SparseAdam", "1.weight": "AdamW"}


def test_one_optimizer_trains_only_the_parameters_named():
    model = fit(make(SGD))
    assert_same(model[2], mlp()[2], 0)
    assert not torch.equal(model[0].bias, mlp()[0].bias)


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ([], "empty list"),
        (["sgd", "adam"], "No parameter is left for Optimizer.'Adam'"),
        ([SGD, td.Optimizer(parameters="*.bias")], r"\[0\] and optimizer\[1\] both hold 0.bias"),
        ([SGD, "lbfgs"], "LBFGS needs a closure"),
        ([SGD, ["adam"]], "it produced a list"),
        (built(mlp()), "none of this model's parameters"),
        (td.Optimizer("muon", parameters="*.bias"), "Muon takes only hidden matrices"),
    ],
)
def test_bad_lists(specs, message):
    with pytest.raises(SettingError, match=message):
        make(specs)


def test_a_scheduler_built_on_one_member_is_refused():
    model = nn.Linear(4, 3)
    members = [torch.optim.SGD([each], 0.1) for each in model.parameters()]
    schedule = torch.optim.lr_scheduler.OneCycleLR(members[1], 0.1, total_steps=5)
    with pytest.raises(td.SettingError, match="one of several optimizers"):
        toys.fit(toys.trainer(model, optimizer=members), toys.classes(), schedule=schedule)
