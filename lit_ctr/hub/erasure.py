"""Overwriting the embeddings of deleted entities in saved weights and ONNX graphs, without torch."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError
from lit_ctr.hub.manifest import GRAPH_FILE, QUERY_GRAPH_FILE, WEIGHTS_FILE, ModelDescription
from lit_ctr.schema import Schema

_match_table_name = re.compile(r"(?:^|\.)embedding\.tables\.(\d+)\.weight$").search
"""Matches the tensor of a `FusedEmbeddingTable`, and captures its embedding dimension."""
_HEADER_LENGTH_BYTES = 8


class _TableRows(NamedTuple):
    """The size of a fused embedding table, and its rows to erase."""

    row_count: int
    deleted_rows: np.ndarray


class _StoredTable(NamedTuple):
    """A fused embedding table in a file."""

    dim: int
    shape: Sequence[int]
    content: np.ndarray
    """A writable view of its bytes."""


def find_deleted_ids(encoder: Encoder) -> dict[str, np.ndarray]:
    """Return the embedding indices of deleted entities, for each embedding table that has any."""
    sizes = {field.table: field.size for field in encoder.schema.fields}
    deleted_ids = {
        table: vocabulary.deleted_ids[vocabulary.deleted_ids < sizes[table]]  # High-churn ids have no rows.
        for table, vocabulary in encoder.feature_spec.vocabularies.items()
        if table in sizes
    }
    return {table: ids for table, ids in deleted_ids.items() if len(ids)}


def erase_deleted_embeddings(directory: Path, description: ModelDescription, encoder: Encoder) -> None:
    """Set the embeddings of the entities that were deleted from `encoder` to zero, in place.

    Args:
        directory: A staging directory with a private copy of the weights or of the ONNX graph.
        description: The description of their model.
        encoder: The encoder after the deletion.

    Raises:
        ModelFolderError: If the embedding tables do not have the layout of `FieldEmbedding`.
    """
    if not encoder.retrieval_view:
        _erase_rows(directory, GRAPH_FILE, "", description, encoder, encoder.schema)
        return
    towers = zip(encoder.tower_fields._asdict().items(), (GRAPH_FILE, QUERY_GRAPH_FILE), strict=True)
    for (name, fields), graph_file in towers:
        _erase_rows(directory, graph_file, f"{name}.", description, encoder, fields.schema)


def _erase_rows(
    directory: Path,
    graph_file: str,
    prefix: str,
    description: ModelDescription,
    encoder: Encoder,
    schema: Schema,
) -> None:
    """Erase one `FieldEmbedding` of `schema`: in `graph_file`, or else in the weights that have `prefix`."""
    tables = _locate_deleted_rows(encoder, schema, description.hyperparameters.get("embedding_dim"))
    ensemble_size = description.hyperparameters.get("ensemble_size") or 1
    pending_dims = {dim for dim, table in tables.items() if len(table.deleted_rows)}
    if not pending_dims:
        return
    graph_path, weights_path = directory / graph_file, directory / WEIGHTS_FILE
    for stored in _edit_graph(graph_path) if graph_path.exists() else _edit_weights(weights_path, prefix):
        dim = next(iter(tables)) if len(tables) == 1 else stored.dim // ensemble_size
        if dim in tables and stored.shape[0] == tables[dim].row_count:
            stored.content.reshape(stored.shape[0], -1)[tables[dim].deleted_rows] = 0
            pending_dims.discard(dim)
    if pending_dims:
        raise ModelFolderError(
            f"Cannot erase embeddings in the files of this {description.architecture}, which has a custom "
            "embedding layer. Load the model, call `delete_entity`, and save or export it again."
        )


def _locate_deleted_rows(encoder: Encoder, schema: Schema, embedding_dim: Any) -> dict[int, _TableRows]:
    """Return the rows of each fused table by its dimension: a padding row, then the tables in field order."""
    deleted_ids, fields = find_deleted_ids(encoder), schema.fields
    if isinstance(embedding_dim, Mapping):
        dims = [embedding_dim[field.name] for field in fields]
    else:
        dims = embedding_dim if isinstance(embedding_dim, list) else [embedding_dim] * len(fields)
    layout = {
        field.table: (dim, field.size) for field, dim in zip(fields, dims, strict=True) if field.id_columns
    }
    tables: dict[int, _TableRows] = {}
    for name, (dim, size) in layout.items():
        offset, rows = tables.get(dim, _TableRows(1, np.zeros(0, np.intp)))
        if name in deleted_ids:
            rows = np.r_[rows, offset + deleted_ids[name]]
        tables[dim] = _TableRows(offset + size, rows)
    return tables


def _edit_weights(path: Path, prefix: str) -> Iterator[_StoredTable]:
    """Yield the embedding tables of a safetensors file, memory-mapped, so that any size and dtype works."""
    content = np.memmap(path, np.uint8, "r+")
    data_start = _HEADER_LENGTH_BYTES + int.from_bytes(content[:_HEADER_LENGTH_BYTES].tobytes(), "little")
    for name, entry in json.loads(content[_HEADER_LENGTH_BYTES:data_start].tobytes()).items():
        if name.startswith(prefix) and (match := _match_table_name(name)):
            start, stop = entry["data_offsets"]
            yield _StoredTable(int(match[1]), entry["shape"], content[data_start + start : data_start + stop])
    content.flush()


def _edit_graph(path: Path) -> Iterator[_StoredTable]:
    """Yield the embedding tables of an ONNX graph, and save the changes after the last one."""
    import onnx
    from onnx.external_data_helper import ExternalDataInfo, uses_external_data

    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        if not (match := _match_table_name(tensor.name)):
            continue
        if uses_external_data(tensor):
            info = ExternalDataInfo(tensor)
            data_path = path.with_name(Path(info.location).name)
            mapped = np.memmap(data_path, np.uint8, "r+", info.offset or 0, info.length)
            yield _StoredTable(int(match[1]), tensor.dims, mapped)
            mapped.flush()
        else:
            content = bytearray(tensor.raw_data)
            yield _StoredTable(int(match[1]), tensor.dims, np.frombuffer(content, np.uint8))
            tensor.raw_data = bytes(content)
    path.write_bytes(model.SerializeToString())
