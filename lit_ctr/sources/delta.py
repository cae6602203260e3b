"""Delta tables, read in commit order.

`deltalake` lists the current files in no defined order, so the order comes from the transaction log.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import polars as pl

from lit_ctr.errors import DataError
from lit_ctr.sources.columnar import ArrowReader
from lit_ctr.sources.file import get_natural_sort_key, wrap_read_errors
from lit_ctr.sources.source import READ_BATCH_SIZE

SUPPORTED_READER_FEATURES = {"deletionVectors", "timestampNtz", "v2Checkpoint", "vacuumProtocolCheck"}
SUPPORTED_READER_FEATURES |= {"variantType", "variantType-preview"}

type CommitPosition = tuple[int, int]
"""The sort key of a file: (version that added its rows, 0), or (-1, mtime) if that commit has expired."""


class DeltaCompaction(NamedTuple):
    """Files of one partition that a commit rewrote without changing their rows."""

    removed_paths: list[Path]
    added_paths: list[Path]


class DeltaReader(ArrowReader):
    """Reads the table version that was current when the reader was created."""

    def __init__(self, root: Path, name: str) -> None:
        import pyarrow as pa
        from deltalake import DeltaTable

        self.name, root = name, root.resolve()
        with wrap_read_errors("a Delta table", name):
            table = DeltaTable(root)
            _check_protocol(table, name)
            self._schema = pa.schema(table.schema().to_arrow())
            self._row_masks = _read_deletion_vectors(table, root)
            partitions = {
                _resolve_path(root, action["path"]): action.get("partition") or {}
                for action in _read_add_actions(table, "path", "partition")
            }
            positions, compactions = _replay_log(root, table.version())
        # Compaction shuffles rows. Until a vacuum deletes them, the replaced files preserve the order.
        for removed_paths, added_paths in reversed(compactions):
            is_unchanged = all(path in partitions and path not in self._row_masks for path in added_paths)
            if is_unchanged and all(path.exists() and path not in partitions for path in removed_paths):
                partition, *_ = [partitions.pop(path) for path in added_paths]
                partitions |= dict.fromkeys(removed_paths, partition)

        def get_sort_key(path: Path) -> tuple:
            return positions[path], get_natural_sort_key("/".join(map(str, partitions[path].values()))), path

        paths = sorted(partitions, key=get_sort_key)
        self._partitions = {path: partitions[path] for path in paths}

    def read_arrow_schema(self) -> Any:
        return self._schema

    def read_arrow_batches(self, column_indices: list[int]) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.dataset as ds

        schema = pa.schema(map(self._schema.field, column_indices))
        for path, partition in self._partitions.items():
            row_mask, offset = self._row_masks.get(path), 0
            with wrap_read_errors("a Delta table", self.name):
                # The scan casts to the table's schema, and returns nulls for a column that was added later.
                dataset = ds.dataset(path, schema, format="parquet")
                for batch in dataset.to_batches(batch_size=READ_BATCH_SIZE, batch_readahead=1):
                    columns = [
                        pa.repeat(pa.scalar(partition[field.name], field.type), len(batch))
                        if field.name in partition
                        else column
                        for field, column in zip(schema, batch.columns, strict=True)
                    ]
                    batch = pa.record_batch(columns, schema.names)
                    if row_mask is not None:
                        mask = row_mask.slice(offset, len(batch))  # May end at the last deleted row.
                        offset += len(batch)
                        batch = batch.filter(mask.extend_constant(True, len(batch) - len(mask)).to_arrow())
                    yield batch


def _check_protocol(table: Any, name: str) -> None:
    features = set(table.protocol().reader_features or ()) - SUPPORTED_READER_FEATURES
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") == "none":
        features.discard("columnMapping")
    else:
        features.add("columnMapping")
    if features:
        raise DataError(
            f"{name} uses the unsupported Delta reader features {sorted(features)}. "
            "Export the table to Parquet."
        )


def _resolve_path(root: Path, uri: str) -> Path:
    return root / unquote(uri.removeprefix("file://"))


def _read_add_actions(table: Any, *columns: str) -> list[dict[str, Any]]:
    import pyarrow as pa

    actions = pa.table(table.get_add_actions())
    return actions.select([name for name in columns if name in actions.column_names]).to_pylist()


def _read_deletion_vectors(table: Any, root: Path) -> dict[Path, pl.Series]:
    """Return, for each file that has deleted rows, a mask that is true for the rows to keep."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    vectors = pl.DataFrame(table.deletion_vectors())
    paths = [_resolve_path(root, uri) for uri in vectors["filepath"]]
    return dict(zip(paths, vectors["selection_vector"], strict=True))


def _replay_log(root: Path, last_version: int) -> tuple[dict[Path, CommitPosition], list[DeltaCompaction]]:
    """Return the position of every file in the transaction log, and the compactions, oldest first.

    A file that rewrites others (a delete, an update, a compaction) takes the earliest of their positions.
    """
    log_directory = root / "_delta_log"
    first_version, positions = _read_oldest_checkpoint(root)
    active_paths, compactions = set(positions), []
    for version in range(first_version, last_version + 1):
        lines = (log_directory / f"{version:020}.json").read_bytes().splitlines()
        actions = [json.loads(line) for line in lines if line.strip()]
        removed, added = (
            _group_by_partition(actions, action_type, root) for action_type in ("remove", "add")
        )
        active_paths.difference_update(*removed.values())
        is_compaction = all(
            action[action_type].get("dataChange") is False and not action[action_type].get("deletionVector")
            for action in actions
            for action_type in action.keys() & {"add", "remove"}
        )
        is_overwrite = not active_paths and not is_compaction and _has_overwrite_mode(actions)
        for partition, added_files in added.items():
            removed_paths = [path for path in removed.get(partition, ()) if path in positions]
            position = (version, 0)
            if removed_paths and not is_overwrite:
                position = min(map(positions.__getitem__, removed_paths))
            for path in added_files:
                positions.setdefault(path, position)  # A restore or a deletion vector adds a file again.
            active_paths.update(added_files)
            if is_compaction and removed.keys() == added.keys() and removed_paths == removed[partition]:
                compactions.append(DeltaCompaction(removed_paths, added_files))
    return positions, compactions


def _read_oldest_checkpoint(root: Path) -> tuple[int, dict[Path, CommitPosition]]:
    """Return the first version to replay, and the positions of the files that precede it."""
    from deltalake import DeltaTable

    names = [path.name for path in (root / "_delta_log").iterdir()]
    commits = {int(name[:20]) for name in names if re.fullmatch(r"\d{20}\.json", name)}
    checkpoints = {int(name[:20]) for name in names if re.match(r"\d{20}\.checkpoint\.", name)}
    last_expired_version = max(commits | checkpoints)
    while last_expired_version in commits:
        last_expired_version -= 1
    if last_expired_version < 0:
        return 0, {}
    version = min(version for version in checkpoints if version >= last_expired_version)
    actions = _read_add_actions(DeltaTable(root, version=version), "path", "modification_time")
    return version + 1, {
        _resolve_path(root, action["path"]): (-1, action["modification_time"]) for action in actions
    }


def _group_by_partition(actions: list[dict[str, Any]], action_type: str, root: Path) -> dict[str, list[Path]]:
    paths = defaultdict(list)
    for file in (action[action_type] for action in actions if action_type in action):
        partition = json.dumps(file.get("partitionValues") or {}, sort_keys=True)
        paths[partition].append(_resolve_path(root, file["path"]))
    return paths


def _has_overwrite_mode(actions: list[dict[str, Any]]) -> bool:
    parameters = [action.get("commitInfo", {}).get("operationParameters") or {} for action in actions]
    return any(entry.get("mode") == "Overwrite" for entry in parameters)
