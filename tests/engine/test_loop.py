import signal

import pytest
import torch
import torch.nn.functional as F
import toys
from toys import callback, classes, fit, mlp, weights

import treadle as td

DATA = classes(12)


def test_a_fit_by_steps_cycles_the_data_and_validates_as_asked():
    history = fit(toys.trainer(), DATA, DATA, steps=10, batch_size=4, valid_every=4)
    assert history.steps["step"].tolist() == list(range(1, 11))
    assert history.epochs[["epoch", "step"]].to_numpy().tolist() == [[2, 4], [3, 8], [4, 10]]
    assert history.epochs["valid_loss"].notna().all()


def test_the_history_has_its_columns():
    history = fit(toys.trainer(metrics=["accuracy"]), DATA, DATA, epochs=2, train_metrics=True)
    assert list(history.epochs) == [
        "epoch", "step", "lr", "train_loss", "train_accuracy", "valid_loss", "valid_accuracy",
        "seconds",
    ]  # fmt: skip
    # An epoch is one batch, so it is scored with the weights that the one before was validated on.
    assert history.rows[1]["train_accuracy"] == history.rows[0]["valid_accuracy"]


def test_the_training_loss_is_a_mean_over_samples():
    history = fit(toys.trainer(optimizer="sgd", lr=1e-12), DATA, batch_size=5)
    whole = F.cross_entropy(mlp()(DATA[0]), DATA[1]).item()
    assert history.rows[0]["train_loss"] == pytest.approx(whole)


def test_each_epoch_sees_every_sample_once_in_a_new_order():
    seen = []
    watch = callback(after_step=lambda trainer: seen.extend(trainer.state.batch[0][:, 0].tolist()))
    fit(toys.trainer(), DATA, epochs=2, batch_size=5, callbacks=watch)
    assert sorted(seen[:12]) == sorted(seen[12:]) == sorted(DATA[0][:, 0].tolist())
    assert seen[:12] != seen[12:]


def test_two_fits_and_steps_all_equal_one_fit():
    whole, halves, stepped = (toys.trainer(mlp(3, torch.nn.Dropout())) for _ in range(3))
    fit(whole, DATA, epochs=4, batch_size=4)
    fit(halves, DATA, epochs=2, batch_size=4)
    fit(halves, DATA, epochs=2, batch_size=4)
    for _ in stepped.steps(DATA, epochs=4, batch_size=4, progress=False):
        torch.rand(1)
    for other in (halves, stepped):
        assert torch.equal(weights(other.model), weights(whole.model))
        assert (other.state.step, other.state.epoch) == (12, 4)


def test_the_rate_of_a_fit_serves_that_fit_only():
    trainer = toys.trainer(lr=0.01)
    fit(trainer, DATA, lr=0.5)
    assert fit(trainer, DATA).steps["lr"].tolist() == [0.5, 0.01]


def test_no_epochs_change_nothing():
    trainer = toys.trainer()
    assert fit(trainer, DATA, epochs=0).rows == []
    assert torch.equal(weights(trainer.model), weights(mlp()))


def test_stop_ends_the_fit_and_validates_what_was_trained():
    trainer = toys.trainer()
    stop = callback(every=4, after_step=lambda trainer: trainer.stop("enough"))
    history = fit(trainer, DATA, DATA, epochs=5, batch_size=4, callbacks=[stop])
    assert (trainer.state.step, trainer.state.stop_reason) == (4, "enough")
    assert history.rows[-1]["valid_loss"] == pytest.approx(trainer.evaluate(DATA)["loss"])
    fit(trainer, DATA)
    assert (trainer.state.step, trainer.state.stop_reason) == (5, None)


def test_end_epoch_passes_over_the_rest_of_it():
    end = callback(every=2, after_step=lambda trainer: trainer.end_epoch())
    history = fit(toys.trainer(), DATA, epochs=3, batch_size=3, callbacks=[end])
    assert history.epochs["step"].tolist() == [2, 4, 6]


def test_skip_step_equals_leaving_the_batch_out():
    first, second, third = toys.batches(DATA, 4)

    def skip(trainer):
        if torch.equal(trainer.state.batch[0], second[0]):
            trainer.skip_step()

    skipping, reference = toys.trainer(), toys.trainer()
    fit(skipping, [first, second, third], callbacks=[callback(before_step=skip)])
    fit(reference, [first, third])
    assert skipping.state.step == 2
    assert torch.equal(weights(skipping.model), weights(reference.model))


def test_a_fit_by_steps_that_skips_everything_ends():
    skip = callback(before_step=lambda trainer: trainer.skip_step())
    with pytest.raises(td.DataError, match="never be reached"):
        fit(toys.trainer(), DATA, steps=1, callbacks=[skip])


@pytest.mark.parametrize("verb", ["stop", "end_epoch", "skip_step"])
def test_steering_needs_a_fit(verb):
    with pytest.raises(td.SettingError, match="during a fit"):
        getattr(toys.trainer(), verb)()


def leave_by_break(trainer):
    for _ in trainer.steps(DATA, epochs=3, progress=False):
        break


def leave_by_error_in_the_body(trainer):
    try:
        for _ in trainer.steps(DATA, epochs=3, progress=False):
            raise KeyError
    except KeyError:
        pass


def leave_by(error, event):
    def fail(trainer):
        raise error

    def leave(trainer):
        with pytest.raises(error):
            fit(trainer, DATA, DATA, epochs=3, callbacks=[callback(**{event: fail})])

    return leave


@pytest.mark.parametrize(
    "leave",
    [
        leave_by_break,
        leave_by_error_in_the_body,
        leave_by(KeyboardInterrupt, "after_step"),
        *(leave_by(ValueError, event) for event in ("before_fit", "after_batch", "after_fit")),
    ],
)
def test_every_exit_cleans_up(leave):
    ended = []
    trainer = toys.trainer(callbacks=[callback(after_fit=ended.append)])
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    generator = torch.get_rng_state()
    leave(trainer)
    assert len(ended) == len(trainer.callbacks) == 1
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.is_grad_enabled()
    assert not trainer.model.training
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
    done = trainer.state.step
    assert fit(trainer, DATA).step_count == done + 1


def test_a_new_fit_ends_steps_that_were_left_unfinished():
    ended = []
    trainer = toys.trainer(callbacks=[callback(after_fit=ended.append)])
    states = trainer.steps(DATA, epochs=3, progress=False)
    next(states)
    trainer.predict(DATA[0])
    fit(trainer, DATA)
    assert (len(ended), trainer.state.step, list(states)) == (2, 2, [])


def test_a_fit_inside_a_fit_is_refused():
    nested = callback(after_step=lambda trainer: fit(trainer, DATA))
    with pytest.raises(td.SettingError, match="during a fit"):
        fit(toys.trainer(), DATA, callbacks=[nested])


def test_a_set_in_which_no_target_counts_is_reported():
    x, y = classes()
    ignored = x, torch.full_like(y, -100)
    with pytest.raises(td.DataError, match="no target in `train` counts"):
        fit(toys.trainer(), ignored, epochs=2)
    with pytest.warns(td.TreadleWarning, match="No target of this set counts"):
        fit(toys.trainer(), (x, y), ignored)
