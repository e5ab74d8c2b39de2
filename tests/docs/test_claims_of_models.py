"""What docs/models.md promises, and no test of a package checks."""

import inspect

import numpy as np
import onnx
import pytest
import torch

import loopwright as lw
from loopwright import graph as G
from loopwright.bridges.onnx import Backend
from loopwright.bridges.torch.options import Options
from tests.bridges.onnx_support import parsed
from tests.cli.test_commands import loopwright
from tests.support import integers

SHIFT = "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { y = Add(x, w) }"
X = np.float32([10, 20])


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_pytorch_model_becomes_a_c_library_through_onnx(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 16), torch.nn.ReLU()).eval()
    torch.onnx.export(model, (x := torch.randn(2, 32),), tmp_path / "model.onnx")
    status, printed = loopwright(tmp_path, "compile", "model.onnx", "-o", "libmodel.so")
    assert status == 0, printed
    result = lw.runtime.load_module(tmp_path / "libmodel.so")["model"](x.numpy())
    np.testing.assert_allclose(result, model(x).detach(), atol=1e-5)


def test_the_compile_command_tunes_first_if_it_is_asked_to(tmp_path):
    text = "g (float[64, 48] x, float[48, 80] w) => (float[64, 80] y) { y = MatMul(x, w) }"
    (tmp_path / "model.onnx").write_bytes(parsed(text).SerializeToString())
    options = ["-o", "libmodel.so", "--tune", "3", "--log", "log.jsonl"]
    status, printed = loopwright(tmp_path, "compile", "model.onnx", *options)
    assert status == 0, printed
    assert (tmp_path / "log.jsonl").read_text()
    x, w = integers(64, 48), integers(48, 80)
    result = lw.runtime.load_module(tmp_path / "libmodel.so")["model"](x, w)
    np.testing.assert_array_equal(result, x @ w)


def test_max_autotune_means_a_minute():
    assert Options.of("max-autotune", None).tune == 60


def test_an_initializer_that_is_an_input_is_a_default_unless_it_is_trainable():
    assert lw.from_onnx(parsed(SHIFT)).evaluate([X])[0].tolist() == [11, 22]
    assert lw.from_onnx(parsed(SHIFT)).evaluate({"x": X, "w": X})[0].tolist() == [20, 40]
    assert lw.from_onnx(parsed(SHIFT), trainable=["w"]).evaluate([X, X])[0].tolist() == [20, 40]


def test_a_checksum_is_not_verified(tmp_path):
    model, path = parsed(SHIFT), tmp_path / "model.onnx"
    (tmp_path / "data").write_bytes(X.tobytes())
    (weight,) = model.graph.initializer
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value="data")
    weight.external_data.add(key="checksum", value="0" * 40)
    path.write_bytes(model.SerializeToString())
    assert lw.from_onnx(path).evaluate([X])[0].tolist() == [20, 40]


def test_the_backend_ignores_an_unknown_option():
    assert Backend.prepare(parsed(SHIFT), colour="red").run([X])[0].tolist() == [11, 22]


def test_a_random_operator_is_a_step_on_the_host():
    graph = lw.from_onnx(parsed("g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }"))
    assert graph.obstacle is None
    assert graph.compile().kernels[0].startswith("on the host")


def test_run_makes_up_ones_for_integers(tmp_path):
    onnx.save(parsed("g (int64[2] x) => (int64[2] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    assert loopwright(tmp_path, "run", "model.onnx", "-o", "y.npz")[0] == 0
    with np.load(tmp_path / "y.npz") as archive:
        assert archive["y"].tolist() == [-1, -1]


def test_a_scale_after_a_product_runs_in_its_epilogue():
    x, data = G.input("x", (1, 4)), np.float32(1e7) + np.arange(4, dtype=np.float32)[None]
    mean, scale = np.float32(1e7), np.float32(0.7)
    executable = G.Graph([x], (x @ np.eye(4, dtype=np.float32) - mean) * scale).compile()
    assert len(executable.kernels) == 1
    np.testing.assert_array_equal(executable.run([data])[0], (data - mean) * scale)


def test_a_batch_norm_after_a_convolution_runs_in_its_epilogue():
    x, data = G.input("x", (1, 1, 1, 4)), np.float32(1e7) + np.arange(4, dtype=np.float32)
    y = G.conv(x, np.ones((1, 1, 1, 1), np.float32))
    executable = G.Graph([x], G.batch_norm(y, [1e7], [1.0], [0.7], eps=0)).compile()
    assert len(executable.kernels) == 1
    (result,) = executable.run([data.reshape(x.shape)])
    np.testing.assert_allclose(result.ravel(), [0, 0.7, 1.4, 2.1], rtol=1e-6)


def test_exact_is_the_default():
    dynamic = lw.from_onnx(parsed("g (float[n] x) => (float[n] y) { y = Neg(x) }"))
    for function in G.Graph.compile, G.Graph.tune, dynamic.compile, dynamic.tune:
        assert inspect.signature(function).parameters["exact"].default is True
    assert Options.of(None, None).exact is True


@pytest.mark.parametrize("command", [["run"], ["compile", "-o", "libmodel.so"]])
def test_both_commands_take_no_exact(command, tmp_path):
    onnx.save(parsed(SHIFT), tmp_path / "model.onnx")
    status, printed = loopwright(tmp_path, *command, "model.onnx", "--no-exact")
    assert status == 0, printed
