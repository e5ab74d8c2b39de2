"""Fits a regression with heavy-tailed noise by maximum likelihood, with standard errors.

It needs the `scipy` extra.
"""

import scipy.optimize

import loopwright as lw
import loopwright.numpy as np
from loopwright.scipy import stats

rng = np.random.default_rng(0)
x = rng.uniform(-2, 2, 2000)
y = 1.5 * x - 0.5 + 0.3 * rng.standard_t(4, x.size)

# The scale and the degrees of freedom are positive, so the optimiser moves their logarithms.
names = ["slope", "intercept", "log scale", "log df"]
truth = np.array([1.5, -0.5, np.log(0.3), np.log(4)])


def log_likelihood(theta, x, y):
    slope, intercept, log_scale, log_df = theta
    return stats.t.logpdf(y, np.exp(log_df), slope * x + intercept, np.exp(log_scale))


def loss(theta):
    return -np.sum(log_likelihood(theta, x, y))


fit = scipy.optimize.minimize(lw.value_and_grad(loss), np.zeros(4), jac=True, method="L-BFGS-B")

# The inverse of the Hessian at the optimum estimates the covariance of the parameters.
covariance = np.linalg.inv(lw.hessian(loss)(fit.x))
errors = np.sqrt(np.diag(covariance))

# The sandwich estimate holds even if the model is wrong. It needs the gradient of each sample.
scores = lw.vmap(lw.grad(log_likelihood), (None, 0, 0))(fit.x, x, y)
robust = np.sqrt(np.diag(covariance @ scores.T @ scores @ covariance))

for row in zip(names, fit.x, errors, robust, truth, strict=True):
    print("{:10} {:6.3f} ± {:.3f} (robust {:.3f}), truly {:6.3f}".format(*row))
assert np.all(abs(fit.x - truth) < 4 * errors)
