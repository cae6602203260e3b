"""Automatic sizes: derived from the dataset once, persisted, and linear in the column count."""

import pytest
import torch

from lit_ctr import GDCN, PLE, STAR, CTRDataModule, from_pretrained
from lit_ctr.data import synthetic_clicks
from lit_ctr.nn import FieldEmbedding, default_sizes
from lit_ctr.schema import Field, Schema
from tests.helpers import make_click_frame, make_trainer, train_model
from tests.nn import reference


def make_schema(column_count, id_count=20, scenario_count=0):
    fields = tuple(Field(f"c{i}", f"c{i}", id_count, (i,), (i,)) for i in range(column_count))
    return Schema(fields, scenarios=tuple(map(str, range(scenario_count))))


def count_weight_elements(model_class, schema):
    defaults = default_sizes.compute_automatic_options(schema, 100_000)
    model = model_class(**{name: defaults[name] for name in model_class.automatic})
    embedding = FieldEmbedding(schema, [defaults["embedding_dim"]] * len(schema.fields))
    modules = torch.nn.Sequential(embedding, model.build_network(embedding.shape))
    return reference.count_parameters(modules) + sum(
        input_dim * output_dim for input_dim, output_dim in embedding.dense.matrix_shapes
    )


def test_default_gdcn_size_is_linear_in_column_count():
    assert count_weight_elements(GDCN, make_schema(1000)) < 5.5 * count_weight_elements(
        GDCN, make_schema(200)
    )


@pytest.mark.parametrize("model_class", [STAR, PLE])
def test_many_scenarios_use_factored_weights(model_class):
    assert count_weight_elements(model_class, make_schema(20, scenario_count=1000)) < 1000 * 1200


def test_embedding_dim_decreases_with_field_count_and_increases_with_row_and_id_count():
    def compute_dims(column_count, row_count, **options):
        return default_sizes.compute_automatic_options(make_schema(column_count, **options), row_count)[
            "embedding_dim"
        ]

    assert [compute_dims(column_count, 500_000) for column_count in (6, 12, 39)] == [16, 8, 4]
    assert compute_dims(6, 100_000) == 8
    assert compute_dims(39, 40_000_000) == 16
    mixed_schema = Schema((*make_schema(39).fields, Field("user", "user", 100_000, (39,))))
    assert default_sizes.compute_automatic_options(mixed_schema, 100_000)["embedding_dim"] == {
        f"c{i}": 4 for i in range(39)
    } | {"user": 16}
    assert (
        default_sizes.compute_automatic_options(mixed_schema, 100_000, equal_widths=True)["embedding_dim"]
        == 4
    )


def test_explicit_options_are_kept_and_embedding_dim_disables_automatic_sizes():
    encoder = CTRDataModule(make_click_frame(), label="click").prepare()
    partly_automatic, fixed_dim = GDCN(hidden_units=[7], lr=0.1), GDCN(embedding_dim=16)
    for model in (partly_automatic, fixed_dim):
        model.build(encoder)
    assert (partly_automatic.network.mlp.output_dim, partly_automatic.hparams["lr"]) == (7, 0.1)
    assert partly_automatic.network.cross.rank < partly_automatic.network.cross.dim
    assert fixed_dim.network.cross.rank == fixed_dim.network.cross.dim == 16 * len(encoder.schema.fields)
    assert fixed_dim.network.mlp.output_dim == 64


class GDCNWithoutOptions(GDCN):
    def __init__(self):
        super().__init__()


@pytest.mark.slow
@pytest.mark.parametrize("model_class", [GDCN, GDCNWithoutOptions])
def test_saved_sizes_are_unaffected_by_changed_defaults(model_class, monkeypatch):
    data = CTRDataModule(make_click_frame(), label="click")
    model = train_model(model_class(), data, max_epochs=1)
    model.save_pretrained("saved")
    model.trainer.save_checkpoint("saved.ckpt")
    changed_defaults = default_sizes.compute_automatic_options(model.encoder.schema, 0) | {
        "embedding_dim": 3,
        "cross_rank": 2,
        "lr": 1.0,
    }
    monkeypatch.setattr(default_sizes, "compute_automatic_options", lambda *_: changed_defaults)

    resumed = model_class()
    make_trainer(max_epochs=2).fit(resumed, data, ckpt_path="saved.ckpt")
    warm_started = train_model(
        from_pretrained("saved"), CTRDataModule(make_click_frame(seed=1)), max_epochs=1
    )
    assert resumed.hyperparameters == warm_started.hyperparameters == model.hyperparameters


def test_replace_encoder_with_none_resets_automatic_sizes():
    model = GDCN(lr=0.1)
    model.build(CTRDataModule(make_click_frame(), label="click").prepare())
    model.replace_encoder(None)
    assert model.hyperparameters == GDCN(lr=0.1).hyperparameters


@pytest.mark.slow
@pytest.mark.parametrize(("min_gain", "stops_early"), [(0.0, False), (0.5, True)])
def test_improvement_below_min_gain_triggers_early_stopping(min_gain, stops_early):
    model = GDCN(min_gain=min_gain, patience=1, lr=1e-3)
    torch.manual_seed(0)
    train_model(
        model,
        CTRDataModule(make_click_frame(2000), val=make_click_frame(2000, seed=1), label="click"),
        max_epochs=3,
    )
    assert model.trainer.current_epoch == (2 if stops_early else 3)


@pytest.mark.slow
def test_time_column_doubles_embedding_weight_decay():
    frame = synthetic_clicks(24_000, days=range(3)).frame.drop("request_id")
    models = [
        train_model(
            GDCN(),
            CTRDataModule(frame, val=frame.tail(500), label="click", time=time),
            max_steps=1,
            max_epochs=1,
            limit_val_batches=0,
        )
        for time in ("time", False)
    ]
    decay_with_time, decay_without_time = (
        model.trainer.optimizers[0].param_groups[1]["weight_decay"] for model in models
    )
    assert decay_with_time == pytest.approx(2 * decay_without_time)
