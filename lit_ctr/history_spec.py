"""The layout of a history that reads an item table: its arrays in a batch, and its computed values."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

ATTENTION_DIM = 8
"""The dimension of an item's learned content embedding."""
TOP_COUNT = 3
"""The number of most similar history items whose cosines are averaged."""


class HistoryArrays[Array](NamedTuple):
    """The row-aligned inputs of one history."""

    rows: Array
    """int32 (rows, length): the table row of each item, oldest first. 0 is padding or an unknown item."""
    ages: Array
    """float32 (rows, length): log(1 + hours since each event). (rows, 1) zeros without timestamps."""
    target: Array
    """int32 (rows, token columns): the tokens of the row's own item. Column 0 is its table row."""


class GatheredHistory[Array](NamedTuple):
    """The inputs of one history, with the table rows that it reads. Rows with equal histories form groups.

    Leading steps that are padding in all groups may be omitted, down to a length of `TOP_COUNT`. Index 0 of
    the tables is then the padding.
    """

    items: Array
    """int64 (groups, length): indices into `table_tokens` and `table_values`."""
    group_ages: Array
    """float32 (groups, length or 1): `HistoryArrays.ages` of each group."""
    members: Array
    """int64 (groups, group size): the batch rows of each group. Surplus slots repeat a row."""
    slots: Array
    """int64 (rows,): the index of each batch row in the flattened `members`."""
    table_tokens: Array
    """int32 (table rows, token columns): a fingerprint of each categorical value, or 0 if it is missing."""
    table_values: Array
    """float32 (table rows, value columns): the numbers, then the vectors. Column 0 is a constant 1."""
    target: Array
    """`HistoryArrays.target`."""


@dataclass(frozen=True)
class HistorySpec:
    """A history whose items are rows of a feature table, and the attributes that it compares."""

    name: str
    """The name of its field."""
    item_column: str
    """The join key of the item table."""
    prefix: str
    """The prefix of the names of its arrays in a batch."""
    length: int
    has_ages: bool
    categorical_count: int
    """The number of single-valued attributes, which are the first token columns. The first is the item."""
    list_lengths: tuple[int, ...]
    """The number of token columns of each list attribute."""
    number_columns: tuple[int, ...]
    """The column in `batch["dense"]` of each numeric attribute of the row's own item."""
    vector_columns: tuple[range, ...]
    """The columns in `batch["dense"]` of each vector attribute of the row's own item."""

    @property
    def token_count(self) -> int:
        """The number of columns of `GatheredHistory.table_tokens`."""
        return self.categorical_count + sum(self.list_lengths)

    @property
    def value_count(self) -> int:
        """The number of columns of `GatheredHistory.table_values`."""
        return 1 + len(self.number_columns) + sum(map(len, self.vector_columns))

    @property
    def output_counts(self) -> dict[str, int]:
        """The number of computed dense values of each derived field, by field name and in column order."""
        attribute_count = self.categorical_count + len(self.list_lengths) + len(self.number_columns)
        counts = {
            f"affinity to {self.name}": 2 * attribute_count,
            f"similarity to {self.name}": 3 * len(self.vector_columns),
            f"attention to {self.name}": 1 + len(self.vector_columns) + ATTENTION_DIM,
        }
        return {name: count for name, count in counts.items() if count}

    @property
    def output_count(self) -> int:
        """The number of dense values that the embedding layer computes. They are zero in a batch."""
        return sum(self.output_counts.values())

    def read_batch[Layout: (HistoryArrays, GatheredHistory)](
        self, layout: type[Layout], batch: Mapping[str, Any]
    ) -> Layout:
        """Return the arrays of `layout` in `batch`."""
        return layout(*[batch[name] for name in self.get_array_names(layout)])

    def is_gathered(self, batch: Mapping[str, Any]) -> bool:
        """Return whether `batch` has the arrays of `GatheredHistory`."""
        return self.get_array_names(GatheredHistory)[0] in batch

    def get_array_names(self, layout: type[HistoryArrays] | type[GatheredHistory]) -> list[str]:
        """Return the name in a batch of each array of `layout`."""
        return [f"{self.prefix}_{name}" for name in layout._fields]

    def to_batch[Array](self, arrays: HistoryArrays[Array] | GatheredHistory[Array]) -> dict[str, Array]:
        """Return `arrays` by their names in a batch."""
        return dict(zip(self.get_array_names(type(arrays)), arrays, strict=True))
