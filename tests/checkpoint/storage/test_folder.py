import errno
import os
import random
import subprocess
import sys
import time

import pytest
import torch

from treadle.checkpoint.storage.folder import RunFolder
from treadle.checkpoint.storage.reader import history_at
from treadle.checkpoint.storage.run import Run
from treadle.errors import RunError, TreadleWarning
from treadle.history import History


def reopen(path, **settings):
    return RunFolder(Run(path, resume=True, **settings), {"settings": {"betas": (0.9, 0.99)}})


def resume(folder):
    checkpoint = folder.newest()
    return checkpoint, history_at(folder.path, checkpoint) if checkpoint else History()


def train(folder, history, score=None, name=None):
    step = history.step_count + 1
    history.add_step(step, 1 / step, 0.1, 1.0)
    folder.record(history)
    info = {"step": step, "score": score, "mode": "min"}
    return folder.save({"w": torch.tensor(step)}, {"step": step}, info, name)


def make_run(path, scores, **settings):
    with reopen(path, **settings) as folder:
        _, history = resume(folder)
        return [train(folder, history, score) for score in scores]


def steps(path):
    return [checkpoint.info["step"] for checkpoint in Run.open(path).checkpoints]


def test_a_run_is_refused_without_resume_and_other_files_are_left(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    make_run(tmp_path, [1.0])
    with pytest.raises(RunError, match=r"already holds a run.*resume=True"):
        RunFolder(Run(tmp_path), {})
    with reopen(tmp_path) as folder:
        folder.describe({"seed": 2**63})
    assert Run.open(tmp_path).description == {"settings": {"betas": (0.9, 0.99)}, "seed": 2**63}
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["run.json", "history.jsonl", "steps.bin"])
def test_a_users_file_with_one_of_our_names_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(RunError, match=name):
        reopen(tmp_path)
    assert (tmp_path / name).read_text() == "{}"


def test_one_writer_and_any_reader(tmp_path):
    with reopen(tmp_path) as folder:
        with pytest.raises(RunError, match="in use by another"):
            reopen(tmp_path)
        stored = Run.open(tmp_path)
        assert stored.history.step_count == 0
        train(folder, History())
        assert stored.history.step_count == 1
    with pytest.raises(RunError, match="was closed"):
        train(folder, History())


def test_newest_best_and_named_stay_across_a_restart(tmp_path):
    make_run(tmp_path, [3.0, 1.0, float("nan"), 2.0, 2.0], best=2)
    with reopen(tmp_path, best=2) as folder:
        _, history = resume(folder)
        for name in ("warm", "warm", None, None):
            train(folder, history, 5.0, name)
    assert steps(tmp_path) == [2, 4, 7, 8, 9]
    run = Run.open(tmp_path)
    found = [run.checkpoint(which).state()["step"] for which in ("newest", "best", "warm", 4)]
    assert found == [9, 2, 7, 4]
    with pytest.raises(RunError, match=r"no checkpoint 3\. .*\[2, 4, 7, 8, 9\].*'warm'"):
        run.checkpoint(3)


def test_clean_up_leaves_a_users_file_where_it_is(tmp_path):
    (first,) = make_run(tmp_path, [None])
    (first / "notes.txt").write_text("mine")
    make_run(tmp_path, [None] * 3)
    assert [path.name for path in first.iterdir()] == ["notes.txt"]
    assert steps(tmp_path) == [3, 4]


def test_steps_may_go_back(tmp_path):
    with reopen(tmp_path, keep=5) as folder:
        history = History()
        for _ in range(3):
            train(folder, history)
        history.truncate(1)
        train(folder, history)
    run = Run.open(tmp_path)
    assert [run.history_at(each).step_count for each in run.checkpoints] == [1, 2, 3, 2]
    assert run.checkpoint().path.name == "000004-step-2"


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.json"])
def test_a_damaged_newest_gives_way_to_the_one_before(tmp_path, name):
    *_, newest = make_run(tmp_path, [None] * 3)
    (newest / name).write_bytes((newest / name).read_bytes()[:-1])
    with reopen(tmp_path) as folder:
        with pytest.warns(TreadleWarning, match="Skipped the checkpoint 000003-step-3"):
            checkpoint, history = resume(folder)
        assert checkpoint.info["step"] == history.step_count == 2
        train(folder, history)
    assert steps(tmp_path) == [2, 3]
    assert Run.open(tmp_path).history.steps["step"].tolist() == [1, 2, 3]


def test_all_damaged_is_an_error(tmp_path):
    for path in make_run(tmp_path, [None] * 2):
        (path / "state.json").unlink()
    with reopen(tmp_path) as folder, pytest.raises(RunError, match=r"No checkpoint.*state\.json"):
        folder.newest()


def test_a_background_failure_surfaces(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    make_run(tmp_path, [None])
    folder = reopen(tmp_path)
    monkeypatch.setattr(os, "fsync", full)
    train(folder, resume(folder)[1])
    with pytest.raises(RunError, match="No space left"):
        folder.close()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["000001-step-1"]
    reopen(tmp_path).close()


def test_a_folder_that_is_no_run(tmp_path):
    with pytest.raises(RunError, match=r"not a run folder: it has no run\.json"):
        Run.open(tmp_path)


# For each line of input it forks a writer, so torch is imported once. The writer's own child, like
# a loader's worker, lives on after the writer is killed, until this script ends.
WRITERS = """
import os, sys, torch
from treadle.checkpoint.storage.folder import RunFolder
from treadle.checkpoint.format.history_log import read_history
from treadle.checkpoint.storage.run import Run
alive, ending = os.pipe()
for _ in sys.stdin:
    if writer := os.fork():
        os.waitpid(writer, 0)
        print("dead", flush=True)
        continue
    folder = RunFolder(Run(sys.argv[1], resume=True), {})
    if not os.fork():
        os.close(ending)
        os.read(alive, 1)
        os._exit(0)
    newest = folder.newest()
    history = read_history(folder.path, newest and newest.info["history"])
    print(os.getpid(), flush=True)
    for step in range(history.step_count + 1, 5000):
        history.add_step(step, 1 / step, 0.1, 1.0)
        folder.record(history)
        folder.save({"w": torch.full((1000,), step)}, None, {"step": step})
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("error")
def test_kills_leave_a_whole_run_and_no_lock(tmp_path):
    delays, reached = random.Random(0), 0
    command = [sys.executable, "-c", WRITERS, str(tmp_path)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as server:
        for _ in range(15):
            print(file=server.stdin, flush=True)
            writer = int(server.stdout.readline())
            try:
                with pytest.raises(RunError, match="in use by another"):
                    reopen(tmp_path)
                time.sleep(delays.uniform(0, 0.08))
            finally:
                os.kill(writer, 9)
            assert server.stdout.readline() == "dead\n"
            with reopen(tmp_path) as folder:
                checkpoint, history = resume(folder)
            assert history.step_count >= reached
            reached = history.step_count
            assert history.step_columns()["step"].tolist() == list(range(1, reached + 1))
            assert not reached or checkpoint.weights()["w"][-1] == reached
            assert not list(tmp_path.glob("checkpoints/.*"))
