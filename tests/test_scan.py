"""Many files as one table: order, dtypes, shuffling, disagreement, and reading ahead."""

import decimal
import itertools
import json
import threading
import time

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from jaxglm.tables.files import scan
from jaxglm.tables.prefetch import prefetch


def save(frame, path):
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path, row_group_size=250)


@pytest.fixture(params=["csv", "parquet"])
def shards(request, tmp_path):
    """Three files sorted by label. Only the last shows that x has fractions and year has gaps."""
    frame = pd.DataFrame(
        {"id": range(1000), "x": 1.0, "year": pd.array([2020] * 1000), "g": list("ab") * 500}
    )
    frame["label"] = np.repeat([0, 1, 2], [500, 300, 200])
    frame.loc[999, ["x", "year"]] = 0.5, pd.NA
    for label, part in frame.groupby("label"):
        save(part.iloc[:, ::-1] if label == 1 else part, tmp_path / f"{label}.{request.param}")
    return frame, scan(tmp_path / f"*.{request.param}")


def test_batches_are_in_order_with_the_same_dtypes(shards):
    frame, table = shards
    batches = list(table.batches(rows=300))
    assert [len(batch) for batch in batches] == [300, 300, 300, 100]
    for batch in batches:
        assert_frame_equal(batch, frame.loc[batch.index])
    assert_frame_equal(table.read(["g", "x"]), frame[["g", "x"]])
    assert table.count() == 1000


def test_shuffled_batches_mix_the_files(shards, monkeypatch):
    monkeypatch.setattr(
        "jaxglm.tables.files.scanning._BATCH_BYTES", 64 * 100
    )  # so that no buffer holds a whole file
    frame, table = shards
    first, again, other = (list(table.batches(rows=100, seed=seed)) for seed in (0, 0, 1))
    for batch in first:
        np.testing.assert_allclose(np.bincount(batch["label"]), [50, 30, 20], atol=3)
    assert_frame_equal(pd.concat(first), pd.concat(again))
    assert_frame_equal(pd.concat(first).sort_values("id", ignore_index=True), frame)
    assert first[0]["id"].tolist() != other[0]["id"].tolist()


def test_a_changed_file_is_named(shards):
    frame, table = shards
    before = json.loads(json.dumps(table.fingerprint()))
    assert before == scan(table.files).fingerprint() != scan(table.files, decimal=".").fingerprint()
    during = table.batches(rows=100)
    next(during)
    save(frame, table.files[0])
    for attempt in lambda: list(during), table.read:
        with pytest.raises(ValueError, match=rf"{table.files[0].name}' changed"):
            attempt()
    assert scan(table.files).fingerprint() != before


def test_a_folder_gives_its_table_files(tmp_path):
    (tmp_path / "year=1").mkdir()
    for name, x in {"a.csv": 1, "year=1/b.parquet": 2.5, "_tmp.csv": 9, ".hidden.csv": 9}.items():
        save(pd.DataFrame({"x": [x]}), tmp_path / name)
    (tmp_path / "README.md").write_text("notes")
    (tmp_path / "no rows.csv").write_text("x\n")
    assert scan(tmp_path).read().to_dict("list") == {"x": [1, 2.5]}
    assert sorted(next(scan(tmp_path).batches(seed=0))["x"]) == [1, 2.5]


def test_files_that_disagree_are_named(tmp_path):
    for name, content in {"a": "x,g\n1,01\n", "b": "x,g\n2,A\n", "c": "x,h\n3,A\n"}.items():
        (tmp_path / f"{name}.csv").write_text(content)
    with pytest.raises(ValueError, match=r"a\.csv.*c\.csv.*'g', 'h'"):
        scan(tmp_path)
    table = scan(tmp_path / "[ab].csv")
    with pytest.raises(ValueError, match=r"'g' is integer in .*a\.csv.* text in .*b\.csv"):
        table.read()
    assert table.read(text=["g"])["g"].tolist() == ["01", "A"]


def test_parquet_types(tmp_path):
    level = pd.Categorical(["high", "low", None], ["low", "high"])
    frame = pd.DataFrame(
        {"level": level, "small": np.int8([1, 2, 3]), "single": np.float32([0.5, 1, 2])}
    )
    frame["price"], frame["flag"] = [decimal.Decimal("1.5")] * 3, pd.array([True, None, False])
    frame.assign(nested=[[1]] * 3).set_axis([5, 1, 3]).to_parquet(
        tmp_path / "t.parquet", row_group_size=1
    )
    table = scan(tmp_path / "t.parquet")
    assert table.columns == [*frame, "nested"]
    assert_frame_equal(
        table.read(list(frame)), frame.astype({"small": int, "single": float, "price": float})
    )
    with pytest.raises(ValueError, match="'nested'"):
        table.read()


def test_bad_requests(tmp_path):
    (tmp_path / "a.csv").write_text("claims\n1\n")
    with pytest.raises(ValueError, match="Did you mean 'claims'"):
        scan(tmp_path).batches(["claim"])
    for name in "b.csv", "*.parquet":
        with pytest.raises(ValueError, match=r"No .* matches"):
            scan(tmp_path / name)
    with pytest.raises(ValueError, match="only local files"):
        scan((tmp_path / "a.csv").as_uri())
    for options in (
        {"decimal": ",", "thousands": ","},
        {"encoding": "utf-9"},
        {"separator": "::"},
        {"skip": -1},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            scan(tmp_path, **options)


def test_prefetch_passes_on_items_then_errors():
    assert list(prefetch([0, None, 2])) == [0, None, 2]
    items = prefetch(1 // x for x in (1, 0))
    assert next(items) == 1
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_prefetch_stays_close_and_stops_when_closed():
    made, closed = [], threading.Event()

    def endless():
        try:
            for i in itertools.count():
                made.append(threading.current_thread())
                yield i
        finally:
            closed.set()

    items = prefetch(endless(), depth=2)
    assert next(items) == 0
    time.sleep(0.1)
    items.close()
    assert len(made) <= 3
    assert closed.is_set()
    assert not made[0].is_alive()


def test_partitions_come_back_as_they_were(tmp_path):
    frame = pd.DataFrame(
        {
            "x": [0.5, 1.5, 2.5],
            "year": [9, 10, 10],
            "code": ["01", "2", "2"],
            "town": ["a/b=c", "Zürich", None],
            "flag": [True, False, True],
            "day": pd.to_datetime(["2020-01-01"] * 3).as_unit("us"),
            "band": pd.Categorical([10, 9, 9]),
        }
    )
    frame.to_parquet(tmp_path, partition_cols=list(frame)[1:])
    files = list(tmp_path.rglob("*.parquet"))
    for source in tmp_path, tmp_path / "year=*/**/*.parquet", files:
        assert_frame_equal(scan(source).read().sort_values("x", ignore_index=True), frame)
    assert sorted(scan(tmp_path).read(["YEAR"])["YEAR"]) == [9, 10, 10]
    assert "year" not in scan(tmp_path / "year=10").columns


def test_csv_files_may_be_partitioned_too(tmp_path):
    for folder in "dose=0.5/x=7", "dose=2/x=7":
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "part.csv").write_text("x\n1\n2\n")
    assert scan(tmp_path).read().to_dict("list") == {"x": [1, 2, 1, 2], "dose": [0.5, 0.5, 2, 2]}


def test_files_may_keep_time_in_different_units(tmp_path):
    times = pd.to_datetime(["2020-01-01 00:00:00.000000", "2020-01-01 00:00:00.000001"])
    pd.DataFrame({"t": times[:1].as_unit("ms")}).to_parquet(tmp_path / "a.parquet")
    pd.DataFrame({"t": times[1:].as_unit("us")}).to_parquet(tmp_path / "b.parquet")
    assert scan(tmp_path).read()["t"].tolist() == times.tolist()
