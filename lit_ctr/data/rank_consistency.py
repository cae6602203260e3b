"""Checks that all ranks of a distributed run read the same rows, with the same online state.

Each rank evaluates a lazy query or builds an in-memory table separately, and the loaders partition the rows
by index. If their order differed, some rows would be duplicated and others dropped, and gathered predictions
would be assigned to the wrong rows.
"""

from collections.abc import Mapping

from torch import distributed, nn

from lit_ctr.data.pipeline import DataPipeline, SplitName
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.sources import Source
from lit_ctr.sources.file import FileReader

_SPLITS_BY_STAGE: dict[str, tuple[SplitName, ...]] = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


def check_rows_match_across_ranks(pipeline: DataPipeline, stage: str | None) -> None:
    """Compare the fingerprints of the splits and feature tables. All ranks must call this function.

    Args:
        pipeline: The pipeline of this rank.
        stage: The Trainer stage, which selects the splits to compare. None is equivalent to "fit".

    Raises:
        DataError: On every rank, if the rows or their order differ between ranks.
    """
    split_names = [name for name in _SPLITS_BY_STAGE[stage or "fit"] if name in pipeline.rows]
    check_sources_match_across_ranks(
        {name: pipeline.open_split(name) for name in split_names}, pipeline.open_tables()
    )


def check_sources_match_across_ranks(splits: Mapping[str, Source], tables: Mapping[str, Source]) -> None:
    """Do the same as `check_rows_match_across_ranks`, for `splits` by name and `tables` by join key."""
    if not distributed.is_initialized():
        return
    sources = {**splits, **{f"tables[{key!r}]": table for key, table in tables.items()}}
    fingerprints = {
        name: None if _reads_local_files(source) else source.compute_fingerprint()
        for name, source in sources.items()
    }
    fingerprints_by_rank = [fingerprints] * distributed.get_world_size()
    distributed.all_gather_object(fingerprints_by_rank, fingerprints)
    for rank, rank_fingerprints in enumerate(fingerprints_by_rank):
        for name, source in sources.items():
            if rank_fingerprints.get(name) != fingerprints_by_rank[0].get(name):
                raise DataError(
                    f"`{name}` ({source.name}) has different rows, or a different row order, on rank {rank} "
                    "than on rank 0. Each rank evaluates it separately. Sort the result of a join, "
                    "`group_by` or `unique` by a unique key and seed any sampling, or write the rows to "
                    "Parquet once and pass the path."
                )


def share_online_state(model: nn.Module) -> None:
    """Give `model` the encoder of rank 0, if the ranks loaded a live directory at different positions.

    All ranks must call this function.
    """
    encoder = getattr(model, "encoder", None)
    if not (distributed.is_initialized() and isinstance(encoder, Encoder)):
        return
    positions = [encoder.log_position] * distributed.get_world_size()
    distributed.all_gather_object(positions, encoder.log_position)
    if len(set(positions)) > 1:
        encoder_files = [encoder.to_files() if distributed.get_rank() == 0 else {}]
        distributed.broadcast_object_list(encoder_files, 0)
        model.encoder = Encoder.from_files(encoder_files[0])  # type: ignore[assignment]


def _reads_local_files(source: Source) -> bool:
    return not source.is_snapshot and all(isinstance(reader, FileReader) for reader in source.readers)
