"""Read a checkpoint: a folder of weights, training state and a manifest with their checksums."""

import json
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.backend import LOCAL, Storage
from treadle.checkpoint.files import DamagedError, PathLike
from treadle.checkpoint.format.codec import decode
from treadle.checkpoint.format.layout import FROZEN, SHARDS, STATE_TENSORS, WEIGHTS
from treadle.checkpoint.format.shards import read_shards
from treadle.checkpoint.format.tensor_files import read_tensors
from treadle.distributed.dtensor import is_sharded, shard
from treadle.errors import RunError

MANIFEST = "checkpoint.json"
STATE = "state.json"
CONTENTS = (WEIGHTS, STATE, STATE_TENSORS)
OWN_FILES = (MANIFEST, *CONTENTS)


@dataclass(frozen=True)
class Checkpoint:
    """A stored checkpoint. Files are compared with their checksums whenever they are read.

    Attributes:
        path: Its folder.
        info: Small facts, such as `step`, `epoch` and `metrics`.
        fingerprints: The length and checksum of each file.
        frozen: The name under which its run stores its frozen weights, if it has any.
        storage: Where its files come from.
    """

    path: Path
    info: dict[str, Any]
    fingerprints: dict[str, dict[str, int]] = field(repr=False)
    frozen: str | None = field(default=None, repr=False)
    storage: Storage = field(default=LOCAL, repr=False, compare=False)

    def weights(self, like: Tensor | None = None) -> dict[str, Any]:
        """Return the evaluation weights, on the CPU and ready for `model.load_state_dict`.

        Args:
            like: A parameter of the model that they are for. If it is sharded, this rank reads
                only its own rows of what was saved in shards, and if it is on the meta device,
                none. The other weights are then memory-mapped.
        """
        weights = read_tensors(self.checked(WEIGHTS), mapped=like is not None)
        return weights | self._decode("other_weights", like, weights)

    def state(self, like: Tensor | None = None) -> Any:
        """Return the training state, with its tensors on the CPU. `like` is as in `weights`."""
        return self._decode("state", like)

    def verify(self) -> None:
        """Raise a `RunError` that names the first missing or damaged file, if there is one."""
        for name in self.fingerprints:
            self.checked(name)
        if self.frozen:
            self._frozen_weights().verify()

    def checked(self, name: str) -> Path:
        """Return the path of one of its files, once that has matched its checksum."""
        path, written = self.path / name, self.fingerprints[name]
        with files.reading(path):
            found = files.fingerprint(self.storage.fetch(path))
        if found["bytes"] != written["bytes"]:
            raise DamagedError(
                f"{path} is damaged: it has {found['bytes']:,} bytes of {written['bytes']:,}."
            )
        if found != written:
            raise DamagedError(f"{path} is damaged: its checksum does not match.")
        return path

    def through(self, storage: Storage) -> "Checkpoint":
        """Return it as read through another rank's storage. With `LOCAL`, it is fit to send."""
        return replace(self, path=storage.here(self.path), storage=storage)

    def _frozen_weights(self) -> "Checkpoint":
        try:
            return read_checkpoint(frozen_path(self.path.parents[1], self.frozen), self.storage)
        except DamagedError as error:
            raise DamagedError(
                f"{error} It holds the frozen weights of {self.path.name}, which a run stores "
                "once. Copy the whole run, or write a checkpoint of its own with trainer.save."
            ) from None

    def _decode(self, part: str, like: Tensor | None, weights: Any = None) -> Any:
        path, shards = self.checked(STATE), dict[str, Tensor]()

        @cache
        def tensors_in(home: str) -> dict[str, Tensor]:
            if home == FROZEN:
                return self._frozen_weights().weights(like)
            if home == WEIGHTS and weights is not None:
                return weights
            return read_tensors(self.checked(home), mapped=like is not None and home == WEIGHTS)

        def fetch(at: list[Any]) -> Tensor:
            if at[0] != SHARDS:
                return tensors_in(at[0])[at[1]]
            if at[1] not in shards:
                shards[at[1]] = _empty(vars(torch)[at[2]], at[3], like)
            return shards[at[1]]

        with files.reading(path):
            text = path.read_bytes()
        try:
            decoded = decode(json.loads(text)[part], fetch)
        except (ValueError, LookupError, TypeError) as error:
            raise RunError(f"{path} is not a state that treadle wrote: {error!r}.") from error
        if wanted := {key: t for key, t in shards.items() if t.numel() and not t.is_meta}:
            self._read_shards(wanted)
        return decoded

    def _read_shards(self, targets: dict[str, Tensor]) -> None:
        folder = self.path / SHARDS
        try:
            for name in self.fingerprints.keys() - CONTENTS:
                self.storage.fetch(self.path / name)
            read_shards(folder, targets, lambda name: self.checked(f"{SHARDS}/{name}"))
        except Exception as error:  # A damaged header, which is read unchecked, can fail anyhow.
            self.verify()
            raise RunError(f"The shards in {folder} cannot be read: {error!r}.") from error


def read_checkpoint(path: PathLike, storage: Storage = LOCAL) -> Checkpoint:
    """Open the checkpoint in the folder `path`. Only its manifest is read for now."""
    path = files.as_path(path).resolve()
    with files.reporting("read", path):
        if not path.exists() and aside(path, "replaced").is_dir():
            path = aside(path, "replaced")  # Its writer died between two renames.
        storage.fetch(path / MANIFEST)
        if not path.is_dir():
            problem = "is a file, not a checkpoint folder" if path.exists() else "does not exist"
            raise DamagedError(f"{path} {problem}.")
    manifest = files.read_document(path / MANIFEST, "checkpoint")
    info = decode(manifest["info"])
    return Checkpoint(path, info, manifest["files"], manifest.get(FROZEN), storage)


def frozen_path(run: Path, digest: str | None) -> Path:
    """Return the folder in which a run stores the frozen weights that have this digest."""
    return run / FROZEN / f"weights-{digest}"


def aside(path: Path, reason: str) -> Path:
    """Return the hidden name that a checkpoint has while it is being replaced or removed."""
    return path.with_name(f".{path.name}.{reason}")


def _empty(dtype: torch.dtype, shape: list[int], like: Tensor | None) -> Tensor:
    if is_sharded(like):
        return shard(torch.empty((), dtype=dtype, device="cpu").expand(shape), like).cpu()
    return torch.empty(shape, dtype=dtype, device="meta" if getattr(like, "is_meta", 0) else "cpu")
