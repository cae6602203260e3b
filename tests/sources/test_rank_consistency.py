"""Tests of the check that all ranks of a distributed run read the same rows."""

from dataclasses import replace
from types import SimpleNamespace

import polars as pl
import pytest

from lit_ctr import CTRDataModule
from lit_ctr.data import rank_consistency
from lit_ctr.errors import DataError
from lit_ctr.log_position import LogPosition

FRAME = pl.DataFrame({"item": [f"i{index}" for index in range(200)], "click": [0, 1] * 100})


@pytest.fixture
def run_setup_on_two_ranks(monkeypatch):
    """Return a function that calls `setup` as rank 0 and then as rank 1, with a mock process group."""
    gathered = []

    def gather_objects(outputs, fingerprints):
        gathered.append(fingerprints)
        outputs[:] = gathered[0], fingerprints

    process_group = SimpleNamespace(
        is_initialized=lambda: True, get_world_size=lambda: 2, all_gather_object=gather_objects
    )
    trainer = SimpleNamespace(world_size=2, lightning_module=None)
    monkeypatch.setattr(rank_consistency, "distributed", process_group)
    monkeypatch.setattr("lit_ctr.data.base_module.uses_fork", lambda trainer: False)
    monkeypatch.setattr(CTRDataModule, "_get_running_trainer", lambda self: trainer)
    monkeypatch.setattr(CTRDataModule, "_get_model_encoder", lambda self: None)
    monkeypatch.setattr(CTRDataModule, "prepare", lambda self, encoder: None)

    def run_setup(stage, *arguments_by_rank):
        for arguments in arguments_by_rank:
            CTRDataModule(**{"train": FRAME, "label": "click"} | arguments).setup(stage)
        return gathered

    return run_setup


@pytest.mark.parametrize("convert", [pl.DataFrame, pl.LazyFrame])
@pytest.mark.parametrize(("stage", "split"), [("fit", "train"), ("fit", "val"), ("predict", "predict")])
def test_different_row_order_raises(run_setup_on_two_ranks, convert, stage, split):
    with pytest.raises(DataError, match=f"`{split}` .* on rank 1 than on rank 0.*Sort"):
        run_setup_on_two_ranks(stage, {split: convert(FRAME)}, {split: convert(FRAME.reverse())})


def test_different_feature_table_raises(run_setup_on_two_ranks):
    table = FRAME.rename({"click": "size"}).lazy()
    with pytest.raises(DataError, match=r"`tables\['item'\]`"):
        run_setup_on_two_ranks("fit", {"tables": {"item": table}}, {"tables": {"item": table.head(5)}})


def test_sorted_query_is_accepted(run_setup_on_two_ranks):
    queries = [frame.lazy().unique().sort("item") for frame in (FRAME, FRAME.reverse())]
    first, second = run_setup_on_two_ranks("fit", *({"train": query} for query in queries))
    assert first["train"] == second["train"] is not None


def test_ranks_that_loaded_different_log_positions_use_the_encoder_of_rank_zero(monkeypatch):
    encoder = CTRDataModule(FRAME, label="click", categorical=["item"]).prepare()
    encoders = [replace(encoder, log_position=LogPosition("store", offset, "")) for offset in (3, 5)]

    def gather_positions(outputs, _):
        outputs[:] = [each.log_position for each in encoders]

    def broadcast_files(objects, source_rank):
        objects[:] = [encoders[source_rank].to_files()]

    process_group = SimpleNamespace(
        is_initialized=lambda: True,
        get_world_size=lambda: 2,
        get_rank=lambda: 1,
        all_gather_object=gather_positions,
        broadcast_object_list=broadcast_files,
    )
    monkeypatch.setattr(rank_consistency, "distributed", process_group)
    rank_consistency.share_online_state(model := SimpleNamespace(encoder=encoders[1]))
    assert model.encoder.log_position.offset == 3
