"""`recommend` and the updates of a retriever, on models and on `Scorer`. The weights are random."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from lit_ctr import SASRec, Scorer, TwoTower, export, from_pretrained
from lit_ctr.cli import main
from lit_ctr.errors import DataError, ModelFolderError, SettingsError
from lit_ctr.feature_store import feature_tables
from lit_ctr.feature_store.retrieval import view
from lit_ctr.scoring import DriftWarning, vector_index
from lit_ctr.scoring.recommender import Recommender
from tests.retrieval.sample_log import (
    GENRES,
    ITEM_COUNT,
    START_TIME,
    create_data,
    make_item_table,
    make_log,
    make_user_table,
)

ITEMS = make_item_table().with_columns(title=pl.format("The Book of {} (Series, #1)", "item"))
ITEMS[5, "title"] = "100"
LATER = START_TIME + 10**6


def build_retriever(model_class=SASRec, **options):
    defaults = {"tables": {"item": ITEMS}, "item_name": "title", "ignore": "title", "time": False}
    model = model_class(embedding_dim=8)
    model.build(create_data(**defaults | options).prepare())
    return model.eval()


@pytest.fixture(scope="module")
def template():
    return build_retriever()


@pytest.fixture
def model(template):
    return copy.deepcopy(template)


def recommend_all(model, context, **options):
    return model.recommend(context, top_k=10**6, **options)


def assert_same_results(actual, expected):
    assert_frame_equal(actual.sort("item"), expected.sort("item"), abs_tol=1e-4)


def test_known_user_equals_their_history_and_excludes_it(model):
    seen = make_log().filter(user=3)["item"].to_list()
    result = recommend_all(model, {"user": 3})
    assert result.schema == {"item": pl.Int64, "title": pl.String, "score": pl.Float32}
    assert result["score"].is_sorted(descending=True)
    assert set(result["item"]) == set(range(ITEM_COUNT)) - set(seen)
    assert_frame_equal(model.recommend({"USER": "3"}), result.head(10))
    for history in (seen, np.array(seen), pl.Series(seen), [*seen[:4], 999, None, *map(str, seen[4:])]):
        assert_frame_equal(recommend_all(model, {"history": history}), result)
    assert recommend_all(model, {"user": 3}, exclude_seen=False).height == ITEM_COUNT
    assert model.recommend({"user": 3}, top_k=0).schema == result.schema


def test_history_replaces_the_stored_one_and_both_are_excluded(model):
    expected = recommend_all(model, {"history": [50]}).filter(~pl.col("item").is_between(3, 10))
    assert_frame_equal(recommend_all(model, {"user": 3, "history": [50]}), expected)


def test_unknown_user_and_unknown_items_have_an_empty_history(model):
    expected = model.recommend({})
    for context in ({"user": "new"}, {"user": None}, {"history": []}, {"history": None}):
        assert_frame_equal(model.recommend(context), expected)
    with pytest.warns(DriftWarning, match="No item of `history`, such as 999"):
        assert_frame_equal(model.recommend({"history": [999]}), expected)


def test_history_accepts_names_before_numeric_ids(model):
    assert_frame_equal(
        model.recommend({"history": ["book of 7", 100, "100", "20"]}),
        model.recommend({"history": [7, 100, 5, 20]}),
    )
    for history, expected_ids in ((["100"], [5]), ([20, "100"], [20, 5]), (["20", "100"], [20, 100])):
        assert_frame_equal(model.recommend({"history": history}), model.recommend({"history": expected_ids}))
    with pytest.raises(DataError, match=r"The closest are 'The Book of 77 \(Series, #1\)' \(item 77\)"):
        model.recommend({"history": ["Bok of 77"]})


@pytest.mark.parametrize(
    ("context", "top_k", "message"),
    [
        (
            {"userid": 3},
            1,
            "only 'userid', which this retriever does not read. Pass any of 'user', 'history'",
        ),
        (3, 1, "`context` must be a dict"),
        ({"history": [4, "Catch-23"]}, 1, "No item has the title 'Catch-23'"),
        ({"history": "4"}, 1, "must be a list"),
        ({"history": [[1, 2]]}, 1, "is not a scalar"),
        ({"history": [{"id": 1}]}, 1, "nested object"),
        ({"user": [1, 2]}, 1, "is not a scalar"),
        ({}, -1, "`top_k` must be an integer of at least 0, not -1"),
        ({}, True, "`top_k` must be an integer of at least 0, not True"),
    ],
)
def test_invalid_request_raises(template, context, top_k, message):
    with pytest.raises((DataError, SettingsError), match=message):
        template.recommend(context, top_k)


@pytest.mark.parametrize(
    ("id_format", "expected_ids"), [("{}.0", [7, 500]), (" {}", [7, 500]), (" 0{}", ["0500", "07"])]
)
def test_ids_of_a_csv_file_are_returned_without_padding(id_format, expected_ids):
    Path("log.csv").write_text(f"user,item\n1,{id_format.format(7)}\n2,{id_format.format(7)}\n")
    Path("items.csv").write_text(f"genre,item\ncrime,{id_format.format(7)}\npoetry,{id_format.format(500)}\n")
    model = build_retriever(train="log.csv", tables={"item": "items.csv"}, item_name=None, ignore=None)
    assert model.recommend({})["item"].sort().to_list() == expected_ids


def test_float_text_id_in_an_update_keeps_integer_ids(model):
    model.update_table("item", [{"item": "500.0", "genre": "poetry"}])
    assert set(recommend_all(model, {})["item"]) == {*range(ITEM_COUNT), 500}


@pytest.mark.parametrize("title", ["", " ", float("nan"), None, " The Book of 7 (Series, #1) "])
def test_missing_or_padded_name_keeps_the_stored_name(model, title):
    model.update_table("item", [{"item": 7, "genre": "poetry", "title": title}])
    assert recommend_all(model, {}).filter(item=7)["title"].item() == ITEMS["title"][7]


def test_empty_rows_of_an_item_table_are_skipped():
    Path("items.csv").write_text(f"{ITEMS.write_csv()},,\n,,\n")
    model = build_retriever(tables={"item": "items.csv"})
    assert recommend_all(model, {})["item"].sort().to_list() == list(range(ITEM_COUNT))
    with pytest.raises(DataError, match="is a missing key"):
        model.update_table("item", [{"item": None, "genre": None}])


def test_misspelled_key_beside_a_known_one_raises():
    model = build_retriever(time="time")
    for key, expected_key in (("users", "user"), ("histroy", "history")):
        with pytest.raises(DataError, match=f"unknown key '{key}', and lacks '{expected_key}'"):
            model.recommend({key: 3, "time": LATER})
    for context in ({"device": "phone"}, {"users": 3, "user": None}):
        assert_frame_equal(model.recommend(context | {"time": LATER}), model.recommend({"time": LATER}))


def test_observe_orders_events_by_time_and_ignores_negatives_and_duplicates():
    model = build_retriever(train=make_log().with_columns(click=1), time="time")
    rows = pl.DataFrame(
        {
            "user": 900,
            "item": [7, 5, 6, 8, 9],
            "time": [LATER + 1, LATER, None, LATER, LATER],
            "click": [1, 1, 1, 0, None],
        }
    )
    result = model.observe(rows)
    assert (result.rows, result.skipped, model.observe(rows).duplicates) == (3, 2, 3)
    retrieval_view = model.encoder.retrieval_view
    keys = retrieval_view.histories.select(retrieval_view.histories.times >= LATER).items
    assert retrieval_view.catalog.ids.gather(retrieval_view.catalog.find_indices(keys)).to_list() == [5, 7, 6]
    assert set(range(ITEM_COUNT)) - set(recommend_all(model, {"user": 900})["item"]) == {5, 6, 7}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_updates_equal_a_new_index_and_a_reference_history(model, seed, monkeypatch):
    monkeypatch.setattr(feature_tables, "_MAX_OVERLAY_ROWS", 5)
    monkeypatch.setattr(view, "_MAX_RECENT_EVENTS", 4)
    rng, catalog, history = np.random.default_rng(seed), set(range(ITEM_COUNT)), list(range(3, 11))
    for step in range(30):
        items = rng.choice([*range(8, 14), *range(200, 204)], 2, replace=False).tolist()
        match rng.integers(3):
            case 0:
                model.update_table("item", {"item": items, "genre": rng.choice(GENRES, 2).tolist()})
                catalog.update(items)
            case 1:
                model.delete_entity("item", items[0])
                catalog, history = catalog - {items[0]}, [item for item in history if item != items[0]]
            case 2:
                model.observe({"user": [3, 4], "item": items})
                history += [] if items[0] in history else items[:1]
        if step % 3 == 0 or step > 20:  # Several updates may precede one search.
            actual = recommend_all(model, {"user": 3})
            fresh = Recommender(model.encoder, model.compute_item_vectors, model.compute_query_vectors)
            assert_same_results(actual, recommend_all(fresh, {"history": history}))
            assert set(actual["item"]) == catalog - set(history)


def test_updates_survive_a_save_and_a_pickle(model):
    model.update_table(
        "item", [{"item": 500, "genre": "poetry", "title": "Odes"}, {"item": 1, "genre": "travel"}]
    )
    model.observe([{"user": "new", "item": 500}])
    model.delete_entity("user", 3)
    model.delete_entity("item", [7])
    model.save_pretrained("saved")
    for loaded in (model, from_pretrained("saved"), pickle.loads(pickle.dumps(model))):
        result = recommend_all(loaded, {"user": "new"})
        assert_same_results(result, recommend_all(model, {"history": ["odes"]}))
        assert result.filter(item=1)["title"].item() == ITEMS["title"][1]
        assert_frame_equal(loaded.recommend({"user": 3}), loaded.recommend({}))
    catalog = pl.read_parquet("saved/encoder/retrieval_catalog.parquet")
    assert ITEMS["title"][7] not in catalog.to_series(-1)


@pytest.mark.slow
def test_large_catalog_is_searched_approximately_during_concurrent_updates(model, monkeypatch):
    monkeypatch.setattr(vector_index, "MAX_EXACT_ITEMS", 1000)
    monkeypatch.setattr(vector_index, "SAMPLE_QUERY_COUNT", 32)
    model.recommend({})
    model.update_table("item", pl.DataFrame({"item": range(1000, 5000), "genre": GENRES * 1000}))
    assert model.recommender()._index.vectors.quantized_index

    def add_and_find_item(item):
        model.update_table("item", [{"item": item, "genre": "crime"}])
        return item in recommend_all(model, {"user": 3})["item"] and model.recommend({"user": 3}).height == 10

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(add_and_find_item, range(6000, 6012)))


@pytest.mark.slow
@pytest.mark.requires_onnxruntime
@pytest.mark.parametrize(
    ("model_class", "tables"),
    [(SASRec, {}), (TwoTower, {"user": make_user_table()})],
    ids=["SASRec", "TwoTower"],
)
def test_scorer_equals_the_model(model_class, tables, capsys):
    model = build_retriever(model_class, tables={"item": ITEMS} | tables, time="time")
    scorer = Scorer(export(model, "exported"), threads=1)
    for target in (model, scorer):
        target.recommend({})
        target.update_table("item", [{"item": 500, "genre": "poetry", "title": "Odes"}])
        target.observe([{"user": 3, "item": 500, "time": LATER}])
        target.delete_entity("item", 7)
    scorer.save()
    for loaded in (scorer, Scorer("exported"), pickle.loads(pickle.dumps(scorer))):
        for context in ({"user": 3, "time": LATER + 60}, {"history": ["Odes", 4], "shelf": "crime"}, {}):
            assert_same_results(recommend_all(loaded, context), recommend_all(model, context))
    with pytest.raises(SettingsError, match=r"is a retriever.*Call `recommend`"):
        scorer.predict([{"item": 1}])
    assert main(["recommend", "--pretrained", "exported", "--history", "Odes", "4", "--top_k", "1"]) == 0
    assert model.recommend({"history": [500, 4]})["title"][0] in capsys.readouterr().out
    Path("exported/query.onnx").write_bytes(b"")
    with pytest.raises(ModelFolderError, match=r"query\.onnx is corrupt"):
        Scorer("exported")
