"""The attributes of an item table that a history compares: categorical tokens, numbers and vectors."""

from collections.abc import Collection

import numpy as np

from lit_ctr.columns import FIRST_TOKEN_INDEX, CategoricalFeature, Column, EncodedArrays, FeatureSpec
from lit_ctr.columns.lists import MultiHotFeature
from lit_ctr.columns.numeric import NumericFeature
from lit_ctr.feature_store.feature_tables import FeatureTable
from lit_ctr.schema import OOV_INDEX

_FINGERPRINT_SHIFT = np.uint64(34)
_MIN_VECTOR_NORM = 1e-6


class ItemAttributes:
    """Selects the attributes among the columns of an item table, and reads them.

    A categorical value is represented by a fingerprint of its hash, not by its embedding index, so two items
    by the same author match even if that author is rare or new.

    Args:
        feature_spec: The fitted features.
        columns: The columns of the table.
    """

    def __init__(self, feature_spec: FeatureSpec, columns: Collection[str]) -> None:
        self.feature_spec = feature_spec
        features = [feature for feature in feature_spec.features if feature.column in columns]
        self.lists = [feature for feature in features if isinstance(feature, MultiHotFeature)]
        self.categoricals = [
            feature
            for feature in features
            if isinstance(feature, CategoricalFeature) and not isinstance(feature, MultiHotFeature)
        ]
        self.numbers = [feature for feature in features if type(feature) is NumericFeature]
        self.vectors = [
            feature for feature in features if not feature.index_count and feature.value_count > 1
        ]

        table_columns = feature_spec.get_array_columns(columns)
        self._token_features: list[Column] = [*self.categoricals, *self.lists]
        self._code_columns = [
            index for feature in self._token_features for index in feature_spec.index_columns[feature.name]
        ]
        self._table_code_columns = np.searchsorted(table_columns["codes"], self._code_columns)
        starts = [
            feature_spec.value_columns[feature.name].start for feature in (*self.numbers, *self.vectors)
        ]
        self._table_value_starts = np.searchsorted(table_columns["values"], starts)

    def take_rows(self, table: FeatureTable, row_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `GatheredHistory.table_tokens` and `table_values` for `row_indices`, of shape (rows,)."""
        blocks = [np.ones((len(row_indices), 1), np.float32)]
        if features := [*self.numbers, *self.vectors]:
            values = table.take_rows("values", row_indices)
            for feature, start in zip(features, self._table_value_starts, strict=True):
                block = values[:, start : start + feature.value_count]
                blocks.append(_normalize_vectors(block) if feature.value_count > 1 else block)
        return self.compute_tokens(table, row_indices), np.concatenate(blocks, axis=1, dtype=np.float32)

    def compute_tokens(
        self, table: FeatureTable, row_indices: np.ndarray, encoded: EncodedArrays | None = None
    ) -> np.ndarray:
        """Return the row index and the fingerprints of items.

        Args:
            table: The item table.
            row_indices: The table row of each item, of shape (rows,).
            encoded: The encoded rows of the items, whose values may override the table's.

        Returns:
            An int32 array of shape (rows, 1 + index columns of the attributes), with 0 for a missing value.
        """
        tokens = np.empty((len(row_indices), 1 + len(self._code_columns)), np.int32)
        tokens[:, 0] = row_indices
        if not self._code_columns:
            return tokens
        if encoded is None:
            codes = table.take_rows("codes", row_indices).take(self._table_code_columns, axis=1)
        else:
            codes = encoded["codes"].take(self._code_columns, axis=1)
        if encoded is None or (oov_hashes := encoded.get(table.oov_hashes_name)) is None:
            oov_hashes = table.take_rows("tokens", row_indices)
        offsets = codes - FIRST_TOKEN_INDEX
        known_hashes, start = np.empty(offsets.shape, np.uint64), 0
        for feature in self._token_features:
            columns = slice(start, start := start + feature.index_count)
            if feature.buckets:
                known_hashes[:, columns] = offsets[:, columns].astype(np.uint64) + 1 << _FINGERPRINT_SHIFT
            elif vocabulary := self.feature_spec.vocabularies[feature.table or ""]:
                known_hashes[:, columns] = vocabulary.hashes.take(offsets[:, columns], mode="clip")
        oov_hashes = oov_hashes.take(self._table_code_columns, axis=1) * (codes == OOV_INDEX)
        hashes = np.where(offsets >= 0, known_hashes, oov_hashes)
        tokens[:, 1:] = hashes >> _FINGERPRINT_SHIFT
        return tokens


def _normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return vectors / np.maximum(norms, _MIN_VECTOR_NORM)[:, None]
