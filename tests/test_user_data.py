"""Columns of every type, in frames and in files, and data that must be left as it was."""

import datetime
import mmap
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from test_formula import dense, learn

import jaxglm as jg
from jaxglm.design.matrix import Matrix
from jaxglm.inputs import streaming
from jaxglm.inputs.schema import resolve
from jaxglm.objective.layout import Data
from jaxglm.tables.frames import check_row_order, column, labels

GROUP = np.arange(24) % 3
Y = np.random.default_rng(0).normal(size=24) + GROUP
MEANS = np.bincount(GROUP, Y)[GROUP] / 8
CODING = {"intercept": True, "drop_first": True, "trust": True, "context": None}


def from_files(formula, scan, family=None, **per_row):
    """The schema and the rows that a streamed fit would see."""
    family = family or jg.families.Gaussian()
    files = streaming.learn_files(formula, scan, per_row, family, CODING, lambda value: [value])
    [table] = files.tables(None, 0)
    return files.schema, table.data


def identifiers(start):
    return [None, *(start + int(group) for group in GROUP[1:])]


def decimals(values):
    return [None if value is None else Decimal(value) for value in values]


LONG = {
    "nullable": pd.array(identifiers(2**60), "Int64"),
    "unsigned": pd.array(identifiers(2**63), "UInt64"),
    "arrow": pd.array(identifiers(2**60), "int64[pyarrow]"),
    "categorical": pd.Categorical.from_codes([-1, *GROUP[1:]], 2**60 + np.arange(3)),
    "objects": np.array(identifiers(2**60), object),
    "beyond 64 bits": np.array(identifiers(10**40), object),
    "decimals": np.array(decimals(identifiers(10**25)), object),
    "arrow decimals": pd.arrays.ArrowExtensionArray(pa.array(decimals(identifiers(10**17)))),
    "polars": pl.Series(identifiers(2**60)),
    "polars 128": pl.Series(identifiers(2**100), dtype=pl.Int128),
    "polars decimals": pl.Series(decimals(identifiers(10**25))),
}


@pytest.mark.parametrize("kind", LONG)
def test_long_identifiers_in_frames_stay_distinct(kind):
    values = LONG[kind]
    frame = (pl if isinstance(values, pl.Series) else pd).DataFrame({"y": Y, "id": values})
    expected = [-1, *GROUP[1:]]
    for clusters in "id", values:
        assert resolve(frame, {"clusters": clusters}, 24)["clusters"].tolist() == expected
    assert labels(column(frame, "id", "cv")).codes.tolist() == expected
    encoder, _, _ = learn("y ~ C(id)", frame)
    assert_array_equal(dense(encoder.encode(frame)), np.eye(3)[GROUP[1:], 1:])
    response = learn("id ~ y", frame)[2]
    codes = response.codes if kind == "categorical" else labels(response).codes
    assert codes.tolist() == expected[1:]


@pytest.mark.parametrize(
    ("start", "stored"),
    [
        (2**60, None),
        (10**20, None),
        (10**45, None),
        (2**60, pa.int64()),
        (2**63, pa.uint64()),
        (10**17, pa.decimal128(18, 0)),
        (10**30, pa.decimal128(38, 0)),
    ],
)
def test_long_identifiers_in_files_stay_distinct(tmp_path, start, stored):
    frame = pd.DataFrame({"y": Y, "id": np.array(identifiers(start), object)})
    if stored is None:
        frame.to_csv(tmp_path / "t.csv", index=False)
    else:
        table = pa.table({"y": Y, "id": pa.array(identifiers(start), stored)})
        pq.write_table(table, tmp_path / "t.parquet")
    scan = jg.scan(tmp_path)
    schema, data = from_files("y ~ C(id)", scan, clusters="id", folds="id")
    assert schema.columns == (f"C(id)[T.{start + 1}]", f"C(id)[T.{start + 2}]")
    assert_array_equal(dense(schema.encoder.encode(frame)), np.eye(3)[GROUP[1:], 1:])
    assert_array_equal([data.columns["clusters"], data.columns["folds"]], [GROUP[1:]] * 2)
    schema, data = from_files("id ~ y", scan, jg.families.Multinomial(3))
    assert schema.classes.tolist() == [start, start + 1, start + 2]
    assert_array_equal(data.columns["y"], GROUP[1:])
    assert_allclose(from_files("y ~ log(id)", scan)[1].matrix.dense, np.log(float(start)))


@pytest.mark.parametrize("values", [GROUP + 2.0**60, np.float32(GROUP + 10**9)])
def test_identifiers_that_are_already_rounded_are_refused(values):
    frame = pd.DataFrame({"y": Y, "id": values})
    with pytest.raises(ValueError, match=r"clusters.*rounded together"):
        jg.fit("y ~ 1", frame, clusters="id")
    with pytest.raises(ValueError, match=r"C\(id\).*rounded together"):
        jg.fit("y ~ C(id)", frame)


TEXT = pa.array(np.array(["a", "b", "c"])[GROUP])
ARROW_LABELS = {
    "view": TEXT.cast(pa.string_view()),
    "dictionary of views": pa.DictionaryArray.from_arrays(
        pa.array(GROUP, pa.int32()), pa.array(["a", "b", "c"], pa.string_view())
    ),
    "binary": TEXT.cast(pa.binary()),
    "binary view": TEXT.cast(pa.binary_view()),
    "runs": pc.run_end_encode(TEXT),
    "uuid": pa.array([uuid.UUID(int=int(group)).bytes for group in GROUP], pa.uuid()),
}


@pytest.mark.parametrize("kind", ARROW_LABELS)
def test_arrow_labels_are_labels(kind):
    values = pd.arrays.ArrowExtensionArray(ARROW_LABELS[kind])
    frame = pd.DataFrame({"y": [np.nan, *Y[1:]], "g": values})
    assert_array_equal(dense(learn("y ~ g", frame)[1]), np.eye(3)[GROUP[1:], 1:])
    assert_array_equal(labels(values).codes, GROUP)


@pytest.mark.parametrize("stored", [pa.float16(), pa.decimal128(9, 2), pa.decimal256(50, 1)])
def test_arrow_numbers_are_numbers(tmp_path, stored):
    table = pa.table({"x": pa.array(GROUP / 2).cast(stored)})
    pq.write_table(table, tmp_path / "t.parquet")
    for frame in table.to_pandas(types_mapper=pd.ArrowDtype), jg.scan(tmp_path).read():
        assert_array_equal(dense(learn("~ x", frame)[1])[:, 0], GROUP / 2)


def test_a_column_of_lists_is_refused_by_name():
    table = pa.table({"y": Y, "tags": [[1, 2]] * 24})
    for frame in table.to_pandas(types_mapper=pd.ArrowDtype), pl.from_arrow(table):
        with pytest.raises(ValueError, match="'tags'"):
            learn("y ~ tags", frame)


DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(GROUP, "D")
TEMPORAL = {
    "timestamps": DAYS,
    "with a zone": DAYS.tz_localize("Europe/Zurich"),
    "dates": DAYS.date,
    "times": [datetime.time(8 + group) for group in GROUP],
    "durations": pd.to_timedelta(GROUP, "h"),
    "periods": DAYS.to_period("D"),
}


@pytest.mark.parametrize("kind", TEMPORAL)
def test_dates_and_times_in_parquet_are_as_in_a_frame(tmp_path, kind):
    frame = pd.DataFrame({"y": Y, "when": TEMPORAL[kind]})
    frame.to_parquet(tmp_path / "t.parquet")
    scan = jg.scan(tmp_path)
    fit = jg.fit("y ~ C(when)", frame)
    assert_allclose(fit.predict(scan), MEANS)
    schema, data = from_files("y ~ C(when)", scan, clusters="when")
    assert schema.names == fit.names
    assert_array_equal(data.columns["clusters"], GROUP)
    for rows in frame, scan:
        with pytest.raises(ValueError, match=r"'when'.*C\(\.\.\.\)"):
            jg.fit("y ~ .", rows)


def test_a_date_is_one_level_however_it_is_written(tmp_path):
    frame = pd.DataFrame({"y": Y, "when": DAYS})
    frame.to_csv(tmp_path / "t.csv")
    frame.to_parquet(tmp_path / "t.parquet")
    fit = jg.fit("y ~ when", frame.astype({"when": "category"}))
    as_dates = frame.assign(when=DAYS.date)
    files = [jg.scan(path) for path in tmp_path.iterdir()]
    for rows in as_dates, pl.from_pandas(as_dates), *files:
        assert_allclose(fit.predict(rows), MEANS)


def test_a_model_of_dates_saved_by_the_first_release_predicts_as_it_did(tmp_path):
    pd.DataFrame({"day": DAYS[:2].as_unit("us")}).to_parquet(tmp_path / "t.parquet")
    fit = jg.load(Path(__file__).parent / "saved/dates-1.npz")
    assert_allclose(fit.predict(jg.scan(tmp_path)), [1.5, 5])


def test_a_files_columns_are_found_whatever_their_case(tmp_path):
    frame = pd.DataFrame({"y": Y, "g": TEXT, "w": 2.0, "o": 1.0, "site": np.arange(24) // 2})
    frame[:12].rename(columns=str.upper).assign(SUM=1).to_csv(tmp_path / "a.csv", index=False)
    frame[12:].rename(columns=str.title).assign(Sum=1).to_parquet(tmp_path / "b.parquet")
    scan = jg.scan(tmp_path)
    keywords = {"weights": "w", "offset": "o", "clusters": "site"}
    g = np.zeros(3)  # noqa: F841 (a variable of the caller does not hide the column)
    fit = jg.fit("y ~ C(g)", scan, **keywords)
    assert fit.names == ["Intercept", "C(g)[T.b]", "C(g)[T.c]"]
    for rows in scan, frame:
        assert_allclose(fit.predict(rows), MEANS)
    assert from_files("y ~ . - sum", scan, **keywords)[0].columns == ("G[T.b]", "G[T.c]")


def test_case_decides_where_several_columns_fit(tmp_path):
    pd.DataFrame({"y": Y, "dose": 1, "DOSE": 2, "K": GROUP}).to_csv(tmp_path / "t.csv")
    scan = jg.scan(tmp_path)
    assert scan.read(["DOSE", "dose", "k"]).iloc[1].tolist() == [2, 1, 1]
    with pytest.raises(ValueError, match="'Dose' could be any of 'DOSE', 'dose'"):
        jg.fit("y ~ Dose", scan)
    with pytest.raises(ValueError, match="column 'k'"):
        jg.fit("y ~ K + k", scan)
    fit = jg.fit("y ~ I(k * K)", scan, context={"k": 2})
    assert fit.coef[1] == pytest.approx(np.polyfit(GROUP, Y, 1)[0] / 2)


def test_the_dot_leaves_out_a_saved_index(tmp_path):
    frame = pd.DataFrame({"y": Y, "x": GROUP})
    frame.to_csv(tmp_path / "t.csv")
    frame.set_index(pd.Index(Y, name="id")).to_parquet(tmp_path / "t.parquet")
    for path in tmp_path.iterdir():
        assert from_files("y ~ .", jg.scan(path))[0].columns == ("x",)
    assert from_files("y ~ x + id", jg.scan(tmp_path / "t.parquet"))[0].columns == ("x", "id")


def test_rows_in_another_order_are_refused():
    frame = pd.DataFrame({"y": Y, "x": GROUP}, index=np.arange(24) // 2)
    backwards = pd.Series(1.0 + GROUP, frame.index)[::-1]
    x = frame[["x"]]
    fit = jg.fit(x, frame.y)
    attempts = [
        lambda: jg.fit(x, backwards),
        lambda: jg.fit(x.to_numpy(), frame.y, weights=backwards),
        lambda: jg.fit("y ~ z", frame, context={"z": backwards}),
        lambda: jg.fit(x, frame.y, solver="adam", validation=(x, backwards)),
        lambda: fit.score(x, backwards),
        lambda: fit.score(x, frame.y, weights=backwards),
        lambda: fit.predict(x, offset=backwards),
        lambda: fit.std_errors(clusters=backwards),
        lambda: check_row_order(x, Y=frame[::-1]),
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match=r"index of .* in another order"):
            attempt()
    for key in "weights", "freq_weights", "offset", "clusters":
        with pytest.raises(ValueError, match=f"index of {key}"):
            jg.fit("y ~ x", frame, **{key: backwards})
    assert_array_equal(jg.fit(x, pd.Series(Y)).coef, fit.coef)  # another index altogether


def mapped(kind, path, values):
    """The values in a mapping of this kind. Where it is private, the file holds only zeros."""
    path.write_bytes(values.tobytes() if kind == "r" else bytes(values.nbytes))
    if kind in ("r", "r+", "c"):
        array = np.memmap(path, float, kind, shape=values.shape)
    elif kind == "anonymous":
        array = np.ndarray(values.shape, float, mmap.mmap(-1, values.nbytes, mmap.MAP_PRIVATE))
    else:
        with open(path, "rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        array = np.frombuffer(pages) if kind == "buffer" else np.ndarray(values.size, float, pages)
        array = array.reshape(values.shape).view(np.memmap)
    if kind != "r":
        array[:] = values
    array.flags.writeable = False
    return array


@pytest.mark.skipif(not hasattr(mmap, "MADV_DONTNEED"), reason="pages cannot be dropped here")
@pytest.mark.parametrize("kind", ["r", "r+", "c", "anonymous", "copy", "buffer"])
def test_reading_a_mapping_leaves_it_as_it_was(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(streaming, "RESIDENT_BYTES", 0)
    values = np.random.default_rng(0).uniform(1, 2, (2000, 3))
    x = mapped(kind, tmp_path / "x", values)
    y = mapped(kind, tmp_path / "y", values[:, 0].copy())
    assert streaming.is_large_mapping(x) == (kind in ("r", "r+"))
    batches = streaming.array_batches(Data(Matrix(2000, x), {"y": y, "weights": y}), "abc")
    assert sum(batch.matrix.n_rows for batch in batches(None, 0)) == 2000
    assert_array_equal(x, values)
    assert_array_equal(y, values[:, 0])
