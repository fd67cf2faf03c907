"""Damage each file of a run in turn: every reader gives a right result or a clear error."""

import random
import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import runs_by_trainer as runs
import torch
import toys
from torch.utils.serialization import config as serialization_config

import treadle as td
from treadle.checkpoint.format.checkpoint import OWN_FILES
from treadle.checkpoint.format.history_log import HISTORY_FILES
from treadle.report import figures
from treadle.report.record import RunRecord

STEPS = (6, 9, 12)
FOLDERS = [f"checkpoints/{step // 3:06d}-step-{step}" for step in STEPS]
FILES = ["run.json", "history.jsonl", "steps.bin", ".treadle.lock"]
FILES += [f"{folder}/{name}" for folder in FOLDERS for name in OWN_FILES]
DAMAGES = {
    "truncated": lambda data, at: data[:at],
    "flipped": lambda data, at: (
        data[:at] + bytes(b ^ 1 for b in data[at : at + 1]) + data[at + 1 :]
    ),
    "emptied": lambda data, at: b"",
    "deleted": lambda data, at: None,
}


def trainer(path=None):
    callbacks = [td.EMA(0.8), td.Activations(every=2)]
    return runs.trainer(path, run={"save_every": 3, "keep": 3, "best": 0}, callbacks=callbacks)


def fit(trainer, *callbacks):
    toys.fit(trainer, toys.classes(), toys.classes(9), epochs=3, batch_size=4, callbacks=callbacks)
    return trainer


def predictions(trainer):
    return trainer.predict(toys.classes()[0]).tolist()


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A run that crashed after its checkpoints, and what can rightly be read from it."""
    path = tmp_path_factory.mktemp("whole")
    with pytest.raises(runs.Crash):
        fit(trainer(path), runs.at_step(14, runs.crash))
    assert set(runs.contents(path)) == {path / name for name in FILES}
    stored, unbroken, loaded = td.Run.open(path), fit(trainer()), {}
    for step in STEPS:
        (each := trainer()).load(stored.checkpoint(step))
        loaded[step] = runs.outcome(each), predictions(each), stored.checkpoint(step).weights()
    record = RunRecord(path)
    return SimpleNamespace(
        path=path, stored=stored, unbroken=unbroken, loaded=loaded, record=record
    )


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch):
    """Drawing takes a second, and reads no file."""
    monkeypatch.setattr(figures, "curves", lambda runs: ([], []))
    monkeypatch.setattr(figures, "activation_pictures", lambda run: [])


def resume(path, whole):
    before = runs.contents(path)
    try:
        resumed = fit(trainer(path))
    except td.RunError:
        assert runs.contents(path) == before
        raise
    assert runs.outcome(resumed) == runs.outcome(whole.unbroken)
    assert predictions(resumed) == predictions(whole.unbroken)
    assert td.Run.open(path).history.steps.equals(resumed.history.steps)


def read_history(path, whole):
    stored = td.Run.open(path)
    assert stored.description == whole.stored.description
    found, wanted = stored.history, whole.stored.history
    assert found.step_count >= max(STEPS)  # What no checkpoint vouches for may be torn off.
    assert found.steps.equals(wanted.steps[: found.step_count])
    assert found.rows == wanted.rows[: len(found.rows)]


def read_weights(path, whole):
    checkpoint = td.Run.open(path).checkpoint()
    assert runs.same(checkpoint.weights(), whole.loaded[checkpoint.info["step"]][2])
    td.load_weights(model := runs.model(), path)
    assert runs.same(model.state_dict(), checkpoint.weights())
    return checkpoint.info["step"]


def load(path, whole):
    loading = trainer()
    before = runs.outcome(loading)
    try:
        loading.load(path)
    except td.RunError:
        assert runs.outcome(loading) == before
        raise
    assert (runs.outcome(loading), predictions(loading)) == whole.loaded[loading.state.step][:2]
    return loading.state.step


def rebuild(path, whole):
    rebuilt = td.Trainer.from_run(path, runs.model(), compile=False)
    assert predictions(rebuilt) == whole.loaded[rebuilt.state.step][1]
    return rebuilt.state.step


def report(path, whole):
    page = td.report(path, path.parent / "report.html").read_text()
    assert f"{whole.stored.history.rows[0]['valid_loss']:.4g}" in page
    if (record := RunRecord(path)).measurements.problem:
        assert "left out" in page
    elif record.checkpoints[-1].info["step"] == max(STEPS):
        found, wanted = (each.measurements.activations[0] for each in (record, whole.record))
        np.testing.assert_equal(vars(found), vars(wanted))


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", [name for name in FILES if name not in HISTORY_FILES])
def test_every_outcome_is_right_or_a_clear_error(whole, tmp_path, name, damage):
    path = shutil.copytree(whole.path, tmp_path / "run")
    file, data = path / name, (path / name).read_bytes()
    damaged = DAMAGES[damage](data, random.Random(name + damage).randrange(len(data) or 1))
    file.unlink() if damaged is None else file.write_bytes(damaged)

    for reader in (read_history, read_weights, load, rebuild, report, resume):
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                said, step = None, reader(path, whole)
            except td.RunError as error:
                said, step = str(error), None
        if said is not None:
            assert file.name in said, reader
            assert file.parent == path, f"{reader}: another checkpoint could have stood in"
        elif step not in (None, max(STEPS)):
            assert any(file.name in str(each.message) for each in caught), reader


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", HISTORY_FILES)
def test_a_damaged_history_never_blocks_a_checkpoint(whole, tmp_path, name, damage):
    path = shutil.copytree(whole.path, tmp_path / "run")
    file, data = path / name, (path / name).read_bytes()
    damaged = DAMAGES[damage](data, len(data) // 2)
    file.unlink() if damaged is None else file.write_bytes(damaged)

    with pytest.warns(td.TreadleWarning, match=f"{name} is damaged"):
        assert rebuild(path, whole) == max(STEPS)
    with pytest.warns(td.TreadleWarning, match=f"{name} is damaged"):
        assert td.report(path, tmp_path / "report.html").exists()
    with pytest.warns(td.TreadleWarning, match=f"{name} is damaged"):
        resumed = fit(trainer(path))
    assert predictions(resumed) == predictions(whole.unbroken)
    found, wanted = resumed.history.steps, whole.unbroken.history.steps
    assert found.equals(wanted[wanted.step.isin(found.step)].reset_index(drop=True))
    assert set(found.step) >= set(range(max(STEPS) + 1, len(wanted) + 1))
    assert damaged is None or (path / f"{name}.damaged").read_bytes() == damaged
    with warnings.catch_warnings(action="error"):
        assert td.Run.open(path).history.steps.equals(found)
        assert predictions(fit(trainer(path))) == predictions(resumed)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HISTORY_FILES)
def test_a_history_that_is_deleted_during_a_fit_is_written_again(whole, tmp_path, name):
    fit(trainer(tmp_path), runs.at_step(7, (tmp_path / name).unlink))
    assert td.Run.open(tmp_path).history.steps.equals(whole.unbroken.history.steps)


def test_a_report_shows_no_activations_from_a_damaged_file(whole, tmp_path):
    path = shutil.copytree(whole.path, tmp_path / "run")
    file = path / FOLDERS[-1] / "state.safetensors"
    file.write_bytes(DAMAGES["flipped"](file.read_bytes(), file.stat().st_size - 1))
    measured = RunRecord(path).measurements
    assert not measured.activations
    assert "state.safetensors is damaged" in measured.problem


def test_a_flipped_bit_in_a_single_file_never_loads(whole, tmp_path):
    path = whole.unbroken.save(tmp_path / "saved.pt")
    data, weight = path.read_bytes(), whole.unbroken.model[0].weight.detach().numpy().tobytes()
    for at in (data.index(weight), data.index(b"param_groups")):
        path.write_bytes(DAMAGES["flipped"](data, at))
        with pytest.raises(td.RunError, match=r"saved\.pt is damaged"):
            trainer().load(path)


def test_a_single_file_needs_no_checksums_but_a_state_that_treadle_wrote(tmp_path):
    path = tmp_path / "other.pt"
    with serialization_config.patch("save.compute_crc32", False):
        torch.save({"model": runs.model().state_dict(), "treadle": 1}, path)
    td.load_weights(runs.model(), path)
    with pytest.raises(td.RunError, match=r"other\.pt is not a state that treadle wrote"):
        trainer().load(path)
