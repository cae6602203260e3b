import numpy as np
import polars as pl
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.errors import DataError
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.sources import open_source

LABELS = ["click", "cart", "buy"]
GIVEN = {"buy": "cart", "cart": "click"}


def create_funnel(click_rate=0.3, row_count=3000, seed=0):
    rng = np.random.default_rng(seed)
    click, cart, buy = (rng.random((3, row_count)) < [[click_rate], [0.5], [0.8]]).cumprod(axis=0)
    time = 1_700_000_000 + 60 * (seed * row_count + np.arange(row_count))
    item = [f"i{index}" for index in rng.integers(40, size=row_count)]
    return pl.DataFrame({"time": time, "item": item, "click": click, "cart": cart, "buy": buy})


def remove_implied_zeros(rows):
    return rows.with_columns(pl.when(pl.col(parent) > 0).then(label) for label, parent in GIVEN.items())


def test_missing_conditional_labels_prepare_and_observe_like_zeros():
    rows, later_rows = create_funnel(), create_funnel(seed=1)
    results = []
    for transform in remove_implied_zeros, pl.DataFrame.clone:
        data = CTRDataModule(transform(rows), label=LABELS, given=GIVEN, time="time")
        state = OnlineState(data.prepare())
        state.observe(open_source(transform(later_rows)))
        labels = [batch["label"].numpy() for batch in data.val_dataloader()]
        results.append((data.click_rate, labels, next(state.encoder.transform(later_rows))))
    np.testing.assert_equal(*results)


@pytest.mark.slow
@pytest.mark.parametrize("click_rate", [0.5, 0.02])
@pytest.mark.parametrize("transform", [remove_implied_zeros, pl.DataFrame.clone])
def test_reversed_chain_raises_and_suggests_the_reverse(click_rate, transform):
    rows = transform(create_funnel(click_rate))
    with pytest.raises(DataError, match=r'given={"cart": "click", "buy": "cart"}, or on the command line'):
        CTRDataModule(rows, label=LABELS, given={"click": "cart", "cart": "buy"}).prepare()


def test_aggregated_rows_are_checked_before_the_split_divides_them():
    rows = create_funnel(0.05).group_by("item", day=pl.col("time") // 7200).agg(pl.sum(*LABELS), n=pl.len())
    options = {"label": LABELS, "impressions": "n", "val_fraction": 0.6}
    assert CTRDataModule(rows, given=GIVEN, **options).prepare().settings.given == GIVEN
    with pytest.raises(DataError, match=r'given={"cart": "click"}'):
        CTRDataModule(rows, given={"click": "cart"}, **options).prepare()


@pytest.mark.parametrize("amounts", [[], ["buy"]])
def test_independent_label_raises_without_suggesting_the_reverse(amounts):
    rows = create_funnel().with_columns(pl.col("buy").reverse())
    with pytest.raises(DataError, match=r"have 'click' = 0\. If 'buy' can occur without"):
        CTRDataModule(rows, label=LABELS, amounts=amounts, given={"buy": "click"}).prepare()


def test_rare_conversions_without_a_click_are_accepted():
    rows = create_funnel().with_columns(pl.col("buy") | (pl.int_range(pl.len()) % 40 == 0).cast(int))
    data = CTRDataModule(rows, label=LABELS, given={"buy": "click"}, val_fraction=0)
    assert data.click_rate[2] == pytest.approx(rows["buy"].mean())


def test_conditional_label_that_is_never_zero_after_its_parent_raises():
    rows = create_funnel().with_columns(pl.col("buy").replace(0, None))
    with pytest.raises(DataError, match="'buy' is 1 or missing, but never 0"):
        CTRDataModule(rows, label=LABELS, given={"buy": "click"}).prepare()
