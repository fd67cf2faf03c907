"""`CompiledFunction`: the one way in which treadle compiles a function and calls it."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from treadle.compile.backends import device_obstacle
from treadle.compile.dynamic_shapes import ShapePolicy
from treadle.compile.errors import CannotCompile, Mismatch
from treadle.compile.program import Program, Programs, Roots, UnguardedCall
from treadle.nested import leaves


@dataclass(eq=False)
class CompiledFunction:
    """Calls a function through a verified program, and skips Dynamo's guards where that is sound.

    Attributes:
        roots: Returns the model, the task and all else that holds state for the function.
        programs: The cache of programs and failures, which may outlive this object.
        key: Returns the key in that cache. Programs with one key share Dynamo's recompile limit.
        shapes: Chooses the dynamic dimensions, and the batches that run eagerly.
        options: Keyword arguments of `Program`.
        program: The one that ran last.
        unguarded: The next call, if that may skip the guards. Set it to `None` to prevent that.
        pure: Whether the latest call ran a trusted graph, and had no effect in Python.
    """

    function: Callable[..., Any]
    device: torch.device
    roots: Roots
    programs: Programs = field(default_factory=dict)
    key: Callable[[], Hashable] = tuple
    shapes: ShapePolicy | None = None
    options: dict[str, Any] = field(default_factory=dict)
    program: Program | None = field(default=None, init=False)
    unguarded: UnguardedCall | None = field(default=None, init=False)
    pure: bool = field(default=False, init=False)
    _assumed: Any = field(default=None, init=False)

    def __call__(self, *arguments: Any, assume: Any = None) -> Any:
        """Return `function(*arguments)`.

        Args:
            assume: Stands for all that the function reads, other than its tensor arguments. By
                passing the same value as in the last call, the caller vouches that none of it has
                changed, and the guards are skipped. `None` vouches for nothing.

        Raises:
            CannotCompile: The function has had no effect, and the caller is to fall back. The
                failure is cached, so later calls raise at once.
        """
        tensors, unguarded = leaves(arguments), self.unguarded
        if unguarded is not None and assume == self._assumed and unguarded.accepts(tensors):
            return unguarded.run(tensors)
        self.unguarded, self.pure = None, False
        if self.shapes is not None and not self.shapes.admits(tensors):
            return self.function(*arguments)

        key = self._key()
        if key not in self.programs:
            obstacle = device_obstacle(self.device)
            dynamic = self.shapes.dynamic_sizes() if self.shapes else []
            self.programs[key] = (
                CannotCompile(obstacle)
                if obstacle
                else Program(self.device, dynamic, **self.options)
            )
        program = self.programs[key]
        if not isinstance(program, Program):
            raise _copy_of(program)
        try:
            result, self.pure, self.unguarded = program.run(
                self.function, arguments, self.roots, assume is not None
            )
        except CannotCompile as failure:
            self.programs[key] = _copy_of(failure)
            raise
        self.program, self._assumed = program, assume
        return result

    def forget_failure(self) -> None:
        """Let the next call try to compile again."""
        del self.programs[self._key()]

    def _key(self) -> Hashable:
        return self.key(), None if self.shapes is None else self.shapes.pattern


def _copy_of(failure: CannotCompile) -> CannotCompile:
    """Drop the traceback, which holds tensors. Only the first failure is a `Mismatch`."""
    kind = CannotCompile if isinstance(failure, Mismatch) else type(failure)
    return kind(str(failure), failure.places)


def verified(functions: Iterable[CompiledFunction]) -> str:
    """Say, as the end of an explanation, how often these functions have been verified."""
    checks = min((each.program.checks for each in functions if each.program), default=0)
    batches = f"{checks} batch{'es' * (checks > 1)}"
    return f"; this tier was verified against eager on {batches}" if checks else ""
