"""Accuracy, top-k accuracy, precision, recall, F1 and AUROC."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.errors import DataError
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
from treadle.metrics.pieces import PredictionBuffer
from treadle.metrics.regression import ranks
from treadle.metrics.tally import Accumulator


class _Counts(Accumulator):
    """Integer counts with a column for each class, under every inputs that is still possible."""

    def count(self, inputs: ClassInputs) -> Tensor:
        raise NotImplementedError

    def add(self, prediction: Any, target: Any) -> None:
        formats = possible_formats(prediction, target, self.spec)
        if self.spec.scores is None:  # Only the largest of several scores needs no threshold.
            formats = {k: r for k, r in formats.items() if isinstance(r, Multiclass)} or formats
        earlier = self.state
        counted = {name: self._extend(earlier.get(name), each) for name, each in formats.items()}
        self.state = {name: counted[name] for name in common_formats(earlier or counted, counted)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "logits" in state and self.spec.scores != "logits":  # Counted at another threshold.
            state = state | {"probabilities": state.get("probabilities", state["logits"])}
        super().load_state_dict(state)

    def _extend(self, earlier: dict[str, Any] | None, inputs: ClassInputs) -> dict[str, Any]:
        counts, exclusive = self.count(inputs).cpu(), isinstance(inputs, Multiclass)
        has_nan = bool(inputs.scores.isnan().any())
        if earlier:
            before, has_nan = earlier["counts"], has_nan or earlier["has_nan"]
            extra = counts.shape[1] - before.shape[1]
            if extra and not exclusive:
                # Columns that come and go are positions in a sequence, not labels.
                counts = counts.sum(1, keepdim=True) + before.sum(1, keepdim=True)
            else:
                counts = F.pad(counts, (0, max(-extra, 0))) + F.pad(before, (0, max(extra, 0)))
        return {"counts": counts, "exclusive": exclusive, "has_nan": has_nan}

    def result(self) -> tuple[Tensor, bool]:
        """Give the preferred inputs's counts, NaN if a score was, and whether classes exclude."""
        chosen = self.state[choose_format(self.state)]
        counts = chosen["counts"].double()
        return counts * math.nan if chosen["has_nan"] else counts, chosen["exclusive"]


class ConfusionCounts(_Counts):
    """For each class: hits, predicted cases, true cases, right decisions and all decisions."""

    def count(self, inputs: ClassInputs) -> Tensor:
        predicted, truth = inputs.predicted, inputs.truth
        if isinstance(inputs, Multilabel):
            true, chosen = truth == 1, predicted & (truth >= 0)
            return torch.stack([chosen & true, chosen, true, predicted == truth, truth >= 0]).sum(1)
        if inputs.scores.ndim == 2:
            classes = inputs.scores.shape[1]
        else:
            classes = 1 + int(torch.cat([predicted, truth, truth.new_ones(1)]).max())
        hits, chosen, true = (
            torch.bincount(cases, minlength=classes)
            for cases in (truth[predicted == truth], predicted, truth)
        )
        return torch.stack([hits, chosen, true, hits, true])

    def accuracy(self) -> Tensor:
        (*_, right, decisions), _ = self.result()
        return right.sum() / decisions.sum()

    def precision(self) -> Tensor:
        return self._hit_rate(recall_share=0)

    def recall(self) -> Tensor:
        return self._hit_rate(recall_share=1)

    def f1(self) -> Tensor:
        return self._hit_rate(recall_share=0.5)

    def _hit_rate(self, recall_share: float) -> Tensor:
        """Divide the hits by a blend of the true and the predicted cases, and average."""
        (hits, chosen, true, _, decisions), exclusive = self.result()
        if not decisions.sum() > 0:
            return torch.tensor(math.nan)
        rates = (hits / (recall_share * true + (1 - recall_share) * chosen)).nan_to_num(0)
        if not exclusive:
            return rates.mean()
        return rates[1] if len(rates) == 2 else rates[chosen + true > 0].mean()


class TopK(_Counts):
    """How often the true class had the highest score, the second highest, and so on."""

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
        places = torch.where(lower, scores >= own, scores > own).sum(1)
        return torch.bincount(places, minlength=scores.shape[1])[None]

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
    """Give the area under the ROC curve, averaged over the classes that have both outcomes."""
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
    """The Mann-Whitney statistic: the share of pairs in which the positive scores higher."""
    positives = int(positive.sum())
    wins = ranks(scores)[positive].sum() - positives * (positives + 1) / 2
    pairs = positives * (len(scores) - positives)
    return wins.item() / pairs if pairs else math.nan
