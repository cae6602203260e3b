"""Encoded rows that take some input columns from one row, and the remaining columns from another."""

from collections.abc import Iterator, Sequence

import numpy as np

from lit_ctr.columns import EncodedArrays
from lit_ctr.encoder import Encoder
from lit_ctr.feature_store.item_histories import ListHistory
from lit_ctr.feature_store.item_lists import get_item_keys_name


class ColumnMixer:
    """Replaces input columns in the output of an encoder's preprocessor.

    `Encoder.build_inputs` then looks up the statistics and histories of the mixed values. Feature tables are
    already joined, so their columns are replaced independently of their key.

    Args:
        encoder: The encoder of the rows.

    Attributes:
        columns: Every column that scoring reads: the required ones, the time and the feature tables' columns.
    """

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.columns = list_model_columns(encoder)
        owners: dict[str, dict[int, int]] = {}
        for column_index, column in enumerate(self.columns):
            for name, array_columns in self._locate_column(column):
                owners.setdefault(name, {}).update(dict.fromkeys(array_columns, column_index))
        self._owners = {
            name: np.array([by_array_column[index] for index in sorted(by_array_column)])
            for name, by_array_column in owners.items()
            if by_array_column
        }
        """By array name, the index in `columns` of each array column, or one index for the entire array."""

    def complete_arrays(self, encoded: EncodedArrays) -> EncodedArrays:
        """Return `encoded` with the arrays that it has only if its raw rows override a feature table."""
        preprocessor, defaults = self._encoder.preprocessor, {}
        for history in preprocessor.item_histories:
            table = history.table
            if isinstance(history, ListHistory):
                shape = len(encoded["scenario"]), history.spec.length
                defaults[get_item_keys_name(history.parser.column)] = np.zeros(shape, np.uint64)
            if table.oov_hashes_name in self._owners:
                (keys_name,) = history.get_array_names(table.key)
                fill_missing_times = preprocessor.column_encoder.fill_missing_times
                times = fill_missing_times(encoded["time"]) if table.is_versioned else None
                row_indices = table.find_row_indices(encoded[keys_name][:, 0], times)
                defaults[table.oov_hashes_name] = table.take_rows("tokens", row_indices)
        return defaults | encoded

    def mix_rows(
        self, base: EncodedArrays, replacement: EncodedArrays, is_replaced: np.ndarray
    ) -> EncodedArrays:
        """Return a copy of `base` that has some columns of `replacement`.

        Args:
            base: A result of `complete_arrays`.
            replacement: A result of `complete_arrays` with as many rows.
            is_replaced: A mask over `columns` for each row, of shape (rows, columns).
        """
        mixed = dict(base)
        for name in self._owners.keys() & base.keys():
            mask = is_replaced.take(self._owners[name], axis=1)
            mixed[name] = np.where(mask if base[name].ndim > 1 else mask[:, 0], replacement[name], base[name])
        column_encoder = self._encoder.preprocessor.column_encoder
        mixed["scenario"] = column_encoder.find_scenarios(
            mixed["codes"][:, column_encoder.scenario_columns].T
        )
        return mixed

    def _locate_column(self, column: str) -> Iterator[tuple[str, Sequence[int]]]:
        """Yield the name of each array that encodes `column`, with its array columns. [0] may mean all."""
        feature_spec = self._encoder.feature_spec
        yield from feature_spec.get_array_columns([column]).items()
        if feature_spec.timestamp_parser and column == feature_spec.timestamp_parser.column:
            yield "time", [0]
        for history in self._encoder.preprocessor.item_histories:
            table = history.table
            yield from ((name, [0]) for name in history.get_array_names(column))
            for feature in feature_spec.features if column in table.columns else ():
                if feature.column == column:
                    yield table.oov_hashes_name, table.get_index_columns(feature_spec, feature.name).tolist()


def list_model_columns(encoder: Encoder) -> list[str]:
    """Return the required and optional columns of `encoder`, in the order of its features."""
    columns = [*encoder.feature_spec.input_columns, *encoder.input_columns, *encoder.optional_columns]
    return list(dict.fromkeys(columns))


def take_encoded_rows(encoded: EncodedArrays, row_indices: np.ndarray) -> EncodedArrays:
    """Return a contiguous copy of the rows of `encoded` at `row_indices`."""
    return {name: array.take(row_indices, axis=0) for name, array in encoded.items()}
