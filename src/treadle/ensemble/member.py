"""A member of an ensemble: a trainer whose loop can let its updates be made elsewhere."""

from collections.abc import Iterator
from functools import partial
from typing import Any, cast

import torch

from treadle.data.memory import CHUNK_VALUES, MemorySource
from treadle.engine.loop import Loop
from treadle.engine.runner import RunnerWrapper, StepRunner
from treadle.ensemble.member_losses import Pairs, mirrored
from treadle.multi_optimizer.runner import runner_for
from treadle.nested import leaves, map_leaves
from treadle.optim.overflow import overflow_risk
from treadle.trainer import Trainer
from treadle.transforms.scaling import Standardize

# An update that was made elsewhere: its loss, weight, gradient norm, rate and scheduled values.
Record = tuple[float, float, float, float, dict[str, float]]


class MemberRunner(RunnerWrapper):
    """Has a member's loop pause, so that the ensemble can make its next updates with others'.

    All else is the member's own work: epochs, validation, callbacks, checkpoints, a fit's first
    update (which checks the data and makes the optimizer's state), and any update that fails.

    Attributes:
        pausing: Whether it still offers its updates.
        paused: Whether the loop has yielded for that reason, and not after an update of its own.
        own_turn: Whether it is to make the next update itself.
    """

    def __init__(self, loop: Loop, inner: StepRunner) -> None:
        super().__init__(inner)
        self.loop, self.parts = loop, loop.parts
        # An optimizer that may overflow checks each update itself. The others can still be mapped.
        self.pausing = overflow_risk(loop.parts.optimizer) is None
        self.paused = self.own_turn = False

    def run_ahead(self) -> bool:
        loop, position = self.loop, self.loop.position
        # Only its own step can find out what the loss is a mean over.
        unsettled = len(self.steps) == 1 and not self.step.forward.training.rule.settled
        own = self.own_turn or unsettled or self.parts.status.step == loop.plan.first_step
        over = position.ending or position.batches == loop.source.batches
        self.paused, self.own_turn = self.pausing and not own and not over, False
        return self.paused

    @property
    def place(self) -> tuple[int, int, int]:
        """The pass, the number and the size of the next batch."""
        batch = self.loop.position.batches
        return self.parts.status.passes, batch, self.size_of(batch)

    def size_of(self, batch: int) -> int:
        """Return the samples in a batch of any epoch; 0 past the last."""
        order = cast(MemorySource, self.loop.source).order
        return order.edge(batch + 1) - order.edge(batch)

    def keep_eager(self) -> None:
        """Never compile the member's own updates, of which there will be few."""
        self.inner, self.step.dispatch = StepRunner(self.step), None

    def room(self) -> int:
        """Count the updates, on batches of one size, before the loop has something to do."""
        last = (self.loop.source.batches or 0) - 1
        alike = last - self.loop.position.batches + (self.size_of(last) == self.place[2])
        return min(alike, self.loop.quiet_steps())

    def batches(self, first: int, count: int, members: int) -> Iterator[Any]:
        """Yield some of this epoch's batches, scaled, in groups along a new first axis."""
        source = cast(MemorySource, self.loop.source)
        passes, size = self.parts.status.passes, self.size_of(first)
        start = source.order.edge(first)
        rows = source.order.of_epoch(passes - 1)[start : start + count * size]
        width = sum(tensor.numel() for tensor in leaves(source.take(rows[:1])))
        for piece in rows.split(size * max(1, CHUNK_VALUES // max(1, members * size * width))):
            group = source.take(piece)
            for transform in self.loop.forward.batch_transforms:
                if type(transform) is Standardize:  # Its statistics are the member's own.
                    group = transform.on_batch(group, True)
            yield map_leaves(lambda tensor: tensor.unflatten(0, (-1, size)), group)

    def batch(self, number: int) -> Any:
        """Return one of this epoch's batches, as the member's own step takes it."""
        source = cast(MemorySource, self.loop.source)
        return source.take(torch.tensor(source.rows(self.parts.status.passes - 1, number)))

    def tune(self, ahead: int) -> float:
        """Set the optimizer for the update that lies `ahead` of the next, and give its rate."""
        self.loop.apply_schedules(ahead)
        return self.parts.status.lr

    def credit(self, records: list[Record], summed: bool) -> None:
        """Record updates that were made on the member's behalf."""
        loop = self.loop
        for loss, weight, norm, self.parts.status.lr, loop.schedulers.logs in records:
            loop.count_update(loss, weight, summed, norm, {})
        if records:
            loop.close_batches()
            loop.position.batches += len(records)
            self.parts.events.emit("on_tick")
            loop.control.checkpoint_due = True


class Member(Trainer):
    """A trainer that belongs to an ensemble. By itself it is as any other.

    Attributes:
        enlisted: While the ensemble gathers its members' updates, the list of their runners.
    """

    enlisted: list[MemberRunner] | None = None

    def _build_runner(self, loop: Loop, every_result: bool) -> StepRunner:
        runner = runner_for(loop.parts, loop.forward, loop.make_runner)
        if self.enlisted is None:
            return runner
        self.enlisted.append(MemberRunner(loop, runner))
        return self.enlisted[-1]

    def mirror(self, pairs: Pairs) -> None:
        """Have the user's callbacks reach this member's copies through the originals."""
        self._parts.events.around = partial(mirrored, pairs)
