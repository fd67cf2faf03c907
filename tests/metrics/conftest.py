import pytest

from treadle.metrics import MetricSet, metric_set


@pytest.fixture(scope="session")
def score():
    """Return a function that scores a set in batches of `size`, each as a piece of its own.

    The predictions are logits unless `scores` says otherwise.
    """

    def run(metrics, prediction, target, size=7, **options):
        batches = zip(prediction.split(size), target.split(size), strict=True)
        return run.batches(metrics, batches, **options)

    def batches(metrics, pairs, **options):
        chosen = MetricSet(metrics, **{"scores": "logits"} | options)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(metric_set, "_CHUNK_SIZE", 1)
            for prediction, target in pairs:
                chosen.update(prediction, target)
        return chosen.compute()

    run.batches = batches
    return run
