"""What one fit works on, and how far it has come."""

import time
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from treadle.compile import cost_model
from treadle.compile.tiers import CompiledRunner
from treadle.data import is_batched
from treadle.engine.fit import FitSettings, Position, make_plan
from treadle.engine.forward import Forward
from treadle.engine.logs import LogBuffer
from treadle.engine.parts import Parts
from treadle.engine.sanity_check import sanity_check
from treadle.engine.step import Step
from treadle.metrics.loss_meter import LossMeter
from treadle.multi_optimizer.runner import PhasesRunner
from treadle.optim import Schedulers
from treadle.protocols import Output, Stateful


class FitState(Stateful):
    """A fit's data, plan, position and running sums. Making it checks the settings.

    The schedulers, the forward pass, the step and the tiers exist once the fit has begun.
    """

    schedulers: Schedulers
    forward: Forward
    step: Step | PhasesRunner
    tiers: CompiledRunner | PhasesRunner

    def __init__(self, parts: Parts, settings: FitSettings) -> None:
        self.parts = parts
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
        self.tally = LossMeter()
        self.ledger = LogBuffer(parts.events)
        self._batches: Generator[Any, None, None] | None = None
        self._events_seen = -1
        self._row_started = time.perf_counter()
        self._resting_options: list[dict[str, Any]] = []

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

    def _outputs_are_wanted(self) -> bool:
        callbacks = self.parts.events.callbacks
        return bool(self.train_metrics) or any(callback.needs_output for callback in callbacks)

    def _drop_batches(self) -> None:
        if self._batches is not None:
            self._batches.close()
            self._batches = None

    def _inspect(self, output: Output) -> None:
        """Use the first output to check the data and size the work, before any weight changes."""
        self.step.inspect = None
        for source in filter(None, (self.source, self.valid)):
            for chunk in source.chunks() if hasattr(self.parts.task, "check") else ():
                self.forward.check(chunk)
        # A model may change as it is called, and a resumed one has had its rehearsal.
        resumed = self.parts.status.step > self.plan.first_step
        if self.valid is not None and not self.parts.layout.sharded and not resumed:
            sanity_check(self.parts, self.forward, self.valid, self.valid_metrics, output)
        if self.parts.compile is not False:
            self.tiers.break_even = cost_model.break_even(output.loss, self.parts.accumulate)

    def _seconds(self) -> float:
        return self.position.seconds + time.perf_counter() - self._row_started

    def _stateful(self) -> dict[str, Stateful]:
        return {
            "source": self.source,
            "tuner": self.schedulers,
            "tiers": self.tiers,
            "tally": self.tally,
            "ledger": self.ledger,
            "train_metrics": self.train_metrics,
        } | ({"accumulation": self.step.accumulation} if isinstance(self.step, Step) else {})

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
        self.step.refresh_parameters()
        self.disturb()
