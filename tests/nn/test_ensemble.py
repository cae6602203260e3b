"""`ensemble_size`: members that share a lookup and train as separate models would."""

import numpy as np
import polars as pl
import pytest
import torch
from torch import nn

import lit_ctr
from lit_ctr import GDCN, CTRDataModule, CTRModel, from_pretrained, list_models
from lit_ctr.analysis.embedding_pca import copy_first_member
from lit_ctr.analysis.shrink import shrink
from lit_ctr.data.synthetic import synthetic_clicks
from lit_ctr.errors import SettingsError
from lit_ctr.nn import default_sizes
from lit_ctr.training.registry import get_model_class
from tests.helpers import make_click_frame, make_trainer, train_model

pytestmark = pytest.mark.filterwarnings("ignore::lit_ctr.scoring.drift.UnknownValuesWarning")

TRAIN, VALIDATION = make_click_frame(600), make_click_frame(200, seed=1)
DEFAULT_ENSEMBLE_SIZE = default_sizes.SMALL_DATASET_ENSEMBLE_SIZE  # Read before conftest.py overrides it.


class LastItemNetwork(nn.Module):
    def __init__(self, shape):
        super().__init__()
        [(self.name, sequence)] = shape.sequences.items()
        self.head = nn.Linear(shape.total_width + sequence.dim, 1)

    def forward(self, embedded):
        sequence = embedded.sequences[self.name]
        return self.head(torch.cat([embedded.flat, sequence.embeddings[:, -1] * sequence.target], 1))[:, 0]


class LastItemModel(CTRModel):
    def build_network(self, shape):
        return LastItemNetwork(shape)


def make_data_module(train=TRAIN):
    return CTRDataModule(train=train, val=VALIDATION, label="click", scenario="scenario", batch_size=128)


def build_model(model_class, encoder, **options):
    model = model_class(**options)
    model.build(encoder)
    return model.eval()


def encode_batch(model, rows):
    return model.to_tensors(next(model.encoder.transform(rows, labeled=True)))


@pytest.fixture(scope="module")
def encoder():
    return make_data_module().prepare()


@pytest.fixture(scope="module")
def trained_ensemble():
    return train_model(GDCN(ensemble_size=3), make_data_module(), max_epochs=2)


@pytest.mark.parametrize("name", list_models())
def test_member_has_the_logits_and_gradients_of_a_separate_model(name, encoder):
    dims = {field.name: 8 if index % 3 else 4 for index, field in enumerate(encoder.schema.fields)}
    ensemble, single = (
        build_model(get_model_class(name), encoder, embedding_dim=dims, ensemble_size=size) for size in (3, 1)
    )
    for parameter in ensemble.embedding.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    copy_first_member(ensemble, single)
    batch = encode_batch(ensemble, TRAIN.head(32))

    member_logits = ensemble.compute_member_logits(batch, [])
    torch.testing.assert_close(member_logits[0], single(batch))
    torch.testing.assert_close(ensemble(batch), torch.stack(member_logits).mean(0))
    assert name == "LR" or not torch.allclose(member_logits[0], member_logits[1])

    loss = ensemble.compute_batch_loss(batch)
    member_losses = [ensemble.loss(logits, batch["label"], None) for logits in member_logits]
    torch.testing.assert_close(loss, torch.stack(member_losses).mean())
    (loss + single.compute_batch_loss(batch)).backward()
    for actual, expected in zip(
        ensemble.network.members[0].parameters(), single.network.parameters(), strict=True
    ):
        torch.testing.assert_close(actual.grad, expected.grad)


def test_members_of_a_custom_multi_task_model_read_separate_sequence_embeddings():
    frame = synthetic_clicks(300, feed=True).frame.select("user_id", "item_id", "click", "like")
    frame = frame.with_columns(history=pl.concat_list(pl.col("item_id").reverse(), "item_id"))
    encoder = CTRDataModule(train=frame, label=["click", "like"], shared={"history": "item_id"}).prepare()
    model = build_model(LastItemModel, encoder, embedding_dim=4, ensemble_size=2)
    embedded = model.embed(batch := encode_batch(model, frame))

    first, second = (inputs.sequences["history"] for inputs in model.network.split_inputs(embedded))

    sequence = embedded.sequences["history"]
    assert torch.equal(torch.cat([first.embeddings, second.embeddings], 2), sequence.embeddings)
    assert torch.equal(torch.cat([first.target, second.target], 1), sequence.target)
    assert model(batch).shape == (300, 2)


def test_default_size_depends_on_the_row_count(encoder, monkeypatch):
    monkeypatch.setattr(default_sizes, "SMALL_DATASET_ENSEMBLE_SIZE", DEFAULT_ENSEMBLE_SIZE)
    assert len(build_model(GDCN, encoder).network.members) == 4
    assert build_model(GDCN, encoder, ensemble_size=1).embedding.ensemble_size == 1
    assert build_model(GDCN, encoder, embedding_dim=4).embedding.ensemble_size == 1
    assert default_sizes.compute_automatic_options(encoder.schema, 50_000)["ensemble_size"] == 4
    assert default_sizes.compute_automatic_options(encoder.schema, 70_000)["ensemble_size"] == 1


@pytest.mark.parametrize("size", [0, 2.5, "4"])
def test_invalid_size_raises(size):
    with pytest.raises(SettingsError, match="`ensemble_size` must be an integer of at least 1"):
        GDCN(ensemble_size=size)


@pytest.mark.slow
def test_saved_ensemble_has_the_same_scores_and_can_be_fine_tuned(trained_ensemble):
    expected = trained_ensemble.predict(VALIDATION)
    trained_ensemble.save_pretrained("model")
    trained_ensemble.trainer.save_checkpoint("model.ckpt")
    np.testing.assert_array_equal(GDCN.load_from_checkpoint("model.ckpt").predict(VALIDATION), expected)
    model = from_pretrained("model")
    np.testing.assert_array_equal(model.predict(VALIDATION), expected)
    with pytest.raises(SettingsError, match="ensemble_size is 2, but the saved model has 3"):
        from_pretrained("model", ensemble_size=2)

    new_rows = synthetic_clicks(600, seed=2, users=400).frame
    model.build(model.encoder.extend(new_rows))
    assert model.encoder.schema != trained_ensemble.encoder.schema
    np.testing.assert_allclose(model.predict(VALIDATION), expected, atol=1e-6)
    make_trainer().fit(model := from_pretrained("model"), make_data_module(new_rows))
    assert len(model.network.members) == 3


@pytest.mark.slow
def test_analysis_reports_the_dimensions_of_one_member(trained_ensemble):
    dim = trained_ensemble.hparams["embedding_dim"]
    assert trained_ensemble.embeddings("user_id")["embedding"].to_numpy().shape[1] == dim
    assert trained_ensemble.explain(VALIDATION, max_rows=20).bit_gates["bit"].max() == dim - 1

    options = {"max_epochs": 1, "accelerator": "cpu"}
    model, table = shrink(trained_ensemble, make_data_module(), trainer_options=options)
    assert model.hparams["ensemble_size"] == 1
    assert table["parameters"][1] < table["parameters"][0] / 2.9


@pytest.mark.slow
@pytest.mark.requires_onnxruntime
def test_export_averages_the_members(trained_ensemble):
    scorer = lit_ctr.Scorer(lit_ctr.export(trained_ensemble, "export"))
    np.testing.assert_allclose(scorer.predict(VALIDATION), trained_ensemble.predict(VALIDATION), atol=1e-5)


@pytest.mark.slow
def test_reading_a_layer_of_the_ensemble_names_its_members(trained_ensemble):
    with pytest.raises(AttributeError, match=r"`model.network.members\[0\].cross`, or pass ensemble_size=1"):
        _ = trained_ensemble.network.cross
