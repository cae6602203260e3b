"""Benchmark datasets that are loaded into memory: KuaiRand, MovieLens, Frappe and ML-tag."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import polars as pl

from lit_ctr.data.datasets.base import LABEL, BenchmarkDataModule, DatasetSplits
from lit_ctr.data.datasets.readers import (
    DatasetFiles,
    create_text_source,
    join_feature_tables,
    read_feature_table,
    read_frame,
)
from lit_ctr.data.module import ColumnNames
from lit_ctr.errors import SettingsError

KUAIRAND_EVENT_FILES = ("log_standard_4_22_to_5_08_pure.csv", "log_standard_4_25_to_5_08_pure.csv")
"""The original event log, or a subset with only the dates of `KUAIRAND_DATE_RANGES`."""
KUAIRAND_DATE_RANGES = ((20220425, 20220504), (20220505, 20220506), (20220507, 20220508))
"""The first and last date of the training, validation and test sets."""
KUAIRAND_EVENT_COLUMNS = (
    "user_id",
    "video_id",
    "date",
    "hourmin",
    "time_ms",
    "is_click",
    "duration_ms",
    "tab",
)
KUAIRAND_USER_COLUMNS = (
    "user_id",
    "user_active_degree",
    "is_live_streamer",
    "is_video_author",
    "follow_user_num",
    "fans_user_num",
    "friend_user_num",
    "register_days",
)
KUAIRAND_VIDEO_COLUMNS = ("video_id", "author_id", "video_type", "upload_type", "music_type", "tag")


class KuaiRandDataModule(BenchmarkDataModule):
    """KuaiRand-Pure (Gao et al., CIKM 2022): two weeks of short-video impressions, split by date.

    Post-click feedback, such as play time, likes and stay time, would leak the label, and is excluded.

    Args:
        folder: The directory that contains `log_standard_4_22_to_5_08_pure.csv`, `user_features_pure.csv` and
            `video_features_basic_pure.csv`.
        scenario: The scenario (domain) column or columns.
    """

    def __init__(self, folder: str | Path, scenario: ColumnNames | None = "tab", **kwargs: Any) -> None:
        events, users, videos = _read_kuairand(folder)
        hour = (pl.col("hourmin") // 100).alias("hour")
        events = events.select("date", "user_id", "video_id", "tab", "duration_ms", hour, LABEL)
        splits = _split_by_date(join_feature_tables(events, users, videos))
        super().__init__(splits, scenario=scenario, **kwargs)


class KuaiRandFeedDataModule(BenchmarkDataModule):
    """KuaiRand-Pure as a multi-task event log: ids, a timestamp, three labels, and two feature tables.

    Args:
        folder: The same directory as for `KuaiRandDataModule`.
        scenario: The scenario (domain) column or columns.
    """

    def __init__(self, folder: str | Path, scenario: ColumnNames | None = "tab", **kwargs: Any) -> None:
        labels = (LABEL, "long_view", "is_like")
        events, users, videos = _read_kuairand(folder, labels[1:], ["video_duration"])
        tables = {
            "user_id": create_text_source("KuaiRand users", users),
            "video_id": create_text_source("KuaiRand videos", videos),
        }
        splits = _split_by_date(events.select("date", "time_ms", "user_id", "video_id", "tab", *labels))
        defaults: dict[str, Any] = {"label": labels, "time": "time_ms", "tables": tables}
        super().__init__(splits, scenario=scenario, **defaults | kwargs)


def _read_kuairand(
    directory: str | Path, extra_labels: Sequence[str] = (), extra_video_columns: Sequence[str] = ()
) -> tuple[pl.DataFrame, pl.DataFrame, pl.DataFrame]:
    """Return the deduplicated events in time order, the user table and the video table."""
    files = DatasetFiles(directory, "https://zenodo.org/records/10439422 (KuaiRand-Pure.tar.gz)")
    source = files.open_file(*KUAIRAND_EVENT_FILES)
    event_columns = [*KUAIRAND_EVENT_COLUMNS, *extra_labels, *source.columns]
    events = read_frame(source, event_columns, integer_columns=["date", "hourmin", "time_ms"])
    events = events.unique(maintain_order=True)  # The original file has exact duplicates.
    # The original file is sorted by user. The benchmark is sorted by month, and then by timestamp.
    events = events.sort(pl.col("date") // 100, "time_ms", maintain_order=True).rename({"is_click": LABEL})
    users = read_feature_table(files.open_file("user_features_pure.csv"), KUAIRAND_USER_COLUMNS)
    video_columns = [*KUAIRAND_VIDEO_COLUMNS, *extra_video_columns]
    videos = read_feature_table(files.open_file("video_features_basic_pure.csv"), video_columns)
    return events, users, videos


def _split_by_date(events: pl.DataFrame) -> DatasetSplits:
    frames = (events.filter(pl.col("date").is_between(*dates)).drop("date") for dates in KUAIRAND_DATE_RANGES)
    return DatasetSplits.from_frames("KuaiRand", frames)


class MovieLensDataModule(BenchmarkDataModule):
    """MovieLens 100K with a random 80/10/10 split. A rating of 4 or 5 is a positive label.

    Args:
        folder: The directory that contains `u.data` and `u.user`.
        scenario: The scenario (domain) column or columns. `age_band` bucketizes the age at 25 and 35.
    """

    def __init__(self, folder: str | Path, scenario: ColumnNames | None = "age_band", **kwargs: Any) -> None:
        files = DatasetFiles(folder, "https://grouplens.org/datasets/movielens/100k/")
        rating_columns = ("user_id", "movie_id", "rating", "time")
        rating_source = files.open_file("u.data", separator="\t", column_names=rating_columns)
        user_columns = ("user_id", "age", "gender", "occupation", "zip_code")
        user_source = files.open_file("u.user", separator="|", column_names=user_columns)
        users = read_feature_table(user_source, user_columns, integer_columns=["age"])
        ratings = read_frame(rating_source, rating_source.columns[:3], integer_columns=["rating"])
        age = pl.col("age")
        age_band = (
            pl.when(age < 25)
            .then(pl.lit("young"))
            .when(age < 35)
            .then(pl.lit("middle"))
            .when(age >= 35)
            .then(pl.lit("older"))
        )
        events = join_feature_tables(ratings, users).with_columns(
            age_band=age_band, click=(pl.col("rating") > 3).cast(pl.Int8)
        )
        source = create_text_source("MovieLens", events.drop("rating"))
        super().__init__(DatasetSplits.from_random_split("MovieLens", source), scenario=scenario, **kwargs)


SplitMode = Literal["pooled", "official"]


class _LibFMDataModule(BenchmarkDataModule):
    """The base class of the datasets of He and Chua (2017), which are in libFM format."""

    file_stem: str

    def __init__(
        self, folder: str | Path, split: SplitMode = "pooled", min_count: int | None = 1, **kwargs: Any
    ) -> None:
        """Read the three libFM files.

        Args:
            folder: The directory that contains the `train`, `validation` and `test` files of He and Chua
                (2017), in libFM format.
            split: `pooled` concatenates the files and splits them 80/10/10 at random, as in the GDCN paper.
                `official` uses each file as one split.
            min_count: The minimum frequency of a vocabulary entry.
        """
        if split not in get_args(SplitMode):
            raise SettingsError(f"`split` must be 'pooled' or 'official', not {split!r}.")
        files = DatasetFiles(folder, "https://github.com/hexiangnan/neural_factorization_machine")
        columns, frames = (LABEL, *self.categorical_columns), []
        for split_name in ("train", "validation", "test"):
            source = files.open_file(f"{self.file_stem}.{split_name}.libfm", column_names=columns)
            frames.append(read_frame(source, columns).with_columns(pl.col(LABEL).replace("-1", "0")))
        if split == "official":
            splits = DatasetSplits.from_frames(self.file_stem, frames)
        else:
            pooled_source = create_text_source(self.file_stem, pl.concat(frames))
            splits = DatasetSplits.from_random_split(self.file_stem, pooled_source)
        super().__init__(splits, min_count=min_count, **kwargs)


class FrappeDataModule(_LibFMDataModule):
    """Frappe (Baltrunas et al., 2015): context-aware app usage, with two sampled negatives per positive."""

    file_stem = "frappe"
    categorical_columns = (
        "user_id",
        "item_id",
        "daytime",
        "weekday",
        "isweekend",
        "homework",
        "cost",
        "weather",
        "country",
        "city",
    )


class MovieLensTagDataModule(_LibFMDataModule):
    """ML-tag as in the GDCN paper. The label is whether `user_id` applied `tag_id` to `movie_id`."""

    file_stem = "ml-tag"
    categorical_columns = ("user_id", "movie_id", "tag_id")
