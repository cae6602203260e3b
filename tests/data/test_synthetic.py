import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from lit_ctr.data.synthetic import (
    FEED_LABELS,
    NOISE_COLUMNS,
    PLANTED_PAIR,
    SCENARIO_PAIR,
    synthetic_clicks,
    synthetic_tables,
)

SEED_0_DATA, SEED_1_DATA = (synthetic_clicks(20_000, seed) for seed in (0, 1))


def compute_target_encoding_auc(*columns):
    """Fit click rates by `columns` on seed 0, and return their AUC on seed 1."""
    rates = SEED_0_DATA.frame.group_by(columns).agg(rate=pl.col("click").mean())
    scored = SEED_1_DATA.frame.join(rates, on=columns, how="left").fill_null(0.3)
    return roc_auc_score(scored["click"], scored["rate"])


def test_seed_determines_the_rows():
    assert synthetic_clicks(20_000, 0).frame.equals(SEED_0_DATA.frame)
    assert not SEED_0_DATA.frame.equals(SEED_1_DATA.frame)


def test_click_rates_match_the_returned_probabilities():
    for decile in np.array_split(np.argsort(SEED_0_DATA.probability), 10):
        assert SEED_0_DATA.frame["click"][decile].mean() == pytest.approx(
            SEED_0_DATA.probability[decile].mean(), abs=0.035
        )


def test_seeds_have_the_same_item_effects():
    assert compute_target_encoding_auc("item_id") > 0.57


def test_planted_pair_has_an_interaction_and_no_main_effects():
    assert compute_target_encoding_auc(*PLANTED_PAIR) > 0.68
    assert all(compute_target_encoding_auc(column) < 0.52 for column in (*PLANTED_PAIR, *NOISE_COLUMNS))


def test_scenario_pair_is_predictive_only_within_a_scenario():
    assert compute_target_encoding_auc(*SCENARIO_PAIR) < 0.52
    assert (
        compute_target_encoding_auc(*SCENARIO_PAIR, "scenario")
        > compute_target_encoding_auc("scenario") + 0.08
    )


def test_consecutive_days_are_sorted_and_introduce_new_items():
    first, second = (synthetic_clicks(5000, days=days).frame for days in (range(2), range(2, 3)))
    both = pl.concat([first, second])
    assert both["time"].is_sorted()
    assert both.group_by("request_id").agg(pl.n_unique("user_id", "time")).drop("request_id").max().row(
        0
    ) == (1, 1)
    assert 0.02 < second["item_id"].is_in(first["item_id"].implode()).mean() < 0.2


def test_feed_adds_conditional_labels_and_feature_tables_predict_them():
    feed = synthetic_clicks(20_000, feed=True).frame
    assert feed.select(SEED_0_DATA.frame.columns).equals(SEED_0_DATA.frame)
    assert feed.filter(click=0).select(*FEED_LABELS, "watch_seconds").sum().row(0) == (0, 0, 0, 0)
    joined = feed.join(synthetic_tables()["item_id"], on="item_id")
    assert len(joined) == len(feed)
    assert roc_auc_score(joined["like"], joined["rating"]) > 0.6
