from datetime import timedelta

import pytest

from treadle.checkpoint.storage.run import Run
from treadle.errors import SettingError
from treadle.intervals import Interval


@pytest.mark.parametrize(
    ("given", "amount", "unit"),
    [
        (5, 5, "steps"),
        ("500 steps", 500, "steps"),
        ("2 Epochs", 2, "epochs"),
        ("epoch", 1, "epochs"),
        ("10 min", 600, "seconds"),
        ("30s", 30, "seconds"),
        ("0.5h", 1800, "seconds"),
        (timedelta(minutes=2), 120, "seconds"),
    ],
)
def test_save_every(given, amount, unit):
    assert Run("r", save_every=given).save_every == Interval(amount, unit)


@pytest.mark.parametrize(
    ("argument", "value"),
    [("save_every", bad) for bad in (0, True, 1.5, "10", "1.5 steps", "5ms", timedelta(0))]
    + [("keep", 0), ("best", -1), ("mode", "low"), ("allow", [1]), ("resume", "no"), ("path", 3)],
)
def test_bad_settings(argument, value):
    with pytest.raises(SettingError, match=f"{argument} must be"):
        Run(**{"path": "r", argument: value})


def test_plain_forms():
    run = Run("r", save_every=bool, keep=1, allow="lr")
    assert (run.save_every, run.keep, run.allow) == (bool, 2, {"lr"})
