"""Label validation before a fit: constant labels, conditional labels and target leakage.

Each leakage test has an effect size threshold and a sample size requirement, so that it does not report a
valid predictor because of sampling error.
"""

import json
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from lit_ctr.columns import Column, EncodedArrays
from lit_ctr.data.conditional_labels import check_conditional_labels
from lit_ctr.data.leakage.class_separation import find_class_separation
from lit_ctr.data.leakage.derived_columns import find_derived_columns
from lit_ctr.data.leakage.entity_differences import EntityDifferences
from lit_ctr.data.leakage.entity_totals import aggregate_by_entity, find_inclusive_totals
from lit_ctr.data.leakage.history_membership import find_clicked_items_in_history
from lit_ctr.data.leakage.leakage_finding import LeakageFinding
from lit_ctr.data.records import MemmapTable, concatenate_chunks, select_rows
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError
from lit_ctr.sources import Source

MIN_ROW_COUNT = 200
"""The minimum row count for the leakage tests. Below it, a column can separate the labels by chance."""
SAMPLE_SIZE = 20_000
MAX_REREAD_ROWS = 100_000


def check_labels(splits: Sequence[MemmapTable], encoder: Encoder, source: Source, row_count: float) -> None:
    """Raise `DataError` for a constant label, a violated conditional label, or target leakage.

    Args:
        splits: The training rows, then any validation rows that were split off from them.
        encoder: The encoder that encoded `splits`.
        source: The rows of all `splits`.
        row_count: The number of impressions in `source`.
    """
    settings, train = encoder.settings, splits[0]
    rate = train.label_summary.label_means[0]
    if rate == 0 or (rate == 1 and not settings.amounts):
        raise DataError(
            f"{source.name}: column {settings.labels[0]!r} is {rate:.0f} in every training row. The label "
            "needs both classes: check that the clicks were joined to the impressions."
        )
    sample = unsplit_sample = train.sample(SAMPLE_SIZE)
    # A split divides the weights and counts of aggregated rows, which hides their exact relations.
    if settings.impressions or (settings.weight and (np.nan_to_num(sample["label"]) % 1).any()):
        unsplit_sample = _read_sample(source, encoder)
    if settings.given:
        check_conditional_labels(
            [unsplit_sample] if settings.impressions else train.iter_chunks(), settings, source.name
        )
    if row_count < MIN_ROW_COUNT:
        return

    entities = aggregate_by_entity(splits, sample, encoder)
    differences = EntityDifferences(train, encoder.feature_spec)
    evidence = {
        label: _select_evidence(
            [
                *find_class_separation(train, encoder, label_index),
                *find_derived_columns(unsplit_sample, encoder, label_index),
                *find_inclusive_totals(entities, label_index),
                *differences.find_leaks(label_index),
                *find_clicked_items_in_history(sample, encoder, label_index),
            ],
            encoder,
        )
        for label_index, label in enumerate(settings.labels)
    }
    if any(evidence.values()):
        raise DataError(f"{source.name}: {_format_leakage_message(evidence, encoder)}")


def check_list_histories(train: MemmapTable, encoder: Encoder, source: Source) -> None:
    """Raise `DataError` if a list history includes the clicks of `train`, the rows of an incremental fit.

    Unlike a column that leaks by its definition, a user table can start to leak whenever it is refreshed.
    """
    if not encoder.preprocessor.item_histories:
        return
    sample = train.sample(SAMPLE_SIZE)
    for label_index, label in enumerate(encoder.settings.labels):
        findings = find_clicked_items_in_history(sample, encoder, label_index)
        for column, reason in _select_evidence(findings, encoder).items():
            raise DataError(
                f"{source.name}: target leakage: the label {label!r} leaks through column {column!r} "
                f"({reason}). Pass the lists as they were before these rows, in `tables` or as a column of "
                "the rows. If they were, skip this check with `insist=True` (--data.insist true)."
            )


def _read_sample(source: Source, encoder: Encoder) -> EncodedArrays:
    """Encode up to `SAMPLE_SIZE` random rows from approximately the first `MAX_REREAD_ROWS` of `source`."""
    chunks, row_count = [], 0
    for encoded in encoder.preprocessor.transform(source, labeled=True):
        chunks.append(encoded)
        row_count += len(encoded["label"])
        if row_count >= MAX_REREAD_ROWS:
            break
    return select_rows(
        concatenate_chunks(chunks), np.random.default_rng(0).permutation(row_count)[:SAMPLE_SIZE]
    )


def _select_evidence(findings: Iterable[LeakageFinding], encoder: Encoder) -> dict[str, str]:
    """Return the evidence of `findings` by undeclared column, or an empty dict if none of them is fatal.

    For each column, a fatal finding takes precedence.
    """
    declared_columns = encoder.settings.declared_columns
    findings = [finding for finding in findings if finding.column not in declared_columns]
    evidence: dict[str, str] = {}
    if any(finding.is_fatal for finding in findings):
        for finding in sorted(findings, key=lambda finding: not finding.is_fatal):
            evidence.setdefault(finding.column, finding.evidence)
    return evidence


def _format_leakage_message(evidence: Mapping[str, Mapping[str, str]], encoder: Encoder) -> str:
    """Format `evidence` by label and column, followed by the options that ignore or keep those columns."""
    settings = encoder.settings
    descriptions = [
        f"the label {label!r} leaks through "
        + ", ".join(f"column {column!r} ({reason})" for column, reason in by_column.items())
        for label, by_column in evidence.items()
        if by_column
    ]
    columns = list(dict.fromkeys(column for by_column in evidence.values() for column in by_column))
    keep_options: dict[str, list[str]] = {}
    for column in columns:
        for option in _get_declaring_options(
            [feature for feature in encoder.feature_spec.features if feature.column == column]
        ):
            keep_options.setdefault(option, [*getattr(settings, option)]).append(column)
    return (
        f"target leakage: {'; '.join(descriptions)}.\n"
        "To ignore these columns, if their values are unknown at the time of the impression:\n"
        f"{_format_options({'ignore': [*settings.ignore, *columns]})}\n"
        "  An outcome that is too rare to detect would remain an input, so it is safer to list the inputs in "
        "`features` (--data.features).\n"
        "To keep them, if their values are known by then, declare their types:\n"
        f"{_format_options(keep_options)}"
    )


def _get_declaring_options(features: Collection[Column]) -> list[str]:
    """Return the names of the options that explicitly declare the inferred types of `features`."""
    return list(dict.fromkeys(feature.option or "categorical" for feature in features))


def _format_options(options: Mapping[str, Sequence[str]]) -> str:
    values = {option: json.dumps(columns, ensure_ascii=False) for option, columns in options.items()}
    arguments = ", ".join(f"{option}={value}" for option, value in values.items())
    flags = " ".join(f"--data.{option} {shlex.quote(value)}" for option, value in values.items())
    return f"  Python:       {arguments}\n  Command line: {flags}"
