"""`POST /recommend`, and a retriever that follows the event store of a ranking model."""

import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import polars as pl
import pytest
from fastapi.testclient import TestClient

from lit_ctr import RetrievalDataModule, SASRec, deployment, from_pretrained, hub
from lit_ctr.cli.saved_models import _load_served_model
from lit_ctr.errors import SettingsError
from lit_ctr.event_store.directory import DirectoryStore
from lit_ctr.server.app import create_app
from lit_ctr.server.service import ScoringService
from tests.scoring.sample_data import (
    OUTPUTS,
    build_encoder_files,
    make_day_frame,
    to_json_rows,
    write_linear_export,
)

pytestmark = [
    pytest.mark.requires_onnxruntime,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lit_ctr.scoring.DriftWarning"),
]

LOG = make_day_frame(0)
ITEMS = LOG.select(pl.col("item_id").unique(maintain_order=True)).with_columns(
    shelf=pl.int_range(pl.len()) % 3, title=pl.format("Title of {}", "item_id")
)
CLICKED, IGNORED = ITEMS["item_id"][:2]
EVENT = to_json_rows(make_day_frame(1).head(1))[0] | {"user_id": "new", "like": 0, "watch_seconds": 0}
EVENTS = [EVENT | {"item_id": CLICKED, "click": 1}, EVENT | {"item_id": IGNORED, "click": 0}]
NEW_ITEM = {"item_id": "added", "shelf": 1, "title": "An Addition"}


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """A ranker, and a retriever that was trained on its clicks without the label."""
    directory, model = tmp_path_factory.mktemp("models"), SASRec(embedding_dim=8, layers=1)
    events = LOG.filter(click=1).select("user_id", "item_id")
    options = {"tables": {"item_id": ITEMS}, "item_name": "title", "ignore": "title"}
    model.build(RetrievalDataModule(events, user="user_id", item="item_id", **options).prepare())
    model.save_pretrained(directory / "books")
    write_linear_export(directory / "live", build_encoder_files(), seed=0)
    return directory


@pytest.fixture
def start_service(directories):
    shutil.copytree(directories, ".", dirs_exist_ok=True)
    services = []

    def create_service(directory="live", retriever="books", **options):
        services.append(
            ScoringService(directory, 1, partial(_load_served_model, None), retriever=retriever, **options)
        )
        return services[-1]

    yield create_service
    for service in services:
        service.close()


def find_changes(recommender):
    """Return the items that the user `new` has seen, and the names of the added items."""
    items = recommender.recommend({"user_id": "new"}, top_k=10**6)
    added = items.filter(~pl.col("item_id").is_in(ITEMS["item_id"].implode()))
    return set(ITEMS["item_id"]) - set(items["item_id"]), added["title"].to_list()


def count_records():
    with closing(DirectoryStore(Path("live"))) as directory_store, directory_store.connect() as store:
        return len(list(store.iter_records()))


def test_recommend_ranks_the_retrieved_items(start_service):
    service = start_service()
    context = {"user_id": LOG.filter(click=1)["user_id"][0], "device": "phone"}
    with TestClient(create_app(service, "secret"), headers={"Authorization": "Bearer secret"}) as client:
        body = {"context": context, "top_k": 5, "candidate_count": 20, "weights": {"like": 1}}
        actual = client.post("/recommend", json=body).json()["candidates"]
        retrieved = service.recommender.recommend(context, 20)
        expected = service.predictor.rank(context, retrieved.drop("title").to_dicts(), 5, {"like": 1})
        assert list(actual[0]) == ["item_id", "title", "candidate_score", *OUTPUTS, "score"]
        assert [row["title"] for row in actual] == [f"Title of {item}" for item in expected["item_id"]]
        assert [row["score"] for row in actual] == pytest.approx(expected["score"].to_list())

        for context in ({}, {"device": "phone"}, {"history": [f"title of {CLICKED}", IGNORED]}):
            assert len(client.post("/recommend", json={"context": context}).json()["candidates"]) == 10
        assert client.post("/recommend", json={"top_k": 0, "candidate_count": 0}).json() == {"candidates": []}
        for context in ({"userid": 1}, {"history": ["no such book"]}, {"history": 1}, {"item_id": CLICKED}):
            assert client.post("/recommend", json={"context": context}).status_code == 422
        assert client.post("/recommend", json={"top_k": 10_001}).status_code == 422
        assert client.post("/recommend", json={"context": {"history": [1] * 200_000}}).status_code == 413
        assert client.post("/recommend", json={}, headers={"Authorization": ""}).status_code == 401
        assert "/recommend" in client.get("/openapi.json").json()["paths"]
        assert client.get("/health").json()["retriever_version"] == hub.read_manifest("books").model_version
        metrics = client.get("/metrics").text
        assert 'lit_ctr_request_seconds_count{route="recommend",status="200"} 5.0' in metrics
        assert f"lit_ctr_catalog_items {len(ITEMS)}.0" in metrics


def test_clicks_and_items_reach_replicas_restarts_and_new_retrievers(start_service):
    service, replica, expected = start_service(), start_service(), ({CLICKED}, [NEW_ITEM["title"]])
    assert service.observe(EVENTS).rows == 2
    service.update_table("item_id", [NEW_ITEM])
    assert find_changes(service.recommender) == expected
    replica.follow_store()
    assert find_changes(replica.recommender) == find_changes(start_service().recommender) == expected

    SASRec.from_pretrained("books", lr=0.5).save_pretrained("books")
    replica.reload_if_changed()
    assert replica.retriever_version != service.retriever_version
    assert find_changes(replica.recommender) == expected
    deployment.observe("live", [EVENTS[0] | {"item_id": IGNORED, "request_id": "later"}])
    replica.follow_store()
    assert find_changes(replica.recommender)[0] == {CLICKED, IGNORED}


def test_records_expire_only_once_the_retriever_has_saved_them(start_service):
    read_only = start_service(retention=0, retriever_writable=False)
    read_only.observe(EVENTS)
    read_only.write_checkpoint()
    assert count_records() == 1
    start_service().write_checkpoint()
    assert count_records() == 0
    assert (
        find_changes(start_service().recommender)[0] == find_changes(from_pretrained("books"))[0] == {CLICKED}
    )


def test_retriever_reports_records_that_expired_while_it_was_not_served(start_service, caplog):
    for retriever, event in zip(("books", None), EVENTS, strict=True):
        service = start_service(retriever=retriever, retention=0)
        service.observe([event])
        service.write_checkpoint()
    start_service()
    assert "The records from 2 to 2 expired before the retriever had applied them." in caplog.text


def test_deletions_from_either_directory_are_not_overwritten(start_service):
    service = start_service()
    service.observe(EVENTS)
    service.write_checkpoint()
    deployment.delete_entity("books", "item_id", [IGNORED])
    service.update_table("item_id", [NEW_ITEM])
    service.write_checkpoint()
    service.reload_if_changed()
    assert find_changes(service.recommender) == ({CLICKED, IGNORED}, [NEW_ITEM["title"]])

    deployment.delete_entity("live", "user_id", ["new"], retriever="books")
    service.follow_store()
    assert find_changes(service.recommender)[0] == find_changes(from_pretrained("books"))[0] == {IGNORED}


def test_ranker_without_time_passes_its_clicks_to_the_retriever(start_service):
    write_linear_export("static", build_encoder_files(time=False, history=None), seed=0)
    service = start_service("static")
    assert (service.observe(EVENTS).rows, service.observe(EVENTS).duplicates) == (1, 1)
    assert find_changes(start_service("static").recommender)[0] == {CLICKED}


def test_retriever_is_served_alone(start_service):
    with TestClient(create_app(start_service("books", None)), base_url="http://localhost") as client:
        assert (
            client.post("/observe", json={"rows": [{"user_id": "new", "item_id": CLICKED}]}).json()["rows"]
            == 1
        )
        assert find_changes(from_pretrained("books"))[0] == {CLICKED}
        (actual,) = client.post("/recommend", json={"context": {"user_id": "new"}, "top_k": 1}).json()[
            "candidates"
        ]
        expected = from_pretrained("books").recommend({"history": [CLICKED]}).row(0, named=True)
        assert actual == pytest.approx(expected)
        assert "no ranking model" in client.post("/rank", json={"candidates": []}).json()["detail"]
        assert client.get("/metrics").status_code == 200


def test_models_of_the_wrong_kind_are_rejected(start_service):
    for directory, retriever in (("books", "live"), ("live", "live"), ("books", "books")):
        with pytest.raises(SettingsError, match="must be a retriever"):
            start_service(directory, retriever)
    write_linear_export("other", build_encoder_files(ignore=("request_id", "item_id"), history=None), seed=0)
    with pytest.raises(SettingsError, match="The retriever returns 'item_id', but the model"):
        start_service("other")
    service = start_service("live", None)
    assert TestClient(create_app(service), base_url="http://localhost").post("/recommend").status_code == 404
    shutil.copytree("books", "live", dirs_exist_ok=True)
    with pytest.raises(SettingsError, match="cannot replace each other"):
        service.reload_if_changed()
    with pytest.raises(SettingsError, match="cannot replace each other"):
        deployment.promote("gdcn-kuairand", "books")
