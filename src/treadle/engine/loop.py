"""One fit: epochs, updates and validation, in order."""

import math
import time
from collections.abc import Generator, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import islice
from numbers import Integral
from typing import Any

from treadle.data import is_batched
from treadle.engine import payoff
from treadle.engine.evaluation import evaluate, feed
from treadle.engine.failures import explain_error, non_finite_error
from treadle.engine.forward import read_logs
from treadle.engine.parts import Parts
from treadle.engine.step import Report, Step
from treadle.engine.tally import Tally
from treadle.engine.tiers import Tiers
from treadle.errors import DataError, ModelError, SettingError
from treadle.optim import ScheduleSpec, Tuner, base_rate, set_base_rate
from treadle.protocols import Callback, Direction, Output, Plan, Stateful, TrainerView

TICK_SECONDS = 0.1
# A fit by steps gives up after this many epochs in a row without an update.
IDLE_EPOCHS = 100


@dataclass
class FitSettings:
    """The arguments of one `fit`."""

    train: Any
    valid: Any
    epochs: int | None
    steps: int | None
    batch_size: Any
    shuffle: bool
    lr: float | None
    schedule: ScheduleSpec
    valid_every: int | None
    train_metrics: bool
    model_kwargs: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        for name, least in (("epochs", 0), ("steps", 0), ("valid_every", 1)):
            value = getattr(self, name)
            if value is None:
                continue
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise SettingError(f"{name}={value!r} must be a whole number, {least} or more.")
            setattr(self, name, int(value))
        if self.epochs is not None and self.steps is not None:
            raise SettingError(
                f"Both epochs={self.epochs} and steps={self.steps} are given. Pass one."
            )
        if self.epochs is None and self.steps is None:
            self.epochs = 1


@dataclass
class Position:
    """How far a fit has come. With it, the loop can be entered again between any two updates."""

    in_epoch: bool = False
    batches: int = 0  # Taken in this epoch.
    ending: bool = False  # `end_epoch` was called.
    idle_epochs: int = 0
    # Since the latest row of the history:
    unreported: bool = False
    updates: int = 0
    skipped: int = 0
    seconds: float = 0.0


class Loop(Stateful):
    """Runs one fit. Making it checks the settings; `run` does the training."""

    def __init__(self, parts: Parts, settings: FitSettings, trainer: TrainerView) -> None:
        self.parts = parts
        self.trainer = trainer
        self.settings = settings
        self.source = parts.open(settings.train, "train", settings.batch_size, settings.shuffle)
        self.valid = None
        if settings.valid is not None:
            batch_size = "auto" if is_batched(settings.valid) else settings.batch_size
            self.valid = parts.open(settings.valid, "valid", batch_size)
        self.train_metrics = parts.metric_set(parts.metrics if settings.train_metrics else ())
        self.valid_metrics = parts.metric_set(parts.metrics if self.valid else ())
        self.plan = self._make_plan()
        self.position = Position()
        self.tally = Tally()
        self.skipping = False
        self.next_tick = 0.0
        self._batches: Generator[Any, None, None] | None = None
        self._events_seen = -1
        self._exits = ExitStack()
        self._started: list[Callback] = []
        self._ready = False

    def _make_plan(self) -> Plan:
        settings, status = self.settings, self.parts.status
        batches, steps = self.source.batches, settings.steps
        per_epoch = None if batches is None else math.ceil(batches / self.parts.accumulate)
        if settings.epochs is not None and per_epoch is not None:
            steps = settings.epochs * per_epoch
        monitors: dict[str, Direction | None] = {}
        for stage, metrics in (("train", self.train_metrics), ("valid", self.valid_metrics)):
            if stage == "train" or self.valid:
                monitors[f"{stage}_loss"] = "min"
                monitors |= {f"{stage}_{name}": way for name, way in metrics.directions.items()}
        return Plan(status.step, status.epoch, steps, settings.epochs, per_epoch, monitors)

    def run(self) -> Generator[None, None, None]:
        """Train, pausing after each update. However this ends, everything is cleaned up."""
        status = self.parts.status
        with self._exits, self.parts.random:
            try:
                self._begin()
                while True:
                    position = self.position
                    # An epoch that has run out is closed before its last row is made.
                    spent = position.ending or position.batches == self.source.batches
                    if not (position.in_epoch and spent):
                        finished = self._finished()
                        if position.unreported and (finished or self._row_is_due()):
                            self._add_row()
                            continue
                        if finished:
                            break
                    window = self._next_window()
                    if not window:
                        self._close_epoch()
                    elif self._update(window):
                        yield
            except GeneratorExit:
                raise
            except BaseException as error:
                status.error = error
                raise
            finally:
                self._end()

    def _begin(self) -> None:
        parts, settings, exits = self.parts, self.settings, self._exits
        parts.status.stage, parts.status.stop_reason, parts.status.error = "train", None, None
        rate = base_rate(parts.optimizer)
        self.tuner = Tuner(
            parts.optimizer,
            settings.schedule,
            rate if settings.lr is None else settings.lr,
            self.plan,
        )
        if settings.lr is not None:
            exits.callback(lambda: set_base_rate(parts.optimizer, rate))
        exits.callback(self.tuner.close)
        exits.callback(parts.model.eval)
        exits.callback(parts.model.zero_grad)
        parts.optimizer.zero_grad()
        parts.modes.train()
        self._row_started = time.perf_counter()
        for callback in parts.events.callbacks:
            self.admit(callback)

        self.forward = parts.forward(settings.model_kwargs)
        self.step = Step(
            self.forward, parts.optimizer, parts.events.transforms, parts.accumulate,
            self._outputs_are_wanted(), parts.device,
        )  # fmt: skip
        self.step.inspect = self._inspect
        self.tiers = Tiers(self.step, parts.compile, parts.device, parts.programs)
        self._ready = True

    def admit(self, callback: Callback) -> None:
        """Give a callback its `before_fit`, and in the end its `after_fit`."""
        callback.before_fit(self.trainer)
        self._started.append(callback)
        if self._ready:
            self.step.keep_outputs = self._outputs_are_wanted()

    def explain(self) -> str:
        """Say which tier runs, and why."""
        return self.tiers.explain() if self._ready else "no update has been made yet"

    def _end(self) -> None:
        status = self.parts.status
        try:
            with ExitStack() as ends:  # Each runs, even if one before it raises.
                for callback in reversed(self._started):
                    ends.callback(callback.after_fit, self.trainer)
                self._drop_batches()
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
        if not position.in_epoch:
            position.in_epoch = position.unreported = True
            position.batches, position.ending = 0, False
            status.passes += 1
            self.parts.events.emit("before_epoch")
        if position.ending:
            return []
        if self._batches is None:
            self._batches = self.source.epoch(status.passes - 1, position.batches)
        window = list(islice(self._batches, self.parts.accumulate))
        position.batches += len(window)
        return window

    def _close_epoch(self) -> None:
        position = self.position
        self._drop_batches()
        self.parts.status.epoch += 1
        position.in_epoch = position.ending = False
        position.idle_epochs += 1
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
        self.position.unreported = True
        status.batch = window[-1]
        done, epochs_done = status.step - plan.first_step, status.epoch - plan.first_epoch
        status.lr = self.tuner.apply(done, epochs_done)
        applied = self.skipping = False
        if events.listeners["before_step"]:
            events.emit_step("before_step", status.step + 1)
            status.lr = self.tuner.apply(done, epochs_done)  # A callback may have set it.

        if not self.skipping and status.stop_reason is None:
            disturbed = events.count != self._events_seen or not self.source.in_memory
            self._events_seen = events.count
            first = self.step.inspect is not None
            try:
                report = self.tiers.update(window, disturbed)
            except Exception as error:
                explain_error(error, self.forward, window, first)
            if first:
                self.step.survey()  # Lazy modules now have their buffers.
            applied = self._record(report, window)

        if applied and events.listeners["after_step"]:
            events.emit_step("after_step", status.step)
        if (now := time.perf_counter()) >= self.next_tick:
            self.next_tick = now + TICK_SECONDS
            events.emit("on_tick")
        return applied

    def _inspect(self, output: Output) -> None:
        """Use the first output to check the data and size the work, before any weight changes."""
        self.step.inspect = None
        for source in filter(None, (self.source, self.valid)):
            for chunk in source.chunks() if hasattr(self.parts.task, "check") else ():
                self.forward.check(chunk)
        feed(self.valid_metrics, output)  # Refuses a task that gives them nothing to score.
        self.valid_metrics.reset()
        if self.parts.compile is not False:
            self.tiers.break_even = payoff.break_even(output.loss, self.parts.accumulate)

    def _record(self, report: Report, window: list[Any]) -> bool:
        parts, position, status = self.parts, self.position, self.parts.status
        applied, loss, weight, norm = report.numbers.tolist()  # Waits for the device.
        if not applied:
            self._answer_failure(loss, weight, norm, window)
            return False
        logs = read_logs(report.logs) if report.logs else {}
        status.step += 1
        status.loss = loss
        position.updates += 1
        position.idle_epochs = 0
        self.tally.add(loss, weight, report.summed, logs)
        parts.history.add_step(status.step, loss, status.lr, norm, logs | self.tuner.logs)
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
        self.parts.events.emit("on_non_finite")
        if not self.skipping:
            raise non_finite_error(self.parts.status.step + 1, loss, norm, window)

    def _add_row(self) -> None:
        """Validate, and add a row to the history."""
        parts, position, status = self.parts, self.position, self.parts.status
        trained = {**self.tally.logs, "loss": self.tally.loss}
        if self.train_metrics:
            trained |= self.train_metrics.compute() if self.tally.weight else {}
        results = {"train_loss": trained["loss"]} | {f"train_{k}": v for k, v in trained.items()}
        status.metrics = status.metrics | results
        if self.valid is not None:
            scores = evaluate(parts, self.forward, self.valid, self.valid_metrics, "valid")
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
        position.unreported, position.updates, position.skipped, position.seconds = False, 0, 0, 0.0
        self._row_started = time.perf_counter()
        self.step.survey()
        self.disturb()
        parts.events.emit("after_epoch")

    def _seconds(self) -> float:
        return self.position.seconds + time.perf_counter() - self._row_started

    def _stateful(self) -> dict[str, Stateful]:
        return {
            "source": self.source,
            "tuner": self.tuner,
            "tiers": self.tiers,
            "tally": self.tally,
            "train_metrics": self.train_metrics,
        }

    def state_dict(self) -> dict[str, Any]:
        return {
            "first_step": self.plan.first_step,
            "first_epoch": self.plan.first_epoch,
            "position": asdict(self.position) | {"seconds": self._seconds()},
        } | {name: part.state_dict() for name, part in self._stateful().items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._drop_batches()
        start = {"first_step": state["first_step"], "first_epoch": state["first_epoch"]}
        self.plan = Plan(**(vars(self.plan) | start))
        self.position = Position(**state["position"])
        for name, part in self._stateful().items():
            part.load_state_dict(state[name])
        if self.tiers.break_even is not None:
            self.step.inspect = None
        self._row_started = time.perf_counter()
        self.step.survey()
        self.disturb()
