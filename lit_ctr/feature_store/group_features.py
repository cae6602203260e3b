"""Point-in-time features for comparing the rows of one group, as group AUC, NDCG and MRR do.

The candidates of a request are scored from one state. The online features of a longer group, such as a user,
are not: after a click, the user's later rows read a higher rate than the clicked row did. Within the group
the scores are then anticorrelated with the labels, and a good ranker's group AUC can fall below 0.5.

So for these metrics, each aggregate and history of a row is the one that the group read when it first had
that key. The user's features are those of the group's first row, and an item's are those of the time at which
the group first saw it. No row reads a label of its own group, except through the global rate.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from lit_ctr.columns import EncodedArrays
from lit_ctr.columns.hashing import mix_hashes
from lit_ctr.feature_store.aggregate_features import PointInTimeFeatures, compute_membership
from lit_ctr.feature_store.aggregation_config import AggregationConfig
from lit_ctr.feature_store.online_store import OnlineFeatureStore

BLOCK_ROWS = 1 << 16
"""The approximate number of rows per block. A group is never split between blocks."""
_FEATURE_ARRAYS = ("statistics", "history", "history_age")


def find_multi_request_rows(store: OnlineFeatureStore, rows: EncodedArrays) -> np.ndarray:
    """Return a mask of the `rows` in groups that last long enough to read their own labels from `store`."""
    if "group" not in rows:
        return np.zeros(len(rows["time"]), bool)
    groups, group_indices = np.unique(rows["group"], return_inverse=True)
    first_times, last_cutoffs = np.full((2, len(groups)), np.nan)
    np.fmin.at(first_times, group_indices, rows["time"])
    np.fmax.at(last_cutoffs, group_indices, store.compute_cutoffs(rows))
    return (last_cutoffs >= first_times)[group_indices]


def iter_group_features(
    config: AggregationConfig, rows: EncodedArrays
) -> Iterator[tuple[np.ndarray, PointInTimeFeatures]]:
    """Compute the features with which the rows of a group are compared.

    Args:
        config: The layout of the features.
        rows: Encoded rows with `group` and their online features.

    Yields:
        Blocks of indices into `rows`, each with their features.
    """
    order = np.lexsort((rows["time"], rows["group"]))
    groups = rows["group"][order]
    block_starts = np.unique(groups.searchsorted(groups[::BLOCK_ROWS]))
    for start, stop in pairwise([*block_starts, len(order)]):
        indices = order[start:stop]
        features = {name: rows[name][indices] for name in _FEATURE_ARRAYS if name in rows}
        _copy_first_reads(config, features, groups[start:stop], rows["hashes"][indices])
        yield indices, features


def _copy_first_reads(
    config: AggregationConfig, features: PointInTimeFeatures, groups: np.ndarray, hashes: np.ndarray
) -> None:
    """Overwrite each key's `features` with those of its first row in the group. Rows are in time order."""
    group_hashes = mix_hashes(groups.astype(np.uint64))

    def find_first_rows(keys: np.ndarray) -> np.ndarray:
        _, first_rows, inverse = np.unique(keys + group_hashes, return_index=True, return_inverse=True)
        return first_rows[inverse]

    # Views of `statistics`: one for each aggregate, followed by one for each history.
    blocks = np.split(features["statistics"], np.cumsum(config.column_counts)[:-1], axis=1)
    aggregate_keys = config.compute_keys(hashes)
    for block, keys in zip(blocks, aggregate_keys, strict=False):
        block[:] = block[find_first_rows(keys)]
    for index, (entity_column, item_column) in enumerate(config.histories):
        block, first_rows = blocks[len(aggregate_keys) + index], find_first_rows(hashes[:, entity_column])
        for name in features.keys() - {"statistics"}:
            features[name][:, index] = features[name][first_rows, index]
        block[:] = block[first_rows]
        block[:, 0] = compute_membership(features["history"][:, index], hashes[:, item_column])
