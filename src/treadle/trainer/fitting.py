"""Start and end a fit, for `Trainer.fit` and for the `Trainer.steps` generator."""

import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

import torch

from treadle.callbacks.progress import Progress
from treadle.checkpoint.store import Store
from treadle.diagnose.non_finite import non_finite_error
from treadle.engine.fit import FitSettings
from treadle.engine.loop import Loop
from treadle.engine.parts import Parts
from treadle.engine.runner import StepRunner
from treadle.errors import SettingError
from treadle.multi_optimizer.runner import check_phases
from treadle.protocols import State
from treadle.trainer.callback_list import CallbackList, Callbacks
from treadle.transfer.reuse import FeatureReuse, ReuseSetting, reuse_for


class FitRequest(NamedTuple):
    """The arguments of one fit: the loop's settings, and what is set up around the loop."""

    settings: FitSettings
    callbacks: Callbacks
    progress: bool
    reuse_features: ReuseSetting
    feature_memory: int


class Fitter:
    """Runs a trainer's fits, one at a time.

    Attributes:
        loop: The loop of the fit in progress, or `None` between fits.
        explanation: What `explain` returned at the end of the latest fit.
        paused: The `steps()` generator, while the body of the caller's loop runs.
    """

    def __init__(
        self,
        parts: Parts,
        store: Store,
        callbacks: CallbackList,
        build_runner: Callable[[Loop, bool], StepRunner],
    ) -> None:
        self._parts, self._store, self._callbacks = parts, store, callbacks
        self._build_runner = build_runner
        self._reuse: FeatureReuse | None = None
        self.loop: Loop | None = None
        self.explanation = f"no fit has run yet (compile={parts.runners.setting!r})"
        self.paused: weakref.ref[Generator[State, None, None]] | None = None

    def fit(self, request: FitRequest) -> None:
        """Run a fit to its end."""
        with self._started(request, every_result=False) as updates, torch.enable_grad():
            for _ in updates:
                pass

    def steps(self, request: FitRequest) -> Generator[State, None, None]:
        """Return a generator that runs a fit, and yields the state after each update."""
        if request.reuse_features == "auto":
            # The caller may change anything between updates, so no check can vouch for reuse.
            request = request._replace(reuse_features=False)

        def states() -> Generator[State, None, None]:
            with self._started(request, every_result=True) as updates:
                loop, advance = self.running("steps"), torch.enable_grad()(next)
                thrown = None
                while advance(updates, False) is None:
                    self._parts.timing.switch(None)
                    self._parts.random.swap()  # The caller's loop body has the caller's RNG state.
                    self.paused = reference
                    try:
                        with self._parts.modes.kept():
                            yield self._parts.status.view()
                    except GeneratorExit:
                        raise
                    except BaseException as error:  # The caller's `throw` ends the fit unsaved.
                        thrown = error
                    finally:
                        self.paused = None
                        self._parts.random.swap()
                    if thrown is not None:
                        updates.throw(thrown)
                    loop.disturb()
                    loop.control.sync_due = True

        generator = states()
        reference = weakref.ref(generator)  # A strong one would keep `break` from closing it.
        return generator

    def explain(self) -> str:
        """Describe how the fit in progress runs, or else how the latest one ran."""
        if self.loop is None:
            return self.explanation
        return "\n".join(part.explain() for part in (self.loop, self._reuse) if part)

    def running(self, method: str) -> Loop:
        """Return the loop of the fit in progress. Raise if there is none."""
        if self.loop is None:
            raise SettingError(
                f"`{method}` is for use during a fit, from a callback or in steps()."
            )
        return self.loop

    def require_idle(self, action: str) -> None:
        """Close a `steps()` generator that was left unfinished. Raise if a fit is still running."""
        if self.paused is not None and (generator := self.paused()) is not None:
            generator.close()
        if self.loop is not None:
            raise SettingError(f"{action} is not possible during a fit. Do it between fits.")

    @contextmanager
    def _started(
        self, request: FitRequest, every_result: bool
    ) -> Iterator[Generator[None, None, None]]:
        """Set a fit up, yield the loop's generator of updates, and clean up however it ends."""
        self.require_idle("Another fit")
        if torch.is_inference_mode_enabled():
            raise SettingError("A fit cannot run under torch.inference_mode(). Call it outside.")
        with self._parts.group.together():
            self._parts.sync_model()
            check_phases(self._parts)
            callbacks = self._callbacks.check_for_fit(request.callbacks)
            if request.progress:
                callbacks.append(Progress())
            loop = Loop(
                self._parts,
                request.settings,
                self._store.checkpointer_for_fit(),
                lambda loop: self._build_runner(loop, every_result),
                non_finite_error,
            )
            if reuse := reuse_for(loop, request.reuse_features, request.feature_memory):
                callbacks.append(reuse)
            self.loop, self._reuse = loop, reuse
            try:
                self._callbacks.set_for_fit(callbacks)
                with closing(loop.run()) as updates:
                    yield updates
            finally:
                self.explanation = self.explain()
                self.loop = self._reuse = None
                self._callbacks.set_for_fit([])
