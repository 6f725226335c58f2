"""The commands, in this process, against statsmodels."""

import io
import json
import re
import shlex
import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import jaxglm as jg
from jaxglm.cli import main, runs

ROOT = Path(__file__).parents[1]
MANUAL = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
FIT = "fit data.csv 'y ~ x + g' --family poisson"
CONFIG = 'data = "data.csv"\nformula = "y ~ x + g"\nfamily = "poisson"\n'


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def frame(self):
        assert self.code == 0, self.err
        return pd.read_csv(io.StringIO(self.out))

    def fails(self, cause):
        assert (self.code, self.out) == (1, "")
        assert self.err.startswith("Error: ") and self.err.count("\n") == 1 and cause in self.err, (
            self.err
        )


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXGLM_CACHE", "off")
    monkeypatch.delenv("JAXGLM_TRACEBACK", raising=False)
    monkeypatch.setattr(runs, "find_spec", lambda name: None)  # drawing takes longer than fitting

    def call(line):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(line))
        return Ran(stopped.value.code, *capsys.readouterr())

    return call


@pytest.fixture
def data(cli):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=120), "g": rng.choice(list("abc"), 120), "z": rng.normal(size=120)}
    )
    frame = frame.assign(
        o=rng.normal(size=120) / 4, site=np.arange(120) // 6, junk=["1", "#DIV/0!", "3"] * 40
    )
    frame = frame.assign(
        y=rng.poisson(np.exp(0.5 + 0.4 * frame.x + frame.o)), y2=rng.poisson(2, 120)
    )
    frame.to_csv("data.csv", index=False)
    Path("model.toml").write_text(CONFIG)
    return frame


@pytest.fixture
def rand(cli):
    shutil.copytree(ROOT / "configs", "configs")
    return sm.datasets.randhie.load_pandas().data


def poisson(formula, frame, offset=None, **how):
    return smf.glm(formula, frame, family=sm.families.Poisson(), offset=offset).fit(
        tol=1e-12, **how
    )


def assert_matches(shown, reference):
    np.testing.assert_allclose(
        shown["coef"], reference.params[shown["names"]], rtol=1e-5, atol=1e-7
    )
    np.testing.assert_allclose(shown["std_errors"], reference.bse[shown["names"]], rtol=1e-5)
    assert shown["deviance"] == pytest.approx(reference.deviance)
    assert (shown["n_obs"], shown["converged"]) == (reference.nobs, True)


def test_the_manual(cli, rand):
    lines = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)).splitlines()
    ran = [cli(line.removeprefix("jaxglm ")) for line in lines]
    assert [one.code for one in ran] == [0] * 7, ran
    reference = poisson("mdvis ~ lncoins + disea", rand)
    np.testing.assert_allclose(
        pd.read_csv("predictions.csv")["mean"], reference.fittedvalues, rtol=1e-6
    )
    limits = reference.get_prediction().summary_frame()[["mean", "mean_ci_lower", "mean_ci_upper"]]
    np.testing.assert_allclose(ran[3].frame[["mean", "lower", "upper"]], limits, rtol=1e-6)
    assert all(
        text in ran[4].out for text in ("hlthp", "83934.24", "Device: ", "Time: ", "quickstart-001")
    )
    for name in ("table.csv", "config.toml"):
        assert Path("runs/config-001", name).read_bytes() == Path("runs/robust", name).read_bytes()


def test_the_manuals_config_equals_the_python_call(cli, rand):
    Path("sgd.toml").write_text(re.search(r"```toml\n(.*?)```", MANUAL, re.DOTALL)[1])
    solver = optax.sgd(optax.cosine_decay_schedule(0.05, 200), momentum=0.9)
    family = jg.families.NegativeBinomial(0.8)
    fit = jg.fit("mdvis ~ lncoins + disea", rand, family, solver=solver, batch_size=1024, epochs=10)
    np.testing.assert_allclose(cli("run sgd.toml --json").json["coef"], fit.coef, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "numbers"), [("quickstart", [1]), ("streamed", [1, 2]), ("all-devices", [1])]
)
def test_single_fit_configs(cli, rand, name, numbers):
    reference = poisson("mdvis ~ " + " + ".join(rand.columns[1:]), rand)
    for number in numbers:
        shown = cli(f"run configs/{name}.toml --json").json
        assert_matches(shown, reference)
        assert Path(shown["out"]) == Path(f"runs/{name}-00{number}")


@pytest.mark.parametrize(("name", "points"), [("elastic-net", 200), ("learning-rate", 10)])
def test_sweep_configs(cli, rand, name, points):
    ran, sweep = cli(f"run configs/{name}.toml --out out"), jg.load("out/model.npz")
    assert f"Best: point {sweep.best_index}," in ran.out and "Warning" not in ran.err
    assert len(pd.read_csv("out/table.csv")) == points
    np.testing.assert_allclose(pd.read_csv("out/best.csv")["coef"], sweep.best.coef)
    assert sweep.best.deviance == pytest.approx(83934, rel=0.005)


def test_batch_config(cli, rand):
    assert "3 converged" in cli("run configs/many-responses.toml --out out").out
    predicted = cli("predict out/model.npz configs/data/randhie.csv.gz").frame
    reference = smf.glm(
        "hlthf ~ lncoins + idp + physlm + disea", rand, family=sm.families.Binomial()
    ).fit()
    np.testing.assert_allclose(predicted["mean[hlthf]"], reference.fittedvalues, rtol=1e-5)


def test_candidates_and_an_offset_per_model(cli, data):
    shown = cli(
        """run model.toml --set 'candidates=["z", "o"]' --set 'offset=["o", "z"]' --json"""
    ).json
    assert shown["models"] == ["z", "o"]
    assert shown["coef"][0][-1] == pytest.approx(
        poisson("y ~ x + g + z", data, data.o).params["z"], rel=1e-5
    )


def test_sweep_with_validation_and_schedules(cli, data):
    rates = "[{schedule = 'constant', value = 1e-9}, {schedule = 'constant', value = 0.05}]"
    Path("model.toml").write_text(
        f"{CONFIG}solver = 'adam'\nvalidation = 'data.csv'\ngrid.learning_rate = {rates}"
    )
    shown = cli("run model.toml --json --out out").json
    assert shown["best_params"] == {"learning_rate": "constant(value=0.05)"}
    assert pd.read_csv("out/table.csv")["learning_rate"][1] == "constant(value=0.05)"
    predicted = cli("predict out/model.npz data.csv").frame
    np.testing.assert_allclose(predicted["mean"], jg.load("out/model.npz")[1].predict(data))


def test_a_sweep_without_scores_has_no_best(cli, data):
    shown = cli("run model.toml --set 'grid.alpha=[0.1, 1]' --json --out out").json
    assert (shown["coef"], shown["best_index"], len(shown["points"])) == (None, None, 2)
    cli("predict out/model.npz data.csv").fails("no held-out scores")


@pytest.mark.parametrize("how", ["", "--stream"])
def test_offset_and_clusters(cli, data, how):
    reference = poisson("y ~ x + g", data, data.o)
    assert_matches(
        cli(f"{FIT} --offset o --clusters site --errors model --json {how}").json, reference
    )


def test_reader_options(cli, data):
    data.assign(x=data.x.where(data.index != 3)).to_csv(
        "data.csv", sep=":", decimal=",", na_rep="?", encoding="utf-16"
    )
    cli(FIT).fails("encoding")
    ran = cli(f"{FIT} --encoding utf-16 --separator : --decimal , --missing ? --json")
    assert_matches(ran.json, poisson("y ~ x + g", data.drop(3)))
    assert ran.err == "Warning: Dropped 1 of 120 rows, which have missing values.\n"


def test_a_fit_that_does_not_converge_warns_and_succeeds(cli, data):
    ran = cli(f"{FIT} --set max_iter=1 --json")
    assert (ran.json["converged"], ran.json["std_errors"]) == (False, None)
    assert ran.err.startswith("Warning: The fit did not converge") and ran.err.count("\n") == 1


def test_an_aliased_column_is_null(cli, data):
    shown = cli("fit data.csv 'y ~ x + I(2 * x) + z' --family poisson --json").json
    assert shown["coef"][2] is None and shown["std_errors"][2] is None


def test_multinomial_labels_may_look_like_numbers(cli, data):
    data.assign(k=data.g.map({"a": "1", "b": "2", "c": "3+"})).to_csv("data.csv", index=False)
    assert cli("fit data.csv 'k ~ x' --family multinomial --json --out m.npz").json["classes"] == [
        "1",
        "2",
        "3+",
    ]
    assert list(cli("predict m.npz data.csv").frame) == ["mean[1]", "mean[2]", "mean[3+]"]


def test_predict_keeps_every_row_in_order(cli, data):
    cli(f"{FIT} --offset o --out m.npz")
    new = data[["g", "o", "x"]][::-1].assign(x=data.x.where(data.index != 7))
    new.to_parquet("new.parquet")
    expected = np.log(poisson("y ~ x + g", data, data.o).fittedvalues).where(data.index != 7)[::-1]
    np.testing.assert_allclose(
        cli("predict m.npz new.parquet --kind link").frame["link"], expected, atol=1e-6
    )
    plain = cli("predict m.npz new.parquet --offset 0 --interval 0.9").frame
    np.testing.assert_allclose(plain["mean"], np.exp(expected - new.o), rtol=1e-6)
    assert plain.isna().sum().tolist() == [1, 1, 1]

    new.assign(g="new").to_csv("new.csv")
    cli("predict m.npz new.csv").fails("'new'")
    assert len(cli("predict m.npz new.csv --unseen reference").frame) == 120
    for name in ("m.npz", "./new.csv"):
        cli(f"predict m.npz new.csv --out {name}").fails("one of the inputs")


def test_formulas_need_trust(cli, data):
    formula = "y ~ x.clip(-1, 1) + g"
    cli(f"fit data.csv '{formula}'").fails("--trust")
    cli(f"run model.toml --set 'formula={formula}'").fails("--trust")
    assert cli(f"fit data.csv '{formula}' --family poisson --trust --out m.npz").code == 0
    cli("predict m.npz data.csv").fails("--trust")
    assert len(cli("predict m.npz data.csv --trust").frame) == 120


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("alhpa = 1", "Did you mean 'alpha'?"),
        ("trust = true", "cannot set trust"),
        ("alpha = -1", "alpha must be"),
        ("stream = 'no'", "true or false"),
        ("theta = 2", "poisson family has no theta"),
        ("link = 'lgo'", "Did you mean 'log'?"),
        ("errors = 'HC9'", "kind of standard error"),
        ("errors = 'cluster'", "need clusters"),
        ("cv = 5", "needs a grid"),
        ("grid.alpah = [1]", "Did you mean 'alpha'?"),
        ("responses = ['y']\ngrid.alpha = [1]", "cannot be combined with grid"),
        ("solver = 'sgd'\nsolver_args.momentun = 1", "Did you mean 'momentum'?"),
        ("solver = 'sgd'\nlearning_rate.schedule = 'cosine_decai'", "Did you mean 'cosine_decay'?"),
        ("alpha = ", "line 4"),
    ],
)
def test_a_bad_config_is_refused_before_its_data_is_opened(cli, line, cause):
    Path("bad.toml").write_text(f"{CONFIG}{line}\n")
    cli("run bad.toml").fails(cause)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.toml", "absent.toml"),
        ("run model.toml --set alpha", "key=value"),
        ("run model.toml --set formula=", "has no formula"),
        ("run model.toml --out .", "not empty"),
        ("fit absent.csv y~x", "absent.csv"),
        ("fit data.csv y~sight+sitee", "Unknown column 'sight'"),
        ("fit data.csv y~sitee", "Did you mean 'site'?"),
        ("fit data.csv y~junk", "'#DIV/0!' in data row 2"),
        ("fit data.csv y~x --out data.csv", "one of the inputs"),
        ("fit data.csv y~x --out absent/m.npz", "folder that exists"),
        ("predict data.csv data.csv", "not a jaxglm model"),
    ],
)
def test_failures_take_one_line(cli, data, line, cause):
    cli(line).fails(cause)


def test_paths_are_relative_to_where_they_are_written(cli, data):
    Path("a[1]").mkdir()
    Path("a[1]/model.toml").write_text(CONFIG.replace("data.csv", "part*.csv"))
    data[:110].to_csv("a[1]/part.csv")
    assert cli("run a[1]/model.toml --json --out first").json["n_obs"] == 110
    assert cli("run first/config.toml --json").json["n_obs"] == 110
    assert cli("run a[1]/model.toml --set data=data.csv --json").json["n_obs"] == 120


def test_a_runs_files(cli, data, monkeypatch):
    assert "pip install" in cli("run model.toml --out bare").err
    monkeypatch.setattr(runs, "find_spec", lambda name: True)
    assert cli("run model.toml --out out").code == 0
    assert {"config.toml", "table.csv", "model.npz", "coefficients.png"} <= {
        p.name for p in Path("out").iterdir()
    }
    config = tomllib.loads(Path("out/config.toml").read_text(encoding="utf-8"))
    assert config["seed"] == 0 and config["provenance"].keys() >= {"device", "jax", "jaxglm"}


def test_an_interrupted_run_resumes_in_the_same_folder(cli, data, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    line = "run model.toml --out out --set checkpoint=out/steps --json"
    with monkeypatch.context() as patch:
        patch.setattr(runs, "write", interrupt)
        assert cli(line).code == 130
    cli(f"{line} --set alpha=1").fails("different alpha")
    assert_matches(cli(line).json, poisson("y ~ x + g", data))
    cli(line).fails("not empty")


@pytest.mark.parametrize("how", ["", "--stream"])
def test_columns_are_found_whatever_their_case(cli, data, how):
    data.rename(columns=str.upper).to_csv("data.csv", index=False)
    reference = poisson("y ~ x + g", data, data.o)
    shown = cli(f"{FIT} --offset o --clusters Site --errors model --out m.npz --json {how}").json
    assert_matches(shown, reference)
    for offset in "", "--offset O":
        predicted = cli(f"predict m.npz data.csv {offset}").frame
        np.testing.assert_allclose(predicted["mean"], reference.fittedvalues, rtol=1e-6)


def test_a_run_leaves_drop_first_to_the_penalty(cli, data):
    assert cli("run model.toml --out out").code == 0
    assert "drop_first" not in tomllib.loads(Path("out/config.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize("how", ["", "--stream"])
def test_a_subtracted_column_must_exist_but_is_not_read(cli, data, how):
    data[["y", "x", "g", "junk"]].to_csv("data.csv")
    shown = cli(f"fit data.csv 'y ~ . - junk' --family poisson --json {how}").json
    assert_matches(shown, poisson("y ~ x + g", data))
    cli(f"fit data.csv 'y ~ . - jnuk' {how}").fails("Did you mean 'junk'?")
