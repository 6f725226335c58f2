"""Saved models open whole, and bad files are named.

The files in saved/ must open in every later release.
"""

import json
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from support import N, data

import jaxglm as jg

X, Y = data()
FRAME = pd.DataFrame(
    {
        "a": X[:, 0],
        "b": X[:, 1],
        "g": np.array(list("uvw"))[np.arange(N) % 3],
        "y": Y,
        "o": X[:, 2] / 5,
    }
)
FRAME["k"] = data("negative_binomial")[1]
SAVED = Path(__file__).with_name("saved")
MAKERS = {
    "fit": lambda: jg.fit(
        "k ~ bs(a, df=4) + g * poly(b, 2)", FRAME, family="negative_binomial", offset="o"
    ),
    "multinomial": lambda: jg.fit(FRAME[["a", "b"]], FRAME["g"], family="multinomial"),
    "fits": lambda: jg.fit_many("~ a + g", FRAME, responses=["y", "k"], family="quasipoisson"),
    "sweep": lambda: jg.sweep(
        "y ~ a + g", FRAME, family="poisson", grid={"alpha": [0.01, 1]}, cv=2, drop_first=True
    ),
}


@pytest.mark.parametrize("name", MAKERS)
def test_each_kind_survives_a_round_trip_and_its_first_format_still_opens(name, tmp_path):
    original = MAKERS[name]()
    original.save(tmp_path / "model")
    for loaded in (jg.load(tmp_path / "model"), jg.load(SAVED / f"{name}-1.npz")):
        assert type(loaded) is type(original) and loaded.names == original.names
        pd.testing.assert_frame_equal(loaded.table(), original.table(), rtol=1e-5)
        one, expected = (
            getattr(r, "best", r[1] if name == "fits" else r) for r in (loaded, original)
        )
        assert_allclose(one.predict(FRAME), expected.predict(FRAME), rtol=1e-6)
        assert "Residual deviance" in one.summary()
        with pytest.raises(ValueError, match="needs the training rows"):
            one.residuals()
    if name == "fit":
        assert jg.load(tmp_path / "model").summary() == original.summary()
        assert_allclose(
            jg.load(tmp_path / "model").mean_interval(FRAME), original.mean_interval(FRAME)
        )
        assert_allclose(
            pickle.loads(pickle.dumps(original)).predict(FRAME), original.predict(FRAME)
        )


def test_a_custom_family_is_passed_again(tmp_path):
    family = jg.Family(log_partition=jnp.exp)
    (fit := jg.fit(X, Y, family=family)).save(tmp_path / "m.npz")
    with pytest.raises(ValueError, match="family="):
        jg.load(tmp_path / "m.npz")
    assert_allclose(jg.load(tmp_path / "m.npz", family=family).predict(X), fit.predict(X))


def rewritten(path, change):
    arrays = dict(np.load(SAVED / "fit-1.npz"))
    header = json.loads(arrays["header"].tobytes())
    change(header)
    np.savez(path, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    return path


def test_bad_files_are_named(tmp_path):
    (tmp_path / "cut.npz").write_bytes((SAVED / "fit-1.npz").read_bytes()[:2000])
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps([1]))
    np.savez(tmp_path / "foreign.npz", x=X)
    for name in ("cut", "pickle", "foreign"):
        with pytest.raises(ValueError, match="not a jaxglm model file"):
            jg.load(tmp_path / f"{name}.npz")
    with pytest.raises(ValueError, match="newer jaxglm"):
        jg.load(rewritten(tmp_path / "new.npz", lambda header: header.update(jaxglm_format=99)))
    with pytest.raises(ValueError, match="damaged"):
        jg.load(rewritten(tmp_path / "part.npz", lambda header: header.pop("schema")))


def test_a_formula_in_a_file_runs_no_code(tmp_path):
    formula = f"k ~ I(open({str(tmp_path / 'ran')!r}, 'w'))"
    with pytest.raises(ValueError, match="trust"):
        jg.load(
            rewritten(
                tmp_path / "m.npz",
                lambda header: header["schema"]["encoder"].update(formula=formula),
            )
        )
    assert not (tmp_path / "ran").exists()
