import pytest
import torch
import torchmetrics as tm
from sklearn import metrics as sk
from torchmetrics.classification import BinaryAUROC, BinaryRecall, MulticlassAUROC

from treadle.errors import SettingError

# In batches of two, some lie between 0 and 1 and some do not.
SCORES = torch.tensor([0.2, 0.4, -1.0, 0.3, 0.7, 0.1, 3.0, 2.0])
TARGET = torch.tensor([1.0, 1, 1, 0, 1, 0, 0, 1])


class Renamed(BinaryRecall):
    pass


class OwnSigmoid(BinaryRecall):
    def update(self, preds, target):
        super().update(preds.sigmoid(), target.long())


class Highest(tm.wrappers.MinMaxMetric):
    def compute(self):
        return super().compute()["max"]


@pytest.mark.parametrize(("kind", "cut"), [("logits", 0), ("values", 0.5)])
@pytest.mark.parametrize(
    "make",
    [
        BinaryRecall,
        Renamed,
        lambda: (Renamed() + 3 * tm.Recall("binary")) / 4,
        lambda: (twice := BinaryRecall()) * 2 - twice,
        lambda: Highest(Renamed()),
        lambda: tm.wrappers.BinaryTargetTransformer(Renamed(), 0.5),
    ],
)
def test_every_form_of_a_binary_metric_has_one_threshold(score, make, kind, cut):
    found = score({"it": make()}, SCORES, TARGET, 2, scores=kind)["it"]
    assert found == pytest.approx(sk.recall_score(TARGET, cut < SCORES))


@pytest.mark.parametrize("kind", ["logits", None])
def test_an_update_of_the_users_own_gets_the_prediction_as_it_is(score, kind):
    lambdas = tm.wrappers.LambdaInputTransformer(BinaryRecall(), torch.sigmoid, torch.Tensor.long)
    found = score({"own": OwnSigmoid(), "lambdas": lambdas}, SCORES, TARGET, 2, scores=kind)
    assert list(found.values()) == pytest.approx([sk.recall_score(TARGET, SCORES > 0)] * 2)


def test_each_side_of_a_composition_gets_its_own_input(score):
    target, mixed = 10_000 + TARGET, Renamed() + tm.MeanAbsoluteError()
    expected = sk.recall_score(TARGET, SCORES > 0) + sk.mean_absolute_error(TARGET, SCORES)
    assert score({"it": mixed}, SCORES, TARGET, 2)["it"] == pytest.approx(expected)
    found = score({"it": 1 - tm.R2Score()}, target + SCORES, target)["it"]
    assert found == pytest.approx(1 - sk.r2_score(target.double(), (target + SCORES).double()))


@pytest.mark.parametrize("kind", ["logits", "values", None])
def test_a_curve_keeps_the_order_across_batches(score, kind):
    found = score({"it": BinaryAUROC()}, SCORES, TARGET, 2, scores=kind)["it"]
    assert found == pytest.approx(sk.roc_auc_score(TARGET, SCORES))


def test_small_logits_of_many_classes_go_through_the_softmax(score):
    logits, target = torch.rand(30, 3), torch.arange(30) % 3
    logits[-1] *= 9
    expected = sk.roc_auc_score(target, logits.double().softmax(1), multi_class="ovr")
    assert score({"it": MulticlassAUROC(3)}, logits, target)["it"] == pytest.approx(expected)


@pytest.mark.parametrize("metric", [Renamed(), BinaryAUROC(thresholds=5)])
def test_unknown_scores_are_asked_for(score, metric):
    with pytest.raises(SettingError, match="logits or probabilities"):
        score(metric, SCORES, TARGET, scores=None)


@pytest.mark.parametrize("scores", ["logits", "values"])
def test_large_scores_keep_their_order(score, scores):
    target = torch.arange(40) % 2
    given = torch.randn(40) + target + 98
    metrics = {"area": tm.AUROC("binary"), "mean": tm.AveragePrecision("binary")}
    expected = {
        "area": sk.roc_auc_score(target, given),
        "mean": sk.average_precision_score(target, given),
    }
    assert score(metrics, given, target, scores=scores) == pytest.approx(expected)


def test_a_confident_softmax_keeps_its_order(score):
    target, logits = torch.arange(60) % 3, torch.randn(60, 3) + torch.tensor([22.0, 0, 0])
    expected = sk.roc_auc_score(target, logits.double().softmax(1), multi_class="ovr")
    found = score({"area": tm.AUROC("multiclass", num_classes=3)}, logits, target)
    assert found == pytest.approx({"area": expected})
