import pytest
import runs_by_trainer as runs
import torch
import torch.nn.functional as F
import toys
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle as td
from treadle.engine.validation_sets import validation_sets

TRAIN = X, Y = toys.classes()
NEAR, FAR = (X[:9], Y[:9]), (X[9:], (Y[9:] + 1) % 3)
SETS = {"near": NEAR, "far": FAR}
LOADER = DataLoader(TensorDataset(*NEAR), 4)
FIELDS = {"input": X, "labels": Y}


@pytest.mark.parametrize(
    ("train", "valid", "names"),
    [
        (TRAIN, SETS, ["near", "far"]),
        (TRAIN, [LOADER, LOADER], ["0", "1"]),
        (TRAIN, td.Sharded({"a": LOADER, "b": [NEAR]}), ["a", "b"]),
        (X, {"a": X, "b": X}, ["a", "b"]),
        (FIELDS, {"a": FIELDS}, ["a"]),
        (FIELDS, {key: td.ValidationSet(FIELDS) for key in FIELDS}, list(FIELDS)),
        (TRAIN, [NEAR, FAR], [""]),
        (TRAIN, td.ValidationSet(FIELDS), [""]),
        (FIELDS, FIELDS, [""]),
        (FIELDS, FIELDS | {"names": ["a"] * 22}, [""]),
        (LOADER, FIELDS, [""]),
        ({"a": LOADER, "b": LOADER}, {"a": LOADER, "b": LOADER}, [""]),
    ],
)
def test_what_counts_as_several_sets(train, valid, names):
    assert list(validation_sets(valid, train)) == names


@pytest.mark.parametrize(
    ("train", "valid"),
    [(TRAIN, FIELDS), (FIELDS, {"a": X, "b": Y}), (LOADER, {"a": LOADER, "b": X}),
     (FIELDS, {"input": FIELDS, "other": FIELDS})],
)  # fmt: skip
def test_an_ambiguous_dict_is_an_error(train, valid):
    with pytest.raises(td.DataError, match=r"ambiguous.*td\.ValidationSet\(valid\)"):
        validation_sets(valid, train)


def test_each_set_has_its_own_columns_batch_size_and_metrics():
    sizes = []
    watch = toys.callback(after_batch=lambda trainer: sizes.append(len(trainer.state.batch[0])))
    far = td.ValidationSet(FAR, batch_size=10, metrics="f1")
    trainer = toys.trainer(metrics="accuracy", callbacks=watch)
    row = toys.fit(trainer, TRAIN, {"near": NEAR, "far": far, "x": LOADER}, batch_size=5).rows[-1]
    assert sizes == [5, 4, 10, 3, 4, 4, 1]
    for name, (x, y) in SETS.items():
        wanted = F.cross_entropy(trainer.model(x), y).item()
        assert row[f"valid_{name}/loss"] == pytest.approx(wanted)
    assert [name for name in row if "far" in name] == ["valid_far/loss", "valid_far/f1"]
    assert row["valid_near/accuracy"] == trainer.state.metrics["valid_x/accuracy"]
    assert "valid_far/f1" in trainer.debug_run(TRAIN, {"near": NEAR, "far": far})


def test_an_error_names_its_set():
    with pytest.raises(td.DataError, match="validation set 'far'"):
        toys.fit(toys.trainer(), TRAIN, {"near": NEAR, "far": (X, Y + 5)})


def test_monitors_name_their_set():
    best, stopping = td.KeepBest("near/loss"), td.EarlyStopping("valid_far/loss", patience=2)
    schedule = td.ReduceOnPlateau("far/loss", patience=1, factor=0.5)
    trainer = toys.trainer(lr=0.1, callbacks=[best, stopping])
    table = toys.fit(trainer, TRAIN, SETS, epochs=20, schedule=schedule).epochs
    assert len(table) == table["valid_far/loss"].argmin() + 3
    assert table["lr"].iloc[-1] == table["lr"].iloc[-2] / 2
    assert trainer.evaluate(NEAR)["loss"] == best.best == table["valid_near/loss"].min()
    with pytest.raises(td.SettingError, match="valid_near/loss"):
        toys.fit(toys.trainer(callbacks=td.KeepBest(mode="min")), TRAIN, SETS)


def test_an_ensembles_members_score_as_lone_models():
    members = td.Ensemble([toys.mlp(), toys.mlp()], F.cross_entropy, lr=[0.01, 0.1], seed=[0, 0])
    found = members.fit(TRAIN, SETS, epochs=4, batch_size=8, valid_every="2 epochs", progress=False)
    alone = toys.fit(toys.trainer(lr=0.1), TRAIN, SETS, epochs=4, batch_size=8).epochs
    wanted = alone["valid_far/loss"].tolist()[1::2]
    assert found[1].epochs["valid_far/loss"].tolist() == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize(
    ("every", "length", "steps"),
    [("2 epochs", {"epochs": 5}, [6, 12, 15]), ("epoch", {"epochs": 2}, [3, 6]),
     ("2 epochs", {"steps": 8}, [6, 8]), ("4 steps", {"epochs": 2}, [4, 6])],
)  # fmt: skip
def test_valid_every_as_text(every, length, steps):
    history = toys.fit(toys.trainer(), TRAIN, NEAR, batch_size=8, valid_every=every, **length)
    assert history.epochs["step"].tolist() == steps


def test_valid_every_is_no_time():
    with pytest.raises(td.SettingError, match='"2 epochs"'):
        toys.fit(toys.trainer(), TRAIN, NEAR, valid_every="5 min")


def test_a_resume_equals_the_unbroken_run(tmp_path):
    def fit(path, *callbacks):
        metrics = ["confusion_matrix", "recall_per_class"]
        trainer = runs.trainer(path, run={"save_every": 1}, metrics=metrics)
        options = {"epochs": 5, "batch_size": 8, "valid_every": "2 epochs", "train_metrics": True}
        toys.fit(trainer, TRAIN, SETS, callbacks=[td.KeepBest("far/loss"), *callbacks], **options)
        return runs.outcome(trainer)

    with pytest.raises(runs.Crash):
        fit(tmp_path, runs.at_step(10, runs.crash))
    assert fit(tmp_path) == fit(None)


def test_a_metric_added_to_a_resumed_run_starts_its_column(tmp_path):
    def fit(metrics, *callbacks):
        trainer = runs.trainer(tmp_path, run={"save_every": 1, "allow": "metrics"}, metrics=metrics)
        options = {"epochs": 3, "batch_size": 8, "train_metrics": True, "callbacks": callbacks}
        return toys.fit(trainer, TRAIN, NEAR, **options).epochs

    with pytest.raises(runs.Crash):
        fit([], runs.at_step(6, runs.crash))
    table = fit(["top2", "accuracy"])
    unbroken = runs.trainer(metrics=["top2", "accuracy"])
    wanted = toys.fit(unbroken, TRAIN, NEAR, epochs=3, batch_size=8, train_metrics=True).epochs
    assert table["train_accuracy"][2] == wanted["train_accuracy"][2]
    assert table["valid_top2"][1:].equals(wanted["valid_top2"][1:])
    # The second epoch's first batches went by before the metric was there.
    assert table["train_top2"].isna().tolist() == [True, True, False]


def test_a_task_may_validate_without_a_loss():
    class Task:
        def __call__(self, model, batch):
            return F.cross_entropy(model(batch[0]), batch[1])

        def validate(self, model, batch):
            return td.Output(None, prediction=model(batch[0]), target=batch[1], logs={"one": 1})

    trainer = toys.trainer(task=Task(), metrics="accuracy")
    row = toys.fit(trainer, TRAIN, NEAR, batch_size=4).rows[-1]
    wanted = (trainer.model(NEAR[0]).argmax(1) == NEAR[1]).double().mean().item()
    assert {k: v for k, v in row.items() if "valid" in k} == {
        "valid_one": 1,
        "valid_accuracy": wanted,
    }
    with pytest.raises(td.ModelError, match="not a tensor"):
        toys.fit(toys.trainer(task=Task().validate), TRAIN)


def test_a_model_is_scored_without_a_loss_and_without_its_target():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Linear(1, 1)

        def forward(self, x, mask=None):
            return x[:, :3] if mask is None else -F.one_hot(mask, 3).float()

    for model, data in ((Masked(), TRAIN), (Masked(), {"x": X, "labels": Y})):
        assert td.Trainer(model, metrics="accuracy").evaluate(data, batch_size=7) == {"accuracy": 1}
    with pytest.raises(td.ModelError, match="No loss was given"):
        td.Trainer(Masked()).evaluate(TRAIN)
    with pytest.raises(td.ModelError, match="no loss for each sample"):
        td.Trainer(Masked(), metrics="f1").evaluate(TRAIN, batch_size=1, per_sample=True)


def test_reused_features_serve_every_set():
    def fit(reuse):
        trainer = toys.trainer(lr=0.1)
        options = {"head": "2", "epochs": 3, "reuse_features": reuse, "progress": False}
        rows = trainer.linear_probe(TRAIN, SETS, **options).rows
        return torch.tensor([[row[f"valid_{name}/loss"] for name in SETS] for row in rows])

    torch.testing.assert_close(fit(True), fit(False))


def test_a_resume_compares_every_set(tmp_path):
    toys.fit(runs.trainer(tmp_path), TRAIN, SETS)
    with pytest.raises(td.RunError, match="data / valid / far"):
        toys.fit(runs.trainer(tmp_path), TRAIN, SETS | {"far": NEAR})


def test_a_sweep_compares_on_the_monitored_set():
    options = {"lr": [0.0, 0.1], "epochs": 5, "metrics": "confusion_matrix", "progress": False}
    for name, best in (("near", 0.1), ("far", 0.0)):
        found = td.sweep(
            toys.mlp(), F.cross_entropy, TRAIN, SETS, monitor=f"{name}/loss", **options
        )
        assert found.best["lr"] == best


def test_cross_validation_averages_the_scalars_alone():
    metrics = ["confusion_matrix", "recall_per_class"]
    found = td.cross_validate(
        toys.mlp(), F.cross_entropy, TRAIN, cv=2, metrics=metrics, progress=False
    )
    assert list(found.scores) == ["loss", *(f"recall_per_class/{at}" for at in range(3))]


def test_evaluate_takes_the_sets_that_fit_does():
    sets = {"near": toys.classes(9), "far": toys.classes(14)}
    trainer = toys.trainer()
    wrapped = {"near": LOADER}
    wrapped["far"] = td.ValidationSet(sets["far"], metrics=["accuracy"])
    assert list(trainer.evaluate(wrapped)) == ["near/loss", "far/loss", "far/accuracy"]
    toys.fit(trainer, toys.classes(), sets)
    loss = F.cross_entropy
    wanted = {f"{name}/loss": loss(trainer.model(x), y).item() for name, (x, y) in sets.items()}
    assert trainer.evaluate(sets, stage="test") == pytest.approx(wanted)
    assert trainer.state.metrics["test_far/loss"] == pytest.approx(wanted["far/loss"])
