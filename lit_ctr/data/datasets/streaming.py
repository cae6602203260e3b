"""Benchmark datasets that are streamed from disk: Criteo, Avazu, Alimama and Ali-CCP."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from lit_ctr.columns import NumericEncoding
from lit_ctr.data.datasets.base import LABEL, BenchmarkDataModule, DatasetSplits
from lit_ctr.data.datasets.readers import (
    DatasetFiles,
    DerivedReader,
    join_feature_tables,
    read_feature_table,
    stream_frames,
)
from lit_ctr.data.module import ColumnNames
from lit_ctr.errors import DataError
from lit_ctr.sources import ReadOptions, Source
from lit_ctr.sources.file import TextFile
from lit_ctr.sources.source import format_value, rechunk_frames


class CriteoDataModule(BenchmarkDataModule):
    """Criteo as in the GDCN paper: a random 80/10/10 split, with counts bucketized by floor(log² x).

    Args:
        folder: The directory that contains `train.txt`.
        numeric_encoding: How to bucketize the 13 numeric columns.
        min_count: The minimum frequency of a vocabulary entry.
    """

    numeric_columns = tuple(f"I{i}" for i in range(1, 14))
    categorical_columns = tuple(f"C{i}" for i in range(1, 27))

    def __init__(
        self,
        folder: str | Path,
        numeric_encoding: NumericEncoding = "log_squared",
        min_count: int | None = 10,
        **kwargs: Any,
    ) -> None:
        files = DatasetFiles(folder, "https://www.kaggle.com/c/criteo-display-ad-challenge")
        columns = (LABEL, *self.numeric_columns, *self.categorical_columns)
        source = files.open_file("train.txt", separator="\t", column_names=columns)
        splits = DatasetSplits.from_random_split("Criteo", source)
        super().__init__(splits, numeric_encoding=numeric_encoding, min_count=min_count, **kwargs)


class AvazuDataModule(BenchmarkDataModule):
    """Avazu as in the GDCN paper: a random 80/10/10 split, with 22 categorical fields and without `id`.

    Args:
        folder: The directory that contains `train.csv`, or Kaggle's `train.gz`.
        min_count: The minimum frequency of a vocabulary entry.
    """

    categorical_columns = (
        *("hour", "C1", "banner_pos"),
        *(f"{prefix}_{suffix}" for prefix in ("site", "app") for suffix in ("id", "domain", "category")),
        *(f"device_{suffix}" for suffix in ("id", "ip", "model", "type", "conn_type")),
        *(f"C{i}" for i in range(14, 22)),
    )

    def __init__(self, folder: str | Path, min_count: int | None = 5, **kwargs: Any) -> None:
        files = DatasetFiles(folder, "https://www.kaggle.com/c/avazu-ctr-prediction")
        source = files.open_file("train.csv", "train")
        splits = DatasetSplits.from_random_split("Avazu", source, (LABEL, *self.categorical_columns))
        super().__init__(splits, min_count=min_count, **kwargs)


ALIMAMA_TEST_START = int(datetime.fromisoformat("2017-05-12T00:00+08:00").timestamp())
ALIMAMA_USER_COLUMNS = (
    "cms_segid",
    "cms_group_id",
    "final_gender_code",
    "age_level",
    "pvalue_level",
    "shopping_level",
    "occupation",
    "new_user_class_level",
)
ALIMAMA_AD_COLUMNS = ("cate_id", "campaign_id", "customer", "brand")


class AlimamaDataModule(BenchmarkDataModule):
    """Alimama as in the SATrans paper: eight days of Taobao ads, with 15 categorical fields and `price`.

    The last two days are the test set, and validation rows are held out from the other six. `nonclk` is the
    complement of the label, and is excluded.

    Args:
        folder: The directory that contains `raw_sample.csv`, `user_profile.csv` and `ad_feature.csv`.
        scenario: The scenario (domain) column or columns.
        min_count: The minimum frequency of a vocabulary entry.
    """

    categorical_columns = ("user_id", "adgroup_id", "pid", *ALIMAMA_USER_COLUMNS, *ALIMAMA_AD_COLUMNS)
    numeric_columns = ("price",)

    def __init__(
        self,
        folder: str | Path,
        scenario: ColumnNames | None = "shopping_level",
        min_count: int | None = 1,
        **kwargs: Any,
    ) -> None:
        files = DatasetFiles(folder, "https://tianchi.aliyun.com/dataset/56")
        inputs = [files.open_file(name) for name in ("raw_sample.csv", "user_profile.csv", "ad_feature.csv")]
        columns = (LABEL, *self.categorical_columns, "price")
        train_reader, test_reader = (
            DerivedReader(f"Alimama {split}", columns, inputs, partial(_iter_alimama_frames, inputs, split))
            for split in ("train", "test")
        )
        splits = DatasetSplits(Source([train_reader]), None, Source([test_reader]))
        super().__init__(splits, scenario=scenario, min_count=min_count, **kwargs)


def _iter_alimama_frames(inputs: Sequence[Source], split: str, columns: list[str]) -> Iterator[pl.DataFrame]:
    event_source, user_source, ad_source = inputs
    users = read_feature_table(user_source, ("userid", *ALIMAMA_USER_COLUMNS)).rename({"userid": "user_id"})
    ads = read_feature_table(ad_source, ("adgroup_id", *ALIMAMA_AD_COLUMNS, "price"))
    ads = ads.with_columns(pl.col("brand").replace("NULL", None))
    event_columns = ("user", "time_stamp", "adgroup_id", "pid", "clk")
    for frame in stream_frames(event_source, event_columns, integer_columns=["time_stamp"]):
        events = frame.filter((pl.col("time_stamp") >= ALIMAMA_TEST_START) == (split == "test"))
        yield join_feature_tables(events.rename({"user": "user_id", "clk": LABEL}), users, ads)


ALICCP_USER_FIELDS = ("101", "121", "122", "124", "125", "126", "127", "128", "129")
ALICCP_FIELDS = (*ALICCP_USER_FIELDS, "205", "206", "207", "210", "216", "508", "509", "702", "853", "301")


class AliCCPDataModule(BenchmarkDataModule):
    """Ali-CCP (Ma et al., SIGIR 2018) as in the SATrans paper: the official split, with 19 fields.

    The conversion label would leak the click label, and is excluded. Validation rows are held out from the
    training file.

    Args:
        folder: The directory that contains `sample_skeleton_train.csv`, `common_features_train.csv` and the
            two corresponding `test` files.
        scenario: The scenario (domain) column or columns.
        min_count: The minimum frequency of a vocabulary entry.
    """

    categorical_columns = ALICCP_FIELDS

    def __init__(
        self,
        folder: str | Path,
        scenario: ColumnNames | None = "301",
        min_count: int | None = 1,
        **kwargs: Any,
    ) -> None:
        files = DatasetFiles(folder, "https://tianchi.aliyun.com/dataset/408")
        splits = DatasetSplits(_open_aliccp_split(files, "train"), None, _open_aliccp_split(files, "test"))
        super().__init__(splits, scenario=scenario, min_count=min_count, **kwargs)


class AliCCPFileReader(TextFile):
    """Reads `leading_columns`, and then the id of each of `ALICCP_FIELDS`.

    Ali-CCP files have no header. Each line ends with a list of `field 0x02 id 0x03 weight` entries, separated
    by 0x01. Each line of a sample file refers to the line of the common file that has its user's features. If
    a field is repeated in a line, its last id is used.
    """

    def __init__(self, path: Path, *leading_columns: str) -> None:
        super().__init__(path, ReadOptions())
        self.leading_columns = leading_columns

    def read_header(self) -> Sequence[str]:
        return (*self.leading_columns, *ALICCP_FIELDS)

    def iter_frames(self, columns: dict[int, str], chunk_size: int) -> Iterator[pl.DataFrame]:
        expressions = [self._build_expression(index).alias(name) for index, name in columns.items()]
        with self.open_text() as stream:
            frames = (self._split_lines(block).select(expressions) for block in self.iter_blocks(stream))
            yield from rechunk_frames(frames, chunk_size)

    def _build_expression(self, column_index: int) -> pl.Expr:
        if column_index < len(self.leading_columns):
            return pl.nth(column_index)
        prefix = f"\x01{self.read_header()[column_index]}\x02"
        return pl.col("entries").str.extract_all(prefix + "[^\x03]*").list.last().str.strip_prefix(prefix)

    def _split_lines(self, block: str) -> pl.DataFrame:
        lines = pl.Series(list(filter(None, block.split("\n"))), dtype=pl.String)
        column_count = len(self.leading_columns) + 1
        for line in lines.filter(lines.str.count_matches(",", literal=True) != column_count - 1):
            raise DataError(
                f"{self.name}: {format_value(line)} does not have {column_count} comma-separated values. "
                "Download the file again."
            )
        frame = lines.str.splitn(",", column_count).struct.unnest()
        return frame.with_columns(entries="\x01" + pl.nth(-1))


def _open_aliccp_split(files: DatasetFiles, split: str) -> Source:
    sample_path = files.find_file(f"sample_skeleton_{split}.csv")
    samples = Source([AliCCPFileReader(sample_path, "sample", LABEL, "conversion", "common", "count")])
    common_path = files.find_file(f"common_features_{split}.csv")
    common_features = Source([AliCCPFileReader(common_path, "common", "count")])
    reader = DerivedReader(
        f"Ali-CCP {split}",
        (LABEL, *ALICCP_FIELDS),
        (samples, common_features),
        partial(_iter_aliccp_frames, samples, common_features),
    )
    return Source([reader])


def _iter_aliccp_frames(
    samples: Source, common_features: Source, columns: list[str]
) -> Iterator[pl.DataFrame]:
    fields = [column for column in columns if column != LABEL]
    users = read_feature_table(common_features, ["common", *fields])
    coalesced_fields = [pl.coalesce(f"{field}_right", field).alias(field) for field in fields]
    for frame in stream_frames(samples, [LABEL, "common", *fields]):
        yield join_feature_tables(frame, users).select(LABEL, *coalesced_fields)
