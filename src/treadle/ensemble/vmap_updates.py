"""Make the updates of many paused members at once, under `vmap`: eagerly or compiled."""

import logging
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from treadle import internals
from treadle.compile import cost_model
from treadle.compile.backends import device_obstacle
from treadle.compile.compiler import Compiler
from treadle.compile.errors import CannotCompile, Mismatch
from treadle.compile.function import CompiledFunction, verified
from treadle.compile.graph import VerificationSchedule
from treadle.ensemble.member import MemberRunner
from treadle.ensemble.stack import Stack
from treadle.ensemble.verification import verify_vmap
from treadle.ensemble.vmap_compatibility import alike, difference, obstacle
from treadle.ensemble.vmap_fixes import VmapFixes
from treadle.internals.tracing import as_if_tracing, is_tracing
from treadle.nested import leaves, map_leaves
from treadle.optim.functional import hyperparameter_values
from treadle.randomness import RandomStream, derive_seed

# The longest that members go without seeing to signals, clocks and checkpoints.
MOST_SECONDS = 1.0
# A mapped update costs the same however few members take part. Below this share, they step alone.
LEAST_SHARE = 0.25
log = logging.getLogger("treadle")
Members = dict[int, MemberRunner]  # By their index in the ensemble.


class VmapUpdates:
    """The vectorized updates of one fit, given the runners of all members, finished or not.

    Which updates are mapped never depends on who else is paused, and neither does any result, so
    members may resume from checkpoints of different ages.
    """

    _stack: Stack

    def __init__(self, runners: list[MemberRunner]) -> None:
        self._runners, self._parts = runners, runners[0].parts
        self._summary = "member by member: no member had more than one update to make"
        self._notes = ""
        self._compiled: CompiledFunction | None = None
        self._usual_size = 0  # Until the members have been stacked.
        self._random = RandomStream(self._parts.seed, self._parts.device)
        self._draws = True
        self._schedule, self._verifications = VerificationSchedule(), 0
        self._optimizer_steps: dict[Any, Callable[[], None]] = {}

    def explain(self) -> str:
        """Say how the updates are made, and why."""
        return self._summary + verified([self._compiled] if self._compiled else []) + self._notes

    def advance(self, paused: Members) -> list[int]:
        """Update the members that are furthest behind, and return those whose loops may go on."""
        if not self._usual_size and (reason := self._set_up(paused)):
            return self.fall_back(paused, reason)
        first = min(runner.next_batch for runner in paused.values())
        group = {at: runner for at, runner in paused.items() if runner.next_batch == first}
        for at, runner in group.items():  # A callback may have changed it.
            if differs := difference(self._stack.step, runner.step):
                runner.vectorized = False
                self._notes += f"\nmember {at} went on by itself after a change in {differs}"
            runner.steps_alone = not runner.vectorized or not runner.quiet_steps()
        if leaving := [at for at, runner in group.items() if runner.steps_alone]:
            return leaving
        peers = sum(runner.batch_size(first.number) == first.size for runner in self._runners)
        if first.size != self._usual_size and peers < max(2, LEAST_SHARE * len(self._runners)):
            for runner in group.values():
                runner.steps_alone = True
            return list(group)
        # The group stops where another member waits to join it.
        others = [runner.next_batch for at, runner in paused.items() if at not in group]
        gaps = [each.number - first.number for each in others if each.passes == first.passes]
        count = min([runner.quiet_steps() for runner in group.values()] + [*filter(None, gaps)])
        try:
            self._run(group, count)
        except CannotCompile as failure:
            self._compiled = None
            self._describe(f"cannot compile: {failure}")
            log.warning("treadle: %s", self.explain())
        except _CannotMap as failure:
            return self.fall_back(paused, str(failure))
        return list(group)

    def fall_back(self, paused: Members, reason: str) -> list[int]:
        """Have every member make its own updates from now on, and return those that are paused."""
        self._summary, self._notes, self._compiled = f"member by member: {reason}", "", None
        for runner in self._runners:
            runner.vectorized = False
        return list(paused)

    def _set_up(self, paused: Members) -> str | None:
        """Stack the members and choose a tier; or else return why they cannot be mapped."""
        first, leader = next(iter(paused.items()))
        for runner in paused.values():
            if reason := obstacle(runner):
                return reason
            if differs := difference(leader.step, runner.step):
                return f"the members differ in {differs}"
        try:
            stack = self._stack = Stack(leader.step, len(self._runners), self._parts.device)
            batch = next(self._stacked_batches({first: leader}, 1))
            with self._mapping({first: leader}), as_if_tracing(), VmapFixes() as fixes:
                saved, before = stack.save_buffers(), self._random.state_dict()
                try:
                    work = cost_model.work_behind(stack.compute_loss(batch)[0])
                finally:
                    stack.restore_buffers(saved)
                after, stack.needs_fixes = self._random.state_dict(), fixes.needed
        except Exception as error:  # If the fault is not vmap's, the member will meet it.
            return _cannot_map(error)
        if differs := difference(stack.step, leader.step):
            return f"each update changes {differs}"
        self._draws = not alike(before.pop("torch"), after.pop("torch"))
        if not alike(before, after):
            return "the model draws from Python's or NumPy's generator"
        for runner in paused.values():
            runner.keep_eager()
        sizes = [runner.batch_size(0) for runner in self._runners]
        self._usual_size = max(sizes, key=sizes.count)
        self._describe(self._choose_tier(leader, work))
        return None

    def _choose_tier(self, leader: MemberRunner, work: cost_model.Work) -> str:
        """Set up the compiled update if that is possible and pays, and return the reason."""
        device, step, stack = self._parts.device, leader.step, self._stack
        planned = max(runner.loop.plan.steps or 0 for runner in self._runners)
        break_even = cost_model.break_even(work, device)
        pays, reason = cost_model.decide(self._parts.runners.setting, break_even, planned)
        if not pays:
            return reason
        if step.traceable is None or internals.has_step_hooks(step.optimizer):
            return f"this {type(step.optimizer).__name__}'s update cannot be traced"
        if step.update_transforms:
            return f"each member has its {type(step.update_transforms[0]).__name__}"
        if obstacle := device_obstacle(device):
            return obstacle
        stack.make_traceable(device)
        roots = [stack.tensors, *stack.step.forward.user_code()]
        # The first member keeps the program for later fits, and Dynamo's guards say if it serves.
        programs = cast(Compiler, self._parts.runners).programs
        self._compiled = CompiledFunction(
            _traced_update, device, roots.copy, programs, lambda: Stack, options={"pure": True}
        )
        return reason

    def _describe(self, reason: str) -> None:
        tier = "eager" if self._compiled is None else "whole step compiled"
        self._summary = f"{len(self._runners)} members vectorised, {tier}: {reason}"

    @contextmanager
    def _mapping(self, group: Members) -> Iterator[None]:
        steps = {at: runner.step for at, runner in group.items()}
        with (
            self._stack.holding(steps),
            self._random,
            torch.enable_grad(),
            warnings.catch_warnings(),
        ):
            # An operator without a batching rule runs once for each member, which is still right.
            warnings.filterwarnings("ignore", "There is a performance drop")
            yield

    def _stacked_batches(self, group: Members, count: int) -> Iterator[Any]:
        """Yield the members' next batches, stacked. An idle member gets the first one's."""
        width = len(self._runners)
        for chunks in zip(*[each.batches(count, width) for each in group.values()], strict=True):
            own = dict(zip(group, map(leaves, chunks), strict=True))
            columns = zip(*[own.get(at) or leaves(chunks[0]) for at in range(width)], strict=True)
            stacked = [map(_aligned, torch.stack(column, 1)) for column in columns]
            for tensors in map(iter, zip(*stacked, strict=True)):
                yield map_leaves(lambda _: next(tensors), chunks[0])  # noqa: B023

    def _run(self, group: Members, count: int) -> None:
        """Make up to `count` updates: fewer if one is not finite, or if the time is up."""
        stack, leader = self._stack, next(iter(group.values()))
        passes, first, size = leader.next_batch
        compiled = self._compiled if size == self._usual_size else None
        scheduled = leader.loop.settings.schedule is not None
        deadline = time.monotonic() + MOST_SECONDS
        self._optimizer_steps.clear()
        try:
            with self._mapping(group):
                for number, batch in enumerate(self._stacked_batches(group, count), first):
                    if scheduled or number == first:
                        self._apply_schedules(group, compiled is not None)
                    if self._schedule.calls >= self._schedule.due:
                        self._verify(group, batch)
                    self._schedule.calls += 1
                    if self._draws:
                        self._random.reseed(derive_seed(self._parts.seed, passes, number))
                    if compiled is None:
                        numbers = self._eager_update(group, batch)
                    else:
                        numbers = compiled(stack, batch, assume=True).tolist()  # Device sync.
                    for at, runner in group.items():
                        runner.record(numbers[at], stack.summed)
                    failed = any(runner.steps_alone for runner in group.values())
                    if failed or time.monotonic() > deadline:
                        break
        finally:
            for runner in group.values():
                if runner.loop.position.batches > first:
                    runner.catch_up()

    def _apply_schedules(self, group: Members, compiled: bool) -> None:
        for runner in group.values():
            runner.loop.apply_schedules()
        if compiled:
            own = {
                at: hyperparameter_values(x.parts.optimizer.param_groups) for at, x in group.items()
            }
            spare = next(iter(own.values()))
            values = np.array([own.get(at, spare) for at in range(self._stack.width)], np.float64)
            self._stack.hyperparameters.copy_(torch.from_numpy(values))

    def _verify(self, group: Members, batch: Any) -> None:
        """Compare one member's mapped step with its own; the next time, another's."""
        at = sorted(group)[(self._verifications - 1) % len(group)]
        self._verifications += 1
        try:
            conclusive = verify_vmap(self._stack, batch, at, group[at].step, group[at].raw_batch())
        except Mismatch as mismatch:
            raise _CannotMap(f"member {at} was not as it is alone: {mismatch}") from None
        except Exception as error:
            raise _CannotMap(_cannot_map(error)) from error
        self._schedule.passed(conclusive)

    def _eager_update(self, group: Members, batch: Any) -> list[list[float]]:
        """Map the forward and backward passes, and then call each member's own optimizer."""
        stack, steps, saved = self._stack, self._optimizer_steps, self._stack.save_buffers()
        try:
            found, names = stack.forward_backward(batch)
        except Exception as error:
            stack.restore_buffers(saved)
            raise _CannotMap(_cannot_map(error)) from error
        numbers: list[list[float]] = found.tolist()  # Device sync.
        with torch.no_grad():
            for at, runner in group.items():
                step = runner.step
                if not numbers[at][0]:
                    stack.restore_buffers(saved, at)
                    continue
                if (at, names) not in steps:
                    gradients = {name: stack.gradient_views[at][name] for name in names}
                    steps[at, names] = step.eager.prepare(step.parameters, gradients)
                steps[at, names]()
                step.after_update()
        return numbers


def _traced_update(stack: Stack, batch: Any) -> Tensor:
    """`Stack.update` is tensor code alone, also when a verification calls it eagerly."""
    if is_tracing():
        return stack.update(batch)
    with as_if_tracing():
        return stack.update(batch)


class _CannotMap(Exception):
    """A mapped update raised, and has changed nothing."""


def _aligned(batch: Tensor) -> Tensor:
    """A batch's alignment in memory can change how a matmul rounds, and a resume may shift it."""
    return batch.clone() if batch.data_ptr() % 64 else batch


def _cannot_map(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return f"the step cannot be mapped: {lines[0][:200]}"
