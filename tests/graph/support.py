import numpy as np

from loopwright import graph as G

RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(dtype)


def graph_of(function, *arrays):
    inputs = [G.input(f"x{n}", x.shape, x.dtype) for n, x in enumerate(arrays)]
    return G.Graph(inputs, function(*inputs))


def assert_close(got, wanted, tolerance=1e-4):
    """Floats are compared on the scale of the largest finite one."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind in "iub":
        np.testing.assert_array_equal(got, wanted)
    else:
        got, wanted = got.astype("f8"), wanted.astype("f8")
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * scale)


def compiled_matches(function, *arrays, target=None, tolerance=1e-4):
    """Compares native code with NumPy on the graph as it was written. Returns the executable."""
    graph = graph_of(function, *arrays)
    executable = graph.compile(target)
    for got, wanted in zip(executable.run(arrays), graph.evaluate(arrays), strict=True):
        assert_close(got, wanted, tolerance)
    return executable


def primitives(graph):
    return [x.primitive.name for x in graph.nodes if x.operands]


def residual_network(channels=8):
    shapes = [(channels, 3, 3, 3), (channels, channels, 3, 3), (channels, channels, 1, 1)]
    first, second, third = (normal(*shape) / 4 for shape in shapes)
    statistics = normal(channels), normal(channels) ** 2 + 0.5, normal(channels), normal(channels)
    head = normal(channels, 5)

    def network(x):
        y = G.max_pool(G.relu(G.batch_norm(G.conv(x, first, padding=1), *statistics)), 2)
        z = G.relu(G.batch_norm(G.conv(y, second, padding=1), *statistics))
        return G.mean(G.relu(G.conv(z, third, statistics[0]) + y), (2, 3)) @ head

    return network


def encoder_layer(width=16, heads=2):
    weights = [normal(width, width) / 4 for _ in range(5)]
    gain, bias = normal(width), normal(width)

    def layer(x):
        batch, length, _ = x.shape
        q, k, v = (
            G.transpose(G.reshape(x @ w + bias, (batch, length, heads, -1)), (0, 2, 1, 3))
            for w in weights[:3]
        )
        mixed = G.softmax(q @ G.transpose(k, (0, 1, 3, 2)) / 3.0) @ v
        y = G.reshape(G.transpose(mixed, (0, 2, 1, 3)), x.shape) @ weights[3] + x
        return G.gelu(G.layer_norm(y, gain, bias) @ weights[4] + bias)

    return layer


def assert_parses_back(graph):
    """Returns the graph that the text of `graph` gives, which must print alike."""
    parsed = G.parse(text := str(graph), G.constants_of(graph))
    assert str(parsed) == text
    G.verify(parsed)
    return parsed
