"""`Run`: where a run is stored, how often it is checkpointed, and which checkpoints are kept."""

import copy
from collections.abc import Callable, Iterable
from datetime import timedelta
from itertools import count
from numbers import Integral
from pathlib import Path

from treadle.checkpoint.backend import LOCAL, Storage
from treadle.checkpoint.config import CONFIG, plain_config
from treadle.checkpoint.files import PathLike, as_path, reporting
from treadle.checkpoint.storage.reader import StoredRun
from treadle.errors import SettingError
from treadle.intervals import Interval, parse_interval
from treadle.process_group import Group
from treadle.protocols import Direction, State

SAVE_EVERY = (
    "a positive number of updates, a timedelta, a function of the state, or text such as "
    '"500 steps", "2 epochs", "30s", "10 min" or "1h"'
)
ALLOWABLE = (
    "model", "frozen", "data", "batch_size", "shuffle", "loss", "optimizer", "lr", "schedule",
    "metrics", "train_metrics", "accumulate", "clip", "transforms", "precision", "compile", "seed",
    "epochs", "steps", "valid_every", "model_kwargs", "attributes", "machine", "stop", CONFIG,
)  # fmt: skip


class Run:
    """Keep a run in a folder: its settings, history and checkpoints.

    Args:
        path: The folder. Other files in it are left alone.
        resume: Whether to resume the run in the folder, if there is one. Otherwise a folder that
            holds a run is an error.
        config: Your own settings, as a mapping, a dataclass or a namespace. They are recorded,
            sent to the loggers, and compared on a resume. The attribute is a copy in JSON's types,
            without passwords and tokens.
        numbered: Whether each trainer gets a new folder: `path-1`, `path-2` and so on. The
            attribute `path` is then the latest trainer's.
        save_every: A number of updates; `"500 steps"`, `"2 epochs"`, `"30s"`, `"10 min"` or `"1h"`;
            a `timedelta`; or a function of the trainer's state. `None` leaves it to treadle. The
            attribute is an `Interval`, the function or `None`.
        keep: How many of the newest checkpoints to keep. Two always are, so that a damaged one has
            a fallback.
        best: How many of the best checkpoints to keep as well.
        monitor: The metric that ranks them; by default `"valid_loss"`.
        mode: `"min"` or `"max"`, where the metric's name does not tell.
        allow: What may differ from the stored run on a resume, by the names in its error
            message. `"stop"` continues a fit that stopped early. `"config.name"` is one key of the
            config, and `"config"` all of them.

    >>> Run("runs/digits", resume=True, save_every="2 epochs").save_every
    Interval(amount=2, unit='epochs')
    """

    storage: Storage = LOCAL

    def __init__(
        self,
        path: PathLike,
        resume: bool = False,
        *,
        config: object = None,
        numbered: bool = False,
        save_every: int | str | timedelta | Interval | Callable[[State], bool] | None = None,
        keep: int = 2,
        best: int = 1,
        monitor: str | None = None,
        mode: Direction | None = None,
        allow: str | Iterable[str] = (),
    ) -> None:
        _require(path != "", "path", "a folder", path)
        _require(resume in (True, False), "resume", "True or False", resume)
        _require(_is_count(keep) and keep > 0, "keep", "a whole number from 1 up", keep)
        _require(_is_count(best), "best", "a whole number from 0 up", best)
        _require(isinstance(monitor, str | None), "monitor", "a metric's name", monitor)
        _require(mode in (None, "min", "max"), "mode", '"min" or "max"', mode)
        _require(isinstance(allow, Iterable), "allow", "a list of names", allow)
        names = (allow,) if isinstance(allow, str) else tuple(allow)
        _require(all(isinstance(name, str) for name in names), "allow", "a list of names", allow)
        fixed = {name for name in names if not name.startswith(f"{CONFIG}.")}
        _require(fixed <= set(ALLOWABLE), "allow", f"among {list(ALLOWABLE)}", allow)
        _require(numbered in (True, False), "numbered", "True or False", numbered)
        if numbered and resume:
            raise SettingError(
                "A numbered run is always new, so it cannot resume. Name the one to resume, as in "
                "Run('runs/name-2', resume=True)."
            )

        # The script may change directory later.
        self.path = as_path(path, "Run's path", "a folder").absolute()
        self.resume = bool(resume)
        self.save_every: Interval | Callable[[State], bool] | None = (
            save_every
            if save_every is None or callable(save_every)
            else parse_interval(save_every, "save_every", SAVE_EVERY)
        )
        self.keep = max(int(keep), 2)
        self.best = int(best)
        self.monitor = monitor
        self.mode = mode
        self.allow = frozenset(names)
        self.secrets: set[str] = set()  # To be left out of the recorded command line too.
        self.config = None if config is None else plain_config(config, self.secrets)
        self.numbered = bool(numbered)
        self._stem = self.path.name

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, resume={self.resume})"

    def take_number(self, group: Group) -> "Run":
        """Move to the next free number, which rank 0 claims, and return a copy that stays there."""

        def claim() -> Path:
            parent, prefix = self.path.parent, f"{self._stem}-"
            with reporting("make a run folder in", parent):
                names = [each.name for each in self.storage.list(parent)]
                ends = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
                first = max((int(end) for end in ends if end.isdecimal()), default=0) + 1
                paths = (parent / f"{prefix}{number}" for number in count(first))
                return next(filter(self.storage.claim, paths))

        taken = copy.copy(self)
        self.path = taken.path = self.path.with_name(group.broadcast(claim).name)
        return taken

    @staticmethod
    def open(path: PathLike) -> StoredRun:
        """Read a finished, crashed or running run, without the model's code and without a lock.

        Args:
            path: The run's folder.

        Returns:
            A read-only view, with `settings`, `config`, `launches`, `history`, `checkpoints` and
            `checkpoint(which)`.

        >>> import tempfile, torch, treadle as td
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     trainer = td.Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), run=folder)
        ...     _ = trainer.fit((torch.ones(8, 1), torch.ones(8)), steps=3, progress=False)
        ...     Run.open(folder).checkpoint().info["step"]
        3
        """
        return StoredRun(path)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _require(holds: bool, argument: str, wanted: str, value: object) -> None:
    if not holds:
        raise SettingError(f"Run's {argument} must be {wanted}, not {value!r}.")
