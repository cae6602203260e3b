"""Parsing of the columns that are not model inputs: labels, weights, groups and positions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import TopologicalSorter

import numpy as np
import polars as pl

from lit_ctr.columns.categorical import hash_tokens
from lit_ctr.columns.hashing import HashTable, compute_stable_hashes
from lit_ctr.columns.parsing import (
    MAX_FLOAT32,
    InvalidValueError,
    NumberFormat,
    is_missing_text,
    parse_numbers,
    raise_on_invalid,
    read_column,
    to_id_text,
    to_text,
)
from lit_ctr.columns.settings import EncoderSettings
from lit_ctr.sources import Chunk, Source

POSITION_FORMAT = NumberFormat(decimal_comma=False)
_GROUP_FORMAT = NumberFormat(decimal_comma=False, dotted_ids=True)

_BOOLEAN_LABELS = {"yes": "1", "true": "1", "no": "0", "false": "0"}
_INVALID_LABEL_MESSAGE = (
    "is not a label. A label is 0/1, -1/1, true/false, yes/no or a probability, and may be missing only in "
    "multi-task data. For click counts set `impressions`; for a continuous label add the column to `amounts`"
)
_MIN_ROWS_FOR_CLASS_WEIGHTS = 100
_SCALE_SAMPLE_SIZE = 200_000


def read_targets(chunk: Chunk, settings: EncoderSettings) -> dict[str, np.ndarray]:
    """Parse the labels and the sample weights.

    Args:
        chunk: The raw rows.
        settings: The label and weight columns.

    Returns:
        `label` of shape (rows, labels), and if `settings` has weight columns, `weight` of shape (rows,).
    """
    impressions = _read_impressions(chunk, settings.impressions) if settings.impressions else None
    labels = [_read_label(chunk, column, settings, impressions) for column in settings.labels]
    if settings.given:
        labels = _fill_conditional_labels(dict(zip(settings.labels, labels, strict=True)), settings.given)
    targets = {"label": np.stack(labels, axis=1).astype(np.float32)}
    return targets | {"weight": read_row_weights(chunk, settings)} if settings.weight_columns else targets


def find_positive_rows(chunk: Chunk, column: str) -> np.ndarray:
    """Return a mask of the rows whose valid label `column` is above 0: a click, a count or an amount."""
    with read_column(chunk, column) as values:
        return _parse_binary_label(values, set()) > 0


def _fill_conditional_labels(
    labels: Mapping[str, np.ndarray], parents: Mapping[str, str]
) -> list[np.ndarray]:
    """Replace a missing conditional label by 0 wherever its parent label is 0, which determines its value.

    Otherwise, those rows would be masked out of the loss, which would then estimate the conditional rate
    instead of the rate over all impressions. `parents` are filled first, so that zeros propagate.
    """
    filled_labels = dict(labels)
    for label in TopologicalSorter({label: [parent] for label, parent in parents.items()}).static_order():
        if label in parents:
            is_implied = np.isnan(labels[label]) & (filled_labels[parents[label]] == 0)
            filled_labels[label] = np.where(is_implied, 0, labels[label])
    return list(filled_labels.values())


def _read_label(
    chunk: Chunk, column: str, settings: EncoderSettings, impressions: np.ndarray | None
) -> np.ndarray:
    """Parse the label `column`, and divide it by `impressions` if those are given."""
    is_continuous, allow_missing = column in settings.amounts, len(settings.labels) > 1
    with read_column(chunk, column) as values:
        if impressions is None and not is_continuous:
            numbers = _parse_binary_label(values, set())
            is_invalid = ~((numbers >= 0) & (numbers <= 1) | (numbers == -1))
            if is_invalid.any():
                is_allowed = allow_missing & is_missing_text(to_text(values)).to_numpy()
                raise_on_invalid(is_invalid & ~is_allowed, values, _INVALID_LABEL_MESSAGE)
            return numbers.clip(min=0)
        if is_continuous:
            numbers = _parse_non_negative(
                values, "continuous label", chunk.comma_may_be_decimal, allow_missing
            )
        else:
            numbers = _parse_non_negative(values, "count", None, allow_missing)
        if impressions is None:
            return numbers
        exceeds_impressions = (numbers > impressions) & (not is_continuous or impressions == 0)
        raise_on_invalid(
            exceeds_impressions, values, f"exceeds the impression count in column {settings.impressions!r}"
        )
    return numbers / impressions.clip(min=1)


def _parse_binary_label(values: pl.Series, seen_classes: set[int]) -> np.ndarray:
    """Parse `values` as numbers or booleans, with NaN otherwise, and add their classes to `seen_classes`."""
    if not (values.dtype.is_numeric() or values.dtype == pl.Boolean):
        values = to_text(values)
    parsed = values.cast(pl.Float64, strict=False)
    if parsed.null_count() > values.null_count():
        text = values.str.strip_chars().str.to_lowercase().replace(_BOOLEAN_LABELS)
        parsed = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    numbers = parsed.to_numpy()
    # A soft label between 0 and 1 counts as both classes.
    class_masks = {-1: numbers == -1, 0: (numbers >= 0) & (numbers < 1), 1: numbers > 0}
    seen_classes.update(label for label, mask in class_masks.items() if mask.any())
    if len(seen_classes) == 3:
        raise InvalidValueError(
            -1, "occurs together with 0 and 1, but a label has two classes. Use either 0/1 or -1/1"
        )
    return numbers


def check_binary_labels(chunks: Iterable[Chunk], settings: EncoderSettings) -> Iterator[Chunk]:
    """Yield `chunks` unchanged, and raise `DataError` once -1, 0 and 1 have all occurred in one label."""
    binary_labels = () if settings.impressions else set(settings.labels) - set(settings.amounts)
    classes_by_label: dict[str, set[int]] = {column: set() for column in binary_labels}
    for chunk in chunks:
        for column, seen_classes in classes_by_label.items():
            with read_column(chunk, column) as values:
                _parse_binary_label(values, seen_classes)
        yield chunk


def _parse_non_negative(
    values: pl.Series, role: str, decimal_comma: bool | None, allow_missing: bool = False
) -> np.ndarray:
    """Parse `values` as finite, non-negative numbers. `role` names them in the error message."""
    numbers = parse_numbers(values, NumberFormat(decimal_comma)).to_numpy()
    is_valid = (numbers >= 0) & (numbers <= MAX_FLOAT32) | allow_missing & np.isnan(numbers)
    raise_on_invalid(~is_valid, values, f"is not a valid {role}. Use a finite, non-negative number")
    return numbers


def compute_label_scales(label: np.ndarray, settings: EncoderSettings) -> tuple[float, ...]:
    """Compute the scales for `normalize_labels`.

    Args:
        label: The labels, of shape (rows, labels).
        settings: The encoder settings, whose `amounts` field lists the continuous labels.

    Returns:
        The median positive value of each continuous label, and 0 for each binary label.
    """
    sample = label[:: 1 + len(label) // _SCALE_SAMPLE_SIZE].reshape(-1, len(settings.labels))
    scales = []
    for column, values in zip(settings.labels, sample.T, strict=True):
        if column in settings.amounts:
            positive_values = values[values > 0]
            scales.append(float(np.median(positive_values)) if len(positive_values) else 1.0)
        else:
            scales.append(0.0)
    return tuple(scales)


def normalize_labels(label: np.ndarray, scales: Sequence[float]) -> np.ndarray:
    """Map each continuous label y to y / (y + scale).

    Args:
        label: The labels, of shape (rows, labels).
        scales: The result of `compute_label_scales`.

    Returns:
        Values from 0 to 1, or NaN for a missing label, of shape (rows, labels).
    """
    labels, scale_array = label.reshape(-1, len(scales)), np.array(scales, np.float32)
    return labels / np.where(scale_array > 0, labels + scale_array, 1) if scale_array.any() else labels


def read_row_weights(chunk: Chunk, settings: EncoderSettings) -> np.ndarray:
    """Return the product of the `weight` and `impressions` columns of `chunk`, of shape (rows,)."""
    weights = np.ones(len(chunk.frame))
    if settings.weight:
        with read_column(chunk, settings.weight) as values:
            weights *= _parse_non_negative(values, "weight", chunk.comma_may_be_decimal)
    if settings.impressions:
        weights *= _read_impressions(chunk, settings.impressions)
    return weights.clip(max=MAX_FLOAT32).astype(np.float32)


def _read_impressions(chunk: Chunk, column: str) -> np.ndarray:
    with read_column(chunk, column) as values:
        impressions = _parse_non_negative(values, "count", None)
        raise_on_invalid(
            impressions % 1 > 0, values, "is not an integer. Do not use a point as the thousands separator"
        )
    return impressions


def read_groups(chunk: Chunk, column: str) -> np.ndarray:
    """Hash the values of `column` to int64 group ids of shape (rows,). No vocabulary is needed."""
    with read_column(chunk, column) as values:
        return hash_tokens(to_id_text(values), _GROUP_FORMAT).view(np.int64)


def read_positions(positions: Sequence[str], chunk: Chunk, column: str) -> np.ndarray:
    """Return the 1-based index in `positions` of each value of `column`, or 0 for any other value."""
    with read_column(chunk, column) as values:
        hashes = hash_tokens(to_id_text(values), POSITION_FORMAT)
    return HashTable(compute_stable_hashes(positions)).find(hashes).astype(np.int32)


def weights_to_row_counts(weights: np.ndarray) -> np.ndarray:
    """Round `weights` to int64 row counts, with a minimum of 1 for a positive weight."""
    return np.maximum(np.rint(weights.clip(max=2**32)), weights > 0).astype(np.int64)


def is_class_weighted(source: Source, settings: EncoderSettings) -> bool:
    """Return whether the first label determines the weight in `source`, as after negative downsampling."""
    if not settings.weight or settings.impressions:
        return False
    label_weight_pairs, row_count, label_column = set(), 0, settings.labels[0]
    for chunk in source.chunks([label_column, settings.weight]):
        labels = np.nan_to_num(_read_label(chunk, label_column, settings, None))
        frame = pl.DataFrame([labels, read_row_weights(chunk, settings)], orient="col")
        label_weight_pairs.update(frame.unique().rows())
        row_count += len(labels)
        if len(label_weight_pairs) > 2:
            return False
    distinct_counts = [len(set(values)) for values in zip(*label_weight_pairs, strict=True)]
    return row_count >= _MIN_ROWS_FOR_CLASS_WEIGHTS and distinct_counts == [2, 2]
