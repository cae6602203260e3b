"""A synthetic multi-task dataset with timestamps and a feature table, and an untrained ONNX export for it."""

from dataclasses import replace
from functools import cache

import numpy as np
import onnx

from lit_ctr import hub
from lit_ctr.columns import EncoderSettings
from lit_ctr.data.synthetic import synthetic_clicks, synthetic_tables
from lit_ctr.encoder import Encoder
from lit_ctr.scoring.drift import compute_training_flag_rates
from lit_ctr.scoring.online_state import OnlineState
from lit_ctr.sources import open_source

LABELS = ["click", "like", "watch_seconds"]
OUTPUTS = ["probability_click", "probability_like", "expected_watch_seconds"]
DATA_OPTIONS = {
    "label": LABELS,
    "amounts": ["watch_seconds"],
    "time": "time",
    "history": {"user_id": "item_id"},
    "group": "request_id",
    "ignore": ["request_id"],
}
_COLUMNS = ["time", "request_id", "user_id", "item_id", "device", "price", *LABELS]


@cache
def make_day_frame(day_index, row_count=3000):
    return synthetic_clicks(
        row_count, seed=day_index, days=range(day_index, day_index + 1), feed=True
    ).frame.select(_COLUMNS)


def make_feature_tables():
    return {"user_id": synthetic_tables(days=range(1))["user_id"]}


def to_json_rows(rows):
    return rows.cast({"time": str}).to_dicts()


@cache
def build_encoder_files(**options):
    source = open_source(make_day_frame(0))
    table_sources = {key: open_source(rows) for key, rows in make_feature_tables().items()}
    encoder = Encoder.fit(source, EncoderSettings(**DATA_OPTIONS | options), tables=table_sources)
    encoded = next(encoder.preprocessor.transform(source, labeled=True))
    encoder = replace(
        encoder.fit_statistics(encoded), training_flag_rates=compute_training_flag_rates(encoder, encoded)
    )
    state = OnlineState(encoder)
    if state.accepts_events:
        state.observe(source)
    return state.encoder.to_files()


def write_export(directory, seed=0):
    return write_linear_export(directory, build_encoder_files(), seed)


def write_linear_export(directory, encoder_files, seed):
    """Write an export of a random linear model, in which every output depends on every input."""
    encoder, rng = Encoder.from_files(encoder_files), np.random.default_rng(seed)
    schema, output_count = encoder.schema, len(encoder.outputs)
    id_count, dense_count = schema.id_column_count, schema.dense_count
    weights = ", ".join(map(str, rng.normal(0, 0.05, (id_count + dense_count) * output_count).round(4)))
    graph = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 20]>
        linear (int32[n, {id_count}] ids, float[n, {dense_count}] dense, int64[n] scenario)
            => (float[n, {output_count}] probability)
        <float[{id_count + dense_count}, {output_count}] weights = {{{weights}}}> {{
            float_ids = Cast<to = 1>(ids)
            bounded_ids = Sin(float_ids)
            inputs = Concat<axis = 1>(bounded_ids, dense)
            logits = MatMul(inputs, weights)
            probability = Sigmoid(logits)
        }}""")
    with hub.atomic_save(directory, hub.EXPORT_FORMAT) as staging_directory:
        (staging_directory / hub.GRAPH_FILE).write_bytes(graph.SerializeToString())
        description = hub.ModelDescription("Linear", {}, {})
        hub.write_model_files(staging_directory, hub.EXPORT_FORMAT, description, encoder_files)
    return directory
