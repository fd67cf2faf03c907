"""The verbs that keep a trainer's state and bring it back."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from torch import nn

from treadle.checkpoint import save_load
from treadle.checkpoint.resume.description import describe_fit
from treadle.checkpoint.resume.from_run import stored_arguments
from treadle.checkpoint.storage.files import PathLike
from treadle.checkpoint.storage.reader import StoredRun
from treadle.checkpoint.store import Place
from treadle.checkpoint.weights import LoadReport
from treadle.errors import SettingError
from treadle.loggers.logger import Logger
from treadle.protocols import Transform
from treadle.tasks.any_loss import LossFunction
from treadle.trainer.core import Core, exclusive


class Storing(Core):
    """Snapshots, checkpoints and files."""

    @classmethod
    def from_run(
        cls,
        run: PathLike,
        model: nn.Module,
        loss: LossFunction | None = None,
        *,
        at: str | int = "newest",
        **arguments: Any,
    ) -> Self:
        """Rebuild a trainer from a run's checkpoint, with its history. The run is only read.

        Settings that are torch's or treadle's own come from the run. Pass any others, such as a
        loss of your own or callbacks. The run's checkpoints can be used by name in `at` and `load`.
        """
        stored = StoredRun(run)
        checkpoint = stored.checkpoint(at)
        trainer = cls(model, **stored_arguments(stored, checkpoint, arguments | {"loss": loss}))
        trainer._store.folder = trainer._store.folder or stored.path
        trainer.load(checkpoint)
        return trainer

    @property
    def run_folder(self) -> Path | None:
        """The folder that the run is written to, if there is one."""
        return self._store.checkpointer.run.path if self._store.checkpointer else None

    @property
    def resumed(self) -> bool:
        """Whether the run folder held a run when this trainer was made."""
        return self._store.checkpointer is not None and self._store.checkpointer.seed is not None

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the fit in progress, in JSON's types. They say nothing of the data."""
        found = describe_fit(self._running("settings"))
        del found["data"]
        return found | {"model": type(self.model).__name__, "frozen": len(found["frozen"])}

    @property
    def snapshots(self) -> list[str]:
        """The names of the snapshots, oldest first."""
        return list(self._store.shelf.named)

    @exclusive
    def snapshot(self, name: str | None = None) -> str:
        """Copy the whole state into memory, and give the copy's name: by default `"step-N"`.

        >>> import torch, treadle as td
        >>> trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss())
        >>> data = torch.ones(8, 1), torch.ones(8)
        >>> _ = trainer.fit(data, steps=2, progress=False), trainer.snapshot("early")
        >>> _ = trainer.fit(data, steps=3, progress=False), trainer.reset("early")
        >>> trainer.state.step
        2
        """
        name = f"step-{self.state.step}" if name is None else name
        self._follow_model()
        self._store.shelf.add(name, self._loop)
        return name

    def drop_snapshot(self, name: str) -> None:
        """Free a snapshot's memory."""
        self._store.shelf.get(name)
        self._store.shelf.named.pop(name, None)

    @exclusive
    def reset(self, to: str = "initial", *, keep_snapshots: bool = True) -> None:
        """Go back to a snapshot, or to before the first fit: callbacks and history too."""
        self._settle("reset")
        self._follow_model()
        self._store.reset(to, keep_snapshots)

    @contextmanager
    def trial(self, *, callbacks: bool = True) -> Iterator[None]:
        """Undo, on leaving, all training done inside. Nothing of it reaches the run folder.

        With `callbacks=False` the trainer's callbacks sit it out, while its transforms stay.
        Its loggers always sit it out.
        """
        self._settle("trial")
        self._parts.follow_model()
        own, explanation, predictions = self._callbacks, self._explanation, self._predictions
        with self._store.trial():
            heard = [item for item in own if not isinstance(item, Logger)]
            self._callbacks = [item for item in heard if callbacks or isinstance(item, Transform)]
            self._use_callbacks()
            try:
                yield
            finally:
                self._settle("Leaving a trial")
                self._callbacks, self._explanation = own, explanation
                self._predictions = predictions
                self._use_callbacks()

    @exclusive
    def checkpoint(self, name: str) -> None:
        """Add a checkpoint to the run, which stays until its name is given to another."""
        if self._store.checkpointer is None:
            raise SettingError("checkpoint needs a run folder. Pass run=..., or call save(path).")
        self._store.checkpointer.save(self._parts, name)
        if self._loop is not None:
            self._loop.request_visit()

    @exclusive
    def save(self, path: PathLike, *, optimizer: bool = True) -> Path:
        """Write the whole state as a checkpoint folder, or as one file if `path` ends in `.pt`.

        A path that ends in `.safetensors` gets the weights alone.
        """
        self._follow_model()
        return save_load.save(self._parts, self._loop, path, optimizer)

    @exclusive
    def load(self, path: Place, *, optimizer: bool = True, strict: bool = True) -> LoadReport:
        """Load what `save` wrote, a checkpoint, a run or a weights file: all of it, or nothing.

        Another loop's `.pt` file gives its optimizer state and epoch too. Where no optimizer state
        is loaded, the present one is cleared. With `strict=False`, a file from a model that differs
        gives the weights that match, and nothing else.
        """
        self._settle("load")
        self._follow_model()
        return self._store.load(path, optimizer, strict)

    def _follow_model(self) -> None:
        """Between fits, have the optimizer hold the layers that the model has now, if it can."""
        if self._loop is None and not self._parts.layout.sharded:
            with suppress(SettingError):  # The next fit says so.
                self._parts.follow_model()
