"""Interpret a prediction and its target as multiclass or multilabel, and find the class axis.

One batch can fit several formats: rows with a single 1 may be one-hot or multilabel, and
`(N, 5, 5)` may have its classes on either axis. So each chunk yields every format that it fits,
and the set uses the first that fits all chunks. Only the loss or the user can choose between axes.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treadle.errors import DataError, SettingError
from treadle.metrics.accumulator import Chunk, OutputSpec, require_tensors
from treadle.metrics.chunks import same_squeezed_shape, upcast_half

_SUM_TOLERANCE = 0.02  # Wide enough for probabilities that were rounded to bfloat16.
_AXES = {1: "axis 1", -1: "last axis"}


@dataclass(frozen=True)
class Multiclass:
    """M cases with one class each, `truth`. `scores` is `(M, C)`, or `(M,)` predicted classes."""

    scores: Tensor
    truth: Tensor

    @property
    def predicted(self) -> Tensor:
        return self.scores if self.scores.ndim == 1 else self.scores.argmax(1)

    @property
    def classes(self) -> int:
        if self.scores.ndim == 2:
            return self.scores.shape[1]
        return 1 + int(torch.cat([self.scores, self.truth, self.truth.new_ones(1)]).max())


@dataclass(frozen=True)
class Multilabel:
    """M cases with L binary labels; L is 1 if binary. `truth` is 1, 0, or -1 where ignored."""

    scores: Tensor
    truth: Tensor
    spec: OutputSpec

    @property
    def predicted(self) -> Tensor:
        return self.scores > (0 if self.spec.require_scores() == "logits" else 0.5)


ClassInputs = Multiclass | Multilabel


def possible_formats(
    prediction: Tensor, target: Tensor, spec: OutputSpec
) -> dict[str, ClassInputs]:
    """Return a chunk in every format that it fits, by name, the preferred one first."""
    require_tensors(prediction, target)
    target = upcast_half(target) if target.is_floating_point() else target.long()
    if prediction.ndim == 1 and target.numel() == 1:
        prediction = prediction[None]  # The model squeezed a batch of one sample.
    target = torch.atleast_1d(target)
    element_wise = same_squeezed_shape(prediction, target)
    if element_wise and not prediction.is_floating_point():
        return {"classes": _multiclass(prediction.flatten().long(), target.flatten(), spec)}

    formats: dict[str, ClassInputs] = {}
    axes = list(_AXES)[: max(0, prediction.ndim - 1)]
    truths = {a: t for a in axes if (t := _classes_along(a, prediction.shape, target)) is not None}
    for axis, truth in truths.items():
        if len(truths) == 1 or spec.class_axis in (None, axis):
            scores = prediction.movedim(axis, -1).flatten(0, -2)
            formats[_AXES[axis]] = _multiclass(scores, truth.flatten(), spec)
    if element_wise:
        formats |= _multilabel(prediction, target, spec)
    if not formats:
        raise DataError(
            f"A classification metric cannot compare a prediction of shape "
            f"{tuple(prediction.shape)} with a target of shape {tuple(target.shape)}. Give scores "
            "(N, C, ...) or (N, ..., C) with classes (N, ...), or a target of the scores' shape."
        )
    return formats


def common_formats(earlier: Iterable[str], latest: Collection[str]) -> list[str]:
    """Return the names of the formats that fit both the earlier chunks and the latest."""
    if names := [name for name in earlier if name in latest]:
        return names
    raise DataError(
        f"The batches disagree on how classes are laid out: earlier ones fit {list(earlier)}, "
        f"and a later one {list(latest)}. Give every batch's prediction and target one form."
    )


def choose_format(names: Collection[str]) -> str:
    """Return the format to use, of those that fit the whole set. Raise if it is ambiguous."""
    if all(name in names for name in _AXES.values()):
        raise SettingError(
            "Both axis 1 and the last axis of the predictions could hold the classes, and the loss "
            "does not tell which. Pass task=td.Supervised(loss, class_axis=1) or class_axis=-1, or "
            "give your own task an attribute `class_axis`."
        )
    return next(iter(names))


def format_whole_set(chunks: Sequence[Chunk], spec: OutputSpec) -> ClassInputs:
    """Concatenate all chunks in the format that fits all of them."""
    options = [possible_formats(prediction, target, spec) for prediction, target in chunks]
    names = list(options[0])
    for option in options:
        names = common_formats(names, option)
    parts = [option[choose_format(names)] for option in options]
    if isinstance(parts[0], Multilabel) and len({part.truth.shape[1] for part in parts}) > 1:
        # A varying number of columns means sequence positions, not labels.
        parts = [
            replace(part, scores=part.scores.reshape(-1, 1), truth=part.truth.reshape(-1, 1))
            for part in parts
        ]
    scores = torch.cat([part.scores for part in parts])
    return replace(parts[0], scores=scores, truth=torch.cat([part.truth for part in parts]))


def probabilities(inputs: ClassInputs, spec: OutputSpec) -> Tensor:
    """Return a whole set's scores as float64 probabilities."""
    scores, exclusive = inputs.scores.double(), isinstance(inputs, Multiclass)
    if scores.ndim == 1:
        raise DataError(
            f"This metric needs scores, but the prediction holds classes ({inputs.scores.dtype}). "
            "Return the logits or probabilities."
        )
    return as_probabilities(scores, spec, exclusive)


def as_probabilities(scores: Tensor, spec: OutputSpec, exclusive: bool) -> Tensor:
    """Convert scores to probabilities: over axis 1 if `exclusive`, else element-wise."""
    if exclusive and spec.scores != "logits" and _sums_to_one(scores, 1):
        return scores / scores.sum(1, keepdim=True)
    if spec.require_scores() == "logits":
        return scores.softmax(1) if exclusive else scores.sigmoid()
    return scores.clamp(0, 1)


def _sums_to_one(values: Tensor, axis: int) -> bool:
    return bool((values >= 0).all() and ((values.sum(axis) - 1).abs() <= _SUM_TOLERANCE).all())


def _classes_along(axis: int, shape: torch.Size, target: Tensor) -> Tensor | None:
    """Return the target as class indices if `axis` can be the class axis, else `None`."""
    rest = list(shape)
    if rest.pop(axis) < 2:
        return None
    if target.shape == shape:
        return target.argmax(axis) if _sums_to_one(target, axis) else None
    if target.ndim == len(shape):
        target = target.squeeze(axis)
    return target if list(target.shape) == rest else None


def _multiclass(scores: Tensor, truth: Tensor, spec: OutputSpec) -> Multiclass:
    if not (counted := truth != spec.ignore_index).all():
        scores, truth = scores[counted], truth[counted]
    wrong = (truth < 0) | (truth != truth.long())
    if scores.ndim == 2:
        wrong |= truth >= scores.shape[1]
    elif (scores < 0).any():
        raise DataError(f"A predicted class is {scores.min().item()}. Number the classes from 0.")
    if wrong.any():
        end = f" to {scores.shape[1] - 1}" if scores.ndim == 2 else ""
        raise DataError(
            f"A classification metric found the target {truth[wrong][0].item():g}, but the classes "
            f"are the whole numbers from 0{end}. Renumber them, or make it the loss's ignore_index."
        )
    return Multiclass(scores, truth.long())


def _multilabel(prediction: Tensor, target: Tensor, spec: OutputSpec) -> dict[str, ClassInputs]:
    shape = max(prediction.shape, target.shape, key=len)
    labels = shape[1] if len(shape) == 2 else 1
    scores, target = prediction.reshape(-1, labels), target.reshape(-1, labels)
    ignored = target == spec.ignore_index
    wrong = ~(ignored | ((target >= 0) & (target <= 1)))
    if wrong.any():
        raise DataError(
            f"A classification metric found the target {target[wrong][0].item():g}, but with one "
            "score for each target they must be 0 or 1. Give the model an output for each class, "
            "or use a regression metric."
        )
    scores = scores.masked_fill(ignored, 0)
    truth = (target > 0.5).to(torch.int8).masked_fill(ignored, -1)
    # Checkpoints hold counts under these names, one for each threshold.
    name = "logits" if spec.scores == "logits" else "probabilities"
    return {name: Multilabel(scores, truth, spec)}
