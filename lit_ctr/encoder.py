"""The encoder of a model: from raw rows to the input arrays of a batch."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from lit_ctr.columns import EncodedArrays, EncoderSettings, FeatureSpec, ParsedValueCache, ValueFlagDetector
from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.feature_store.feature_tables import FeatureTables
from lit_ctr.feature_store.feature_view import FEATURE_VIEW_CLASSES, FeatureView, InputBuilder, build_schema
from lit_ctr.feature_store.field_entities import assign_entities
from lit_ctr.feature_store.item_histories import extend_schema
from lit_ctr.feature_store.point_in_time import PointInTimeView
from lit_ctr.feature_store.retrieval.tower_fields import TowerFields, split_fields
from lit_ctr.feature_store.retrieval.view import RetrievalView
from lit_ctr.feature_store.serialization import compute_digest
from lit_ctr.feature_store.target_encoding import TargetEncoder
from lit_ctr.history_spec import HistoryArrays
from lit_ctr.log_position import LogPosition
from lit_ctr.migration import migrate_files
from lit_ctr.preprocessor import Preprocessor, TableSources
from lit_ctr.schema import Schema
from lit_ctr.sources import ReadOptions, Rows, open_source
from lit_ctr.utils.forks import check_fork_safety

type IndexFrequencies = Mapping[str, Sequence[tuple[int, float]]]
"""By feature, vocabulary indices with the fraction of the rows that have each."""

_STATE_FILE = "encoder_state.json"
_TARGET_ARRAYS = ("group", "label", "position", "time", "weight")


@dataclass(frozen=True, eq=False, repr=False)
class Encoder:
    """A read-only pipeline of two stages: the `preprocessor`, then the feature lookups of `feature_views`.

    No method modifies an encoder. The only writer of point-in-time features is the `OnlineState` of a model
    or scorer. After `OnlineState.observe`, its encoder reads the mutable online store, and `snapshot` returns
    an independent copy.

    Args:
        preprocessor: Maps raw values to vocabulary indices and dense values.
        feature_views: The features that are computed from labels: target encoding, or point-in-time
            aggregates and histories. A retriever has its catalog and histories instead.
        validation_oov_rates: For each column, the out-of-vocabulary rate of the validation rows.
        training_flag_rates: For each drift flag and each column, the fraction of flagged training rows.
        log_position: The latest record of an event store that the encoder includes.
        table_read_time: The Unix time at which a fit last read the feature tables, or 0. An update that was
            stored before it does not override their rows.
        index_frequencies: Representative categorical values in training, for the background of contributions.
    """

    preprocessor: Preprocessor
    feature_views: tuple[FeatureView, ...] = ()
    validation_oov_rates: Mapping[str, float] = field(default_factory=dict)
    training_flag_rates: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    log_position: LogPosition | None = None
    table_read_time: float = 0.0
    index_frequencies: IndexFrequencies = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        rows: Rows,
        settings: EncoderSettings,
        value_cache: ParsedValueCache | None = None,
        tables: TableSources | None = None,
    ) -> Encoder:
        """Return an encoder whose preprocessor is fitted on `rows` by `Preprocessor.fit`.

        Call `fit_statistics` on the result to add the features that are computed from labels.
        """
        table_read_time = time.time() if tables else 0.0
        preprocessor = Preprocessor.fit(open_source(rows), settings, value_cache, tables)
        return cls(preprocessor, table_read_time=table_read_time)

    def extend(self, rows: Rows, tables: TableSources | None = None) -> Encoder:
        """Return an encoder whose vocabularies are extended with `rows` by `Preprocessor.extend`."""
        table_read_time = time.time() if tables else self.table_read_time
        preprocessor = self.preprocessor.extend(open_source(rows), tables, self.high_churn_features)
        if preprocessor is self.preprocessor:
            return self
        return replace(self, preprocessor=preprocessor, table_read_time=table_read_time)

    def fit_statistics(self, encoded: EncodedArrays) -> Encoder:
        """Return an encoder whose target encoding includes the labeled training rows in `encoded`.

        With timestamps, this only selects the point-in-time aggregates. An `EventReplayer` then
        populates them.
        """
        if self.point_in_time_view:
            return self
        if self.feature_spec.entity_columns:
            point_in_time = PointInTimeView.fit(self.feature_spec, encoded)
            # Only values that have an embedding may be stored as text.
            feature_spec = self.feature_spec.drop_token_text(point_in_time.high_churn_features)
            if feature_spec is self.feature_spec:
                return self.replace_feature_view(point_in_time)
            preprocessor = replace(self.preprocessor, feature_spec=feature_spec)
            return replace(self, preprocessor=preprocessor).replace_feature_view(point_in_time)
        target_encoder = TargetEncoder.from_rows(self.feature_spec, encoded, self.target_encoder)
        return self.replace_feature_view(target_encoder) if target_encoder else self

    def update_tables(self, tables: TableSources) -> Encoder:
        """Return an encoder with the rows of `tables` upserted into its feature tables."""
        updated = replace(self, preprocessor=self.preprocessor.update_tables(tables))
        view = self.retrieval_view
        return updated.replace_feature_view(view.update_tables(tables)) if view else updated

    def replace_feature_view(self, view: FeatureView) -> Encoder:
        """Return an encoder in which `view` replaces the one of the same name, or else is appended."""
        feature_views = {existing.name: existing for existing in self.feature_views} | {view.name: view}
        return replace(self, feature_views=tuple(feature_views.values())).sync_utc_offset()

    def sync_utc_offset(self) -> Encoder:
        """Return an encoder whose feature tables use the time zone that the observed events indicate."""
        point_in_time, preprocessor = self.point_in_time_view, self.preprocessor
        utc_offset = point_in_time.state.watermark.table_utc_offset if point_in_time else 0.0
        if utc_offset == preprocessor.utc_offset or not preprocessor.reads_current_time:
            return self
        return replace(self, preprocessor=replace(preprocessor, utc_offset=utc_offset))

    def snapshot(self) -> Encoder:
        """Return an encoder that later calls of `OnlineState.observe` do not affect."""
        point_in_time = self.point_in_time_view
        if point_in_time and point_in_time.is_live:
            return self.replace_feature_view(point_in_time.create_snapshot())
        return self

    def transform(
        self, rows: Rows, labeled: bool = False, options: ReadOptions | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Encode raw rows for inference.

        Args:
            rows: The raw rows, in any format that `predict` accepts.
            labeled: Whether to also read the labels and weights.
            options: The parsing options for text files.

        Returns:
            Batches in input order, each a dict of the arrays that `Schema` describes, with each history as a
            `GatheredHistory`. Unlabeled, they are exactly the inputs of an exported graph.
        """
        chunks = self.preprocessor.transform(open_source(rows, options), labeled)
        return (self.build_inputs(encoded, gather_items=True) for encoded in chunks)

    def build_inputs(
        self, encoded: EncodedArrays, held_out: bool | np.ndarray = False, gather_items: bool = False
    ) -> dict[str, np.ndarray]:
        """Map vocabulary indices to embedding indices, and append the features of `feature_views`.

        Args:
            encoded: The output of `preprocessor`.
            held_out: A flag or mask of the rows that the target encoding was fitted on. These rows
                read out-of-fold statistics.
            gather_items: Whether to return each history as a `GatheredHistory`, which includes the table
                rows that it reads. Such a batch cannot be split by row, but a table update cannot affect it.

        Returns:
            The arrays that `Schema` describes.
        """
        inputs = InputBuilder(
            self.preprocessor.column_encoder,
            [self.feature_spec.to_embedding_indices(encoded["codes"])],
            [encoded["values"]],
        )
        histories = self.preprocessor.item_histories
        if histories and self.point_in_time_view:
            encoded = encoded | self.point_in_time_view.read_features(encoded)
        for view in self.feature_views:
            view.append_features(inputs, encoded, held_out)
        if histories and "label" not in encoded and self.preprocessor.reads_current_time:
            encoded = encoded | {"time": inputs.column_encoder.fill_missing_times(encoded["time"])}
        batch: dict[str, np.ndarray] = {}
        for history in histories:
            indexed = history if gather_items else history.compacted
            arrays = indexed.append_inputs(inputs, encoded, self.high_churn_features)
            if gather_items:
                batch |= history.gather_items(arrays)
            else:  # A broadcast array is read-only, which torch does not support.
                writable_arrays = (np.require(array, requirements=["C", "W"]) for array in arrays)
                batch |= history.spec.to_batch(HistoryArrays(*writable_arrays))
        batch |= {
            "ids": np.concatenate(inputs.ids, axis=1),
            "dense": np.concatenate(inputs.dense, axis=1),
            "scenario": np.array(encoded["scenario"], np.int64),
        }
        if "label" in encoded:
            batch |= {name: np.array(encoded[name]) for name in _TARGET_ARRAYS if name in encoded}
            if batch["label"].shape[1] == 1:  # It must match the logits of a single-task network.
                batch["label"] = batch["label"][:, 0]
        return batch

    def compute_flags(self, encoded: EncodedArrays) -> dict[tuple[str, str], np.ndarray]:
        """Return the drift flags: for each (column, flag), a mask of the rows of `encoded` that have it."""
        return dict(zip(self.flag_detector.keys, self.flag_detector.compute_flags(encoded), strict=True))

    def describe(self) -> pl.DataFrame:
        """Return a table with one row for each field, and for each column that is not an input."""
        return self.feature_spec.describe(
            self.preprocessor.feature_tables.key_by_column, self.high_churn_features
        )

    @property
    def input_columns(self) -> tuple[str, ...]:
        """The columns that scoring requires."""
        return self.preprocessor.input_columns

    @property
    def optional_columns(self) -> tuple[str, ...]:
        """The columns that scoring reads if present: the time column and the feature tables' columns."""
        return self.preprocessor.optional_columns

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the prediction columns."""
        return self.settings.outputs

    @property
    def feature_spec(self) -> FeatureSpec:
        return self.preprocessor.feature_spec

    @property
    def settings(self) -> EncoderSettings:
        return self.feature_spec.settings

    @property
    def target_encoder(self) -> TargetEncoder | None:
        """The target encoding of a model without timestamps."""
        return self._find_feature_view(TargetEncoder)

    @property
    def point_in_time_view(self) -> PointInTimeView | None:
        """The point-in-time features of a model with timestamps."""
        return self._find_feature_view(PointInTimeView)

    @property
    def retrieval_view(self) -> RetrievalView | None:
        """The catalog and the histories of a retriever."""
        return self._find_feature_view(RetrievalView)

    def require_retrieval_view(self) -> RetrievalView:
        """Return `retrieval_view`, or raise `SettingsError` for the encoder of a ranking model."""
        if (view := self.retrieval_view) is None:
            raise SettingsError(
                "This is a ranking model, which has no catalog to search. Call `rank` with candidates, or "
                "fit a retriever, such as SASRec, on a RetrievalDataModule."
            )
        return view

    @cached_property
    def tower_fields(self) -> TowerFields:
        """The fields of each tower of a retriever."""
        return split_fields(self.schema, self.feature_spec, self.require_retrieval_view().columns.item)

    @property
    def high_churn_features(self) -> tuple[str, ...]:
        """The id features that have point-in-time aggregates and no embeddings."""
        return self.point_in_time_view.high_churn_features if self.point_in_time_view else ()

    @cached_property
    def schema(self) -> Schema:
        schema = build_schema(self.feature_spec, self.feature_views, self.high_churn_features)
        schema = assign_entities(
            schema, self.feature_spec, self.preprocessor.feature_tables, self.feature_views
        )
        return extend_schema(schema, self.preprocessor.item_histories, self.high_churn_features)

    @cached_property
    def flag_detector(self) -> ValueFlagDetector:
        return ValueFlagDetector(self.feature_spec, self.high_churn_features)

    @property
    def digest(self) -> str:
        """A content hash that changes whenever the output of `transform` can change."""
        return compute_digest([self.preprocessor.digest, *(view.digest for view in self.feature_views)])

    def to_files(self) -> dict[str, bytes]:
        """Serialize the encoder, as a mapping from file name to content."""
        feature_tables = self.preprocessor.feature_tables
        feature_views = (feature_tables, *self.feature_views) if feature_tables.tables else self.feature_views
        state = {
            "contexts": [view.name for view in feature_views],
            "validation_unknown": self.validation_oov_rates,
            "training_shares": self.training_flag_rates,
            "table_read_time": self.table_read_time,
            "index_frequencies": self.index_frequencies,
        }
        files = self.feature_spec.to_files() | (self.log_position.to_files() if self.log_position else {})
        for view in feature_views:
            files |= view.to_files()
        return files | {_STATE_FILE: json.dumps(state, indent=1, sort_keys=True).encode()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Encoder:
        """Deserialize the result of `to_files`, migrating it if it has an older format."""
        check_fork_safety()
        try:
            files = migrate_files(files)
            state = json.loads(files[_STATE_FILE])
            names = state["contexts"]
            feature_tables = (
                FeatureTables.from_files(files) if FeatureTables.name in names else FeatureTables()
            )
            feature_views = tuple(
                FEATURE_VIEW_CLASSES[name].from_files(files) for name in names if name != FeatureTables.name
            )
            return cls(
                Preprocessor(FeatureSpec.from_files(files), feature_tables),
                feature_views,
                state["validation_unknown"],
                state["training_shares"],
                LogPosition.from_files(files),
                state.get("table_read_time", 0.0),
                state.get("index_frequencies", {}),
            ).sync_utc_offset()
        except ModelFolderError:
            raise
        except KeyError as error:
            raise ModelFolderError(
                f"The saved encoder is incomplete: the file or key {error} is missing. "
                "Restore the model from a complete copy."
            ) from error
        except (AttributeError, OSError, TypeError, ValueError, pl.exceptions.PolarsError) as error:
            raise ModelFolderError(
                f"The saved encoder is corrupt: {error}. Restore the model from a backup."
            ) from error

    def __repr__(self) -> str:
        return f"Encoder({len(self.schema.fields)} fields, {len(self.schema.scenarios)} scenarios)"

    def __getstate__(self) -> dict[str, Any]:
        return {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}

    def _find_feature_view[C: FeatureView](self, view_type: type[C]) -> C | None:
        return next((view for view in self.feature_views if isinstance(view, view_type)), None)
