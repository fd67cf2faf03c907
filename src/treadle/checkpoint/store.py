"""Find a trainer's snapshots, checkpoints and files by name, and load or evaluate them."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any, cast

from torch import Tensor, nn

from treadle.checkpoint import save_load, snapshots
from treadle.checkpoint.backend import LOCAL
from treadle.checkpoint.files import PathLike, as_path
from treadle.checkpoint.format.checkpoint import Checkpoint
from treadle.checkpoint.resume.checkpointer import RunCheckpointer
from treadle.checkpoint.snapshots import INITIAL, SnapshotStore
from treadle.checkpoint.state import trainer_state
from treadle.checkpoint.state.callback_names import renamed
from treadle.checkpoint.state.tracking import StateTracker
from treadle.checkpoint.storage import retention
from treadle.checkpoint.storage.reader import StoredRun
from treadle.checkpoint.storage.run import Run
from treadle.checkpoint.storage.transfers import downloaded
from treadle.checkpoint.weights import LoadReport, Source, match_weights
from treadle.copies import host_copy
from treadle.distributed.dtensor import first_shard
from treadle.engine.checkpointer import Checkpointer
from treadle.engine.eval_mode import swapped_data
from treadle.engine.parts import Parts
from treadle.errors import SettingError, TreadleWarning
from treadle.internals.copy_on_write import lazy_copy
from treadle.paths import bare_urls, is_url
from treadle.protocols import Transform

Place = PathLike | Checkpoint | int


class Store:
    """A trainer's snapshots and its run.

    Attributes:
        checkpointer: Writes the run, if there is one.
        run: The run whose checkpoints are found by name.
    """

    def __init__(self, parts: Parts, checkpointer: RunCheckpointer | None) -> None:
        if checkpointer and checkpointer.run.numbered:
            checkpointer.run = checkpointer.run.take_number(parts.group)
        self.checkpointer = checkpointer
        self.run: Run | StoredRun | None = checkpointer.run if checkpointer else None
        self.shelf = SnapshotStore(parts)
        self._parts = parts

    def checkpointer_for_fit(self) -> Checkpointer:
        """Return the checkpointer for a fit that is about to begin."""
        self.shelf.keep_initial()
        return self.checkpointer or StateTracker()

    def load(self, place: Place, optimizer: bool, strict: bool) -> LoadReport:
        """Load a checkpoint or a file."""
        saved = self._read(place)
        self._parts.group.all_gather(None)  # A barrier: all ranks read it before any removes it.
        self.shelf.keep_initial()
        report = save_load.load(self._parts, saved, self.shelf.unused, optimizer, strict)
        if self.checkpointer:
            self.checkpointer.unloaded = False
        return report

    def reset(self, name: str, keep_snapshots: bool) -> None:
        """Restore a snapshot."""
        snapshots.restore(self._parts, self.shelf.get(name))
        if name != INITIAL and self._parts.status.step:
            self._parts.modes.eval()  # As a fit leaves it.
        if not keep_snapshots:
            self.shelf.named = {key: item for key, item in self.shelf.named.items() if key == name}

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Write nothing to the run inside the block, and restore the state after it."""
        self.shelf.keep_initial()
        before = self.checkpointer, dict(self.shelf.named)
        taken = self.shelf.take(None)
        self.checkpointer = None
        try:
            yield
        finally:
            self.checkpointer, self.shelf.named = before
            snapshots.restore(self._parts, taken)

    @contextmanager
    def weights_from(self, place: Place | None) -> Iterator[None]:
        """Inside the block, evaluate with the weights of a snapshot, a checkpoint or a file."""
        if (
            place is None
            and self.checkpointer
            and self.checkpointer.unloaded
            and not self.checkpointer.in_fit
        ):
            warnings.warn(
                f"No fit has resumed the run in {self.checkpointer.run.location} yet, so its "
                "newest checkpoint stands in for the untrained model. Choose with at='newest', "
                "'best' or 'initial'.",
                TreadleWarning,
                stacklevel=4,
            )
            place = "newest"
        if place is None:
            yield
            return
        if isinstance(place, str) and (place == INITIAL or place in self.shelf.named):
            state, weights, *_ = self.shelf.get(place)
            state = self._by_present_names(state)
        else:
            weights, state, _ = self._read(place)
        save_load.check_essential(self._parts, state, bare_urls(str(getattr(place, "path", place))))
        events, override = self._parts.events, WeightsOverride(self._parts.model, weights)
        trained = self._parts.modes.task.trained_in(state.get("task"))
        with ExitStack() as undo:
            undo.enter_context(swapped_data({t: saved.to(t, copy=True) for t, saved in trained}))
            for name, member in trainer_state.members(self._parts, "transforms").items():
                held = state.get("transforms", {}).get(name)
                if held and isinstance(member, Transform) and member.essential:
                    undo.callback(member.load_state_dict, host_copy(member.state_dict()))
                    member.load_state_dict(held)
            events.use([*events.callbacks, override])
            undo.callback(lambda: events.use(c for c in events.callbacks if c is not override))
            yield

    def _read(self, place: Place) -> save_load.Saved:
        saved = save_load.read(self._locate(place), first_shard(self._parts.model))
        return saved._replace(state=self._by_present_names(saved.state))

    def _by_present_names(self, state: dict[str, Any]) -> dict[str, Any]:
        if "transforms" not in state:
            return state
        members = trainer_state.members(self._parts, "transforms")
        return state | {"transforms": renamed(state["transforms"], members)}

    def _locate(self, place: Place) -> PathLike | Checkpoint:
        """Return the run's checkpoint of this name or step, or else the path that `place` is."""
        if isinstance(place, Integral):  # As from a column of the history.
            place = int(place)
        if not isinstance(place, str | int) or is_url(place):
            return downloaded(cast(PathLike | Checkpoint, place))
        names: list[str] = []
        if self.run is not None:
            folder, storage, group = self.run.path, self.run.storage, self._parts.group
            if self.checkpointer:
                self.checkpointer.flush()
            names = ["newest", "best", *retention.by_name(retention.read_all(folder, storage))]
            if isinstance(place, int) or place in names:
                find = partial(retention.find, folder, place, storage)
                if self._parts.strategy.whole_model:
                    return find()
                # It verifies every file, of which each rank needs only its shards.
                return group.broadcast(lambda: find().through(LOCAL)).through(storage)
        if isinstance(place, str):
            path = as_path(place)
            if path.exists() or path.suffix or len(path.parts) > 1:
                return path
        raise SettingError(
            f"{place!r} is no file, snapshot or checkpoint. The snapshots are "
            f"{[INITIAL, *self.shelf.named]}, and "
            + (f"the run's checkpoints {names}." if names else "this trainer has no run.")
        )


class WeightsOverride(Transform):
    """Supplies `source` as the evaluation weights. It runs last, to override any average."""

    order = sys.maxsize

    def __init__(self, model: nn.Module, source: Source) -> None:
        weights, _ = match_weights(model, source)
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        # Copies, since a model may write to its buffers even in eval mode.
        self._weights = {
            name: _own_copy(weights[name].to(tensor.device, tensor.dtype), weights[name])
            for name, tensor in own.items()
            if name in weights
        }

    def evaluation_weights(self) -> dict[str, Tensor]:
        return self._weights


def _own_copy(converted: Tensor, source: Tensor) -> Tensor:
    if converted is not source:
        return converted
    return source.clone() if (lazy := lazy_copy(source)) is None else lazy
