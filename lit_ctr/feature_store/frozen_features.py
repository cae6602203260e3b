"""Evaluation with frozen features: the metrics of a model that ingests no events after its fit.

Evaluation rows with timestamps carry their point-in-time features twice. The online variant includes the
earlier rows of the same split. The frozen variant does not. If a group spans several requests, the rows also
carry the variant of `group_features`. The arrays of those two variants have prefixed names. Only this module
defines the prefixes and the metric suffix.
"""

from collections.abc import Mapping

ONLINE_SUFFIX = ""
FROZEN_SUFFIX = "_unfed"
"""The suffix of a metric that is computed with frozen features, such as `test_auc_unfed`."""
GROUPED_SUFFIX = "_grouped"
"""Identifies the features of the online group metrics. No metric has this suffix."""
_PREFIXES = {FROZEN_SUFFIX: "frozen_", GROUPED_SUFFIX: "grouped_"}
_ANY_PREFIX = tuple(_PREFIXES.values())


def mark_variant[Array](suffix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return `arrays` with each key prefixed to identify it as a feature of the variant `suffix`."""
    return {_PREFIXES[suffix] + name: array for name, array in arrays.items()}


def split_feature_variants[Array](arrays: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
    """Split `arrays`, which are encoded rows or a batch, into the variants of their features.

    Returns:
        A complete set of arrays under `ONLINE_SUFFIX`, and one under `FROZEN_SUFFIX` and `GROUPED_SUFFIX`
        if `arrays` has that variant.
    """
    online = {name: array for name, array in arrays.items() if not name.startswith(_ANY_PREFIX)}
    variants = {ONLINE_SUFFIX: online}
    for suffix, prefix in _PREFIXES.items() if len(online) < len(arrays) else ():
        if features := {
            name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)
        }:
            variants[suffix] = online | features
    return variants
