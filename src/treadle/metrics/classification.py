"""Accuracy, top-k accuracy, precision, recall, F1, IoU, confusion matrix, perplexity and AUROC."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import DataError
from treadle.metrics.accumulator import Accumulator
from treadle.metrics.chunks import PredictionBuffer, double, upcast_half
from treadle.metrics.class_formats import (
    ClassInputs,
    Multiclass,
    Multilabel,
    choose_format,
    common_formats,
    format_whole_set,
    possible_formats,
    probabilities,
)
from treadle.metrics.regression import ranks

# A confusion matrix of more classes takes over 128 MiB.
MOST_CLASSES = 4096


class _Counts(Accumulator):
    """Integer counts with a column for each class, for every format that still fits."""

    def count(self, inputs: ClassInputs) -> Tensor:
        raise NotImplementedError

    def add(self, prediction: Any, target: Any) -> None:
        formats = possible_formats(prediction, target, self.spec)
        if self.spec.scores is None:  # Only argmax needs no threshold.
            formats = {k: r for k, r in formats.items() if isinstance(r, Multiclass)} or formats
        earlier = self.state
        counted = {name: self._extend(earlier.get(name), each) for name, each in formats.items()}
        self.state = {name: counted[name] for name in common_formats(earlier or counted, counted)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Older checkpoints may hold counts under "logits" whatever `scores` is.
        if "logits" in state and self.spec.scores != "logits":
            state = state | {"probabilities": state.get("probabilities", state["logits"])}
        super().load_state_dict(state)

    def _extend(self, earlier: dict[str, Any] | None, inputs: ClassInputs) -> dict[str, Any]:
        counts, exclusive = self.count(inputs).cpu(), isinstance(inputs, Multiclass)
        has_nan = bool(inputs.scores.isnan().any())
        if earlier:
            before, has_nan = earlier["counts"], has_nan or earlier["has_nan"]
            extra = counts.shape[1] - before.shape[1]
            if extra and not exclusive:
                # A varying number of columns means sequence positions, not labels.
                counts = counts.sum(1, keepdim=True) + before.sum(1, keepdim=True)
            else:
                rows, columns = map(max, counts.shape, before.shape)
                counts, before = (
                    F.pad(each, (0, columns - each.shape[1], 0, rows - len(each)))
                    for each in (counts, before)
                )
                counts = counts + before
        return {"counts": counts, "exclusive": exclusive, "has_nan": has_nan}

    def result(self) -> tuple[Tensor, bool]:
        """Return the counts, NaN if any score was, and whether the classes are exclusive."""
        chosen = self.state[choose_format(self.state)]
        counts = chosen["counts"].double()
        return counts * math.nan if chosen["has_nan"] else counts, chosen["exclusive"]


class ConfusionCounts(_Counts):
    """Per class: true positives, predicted and actual positives, correct and total decisions."""

    def count(self, inputs: ClassInputs) -> Tensor:
        predicted, truth = inputs.predicted, inputs.truth
        if isinstance(inputs, Multilabel):
            true, chosen = truth == 1, predicted & (truth >= 0)
            return torch.stack([chosen & true, chosen, true, predicted == truth, truth >= 0]).sum(1)
        classes = inputs.classes
        cases = truth[predicted == truth], predicted, truth
        correct, chosen, true = (torch.bincount(each, minlength=classes) for each in cases)
        return torch.stack([correct, chosen, true, correct, true])

    def accuracy(self) -> Tensor:
        (*_, right, decisions), _ = self.result()
        return right.sum() / decisions.sum()

    def mean(self, name: str) -> Tensor:
        """Return the positive class's score if there are two classes, or else the macro average."""
        counts, exclusive = self.result()
        scores = _class_scores(name, counts)
        if not exclusive or scores.isnan().any():
            return scores.mean()
        # An ignored class is never true, so one stray prediction of it would add a score of 0.
        scored = torch.arange(len(scores), device=scores.device) != self.spec.ignore_index
        scored &= counts[1] + counts[2] > 0
        return scores[1] if len(scores) == 2 else scores[scored].mean()

    def per_class(self, name: str) -> Tensor:
        counts, exclusive = self.result()
        if not exclusive and counts.shape[1] == 1:  # One binary score stands for two classes.
            correct, chosen, true, right, decisions = counts
            negative = [right - correct, decisions - chosen, decisions - true, right, decisions]
            counts = torch.cat([torch.stack(negative), counts], 1)
        return _class_scores(name, counts)


def _class_scores(name: str, counts: Tensor) -> Tensor:
    correct, chosen, true, _, decisions = counts
    if not decisions.sum() > 0:
        return torch.full_like(correct, math.nan)
    divisors = {"precision": chosen, "recall": true, "iou": chosen + true - correct}
    return (correct / divisors.get(name, (chosen + true) / 2)).nan_to_num(0)  # Dice is F1.


class ConfusionMatrix(_Counts):
    """The cases of each true class (row) and predicted class (column)."""

    def count(self, inputs: ClassInputs) -> Tensor:
        predicted, truth = inputs.predicted, inputs.truth
        if isinstance(inputs, Multilabel):
            pairs = [(truth == row) & (predicted == column) for row in (0, 1) for column in (0, 1)]
            return torch.stack(pairs).sum(1)
        if (classes := inputs.classes) > MOST_CLASSES:
            raise DataError(
                f"A confusion matrix of {classes} classes is too large: the limit is "
                f"{MOST_CLASSES}. Use 'recall_per_class' and 'precision_per_class'."
            )
        return torch.bincount(truth * classes + predicted, minlength=classes**2).view(classes, -1)

    def matrix(self) -> Tensor:
        """Return `(classes, classes)` counts, or `(labels, 2, 2)` for multi-label targets."""
        counts, exclusive = self.result()
        counts = counts if exclusive else counts.T.reshape(-1, 2, 2).squeeze(0)
        return counts if counts.isnan().any() else counts.long()


class LogLikelihood(_Counts):
    """The sum of the true classes' log-probabilities, and their number."""

    def count(self, inputs: ClassInputs) -> Tensor:
        if isinstance(inputs, Multilabel):  # Raised at the end, if no other format fits.
            return torch.zeros(2, 1)
        if inputs.scores.ndim == 1:
            raise DataError(
                "Perplexity needs scores, but the prediction holds classes. Return the logits. "
                "td.CausalLM reports the perplexity by itself, so leave it out of its metrics."
            )
        scores = upcast_half(inputs.scores)
        logits = self.spec.require_scores() == "logits"
        own = double((scores.log_softmax(1) if logits else scores).gather(1, inputs.truth[:, None]))
        logs = own if logits else own.log()
        return torch.stack([logs.sum(), logs.new_tensor(len(logs))])[:, None]

    def perplexity(self) -> Tensor:
        (total, count), exclusive = self.result()
        if not exclusive:
            raise DataError(
                "Perplexity needs a score for each class and one true class, but the prediction "
                "has one score for each target. Give the model an output for each class."
            )
        return (-total / count).exp()


class TopK(_Counts):
    """A histogram of the true class's rank among the scores."""

    def count(self, inputs: ClassInputs) -> Tensor:
        scores, truth = inputs.scores, inputs.truth
        if isinstance(inputs, Multilabel):
            return ConfusionCounts(self.spec).count(inputs)
        if scores.ndim == 1:
            raise DataError(
                "Top-k accuracy needs scores, but the prediction holds classes. "
                "Return the logits or probabilities."
            )
        own = scores.gather(1, truth[:, None])
        # A tie goes to the lower class, as in argmax, so that equal scores do not all win.
        lower = torch.arange(scores.shape[1], device=scores.device) < truth[:, None]
        positions = torch.where(lower, scores >= own, scores > own).sum(1)
        return torch.bincount(positions, minlength=scores.shape[1])[None]

    def top(self, k: int) -> Tensor:
        counts, exclusive = self.result()
        if exclusive:
            return counts[0, :k].sum() / counts.sum()
        if counts.shape[1] > 1:
            raise DataError(
                f"Top-{k} accuracy needs one true class for each sample, but the target is "
                f"multi-label, with {counts.shape[1]} labels. Use 'accuracy' or 'f1'."
            )
        *_, right, decisions = counts
        return (right if k == 1 else decisions) / decisions


def auroc(buffer: PredictionBuffer) -> float:
    """Return the one-vs-rest area under the ROC curve, averaged over classes with both outcomes."""
    inputs = format_whole_set(buffer.chunks, buffer.spec)
    if inputs.scores.isnan().any():
        return math.nan
    scores, truth = inputs.scores.double(), inputs.truth
    if isinstance(inputs, Multilabel):
        pairs = zip(scores.T, truth.T, strict=True)
        areas = [_area(column[true >= 0], true[true >= 0] == 1) for column, true in pairs]
    elif scores.shape[1:] == (2,):
        # The margin ranks as the softmax does, without its ties where it rounds to 1.
        areas = [_area(scores[:, 1] - scores[:, 0], truth == 1)]
    else:
        if buffer.spec.scores != "values" or scores.ndim == 1:
            scores = probabilities(inputs, buffer.spec)
        areas = [_area(scores[:, index], truth == index) for index in truth.unique().tolist()]
    return torch.tensor(areas, dtype=torch.float64).nanmean().item()


def _area(scores: Tensor, positive: Tensor) -> float:
    """Return the Mann-Whitney statistic: the fraction of pairs where the positive scores higher."""
    positives = int(positive.sum())
    wins = ranks(scores)[positive].sum() - positives * (positives + 1) / 2
    pairs = positives * (len(scores) - positives)
    return wins.item() / pairs if pairs else math.nan
