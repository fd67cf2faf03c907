"""On an accelerator, queue updates without waiting for their results, and read those in groups."""

import time
from array import array
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from treadle.compile.tiers import CompiledRunner
from treadle.engine.loop import Loop
from treadle.engine.parts import Parts
from treadle.engine.step import Step, StepResult
from treadle.internals import version
from treadle.nested import leaves
from treadle.randomness import set_torch_state, torch_state

QUEUED_DEVICES = ("cuda", "xpu")
MOST_UPDATES = 32
# Each queued update holds on to its batch, in case it has to be made again.
MOST_BYTES = 2**28


def open_loop(parts: Parts, *arguments: Any) -> Loop:
    """Give the loop for a fit. Processes that work together wait for each other in any case."""
    queues = parts.device.type in QUEUED_DEVICES and parts.layout.group.world_size == 1
    return (QueuedLoop if queues else Loop)(parts, *arguments)


class _Queued(NamedTuple):
    """An update, and where it left the epoch, the schedules and the device's generator."""

    report: StepResult
    window: list[Any]
    taken: int
    lr: float
    scheduled: dict[str, float]
    draws: Tensor


class QueuedLoop(Loop):
    """A loop that runs ahead of the device for as long as nobody needs a result.

    An update that fails halts those behind it, on the device. Once the failure is answered they
    are made again, so the outcome is that of a loop that reads each result at once.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._queue: list[_Queued] = []
        self._halted = torch.zeros((), dtype=torch.bool, device=self.parts.device)
        self._watched = self._redoing = False

    def _begin(self) -> None:
        super()._begin()
        if isinstance(self.step, Step) and self.step.accumulate == 1:
            self.step.halted = self._halted

    def disturb(self) -> None:
        super().disturb()
        self._watched = True  # As in `steps()`, whose caller awaits the next result.

    def _record(self, report: StepResult, window: list[Any]) -> bool:
        parts = self.parts
        where = self.position.batches, parts.status.lr, dict(self.schedulers.logs)
        self._queue.append(_Queued(report, window, *where, torch_state(parts.device)))
        self.queued = len(self._queue)
        return False if self._may_run_ahead(window) else self._land()

    def _may_run_ahead(self, window: list[Any]) -> bool:
        """Tell whether the next thing to happen is an update that needs nothing of this one."""
        parts, plan, queued = self.parts, self.plan, self.queued
        step, listeners = parts.status.step + queued, parts.events.listeners
        tensors = leaves(window)
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        return (
            isinstance(self.tiers, CompiledRunner)
            and self.tiers.pure
            and not any(map(version, tensors))  # A batch changed in place cannot be used again.
            and queued < min(MOST_UPDATES, max(2, MOST_BYTES // max(size, 1)))
            and queued < parts.precision.steady_updates
            and not (self._watched or self._redoing or self._visit_is_due or self.position.ending)
            and not (self.checkpointer.every_step or self.step.keep_outputs)
            and self.forward.step is None
            and self.schedulers.can_go_back
            and (plan.epochs is not None or step < plan.first_step + (plan.steps or 0))
            and self.position.updates + queued != self.settings.valid_every
            and all((step + 1) % callback.every for callback in listeners["before_step"])
            and all(step % callback.every for callback in listeners["after_step"])
            and all(step % c.log_every for c in listeners["on_log"] if c.log_every)
            and time.perf_counter() < self.next_tick
        )

    def _read(self) -> list[_Queued]:
        """Wait for the device, and empty the queue."""
        queue, self._queue, self.queued = self._queue, [], 0
        waiting = [each.report.numbers for each in queue if isinstance(each.report.numbers, Tensor)]
        read = iter(torch.stack(waiting).tolist() if waiting else ())
        return [
            each._replace(report=each.report._replace(numbers=array("d", next(read))))
            if isinstance(each.report.numbers, Tensor)
            else each
            for each in queue
        ]

    def _credit(self, update: _Queued) -> bool:
        self.position.batches, self.parts.status.lr = update.taken, update.lr
        self.parts.status.batch, self.schedulers.logs = update.window[-1], update.scheduled
        return super()._record(update.report, update.window)

    def _land(self) -> bool:
        """Record the queued updates, and tell whether all were applied."""
        taken, queue = self.position.batches, iter(self._read())
        for update in queue:
            if not update.report.numbers[0]:
                self._halted.zero_()
                set_torch_state(self.parts.device, update.draws)
                self._credit(update)
                self._redo(list(queue))
                self.position.batches = taken
                return False
            self._credit(update)
            self._watched = False
        self.position.batches = taken
        return True

    def _redo(self, halted: list[_Queued]) -> None:
        self._redoing = True
        for update in halted:
            if self.parts.status.stop_reason is None and not self.position.ending:
                self.position.batches = update.taken
                self._update(update.window)
        self._redoing = False

    def _close_epoch(self) -> None:
        self._land()
        super()._close_epoch()

    def _obey_signal(self, save: bool) -> NoReturn:
        self._signals.waiting = False
        self._land()
        super()._obey_signal(save)

    def _end(self) -> None:
        try:
            for update in self._read():  # An error came first, but the weights have had these.
                if update.report.numbers[0]:
                    self._credit(update)
        finally:
            super()._end()
