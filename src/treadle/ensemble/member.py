"""A member of an ensemble: a trainer whose loop pauses while its updates are made under `vmap`.

History, validation, stopping and checkpoints are therefore the code that a lone model uses.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from treadle.data.memory import CHUNK_VALUES, MemorySource
from treadle.engine.loop import Loop
from treadle.engine.runner import RunnerWrapper, StepRunner
from treadle.ensemble.member_state import Pairs, mirrored
from treadle.multi_optimizer.runner import runner_for
from treadle.nested import leaves, map_leaves
from treadle.optim.overflow import overflow_risk
from treadle.trainer import Trainer
from treadle.transforms.scaling import Standardize


class NextBatch(NamedTuple):
    """Where a member is. Members at the same batch can be updated together."""

    passes: int
    number: int
    size: int


class MemberRunner(RunnerWrapper):
    """Pauses a member's loop, so that `VmapUpdates` can make its next updates with others'.

    The member itself makes a fit's first update, which checks the data and creates the optimizer's
    state, and repeats any update that was not finite.

    Attributes:
        vectorized: Whether it still pauses.
        paused: Whether the loop has yielded for that reason, and not after an update of its own.
        steps_alone: Whether it is to make the next update itself.
    """

    def __init__(self, loop: Loop, inner: StepRunner) -> None:
        super().__init__(inner)
        self.loop, self.parts = loop, loop.parts
        # An optimizer that may overflow checks each update itself. The others can still be mapped.
        self.vectorized = overflow_risk(loop.parts.optimizer) is None
        self.paused = self.steps_alone = False

    def run_ahead(self) -> bool:
        loop, position = self.loop, self.loop.position
        # Only its own step can find out what the loss is a mean over.
        unsettled = len(self.steps) == 1 and not self.step.forward.training.rule.settled
        alone = self.steps_alone or unsettled or self.parts.status.step == loop.plan.first_step
        over = position.ending or position.batches == loop.source.batches
        self.paused, self.steps_alone = self.vectorized and not alone and not over, False
        return self.paused

    @property
    def _source(self) -> MemorySource:
        return cast(MemorySource, self.loop.source)

    @property
    def next_batch(self) -> NextBatch:
        """The batch that the loop has paused before."""
        number = self.loop.position.batches
        return NextBatch(self.parts.status.passes, number, self.batch_size(number))

    def batch_size(self, number: int) -> int:
        """Return the samples in a batch of any epoch; 0 past the last."""
        return self._source.order.edge(number + 1) - self._source.order.edge(number)

    def keep_eager(self) -> None:
        """Never compile the member's own updates, of which there will be few."""
        self.inner, self.step.dispatch = StepRunner(self.step), None

    def quiet_steps(self) -> int:
        """Count the updates, on batches of one size, before the loop has something to do."""
        last, (_, number, size) = (self._source.batches or 0) - 1, self.next_batch
        return min(last - number + (self.batch_size(last) == size), self.loop.quiet_steps())

    def batches(self, count: int, members: int) -> Iterator[Any]:
        """Yield the next batches, standardized, in chunks along a new first dimension."""
        source, (passes, first, size) = self._source, self.next_batch
        start = source.order.edge(first)
        rows = source.order.of_epoch(passes - 1)[start : start + count * size]
        width = sum(tensor.numel() for tensor in leaves(source.take(rows[:1])))
        for piece in rows.split(size * max(1, CHUNK_VALUES // max(1, members * size * width))):
            chunk = source.take(piece)
            for transform in self.loop.forward.batch_transforms:
                if type(transform) is Standardize:  # Its statistics are the member's own.
                    chunk = transform.on_batch(chunk, True)
            yield map_leaves(lambda tensor: tensor.unflatten(0, (-1, size)), chunk)

    def raw_batch(self) -> Any:
        """Return the next batch, as the member's own step takes it."""
        passes, number, _ = self.next_batch
        return self._source.take(torch.tensor(self._source.rows(passes - 1, number)))

    def record(self, numbers: list[float], summed: bool) -> None:
        """Count an update that was made for the member, or have it repeat one that failed."""
        applied, loss, weight, norm = numbers
        if applied:
            self.loop.count_update(loss, weight, summed, norm, {})
            self.loop.position.batches += 1
        else:
            self.steps_alone = True

    def catch_up(self) -> None:
        """After recorded updates, move the data on and see to whatever goes by the clock."""
        self.loop.close_batches()
        self.parts.events.emit("on_tick")
        self.loop.control.checkpoint_due = True


class Member(Trainer):
    """A trainer that belongs to an ensemble. By itself it is as any other.

    Attributes:
        member_runners: During a vectorized fit, the list that collects all members' runners.
    """

    member_runners: list[MemberRunner] | None = None

    def _build_runner(self, loop: Loop, every_result: bool) -> StepRunner:
        runner = runner_for(loop.parts, loop.forward, loop.make_runner)
        if self.member_runners is None:
            return runner
        self.member_runners.append(MemberRunner(loop, runner))
        return self.member_runners[-1]

    def mirror(self, pairs: Pairs) -> None:
        """Have the user's callbacks reach this member's copies through the originals."""
        self._parts.events.around = partial(mirrored, pairs)
