"""Frames as designs, against pandas' own indicators and answers worked out in the tests."""

import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxglm.design.coded import Coded
from jaxglm.tables.frames import FrameEncoder, column, is_frame, labels


def dense(encoded):
    blocks = [
        p.codes[:, None] == np.arange(p.width)
        if isinstance(p, Coded)
        else p  # no values without a formula
        for p in encoded.pieces
    ]
    return np.hstack(blocks).astype(float)


@pytest.fixture
def frame():
    data = {
        "x": [0.5, 1.5, 2.5, 3.5],
        "g": ["b", "a", "c", "a"],
        "k": [1, 2, 3, 4],
        "flag": [True, False, False, True],
        "size": pd.Categorical(["small", "large", "small", "large"], ["tiny", "small", "large"]),
    }
    return pd.DataFrame(data, index=[7, 7, 3, 1])


def test_importing_and_is_frame_load_no_frame_library():
    code = (
        "import sys; from jaxglm.tables.frames import is_frame; assert not is_frame([1]);"
        "assert not {'pandas', 'polars', 'formulaic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert is_frame(pd.DataFrame()) and is_frame(pl.DataFrame()) and not is_frame(pd.Series([1]))


@pytest.mark.parametrize(
    ("intercept", "drop_first", "g", "size"),
    [
        (True, True, ["g[T.b]", "g[T.c]"], ["size[T.large]"]),
        (False, True, ["g[a]", "g[b]", "g[c]"], ["size[T.large]"]),
        (True, False, ["g[a]", "g[b]", "g[c]"], ["size[small]", "size[large]"]),
    ],
)
def test_names_and_columns(frame, intercept, drop_first, g, size):
    encoder, encoded = FrameEncoder.learn(frame, intercept=intercept, drop_first=drop_first)
    assert encoder.names == ("x", *g, "k", "flag", *size)
    assert encoder.terms == ("x", *["g"] * len(g), "k", "flag", *["size"] * len(size))
    dummies = pd.get_dummies(frame, prefix_sep="[").astype(float)
    expected = dummies[[name.replace("T.", "").rstrip("]") for name in encoder.names]]
    np.testing.assert_array_equal(dense(encoded), expected)
    loaded = FrameEncoder.from_json(json.loads(json.dumps(encoder.to_json())))
    np.testing.assert_array_equal(
        dense(loaded.encode(frame.iloc[:2, ::-1].assign(extra=None))), expected[:2]
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
def test_a_float_frame_is_not_copied(dtype, order):
    X = np.random.default_rng(0).normal(size=(50, 4)).astype(dtype, order=order)
    encoder, encoded = FrameEncoder.learn(pd.DataFrame(X, copy=False))
    [piece] = encoded.pieces
    assert piece.dtype == dtype and np.shares_memory(piece, X) and piece.flags[order]
    np.testing.assert_array_equal(piece, X)
    assert (encoder.names, encoder.columns) == (("0", "1", "2", "3"), (0, 1, 2, 3))


def test_numbers_however_stored():
    frame = pd.DataFrame(
        {
            "object": pd.Series([1, 2.5], dtype=object),
            "decimal": [Decimal(1), Decimal("2.5")],
            "nullable": pd.array([1, 2], "Int8"),
            "arrow": pd.array([1, 2.5], "float64[pyarrow]"),
            "sparse": pd.arrays.SparseArray([0.0, 2.5]),
            ("a", 1): pd.Series([True, False], dtype=object),
        }
    )
    encoder, encoded = FrameEncoder.learn(frame)
    expected = [[1, 1, 1, 1, 0, 1], [2.5, 2.5, 2, 2.5, 2.5, 0]]
    np.testing.assert_array_equal(dense(encoded), expected)
    loaded = FrameEncoder.from_json(json.loads(json.dumps(encoder.to_json())))
    np.testing.assert_array_equal(dense(loaded.encode(frame)), expected)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (pd.DataFrame({"g": ["a", None, "b"]}), "'g' has a missing value in row 1"),
        (pd.DataFrame({"k": pd.array([1, 2, None], "Int64")}), "'k' has a missing value in row 2"),
        (pl.DataFrame({"flag": [None, True]}), "'flag' has a missing value in row 0"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "2 columns named 'x'"),
        (pd.DataFrame({"when": pd.date_range("2020", periods=2)}), "'when' holds datetime"),
        (
            pl.DataFrame({"when": pd.date_range("2020", periods=2).date.tolist()}),
            "'when' holds date",
        ),
        (pd.DataFrame({"m": [1, "a"]}), "'m' holds values of mixed"),
        (pd.DataFrame({"x": []}), "no rows"),
    ],
)
def test_bad_frames(bad, message):
    with pytest.raises(ValueError, match=message):
        FrameEncoder.learn(bad)


def test_predicting(frame):
    encoder, encoded = FrameEncoder.learn(frame)
    new = frame.assign(g=["b", "new", None, "a"], x=[0.5, 1.5, 2.5, np.nan])
    with pytest.raises(ValueError, match=r"'g' has unseen levels: 'new'.*unseen=\"reference\""):
        encoder.encode(new)
    scored = encoder.encode(new, unseen="reference")
    assert scored.kept.tolist() == [0, 1] and scored.n_rows == 2
    np.testing.assert_array_equal(dense(scored), dense(encoded)[:2])
    assert dense(encoder.encode(frame.assign(g=np.nan))).shape == (0, 6)
    for changed, message in [
        (frame.drop(columns="k"), "column 'k'"),
        (frame.assign(k=list("1234")), "'k' holds text"),
        (frame.assign(g=1), "'g' holds numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            encoder.encode(changed, unseen="reference")


def test_polars():
    frame = pl.DataFrame(
        {
            "x": [1.0, float("nan"), None, 4.0],
            "k": [1, 2, None, 4],
            "enum": pl.Series(["lo", "hi", "hi", "lo"], dtype=pl.Enum(["none", "lo", "hi"])),
            "cat": pl.Series(["z", "y", "z", "y"], dtype=pl.Categorical),
            "text": ["q", "p", "p", "p"],
        }
    )
    np.testing.assert_array_equal(column(frame, "x", "weights"), [1, np.nan, np.nan, 4])
    np.testing.assert_array_equal(column(frame, "k", "weights"), [1, 2, np.nan, 4])
    with pytest.raises(ValueError, match=r"`offset` column 'txt'.*'text'"):
        column(frame, "txt", "offset")
    encoder, encoded = FrameEncoder.learn(frame.drop("x", "k"))
    assert encoder.names == ("enum[T.hi]", "cat[T.z]", "text[T.q]")
    np.testing.assert_array_equal(dense(encoded).T, [[0, 1, 1, 0], [1, 0, 1, 0], [1, 0, 0, 0]])


@pytest.mark.parametrize(
    ("values", "codes", "classes"),
    [
        (["b", None, "a"], [1, -1, 0], ["a", "b"]),
        (np.array(["b", "b", "a"]), [1, 1, 0], ["a", "b"]),
        (np.array([10, np.nan, 2]), [1, -1, 0], [2.0, 10.0]),
        ([True, False, None], [1, 0, -1], [False, True]),
        (pl.Series([10, None, 2]), [1, -1, 0], [2, 10]),
        (pd.Categorical(["a", None, "z"], ["z", "unused", "a"]), [1, -1, 0], ["z", "a"]),
        (
            pd.Series(pd.arrays.ArrowExtensionArray(pa.array(["z", "a"]).dictionary_encode())),
            [0, 1],
            ["z", "a"],
        ),
    ],
)
def test_labels(values, codes, classes):
    found = labels(values)
    assert found.codes.tolist() == codes
    assert repr(found.classes.tolist()) == repr(classes)


def test_processes_agree_on_levels(frame):
    parts, shares = [frame[:1], frame[1:], frame[:0]], []
    for part in parts[:2]:
        FrameEncoder.learn(
            part, gather=lambda share: shares.append(json.loads(json.dumps(share))) or [share]
        )
    whole, encoded = FrameEncoder.learn(frame)
    learned = [FrameEncoder.learn(part, gather=lambda _: [*shares, None]) for part in parts]
    assert all(encoder.names == whole.names for encoder, _ in learned)
    np.testing.assert_array_equal(np.vstack([dense(part) for _, part in learned]), dense(encoded))
    with pytest.raises(ValueError, match=r"disagree.*'k'"):
        FrameEncoder.learn(frame.assign(k="a"), gather=lambda share: [share, *shares])
