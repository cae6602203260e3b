"""Detection of duplicate rows, which leak labels if they are in both the training and the validation set."""

from collections.abc import Sequence

import numpy as np

from lit_ctr.data.records import MemmapTable, get_labels_and_weights

DUPLICATE_SAMPLE_SIZE = 200_000


def estimate_duplication_factor(tables: Sequence[MemmapTable]) -> float | None:
    """Estimate the mean number of occurrences of a distinct row of `tables`.

    Duplicates have equal labels. Separate impressions with equal inputs have independent labels, so the label
    variance among them is close to that of the full dataset.

    Returns:
        The duplication factor, or None if rows with equal inputs are separate impressions, as in a dataset
        with only low-cardinality features.
    """
    # Sampling by row hash selects either all or none of the rows with equal inputs.
    modulus = np.uint64(1 + sum(map(len, tables)) // DUPLICATE_SAMPLE_SIZE)
    samples = []
    for table in tables:
        for chunk in table.iter_chunks():
            mask = chunk["key"] % modulus == 0
            labels, weights = get_labels_and_weights(chunk)
            samples.append((chunk["key"][mask], labels[mask], weights[mask]))
    row_hashes, labels, weights = map(np.concatenate, zip(*samples, strict=True))
    if len(row_hashes) < DUPLICATE_SAMPLE_SIZE / 100 and modulus > 1:
        return None  # There are too few distinct rows for the sample to represent them.

    group_indices = np.unique(row_hashes, return_inverse=True)[1]
    impression_counts = np.bincount(group_indices, weights)
    click_counts = np.bincount(group_indices, weights * labels)
    click_rate = click_counts.sum() / (impression_counts.sum() or 1)
    is_repeated = impression_counts >= 2
    impressions, clicks = impression_counts[is_repeated], click_counts[is_repeated]
    within_group_variance = (clicks * (impressions - clicks) / (impressions - 1)).sum()
    total_variance = impressions.sum() * click_rate * (1 - click_rate)
    # From 10 rows per group, a low variance increasingly indicates predictive inputs and not duplication.
    max_variance_ratio = np.interp(impression_counts.mean(), [10, 50], [0.7, 0.2])
    if within_group_variance > total_variance * max_variance_ratio:
        return None
    return len(row_hashes) / len(impression_counts)


def find_duplicated_val_rows(train: MemmapTable, val: MemmapTable) -> np.ndarray:
    """Return a boolean mask of the rows of `val` whose inputs equal those of a row of `train`."""
    val_hashes, inverse = np.unique(val.columns["key"], return_inverse=True)
    is_duplicate = np.zeros(len(val_hashes), bool)
    for chunk in train.iter_chunks():
        train_hashes = np.sort(chunk["key"])  # Sorted queries have better CPU cache locality.
        indices = val_hashes.searchsorted(train_hashes).clip(max=len(val_hashes) - 1)
        is_duplicate[indices[val_hashes[indices] == train_hashes]] = True
    return is_duplicate[inverse]
