"""Tests of the promotion gate on simulated days, whose true click probabilities are known."""

import numpy as np
import pytest

from lit_ctr.columns import EncoderSettings
from lit_ctr.errors import SettingsError
from lit_ctr.metrics.functional import Predictions, sigmoid
from lit_ctr.metrics.gate import Calibration, PromotionGate

SETTINGS = EncoderSettings(label=["click", "like", "seconds"], amounts=["seconds"])
GATE = PromotionGate(min_gain=-1)


def simulate_day(seed, row_count=6000, level=(1, 1, 1), scale=(1, 1, 1), like_logit=-3.0, day_factor=1.0):
    """Return a candidate's and a baseline's `Predictions`, with independent errors of equal size.

    `level` multiplies the candidate's predictions, and `scale` the spread of its logits at a fixed level.
    `day_factor` multiplies the true rates, which neither model knows.
    """
    rng = np.random.default_rng(seed)
    effects, intercepts = 0.7 * rng.normal(size=(row_count, 3)), np.array([-2.0, like_logit, 1.0])

    def compute_means(logits):
        return np.column_stack([sigmoid(logits[:, :2]), np.exp(logits[:, 2])])

    def predict_logits(level, scale):
        noisy_effects = effects + 0.1 * rng.normal(size=effects.shape)
        means = compute_means(intercepts + noisy_effects * scale)
        means *= level * compute_means(intercepts + noisy_effects).mean(0) / means.mean(0)
        probabilities = means[:, :2].clip(max=0.999)
        return np.column_stack([np.log(probabilities / (1 - probabilities)), np.log(means[:, 2])])

    rates = day_factor * compute_means(intercepts + effects)
    label = np.column_stack([rng.random((row_count, 2)) < rates[:, :2], rng.exponential(rates[:, 2])])
    candidate, baseline = predict_logits(np.array(level), np.array(scale)), predict_logits(1, 1)
    return Predictions(candidate, label), Predictions(baseline, label)


@pytest.mark.parametrize(
    ("item_weight", "user_count", "expected_failures"),
    [(0, 400, [("click", "gauc")]), (1, 400, []), (0, 25, [])],
)
def test_higher_auc_does_not_excuse_a_worse_ranking_within_groups(item_weight, user_count, expected_failures):
    rng, group = np.random.default_rng(0), np.arange(user_count).repeat(20)
    user_effects, item_effects = 1.5 * rng.normal(size=user_count)[group], 0.7 * rng.normal(size=len(group))
    label = 1.0 * (rng.random(len(group)) < sigmoid(user_effects + item_effects))
    candidate = Predictions(user_effects + item_weight * item_effects, label, group=group)
    failures = PromotionGate(min_gain=0.01, max_calibration_error=1).find_failures(
        candidate, Predictions(item_effects, label, group=group), EncoderSettings(label="click")
    )
    assert list(failures) == expected_failures


@pytest.mark.parametrize(("row_count", "like_logit"), [(100, -7), (500, -5), (4000, -3)])
def test_equally_good_models_pass_at_any_size_and_daily_rate(row_count, like_logit):
    days = [
        simulate_day(seed, row_count, like_logit=like_logit, day_factor=0.8 + 0.01 * seed)
        for seed in range(40)
    ]
    assert sum(bool(GATE.find_failures(*day, SETTINGS)) for day in days) <= 1


@pytest.mark.parametrize("label_index", range(3))
@pytest.mark.parametrize("level", [0.5, 0.7, 2.5])
def test_wrong_level_of_any_label_fails_calibration(label_index, level):
    day = simulate_day(0, level=np.where(np.arange(3) == label_index, level, 1))
    failures = GATE.find_failures(*day, SETTINGS)
    assert (SETTINGS.labels[label_index], "calibration") in failures
    assert {label for label, _ in failures} == {SETTINGS.labels[label_index]}
    assert not GATE.find_failures(*reversed(day), SETTINGS)


@pytest.mark.parametrize("label_index", range(3))
def test_overconfident_model_with_the_right_level_fails_on_loss(label_index):
    day = simulate_day(0, scale=np.where(np.arange(3) == label_index, 2, 1))
    assert list(GATE.find_failures(*day, SETTINGS)) == [(SETTINGS.labels[label_index], "loss")]


def test_large_calibration_error_fails_even_if_the_baseline_shares_it():
    assert ("click", "calibration") in GATE.find_failures(*simulate_day(0, day_factor=0.6), SETTINGS)


def test_auxiliary_label_fails_on_auc_only_if_significantly_worse():
    gate, scale = PromotionGate(min_gain=-0.02), (1, -1, 1)
    assert ("like", "auc") in gate.find_failures(*simulate_day(0, scale=scale), SETTINGS)
    assert not gate.find_failures(*simulate_day(0, scale=scale, like_logit=-8), SETTINGS)


def test_calibration_z_score_is_standard_normal_with_weights_and_groups():
    z_scores = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        logits, weight = rng.normal(-2, 0.7, 400), rng.integers(1, 20, 400)
        rows = Predictions(logits, 1.0 * (rng.random(400) < sigmoid(logits)), weight, np.arange(400))
        z_scores.append(
            Calibration.from_predictions(rows.take(np.arange(400).repeat(3)), False).compute_z_score()
        )
    assert np.sqrt(np.mean(np.square(z_scores))) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("name", ["min_gain", "max_logloss_increase", "max_calibration_error"])
def test_nan_threshold_raises(name):
    with pytest.raises(SettingsError, match=name):
        PromotionGate(**{name: float("nan")})
