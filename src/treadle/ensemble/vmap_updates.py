"""Make the updates that members' loops wait for, many at once."""

import logging
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import internals
from treadle.compile import cost_model
from treadle.compile.backends import device_obstacle
from treadle.compile.errors import CannotCompile, Mismatch
from treadle.compile.function import CompiledFunction, verified
from treadle.compile.graph import VerificationSchedule
from treadle.ensemble.fused import FusedAdam
from treadle.ensemble.member import MemberRunner, Record
from treadle.ensemble.stack import Stack
from treadle.ensemble.verification import check_mapping
from treadle.ensemble.vmap_compatibility import alike, difference, obstacle
from treadle.ensemble.vmap_fixes import VmapFixes
from treadle.internals.tracing import as_if_tracing, is_tracing
from treadle.nested import leaves, map_leaves
from treadle.optim.functional import hyperparameter_values
from treadle.optim.fused import is_fused_adam
from treadle.randomness import RandomStream, derive_seed

# The longest that members go without seeing to signals, clocks and checkpoints.
STRETCH_SECONDS = 1.0
# A mapped update costs the same however few members it serves. Below this share, they go alone.
LEAST_SHARE = 0.25
log = logging.getLogger("treadle")
Waiting = dict[int, MemberRunner]


class VmapUpdates:
    """Serves one fit's paused loops. Which updates are mapped never depends on who else waits,
    and neither does any result, so members may resume from checkpoints of different ages.

    Args:
        runners: Every member's loop, finished or not.

    Attributes:
        explanation: How the updates are made, and why.
    """

    def __init__(self, runners: list[MemberRunner]) -> None:
        self.explanation = "member by member: no member had more than one update to make"
        self._runners = runners
        self._parts = runners[0].parts
        self._stack: Stack | None = None
        self._program: CompiledFunction | None = None
        self._usual_size = self._break_even = 0
        self._random = RandomStream(self._parts.seed, self._parts.device)
        self._draws = True
        self._schedule, self._checked = VerificationSchedule(), 0
        self._adams: dict[tuple[str, ...], FusedAdam] = {}

    def serve(self, waiting: Waiting) -> list[int]:
        """Advance the members that are furthest behind, and give the places of those to go on."""
        if self._stack is None and (reason := self._begin(waiting)):
            return self.disband(waiting, reason)
        assert self._stack is not None
        _, batch, size = place = min(runner.place for runner in waiting.values())
        group = {at: runner for at, runner in waiting.items() if runner.place == place}
        for at, runner in group.items():  # A callback may have changed it.
            if differs := difference(self._stack.step, runner.step):
                runner.pausing = False
                self.explanation += f"\nmember {at} went on by itself after a change in {differs}"
            runner.own_turn = not runner.pausing or not runner.room()
        if leaving := [at for at, runner in group.items() if runner.own_turn]:
            return leaving
        peers = sum(runner.size_of(batch) == size for runner in self._runners)
        if size != self._usual_size and peers < max(2, LEAST_SHARE * len(self._runners)):
            for runner in group.values():
                runner.own_turn = True
            return list(group)
        # The stretch ends where another member waits to join it.
        ahead = [
            runner.place[1] - batch for runner in waiting.values() if runner.place[0] == place[0]
        ]
        count = min([runner.room() for runner in group.values()] + [gap for gap in ahead if gap])
        if reason := self._stretch(self._stack, group, count):
            return self.disband(waiting, reason)
        return list(group)

    def disband(self, waiting: Waiting, reason: str) -> list[int]:
        """Have every member make its own updates from now on."""
        self.explanation = f"member by member: {reason}"
        for runner in self._runners:
            runner.pausing = False
        return list(waiting)

    def _begin(self, waiting: Waiting) -> str | None:
        """Stack the members and choose a tier; or else say why they cannot be mapped."""
        first, leader = next(iter(waiting.items()))
        for runner in waiting.values():
            if reason := obstacle(runner):
                return reason
            if differs := difference(leader.step, runner.step):
                return f"the members differ in {differs}"
        sizes = [runner.size_of(0) for runner in self._runners]
        self._usual_size = max(sizes, key=sizes.count)
        try:
            stack = Stack(leader.step, len(self._runners), self._parts.device)
            batch = next(self._batches({first: leader}, 0, 1))
            with self._mapping(stack, {first: leader}), torch.enable_grad():
                saved, before = stack.save_buffers(), self._random.state_dict()
                try:
                    with as_if_tracing(), VmapFixes() as mending:
                        work = cost_model.work_behind(stack.compute_loss(batch)[0])
                    self._break_even = cost_model.break_even(work, self._parts.device)
                finally:
                    stack.restore_buffers(saved)
                after, stack.mended = self._random.state_dict(), mending.needed
        except Exception as error:  # If the fault is not the mapping's, the member will meet it.
            return _cannot_map(error)
        if differs := difference(stack.step, leader.step):
            return f"each update changes {differs}"
        self._draws = not alike(before.pop("torch"), after.pop("torch"))
        if not alike(before, after):
            return "the model draws from Python's or NumPy's generator"
        for runner in waiting.values():
            runner.keep_eager()
        self._stack = stack
        self._choose_tier(stack, leader)
        return None

    def _choose_tier(self, stack: Stack, leader: MemberRunner) -> None:
        setting, device, step = self._parts.runners.setting, self._parts.device, leader.step
        planned = max(runner.loop.plan.steps or 0 for runner in self._runners)
        pays, why = cost_model.decide(setting, self._break_even, planned)
        if not pays:
            return self._tell(why)
        if step.traceable is None or internals.has_step_hooks(step.optimizer):
            return self._tell(f"this {type(step.optimizer).__name__}'s update cannot be traced")
        if step.update_transforms:
            return self._tell(f"each member has its {type(step.update_transforms[0]).__name__}")
        if obstacle := device_obstacle(device):
            return self._tell(obstacle)
        stack.make_traceable(device)
        roots = [stack.tensors, *stack.step.forward.user_code()]
        self._program = CompiledFunction(_traced_update, device, roots.copy, options={"pure": True})
        return self._tell(why)

    def _tell(self, why: str) -> None:
        tier = "eager" if self._program is None else "whole step compiled"
        self.explanation = f"{len(self._runners)} members vectorised, {tier}: {why}"

    @contextmanager
    def _mapping(self, stack: Stack, group: Waiting) -> Iterator[None]:
        steps = {at: runner.step for at, runner in group.items()}
        with stack.holding(steps), self._random, warnings.catch_warnings():
            # An operation without a batching rule runs once for each member, which is still right.
            warnings.filterwarnings("ignore", "There is a performance drop")
            yield

    def _batches(self, group: Waiting, first: int, count: int) -> Iterator[Any]:
        """Yield the members' batches, stacked. Idle places get the first member's."""
        width = len(self._runners)
        sources = [runner.batches(first, count, width) for runner in group.values()]
        for pieces in zip(*sources, strict=True):
            own = dict(zip(group, map(leaves, pieces), strict=True))
            columns = zip(*[own.get(at) or leaves(pieces[0]) for at in range(width)], strict=True)
            stacked = [map(_aligned, torch.stack(column, 1)) for column in columns]
            for tensors in map(iter, zip(*stacked, strict=True)):
                yield map_leaves(lambda _: next(tensors), pieces[0])  # noqa: B023

    def _stretch(self, stack: Stack, group: Waiting, count: int) -> str | None:
        """Make up to `count` updates. A member whose update fails makes it again by itself."""
        leader = next(iter(group.values()))
        passes, first, size = leader.place
        compiled = self._program is not None and size == self._usual_size
        fused = all(is_fused_adam(runner.parts.optimizer) for runner in group.values())
        update = self._compiled_update if compiled else partial(self._eager_update, fused=fused)
        scheduled = leader.loop.settings.schedule is not None
        records: dict[int, list[Record]] = {at: [] for at in group}
        deadline = time.monotonic() + STRETCH_SECONDS
        try:
            with self._mapping(stack, group), torch.enable_grad():
                for ahead, batch in enumerate(self._batches(group, first, count)):
                    if scheduled or not ahead:
                        tuned = {
                            at: (m.tune(ahead), dict(m.loop.schedulers.logs))
                            for at, m in group.items()
                        }
                        if compiled:
                            self._set_hyperparameters(stack, group)
                    if self._schedule.calls >= self._schedule.due:
                        self._check(stack, group, batch, first + ahead)
                    self._schedule.calls += 1
                    if self._draws:
                        self._random.reseed(derive_seed(self._parts.seed, passes, first + ahead))
                    numbers = update(stack, group, batch)
                    for at, runner in group.items():
                        applied, loss, weight, norm = numbers[at]
                        if applied:
                            records[at].append((loss, weight, norm, *tuned[at]))
                        else:
                            runner.own_turn = True
                    failed = any(runner.own_turn for runner in group.values())
                    if failed or time.monotonic() > deadline:
                        break
        except CannotCompile as failure:
            self._program = None
            self._tell(f"cannot compile: {failure}")
            log.warning("treadle: %s", self.explanation)
        except _CannotMap as failure:
            return str(failure)
        finally:
            for at, runner in group.items():
                runner.credit(records[at], stack.summed)
        return None

    def _check(self, stack: Stack, group: Waiting, batch: Any, number: int) -> None:
        """Compare one member's mapped step with its own; the next time, another's."""
        place = sorted(group)[(self._checked - 1) % len(group)]
        runner, self._checked = group[place], self._checked + 1
        try:
            conclusive = check_mapping(stack, batch, place, runner.step, runner.batch(number))
        except Mismatch as mismatch:
            raise _CannotMap(f"member {place} was not as it is alone: {mismatch}") from None
        except Exception as error:
            raise _CannotMap(_cannot_map(error)) from error
        self._schedule.passed(conclusive)

    def _set_hyperparameters(self, stack: Stack, group: Waiting) -> None:
        own = {
            at: hyperparameter_values(runner.parts.optimizer.param_groups)
            for at, runner in group.items()
        }
        spare = next(iter(own.values()))
        values = np.array([own.get(at, spare) for at in range(stack.width)], np.float64)
        stack.hyperparameters.copy_(torch.from_numpy(values))

    def _eager_update(
        self, stack: Stack, group: Waiting, batch: Any, fused: bool
    ) -> list[list[float]]:
        saved = stack.save_buffers()
        try:
            found, names = stack.measure_and_judge(batch)
        except Exception as error:
            stack.restore_buffers(saved)
            raise _CannotMap(_cannot_map(error)) from error
        numbers: list[list[float]] = found.tolist()  # Waits for the device.
        adam = None
        if fused:
            if (adam := self._adams.get(tuple(names))) is None:
                adam = self._adams[tuple(names)] = FusedAdam(stack, names)
            adam.count(found[:, 0])
        with torch.no_grad():
            for at, runner in group.items():
                step = runner.step
                if not numbers[at][0]:
                    stack.restore_buffers(saved, at)
                    continue
                if adam is not None:
                    adam.step(at, step.optimizer.param_groups)
                else:
                    step.call_optimizer({name: stack.gradient_views[at][name] for name in names})
                step.after_update()
        return numbers

    def _compiled_update(self, stack: Stack, group: Waiting, batch: Any) -> list[list[float]]:
        assert self._program is not None
        numbers = self._program(stack, batch, assume=True)
        if self._program.unguarded and "verified" not in self.explanation:
            self.explanation = re.sub("(?m)$", verified([self._program]), self.explanation, count=1)
        return numbers.tolist()  # Waits for the device.


def _traced_update(stack: Stack, batch: Any) -> Tensor:
    """`Stack.update` is tensor code alone, also when a verification calls it eagerly."""
    if is_tracing():
        return stack.update(batch)
    with as_if_tracing():
        return stack.update(batch)


class _CannotMap(Exception):
    """A mapped update raised, and has changed nothing."""


def _aligned(batch: Tensor) -> Tensor:
    """A batch's alignment in memory can change how a product rounds, and a resume may shift it."""
    return batch.clone() if batch.data_ptr() % 64 else batch


def _cannot_map(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return f"the step cannot be mapped: {lines[0][:200]}"
