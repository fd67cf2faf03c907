import contextlib
import io
import os
import sys
import threading
from types import SimpleNamespace

import pytest

from treadle.callbacks.progress import Progress
from treadle.history import History
from treadle.protocols import Plan


def fit(progress, *, total=600, resume_at=0, reason=None, extra=None):
    """Send `progress` the events of 3 epochs of 200 steps."""
    state = SimpleNamespace(step=0, epoch=0, lr=0.01, metrics={}, stop_reason=None)
    state.throughput = {"samples_per_second": 1920.4, "peak_memory_mb": 512.2}
    plan = Plan(0, 0, total, 3, 200, {"valid_loss": "min"})
    trainer = SimpleNamespace(state=state, plan=plan, history=History())
    progress.before_fit(trainer)
    state.step, state.epoch = resume_at, resume_at // 200
    while state.epoch < 3:
        progress.before_epoch(trainer)
        while state.step < 200 * (state.epoch + 1):
            state.step += 1
            trainer.history.add_step(state.step, 1.0 + state.step % 2, 0.01, 1.0)
            if state.step % 100 == 0:
                progress.on_tick(trainer)
        state.epoch += 1
        state.metrics = {"train_loss": 1.5, "valid_loss": 0.25}
        row = {"epoch": state.epoch, "step": state.step, "lr": 0.01, **state.metrics}
        trainer.history.add_epoch({**row, **(extra or {}).get(state.epoch, {}), "seconds": 0.5})
        progress.after_epoch(trainer)
    state.stop_reason = reason
    progress.after_fit(trainer)


def in_terminal(monkeypatch, **options):
    pty = pytest.importorskip("pty")
    monkeypatch.setenv("COLUMNS", "160")
    reader, writer = pty.openpty()
    chunks = []

    def drain():
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while chunk := os.read(reader, 4096):
                chunks.append(chunk)

    thread = threading.Thread(target=drain)
    thread.start()
    with os.fdopen(writer, "w", encoding="utf-8") as terminal, contextlib.redirect_stdout(terminal):
        fit(Progress(), **options)
    thread.join()
    os.close(reader)
    return b"".join(chunks).decode()


def screen(text):
    """What is left to see once carriage returns have done their work."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        lines.append(shown.rstrip())
    return "\n".join(lines)


TABLE = """\
epoch     step         lr  train_loss  valid_loss    seconds
    1      200   1.00e-02      1.5000      0.2500       0.50
    2      400   1.00e-02      1.5000      0.2500       0.50
    3      600   1.00e-02      1.5000      0.2500       0.50
"""


def test_a_file_gets_a_line_an_epoch_and_no_cursor_codes(capsys):
    fit(Progress())
    assert capsys.readouterr() == (TABLE, "")


def test_each_fit_has_a_header_and_ends_with_its_stop_reason(capsys):
    progress = Progress()
    fit(progress, reason="no improvement")
    fit(progress)
    assert capsys.readouterr().out == f"{TABLE}Stopped at step 600: no improvement\n{TABLE}"


def test_a_new_column_brings_a_new_header(capsys):
    fit(Progress(), extra={2: {"skipped": 4}})
    lines = [line.split()[-2:] for line in capsys.readouterr().out.splitlines()]
    assert lines[2:] == [["skipped", "seconds"], ["4", "0.50"], ["-", "0.50"]]


def test_a_terminal_gets_a_bar_that_leaves_only_the_table(monkeypatch):
    text = in_terminal(monkeypatch)
    for expected in [
        "epoch 2/3",
        "300/600",
        "left",
        "step/s",
        "1,920 samples/s",
        "peak 512 MB",
        "loss=1.5",
        "valid_loss=0.25, lr=0.01",
    ]:
        assert expected in text
    assert screen(text) == TABLE


def test_an_unknown_total_is_counted(monkeypatch):
    text = in_terminal(monkeypatch, total=None)
    assert "step 300 [" in text
    assert screen(text) == TABLE


def test_a_resumed_bar_starts_where_the_run_stood(monkeypatch):
    text = in_terminal(monkeypatch, resume_at=250)
    assert "250/600" in text
    assert " 0/600" not in text


def test_a_notebook_gets_a_bar(monkeypatch):
    stream = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stdout", stream)
    fit(Progress())
    assert "300/600" in stream.getvalue()


def test_no_standard_output_at_all(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    fit(Progress())
