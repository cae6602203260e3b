"""Servers and readers that share one event store."""

import pickle
import resource
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from lit_ctr import Scorer, deployment
from lit_ctr.errors import CorruptEventStoreError, DataError, EventStoreError, SettingsError
from lit_ctr.event_store.directory import DirectoryStore
from lit_ctr.event_store.files import list_store_files
from lit_ctr.event_store.records import Record, RecordKind
from lit_ctr.log_position import LogPosition
from lit_ctr.scoring import MissingEventsWarning
from tests.event_store.helpers import (
    MARKS,
    NEW_USER,
    QUERIES,
    assert_scores,
    execute_sql,
    make_events,
    predict_reference,
    read_stored_rows,
    write_model,
)
from tests.postgres import PASSWORD

pytestmark = MARKS
EVENTS = make_events(0, 60)


@pytest.fixture(autouse=True)
def _write_live_model():
    write_model("live")


def test_replicas_follow_each_other_and_count_a_retry_once(start_service, event_store):
    first, second = start_service(event_store=event_store), start_service(event_store=event_store)
    assert first.observe(EVENTS[:40]).rows == 40
    result = second.observe(EVENTS[30:])  # It has not polled since the first call.
    assert (result.rows, result.duplicates) == (20, 10)
    second.update_table("user_id", [NEW_USER])
    first.follow_store()
    for predictor in (
        first.predictor,
        second.predictor,
        Scorer("live"),
        pickle.loads(pickle.dumps(Scorer("live"))),
    ):
        assert_scores(predictor, predict_reference(0, EVENTS, [NEW_USER]))
    assert_scores(Scorer("live", catch_up=False), predict_reference())


@pytest.mark.slow
def test_background_thread_follows_and_checkpoints_on_exit(start_service, event_store):
    writer, follower = start_service(event_store=event_store), start_service(event_store=event_store)
    expected = predict_reference(0, EVENTS)
    with follower.run_background_tasks():
        writer.observe(EVENTS)
        deadline = time.monotonic() + 20  # The test machine may be overloaded.
        while not np.allclose(follower.predictor.predict(QUERIES), expected, atol=1e-5):
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert_scores(Scorer("live", catch_up=False), expected)


@pytest.mark.slow
def test_follower_misses_no_record_of_concurrent_writers(event_store):
    def append_records(writer_index):
        with closing(DirectoryStore(Path("live"), event_store)) as store:
            for index in range(25):
                store.append_record(Record(RecordKind.EVENTS, f"{writer_index} {index}", b""))

    keys, position = [], None
    with ThreadPoolExecutor(4) as pool, closing(DirectoryStore(Path("live"), event_store)) as store:
        writers = [pool.submit(append_records, writer_index) for writer_index in range(4)]
        is_finished = False
        while not is_finished:
            is_finished, page = all(writer.done() for writer in writers), store.read_page(position)
            for record in page.records if page else []:
                keys.append(record.key)
                position = LogPosition(page.header.store_id, record.offset, record.token)
        for writer in writers:
            writer.result()
    assert sorted(keys) == sorted(
        f"{writer_index} {index}" for writer_index in range(4) for index in range(25)
    )


def test_checkpoint_of_one_replica_does_not_reload_another(start_service):
    first, second = start_service(), start_service()
    predictor = second.predictor
    second.observe(EVENTS[:30])
    first.observe(EVENTS[30:])
    first.write_checkpoint()
    second.write_checkpoint()  # It is behind, and must not overwrite the later checkpoint.
    second.reload_if_changed()
    assert second.predictor is predictor
    assert_scores(Scorer("live", catch_up=False), predict_reference(0, EVENTS))


def test_invalid_and_empty_updates_write_nothing(start_service):
    service = start_service()
    with pytest.raises(DataError, match="row 61"):
        service.observe([*EVENTS, EVENTS[0] | {"click": 7}])
    with pytest.raises(SettingsError, match="device"):
        service.update_table("device", [NEW_USER])
    assert service.observe([]).rows == 0
    service.write_checkpoint()
    assert not list(Path("live").glob(".*"))
    with pytest.raises(SettingsError, match="read-only"):
        start_service(writable=False).observe(EVENTS)


def test_store_keeps_only_the_columns_that_a_model_reads(start_service, event_store):
    service = start_service(event_store=event_store)
    service.observe(EVENTS)
    service.update_table("user_id", [NEW_USER | {"email": "new@example.com"}])
    assert not {"email", "device"} & set(read_stored_rows().columns)
    start_service(keep_columns=["device"]).follow_store()
    deployment.observe("live", make_events(60, 70))  # The setting applies to every writer.
    assert read_stored_rows()["device"].count() == 10
    assert "email" not in read_stored_rows().columns


def test_only_checkpointed_records_expire(start_service, event_store):
    service = start_service(event_store=event_store)
    service.observe(EVENTS[:20])
    service.write_checkpoint()
    assert len(read_stored_rows()) == 20
    lagging, service = start_service(), start_service(retention=0)
    service.observe(EVENTS[20:40])
    service.write_checkpoint()
    assert len(read_stored_rows()) == 0
    service.observe(EVENTS[40:])
    service._live_states[0].expire_records()
    assert len(read_stored_rows()) == 20

    lagging.follow_store()
    assert "behind the retention" in lagging.store_error
    lagging.reload_if_changed()
    lagging.follow_store()
    assert lagging.store_error is None
    assert_scores(lagging.predictor, predict_reference(0, EVENTS))
    write_model("live", seed=1)
    with pytest.warns(MissingEventsWarning, match="have expired"):
        assert_scores(Scorer("live"), predict_reference(1, EVENTS[40:]))


@pytest.mark.parametrize(
    "statement",
    [
        'UPDATE lit_ctr_records SET payload = substr(payload, 1, 50) WHERE "offset" = 2',
        'UPDATE lit_ctr_records SET append_time = 0 WHERE "offset" = 2',
        'DELETE FROM lit_ctr_records WHERE "offset" = 2',
    ],
)
def test_corrupt_record_is_reported_and_can_be_discarded(start_service, event_store, statement):
    service, follower = start_service(event_store=event_store), start_service(event_store=event_store)
    for start in (0, 20, 40):
        service.observe(EVENTS[start : start + 20])
    execute_sql(statement)
    for load in (Scorer, start_service):
        with pytest.raises(CorruptEventStoreError, match=r"record 2 .* `lit-ctr repair`"):
            load("live")
    follower.follow_store()
    assert "record 2" in follower.store_error
    assert deployment.repair("live") == [2]
    follower.follow_store()
    assert_scores(follower.predictor, predict_reference(0, EVENTS[:20] + EVENTS[40:]))


@pytest.mark.slow
def test_flipped_byte_or_truncation_never_drops_a_record_silently(start_service):
    service = start_service()
    for start in range(0, 60, 10):
        service.observe(EVENTS[start : start + 10])
    service.close()
    (path,) = list_store_files(Path("live"))
    content = path.read_bytes()

    def read_records(file_content):
        path.write_bytes(file_content)
        with closing(DirectoryStore(Path("live"))) as directory_store, directory_store.connect() as store:
            return list(store.iter_records())

    expected_records, error_count = read_records(content), 0
    used_indices = np.flatnonzero(np.frombuffer(content, np.uint8))
    page_header_indices = [start + index for start in range(4096, len(content), 4096) for index in range(12)]
    variants = [content[:size] for size in (0, 100, 4096, len(content) - 4096, len(content) - 1)]
    for index in [*np.random.default_rng(0).choice(used_indices, 60), *page_header_indices]:
        variants.append(content[:index] + bytes([content[index] ^ 0x41]) + content[index + 1 :])
    for variant in variants:
        try:
            assert read_records(variant) == expected_records
        except EventStoreError:
            error_count += 1
    assert error_count > 60


@contextmanager
def limit_file_size(byte_count):
    """Make every write beyond `byte_count` fail, as on a full disk. Python ignores SIGXFSZ."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("stored_count", [0, 20])
def test_full_disk_is_reported_until_space_is_free(start_service, stored_count):
    service = start_service()
    service.observe(EVENTS[:stored_count])
    with limit_file_size(0):
        with pytest.raises(EventStoreError):
            service.observe(EVENTS[stored_count:])
        service.follow_store()
    assert "unavailable" in service.store_error
    assert_scores(service.predictor, predict_reference(0, EVENTS[:stored_count]))
    service.follow_store()
    assert service.store_error is None
    assert service.observe(EVENTS[stored_count:]).rows == 60 - stored_count


@pytest.mark.parametrize("method", ["move", "delete", "copy", "symlink"])
@pytest.mark.parametrize("has_own_store", [False, True])
def test_replacing_a_served_directory_keeps_its_events(start_service, event_store, method, has_own_store):
    if method == "symlink":
        Path("live").symlink_to(Path("live").rename("old"))
    first, second = start_service(event_store=event_store), start_service(event_store=event_store)
    first.observe(EVENTS[:20])
    second.update_table("user_id", [NEW_USER])
    first.write_checkpoint()
    write_model("next", seed=1)
    if has_own_store:
        deployment.observe("next", EVENTS[20:30])
    else:
        first.observe(EVENTS[20:30])

    if method == "move":
        Path("live").rename("old")
        Path("next").rename("live")
    elif method == "symlink":
        Path("live").unlink()
        Path("live").symlink_to("next")
    else:
        if method == "delete":
            shutil.rmtree("live")
            first.follow_store()
            assert not Path("live").exists()
        shutil.copytree("next", "live", dirs_exist_ok=True)
    assert second.observe(EVENTS[30:40]).rows == 10
    assert first.observe(EVENTS[30:]).rows == 20
    for service in (first, second):
        service.reload_if_changed()
        service.follow_store()
    for predictor in (first.predictor, second.predictor, Scorer("live")):
        assert_scores(predictor, predict_reference(1, EVENTS, [NEW_USER]))
    assert not list_store_files(Path("old"))


def test_copying_over_a_directory_without_a_server_keeps_both_stores(start_service):
    deployment.observe("live", EVENTS[:30])
    deployment.observe(write_model("next", seed=1), EVENTS[30:])
    shutil.copytree("next", "live", dirs_exist_ok=True)
    assert_scores(Scorer("live"), predict_reference(1, EVENTS))
    assert_scores(start_service().predictor, predict_reference(1, EVENTS))
    assert len(list_store_files(Path("live"))) == 1


def test_stale_copy_of_a_served_directory_loses_no_event(start_service):
    service = start_service()
    service.observe(EVENTS[:20])
    shutil.copytree("live", "backup")
    deployment.observe("backup", EVENTS[20:40])  # Both copies of the store now have a record 2.
    service.observe(EVENTS[40:])
    shutil.rmtree("live")
    Path("backup").rename("live")
    service.follow_store()
    for predictor in (service.predictor, Scorer("live")):
        assert_scores(predictor, predict_reference(0, EVENTS))


def test_external_sqlite_store_imports_the_default_one(start_service):
    first = start_service()
    first.observe(EVENTS[:30])
    start_service(event_store="sqlite:///events.sqlite")
    assert first.observe(EVENTS).rows == 30
    assert not list_store_files(Path("live"))
    assert_scores(Scorer("live"), predict_reference(0, EVENTS))

    shutil.copytree("live", "copy")
    with pytest.raises(SettingsError, match="moved or copied"):
        deployment.observe("copy", EVENTS)
    with pytest.warns(MissingEventsWarning, match="moved or copied"):
        Scorer("copy")


@pytest.mark.parametrize(
    "url", ["mysql://me:secret@127.0.0.1/db", "secret", "postgresql://me:a@secret@127.0.0.1/db"]
)
def test_invalid_url_raises_without_quoting_it(start_service, url):
    with pytest.raises(SettingsError, match="`event_store` must be") as error_info:
        start_service(event_store=url)
    assert "secret" not in str(error_info.value)


def test_postgres_outage_leaves_reads_working_and_leaks_no_password(start_service, postgres_server, caplog):
    url = postgres_server.create_schema() + f"&password={PASSWORD}"
    service = start_service(event_store=url)
    service.observe(EVENTS[:30])
    postgres_server.stop()
    try:
        with pytest.raises(EventStoreError, match="unavailable") as error_info:
            service.observe(EVENTS[30:])
        service.follow_store()
        assert_scores(service.predictor, predict_reference(0, EVENTS[:30]))
        late_service = start_service(event_store=url)
        with pytest.warns(MissingEventsWarning, match="unavailable"):
            Scorer("live")
        messages = [str(error_info.value), service.store_error, late_service.store_error, caplog.text]
        assert all("unavailable" in message and PASSWORD not in message for message in messages)
    finally:
        postgres_server.start()
    assert service.observe(EVENTS[30:]).rows == 30
    for replica in (service, late_service):
        replica.follow_store()
        assert (replica.store_error, replica.replication_lag_seconds < 5) == (None, True)
        assert_scores(replica.predictor, predict_reference(0, EVENTS))
    with pytest.raises(EventStoreError, match="PGPASSWORD"):
        deployment.observe("live", EVENTS)
    service.write_checkpoint()
    assert not any(
        PASSWORD.encode() in path.read_bytes() for path in Path("live").rglob("*") if path.is_file()
    )
