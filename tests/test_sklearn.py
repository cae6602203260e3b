import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from lit_ctr import DNN, FM, LR, from_pretrained
from lit_ctr.data import synthetic_clicks, synthetic_tables
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sklearn import CTRClassifier
from tests.helpers import make_click_frame, train_model

TRAINER_OPTIONS = {"max_epochs": 2, "accelerator": "cpu", "precision": "32-true"}
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": "repeated rows give the same loss, but in other batches",
}


class HighLearningRateLR(LR):
    def __init__(self, lr=0.1, **kwargs):
        super().__init__(lr=lr, **kwargs)


def make_classifier(model=None, **options):
    return CTRClassifier(model or LR(lr=0.1), trainer_options=TRAINER_OPTIONS, **options)


def make_dataset(row_count=600, seed=0):
    frame = make_click_frame(row_count, seed)
    return frame.drop("click"), frame["click"].to_numpy()


@pytest.mark.slow
@parametrize_with_checks(
    [make_classifier(HighLearningRateLR)],
    expected_failed_checks=lambda _: EXPECTED_FAILURES,
    xfail_strict=True,
)
def test_classifier_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_classifier_works_in_pipeline_cross_validation_and_grid_search():
    X, y = make_dataset(6000)
    X = X.to_pandas().set_axis(np.arange(6000)[::-1])  # Labels align by position, not by the pandas index.
    pipeline = make_pipeline(FunctionTransformer(lambda table: table.drop(columns="slot")), make_classifier())
    assert cross_val_score(pipeline, X, y, cv=2, scoring="roc_auc").min() > 0.58
    models = [LR(lr=0.0), LR(lr=0.1)]
    search = GridSearchCV(
        make_classifier(), {"model": models}, cv=2, scoring="roc_auc", error_score="raise"
    ).fit(X, y)
    assert search.best_index_ == 1
    assert models[1].encoder is None


@pytest.mark.slow
def test_table_types_and_the_saved_model_give_equal_predictions():
    X, y = make_dataset()
    X = X.rename({"device": "Label", "age_band": "weight"})
    first, *others = (make_classifier().fit(table, y, 1 + y) for table in (X, X.to_pandas(), X.to_arrow()))
    for other in others:
        np.testing.assert_allclose(other.predict_proba(X), first.predict_proba(X), atol=1e-6)
    assert {"Label", "weight"} <= set(first.model_.encoder.input_columns)
    first.model_.save_pretrained("saved")
    np.testing.assert_allclose(from_pretrained("saved").predict(X), first.predict_proba(X)[:, 1], atol=1e-6)


def test_fit_accepts_catboost_arguments_and_computes_feature_importances():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.random(1200), "b": rng.integers(6, size=1200), "c": "x", "d": None})
    table["d"] = rng.choice(["u", "v", None], 1200)
    X, y = table.to_numpy(), np.where(rng.random(1200) < 0.25 + table["b"] % 2 / 2, "yes", "no")
    options = {"cat_features": [1], "early_stopping_rounds": 50, "verbose": False}
    classifier = make_classifier(FM(lr=0.05)).fit(X[:800], y[:800], eval_set=(X[800:], y[800:]), **options)
    auc = roc_auc_score(y[800:], classifier.predict_proba(X[800:])[:, 1])
    assert classifier.model_.record["metrics"]["val_auc"] == pytest.approx(auc, abs=1e-4)
    assert auc > 0.7
    assert list(classifier.model_.encoder.settings.categorical) == ["x1"]
    assert classifier.feature_importances_.sum() == pytest.approx(1)
    assert (classifier.feature_importances_.argmax(), classifier.feature_importances_[2]) == (1, 0)


@pytest.mark.slow
def test_sample_weight_shifts_the_probabilities():
    X, y = make_dataset()
    unweighted, weighted = (
        make_classifier().fit(X, y, weight).predict_proba(X)[:, 1].mean() for weight in (None, 1 + 4 * y)
    )
    assert weighted > unweighted + 0.15


@pytest.mark.slow
def test_invalid_arguments_raise():
    X, y = make_dataset()
    with pytest.raises(SettingsError, match="`categorical` has the column index 99"):
        make_classifier(categorical=[99]).fit(X, y)
    with pytest.raises(SettingsError, match="is trained"):
        make_classifier(train_model(LR())).fit(X, y)
    with pytest.raises(DataError, match="eval_set"):
        make_classifier().fit(X, y, eval_set=(X, y + 1))
    with pytest.raises(ValueError, match="feature names"):
        make_classifier().fit(X, y).predict(X.select(pl.exclude("slot")))


@pytest.mark.slow
def test_predict_with_time_and_feature_tables_needs_no_labels():
    frame = synthetic_clicks(4500, items=20, days=range(3)).frame
    X, y = frame.select("time", "user_id", "item_id", "slot"), frame["click"]
    options = {"time": "time", "history": {"user_id": "item_id"}, "position": "slot"}
    classifier = make_classifier(tables=synthetic_tables(items=20, days=range(3)), **options).fit(
        X[:3000], y[:3000]
    )
    assert classifier.model_.encoder.point_in_time_view
    assert roc_auc_score(y[3000:], classifier.predict_proba(X[3000:])[:, 1]) > 0.6
    assert classifier.feature_importances_.argmax() == 2

    contributions, probabilities = classifier.predict_contributions(X[-3:]), classifier.predict_proba(X[-3:])
    assert contributions.columns == [*X.columns, "bias"]
    assert contributions["slot"].to_list() == [0, 0, 0]
    expected = np.log(probabilities[:, 1] / probabilities[:, 0])
    np.testing.assert_allclose(contributions.sum_horizontal(), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"time": "time", "refit": True}, {"time": False, "refit": True}])
def test_eval_set_labels_do_not_affect_predictions(options):
    frame = synthetic_clicks(1500, items=20, days=range(3)).frame
    X, y = frame.select("time", "user_id", "item_id"), frame["click"].to_numpy()
    predictions = []
    for y_val in (y[1000:], np.random.default_rng(0).permutation(y[1000:])):
        # One epoch leaves no checkpoint to select, so without calibration y_val has no legitimate effect.
        classifier = CTRClassifier(
            LR(lr=0.1, calibrate=False), trainer_options=TRAINER_OPTIONS | {"max_epochs": 1}, **options
        )
        classifier.fit(X[:1000], y[:1000], eval_set=[(X[1000:], y_val)])
        predictions.append(classifier.predict_proba(X[1000:])[:, 1])
    np.testing.assert_array_equal(*predictions)
    classifier.model_.save_pretrained("saved")
    np.testing.assert_allclose(from_pretrained("saved").predict(X[1000:]), predictions[0], atol=1e-6)
    if options.get("time") is not False:
        assert classifier.model_.observe(frame[1000:].rename({"click": "label"})) == 500


def test_list_rows_keep_vectors_large_ids_and_missing_values():
    X = [
        ["a", [1, 2], 2**60 + 1, 1, pd.NaT],
        (np.nan, np.array([0.5, 1.5]), np.int64(2), pd.NA, np.datetime64("2024-01-02", "ns")),
        [pd.NA, np.nan, None, 0.5, pd.Timestamp("2024-01-03")],
    ]
    expected = [
        ("a", [1, 2], 2**60 + 1, 1, None),
        (None, [0.5, 1.5], 2, None, pd.Timestamp("2024-01-02")),
        (None, None, None, 0.5, pd.Timestamp("2024-01-03")),
    ]
    assert CTRClassifier()._validate_features(X, reset=True).rows() == expected
    with pytest.raises(DataError, match="Row 1 of X has 1 values"):
        CTRClassifier().fit([[1, 2], [1]], [0, 1])


def test_fit_learns_from_a_vector_in_list_rows_and_accepts_pd_na_in_an_array():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(600, 4))
    y = vectors[:, 0] + rng.normal(size=600) > 0
    X = [[index % 5 or pd.NA, vector] for index, vector in enumerate(vectors)]
    classifier = make_classifier(categorical=np.array([True, False]), batch_size=32).fit(X, y)
    probabilities = classifier.predict_proba(X)
    assert roc_auc_score(y, probabilities[:, 1]) > 0.75
    np.testing.assert_array_equal(classifier.predict_proba(pd.DataFrame(X).to_numpy()), probabilities)


@pytest.mark.parametrize(
    "selector",
    [
        np.int64(1),
        np.array([1]),
        [False, True, False],
        np.arange(3) == 1,
        pd.Series([False, True, False]),
        {1},
    ],
)
def test_column_selector_accepts_masks_and_numpy_integers(selector):
    classifier = CTRClassifier(categorical=selector, group=np.int64(2))
    table = classifier._validate_features(np.ones((2, 3)), reset=True)
    resolved = classifier._resolve_column_parameters(table, cat_features=None)
    assert (resolved["categorical"], resolved["group"]) == (["x1"], "x2")


@pytest.mark.parametrize(("selector", "message"), [([True], "mask of length 1"), ([1.0], "got 1.0")])
def test_invalid_column_selector_raises(selector, message):
    with pytest.raises(SettingsError, match=message):
        CTRClassifier(ignore=selector).fit(np.ones((2, 3)), [0, 1])


@pytest.mark.parametrize("model", ["FM", FM, FM(embedding_dim=4)], ids=["name", "class", "instance"])
def test_nested_model_parameters_can_be_set_and_cloned(model):
    original_parameters = CTRClassifier(model).get_params()
    classifier = clone(CTRClassifier(model).set_params(model__lr=np.float64(0.25)))
    parameters = classifier.get_params()
    assert parameters == original_parameters | {"model": classifier.model, "model__lr": 0.25}
    assert CTRClassifier(model).get_params()["model__lr"] is None
    assert isinstance(classifier.set_params(model__lr=0.5, model="LR").model, LR)
    with pytest.raises(ValueError, match="Invalid parameter 'model__rl'"):
        classifier.set_params(model__rl=0.1)


@pytest.mark.slow
def test_grid_search_selects_best_nested_model_parameter():
    X, y = make_dataset(2000)
    grid = {"model__lr": np.array([0.0, 0.1])}
    search = GridSearchCV(make_classifier("LR"), grid, cv=2, scoring="roc_auc", error_score="raise")
    assert search.fit(X, y).best_estimator_.model_.hyperparameters["lr"] == 0.1


def test_failed_fit_leaves_the_estimator_unchanged(monkeypatch):
    X, y = make_dataset()
    classifier = make_classifier(random_state=np.random.RandomState(0)).fit(X, y)
    attributes, generator = dict(vars(classifier)), copy.deepcopy(classifier.random_state)
    unfitted = clone(classifier)
    monkeypatch.setattr(LR, "training_step", lambda *_: 1 / 0)
    for estimator in (classifier, unfitted):
        with pytest.raises(ZeroDivisionError):
            estimator.fit(X.select("price").to_numpy(), np.where(y, "yes", "no"))
    assert vars(classifier).keys() == attributes.keys()
    assert all(getattr(classifier, name) is value for name, value in attributes.items())
    assert classifier.random_state.rand() == generator.rand()
    with pytest.raises(NotFittedError):
        unfitted.predict(X)


@pytest.mark.slow
def test_random_state_is_reproducible_across_threads():
    X, y = make_dataset()

    def fit_and_predict(seed):
        model = DNN(hidden_units=[8], dropout=0.5)
        return make_classifier(model, random_state=seed, batch_size=32).fit(X, y).predict_proba(X)

    expected = [fit_and_predict(seed) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as executor:
        np.testing.assert_array_equal(list(executor.map(fit_and_predict, (0, 1))), expected)


def test_fit_on_lazy_frame_raises():
    with pytest.raises(DataError, match=r"X is a LazyFrame.*collect\(\)"):
        CTRClassifier().fit(pl.LazyFrame({"item": ["a", "b"]}), [0, 1])
