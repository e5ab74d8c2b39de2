"""A model's files are read once, and what follows from them is cached by their content."""

import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import loopwright as lw
from loopwright.bridges.onnx.wire import without_weights
from tests.graph.support import assert_close, normal

X = normal(3, 512)
WARM = """
import sys, numpy as np, loopwright as lw
(y,) = lw.from_onnx(sys.argv[1]).compile().run([np.ones((7, 512), np.float32)])
print(y[6, 0], "onnx" in sys.modules)
"""


def saved(path, weights, external=False):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 20]>'
        "f (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }"
    )
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))  # large enough to map
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location="data")
    return path


@pytest.mark.parametrize("external", [False, True])
def test_a_graph_keeps_its_weights_when_the_files_change_and_a_new_one_sees_that(
    tmp_path, external
):
    old, new = normal(2, 512, 512)
    before = lw.from_onnx(saved(path := tmp_path / "model.onnx", old, external))
    before.compile()
    after = lw.from_onnx(saved(path, new, external))
    for file in tmp_path.glob("[md]*"):
        file.write_bytes(b"")
    assert_close(*after.compile().run([X]), X @ new)
    assert_close(*pickle.loads(pickle.dumps(before.compile())).run([X]), X @ old)


def test_a_second_process_starts_without_onnx(tmp_path):
    path = saved(tmp_path / "model.onnx", weights := normal(512, 512))
    lw.from_onnx(path).compile()
    value, has_onnx = subprocess.check_output([sys.executable, "-c", WARM, path]).split()
    assert float(value) == pytest.approx(weights[:, 0].sum(), abs=1e-3)
    assert has_onnx == b"False"


def test_weights_are_left_in_the_file_and_a_damaged_one_is_left_to_protobuf(tmp_path):
    content = saved(tmp_path / "model.onnx", weights := normal(512, 512)).read_bytes()
    (tensor,) = onnx.load_from_string(without_weights(memoryview(content))).graph.initializer
    place = {x.key: x.value for x in tensor.external_data}
    found = np.frombuffer(content, np.float32, int(place["length"]) // 4, int(place["offset"]))
    assert (found == weights.ravel()).all() and not tensor.raw_data
    with pytest.raises(lw.LoopwrightError, match="the model"):
        lw.from_onnx(content[:-5000])
