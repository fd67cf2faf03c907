"""The training loop: epochs, updates, validation and checkpoints, in order."""

import math
import sys
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple, NoReturn

from torch.optim import Optimizer

from treadle.engine.checkpointer import Checkpointer
from treadle.engine.error_hints import explain_error
from treadle.engine.evaluation import feed
from treadle.engine.events import overriding
from treadle.engine.fit import FitSettings, FitState
from treadle.engine.forward import Forward
from treadle.engine.parts import Parts
from treadle.engine.preparation import prepare
from treadle.engine.runner import StepRunner, warm_allocator
from treadle.engine.sanity_check import sanity_check
from treadle.engine.signals import Abandoned
from treadle.engine.step import SAMPLES, Step, StepResult
from treadle.errors import DataError, ModelError, NonFiniteError, SettingError
from treadle.internals.heap import keeping_freed_memory
from treadle.metrics.logs import read_logs, scalars
from treadle.metrics.loss_meter import LossMeter
from treadle.model.sync_param_groups import Structure
from treadle.optim import Schedulers, base_lr, set_base_lr
from treadle.protocols import Callback, Output
from treadle.randomness import has_moved

# A fit by steps gives up after this many epochs in a row without an update.
IDLE_EPOCHS = 100
# From this `order` on, callbacks find in a row what earlier ones logged in their `after_epoch`.
MONITORS_ORDER = 500


class Failure(NamedTuple):
    """An update that was not finite, and the RNG state in which it began."""

    fit: FitState
    window: list[Any]
    loss: float
    norm: float
    rng_state: Any


class Loop(FitState):
    """Runs one fit. It is a state machine, which a resume can enter between any two updates.

    Args:
        build_runner: Returns the runner of the updates, once all `before_fit` have run.
        diagnose: Returns the error for a non-finite update, given any that a callback raised.
    """

    def __init__(
        self,
        parts: Parts,
        settings: FitSettings,
        checkpointer: Checkpointer,
        build_runner: Callable[["Loop"], StepRunner],
        diagnose: Callable[[Failure, NonFiniteError | None], NonFiniteError],
    ) -> None:
        super().__init__(parts, settings)
        self.checkpointer, self._build_runner, self._diagnose = checkpointer, build_runner, diagnose
        self.rng_state: Any = None  # As the latest update began.
        self._draws: bool | None = None  # Whether undisturbed updates draw random numbers.
        self._started: list[Callback] = []
        self._ready = self._stale = self._ignored = False

    def run(self) -> Generator[None, None, None]:
        """Train, yielding after each update. However this ends, everything is cleaned up."""
        parts, control, signals = self.parts, self.control, self.control.signals
        with signals, ExitStack() as exits, parts.random:
            try:
                self._set_up(exits)
                if self.checkpointer.resume(self):
                    self._prepare()
                    while control.should_continue() and not self._is_done():
                        if self._advance():
                            signals.waiting = True
                            yield
                            signals.waiting = False
                    self._require_an_update()
                self.checkpointer.finish(self, "left" if control.left else "finished")
            except GeneratorExit:  # The caller has left a `steps()` loop.
                signals.waiting = False
                control.sync(leaving=True)
                self.checkpointer.finish(self, "left")
                raise
            except BaseException as error:
                parts.status.error = error
                parts.group.abort()  # The other ranks may be anywhere.
                raise
            finally:
                parts.timing.switch(None)
                self._tear_down()

    def _advance(self) -> bool:
        """Do the one thing that is due next, and return whether that was an update."""
        position, control = self.position, self.control
        if control.signals.received is not None:
            self._interrupt(save=True)
        if not self._epoch_is_over():  # Otherwise the epoch is closed first.
            if position.unreported and (self._validation_is_due() or self._should_stop()):
                self._validate_and_log()
                return False
            if control.checkpoint_due:
                control.checkpoint_due = False
                self.checkpointer.maybe_save()
                return False
        if not position.in_epoch:
            self._start_epoch()
        try:
            if self.runner.run_ahead():
                return True
            window = self.next_window()
        except _LoaderInterrupted:
            # Only the batch count still holds, so a loader with state of its own goes back to
            # the last checkpoint.
            self._interrupt(position.batches > 0 and not hasattr(self.settings.train, "state_dict"))
        if not window:
            self._end_epoch()
            return False
        return self.train_step(window)

    def train_step(self, window: list[Any]) -> bool:
        """Make one update, with the events around it. Return whether it was applied."""
        status, events, control = self.parts.status, self.parts.events, self.control
        events.timing.switch("step")
        self.position.unreported, status.batch = True, window[-1]
        applied = control.skipping = False
        self.apply_schedules()
        if events.listeners["before_step"]:
            events.emit_step("before_step", status.step + 1)
            self.apply_schedules()  # A callback may have set the learning rate.
        control.before_step()
        if not control.skipping and status.stop_reason is None:
            applied = self.record(self.launch(window), window)
        if applied and events.listeners["after_step"]:
            events.emit_step("after_step", status.step)
        self.tick()
        return applied

    def next_window(self) -> list[Any]:
        """Return the batches of the next update: none, if the epoch is over."""
        parts, position, signals = self.parts, self.position, self.control.signals
        parts.timing.switch("data")
        if position.ending:
            return []
        if self._batches is None:
            self._batches = self.source.epoch(parts.status.passes - 1, position.batches)
        signals.waiting = True
        try:
            window = list(islice(self._batches, parts.accumulate))
        except BaseException:
            if signals.received is None:
                raise
            raise _LoaderInterrupted from None
        finally:
            signals.waiting = False
        if not position.batches:  # Only now is this epoch's length known.
            done = parts.status.step - self.plan.first_step
            self.schedulers.begin_epoch(done, self.source.batches, parts.accumulate)
        position.batches += len(window)
        return window

    def apply_schedules(self, ahead: int = 0) -> None:
        """Set the learning rate and all else that is scheduled, for the next or a later update."""
        status, plan = self.parts.status, self.plan
        done = status.step - plan.first_step + ahead
        status.lr = self.schedulers.apply(done, status.epoch - plan.first_epoch)

    def launch(self, window: list[Any]) -> StepResult:
        """Start an update, without waiting for the device."""
        events, first = self.parts.events, self._unchecked
        undisturbed = self.source.is_uniform and not self.schedulers.calls_user_code
        disturbed = events.count != self._events_seen or not undisturbed
        self._events_seen = events.count
        if disturbed and self._adopt_new_layers() | self._track_unfrozen():
            self.refresh_parameters()
        if disturbed or self._draws is not False:  # Marking takes 3% of a small update.
            before, self.rng_state = self.rng_state, self.parts.random.mark()
            self._draws = None if disturbed else self._draws or has_moved(before, self.rng_state)
        try:
            try:
                result = self.runner.update(window, disturbed, self.position.batches == len(window))
            except _NewLayer:
                self.refresh_parameters()
                result = self.runner.update(window, True)
        except Exception as error:
            explain_error(error, self.forward, window, first)
        if first or self._stale:  # Lazy and new modules now have their buffers.
            self.refresh_parameters()
            self._stale = False
        return result

    def record(self, result: StepResult, window: list[Any]) -> bool:
        """Read an update's result into the history, and return whether it was applied."""
        status = self.parts.status
        applied, loss, weight, norm = result.numbers.tolist()  # Waits for the device.
        if weight == SAMPLES:  # With one batch in each update, a count bears only on reports.
            weight = self.source.samples_in(window[0]) or 1
        self.throughput.add(window, weight)
        if not applied:
            self._skip_or_raise(Failure(self, window, loss, norm, self.rng_state), weight)
            return False
        logs = self.log_buffer.add(read_logs(result.logs), weight) if result.logs else {}
        self.count_update(loss, weight, result.summed, norm, logs)
        if result.logs:
            self.log_buffer.write_if_due(status.step)
        for status.output in result.outputs:
            feed(self.train_metrics, status.output)
        self.parts.precision.after_update()
        if self.runner.tier == "eager":
            self.runner.plan(max(status.step, self.plan.first_step + (self.plan.steps or 0)))
        return True

    def count_update(
        self, loss: float, weight: float, summed: bool, norm: float, logs: dict[str, float]
    ) -> None:
        """Add an update to the counters and the history."""
        status, position = self.parts.status, self.position
        status.step += 1
        status.loss = loss
        if self.forward.step is not None:
            self.forward.step.fill_(status.step)
        position.updates += 1
        position.idle_epochs, position.unreported = 0, True
        self.meter.add(loss, weight, summed, logs)
        self.parts.history.add_step(status.step, loss, status.lr, norm, logs | self.schedulers.logs)

    def tick(self) -> None:
        """After one or more updates, see to whatever goes by the clock."""
        if ticked := self.control.tick():
            self.parts.status.throughput = self.throughput.measure()
            self.parts.events.emit("on_tick")
        if ticked or self.checkpointer.period:
            self.control.checkpoint_due = True

    def quiet_steps(self) -> int:
        """Return how many updates can follow before anything needs the result of one."""
        step, listeners = self.parts.status.step, self.parts.events.listeners
        if self.parts.status.stop_reason is not None or self.position.ending:
            return 0
        periods = [self.checkpointer.period, *(each.log_every for each in listeners["on_log"])]
        limits = [period - step % period for period in periods if period]
        for callback in listeners["before_step"] + listeners["after_step"]:
            limits.append(callback.every - 1 - step % callback.every)
        if self.plan.epochs is None:
            limits.append(self.plan.first_step + (self.plan.steps or 0) - step)
        if self.settings.row_steps is not None:
            limits.append(self.settings.row_steps - self.position.updates)
        return min(limits, default=sys.maxsize)

    def _skip_or_raise(self, failure: Failure, weight: float) -> None:
        for batch in failure.window:
            self.forward.check(batch)
        if weight == 0:  # Nothing to learn from, and nothing wrong.
            self._ignored = True
            return
        if weight < 0:
            raise ModelError(f"The loss's weight is {weight}. It is a count: make it 0 or more.")
        self.position.skipped += 1
        overflow = math.isfinite(failure.loss) and not math.isfinite(failure.norm)
        if overflow and self.parts.precision.lower_scale():
            return
        self.control.skipping = False
        try:
            self.parts.events.emit("on_non_finite")
        except NonFiniteError as refusal:
            raise self._diagnose(failure, refusal) from None
        self.control.sync()
        if not self.control.skipping:
            raise self.control.choose_error(self._diagnose(failure, None))

    def _start_epoch(self) -> None:
        position = self.position
        self.parts.timing.switch("data")
        position.in_epoch = position.unreported = True
        position.batches, position.ending = 0, False
        self.parts.status.passes += 1
        self.parts.events.emit("before_epoch")
        self.control.sync()

    def _end_epoch(self) -> None:
        position = self.position
        self.close_batches()
        self.parts.status.epoch += 1
        position.in_epoch = position.ending = False
        position.idle_epochs += 1
        self.control.checkpoint_due = True
        if self.plan.epochs is None and position.idle_epochs > IDLE_EPOCHS:
            raise DataError(
                f"{IDLE_EPOCHS} epochs in a row brought no update, so steps={self.plan.steps} "
                "would never be reached. Every batch was skipped, or had no target that counts."
            )

    def _require_an_update(self) -> None:
        if self._ignored and self.parts.status.step == self.plan.first_step:
            raise DataError(
                "The fit made no update, because no target in `train` counts: all are ignored, "
                "masked or of weight 0. Check the labels, and whether truncation has cut them off."
            )

    def _validate_and_log(self) -> None:
        """Validate, and add a row to the history."""
        parts, position, status = self.parts, self.position, self.parts.status
        parts.timing.switch("evaluation")
        trained = {"loss": self.meter.loss}
        if self.train_metrics and self.meter.weight:
            trained |= self.train_metrics.compute()
        if not position.logged:  # A resume may come back to a validation that was cut short.
            position.logged = True
            self.log_buffer.write()
            parts.events.log_all("train_", trained)
        trained = self.forward.summarize(self.meter.logs | trained)
        results = {"train_loss": trained["loss"]} | {f"train_{k}": v for k, v in trained.items()}
        status.metrics = status.metrics | scalars(results)
        found = results | self._validate()
        results = scalars(found)
        self.arrays = {name: value for name, value in found.items() if name not in results}

        row = {"epoch": status.epoch + position.in_epoch, "step": status.step, "lr": status.lr}
        row |= results
        if parts.events.listeners["on_non_finite"] or parts.precision.scale is not None:
            row["skipped"] = position.skipped
        status.throughput = self.throughput.measure(restart=True)
        parts.history.add_epoch(row | {"seconds": self._seconds()}, status.throughput)
        self.schedulers.observe(results)

        self.meter = LossMeter()
        self.train_metrics.reset()
        updated = position.updates > 0
        position.start_row()
        self._row_started = time.perf_counter()
        self.refresh_parameters()
        self.disturb()
        with parts.modes.kept():
            self._after_epoch()
        self.control.sync()
        parts.timing.switch(None)
        self.control.checkpoint_due = True
        if updated:
            try:
                self.monitors.confirm(parts.history.rows)
            except SettingError:  # A misspelt name must not cost the training so far.
                self.checkpointer.finish(self, "interrupted")
                raise

    def _after_epoch(self) -> None:
        """Show callbacks the new row, with the monitored values of `trainer.log` in it."""
        events, row = self.parts.events, self.parts.history.rows[-1]
        listeners = events.listeners["after_epoch"]
        events.timing.switch("callbacks")
        for callback in (each for each in listeners if each.order < MONITORS_ORDER):
            events.call(callback, "after_epoch")
        if logged := {name: v for name, v in self.logged.take().items() if name not in row}:
            row |= logged
            self.parts.status.metrics = self.parts.status.metrics | logged
            self.schedulers.observe(logged)
        for callback in (each for each in listeners if each.order >= MONITORS_ORDER):
            events.call(callback, "after_epoch")

    def _validate(self) -> dict[str, Any]:
        if not self.validation.sources:
            return {}
        signals = self.control.signals
        signals.waiting = True
        try:
            return self.validation.run(self.forward, self.settings.validations(self.plan))
        except (Abandoned, Exception) as error:
            if signals.received is None:
                raise
            self._interrupt(save=isinstance(error, Abandoned))  # A resume validates again.
        finally:
            signals.waiting = False

    def _interrupt(self, save: bool) -> NoReturn:
        signals = self.control.signals
        signals.waiting = False
        if save and not signals.forced:
            self.checkpointer.finish(self, "interrupted")
        raise signals.exit() from None

    def _epoch_is_over(self) -> bool:
        position = self.position
        return position.in_epoch and (position.ending or position.batches == self.source.batches)

    def _validation_is_due(self) -> bool:
        settings, epochs = self.settings, self.parts.status.epoch - self.plan.first_epoch
        if settings.row_steps is not None:
            return self.position.updates >= settings.row_steps
        return not self.position.in_epoch and epochs % settings.row_epochs == 0

    def _should_stop(self) -> bool:
        status, plan = self.parts.status, self.plan
        if status.stop_reason is not None:
            return True
        if plan.epochs is not None:
            return status.epoch - plan.first_epoch >= plan.epochs
        return status.step - plan.first_step >= (plan.steps or 0)

    def _is_done(self) -> bool:
        return not self.position.unreported and not self._epoch_is_over() and self._should_stop()

    def _set_up(self, exits: ExitStack) -> None:
        parts, settings, status = self.parts, self.settings, self.parts.status
        own_lr = base_lr(parts.optimizer)
        self.remember_options()
        self.declare_logs()
        lr = own_lr if settings.lr is None else settings.lr
        self.schedulers = Schedulers(parts.optimizer, settings.schedule, lr, self.plan)
        if settings.lr is not None:
            exits.callback(lambda: set_base_lr(parts.optimizer, own_lr))
        exits.callback(self.schedulers.close)
        exits.enter_context(parts.timing.of_fit())
        exits.enter_context(self.checkpointer.open(self))
        exits.enter_context(parts.strategy.training())
        status.stage, status.stop_reason, status.error = "train", None, None
        status.columns = self.source.columns or status.columns
        exits.callback(parts.modes.eval)
        exits.callback(parts.model.zero_grad)
        parts.optimizer.zero_grad()
        parts.modes.train()
        exits.enter_context(self.checkpointer.track(self))
        self._row_started = time.perf_counter()
        for callback in parts.events.callbacks:
            self.start_callback(callback)

        warm_allocator()
        exits.enter_context(keeping_freed_memory())
        self.forward = parts.forward(settings.model_kwargs)
        self._structure = Structure(parts.model)
        self.runner = self._build_runner(self)
        self.runner.step.keep_outputs = self._outputs_are_wanted()
        self.runner.step.forward_hooks.insert(0, self._after_forward)
        self._ready = True

    def make_runner(
        self, forward: Forward, optimizer: Optimizer, kind: type[Step] = Step
    ) -> StepRunner:
        """Return the runner of a step that trains on this fit's data."""
        parts, source = self.parts, self.source
        sync = parts.strategy.gradient_sync(source, self.control, bool(self.train_metrics))
        step = kind(forward, optimizer, parts.events.transforms, parts.accumulate, sync)
        forward.training.samples_in, step.accumulation.stacks = source.samples_in, source.stacks
        return parts.runners.for_step(step)

    def _prepare(self) -> None:
        if self.position.unprepared:
            prepare(self.parts, self.settings)
            self.position.unprepared = False
            self.refresh_parameters()

    def _after_forward(self, output: Output) -> None:
        if self._adopt_new_layers():
            self._stale = True  # In mid-update the buffers must stay those that were saved.
            self.runner.step.refresh_parameters(buffers=False)
            if self.parts.group.world_size > 1:
                raise _NewLayer
        if self._unchecked:
            self._unchecked = False
            sanity_check(self, output)

    def _adopt_new_layers(self) -> bool:
        """Add to the optimizer any layers that were made during this fit."""
        parts = self.parts
        if not (parts.strategy.whole_model and self._structure.changed()):
            return False
        parts.sync_model()
        self._structure = Structure(parts.model)
        return True

    def _track_unfrozen(self) -> bool:
        """Let the weight averages copy newly unfrozen parameters, before these are updated."""
        if not (transforms := self.parts.events.transforms):
            return False
        tracking = overriding(transforms, "track_unfrozen")
        return sum(transform.track_unfrozen() for transform in tracking) > 0

    def start_callback(self, callback: Callback) -> None:
        """Call a callback's `before_fit` now, and its `after_fit` when the fit ends."""
        self.parts.events.call(callback, "before_fit")
        self._started.append(callback)
        self.parts.events.started.add(id(callback))
        if self._ready:
            self.runner.step.keep_outputs = self._outputs_are_wanted()

    def _outputs_are_wanted(self) -> bool:
        callbacks = self.parts.events.callbacks
        return bool(self.train_metrics) or any(callback.needs_output for callback in callbacks)

    def _tear_down(self) -> None:
        status = self.parts.status
        try:
            with ExitStack() as ends:  # Each runs, even if one before it raises.
                for callback in reversed(self._started):
                    ends.callback(self.parts.events.call, callback, "after_fit")
                self.close_batches()
        except BaseException:
            self.parts.group.abort()
            raise
        finally:
            status.stage = status.batch = status.output = status.error = None

    def explain(self) -> str:
        """Say how the updates are run, and why."""
        runs = self.runner.explain() if self._ready else "no update has been made yet"
        if hasattr(self.parts.task, "explain"):
            runs += f"\n{self.parts.task.explain()}"
        return runs + self.parts.strategy.explain(self.source)


class _NewLayer(Exception):
    """Each rank ran a layer that it had just made. Now that all have rank 0's, they start again."""


class _LoaderInterrupted(BaseException):
    """A signal came while the loader was blocked, or its workers died of the signal."""
