"""Multi-task, conditional, continuous and fractional labels, and position bias, on known ground truth."""

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

from lit_ctr import DNN, GDCN, LR, CTRDataModule, CTRModel, from_pretrained
from lit_ctr.columns import EncoderSettings
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.metrics.functional import Predictions
from lit_ctr.training import registry
from lit_ctr.training.metrics import summarize_labels
from tests.helpers import make_trainer, train_model

ITEM_COUNT = 40
CLICK_EFFECTS, PURCHASE_EFFECTS = np.random.default_rng(0).normal(size=(2, ITEM_COUNT))
POSITION_CURVE = 1 / np.arange(1, 6) ** 0.8
LABEL_OPTIONS = {"label": ["click", "buy", "revenue"], "amounts": ["revenue"], "given": {"buy": "click"}}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def make_purchase_rows(row_count, seed):
    """Return rows in which `buy` is conditional on `click`, and long-tailed `revenue` on `buy`."""
    rng = np.random.default_rng(seed)
    item = rng.integers(ITEM_COUNT, size=row_count)
    click = rng.random(row_count) < sigmoid(CLICK_EFFECTS[item] - 0.5)
    buy = click & (rng.random(row_count) < sigmoid(PURCHASE_EFFECTS[item] - 1))
    return pl.DataFrame(
        {
            "item": [f"i{index}" for index in item],
            "page": rng.choice(["home", "search"], row_count),
            "click": click.astype(int),
            "buy": buy.astype(int),
            "revenue": buy * rng.lognormal(8 + 0.3 * PURCHASE_EFFECTS[item], 0.8),
        }
    )


def make_ranked_rows(page_count, seed, position_count=5):
    """Return `page_count * position_count` impressions, and the true relevance of each.

    The logging policy ranks items by `0.5 * CLICK_EFFECTS + PURCHASE_EFFECTS` plus Gaussian noise, whereas
    relevance depends only on `CLICK_EFFECTS`.
    """
    rng = np.random.default_rng(seed)
    item = rng.integers(ITEM_COUNT, size=(page_count, position_count))
    order = (-(0.5 * CLICK_EFFECTS + PURCHASE_EFFECTS)[item] + rng.normal(size=item.shape)).argsort(1)
    item, slot = np.take_along_axis(item, order, 1).ravel(), np.tile(np.arange(position_count), page_count)
    relevance = sigmoid(0.6 * CLICK_EFFECTS[item] - 0.5)
    click = rng.random(len(item)) < relevance / (1 + slot) ** 0.8
    return pl.DataFrame(
        {"item": [f"i{index}" for index in item], "slot": slot + 1, "click": click * 1}
    ), relevance


def make_small_model(**options):
    torch.manual_seed(0)
    return GDCN(embedding_dim=4, hidden_units=[16], cross_layers=1, lr=0.01, **options)


@pytest.fixture(scope="module")
def model():
    data = CTRDataModule(
        make_purchase_rows(30_000, 1), make_purchase_rows(30_000, 2), scenario="page", **LABEL_OPTIONS
    )
    return train_model(make_small_model(), data, max_epochs=4)


@pytest.mark.slow
def test_each_label_is_calibrated_in_its_original_unit(model):
    rows = make_purchase_rows(60_000, 3)
    predicted = model.predict(rows)
    assert predicted.mean(0) == pytest.approx(
        rows.select(LABEL_OPTIONS["label"]).to_numpy().mean(0), rel=0.05
    )
    assert (predicted[:, 1] < predicted[:, 0]).all()


@pytest.mark.slow
def test_conditional_label_predicts_probability_over_all_impressions(model):
    items = {"item": [f"i{index}" for index in range(ITEM_COUNT)], "page": ["home"] * ITEM_COUNT}
    expected = sigmoid(CLICK_EFFECTS - 0.5) * sigmoid(PURCHASE_EFFECTS - 1)
    assert np.abs(model.predict(items)[:, 1] - expected).mean() < 0.015


@pytest.mark.slow
def test_metrics_are_named_by_label_and_scenario(model):
    rows = make_purchase_rows(3000, 3)
    metrics = make_trainer().test(model, CTRDataModule(test=rows), verbose=False)[0]
    assert metrics["test_auc"] == metrics["test_auc/click"]
    assert metrics["test_auc/home"] == metrics["test_auc/click/home"] != metrics["test_auc/buy/home"]
    predicted = model.predict(rows)
    assert metrics["test_auc/buy"] == pytest.approx(roc_auc_score(rows["buy"], predicted[:, 1]), abs=1e-4)
    error = np.sqrt(np.mean((predicted[:, 2] - rows["revenue"].to_numpy()) ** 2))
    assert metrics["test_rmse/revenue"] == pytest.approx(error, rel=1e-4)


def test_label_name_takes_precedence_over_scenario_name():
    logits, label = np.float32([[0, 0], [1, 1]] * 2), np.float32([[0, 1], [1, 0]] * 2)
    predictions = Predictions(logits, label, scenario=np.array([1, 1, 2, 2]))
    summary = summarize_labels(predictions, EncoderSettings(label=["a", "b"]), ["b", "c"])
    assert [summary[name] for name in ("auc/b", "auc/a/b", "auc/c")] == [0, 1, 1]


@pytest.mark.slow
def test_directories_checkpoints_and_warm_start_preserve_all_labels(model):
    rows = make_purchase_rows(2000, 4)
    model.save_pretrained("model")
    np.testing.assert_array_equal((reloaded := from_pretrained("model")).predict(rows), model.predict(rows))
    for corrupted_label in pl.col("buy") * 0, pl.col("buy").shuffle(0), pl.col("revenue") * 0:
        with pytest.raises(DataError, match=f"of '{corrupted_label.meta.output_name()}'"):
            train_model(reloaded, CTRDataModule(make_purchase_rows(5000, 5).with_columns(corrupted_label)))
    train_model(reloaded, CTRDataModule(rows.with_columns(pl.col("item").replace("i1", "new"))))
    assert reloaded.predict(rows).mean(0) == pytest.approx(model.predict(rows).mean(0), rel=0.15)
    reloaded.trainer.save_checkpoint("model.ckpt")
    np.testing.assert_array_equal(
        CTRModel.load_from_checkpoint("model.ckpt").predict(rows), reloaded.predict(rows)
    )


@pytest.mark.slow
def test_missing_label_is_not_treated_as_zero():
    rows = make_purchase_rows(12_000, 1).drop("revenue")
    partially_labeled = rows.with_columns(buy=pl.when(pl.int_range(pl.len()) % 3 == 0).then("buy"))
    model = train_model(
        make_small_model(calibrate=False),
        CTRDataModule(partially_labeled, label=["click", "buy"]),
        max_epochs=6,
    )
    assert model.predict(rows)[:, 1].mean() == pytest.approx(rows["buy"].mean(), rel=0.15)


@pytest.mark.slow
def test_downsampling_leaves_every_label_calibrated():
    rows = make_purchase_rows(30_000, 1)
    data = CTRDataModule(rows, val_fraction=0, negative_rate=0.3, **LABEL_OPTIONS)
    predicted = train_model(make_small_model(), data, max_epochs=6).predict(rows)
    assert predicted.mean(0) == pytest.approx(rows.select(LABEL_OPTIONS["label"]).to_numpy().mean(0), rel=0.1)


@pytest.mark.slow
def test_continuous_label_can_be_the_only_label():
    rows = make_purchase_rows(30_000, 1).drop("click", "buy")
    model = train_model(
        make_small_model(), CTRDataModule(rows, label="revenue", amounts="revenue"), max_epochs=3
    )
    assert model.predict(rows).mean() == pytest.approx(rows["revenue"].mean(), rel=0.1)
    assert model.record["metrics"]["val_auc"] > 0.65


@pytest.mark.slow
def test_fractional_labels_are_probabilities():
    rows = pl.DataFrame({"item": ["a", "b"] * 1000, "click": [0.1, 0.6] * 1000})
    model = train_model(make_small_model(), CTRDataModule(rows, rows, batch_size=64), max_epochs=2)
    assert model.predict(rows[:2]) == pytest.approx([0.1, 0.6], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.list_models())
def test_every_architecture_trains_multi_task_with_positions(name):
    rows = make_purchase_rows(300, 1).with_columns(slot=pl.int_range(300) % 3)
    model = registry.get_model_class(name, CTRModel)()
    train_model(model, CTRDataModule(rows, scenario="page", position="slot", val_fraction=0, **LABEL_OPTIONS))
    assert model.position_curve()["buy"].n_unique() == 3
    assert np.isfinite(predicted := model.predict(rows.select("item", "page"))).all()
    assert predicted.shape == (300, 3)


@pytest.mark.slow
@pytest.mark.parametrize("negative_rate", [1.0, 0.5])
def test_position_bias_is_separated_from_relevance(negative_rate):
    train_rows, (test_rows, relevance) = make_ranked_rows(12_000, 1)[0], make_ranked_rows(2000, 2)
    data = CTRDataModule(train_rows, test=test_rows, position="slot", negative_rate=negative_rate)
    model = train_model(make_small_model(), data, max_epochs=None)
    assert model.position_curve()["click"].to_list() == pytest.approx(POSITION_CURVE, rel=0.1)
    assert np.abs(model.predict(test_rows.select("item")) - relevance).mean() < 0.03
    metrics = make_trainer().test(model, data, verbose=False)[0]
    assert metrics["test_predicted_over_observed"] == pytest.approx(1, abs=0.05)


def test_position_bias_is_initialized_before_training():
    model = train_model(
        make_small_model(), CTRDataModule(make_ranked_rows(12_000, 1)[0], position="slot"), max_steps=1
    )
    assert model.position_curve()["click"].to_list() == pytest.approx(POSITION_CURVE, rel=0.1)


@pytest.mark.slow
def test_position_bias_ranks_better_than_ignoring_position_or_using_it_as_feature():
    train_rows, (test_rows, relevance) = make_ranked_rows(6000, 1)[0], make_ranked_rows(2000, 2)

    def compute_relevance_correlation(**data_options):
        model = train_model(make_small_model(), CTRDataModule(train_rows, **data_options), max_epochs=None)
        return np.corrcoef(model.predict(test_rows), relevance)[0, 1]

    assert compute_relevance_correlation(position="slot") > 0.05 + max(
        compute_relevance_correlation(ignore="slot"), compute_relevance_correlation(categorical="slot")
    )


@pytest.mark.slow
def test_rows_without_position_are_evaluated_at_average_position():
    model = train_model(
        make_small_model(), CTRDataModule(make_ranked_rows(3000, 1)[0], position="slot"), max_epochs=3
    )
    data = CTRDataModule(test=make_ranked_rows(2000, 2)[0].drop("slot"))
    metrics = make_trainer().test(model, data, verbose=False)[0]
    assert metrics["test_predicted_over_observed"] == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_embeddings_table_matches_network_input(model):
    table = model.embeddings("item")
    assert sorted(table["item"]) == sorted(f"i{index}" for index in range(ITEM_COUNT))
    model = train_model(
        DNN(embedding_dim=3),
        CTRDataModule(make_purchase_rows(2000, 1).select("item", "click"), click_stats=False),
    )
    table = model.embeddings("item")
    batch = model.to_tensors(next(model.encoder.transform(table.select("item"))))
    np.testing.assert_array_equal(model.embed(batch).flat.detach(), table["embedding"].to_numpy())
    with pytest.raises(SettingsError, match="column 'item', and no embedding vectors"):
        train_model(LR(), CTRDataModule(make_purchase_rows(300, 1).select("item", "click"))).embeddings(
            "item"
        )
