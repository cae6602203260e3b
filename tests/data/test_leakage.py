import json
import re
import shlex

import numpy as np
import polars as pl
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.errors import DataError, SettingsError
from tests.helpers import make_click_frame

ROW_COUNT = 6000
EVENTS = make_click_frame(ROW_COUNT).select("user_id", "device", "click")
CLICKED = pl.col("click") == 1
NOISE = pl.lit(np.random.default_rng(0).random(ROW_COUNT))
LEAKING_COLUMNS = {
    "category": pl.when(CLICKED).then(pl.lit("viewed")).otherwise(pl.lit("skipped")),
    "duration": (pl.col("click") + NOISE) * 30,
    "negated": NOISE - pl.col("click"),
    "non_monotone": pl.when(CLICKED).then(NOISE - 0.5).otherwise((NOISE - 0.5).sign() * (1 + NOISE)),
    "missing_for_negatives": pl.when(CLICKED).then(NOISE),
    "bounced": ~CLICKED & (NOISE < 0.8),
    "seconds": pl.when(CLICKED & (NOISE < 0.2)).then((NOISE * 500).ceil()).otherwise(0).cast(int),
    "list": pl.format("{}|action{}", "device", "click"),
    "tags": pl.concat_list("device", pl.format("action{}", "click")),
}


def find_ignore_list(events, **options):
    """Return the `ignore` list that the leakage error suggests, or an empty list if there is no error."""
    try:
        CTRDataModule(events, click_stats=False, **options).prepare()
    except DataError as error:
        return json.loads(re.search(r"ignore=(\[.*?\])", str(error))[1])
    return []


def make_leak_free_frame(rng, row_count, rate):
    """Return a frame of `row_count` rows without target leakage, whose base click rate is `rate`.

    The id column `item`, the numeric column `score` and the boolean columns `flag0` to `flag2` predict
    `click`. `flag3` to `flag5` are independent of it.
    """
    item, score, flags = (
        rng.integers(row_count // 8, size=row_count),
        rng.normal(size=row_count),
        rng.random((row_count, 6)) < 0.04,
    )
    logit = (
        np.log(rate / (1 - rate))
        + rng.normal(size=row_count // 8)[item]
        + score
        + flags[:, :3].sum(axis=1) / 2
    )
    return pl.DataFrame(
        {
            "item": [f"i{index}" for index in item],
            "score": score,
            **{f"flag{i}": flags[:, i] for i in range(6)},
            "click": (rng.random(row_count) < 1 / (1 + np.exp(-logit))).astype(int),
        }
    )


def add_leaking_columns(rng, events):
    clicked = events["click"].to_numpy() == 1
    return events.with_columns(
        dwell=np.exp(rng.normal(np.log(np.where(clicked, 20, 2)), 0.85)),
        shared=(clicked & (clicked.cumsum() % 10 == 0)).astype(int),
    )


ROW_COUNTS_AND_RATES = [(200, 0.4), (1000, 0.4), (1000, 0.85), (2000, 0.03), (20_000, 0.003)]


@pytest.mark.slow
@pytest.mark.parametrize(("row_count", "rate"), ROW_COUNTS_AND_RATES)
@pytest.mark.parametrize("seed", range(3))
def test_all_leaking_columns_are_reported_and_predictive_columns_pass(row_count, rate, seed):
    rng = np.random.default_rng(seed)
    events = make_leak_free_frame(rng, row_count, rate)
    assert find_ignore_list(events) == []
    # In 200 rows, a rare non-leaking flag may be set only on positives by chance, and is then reported too.
    reported_columns = find_ignore_list(add_leaking_columns(rng, events))
    assert [name for name in reported_columns if row_count > 200 or "flag" not in name] == ["dwell", "shared"]


def test_flag_set_on_four_positives_of_a_small_dataset_is_reported():
    rng = np.random.default_rng(0)
    events = add_leaking_columns(rng, make_leak_free_frame(rng, 200, 0.4).select("item", "click"))
    assert find_ignore_list(events.with_columns(shared=CLICKED & (CLICKED.cum_sum() <= 4)), val_fraction=0)[
        1:
    ] == ["shared"]


@pytest.mark.slow
def test_suggested_ignore_list_extends_the_passed_list_and_is_sufficient():
    rng = np.random.default_rng(0)
    events = add_leaking_columns(rng, make_leak_free_frame(rng, 1000, 0.4))
    assert find_ignore_list(events, ignore="flag0") == ["flag0", "dwell", "shared"]
    assert find_ignore_list(events, ignore="dwell") == ["dwell", "shared"]
    assert find_ignore_list(events, ignore=["dwell", "shared"]) == []


@pytest.mark.parametrize("item_count", [2, 20])
@pytest.mark.parametrize("row_count", [300, 5000])
def test_items_with_extreme_click_rates_are_not_reported(row_count, item_count):
    rng = np.random.default_rng(0)
    item = rng.integers(item_count, size=row_count)
    click = rng.random(row_count) < np.where(item % 2, 0.9, 0.02)
    assert find_ignore_list(pl.DataFrame({"item": [f"i{index}" for index in item], "click": click})) == []


def test_duplicate_rows_are_not_reported_as_leakage():
    events = make_leak_free_frame(np.random.default_rng(0), 300, 0.4).with_columns(
        id=pl.format("r{}", pl.int_range(300))
    )
    assert find_ignore_list(pl.concat([events] * 5)) == []


def test_sample_weights_count_as_rows():
    events = pl.DataFrame({"liked": [0, 0, 1, 1], "click": [0, 1, 0, 1], "n": [6000, 3500, 2, 500]})
    assert find_ignore_list(events, weight="n") == ["liked"]
    assert find_ignore_list(events.with_columns(n=pl.Series([6000, 3500, 300, 500])), weight="n") == []


@pytest.mark.slow
@pytest.mark.parametrize("leak", LEAKING_COLUMNS)
def test_leaking_column_raises(leak):
    with pytest.raises(DataError, match="leaks through column 'after'"):
        CTRDataModule(EVENTS.with_columns(after=LEAKING_COLUMNS[leak]), label="click").prepare()


def test_leakage_is_detected_with_rare_positives_in_sorted_rows():
    events = EVENTS.with_columns(click=(NOISE > 0.99).cast(int), seconds=NOISE * 60).sort("click")
    with pytest.raises(DataError, match="'seconds'"):
        CTRDataModule(events, label="click").prepare()


@pytest.mark.parametrize(("option", "is_input"), [("ignore", False), ("numeric", True)])
def test_ignored_or_declared_column_passes_the_leakage_check(option, is_input):
    data = CTRDataModule(
        EVENTS.with_columns(after=LEAKING_COLUMNS["duration"]), label="click", **{option: ["After"]}
    )
    assert ("after" in data.prepare().input_columns) == is_input


def parse_remedies(message):
    """Parse the two suggested option dicts in `message`: one that ignores columns, and one that keeps them.

    Assert that their Python and command-line forms are equal.
    """
    python_options = [eval(f"dict({line})") for line in re.findall(r"Python: +(.*)", message)]
    command_lines = [shlex.split(line) for line in re.findall(r"Command line: +(.*)", message)]
    assert python_options == [
        {
            flag.removeprefix("--data."): json.loads(value)
            for flag, value in zip(arguments[::2], arguments[1::2], strict=True)
        }
        for arguments in command_lines
    ]
    return python_options


@pytest.mark.slow
@pytest.mark.parametrize("leak", LEAKING_COLUMNS)
def test_error_suggests_complete_options_to_ignore_and_to_keep(leak):
    column = 'user\'s "état"'
    events = EVENTS.with_columns(
        LEAKING_COLUMNS[leak].alias(column), row=pl.int_range(ROW_COUNT), age=NOISE.reverse(), note=0
    )
    options = {"ignore": ["note"], "categorical": ["user_id"], "numeric": ["age"]}
    options["tables"] = {"row": events.select("row", column)}
    events = events.drop(column)
    with pytest.raises(DataError) as error:
        CTRDataModule(events, **options).prepare()
    to_ignore, to_keep = parse_remedies(str(error.value))
    assert to_ignore == {"ignore": ["note", column]}
    assert all(columns == [*options.get(option, []), column] for option, columns in to_keep.items())
    assert ("lists" in to_keep) == (leak == "tags")
    assert column not in CTRDataModule(events, **options | to_ignore).prepare().optional_columns
    assert column in CTRDataModule(events, **options | to_keep).prepare().optional_columns


def test_predictive_column_and_rare_ids_are_not_reported():
    events = EVENTS.with_columns(
        strong=pl.col("click") + 1.5 * NOISE, rare=pl.format("id{}", pl.int_range(ROW_COUNT) % 4000)
    )
    assert {"strong", "rare"} <= set(CTRDataModule(events, label="click").prepare().input_columns)


def test_leakage_check_is_skipped_below_200_rows():
    assert "copy" in CTRDataModule(EVENTS[:199].with_columns(copy="click")).prepare().input_columns


@pytest.mark.parametrize(("row_count", "click"), [(ROW_COUNT, 0), (20, 0), (20, 1)])
def test_constant_label_raises(row_count, click):
    with pytest.raises(DataError, match=f"'click' is {click} in every training row"):
        CTRDataModule(EVENTS[:row_count].with_columns(click=click)).prepare()


@pytest.mark.slow
@pytest.mark.parametrize("split", ["val", "test"])
def test_train_glob_that_includes_a_held_out_file_raises(split):
    for day in (1, 2):
        make_click_frame(50, day).write_csv(f"day_{day}.csv")
    with pytest.raises(SettingsError, match=rf"day_2\.csv is in both the `train` and the `{split}`"):
        CTRDataModule("day_*.csv", **{split: "day_2.csv"}).prepare()
    assert CTRDataModule("day_2.csv", **{split: "day_2.csv"}).train_dataloader().row_count == 50
