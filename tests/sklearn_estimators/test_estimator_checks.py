from sklearn.utils.estimator_checks import parametrize_with_checks

from treadle.sklearn import Classifier, Regressor

REASON = (
    "The default network's dropout draws a mask for each row, and float32 rounds differently. "
    "test_a_weight_equals_repeating_the_row compares another module, in float64."
)
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": REASON,
    "check_sample_weight_equivalence_on_sparse_data": REASON,
}
ESTIMATORS = [kind(epochs=8, module__width=16, module__depth=1) for kind in (Classifier, Regressor)]


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=lambda estimator: EXPECTED_FAILURES)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
