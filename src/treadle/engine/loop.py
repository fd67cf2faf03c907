"""One fit: epochs, updates and validation, in order."""

import math
import time
from collections.abc import Generator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from typing import Any, NoReturn, cast

from treadle.checkpoint.state.tracking import Checkpointer
from treadle.data import Source
from treadle.diagnose.non_finite import Failure, non_finite_error
from treadle.distributed.control_sync import Agreement, Consensus
from treadle.distributed.sync_batch_norm import recomputing, replaced
from treadle.engine.error_hints import explain_error
from treadle.engine.evaluation import evaluate, feed
from treadle.engine.fit import FitSettings
from treadle.engine.fit_state import FitState
from treadle.engine.logs import read_logs, send
from treadle.engine.parts import Parts
from treadle.engine.preparation import prepare
from treadle.engine.signals import Abandoned
from treadle.engine.step import SAMPLES, Step, StepResult
from treadle.errors import DataError, ModelError, NonFiniteError
from treadle.metrics.loss_meter import LossMeter
from treadle.model.sync_param_groups import Structure
from treadle.multi_optimizer.runner import PhasesRunner, has_phases
from treadle.optim import Schedulers, base_lr, set_base_lr
from treadle.protocols import Callback, TrainerView

TICK_SECONDS = 0.1
# A fit by steps gives up after this many epochs in a row without an update.
IDLE_EPOCHS = 100


class _NewLayer(Exception):
    """Each rank ran a layer that it had just made. Now that all have rank 0's, they start again."""


class Loop(FitState):
    """Runs one fit. Making it checks the settings; `run` does the training."""

    def __init__(
        self, parts: Parts, settings: FitSettings, trainer: TrainerView, checkpointer: Checkpointer
    ) -> None:
        super().__init__(parts, settings)
        self.checkpointer = checkpointer
        self.trainer = trainer
        self._phased = has_phases(parts)
        self.skipping = False
        self.reloaded = False  # Weights were loaded, as by a callback that keeps the best.
        self.next_tick = 0.0
        self.queued = 0  # Updates whose results are yet to be read; see `QueuedLoop`.
        self._exits = ExitStack()
        self._started: list[Callback] = []
        self._ready = self._stale = False
        self._visit_is_due = False
        self.agreement = (Agreement if parts.layout.group.world_size == 1 else Consensus)(self)
        self._signals = self.agreement.signals

    def run(self) -> Generator[None, None, None]:
        """Train, pausing after each update. However this ends, everything is cleaned up."""
        status, signals, timing = self.parts.status, self._signals, self.parts.timing
        with signals, self._exits, self.parts.random:
            try:
                self._begin()
                going = self.checkpointer.start(self)
                if going and self.position.unprepared:
                    prepare(self.parts, self.settings)
                    self.position.unprepared = False
                    self.step.refresh_parameters()
                while going and self.agreement.goes_on():
                    position = self.position
                    spent = position.ending or position.batches == self.source.batches
                    # An epoch that has run out is closed before its last row is made.
                    closing = position.in_epoch and spent
                    finished = not closing and self._finished()
                    if finished and not position.unreported:
                        break
                    if signals.received is not None:
                        self._obey_signal(save=True)
                    if not closing and position.unreported and (finished or self._row_is_due()):
                        self._add_row()
                    elif self._visit_is_due and not closing:
                        self._visit_is_due = False
                        self.checkpointer.visit()
                    elif not (window := self._next_window()):
                        self._close_epoch()
                    elif self._update(window):
                        signals.waiting = True
                        timing.switch(None)
                        yield
                        signals.waiting = False
                self.checkpointer.end(self, "left" if self.agreement.left else "finished")
            except GeneratorExit:
                signals.waiting = False
                self.agreement.settle(leaving=True)
                self.checkpointer.end(self, "left")
                raise
            except BaseException as error:
                status.error = error
                self.parts.layout.group.abort()  # The others may be anywhere.
                raise
            finally:
                timing.switch(None)
                self._end()

    def request_visit(self) -> None:
        """Have the checkpointer look in before the next update."""
        self._visit_is_due = True

    def _obey_signal(self, save: bool) -> NoReturn:
        self._signals.waiting = False
        if save and not self._signals.forced:
            self.checkpointer.end(self, "interrupted")
        raise self._signals.exit() from None

    def _begin(self) -> None:
        parts, settings, exits = self.parts, self.settings, self._exits
        rate = base_lr(parts.optimizer)
        # What a state from within this fit needs, to serve between fits.
        self._resting_options = [
            {key: value for key, value in group.items() if type(value) in (int, float, tuple)}
            for group in parts.optimizer.param_groups
            if settings.schedule is not None or settings.lr is not None
        ]
        self.schedulers = Schedulers(
            parts.optimizer,
            settings.schedule,
            rate if settings.lr is None else settings.lr,
            self.plan,
        )
        if settings.lr is not None:
            exits.callback(lambda: set_base_lr(parts.optimizer, rate))
        exits.callback(self.schedulers.close)
        exits.enter_context(parts.timing.of_fit())
        exits.enter_context(self.checkpointer.attend(self))
        exits.enter_context(replaced(recomputing(parts.layout.recomputed)))
        parts.status.stage, parts.status.stop_reason, parts.status.error = "train", None, None
        parts.status.columns = self.source.columns or parts.status.columns
        exits.callback(parts.modes.eval)
        exits.callback(parts.model.zero_grad)
        parts.optimizer.zero_grad()
        parts.modes.train()
        exits.enter_context(self.checkpointer.watch(self))
        self._row_started = time.perf_counter()
        for callback in parts.events.callbacks:
            self.admit(callback)

        self.forward = parts.forward(settings.model_kwargs)
        self.forward.training.samples_in = self.source.samples_in
        self._structure = Structure(parts.model)
        if self._phased:
            wanted = self._outputs_are_wanted()
            self.step = self.tiers = PhasesRunner(
                parts, self.forward, wanted, self.agreement.tiers_for
            )
        else:
            self.step = Step(
                self.forward, parts.optimizer, parts.events.transforms, parts.accumulate,
                self._outputs_are_wanted(), parts.device,
            )  # fmt: skip
            self.tiers = self.agreement.tiers_for(self.step)
            self.step.accumulation.stacks = self.source.stacks
            self.step.after_forward = partial(self._follow_model, in_forward=True)
        self.step.inspect = self._inspect
        self._ready = True

    def _follow_model(self, in_forward: bool) -> None:
        """Have the optimizer take in the layers that were made during this fit."""
        parts = self.parts
        if parts.layout.sharded or not self._structure.changed():
            return
        parts.follow_model()
        parts.align()
        self._structure = Structure(parts.model)
        if not in_forward:
            self.step.refresh_parameters()
            return
        self._stale = True  # In mid-update the buffers are those that were saved.
        cast(Step, self.step).find_parameters()
        if parts.layout.group.world_size > 1:
            raise _NewLayer

    def admit(self, callback: Callback) -> None:
        """Give a callback its `before_fit`, and in the end its `after_fit`."""
        self.parts.events.tell(callback, "before_fit")
        self._started.append(callback)
        self.parts.started.add(id(callback))
        if self._ready:
            self.step.keep_outputs = self._outputs_are_wanted()

    def explain(self) -> str:
        """Say which tier runs, and why."""
        tiers = self.tiers.explain() if self._ready else "no update has been made yet"
        if self._ready and isinstance(self.step, Step):
            tiers += self.step.accumulation.explain()
        return tiers + self.agreement.explain()

    def _end(self) -> None:
        status = self.parts.status
        try:
            with ExitStack() as ends:  # Each runs, even if one before it raises.
                for callback in reversed(self._started):
                    ends.callback(self.parts.events.tell, callback, "after_fit")
                self._drop_batches()
        except BaseException:
            self.parts.layout.group.abort()
            raise
        finally:
            status.stage = status.batch = status.output = status.error = None

    def _next_window(self) -> list[Any]:
        """Take the batches of the next update: none, if the epoch is over."""
        status, position = self.parts.status, self.position
        self.parts.timing.switch("data")
        if not position.in_epoch:
            self._open_epoch()
        if position.ending:
            return []
        if self._batches is None:
            self._batches = self.source.epoch(status.passes - 1, position.batches)
        self._signals.waiting = True
        try:
            window = list(islice(self._batches, self.parts.accumulate))
        except BaseException:
            if self._signals.received is None:
                raise
            # The loader was blocked, or its workers died of the signal. Only the batch count
            # still holds, so a loader with state of its own goes back to the last checkpoint.
            replays = position.batches > 0 and not hasattr(self.settings.train, "state_dict")
            self._obey_signal(save=replays)
        self._signals.waiting = False
        if not position.batches:  # Only now is this epoch's length known.
            done = status.step - self.plan.first_step
            self.schedulers.begin_epoch(done, self.source.batches, self.parts.accumulate)
        position.batches += len(window)
        return window

    def _open_epoch(self) -> None:
        position = self.position
        position.in_epoch = position.unreported = True
        position.batches, position.ending = 0, False
        self.parts.status.passes += 1
        self.parts.events.emit("before_epoch")
        self.agreement.settle()

    def _close_epoch(self) -> None:
        position = self.position
        self._drop_batches()
        self.parts.status.epoch += 1
        position.in_epoch = position.ending = False
        position.idle_epochs += 1
        self._visit_is_due = True
        if self.plan.epochs is None and position.idle_epochs > IDLE_EPOCHS:
            raise DataError(
                f"{IDLE_EPOCHS} epochs in a row brought no update, so steps={self.plan.steps} "
                "would never be reached. Every batch was skipped, or had no target that counts."
            )

    def _update(self, window: list[Any]) -> bool:
        """Try one update, with the events around it. Tells whether it was applied."""
        status, events, plan = self.parts.status, self.parts.events, self.plan
        events.timing.switch("step")
        self.position.unreported = True
        status.batch = window[-1]
        step = status.step + self.queued
        done, epochs_done = step - plan.first_step, status.epoch - plan.first_epoch
        status.lr = self.schedulers.apply(done, epochs_done)
        applied = self.skipping = False
        if events.listeners["before_step"]:
            events.emit_step("before_step", step + 1)
            status.lr = self.schedulers.apply(done, epochs_done)  # A callback may have set it.
        self.agreement.before_step()

        if not self.skipping and status.stop_reason is None:
            calm = self.source.in_memory and not self.schedulers.calls_user_code
            disturbed = events.count != self._events_seen or not calm
            self._events_seen = events.count
            first = self.step.inspect is not None
            if disturbed:
                self._follow_model(in_forward=False)
            try:
                if isinstance(self.step, Step):
                    compiled, new = self.tiers.tier != "eager", self.position.batches == len(window)
                    disturbed |= self.step.accumulation.settle(window, compiled, new)
                try:
                    report = self.tiers.update(window, disturbed)
                except _NewLayer:
                    self.step.refresh_parameters()
                    report = self.tiers.update(window, True)
            except Exception as error:
                explain_error(error, self.forward, window, first)
            if first or self._stale:
                self.step.refresh_parameters()  # Lazy and new modules now have their buffers.
                self._stale = False
            applied = self._record(report, window)
            if self.queued:
                return False

        if applied and events.listeners["after_step"]:
            events.emit_step("after_step", status.step)
        if self.agreement.after_step((now := time.perf_counter()) >= self.next_tick):
            self.next_tick = now + TICK_SECONDS
            events.emit("on_tick")
            self._visit_is_due = True
        elif self.checkpointer.every_step:
            self._visit_is_due = True
        return applied

    def _record(self, report: StepResult, window: list[Any]) -> bool:
        parts, position, status = self.parts, self.position, self.parts.status
        applied, loss, weight, norm = report.numbers.tolist()  # Waits for the device.
        if weight == SAMPLES:  # With one batch in each update, a count bears only on reports.
            weight = self.source.samples_in(window[0]) or 1
        if not applied:
            self._answer_failure(loss, weight, norm, window)
            return False
        logs = self.ledger.add(read_logs(report.logs), weight) if report.logs else {}
        status.step += 1
        if self.forward.step is not None:
            self.forward.step.fill_(status.step)
        status.loss = loss
        position.updates += 1
        position.idle_epochs = 0
        self.tally.add(loss, weight, report.summed, logs)
        parts.history.add_step(status.step, loss, status.lr, norm, logs | self.schedulers.logs)
        if report.logs:
            self.ledger.write_if_due(status.step)
        for status.output in report.outputs:
            feed(self.train_metrics, status.output)
        parts.precision.after_update()
        if self.tiers.tier == "eager":
            self.tiers.consider(max(status.step, self.plan.first_step + (self.plan.steps or 0)))
        return True

    def _answer_failure(self, loss: float, weight: float, norm: float, window: list[Any]) -> None:
        for batch in window:
            self.forward.check(batch)
        if weight == 0:  # Nothing to learn from, and nothing wrong.
            return
        if weight < 0:
            raise ModelError(f"The loss's weight is {weight}. It is a count: make it 0 or more.")
        self.position.skipped += 1
        if math.isfinite(loss) and not math.isfinite(norm) and self.parts.precision.lower_scale():
            return
        self.skipping = False
        where = self.parts, self.forward, self.tiers, self.source, self.position.batches
        try:
            self.parts.events.emit("on_non_finite")
        except NonFiniteError as refusal:
            raise non_finite_error(Failure(*where, window, loss, norm), refusal) from None
        self.agreement.settle()
        if not self.skipping:
            raise self.agreement.best_of(non_finite_error(Failure(*where, window, loss, norm)))

    def _add_row(self) -> None:
        """Validate, and add a row to the history."""
        parts, position, status = self.parts, self.position, self.parts.status
        parts.timing.switch("evaluation")
        trained = {"loss": self.tally.loss}
        if self.train_metrics:
            trained |= self.train_metrics.compute() if self.tally.weight else {}
        if not position.logged:  # A resume may come back to a validation that was cut short.
            position.logged = True
            self.ledger.write()
            send(parts.events, "train_", trained)
        trained = self.tally.logs | trained
        results = {"train_loss": trained["loss"]} | {f"train_{k}": v for k, v in trained.items()}
        status.metrics = status.metrics | results
        if self.valid is not None:
            scores = self._validate(self.valid)
            results |= {f"valid_{name}": value for name, value in scores.items()}

        row = {"epoch": status.epoch + position.in_epoch, "step": status.step, "lr": status.lr}
        row |= results
        if parts.events.listeners["on_non_finite"] or parts.precision.scale is not None:
            row["skipped"] = position.skipped
        row["seconds"] = self._seconds()
        parts.history.add_epoch(row)
        self.schedulers.observe(results)

        self.tally = LossMeter()
        self.train_metrics.reset()
        position.logged = False
        position.unreported, position.updates, position.skipped, position.seconds = False, 0, 0, 0.0
        self._row_started = time.perf_counter()
        self.step.refresh_parameters()
        self.disturb()
        parts.events.emit("after_epoch")
        self.agreement.settle()
        parts.timing.switch(None)
        self._visit_is_due = True

    def _validate(self, valid: Source) -> dict[str, float]:
        self._signals.waiting = True
        try:
            passes = self.settings.validations(self.plan)
            return evaluate(self.parts, self.forward, valid, self.valid_metrics, "valid", passes)
        except (Abandoned, Exception) as error:
            if self._signals.received is None:
                raise
            self._obey_signal(save=isinstance(error, Abandoned))  # A resume validates again.
        finally:
            self._signals.waiting = False
