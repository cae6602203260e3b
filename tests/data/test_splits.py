import logging

import numpy as np
import polars as pl
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.errors import DataError
from lit_ctr.schema import OOV_INDEX
from tests.data.helpers import (
    concatenate_batches,
    get_row_indices,
    make_numbered_frame,
    prepare_numbered_data,
)
from tests.helpers import make_click_frame


def get_split_indices(data):
    return sorted(get_row_indices(data.train_dataloader())), get_row_indices(data.val_dataloader())


def make_timestamped_frame(timestamps):
    return make_numbered_frame(len(timestamps)).with_columns(when=pl.Series(timestamps))


@pytest.mark.slow
def test_random_split_is_determined_by_the_seed():
    train, val = get_split_indices(prepare_numbered_data(make_numbered_frame(500), val_fraction=0.2))
    assert len(val) == 100
    assert sorted(train + val) == list(range(500))
    assert get_split_indices(prepare_numbered_data(make_numbered_frame(500), val_fraction=0.2))[1] == val
    assert (
        get_split_indices(prepare_numbered_data(make_numbered_frame(500), val_fraction=0.2, seed=1))[1] != val
    )


@pytest.mark.slow
def test_split_is_independent_of_the_storage_format():
    frame = make_numbered_frame(300)
    frame[:77].write_csv("a.csv")
    frame[77:].write_parquet("b.parquet")
    assert get_split_indices(prepare_numbered_data(["a.csv", "b.parquet"])) == get_split_indices(
        prepare_numbered_data(frame)
    )


def test_encoder_is_fitted_without_validation_rows():
    frame = make_numbered_frame(200).select("click", "number", id=pl.format("id{}", "number"))
    data = prepare_numbered_data(frame, categorical="id", min_count=1)
    assert (concatenate_batches(data.val_dataloader(), "ids") == OOV_INDEX).all()
    assert (concatenate_batches(data.train_dataloader(), "ids") != OOV_INDEX).all()
    assert data.encoder.validation_oov_rates == {"id": 1.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "timestamps",
    [
        [1700000001, 1700000000, 1700000003, 1700000002],
        [2**62 + 1, 2**62, 2**62 + 3, 2**62 + 2],
        [9.5, 8.25, 100.0, 10.0],
        ["2024-1-9", "2023-12-31", "2024-10-1", "2024-1-10"],
    ],
)
def test_temporal_split_holds_out_the_latest_rows(timestamps):
    frame = make_timestamped_frame(timestamps * 2).with_columns(click=pl.int_range(8) // 4)
    frame.write_csv("train.csv")
    for rows in ("train.csv", frame):
        assert get_split_indices(prepare_numbered_data(rows, time="when", val_fraction=0.25)) == (
            [0, 1, 3, 4, 5, 7],
            [2, 6],
        )
        assert get_split_indices(prepare_numbered_data(rows, time="when", val_fraction=0.75)) == (
            [1, 5],
            [0, 2, 3, 4, 6, 7],
        )


@pytest.mark.slow
def test_temporal_split_does_not_separate_equal_timestamps():
    days = np.repeat([20240101, 20240102, 20240103], [100, 92, 8])
    assert get_split_indices(prepare_numbered_data(make_timestamped_frame(days), time="when"))[1] == list(
        range(192, 200)
    )


@pytest.mark.parametrize(
    ("timestamps", "message"),
    [([5, 5, 5, 5], "'when' has the same timestamp"), (["1", "2", "soon", "4"], "row 3.*'when'")],
)
def test_constant_or_invalid_timestamps_raise(timestamps, message):
    with pytest.raises(DataError, match=message):
        prepare_numbered_data(make_timestamped_frame(timestamps), time="when", val_fraction=0.5)


def test_row_with_missing_timestamp_is_in_the_training_set():
    assert get_split_indices(prepare_numbered_data(make_timestamped_frame([*range(99), None]), time="when"))[
        1
    ] == list(range(89, 99))


@pytest.mark.slow
@pytest.mark.parametrize(("row_count", "fraction"), [(10, None), (99, None), (5, 0.1), (500, 0)])
def test_tiny_dataset_or_zero_val_fraction_has_no_validation_set(row_count, fraction):
    data = prepare_numbered_data(make_numbered_frame(row_count), val_fraction=fraction)
    assert data.train_dataloader().row_count == row_count
    assert data.val_dataloader() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row_count", "time", "expected_message"),
    [(200, None, "a random 10%"), (200, "when", "the latest 10%"), (20, None, "No validation")],
)
def test_schema_and_split_are_logged_once(caplog, row_count, time, expected_message):
    caplog.set_level(logging.INFO)
    prepare_numbered_data(make_timestamped_frame(range(row_count)), time=time).prepare()
    assert caplog.text.count(expected_message) == 1
    assert caplog.text.count("noise_category") == 1


def get_split_column(data, name):
    data.prepare()
    return [rows.columns[name] for rows in (data.prepared.split.train, data.prepared.split.val)]


@pytest.mark.slow
@pytest.mark.parametrize("duplicate_count", [40, 2000], ids=["few", "all"])
@pytest.mark.parametrize(
    "columns", [pl.all(), ["user_id", "item_id", "click"]], ids=["all_columns", "two_ids"]
)
def test_duplicate_rows_are_in_the_same_split(duplicate_count, columns):
    frame = make_click_frame(2000).select(columns)
    frame = pl.concat([frame, frame[:duplicate_count], frame[:duplicate_count]]).with_row_index("event")
    frame.sample(fraction=1, shuffle=True, seed=0).write_csv("train.csv")
    data = CTRDataModule("train.csv", ignore="event", val_fraction=0.1)
    train, val = get_split_column(data, "key")
    assert not np.isin(val, train).any()
    assert len(train) + len(val) == len(frame)
    assert len(val) / len(frame) == pytest.approx(0.1, abs=0.012)
    reloaded_data = CTRDataModule("train.csv", val_fraction=0.1)
    reloaded_data.prepare(data.encoder, fit=False)
    assert concatenate_batches(reloaded_data.val_dataloader(), "ids").equal(
        concatenate_batches(data.val_dataloader(), "ids")
    )


def test_equal_inputs_with_independent_labels_are_split_at_random():
    train, val = get_split_column(
        CTRDataModule(make_click_frame(3000).select("category", "device", "click")), "key"
    )
    assert len(val) == 300
    assert np.isin(val, train).all()


@pytest.mark.slow
def test_rows_of_a_group_are_in_the_same_split():
    frame = make_click_frame(2000).with_columns(request=pl.int_range(2000) % 317)
    train, val = get_split_column(CTRDataModule(frame, group="request", ignore="request"), "group")
    assert not np.isin(val, train).any()
    assert len(val) == pytest.approx(200, abs=7)


@pytest.mark.slow
def test_group_split_fraction_increases_with_duplicate_rows():
    frame = make_click_frame(1000).with_columns(request=pl.int_range(1000) % 317)
    train, val = get_split_column(
        CTRDataModule(pl.concat([frame] * 2), group="request", ignore="request"), "group"
    )
    assert not np.isin(val, train).any()
    assert len(val) == pytest.approx(400, abs=14)


@pytest.mark.slow
def test_low_cardinality_group_falls_back_to_a_random_split():
    train, val = get_split_column(CTRDataModule(make_click_frame(1000), group="device"), "group")
    assert len(val) == 100
    assert set(val) == set(train)


@pytest.mark.slow
def test_temporal_split_keeps_short_groups_together_and_divides_long_ones():
    frame = make_timestamped_frame(range(1000)).with_columns(
        request=pl.int_range(1000) // 7, user=pl.int_range(1000) % 7
    )
    assert get_split_indices(prepare_numbered_data(frame, time="when", group="request"))[1] == list(
        range(896, 1000)
    )
    assert get_split_indices(prepare_numbered_data(frame, time="when", group="user"))[1] == list(
        range(900, 1000)
    )
