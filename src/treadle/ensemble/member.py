"""A member of an ensemble: a trainer whose loop can let its updates be made elsewhere."""

from collections.abc import Generator, Iterator
from functools import partial
from typing import Any, cast

import torch

from treadle.checkpoint.run import Interval
from treadle.compile.tiers import CompiledRunner
from treadle.data.memory import CHUNK_VALUES, MemorySource
from treadle.engine.loop import Loop
from treadle.engine.step import Step
from treadle.ensemble.member_losses import Pairs, mirrored
from treadle.nested import leaves, map_leaves
from treadle.optim.overflow import overflow_risk
from treadle.trainer import Trainer
from treadle.transforms.scaling import Standardize

_PAUSE: list[Any] = [None]
# An update that was made elsewhere: its loss, weight, gradient norm, rate and scheduled values.
Record = tuple[float, float, float, float, dict[str, float]]


class MemberLoop(Loop):
    """A loop that, in an ensemble's fit, pauses before its updates and not after them.

    All else is the member's own work: epochs, validation, callbacks, checkpoints, a fit's first
    update (which checks the data and makes the optimizer's state), and any update that fails.

    Attributes:
        pausing: Whether it still offers its updates.
        own_turn: Whether it is to make the next update itself.
        updates: The fit in progress.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        member = cast(Member, self.trainer)
        self.pausing = member.enlisted is not None
        self.own_turn = False
        if member.enlisted is not None:
            member.enlisted.append(self)

    def run(self) -> Generator[None, None, None]:
        self.updates = super().run()
        return self.updates

    def _next_window(self) -> list[Any]:
        status, position = self.parts.status, self.position
        if self.pausing and status.step == self.plan.first_step:
            # Its own step checks each update, and the others can still be mapped.
            self.pausing = overflow_risk(self.parts.optimizer) is None
        # Only its own step can find out what the loss is a mean over.
        self.own_turn |= isinstance(self.step, Step) and not self.forward.training.rule.settled
        if not self.pausing or self.own_turn or status.step == self.plan.first_step:
            self.own_turn = False
            return super()._next_window()
        if not position.in_epoch:
            self._open_epoch()
        self._drop_batches()
        if position.ending or position.batches == self.source.batches:
            return []
        return _PAUSE

    def _update(self, window: list[Any]) -> bool:
        if window is _PAUSE:
            return True
        applied = super()._update(window)
        return applied and cast(Member, self.trainer).enlisted is None

    @property
    def own_step(self) -> Step:
        """The member's update."""
        return cast(Step, self.step)

    @property
    def place(self) -> tuple[int, int, int]:
        """The pass, the number and the size of the next batch."""
        batch = self.position.batches
        return self.parts.status.passes, batch, self.size_of(batch)

    def size_of(self, batch: int) -> int:
        """Give the samples in a batch of any epoch; 0 past the last."""
        order = cast(MemorySource, self.source).order
        return order.edge(batch + 1) - order.edge(batch)

    def keep_eager(self) -> None:
        """Never compile the member's own updates, of which there will be few."""
        measured = self.tiers.break_even
        self.tiers = CompiledRunner(self.own_step, False, self.parts.device, {})
        self.tiers.break_even = measured

    def room(self) -> int:
        """Count the updates, on batches of one size, before the loop has something to do."""
        status, position, plan = self.parts.status, self.position, self.plan
        if status.stop_reason is not None:
            return 0
        last = (self.source.batches or 0) - 1
        limits = [last - position.batches + (self.size_of(last) == self.place[2])]
        if plan.epochs is None:
            limits.append(plan.first_step + (plan.steps or 0) - status.step)
        if self.settings.valid_every is not None:
            limits.append(self.settings.valid_every - position.updates)
        if self.checkpointer.every_step:
            every = getattr(self.checkpointer, "run").save_every  # noqa: B009
            period = int(every.amount) if isinstance(every, Interval) else 1
            limits.append(period - status.step % period)
        return min(limits)

    def batches(self, first: int, count: int, members: int) -> Iterator[Any]:
        """Yield some of this epoch's batches, scaled, in groups along a new first axis."""
        source = cast(MemorySource, self.source)
        passes, size = self.parts.status.passes, self.size_of(first)
        start = source.order.edge(first)
        rows = source.order.of_epoch(passes - 1)[start : start + count * size]
        width = sum(tensor.numel() for tensor in leaves(source.take(rows[:1])))
        for piece in rows.split(size * max(1, CHUNK_VALUES // max(1, members * size * width))):
            group = source.take(piece)
            for transform in self.forward.batch_transforms:
                if type(transform) is Standardize:  # Its statistics are the member's own.
                    group = transform.on_batch(group, True)
            yield map_leaves(lambda tensor: tensor.unflatten(0, (-1, size)), group)

    def batch(self, number: int) -> Any:
        """Return one of this epoch's batches, as the member's own step takes it."""
        source = cast(MemorySource, self.source)
        return source.take(torch.tensor(source.rows(self.parts.status.passes - 1, number)))

    def tune(self, ahead: int) -> float:
        """Set the optimizer for the update that lies `ahead` of the next, and give its rate."""
        status, plan = self.parts.status, self.plan
        done = status.step - plan.first_step + ahead
        return self.schedulers.apply(done, status.epoch - plan.first_epoch)

    def credit(self, records: list[Record], summed: bool) -> None:
        """Take note of updates that were made on the member's behalf."""
        status, position, history = self.parts.status, self.position, self.parts.history
        for status.loss, weight, norm, status.lr, logs in records:
            status.step += 1
            self.tally.add(status.loss, weight, summed, {})
            history.add_step(status.step, status.loss, status.lr, norm, logs)
        if records:
            position.batches += len(records)
            position.updates += len(records)
            position.idle_epochs, position.unreported = 0, True
            self.parts.events.emit("on_tick")
            self.request_visit()

    def interrupt(self, number: int) -> None:
        """Have the loop obey a signal as soon as it goes on."""
        self._signals.received = number


class Member(Trainer):
    """A trainer that belongs to an ensemble. By itself it is as any other.

    Attributes:
        enlisted: While the ensemble gathers its members' updates, the list of their loops.
    """

    _loop_type = MemberLoop
    enlisted: list[MemberLoop] | None = None

    def mirror(self, pairs: Pairs) -> None:
        """Have the user's callbacks reach this member's copies through the originals."""
        self._parts.events.around = partial(mirrored, pairs)
