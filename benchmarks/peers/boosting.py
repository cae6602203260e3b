"""CatBoost and LightGBM baselines, with early stopping. Their times include `FeaturePipeline`.

Each library is imported lazily, so that its time excludes the other's import.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.peers.feature_pipeline import FeaturePipeline, Features, Split
from benchmarks.peers.key_index import KeyIndex
from benchmarks.synthetic import LABEL
from benchmarks.tasks import EARLY_STOPPING_ROUNDS, BenchmarkTask
from benchmarks.timing import get_process_elapsed_seconds, get_thread_limit

MAX_LIGHTGBM_CARDINALITY = 100

type PredictFunction = Callable[[Features], np.ndarray]


def measure_task(task: BenchmarkTask, library: str, label: str = LABEL) -> dict[str, float]:
    """Train and save `library`'s model, selected on validation. Return test metrics and durations."""
    train_model = {"CatBoost": _train_catboost, "LightGBM": _train_lightgbm}[library]
    pipeline = FeaturePipeline(task, label)
    frames = [task.read_split("train"), task.read_split("valid")]
    with tempfile.TemporaryDirectory() as directory:
        predict = train_model(*pipeline.fit_transform(frames), Path(directory, "model"))
        results = {"seconds": get_process_elapsed_seconds()}

    def score_rows(rows: pl.DataFrame | list[dict[str, Any]]) -> np.ndarray:
        if isinstance(rows, pl.DataFrame):
            return predict(pipeline.transform_batch(rows))
        (row,) = rows
        return predict(pipeline.transform_request(row, {}))

    def rank_candidates(context: dict[str, Any], candidates: dict[str, list[Any]]) -> np.ndarray:
        return np.argsort(-predict(pipeline.transform_request(context, candidates)))

    results |= task.measure_latencies(score_rows, rank_candidates)
    # The metrics use online features, for which each test row's statistics include the earlier test rows.
    test_rows = task.read_split("test")
    features, labels = pipeline.fit_transform([*frames, test_rows])[-1]
    scores = predict(features)
    from sklearn.metrics import log_loss, roc_auc_score

    results |= {"auc": roc_auc_score(labels, scores), "logloss": log_loss(labels, scores)}
    # In a group of several requests, the online scores depend on the group's own labels.
    if "group" in task.data and _has_one_time_per_group(test_rows, task.data["group"], task.data["time"]):
        results["gauc"] = _compute_group_auc(test_rows[task.data["group"]], labels, scores)
    return results


def measure_catboost_auc(task: BenchmarkTask) -> float:
    """Return the test AUC of CatBoost, trained on one thread with twice `EARLY_STOPPING_ROUNDS`."""
    from sklearn.metrics import roc_auc_score

    frames = [task.read_split(name) for name in ("train", "valid", "test")]
    train_split, valid_split, (rows, labels) = FeaturePipeline(task, LABEL).fit_transform(frames)
    with tempfile.TemporaryDirectory() as directory:
        predict = _train_catboost(
            train_split, valid_split, Path(directory, "model"), 2 * EARLY_STOPPING_ROUNDS, thread_count=1
        )
    return roc_auc_score(labels, predict(rows))


def _train_catboost(
    train: Split,
    valid: Split,
    model_path: Path,
    early_stopping_rounds: int = EARLY_STOPPING_ROUNDS,
    thread_count: int | None = None,
) -> PredictFunction:
    from catboost import CatBoostClassifier, FeaturesData, Pool

    thread_count = thread_count or get_thread_limit() or -1
    text_names = [name for name, column in train[0].items() if isinstance(column, pl.Series)]
    numeric_names = [name for name in train[0] if name not in text_names]

    def create_pool(features: Features, labels: np.ndarray | None = None) -> Pool:
        """Use the faster input format: a DataFrame has a lower cost per row, and arrays per call."""
        if any(isinstance(features[name], pl.Series) for name in text_names):
            rows = pl.DataFrame({name: features[name] for name in numeric_names + text_names})
            return Pool(rows, labels, cat_features=text_names, thread_count=thread_count)
        arrays = (
            np.array([features[name] for name in names], dtype).T if names else None
            for names, dtype in ((numeric_names, np.float32), (text_names, object))
        )
        return Pool(FeaturesData(*arrays), labels, thread_count=thread_count)

    model = CatBoostClassifier(
        early_stopping_rounds=early_stopping_rounds,
        thread_count=thread_count,
        verbose=False,
        allow_writing_files=False,
    )
    model.fit(create_pool(*train), eval_set=create_pool(*valid))
    model.save_model(str(model_path))
    return lambda features: model.predict_proba(create_pool(features), thread_count=thread_count)[:, 1]


def _train_lightgbm(train: Split, valid: Split, model_path: Path) -> PredictFunction:
    """Train LightGBM without the categorical columns above `MAX_LIGHTGBM_CARDINALITY`, which it overfits."""
    import lightgbm

    vocabularies = {
        name: column.unique().sort() for name, column in train[0].items() if isinstance(column, pl.Series)
    }
    indexes = {
        name: KeyIndex([vocabulary])
        for name, vocabulary in vocabularies.items()
        if len(vocabulary) <= MAX_LIGHTGBM_CARDINALITY
    }

    def build_matrix(features: Features) -> np.ndarray:
        """Return the categorical codes, of which a negative one is missing, and then the numbers."""
        codes = [index.find([features[name]]) for name, index in indexes.items()]
        numbers = [features[name] for name in train[0] if name not in vocabularies]
        return np.array(codes + numbers, np.float32).T

    thread_count = get_thread_limit() or 0
    train_set = lightgbm.Dataset(build_matrix(train[0]), train[1], categorical_feature=[*range(len(indexes))])
    model = lightgbm.train(
        {"objective": "binary", "learning_rate": 0.05, "num_threads": thread_count, "verbose": -1},
        train_set,
        num_boost_round=1000,
        valid_sets=[train_set.create_valid(build_matrix(valid[0]), valid[1])],
        callbacks=[lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
    )
    model.save_model(model_path)
    return lambda features: model.predict(build_matrix(features), num_threads=thread_count)


def _has_one_time_per_group(rows: pl.DataFrame, group_column: str, time_column: str) -> bool:
    return rows.n_unique([group_column, time_column]) == rows.n_unique(group_column)


def _compute_group_auc(groups: pl.Series, labels: np.ndarray, scores: np.ndarray) -> float:
    """Compute each group's AUC from its Mann-Whitney U statistic, and return the mean weighted by size."""
    positive_count, row_count = pl.col("label").sum(), pl.len()
    u_statistic = (pl.col("score").rank() * pl.col("label")).sum() - positive_count * (positive_count + 1) / 2
    grouped_rows = pl.DataFrame({"group": groups, "label": labels, "score": scores}).group_by("group")
    aucs = grouped_rows.agg(
        auc=u_statistic / (positive_count * (row_count - positive_count)), row_count=row_count
    )
    aucs = aucs.filter(pl.col("auc").is_finite())
    return float(np.average(aucs["auc"], weights=aucs["row_count"]))
