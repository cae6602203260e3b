"""The updates that ranking models and retrievers share."""

from typing import Any

from lit_ctr.encoder import Encoder
from lit_ctr.feature_store.table_keys import TableKey, format_table_key
from lit_ctr.scoring.deletion import hash_entity_ids
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.sources import ReadOptions, Rows, open_source


class OnlineModel:
    """The base class of `Predictor` and `Recommender`. Its methods are thread-safe."""

    has_changed = False
    """Whether `observe`, `update_table` or `delete_entity` has modified the online state."""
    _online_state: OnlineState

    @property
    def encoder(self) -> Encoder:
        """The current encoder, which includes all observed rows and table updates."""
        return self._online_state.encoder

    @property
    def online_state(self) -> OnlineState:
        """The writer of `encoder`, to which a server applies the records of its event store."""
        return self._online_state

    def observe(self, rows: Rows, options: ReadOptions | None = None) -> int:
        """Ingest `rows` into the point-in-time features or histories, and return the number of new rows."""
        result = self._online_state.observe(open_source(rows, options))
        self.has_changed |= result.has_changes
        return result

    def update_table(self, key: TableKey, rows: Rows, options: ReadOptions | None = None) -> None:
        """Upsert `rows` into the feature table whose join key is `key`: a column, or a tuple of columns."""
        self._online_state.update_table(format_table_key(key), open_source(rows, options))
        self.has_changed = True

    def delete_entity(self, column: str, values: Any) -> None:
        """Delete ids from the vocabulary, the statistics, the histories and the feature tables.

        They then score as unknown ids. The next save also overwrites their embeddings in the model's files.

        Args:
            column: The id column, such as the user's.
            values: One id, or an iterable of ids. An unknown id is ignored.
        """
        self._online_state.delete_entity(column, hash_entity_ids(self.encoder, column, values))
        self.has_changed = True
