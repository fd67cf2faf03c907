import copy
import os
import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

import treadle as td
from treadle.sklearn import MLP, Classifier, Regressor

X = np.random.default_rng(0).normal(size=(90, 3))
Y = X @ [1.0, -2.0, 0.5] + np.random.default_rng(1).normal(size=90)
LABELS = np.digitize(X[:, 0], [-0.5, 0.5])
QUICK = {"epochs": 3, "random_state": 0}
CONVERGED = {"optimizer": "lbfgs", "lr": 1, "schedule": None, "batch_size": None, "epochs": 4}


def linear(n_features, n_outputs):
    return nn.Linear(n_features, n_outputs, dtype=torch.float64)


def test_a_clone_of_a_fitted_estimator_is_unfitted():
    fitted = Regressor(module__width=5, **QUICK).fit(X, Y)
    fresh = clone(fitted)
    with pytest.raises(NotFittedError):
        fresh.predict(X)
    assert not hasattr(fresh, "module_")
    assert "module__width=5" in repr(fresh)
    np.testing.assert_array_equal(fresh.fit(X, Y).predict(X), fitted.predict(X))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_pickle_made_on_a_gpu_loads_without_one(tmp_path):
    path = tmp_path / "regressor.pickle"
    path.write_bytes(pickle.dumps(Regressor(device="cuda", **QUICK).fit(X, Y)))
    code = "import pickle, sys; pickle.load(open(sys.argv[1], 'rb')).predict([[0, 0, 0]])"
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.run([sys.executable, "-c", code, path], env=hidden).returncode == 0


def test_an_estimator_whose_device_is_gone_predicts_on_the_cpu():
    fitted = Regressor(device="cpu", **QUICK).fit(X, Y)
    expected = fitted.predict(X)
    with pytest.warns(td.TreadleWarning, match="on the CPU"):
        np.testing.assert_array_equal(fitted.set_params(device="cuda:99").predict(X), expected)


@pytest.mark.parametrize("names", [["pear", "apple", "fig"], [9, 3, 7]])
def test_labels_come_back_as_they_went_in(names):
    y = np.array(names)[LABELS]
    fitted = Classifier(MLP, epochs=20, random_state=0).fit(X, y)
    assert fitted.classes_.tolist() == sorted(names)
    assert fitted.predict(X).dtype == y.dtype
    assert (fitted.classes_[fitted.predict_proba(X).argmax(1)] == y).mean() > 0.9


@pytest.mark.parametrize("shape", [(90,), (90, 1), (90, 2), (90, 2, 2)])
def test_predictions_have_the_shape_of_the_target(shape):
    assert Regressor(**QUICK).fit(X, np.resize(Y, shape)).predict(X).shape == shape


def test_units_and_offsets_make_no_difference():
    y = np.stack([Y, X[:, 0]], 1)
    plain = Regressor(**QUICK).fit(X, y).predict(X)
    far = X * [1e-6, 1, 1e6] + [0, 1e9, 0]
    moved = Regressor(**QUICK).fit(far, y * [1e-5, 1] + [0, 1e9]).predict(far)
    np.testing.assert_allclose((moved - [0, 1e9]) / [1e-5, 1], plain, atol=1e-3)


def test_training_equals_a_plain_loop_and_leaves_the_instance_alone():
    module = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    reference, before = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    settings = {"lr": 0.01, "weight_decay": 0.2, "schedule": None, "batch_size": None}
    fitted = Regressor(module, epochs=5, **settings).fit(X, Y)
    x, y = (torch.tensor((v - v.mean(0)) / v.std(0)) for v in (X, Y))
    optimizer = torch.optim.AdamW(reference.parameters(), lr=0.01, weight_decay=0.2)
    for _ in range(5):
        optimizer.zero_grad()
        F.mse_loss(reference(x)[:, 0], y).backward()
        optimizer.step()
    expected = reference(x).detach()[:, 0].numpy() * Y.std() + Y.mean()
    np.testing.assert_allclose(fitted.predict(X), expected, atol=1e-9)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("kind", "y"), [(Regressor, Y), (Classifier, LABELS)])
def test_a_weight_equals_repeating_the_row(kind, y, form):
    counts = np.arange(90) % 3
    estimator = kind(linear, batch_size=None, **QUICK)
    weighted = clone(estimator).fit(form(X), y, sample_weight=counts)
    repeated = clone(estimator).fit(form(X.repeat(counts, 0)), y.repeat(counts))
    torch.testing.assert_close(weighted.module_.state_dict(), repeated.module_.state_dict())
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-9)


@pytest.mark.parametrize("loss", [None, nn.MSELoss()])
def test_weighted_least_squares(loss):
    weights = np.linspace(0, 5, 90)
    ours = Regressor(linear, loss=loss, random_state=0, **CONVERGED).fit(X, Y, weights)
    theirs = LinearRegression().fit(X, Y, weights)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-3)


@pytest.mark.parametrize("class_weight", ["balanced", {"high": 4}])
@pytest.mark.parametrize("outputs", [1, 2])
def test_class_weights_match_logistic_regression(class_weight, outputs):
    y = np.where(Y > 1, "high", "low")
    ours = Classifier(linear, module__n_outputs=outputs, class_weight=class_weight, **CONVERGED)
    theirs = LogisticRegression(C=1e12, tol=1e-9, class_weight=class_weight).fit(X, y)
    found = ours.set_params(random_state=0).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(found, theirs.predict_proba(X), atol=2e-3)


def test_several_labels():
    fitted = Classifier(epochs=20, random_state=0).fit(X, X > 0)
    assert fitted.predict(X).dtype == bool
    assert (fitted.predict(X) == (X > 0)).mean() > 0.9


def test_sparse_equals_dense():
    table = np.column_stack([X + 1e4, np.eye(3)[LABELS]])
    dense = Regressor(MLP, **QUICK).fit(table, Y).predict(table)
    fitted = Regressor(**QUICK).fit(sparse.csc_matrix(table), Y)
    np.testing.assert_allclose(fitted.predict(sparse.coo_array(table)), dense, atol=1e-4)


def test_inputs_of_more_dimensions():
    images = np.random.default_rng(0).integers(200, size=(60, 2, 4, 4), dtype=np.uint8)
    y = np.arange(60) % 2
    images[:, 0] += (50 * y).astype(np.uint8)[:, None, None]
    for module in (None, nn.Sequential(nn.Conv2d(2, 2, 3), nn.Flatten(), nn.LazyLinear(2))):
        fitted = Classifier(module, epochs=20, random_state=0).fit(images, y)
        assert fitted.score(images, y) > 0.85
        with pytest.raises(td.DataError, match=r"shape \(2, 4, 3\)"):
            fitted.predict(images[..., :3])


def test_indices_reach_an_embedding_unscaled():
    module = nn.Sequential(nn.Embedding(3, 3), nn.Flatten())
    fitted = Classifier(module, lr=0.5, epochs=10, random_state=0).fit(LABELS[:, None], LABELS)
    assert fitted.predict([[2], [0], [1]]).tolist() == [2, 0, 1]


def test_a_target_stays_in_its_units_where_the_loss_or_the_module_needs_that():
    counts = np.full(90, 5.0) + np.arange(90) % 2 * 2
    poisson = Regressor(linear, loss=F.poisson_nll_loss, lr=0.1, random_state=0, weight_decay=0)
    assert np.exp(poisson.fit(X, counts).predict(X)).mean() == pytest.approx(6, abs=0.2)
    positive = Regressor(nn.Sequential(nn.Linear(3, 1), nn.Softplus()), **QUICK).fit(X, counts)
    assert positive.predict(X).min() < 5


def test_early_stopping_ends_on_the_best_weights_and_scales_by_the_training_rows():
    seen = {}

    class Spy(td.Callback):
        def after_batch(self, trainer):
            seen["valid"] = trainer.state.batch

    noise = np.random.default_rng(2).normal(size=90)
    fitted = Regressor(MLP, early_stopping=True, validation_fraction=0.2, patience=3)
    epochs = fitted.set_params(callbacks=[Spy()], random_state=0).fit(X, noise).history_.epochs
    assert len(epochs) == epochs["valid_loss"].idxmin() + 4 < 60
    x, y = seen["valid"]
    assert len(y) == 18
    assert F.mse_loss(fitted.module_(x), y).item() == pytest.approx(epochs["valid_loss"].min())
    held = np.abs(fitted._scaled_features(X)[:, :1] - x[:, 0].numpy()).argmin(0)
    np.testing.assert_allclose(fitted._feature_scale.centre, np.delete(X, held, 0).mean(0))


def test_the_split_leaves_every_class_a_row_to_train_on():
    y = np.r_[np.zeros(89), 1]
    fitted = Classifier(early_stopping=True, validation_fraction=0.9, epochs=30, random_state=0)
    assert fitted.set_params(patience=30).fit(X, y).predict_proba(X[-1:])[0, 1] > 0.05


def test_partial_fit_and_warm_start_go_on_exactly_even_through_a_pickle():
    estimator = Classifier(schedule=None, module__dropout=0.2, epochs=4, random_state=0)
    whole = clone(estimator).fit(X, LABELS)
    stepwise = clone(estimator)
    for _ in range(4):
        stepwise = pickle.loads(pickle.dumps(stepwise.partial_fit(X, LABELS, classes=[2, 0, 1])))
    warm = clone(estimator).set_params(epochs=2, warm_start=True).fit(X, LABELS).fit(X, LABELS)
    for other in (stepwise, warm):
        np.testing.assert_array_equal(other.predict_proba(X), whole.predict_proba(X))
        assert other.history_.epochs["epoch"].tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("weights", [None, np.arange(90) % 3])
def test_members_are_averaged_and_the_first_is_the_lone_model(weights):
    alone = Classifier(linear, early_stopping=True, **QUICK)
    several = clone(alone).set_params(n_members=3).fit(X, LABELS, weights)
    alone.fit(X, LABELS, weights)
    torch.testing.assert_close(several.module_.state_dict(), alone.module_.state_dict())
    assert len({history.rows[-1]["valid_loss"] for history in several.histories_}) == 3
    x = torch.tensor(several._scaled_features(X))
    mean = torch.stack([member(x).softmax(1) for member in several.members_]).mean(0)
    np.testing.assert_allclose(several.predict_proba(X), mean.detach())


def test_members_give_a_spread_and_go_on_through_a_pickle():
    estimator = Regressor(n_members=3, schedule=None, scale="features", epochs=2, random_state=0)
    estimator.set_params(module__dropout=0)  # A fit's first update draws its own masks.
    whole = clone(estimator).fit(X, Y)
    x = torch.tensor(whole._scaled_features(X)).float()
    each = torch.cat([member(x) for member in whole.members_], 1).detach()
    stepwise = pickle.loads(pickle.dumps(estimator.partial_fit(X, Y))).partial_fit(X, Y)
    found = stepwise.predict(X, return_std=True)
    np.testing.assert_allclose(found, [each.mean(1), each.std(1)], atol=1e-4)


def test_a_member_that_diverges_is_dropped():
    biases = iter([0, np.inf, 1])

    def make():
        module = nn.Linear(3, 1)
        nn.init.constant_(module.bias, next(biases))
        return module

    with pytest.warns(td.TreadleWarning, match="Member 1 diverged"):
        fitted = Regressor(make, n_members=3, **QUICK).fit(X, Y)
    assert len(fitted.partial_fit(X, Y).members_) == 2
    assert np.isfinite(fitted.predict(X)).all()


def test_settings_may_change_between_warm_fits():
    fitted = Regressor(warm_start=True, schedule=None, **QUICK).fit(X, Y)
    fitted.set_params(lr=1e-4, weight_decay=1e4).fit(X, Y)
    assert fitted.predict(X).std() < 0.01
    assert fitted.set_params(optimizer="sgd", weight_decay=0).fit(X, Y).history_.step_count == 27


@pytest.mark.parametrize("verb", ["fit", "partial_fit"])
@pytest.mark.parametrize(
    ("name", "value"), [("module__width", 9), ("module__depth", 1), ("module", nn.Identity)]
)
def test_a_fit_that_goes_on_refuses_another_module(verb, name, value):
    fitted = Regressor(warm_start=True, module__width=8, **QUICK).fit(X, Y)
    fitted = pickle.loads(pickle.dumps(fitted))
    getattr(fitted.set_params(module__width=np.int64(8)), verb)(X, Y)
    with pytest.raises(td.SettingError, match=f"{name} was .* fit a clone"):
        getattr(fitted.set_params(**{name: value}), verb)(X, Y)


def test_a_cold_fit_takes_another_module_and_goes_on_from_it():
    fitted = Regressor(module__width=8, **QUICK).fit(X, Y).set_params(module__width=9).fit(X, Y)
    assert fitted.partial_fit(X, Y).module_.weights[0].shape[-1] == 9


def test_a_compiled_fit_equals_an_eager_one(quick_compiler, compiles, caplog):
    eager = Classifier(class_weight={0: 3}, batch_size=30, module__depth=1, **QUICK)
    eager.set_params(module__dropout=0)  # The tiers draw different masks.
    compiled = clone(eager).set_params(compile=True).fit(X, LABELS)
    assert compiles
    assert "cannot compile" not in caplog.text
    assert compiled.explain().startswith("whole step compiled")
    expected = eager.fit(X, LABELS).predict_proba(X)
    np.testing.assert_allclose(compiled.predict_proba(X), expected, atol=1e-4)


def test_a_fit_leaves_the_global_generators_alone():
    state = torch.get_rng_state()
    Regressor(linear, **QUICK).fit(X, Y).predict(X)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_grid_search_in_other_processes():
    pipeline = make_pipeline(StandardScaler(), Regressor(MLP, epochs=10, random_state=0))
    grid = {"regressor__module__width": [16], "regressor__lr": [1e-6, 3e-2]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2).fit(X, Y)
    assert search.best_params_["regressor__lr"] == 3e-2
    assert search.best_estimator_[-1].module_.layers[0].out_features == 16


def test_the_sizes_that_a_partial_has_are_kept():
    fitted = Classifier(partial(linear, n_outputs=1), **QUICK).fit(X, Y > 0)
    assert fitted.module_.out_features == 1


def test_importing_treadle_imports_neither_scikit_learn_nor_optuna():
    code = "import sys, treadle; sys.exit('sklearn' in sys.modules or 'optuna' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("options", [{"weight": torch.tensor([1.0, 9.0])}, {"reduction": "sum"}])
def test_a_torch_losss_own_options_give_its_value_on_the_whole_set(options):
    x, y = torch.linspace(-1, 1, 23)[:, None], torch.arange(23) // 18
    module, loss = nn.Linear(1, 2), nn.CrossEntropyLoss(**options)
    classifier = Classifier(
        module, loss=loss, lr=0, schedule=None, epochs=1, batch_size=4, scale=False
    )
    found = classifier.fit(x.numpy(), y.numpy()).history_.rows[0]["train_loss"]
    assert found == pytest.approx(loss(module(x), y).item(), rel=1e-5)


def test_adamw_has_one_default_decay_however_it_is_named():
    first, *others = (
        Regressor(epochs=1, optimizer=name, random_state=0).fit(X, Y).predict(X).tolist()
        for name in ("adamw", "AdamW", torch.optim.AdamW)
    )
    assert others == [first, first]


@pytest.mark.parametrize("members", [1, 2])
@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, partial(partial, F.cross_entropy)])
def test_a_losss_weights_follow_the_module_and_the_users_stay_as_given(kind, members):
    x, y = np.linspace(-1, 1, 23)[:, None], np.arange(23) // 18
    wide, narrow = (
        Classifier(loss=kind(weight=weight), epochs=1, n_members=members, random_state=0).fit(x, y)
        for weight in (torch.tensor([1.0, 9.0]).double(), torch.tensor([1.0, 9.0]))
    )
    assert wide.predict_proba(x).tolist() == narrow.predict_proba(x).tolist()
    kept = getattr(wide.loss, "keywords", None) or wide.loss.state_dict()
    assert (kept["weight"].dtype, kept["weight"].is_cpu) == (torch.float64, True)


@pytest.mark.parametrize(("members", "compiled"), [(1, False), (2, False), (1, True)])
def test_a_masked_loss_of_ones_own_gives_its_value_on_the_whole_set(
    members, compiled, quick_compiler
):
    def of_positives(scores, target):
        mask = target > 0
        return ((scores - target) ** 2 * mask).sum() / mask.sum().clamp(min=1)

    module, settings = linear(3, 1), {"lr": 0, "schedule": None, "epochs": 1, "batch_size": 9}
    regressor = Regressor(
        module, loss=of_positives, scale=False, n_members=members, compile=compiled, **settings
    )
    found = regressor.fit(X, Y).history_.rows[0]["train_loss"]
    whole = of_positives(module(torch.tensor(X)), torch.tensor(Y)[:, None])
    assert found == pytest.approx(whole.item())
