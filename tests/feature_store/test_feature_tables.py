import pickle
from tempfile import TemporaryFile

import numpy as np
import polars as pl
import pytest

from lit_ctr.columns import EncoderSettings, ParsedValueCache
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.feature_store import feature_tables
from lit_ctr.feature_store.serialization import from_parquet
from lit_ctr.schema import MISSING_INDEX, OOV_INDEX
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.sources import open_source

SETTINGS = EncoderSettings(
    time="time", scenario=["plan"], categorical=["user", "video"], ignore=["constant"], min_count=3
)
VIDEOS = pl.DataFrame(
    {
        "video": range(300),
        "author": [f"author{i // 2}" for i in range(300)],
        "tags": [f"t{i % 7}|t{i % 11}" if i % 9 else None for i in range(300)],
        "length": np.random.default_rng(0).lognormal(3, 1, 300).round(2),
        "constant": "secret",
    }
)
USERS = pl.DataFrame({"User": [f"{i}.0" for i in range(40)], "plan": ["free", "paid"] * 20})


def make_events(seed=0, videos=range(200), row_count=1500):
    rng = np.random.default_rng(seed)
    return pl.DataFrame(
        {
            "time": 1_700_000_000 + np.sort(rng.integers(3 * 86_400, size=row_count)),
            "user": rng.integers(42, size=row_count),
            "video": rng.choice(videos, size=row_count),
            "click": (rng.random(row_count) < 0.3).astype(int),
        }
    )


def join_tables(rows, videos=VIDEOS):
    users = USERS.select(pl.col("User").cast(float).cast(int).alias("user"), "plan")
    rows = rows.join(videos, on="video", how="left", maintain_order="left")
    return rows.join(users, on="user", how="left", maintain_order="left")


def open_tables(**frames):
    return {key: open_source(frame) for key, frame in (frames or {"video": VIDEOS, "user": USERS}).items()}


def encode_rows(encoder, rows, labeled=True):
    return next(encoder.preprocessor.transform(open_source(rows), labeled))


def get_embedding_indices(encoder, rows, name):
    batch = encoder.build_inputs(encode_rows(encoder, rows, labeled=False))
    return batch["ids"][:, encoder.feature_spec.index_columns[name]]


@pytest.fixture(scope="module")
def encoder():
    return Encoder.fit(make_events(), SETTINGS, tables=open_tables())


@pytest.fixture(scope="module")
def joined_encoder():
    return Encoder.fit(join_tables(make_events()), SETTINGS)


def test_rows_with_only_keys_encode_like_the_joined_file(encoder, joined_encoder):
    rows = make_events(1, range(310))
    assert encoder.input_columns == ("user", "video")
    assert encoder.schema == joined_encoder.schema
    for restored in (encoder, Encoder.from_files(encoder.to_files()), pickle.loads(pickle.dumps(encoder))):
        assert restored.digest == encoder.digest
        np.testing.assert_equal(encode_rows(restored, rows), encode_rows(joined_encoder, join_tables(rows)))
        np.testing.assert_equal(
            encode_rows(restored, rows[:1].cast(str).to_dicts()),
            encode_rows(joined_encoder, join_tables(rows[:1])),
        )


def test_parsed_value_cache_includes_table_columns(joined_encoder):
    source, text_tables = (
        open_source(make_events().cast(str)),
        open_tables(video=VIDEOS.cast(str), user=USERS),
    )
    with TemporaryFile() as file:
        value_cache = ParsedValueCache(source, lambda _, row_count: np.zeros(row_count, bool), file)
        encoder = Encoder.fit(source, SETTINGS, value_cache, text_tables)
        np.testing.assert_equal(
            next(value_cache.iter_encoded(encoder.feature_spec)),
            encode_rows(joined_encoder, join_tables(make_events())),
        )


def test_row_value_overrides_table_value(encoder, joined_encoder):
    rows = make_events(1).with_columns(author=pl.when(pl.col("user") % 2 == 0).then(pl.lit("author3")))
    expected = (
        join_tables(rows).with_columns(author=pl.coalesce("author", "author_right")).drop("author_right")
    )
    original_row_hashes = {"key": encode_rows(encoder, make_events(1))["key"]}
    np.testing.assert_equal(
        encode_rows(encoder, rows), encode_rows(joined_encoder, expected) | original_row_hashes
    )
    trained = Encoder.fit(rows, SETTINGS, tables=open_tables())
    np.testing.assert_equal(
        encode_rows(trained, rows), encode_rows(Encoder.fit(expected, SETTINGS), expected)
    )


@pytest.mark.parametrize("missing_value", [None, np.nan, "NaN", " "])
def test_missing_row_value_does_not_override_table_value(encoder, missing_value):
    np.testing.assert_equal(
        encode_rows(encoder, make_events().with_columns(length=pl.lit(missing_value))),
        encode_rows(encoder, make_events()),
    )


def test_table_stores_only_input_columns_and_no_text(encoder):
    assert encoder.preprocessor.feature_tables.tables["video"].columns == ("author", "tags", "length")
    assert b"author149" not in pickle.dumps(encoder)
    assert b"secret" not in pickle.dumps(encoder)
    assert "from the table of video" in encoder.describe().filter(column="author")["note"].item()


@pytest.mark.parametrize("extra_columns", [{}, {"author": pl.lit(None, pl.String)}])
def test_models_with_different_salts_share_no_stored_hash(extra_columns):
    authors = open_tables(video=VIDEOS.select("video", "author"))
    settings = EncoderSettings(categorical=["user", "video", "author"])
    stored_hashes = []
    for seed in (0, 1):
        rows = make_events(seed, range(100, 300), row_count=200).drop("time").with_columns(**extra_columns)
        table = from_parquet(Encoder.fit(rows, settings, tables=authors).to_files()["side_tables_0.parquet"])
        stored_hashes.append(
            {*np.concatenate([array[1:].ravel() for array in table.values() if array.dtype == "u8"])}
        )
    assert len(stored_hashes[0]) > 600
    assert stored_hashes[0] & stored_hashes[1] <= {0}


@pytest.mark.parametrize("max_overlay_rows", [0, 100])
def test_update_tables_inserts_and_replaces_rows(encoder, joined_encoder, monkeypatch, max_overlay_rows):
    monkeypatch.setattr(feature_tables, "_MAX_OVERLAY_ROWS", max_overlay_rows)
    new_videos, rows = VIDEOS[:3].with_columns(video=pl.Series([5, 305, 306])), make_events(1, range(310))
    updated = encoder.update_tables(open_tables(Video=new_videos[:2])).update_tables(
        open_tables(video=new_videos[1:])
    )
    expected = join_tables(rows, pl.concat([VIDEOS.filter(pl.col("video") != 5), new_videos]))
    for restored in (updated, Encoder.from_files(updated.to_files())):
        original_row_hashes = {"key": encode_rows(encoder, rows)["key"]}
        np.testing.assert_equal(
            encode_rows(restored, rows), encode_rows(joined_encoder, expected) | original_row_hashes
        )
    assert len(updated.preprocessor.feature_tables.tables["video"]) == 302
    assert updated.update_tables(open_tables(video=new_videos)).digest == updated.digest != encoder.digest
    assert encoder.update_tables(open_tables()).digest == encoder.digest
    assert (get_embedding_indices(encoder, rows.filter(video=305), "author") == MISSING_INDEX).all()


def fit_point_in_time_features(encoder):
    encoder = encoder.fit_statistics(train := encode_rows(encoder, make_events()))
    view = encoder.point_in_time_view
    state = view.create_replay().compute_state_after([train])
    return encoder.replace_feature_view(view.with_fitted_state(state))


def test_duplicate_events_are_detected_after_a_table_update(encoder, tmp_path):
    new_events = make_events(1, range(310)).with_columns(pl.col("time") + 3 * 86_400)
    new_events.write_csv(tmp_path / "today.csv")
    state = OnlineState(fit_point_in_time_features(encoder))
    new_count = state.observe(open_source(new_events))
    live_encoder = state.encoder
    assert new_count == len(new_events)
    shifted_tables = open_tables(video=VIDEOS.with_columns(video=pl.col("video") + 10))
    cast_events = new_events.with_columns(
        pl.from_epoch("time"), pl.col("click") == 1, pl.col("video").cast(float)
    )
    for updated in (
        live_encoder.update_tables(shifted_tables),
        live_encoder.extend(new_events, shifted_tables),
    ):
        for restored in (updated, Encoder.from_files(updated.to_files())):
            for rows in (new_events.to_dicts(), tmp_path / "today.csv", cast_events, make_events()):
                assert OnlineState(restored).observe(open_source(rows)) == 0


def test_ignored_key_column_distinguishes_events_of_new_table_rows():
    settings = EncoderSettings(time="time", categorical=["user"], ignore=["video", "constant"])
    with TemporaryFile() as file:
        value_cache = ParsedValueCache(
            open_source(make_events().cast(str)), lambda _, row_count: np.zeros(row_count, bool), file
        )
        live_encoder = fit_point_in_time_features(
            Encoder.fit(make_events().cast(str), settings, value_cache, open_tables(video=VIDEOS.cast(str)))
        )
        assert value_cache.iter_encoded(live_encoder.feature_spec) is None
    state = OnlineState(live_encoder)
    state.update_table("video", open_source(VIDEOS[:2].with_columns(pl.col("video") + 400)))
    for video, expected in [(400, 1), (401, 1), (400, 0)]:
        new_count = state.observe(open_source(make_events()[-1:].with_columns(video=video)))
        assert new_count == expected


def test_rereading_table_restores_text_of_hash_only_value(encoder):
    rows = make_events(1, range(200, 300))
    extended = encoder.extend(rows)
    assert extended.feature_spec.get_embedded_values("author", ())[1].equals(
        encoder.feature_spec.get_embedded_values("author", ())[1]
    )
    with_text = Encoder.from_files(extended.to_files()).extend(rows, open_tables())
    _, tokens, embedding_indices = with_text.feature_spec.get_embedded_values("author", ())
    assert set(join_tables(rows)["author"]) <= set(tokens)
    query_rows = make_events()[: len(tokens)].with_columns(author=tokens)
    np.testing.assert_array_equal(
        get_embedding_indices(extended, query_rows, "author")[:, 0], embedding_indices
    )


@pytest.mark.parametrize("pass_tables", [True, False])
def test_extend_adds_table_values_to_vocabularies(encoder, joined_encoder, pass_tables):
    rows = make_events(1, range(200, 300))
    assert (get_embedding_indices(encoder, rows, "author") == OOV_INDEX).all()
    extended, expected = (
        encoder.extend(rows, open_tables() if pass_tables else {}),
        joined_encoder.extend(join_tables(rows)),
    )
    assert extended.feature_spec.extends(encoder.feature_spec)
    assert extended.schema == expected.schema
    assert len(np.unique(get_embedding_indices(extended, rows, "author"))) == 50
    np.testing.assert_array_equal(
        get_embedding_indices(extended, join_tables(rows), "author"),
        get_embedding_indices(extended, rows, "author"),
    )
    assert extended.extend(rows).digest == extended.digest
    if pass_tables:
        np.testing.assert_equal(encode_rows(extended, rows), encode_rows(expected, join_tables(rows)))


def test_extend_adds_oov_list_items_of_inserted_rows(encoder):
    new_videos = VIDEOS[:3].with_columns(
        pl.col("video") + 400, tags=pl.Series(["t1|new", None, "new|t2|newer"])
    )
    rows, updated = (
        make_events(1, range(400, 403), row_count=60),
        encoder.update_tables(open_tables(video=new_videos)),
    )
    extended = Encoder.from_files(updated.to_files()).extend(rows)
    assert (get_embedding_indices(updated, rows, "tags") == OOV_INDEX).any()
    assert not (get_embedding_indices(extended, rows, "tags") == OOV_INDEX).any()
    np.testing.assert_array_equal(
        get_embedding_indices(extended, rows, "tags"),
        get_embedding_indices(extended, join_tables(rows, new_videos), "tags"),
    )
    assert extended.update_tables(open_tables(video=new_videos)).digest == extended.digest


@pytest.mark.parametrize(
    "context", [{"user": 3, "time": 1_700_000_000}, {"user": 3, "author": "author9"}, {"video": 7}]
)
def test_request_context_encodes_like_broadcast_columns(encoder, context):
    candidates = make_events(1)[:30].select("user" if "video" in context else "video")
    chunk, request_context = (next(open_source(rows).chunks()) for rows in (candidates, [context]))
    broadcast_rows = candidates.with_columns(**{name: pl.lit(value) for name, value in context.items()})
    np.testing.assert_equal(
        encoder.preprocessor.transform_chunk(chunk, request_context=request_context),
        encode_rows(encoder, broadcast_rows, labeled=False),
    )


def test_unmatched_fraction_is_reported_once_for_the_latest_fit(encoder):
    for rows, fitted_encoder in [
        (make_events(), encoder),
        (make_events(1), encoder.extend(make_events(1), open_tables())),
    ]:
        (note,) = fitted_encoder.preprocessor.feature_tables.notes
        assert (
            f"{(rows['user'] >= 40).mean():.2%} of the rows have no match in the feature table of 'user'"
            in note
        )


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (
            {"video": VIDEOS.with_columns(video=pl.col("video").replace(9, 8))},
            "row 10, column 'video': 8 is a duplicate key",
        ),
        ({"user": pl.DataFrame({"user": ["1", "1.0"], "plan": "free"})}, "'1.0' is a duplicate key"),
        (
            {"user": pl.DataFrame({"user": ["1", None], "plan": "free"})},
            "row 2, column 'user': '' is a missing key",
        ),
        ({"video": USERS}, "has no column 'video'"),
        ({"shop": USERS}, "no column 'shop', named in `tables`"),
        ({"video": VIDEOS, "user": USERS.with_columns(author=1)}, "both have a column 'author'"),
    ],
)
def test_invalid_table_raises(frames, message):
    with pytest.raises(DataError, match=message):
        Encoder.fit(make_events(), SETTINGS, tables=open_tables(**frames))


def test_update_with_unknown_join_key_raises(encoder):
    with pytest.raises(SettingsError, match="Its tables are joined on 'video', 'user'"):
        encoder.update_tables(open_tables(author=VIDEOS))


def test_embedded_values_include_table_values(encoder):
    field_index, tokens, rows = encoder.feature_spec.get_embedded_values("Author", ())
    assert encoder.schema.fields[field_index].name == "author"
    query_rows = make_events()[: len(tokens)].with_columns(author=tokens)
    np.testing.assert_array_equal(get_embedding_indices(encoder, query_rows, "author")[:, 0], rows)


def test_empty_update_and_table_without_input_columns_are_accepted(encoder):
    assert encoder.update_tables(open_tables(video=[])).digest == encoder.digest
    without_table_features = Encoder.fit(
        make_events(), SETTINGS, tables=open_tables(video=VIDEOS.select("video", "constant"), user=USERS)
    )
    restored = Encoder.from_files(without_table_features.extend(make_events(1, range(300))).to_files())
    assert restored.preprocessor.feature_tables.tables["video"].columns == ()
    assert len(encode_rows(restored, make_events())["key"]) == len(make_events())


@pytest.mark.slow
def test_encoding_does_not_depend_on_chunk_size(encoder, joined_encoder):
    rows = make_events(1, range(310), row_count=3000).with_columns(pl.from_epoch("time").cast(str))
    for fitted_encoder, frame in [(encoder, rows), (joined_encoder, join_tables(rows))]:
        parts = [encode_rows(fitted_encoder, part) for part in frame.iter_slices(100)]
        expected = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        np.testing.assert_equal(encode_rows(fitted_encoder, frame), expected)


@pytest.mark.parametrize("key_dtype", [pl.String, pl.Categorical])
def test_dotted_id_keys_are_matched_on_all_digits(key_dtype):
    visitors = [f"1041276786.17037122{index:02}" for index in range(4)]
    assert len(set(map(float, visitors))) == 1
    table = pl.DataFrame({"visitor": visitors, "plan": ["free", "paid", "trial", "paid"]})
    table = table.cast({"visitor": key_dtype})
    events = pl.DataFrame({"visitor": visitors[:3] * 40, "click": [0, 1] * 60})
    encoder = Encoder.fit(events, EncoderSettings(), tables=open_tables(visitor=table[:3]))
    updated = Encoder.from_files(encoder.to_files()).update_tables(open_tables(visitor=table[3:]))
    expected = get_embedding_indices(encoder, table, "plan")
    assert len(np.unique(expected)) == 3
    for restored in (updated, Encoder.from_files(updated.to_files())):
        np.testing.assert_array_equal(
            get_embedding_indices(restored, {"visitor": visitors}, "plan"), expected
        )
    with pytest.raises(DataError, match=r"column 'visitor'.*is a float"):
        encoder.update_tables(open_tables(visitor=[{"visitor": float(visitors[0]), "plan": "free"}]))


@pytest.mark.parametrize("event_case", [str.lower, str.upper])
@pytest.mark.parametrize("table_case", [str.lower, str.upper])
def test_uuid_keys_match_in_any_letter_case(event_case, table_case):
    uuids = [f"0a1b2c3d-0000-4000-8000-00000000000{digit}" for digit in "abcd"]
    table = pl.DataFrame({"visitor": [*map(table_case, uuids)], "plan": ["free", "paid", "trial", "paid"]})
    events = pl.DataFrame({"visitor": [*map(event_case, uuids[:3])] * 40, "click": [0, 1] * 60})
    encoder = Encoder.fit(events, EncoderSettings(), tables=open_tables(visitor=table[:3]))
    update = table[3:].with_columns(visitor=pl.lit(table_case(uuids[3]).swapcase()))
    updated = Encoder.from_files(encoder.to_files()).update_tables(open_tables(visitor=update))
    expected = get_embedding_indices(encoder, table, "plan")
    assert len(np.unique(expected)) == 3
    for spellings in (uuids, [uuid.upper() for uuid in uuids]):
        np.testing.assert_array_equal(
            get_embedding_indices(updated, {"visitor": spellings}, "plan"), expected
        )
    stored_keys = encoder.preprocessor.feature_tables.tables["visitor"].arrays["key"][1:]
    assert set(stored_keys) == set(encoder.feature_spec.vocabularies["visitor"].hashes)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"video": 1, "creator": "author3"}], "row 1 has none of the model's columns"),
        ([{"video": 1}], "row 1 has none of the model's columns"),
        ([{"video": 1, "author": "author3"}, {"video": 2, "auhtor": "author3"}], "row 2 has none"),
        ([{"video": 1, "author": "author3", "lenght": 3}], "unknown column 'lenght', and lacks .* 'length'"),
    ],
)
def test_update_with_misspelled_columns_raises(encoder, rows, message):
    with pytest.raises(DataError, match=message):
        encoder.update_tables(open_tables(video=rows))


def test_update_with_explicit_null_clears_the_row(encoder):
    updated = encoder.update_tables(open_tables(video=[{"video": 1, "author": None, "url": "/1"}]))
    assert (get_embedding_indices(updated, make_events().filter(video=1), "author") == MISSING_INDEX).all()


TAG_LISTS = VIDEOS.with_columns(pl.col("tags").str.split("|"))


@pytest.mark.parametrize("dtype", [pl.List(pl.String), pl.List(pl.Categorical), pl.Array(pl.String, 2)])
def test_extension_counts_the_items_of_native_lists_in_a_table_update(dtype):
    encoder = Encoder.fit(make_events(), SETTINGS, tables=open_tables(video=TAG_LISTS, user=USERS))
    update = TAG_LISTS[250:].with_columns(tags=pl.Series([["new", 'a,"b"c'], None] * 25, dtype=dtype))
    rows = make_events(1, range(200, 300))
    extended = encoder.extend(rows, open_tables(video=update))
    old_tags, tags = (set(each.feature_spec.vocabularies["tags"].tokens) for each in (encoder, extended))
    assert tags - old_tags == {"new", 'a,"b"c'}


def test_text_lists_in_the_rows_override_native_lists_in_a_table():
    rows = make_events().with_columns(tags=pl.when(pl.col("video") < 50).then(pl.lit("x|y")))
    encoder, expected = (
        Encoder.fit(rows, SETTINGS, tables=open_tables(video=videos, user=USERS))
        for videos in (TAG_LISTS, VIDEOS)
    )
    np.testing.assert_equal(*(get_embedding_indices(each, rows, "tags") for each in (encoder, expected)))


def test_commas_of_a_table_are_read_by_its_own_delimiter():
    make_events().write_csv("log.csv")
    lengths = VIDEOS.select("video", "length")
    lengths.write_csv("lengths.csv", separator=";", decimal_comma=True)
    tags = [f"{10 + user % 7},{20 + user % 5}" for user in range(42)]
    pl.DataFrame({"user": range(42), "tags": tags}).write_csv("users.csv")
    settings = EncoderSettings(categorical=["user", "video"], ignore=["time"])
    for log in ("log.csv", make_events()):
        tables = open_tables(video="lengths.csv", user="users.csv")
        encoder = Encoder.fit(open_source(log), settings, tables=tables)
        kinds = [encoder.feature_spec.get_feature(name).kind for name in ("length", "tags")]
        assert kinds == ["numeric", "categorical"]
