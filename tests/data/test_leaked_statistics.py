"""Tests of leakage detection for rates and totals of the training rows, and of an earlier period."""

import json
import re

import numpy as np
import polars as pl
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.errors import DataError

CLICKS, IMPRESSIONS = pl.col("Clicks"), pl.col("Impressions")
CTR = CLICKS / IMPRESSIONS
REPORT_OPTIONS = {"label": "Clicks", "impressions": "Impressions"}


def find_leaks(rows, **options):
    """Return the columns that the leakage check adds to `ignore`."""
    try:
        CTRDataModule(rows, click_stats=False, **options).prepare()
    except DataError as error:
        return set(json.loads(re.search(r"ignore=(\[.*\])", str(error))[1])) - set(options.get("ignore", ()))
    return set()


def create_report(row_count=400, mean_impressions=200, seed=0):
    """Return an aggregated keyword report of `row_count` rows without target leakage.

    No input column, including `true_rate`, is computed from `Clicks`.
    """
    rng = np.random.default_rng(seed)
    volume = rng.lognormal(np.log(mean_impressions), 1, row_count)
    rate = (0.03 * rng.lognormal(0, 0.7, row_count)).clip(max=0.9)
    impressions, previous_impressions = 1 + rng.poisson(volume, (2, row_count))
    previous_clicks = rng.binomial(previous_impressions, rate)
    return pl.DataFrame(
        {
            "Keyword": [f"k{index}" for index in rng.integers(row_count // 4, size=row_count)],
            "Clicks": rng.binomial(impressions, rate),
            "Impressions": impressions,
            "true_rate": rate,
            "bid": rng.lognormal(0, 0.5, row_count).round(2),
            "is_popular": volume > mean_impressions,
            "previous_clicks": previous_clicks,
            "previous_impressions": previous_impressions,
            "previous_ctr": previous_clicks / previous_impressions,
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_count", "mean_impressions"), [(40, 300), (400, 20), (400, 200), (400, 100_000)]
)
def test_report_with_earlier_statistics_passes(row_count, mean_impressions):
    for seed in range(3):
        assert find_leaks(create_report(row_count, mean_impressions, seed), **REPORT_OPTIONS) == set()


DERIVED_COLUMNS = {
    "fraction": CTR,
    "rounded": CTR.round(2),
    "percentage": pl.format("{}%", (100 * CTR).round(2)),
    "logarithm": (CTR + 0.001).log(),
    "copy": CLICKS,
    "cost": (CLICKS * pl.col("bid")).round(2),
    "conversions": CLICKS // 2,
    "cost_per_click": pl.when(CLICKS > 0).then("bid"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DERIVED_COLUMNS)
def test_report_column_derived_from_the_label_is_reported(name):
    assert find_leaks(create_report().with_columns(DERIVED_COLUMNS[name].alias(name)), **REPORT_OPTIONS) == {
        name
    }


@pytest.mark.parametrize(("row_count", "mean_impressions"), [(12, 300), (400, 1_000_000)])
def test_rounded_ctr_is_reported_in_short_and_in_high_volume_reports(row_count, mean_impressions):
    report = create_report(row_count, mean_impressions).select(
        "Keyword", CLICKS, IMPRESSIONS, CTR=CTR.round(2)
    )
    assert find_leaks(report, **REPORT_OPTIONS) == {"CTR"}


@pytest.mark.parametrize("options", [{"weight": "Impressions"}, {}])
def test_clicks_with_a_fractional_label_are_reported(options):
    report = create_report().select("Keyword", "bid", CLICKS, IMPRESSIONS, CTR=CTR)
    assert find_leaks(report, label="CTR", **options) == {"Clicks"}


def test_monotone_function_of_a_continuous_label_is_reported():
    rng = np.random.default_rng(0)
    duration = rng.lognormal(4, 1, 1000)
    rows = pl.DataFrame({"duration": duration, "seconds": duration * rng.random(1000)})
    assert find_leaks(rows, label="seconds", amounts="seconds") == set()
    rows = rows.with_columns(log_minutes=(pl.col("seconds") / 60).log1p().round(2))
    assert find_leaks(rows, label="seconds", amounts="seconds") == {"log_minutes"}


def create_periods(item_count, row_counts, seed=0):
    """Return one event log for each of `row_counts`, all with the same items, popularity and click rates."""
    rng = np.random.default_rng(seed)
    popularity, rate = rng.lognormal(0, 1, item_count), 1 / (1 + np.exp(rng.normal(1.5, 1, item_count)))
    periods = []
    for row_count in row_counts:
        items = rng.choice(item_count, row_count, p=popularity / popularity.sum())
        columns = {
            "time": 1_700_000_000 + 60 * np.arange(row_count),
            "item": [f"i{item}" for item in items],
            "device": rng.choice(["phone", "tablet"], row_count),
            "click": (rng.random(row_count) < rate[items]).astype(int),
        }
        periods.append(pl.DataFrame(columns))
    return periods


def compute_totals(*periods, by=("item",)):
    return (
        pl.concat(periods).group_by(by, maintain_order=True).agg(clicks=pl.sum("click"), impressions=pl.len())
    )


@pytest.mark.slow
@pytest.mark.parametrize("item_count", [30, 300, 3000])
@pytest.mark.parametrize("seed", range(2))
def test_earlier_statistics_and_popularity_pass(item_count, seed):
    events, *earlier = create_periods(item_count, [6000, 2000, 6000, 60_000], seed)
    table = compute_totals(events).drop("clicks")
    for index, period in enumerate(earlier):
        totals = compute_totals(period).with_columns(rate=pl.col("clicks") / pl.col("impressions"))
        table = table.join(totals.select("item", pl.exclude("item").name.suffix(str(index))), "item", "left")
    assert find_leaks(events, tables={"item": table.fill_null(0)}) == set()


@pytest.mark.slow
@pytest.mark.parametrize("item_count", [30, 300, 3000])
@pytest.mark.parametrize("time", ["time", False])
def test_totals_that_include_the_training_rows_are_reported(item_count, time):
    events, later = create_periods(item_count, [6000, 1000])
    table = compute_totals(events, later).with_columns(price=pl.int_range(pl.len()) * 37 % 101 + 0.5)
    assert find_leaks(events, tables={"item": table}, time=time) == {"clicks", "impressions"}


TOTAL_COLUMNS = {
    "clicks": {"clicks": pl.col("clicks")},
    "rate": {"rate": pl.format("{}%", (100 * pl.col("clicks") / pl.col("impressions")).round(1))},
    "smoothed": {"smoothed": ((pl.col("clicks") + 1) / (pl.col("impressions") + 4)).log()},
    "negatives": {"clicks": pl.col("clicks"), "negatives": pl.col("impressions") - pl.col("clicks")},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TOTAL_COLUMNS)
@pytest.mark.parametrize("is_joined", [False, True])
def test_transformed_totals_are_reported_in_a_feature_table_or_the_training_file(name, is_joined):
    events, later = create_periods(400, [6000, 1000])
    table = compute_totals(events, later).select("item", **TOTAL_COLUMNS[name])
    rows, tables = (
        (events.join(table, "item", maintain_order="left"), {}) if is_joined else (events, {"item": table})
    )
    assert find_leaks(rows, tables=tables) == set(TOTAL_COLUMNS[name])


def test_totals_are_reported_for_composite_and_ignored_keys():
    (events,) = create_periods(400, [6000])
    key = ("item", "device")
    assert find_leaks(events, tables={key: compute_totals(events, by=key)}) == {"clicks", "impressions"}
    assert find_leaks(events, tables={"item": compute_totals(events)}, ignore=["item"]) == {
        "clicks",
        "impressions",
    }


def test_totals_are_reported_with_importance_weights():
    events, earlier = create_periods(400, [6000, 6000])
    rows = events.with_columns(weight=np.random.default_rng(0).uniform(0.1, 3, len(events)))
    assert find_leaks(rows, tables={"item": compute_totals(events)}, weight="weight") == {
        "clicks",
        "impressions",
    }
    assert find_leaks(rows, tables={"item": compute_totals(earlier)}, weight="weight") == set()


def test_lifetime_totals_are_detected_from_rare_items():
    events, earlier = create_periods(5000, [10_000, 30_000])
    assert find_leaks(events, tables={"item": compute_totals(events, earlier)}) == {"clicks", "impressions"}


def test_totals_are_reported_with_aggregated_rows_and_continuous_labels():
    (events,) = create_periods(300, [20_000])
    report = events.group_by("item", "device", maintain_order=True).agg(
        pl.sum("click"), impression_count=pl.len()
    )
    assert find_leaks(report, tables={"item": compute_totals(events)}, impressions="impression_count") == {
        "clicks",
        "impressions",
    }
    events = events.with_columns(pl.col("click") * np.random.default_rng(0).lognormal(3, 0.5, len(events)))
    assert find_leaks(events, tables={"item": compute_totals(events)}, amounts="click") == {
        "clicks",
        "impressions",
    }


def test_size_of_a_request_with_exactly_one_click_passes():
    rng = np.random.default_rng(0)
    requests = pl.DataFrame(
        {"request": [f"r{index}" for index in range(800)], "size": rng.integers(2, 30, 800)}
    )
    rows = requests.with_columns(click=pl.int_ranges("size"), page=pl.col("size") // 10).explode("click")
    assert find_leaks(rows.with_columns(pl.col("click") == 0)) == set()


def test_statistics_that_depend_on_the_row_label_are_named_and_those_of_earlier_rows_pass():
    (events,) = create_periods(100, [4000])
    click = pl.col("click")
    leaking = {
        "leave_one_out_rate": (click.sum() - click) / (pl.len() - 1),
        "running_clicks": click.cum_sum(),
        "running_rate": click.cum_sum() / click.cum_count(),
    }
    earlier = {
        "earlier_clicks": click.cum_sum() - click,
        "earlier_rate": (click.cum_sum() - click) / click.cum_count(),
        "previous_click": click.shift(),
        "impression_number": click.cum_count(),
    }
    rows = events.with_columns(value.over("item").alias(name) for name, value in (leaking | earlier).items())
    assert find_leaks(rows, label="click") == set(leaking)


def test_statistic_of_earlier_rows_passes_in_reverse_order_without_time():
    (events,) = create_periods(100, [4000])
    click = pl.col("click")
    skip_rate = (1 - (click.cum_sum() - click + 1) / (click.cum_count() + 1)).over("item")
    assert find_leaks(events.with_columns(skip_rate=skip_rate).drop("time").reverse(), label="click") == set()
