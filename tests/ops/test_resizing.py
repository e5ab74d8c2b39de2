import numpy as np
import pytest

import loopwright as lw
from loopwright import graph as G
from loopwright import ops, te
from tests.bridges.onnx_support import parsed
from tests.ops.support import check, normal, refused, tensor
from tests.support import automatically, plainly

torch = pytest.importorskip("torch")
onnxruntime = pytest.importorskip("onnxruntime")

x = normal(1, 2, 5, 8)
IN_PYTORCH = {
    ("nearest", "asymmetric"): {"mode": "nearest"},
    ("nearest", "half_pixel"): {"mode": "nearest-exact"},
    ("linear", "half_pixel"): {"mode": "bilinear"},
    ("linear", "align_corners"): {"mode": "bilinear", "align_corners": True},
    ("cubic", "half_pixel"): {"mode": "bicubic"},
    ("cubic", "align_corners"): {"mode": "bicubic", "align_corners": True},
}


def interpolated(x, size, **options):
    return torch.nn.functional.interpolate(torch.as_tensor(x), size, **options)


@pytest.mark.parametrize("size", [(11, 3), (1, 16), (5, 13)])
@pytest.mark.parametrize("how", IN_PYTORCH, ids="-".join)
def test_it_matches_pytorch(how, size):
    expected = interpolated(x, size, **IN_PYTORCH[how]).numpy()
    check(lambda X: ops.resize(X, size, *how), [x], expected)
    np.testing.assert_allclose(G.resize(x, size, *how), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("mode", "coordinates"),
    [("nearest", "align_corners"), ("linear", "asymmetric"), ("cubic", "asymmetric")],
)
def test_it_matches_onnx_runtime(mode, coordinates):
    options = f'mode = "{mode}", coordinate_transformation_mode = "{coordinates}"'
    body = f'{{ y = Resize<{options}, nearest_mode = "round_prefer_ceil">(x, , , size) }}'
    head = "g (float[1, 2, 5, 8] x) => (float[1, 2, 9, 5] y) <int64[4] size = {1, 2, 9, 5}>"
    session = onnxruntime.InferenceSession(parsed(f"{head} {body}").SerializeToString())
    (expected,) = session.run(None, {"x": x})
    check(lambda X: ops.resize(X, (9, 5), mode, coordinates), [x], expected, automatically)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_interleaved_bytes_are_rounded_and_saturated(mode):
    image = np.random.default_rng(0).choice(np.uint8([0, 3, 254, 255]), (6, 7, 3))
    planes = image.transpose(2, 0, 1)[None].astype("float64")
    exact = interpolated(planes, (13, 9), mode=f"bi{mode}")[0].numpy().transpose(1, 2, 0)
    X = tensor(6, 7, 3, dtype="uint8")
    found = automatically([X, ops.resize(X, (13, 9), mode, axes=(0, 1))], image)
    for result in (found, G.resize(image, (13, 9), mode, axes=(0, 1))):
        assert result.dtype == np.uint8
        assert np.abs(result - exact.clip(0, 255)).max() < 0.501


@pytest.mark.parametrize("how", [("nearest", "half_pixel"), ("linear", "align_corners")])
def test_symbolic_sizes(how):
    X, size = tensor(1, 2, te.var("h"), te.var("w")), (te.var("rows"), te.var("columns"))
    kernel = lw.compile([X, ops.resize(X, size, *how)])
    for shape in [(7, 3), (1, 20), (0, 2)]:
        kernel(x, y := np.empty((1, 2, *shape), "float32"))
        if y.size:
            np.testing.assert_allclose(y, interpolated(x, shape, **IN_PYTORCH[how]), atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-14), ("float16", 2e-3)])
def test_other_floats(dtype, tolerance):
    given = x.astype(dtype)
    expected = interpolated(given.astype("float64"), (7, 9), mode="bilinear").numpy().astype(dtype)
    check(lambda X: ops.resize(X, (7, 9)), [given], expected, tolerance=tolerance)


def test_gradients_match_pytorch():
    given, head = torch.tensor(x, requires_grad=True), normal(1, 2, 9, 6)
    interpolated(given, (9, 6), mode="bilinear").backward(torch.tensor(head))
    X, H, v = tensor(*x.shape), tensor(*head.shape), G.input("v", x.shape)
    (dX,) = te.gradient(ops.resize(X, (9, 6)), [X], H)
    np.testing.assert_allclose(plainly([H, dX], head), given.grad, atol=1e-5)
    graph = G.Graph([v], G.sum(G.resize(v, (9, 6)) * head))
    np.testing.assert_allclose(graph.gradient().compile().run([x])[0], given.grad, atol=1e-5)


def test_bad_arguments():
    with refused(r"ops.resize: mode must be one of nearest, linear, cubic, got 'bilinear'"):
        ops.resize(tensor(4, 4), (2, 2), "bilinear")
    with refused("coordinates must be one of"):
        ops.resize(tensor(4, 4), (2, 2), coordinates=True)
    with refused("size needs an extent for each of the axes"):
        ops.resize(tensor(4, 4), (2, 2, 2))
    with refused("each size must be an integer"):
        ops.resize(tensor(4, 4), 0.5)
    with refused(r"cannot resize X of shape \(4, 0\) to 3"):
        ops.resize(tensor(4, 0), 3)
    with refused("is bool"):
        ops.resize(tensor(4, dtype="bool"), 3)
