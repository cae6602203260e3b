import copy
import math
from pathlib import Path

import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal
from safetensors.torch import load_file

import lit_ctr
from lit_ctr import (
    GDCN,
    CTRDataModule,
    CTRModel,
    ModelFolderError,
    RetrievalDataModule,
    SASRec,
    SettingsError,
    TwoTower,
    deployment,
    from_pretrained,
)
from lit_ctr.training.fit import create_trainer, evaluate_model, fit_model
from tests.retrieval.sample_log import (
    GENRES,
    ITEMS_PER_GENRE,
    create_data,
    get_next_item,
    make_item_table,
    make_log,
    make_user_table,
)

pytestmark = pytest.mark.slow

SMALL_OPTIONS = {"embedding_dim": 16}


def train_retriever(model, data, **options):
    fit_model(
        model, data, seed=0, log_epoch_summary=False, **{"max_epochs": 12, "precision": "32-true"} | options
    )
    return model


@pytest.fixture(scope="module", params=[SASRec, TwoTower])
def trained_model(request):
    tables = {"item": make_item_table(), "user": make_user_table()}
    return train_retriever(request.param(**SMALL_OPTIONS), create_data(tables=tables, batch_size=128))


@pytest.fixture
def model(trained_model):
    return copy.deepcopy(trained_model)


def test_model_learns_the_next_item(model):
    metrics = model.record["metrics"]
    assert metrics["val_hit_rate_at_10"] > 0.95
    assert metrics["val_popularity_hit_rate_at_10"] < 0.2
    assert get_next_item(7) in model.recommend({"user": 0}, top_k=3)["item"]
    assert 43 in model.recommend({"history": [40, 41, 42]}, top_k=3)["item"]


def test_metrics_equal_those_of_recommend(model):
    test = make_log(length=11)[-200:]
    metrics = evaluate_model(model, RetrievalDataModule(test=test, top_k=5), "test")
    gains = []
    for row in test.iter_rows(named=True):
        item = row.pop("item")
        items = model.recommend(row, top_k=5)["item"].to_list()
        gains.append(1 / math.log2(2 + items.index(item)) if item in items else 0)
    assert metrics["test_ndcg_at_5"] == pytest.approx(sum(gains) / 200, abs=1e-5)
    assert 0 < metrics["test_ndcg_at_5"] < 1


def test_validating_after_a_fit_repeats_its_metrics(model):
    expected = dict(model.record["metrics"])
    assert evaluate_model(model, create_data(), "val") == pytest.approx(expected)


def test_new_item_is_retrieved_from_its_attributes(model):
    model.update_table("item", {"item": [500, 501, 502, 503], "genre": GENRES})
    for index in range(len(GENRES)):
        items = model.recommend({"user": index * ITEMS_PER_GENRE}, top_k=ITEMS_PER_GENRE)["item"]
        assert items.filter(items >= 500)[0] == 500 + index


def test_new_user_is_served_from_their_attributes(model):
    items = model.recommend({"user": 999, "shelf": "travel"})["item"]
    assert (items // ITEMS_PER_GENRE == GENRES.index("travel")).mean() >= 0.8


def test_saved_model_has_its_histories_and_card(model):
    model.observe([{"user": 0, "item": 70, "time": 1_800_000_000}])
    model.save_pretrained("saved")
    loaded = from_pretrained("saved")
    assert type(loaded) is type(model)
    assert_frame_equal(loaded.recommend({"user": 0}), model.recommend({"user": 0}))
    card = Path("saved/README.md").read_text()
    assert "| popularity, top 10 |" in card
    assert "It stores every item of each hashed user" in card
    exec(card.partition("```python")[2].partition("```")[0].replace('"./"', '"saved"'))
    with pytest.raises(ModelFolderError, match=r"saved is a .*: a retriever"):
        CTRModel.from_pretrained("saved")


@pytest.mark.parametrize("trained_model", [SASRec], indirect=True)
def test_hub_round_trip(model, hub):
    model.push_to_hub("team/books")
    assert_frame_equal(from_pretrained("team/books").recommend({"user": 3}), model.recommend({"user": 3}))


@pytest.mark.parametrize(("column", "value"), [("item", 8), ("shelf", "crime")])
def test_deletion_in_files_erases_the_same_embeddings_as_in_memory(model, column, value):
    model.save_pretrained("saved")
    original = load_file("saved/model.safetensors")
    deployment.delete_entity("saved", column, [value])
    model.delete_entity(column, value)
    erased = load_file("saved/model.safetensors")
    torch.testing.assert_close(erased, dict(model.state_dict()))
    assert sum(not torch.equal(erased[name], original[name]) for name in erased) == 1


def test_resumed_fit_equals_an_uninterrupted_one():
    def run_fit(max_steps, ckpt_path=None):
        model, data = SASRec(**SMALL_OPTIONS), create_data(tables={"item": make_item_table()})
        trainer = fit_model(
            model, data, seed=0, ckpt_path=ckpt_path, max_steps=max_steps, precision="32-true"
        )
        return model, trainer

    run_fit(8)[1].save_checkpoint("midway.ckpt")
    (expected, _), (resumed, trainer) = run_fit(18), run_fit(18, "midway.ckpt")
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict(), rtol=0, atol=0)
    trainer.save_checkpoint("last.ckpt")
    loaded = SASRec.load_from_checkpoint("last.ckpt")
    assert_frame_equal(loaded.recommend({"user": 3}), expected.recommend({"user": 3}))


def test_warm_start_adds_users_and_items(model):
    log = make_log(user_count=60, first_user=480).with_columns(pl.col("item") + 1000)
    model.recommend({"user": 0})
    train_retriever(model, create_data(log, batch_size=64))
    assert 1003 in model.recommend({"history": [1000, 1001, 1002]}, top_k=5)["item"]
    assert len(model.encoder.retrieval_view.histories) == 1600 + len(log)


def test_warm_start_keeps_the_initial_weights_if_training_harms_them(model):
    expected = model.recommend({"user": 0})
    model.hparams.update(lr=1.0, embedding_lr=1.0)
    train_retriever(model, create_data(), max_epochs=1)
    assert model.record["training"]["best_epoch"] == 0
    assert_frame_equal(model.recommend({"user": 0}), expected)


@pytest.mark.parametrize("precision", ["bf16-mixed", "64-true"])
def test_other_precisions_train_and_recommend(precision):
    data = create_data(tables={"item": make_item_table(), "user": make_user_table()})
    model = train_retriever(SASRec(**SMALL_OPTIONS), data, precision=precision, max_epochs=2)
    assert model.recommend({"user": 0})["score"].is_finite().all()


def test_task_mismatches_are_named():
    with pytest.raises(SettingsError, match=r"SASRec is a retrieval model.* Pass a RetrievalDataModule"):
        create_trainer().fit(SASRec(), CTRDataModule(make_log().with_columns(click=1)))
    with pytest.raises(SettingsError, match=r"GDCN is a ranking model.* Pass a CTRDataModule"):
        create_trainer().fit(GDCN(), create_data())
    for call in (
        lambda: lit_ctr.report(SASRec(), make_log(), "report.html"),
        lambda: lit_ctr.shrink(SASRec(), create_data()),
        lambda: lit_ctr.compare(["GDCN", "SASRec"], create_data()),
        lambda: lit_ctr.tune("TwoTower", create_data(), "tuned"),
    ):
        with pytest.raises(SettingsError, match=r"a retriever.* needs a ranking model"):
            call()
