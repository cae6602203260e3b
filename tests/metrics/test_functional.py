import numpy as np
import pytest

from lit_ctr.metrics import functional
from lit_ctr.metrics.functional import Predictions, RowSegments


def make_predictions(seed):
    """Return aggregated rows with tied logits, and the same data with one row per impression."""
    rng = np.random.default_rng(seed)
    impression_counts = rng.integers(1, 6, 80)
    click_counts = rng.binomial(impression_counts, 0.2)
    logits = rng.integers(-4, 4, 80).astype(np.float32)
    rows = Predictions(
        logits,
        click_counts / impression_counts,
        impression_counts * 1.0,
        rng.integers(20, size=80),
        rng.integers(3, size=80),
    )
    label = np.concatenate(
        [
            np.arange(total) < positives
            for total, positives in zip(impression_counts, click_counts, strict=True)
        ]
    )
    return rows, rows.take(np.arange(80).repeat(impression_counts))._replace(label=label, weight=None)


def compute_all_metrics(predictions):
    metrics = []
    for segments in (functional.ALL_ROWS, RowSegments(predictions.scenario, 3)):
        metrics += [
            functional.compute_auc(predictions, segments),
            functional.compute_group_auc(predictions, segments)[0],
        ]
        metrics += [
            *functional.compute_classification_sums(predictions, segments),
            *functional.compute_ranking_metrics(predictions, segments),
        ]
    return np.concatenate(metrics)


@pytest.mark.parametrize("seed", range(5))
def test_aggregated_rows_have_the_same_metrics_as_individual_impressions(seed):
    aggregated, disaggregated = make_predictions(seed)
    np.testing.assert_allclose(compute_all_metrics(aggregated), compute_all_metrics(disaggregated), rtol=1e-6)


@pytest.mark.parametrize("dataset_index", [0, 1], ids=["aggregated", "disaggregated"])
def test_nan_labels_are_excluded_from_metrics(dataset_index):
    predictions = make_predictions(0)[dataset_index]
    is_observed = np.arange(len(predictions.label)) % 3 > 0
    masked = predictions._replace(label=np.where(is_observed, predictions.label, np.nan))
    filtered = predictions.take(is_observed)
    np.testing.assert_allclose(compute_all_metrics(masked), compute_all_metrics(filtered))
    np.testing.assert_allclose(
        functional.compute_regression_sums(masked), functional.compute_regression_sums(filtered)
    )
    np.testing.assert_allclose(
        functional.compute_auc_influence(*masked[:3])[is_observed],
        functional.compute_auc_influence(*filtered[:3]),
    )


def test_ndcg_and_mrr_match_reference_values():
    logits, label = np.float32([3, 2, 1, 1, 2, 5, 5]), np.float32([0, 1, 1, 0, 1, 0, 0])
    ndcg, mrr = functional.compute_ranking_metrics(
        Predictions(logits, label, group=np.array([7, 7, 7, 8, 8, 9, 9]))
    )
    assert ndcg == pytest.approx([((1 / np.log2(3) + 1 / 2) / (1 + 1 / np.log2(3)) + 1) / 2])
    assert mrr == pytest.approx([(1 / 2 + 1) / 2])
    assert np.isnan(
        functional.compute_ranking_metrics(Predictions(logits, 0 * label, group=np.arange(7)))
    ).all()


def test_regression_metrics_match_reference_values():
    multi_task_predictions = Predictions(
        np.log([[1, 2.0], [1, 6.0]]), np.array([[1, 0.0], [0, 10.0]]), np.array([3.0, 1.0])
    )
    sums = functional.compute_regression_sums(multi_task_predictions.select_label(1))
    assert [*sums.click_rate, *sums.predicted_over_observed, *sums.rmse] == pytest.approx([2.5, 1.2, 7**0.5])
