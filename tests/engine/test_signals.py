import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import runs_by_trainer as runs
import torch.nn.functional as F
import toys
from runs_by_trainer import at_step, outcome, send, steps_saved

import treadle as td
from treadle.engine import signals

pytestmark = pytest.mark.skipif(os.name != "posix", reason="It sends POSIX signals.")
DATA = toys.classes(22)
EXITS = {signal.SIGINT: 130, signal.SIGTERM: 143}


@pytest.fixture(autouse=True)
def default_handlers():
    before = {number: signal.signal(number, each) for number, each in signals.DEFAULTS.items()}
    yield
    after = {number: signal.signal(number, handler) for number, handler in before.items()}
    assert after == signals.DEFAULTS


def fit(trainer, *callbacks):
    toys.fit(trainer, DATA, DATA, epochs=2, batch_size=6, callbacks=callbacks)
    return outcome(trainer)


@pytest.mark.parametrize("number", EXITS)
@pytest.mark.parametrize("step", [2, 4, 8])
def test_a_signal_finishes_the_update_saves_and_exits(tmp_path, number, step):
    def before_step(trainer):
        if trainer.state.step == step - 1:
            send(number)

    errors = []
    watcher = toys.callback(
        before_step=before_step, after_fit=lambda t: errors.append(t.state.error)
    )
    with pytest.raises(SystemExit) as raised:
        fit(runs.trainer(tmp_path), watcher)
    assert (raised.value.code, errors) == (EXITS[number], [raised.value])
    assert steps_saved(tmp_path)[-1] == step
    assert fit(runs.trainer(tmp_path)) == fit(runs.trainer())


def test_a_second_ctrl_c_ends_it_at_once(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        fit(runs.trainer(tmp_path), at_step(2, lambda: [send(), send(), pytest.fail("went on")]))
    assert steps_saved(tmp_path) == []


def test_in_a_notebook_the_trainer_goes_on_and_a_restart_finds_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    trainer = runs.trainer(tmp_path)
    with pytest.raises(KeyboardInterrupt) as raised:
        fit(trainer, at_step(3, send))
    assert raised.type is KeyboardInterrupt
    expected = fit(trainer)
    assert trainer.state.step == 11
    assert fit(runs.trainer(tmp_path)) == expected


def test_a_long_validation_is_given_up_and_done_again(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "VALIDATION_SECONDS", 0)
    trainer = runs.trainer(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, toys.callback(before_evaluate=lambda _: send()))
    assert (trainer.history.rows, steps_saved(tmp_path)) == ([], [4])
    assert fit(runs.trainer(tmp_path)) == fit(runs.trainer())


def test_a_blocked_loader_does_not_swallow_it(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "BLOCKED_SECONDS", 0.05)

    def batches():
        yield from toys.batches(DATA, 11)
        send(signal.SIGTERM)
        time.sleep(500)

    with pytest.raises(SystemExit, match="143"):
        toys.fit(runs.trainer(tmp_path), batches())
    assert steps_saved(tmp_path) == [2]


@pytest.mark.parametrize("pause", [0, 500])
def test_a_signal_in_the_body_of_a_steps_loop(tmp_path, monkeypatch, pause):
    monkeypatch.setattr(signals, "BLOCKED_SECONDS", 0.05)

    def script():
        for state in runs.trainer(tmp_path).steps(DATA, steps=9, progress=False):
            if state.step == 3:
                send(signal.SIGTERM)
                time.sleep(pause)

    with pytest.raises(SystemExit, match="143"):
        script()
    assert steps_saved(tmp_path) == [3]


def test_a_users_own_handler_is_respected():
    received = []
    for handler in (lambda *_: received.append(True), signal.SIG_IGN):
        default = signal.signal(signal.SIGINT, handler)
        fit(runs.trainer(), at_step(2, send))
        assert signal.signal(signal.SIGINT, default) is handler
    assert received == [True]


def test_a_fit_runs_outside_the_main_thread():
    trainer = toys.trainer(loss=F.cross_entropy)
    thread = threading.Thread(target=fit, args=[trainer])
    thread.start()
    thread.join()
    assert trainer.state.step == 8


SCRIPT = """
import os, signal, sys, time, torch, treadle as td

class Send(td.Callback):
    def before_step(self, trainer):
        if trainer.state.step == 2:
            os.killpg(0, int(sys.argv[2]))  # As a terminal or a scheduler does: the workers too.
            time.sleep(0.3)

signal.signal(signal.SIGINT, signal.default_int_handler)
data = torch.utils.data.TensorDataset(torch.ones(40, 1), torch.ones(40))
loader = torch.utils.data.DataLoader(data, 2, num_workers=1)
trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), run=sys.argv[1], callbacks=Send())
trainer.fit(loader)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Its workers are forked.")
@pytest.mark.parametrize("number", EXITS)
def test_a_script_with_workers_ends_with_the_usual_status(tmp_path, number):
    command = [sys.executable, "-c", SCRIPT, tmp_path, str(int(number))]
    done = subprocess.run(command, start_new_session=True, capture_output=True, text=True)
    assert done.returncode == EXITS[number], done.stderr
    assert td.Run.open(tmp_path).checkpoint().info["step"] == 3
