"""The interface of a feature view, and the schema that feature views extend."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice
from typing import ClassVar, NamedTuple, Self

import numpy as np

from lit_ctr.columns import ColumnEncoder, EncodedArrays, FeatureSpec
from lit_ctr.feature_store.key_selection import MIN_CARDINALITY
from lit_ctr.schema import Entity, Field, IdFeature, Schema

FEATURE_VIEW_CLASSES: dict[str, type[FeatureView]] = {}
"""The subclasses of `FeatureView` by `name`, for deserialization."""


class DerivedField(NamedTuple):
    """Model inputs that a feature view adds. They extend the field called `name`, or create it."""

    name: str
    dense_count: int
    """The number of dense values."""
    item_feature: str | None = None
    """For a sequence of ids, the feature whose embedding table it shares and to which it attends."""
    sequence_length: int = 0
    statistic_key: tuple[str, ...] = ()
    """For label statistics, the features that they are grouped by. All values are 0 for an unseen key."""
    count_index: int = 0
    """For label statistics, the index of the dense value that is 0 only for an unseen key."""
    is_online: bool = False
    """For label statistics, whether they are updated between fits."""


class InputBuilder(NamedTuple):
    """The column blocks of a batch before concatenation: the encoded rows' first, then each view's."""

    column_encoder: ColumnEncoder
    ids: list[np.ndarray]
    """Embedding indices, each of shape (rows, columns)."""
    dense: list[np.ndarray]
    """Dense values, each of shape (rows, columns)."""


class FeatureView(ABC):
    """A group of features that is looked up for each row and is saved with the encoder."""

    name: ClassVar[str]
    """The identifier of the class in saved files, and the prefix of its file names."""

    def __init_subclass__(cls) -> None:
        FEATURE_VIEW_CLASSES[cls.name] = cls

    @property
    def column_entities(self) -> Mapping[str, Entity]:
        """The columns that this view knows to identify the user or the item."""
        return {}

    def get_derived_fields(self, feature_spec: FeatureSpec) -> list[DerivedField]:
        """Return the fields that `append_features` appends, in that order."""
        return []

    def append_features(  # noqa: B027
        self, inputs: InputBuilder, encoded: EncodedArrays, held_out: bool | np.ndarray
    ) -> None:
        """Append the values of the derived fields to `inputs`.

        Args:
            inputs: Modified in place.
            encoded: The encoded rows.
            held_out: A flag, or a mask of shape (rows,), of the rows whose labels must be excluded from
                their features.
        """

    def drop_label_statistics(self) -> Self:
        """Return a view with the same fields and without any state that was computed from labels."""
        return self

    @property
    @abstractmethod
    def digest(self) -> str:
        """A content hash that does not depend on the library version that wrote the files."""

    @abstractmethod
    def to_files(self) -> dict[str, bytes]:
        """Serialize the view, as a mapping from file name to content."""

    @classmethod
    @abstractmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        """Deserialize the result of `to_files`."""


def build_schema(
    feature_spec: FeatureSpec, feature_views: Iterable[FeatureView], high_churn_features: Collection[str]
) -> Schema:
    """Build the schema of a batch.

    Args:
        feature_spec: Defines the fields of the input columns.
        feature_views: Their derived fields follow those of `feature_spec`.
        high_churn_features: The id features that have no embeddings.

    Returns:
        The fields, with their column indices in `ids` and `dense`.
    """
    fields = feature_spec.build_fields(high_churn_features)
    field_indices = {name: index for index, name in enumerate(fields)}
    free_id_columns = count(sum(feature.index_count for feature in feature_spec.features))
    free_dense_columns = count(sum(feature.value_count for feature in feature_spec.features))
    derived_columns = []
    for view in feature_views:
        for derived in view.get_derived_fields(feature_spec):
            field = fields.get(derived.name, Field(derived.name))
            if derived.item_feature:
                field = replace(
                    fields[derived.item_feature],
                    name=derived.name,
                    id_columns=tuple(islice(free_id_columns, derived.sequence_length)),
                    attends_to=field_indices[derived.item_feature],
                )
            dense_columns = tuple(islice(free_dense_columns, derived.dense_count))
            fields[derived.name] = replace(field, dense_columns=field.dense_columns + dense_columns)
            derived_columns.append((derived, dense_columns))
    scenario_fields = tuple(field_indices[name] for name in feature_spec.settings.scenario)
    return Schema(
        tuple(fields.values()),
        scenario_fields,
        feature_spec.scenario_names,
        feature_spec.positions,
        tuple(_iter_id_features(feature_spec, derived_columns, high_churn_features)),
    )


def _iter_id_features(
    feature_spec: FeatureSpec,
    derived_columns: Sequence[tuple[DerivedField, tuple[int, ...]]],
    high_churn_features: Collection[str],
) -> Iterator[IdFeature]:
    """Yield the high-cardinality id features, given each derived field with its dense columns.

    High-churn features are excluded: they have no embeddings, and many training rows have a new value.
    """
    if feature_spec.unseen_ids_are_rare:
        return
    for field_index, feature in enumerate(feature_spec.features):
        name = feature.name
        if (
            not feature.is_target_encodable
            or feature_spec.count_vocabulary_indices(feature) < MIN_CARDINALITY
            or name in (*feature_spec.settings.scenario, *high_churn_features)
        ):
            continue
        statistics = [
            (derived, columns) for derived, columns in derived_columns if name in derived.statistic_key
        ]
        count_columns = (
            columns[derived.count_index]
            for derived, columns in statistics
            if derived.statistic_key == (name,)
        )
        yield IdFeature(
            field_index,
            feature_spec.index_columns[name].start,
            statistic_columns=tuple(column for _, columns in statistics for column in columns),
            count_column=next(count_columns, None),
            is_online=any(derived.is_online for derived, _ in statistics),
        )
