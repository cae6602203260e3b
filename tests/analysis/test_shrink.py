import copy
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

from lit_ctr import DNN, GDCN, LR, AutoInt, CTRDataModule, DeepFM, SATrans, from_pretrained, list_models
from lit_ctr.analysis.embedding_pca import compute_field_moments, select_embedding_dim
from lit_ctr.analysis.shrink import reduce_embedding_dims, shrink
from lit_ctr.errors import SettingsError
from lit_ctr.nn.embedding import FieldEmbedding
from lit_ctr.schema import Field, Schema
from lit_ctr.training.registry import get_model_class
from tests.helpers import make_click_frame, train_model

TRAINER_OPTIONS = {"max_epochs": 1, "accelerator": "cpu", "precision": "32-true"}
CRITEO_SIZES = """49 101 126 45 223 118 84 76 95 9 30 40 75 1458 555 193949 138801 306 19 11970 634 4
    42646 5178 192773 3175 27 11422 181075 11 4654 2032 5 189657 18 16 59697 86 45571"""
CRITEO_PARAMETERS = {
    "16 " * 39: 19_727_713,
    "8 " * 39: 9_279_793,
    "5 13 7 4 13 9 8 5 9 4 3 4 4 12 12 4 8 10 6 14 11 2 15 14 2 13 4 13 5 5 12 11 3 5 5 7 11 5 10": 6_996_429,
    "2 8 3 2 7 4 3 2 3 2 2 2 2 8 8 3 5 6 4 10 6 2 10 10 2 9 3 9 4 4 8 7 2 2 4 4 8 3 6": 4_538_627,
}


def make_datamodule(row_count=600, **options):
    return CTRDataModule(
        train=make_click_frame(row_count), label="click", scenario="scenario", batch_size=128, **options
    )


def build_model(model, data):
    model.build(data.prepare())
    return model.eval()


def compute_logits(model, batches):
    with model.evaluation_mode():
        return torch.cat([model(batch) for batch in batches])


@pytest.mark.slow
@pytest.mark.parametrize(("dims", "expected"), CRITEO_PARAMETERS.items(), ids=["16", "8", "0.95", "0.80"])
def test_parameter_counts_match_the_paper_on_criteo(dims, expected):
    dims, sizes = ([int(number) for number in text.split()] for text in (dims, CRITEO_SIZES))
    fields = tuple(Field(f"f{index}", f"f{index}", size, (index,)) for index, size in enumerate(sizes))
    embedding = FieldEmbedding(Schema(fields), dims)
    network = GDCN(structure="cross", cross_layers=3).build_network(embedding.shape)
    padding = sum(set(dims))  # One padding row per distinct dimension.
    assert (
        sum(parameter.numel() for parameter in [*embedding.parameters(), *network.parameters()]) - padding
        == expected
    )


def test_rare_ids_increase_the_dim_only_without_frequency_weighting():
    torch.manual_seed(0)
    embedding = FieldEmbedding(Schema((Field("id", "id", 1000, (0,)),)), [8], init=0.1)
    # The sampled ids span one dimension.
    embedding.get_embedding_weight(0)[:10] = torch.randn(10, 1) * torch.ones(8) / 4
    ids, dense = torch.arange(10).repeat(5)[:, None], torch.empty(50, 0)
    weighted, uniform = (
        compute_field_moments(embedding, ids, dense, by_frequency)[0] for by_frequency in (True, False)
    )
    assert (select_embedding_dim(weighted, 0.95), select_embedding_dim(uniform, 0.95)) == (1, 8)


@pytest.mark.parametrize("by_frequency", [True, False])
def test_dense_features_add_variance_and_shared_tables_get_one_dim(by_frequency):
    torch.manual_seed(0)
    fields = (
        Field("item", "item", 4, id_columns=(0,), dense_columns=(0,)),
        Field("history", "item", 4, id_columns=(1, 2)),
        Field("pair", dense_columns=(1, 2)),
    )
    embedding = FieldEmbedding(Schema(fields), [8, 8, 8])
    embedding.get_embedding_weight(0)[2:] = torch.eye(8)[:2]
    embedding.get_dense_weight(0)[:] = torch.eye(8)[2]
    embedding.get_dense_weight(2)[:] = torch.eye(8)[:2]
    ids = torch.cat([torch.randint(4, (200, 2)), torch.full((200, 1), -1)], dim=1)
    field_moments = compute_field_moments(embedding, ids, torch.randn(200, 3), by_frequency)
    assert [select_embedding_dim(moments, 0.99) for moments in field_moments] == [3, 3, 2]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in list_models() if name != "LR"])
def test_every_model_compresses_and_ratio_one_preserves_logits(name):
    data = make_datamodule()
    model, sample = build_model(get_model_class(name)(), data), list(data.train_dataloader())
    torch.testing.assert_close(
        compute_logits(reduce_embedding_dims(model, sample, 1.0, True, True), sample),
        compute_logits(model, sample),
    )
    for warm_start in (True, False):
        compressed = reduce_embedding_dims(model, sample, 0.6, True, warm_start)
        assert sum(compressed.embedding.widths) < sum(model.embedding.widths) / 2
        assert (compressed.embedding.alignment is not None) == model.equal_widths
        assert compute_logits(compressed, sample).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_model",
    [lambda: GDCN(), lambda: GDCN("stacked"), lambda: GDCN("cross"), DeepFM, SATrans],
    ids=["gdcn_default", "gdcn_stacked", "gdcn_cross", "deepfm", "satrans"],
)
def test_warm_start_is_exact_for_low_rank_embeddings(make_model):
    torch.manual_seed(0)
    data = make_datamodule()
    model, sample = build_model(make_model(), data), list(data.train_dataloader())
    for field_index in range(len(model.embedding.widths)):
        for weights in (
            model.embedding.get_embedding_weight(field_index),
            model.embedding.get_dense_weight(field_index),
        ):
            weights.zero_()[:, [1, 4]] = torch.randn(len(weights), 2) / 2
    compressed = reduce_embedding_dims(model, sample, 1 - 1e-7, True, True)
    assert sorted(compressed.embedding.widths)[-2] == 2
    torch.testing.assert_close(
        compute_logits(compressed, sample), compute_logits(model, sample), atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_shrink_reduces_size_preserves_auc_and_does_not_modify_the_original():
    torch.manual_seed(0)
    rows = make_click_frame(3000, seed=2)
    data = make_datamodule(
        8000, val=make_click_frame(2000, seed=1), test=rows, ignore=["age_band", "slot"], click_stats=False
    )
    model = train_model(
        GDCN(embedding_dim=16, hidden_units=[32], lr=3e-3, embedding_l2=1e-3), data, max_epochs=3
    )
    scores, record, settings = model.predict(rows), copy.deepcopy(model.record), model.hyperparameters

    compressed, table = shrink(model, data, ratio=0.9, trainer_options=TRAINER_OPTIONS)

    before, after = table.to_dicts()
    assert before["val_auc"] == pytest.approx(record["metrics"]["val_auc"], abs=1e-6)
    # Without the planted pair, which one epoch from scratch does not find, AUC is about 0.66.
    assert min(after["test_auc"], before["test_auc"]) > 0.74
    assert after["embedding_and_cross"] < 0.3 * before["embedding_and_cross"]
    assert after["parameters"] == sum(parameter.numel() for parameter in compressed.parameters())
    assert after["weights_bytes"] < before["weights_bytes"]
    assert (model.record, model.hyperparameters) == (record, settings)
    np.testing.assert_array_equal(model.predict(rows), scores)
    compressed.save_pretrained("compressed")
    saved_bytes = sum(path.stat().st_size for path in Path("compressed").rglob("*.*"))
    assert after["folder_bytes"] == pytest.approx(saved_bytes, rel=0.05)
    np.testing.assert_allclose(
        from_pretrained("compressed").predict(rows), compressed.predict(rows), atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("negative_rate", [1.0, 0.2])
def test_full_distillation_matches_the_teacher_regardless_of_labels(negative_rate):
    torch.manual_seed(0)
    model = train_model(
        DNN(hidden_units=[8], dropout=0.0, lr=0.02, calibrate=False), make_datamodule(), max_epochs=5
    )
    rows = make_click_frame(2000, seed=1)
    flipped = CTRDataModule(
        rows.with_columns(click=pl.col("click") == 0), rows, batch_size=64, negative_rate=negative_rate
    )

    def compute_distance(distillation):
        options = {
            "warm_start": False,
            "distillation": distillation,
            "trainer_options": TRAINER_OPTIONS | {"max_epochs": 3},
        }
        return np.abs(shrink(model, flipped, **options).model.predict(rows) - model.predict(rows)).mean()

    assert compute_distance(1.0) < 0.05 < 0.15 < compute_distance(0.0)


@pytest.mark.slow
def test_aligned_model_can_be_compressed_twice_with_new_ids():
    model = shrink(
        train_model(SATrans(layers=1)),
        make_datamodule(),
        0.9,
        warm_start=False,
        trainer_options=TRAINER_OPTIONS,
    ).model
    encoder, new_rows = model.encoder, make_click_frame(seed=3).with_columns(pl.col("device") + "-new")
    recompressed = shrink(
        model, CTRDataModule(train=new_rows), ratio=0.5, trainer_options=TRAINER_OPTIONS
    ).model
    assert sum(recompressed.embedding.widths) < sum(model.embedding.widths)
    assert recompressed.encoder.schema != encoder.schema
    assert model.encoder is encoder


@pytest.mark.slow
@pytest.mark.parametrize("warm_start", [True, False])
@pytest.mark.parametrize("make_model", [SATrans, AutoInt])
def test_head_count_need_not_divide_the_embedding_dim(make_model, warm_start):
    data = make_datamodule()
    model, sample = build_model(make_model(heads=3), data), list(data.train_dataloader())
    for ratio in (0.6, 1.0):
        assert (
            compute_logits(reduce_embedding_dims(model, sample, ratio, False, warm_start), sample)
            .isfinite()
            .all()
        )


@pytest.mark.slow
def test_invalid_arguments_raise():
    with pytest.raises(SettingsError, match="not 95"):
        shrink(GDCN(), make_datamodule(), ratio=95)
    with pytest.raises(SettingsError, match="distillation"):
        shrink(GDCN(), make_datamodule(), distillation=90)
    with pytest.raises(SettingsError, match="no weights yet"):
        shrink(GDCN(), make_datamodule())
    with pytest.raises(SettingsError, match="validation rows"):
        shrink(build_model(GDCN(), make_datamodule()), make_datamodule(val_fraction=0))
    with pytest.raises(SettingsError, match="without embeddings"):
        shrink(build_model(LR(), make_datamodule()), make_datamodule())
