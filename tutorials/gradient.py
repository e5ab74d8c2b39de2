"""A custom operator, its tuned gradient, and both inside a training loop.

The operator is a soft nearest-neighbour layer: how near each point is to each of some centres, by a
distance that is smooth near zero and grows linearly far away. Written with NumPy's broadcasting, it
would make an array of points x centres x features.

    python tutorials/gradient.py [seconds of tuning]
"""

import sys

import loopwright as lw
import loopwright.numpy as np
from loopwright import autotune, te

POINTS, CENTRES, FEATURES = 512, 64, 32

# 1. The operator.
X = te.placeholder((POINTS, FEATURES), name="X")
C = te.placeholder((CENTRES, FEATURES), name="C")
k = te.reduce_axis((0, FEATURES), name="k")


def distance(i, j):
    difference = X[i, k] - C[j, k]
    return te.sum(te.sqrt(1 + difference * difference) - 1, axis=k)


D = te.compute((POINTS, CENTRES), distance, name="D")

# 2. Its gradient by the centres is one more tensor, given that of the result.
H = te.placeholder(D.shape, name="H")
(dC,) = te.gradient(D, [C], head=H)
print(f"{dC.name} = {dC.op.body[0]}")

# 3. So it is tuned as any other is, and could be exported too.
seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 10
print(result := autotune.tune([X, C, H, dC], seconds=seconds))
gradient = result.build()

rng = np.random.default_rng(0)
true = rng.normal(0, 2, C.shape).astype("float32")
x = true[rng.integers(0, CENTRES, POINTS)] + rng.normal(0, 0.1, X.shape).astype("float32")
centres, head = rng.standard_normal(C.shape, "float32"), rng.random(H.shape, "float32")

by_numpy = lw.grad(lambda c: np.sum((np.hypot(1, x[:, None] - c) - 1).sum(-1) * head))(centres)
assert np.allclose(gradient(x, centres, head), by_numpy, atol=1e-2)

# 4. Wrapped, it is a function of arrays that `lw.grad` differentiates and `lw.jit` compiles.
distances = np.wrap([X, C, D])


@lw.jit
def step(centres):
    slope, loss = lw.grad_and_loss(lambda c: np.mean(np.min(distances(x, c), axis=1)))(centres)
    centres -= 20 * slope
    return loss


losses = [step(centres) for _ in range(200)]
print(f"the mean distance to the nearest centre fell from {losses[0]:.1f} to {losses[-1]:.1f}")
