import numpy as np
import polars as pl
import pytest
from polars.testing import assert_series_equal

from lit_ctr import DataError, SettingsError
from lit_ctr.feature_store.retrieval.catalog import concatenate_ids
from lit_ctr.feature_store.retrieval.events import Events
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.sources import open_source
from tests.retrieval.sample_log import ITEM_COUNT, create_data, make_item_table, make_log, make_user_table


def list_fields(selection):
    return [field.name for field in selection.schema.fields]


def observe_rows(encoder, rows):
    state = OnlineState(encoder)
    return state.observe(open_source(rows)), state.encoder


def list_history_items(encoder):
    view = encoder.retrieval_view
    return view.catalog.ids.gather(view.catalog.find_indices(view.histories.items)).to_list()


def test_only_tables_and_context_are_inputs():
    log = make_log().with_columns(rating=pl.col("item") % 5, device=pl.col("user").mod(7).cast(pl.String))
    tables = {"item": make_item_table(), "user": make_user_table()}
    fields = create_data(log, tables=tables, context="device").prepare().tower_fields
    assert list_fields(fields.item_tower) == ["item", "genre"]
    assert list_fields(fields.query_tower) == ["device", "shelf"]


@pytest.mark.parametrize(
    ("column", "label", "event_count"),
    [("click", None, 800), ("bought", "bought", 800), ("click", False, 1600)],
)
def test_labeled_log_keeps_its_positives(column, label, event_count):
    log = make_log().with_columns((pl.col("user") % 2).alias(column))
    assert len(create_data(log, label=label).prepare().retrieval_view.histories) == event_count


@pytest.mark.parametrize(("label", "event_count"), [(None, 100), (False, 200)])
def test_default_label_also_applies_to_the_later_logs_of_an_unlabeled_model(label, event_count):
    log = make_log()
    data = create_data(log[:-200], label=label)
    encoder, impressions = data.prepare(), log[-200:].with_columns(click=pl.col("user") % 2)
    assert data.data_config.get("label") is label
    assert observe_rows(encoder, impressions)[0] == event_count
    assert len(create_data(impressions).prepare(encoder).retrieval_view.histories) == 1400 + event_count


def test_observing_rows_without_the_label_names_the_remedy():
    encoder = create_data(make_log().with_columns(click=1)).prepare()
    with pytest.raises(DataError, match="If every row is an event, add 'click'"):
        observe_rows(encoder, make_log())


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pl.Series([1], dtype=pl.Int32), pl.Series([2]), pl.Series([1, 2], dtype=pl.Int32)),
        (pl.Series([1], dtype=pl.Int32), pl.Series([2**40]), pl.Series([1, 2**40])),
        (pl.Series([1.0]), pl.Series([2]), pl.Series([1.0, 2.0])),
        (pl.Series([1.0]), pl.Series([2**53 + 1]), pl.Series([1, 2**53 + 1])),
        (pl.Series([1]), pl.Series(["02"]), pl.Series(["1", "02"])),
        (pl.Series(["1"]), pl.Series([2]), pl.Series(["1", "2"])),
    ],
)
def test_numeric_ids_become_text_only_if_no_numeric_type_preserves_them(first, second, expected):
    assert_series_equal(concatenate_ids([first, second]), expected, check_exact=True)


def test_rows_without_a_user_or_an_item_are_skipped():
    log = pl.DataFrame({"user": ["a", None, "a", "", "b"], "item": ["x", "y", None, "z", "w"]})
    view = create_data(log, time=None).prepare().retrieval_view
    assert view.catalog.ids.to_list() == ["x", "w"]
    assert len(view.histories) == 2


@pytest.mark.parametrize(("ids", "expected"), [(["7", "12"], [7, 12]), (["007", "12"], ["007", "12"])])
def test_ids_of_a_text_file_are_integers_only_if_that_preserves_them(ids, expected):
    pl.DataFrame({"user": ["a", "a"], "item": ids}).write_csv("log.csv")
    assert create_data("log.csv", time=None).prepare().retrieval_view.catalog.ids.to_list() == expected


def test_catalog_includes_table_rows_without_events():
    items = pl.concat([make_item_table(), pl.DataFrame({"item": [500], "genre": ["crime"]})])
    catalog = create_data(tables={"item": items}).prepare().retrieval_view.catalog
    assert len(catalog) == ITEM_COUNT + 1
    assert (catalog.ids[-1], catalog.counts[-1]) == (500, 0)


def test_catalog_includes_an_item_whose_only_event_is_held_out():
    log = pl.DataFrame({"user": 1, "item": [1, 2, 3]})
    catalog = create_data(log, time=None, val_fraction=0.5).prepare().retrieval_view.catalog
    assert (catalog.ids.to_list(), catalog.counts.tolist()) == ([1, 2, 3], [1, 1, 0])


def test_holdout_has_last_events_and_does_not_train():
    data = create_data(make_log().sample(fraction=1, shuffle=True, seed=0), val_fraction=0.05)
    data.prepare()
    train, val = data.prepared.train.events, data.prepared.val.targets.events
    assert (len(train), len(val)) == (1520, 80)
    assert data.encoder.retrieval_view.catalog.counts.sum() == 1520
    for user, time in zip(val.users, val.times, strict=True):
        assert time > train.select_user(user).times.max()


@pytest.mark.parametrize("time", ["time", None])
def test_extending_with_the_same_log_changes_nothing(time):
    encoder = create_data(time=time).prepare()
    data = create_data(time=time)
    assert data.prepare(encoder).digest == encoder.digest
    assert len(data.prepared.train.events) == 1440


def test_extending_counts_the_events_that_were_already_observed():
    encoder, log = create_data().prepare(), make_log(first_user=500).with_columns(pl.col("item") + 1000)
    expected = create_data(log).prepare(encoder).retrieval_view.catalog.counts
    actual = create_data(log).prepare(observe_rows(encoder, log)[1]).retrieval_view.catalog.counts
    assert actual.tolist() == expected.tolist()
    assert actual[ITEM_COUNT:].sum() == 1440


def test_repeats_without_a_time_extend_the_history_once():
    def make_rows(*items):
        return pl.DataFrame({"user": 1, "item": items})

    options = {"time": None, "val_fraction": 0}
    encoder = create_data(make_rows(1, 2, 3), exclude_seen=False, **options).prepare()
    result, encoder = observe_rows(encoder, make_rows(1))
    assert (result.rows, observe_rows(encoder, make_rows(1))[0].duplicates) == (1, 1)
    for _ in range(2):  # `exclude_seen` defaults to the model's.
        data = create_data(make_rows(2, 1, 2), **options)
        encoder = data.prepare(encoder)
        assert list_history_items(encoder) == [1, 2, 3, 1, 2, 1, 2]
        assert (len(data.prepared.train.events), data.train_dataloader().exclude_seen) == (7, False)


@pytest.mark.parametrize("seed", range(5))
def test_overlap_equals_a_reference(seed):
    rng = np.random.default_rng(seed)
    histories, events = (
        Events(rng.integers(40, size=150, dtype=np.uint64), rng.integers(2, size=150), np.full(150, np.nan))
        for _ in range(2)
    )
    actual = events.match_overlap(histories.sort())
    for user in range(40):
        stored, added = (part.items[part.users == user].tolist() for part in (histories, events))
        overlap = max(size for size in range(len(added) + 1) if not size or stored[-size:] == added[:size])
        overlap = len(added) if len(added) > 1 and stored[: len(added)] == added else overlap
        assert actual[events.users == user].tolist() == [index < overlap for index in range(len(added))]


def test_extending_continues_the_stored_histories():
    log = make_log()
    encoder = create_data(log[:1000], val_fraction=0).prepare()
    data = create_data(log[1000:].filter(pl.col("user") < 50), val_fraction=0)
    assert len(data.prepare(encoder).retrieval_view.histories) == 1150
    assert np.diff(data.train_dataloader().dataset.user_bounds).tolist() == [8] * 50


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"user": None}, SettingsError, "`user` is required"),
        ({"item": "book"}, DataError, "no column 'book', named in `item`"),
        ({"item": "score"}, SettingsError, "'score' is reserved"),
        ({"user": "history"}, SettingsError, "'history' is reserved"),
        ({"item": "user"}, SettingsError, "'user' is named in two"),
        ({"text": "genre"}, SettingsError, "`text` names 'genre'.* move it to a table"),
        ({"context": "genre"}, DataError, "'genre', named in `context`, has one value for each 'item'"),
        ({"tables": {("user", "item"): make_log()}}, SettingsError, "encodes each item independently"),
        ({"tables": {"genre": make_item_table()}}, SettingsError, "key 'genre', which is not `user`"),
        ({"item_name": "title"}, SettingsError, "no table of 'item'"),
        ({"label": "never"}, DataError, "no row with .* a positive 'never'"),
        ({"val": make_log()[-200:]}, DataError, "100% of the events of `val` .* the same user"),
        ({"time": "empty"}, DataError, "no event has a value in 'empty', named in `time`"),
        ({"top_k": []}, SettingsError, "`top_k` must be an integer"),
        ({"history_length": 0}, SettingsError, "`history_length` must be an integer"),
    ],
)
def test_invalid_options_are_named(options, error, message):
    log = make_log().join(make_item_table(), "item").with_columns(never=0, score="item", history="user")
    with pytest.raises(error, match=message):
        create_data(log.with_columns(empty=pl.lit(None, pl.String)), **options).prepare()


def test_trained_columns_cannot_change():
    with pytest.raises(SettingsError, match="`history_length` is 5, but the model was trained with 100"):
        create_data(history_length=5).prepare(create_data().prepare())
