"""Seeded data, and objectives computed outside every library."""

import numpy as np
from scipy import special


def correlated(n, p, seed=0, order="C"):
    """Standard normal columns with a correlation of 0.6 between neighbours."""
    rng, x = np.random.default_rng(seed), np.empty((n, p), order=order)
    for start in range(0, n, 20_000):
        block = rng.standard_normal((p, min(20_000, n - start)))
        for j in range(1, p):
            block[j] = 0.6 * block[j - 1] + 0.8 * block[j]
        x[start : start + 20_000] = block.T
    return x


def slopes(p, nonzero=None, seed=1):
    """Coefficients that give the linear predictor a standard deviation of about 1."""
    rng, beta = np.random.default_rng(seed), np.zeros(p)
    beta[rng.choice(p, nonzero or p, replace=False)] = rng.standard_normal(nonzero or p) / np.sqrt(
        nonzero or p
    )
    return beta


def response(family, z, seed=2):
    rng = np.random.default_rng(seed)
    draws = {
        "binomial": lambda: 1.0 * (rng.random(z.shape) < special.expit(z)),
        "probit": lambda: 1.0 * (rng.standard_normal(z.shape) < z),
        "poisson": lambda: 1.0 * rng.poisson(np.exp(z / 2)),
        "gaussian": lambda: z + rng.standard_normal(z.shape),
        "gamma": lambda: rng.gamma(2, np.exp(z / 2) / 2),
        "tweedie": lambda: rng.gamma(rng.poisson(np.exp(z / 4)), np.exp(z / 4)),
        "negative_binomial": lambda: 1.0 * rng.poisson(rng.gamma(2, np.exp(z / 2) / 2)),
        "multinomial": lambda: (z + rng.gumbel(size=z.shape)).argmax(axis=1),
    }
    return draws[family]()


# Half the unit deviance, with a power of 1.5 and a θ of 2 where those apply.
LOSSES = {
    "binomial": lambda z, y: np.logaddexp(0, z) - y * z,
    "probit": lambda z, y: -special.log_ndtr((2 * y - 1) * z),
    "poisson": lambda z, y: np.exp(z) - y * z + special.xlogy(y, y) - y,
    "gaussian": lambda z, y: (y - z) ** 2 / 2,
    "gamma": lambda z, y: y * np.exp(-z) + z - np.log(y) - 1,
    "tweedie": lambda z, y: 2 * (y * np.exp(-z / 2) + np.exp(z / 2) - 2 * np.sqrt(y)),
    "negative_binomial": lambda z, y: (
        special.xlogy(y, y) - y * z + (y + 2) * np.log((np.exp(z) + 2) / (y + 2))
    ),
    "multinomial": lambda z, y: special.logsumexp(z, axis=1) - z[np.arange(len(y)), y],
}


def objective(family, x, y, coef, alpha=0.0, l1_ratio=0.0, weights=None, offset=0.0):
    """Of one fit, whose intercept comes first."""
    coef = np.nan_to_num(np.asarray(coef, float))
    loss = np.average(LOSSES[family](x @ coef[1:] + coef[0] + offset, y), weights=weights)
    return loss + alpha * (
        l1_ratio * np.abs(coef[1:]).sum() + (1 - l1_ratio) / 2 * (coef[1:] ** 2).sum()
    )


def path_objectives(family, x, y, coefs, alphas, l1_ratio):
    """Of a row of `coefs` for each alpha."""
    loss, size = (
        LOSSES[family](x @ coefs[:, 1:].T + coefs[:, 0], y[:, None]).mean(axis=0),
        np.abs(coefs[:, 1:]),
    )
    return loss + alphas * (
        l1_ratio * size.sum(axis=1) + (1 - l1_ratio) / 2 * (size**2).sum(axis=1)
    )
