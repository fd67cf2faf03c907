"""Read weights from files and folders, treadle's or not, without running code from them."""

import json
import pickle
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle.checkpoint.files import PathLike, as_path
from treadle.checkpoint.format.checkpoint import MANIFEST, STATE, Checkpoint, read_checkpoint
from treadle.checkpoint.format.tensor_files import read_tensors
from treadle.checkpoint.hugging_face import ADAPTER_FILES, MODEL_FILES, PretrainedWeights
from treadle.checkpoint.storage.reader import RUN_FILE, StoredRun
from treadle.checkpoint.storage.retention import checkpoint_paths
from treadle.errors import RunError

WEIGHTS_KEYS = ("model", "state_dict", "model_state_dict")
OPTIMIZER_KEYS = ("optimizer", "optimizer_state_dict", "optimizer_states", "optim", "opt")
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".tar")
HUGGING_FACE_FILES = (*MODEL_FILES, *ADAPTER_FILES)

Source = PathLike | Checkpoint | Mapping[str, Any]


@dataclass(frozen=True)
class ForeignFile:
    """What a file from another training loop holds.

    Attributes:
        weights: The model's state, under the keys that the file has.
        optimizer: An optimizer's `state_dict`, if there is exactly one.
        epoch: The number stored as `epoch`, if any.
        treadle: The encoded state, if `Trainer.save` wrote the file.
    """

    weights: dict[str, Any]
    optimizer: dict[str, Any] | None = None
    epoch: int | None = None
    treadle: dict[str, Any] | None = None


def open_checkpoint(source: PathLike | Checkpoint) -> Checkpoint:
    """Open a checkpoint's folder, or the newest checkpoint in a run's."""
    if isinstance(source, Checkpoint):
        return source
    path = as_path(source)
    is_run = (path / RUN_FILE).exists() or checkpoint_paths(path)
    return StoredRun(path).checkpoint() if is_run else read_checkpoint(path)


def is_foreign(path: Path) -> bool:
    """Return whether `path` is a single file, or a folder as `save_pretrained` writes."""
    is_own = any((path / name).exists() for name in (RUN_FILE, MANIFEST, STATE))
    return path.is_file() or (not is_own and _entry_file(path) is not None)


def read_foreign(path: PathLike) -> ForeignFile:
    """Read a safetensors file (memory-mapped), one from `torch.save`, or a Hugging Face folder."""
    path = as_path(path)
    if entry := path if path.name in ADAPTER_FILES else _entry_file(path):
        return ForeignFile(PretrainedWeights(_read_file(entry).weights, entry))
    return _read_file(path)


def _read_file(path: Path) -> ForeignFile:
    if path.name.endswith(".index.json"):
        return ForeignFile(_read_indexed(path))
    if not path.is_file():
        raise RunError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.suffix.lower() == ".safetensors":
        return ForeignFile(read_tensors(path, mapped=True))
    if path.suffix.lower() not in TORCH_SUFFIXES:
        raise RunError(
            f"{path} is not a weights file: its name should end in .safetensors, "
            f"{', '.join(TORCH_SUFFIXES)}."
        )
    _check_archive(path)
    try:
        with torch.serialization.safe_globals(_numpy_numbers()):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise RunError(
            f"{path} is damaged, or holds Python objects that could run code when loaded. "
            "If you trust it, load it yourself and pass its state dict."
        ) from error
    except Exception as error:  # A damaged pickle can fail in any way.
        raise RunError(f"{path} is damaged, or is not from torch.save: {error!r}.") from error
    return _unpack(content, str(path))


def _entry_file(folder: Path) -> Path | None:
    paths = (folder / f"{name}{end}" for name in HUGGING_FACE_FILES for end in ("", ".index.json"))
    return next(filter(Path.is_file, paths), None)


def _read_indexed(index: Path) -> dict[str, Any]:
    """Read the weights that a Hugging Face index spreads over the files beside it."""
    try:
        homes: dict[str, str] = dict(json.loads(index.read_bytes())["weight_map"])
        paths = {name: index.with_name(name) for name in homes.values()}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RunError(f"{index} is not an index of the files beside it: {error!r}.") from error
    if nested := [name for name in paths if name.endswith(".json") or paths[name].is_dir()]:
        raise RunError(f"{index} names {nested[0]}, which is not a weights file.")
    contents = {name: read_foreign(path).weights for name, path in paths.items()}
    for key, name in homes.items():
        if key not in contents[name]:
            raise RunError(f"{paths[name]} lacks {key}, which {index.name} says that it holds.")
    return {key: contents[name][key] for key, name in homes.items()}


def _check_archive(path: Path) -> None:
    """Compare a `torch.save` file with its checksums, which torch writes but never reads."""
    damaged = None
    # Whatever else is wrong is for torch to say: it also reads files that `zipfile` cannot.
    with suppress(Exception), zipfile.ZipFile(path) as archive:
        if any(entry.CRC for entry in archive.infolist()):  # They can be turned off.
            damaged = archive.testzip()
    if damaged is not None:
        raise RunError(f"{path} is damaged: the checksum of {damaged!r} in it does not match.")


def _numpy_numbers() -> list[Any]:
    """List what rebuilds NumPy numbers: loops often store a score such as `np.mean(losses)`."""
    rebuild: Any = np.float64().__reduce__()[0]
    dtypes = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    return [rebuild, (rebuild, "numpy.core.multiarray.scalar"), np.dtype, *dtypes]


def read_weights(source: Source, like: Tensor | None = None) -> tuple[dict[str, Any], str]:
    """Return the weights in `source`, and its name. `like` is as in `Checkpoint.weights`."""
    if isinstance(source, PretrainedWeights):
        return source, str(source.path)
    if isinstance(source, Mapping):
        return _unpack(source, "the mapping").weights, "the mapping"
    if not isinstance(source, Checkpoint):
        path = as_path(source, "source", "a path, a checkpoint or a state dict")
        if is_foreign(path):
            return read_foreign(path).weights, str(path)
        source = open_checkpoint(path)
    return source.weights(like), str(source.path)


def _unpack(content: Any, origin: str) -> ForeignFile:
    if not isinstance(content, Mapping):
        raise RunError(f"{origin} holds a {type(content).__name__}, not a state dict.")
    nested = [content[key] for key in WEIGHTS_KEYS if _has_tensors(content.get(key))]
    if not nested and not _has_tensors(content):
        raise RunError(
            f"Found no weights in {origin}, at the top or under {', '.join(WEIGHTS_KEYS)}. "
            f"Its keys are {list(content)[:10]}."
        )
    weights = {str(key): value for key, value in (nested[0] if nested else content).items()}
    if not nested:
        return ForeignFile(weights)
    optimizer = None
    for key in OPTIMIZER_KEYS:
        match content.get(key):
            case ({"param_groups": _} as found) | [{"param_groups": _} as found]:
                optimizer = found
    epoch = content.get("epoch")
    epoch = int(epoch) if isinstance(epoch, int | np.integer) else None
    return ForeignFile(weights, optimizer, epoch, content.get("treadle"))


def _has_tensors(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(item, Tensor) for item in value.values())
