import gc
import pickle
import weakref

import numpy as np
import polars as pl
import pytest

from lit_ctr.columns import EncoderSettings
from lit_ctr.data.compatibility import clear_statistics, replace_targets
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.feature_store.aggregation_config import HISTORY_LENGTH
from lit_ctr.feature_store.frozen_features import mark_variant, split_feature_variants
from lit_ctr.feature_store.online_store import OnlineFeatureStore
from lit_ctr.feature_store.point_in_time import EventReplayer
from lit_ctr.schema import OOV_INDEX, PADDING_INDEX
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.sources import open_source

START, DAY = 1_700_000_000, 86_400


def make_events(day=0, row_count=3000):
    """Return events with stable video ids, high-churn article ids, and request ids that never recur."""
    rng = np.random.default_rng(day)
    seconds = np.sort(rng.integers(3 * DAY, size=row_count // 5)).repeat(5) + day * DAY
    return pl.DataFrame(
        {
            "time": START + seconds,
            "request": [f"r{day}_{i // 5}" for i in range(row_count)],
            "user": [f"u{i}" for i in rng.integers(60, size=row_count)],
            "video": [f"v{i}" for i in rng.integers(40, size=row_count)],
            "article": [f"a{i}" for i in seconds // 3000 + rng.integers(3, size=row_count)],
            "click": (rng.random(row_count) < 0.3).astype(int),
        }
    )


def encode_rows(encoder, rows, labeled=True):
    return next(encoder.preprocessor.transform(open_source(rows), labeled))


def build_batch(encoder, rows):
    return encoder.build_inputs(encode_rows(encoder, rows, labeled=False))


def fit_encoder(rows, **settings):
    encoder = Encoder.fit(rows, EncoderSettings(time="time", **settings))
    encoder = encoder.fit_statistics(train := encode_rows(encoder, rows))
    if not encoder.point_in_time_view:
        return encoder
    view = encoder.point_in_time_view
    state = view.create_replay().compute_state_after([train])
    return encoder.replace_feature_view(view.with_fitted_state(state))


def observe_rows(encoder, rows):
    state = OnlineState(encoder)
    state.observe(open_source(rows))
    return state


@pytest.fixture(scope="module")
def encoder():
    return fit_encoder(make_events(), history={"user": "video"}, group="request")


def get_field(encoder, name):
    return next(field for field in encoder.schema.fields if field.name == name)


def test_schema_matches_batch(encoder):
    batch, schema = build_batch(encoder, make_events(3)), encoder.schema
    assert (batch["ids"].shape[1], batch["dense"].shape[1]) == (schema.id_column_count, schema.dense_count)
    dense_columns = sorted(column for field in schema.fields for column in field.dense_columns)
    assert dense_columns == [*range(schema.dense_count)]
    assert all(
        batch["ids"][:, field.id_columns].max(initial=0) < max(field.size, 1) for field in schema.fields
    )
    assert encoder.target_encoder is None
    assert encoder.point_in_time_view.state.click_rate == pytest.approx(0.3, abs=0.03)
    names = {field.name for field in schema.fields}
    assert {"past of the log", "past of user", "past of article"} <= names
    assert "past of request" not in names


def test_high_churn_ids_have_no_embedding_and_no_oov_flag(encoder):
    assert encoder.point_in_time_view.high_churn_features == ("request", "article")
    assert (
        build_batch(encoder, make_events())["ids"][:, get_field(encoder, "article").id_columns] == OOV_INDEX
    ).all()
    flags = encoder.compute_flags(encode_rows(encoder, make_events(3)))
    assert ("user", "unknown") in flags
    assert ("article", "unknown") not in flags
    assert "high-churn" in encoder.describe().filter(column="article")["note"].item()
    with pytest.raises(SettingsError, match=r"high-churn.*Columns with embeddings: .*'user'"):
        encoder.feature_spec.get_embedded_values("article", encoder.high_churn_features)


def test_high_churn_ids_are_not_stored_as_text(encoder):
    extended = encoder.extend(make_events(3))
    for fitted_encoder in (encoder, extended):
        stored = pl.read_parquet(fitted_encoder.to_files()["vocabulary.parquet"]).drop_nulls("token")
        assert {"user", "video"} <= set(stored["table"]) - {"request", "article"} == set(stored["table"])
    assert extended.extend(make_events(3)) is extended


def test_sequential_high_churn_id_is_not_flagged_out_of_range():
    rows = make_events().with_columns(pl.col("article").str.slice(1).cast(int))
    encoder = fit_encoder(rows, categorical=["article"], numeric=["article"])
    assert [
        flag for column, flag in encoder.compute_flags(encode_rows(encoder, rows)) if column == "article"
    ] == ["empty"]


@pytest.mark.parametrize("hashed", [{}, {"video": 1000}])
def test_history_contains_most_recently_clicked_item_ids(hashed):
    rows = make_events().unique("time", keep="first", maintain_order=True)
    encoder = fit_encoder(rows, history={"user": "video"}, hashed=hashed)
    history, video = get_field(encoder, "history of user"), get_field(encoder, "video")
    assert (history.table, encoder.schema.fields[history.attends_to]) == (video.table, video)
    clicked = build_batch(encoder, rows.filter(user="u1", click=1))["ids"]
    assert 0 < len(clicked) < HISTORY_LENGTH
    assert [index for index in clicked[0, history.id_columns] if index != PADDING_INDEX] == [
        *clicked[:, video.id_columns[0]]
    ]


def test_replayed_rows_use_precomputed_features_of_each_variant(encoder):
    rows, cleared = encode_rows(encoder, make_events(3)[:50]), clear_statistics(encoder)
    stored, empty = (
        encoder.point_in_time_view.state.lookup_features(rows),
        cleared.point_in_time_view.state.lookup_features(rows),
    )
    variants = split_feature_variants(rows | empty | mark_variant("_unfed", stored))
    online, frozen = (encoder.build_inputs(variants[suffix]) for suffix in ("", "_unfed"))
    np.testing.assert_equal(frozen, encoder.build_inputs(rows))
    np.testing.assert_equal(online, cleared.build_inputs(rows))
    assert list(split_feature_variants(rows)) == [""]


def test_observe_modifies_only_the_online_state_and_scoring_modifies_nothing(encoder):
    files, new_events, query_rows = encoder.to_files(), make_events(3), make_events(6)[:100]
    before, state = build_batch(encoder, query_rows)["dense"], OnlineState(encoder)
    assert state.observe(open_source(new_events[:1000])) == 1000
    live, snapshot = state.encoder, state.encoder.snapshot()
    assert state.observe(open_source(new_events)) == 2000
    assert state.observe(open_source(new_events.to_dicts()[:100])) == 0
    assert state.encoder is live
    assert live.preprocessor is encoder.preprocessor
    assert len({encoder.digest, snapshot.digest, live.digest}) == 3
    assert live.digest == observe_rows(encoder, new_events.reverse()).encoder.digest
    assert np.abs(build_batch(live, query_rows)["dense"] - before).max() > 0.1
    np.testing.assert_array_equal(build_batch(encoder, query_rows.with_columns(click=1))["dense"], before)
    assert encoder.to_files() == files


def test_online_states_are_isolated(encoder):
    first = observe_rows(encoder, make_events(3))
    second = OnlineState(first.encoder)
    digest = first.encoder.digest
    assert second.observe(open_source(make_events(6))) == 3000
    assert first.encoder.digest == digest
    assert first.observe(open_source(make_events(6))) == 3000


def test_observe_ingests_nothing_if_one_row_is_invalid(encoder):
    state = observe_rows(encoder, make_events(3)[:10])
    digest, invalid = (
        state.encoder.digest,
        make_events(4).with_columns(click=pl.col("click").shift(-1, fill_value=7)),
    )
    with pytest.raises(DataError, match="row 3000"):
        state.observe(open_source(invalid))
    with pytest.raises(DataError, match="no column 'time'"):
        state.observe(open_source(make_events(4).drop("time")))
    assert state.encoder.digest == digest


def test_serialization_preserves_fitted_and_live_states(encoder):
    live = observe_rows(encoder, make_events(3)).encoder
    assert not any("fitted" in name for name in encoder.to_files())
    for restored in (Encoder.from_files(live.to_files()), pickle.loads(pickle.dumps(live))):
        assert (restored.digest, restored.schema) == (live.digest, live.schema)
        np.testing.assert_array_equal(
            build_batch(restored, make_events(6))["dense"], build_batch(live, make_events(6))["dense"]
        )
        replay = EventReplayer.from_files(restored.point_in_time_view.create_replay().to_files())
        assert [state.digest for state in replay.states] == [
            expected.point_in_time_view.state.digest for expected in (encoder, live)
        ]


def test_unchanged_state_is_serialized_once(encoder, monkeypatch):
    state = observe_rows(encoder, make_events(3))
    files = state.encoder.to_files()
    with monkeypatch.context() as patch:
        patch.delattr(OnlineFeatureStore, "_serialize_state")
        assert Encoder.from_files(files).to_files() == state.encoder.to_files() == files
    state.observe(open_source(make_events(6)))
    assert state.encoder.to_files() != files


def test_scoring_does_not_require_time_column(encoder):
    rows = make_events(3)[:20]
    assert "time" not in encoder.input_columns
    statistics = get_field(encoder, "past of user").dense_columns
    max_staleness_features = build_batch(encoder, rows.with_columns(pl.col("time") + 900 * DAY))["dense"][
        :, statistics
    ]
    np.testing.assert_array_equal(
        build_batch(encoder, rows.drop("time"))["dense"][:, statistics], max_staleness_features
    )


def test_click_stats_false_keeps_histories():
    without_history = fit_encoder(make_events(), click_stats=False)
    with_history = fit_encoder(make_events(), click_stats=False, history={"user": "video"})
    assert without_history.feature_views == ()
    assert [field.name for field in with_history.schema.fields[-2:]] == ["past of the log", "history of user"]
    with pytest.raises(SettingsError, match="no point-in-time features"):
        observe_rows(without_history, make_events(3))


def test_replacing_labels_resets_state():
    rows = make_events().with_columns(like=1 - pl.col("click"), share=pl.col("click"))
    encoder = fit_encoder(rows, label=["click", "like"], ignore=["share"])
    relabeled = replace_targets(encoder, label=["share", "like"])
    assert (relabeled.schema, relabeled.point_in_time_view.state.click_rate) == (encoder.schema, None)
    click_rate = observe_rows(relabeled, rows).encoder.point_in_time_view.state.click_rate
    assert click_rate == pytest.approx(encoder.point_in_time_view.state.click_rate)


@pytest.mark.slow
def test_column_encoder_is_reused_and_freed_with_the_last_encoder():
    encoder = fit_encoder(make_events(row_count=200))
    column_encoder_ref, feature_spec_ref = (
        weakref.ref(encoder.preprocessor.column_encoder),
        weakref.ref(encoder.feature_spec),
    )
    encoder = clear_statistics(encoder)
    assert encoder.preprocessor.column_encoder is column_encoder_ref()
    del encoder
    gc.collect()
    assert feature_spec_ref() is None


def test_ordinal_time_column_disables_point_in_time_features():
    rows = make_events().with_columns(time=pl.int_range(pl.len()))
    assert fit_encoder(rows).point_in_time_view is None
    with pytest.raises(SettingsError, match="timestamps"):
        fit_encoder(rows, history={"user": "video"})


@pytest.fixture(scope="module")
def funnel_encoder():
    rows = make_events(row_count=500).with_columns(cart=pl.col("click"), buy=pl.col("click"))
    return fit_encoder(rows, label=["click", "cart", "buy"], given={"cart": "click", "buy": "cart"})


@pytest.mark.parametrize("convert", [pl.DataFrame.to_dicts, pl.DataFrame.clone], ids=["dicts", "frame"])
@pytest.mark.parametrize(
    ("labels", "implied_labels"),
    [({"click": 0}, {"cart": 0, "buy": 0}), ({"click": 1, "cart": 0}, {"buy": 0})],
    ids=["chain", "last_label"],
)
def test_observe_reads_omitted_conditional_labels_as_zero(funnel_encoder, labels, implied_labels, convert):
    rows = make_events(3, row_count=20).with_columns(**labels)
    state = observe_rows(funnel_encoder, convert(rows))
    expected = observe_rows(funnel_encoder, rows.with_columns(**implied_labels))
    assert state.encoder.digest == expected.encoder.digest != funnel_encoder.digest


def test_observe_without_conditional_label_column_raises_if_parent_is_positive(funnel_encoder):
    rows = make_events(3, row_count=20).with_columns(cart=pl.col("click"), buy_misspelled=1)
    with pytest.raises(DataError, match=r"no column 'buy'.*parent label 'cart' is 0 in every row"):
        observe_rows(funnel_encoder, rows.to_dicts())
