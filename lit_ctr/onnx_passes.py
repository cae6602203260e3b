"""A rewrite of an exported graph that avoids onnxruntime's slowest way to copy columns."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

MIN_MEAN_RUN_LENGTH = 6
"""From this many consecutive indices per run, a `Slice` per run and a `Concat` are faster than a `Gather`."""


def replace_gathers_with_slices(model: ir.Model) -> None:
    """Replace each `Gather` of constant, mostly consecutive columns in `model` with slices, in place.

    onnxruntime gathers along the last axis one element at a time, which is ten times slower than slicing.
    """
    for node in list(model.graph):
        if node.op_type != "Gather":
            continue
        data, index_value = node.inputs
        assert data is not None
        assert index_value is not None
        axis, tensor = node.attributes.get_int("axis", 0), ir.convenience.get_const_tensor(index_value)
        if not axis or tensor is None or len(tensor.shape) > 1:
            continue
        indices = tensor.numpy().reshape(-1)
        runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
        if not len(indices) or indices.min() < 0 or len(runs) > max(len(indices) // MIN_MEAN_RUN_LENGTH, 1):
            continue
        new_nodes = list(_create_slice_nodes(data, axis, runs, keeps_axis=len(tensor.shape) == 1))
        ir.convenience.replace_nodes_and_values(
            model.graph, node, [node], new_nodes, node.outputs, new_nodes[-1].outputs
        )
    NameFixPass()(model)
    RemoveUnusedNodesPass()(model)


def _create_slice_nodes(
    data: ir.Value, axis: int, runs: list[np.ndarray], keeps_axis: bool
) -> Iterator[ir.Node]:
    """Yield the nodes that select the index `runs` along `axis` of `data`. The last one has the result."""
    yield (axes := _create_constant(axis))
    parts = []
    for run in runs:
        if data.shape is not None and data.shape[axis] == len(run):
            yield (result := ir.node("Identity", [data]))
        else:
            yield from (bounds := [_create_constant(int(run[0])), _create_constant(int(run[-1]) + 1)])
            yield (result := ir.node("Slice", [data, *(node.outputs[0] for node in (*bounds, axes))]))
        parts.append(result.outputs[0])
    if len(parts) > 1:
        yield ir.node("Concat", parts, {"axis": axis})
    if not keeps_axis:
        yield ir.node("Squeeze", [parts[0], axes.outputs[0]])


def _create_constant(value: int) -> ir.Node:
    return ir.node("Constant", [], {"value": ir.tensor(np.array([value], np.int64))})
