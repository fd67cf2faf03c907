import shutil

import pandas as pd
import pytest
import runs_by_trainer as runs
import torch
import torch.nn.functional as F
import toys
from runs_by_trainer import outcome
from torch import nn

import treadle as td

DATA = toys.classes(22)


def trained(**arguments):
    trainer = runs.trainer(**arguments)
    toys.fit(trainer, DATA, epochs=2, batch_size=6)
    return trainer


@pytest.mark.parametrize("name", ["saved", "saved.pt"])
def test_a_loaded_trainer_goes_on_as_the_saved_one(tmp_path, name):
    first, second = trained(callbacks=[td.EMA(0.5)]), runs.trainer(callbacks=[td.EMA(0.5)])
    second.load(first.save(tmp_path / name))
    assert second.evaluate(DATA) == first.evaluate(DATA)
    for each in (first, second):
        toys.fit(each, DATA, batch_size=6)
    assert outcome(second) == outcome(first)


@pytest.mark.parametrize("name", ["saved", "saved.pt", "saved.safetensors"])
@pytest.mark.parametrize("averages", [True, False])
def test_any_trainer_scores_what_the_saved_one_did(tmp_path, name, averages):
    first = trained(callbacks=[td.EMA(0.9)] * averages)
    second = trained(lr=0.5, callbacks=[td.EMA(0.9)] * (not averages))
    second.load(first.save(tmp_path / name, optimizer=False))
    assert second.evaluate(DATA) == first.evaluate(DATA)
    assert not second.optimizer.state


def test_a_pt_file_is_plain_torch_and_ties_stay_tied(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight = model[0].weight
        return model

    first, model = trained(net=tied()), tied()
    path = first.save(tmp_path / "saved.pt")
    assert runs.same(torch.load(path, weights_only=True)["model"], first.model.state_dict())
    runs.trainer(net=model).load(path)
    assert model[1].weight is model[0].weight
    assert runs.same(model.state_dict(), first.model.state_dict())


def test_another_loops_file_gives_optimizer_state_and_epoch(tmp_path):
    model, x = toys.mlp().double(), DATA[0].double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    def update():
        optimizer.zero_grad()
        F.cross_entropy(model(x), DATA[1]).backward()
        optimizer.step()

    update()
    weights = {f"module.{key}": value for key, value in model.state_dict().items()}
    torch.save(
        {"model": weights, "optimizer": optimizer.state_dict(), "epoch": 7}, tmp_path / "a.pt"
    )
    update()
    trainer = runs.trainer(net=toys.mlp().double())
    trainer.load(tmp_path / "a.pt")
    assert toys.fit(trainer, DATA).epochs.epoch.tolist() == [8]
    torch.testing.assert_close(trainer.model.state_dict(), model.state_dict())
    with pytest.raises(td.RunError, match=r"not for this SGD: it lacks .*optimizer=False"):
        runs.trainer(net=toys.mlp(), optimizer="sgd").load(tmp_path / "a.pt")


def test_a_load_that_fails_leaves_the_trainer_as_it_was(tmp_path):
    def refuse(state):
        if state["mine"] != 1:
            raise KeyError("mine")

    own = toys.callback(state_dict=lambda: {"mine": 1}, load_state_dict=refuse)
    trainer = trained(lr=0.5, callbacks=[own])
    before = outcome(trainer)
    trained(net=toys.mlp(5)).save(tmp_path / "wider")
    trained(optimizer="sgd").save(tmp_path / "sgd")
    trained(callbacks=[toys.callback(state_dict=lambda: {"mine": 2})]).save(tmp_path / "callback")
    whole = trained().save(tmp_path / "cut.pt")
    whole.write_bytes(whole.read_bytes()[:500])
    for name in ("wider", "sgd", "callback", "cut.pt", "absent"):
        with pytest.raises(td.RunError, match=name):
            trainer.load(tmp_path / name)
        assert outcome(trainer) == before
        assert trainer.optimizer.param_groups[0]["lr"] == 0.5


def test_the_columns_trained_on_are_saved(tmp_path):
    frame, first, second = (
        pd.DataFrame(DATA[0].numpy(), columns=list("abcd")),
        *[runs.trainer() for _ in range(2)],
    )
    toys.fit(first, (frame, DATA[1]))
    second.load(first.save(tmp_path / "saved"))
    with pytest.raises(td.DataError, match="same order"):
        second.predict(frame[list("dcba")])
    with pytest.raises(td.DataError, match="same order"):
        toys.fit(second, (frame[list("dcba")], DATA[1]))


@pytest.mark.parametrize("place", ["kept", "checkpoints/kept"])
def test_a_checkpoint_copied_out_of_its_run_loads(tmp_path, place):
    first, second = trained(path=tmp_path / "run"), trained(lr=0.5)
    copy = shutil.copytree(td.Run.open(tmp_path / "run").checkpoint().path, tmp_path / place)
    assert second.evaluate(DATA, at=copy) == first.evaluate(DATA)
    second.load(copy)
    for each in (first, second):
        toys.fit(each, DATA, batch_size=6)
    assert torch.equal(toys.weights(second.model), toys.weights(first.model))
    assert second.history.steps.step.tolist() == [9, 10, 11, 12]


def test_a_step_from_the_history_names_a_checkpoint(tmp_path):
    trainer = trained(path=tmp_path)
    assert trainer.evaluate(DATA, at=trainer.history.epochs.step.max()) == trainer.evaluate(DATA)


@pytest.mark.parametrize("kind", [td.Run, td.Run.open])
def test_a_run_stands_for_its_folder(tmp_path, kind):
    expected, run = toys.weights(trained(path=tmp_path).model), kind(tmp_path)
    loaded, rebuilt, model = runs.trainer(), runs.trainer().model, runs.trainer().model
    loaded.load(run)
    td.Trainer.from_run(run, rebuilt)
    td.load_weights(model, run)
    assert all(torch.equal(toys.weights(m), expected) for m in (loaded.model, rebuilt, model))


@pytest.mark.parametrize(
    "use",
    [
        lambda wrong: toys.trainer().save(wrong),
        lambda wrong: toys.trainer().load(wrong),
        lambda wrong: td.Trainer.from_run(wrong, "run"),
        lambda wrong: td.load_weights(toys.mlp(), wrong),
        lambda wrong: td.export(toys.mlp(), DATA[0], wrong),
        td.Run,
        td.report,
        td.CSVLogger,
    ],
)
def test_what_is_no_path_is_refused(use):
    with pytest.raises(td.SettingError, match=r"must be (a path|a folder|the folder).*, not ReLU"):
        use(nn.ReLU())


def test_a_loose_load_from_another_model_takes_the_weights_that_match_and_no_state(tmp_path):
    source, trainer = trained(), toys.trainer(toys.mlp(5))
    report = trainer.load(source.save(tmp_path / "saved"), strict=False)
    assert report.loaded == ["0.weight", "0.bias"]
    assert torch.equal(trainer.model[0].weight, source.model[0].weight)
    assert (trainer.state.step, trainer.optimizer.state) == (0, {})


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda own: torch.optim.AdamW(own[:1]), r"its groups have \[1\] tensors, not \[4\]"),
        (lambda own: torch.optim.SGD(own), "it lacks betas, eps"),
        (lambda own: torch.optim.AdamW([own[2], own[1], own[0], own[3]]), r"exp_avg is \[3, 8\]"),
    ],
)
def test_another_loops_optimizer_that_does_not_fit_is_refused(tmp_path, make, problem):
    model, trainer = toys.mlp(), toys.trainer()
    optimizer = make(list(model.parameters()))
    model(DATA[0]).sum().backward()
    optimizer.step()
    file = tmp_path / "theirs.pt"
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
    with pytest.raises(td.RunError, match=f"{problem}.*optimizer=False"):
        trainer.load(file)
    assert torch.equal(toys.weights(trainer.model), toys.weights(toys.mlp()))
    trainer.load(file, optimizer=False)
    assert torch.equal(toys.weights(trainer.model), toys.weights(model))


def test_a_file_from_a_later_release_asks_for_an_upgrade(tmp_path):
    content = torch.load(file := toys.trainer().save(tmp_path / "saved.pt"))
    content["treadle"]["version"] += 1
    torch.save(content, file)
    with pytest.raises(td.RunError, match="Upgrade treadle"):
        toys.trainer().load(file)


def test_weights_that_safetensors_cannot_hold_go_in_a_folder(tmp_path):
    trainer = toys.trainer()
    trainer.model.register_buffer("edges", torch.eye(2).to_sparse())
    with pytest.raises(td.RunError, match=r"cannot hold edges\. Save under a name with no suffix"):
        trainer.save(tmp_path / "weights.safetensors")
    assert "edges" in trainer.load(trainer.save(tmp_path / "weights")).loaded
