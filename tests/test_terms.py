"""What a formula means: its grammar, its arithmetic, its limits, and its coding under a penalty."""

import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_formula import DATA, Batches, dense, learn, reloaded

from jaxglm.tables.formulas import FormulaEncoder
from jaxglm.tables.formulas.syntax import parse
from jaxglm.tables.frames import FrameEncoder

X, Z, K = (DATA[name].to_numpy(float) for name in "xzk")
CONTEXT = {"np": np, "pd": pd, "demean": lambda x: x - np.mean(x), "halve": lambda x: x / 2}


def random_terms(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "c", "d", "`e:f`", "log( a )", "{a+b}", "C(`b`, Sum)"])
    left = random_terms(rng, depth - 1)
    right = random_terms(rng, rng.integers(depth))
    forms = ["{} + {}", "{} - {}", "({}) * {}", "{}:({})", "{} / {}", "{} %in% {}", "({} + {})^2"]
    return rng.choice([*forms, "0 + {} + {}" if depth == 3 else "[{} + {}]"]).format(left, right)


def test_terms_are_those_of_formulaic():
    rng = np.random.default_rng(0)
    for _ in range(150):
        text = f"y ~ {random_terms(rng, 3)}"
        parsed = parse(text, ())
        terms = ["1"] * parsed.intercept + [term.label for term in parsed.terms]
        assert terms == [str(term) for term in formulaic.Formula(text).rhs], text


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("I(k^2)", K**2),
        ("I(-x^2)", -(X**2)),
        ("I(2*x^2+1)", 2 * X**2 + 1),
        ("log(x^2)", np.log(X**2)),
        ("{k^-1}", 1 / K),
        ("I(z^2^0.5)", Z ** np.sqrt(2)),
        ("I(2^k)", 2**K),
        ("I((g == '^') + k^2)", K**2),
        ("I(flag + (x > 0))", DATA.flag * 1.0 + (X > 0)),
        ("I(flag - (x > 0))", DATA.flag * 1.0 - (X > 0)),
        ("exp(flag)", np.exp(1.0 * DATA.flag)),
        ("I(-flag)", -1.0 * DATA.flag),
        ("I((flag & (x > 0)) == 1)", DATA.flag & (X > 0)),
    ],
)
def test_arithmetic_is_as_in_r(term, expected):
    encoder, _, y = learn(f"{term} ~ {term}", DATA, trust=False)
    assert_allclose(y, expected)
    assert_allclose(dense(reloaded(encoder).encode(DATA))[:, 0], expected)


def test_unsigned_integers_can_go_below_zero():
    frame = pd.DataFrame({"a": np.uint64([1, 5]), "b": np.uint64([3, 2])})
    assert dense(learn("~ I(a - b)", frame)[1]).tolist() == [[-2], [3]]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y - z ~ x", "one response"),
        ("y^2 ~ x", "one response"),
        ("y ~ . - Time", "Did you mean 'time'"),
        ("y ~ log(x, z)", "last argument"),
        ("y ~ I(x - mean(x))", r"I\(x - mean\(x\)\).*other rows: center"),
        ("-y ~ x", "one response"),
        ("y ~ I(flag & k > 2)", "brackets"),
        ("y ~ I(k == 2 | k == 10)", "brackets"),
        ("y ~ I(g * 3)", "Only numbers"),
        ("y ~ " + "(" * 2000 + "x" + ")" * 2000, "too deeply"),
    ],
    ids=lambda text: text[:24],
)
def test_what_r_reads_differently_is_refused(formula, message):
    with pytest.raises(ValueError, match=message):
        learn(formula, DATA)


@pytest.mark.parametrize("name", ["lambda", "None", "cm³", "µ", "ﬁt", "o", "a^b", "it's (x", "~"])
def test_any_name_can_be_quoted(name):
    frame = DATA.assign(**{name: Z, f"{name} 2": K})
    encoder = reloaded(learn(f"y ~ `{name}` + log(`{name}` / `{name} 2`)", frame, trust=False)[0])
    assert encoder.names == (name, f"log(`{name}` / `{name} 2`)")
    assert_allclose(dense(encoder.encode(frame)), np.c_[Z, np.log(Z / K)])


def test_a_column_named_by_a_number_is_not_the_intercept():
    frame = pd.DataFrame({"y": K, 0: X, 1: Z, 2: K})
    assert_array_equal(dense(reloaded(learn("y ~ .", frame)[0]).encode(frame)), np.c_[X, Z, K])


ACROSS_ROWS = [
    "I(x - x.mean())",
    "I(x / np.std(x))",
    "I(z / max(z))",
    "I(z / len(z))",
    "I(time - time.min())",
    "I(x > x.median())",
    "x.rank()",
    "np.cumsum(x)",
    "x.shift()",
    "x.sort_values()",
    "x.clip(upper=x.quantile(0.98))",
    "pd.qcut(x, 4, labels=False)",
    "pd.cut(x, 3)",
    "pd.get_dummies(g)",
    "g.map(g.value_counts())",
    "x.groupby(g).transform('mean')",
    "np.isin(k, y)",
    "demean(x)",
    "bs(x - x.mean(), df=4)",
    "C(x > x.mean())",
]


@pytest.mark.parametrize("term", ACROSS_ROWS)
def test_a_term_that_depends_on_other_rows_is_refused(term):
    for attempt in (
        lambda: learn(f"y ~ z + {term}", DATA, context=CONTEXT),
        lambda: learn(f"{term} ~ z", DATA, context=CONTEXT),
        lambda: FormulaEncoder.learn_batches(f"y ~ {term}", Batches(DATA), context=CONTEXT),
    ):
        with pytest.raises(ValueError, match=r"other rows.*center") as error:
            attempt()
        assert term in str(error.value)


def test_an_untrusted_mean_is_told_of_center():
    with pytest.raises(ValueError, match=r"x\.mean\(\).*center"):
        learn("y ~ I(x - x.mean())", DATA, trust=False)


def test_dependence_is_seen_beyond_a_constant_first_batch():
    with pytest.raises(ValueError, match="other rows"):
        FormulaEncoder.learn_batches("y ~ I(k - k.mean())", Batches(DATA.sort_values("k"), 13))


@pytest.mark.parametrize(
    "term",
    [
        "halve(x)",
        "x.clip(-1, 1).abs()",
        "pd.cut(z, [0, 2, 3, 9])",
        "g.str.upper()",
        "np.isin(k, [2, 10])",
        "bs(x, knots=np.quantile(x, [0.3, 0.6]))",
        "scale(x, center=x.median())",
    ],
)
def test_a_row_gets_the_same_columns_alone(term):
    encoder, encoded, _ = learn(f"y ~ {term}", DATA, context=CONTEXT)
    assert_allclose(dense(encoder.encode(DATA[50:51])), dense(encoded)[50:51])


@pytest.mark.parametrize("dtype", ["float64", "Int8"])
def test_a_term_may_deal_with_its_own_gaps(dtype):
    frame = pd.DataFrame({"y": [1, 2, 3, 4], "x": pd.array([2, None, 4, 9], dtype)})
    frame["g"] = ["a", "b", None, "a"]
    formula = "y ~ x.fillna(0) + x.isna() + g.fillna('none')"
    expected = [[2, 0, 0, 0], [0, 1, 1, 0], [4, 0, 0, 1], [9, 0, 0, 0]]
    for encoder in learn(formula, frame)[0], FormulaEncoder.learn_batches(formula, Batches(frame)):
        assert dense(encoder.encode(frame)).tolist() == expected
        assert dense(encoder.encode(frame[1:2])).tolist() == expected[1:2]
    assert learn("y ~ x.isna() + I(x > 3)", frame)[1].kept.tolist() == [0, 2, 3]
    with pytest.raises(ValueError, match="other rows"):
        learn("y ~ x.astype(float).fillna(x.mean())", frame)


WIDE = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 30))).add_prefix("x")
NAMES = list(WIDE.columns)


@pytest.mark.parametrize(
    "right",
    [
        "(.)^30",
        " * ".join(NAMES),
        "(.):(.):(.):(.):(.):(.)",
        "C(x0):C(x1):C(x2)",
        ":".join(f"C({name} > 0)" for name in NAMES),
        ":".join(f"poly({name}, 9)" for name in NAMES[:6]),
        "bs(x0, df=10**9)",
        "cr(x0, 10**6)",
        "poly(x0, 10**9, raw=True)",
    ],
    ids=lambda text: text[:24],
)
def test_a_formula_past_a_limit_is_refused(right):
    with pytest.raises(ValueError, match="limit"):
        learn(f"~ {right}", WIDE)


def test_the_limits_hold_for_batches_and_saved_models():
    with pytest.raises(ValueError, match="limit"):
        FormulaEncoder.learn_batches("~ poly(x0, 10**9)", lambda: [(WIDE, None)])
    for small, large in [("~ .", "~ (.)^30"), ("~ C(x0) + C(x1) + C(x2)", "~ C(x0):C(x1):C(x2)")]:
        saved = learn(small, WIDE)[0].to_json() | {"formula": large}
        with pytest.raises(ValueError, match="limit"):
            FormulaEncoder.from_json(saved)


def test_a_high_power_of_few_terms_is_within_the_limits():
    assert len(learn("~ (x0 + x1 + x2 + x3)^1000000000", WIDE)[0].names) == 15


@pytest.mark.parametrize(
    ("right", "names"),
    [
        ("g + h", "g[a] g[b] g[c] h[lo] h[hi]"),
        ("x * h", "x h[lo] h[hi] x:h[lo] x:h[hi]"),
        (
            "C(k > 2):h",
            "C(k>2)[False]:h[lo] C(k>2)[True]:h[lo] C(k>2)[False]:h[hi] C(k>2)[True]:h[hi]",
        ),
        ("h * C(flag, Sum)", "h[lo] h[hi] F[S.False] h[lo]:F[S.False] h[hi]:F[S.False]"),
        ("0 + h + C(flag, Sum)", "h[lo] h[hi] F[S.False]"),
        ("h + C(g, Treatment('b'))", "h[lo] h[hi] G[T.a] G[T.c]"),
    ],
)
def test_under_a_penalty_only_named_levels_are_dropped(right, names):
    formula = f"y ~ {right}"
    names = names.replace("F[", "C(flag,Sum)[").replace("G[", "C(g,Treatment('b'))[").split()
    encoder, encoded, _ = learn(formula, DATA, drop_first="named")
    batched = FormulaEncoder.learn_batches(formula, Batches(DATA), drop_first="named")
    for same in encoder, reloaded(encoder), batched:
        assert [name.replace(" ", "") for name in same.names] == names
        assert_array_equal(dense(same.encode(DATA)), dense(encoded))


def test_under_a_penalty_an_unseen_level_has_no_effect():
    new = DATA[:1].assign(g="new", f="new")
    encoder = learn("y ~ g + C(f, Treatment('q'))", DATA, drop_first="named")[0]
    assert dense(reloaded(encoder).encode(new, unseen="reference")).tolist() == [[0] * 6]
    encoder, encoded = FrameEncoder.learn(DATA[["g"]], drop_first="named")
    assert_array_equal(dense(encoded), pd.get_dummies(DATA.g))
    loaded = FrameEncoder.from_json(json.loads(json.dumps(encoder.to_json())))
    assert dense(loaded.encode(new, unseen="reference")).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("caret", [3, 0, 1, 4]),
        ("booleans", [1, 1, 1, 0]),
        ("mean", [-2, -1, 0, 3]),
        ("gaps", [0.5, 1.5, 4]),
        ("response", [-11.5, -8.5, -3.5, 23.5]),
        ("one", [1, 2, 3, 5]),
        ("decimal", [1, 1, 0, 0]),
    ],
)
def test_a_formula_saved_by_the_first_release_keeps_its_meaning(name, expected):
    frame = pd.DataFrame(
        {
            "k": [1, 2, 3, 6],
            "x": [0.5, 1.5, None, 4.0],
            "a": [True, True, False, False],
            "b": [True, False, True, False],
            "0": [1.0, 2, 3, 5],
            "id": [Decimal(value) for value in (10**20, 10**20 + 1, 5, 5)],
        }
    )
    saved = json.loads((Path(__file__).parent / "saved/formulas-1.json").read_text())[name]
    encoder = FormulaEncoder.from_json(saved, trust=True)
    for same in encoder, reloaded(encoder, trust=True):
        assert dense(same.encode(frame)).T.tolist() == [expected]


def test_libraries_load_only_when_they_are_needed(tmp_path):
    DATA.to_csv(tmp_path / "data.csv")
    code = """if True:
        import sys
        import jaxglm
        assert not {"pandas", "formulaic", "pyarrow", "duckdb"} & set(sys.modules)
        from jaxglm.tables.formulas import FormulaEncoder
        frame = jaxglm.scan("data.csv").read()
        FormulaEncoder.learn("y ~ x * g + C(k) + log(z) + I(x^2)", frame)[0].encode(frame)
        assert not {"formulaic", "narwhals", "pyarrow.parquet"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
