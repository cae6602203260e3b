import numpy as np
import onnx_ir as ir
import pytest

from lit_ctr.onnx_passes import replace_gathers_with_slices
from lit_ctr.scoring.scorer import import_onnxruntime

pytestmark = pytest.mark.requires_onnxruntime

COLUMN_COUNT = 20


@pytest.mark.parametrize(
    ("indices", "is_replaced"),
    [
        (list(range(COLUMN_COUNT)), True),
        ([*range(12, 20), *range(3, 12)], True),
        ([4], True),
        (4, True),
        ([1, 5, 3], False),
        ([-2, -1], False),
        ([[1, 2]], False),
    ],
    ids=str,
)
def test_consecutive_columns_are_sliced_with_the_same_result(indices, is_replaced):
    data = ir.val("data", ir.DataType.FLOAT, ["rows", COLUMN_COUNT])
    constant = ir.val("indices", const_value=ir.tensor(np.array(indices), name="indices"))
    node = ir.node("Gather", [data, constant], {"axis": 1}, outputs=[ir.val("result", ir.DataType.FLOAT)])
    graph = ir.Graph(
        [data], node.outputs, nodes=[node], initializers=[constant], opset_imports={"": 20}, name="gather"
    )
    replace_gathers_with_slices(model := ir.Model(graph, ir_version=10))
    assert all(node.op_type != "Gather" for node in graph) == is_replaced
    session = import_onnxruntime().InferenceSession(ir.to_proto(model).SerializeToString())
    values = np.random.default_rng(0).random((3, COLUMN_COUNT), np.float32)
    np.testing.assert_array_equal(session.run(None, {"data": values})[0], values[:, indices], strict=True)
