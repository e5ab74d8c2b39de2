"""Reading models: shapes, external data, and damage."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper

import loopwright as lw
from loopwright.bridges.onnx import weights
from tests.bridges.onnx_support import one_node, parsed, random

X, W = random(2, 3), random(3, 4)
TWO_INPUTS = "g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Add (a, b) }"


def refusal(source, shapes=None):
    with pytest.raises(lw.LoopwrightError) as caught:
        lw.from_onnx(source, shapes)
    return str(caught.value)


def with_external_data(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "weights").write_bytes(bytes(8) + W.tobytes())
    model = one_node("MatMul", [X, W], 13)
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": "weights", "offset": 8, "length": W.nbytes, **changes}.items():
        tensor.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_a_path_bytes_and_a_message_give_the_same_graph(tmp_path):
    model = one_node("MatMul", [X, W], 13)
    model.graph.input.append(helper.make_tensor_value_info("x1", 1, W.shape))  # has an initializer
    for source in (model, model.SerializeToString(), with_external_data(tmp_path)):
        np.testing.assert_allclose(lw.from_onnx(source).evaluate({"x0": X})[0], X @ W, 1e-6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"location": "../weights"}, "outside the model's folder"),
        ({"location": "link"}, "outside the model's folder"),
        ({"location": "other"}, "is missing"),
        ({"location": "."}, "is missing"),
        ({"offset": 9}, "ends at byte 57"),
        ({"offset": -1}, "offset -1"),
        ({"offset": "eight"}, "eight"),
        ({"length": 2**60}, "takes 48 bytes"),
    ],
)
def test_external_data_must_lie_in_a_file_of_the_models_folder(tmp_path, changes, message):
    with_external_data(tmp_path)
    path = with_external_data(tmp_path / "inner", **changes)
    (path.parent / "link").symlink_to(tmp_path / "weights")
    assert message in refusal(path)


def test_a_model_and_its_data_may_both_be_links_into_one_folder(tmp_path):
    path = with_external_data(tmp_path / "blobs")
    for file in path.parent.iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert repr(lw.from_onnx(tmp_path / path.name)) == repr(lw.from_onnx(path))


def test_external_data_needs_a_relative_location_and_a_folder(tmp_path):
    assert "outside" in refusal(with_external_data(tmp_path, location=tmp_path / "weights"))
    assert "Pass the model's path" in refusal(with_external_data(tmp_path).read_bytes())


def test_one_input_fixes_a_symbolic_extent_in_the_others():
    graph = lw.from_onnx(parsed(TWO_INPUTS), {"a": (5, 3)})
    assert type(graph) is lw.graph.Graph
    assert graph.inputs["b"].shape == (5, 3)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"c": (5, 3)}, "The inputs are: a, b"),
        ({"a": (5,)}, "a is float32[n, 3]"),
        ({"a": (5, 4)}, "a is float32[n, 3]"),
        ({"a": (-1, 3)}, "negative"),
        ({"a": (5, 3), "b": (4, 3)}, "do not broadcast"),
        ([(5, 3)], "must map input names"),
    ],
)
def test_shapes_are_checked(shapes, message):
    assert message in refusal(parsed(TWO_INPUTS), shapes)


def test_all_unsupported_operators_are_listed_at_once():
    message = refusal(
        parsed("""
        g (float[2] x, bool c) => (float[2] y) {
            a = own.Mystery (x)
            b = own.noisy (a)
            y = If (c) <
                then_branch = t () => (float[2] r) { r = Multinomial (b) },
                else_branch = e () => (float[2] r) { r = Frobnicate (b) }
            >
        }
        <domain: "own", opset_import: ["": 17]>
        noisy (x) => (y) { y = StringNormalizer (x) }
        """)
    )
    assert "Frobnicate, Multinomial, StringNormalizer, own.Mystery" in message


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Add (x, ghost)", "Add 'y': nothing in the model computes its input 'ghost'"),
        ("z = Relu (x)", "the output 'y'"),
        ("y = Relu (z) z = Relu (y)", "cycle"),
        ("y = Relu (x) y = Abs (x)", "already has a value"),
        ("y = Add (x)", "Add 'y': it has 1 inputs, and must have 2"),
        ("y = Softmax <axis = 1.5> (x)", "axis must be of type INT"),
        ("y = Softmax <axes = 1> (x)", "no attribute 'axes'"),
        ("y = Softmax <axis = 7> (x)", "axis 7 is out of range"),
        ("y = Concat (x, x)", "axis is missing"),
        ('y = DepthToSpace <blocksize = 2, mode = "RDC"> (x)', "one of DCR, CRD"),
        ("y = DepthToSpace <blocksize = 0> (x)", "DepthToSpace 'y'"),
        ("i = Shape (x) y = Add (x, i)", "must be a tensor(float)"),
        ("y = own.f (x)", "recursive: f -> f"),
    ],
)
def test_a_damaged_graph_names_the_cause(nodes, message):
    function = '<domain: "own", opset_import: ["own": 1]> f (x) => (y) { y = own.f (x) }'
    text = f"g (float[2, 3] x) => (float[2, 3] y) {{ {nodes} }} {function * ('own' in nodes)}"
    assert message in refusal(parsed(text))


def test_functions_that_multiply_are_refused_before_they_are_inlined():
    functions = "".join(
        f'<domain: "own", opset_import: ["own": 1]> f{n} (x) => (y) '
        f"{{ a = own.f{n + 1} (x) y = own.f{n + 1} (a) }}"
        for n in range(40)
    )
    model = parsed("g (float[2] x) => (float[2] y) { y = own.f0 (x) }" + functions)
    assert "The limit is" in refusal(model)


def test_a_file_that_is_no_model_says_so(tmp_path):
    assert "is empty" in refusal(b"")
    assert "git lfs pull" in refusal(b"version https://git-lfs.github.com/spec/v1\n")
    assert "binary format" in refusal(b"Dear reader, this is a letter.\n")
    assert "No such file" in refusal(tmp_path / "absent.onnx")
    assert "got int" in refusal(7)
    model = one_node("MatMul", [X, W], 13)
    content = model.SerializeToString()
    assert all(refusal(content[:n]) for n in range(len(content)))
    model.graph.initializer[0].dims[0] = 4
    assert "'x1': float32[4, 4] takes 64 bytes, got 48" in refusal(model)
    assert "Upgrade onnx" in refusal(one_node("Relu", [X], onnx.defs.onnx_opset_version() + 1))


def test_corrupted_bytes_import_or_are_refused():
    model = one_node("Conv", [random(1, 2, 4), random(2, 2, 1)], 13, pads=[1, 0], auto_pad="NOTSET")
    content, rng, refused = model.SerializeToString(), np.random.default_rng(0), 0
    for _ in range(2000):
        damaged = bytearray(content)
        damaged[rng.integers(len(content))] = rng.integers(256)
        try:
            lw.from_onnx(damaged)
        except lw.LoopwrightError:
            refused += 1
    assert 1000 < refused < 2000


def test_without_onnx_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "loopwright[onnx]" in refusal("model.onnx")


def test_a_model_is_differentiated_by_its_inputs_and_its_trainable_weights():
    model = parsed(
        "g (float[2, 3] x) => (float[2, 1] y) <float[3, 1] w = {1, -2, 0.5}>"
        "{ z = MatMul (x, w) y = Tanh (z) }"
    )
    given = weights(model)
    dx, dw = lw.from_onnx(model, trainable=given).gradient().compile().run({"x": X, **given})
    slope = 1 - np.tanh(X @ given["w"]) ** 2
    np.testing.assert_allclose(dx, slope @ given["w"].T, atol=1e-5)
    np.testing.assert_allclose(dw, X.T @ slope, atol=1e-5)
    with pytest.raises(lw.LoopwrightError, match="no weight 'v'"):
        lw.from_onnx(model, trainable=["v"])
