"""Each of several callbacks of one class gets its own state back."""

import itertools
import warnings

import pytest
import torch
import toys

import treadle as td

LAUNCHES = itertools.count()


class Total(td.Callback):
    def __init__(self, amount, **others):
        self._amount, self.total = amount, 0
        vars(self).update(others)

    def after_step(self, trainer):
        self.total += self._amount() if callable(self._amount) else int(self._amount)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def totals(folder, first, then):
    """Return the totals after two updates with the first callbacks, and one with the others."""
    for steps, callbacks in ((2, first), (3, then)):
        trainer = toys.trainer(run=td.Run(folder, resume=True))
        toys.fit(trainer, toys.classes(), steps=steps, callbacks=callbacks)
    return [each.total for each in then]


@pytest.mark.parametrize("stamped", [False, True])
@pytest.mark.parametrize(
    ("first", "then", "wanted"),
    [
        ([1, 10], [10, 1], [30, 3]),
        ([1], [100, 1], [100, 3]),
        ([1, 10], [10], [30]),
        ([1, 10, 100], [100, 1000, 10, 1], [300, 1000, 30, 3]),
        ([1], [5], [7]),
        ([1, 10], [10, 5], [30, 7]),
        ([lambda: 1, lambda: 10], [lambda: 10, lambda: 1], [30, 3]),
        (torch.tensor([1, 10]), torch.tensor([10, 1]), [30, 3]),
    ],
)
def test_a_resume_may_reorder_add_remove_and_edit_them(tmp_path, first, then, wanted, stamped):
    def made(amounts):
        return [Total(each, began=next(LAUNCHES) * stamped, unit="steps") for each in amounts]

    with warnings.catch_warnings(action="error", category=td.TreadleWarning):
        assert totals(tmp_path, made(first), made(then)) == wanted


@pytest.mark.parametrize(
    ("then", "said", "wanted"),
    [([2, 20], "go by position", [4, 40]), ([2, 20, 200], "start afresh", [2, 20, 200])],
)
def test_a_warning_says_when_nothing_tells_them_apart(tmp_path, then, said, wanted):
    with pytest.warns(td.TreadleWarning, match=said):
        assert totals(tmp_path, [Total(1), Total(10)], [*map(Total, then)]) == wanted


def test_a_state_without_settings_goes_by_position():
    trainer = toys.trainer(callbacks=(both := [Total(1), Total(10)]))
    trainer.load_state_dict({"callbacks": {"Total": {"total": 4}, "Total#2": {"total": 5}}})
    assert [each.total for each in both] == [4, 5]


def test_transforms_are_loaded_into_their_owners(tmp_path):
    class Summing(Total, td.Transform):
        pass

    toys.fit(first := toys.trainer(callbacks=[Summing(1), Summing(10)]), toys.classes(), steps=2)
    then = [Summing(100), Summing(10), Summing(1)]
    toys.trainer(callbacks=then).load(first.save(tmp_path / "saved"))
    assert [each.total for each in then] == [0, 20, 2]
