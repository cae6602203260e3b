"""Train, verify and publish the entries of a temporary zoo, on synthetic data."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

from lit_ctr import CTRDataModule, from_pretrained, list_pretrained, zoo
from lit_ctr.data.synthetic import FEED_LABELS, synthetic_clicks, synthetic_tables
from lit_ctr.errors import DataError, ModelFolderError
from lit_ctr.nn.net import CalibrationLayer
from lit_ctr.nn.retrieval import QueryTower
from tests.helpers import make_click_frame, train_model
from tests.retrieval.sample_log import make_item_table, make_log

pytestmark = pytest.mark.filterwarnings("ignore::lit_ctr.scoring.drift.UnknownValuesWarning")

SPLITS = {"train": "train.csv", "val": "valid.csv", "test": "test.csv"}
BASE_RECIPE = {
    "description": "GDCN on a synthetic dataset",
    "dataset": "synthetic",
    "data": "CTRDataModule",
    "data_options": SPLITS | {"label": "click", "scenario": "scenario"},
    "trainer_options": {"max_epochs": 1, "enable_progress_bar": False},
    "license": "cc-by-sa-4.0",
    "credit": "Trained on generated rows",
}
GDCN = {"model": "GDCN", "model_options": {"embedding_dim": 8, "hidden_units": [8], "cross_layers": 1}}
RECIPES = {"full": GDCN, "later": GDCN, "small": {"shrink": "full", "shrink_options": {"ratio": 0.5}}}


def compute_checksum(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dataset")
    for index, name in enumerate(SPLITS.values()):
        make_click_frame(1200).slice(400 * index, 400).write_csv(directory / name)
    return directory


@pytest.fixture(scope="module")
def trained_zoo(tmp_path_factory, data_directory):
    directory = tmp_path_factory.mktemp("zoo")
    for name, recipe in RECIPES.items():
        (directory / name).mkdir()
        (directory / name / "recipe.yaml").write_text(yaml.safe_dump(BASE_RECIPE | recipe))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LIT_CTR_ZOO", str(directory))
        zoo.train("full", data_directory, directory / "full")
    return directory


@pytest.fixture(autouse=True)
def _isolate_zoo(trained_zoo, tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_CTR_ZOO", str(shutil.copytree(trained_zoo, tmp_path / "zoo")))


@pytest.mark.slow
def test_only_entries_with_weights_are_pretrained():
    assert list_pretrained() == ["full"]
    test_auc = from_pretrained("full").record["metrics"]["test_auc"]
    assert zoo.listing().select("name", "weights", "test_auc").rows() == [
        ("full", "bundled", test_auc),
        ("later", "none (recipe only)", None),
        ("small", "none (recipe only)", None),
    ]
    with pytest.raises(ModelFolderError, match=r"no weights.*zoo train later"):
        from_pretrained("later")
    with pytest.raises(ModelFolderError, match="Pretrained: full"):
        from_pretrained("ful")


def test_card_records_the_training_run(data_directory):
    card = Path("zoo/full/README.md").read_text()
    for expected_text in (
        "zoo train full",
        '"seed": 0',
        '"hardware"',
        "test_auc",
        "generated rows",
        "cc-by-sa-4.0",
    ):
        assert expected_text in card
    assert 'from_pretrained("full")' in card
    assert compute_checksum(data_directory / "train.csv") in card
    assert str(data_directory) not in card + Path("zoo/full/config.json").read_text()


@pytest.mark.slow
def test_replay_rows_are_synthetic_combinations_of_training_values(data_directory):
    rows = json.loads(Path("zoo/full/replay.json").read_text())["rows"][:-1]
    training_rows = make_click_frame(1200).head(400).select("user_id", "item_id", "price").cast(str)
    assert {row["user_id"] for row in rows} <= set(training_rows["user_id"])
    assert not {(row["user_id"], row["item_id"], row["price"]) for row in rows} & set(training_rows.rows())


@pytest.mark.slow
def test_training_a_recipe_is_deterministic(data_directory):
    directory = zoo.train("later", data_directory)
    assert directory == Path("runs/later")
    assert compute_checksum(directory / "model.safetensors") == compute_checksum(
        Path("zoo/full/model.safetensors")
    )
    assert zoo.verify("runs/later")["name"].to_list() == ["runs/later"]


def test_verify_with_data_recomputes_the_metrics(data_directory):
    assert "not recomputed" in zoo.verify()["metrics"].item()
    assert zoo.verify(data=data_directory)["test_auc"].item() == pytest.approx(zoo.listing()["test_auc"][0])


def test_verify_detects_changed_predictions(monkeypatch):
    forward = CalibrationLayer.forward
    monkeypatch.setattr(CalibrationLayer, "forward", lambda self, logits: forward(self, logits) + 0.001)
    with pytest.raises(ModelFolderError, match="full does not reproduce its stored predictions"):
        zoo.verify()


def test_verify_detects_an_incorrect_metric(data_directory):
    path = Path("zoo/full/config.json")
    path.write_text(re.sub(r'"test_auc": [\d.]+', '"test_auc": 0.99', path.read_text()))
    with pytest.raises(ModelFolderError, match=r"reports test_auc 0\.99"):
        zoo.verify(data=data_directory)


def test_verify_with_different_data_raises(data_directory):
    make_click_frame(400, seed=1).write_csv(shutil.copytree(data_directory, Path("other")) / "test.csv")
    with pytest.raises(DataError, match="the test rows have the checksum"):
        zoo.verify(data="other")


def test_verify_with_no_models_raises():
    shutil.rmtree("zoo/full")
    with pytest.raises(ModelFolderError, match="no model with weights"):
        zoo.verify()


@pytest.mark.slow
def test_shrunk_entry_has_fewer_parameters_and_verifies(data_directory):
    zoo.train("small", data_directory, "zoo/small")
    full, small = (
        sum(weight.numel() for weight in from_pretrained(name).parameters()) for name in ("full", "small")
    )
    assert small < full
    assert zoo.verify(data=data_directory)["name"].to_list() == ["full", "small"]


@pytest.mark.slow
def test_published_entry_loads_its_pinned_commit_and_can_be_fine_tuned(hub, data_directory):
    rows = make_click_frame(20, seed=1)
    expected = from_pretrained("full").predict(rows)
    published = zoo.publish("me")
    repository = hub.repositories["me/full"]
    assert published.rows() == [("full", "me/full", repository.branches["main"])]
    assert repository.private
    assert repository.get_files()["model.safetensors"] in hub.lfs.values()

    shutil.rmtree("zoo/full")
    shutil.copytree("zoo/later", "zoo/full")
    hub.add_files("me/full", {"model.safetensors": b"pushed later"})
    model = from_pretrained("full")
    np.testing.assert_array_equal(model.predict(rows), expected)
    assert zoo.listing()["weights"][0].startswith("me/full@")
    assert zoo.verify(data=data_directory)["name"].to_list() == list_pretrained() == ["full"]

    train_model(model, CTRDataModule(train=make_click_frame(seed=2), insist=True)).save_pretrained("next")
    assert not np.allclose(from_pretrained("next").predict(rows), expected)
    card = Path("next/README.md").read_text()
    assert "cc-by-sa-4.0" in card
    assert "zoo train" not in card


@pytest.mark.slow
def test_train_with_namespace_publishes_the_model(hub, data_directory):
    zoo.train("later", data_directory, namespace="me", private=False)
    assert not hub.repositories["me/later"].private
    assert zoo.verify(["later", "me/later"]).height == 2


@pytest.mark.slow
def test_retriever_entry_is_saved_without_histories_and_verifies(monkeypatch):
    Path("raw").mkdir()
    ratings = make_log(40).select(user_id="user", book_id="item", rating=5 - 2 * (pl.col("user") == 0))
    ratings.write_csv("raw/ratings.csv")
    books = make_item_table().select(book_id="item", title=pl.format("Book {}", "item"), authors="genre")
    books.write_csv("raw/books.csv")
    options = {"data": "GoodbooksDataModule", "data_options": {}, "model": "TwoTower"}
    Path("zoo/later/recipe.yaml").write_text(yaml.safe_dump(BASE_RECIPE | options))
    model = from_pretrained(zoo.train("later", "raw", "zoo/later"))
    assert model.record["training"]["rows"] == 39 * 6
    assert model.recommend({"user_id": 1}).equals(model.recommend({}))
    expected = zoo.listing().filter(name="later")["test_hit_rate_at_10"].item()
    assert zoo.verify(["full", "later"])["name"].to_list() == ["full", "later"]
    assert zoo.verify("later", "raw")["test_hit_rate_at_10"].item() == pytest.approx(expected)
    forward = QueryTower.forward
    monkeypatch.setattr(QueryTower, "forward", lambda self, **inputs: forward(self, **inputs) + 0.01)
    with pytest.raises(ModelFolderError, match="later does not reproduce its stored predictions"):
        zoo.verify("later")


def test_publish_uploads_nothing_if_an_entry_has_no_weights(hub):
    with pytest.raises(ModelFolderError, match="later is a recipe with no weights"):
        zoo.publish("me", ["full", "later"])
    assert hub.repositories == {}


@pytest.mark.parametrize("text", ["[1]", "model: [", yaml.safe_dump(BASE_RECIPE), "modle: GDCN"])
def test_invalid_recipe_raises_with_its_path(data_directory, text):
    Path("zoo/later/recipe.yaml").write_text(text)
    with pytest.raises(ModelFolderError, match=r"recipe\.yaml is not a valid recipe"):
        zoo.train("later", data_directory)


@pytest.mark.slow
def test_multi_task_entry_with_time_and_feature_tables_trains_and_verifies():
    Path("raw").mkdir()
    for day, name in enumerate(SPLITS.values()):
        frame = synthetic_clicks(600, items=20, days=range(day, day + 1), feed=True).frame
        frame.select("time", "user_id", "item_id", *FEED_LABELS).write_csv(f"raw/{name}")
    items = synthetic_tables(items=20, days=range(3))["item_id"]
    items.write_csv("raw/items.csv")
    columns = {"label": list(FEED_LABELS), "time": "time", "tables": {"item_id": "items.csv"}}
    Path("zoo/later/recipe.yaml").write_text(
        yaml.safe_dump(BASE_RECIPE | GDCN | {"data_options": SPLITS | columns})
    )
    zoo.train("later", "raw", "zoo/later")
    expected_auc = zoo.listing().filter(name="later")["test_auc"].item()
    assert zoo.verify("later", "raw")["test_auc"].item() == pytest.approx(expected_auc)
    assert from_pretrained("later").rank({"user_id": "u1"}, {"item_id": ["i70", "i71"]}).height == 2
    items.head(50).write_csv("raw/items.csv")
    with pytest.raises(DataError, match="item_id table"):
        zoo.verify("later", "raw")
