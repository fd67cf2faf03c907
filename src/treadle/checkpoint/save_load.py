"""`Trainer.save` and `Trainer.load`, for treadle's files and those of other training loops."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle.checkpoint import files
from treadle.checkpoint.backend import Storage
from treadle.checkpoint.files import PathLike
from treadle.checkpoint.format.checkpoint import Checkpoint
from treadle.checkpoint.format.codec import decode, encode
from treadle.checkpoint.format.layout import writers
from treadle.checkpoint.format.tensor_files import fits_safetensors, whole_tensors, write_tensors
from treadle.checkpoint.format.writer import on_every_rank, write_checkpoint
from treadle.checkpoint.resume.description import IMPLEMENTATION
from treadle.checkpoint.state import ranks, trainer_state
from treadle.checkpoint.state.attributes import Attributes
from treadle.checkpoint.state.copying import (
    StateDict,
    at_rest,
    evaluation_state,
    is_lazy,
    restore_point,
    to_restore,
)
from treadle.checkpoint.storage.reader import RUN_FILE, history_at
from treadle.checkpoint.storage.retention import CHECKPOINTS
from treadle.checkpoint.storage.transfers import uploading
from treadle.checkpoint.weight_files import (
    TORCH_SUFFIXES,
    is_foreign,
    open_checkpoint,
    read_foreign,
)
from treadle.checkpoint.weights import LoadReport, match_weights
from treadle.copies import host_copy
from treadle.distributed.dtensor import gathered
from treadle.engine.fit import FitState
from treadle.engine.parts import Parts
from treadle.engine.status import Status
from treadle.errors import RunError, SettingError
from treadle.history import History
from treadle.internals.switching import load_state, replacing_weights
from treadle.optim.learning_rates import adopt_lrs
from treadle.optim.optimizers import clear_state
from treadle.paths import bare_urls, is_url
from treadle.process_group import Group


class Saved(NamedTuple):
    """What a file holds. `state` has whichever parts were there."""

    weights: StateDict
    state: StateDict
    origin: Path


def save(parts: Parts, fit: FitState | None, path: PathLike, optimizer: bool) -> Path | str:
    """Write a checkpoint folder or, if the name ends as one does, a single file."""
    target = str(path) if is_url(path) else files.as_path(path)
    suffix = Path(bare_urls(target) if isinstance(target, str) else target).suffix.lower()
    if suffix in (".onnx", ".pt2"):
        raise SettingError(
            f"save writes no {suffix} file. Call trainer.export(example, path) for that."
        )
    state = at_rest(trainer_state.collect(parts, fit, None))
    if not optimizer:
        del state["optimizer"]
    bare = suffix == ".safetensors"
    weights, state = ranks.gather(parts, evaluation_state(parts), {} if bare else state)
    group = writers(weights, parts.group)
    if isinstance(target, Path):
        target = parts.group.all_gather(target)[0]

    def write() -> None:
        with uploading(target, group) as (local, storage):
            _write(local, storage, weights, state, parts.status, group)

    if group is parts.group:
        write()
    else:
        parts.group.broadcast(write)
    return target


def _write(
    path: Path, storage: Storage, weights: StateDict, state: StateDict, status: Status, group: Group
) -> None:
    if path.suffix.lower() == ".safetensors":
        if odd := [key for key, value in weights.items() if not fits_safetensors(value)]:
            raise RunError(f"safetensors cannot hold {odd[0]}. Save under a name with no suffix.")
        on_every_rank(group, partial(_write_weights, path, weights, group.rank))
    elif path.suffix.lower() in TORCH_SUFFIXES:
        if group.world_size > 1:
            weights, state = gathered((weights, state), keep=not group.rank)
        group.broadcast(partial(_write_torch_file, path, weights, state, status.epoch))
    else:
        info = {"step": status.step, "epoch": status.epoch, "metrics": dict(status.metrics)}
        write_checkpoint(path, weights, state, info, group, storage)


def _write_weights(path: Path, weights: StateDict, rank: int) -> None:
    with whole_tensors(weights) as values:
        if not rank:
            with files.replacing(path) as draft:
                write_tensors(draft, weights, values)


def _write_torch_file(path: Path, weights: StateDict, state: StateDict, epoch: int) -> None:
    tensors: list[Tensor] = []

    def store(tensor: Tensor, place: object) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    own = {"version": files.FORMAT_VERSION, "state": encode(state, store), "tensors": tensors}
    with files.replacing(path) as draft, draft.open("wb") as file:
        torch.save({"model": weights, "epoch": epoch, "treadle": own}, file)


def read(source: PathLike | Checkpoint, like: Tensor | None) -> Saved:
    """Read a file, a checkpoint, or a run's newest one. `like` is as in `Checkpoint.weights`."""
    if not isinstance(source, Checkpoint):
        path = files.as_path(source, "What is loaded", "a path or a checkpoint")
        if is_foreign(path):
            return _read_file(path)
    checkpoint = open_checkpoint(source)
    state, folder = at_rest(checkpoint.state(like)), checkpoint.path.parent
    if "history" in checkpoint.info:  # That is in its run, from which it may have been copied.
        in_run = folder.name == CHECKPOINTS and (folder.parent / RUN_FILE).exists()
        history = history_at(folder.parent, checkpoint) if in_run else History()
        state["history"] = history.state_dict()
    return Saved(checkpoint.weights(like), state, checkpoint.path)


def load(
    parts: Parts, saved: Saved, unused: StateDict, optimizer: bool, strict: bool
) -> LoadReport:
    """Load all of `saved`, or nothing. `unused` has each transform's state before it ran."""
    state = dict(saved.state)
    ranks.select_own(parts, state)
    check_essential(parts, state, str(saved.origin))
    own = trainer_state.collect(parts, None, None)
    if is_lazy(parts.model):
        del own["model"]
    before = restore_point(parts.model, own)
    try:
        if "attributes" in state:
            Attributes(parts).reshape(state["attributes"])
        whole = "model" in state and _can_derive_weights(parts, state, optimizer)
        source, origin = state["model"] if whole else saved.weights, str(saved.origin)
        weights, report = match_weights(parts.model, source, strict=strict, origin=origin)
        if report.missing or report.unexpected or report.mismatched:  # It is another model's.
            trainer_state.restore(parts, None, to_restore(parts.model, before))
            weights, report = match_weights(parts.model, source, strict=False, origin=origin)
            state, whole = {}, False
        if not optimizer:
            state.pop("optimizer", None)
        _restore(parts, state, unused, saved.origin)
        # The saved modes say what form a whole state's weights are in. Others are of train mode.
        with nullcontext() if whole else replacing_weights(parts.model):
            load_state(parts.model, parts.model.state_dict() | weights)
        parts.status.initialised |= "task" not in state  # Bare weights are trained ones.
        if "optimizer" not in state:
            clear_state(parts.optimizer)
        elif "outside" not in saved.state["optimizer"]:  # It is not treadle's.
            adopt_lrs(parts.optimizer, None)
    except BaseException as error:
        trainer_state.restore(parts, None, to_restore(parts.model, before))
        if isinstance(error, RunError) or not isinstance(error, Exception):
            raise
        raise RunError(
            f"The state in {saved.origin} does not fit this trainer, which is unchanged: "
            f"{error!r}. td.load_weights loads the weights alone."
        ) from error
    if "modes" in state:
        parts.modes.eval()
    return report


def _can_derive_weights(parts: Parts, state: StateDict, optimizer: bool) -> bool:
    """Return whether the trainer can compute the evaluation weights from the training ones."""
    stateful = {name for name, held in state.get("transforms", {}).items() if held}
    needs_optimizer = state.get("modes", {}).get("optimizer_trains")
    has_transforms = stateful <= trainer_state.members(parts, "transforms").keys()
    return has_transforms and ((optimizer and "optimizer" in state) or not needs_optimizer)


def _restore(parts: Parts, state: StateDict, unused: StateDict, origin: Path) -> None:
    """Load all of `state` but the model's weights."""
    state.pop("model", None)
    # An average of the weights that are being replaced would hide the new ones.
    state["transforms"] = host_copy(unused["transforms"]) | state.get("transforms", {})
    if "unlisted" in state:  # The model's author chose not to have its other buffers loaded.
        state["unlisted"] = {"generators": state["unlisted"]["generators"]}
    if "status" in state:
        state["status"] = parts.status.state_dict() | state["status"]
    if "optimizer" in state:
        padded = trainer_state.aligned(parts, state["optimizer"])
        state["optimizer"] = _checked_optimizer_state(parts.optimizer, padded, origin)
    trainer_state.restore(parts, None, state)


def check_essential(parts: Parts, state: StateDict, origin: str) -> None:
    """Refuse weights that are wrong without a transform that this trainer lacks."""
    present = trainer_state.members(parts, "transforms")
    for name, held in state.get("transforms", {}).items():
        if held.get("essential") and name not in present:
            raise RunError(
                f"The model in {origin} was trained behind {name}, and gives wrong results "
                f"without it. Pass callbacks=[td.{name.split('#')[0]}(...)], or take the bare "
                "weights with td.load_weights."
            )


def _read_file(path: Path) -> Saved:
    file = read_foreign(path)
    if (own := file.treadle) is not None:
        try:
            if own["version"] > files.FORMAT_VERSION:
                raise RunError(f"{path} is in format {own['version']}. Upgrade treadle.")
            return Saved(file.weights, decode(own["state"], own["tensors"].__getitem__), path)
        except (ValueError, LookupError, TypeError) as error:
            raise RunError(f"{path} is not a state that treadle wrote: {error!r}.") from error
    state: StateDict = {}
    if file.optimizer is not None:
        state["optimizer"] = file.optimizer
    if file.epoch is not None:
        state["status"] = {"epoch": file.epoch, "passes": file.epoch}
    return Saved(file.weights, state, path)


def _checked_optimizer_state(
    optimizer: torch.optim.Optimizer, saved: StateDict, origin: Path
) -> StateDict:
    """Check that an optimizer's state is for this one, which torch leaves to the next update."""
    groups, own_groups = saved["param_groups"], optimizer.param_groups
    sizes, own_sizes = ([len(group["params"]) for group in each] for each in (groups, own_groups))
    name = type(optimizer).__name__

    def refuse(problem: str) -> RunError:
        return RunError(
            f"The optimizer state in {origin} is not for this {name}: {problem}. The trainer is "
            "unchanged. Build it with the same optimizer, or pass optimizer=False."
        )

    if saved.get("class", name) != name:
        raise refuse(f"it is of {saved['class']}")
    if sizes != own_sizes:
        raise refuse(f"its groups have {sizes} tensors, not {own_sizes}")
    merged = []
    for group, own in zip(groups, own_groups, strict=True):
        options = [key for key in optimizer.defaults if key in own]
        numbers = {key for key in options if type(own[key]) in (int, float, tuple)}
        if lacking := sorted(numbers - group.keys()):
            raise refuse(f"it lacks {', '.join(lacking)}")
        for index, parameter in zip(group["params"], own["params"], strict=True):
            for key, value in saved["state"].get(index, {}).items():
                if _cannot_belong(value, parameter):
                    raise refuse(f"{key} is {list(value.shape)}, not {list(parameter.shape)}")
        flags = {key: own[key] for key in IMPLEMENTATION[2:] if key in own}
        merged.append({key: own[key] for key in options} | group | flags)
    return saved | {"param_groups": merged}


def _cannot_belong(value: Any, parameter: Tensor) -> bool:
    """Return whether a moment is of another parameter. Factored ones have sizes of one."""
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(parameter):
        return False
    pairs = zip(value.shape, parameter.shape, strict=False)
    return value.ndim == parameter.ndim and any(size not in (1, own) for size, own in pairs)
