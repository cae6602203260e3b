"""Export a model to ONNX with its encoder, and verify the graphs' outputs before saving them."""

import copy
import importlib.util
import logging
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lit_ctr.errors import ModelFolderError, SettingsError
from lit_ctr.feature_store.history_groups import gather_history
from lit_ctr.history_spec import TOP_COUNT, GatheredHistory, HistoryArrays, HistorySpec
from lit_ctr.hub import EXPORT_FORMAT, GRAPH_FILE, ModelDescription, atomic_save, write_model_files
from lit_ctr.hub.manifest import QUERY_GRAPH_FILE
from lit_ctr.nn.embedding import FieldEmbedding
from lit_ctr.nn.erasure import erase_deleted_rows
from lit_ctr.nn.net import CTRNet
from lit_ctr.nn.retrieval import MAX_LOG_GAP, RetrievalNet
from lit_ctr.schema import MISSING_INDEX, OOV_INDEX, PADDING_INDEX, Schema
from lit_ctr.scoring.scorer import INPUT_NAMES, OUTPUT_NAME, Scorer, import_onnxruntime
from lit_ctr.scoring.tower_inputs import UNKNOWN_GAP
from lit_ctr.utils.locations import Location, PathOrURL, parse_location
from lit_ctr.utils.logging import log_info

TOLERANCE = 1e-4
"""float32 rounding alone moves the predictions of a trained attention model by over 1e-5."""
VERIFICATION_BATCH_SIZES = (1, 7, 300)
_EXPORTER_LOGGERS = ("torch.onnx", "onnxscript")
_MAX_QUERY_LENGTH = 50
_ROWS_PER_HISTORY = 3
_EXAMPLE_BATCH_SIZE = 2 * _ROWS_PER_HISTORY
"""It gives every variable dimension a size above 1, which would be specialized as a constant."""


class _Graph(NamedTuple):
    """One ONNX file of an export."""

    file_name: str
    function: Callable[[dict[str, Tensor]], Tensor]
    dynamic_shapes: dict[str, dict[int, Any]]
    """The variable dimensions of each input, by its name."""
    output_name: str
    generate_inputs: Callable[[int], Sequence[np.ndarray]]
    """Maps a batch size to random inputs, in the order of `dynamic_shapes`."""
    get_runner: Callable[[Scorer], Callable[[dict[str, np.ndarray]], np.ndarray]]
    """Returns the function of a `Scorer` that runs the graph."""
    output_scale: float = 1.0
    """The error of an output is relative to this, or to its value if that is larger."""


def export(model: CTRNet | RetrievalNet, folder: PathOrURL) -> Location:
    """Write the directory that `Scorer` loads.

    The graph computes the same values as `predict`, including calibration and the correction for negative
    downsampling. A retriever has one graph for each tower. An existing export is replaced only if the outputs
    match the model's within 1e-4.

    Args:
        model: A trained model or retriever. Its `description`, if it has one, is saved in `config.json`.
        folder: The output directory, as a local path or an fsspec URL.

    Returns:
        The output directory: a `Path` if it is local, and otherwise the URL.
    """
    output_directory, encoder = parse_location(folder), model.require_encoder()
    for module in model.modules():
        if isinstance(module, FieldEmbedding):
            module.require_unsharded("Export")
    erase_deleted_rows(model, encoder)
    import_onnxruntime()  # Verification requires it, so fail before the slow conversion.
    if importlib.util.find_spec("onnxscript") is None:
        raise SettingsError("`export` requires onnxscript. Install lit-ctr with its [export] extra.")
    description = getattr(model, "description", ModelDescription(type(model).__name__, {}, {}))
    if model.device.type != "cpu" or any(weight.dtype != torch.float32 for weight in model.parameters()):
        model = copy.deepcopy(model, {id(encoder): encoder}).cpu().float()
    with atomic_save(output_directory, EXPORT_FORMAT) as staging_directory, model.evaluation_mode():
        graphs = _describe_towers(model) if isinstance(model, RetrievalNet) else [_describe_ranker(model)]
        for graph in graphs:
            _write_graph(_GraphModule(model, graph).eval(), staging_directory / graph.file_name)
        write_model_files(staging_directory, EXPORT_FORMAT, description, encoder.to_files())
        scorer = Scorer(staging_directory, threads=1)
        max_error = float(np.max([_compute_max_error(graph, scorer) for graph in graphs]))
        if not max_error <= TOLERANCE:
            raise ModelFolderError(
                f"The exported graph's predictions differ from the model's by {max_error:.1e}, which exceeds "
                f"the tolerance of {TOLERANCE:.0e}. Nothing was written to {output_directory}."
            )
    log_info(f"Exported to {output_directory}. The maximum error on random inputs is {max_error:.1e}.")
    return output_directory


def _describe_ranker(model: CTRNet) -> _Graph:
    schema = model.require_encoder().schema
    rows, variable = {0: torch.export.Dim("rows")}, torch.export.Dim.DYNAMIC
    shapes = dict.fromkeys(INPUT_NAMES, rows)
    for spec in schema.histories:
        steps = {0: variable, 1: variable} if spec.length > TOP_COUNT else {0: variable}
        history = GatheredHistory(
            items=steps,
            group_ages=steps if spec.has_ages else {0: variable},
            members={0: variable, 1: variable},
            slots=rows,
            table_tokens={0: variable},
            table_values={0: variable},
            target=rows,
        )
        shapes |= zip(spec.get_array_names(GatheredHistory), history, strict=True)
    generate_inputs = partial(_generate_random_batch, schema)
    return _Graph(
        GRAPH_FILE, model.compute_predictions, shapes, OUTPUT_NAME, generate_inputs, attrgetter("forward")
    )


def _describe_towers(model: RetrievalNet) -> list[_Graph]:
    item_fields, query_fields = model.require_encoder().tower_fields
    rows = {0: torch.export.Dim("rows")}
    steps = rows | {1: torch.export.Dim("length")}
    return [
        _Graph(
            GRAPH_FILE,
            lambda inputs: model.item_tower(**inputs),
            {"ids": rows, "dense": rows},
            "item",
            lambda batch_size: _generate_random_batch(item_fields.schema, batch_size)[:2],
            attrgetter("recommender.item_tower"),
        ),
        _Graph(
            QUERY_GRAPH_FILE,
            lambda inputs: model.query_tower(**inputs),
            {"history": steps, "gaps": steps, "segments": steps, "ids": rows, "dense": rows},
            "query",
            partial(_generate_random_queries, query_fields.schema, model.query_tower.dim),
            attrgetter("recommender.query_tower"),
            output_scale=1 / model.query_tower.temperature,
        ),
    ]


class _GraphModule(nn.Module):
    """Exposes the function of `graph`, which runs parts of `model`, for a list of input tensors."""

    def __init__(self, model: nn.Module, graph: _Graph) -> None:
        super().__init__()
        self.model, self.spec = model, graph

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return self.spec.function(dict(zip(self.spec.dynamic_shapes, inputs, strict=True)))


def _write_graph(module: _GraphModule, path: Path) -> None:
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    from lit_ctr.onnx_passes import replace_gathers_with_slices

    # The exporter's warnings concern its internals, and the result is verified afterwards.
    original_levels = {logger: logger.level for logger in map(logging.getLogger, _EXPORTER_LOGGERS)}
    for logger in original_levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module,
                (list(map(torch.tensor, module.spec.generate_inputs(_EXAMPLE_BATCH_SIZE))),),
                input_names=list(module.spec.dynamic_shapes),
                output_names=[module.spec.output_name],
                dynamic_shapes=[list(module.spec.dynamic_shapes.values())],
                custom_translation_table={
                    torch.ops.aten.squeeze.dim: _translate_squeeze,
                    torch.ops.aten.matmul.default: _translate_matmul,
                },
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise ModelFolderError(
            f"The network {type(module.model).__name__} cannot be exported to ONNX: {cause}"
        ) from error
    finally:
        for logger, level in original_levels.items():
            logger.setLevel(level)
    assert program is not None
    replace_gathers_with_slices(program.model)
    ClearMetadataAndDocStringPass()(program.model)  # The metadata has stack traces with local paths.
    program.save(path)


def _translate_squeeze(self: Any, dim: int) -> Any:
    """Translate `aten.squeeze.dim`, which is a no-op unless the size is 1. ONNX's `Squeeze` would fail."""
    from onnxscript import opset18

    axes: Any = [dim]  # onnxscript converts the list to a tensor.
    return opset18.Squeeze(self, axes) if self.shape[dim] == 1 else opset18.Identity(self)


def _translate_matmul(self: Any, other: Any) -> Any:
    """Translate `aten.matmul`, with a vector operand as a one-column matrix.

    onnxruntime multiplies a batch of matrices by that matrix about 300 times faster than by the vector.
    """
    from onnxscript import opset18

    if len(other.shape) > 1 or len(self.shape) < 3:
        return opset18.MatMul(self, other)
    axes: Any = [-1]
    return opset18.Squeeze(opset18.MatMul(self, opset18.Unsqueeze(other, axes)), axes)


def _compute_max_error(graph: _Graph, scorer: Scorer) -> float:
    max_errors = []
    for batch_size in VERIFICATION_BATCH_SIZES:
        inputs = dict(zip(graph.dynamic_shapes, graph.generate_inputs(batch_size), strict=True))
        expected = graph.function({name: torch.tensor(array) for name, array in inputs.items()}).numpy()
        try:
            actual = graph.get_runner(scorer)(inputs)
        except Exception as error:  # onnxruntime's exceptions have no other common base class.
            raise ModelFolderError(
                f"The exported ONNX graph fails in onnxruntime at batch size {batch_size}: {error}"
            ) from error
        scale = np.maximum(expected, graph.output_scale)
        max_errors.append(
            (abs(actual - expected) / scale).max() if actual.shape == expected.shape else np.inf
        )
    return float(np.max(max_errors))


def _generate_random_queries(schema: Schema, dim: int, batch_size: int) -> list[np.ndarray]:
    """Return random inputs of a query tower. The length of the histories is 1 for a batch size of 1."""
    rng = np.random.default_rng(batch_size)
    shape = batch_size, min(2 * batch_size - 1, _MAX_QUERY_LENGTH)
    history = rng.standard_normal((*shape, dim), np.float32) / np.float32(dim**0.5)
    history[::2, 0] = 0
    gaps = np.where(rng.random(shape) < 0.2, UNKNOWN_GAP, rng.uniform(0, 1.1 * MAX_LOG_GAP, shape))
    ids, dense, _ = _generate_random_batch(schema, batch_size)
    return [history, gaps.astype(np.float32), np.zeros(shape, np.int64), ids, dense]


def _generate_random_batch(schema: Schema, batch_size: int) -> list[np.ndarray]:
    """Return random inputs that include out-of-vocabulary ids, missing values, padding and new scenarios."""
    rng = np.random.default_rng(batch_size)
    ids = np.empty((batch_size, schema.id_column_count), np.int32)
    for field in schema.fields:
        shape = (batch_size, len(field.id_columns))
        special_ids = rng.choice(
            [OOV_INDEX, MISSING_INDEX, PADDING_INDEX] if shape[1] > 1 else [OOV_INDEX, MISSING_INDEX], shape
        )
        regular_ids = rng.integers(0, field.size, shape)
        ids[:, list(field.id_columns)] = np.where(rng.random(shape) < 0.2, special_ids, regular_ids)
        if field.attends_to is not None or field.parallel_to is not None:
            history_rows = np.arange(batch_size) // _ROWS_PER_HISTORY
            ids[:, list(field.id_columns)] = ids[history_rows][:, list(field.id_columns)]
    dense = rng.standard_normal((batch_size, schema.dense_count), np.float32)
    scenario = rng.integers(0, len(schema.scenarios) + 1, batch_size)
    histories = (
        array for spec in schema.histories for array in _generate_random_history(spec, batch_size, rng)
    )
    return [ids, dense, scenario, *histories]


def _generate_random_history(
    spec: HistorySpec, batch_size: int, rng: np.random.Generator
) -> GatheredHistory[np.ndarray]:
    """Return random histories, each shared by `_ROWS_PER_HISTORY` rows, with padding and missing values."""
    table_size = 10
    tokens = rng.integers(0, 4, (table_size, spec.token_count), np.int32)
    tokens[0], tokens[:, 0] = 0, np.arange(table_size)
    values = rng.standard_normal((table_size, spec.value_count), np.float32) / np.float32(
        spec.value_count**0.5
    )
    values[0] = 0
    rows = np.sort(rng.integers(-table_size, table_size, (batch_size, spec.length), np.int32).clip(0))
    rows[:2, -TOP_COUNT - 1 :] = [[1], [2]][:batch_size]
    ages = (
        rng.random(rows.shape, np.float32) * (rows != 0) if spec.has_ages else np.zeros((batch_size, 1), "f4")
    )
    indices = np.arange(batch_size) // _ROWS_PER_HISTORY
    history = HistoryArrays(rows[indices], ages[indices], rng.choice(tokens, batch_size))
    return gather_history(history, lambda row_indices: (tokens[row_indices], values[row_indices]))
