import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.checkpoint.format.history_log import HISTORY_FILES, HistoryLog, read_history
from treadle.errors import TreadleWarning
from treadle.history import History


def grow(history, loss, logs=None):
    for _ in range(3):
        history.add_step(history.step_count + 1, loss, 0.1, float("nan"), logs)
    history.add_epoch({"step": history.step_count, "train_loss": loss, "odd": float("nan")})


@given(st.lists(st.sampled_from(["grow", "log", "cut", "best", "record", "reopen"]), min_size=20))
def test_every_marker_gives_the_history_of_its_time(actions):
    with tempfile.TemporaryDirectory() as folder:
        run, history, past = Path(folder), History(), []
        log = HistoryLog(run, None)
        for time, action in enumerate([*actions, "record"]):
            if action in ("grow", "log"):
                grow(history, float(time), {f"log{time}": 1.0} if action == "log" else None)
            elif action == "cut":
                history.truncate(history.step_count // 2)
            elif action == "best":
                history.mark_best(history.step_count)
            elif action == "reopen":
                log = HistoryLog(run, log.marker)
                history = read_history(run, log.marker)
            else:
                log.record(history)
                past.append((log.marker, history.state_dict()))
        for marker, state in past:
            np.testing.assert_equal(read_history(run, marker).state_dict(), state)


@pytest.mark.parametrize("name", HISTORY_FILES)
def test_a_torn_tail_is_tolerated_and_earlier_damage_is_named(tmp_path, name):
    history, log = History(), HistoryLog(tmp_path, None)
    grow(history, 1.0)
    log.record(history)
    marker, safe = log.marker, (tmp_path / name).stat().st_size
    history.add_step(4, 1.0, 1.0, 1.0)
    log.record(history)
    whole = (tmp_path / name).read_bytes()
    for length in range(safe, len(whole)):
        (tmp_path / name).write_bytes(whole[:length])
        assert read_history(tmp_path, marker, to_end=True).step_count == 3
    for damaged in (whole[: safe - 1], b"?" + whole[1:]):
        (tmp_path / name).write_bytes(damaged)
        with pytest.warns(TreadleWarning, match=f"{name} is damaged"):
            assert read_history(tmp_path, marker).step_count in (0, 3)
