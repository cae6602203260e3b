import pickle
from itertools import islice
from unittest import mock

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from lit_ctr import DNN, CTRDataModule
from lit_ctr.data.loader import BatchLoader, EncodedBatch, TrainingLoader
from lit_ctr.errors import DataError, SettingsError
from tests.data.helpers import (
    concatenate_batches,
    get_row_indices,
    make_numbered_frame,
    prepare_numbered_data,
)
from tests.helpers import make_trainer, train_model


@pytest.fixture(scope="module")
def dataset():
    return prepare_numbered_data(make_numbered_frame(101), val_fraction=0).train_dataloader().dataset


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [0, 2])
def test_multi_file_rows_are_loaded_once_per_epoch_and_predicted_in_order(num_workers):
    frame = make_numbered_frame(10)
    for index, file_rows in enumerate(frame.iter_slices(4)):
        file_rows.write_csv(f"part{index}.csv")
    data = prepare_numbered_data("part*.csv", predict="part*.csv", batch_size=3, num_workers=num_workers)
    loader = data.train_dataloader()
    first_epoch, second_epoch = get_row_indices(loader), get_row_indices(loader)
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(10))
    assert first_epoch != second_epoch

    model = train_model(DNN(hidden_units=(4,)), data)
    expected = [model.predict(row).item() for row in frame.iter_slices(1)]
    assert torch.cat(make_trainer().predict(model, data)).tolist() == pytest.approx(expected, abs=1e-6)


def test_num_workers_does_not_change_batches(dataset):
    assert get_row_indices(TrainingLoader(dataset, 8, num_workers=2)) == get_row_indices(
        TrainingLoader(dataset, 8)
    )


@pytest.mark.parametrize(("world_size", "batch_size"), [(2, 1), (2, 10), (3, 11), (8, 4)])
def test_ranks_partition_the_global_batch(dataset, world_size, batch_size):
    local_loaders = [
        TrainingLoader(dataset, batch_size, rank=i, world_size=world_size) for i in range(world_size)
    ]
    global_loader = TrainingLoader(dataset, batch_size * world_size)
    for global_batch, *local_batches in zip(global_loader, *local_loaders, strict=True):
        assert get_row_indices(local_batches) == get_row_indices([global_batch])
        scaled_means = [
            batch["loss_scale"] * batch["label"] @ batch["weight"] / batch["weight"].sum()
            for batch in local_batches
        ]
        torch.testing.assert_close(
            sum(scaled_means) / world_size,
            global_batch["label"] @ global_batch["weight"] / global_batch["weight"].sum(),
        )


def test_evaluation_loads_each_row_once_with_equal_step_counts(dataset):
    local_loaders = [BatchLoader(dataset, 25, rank=rank, world_size=4) for rank in range(4)]
    assert get_row_indices(batch for step in zip(*local_loaders, strict=True) for batch in step) == list(
        range(101)
    )


class CustomPredictStepModel(DNN):
    def predict_step(self, batch, batch_idx=0):
        return super().predict_step(batch), batch["scenario"]


@pytest.mark.parametrize(
    ("model_class", "row_count", "expected_local_count"),
    [(DNN, 9, 3), (DNN, 2, 2), (CustomPredictStepModel, 9, 9)],
)
def test_prediction_rows_are_partitioned_only_if_results_are_gathered(
    dataset, model_class, row_count, expected_local_count
):
    data, model = CTRDataModule(predict=make_numbered_frame(row_count)), model_class()
    model.build(dataset.encoder)
    data.trainer = mock.Mock(global_rank=1, world_size=3, lightning_module=model)
    data.trainer.state.status, data.trainer.state.fn = "running", "predict"
    assert len(concatenate_batches(list(data.predict_dataloader()), "ids")) == expected_local_count


def test_world_size_above_row_count_raises(dataset):
    with pytest.raises(DataError, match="Cannot partition 101 rows across 128"):
        BatchLoader(dataset, 1, world_size=128)


@pytest.mark.parametrize("step_count", [0, 1, 4, 5])
def test_loader_resumes_from_its_state_dict(dataset, step_count):
    uninterrupted = TrainingLoader(dataset, 21)
    expected = get_row_indices([*uninterrupted, *uninterrupted])

    interrupted, resumed = TrainingLoader(dataset, 21, num_workers=2), TrainingLoader(dataset, 21)
    batches = list(islice(interrupted, step_count))
    resumed.load_state_dict(interrupted.state_dict())
    assert get_row_indices([*batches, *resumed, *resumed])[:202] == expected


def test_changed_batch_size_raises_only_mid_epoch(dataset):
    loader, resumed = TrainingLoader(dataset, 21), TrainingLoader(dataset, 10)
    batches = iter(loader)
    next(batches)
    with pytest.raises(SettingsError, match="mid-epoch"):
        resumed.load_state_dict(loader.state_dict())
    list(batches)
    resumed.load_state_dict(loader.state_dict())
    assert sorted(get_row_indices(resumed)) == list(range(101))


def test_loader_does_not_advance_the_global_rng(dataset):
    initial_state = torch.get_rng_state()
    list(TrainingLoader(dataset, 8))
    assert torch.equal(torch.get_rng_state(), initial_state)


def test_pickled_data_module_excludes_memory_mapped_rows():
    make_numbered_frame(4000).write_csv("train.csv")
    data = prepare_numbered_data("train.csv", click_stats=False)
    pickled = pickle.dumps(data)
    assert len(pickled) < data.train_dataloader().dataset.records.files[0].array.nbytes / 2
    assert torch.equal(
        concatenate_batches(pickle.loads(pickled).train_dataloader(), "ids"),
        concatenate_batches(data.train_dataloader(), "ids"),
    )


def test_torch_data_loader_returns_equal_rows_with_or_without_a_batch_sampler(dataset):
    expected = concatenate_batches(list(BatchLoader(dataset, 7)), "dense")
    collated_batches = list(DataLoader(dataset, batch_size=7))
    assert torch.equal(concatenate_batches(collated_batches, "dense"), expected)
    sampler = BatchSampler(RandomSampler(dataset), 7, drop_last=False)
    sampled_batches = list(DataLoader(dataset, sampler=sampler, batch_size=None))
    assert torch.equal(
        concatenate_batches(sampled_batches, "dense"), expected[get_row_indices(sampled_batches)]
    )
    assert (
        collated_batches[0].encoding
        == sampled_batches[0].to("cpu").encoding
        == dataset.encoder.preprocessor.digest
    )


def test_overfit_batches_repeats_the_same_batches_each_epoch(dataset):
    loader = TrainingLoader(dataset, 8, trainer=make_trainer(overfit_batches=2))
    assert get_row_indices(islice(loader, 2)) == get_row_indices(islice(loader, 2))


@pytest.mark.slow
@pytest.mark.parametrize(("device", "expected_pinned"), [("cuda", True), ("cpu", False)])
def test_batches_are_pinned_only_for_cuda(device, expected_pinned):
    data = prepare_numbered_data(make_numbered_frame(200))
    data.trainer = mock.Mock(global_rank=0, world_size=1, lightning_module=torch.nn.Identity())
    data.trainer.state.status, data.trainer.strategy.root_device = "running", torch.device(device)
    with mock.patch.object(EncodedBatch, "pin_memory", side_effect=lambda batch: batch) as pin:
        list(data.val_dataloader())
    assert pin.called == expected_pinned


@pytest.mark.parametrize(("max_bytes", "is_resident"), [(1 << 20, True), (100, False)])
def test_second_epoch_gathers_resident_inputs_if_they_fit(dataset, monkeypatch, max_bytes, is_resident):
    monkeypatch.setattr("lit_ctr.data.loader.MAX_RESIDENT_HOST_BYTES", max_bytes)
    monkeypatch.setattr("lit_ctr.data.loader.RESIDENT_CHUNK_ROWS", 7)
    loader, fresh_loader = TrainingLoader(dataset, 8), TrainingLoader(dataset, 8)
    list(loader), list(loader)
    fresh_loader.epoch = 2
    expected = list(fresh_loader)
    with mock.patch.object(type(dataset.records), "take", wraps=dataset.records.take) as take:
        batches = list(loader)
    assert take.called != is_resident
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)
    assert {batch.encoding for batch in batches} == {expected[0].encoding}
