"""The contents of an event store, and the serialization of a record's raw rows."""

import io
import json
import secrets
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from compression import zstd
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, cast

import polars as pl

from lit_ctr.sources import Chunk, Source, TableReader
from lit_ctr.sources.source import normalize_column_name

DEFAULT_RETENTION_SECONDS = 7 * 86_400.0
ID_HASH_DTYPE = "<u8"


class RecordKind(StrEnum):
    """The operation of a record."""

    EVENTS = "events"
    TABLE_UPDATE = "table"
    DELETION = "deletion"


@dataclass(frozen=True)
class Record:
    """One acknowledged update.

    Attributes:
        kind: A `RecordKind`.
        key: The join key of a table update, the column of a deletion, or the first label of a ranking
            model's events.
        payload: From `serialize_chunks`, or the id hashes of a deletion as `ID_HASH_DTYPE`.
        model_version: The model that the writer served. Any other may have been trained on the rows.
        event_time: The median timestamp of the events, in seconds, or None if there are none.
        append_time: The writer's clock at the update, in seconds.
        token: A unique id, which a copy of the record in another store retains.
        offset: The 1-based index in the store, or 0 before the record is appended.
    """

    kind: str
    key: str
    payload: bytes = field(repr=False)
    model_version: str = ""
    event_time: float | None = None
    append_time: float = field(default_factory=time.time)
    token: str = field(default_factory=lambda: secrets.token_hex(12))
    offset: int = 0


@dataclass(frozen=True)
class StoreHeader:
    """The single row that describes a store. Every writer locks it first.

    Attributes:
        store_id: A random id, which distinguishes the offsets of this store from those of others.
        last_offset: The offset of the latest record.
        expired_offset: Up to this offset, only deletions remain. Later offsets are consecutive.
        expired_event_time: The `event_time` of the latest expired record that had one.
        retention: The seconds after its append at which a record may expire.
        kept_columns: A JSON list of the columns that writers store in addition to those of their model.
    """

    store_id: str
    last_offset: int = 0
    expired_offset: int = 0
    expired_event_time: float | None = None
    retention: float = DEFAULT_RETENTION_SECONDS
    kept_columns: str = "[]"


@dataclass(frozen=True)
class Page:
    """Consecutive records of a store.

    Attributes:
        header: The header at the time of the read.
        start_offset: The offset after which `records` start. It is 0 for a position that is not in the store.
        records: Empty only if the store has no record after `start_offset`.
    """

    header: StoreHeader
    start_offset: int
    records: list[Record]


def select_chunks(source: Source, columns: Iterable[str]) -> Iterator[Chunk]:
    """Yield the chunks of `source`, each with those of `columns` that its file or table has."""
    unique_columns: dict[str, str] = {}
    for column in columns:
        unique_columns.setdefault(normalize_column_name(column), column)
    for reader in source.readers:
        part = Source([reader])
        if present_columns := [column for column in unique_columns.values() if part.resolve_column(column)]:
            yield from part.prepare_for_scoring(list(unique_columns.values())).chunks(present_columns)


def serialize_chunks(chunks: Iterable[Chunk]) -> bytes:
    """Return a Zstandard frame that has a JSON line and an Arrow IPC stream for each of `chunks`."""
    payload = io.BytesIO()
    with zstd.ZstdFile(payload, "w") as stream:
        for chunk in chunks:
            # The oldest IPC format has no string views, whose buffers can retain the text of removed rows.
            _decode_categories(chunk.frame).write_ipc_stream(
                content := io.BytesIO(), compat_level=pl.CompatLevel.oldest()
            )
            header = {
                "byte_count": content.tell(),
                "comma_may_be_decimal": chunk.comma_may_be_decimal,
                "uuid_columns": list(chunk.uuid_columns),
            }
            stream.write(json.dumps(header).encode() + b"\n")
            stream.write(content.getbuffer())
    return payload.getvalue()


def open_payload(payload: bytes, null_columns: Sequence[str] = ()) -> Source:
    """Open the result of `serialize_chunks`. Any of `null_columns` that it lacks is read as missing."""
    if not payload:
        return Source([], _StoredTable.name)
    readers = []
    with zstd.ZstdFile(io.BytesIO(payload)) as stream:
        while line := stream.readline():
            header = json.loads(line)
            frame = pl.read_ipc_stream(stream.read(header["byte_count"]))
            readers.append(
                _StoredTable(frame, header["comma_may_be_decimal"], header["uuid_columns"], null_columns)
            )
    return Source(readers, _StoredTable.name)


def has_columns(source: Source, columns: Iterable[str]) -> bool:
    """Return whether all rows of `source`, a result of `open_payload`, were stored with `columns`."""
    names = set(map(normalize_column_name, columns))
    return all(names <= cast(_StoredTable, reader).stored_names for reader in source.readers)


def _decode_categories(frame: pl.DataFrame) -> pl.DataFrame:
    """Convert dictionary-encoded columns to text. A dictionary also has the values of other rows."""

    def decode_dtype(dtype: Any) -> Any:
        if isinstance(dtype, pl.List | pl.Array) and isinstance(dtype.inner, pl.Categorical | pl.Enum):
            return pl.List(pl.String)
        return pl.String if isinstance(dtype, pl.Categorical | pl.Enum) else dtype

    if all(decode_dtype(dtype) is dtype for dtype in frame.dtypes):
        return frame
    return pl.DataFrame([column.cast(decode_dtype(column.dtype)) for column in frame])


class _StoredTable(TableReader):
    """Reads one stored chunk. An input column that only a later model reads has missing values."""

    name = "the stored update"
    checks_value_length = True  # The original source was checked.

    def __init__(
        self,
        frame: pl.DataFrame,
        comma_may_be_decimal: bool,
        uuid_columns: Collection[str],
        null_columns: Sequence[str],
    ) -> None:
        self.comma_may_be_decimal = comma_may_be_decimal
        self.stored_names = set(map(normalize_column_name, frame.columns))
        self._frame, self._uuid_columns, self._null_columns = frame, uuid_columns, null_columns

    def read_header(self) -> Sequence[str]:
        names = dict.fromkeys([*self.model_columns, *self._null_columns])
        return [
            *self._frame.columns,
            *(name for name in names if normalize_column_name(name) not in self.stored_names),
        ]

    def get_uuid_columns(self) -> Collection[str]:
        return self._uuid_columns

    def iter_frames(self, columns: dict[int, str], chunk_size: int) -> Iterator[pl.DataFrame]:
        frame = self._frame
        selected = {
            name: frame.to_series(index)
            if index < frame.width
            else pl.Series(dtype=pl.String).clear(len(frame))
            for index, name in columns.items()
        }
        return pl.DataFrame(selected).iter_slices(chunk_size)
