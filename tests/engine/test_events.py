import pytest
import toys
from toys import callback, classes, fit

import treadle as td

DATA = classes(8)


def test_events_come_in_their_order():
    expected = [
        "before_fit", "before_epoch", "before_step", "after_step", "before_evaluate", "after_batch",
        "after_evaluate", "after_epoch", "after_fit",
    ]  # fmt: skip
    seen = []
    watch = callback(**{name: lambda _, name=name: seen.append(name) for name in expected})
    fit(toys.trainer(callbacks=[watch]), DATA, DATA)
    assert seen == expected


class Note(td.Callback):
    def __init__(self, notes, name=None, order=0, every=1):
        self.notes, self.name, self.order, self.every = notes, name, order, every

    def after_step(self, trainer):
        self.notes.append(self.name or trainer.state.step)


def test_callbacks_run_by_order_then_as_listed_and_a_fits_own_leave_with_it():
    notes = []
    trainer = toys.trainer(callbacks=[Note(notes, "late", 1), Note(notes, "a"), Note(notes, "b")])
    fit(trainer, DATA, callbacks=[Note(notes, "visitor"), Note(notes, "early", -1)])
    fit(trainer, DATA)
    assert notes == ["early", "a", "b", "visitor", "late", "a", "b", "late"]


def test_every_counts_updates_across_epochs():
    notes = []
    fit(toys.trainer(), DATA, steps=10, batch_size=4, callbacks=[Note(notes, every=3)])
    assert notes == [3, 6, 9]


def test_callbacks_can_be_added_and_removed_during_a_fit():
    notes, trainer = [], toys.trainer()
    for state in trainer.steps(DATA, steps=6, progress=False):
        if state.step == 2:
            trainer.add_callback(Note(notes))
        if state.step == 4:
            trainer.remove_callback(Note)
    assert notes == [3, 4]
    with pytest.raises(td.SettingError, match="not among the callbacks"):
        trainer.remove_callback(Note)


def test_the_output_is_there_for_a_callback_that_asks():
    outputs = []
    watch = callback(needs_output=True, after_step=lambda t: outputs.append(t.state.output))
    fit(toys.trainer(), DATA, callbacks=[watch])
    assert outputs[0].prediction.shape == (8, 3)
    assert not outputs[0].prediction.requires_grad


def test_log_reaches_every_listener():
    seen = []
    listeners = [callback(on_log=lambda _, *entry: seen.append(entry)) for _ in range(2)]
    toys.trainer(callbacks=listeners).log("speed", 3)
    assert seen == [("speed", 3)] * 2


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"on_epoch_end": print}, "on_epoch_end is no event.*after_epoch"),
        ({"on_batch": print}, "Derive the class from td.Transform"),
        ({"every": 0}, "every is 0"),
    ],
)
def test_a_callback_that_would_never_run_is_refused(members, message):
    with pytest.raises(td.SettingError, match=message):
        toys.trainer(callbacks=[callback(**members)])


def test_a_helper_may_be_named_like_an_event():
    toys.trainer(callbacks=[callback(after_epoch=print, on_improvement=print)])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (td.EarlyStopping, r"holds the class EarlyStopping. Pass an instance"),
        (td.Cosine(), r"holds Cosine, which is a schedule. Pass it as fit\(..., schedule"),
        (print, "which is no td.Callback"),
    ],
)
def test_what_is_no_callback_is_refused(given, message):
    with pytest.raises(td.SettingError, match=message):
        toys.trainer(callbacks=[given])
