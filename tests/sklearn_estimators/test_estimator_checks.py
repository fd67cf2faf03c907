from sklearn.utils.estimator_checks import parametrize_with_checks

from treadle.sklearn import Classifier, Regressor

ROUNDING = (
    "The check's tolerance of 1e-7 is the size of float32 rounding, so it passes only by chance. "
    "test_a_weight_equals_repeating_the_row makes the comparison in float64."
)
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": ROUNDING,
    "check_sample_weight_equivalence_on_sparse_data": ROUNDING,
}
ESTIMATORS = [kind(epochs=8, module__width=16, module__depth=1) for kind in (Classifier, Regressor)]


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=lambda estimator: EXPECTED_FAILURES)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
