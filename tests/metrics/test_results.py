"""Metrics of several numbers, and the named ones for segmentation and language."""

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from torchmetrics import ClasswiseWrapper
from torchmetrics.classification import MulticlassConfusionMatrix, MulticlassRecall
from torchmetrics.text import Perplexity

import treadle as td
from treadle.metrics import MetricSet

REFERENCES = {
    "precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score,
    "iou": sk.jaccard_score, "dice": sk.f1_score,
}  # fmt: skip


def scored(names, prediction, target, size=3, scores="logits"):
    metrics = MetricSet(names, scores=scores)
    for batch in zip(prediction.split(size), target.split(size), strict=True):
        metrics.update(*batch)
        metrics.flush()
    return metrics.compute()


@given(st.sampled_from(["pixels", "classes", "binary", "labels"]), st.integers(0, 99))
def test_scores_of_classes_equal_sklearns(form, seed):
    torch.manual_seed(seed)
    if form in ("binary", "labels"):
        shape = (7, 1, 2, 3) if form == "binary" else (12, 3)
        prediction, target = torch.randn(shape), torch.randint(2, shape)
        target[0] = 1
        pair = [t.flatten() if form == "binary" else t for t in (target, (prediction > 0).long())]
    else:
        prediction, target = torch.randn(7, 4, 2, 3), torch.randint(4, (7, 2, 3))
        target[:3], target[-1, 0, :2] = target[:3] % 2, torch.tensor([-100, 3])
        prediction[:3, 2:] = -9  # The first batch shows only two of the classes.
        pair = [target[target >= 0], prediction.argmax(1)[target >= 0]]
        prediction = prediction if form == "pixels" else prediction.argmax(1)
    names = ["iou", "dice", "confusion_matrix", *(f"{name}_per_class" for name in REFERENCES)]
    found = scored(names, prediction, target)
    for name, reference in REFERENCES.items():
        wanted = reference(*pair, average=None, zero_division=0)
        assert [found[f"{name}_per_class/{at}"] for at in range(len(wanted))] == pytest.approx(
            wanted
        )
        if name in names:
            assert found[name] == pytest.approx(wanted[1] if form == "binary" else wanted.mean())
    matrix = sk.multilabel_confusion_matrix if form == "labels" else sk.confusion_matrix
    np.testing.assert_array_equal(found["confusion_matrix"], matrix(*pair), strict=True)


@pytest.mark.parametrize("scores", ["logits", "probabilities"])
def test_perplexity_equals_torchmetrics(scores):
    logits, target = 3 * torch.randn(8, 5, 11), torch.randint(11, (8, 5))
    target[:3, 2:] = -100
    given = logits if scores == "logits" else logits.softmax(-1)
    wanted = Perplexity(ignore_index=-100)(logits, target).item()
    assert scored("perplexity", given, target, scores=scores)["perplexity"] == pytest.approx(wanted)
    with pytest.raises(td.DataError, match="Perplexity needs scores"):
        scored("perplexity", logits.argmax(-1), target)


def test_a_matrix_of_a_whole_vocabulary_is_refused():
    with pytest.raises(td.DataError, match="50001 classes is too large"):
        scored("confusion_matrix", torch.tensor([50_000]), torch.tensor([1]))


def test_scalars_become_columns_and_matrices_stay_whole():
    data = toys.classes()
    metrics = {
        "named": ClasswiseWrapper(MulticlassRecall(3, average=None), ["a", "b", "c"], prefix="_"),
        "each": MulticlassRecall(3, average=None),
        "matrix": MulticlassConfusionMatrix(3),
        "long": lambda prediction, target: torch.ones(101),
    }
    trainer = toys.trainer(metrics=metrics)
    row = toys.fit(trainer, data, data, batch_size=5, train_metrics=True).rows[-1]
    pair = data[1], trainer.predict(data[0]).argmax(1)
    recalls = pytest.approx(sk.recall_score(*pair, average=None))
    assert [row[f"valid_named/_{name}"] for name in "abc"] == recalls
    assert [row[f"valid_each/{at}"] for at in range(3)] == recalls
    assert not [name for name in row | trainer.state.metrics.copy() if "matrix" in name]
    found = trainer.evaluate(data)
    assert (found["matrix"] == sk.confusion_matrix(*pair)).all()
    assert found["long"].shape == (101,)


def test_perplexity_by_name_is_the_tasks_own_under_causal_lm():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5))
    ids = torch.randint(5, (6, 7))
    found = toys.trainer(model, task=td.CausalLM(), metrics="perplexity").evaluate(ids)
    assert found["perplexity"] == pytest.approx(Perplexity()(model(ids)[:, :-1], ids[:, 1:]).item())
