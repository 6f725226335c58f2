"""Bad input is refused before fitting, by name."""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy import sparse
from support import N, data

import jaxglm as jg

X, Y = data()
FRAME = pd.DataFrame({"x": X[:, 0], "y": Y, "g": np.array(list("abc"))[np.arange(N) % 3]})


def spoiled(array, at, value):
    array = np.array(array, float)
    array[at] = value
    return array


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": spoiled(X, (7, 2), np.nan)}, "X has NaN .* row 7, column 2"),
        ({"X": sparse.csr_array(spoiled(X, (7, 2), np.inf))}, "infinite .* row 7, column 2"),
        ({"X": np.ma.masked_greater(X, 2)}, "X has NaN"),
        ({"X": X[:, 0]}, "reshape"),
        ({"X": X + 1j}, "real numbers"),
        ({"X": X[:0], "y": Y[:0]}, "no rows"),
        ({"y": spoiled(Y, 5, np.inf)}, "y has an infinite value .* row 5"),
        ({"y": spoiled(Y, 5, -1)}, "y is -1 in row 5, outside the support"),
        ({"y": spoiled(Y, 5, -1), "family": jg.Family(log_partition=jnp.exp)}, "y is -1 in row 5"),
        ({"y": Y, "family": "gamma"}, "y is 0 in row .* tweedie"),
        ({"y": Y[1:]}, "y has 299 rows, but X has 300"),
        ({"y": np.column_stack([Y, Y])}, "fit_many"),
        ({"y": FRAME["g"]}, "holds labels"),
        ({"y": FRAME["g"], "family": "binomial"}, "3 labels"),
        ({"y": None}, "no response"),
        ({"weights": spoiled(np.ones(N), 3, -2)}, "weights has the negative value -2 in row 3"),
        ({"weights": np.zeros(N)}, "All weights are zero"),
        ({"weights": "w"}, "not a frame"),
        ({"offset": spoiled(Y, 9, np.nan)}, "offset has NaN .* row 9"),
        ({"offset": Y[:5]}, "offset has 5 rows"),
        ({"alpha": -1}, "alpha must be"),
        ({"alpha": [0.1, 1]}, "use sweep"),
        ({"l1_ratio": 2}, "l1_ratio must be between"),
        ({"penalty_factor": [1, 1]}, "4 columns"),
        ({"penalty_factor": {"x9": 1}}, "Unknown column"),
        ({"bounds": (1, 0)}, "lower <= upper"),
        ({"start": [0, 1]}, "start must"),
        ({"dtype": "float16"}, "dtype must"),
        ({"devices": 99}, "devices must"),
        ({"alhpa": 1}, "Did you mean 'alpha'"),
        ({"intercept": "no"}, "True or False"),
        ({"solver": "adm"}, "Did you mean 'adam'"),
        ({"batch_size": 10}, "setting of optax solvers"),
        ({"solver": optax.lbfgs(), "batch_size": 10}, "full batch"),
        ({"solver": optax.adam(0.1), "learning_rate": 1.0}, "already built"),
        ({"solver": "adam", "patience": 2}, "needs validation"),
        ({"solver": "adam", "validation": (X[:, :2], Y)}, "In validation: X has 2 columns"),
        (
            {"solver": "adam", "alpha": 1, "l1_ratio": 1, "penalty_groups": [0, 0, 1, 1]},
            "group lasso",
        ),
        ({"X": "y ~ x", "y": X}, "needs a data frame"),
        ({"X": "y ~ x", "y": FRAME, "offset": "of"}, "'of'"),
    ],
)
def test_fit(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jg.fit(**{"X": X, "y": Y, "family": "poisson"} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {}}, "empty"),
        ({"grid": {"alpha": []}}, "empty"),
        ({"grid": {"learning_rate": [0.1]}}, "nothing in this sweep uses it"),
        ({"grid": {"theta": [1]}}, "nothing in this sweep uses it"),
        ({"grid": {"l1_ratio": [0, 1]}}, "alpha is 0"),
        ({"grid": {"alpha": [-1]}}, "alpha must be"),
        ({"grid": {"power": [0.5]}, "family": "tweedie"}, "power must be"),
        ({"cv": 1}, "at least 2"),
        ({"cv": 500}, "at least 500 rows"),
        ({"cv": np.zeros(N, int)}, "no training rows"),
        ({"cv": np.full(N, -1)}, "holds out no rows"),
        ({"cv": np.arange(N) % 2, "clusters": np.arange(N) // 2}, "splits a cluster"),
        ({"cv": 2, "metric": "msee"}, "Did you mean 'mse'"),
        ({"refit": False}, "needs cv"),
    ],
)
def test_sweep(changes, message):
    with pytest.raises(ValueError, match=message):
        jg.sweep(X, Y, **{"family": "poisson", "grid": {"alpha": [0.1]}} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Y": Y}, "rows, models"),
        ({"Y": spoiled(np.column_stack([Y, Y]), (4, 1), -3)}, "Y is -3 in row 4, column 1"),
        ({"offset": np.zeros((N, 3))}, "numbers of columns differ"),
        ({"weights": np.column_stack([Y + 1, 0 * Y])}, "zero in column 1"),
        ({"family": jg.families.NegativeBinomial(np.ones(3))}, "one per model"),
    ],
)
def test_fit_many(changes, message):
    with pytest.raises(ValueError, match=message):
        jg.fit_many(X, **{"Y": np.column_stack([Y, Y]), "family": "poisson"} | changes)
