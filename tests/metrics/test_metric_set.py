import io
import math
import pickle
import subprocess
import sys
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torchmetrics as tm
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from treadle.errors import DataError, SettingError
from treadle.metrics import MetricSet, metric_set
from treadle.nested import leaves


def bias(prediction, target, scale=1):
    return scale * (prediction - target).mean()


@dataclass
class Gaussian:
    mean: torch.Tensor
    spread: torch.Tensor


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_names_and_directions():
    collection = tm.MetricCollection([tm.MeanAbsoluteError()], prefix="my_")
    metrics = ["mae", "regression", "top5", partial(bias, scale=2), tm.R2Score(), collection]
    metrics += [torch.nn.L1Loss(), tm.AUROC("binary"), {"mine": "f1"}]
    assert MetricSet(metrics).directions == {
        **dict.fromkeys(["mae", "mse", "rmse", "my_mean_absolute_error"], "min"),
        **dict.fromkeys(["r2", "top5", "r2_score", "binary_auroc", "mine"], "max"),
        **dict.fromkeys(["bias", "l1_loss"]),
    }
    assert MetricSet({"a": "regression"}).names == ["a_mae", "a_mse", "a_rmse", "a_r2"]


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ("acuracy", "no metric 'acuracy'. Did you mean 'accuracy'"),
        ("top0", "no metric 'top0'"),
        ([bias, partial(bias)], "Two metrics are named 'bias'"),
        ({"loss": bias}, "cannot be named 'loss'"),
        ([tm.R2Score], r"Pass an instance: R2Score\(...\)"),
        ([3], "metrics holds 3"),
    ],
)
def test_bad_choices_are_refused_at_once(metrics, message):
    with pytest.raises(SettingError, match=message):
        MetricSet(metrics)


def test_bad_results_and_inputs(score):
    ones = torch.ones(4)
    with pytest.raises(SettingError, match="scores is 'odds'"):
        score("f1", ones, ones, scores="odds")
    with pytest.raises(SettingError, match="'parts/text' gave a str"):
        score({"parts": lambda prediction, target: {"text": "good"}}, ones, ones)
    with pytest.raises(DataError, match="prediction is a tuple"):
        score.batches("mae", [((ones, ones), ones)])
    with pytest.raises(DataError, match="no prediction to score"):
        score.batches("mae", [(None, None)])


def test_nothing_to_score():
    assert not MetricSet(())
    assert MetricSet(None).compute() == {}
    metrics = MetricSet(["mae", bias, tm.R2Score()])
    metrics.update(torch.ones(4), torch.ones(4))
    metrics.compute()
    metrics.reset()
    metrics.update(torch.ones(0), torch.ones(0))
    assert all(map(math.isnan, metrics.compute().values()))


def test_functions_get_the_whole_set_aligned_and_for_themselves(score):
    def spoil(prediction, target):
        return prediction.zero_().numel()

    def swapped(y_true, y_pred):
        return (y_pred - y_true).abs().sum() + y_true[0]

    prediction = torch.arange(10.0, requires_grad=True)[:, None].bfloat16()
    values = score([spoil, bias, swapped], prediction, torch.ones(10))
    assert values == {"spoil": 10, "bias": 3.5, "swapped": 38}


def test_functions_get_structures_even_after_a_resume():
    def inspect(prediction, target):
        assert prediction.mean.shape == (14, 2)
        assert target["name"] == ["a", "b", "c"]
        return prediction.spread.sum()

    first, second = MetricSet(inspect), MetricSet(inspect)
    first.update(Gaussian(torch.ones(2, 5, 2), torch.ones(2)), {"name": ["a", "b"]})
    second.load_state_dict(through_a_file(first.state_dict()))
    second.update(Gaussian(torch.ones(1, 4, 2), torch.ones(1)), {"name": ["c"]})
    assert second.compute() == {"inspect": 3}


def test_objects_are_copied_and_add_up_in_float64(score):
    target = 10_000 + torch.randn(200)
    prediction, theirs = target + 0.3 * torch.randn(200), tm.R2Score()
    expected = sk.r2_score(target.double(), prediction.double())
    assert score(theirs, prediction[:, None], target)["r2_score"] == pytest.approx(expected, 1e-5)
    assert theirs.update_count == 0


@pytest.mark.filterwarnings("ignore:Metric `SpearmanCorrcoef`")
@given(st.integers(0, 12))
def test_a_state_changes_no_bit_and_resumes_to_the_same(cut):
    choices = ["classification", "auroc", "top1", "regression", "pearson", "spearman", bias]
    choices += [tm.PearsonCorrCoef(), tm.SpearmanCorrCoef(), {"root": tm.MeanSquaredError() ** 0.5}]
    batches = [(torch.randn(5), torch.rand(5)) for _ in range(12)]
    unbroken, watched, resumed = (MetricSet(choices, scores="values") for _ in range(3))

    def feed(metrics, part):
        for batch in part:
            metrics.update(*batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metric_set, "_CHUNK_SIZE", 4000)
        feed(unbroken, batches)
        feed(watched, batches[:cut])
        feed(resumed, batches[:5])
        resumed.load_state_dict(through_a_file(watched.state_dict()))
        feed(watched, batches[cut:])
        feed(resumed, batches[cut:])
    assert unbroken.compute() == watched.compute() == resumed.compute()


def test_a_state_is_restored_by_name_and_a_metric_that_missed_batches_is_nan():
    before, after = MetricSet([bias, "mae"]), MetricSet(["r2", "mse", "mae"])
    before.update(torch.tensor([1.0, 3.0]), torch.zeros(2))
    before.flush()
    after.load_state_dict(before.state_dict())
    after.load_state_dict(after.state_dict())
    after.update(torch.tensor([0.0, 2.0]), torch.tensor([0.0, 2.0]))
    assert after.compute() == pytest.approx({"r2": math.nan, "mse": 2.5, "mae": 1}, nan_ok=True)
    after.reset()
    after.update(torch.tensor([0.0, 2.0]), torch.tensor([0.0, 2.0]))
    assert after.compute()["r2"] == 1


def test_named_metrics_keep_a_bounded_amount():
    metrics, batch = (
        MetricSet(["accuracy", "r2"], scores="values"),
        (torch.randn(2**16), torch.ones(2**16)),
    )
    for _ in range(40):
        metrics.update(*batch)
    assert sum(tensor.numel() for tensor in leaves(metrics.state_dict())) <= 2**21


def test_a_set_can_be_pickled():
    metrics = MetricSet(["top1", bias, sk.f1_score, tm.Accuracy("binary")], scores="logits")
    metrics.update(torch.tensor([0.9, 0.1]), torch.tensor([1, 1]))
    assert pickle.loads(pickle.dumps(metrics)).compute() == metrics.compute()


def test_named_metrics_import_nothing_heavy():
    script = """
import sys, torch
from treadle.metrics import MetricSet
metrics = MetricSet(["classification", "auroc", "regression", "spearman"], scores="values")
metrics.update(torch.rand(9), torch.rand(9))
metrics.compute()
sys.exit(sorted({"torchmetrics", "sklearn", "pandas", "matplotlib"} & set(sys.modules)) or None)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
