import base64
import json
import struct
from datetime import date, datetime
from pathlib import Path

import polars as pl
import pytest
from deltalake import DeltaTable

from lit_ctr.errors import DataError
from tests.sources.helpers import read_rows


def append_commits(commit_count=6, **options):
    """Append the rows `2 * i` and `2 * i + 1` in commit `i`. Each `day` has two commits."""
    for commit in range(commit_count):
        rows = pl.DataFrame({"n": [2 * commit, 2 * commit + 1], "day": f"day {9 - commit // 2}%"})
        rows.write_delta("log", mode="append", delta_write_options=options)
    return DeltaTable("log")


def read_numbers():
    return [number for (number,) in read_rows("log", ["n"])]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"partition_by": "day"}])
def test_rows_keep_commit_order_through_checkpoint_and_compaction(options):
    table = append_commits(**options)
    expected = [(number, f"day {9 - number // 4}%") for number in range(12)]
    assert read_rows("log") == expected
    table.create_checkpoint()
    assert read_rows("log") == expected
    table.optimize.compact()
    assert read_rows("log") == expected


def test_repeated_compaction_keeps_order_and_vacuum_keeps_rows():
    append_commits(3).optimize.compact()
    pl.DataFrame({"n": [6], "day": "x"}).write_delta("log", mode="append")
    DeltaTable("log").optimize.compact()
    pl.DataFrame({"n": [7], "day": "x"}).write_delta("log", mode="append")
    assert read_numbers() == list(range(8))
    DeltaTable("log").vacuum(0, dry_run=False, enforce_retention_duration=False)
    numbers = read_numbers()
    assert (sorted(numbers), numbers[-1]) == (list(range(8)), 7)


def test_rows_deleted_after_compaction_stay_deleted():
    table = append_commits(3)
    table.optimize.compact()
    table.delete("n = 3")
    assert sorted(read_numbers()) == [0, 1, 2, 4, 5]


def test_files_of_expired_commits_are_ordered_by_modification_time():
    append_commits().create_checkpoint()
    pl.DataFrame({"n": [12], "day": "x"}).write_delta("log", mode="append")
    for version in range(5):
        Path(f"log/_delta_log/{version:020}.json").unlink()
    assert read_numbers() == list(range(13))


def test_rewritten_files_keep_their_position():
    table = append_commits(partition_by="day")
    table.delete("n = 2")
    backfill = pl.DataFrame({"n": [40], "day": "day 8%"})
    backfill.write_delta("log", mode="overwrite", delta_write_options={"predicate": "day = 'day 8%'"})
    assert read_numbers() == [0, 1, 3, 40, 8, 9, 10, 11]


def test_overwrite_sorts_partitions_by_name_and_restore_reverts_order():
    append_commits(4, partition_by="day")
    pl.DataFrame({"n": [30, 20, 10], "day": ["day 10%", "day 9%", "day 8%"]}).write_delta(
        "log", mode="overwrite"
    )
    assert read_numbers() == [10, 20, 30]
    DeltaTable("log").restore(3)
    assert read_numbers() == list(range(8))


def test_added_column_and_null_partition_read_as_null():
    options = {"partition_by": "day", "schema_mode": "merge"}
    pl.DataFrame({"n": [0], "day": [7]}).write_delta("log", delta_write_options=options)
    rows = pl.DataFrame({"n": [1], "day": pl.Series([None], dtype=pl.Int64), "site": "a"})
    rows.write_delta("log", mode="append", delta_write_options=options)
    assert read_rows("log", ["n", "day", "site"]) == [(0, 7, None), (1, None, "a")]
    assert read_rows("log", ["day"]) == [(7,), (None,)]


def test_typed_partitions_keep_dtypes_and_emptied_table_has_no_rows():
    rows = pl.DataFrame({"user": [{"id": 7}], "day": [date(2024, 3, 1)], "at": [datetime(2024, 3, 1, 9)]})
    rows.write_delta("log", delta_write_options={"partition_by": ["day", "at"]})
    assert read_rows("log") == [(7, date(2024, 3, 1), datetime(2024, 3, 1, 9))]
    DeltaTable("log").delete()
    assert read_rows("log") == []


def commit_actions(version, *actions):
    Path(f"log/_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def test_deletion_vector_removes_rows():
    pl.DataFrame({"n": range(40)}).write_delta("log")
    lines = Path(f"log/_delta_log/{0:020}.json").read_text().splitlines()
    (add_action,) = (action["add"] for action in map(json.loads, lines) if "add" in action)
    # An inline roaring bitmap of the row indices 3, 4, 7, 11, 18 and 29, in Z85.
    bitmap = struct.pack("<IQIIIHHI6H", 1681511377, 1, 0, 12346, 1, 0, 5, 16, 3, 4, 7, 11, 18, 29)
    vector = {"storageType": "i", "pathOrInlineDv": base64.z85encode(bitmap).decode()}
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("deletionVectors",))
    commit_actions(
        1,
        {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}},
        {"remove": {"path": add_action["path"], "dataChange": True}},
        {"add": add_action | {"deletionVector": vector | {"sizeInBytes": len(bitmap), "cardinality": 6}}},
    )
    assert read_numbers() == [number for number in range(40) if number not in (3, 4, 7, 11, 18, 29)]


def test_column_mapping_raises():
    options = {"configuration": {"delta.columnMapping.mode": "name"}}
    pl.DataFrame({"n": [0]}).write_delta("log", delta_write_options=options)
    with pytest.raises(DataError, match="columnMapping"):
        read_rows("log")
