"""Seeded data and independent answers.

Most tests share one shape, and so share compiled programs.
"""

import numpy as np
from scipy import special

N, P = 300, 4


def data(family="poisson", n=N, p=P, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, p))
    x[:, 1:] = 0.6 * x[:, :-1] + 0.8 * x[:, 1:]
    z = 0.3 + x @ (rng.standard_normal(p) * (np.arange(p) % 3 != 2) / np.sqrt(p)) * 0.7
    draws = {
        "poisson": lambda: rng.poisson(np.exp(z)),
        "binomial": lambda: rng.random(n) < special.expit(z),
        "gaussian": lambda: rng.normal(z),
        "gamma": lambda: rng.gamma(3, np.exp(z) / 3),
        "negative_binomial": lambda: rng.poisson(rng.gamma(2, np.exp(z + 1) / 2)),
        "tweedie": lambda: rng.gamma(rng.poisson(2 * np.exp(z / 2)), np.exp(z / 2) / 2),
        "multinomial": lambda: (
            np.column_stack([0 * z, z, x[:, 0]]) + rng.gumbel(size=(n, 3))
        ).argmax(axis=1),
    }
    return x, draws[family]().astype(float)


def with_ones(x):
    return np.column_stack([np.ones(len(x)), x])


MEANS = {"poisson": np.exp, "binomial": special.expit, "gaussian": lambda z: z}


def newton(family, x, y, weights=1.0, offset=0.0):
    """The exact fit under a canonical link, and its standard errors at unit dispersion."""
    design, coef = with_ones(x), np.zeros(x.shape[1] + 1)
    for _ in range(50):
        mean = MEANS[family](design @ coef + offset)
        variance = {"poisson": mean, "binomial": mean * (1 - mean), "gaussian": 0 * mean + 1}[
            family
        ]
        hessian = design.T @ (design * (weights * variance)[:, None])
        step = np.linalg.solve(hessian, design.T @ (weights * (y - mean)))
        coef += step / max(np.abs(design @ step).max() / 2, 1)
        if step @ hessian @ step < 1e-14:
            break
    return coef, np.sqrt(np.diag(np.linalg.inv(hessian)))


def loss_gradient(family, x, y, coef):
    z = coef[0] + x @ coef[1:]
    residual = (
        special.softmax(z, axis=1) - np.eye(z.shape[1])[y.astype(int)]
        if z.ndim == 2
        else MEANS[family](z) - y
    )
    return np.concatenate([residual.mean(axis=0)[None], x.T @ residual / len(y)])


def optimality_gap(family, x, y, coef, alpha, l1_ratio, factor=1.0):
    """The largest violation of the elastic net's optimality conditions."""
    gradient, slopes = loss_gradient(family, x, y, coef), coef[1:]
    pull, limit = gradient[1:] + alpha * (1 - l1_ratio) * factor * slopes, alpha * l1_ratio * factor
    gaps = np.where(
        slopes == 0, np.maximum(np.abs(pull) - limit, 0), np.abs(pull + limit * np.sign(slopes))
    )
    return max(gaps.max(), np.abs(gradient[0]).max())
