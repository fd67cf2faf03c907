"""Read a prediction and its target as a classification.

One batch can fit several readings: rows with a single 1 may be multi-label, and `(N, 5, 5)` may
have its classes on either axis. So each piece gives every reading that it fits, and the set takes
the first that all of its pieces gave. Only the loss, or the user, can choose between two axes.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treadle.errors import DataError, SettingError
from treadle.metrics.pieces import same_but_for_ones, widen
from treadle.metrics.tally import Piece, Rules, require_tensors

_SUM_TOLERANCE = 0.02  # Wide enough for probabilities that were rounded to bfloat16.
_AXES = {1: "axis 1", -1: "last axis"}


@dataclass(frozen=True)
class OneOfMany:
    """Each of M things is in one class, `truth`. `scores` is `(M, C)`, or `(M,)` of classes."""

    scores: Tensor
    truth: Tensor

    @property
    def predicted(self) -> Tensor:
        return self.scores if self.scores.ndim == 1 else self.scores.argmax(1)


@dataclass(frozen=True)
class YesOrNo:
    """Each of M things has or lacks each of L labels. `truth` is 1, 0, or -1 where ignored."""

    scores: Tensor
    truth: Tensor
    rules: Rules

    @property
    def predicted(self) -> Tensor:
        return self.scores > (0 if self.rules.require_scores() == "logits" else 0.5)


Reading = OneOfMany | YesOrNo


def read(prediction: Tensor, target: Tensor, rules: Rules) -> dict[str, Reading]:
    """Give every reading that one piece fits, by name, the preferred one first."""
    require_tensors(prediction, target)
    target = widen(target) if target.is_floating_point() else target.long()
    if prediction.ndim == 1 and target.numel() == 1:
        prediction = prediction[None]  # The model squeezed a batch of one sample.
    target = torch.atleast_1d(target)
    element_wise = same_but_for_ones(prediction, target)
    if element_wise and not prediction.is_floating_point():
        return {"classes": _one_of_many(prediction.flatten().long(), target.flatten(), rules)}

    readings: dict[str, Reading] = {}
    axes = list(_AXES)[: max(0, prediction.ndim - 1)]
    truths = {a: t for a in axes if (t := _classes_along(a, prediction.shape, target)) is not None}
    for axis, truth in truths.items():
        if len(truths) == 1 or rules.class_axis in (None, axis):
            scores = prediction.movedim(axis, -1).flatten(0, -2)
            readings[_AXES[axis]] = _one_of_many(scores, truth.flatten(), rules)
    if element_wise:
        readings |= _yes_or_no(prediction, target, rules)
    if not readings:
        raise DataError(
            f"A classification metric cannot compare a prediction of shape "
            f"{tuple(prediction.shape)} with a target of shape {tuple(target.shape)}. Give scores "
            "(N, C, ...) or (N, ..., C) with classes (N, ...), or a target of the scores' shape."
        )
    return readings


def still_possible(earlier: Iterable[str], latest: Collection[str]) -> list[str]:
    """Name the readings that fit both the earlier pieces and the latest."""
    if names := [name for name in earlier if name in latest]:
        return names
    raise DataError(
        f"The batches disagree on how classes are laid out: earlier ones fit {list(earlier)}, "
        f"and a later one {list(latest)}. Give every batch's prediction and target one form."
    )


def preferred(names: Collection[str]) -> str:
    """Return the reading to take, of those that fit the whole set, or ask."""
    if all(name in names for name in _AXES.values()):
        raise SettingError(
            "Both axis 1 and the last axis of the predictions could hold the classes, and the loss "
            "does not tell which. Pass task=td.Supervised(loss, class_axis=1) or class_axis=-1, or "
            "give your own task an attribute `class_axis`."
        )
    return next(iter(names))


def read_whole(pieces: Sequence[Piece], rules: Rules) -> Reading:
    """Give the one reading of a whole set."""
    options = [read(prediction, target, rules) for prediction, target in pieces]
    names = list(options[0])
    for option in options:
        names = still_possible(names, option)
    parts = [option[preferred(names)] for option in options]
    if isinstance(parts[0], YesOrNo) and len({part.truth.shape[1] for part in parts}) > 1:
        # Columns that come and go are positions in a sequence, not labels.
        parts = [
            replace(part, scores=part.scores.reshape(-1, 1), truth=part.truth.reshape(-1, 1))
            for part in parts
        ]
    scores = torch.cat([part.scores for part in parts])
    return replace(parts[0], scores=scores, truth=torch.cat([part.truth for part in parts]))


def probabilities(reading: Reading, rules: Rules) -> Tensor:
    """Give a whole set's scores as float64 probabilities."""
    scores, exclusive = reading.scores.double(), isinstance(reading, OneOfMany)
    if scores.ndim == 1:
        raise DataError(
            f"This metric needs scores, but the prediction holds classes ({reading.scores.dtype}). "
            "Return the logits or probabilities."
        )
    return as_probabilities(scores, rules, exclusive)


def as_probabilities(scores: Tensor, rules: Rules, exclusive: bool) -> Tensor:
    """Return scores as probabilities: of one class along axis 1 if `exclusive`, else each alone."""
    if exclusive and rules.scores != "logits" and _sums_to_one(scores, 1):
        return scores / scores.sum(1, keepdim=True)
    if rules.require_scores() == "logits":
        return scores.softmax(1) if exclusive else scores.sigmoid()
    return scores.clamp(0, 1)


def _sums_to_one(values: Tensor, axis: int) -> bool:
    return bool((values >= 0).all() and ((values.sum(axis) - 1).abs() <= _SUM_TOLERANCE).all())


def _classes_along(axis: int, shape: torch.Size, target: Tensor) -> Tensor | None:
    """Give the target as classes, if scores of `shape` can have their classes along `axis`."""
    rest = list(shape)
    if rest.pop(axis) < 2:
        return None
    if target.shape == shape:
        return target.argmax(axis) if _sums_to_one(target, axis) else None
    if target.ndim == len(shape):
        target = target.squeeze(axis)
    return target if list(target.shape) == rest else None


def _one_of_many(scores: Tensor, truth: Tensor, rules: Rules) -> OneOfMany:
    if not (counted := truth != rules.ignore_index).all():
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
    return OneOfMany(scores, truth.long())


def _yes_or_no(prediction: Tensor, target: Tensor, rules: Rules) -> dict[str, Reading]:
    shape = max(prediction.shape, target.shape, key=len)
    labels = shape[1] if len(shape) == 2 else 1
    scores, target = prediction.reshape(-1, labels), target.reshape(-1, labels)
    ignored = target == rules.ignore_index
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
    name = "logits" if rules.scores == "logits" else "probabilities"
    return {name: YesOrNo(scores, truth, rules)}
