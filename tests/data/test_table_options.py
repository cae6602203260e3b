from pathlib import Path

import numpy as np
import polars as pl
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.sources import ReadOptions

EVENTS = pl.DataFrame({"item": np.arange(300) % 4, "click": np.random.default_rng(0).integers(2, size=300)})
SIZES = ['"wide', "small", '15"', "large"]
TABLE_TEXT = "".join(f"{index}\t{size}\n" for index, size in enumerate(SIZES))
COLUMN_NAMES = ["item", "size"]


def read_sizes(train=EVENTS, **options):
    data = CTRDataModule(train, tables={"item": "items.tsv"}, **options)
    assert "size" in data.prepare().optional_columns
    return next(data.open_feature_tables()["item"].chunks()).frame["size"].to_list()


@pytest.mark.parametrize("options", [{"quoted": False}, {"table_options": {"Item": {"quoted": False}}}])
def test_quoted_false_applies_to_tables(options):
    Path("items.tsv").write_text(f"item\tsize\n{TABLE_TEXT}")
    assert read_sizes(**options) == SIZES


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"column_names": COLUMN_NAMES}, ReadOptions(column_names=COLUMN_NAMES, quoted=False)]
)
def test_headerless_table_and_headerless_training_file_have_separate_names(options):
    Path("items.tsv").write_text(TABLE_TEXT)
    EVENTS.write_csv("events.csv", include_header=False, separator=";")
    train_options = {"column_names": EVENTS.columns, "separator": ";", "quoted": False}
    assert read_sizes("events.csv", table_options={"item": options}, **train_options) == SIZES


def test_table_options_override_inherited_options():
    Path("items.tsv").write_text('item\tsize\n0\t"a\tb"\n1\tc\n')
    assert read_sizes(quoted=False, table_options={"item": {"quoted": True}}) == ["a\tb", "c"]


def test_table_without_its_key_in_the_header_suggests_table_options():
    Path("items.tsv").write_text("i0\tsmall\ni1\tlarge\n")
    with pytest.raises(DataError, match=r'table_options=\{"item": \{"column_names"'):
        read_sizes()


@pytest.mark.parametrize(
    ("table_options", "message"),
    [({"user": {}}, "keys of `tables` are"), ({"item": {"header": False}}, "'column_names'")],
)
def test_invalid_table_options_raise(table_options, message):
    with pytest.raises(SettingsError, match=message):
        read_sizes(table_options=table_options)
