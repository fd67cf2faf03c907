"""Watch the user's objects during a fit, so that snapshots hold the attributes that it changes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from treadle.checkpoint.state.attributes import Attributes
from treadle.engine.checkpointer import Checkpointer
from treadle.engine.fit import FitState


class StateTracker(Checkpointer):
    """The checkpointer of a trainer without a run."""

    def track(self, fit: FitState) -> AbstractContextManager[None]:
        schedule = fit.settings.schedule
        scheduled = schedule if isinstance(schedule, Mapping) else ()
        return Attributes(fit.parts).watching(scheduled, _inputs(fit))

    def resume(self, fit: FitState) -> bool:
        Attributes(fit.parts).look(_inputs(fit))
        return True


def _inputs(fit: FitState) -> dict[str, Any]:
    return {"model_kwargs": fit.settings.model_kwargs, "train": fit.settings.train}
