"""On an accelerator, queue updates without waiting for their results, and read those in groups.

Each update is still one call: unrolling would multiply the compile time, and may round otherwise.
"""

import time
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn

from treadle.compile.tiers import CompiledRunner
from treadle.data.batch_ops import size_in_bytes
from treadle.engine.loop import Loop
from treadle.engine.runner import RunnerWrapper, StepRunner
from treadle.engine.step import StepResult
from treadle.internals import version
from treadle.internals.interception import BeforeWrites, is_uncompiled
from treadle.nested import leaves
from treadle.randomness import set_torch_state, torch_state

QUEUED_DEVICES = ("cuda", "xpu")
MOST_UPDATES = 32
# Each queued update holds on to its batch, in case it has to be made again.
MOST_BYTES = 2**28
# The memory that a model's verified passes wrote in place, by `id`. An activation's is freed, and
# so drops out. It is kept between fits, as the graphs are.
_WRITTEN: WeakKeyDictionary[nn.Module, WeakValueDictionary[int, Any]] = WeakKeyDictionary()


def queued(loop: Loop, runner: StepRunner, every_result: bool) -> StepRunner:
    """Return a runner that queues where it can, unless `every_result` is wanted at once."""
    able = type(runner) is CompiledRunner and runner.step.accumulate == 1
    if not able or loop.parts.device.type not in QUEUED_DEVICES:
        return runner
    return QueuedRunner(loop, runner, 0 if every_result else MOST_UPDATES)


class _Queued(NamedTuple):
    """An update, with its position in the epoch, its schedules' values and its RNG states."""

    result: StepResult
    window: list[Any]
    batches: int
    lr: float
    scheduled: dict[str, float]
    rng_before: Any
    rng_after: Tensor


class _Halted(BaseException):
    """An update was about to run the user's Python, behind one that has failed."""


class QueuedRunner(RunnerWrapper):
    """Runs ahead of the device for as long as nobody needs a result.

    An update that fails halts those behind it, on the device. Once the failure is handled they
    are made again, so the outcome is that of a loop that reads each result at once. That takes
    updates which change nothing while halted: one graph, whose forward and backward pass write only
    to buffers. An eager pass could change anything, so it first waits for those before it.
    """

    inner: CompiledRunner

    def __init__(self, loop: Loop, inner: StepRunner, most: int) -> None:
        super().__init__(inner)
        self._loop, self._most = loop, most
        self._queue: list[_Queued] = []
        self._halted = self.step.halted = torch.zeros((), dtype=torch.bool, device=self.step.device)
        self._written = _WRITTEN.setdefault(self.step.forward.model, WeakValueDictionary())
        self._dispatch: Any = self.step.dispatch
        self.step.dispatch = self._run

    def _run(self, stage: Callable[..., Any], *arguments: Any) -> Any:
        """Call a stage. A whole graph does not come here for its `forward_backward`."""
        if stage != self.step.forward_backward:
            return self._dispatch(stage, *arguments)
        if self._queue and self._halted:  # Waits for the device.
            raise _Halted
        if self.tier != "step" or not is_uncompiled():
            return self._dispatch(stage, *arguments)
        # A graph has no branch, so it always writes where its eager reference does.
        with BeforeWrites(lambda tensor: self._written.update(_memory([tensor]))):
            return self._dispatch(stage, *arguments)

    def _is_repeatable(self) -> bool:
        """Return whether an update like the latest would change nothing while halted."""
        return self.inner.pure and set(self._written) <= set(_memory(self.step.buffers.present()))

    def update(self, window: list[Any], disturbed: bool, new_epoch: bool = False) -> StepResult:
        if not self._queue:
            self._halted.zero_()
        return self.inner.update(window, disturbed, new_epoch)

    def run_ahead(self) -> bool:
        loop, step = self._loop, self.step
        room = min(self._most, loop.quiet_steps(), loop.parts.precision.steady_updates)
        predictable = loop.forward.step is None and loop.schedulers.can_go_back
        last = loop.position.batches == loop.source.batches
        if room < 2 or last or step.keep_outputs or not (predictable and self._is_repeatable()):
            return False
        try:
            while len(self._queue) < room and self._launch_next():
                pass
        except BaseException:
            self._record(redo=False)  # The weights have had those that were applied.
            raise
        if launched := bool(self._queue):
            self._record(redo=True)
            loop.tick()
        return launched

    def _launch_next(self) -> bool:
        """Queue the next update, and return whether another may follow it."""
        loop, queue, status = self._loop, self._queue, self._loop.parts.status
        if not (window := loop.next_window()):
            return False
        loop.parts.timing.switch("step")
        loop.position.unreported, status.batch = True, window[-1]
        loop.apply_schedules(ahead=len(queue))
        try:
            result = loop.launch(window)
        except _Halted:
            result = StepResult(array("d", [0] * 4), False, {}, [])
        place = loop.position.batches, status.lr, dict(loop.schedulers.logs), loop.rng_state
        queue.append(_Queued(result, window, *place, torch_state(self.step.device)))
        return (
            self.inner.pure  # A new graph is not, until it has been verified twice.
            and not any(map(version, leaves(window)))  # Changed in place, it cannot be used again.
            and len(queue) < max(2, MOST_BYTES // max(size_in_bytes(window), 1))
            and loop.position.batches != loop.source.batches
            and loop.control.signals.received is None
            and time.perf_counter() < loop.control.next_tick
        )

    def _read(self) -> list[_Queued]:
        """Wait for the device, and empty the queue."""
        queue, self._queue = self._queue, []
        waiting = [each.result.numbers for each in queue if isinstance(each.result.numbers, Tensor)]
        read = iter(torch.stack(waiting).tolist() if waiting else ())
        return [
            each._replace(result=each.result._replace(numbers=array("d", next(read))))
            if isinstance(each.result.numbers, Tensor)
            else each
            for each in queue
        ]

    def _record(self, redo: bool) -> None:
        """Record the queued updates. With `redo`, handle a failure and repeat those it halted."""
        loop, status, position = self._loop, self._loop.parts.status, self._loop.position
        taken, failed = position.batches, False
        for update in self._read():
            if not failed and not update.result.numbers[0]:
                set_torch_state(self.step.device, update.rng_after)
                if not redo:  # The fit ends, and a resume is to meet this batch again.
                    position.batches = update.batches - 1
                    return
            position.batches = update.batches
            if not failed:
                status.lr, status.batch = update.lr, update.window[-1]
                loop.schedulers.logs, loop.rng_state = update.scheduled, update.rng_before
                failed = not loop.record(update.result, update.window)
            elif status.stop_reason is None and not position.ending:
                loop.train_step(update.window)
        position.batches = taken


def _memory(tensors: list[Tensor]) -> dict[int, Any]:
    """Return what holds each tensor's values, by `id`. Its views and its `.data` share that."""
    held = [each.untyped_storage() if each.layout == torch.strided else each for each in tensors]
    return {id(each): each for each in held}
