import math

import pytest

from treadle.errors import SettingError
from treadle.optim import Improvement

MONITORS = {"train_loss": "min", "valid_loss": "min", "valid_accuracy": "max", "valid_odd": None}


def follow(improvement, values):
    improvement.check(MONITORS)
    return [improvement.update({improvement.name: value}) for value in values]


def test_better_means_by_more_than_min_delta_and_never_nan():
    improvement = Improvement(min_delta=0.25)
    values = [math.nan, 2.0, 1.75, 1.5, math.nan, 1.5]
    assert follow(improvement, values) == [False, True, False, True, False, False]
    assert (improvement.best, improvement.waited) == (1.5, 2)


def test_direction_comes_from_the_metric_unless_given():
    assert follow(Improvement("accuracy"), [0.5, 0.6]) == [True, True]
    assert follow(Improvement("accuracy", "min"), [0.5, 0.6]) == [True, False]


def test_a_row_without_the_metric_does_not_count():
    improvement = Improvement(mode="min")
    assert not improvement.update({"train_loss": 1.0})
    assert improvement.waited == 0


def test_state_and_reset():
    first, second = Improvement(), Improvement()
    follow(first, [1.0, 2.0])
    second.load_state_dict(first.state_dict())
    first.reset()
    assert (first.best, first.waited, second.best, second.waited) == (None, 0, 1.0, 1)


def test_errors():
    with pytest.raises(SettingError, match=r"Did you mean 'valid_loss'.*valid_accuracy"):
        Improvement("val_loss").check(MONITORS)
    with pytest.raises(SettingError, match="pass validation data to fit"):
        Improvement().check({"train_loss": "min"})
    with pytest.raises(SettingError, match="Pass mode='min' or mode='max'"):
        Improvement("odd").check(MONITORS)
    with pytest.raises(SettingError, match="but it is 'auto'"):
        Improvement(mode="auto")
