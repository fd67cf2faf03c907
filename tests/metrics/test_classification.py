import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from treadle.errors import DataError, SettingError
from treadle.metrics import MetricSet

ALL = ["classification", "auroc", "top1"]
SIZES, SEEDS = st.integers(1, 45), st.integers(0, 999)


def reference(predicted, target, area, average):
    precision, recall, f1, _ = sk.precision_recall_fscore_support(
        target, predicted, average=average, zero_division=0
    )
    accuracy = (predicted == target).double().mean().item()
    values = {"accuracy": accuracy, "precision": precision, "recall": recall, "f1": f1}
    return {**values, "auroc": area, "top1": accuracy}


def many(count=40, classes=4):
    target = torch.arange(count) % classes
    return torch.randn(count, classes) + F.one_hot(target), target


@pytest.mark.parametrize("size", [1, 3, 4, 10])
def test_a_short_last_batch_counts_for_what_it_holds(score, size):
    prediction = torch.tensor([[0.0, 1.0]] * 10)
    assert score("accuracy", prediction, torch.tensor([1] * 8 + [0] * 2), size) == {"accuracy": 0.8}


@given(SIZES, SEEDS)
def test_many_classes_match_sklearn(score, size, seed):
    torch.manual_seed(seed)
    logits, target = many()
    area = sk.roc_auc_score(target, logits.double().softmax(1), multi_class="ovr")
    expected = reference(logits.argmax(1), target, area, "macro")
    expected["top_2_accuracy"] = sk.top_k_accuracy_score(target, logits, k=2)
    assert score([*ALL, "top_2_accuracy"], logits, target, size) == pytest.approx(expected, 1e-12)


@given(SIZES, SEEDS, st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.float32]))
def test_every_binary_form_matches_sklearn(score, size, seed, dtype):
    torch.manual_seed(seed)
    target = torch.arange(30) % 2
    logits = (torch.randn(30) + target).round(decimals=1)
    expected = reference((logits > 0).long(), target, sk.roc_auc_score(target, logits), "binary")
    target = target.to(dtype)
    for pair in [
        (logits, target),
        (logits[:, None], target),
        (logits, target[:, None]),
        (torch.stack([torch.zeros(30), logits], 1), target),
    ]:
        assert score(ALL, *pair, size, scores="logits") == pytest.approx(expected, 1e-12)
    chances = logits.sigmoid()[:, None], target[:, None]
    assert score(ALL, *chances, size, scores="probabilities") == pytest.approx(expected, 1e-12)


@given(SIZES, SEEDS)
def test_multi_label_matches_sklearn(score, size, seed):
    torch.manual_seed(seed)
    target = torch.cat([torch.eye(3), torch.rand(30, 3).round()])
    logits = torch.randn(33, 3) + target
    expected = reference((logits > 0).float(), target, sk.roc_auc_score(target, logits), "macro")
    del expected["top1"]
    assert score(ALL[:2], logits, target, size) == pytest.approx(expected, 1e-12)


@pytest.mark.parametrize(("kind", "cut"), [("logits", 0), ("probabilities", 0.5), ("values", 0.5)])
@pytest.mark.parametrize("last", [0.1, -2.0])
def test_the_threshold_does_not_depend_on_the_range_of_the_scores(score, kind, cut, last):
    scores, target = torch.tensor([0.2, 0.3, 0.7, last]), torch.tensor([1, 1, 1, 0])
    expected = sk.accuracy_score(target, scores > cut)
    assert score("accuracy", scores, target, 1, scores=kind)["accuracy"] == expected


@pytest.mark.parametrize(
    ("metric", "shape", "target"),
    [
        ("accuracy", (4,), torch.arange(4) % 2),
        ("f1", (4, 2), torch.ones(4, 2)),
        ("auroc", (4, 3), torch.arange(4) % 3),
        (sk.f1_score, (4,), torch.arange(4) % 2),
        (sk.log_loss, (4,), torch.arange(4) % 2),
    ],
)
def test_unknown_scores_are_asked_for_at_the_first_batch(metric, shape, target):
    metrics = MetricSet(metric)
    metrics.update(torch.full(shape, 0.25), target)
    with pytest.raises(SettingError, match=r"logits or probabilities.*scores='logits'"):
        metrics.flush()


def test_what_goes_by_order_needs_no_kind_of_scores(score):
    logits, target = many()
    expected = sk.accuracy_score(target, logits.argmax(1))
    assert score("accuracy", logits, F.one_hot(target), scores=None)["accuracy"] == expected
    area = sk.roc_auc_score(target == 0, logits[:, 0])
    assert score("auroc", logits[:, 0], target == 0, scores=None)["auroc"] == pytest.approx(area)


def test_other_forms_of_the_same_classes(score):
    logits, target = many()
    expected = score(ALL, logits, target)
    images = logits.view(5, 2, 4, 4).movedim(-1, 1)
    for pair in [
        (logits, target.float()),
        (logits, target[:, None]),
        (logits, F.one_hot(target)),
        (logits, F.one_hot(target) * 0.9 + 0.025),
        (logits.view(8, 5, 4), target.view(8, 5)),
        (logits.view(8, 5, 4), F.one_hot(target).view(8, 5, 4)),
        (images, target.view(5, 2, 4)),
        (images, target.view(5, 1, 2, 4)),
    ]:
        assert score(ALL, *pair) == pytest.approx(expected)
    square = logits.view(10, 4, 4)
    for axis, scores in (1, square.mT), (-1, square):
        assert score(ALL, scores, target.view(10, 4), class_axis=axis) == pytest.approx(expected)
    assert score(ALL, logits.double().softmax(1), target, scores=None) == pytest.approx(expected)
    assert score("f1", logits.argmax(1), target, 1)["f1"] == expected["f1"]
    squeezed = [(row, label[None]) for row, label in zip(logits, target, strict=True)]
    assert score.batches(ALL, squeezed) == expected


def test_a_sequence_as_long_as_there_are_classes_follows_the_others(score):
    logits, target = many()
    batches = [(logits[:16].view(4, 4, 4), target[:16].view(4, 4))]
    batches.append((logits[16:].view(4, 6, 4), target[16:].view(4, 6)))
    assert score.batches(ALL, batches) == score(ALL, logits, target)


def test_binary_sequences_of_varying_length_are_pooled(score):
    logits, target = torch.randn(20), torch.rand(20).round()
    batches = [(logits[:8].view(2, 4), target[:8].view(2, 4))]
    batches.append((logits[8:].view(2, 6), target[8:].view(2, 6)))
    assert score.batches(ALL, batches) == score(ALL, logits, target)


@pytest.mark.parametrize(("index", "options"), [(-100, {}), (255, {"ignore_index": 255})])
@pytest.mark.parametrize("binary", [False, True])
def test_ignored_targets_do_not_count(score, index, options, binary):
    logits, target = many(classes=2 if binary else 4)
    logits = logits[:, 1] if binary else logits
    expected = score(ALL, logits[9:], target[9:])
    target[:9], logits[:9] = index, math.nan
    assert score(ALL, logits, target, **options) == expected
    assert all(map(math.isnan, score(ALL, logits[:9], target[:9], **options).values()))


def test_a_class_that_never_occurs_is_left_out_of_the_average(score):
    logits, target = many()
    wider = F.pad(logits, (0, 2), value=-math.inf)
    assert score(ALL, wider, target) == pytest.approx(score(ALL, logits, target))


def test_ties_do_not_flatter(score):
    values = score(["top2", "auroc"], torch.zeros(8, 4), torch.arange(8) % 4)
    assert values == {"top2": 0.5, "auroc": 0.5}


@pytest.mark.parametrize("columns", [1, 2, 4])
def test_a_nan_score_gives_nan(score, columns):
    logits = torch.randn(20, columns)
    logits[3, 0] = math.nan
    assert all(map(math.isnan, score(ALL, logits, torch.arange(20) % 2).values()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(score, dtype):
    logits, target = many(600)
    half = logits.to(dtype)
    assert score(ALL, half, target, 600) == score(ALL, half.float(), target, 600)


@pytest.mark.parametrize(
    ("name", "shape", "target", "message"),
    [
        ("accuracy", (2, 3), [0, 3], "target 3, but the classes are the whole numbers from 0 to 2"),
        ("accuracy", (2, 3), [0, 0.5], "target 0.5"),
        ("accuracy", (2,), [-1, 1], "target -1, .* must be 0 or 1"),
        ("accuracy", (2, 3), [[0, 1], [1, 0]], r"shape \(2, 3\) with a target of shape \(2, 2\)"),
        ("top2", (2, 3), [[1, 1, 0], [0, 0, 0]], "multi-label"),
    ],
)
def test_targets_that_are_not_classes(score, name, shape, target, message):
    with pytest.raises(DataError, match=message):
        score(name, torch.randn(shape), torch.tensor(target))


def test_batches_that_disagree_on_the_class_axis(score):
    target = torch.zeros(2, 5)
    with pytest.raises(DataError, match="batches disagree"):
        score.batches("f1", [(torch.ones(2, 3, 5), target), (torch.ones(2, 5, 3), target)])


def test_an_ignored_class_has_no_part_in_a_macro_average(score):
    logits, target = torch.randn(80, 4), torch.arange(80) % 4
    pair = target[target > 0], logits.argmax(1)[target > 0]
    assert 0 in pair[1]
    functions = {
        "precision": sk.precision_score,
        "recall": sk.recall_score,
        "f1": sk.f1_score,
        "iou": sk.jaccard_score,
    }
    expected = {name: f(*pair, labels=[1, 2, 3], average="macro") for name, f in functions.items()}
    assert score(list(functions), logits, target, ignore_index=0) == pytest.approx(expected)
