import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import treadle as td

GENERATOR = torch.Generator().manual_seed(0)
DATA = tuple(torch.randn(48, 2, generator=GENERATOR).double() for _ in range(2))


def gan():
    torch.manual_seed(0)
    forger = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    critic = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    return nn.ModuleDict({"forger": forger, "critic": critic}).double()


def forge(model, batch):
    return F.softplus(-model.critic(model.forger(batch[1]))).mean()


def criticise(model, batch):
    # Nothing is detached, so any leak of gradients into the forger would show.
    fake = model.forger(batch[1])
    return (F.softplus(model.critic(fake)) + F.softplus(-model.critic(batch[0]))).mean()


def make(forging=forge, every=2, **arguments):
    task = td.Phases(
        critic=td.Phase(criticise, "critic", optimizer=td.Optimizer("sgd", momentum=0.9), lr=0.1),
        forger=td.Phase(forging, ["forger.0", "forger.[13]"], every=every),
    )
    return td.Trainer(gan(), task=task, optimizer="adam", lr=0.01, seed=0, **arguments)


def fit(trainer, **arguments):
    settings = {"batch_size": 8, "shuffle": False, "progress": False} | arguments
    return trainer.fit(DATA, **settings)


def by_hand(epochs, clip=None, rate=lambda step: 1):
    model, losses = gan(), []
    phases = [
        (criticise, torch.optim.SGD(model.critic.parameters(), 0.1, momentum=0.9), 0.1, 1),
        (forge, torch.optim.Adam(model.forger.parameters(), 0.01), 0.01, 2),
    ]
    batches = list(zip(DATA[0].split(8), DATA[1].split(8), strict=True)) * epochs
    for step, batch in enumerate(batches):
        for task, optimizer, lr, every in phases:
            if step % every == 0:
                model.zero_grad()
                (loss := task(model, batch)).backward()
                losses += [loss.item()] * (every == 1)
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip or math.inf)
                optimizer.param_groups[0]["lr"] = lr * rate(step)
                optimizer.step()
    return model, losses


def assert_same(one, other, tolerance=0.0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("clip", [None, 0.05])
def test_matches_a_hand_written_loop_under_a_schedule(clip):
    trainer = make(clip=clip)
    steps = fit(trainer, epochs=2, schedule=td.Linear()).steps
    model, losses = by_hand(2, clip, lambda step: 1 - step / 12)
    assert_same(trainer.model, model, 1e-6)
    assert steps["loss"].tolist() == steps["critic/loss"].tolist() == pytest.approx(losses)
    assert steps["forger/loss"].notna().tolist() == [True, False] * 6
    assert steps["lr"][0] == 0.01


def test_each_phase_compiles_once(quick_compiler, compiles):
    trainer = make(compile=True, callbacks=[td.EMA(0.5)])
    fit(trainer, epochs=2)
    assert trainer.explain().count("whole step compiled") == len(compiles) == 2
    assert_same(trainer.model, by_hand(2)[0], 1e-6)


def test_accumulation_equals_the_large_batch():
    small, large = make(accumulate=2), make()
    for trainer, size in ((small, 4), (large, 8)):
        trainer.model.forger[1].eval()
        fit(trainer, batch_size=size)
    assert_same(small.model, large.model, 1e-9)


def test_an_average_moves_once_in_a_step():
    trainer = make(callbacks=[average := td.SMA()])
    weights = [
        trainer.model.critic[0].weight.detach().clone()
        for _ in trainer.steps(DATA, batch_size=8, progress=False)
    ]
    found = average.evaluation_weights()["critic.0.weight"]
    torch.testing.assert_close(found, torch.stack(weights).mean(0))


def test_a_resume_is_exact(tmp_path):
    def noisy(model, batch):
        return forge(model, (None, torch.randn_like(batch[1])))

    settings = {"epochs": 2, "batch_size": 8, "schedule": td.OneCycle(), "progress": False}
    whole = make(noisy)
    whole.fit(DATA, DATA, **settings)
    for state in make(noisy, run=tmp_path).steps(DATA, DATA, **settings):
        if state.step == 7:
            break
    resumed = make(noisy, run=td.Run(tmp_path, resume=True))
    resumed.fit(DATA, DATA, **settings)
    assert_same(whole.model, resumed.model)
    assert whole.history.steps.equals(resumed.history.steps)


def test_saving_and_resetting_keep_both_optimizers(tmp_path):
    first, second = make(), make()
    fit(first)
    second.load(first.save(tmp_path / "saved"))
    for trainer in (first, second):
        fit(trainer)
    assert_same(first.model, second.model)
    first.reset()
    fit(first)
    assert_same(first.model, by_hand(1)[0], 1e-6)


@pytest.mark.parametrize("healthy", [0, 2])
def test_a_non_finite_phase_undoes_those_before_it(healthy):
    def failing(model, batch, *, step):
        return forge(model, batch) * torch.where(step < healthy, 1, math.nan)

    trainer = make(failing)
    fit(trainer, steps=healthy)
    before = copy.deepcopy(trainer.state_dict(["model", "optimizer"]))
    with pytest.raises(td.NonFiniteError, match=f"Step {healthy + 1} .* the loss is nan"):
        fit(trainer)
    torch.testing.assert_close(trainer.model.state_dict(), before["model"], rtol=0, atol=0)
    state = trainer.optimizer.state_dict()["state"]
    torch.testing.assert_close(state, before["optimizer"]["state"], rtol=0, atol=0)


def test_a_phase_with_nothing_to_learn_from_is_passed_over():
    trainer = make(lambda model, batch: td.Output(forge(model, batch), weight=0))
    assert "forger/loss" not in fit(trainer).steps
    assert trainer.state.step == 6


def test_every_phase_is_validated_and_can_be_monitored():
    trainer = make(callbacks=[td.KeepBest("valid_forger/loss")])
    row = fit(trainer, valid=DATA).rows[-1]
    assert row["valid_forger/loss"] == pytest.approx(forge(trainer.model, DATA).item())
    assert row["valid_loss"] == pytest.approx(criticise(trainer.model, DATA).item())


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        (td.Phase(forge, "*"), "'critic' and 'other' both train critic.0.weight"),
        (td.Phase(forge, "painter"), "'painter' matches no parameter"),
        (td.Phase(forge, "forger", optimizer="lbfgs"), "LBFGS, which needs a closure"),
        (forge, "must be a td.Phase"),
    ],
)
def test_what_cannot_work_is_refused(phase, message):
    with pytest.raises(td.SettingError, match=message):
        td.Trainer(gan(), task=td.Phases(critic=td.Phase(criticise, "critic"), other=phase))


def test_optimizers_and_frequencies_must_fit_the_phases():
    model = gan()
    task = td.Phases(critic=td.Phase(criticise, "critic"))
    with pytest.raises(td.SettingError, match="holds parameters outside 'critic'"):
        td.Trainer(model, task=task, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(td.SettingError, match="No phase has every=1"):
        td.Phases(critic=td.Phase(criticise, "critic", every=2))
    trainer = td.Trainer(model, task=forge)
    trainer.configure(task=task)
    with pytest.raises(td.SettingError, match="Replace both"):
        fit(trainer)
    trainer.configure(optimizer="sgd")
    assert fit(trainer).step_count == 6


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("frozen", "other", "task"), [("critic", "forger", forge), ("forger", "critic", criticise)]
)
def test_a_frozen_phase_is_scored_but_not_trained(frozen, other, task, compile, quick_compiler):
    trainer = make(every=1, compile=compile)
    trainer.freeze(frozen)
    assert fit(trainer).steps[f"{frozen}/loss"].notna().all()

    settings = {"optimizer": td.Optimizer("sgd", momentum=0.9), "lr": 0.1}
    if other == "forger":
        settings = {"optimizer": "adam", "lr": 0.01}
    alone = td.Trainer(gan(), task=task, **settings)
    alone.freeze(frozen)
    fit(alone)
    for ours, theirs in zip(trainer.model.parameters(), alone.model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs)

    trainer.freeze(other)
    with pytest.raises(td.TreadleError, match="frozen"):
        fit(trainer)


def test_layer_decay_reaches_the_phases(tmp_path):
    def tune(run=None, layer_decay=0.5):
        task = td.Phases(
            critic=td.Phase(lambda model, _: model.critic[0].bias.sum(), "critic", lr=0.3),
            forger=td.Phase(
                lambda model, _: sum(model.forger[i].bias[0] for i in (0, 3)), "forger"
            ),
        )
        trainer = td.Trainer(gan(), task=task, optimizer="sgd", lr=0.1, run=run)
        trainer.fine_tune(
            DATA, freeze_epochs=0, layer_decay=layer_decay, batch_size=8, progress=False,
            layers=["forger.[01]", "forger.3", "critic"],
        )  # fmt: skip
        assert [len(each.param_groups) for each in trainer.optimizer.members.values()] == [1, 1]
        before, after = gan().state_dict(), trainer.model.state_dict()
        keys = "forger.0.bias", "forger.3.bias", "critic.0.bias"
        return torch.stack([after[key][0] - before[key][0] for key in keys])

    moved = tune(td.Run(tmp_path, resume=True))
    assert (moved / tune(layer_decay=None)).tolist() == pytest.approx([0.25, 0.5, 1])
    assert torch.equal(tune(td.Run(tmp_path, resume=True)), moved)
