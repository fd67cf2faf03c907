import contextlib
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import runs_by_trainer as runs
import torch
import toys
from runs_by_trainer import Crash, at_step, crash, outcome
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle as td

DATA = toys.classes(22)


class Noisy(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return DATA[0][index] + torch.rand(4) + np.random.rand() + random.random(), DATA[1][index]


class Shuffled:
    def __iter__(self):
        order = torch.randperm(22)
        return iter(toys.batches((DATA[0][order], DATA[1][order]), 6))


FORMS = {
    "arrays": lambda: (DATA, 6),
    "Dataset": lambda: (Noisy(), 6),
    "DataLoader": lambda: (DataLoader(Noisy(), 6, shuffle=True, num_workers=1), "auto"),
    "stream": lambda: (Shuffled(), "auto"),
    "stateful": lambda: (StatefulDataLoader(Noisy(), 6, shuffle=True), "auto"),
}


def resume_from_every_checkpoint(tmp_path, script):
    """Copy the folder at each checkpoint of an unbroken run, and finish each copy."""
    copies = []

    def copy(trainer):
        copies.append(shutil.copytree(tmp_path / "run", tmp_path / str(len(copies))))

    expected = outcome(script(None, {}, []))
    copier = toys.callback(after_checkpoint=copy)
    assert outcome(script(tmp_path / "run", {"save_every": 1}, [copier])) == expected
    for folder in copies:
        assert outcome(script(folder, {}, [])) == expected, runs.steps_saved(folder)
    return len(copies)


@pytest.mark.filterwarnings("error::treadle.TreadleWarning")
@pytest.mark.parametrize("form", FORMS)
def test_every_step_of_every_form_of_data(tmp_path, form):
    def script(path, run, callbacks):
        trainer = runs.trainer(path, run=run, loss=runs.noisy_loss, callbacks=callbacks)
        train, size = FORMS[form]()
        toys.fit(trainer, train, DATA, steps=7, batch_size=size, schedule=td.OneCycle())
        return trainer

    assert resume_from_every_checkpoint(tmp_path, script) >= 7


@pytest.mark.parametrize(
    ("made", "fitted"),
    [
        ({"metrics": ["accuracy", "f1"]}, {"train_metrics": True, "valid_every": 3}),
        ({"precision": "fp16", "clip": 1.0}, {"lr": 0.2}),
        ({"accumulate": 3, "optimizer": "sgd"}, {"schedule": td.ReduceOnPlateau(patience=1)}),
    ],
)
def test_every_step_under_other_settings(tmp_path, made, fitted):
    def script(path, run, callbacks):
        callbacks = [*callbacks, td.EMA(0.8), td.KeepBest()]
        trainer = runs.trainer(path, run=run, callbacks=callbacks, **made)
        toys.fit(trainer, DATA, DATA, epochs=2, batch_size=6, **fitted)
        return trainer

    assert resume_from_every_checkpoint(tmp_path, script) >= 4


def test_every_step_of_a_script_of_several_fits(tmp_path):
    seen = []

    def script(path, run, callbacks):
        trainer = runs.trainer(path, run=run, callbacks=[*callbacks, td.EarlyStopping(patience=1)])
        trainer.model[0].requires_grad_(False)
        toys.fit(trainer, DATA, (DATA[0], (DATA[1] + 1) % 3), epochs=9, batch_size=11)
        seen.append((trainer.state.step, trainer.evaluate(DATA)))
        trainer.model.requires_grad_(True)
        trainer.configure(optimizer="sgd", lr=0.1)
        toys.fit(trainer, DATA, DATA, steps=3, batch_size=6, schedule=td.Cosine())
        trainer.set_lr(0.01)
        toys.fit(trainer, DATA, DATA, batch_size=11)
        return trainer

    resume_from_every_checkpoint(tmp_path, script)
    assert seen[0][0] < 18
    assert seen == seen[:1] * len(seen)
    before = runs.contents(tmp_path / "run")
    script(tmp_path / "run", {}, [])
    assert runs.contents(tmp_path / "run") == before


def test_stopped_after_batch_4_of_10_the_other_6_follow(tmp_path):
    def script(path, stop=None):
        seen, trainer = [], runs.trainer(path, seed=None)
        for state in trainer.steps(toys.classes(40), batch_size=4, progress=False):
            seen.append(state.batch[0].tolist())
            if state.step == stop:
                break
        return seen, trainer

    order, unbroken = script(None)
    assert script(tmp_path, stop=4)[0] == order[:4]
    rest, resumed = script(tmp_path)
    assert rest == order[4:]
    assert outcome(resumed) == outcome(unbroken)


def test_a_loop_left_by_break_stays_left_once_another_fit_has_begun(tmp_path):
    def script(path, callbacks=()):
        trainer = runs.trainer(path)
        for state in trainer.steps(DATA, steps=50, progress=False):
            if state.step == 2:
                break
        toys.fit(trainer, DATA, steps=3, callbacks=callbacks)
        return trainer

    with pytest.raises(Crash):
        script(tmp_path, [at_step(3, crash)])
    assert outcome(script(tmp_path)) == outcome(script(None))


def test_patience_is_remembered_and_a_stopped_fit_stays_stopped(tmp_path):
    def script(*callbacks, **run):
        stopping = td.EarlyStopping(patience=3, min_delta=100)
        trainer = runs.trainer(tmp_path, run={"save_every": "epoch"} | run, callbacks=[stopping])
        counted = []
        counter = toys.callback(after_epoch=counted.append)
        with contextlib.suppress(Crash):
            toys.fit(trainer, DATA, DATA, epochs=20, callbacks=[*callbacks, counter])
        return len(counted), trainer.state.epoch

    assert script(at_step(4, crash)) == (3, 3)
    assert script() == (1, 4)
    assert script() == (0, 4)
    assert script(allow="stop") == (1, 5)


def test_a_finished_run_goes_on_with_more_epochs(tmp_path):
    unbroken, longer = runs.trainer(), runs.trainer(tmp_path)
    toys.fit(unbroken, DATA, epochs=4, batch_size=6)
    toys.fit(runs.trainer(tmp_path), DATA, epochs=2, batch_size=6)
    epochs = []
    note = toys.callback(after_epoch=lambda trainer: epochs.append(trainer.state.epoch))
    toys.fit(longer, DATA, epochs=4, batch_size=6, callbacks=[note])
    assert epochs == [3, 4]
    assert outcome(longer) == outcome(unbroken)


def test_more_epochs_are_refused_if_the_schedule_needs_the_length(tmp_path):
    toys.fit(runs.trainer(tmp_path), DATA, epochs=2, schedule=td.Cosine())
    with pytest.raises(td.RunError, match=r"epochs was 2 and is now 4.*depends on the length"):
        toys.fit(runs.trainer(tmp_path), DATA, epochs=4, schedule=td.Cosine())


def test_many_fits_take_bounded_space_and_resume_exactly(tmp_path):
    def script(path, fits):
        trainer = runs.trainer(path)
        for _ in range(fits):
            assert toys.fit(trainer, DATA).rows
            trainer.set_lr(trainer.optimizer.defaults["lr"] / 2)
        return trainer

    script(tmp_path, 9)
    assert runs.steps_saved(tmp_path) == [5, 6, 7, 8, 9]
    with pytest.warns(td.TreadleWarning, match="no checkpoint from the end of fit 1. Until fit 5"):
        assert outcome(script(tmp_path, 11)) == outcome(script(None, 11))


def test_a_compiled_run_resumes_in_its_tier(tmp_path, quick_compiler):
    def script(path, callbacks=()):
        trainer = runs.trainer(path, run={"save_every": 1}, compile=True)
        toys.fit(trainer, toys.classes(24), epochs=2, batch_size=6, callbacks=callbacks)
        assert trainer.explain().startswith("whole step")
        return trainer

    with pytest.raises(Crash):
        script(tmp_path, [at_step(4, crash)])
    assert outcome(script(tmp_path)) == outcome(script(None))


@pytest.mark.skipif(sys.platform != "linux", reason="It forks a process that has imported torch.")
@pytest.mark.parametrize(
    "options", ["--kills 12", pytest.param("--kills 2 --compile", marks=pytest.mark.slow)]
)
def test_a_process_killed_at_random_moments_ends_as_an_unbroken_one(options):
    script = Path(__file__).parents[3] / "benchmarks" / "kills.py"
    command = [sys.executable, script, *options.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not done.stdout.startswith("0 kills")


def test_a_cell_that_was_interrupted_and_run_again_is_one_fit_after_a_restart(tmp_path):
    data, notebook = toys.classes(), runs.trainer(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        toys.fit(notebook, data, steps=5, callbacks=runs.at_step(2, runs.send))
    toys.fit(notebook, data, steps=4)
    restarted = runs.trainer(tmp_path)
    toys.fit(restarted, data, steps=4)
    assert restarted.state.step == 6
    assert runs.outcome(restarted) == runs.outcome(notebook)


def test_damage_to_an_earlier_fit_does_not_keep_the_latest_from_resuming(tmp_path):
    def script(path, steps):
        trainer = runs.trainer(path)
        toys.fit(trainer, toys.classes(), steps=2)
        toys.fit(trainer, toys.classes(), steps=steps)
        return runs.outcome(trainer)

    script(tmp_path, 1)
    (td.Run.open(tmp_path).checkpoint(2).path / "state.json").write_text("{}")
    with pytest.warns(td.TreadleWarning) as caught:
        resumed = script(tmp_path, 3)
    assert "Skipped the checkpoint 000001-step-2" in str(caught[0].message)
    assert resumed == script(None, 3)
