"""The GPU workloads, in float32. They run on any device; on a CPU, use a small `--scale`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxglm as jg
from benchmarks import peers
from benchmarks.data import correlated, slopes
from benchmarks.measure import Job
from benchmarks.workloads import fit_with_errors, workload

GROUPS, TOLERANCES = ("gpu",), [1e-3, 1e-4, 1e-5, 1e-6]


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options={"xla_gpu_autotune_level": 0})
def _logistic(n, p):
    """Made on the device, where it takes no time."""
    root = np.linalg.cholesky(0.6 ** np.abs(np.subtract.outer(np.arange(p), np.arange(p))))
    x = jax.lax.map(
        lambda key: jax.random.normal(key, (n // 100, p)) @ root.T,
        jax.random.split(jax.random.key(0), 100),
    )
    x = x.reshape(-1, p)
    return x, jax.random.bernoulli(jax.random.key(1), jax.nn.sigmoid(x @ slopes(p))).astype(x.dtype)


def _objectives(x, y, coefs, alphas):
    with jax.enable_x64(True):
        total, coefs = 0, np.asarray(coefs, float)
        for start in range(0, len(x), 250_000):
            z = jnp.asarray(x[start : start + 250_000], float) @ coefs[:, 1:].T + coefs[:, 0]
            total += (jnp.logaddexp(0, z) - jnp.asarray(y[start : start + 250_000, None]) * z).sum(
                axis=0
            )
        return np.asarray(total) / len(x) + alphas / 2 * (coefs[:, 1:] ** 2).sum(axis=1)


def _tensor(array):
    import torch

    on_host = isinstance(array, np.ndarray)
    return (
        torch.as_tensor(array, device="cuda" if torch.cuda.is_available() else "cpu")
        if on_host
        else torch.from_dlpack(array)
    )


def _torch_path(x, y, alphas, tol):
    """A PyTorch L-BFGS fit for each alpha, each started from the last."""
    import torch

    coef, path = torch.zeros(x.shape[1] + 1, device=x.device, requires_grad=True), []
    for alpha in alphas:
        optimizer = torch.optim.LBFGS(
            [coef],
            max_iter=200,
            tolerance_grad=tol,
            tolerance_change=0,
            line_search_fn="strong_wolfe",
        )

        def closure(alpha=alpha, optimizer=optimizer):
            optimizer.zero_grad()
            loss = torch.nn.functional.binary_cross_entropy_with_logits(x @ coef[1:] + coef[0], y)
            (loss := loss + alpha / 2 * coef[1:].square().sum()).backward()
            return loss

        optimizer.step(closure)
        path.append(coef.detach().cpu().numpy().copy())
    return np.array(path)


def _cuml(x, y, tol):
    import cuml
    import cupy

    x, y = (cupy.asarray(a) if isinstance(a, np.ndarray) else cupy.from_dlpack(a) for a in (x, y))
    model = cuml.LogisticRegression(penalty=None, tol=tol, output_type="numpy").fit(x, y)
    return np.append(model.intercept_, model.coef_)[None]


def _sklearn(x, y, tol):
    import sklearn
    from sklearn.linear_model import LogisticRegression

    with sklearn.config_context(array_api_dispatch=True):
        model = LogisticRegression(C=np.inf, tol=tol).fit(_tensor(x), _tensor(y))
    return np.append(model.intercept_.cpu(), model.coef_.cpu())[None]


@workload("gpu-logistic-host", "the same, from the host", 2, GROUPS, host=True)
@workload("gpu-logistic", "logistic, 10M × 256, on the device", 2, GROUPS, host=False)
def logistic(scale, host):
    placed = _logistic(int(1e7 * scale), 256)
    x, y = map(np.array, placed) if host else placed
    rivals = {
        "PyTorch L-BFGS": lambda tol: _torch_path(_tensor(x), _tensor(y), [0.0], tol),
        "scikit-learn on PyTorch": functools.partial(_sklearn, x, y),
        "cuML": functools.partial(_cuml, x, y),
    }
    fit = lambda: jg.fit(x, y, family="binomial", dtype="float32").coef[None]  # noqa: E731
    return Job(
        fit,
        rivals,
        lambda coefs: _objectives(*placed, coefs, 0),
        1e-6,
        None if host else x,
        TOLERANCES,
        0 if host else 2,
    )


@workload("gpu-sweep-host", "the same, from the host", 20, GROUPS, host=True)
@workload(
    "gpu-sweep",
    "5 folds × 200 alphas and the refit, 1M × 256, on the device",
    20,
    GROUPS,
    host=False,
)
def sweep(scale, host):
    placed = _logistic(int(1e6 * scale), 256)
    x, y = map(np.array, placed) if host else placed
    alphas, folds = np.geomspace(10, 1e-5, 200), np.arange(len(x)) % 5

    def theirs(tol):
        data = _tensor(x), _tensor(y)
        return [
            _torch_path(*(array[folds != k] for array in data), alphas, tol)
            for k in (*range(5), -1)
        ][-1]

    def fit():
        return jg.sweep(
            x, y, family="binomial", grid={"alpha": alphas}, cv=folds, dtype="float32"
        ).coef

    return Job(
        fit,
        {"PyTorch L-BFGS loop": theirs},
        lambda coefs: _objectives(*placed, coefs, alphas),
        1e-4,
        None if host else x,
        TOLERANCES,
    )


@workload("gpu-responses-host", "the same, from the host", 5, GROUPS, host=True)
@workload(
    "gpu-responses", "1M Poisson fits with errors, 500 × 10, on the device", 5, GROUPS, host=False
)
def responses(scale, host):
    x, chunk = correlated(500, 10).astype(np.float32), min(50_000, int(1e6 * scale))

    def draw(key):
        return jax.random.poisson(
            key, jnp.exp(1 + x @ jax.random.normal(key, (10, chunk)) / 6)
        ).astype(np.float32)

    counts = jnp.hstack(
        [
            jax.jit(draw)(key)
            for key in jax.random.split(jax.random.key(0), int(1e6 * scale) // chunk)
        ]
    )
    counts, first = np.array(counts) if host else counts, np.asarray(counts[:, :2000], float)

    def judge(coefs):
        z = x.astype(float) @ coefs[:2000, 1:].T + coefs[:2000, 0]
        return (np.exp(z) - first * z).mean(axis=0)

    rivals = {"vmapped IRLS": peers.many_poisson(x, counts, chunk)["vmapped IRLS"]}
    return Job(
        lambda: fit_with_errors(x, counts, dtype="float32"),
        rivals,
        judge,
        1e-6,
        tolerances=TOLERANCES,
    )
