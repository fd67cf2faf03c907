"""Tables as pandas and polars give them: text, dates, gaps, and columns in any order."""

import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse, stats
from sklearn.metrics import mean_absolute_percentage_error, roc_auc_score
from torch import nn

import treadle as td
from treadle.sklearn import MLP, Classifier, Regressor
from treadle.sklearn.columns import Columns, as_frame
from treadle.sklearn.objective import Objective
from treadle.sklearn.scaling import RankScale
from treadle.sklearn.table_network import TableNetwork

RANDOM = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "size": RANDOM.normal(size=160).round(3),
        "count": pd.array(RANDOM.choice([1, 2, 3, None], 160), dtype="Int64"),
        "town": RANDOM.choice(["Ely", "Rye", None], 160),
        "grade": pd.Categorical(RANDOM.choice(["a", "b"], 160)),
        "member": pd.array(RANDOM.choice([True, False, None], 160), dtype="boolean"),
        "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(RANDOM.integers(99, size=160), "D"),
        "name": [f"person {number}" for number in range(160)],
    }
)
Y = TABLE["size"] + 2 * (TABLE["town"] == "Ely") + 2 * TABLE["count"].isna()
QUICK = {"epochs": 2, "random_state": 0}


@pytest.fixture(scope="module", params=[None, MLP])
def fitted(request):
    regressor = Regressor(request.param, epochs=25, random_state=0).fit(TABLE[:120], Y[:120])
    return pickle.loads(pickle.dumps(regressor))


def test_numbers_categories_and_gaps_are_learned(fitted):
    assert fitted.score(TABLE[120:], Y[120:]) > 0.8
    assert fitted.explain().splitlines()[1:] == [
        "number: size, count, member", "category: town, grade", "date: day", "ignored: name"
    ]  # fmt: skip


def test_every_form_of_a_table_gives_the_same_predictions(fitted):
    text = TABLE.to_csv(index=False)
    forms = [
        TABLE.iloc[:, ::-1].assign(more=1),
        TABLE.astype(object),
        TABLE.convert_dtypes(dtype_backend="pyarrow"),
        pl.from_pandas(TABLE),
        pd.read_csv(io.StringIO(text)),
        pd.read_csv(io.StringIO(text.replace(",", ", "))).rename(columns=str.strip),
        pl.read_csv(text.encode(), try_parse_dates=True),
        pl.read_csv(TABLE.to_csv(index=False, na_rep="NA").encode()),
    ]
    expected = fitted.predict(TABLE)
    for form in forms:
        np.testing.assert_allclose(fitted.predict(form), expected)
        np.testing.assert_allclose(fitted.predict(form[7:8]), expected[7:8])
        assert Columns(as_frame(form)[list(TABLE)], False).kinds == Columns(TABLE, False).kinds


def test_a_new_gap_is_the_median_and_unseen_categories_are_alike(fitted):
    gap = TABLE.assign(size=None, grade="y")
    median = TABLE.assign(size=TABLE["size"][:120].median(), grade=None)
    np.testing.assert_allclose(fitted.predict(gap), fitted.predict(median))


def test_identifiers_and_empty_columns_change_nothing():
    tables = TABLE.assign(empty=np.nan), TABLE.drop(columns="name")
    np.testing.assert_array_equal(*(Regressor(**QUICK).fit(x, Y).predict(x) for x in tables))


def test_categories_of_integers_survive_a_gap_and_integer_labels_are_names():
    x = pd.DataFrame({0: pd.Categorical([1, 2] * 10), 1: np.arange(20.0)})
    regressor = Regressor(**QUICK).fit(x, np.arange(20) % 2)
    found = regressor.predict(pd.DataFrame({1: [0, 1, 2], 0: [1.0, 2.0, np.nan]}))
    np.testing.assert_allclose(found[:2], regressor.predict(x[:2]))


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (["007", "010", "A1"], [7, 10, "A1"]),
        ([10, 20, 30], ["10.0", "20.0", "30.0"]),
        ([True, False, None], [1, 0, None]),
        (["true", "false", "maybe"], [True, False, "maybe"]),
        (pd.to_datetime(["2020-01-01", "2021-01-01", None]), ["2020-01-01", "2021-01-01", None]),
    ],
)
def test_a_category_is_recognized_in_another_type(first, later):
    x = pd.DataFrame({"code": pd.Categorical(list(first) * 5)})
    regressor = Regressor(**QUICK).fit(x, np.arange(15) % 3)
    found = regressor.predict(pd.DataFrame({"code": later}))
    np.testing.assert_allclose(found, regressor.predict(x[:3]))
    assert len(set(found)) == 3


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (["Ely", "Rye", None], [0, 1, None]),
        (["Ely", "Rye", "1"], pd.Categorical([0, 1, 2])),
        (["yes", "no", "no"], [True, False, False]),
        ([0, 1, 2], ["Ely", "Rye", None]),
    ],
)
def test_codes_in_place_of_labels_are_refused_and_so_is_the_reverse(first, later):
    x = pd.DataFrame({"town": pd.Categorical(first * 5)})
    regressor = Regressor(**QUICK).fit(x, np.arange(15) % 3)
    with pytest.raises(td.DataError, match=r"'town' of X holds .* in the first fit it held"):
        regressor.predict(pd.DataFrame({"town": later}))
    unseen = "Hay" if isinstance(first[0], str) else 7
    for fine in ([np.nan], [unseen], [first[0], "other"]):
        assert np.isfinite(regressor.predict(pd.DataFrame({"town": fine}))).all()


def test_codes_that_only_look_alike_stay_apart():
    columns = Columns(pd.DataFrame({"code": pd.Categorical(["1.1", "02", "002"])}), False)
    assert columns(pd.DataFrame({"code": ["1.10"]}))[0].tolist() == ["1.10"]
    assert columns(pd.DataFrame({"code": [2]}))[0].tolist() == ["2"]


def test_words_among_dates_become_categories():
    frame = pd.DataFrame({"paid": ["1970-01-03", "1970-01-11", "never"]})
    days, *_, words = Columns(frame, False)(frame).T.to_numpy()
    np.testing.assert_array_equal(days.astype(float), [2, 10, np.nan])
    assert words.tolist() == ["", "", "never"]


def test_durations_dates_and_gaps_held_as_objects():
    x = TABLE[["count", "day"]].assign(wait=TABLE["day"] - TABLE["day"].min())
    for frame, objects in [
        (x, x.astype(object)),
        *((x[[c]], x[[c]].astype(object).values) for c in x),
    ]:
        found = (Regressor(**QUICK).fit(form, Y).predict(form) for form in (frame, objects))
        np.testing.assert_allclose(*found)


@pytest.mark.parametrize(
    ("dtype", "labels"), [("boolean", [False, True]), ("Int64", [1, 2**53 + 1])]
)
def test_nullable_labels_keep_their_type(dtype, labels):
    classifier = Classifier(**QUICK).fit(TABLE, pd.Series(labels * 80, dtype=dtype))
    np.testing.assert_array_equal(classifier.classes_, np.array(labels), strict=True)


def test_columns_of_a_later_target_are_matched_by_name():
    y = pd.DataFrame({"a": Y, "b": -Y})
    found = (
        Regressor(**QUICK).fit(TABLE, y, X_val=TABLE, y_val=later).partial_fit(TABLE, later)
        for later in (y, y[["b", "a"]])
    )
    np.testing.assert_array_equal(*(each.predict(TABLE) for each in found))


def test_rows_of_no_weight_do_not_decide_what_a_column_holds():
    x = TABLE.assign(size=TABLE["size"].astype(object).mask(TABLE.index >= 120, "broken"))
    weighted = Regressor(**QUICK).fit(x, Y, sample_weight=TABLE.index < 120)
    alone = Regressor(**QUICK).fit(x[:120], Y[:120])
    np.testing.assert_array_equal(weighted.predict(TABLE), alone.predict(TABLE))


@pytest.mark.parametrize("factor", [1, 0.25])
def test_without_dropout_a_weight_equals_repeating_the_row(factor):
    x, counts = TABLE.drop(columns="name"), np.arange(160) % 3
    regressor = Regressor(batch_size=None, early_stopping=False, module__dropout=0, **QUICK)
    weighted = regressor.fit(x, Y, factor * counts).predict(x)
    repeated = regressor.fit(x.loc[x.index.repeat(counts)], Y.repeat(counts)).predict(x)
    np.testing.assert_allclose(weighted, repeated, atol=1e-4)


def test_ranks_stay_finite_and_ordered_under_extreme_weights():
    column = np.arange(50.0)[:, None]
    for weights in (np.logspace(-300, 0), np.logspace(0, -300)):
        scaled = RankScale(column, 1, weights)(column)[:, 0]
        assert np.isfinite(scaled).all()
        assert (np.diff(scaled) > 0).all()


def test_words_among_numbers_become_categories():
    frame = pd.DataFrame({"rooms": ["1", "2.5", "3", "many", None]})
    numbers, words = Columns(frame, False)(frame).T.to_numpy()
    np.testing.assert_array_equal(numbers.astype(float), [1, 2.5, 3, np.nan, np.nan])
    assert words.tolist() == ["", "", "", "many", ""]


def test_rows_of_text_in_a_list():
    classifier = Classifier(epochs=20, random_state=0).fit([["a"], ["b"]] * 5, [0, 1] * 5)
    assert classifier.predict([["b"], ["a"]]).tolist() == [1, 0]


def test_an_embedding_gets_its_indices_and_nothing_else():
    module, indices = nn.Sequential(nn.Embedding(3, 1), nn.Flatten()), np.arange(160) % 3
    regressor = Regressor(module, **QUICK)
    frames = pd.DataFrame({"a": indices}), pd.DataFrame({"a": pd.Categorical(indices)})
    np.testing.assert_array_equal(*(regressor.fit(x, Y).predict(x) for x in frames))
    with pytest.raises(td.DataError, match="'a' of X has NaN"):
        regressor.predict(pd.DataFrame({"a": [np.nan]}))
    with pytest.raises(td.DataError, match="OrdinalEncoder"):
        regressor.fit(TABLE[["grade"]], Y)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(columns="town"), "missing:\n- town"),
        (TABLE.assign(size="large"), "'size' of X holds 'large', but held numbers"),
        (TABLE.assign(day="01/02/2020"), "'day' of X holds '01/02/2020', but held dates"),
        (TABLE.assign(size=np.inf), "'size' of X has infinity"),
        (TABLE.assign(town=[[1]] * 160), "'town' of X holds lists"),
    ],
)
def test_a_bad_column_is_named(fitted, table, message):
    with pytest.raises(td.DataError, match=message):
        fitted.predict(table)


def test_what_cannot_be_read_is_reported():
    with pytest.raises(td.DataError, match="TfidfVectorizer"):
        Regressor().fit(TABLE[["name"]], Y)
    with pytest.raises(td.DataError, match=r"has NaN.*SimpleImputer"):
        Regressor().fit(sparse.csr_array([[np.nan], [1]]), [0, 1])
    with pytest.warns(td.TreadleWarning, match="'price' of X holds text such as '1,000'"):
        Columns(pd.DataFrame({"price": [f"{n:,}" for n in range(1000, 1030)] + ["ask"]}), False)


def test_a_validation_set_decides_the_stop_and_nothing_else():
    y, settings = Y > 1, {"epochs": 6, "random_state": 0}
    train, valid = (TABLE[:120], y[:120]), {"X_val": TABLE[120:], "y_val": ~y[120:]}
    stopped = Classifier(monitor="auroc", **settings).fit(*train, **valid)
    scores = stopped.history_.epochs["valid_auroc"]
    found = roc_auc_score(valid["y_val"], stopped.predict_proba(valid["X_val"])[:, 1])
    assert found == pytest.approx(scores.max())
    assert found > scores.iloc[-1]
    watched, alone = (
        Classifier(early_stopping=False, **settings).fit(*train, **given) for given in (valid, {})
    )
    assert "valid_loss" in watched.history_.epochs
    np.testing.assert_array_equal(watched.predict_proba(TABLE), alone.predict_proba(TABLE))


@pytest.mark.parametrize("members", [1, 2])
def test_a_monitor_sees_the_target_in_its_own_units(members):
    y, metric = 100 + 3 * Y, mean_absolute_percentage_error
    regressor = Regressor(monitor=metric, n_members=members, **QUICK)
    regressor.fit(TABLE, y, X_val=TABLE, y_val=y)
    best = [each.epochs[f"valid_{metric.__name__}"].min() for each in regressor.histories_]
    if members == 1:
        assert best[0] == pytest.approx(metric(y, regressor.predict(TABLE)), rel=1e-4)
    else:
        assert regressor.explain().startswith("2 members vectorised")
        assert max(best) < metric(y, np.full(160, y.mean()))


def test_a_monitor_gets_a_row_of_a_rare_class():
    classifier = Classifier(monitor="auroc", **QUICK).fit(TABLE, TABLE.index < 4)
    assert classifier.history_.epochs["valid_auroc"].notna().all()


@pytest.mark.parametrize("outliers", [[99999], [-999], [-1e9, 1e9, 1e12]])
def test_outliers_leave_the_other_values_their_ranks(outliers):
    column = np.r_[TABLE["size"], outliers][:, None]
    expected = stats.norm.ppf((stats.rankdata(column) - 0.5) / len(column))
    np.testing.assert_allclose(RankScale(column, 1)(column)[:160, 0], expected[:160], atol=0.6)


def test_members_of_the_default_are_vectorised():
    several = Regressor(n_members=2, **QUICK).fit(TABLE, Y)
    assert several.explain().startswith("2 members vectorised")


@pytest.mark.parametrize("loss", [nn.MSELoss(), nn.MSELoss(reduction="sum")])
def test_heads_train_alone_and_predict_together(loss):
    x, y = torch.randn(9, 2), torch.randn(9, 1)
    network = TableNetwork(x.numpy(), [], 1, dropout=0, detail=0.1)
    task = Objective(loss, 1, False, "values")
    each = network.each_head(x)
    expected = torch.stack([loss(head, y) for head in each]).mean()
    torch.testing.assert_close(task(network, (x, y)).loss, expected)
    weights = torch.rand(9)
    weighted = ((each - y).square() * weights[:, None]).mean()
    torch.testing.assert_close(task(network, (x, y, weights)).loss, weighted)
    torch.testing.assert_close(task(network.eval(), (x, y)).loss, loss(each.mean(0), y))


def test_a_loss_of_ones_own_trains_the_default_as_torchs_does():
    own, torchs = (
        Regressor(loss=loss, scale=True, **QUICK).fit(TABLE, Y).predict(TABLE)
        for loss in (lambda a, b: (a - b).square().mean(), F.mse_loss)
    )
    np.testing.assert_allclose(own, torchs, atol=1e-3)


@settings(max_examples=30)
@given(st.lists(st.sampled_from([-1e12, -3.0, 0.0, 0.0, 0.5, 7.0]), min_size=1, max_size=10))
def test_a_short_column_is_scaled_to_its_normal_scores(values):
    column = np.array(values)[:, None]
    expected = stats.norm.ppf((stats.rankdata(values) - 0.5) / len(values))
    np.testing.assert_allclose(RankScale(column, 1)(column)[:, 0], expected, atol=1e-12)
