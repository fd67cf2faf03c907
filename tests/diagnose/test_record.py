import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle as td


def record_of(names, steps, keep=200):
    record = td.ActivationRecord()
    for step in steps:
        for name in names:
            record.add(name, [step, 0, 1, 0.5, 1, 0.01], np.arange(40), keep)
    return record


@given(st.integers(1, 400), st.integers(2, 30))
def test_thinning_keeps_the_ends_and_leaves_no_wide_gap(count, keep):
    steps = record_of("a", range(1, count + 1), keep).columns("a")["step"]
    assert (len(steps), steps[0], steps[-1]) == (min(count, keep), 1, count)
    assert np.diff(steps).max(initial=0) <= max(1, 3 * count / (keep - 1))


@pytest.mark.parametrize("plot", ["plot", "plot_dead", "plot_gradients", "plot_histograms"])
def test_plots_have_labels_and_take_any_name(plot, tmp_path):
    record = td.ActivationRecord.from_state(record_of([r"$\oops$", "_b"], [1]).state_dict())
    figure = getattr(record, plot)(tmp_path / "a.png")
    assert (figure.axes[0].get_xlabel(), bool(figure.axes[0].get_ylabel())) == ("step", True)
    assert [path.name for path in tmp_path.iterdir()] == ["a.png"]


def test_missing_layers():
    assert td.ActivationRecord().frame.empty
    with pytest.raises(td.SettingError, match="No activations are on record"):
        td.ActivationRecord().plot()
    with pytest.raises(td.SettingError, match=r"'c' is not on record.*\['a', 'b'\]"):
        record_of("ab", [1]).plot(layers="c")


def test_a_name_that_looks_like_a_pattern_is_found():
    record = td.ActivationRecord()
    for name in ("heads.a[0]", "body"):
        record.add(name, [1, 0, 1, 0, 1, 1], [1] * 40, keep=2)
    [legend] = record.plot(layers="heads.a[0]").legends
    assert [text.get_text() for text in legend.texts] == ["heads.a[0]"]
