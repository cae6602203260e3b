"""Explain a trained model on a sample of rows, as tables by column and field. Does not import Lightning."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from lit_ctr.columns import EncodedArrays
from lit_ctr.data.pipeline import DataPipeline
from lit_ctr.data.records import MemmapTable, select_rows
from lit_ctr.encoder import Encoder
from lit_ctr.errors import DataError, SettingsError
from lit_ctr.explain import diagnostics
from lit_ctr.explain.partial_dependence import compute_partial_dependence
from lit_ctr.explain.permutation import BATCH_SIZE, PermutationExplainer
from lit_ctr.feature_store.frozen_features import ONLINE_SUFFIX, split_feature_variants
from lit_ctr.nn import CrossStack, CTRNet, Embedded, GatedCrossStack, NetworkEnsemble
from lit_ctr.scoring import iter_batches
from lit_ctr.sources import ReadOptions, Rows, Source, open_source
from lit_ctr.sources.source import format_names

DEFAULT_MAX_ROWS = 10_000
MAX_ROW_GATE_ROWS = 100
ATTENTION_BATCH_SIZE = 128
"""Bounds the memory of the attention maps, which have layers × heads × fields² elements per row."""


@dataclass(frozen=True)
class Explanation:
    """Tables in long format. A table is None if the model has no such layer or column.

    Rows, layers and heads are numbered from 1.
    """

    rows: int
    """The sample size."""
    importance: pl.DataFrame
    interactions: pl.DataFrame
    cross_strength: pl.DataFrame | None = None
    gates: pl.DataFrame | None = None
    bit_gates: pl.DataFrame | None = None
    row_gates: pl.DataFrame | None = None
    """Covers the first input rows, as does `row_bit_gates`. The other gate tables are sample means."""
    row_bit_gates: pl.DataFrame | None = None
    attention: pl.DataFrame | None = None
    attention_differences: pl.DataFrame | None = None
    partial_dependence: pl.DataFrame | None = None

    def __repr__(self) -> str:
        lines = [
            f"  .{name}: {table.height:,} rows of {', '.join(table.columns)}"
            for name, table in vars(self).items()
            if isinstance(table, pl.DataFrame)
        ]
        return "\n".join([f"Explanation of {self.rows:,} rows", *lines])


def explain(
    model: CTRNet,
    rows: Rows,
    max_rows: int = DEFAULT_MAX_ROWS,
    seed: int = 0,
    options: ReadOptions | None = None,
    label: str | None = None,
) -> Explanation:
    """Compute permutation importance, pairwise interactions, partial dependence and layer diagnostics.

    Args:
        model: A trained model.
        rows: Held-out rows, in any form that `predict` accepts. Label columns are optional.
        max_rows: The sample size. A larger input is sampled uniformly.
        seed: Seeds the sample and the permutation.
        options: Parsing options for text files.
        label: The label to explain. Defaults to the model's first label.

    Returns:
        The tables of the explanation.

    Raises:
        DataError: If the sample has one row, or all its rows have the same features.
    """
    records = encode_source(model.require_encoder(), open_source(rows, options))
    return explain_records(model, records, max_rows, seed, label)


def encode_source(encoder: Encoder, source: Source) -> MemmapTable:
    """Encode `source`. Labeled rows use point-in-time features, which prevents target leakage."""
    if any(map(source.resolve_column, encoder.settings.labels)):
        return DataPipeline({"test": source}).require_split("test", encoder)
    return DataPipeline({"predict": source}).require_split("predict", encoder)


def explain_records(
    model: CTRNet, records: MemmapTable, max_rows: int, seed: int, label: str | None
) -> Explanation:
    """Run `explain` on rows from `encode_source`."""
    encoder = model.require_encoder()
    if max_rows < 2:
        raise SettingsError(f"`max_rows` must be at least 2, got {max_rows}.")
    if seed < 0:
        raise SettingsError(f"`seed` must be non-negative, got {seed}.")
    label_index = encoder.settings.get_label_index(label)
    sample_size = min(max_rows, len(records))
    row_indices = np.random.default_rng(seed).choice(len(records), sample_size, replace=False)
    sample = split_feature_variants(records.take(row_indices))[ONLINE_SUFFIX]
    if "weight" in sample and not sample["weight"].any():
        raise DataError(
            f"The weight column {format_names(encoder.settings.weight_columns)} is 0 in every row of the "
            "sample. Pass rows with positive weights."
        )
    explainer = PermutationExplainer(model, sample, label_index)
    if not explainer.has_varying_inputs():
        cause = f"all {sample_size:,} sampled rows have the same model inputs"
        raise DataError(
            "Permutation importance swaps values between rows, but "
            f"{'`rows` has only 1 row' if sample_size == 1 else cause}. Pass `rows` with different feature "
            f"values{f', or increase max_rows={max_rows}' if sample_size < len(records) else ''}."
        )

    # Layers do not correspond across the members of an ensemble, so the diagnostics are the first member's.
    ensemble = model.network if isinstance(model.network, NetworkEnsemble) else None
    network = ensemble.members[0] if ensemble else model.network

    def embed_batches(encoded: EncodedArrays, batch_size: int = BATCH_SIZE) -> Iterator[Embedded]:
        for batch in iter_batches(encoder, encoded, batch_size):
            embedded = model.embed(model.to_tensors(batch))
            yield ensemble.split_inputs(embedded)[0] if ensemble else embedded

    field_names = [field.name for field in encoder.schema.fields]
    layout = diagnostics.FieldLayout(field_names, model.member_shape.widths)
    cross = getattr(network, "cross", None)
    with model.evaluation_mode():
        tables = {"importance": explainer.compute_importance()}
        tables["interactions"] = explainer.compute_interactions(tables["importance"])
        if isinstance(cross, CrossStack):
            embeddings = [batch.flat for batch in embed_batches(sample)]
            tables["cross_strength"] = diagnostics.compute_cross_strength(cross, layout, embeddings)
        if isinstance(cross, GatedCrossStack):
            first_rows = next(embed_batches(select_rows(records.columns, slice(MAX_ROW_GATE_ROWS)))).flat
            tables["gates"], tables["bit_gates"] = diagnostics.compute_mean_gates(cross, layout, embeddings)
            row_tables = diagnostics.compute_row_gates(cross, layout, first_rows)
            tables["row_gates"], tables["row_bit_gates"] = row_tables
        if compute_attention_maps := getattr(network, "compute_attention_maps", None):
            maps = map(compute_attention_maps, embed_batches(sample, ATTENTION_BATCH_SIZE))
            scenario_ids, scenario_names = sample["scenario"], encoder.schema.scenarios
            tables["attention"] = diagnostics.compute_mean_attention(
                layout, maps, scenario_ids, scenario_names
            )
            tables["attention_differences"] = diagnostics.compute_attention_differences(tables["attention"])
    partial_dependence = compute_partial_dependence(
        model, sample, tables["importance"]["column"], label_index
    )
    return Explanation(sample_size, partial_dependence=partial_dependence, **tables)
