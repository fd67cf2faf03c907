"""`Run`: where a run is stored, how often it is checkpointed, and which checkpoints are kept."""

import copy
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from itertools import count
from numbers import Integral
from typing import Any

from treadle.checkpoint.backend import LOCAL, Storage
from treadle.checkpoint.config import CONFIG, plain_config
from treadle.checkpoint.files import PathLike, as_path, create_folder, reporting
from treadle.checkpoint.storage.bucket import Bucket
from treadle.checkpoint.storage.mirror import Mirror
from treadle.checkpoint.storage.reader import StoredRun
from treadle.checkpoint.storage.remote import PRIVATE, bucket_of
from treadle.errors import SettingError
from treadle.intervals import Interval, parse_interval
from treadle.paths import is_url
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
        path: The folder, or an fsspec URL such as `"s3://bucket/run"`. Other files in it are left
            alone. For a URL, the attribute is the local cache from which the run is uploaded.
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
        storage_options: For a URL: the arguments of its fsspec file system, such as
            `endpoint_url` or credentials. They are never stored.

    `monitor` is independent of `EarlyStopping`'s. A `save_every` function is asked after each
    update and each row of the history. With `numbered`, jobs that start together get different
    numbers, and all ranks of one job the same; to resume such a run, name its folder.

    The config is copied when the `Run` is made, and a run that has none accepts one. Mappings,
    dataclasses, namespaces, named tuples, pydantic models and partials become dicts. Tuples, sets
    (sorted) and arrays of up to 1,000 elements become lists. Paths, enums, dates, dtypes, NaN and
    infinity become text, a device its type, and a class or function its name. Any other object,
    such as a lambda, is an error.

    Secrets become `<redacted>` in the config, the command line and a crash's error, so changing one
    does not refuse a resume. They are `storage_options`; values whose name ends in `password`,
    `secret`, `token`, `api_key`, `credentials` or the like, but not a tokenizer's `pad_token` or
    `eos_token`; a URL's user, password and signature; and well-known forms of token, such as
    Hugging Face's, GitHub's or a JWT.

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
        storage_options: Mapping[str, Any] | None = None,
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

        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__  # Its text may be a credential.
            raise SettingError(f"Run's storage_options must be a dict, not a {kind}.")

        bucket = Bucket(str(path), storage_options) if is_url(path) else bucket_of(path)
        if bucket:
            self._store_in(bucket)
        else:  # The script may change directory later.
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
        self.secrets: set[str] = set(bucket.secrets if bucket else ())  # Not for the record.
        self.config = None if config is None else plain_config(config, self.secrets)
        self.numbered = bool(numbered)
        self._stem = (bucket or self.path).name

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({self.location!r}, resume={self.resume})"

    @property
    def location(self) -> str:
        """The folder's path, or the URL without credentials."""
        return self.storage.locate(self.path)

    def inside(self, name: str) -> "Run":
        """Return a run with the same settings, in a folder inside this one's."""
        own = copy.copy(self)
        if bucket := bucket_of(self):
            own._store_in(bucket.inside(name))
        else:
            own.path = self.path / name
        return own

    def take_number(self, group: Group) -> "Run":
        """Move to the next free number, which rank 0 claims, and return a copy that stays there."""
        bucket, parent, prefix = bucket_of(self), self.path.parent, f"{self._stem}-"

        def is_claimed(name: str) -> bool:
            if bucket:
                return bucket.parent().create(f"{name}/{PRIVATE}/numbered")
            return create_folder(parent / name)

        def claim() -> str:
            with reporting("make a run folder in", parent):
                names = bucket.parent().names() if bucket else [p.name for p in LOCAL.list(parent)]
                ends = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
                first = max((int(end) for end in ends if end.isdecimal()), default=0) + 1
                return next(filter(is_claimed, (f"{prefix}{number}" for number in count(first))))

        name = group.broadcast(claim)
        if bucket:
            self._store_in(bucket.parent().inside(name))
            self.storage.refresh()
        else:
            self.path = parent / name
        return copy.copy(self)

    def _store_in(self, bucket: Bucket) -> None:
        self.storage = mirror = Mirror(bucket)
        self.path = mirror.root

    @staticmethod
    def open(path: PathLike) -> StoredRun:
        """Read a finished, crashed or running run, without the model's code and without a lock.

        Args:
            path: The run's folder or URL, or a `Run`, which can carry `storage_options`.

        Returns:
            A read-only view, with `settings`, `config`, `launches`, `history`, `checkpoints` and
            `checkpoint(which)`.

        `launches` has the `command`, the git `commit` and whether tracked files were `dirty`, for
        the start and each resume in which they differ. They are never compared. The repository is
        the script's, else the working directory's; without one, the last two are `None`.
        `checkpoint("best").weights()` returns a checkpoint's tensors.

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
