import gzip
import pickle
import zlib
from pathlib import Path

import polars as pl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from lit_ctr.data import datasets
from lit_ctr.data.datasets.base import compute_split_buckets
from lit_ctr.errors import DataError, SettingsError
from tests.data import benchmark_files

DATA_MODULE_CLASSES = {
    "criteo": datasets.CriteoDataModule,
    "avazu": datasets.AvazuDataModule,
    "frappe": datasets.FrappeDataModule,
    "ml_tag": datasets.MovieLensTagDataModule,
    "movielens": datasets.MovieLensDataModule,
    "kuairand": datasets.KuaiRandDataModule,
    "alimama": datasets.AlimamaDataModule,
    "aliccp": datasets.AliCCPDataModule,
}


def make_data_module(name, **options):
    getattr(benchmark_files, f"write_{name}")("raw")
    return DATA_MODULE_CLASSES[name]("raw", **options)


def export_splits(data):
    return {path.stem: pl.read_csv(path, infer_schema=False) for path in data.write_splits("splits")}


def replace_in_file(path, old, new):
    Path(path).write_text(Path(path).read_text().replace(old, new, 1))


@pytest.mark.parametrize("name", DATA_MODULE_CLASSES)
def test_missing_file_raises_with_the_download_url(name):
    with pytest.raises(
        DataError, match=r"`folder='missing'` contains neither .* Download the dataset from https://"
    ):
        DATA_MODULE_CLASSES[name]("missing")


@pytest.mark.slow
@pytest.mark.parametrize("name", DATA_MODULE_CLASSES)
def test_gzipped_files_equal_uncompressed_files_and_encode(name):
    expected = export_splits(make_data_module(name))
    for path in list(filter(Path.is_file, Path("raw").rglob("*"))):
        Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    data = pickle.loads(pickle.dumps(DATA_MODULE_CLASSES[name]("raw")))  # As for a spawned process.
    assert all(frame.equals(expected[split]) for split, frame in export_splits(data).items())
    data.prepare()
    assert data.test_dataloader().row_count == expected["test"].height > 0


@given(st.integers(0, 10**9), st.integers(0, 30))
@example(0, 25_000)
@example(99_990, 20)
def test_split_bucket_is_the_checksum_of_the_row_index(offset, row_count):
    assert compute_split_buckets(offset, row_count).tolist() == [
        zlib.crc32(b"%d" % row) % 10 for row in range(offset, offset + row_count)
    ]


def test_criteo_is_split_by_row_index_with_distinct_fingerprints():
    data = make_data_module("criteo")
    rows = {split: frame["I1"].cast(int).to_list() for split, frame in export_splits(data).items()}
    assert rows["valid"] == [
        row for row in range(benchmark_files.ROW_COUNT) if zlib.crc32(b"%d" % row) % 10 == 8
    ]
    assert sorted(rows["train"] + rows["valid"] + rows["test"]) == list(range(benchmark_files.ROW_COUNT))
    original_fingerprints = {source.compute_fingerprint() for source in data.splits}
    replace_in_file("raw/train.txt", "68fd1e64", "68fd1e65")
    assert len(original_fingerprints | {source.compute_fingerprint() for source in data.splits}) == 6


@pytest.mark.slow
def test_declared_column_overrides_the_predefined_type():
    settings = make_data_module("criteo", ignore="c1", categorical=["I2"], min_count=2).prepare().settings
    assert (len(settings.categorical), len(settings.numeric), settings.min_count) == (26, 12, 2)
    assert (settings.ignore, settings.numeric_encoding) == (("C1",), "log_squared")


def test_avazu_drops_id_and_does_not_overwrite_its_input():
    data = make_data_module("avazu")
    assert export_splits(data)["train"].columns == benchmark_files.AVAZU_HEADER.split(",")[1:]
    with pytest.raises(SettingsError, match="would overwrite the input file"):
        data.write_splits("raw")
    assert len(Path("raw/train.csv").read_text().splitlines()) == 1 + benchmark_files.ROW_COUNT


def test_frappe_supports_official_and_pooled_splits():
    official, pooled = (
        export_splits(make_data_module("frappe", split=split)) for split in ("official", "pooled")
    )
    assert (
        [frame.height for frame in official.values()]
        == [84, 24, 12]
        != [frame.height for frame in pooled.values()]
    )
    assert sorted(pl.concat(official.values()).rows()) == sorted(pl.concat(pooled.values()).rows())
    assert official["test"]["click"].to_list()[:2] == ["1", "0"]


def test_movielens_binarizes_ratings_and_bucketizes_age():
    rows = (
        pl.concat(export_splits(make_data_module("movielens")).values())
        .sort(pl.col("movie_id").cast(int))
        .head(5)
    )
    assert rows.columns == [
        "user_id",
        "movie_id",
        "age",
        "gender",
        "occupation",
        "zip_code",
        "age_band",
        "click",
    ]
    assert rows["click"].to_list() == ["0", "0", "0", "1", "1"]
    assert rows["age_band"].to_list() == ["young", "middle", "middle", "older", "young"]


def test_kuairand_is_split_by_date_sorted_and_deduplicated_without_feedback_columns():
    data = make_data_module("kuairand")
    frames = export_splits(data)
    assert ["".join(frame["video_id"]) for frame in frames.values()] == ["111222", "333444", "555666"]
    assert "".join(frames["train"]["user_id"]) == "210210"
    assert {"play_time_ms", "time_ms", "date"}.isdisjoint(frames["train"].columns)
    assert frames["train"].select("hour", "tag").row(0) == ("13", "20,43")
    assert not next(data.splits.train.chunks()).comma_may_be_decimal


def test_kuairand_feed_has_three_labels_and_feature_tables():
    benchmark_files.write_kuairand("raw")
    data = datasets.KuaiRandFeedDataModule("raw")
    assert data.splits.test.columns == [
        "time_ms",
        "user_id",
        "video_id",
        "tab",
        "click",
        "long_view",
        "is_like",
    ]
    assert "author_id" in data.tables["video_id"].columns
    assert data.data_config["label"] == ["click", "long_view", "is_like"]


@pytest.mark.parametrize(
    ("file_name", "old", "new", "message"),
    [
        ("log_standard_4_22_to_5_08_pure.csv", "20220425", "", "column 'date': '' is not an integer"),
        ("user_features_pure.csv", "\n1,", "\n0,", "column 'user_id': '0' is a duplicate key"),
    ],
)
def test_invalid_date_or_duplicate_key_raises(file_name, old, new, message):
    benchmark_files.write_kuairand("raw")
    replace_in_file(f"raw/data/{file_name}", old, new)
    with pytest.raises(DataError, match=f"{file_name}, {message}"):
        datasets.KuaiRandDataModule("raw")


def test_alimama_splits_at_beijing_midnight_and_keeps_users_without_a_profile():
    frames = export_splits(make_data_module("alimama"))
    assert {split: frame.shape for split, frame in frames.items()} == {"train": (100, 17), "test": (20, 17)}
    assert frames["train"].select("click", "shopping_level", "brand", "price").rows()[:4] == [
        ("1", "1", None, "10.5"),
        ("0", "2", "1", "21.0"),
        ("0", "3", "2", "31.5"),
        ("0", None, None, "10.5"),
    ]


def test_aliccp_joins_user_features_and_drops_the_conversion_label():
    train = export_splits(make_data_module("aliccp"))["train"]
    assert train.shape == (benchmark_files.ROW_COUNT, 20)
    non_null_values = {field: value for field, value in train.row(5, named=True).items() if value is not None}
    assert non_null_values == {"click": "1", "101": "1", "127": "40", "205": "5", "210": "9", "301": "2"}


def test_truncated_aliccp_line_raises():
    data = make_data_module("aliccp")
    with Path("raw/sample_skeleton_test.csv").open("a") as stream:
        stream.write("21,0,0")
    with pytest.raises(
        DataError, match=r"sample_skeleton_test\.csv: '21,0,0' does not have 6 comma-separated values"
    ):
        data.write_splits("splits")
    assert not Path("splits").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "directory", "expected_row_count"),
    [("kuairand", "kuairand", 222_869), ("movielens", "ml100k", 100_000), ("frappe", "frappe", 288_609)],
)
def test_real_dataset_has_the_expected_row_count(real_data, name, directory, expected_row_count):
    assert (
        sum(
            frame.height for frame in export_splits(DATA_MODULE_CLASSES[name](real_data / directory)).values()
        )
        == expected_row_count
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected_field_count"), [("criteo", 39), ("avazu", 22)])
def test_real_dataset_has_the_field_count_of_the_paper(real_data, name, expected_field_count):
    assert (
        len(DATA_MODULE_CLASSES[name](real_data / name, click_stats=False).prepare().schema.fields)
        == expected_field_count
    )
