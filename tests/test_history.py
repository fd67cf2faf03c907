import math
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

from treadle.errors import DataError
from treadle.history import History

LOGS = st.lists(st.dictionaries(st.sampled_from("abc"), st.floats(-9, 9)), min_size=1, max_size=12)


def recorded(logs):
    history = History()
    for step, log in enumerate(logs, 1):
        history.add_step(step, 1 / step, 0.1, 2.0, log)
        if step % 2 == 0:
            history.add_epoch({"epoch": step // 2, "step": step, "train_loss": 1 / step})
    return history


def assert_same(one, other):
    assert_frame_equal(one.steps, other.steps)
    assert_frame_equal(one.epochs, other.epochs)


@given(LOGS)
def test_steps_equal_a_frame_of_dicts(logs):
    expected = [
        {"step": step, "loss": 1 / step, "lr": 0.1, "grad_norm": 2.0, **log}
        for step, log in enumerate(logs, 1)
    ]
    assert_frame_equal(recorded(logs).steps, pd.DataFrame(expected))


@given(LOGS, st.integers(0, 12))
def test_truncating_gives_the_shorter_run(logs, cut):
    history = recorded(logs)
    history.truncate(cut)
    assert_same(history, recorded(logs[:cut]))


@given(LOGS, st.integers(0, 12))
def test_columns_appended_in_parts_give_the_whole(logs, cut):
    whole, copy = recorded(logs), History()
    copy.extend_steps(recorded(logs[:cut]).step_columns())
    copy.extend_steps(whole.step_columns(cut))
    assert copy.step_count == len(logs)
    assert_frame_equal(copy.steps, whole.steps)


@given(LOGS)
def test_a_state_replaces_the_record(logs):
    history, other = recorded(logs), recorded([{"old": 1.0}] * 5)
    history.mark_best(2)
    other.load_state_dict(history.state_dict())
    assert_same(other, history)


def test_throughput_follows_the_epoch_rows():
    history, other = recorded([{}] * 2), History()
    for epoch in (2, 3):
        history.add_epoch({"epoch": epoch, "step": 2 * epoch}, {"samples_per_second": 10.0 * epoch})
    history.truncate(4)
    history.add_epoch({"epoch": 3, "step": 5}, {"samples_per_second": 7.0})
    other.load_state_dict(history.state_dict())
    expected = {"epoch": [1, 2, 3], "step": [2, 4, 5], "samples_per_second": [math.nan, 20, 7]}
    assert_frame_equal(other.throughput, pd.DataFrame(expected))
    assert "samples_per_second" not in other.epochs
    assert list(History().throughput) == ["epoch", "step"]


def test_a_history_stored_without_throughput_can_gain_some():
    stored, loaded = recorded([{}] * 2), History()
    state = stored.state_dict()
    del state["throughput"], stored.throughput_rows
    loaded.load_state_dict(state)
    for history in (loaded, pickle.loads(pickle.dumps(stored))):
        history.add_epoch({"epoch": 2, "step": 4}, {"samples_per_second": 5.0})
        assert history.throughput.dropna()["step"].tolist() == [4]


def test_what_was_handed_out_is_a_copy():
    history = recorded([{}, {}])
    columns, state = history.step_columns(), history.state_dict()
    columns["loss"][0] = state["rows"][0]["step"] = 9
    assert_same(history, recorded([{}, {}]))
    history.add_step(3, 0.0, 0.0, 0.0)
    assert len(columns["loss"]) == 2


def test_an_empty_history_has_its_columns():
    history = History()
    assert list(history.steps) == ["step", "loss", "lr", "grad_norm"]
    assert list(history.epochs) == ["epoch", "step", "lr", "train_loss", "seconds"]
    assert history.steps["step"].dtype == history.epochs["epoch"].dtype == np.int64
    assert repr(history) == "History(steps=0, rows=0)"


def test_rows_may_differ_in_their_keys():
    history = History()
    history.add_epoch({"epoch": 1.0, "step": 5.0, "seconds": 1.0})
    history.add_epoch({"epoch": 2, "step": 9, "valid_loss": 0.5, "skipped": 1, "seconds": 1.0})
    frame = history.epochs
    assert list(frame) == ["epoch", "step", "valid_loss", "skipped", "seconds"]
    assert frame["skipped"].tolist() == [0, 1]
    assert frame["step"].dtype == np.int64
    assert math.isnan(frame["valid_loss"][0])


def test_one_row_is_the_best_until_it_is_cut():
    history = recorded([{}] * 4)
    history.add_epoch({"epoch": 3, "step": 4})
    history.mark_best(2)
    history.mark_best(4)
    assert history.epochs["best"].tolist() == [False, True, False]
    history.truncate(3)
    assert history.best_step is None


def test_a_log_does_not_replace_a_built_in_column():
    assert recorded([{"loss": 7.0}]).steps[["loss", "logged_loss"]].to_numpy().tolist() == [[1, 7]]


def test_uneven_columns_are_refused():
    with pytest.raises(DataError, match="all of one length"):
        History().extend_steps({"step": [1, 2], "loss": [1.0], "lr": [1.0], "grad_norm": [1.0]})


def test_html_is_escaped():
    history = History()
    history.add_epoch({"epoch": 1, "step": 1, "valid_<script>": 1.0})
    assert "&lt;script&gt;" in history._repr_html_()
    assert "valid_<script>" in repr(history)


def test_a_history_shows_its_epochs_with_names_as_text():
    history = History()
    assert repr(history) == "History(steps=0, rows=0)"
    history.add_epoch({"epoch": 1, "step": 4, "<b>": 0.25})
    assert repr(history).split()[2:] == ["epoch", "step", "<b>", "1", "4", "0.25"]
    assert "&lt;b&gt;" in history._repr_html_()
