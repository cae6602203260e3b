import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lit_ctr.analysis.confidence_intervals import (
    compute_gain,
    compute_paired_interval,
    estimate_group_auc,
    estimate_log_likelihood,
)
from lit_ctr.metrics.functional import Predictions, compute_auc_influence


def test_influence_matches_pairwise_delong_variance():
    rng = np.random.default_rng(0)
    scores, label = rng.integers(8, size=60).astype(float), rng.random(60) < 0.4
    pair_outcomes = (np.sign(scores[label, None] - scores[None, ~label]) + 1) / 2
    variance = (
        pair_outcomes.mean(axis=1).var() / label.sum() + pair_outcomes.mean(axis=0).var() / (~label).sum()
    )
    assert np.square(compute_auc_influence(scores, label)).sum() == pytest.approx(variance)


def test_weight_two_equals_two_duplicates_in_one_group():
    scores, label = np.array([0.1, 0.9, 0.8, 0.4, 0.3]), np.array([0, 1, 0, 1, 0])
    row_indices = np.array([0, 1, 1, 2, 3, 4])
    np.testing.assert_allclose(
        compute_auc_influence(scores, label, weight=np.bincount(row_indices)),
        compute_auc_influence(scores[row_indices], label[row_indices], group=row_indices),
    )


@pytest.mark.parametrize(("seed_count", "quantile"), [(2, 12.706), (3, 4.303), (10, 2.262)])
def test_zero_row_variance_gives_the_student_t_interval(seed_count, quantile):
    gains = np.arange(seed_count) / 100
    gain = compute_paired_interval(gains, np.zeros(5))
    assert (gain.high - gain.mean) / (gains.std(ddof=1) / seed_count**0.5) == pytest.approx(
        quantile, abs=1e-3
    )


def test_one_seed_gives_the_normal_interval_over_rows():
    assert compute_paired_interval(np.array([1.0]), np.array([0.6, -0.8])) == pytest.approx(
        (1, -0.96, 2.96), abs=1e-3
    )


def test_single_class_gives_a_nan_interval():
    assert np.isnan(
        compute_paired_interval(np.array([np.nan]), compute_auc_influence(np.arange(3.0), np.zeros(3)))
    ).all()


@pytest.mark.slow
@pytest.mark.parametrize(("seed_count", "seed_std"), [(1, 0.0), (3, 0.0), (3, 0.3)])
def test_auc_interval_has_nominal_coverage(seed_count, seed_std):
    """Check that the interval contains 0 for two models with equal expected AUC.

    Each model's per-row errors are fixed. Each seed scales them by a log-normal factor with σ = `seed_std`.
    """
    rng = np.random.default_rng(1)
    covered = []
    for _ in range(300):
        label = rng.random(500) < 0.3
        signal, errors = label + rng.normal(size=500), rng.normal(size=(2, 500))
        scores = signal + errors[:, None] * np.exp(rng.normal(-0.5, seed_std, size=(2, seed_count, 1)))
        pairs = scores[..., label, None] > scores[..., None, ~label]
        aucs = pairs.mean(axis=(2, 3))
        influence = np.array([[compute_auc_influence(run, label) for run in model] for model in scores]).mean(
            axis=1
        )
        gain = compute_paired_interval(aucs[0] - aucs[1], influence[0] - influence[1])
        covered.append(gain.low < 0 < gain.high)
    assert aucs[0, 0] == pytest.approx(roc_auc_score(label, scores[0, 0]))
    assert 0.92 <= np.mean(covered) <= 0.985


@pytest.mark.slow
@pytest.mark.parametrize("estimate", [estimate_group_auc, estimate_log_likelihood])
def test_group_auc_and_log_loss_intervals_have_nominal_coverage_with_clustered_errors(estimate):
    rng, group, covered = np.random.default_rng(2), np.arange(100).repeat(8), []
    for _ in range(300):
        label, weight = rng.random(800) < 0.3, rng.uniform(0.5, 2, 800)
        logits = label + rng.normal(size=(2, 800)) + rng.normal(size=(2, 100))[:, group]
        gain = compute_gain(
            *([estimate(Predictions(model_logits, label, weight, group))] for model_logits in logits)
        )
        covered.append(gain.low < 0 < gain.high)
    assert 0.92 <= np.mean(covered) <= 0.985
