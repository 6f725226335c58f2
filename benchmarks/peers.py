"""The other libraries. Each function maps peer names to functions from a tolerance to coefficients,
intercept first.

A peer imports its library when it is called, so an absent one is skipped by name.
"""

import functools

import numpy as np


def _with_intercept(intercept, slopes):
    return np.concatenate([np.reshape(intercept, (1, *np.shape(slopes)[1:])), slopes])


def sklearn(family, x, y, alpha=0.0, weights=None, solvers=("lbfgs", "newton-cholesky")):
    """`x` may be a function that builds the matrix, when building it is part of the job."""

    def fit(solver, tol):
        from sklearn import linear_model

        matrix, settings = (
            x() if callable(x) else x,
            {"solver": solver, "tol": tol, "max_iter": 5000},
        )
        if family in ("binomial", "multinomial"):
            model = linear_model.LogisticRegression(
                C=1 / (alpha * len(y)) if alpha else np.inf, **settings
            )
        else:
            power = {"gaussian": 0, "poisson": 1, "tweedie": 1.5, "gamma": 2}[family]
            special = {1: linear_model.PoissonRegressor, 2: linear_model.GammaRegressor}
            model = special.get(
                power, functools.partial(linear_model.TweedieRegressor, power=power)
            )
            model = model(alpha=alpha, **settings)
        model.fit(matrix, y, sample_weight=weights)
        return _with_intercept(
            model.intercept_, model.coef_.T if family == "multinomial" else model.coef_.ravel()
        )

    def least_squares(tol):
        from sklearn.linear_model import Ridge

        model = Ridge(alpha * len(y), solver="cholesky").fit(x, y, sample_weight=weights)
        return _with_intercept(model.intercept_, model.coef_)

    direct = {"scikit-learn cholesky": least_squares} if family == "gaussian" else {}
    return {f"scikit-learn {solver}": functools.partial(fit, solver) for solver in solvers} | direct


def glum(family, x, y, alpha=0.0, solvers=("irls-ls",), **per_row):
    def fit(solver, tol):
        import glum

        families = {
            "tweedie": glum.TweedieDistribution(1.5),
            "negative_binomial": glum.NegativeBinomialDistribution(0.5),
        }
        model = glum.GeneralizedLinearRegressor(
            family=families.get(family, family),
            alpha=alpha,
            solver=solver,
            gradient_tol=tol,
            drop_first=True,
        ).fit(x, y, sample_weight=per_row.get("weights"), offset=per_row.get("offset"))
        return _with_intercept(model.intercept_, model.coef_)

    return {f"glum {solver}": functools.partial(fit, solver) for solver in solvers}


def statsmodels(model, x, y):
    def fit(tol):
        import statsmodels.api as sm

        settings = {"method": "lbfgs", "pgtol": tol, "factr": 10, "maxiter": 500, "disp": 0}
        return getattr(sm, model)(y, sm.add_constant(x)).fit(**settings).params

    return {"statsmodels lbfgs": fit}


def paths(
    x, y, alphas, l1_ratio, folds=(None,), solvers=("adelie", "glmnet", "glum", "scikit-learn")
):
    """Logistic paths, one for each mask of training rows.

    Each peer gets the layout that it prefers, for free.
    """
    by_column = np.asfortranarray(x)

    def subset(matrix, rows):
        return (
            (matrix, y)
            if rows is None
            else (np.asarray(matrix[rows], order="F" if matrix is by_column else "C"), y[rows])
        )

    def adelie(threads, tol, rows):
        import adelie

        weights = None if rows is None else rows / rows.sum()
        state = adelie.grpnet(
            by_column, adelie.glm.binomial(y, weights=weights), alpha=l1_ratio,
            lmda_path=alphas, tol=tol, irls_tol=tol,
            early_exit=False, progress_bar=False, n_threads=threads,
        )  # fmt: skip
        return np.column_stack([state.intercepts, state.betas.toarray()])

    def glmnet(tol, rows):
        import glmnet

        model = glmnet.LogitNet(
            alpha=l1_ratio, lambda_path=alphas, standardize=False, n_splits=0, tol=tol
        )
        model.fit(*subset(by_column, rows))
        return np.column_stack([model.intercept_path_[0], model.coef_path_[0].T])

    def glum(tol, rows):
        import glum

        settings = {
            "alpha_search": True,
            "alpha": alphas.tolist(),
            "l1_ratio": l1_ratio,
            "gradient_tol": tol,
        }
        model = glum.GeneralizedLinearRegressor(family="binomial", **settings).fit(
            *subset(by_column, rows)
        )
        return np.column_stack([model.intercept_path_, model.coef_path_])

    def sklearn(tol, rows):
        from sklearn.linear_model import LogisticRegression

        model, data, coefs = (
            LogisticRegression(tol=tol, warm_start=True, max_iter=1000),
            subset(x, rows),
            [],
        )
        for alpha in alphas:
            model.set_params(C=1 / (alpha * len(data[1]))).fit(*data)
            coefs.append(np.append(model.intercept_, model.coef_))
        return np.array(coefs)

    known = {
        "adelie": functools.partial(adelie, 1),
        "adelie 2 threads": functools.partial(adelie, 2),
    }
    known |= {"glmnet": glmnet, "glum": glum, "scikit-learn": sklearn}
    chosen = {name: path for name, path in known.items() if name.split()[0] in solvers}
    # The last path is the one that is judged.
    return {
        name: lambda tol, path=path: [path(tol, rows) for rows in folds][-1]
        for name, path in chosen.items()
    }


@functools.cache
def _vmapped_glmax(tol):
    import glmax
    import jax

    def one(x, y):
        fitted = glmax.fit(glmax.Poisson(), x, y, fitter=glmax.IRLSFitter(tol=tol))
        return fitted.params.beta, glmax.infer(fitted).se

    return jax.jit(jax.vmap(one, (None, 1)))


@functools.cache
def _vmapped_irls(tol):
    import jax
    import jax.numpy as jnp

    def one(x, y):
        def step(state):
            mean = jnp.exp(x @ state[0])
            gradient, hessian = x.T @ (y - mean), (x.T * mean) @ x
            move = jax.scipy.linalg.solve(hessian, gradient, assume_a="pos")
            return state[0] + move, hessian, gradient @ move / len(y), state[3] + 1

        start = jnp.zeros(x.shape[1], x.dtype).at[0].set(jnp.log(y.mean()))
        state = (start, jnp.outer(start, start), jnp.ones((), x.dtype), 0)
        coef, hessian, _, _ = jax.lax.while_loop(
            lambda state: (state[2] > tol) & (state[3] < 50), step, state
        )
        return coef, jnp.sqrt(jnp.diag(jnp.linalg.inv(hessian)))

    return jax.jit(jax.vmap(one, (None, 1)))


def many_poisson(x, responses, chunk):
    """Coefficients and standard errors for each column of `responses`, under `vmap`, `chunk`
    columns at a time.
    """

    def fit(build, tol):
        import jax

        with jax.enable_x64(x.dtype == np.float64), jax.default_matmul_precision("highest"):
            design = np.column_stack([np.ones(len(x), x.dtype), x])
            parts = [
                build(tol)(design, responses[:, k : k + chunk])
                for k in range(0, responses.shape[1], chunk)
            ]
            return np.concatenate([coef for coef, _ in jax.block_until_ready(parts)])

    return {
        "vmapped IRLS": functools.partial(fit, _vmapped_irls),
        "glmax under vmap": functools.partial(fit, _vmapped_glmax),
    }


def optax_loop(x, y, rates, batch_size, epochs):
    """Adam on the logistic loss, one learning rate after another, in a plain jitted loop."""
    import jax
    import jax.numpy as jnp
    import optax

    @jax.jit
    def train(x, y, rate, batches):
        optimizer = optax.adam(rate)

        def step(carry, rows):
            coef, state = carry

            def loss(coef):
                return optax.sigmoid_binary_cross_entropy(
                    x[rows] @ coef[1:] + coef[0], y[rows]
                ).mean()

            updates, state = optimizer.update(jax.grad(loss)(coef), state)
            return (coef + updates, state), None

        coef = jnp.zeros(x.shape[1] + 1)
        return jax.lax.scan(step, (coef, optimizer.init(coef)), batches)[0][0]

    def fit(tol):
        rng, steps = np.random.default_rng(0), len(y) // batch_size
        batches = np.concatenate(
            [rng.permutation(len(y))[: steps * batch_size] for _ in range(epochs)]
        )
        with jax.enable_x64(True):
            *data, batches = jax.device_put((x, y, batches.reshape(-1, batch_size)))
            return np.array([train(*data, rate, batches) for rate in rates])

    return {"plain optax loop": fit}
