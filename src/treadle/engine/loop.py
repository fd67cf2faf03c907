"""One fit: epochs, updates and validation, in order."""

import math
import time
from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice
from typing import Any, NoReturn

from treadle.data import Source, is_batched
from treadle.engine import payoff
from treadle.engine.agreement import Agreement, Consensus
from treadle.engine.evaluation import evaluate, feed
from treadle.engine.failures import explain_error
from treadle.engine.fit import FitSettings, Position, make_plan
from treadle.engine.keeping import Keeper
from treadle.engine.logs import Ledger, read_logs, send
from treadle.engine.origin import Failure, non_finite_error
from treadle.engine.parts import Parts
from treadle.engine.preparation import prepare
from treadle.engine.rehearsal import rehearse
from treadle.engine.rounds import Rounds, has_phases
from treadle.engine.signals import Abandoned
from treadle.engine.step import Report, Step
from treadle.engine.tally import Tally
from treadle.engine.tiers import Tiers
from treadle.errors import DataError, ModelError, NonFiniteError
from treadle.optim import Tuner, base_rate, set_base_rate
from treadle.parallel.layers import recomputing, replaced
from treadle.protocols import Callback, Output, Stateful, TrainerView

TICK_SECONDS = 0.1
# A fit by steps gives up after this many epochs in a row without an update.
IDLE_EPOCHS = 100


class Loop(Stateful):
    """Runs one fit. Making it checks the settings; `run` does the training."""

    def __init__(
        self, parts: Parts, settings: FitSettings, trainer: TrainerView, keeper: Keeper
    ) -> None:
        self.keeper = keeper
        self.parts = parts
        self.trainer = trainer
        self.settings = settings
        self.source = parts.share(settings.train, "train", settings.batch_size, settings.shuffle)
        self.valid = None
        if settings.valid is not None:
            batch_size = "auto" if is_batched(settings.valid) else settings.batch_size
            self.valid = parts.share(settings.valid, "valid", batch_size, like=self.source)
        self.train_metrics = parts.metric_set(parts.metrics if settings.train_metrics else ())
        self.valid_metrics = parts.metric_set(parts.metrics if self.valid else ())
        self.plan = make_plan(settings, parts, self.source, self.train_metrics, self.valid_metrics)
        settings.check_valid(self.plan)
        self.position = Position(unprepared=True)
        self.tally = Tally()
        self.ledger = Ledger(parts.events)
        self._phased = has_phases(parts)
        self.skipping = False
        self.reloaded = False  # Weights were loaded, as by a callback that keeps the best.
        self.next_tick = 0.0
        self.queued = 0  # Updates whose results are yet to be read; see `QueuedLoop`.
        self._batches: Generator[Any, None, None] | None = None
        self._events_seen = -1
        self._exits = ExitStack()
        self._started: list[Callback] = []
        self._ready = False
        self._visit_is_due = False
        self.agreement = (Agreement if parts.layout.group.size == 1 else Consensus)(self)
        self._signals = self.agreement.signals

    def run(self) -> Generator[None, None, None]:
        """Train, pausing after each update. However this ends, everything is cleaned up."""
        status, signals, timing = self.parts.status, self._signals, self.parts.timing
        with signals, self._exits, self.parts.random:
            try:
                self._begin()
                going = self.keeper.start(self)
                if going and self.position.unprepared:
                    prepare(self.parts, self.settings)
                    self.position.unprepared = False
                    self.step.survey()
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
                        self.keeper.visit()
                    elif not (window := self._next_window()):
                        self._close_epoch()
                    elif self._update(window):
                        signals.waiting = True
                        timing.switch(None)
                        yield
                        signals.waiting = False
                self.keeper.end(self, "left" if self.agreement.left else "finished")
            except GeneratorExit:
                signals.waiting = False
                self.agreement.settle(leaving=True)
                self.keeper.end(self, "left")
                raise
            except BaseException as error:
                status.error = error
                self.parts.layout.group.abandon()  # The others may be anywhere.
                raise
            finally:
                timing.switch(None)
                self._end()

    def request_visit(self) -> None:
        """Have the keeper look in before the next update."""
        self._visit_is_due = True

    def _obey_signal(self, save: bool) -> NoReturn:
        self._signals.waiting = False
        if save and not self._signals.forced:
            self.keeper.end(self, "interrupted")
        raise self._signals.exit() from None

    def _begin(self) -> None:
        parts, settings, exits = self.parts, self.settings, self._exits
        rate = base_rate(parts.optimizer)
        # What a state from within this fit needs, to serve between fits.
        self._resting_options = [
            {key: value for key, value in group.items() if type(value) in (int, float, tuple)}
            for group in parts.optimizer.param_groups
            if settings.schedule is not None or settings.lr is not None
        ]
        self.tuner = Tuner(
            parts.optimizer,
            settings.schedule,
            rate if settings.lr is None else settings.lr,
            self.plan,
        )
        if settings.lr is not None:
            exits.callback(lambda: set_base_rate(parts.optimizer, rate))
        exits.callback(self.tuner.close)
        exits.enter_context(parts.timing.of_fit())
        exits.enter_context(self.keeper.attend(self))
        exits.enter_context(replaced(recomputing(parts.layout.recomputed)))
        parts.status.stage, parts.status.stop_reason, parts.status.error = "train", None, None
        parts.status.columns = self.source.columns or parts.status.columns
        exits.callback(parts.model.eval)
        exits.callback(parts.model.zero_grad)
        parts.optimizer.zero_grad()
        parts.modes.train()
        self._row_started = time.perf_counter()
        for callback in parts.events.callbacks:
            self.admit(callback)

        self.forward = parts.forward(settings.model_kwargs)
        self.step: Step | Rounds
        self.tiers: Tiers | Rounds
        if self._phased:
            wanted = self._outputs_are_wanted()
            self.step = self.tiers = Rounds(parts, self.forward, wanted, self.agreement.tiers_for)
        else:
            self.step = Step(
                self.forward, parts.optimizer, parts.events.transforms, parts.accumulate,
                self._outputs_are_wanted(), parts.device,
            )  # fmt: skip
            self.tiers = self.agreement.tiers_for(self.step)
        self.step.inspect = self._inspect
        self._ready = True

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
        return tiers + self.agreement.explain()

    def _end(self) -> None:
        status = self.parts.status
        try:
            with ExitStack() as ends:  # Each runs, even if one before it raises.
                for callback in reversed(self._started):
                    ends.callback(self.parts.events.tell, callback, "after_fit")
                self._drop_batches()
        except BaseException:
            self.parts.layout.group.abandon()
            raise
        finally:
            status.stage = status.batch = status.output = status.error = None

    def _outputs_are_wanted(self) -> bool:
        callbacks = self.parts.events.callbacks
        return bool(self.train_metrics) or any(callback.needs_output for callback in callbacks)

    def disturb(self) -> None:
        """Note that the user's code has run, and may have changed anything."""
        self._events_seen = -1

    def _finished(self) -> bool:
        status, plan = self.parts.status, self.plan
        if status.stop_reason is not None:
            return True
        if plan.epochs is not None:
            return status.epoch - plan.first_epoch >= plan.epochs
        return status.step - plan.first_step >= (plan.steps or 0)

    def _row_is_due(self) -> bool:
        every = self.settings.valid_every
        return not self.position.in_epoch if every is None else self.position.updates >= every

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

    def _drop_batches(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _update(self, window: list[Any]) -> bool:
        """Try one update, with the events around it. Tells whether it was applied."""
        status, events, plan = self.parts.status, self.parts.events, self.plan
        events.timing.switch("step")
        self.position.unreported = True
        status.batch = window[-1]
        step = status.step + self.queued
        done, epochs_done = step - plan.first_step, status.epoch - plan.first_epoch
        status.lr = self.tuner.apply(done, epochs_done)
        applied = self.skipping = False
        if events.listeners["before_step"]:
            events.emit_step("before_step", step + 1)
            status.lr = self.tuner.apply(done, epochs_done)  # A callback may have set it.
        self.agreement.before_step()

        if not self.skipping and status.stop_reason is None:
            calm = self.source.in_memory and not self.tuner.calls_user_code
            disturbed = events.count != self._events_seen or not calm
            self._events_seen = events.count
            first = self.step.inspect is not None
            try:
                report = self.tiers.update(window, disturbed)
            except Exception as error:
                explain_error(error, self.forward, window, first)
            if first:
                self.step.survey()  # Lazy modules now have their buffers.
            applied = self._record(report, window)
            if self.queued:
                return False

        if applied and events.listeners["after_step"]:
            events.emit_step("after_step", status.step)
        if self.agreement.after_step((now := time.perf_counter()) >= self.next_tick):
            self.next_tick = now + TICK_SECONDS
            events.emit("on_tick")
            self._visit_is_due = True
        elif self.keeper.every_step:
            self._visit_is_due = True
        return applied

    def _inspect(self, output: Output) -> None:
        """Use the first output to check the data and size the work, before any weight changes."""
        self.step.inspect = None
        for source in filter(None, (self.source, self.valid)):
            for chunk in source.chunks() if hasattr(self.parts.task, "check") else ():
                self.forward.check(chunk)
        # A model may change as it is called, and a resumed one has had its rehearsal.
        resumed = self.parts.status.step > self.plan.first_step
        if self.valid is not None and not self.parts.layout.sharded and not resumed:
            rehearse(self.parts, self.forward, self.valid, self.valid_metrics, output)
        if self.parts.compile is not False:
            self.tiers.break_even = payoff.break_even(output.loss, self.parts.accumulate)

    def _record(self, report: Report, window: list[Any]) -> bool:
        parts, position, status = self.parts, self.position, self.parts.status
        applied, loss, weight, norm = report.numbers.tolist()  # Waits for the device.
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
        parts.history.add_step(status.step, loss, status.lr, norm, logs | self.tuner.logs)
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
        self.tuner.observe(results)

        self.tally = Tally()
        self.train_metrics.reset()
        position.logged = False
        position.unreported, position.updates, position.skipped, position.seconds = False, 0, 0, 0.0
        self._row_started = time.perf_counter()
        self.step.survey()
        self.disturb()
        parts.events.emit("after_epoch")
        self.agreement.settle()
        parts.timing.switch(None)
        self._visit_is_due = True

    def _validate(self, valid: Source) -> dict[str, float]:
        self._signals.waiting = True
        try:
            return evaluate(self.parts, self.forward, valid, self.valid_metrics, "valid")
        except (Abandoned, Exception) as error:
            if self._signals.received is None:
                raise
            self._obey_signal(save=isinstance(error, Abandoned))  # A resume validates again.
        finally:
            self._signals.waiting = False

    def _seconds(self) -> float:
        return self.position.seconds + time.perf_counter() - self._row_started

    def _stateful(self) -> dict[str, Stateful]:
        return {
            "source": self.source,
            "tuner": self.tuner,
            "tiers": self.tiers,
            "tally": self.tally,
            "ledger": self.ledger,
            "train_metrics": self.train_metrics,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "first_step": self.plan.first_step,
            "first_epoch": self.plan.first_epoch,
            "position": vars(self.position) | {"seconds": self._seconds()},
            "epoch_length": self.source.batches,
            "resting_options": self._resting_options,
        } | {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drop_batches()
        self.plan = replace(
            self.plan, first_step=state["first_step"], first_epoch=state["first_epoch"]
        )
        self.position = Position(**state["position"])
        for name, part in self._stateful().items():
            if name in state:  # A resume with other settings leaves some out.
                part.load_state_dict(state[name])
        if self.forward.step is not None:
            self.forward.step.fill_(self.parts.status.step)
        if self.tiers.break_even is not None:
            self.step.inspect = None
        self._row_started = time.perf_counter()
        self.step.survey()
        self.disturb()
