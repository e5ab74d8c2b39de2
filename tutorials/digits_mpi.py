"""Trains the network of digits.py in several processes, each on its share of every batch.

It needs `pip install ".[mpi]" scikit-learn`, and an MPI such as `pip install mpich`.

    mpiexec -n 2 python tutorials/digits_mpi.py
"""

from digits import BATCH, descend, initial_weights, loss, train

import loopwright as lw
from loopwright.numpy import mpi

if BATCH % mpi.size():
    raise SystemExit(f"the number of ranks must divide the batch size, {BATCH}")
MINE = slice(mpi.rank(), None, mpi.size())


# The mean of the shares' gradients is the whole batch's. They and the loss travel as one message.
@lw.jit
def step(weights, speeds, images, labels):
    own = lw.grad_and_loss(loss)(weights, images[MINE], labels[MINE])
    gradients, value = mpi.all_reduce(own, "mean")
    descend(weights, speeds, gradients)
    return value


if __name__ == "__main__":
    # All ranks start from the weights of rank 0, and take the same steps, so they stay equal.
    weights = mpi.broadcast(initial_weights(seed=mpi.rank()))
    train(step, weights, show=print if mpi.rank() == 0 else lambda line: None)
