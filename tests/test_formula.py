"""Formulas against formulaic's own matrices, and learning in batches against learning in memory."""

import itertools
import json
import pickle
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pytest
from formulaic.transforms import stateful_transform

from jaxglm.design.coded import Coded
from jaxglm.tables.formulas import FormulaEncoder, referenced_columns, text_columns
from jaxglm.tables.formulas.batched import quantiles

learn = FormulaEncoder.learn


def make(n=120, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "y": rng.poisson(3, n),
            "x": rng.normal(size=n),
            "z": rng.uniform(1, 5, n),
            "k": rng.choice([2, 10, 33], n),
            "g": rng.choice(list("abc"), n),
            "h": pd.Categorical(rng.choice(["lo", "hi"], n), ["lo", "hi"]),
            "f": rng.choice(list("pqrs"), n),
            "flag": rng.random(n) < 0.5,
            "odd name": rng.uniform(1, 2, n),
            "time": 1.7e12 + rng.uniform(0, 3e8, n),
        }
    )


DATA = make()


def dense(encoded):
    blocks = [np.empty((encoded.n_rows, 0))]
    for piece in encoded.pieces:
        if isinstance(piece, Coded):
            values = 1.0 if piece.values is None else piece.values[:, None]
            piece = (piece.codes[:, None] == np.arange(piece.width)) * values
        blocks.append(piece)
    return np.hstack(blocks)[:, slice(None) if encoded.order is None else encoded.order]


def reloaded(encoder, **options):
    return FormulaEncoder.from_json(
        json.loads(json.dumps(encoder.to_json(), allow_nan=False)), **options
    )


def check_against_formulaic(right, drop_first=True):
    expected = formulaic.model_matrix(
        f"y ~ {right}", DATA, ensure_full_rank=drop_first, context={}
    ).rhs
    encoder, encoded, y = learn(f"y ~ {right}", DATA, drop_first=drop_first, trust=False)
    assert ["Intercept"] * encoder.intercept + list(encoder.names) == list(expected.columns)
    terms = [str(s.term) for s in expected.model_spec.structure for _ in s.columns]
    assert list(encoder.terms) == terms[encoder.intercept :]
    expected = expected.to_numpy(float)[:, int(encoder.intercept) :]
    np.testing.assert_allclose(dense(encoded), expected, atol=1e-12)
    np.testing.assert_allclose(
        dense(reloaded(encoder).encode(DATA[5:7])), expected[5:7], atol=1e-12
    )
    np.testing.assert_array_equal(y, DATA.y)


STATEFUL = [
    "center(x) + scale(z) + standardize(k) + g",
    "scale(x, center=False) + scale(z, center=2, ddof=0)",
    "poly(x, 4) + poly(k, 2):g + poly(z, 2, raw=True)",
    "bs(x, df=6) + bs(k, df=3) + bs(z, knots=[2, 3], degree=2)",
    "bs(z, df=5, lower_bound=2, extrapolation='clip')",
    "bs(x, df=5, include_intercept=True) * g",
    "bs(x, df=4):g:poly(z, 2):h",
    "cr(x, df=5) + cc(z, df=4) + cr(np.round(z), df=3)",
    "g * cr(x, df=4, constraints='center')",
    "I(center(x) ** 2) + bs(scale(np.log(z)), df=4) + C(center(z) > 0)",
]
STATELESS = [
    *[
        "1",
        "x + z",
        "-1 + x",
        "g",
        "0 + g + h",
        "g * h",
        "g:h",
        "g:h - 1",
        "g + g:h",
        "g / x",
        "x:g",
        "x * g * h",
    ],
    *[
        "g:h:f",
        "(g + h + x) ** 2",
        "C(k)",
        "C(k) * x",
        "C(flag) + flag:x",
        "flag * g",
        "2:x + 3:g",
        ".",
        ". - f + x:g",
    ],
    *[
        "C(g, Treatment('b'))",
        "C(g, contr.treatment('c')) * h",
        "C(f, contr.SAS)",
        "C(g, levels=['c', 'a', 'b'])",
    ],
    *[
        "C(g, contr.sum) * h",
        "0 + C(f, contr.poly) + C(g, Sum)",
        "C(f, contr.helmert):x",
        "C(f, contr.diff) * g",
    ],
    *[
        "C(g, [[1, 0], [0, 2], [-1, -1]])",
        "C(g, {'u': [1, 0, -1]}) - 1",
        "np.log(z) + log(z):g + I(x ** 2) + {x / z}",
    ],
    *[
        "`odd name` * g",
        "np.log(`odd name`)",
        "Q('odd name')",
        "I(x > 0) + I((g == 'a') & (z < 3))",
        "C(k // 10)",
    ],
]


@pytest.mark.parametrize("right", STATELESS + STATEFUL)
def test_equals_formulaic(right):
    check_against_formulaic(right)


@pytest.mark.parametrize("right", ["g + h", "g * h + x:f", "0 + C(g, contr.sum) * bs(x, df=4)"])
def test_every_level_kept_equals_formulaic(right):
    check_against_formulaic(right, drop_first=False)


@pytest.mark.parametrize("seed", range(30))
def test_random_interactions_equal_formulaic(seed):
    rng = np.random.default_rng(seed)
    factors = ["g", "h", "C(k, contr.sum)", "x", "poly(z, 2)"]
    terms = [
        ":".join(rng.permutation(factors)[: rng.integers(1, 5)]) for _ in range(rng.integers(1, 5))
    ]
    check_against_formulaic(" + ".join([str(rng.integers(2)), *terms]))


def test_categoricals_are_never_expanded():
    rng = np.random.default_rng(1)
    frame = make(50_000).assign(g=pd.Categorical(rng.integers(1000, size=50_000)))
    tracemalloc.start()
    encoder, encoded, _ = learn("y ~ g * h + x:g + bs(z, df=3):g", frame)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(isinstance(piece, Coded) for piece in encoded.pieces) and len(encoder.names) == 5999
    assert peak < 20e6  # one byte for each indicator of g alone would be 50e6


def test_precision_and_copies():
    frame = pd.DataFrame(np.ones((9, 4), np.float32), columns=list("yabc"))
    [piece] = learn("y ~ .", frame)[1].pieces
    assert piece.dtype == np.float32 and np.shares_memory(piece, frame["a"].to_numpy())
    big = pd.DataFrame({"small": np.int8([100]), "big": [4 * 10**9]})
    np.testing.assert_array_equal(
        dense(learn("~ I(small + small) + I(big ** 2) + big:small", big)[1]), [[200, 16e18, 4e11]]
    )


@pytest.mark.parametrize(
    "convert", [lambda frame: frame.set_axis([0] * len(frame)), pl.from_pandas]
)
def test_rows_are_dropped_before_anything_is_learned(convert):
    frame = DATA.astype({"y": float, "k": "Int64"})
    frame.loc[0, "y"], frame.loc[1, "g"], frame.loc[2, "k"], frame.loc[3, "z"] = (
        np.nan,
        None,
        None,
        -1,
    )
    frame.loc[[0, 3, 4], ["g", "x"]] = "only in dropped rows", 1e6
    formula = "y ~ g + bs(x, df=4) + center(np.log(z)) + C(k)"
    encoder, encoded, y = learn(formula, convert(frame), usable=np.arange(120) != 4)
    expected = formulaic.model_matrix(formula, DATA[5:]).rhs
    assert encoded.kept.tolist() == list(range(5, 120)) and encoder.names == tuple(
        expected.columns[1:]
    )
    np.testing.assert_allclose(dense(encoded), expected.iloc[:, 1:], atol=1e-12)
    np.testing.assert_array_equal(y, DATA.y[5:])
    assert encoder.encode(convert(frame[1:].drop(index=4))).kept.tolist() == list(range(3, 118))
    empty, y = encoder.encode_labelled(convert(frame[:4]))
    assert dense(empty).shape == (0, len(encoder.names)) and y.shape == (0,)


def test_responses():
    assert learn("~ x", DATA)[2] is None
    assert learn("flag ~ x", DATA)[2].dtype == bool
    assert learn("C(k) ~ x", DATA)[2].classes.tolist() == [2, 10, 33]
    encoder, _, y = learn(
        "np.log(z) ~ . - g - f - h", DATA, exclude=["time", "odd name"], intercept=False
    )
    np.testing.assert_array_equal(y, np.log(DATA.z))
    assert (encoder.columns, encoder.response_columns, encoder.intercept) == (
        ("y", "x", "k", "flag"),
        ("z",),
        False,
    )
    assert reloaded(encoder).names == encoder.names
    encoder = reloaded(learn("h ~ x", DATA)[0])
    _, y = encoder.encode_labelled(pd.DataFrame({"h": ["hi"], "x": [0]}))
    assert y.codes.tolist() == [1] and y.classes.tolist() == ["lo", "hi"]
    with pytest.raises(ValueError, match="response 'h' has unseen levels: 'mid'"):
        encoder.encode_labelled(DATA.assign(h="mid"), unseen="reference")


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y + z ~ x", "one response"),
        ("poly(z, 2) ~ x", "must be one column"),
        ("y ~ flags", "column 'flags'. Did you mean 'flag'"),
        ("y ~ log(flags)", "column 'flags'"),
        ("y ~ offset(z)", "offset="),
        ("y ~ x +", "Cannot parse"),
        ("y ~ (x", "Cannot parse"),
        ("y ~ x | g", "Cannot parse"),
        ("y ~ x ~ g", "one '~'"),
        ("y ~ log(g)", r"Cannot evaluate the term 'log\(g\)'"),
        ("y ~ log(-z)", "No rows"),
        ("y ~ poly(k, 3)", "distinct values"),
        ("y ~ center(log(y))", "infinite"),
        ("y ~ C(g, Treatment('d'))", "reference level"),
        ("y ~ C(g, levels=['a', 'b'])", "'c'"),
        ("y ~ I(x.mean())", "a value for each row"),
    ],
)
def test_bad_formulas(formula, message):
    with pytest.raises(ValueError, match=message):
        learn(formula, DATA)


def test_predicting():
    encoder = learn("y ~ 0 + C(g, Treatment('b')) * x + C(k) + I(f == '1') + bs(z, df=4)", DATA)[0]
    new = DATA[:3].drop(columns="y")
    with pytest.raises(ValueError, match=r"unseen levels: 'new'.*unseen=\"reference\""):
        encoder.encode(new.assign(g="new"))
    scored = encoder.encode(new.assign(g="new", k=new.k * 1.0), unseen="reference")
    np.testing.assert_array_equal(dense(scored), dense(encoder.encode(new.assign(g="b"))))
    for changed in [new.assign(f=1), new.assign(k="2"), new.assign(x="1"), new.drop(columns="x")]:
        with pytest.raises(ValueError, match=r"olumn '[fkx]'"):
            encoder.encode(changed, unseen="reference")
    with pytest.warns(UserWarning, match="extrapolated"):
        assert np.isfinite(dense(encoder.encode(new.assign(z=9.0)))).all()


def test_unusual_names_and_levels():
    frame = pd.DataFrame(
        {
            "Sepal.Length": [1.0, 2, 4],
            "scale": [1.0, 2, 3],
            "band": pd.cut([1, 11, 5], [0, 2, 10, 20]),
            "day": pd.to_datetime(["2020-01-02", "2020-01-01", "2020-01-01"]),
        }
    )
    encoder = reloaded(
        learn("~ log2(Sepal.Length) + scale(scale) + band + C(day)", frame, trust=False)[0]
    )
    assert encoder.names[2:] == (
        "band[T.(2, 10]]",
        "band[T.(10, 20]]",
        "C(day)[T.2020-01-02 00:00:00]",
    )
    np.testing.assert_allclose(
        dense(encoder.encode(frame)), [[0, -1, 0, 0, 1], [1, 0, 0, 1, 0], [2, 1, 1, 0, 0]]
    )
    assert referenced_columns(
        "log(y) ~ `a b` * C(g) + bs(x, df=n)", ["x", "u", "g", "a b", "y"]
    ) == [
        "x",
        "g",
        "a b",
        "y",
    ]
    assert text_columns("C(y) ~ C(`a b`, Sum):x + C(z > 0) + g") == ["y", "a b"]


def test_the_callers_variables():
    context = {
        "knots": [2.0, 3.0],
        "twice": lambda x: 2 * x,
        "C": 1.0,
        "np": np,
        "w": np.arange(120.0),
    }
    encoder, encoded, _ = learn("y ~ bs(z, knots=knots) + C(g) + np.log(z)", DATA, context=context)
    context["knots"].clear()
    for same in (encoder, reloaded(encoder), pickle.loads(pickle.dumps(encoder))):
        np.testing.assert_array_equal(dense(same.encode(DATA)), dense(encoded))
    assert dense(learn("y ~ w", DATA, context=context, usable=context["w"] > 117)[1]).tolist() == [
        [118],
        [119],
    ]
    encoder = learn("y ~ twice(x)", DATA, context=context)[0]
    with pytest.raises(ValueError, match="trust=True"):
        reloaded(encoder)
    with pytest.raises(ValueError, match=r"'twice'.*context"):
        reloaded(encoder, trust=True).encode(DATA)
    np.testing.assert_array_equal(
        dense(reloaded(encoder, trust=True, context=context).encode(DATA))[:, 0], 2 * DATA.x
    )


@pytest.mark.parametrize(
    "template",
    [
        *[
            "y ~ {run}",
            "center({run}) ~ x",
            "y ~ center({run}) + `~`",
            "center({run}(x)) ~ x",
            "y ~ bs(x, df={run})",
        ],
        *[
            "y ~ I(x.values)",
            "y ~ np.load(x)",
            "y ~ I([v for v in x])",
            "y ~ I((lambda: x)())",
            "y ~ I(x[0])",
        ],
        *[
            "y ~ np.log(x, z)",
            "y ~ log(x, out=z)",
            "y ~ center(x, _state=1)",
            "y ~ C(*g)",
            "y ~ I(f'{{x}}')",
        ],
        *["y ~ I(x + 9 ** 9 ** 9)", "y ~ I(g == 'a' * 10 ** 12)", "y ~ C(g, contr.mro)"],
    ],
)
def test_untrusted_formulas_run_nothing(template, tmp_path):
    formula = template.format(run=f"open({str(tmp_path / 'ran')!r}, 'w')")
    saved = learn("y ~ x + z + g", DATA)[0].to_json() | {"formula": formula}
    for attempt in [
        lambda: learn(formula, DATA, trust=False),
        lambda: FormulaEncoder.learn_batches(formula, Batches(DATA), trust=False),
        lambda: FormulaEncoder.from_json(saved),
    ]:
        with pytest.raises(ValueError, match=r"trust=True.*--trust"):
            attempt()
    referenced_columns(formula, DATA.columns), text_columns(formula)
    assert not list(tmp_path.iterdir())


class Batches:
    def __init__(self, frame, size=37):
        self.frame, self.size, self.reads, self.served = frame, size, 0, 0

    def __call__(self):
        self.reads += 1
        for start in range(0, len(self.frame), self.size):
            self.served += 1
            part = self.frame[start : start + self.size]
            yield part, part.y.to_numpy() != 5


def awkward():
    """Sorted, so that no batch is typical, and with nothing complete in the first one."""
    frame = make(300).sort_values(["g", "x"], ascending=False, ignore_index=True)
    frame.loc[:40, "x"] = np.nan
    return frame


def check_against_memory(encoder, formula, frame):
    usable = frame.y.to_numpy() != 5
    whole, expected, _ = learn(formula, frame, usable=usable)
    encoded, _ = reloaded(encoder).encode_labelled(frame, usable=usable)
    assert encoder.names == whole.names and np.array_equal(encoder.classes, whole.classes)
    np.testing.assert_array_equal(encoded.kept, expected.kept)
    np.testing.assert_allclose(dense(encoded), dense(expected), rtol=1e-10, atol=1e-10)


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(quantiles, "BINS", 8)
    monkeypatch.setattr(quantiles, "DISTINCT", 64)


@pytest.mark.parametrize(
    "right",
    [
        *STATEFUL,
        "poly(time, 3) + scale(time) + h",
        "bs(log(x), df=5) + g",
        "log(center(x) - 1) + C(y)",
    ],
)
def test_batches_equal_memory(right, little_memory):
    frame, formula = awkward(), f"f ~ x + {right}"
    check_against_memory(FormulaEncoder.learn_batches(formula, Batches(frame, 50)), formula, frame)


def test_reads_are_few(monkeypatch):
    monkeypatch.setattr(quantiles, "BINS", 64)
    batches = Batches(DATA)
    FormulaEncoder.learn_batches("y ~ x * log(z) + poly(x, 2, raw=True)", batches)
    assert batches.served == 1
    for right, reads in [
        ("g * h", 1),
        ("g + scale(x) + poly(z, 3) + bs(k, df=5) + cr(z, df=4)", 1),
        ("g * bs(x, 5)", 2),
    ]:
        batches = Batches(DATA)
        FormulaEncoder.learn_batches(f"y ~ {right}", batches)
        assert batches.reads == reads


def test_processes_agree_though_one_has_no_rows(little_memory):
    frame, formula = (
        awkward(),
        "f ~ g * h + bs(x, df=5) + poly(time, 2) + cr(z, df=3, constraints='center')",
    )
    parts = [frame[:0], frame[:30], frame[30:100], frame[100:]]
    barrier, board = threading.Barrier(len(parts), timeout=20), [None] * len(parts)

    def process(rank):
        def gather(value):
            board[rank] = json.dumps(value, allow_nan=False)
            barrier.wait()
            values = [json.loads(text) for text in board]
            barrier.wait()
            return values

        return FormulaEncoder.learn_batches(formula, Batches(parts[rank], 100), gather=gather)

    with ThreadPoolExecutor(len(parts)) as pool:
        encoders = list(pool.map(process, range(len(parts))))
    assert all(a.to_json() == b.to_json() for a, b in itertools.pairwise(encoders))
    check_against_memory(encoders[0], formula, frame)


@pytest.mark.parametrize("term", ["from_first(x)", "bs(x, knots=[x.median()])"])
def test_what_batches_cannot_learn_is_refused_by_name(term):
    @stateful_transform
    def from_first(x, _state=None):
        return x - _state.setdefault("first", x[0])

    learn(f"y ~ {term}", DATA, context={"from_first": from_first})
    with pytest.raises(ValueError, match="cannot be learned in batches") as error:
        FormulaEncoder.learn_batches(
            f"y ~ {term}", Batches(DATA), context={"from_first": from_first}
        )
    assert term in str(error.value)
