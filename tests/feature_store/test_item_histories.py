import numpy as np
import polars as pl
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.columns import EncoderSettings
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.feature_store.history_groups import gather_history
from lit_ctr.history_spec import GatheredHistory, HistoryArrays
from lit_ctr.sources import open_source
from tests.news_data import SECONDS_PER_REQUEST, START, make_news_data

NEWS = make_news_data()


def fit_encoder(log=NEWS.log, tables=NEWS.tables, **settings):
    sources = {key: open_source(table) for key, table in tables.items()}
    return Encoder.fit(log, EncoderSettings(**{"time": "time"} | settings), tables=sources)


def get_history_names(encoder):
    return [history.spec.name for history in encoder.preprocessor.item_histories]


def read_history(encoder, rows, index=0):
    inputs = encoder.build_inputs(next(encoder.preprocessor.transform(open_source(rows))))
    return encoder.schema.histories[index].read_batch(HistoryArrays, inputs)


def find_table_rows(encoder, articles):
    """Return the table row of each of `articles`, which is the first token of a row's own item."""
    rows = [{"user": "u0", "article": article} for article in articles]
    return read_history(encoder, rows).target[:, 0].tolist() if rows else []


@pytest.fixture(scope="module")
def encoder():
    return fit_encoder()


def test_list_in_user_table_becomes_left_padded_table_rows(encoder):
    assert encoder.describe().filter(column="read")["kind"].item() == "history"
    history = read_history(encoder, NEWS.users.select("user", article=pl.lit("a1")))
    assert history.rows.shape == (len(NEWS.users), 100)
    for rows, articles in zip(history.rows[:8], NEWS.users["read"].to_list(), strict=False):
        assert rows.tolist() == [0] * (100 - len(articles)) + find_table_rows(encoder, articles)


def test_encoded_rows_store_keys_and_not_the_list(encoder):
    encoded = next(encoder.preprocessor.transform(open_source(NEWS.log), labeled=True))
    assert max(array[0].size for array in encoded.values()) < 20


@pytest.mark.parametrize("separator", [" ", "|", ","])
@pytest.mark.parametrize("in_log", [False, True])
def test_text_lists_are_recognized_in_a_table_and_in_the_log(separator, in_log):
    users = NEWS.users.select("user", x=pl.col("read").list.join(separator))
    log = NEWS.log.join(users, on="user", maintain_order="left") if in_log else NEWS.log
    encoder = fit_encoder(
        log, {"article": NEWS.articles} | ({} if in_log else {"user": users}), history_length=3
    )
    user, articles = NEWS.users.filter(pl.col("read").list.len() > 3).row(0)
    row = users.filter(user=user).with_columns(article=pl.lit("a1")).drop([] if in_log else "x")
    expected = read_history(encoder, [row.row(0, named=True) | {"article": item} for item in articles[-3:]])
    assert read_history(encoder, row).rows[0].tolist() == expected.target[:, 0].tolist()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.arange(1, 400), ["x"]),
        (np.arange(1, 19), []),  # Genre ids are also keys of the table.
        (np.arange(1, 700), []),
        (np.arange(1000, 1400), []),
    ],
)
def test_integer_lists_are_histories_only_if_they_cover_the_keys(values, expected):
    rng = np.random.default_rng(0)
    items = pl.DataFrame({"item": np.arange(1, 501), "kind": ["a", "b"] * 250})
    log = pl.DataFrame(
        {"item": rng.integers(1, 501, 200), "x": rng.choice(values, (200, 4)).tolist(), "click": [0, 1] * 100}
    )
    assert get_history_names(fit_encoder(log, {"item": items}, time=False)) == expected


def test_name_is_no_evidence_and_categorical_disables_recognition():
    users = NEWS.users.select("user", history=pl.col("read").list.eval("other_" + pl.element()))
    assert get_history_names(fit_encoder(tables=NEWS.tables | {"user": users})) == []
    assert get_history_names(fit_encoder(lists=["read"])) == ["read"]
    assert get_history_names(fit_encoder(lists=["read"], categorical=["read"])) == []


def test_row_overrides_the_list_of_its_user_unless_it_is_missing(encoder):
    user = NEWS.users.filter(pl.col("read").list.len() > 3)["user"][0]
    rows = [{"user": user, "article": "a1", "read": read} for read in (["a2", "unknown", "a3"], None, [])]
    overridden, missing, empty = read_history(encoder, rows).rows
    second, third = find_table_rows(encoder, ["a2", "a3"])
    assert overridden.tolist() == [0] * 97 + [second, 0, third]
    assert missing.tolist() == read_history(encoder, [{"user": user, "article": "a1"}]).rows[0].tolist()
    assert not empty.any()


def test_new_attribute_values_match_each_other_and_survive_an_extension(encoder):
    new_articles = NEWS.articles[:3].with_columns(
        article=pl.Series(["n0", "n1", "n2"]), author=pl.Series(["x", "x", "y"])
    )
    updated = encoder.update_tables({"article": open_source(new_articles)})
    rows = new_articles.select("article", user=pl.lit("u0"), time=START, click=1)
    authors = read_history(updated, rows).target[:, 2]
    assert 0 != authors[0] == authors[1] != authors[2]
    assert read_history(updated.extend(rows), rows).target[:, 2].tolist() == authors.tolist()


def test_shared_list_of_high_churn_items_has_content_and_no_embeddings():
    log = NEWS.log.join(NEWS.users, on="user", maintain_order="left")
    encoder = fit_encoder(log, {"article": NEWS.articles}, shared={"read": "article"})
    encoder = encoder.fit_statistics(next(encoder.preprocessor.transform(open_source(log), labeled=True)))
    field = next(field for field in encoder.schema.fields if field.name == "read")
    assert "article" in encoder.high_churn_features
    assert next(encoder.transform(log))["ids"][:, field.id_columns].max() < field.size == 2
    assert (
        np.count_nonzero(read_history(encoder, log).rows, axis=1).tolist() == log["read"].list.len().to_list()
    )


def test_history_reads_the_version_of_each_item_as_of_the_row():
    change_time = START + 50 * SECONDS_PER_REQUEST
    versions = pl.concat(
        [
            NEWS.articles.with_columns(valid_from=START - 1),
            NEWS.articles.with_columns(valid_from=change_time, topic=pl.lit("t0")),
        ]
    )
    encoder = fit_encoder(tables=NEWS.tables | {"article": versions}, table_time={"article": "valid_from"})
    rows = [
        {"user": "u0", "article": "a0", "read": ["a1"], "time": time}
        for time in (change_time - 1, change_time, None)
    ]
    encoded = next(encoder.preprocessor.transform(open_source(rows)))
    history = encoder.schema.histories[0].read_batch(
        GatheredHistory, encoder.build_inputs(encoded, gather_items=True)
    )
    topics = history.table_tokens[history.items[history.slots // history.members.shape[1], -1], 1]
    assert (topics == history.target[:, 1]).tolist() == [False, True, True]


@pytest.mark.parametrize(("seed", "hashed"), [(0, {}), (1, {"article": 50})])
def test_click_history_has_only_clicks_older_than_the_delay_with_their_ages(seed, hashed):
    news, delay = make_news_data(120, user_count=6, seed=seed), 3 * SECONDS_PER_REQUEST
    # Distinct timestamps define the order of the clicks.
    log = news.log.with_columns(pl.col("time") + pl.int_range(pl.len()) % 5)
    train, val = log[:400], log[400:]
    data = CTRDataModule(
        train,
        val,
        time="time",
        tables={"article": news.articles},
        history={"user": "article"},
        history_length=7,
        delay=delay,
        hashed=hashed,
    )
    encoder = data.prepare()
    spec, articles = encoder.schema.histories[0], news.articles["article"].to_list()
    table_rows = dict(zip(articles, find_table_rows(encoder, articles), strict=True))
    batch = data.val_dataloader().dataset[np.arange(len(val))]
    frozen_batch = batch | {name.removeprefix("frozen_"): batch[name] for name in batch if "frozen_" in name}
    for events, arrays in (log, batch), (train, frozen_batch):
        history, clicks = spec.read_batch(HistoryArrays, arrays), events.filter(click=1).to_dicts()
        for index, row in enumerate(val.iter_rows(named=True)):
            expected = [
                click
                for click in clicks
                if click["user"] == row["user"] and click["time"] <= row["time"] - delay
            ][-7:]
            padding = [0] * (7 - len(expected))
            assert history.rows[index].tolist() == padding + [
                table_rows[click["article"]] for click in expected
            ]
            if index < 100:  # The ages of a frozen state are clipped at `max_staleness`.
                hours = padding + [(row["time"] - click["time"]) / 3600 for click in expected]
                assert history.ages[index].numpy() == pytest.approx(np.log1p(hours), abs=1e-5)

    training_rows = spec.read_batch(
        HistoryArrays, data.train_dataloader().dataset[np.arange(len(train))]
    ).rows
    for rows, row in zip(training_rows.tolist(), train.iter_rows(named=True), strict=True):
        earlier = train.filter(pl.col("time") <= row["time"] - delay, user=row["user"], click=1)
        assert set(rows) <= {0, *map(table_rows.get, earlier["article"])}


@pytest.mark.parametrize("seed", range(4))
def test_groups_reproduce_every_row_and_gather_each_item_once(seed):
    rng = np.random.default_rng(seed)
    rows = rng.integers(0, 30, (20, 5)).repeat(rng.integers(1, 1 + 4**seed, 20), axis=0)
    groups = gather_history(
        HistoryArrays(rows, np.zeros((len(rows), 1)), rows), lambda indices: (indices, indices)
    )
    np.testing.assert_equal(groups.table_tokens[groups.items[groups.slots // groups.members.shape[1]]], rows)
    np.testing.assert_equal(groups.members.ravel()[groups.slots], np.arange(len(rows)))
    assert len(groups.table_tokens) == len(np.unique(rows))


def test_candidates_of_one_request_form_one_group():
    rows = np.ones((500, 100), np.int32)
    groups = gather_history(HistoryArrays(rows, np.zeros((500, 1)), rows), lambda indices: (indices, indices))
    assert groups.items.shape == (1, 100)


@pytest.mark.parametrize(("item_count", "expected_length"), [(0, 3), (2, 3), (5, 5), (9, 9)])
def test_leading_padding_of_all_groups_is_omitted(item_count, expected_length):
    rows = np.pad(np.arange(1, 1 + item_count, dtype=np.int32), (9 - item_count, 0))[None]
    groups = gather_history(HistoryArrays(rows, np.zeros((1, 1)), rows), lambda indices: (indices, indices))
    np.testing.assert_equal(groups.table_tokens[groups.items], rows[:, -expected_length:])
    assert expected_length == 9 or groups.table_tokens[0] == 0


def test_fields_describe_the_user_the_item_or_the_context(encoder):
    fitted = encoder.fit_statistics(next(encoder.preprocessor.transform(open_source(NEWS.log), labeled=True)))
    entities = {field.name: field.entity for field in fitted.schema.fields}
    expected = (
        dict.fromkeys(["user", "read"], "user")
        | dict.fromkeys(["article", "topic", "embedding", "past of article"], "item")
        | dict.fromkeys(["time (hour)", "past of the log", "affinity to read"], "context")
    )
    assert {name: entities[name] for name in expected} == expected


def test_list_that_includes_the_training_clicks_raises_unless_declared():
    users = NEWS.log.filter(click=1).group_by("user").agg(read="article")
    options = {"time": "time", "tables": NEWS.tables | {"user": users}}
    with pytest.raises(DataError, match=r"(?s)'read' \(it has the row's own item in 100% .*lists=\["):
        CTRDataModule(NEWS.log, **options).prepare()
    assert get_history_names(CTRDataModule(NEWS.log, lists=["read"], **options).prepare()) == ["read"]


def test_refreshed_list_that_includes_the_clicks_of_an_incremental_fit_raises():
    old_rows, new_rows = NEWS.log[:500], NEWS.log[500:]
    trained = CTRDataModule(old_rows, time="time", tables=NEWS.tables).prepare()
    tables = {"user": new_rows.filter(click=1).group_by("user").agg(read="article")}
    with pytest.raises(DataError, match=r"'read' \(it has the row's own item in 100% .*`insist=True`"):
        CTRDataModule(new_rows, tables=tables).prepare(trained)
    for data in CTRDataModule(new_rows), CTRDataModule(new_rows, tables=tables, insist=True):
        assert get_history_names(data.prepare(trained)) == ["read"]


def test_training_rows_with_their_own_attribute_values_encode_as_in_scoring():
    log = NEWS.log.with_columns(author=pl.format("rare{}", pl.int_range(pl.len())))
    data = CTRDataModule(
        log[:800], log[800:], time="time", tables=NEWS.tables, categorical=["author"], min_count=2
    )
    encoder = data.prepare()
    batches = [loader.dataset[np.arange(20)] for loader in (data.train_dataloader(), data.val_dataloader())]
    for batch, rows in zip(batches, (log[:20], log[800:820]), strict=True):
        target = encoder.schema.histories[0].read_batch(HistoryArrays, batch).target
        assert target.tolist() == read_history(encoder, rows).target.tolist()
        assert len(target[:, 1].unique()) == 20


def test_invalid_history_length_raises():
    with pytest.raises(SettingsError, match=r"`history_length` must be an integer from 1 to 10,000, not 0"):
        EncoderSettings(history_length=0)


@pytest.mark.parametrize(
    ("user_count", "seconds", "expected"),
    [(50, 1, True), (20, 1, False), (50, 10 * SECONDS_PER_REQUEST, False)],
    ids=["four requests each", "ten requests each", "coarse timestamps"],
)
def test_id_that_is_frequent_only_within_requests_has_no_embedding(user_count, seconds, expected):
    rng = np.random.default_rng(0)
    requests = np.arange(200).repeat(20)
    log = pl.DataFrame(
        {
            "time": START + requests * SECONDS_PER_REQUEST // seconds * seconds,
            "user": [f"u{index}" for index in requests % user_count],
            "item": [f"i{index}" for index in rng.integers(30, size=len(requests))],
            "click": rng.integers(2, size=len(requests)),
        }
    )
    encoder = fit_encoder(log, {}, min_count=10)
    encoder = encoder.fit_statistics(next(encoder.preprocessor.transform(open_source(log), labeled=True)))
    assert encoder.high_churn_features == (("user",) if expected else ())


@pytest.mark.parametrize("article", ["known", "absent"])
@pytest.mark.parametrize("in_context", [False, True])
def test_new_attribute_values_in_a_row_have_the_fingerprints_of_table_values(encoder, article, in_context):
    values = {"author": "x", "tags": ["g1", "y"]}
    articles = [{"article": "known", "author": "z", "tags": ["v", "w"]}, {"article": "reference", **values}]
    updated = encoder.update_tables({"article": open_source(articles)})
    expected = read_history(updated, [{"user": "u0", "article": "reference"}]).target[0, 1:]
    rows = [{"user": "u0", "article": article} | ({} if in_context else values)] * 2
    chunk, context = (next(open_source(each).chunks()) for each in (rows, [values]))
    encoded = updated.preprocessor.transform_chunk(chunk, request_context=context if in_context else None)
    history = updated.schema.histories[0].read_batch(HistoryArrays, updated.build_inputs(encoded))
    assert history.target[:, 1:].tolist() == [expected.tolist()] * 2
