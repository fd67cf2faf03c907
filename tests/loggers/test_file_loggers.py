import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import treadle as td
from treadle.loggers.entries import Entry

DATA = toys.classes()


def board(path):
    # Without purging, so that a doubled step would show.
    return EventAccumulator(str(path), {"histograms": 0}, purge_orphaned_data=False).Reload()


def from_board(run):
    events = board(run / "tensorboard")
    tags = events.Tags()["scalars"]
    return {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in tags}


def from_csv(run):
    table = pd.read_csv(run / "logs.csv").dropna(subset="value")
    return {
        name: list(zip(rows.step, rows.value, strict=True)) for name, rows in table.groupby("name")
    }


def timeless(found):
    return found | {"seconds": [step for step, _ in found["seconds"]]}


READERS = {td.CSVLogger: from_csv, td.TensorBoardLogger: from_board}
each_logger = pytest.mark.parametrize("kind", READERS)


@each_logger
def test_scalars_equal_the_history(kind, tmp_path):
    trainer = toys.trainer(callbacks=[kind(interval=4)], metrics=["accuracy"], run=tmp_path)
    history = toys.fit(trainer, DATA, DATA, epochs=3, batch_size=4)
    scores = trainer.evaluate(DATA, stage="test")
    found = READERS[kind](tmp_path)
    steps = history.steps.set_index("step").loc[[1, 4, 8, 12, 16]]
    for name in ("loss", "lr", "grad_norm"):
        np.testing.assert_allclose(found[f"step/{name}"], list(steps[name].items()), rtol=1e-6)
    for name in ("train_loss", "valid_loss", "valid_accuracy", "epoch"):
        np.testing.assert_allclose(found[name], history.epochs[["step", name]], rtol=1e-6)
    assert found["test_loss"] == [(18, pytest.approx(scores["loss"]))]


def script(run, kill_at=None):
    """Two fits with logs around them. Checkpoints come at the multiples of 5."""
    loggers = [kind(interval=1) for kind in READERS]

    def die(trainer):
        if trainer.state.step == kill_at:
            for logger in loggers:
                logger.flush()
            signal.raise_signal(signal.SIGKILL)

    callbacks = [*loggers, td.Activations("0", every=2), toys.callback(after_step=die)]
    callbacks.append(toys.callback(after_checkpoint=lambda trainer: None))  # Waits for the disk.
    trainer = toys.trainer(callbacks=callbacks, run=td.Run(run, resume=True, save_every=5))
    trainer.log("before", 1.0)
    for _ in range(2):
        toys.fit(trainer, DATA, DATA, epochs=2, batch_size=4)
        trainer.evaluate(DATA, stage="test")


def test_kills_and_reruns_leave_what_an_unbroken_run_does(tmp_path):
    script(tmp_path / "whole")
    run, tests = tmp_path / "killed", Path(__file__).parents[1]
    code = (
        f"import sys; sys.path[:0] = {[str(tests), str(tests / 'loggers')]!r}\n"
        "import torch, test_file_loggers as tests; torch.set_num_threads(1)\n"
        "tests.script(sys.argv[1], 19)"
    )
    assert subprocess.run([sys.executable, "-c", code, run]).returncode == -signal.SIGKILL
    assert from_csv(run)["step/loss"][-1][0] == 19  # Past the checkpoint at 15, and a validation.
    for file in (run / "logs.csv", max((run / "tensorboard").iterdir())):
        file.write_bytes(file.read_bytes()[:-3])  # A torn write.
    early = shutil.copytree(run, tmp_path / "early")  # As if killed before any checkpoint.
    shutil.rmtree(early / "checkpoints")
    for folder in (run, run, early):  # The second time, both fits are passed over.
        script(folder)
        for read in READERS.values():
            assert timeless(read(folder)) == timeless(read(tmp_path / "whole"))


@each_logger
def test_the_files_follow_a_reset_and_never_hear_of_a_trial(kind, tmp_path):
    trainer = toys.trainer(callbacks=[kind(interval=1)], run=tmp_path)
    toys.fit(trainer, DATA, steps=2)
    trainer.snapshot("early")
    toys.fit(trainer, DATA, steps=4, lr=0.5)
    trainer.reset("early")
    toys.fit(trainer, DATA, steps=2)
    with trainer.trial():
        toys.fit(trainer, DATA, steps=3)
    found = READERS[kind](tmp_path)["step/loss"]
    np.testing.assert_allclose(found, trainer.history.steps[["step", "loss"]], rtol=1e-6)


def test_a_tensorboard_that_is_watching_forgets_what_was_cut(tmp_path):
    trainer = toys.trainer(callbacks=[td.TensorBoardLogger(tmp_path, interval=1)])
    toys.fit(trainer, DATA, steps=5)
    watching = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    trainer.reset()
    toys.fit(trainer, DATA, steps=3)
    assert [event.step for event in watching.Reload().Tensors("step/loss")] == [1, 2, 3]


@each_logger
def test_another_runs_logs_are_refused_and_kept(kind, tmp_path):
    path = tmp_path / kind.default_name
    trainer = toys.trainer()
    for _ in range(2):
        toys.fit(trainer, DATA, steps=2, callbacks=[kind(path, interval=1)])
    with pytest.raises(td.SettingError, match="another run's logs, up to step 4"):
        toys.fit(toys.trainer(callbacks=[kind(path)]), DATA)
    assert [step for step, _ in READERS[kind](tmp_path)["step/loss"]] == [1, 2, 3, 4]
    with pytest.raises(td.SettingError, match="nowhere to write"):
        toys.fit(toys.trainer(callbacks=[kind()]), DATA)


@each_logger
def test_a_resume_by_hand_goes_on_in_the_same_files(kind, tmp_path):
    first, second = (
        toys.trainer(callbacks=[kind(tmp_path / kind.default_name, interval=1)]) for _ in range(2)
    )
    toys.fit(first, DATA, steps=2)
    first.save(tmp_path / "saved")
    toys.fit(first, DATA, steps=3)
    second.load(tmp_path / "saved")
    toys.fit(second, DATA, steps=2)
    assert [step for step, _ in READERS[kind](tmp_path)["step/loss"]] == [1, 2, 3, 4]


def test_a_foreign_table_is_left_alone(tmp_path):
    (tmp_path / "data.csv").write_text("a,b")
    with pytest.raises(td.SettingError, match="not written by a CSVLogger"):
        toys.fit(toys.trainer(callbacks=[td.CSVLogger(tmp_path / "data.csv")]), DATA)
    assert (tmp_path / "data.csv").read_text() == "a,b"


def test_histograms_figures_text_and_settings(tmp_path):
    trainer = toys.trainer(callbacks=[kind() for kind in READERS], lr=0.25, run=tmp_path)
    toys.fit(trainer, DATA)
    values = torch.randn(100)
    trainer.log("z", values)
    trainer.log("empty", torch.full((2,), torch.nan))
    trainer.log("../picture", Figure((2, 1), dpi=50))
    trainer.log("note", "*fine*")

    events = board(tmp_path / "tensorboard")
    histogram = events.Histograms("z")[0].histogram_value
    assert (histogram.num, histogram.min) == (100, values.min().item())
    assert np.cumsum(histogram.bucket).tolist() == [
        (values < limit).sum() for limit in histogram.bucket_limit
    ]
    (image,) = events.Images("../picture")
    assert (image.width, image.height) == (100, 50)
    assert events.Tensors("note")[0].tensor_proto.string_val == [b"    *fine*"]
    settings = json.loads(events.Tensors("settings")[0].tensor_proto.string_val[0])
    assert (settings["lr"], settings["batch_size"]) == (0.25, 22)

    text = pd.read_csv(tmp_path / "logs.csv").set_index("name").text
    assert json.loads(text["settings"]) == settings
    counted = json.loads(text["z"])
    assert np.histogram(values.numpy(), counted["edges"])[0].tolist() == counted["counts"]
    with Image.open(tmp_path / text["'../picture"]) as picture:
        assert picture.size == (100, 50)


@given(st.text() | st.text("=+-@\t\r\n\"',; 1a"))
def test_text_stays_text_and_is_recognised_after_a_resume(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("csv") / "logs.csv"
    td.CSVLogger(path).write([Entry(0, text, text)])
    with path.open(newline="", encoding="utf-8") as file:
        _, (_, name, _, cell) = csv.reader(file)
    assert name == cell
    assert not cell.startswith((*"=+-@\t\r 0123456789",))
    logger = td.CSVLogger(path)
    logger.open(toys.trainer())
    assert logger.holds(0, text)


@each_logger
def test_a_path_that_cannot_be_written_does_not_end_the_training(kind, tmp_path, caplog):
    (tmp_path / "file").touch()
    trainer = toys.trainer(callbacks=[kind(tmp_path / "file" / "logs")])
    assert toys.fit(trainer, DATA, epochs=5).step_count == 5
    assert caplog.text.count("could not write") == 1
