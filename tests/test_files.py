"""One file at a time: forms that people save, faults that must be named, and writing."""

import lzma
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

from jaxglm.atomic import atomic_path
from jaxglm.tables.files import scan, write_table

CLEAN = "y,x,g,b\n1,1234.5,a,true\n0,,é,false\n2,-0.25,a,true\n"
EXPECTED = pd.DataFrame(
    {"y": [1, 0, 2], "x": [1234.5, np.nan, -0.25], "g": list("aéa"), "b": [True, False, True]}
)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


FORMS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "spaces": CLEAN.replace(",", ", "),
    "tabs around cells": CLEAN.replace(",", "\t,\t") + "\t,\t,\t,\t\n",
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "title": "Claims, 2020\n\n" + CLEAN,
    "padded title": "Claims,,,\n,,,\n" + CLEAN,
    "wrapped title": '\ufeff"Claims\n2020",,,\n' + CLEAN,
    "NA": CLEAN.replace(",,", ",NA,").replace("true", "TRUE"),
    "NaN": CLEAN.replace(",,", ",NaN,"),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "typeset": CLEAN.replace("1234", "1\u00a0234").replace("-", "−"),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_give_the_clean_result(saved, form):
    assert_frame_equal(scan(saved(FORMS[form])).read(), EXPECTED)


@pytest.mark.parametrize("end", ["\r\n", "\n"])
def test_a_wrapped_first_name_after_a_byte_order_mark_adds_no_row(saved, end):
    frame = scan(saved(f'\ufeff"home\nregion",g{end}north,a{end}')).read()
    assert frame.to_dict("list") == {"home\nregion": ["north"], "g": ["a"]}


def test_a_change_of_line_end_far_down_is_named(saved):
    with pytest.raises(ValueError, match=r"data.csv.*line ends change"):
        scan(saved("y,g\n" + "1,a\n" * 3000 + "2,b\r\n" * 3)).read()


@pytest.mark.parametrize("name", ["data.csv", "DATA.CSV"])
def test_a_csv_may_begin_like_parquet(saved, name):
    assert scan(saved("PAR1,PAR2\n1,2\n", name)).columns == ["PAR1", "PAR2"]


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
def test_compressed_files_are_read_and_truncated_ones_refused(tmp_path, suffix):
    path = tmp_path / f"data.csv.{suffix}"
    with lzma.open(path, "wb") if suffix == "xz" else pa.output_stream(path) as sink:
        sink.write(("x\n" + "".join(f"{i}\n" for i in range(60_000))).encode())
    assert scan(path).read()["x"].tolist() == list(range(60_000))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"data.csv.{suffix}"):
        scan(path).read()


@pytest.mark.parametrize("cell", ["#DIV/0!", "$5", "5%", "1,5", "-", "1_0"])
def test_a_stray_cell_among_numbers_is_named(saved, cell):
    table = scan(saved(f"x;y\n1.5;1\n\n2.5;2\n{cell};3\n"))
    with pytest.raises(ValueError, match=r"'x' of .*data.csv.* row 3") as error:
        table.read()
    assert repr(cell) in str(error.value)
    assert table.read(["y"])["y"].tolist() == [1, 2, 3]
    assert table.read(text=["x"])["x"].tolist() == ["1.5", "2.5", cell]


@pytest.mark.parametrize(
    "cells", [["5 €", "7,5 €"], ["10%", "20%"], ["2.5 kg", "3 kg"], ["no", "no", "no", "1"]]
)
def test_numbers_never_become_categories_unasked(saved, cells):
    with pytest.raises(ValueError, match="row 1"):
        scan(saved("x;y\n" + "".join(f"{cell};1\n" for cell in cells))).read()


@pytest.mark.parametrize(
    "cells", [["18-25", "26-64", "65+"], ["2020_1", "2020_2"], ["yes", "no"], ["A", "B", "1"]]
)
def test_labels_stay_text(saved, cells):
    assert scan(saved("\n".join(["g", *cells]))).read()["g"].tolist() == cells


def test_cells_far_down_count(saved):
    table = scan(saved("x,y\n" + "1,2\n" * 900_000 + "1.5,#DIV/0!\n"))
    assert table.read(["x"])["x"].iloc[-1] == 1.5
    with pytest.raises(ValueError, match="'#DIV/0!' in data row 900001"):
        table.read()


def test_ambiguous_marks_need_an_option(saved):
    table = saved("x;z;w\n1,234;1.234;0,5\n12;12;1\n")
    for name in "xz":
        with pytest.raises(ValueError, match=r"ambiguous.*decimal="):
            scan(table).read([name])
    assert scan(table, decimal=",").read().iloc[0].tolist() == [1.234, 1234, 0.5]
    assert scan(table, thousands=",").read(["x", "z"]).iloc[0].tolist() == [1234, 1.234]


def test_text_and_verbatim(saved):
    table = scan(saved("code,id\n01,9007199254740993\n2,NA\n"))
    assert table.read(text=["code"])["code"].tolist() == [1, 2]
    assert table.read(verbatim=["code"])["code"].tolist() == ["01", "2"]
    assert table.read()["id"].tolist() == [9007199254740993, pd.NA]


def test_reader_options(saved):
    path = saved("notes\n2020 country\n-999 NA\n1.5 DE\n")
    frame = scan(path, skip=1, separator=" ", missing=["-999"]).read()
    assert_frame_equal(frame, pd.DataFrame({"2020": [np.nan, 1.5], "country": ["NA", "DE"]}))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_must_be_named(saved, encoding):
    path = saved(CLEAN.encode(encoding))
    with pytest.raises(ValueError, match="encoding="):
        scan(path)
    assert_frame_equal(scan(path, encoding=encoding).read(), EXPECTED)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"3", "line 50002 has fewer"),
        (b"3,a,b", "line 50002 has more"),
        (b'3,"a', "quote"),
        (b"3,\xe9", "encoding="),
    ],
)
def test_a_malformed_line_is_never_dropped(saved, line, cause):
    with pytest.raises(ValueError, match=cause):
        scan(saved(b"y,g\n" + b"1,a\n" * 50_000 + line + b"\n2,b\n")).read(["y"])


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("", "a.csv", "empty"),
        ("\n\n", "a.csv", "empty"),
        ("x,y\n", "a.csv", "no rows"),
        ("x,y\n1,2,3\n4,5,6\n", "a.csv", "line 2"),
        ("x,x,y\n1,2,3\n", "a.csv", "more than one column is named 'x'"),
        ("PAR1 and no more", "a.parquet", "Cannot read"),
        ("x,y\n1,2\n", "a.csv.gz", "Cannot read"),
        ("PK\x03\x04", "a.xlsx", "workbook"),
    ],
)
def test_unreadable_files_are_named(saved, content, name, cause):
    with pytest.raises(ValueError, match=cause) as error:
        scan(saved(content, name)).read()
    assert name in str(error.value)


def test_names_are_never_interpreted(saved):
    saved("x\n9\n", "it's 1 other.csv")
    path = saved('"a""b",c\'); --,d,d,D\n1,2,3,4,5\n', "it's [1] *.csv")
    assert scan(path).read(['a"b', "c'); --", "D"]).to_numpy().tolist() == [[1, 2, 5]]


@pytest.mark.parametrize("name", ["o.csv", "o.tsv", "o.csv.gz", "o.parquet", "o.parquet.gz"])
def test_written_tables_read_back_exactly(tmp_path, name):
    x = np.random.default_rng(0).normal(size=6) * 10.0 ** np.arange(-150, 150, 50)
    x[1:3] = np.nan, -np.inf
    frame = pd.DataFrame(
        {"x": x, "n": range(6), "g": ['a"b', "c,d", "e\nf", "g\th", None, "é"], "b": x > 0}
    )
    write_table(iter([frame[:4], frame[4:4], frame[4:]]), tmp_path / name)
    assert_frame_equal(scan(tmp_path / name).read(), frame, check_exact=True)


def test_a_missing_value_keeps_its_row(tmp_path, saved):
    write_table(pd.DataFrame({"p": [0.5, np.nan, 1.5]}), tmp_path / "o.csv")
    assert (tmp_path / "o.csv").read_text() == "p\n0.5\nNA\n1.5\n"
    for path in tmp_path / "o.csv", saved('p\n0.5\n""\n1.5\n'):
        assert scan(path).read()["p"].isna().tolist() == [False, True, False]


def test_text_cannot_run_as_a_formula(tmp_path):
    frame = pd.DataFrame(
        {"=h": ["=1+1", "@a"], "c": pd.Categorical(["-x", "+y"]), "n": [-1.5, 2.5]}
    )
    write_table(frame, tmp_path / "o.csv")
    assert (tmp_path / "o.csv").read_text() == "'=h,c,n\n'=1+1,'-x,-1.5\n'@a,'+y,2.5\n"


def test_a_failed_write_leaves_the_old_file(tmp_path, saved):
    path = saved("old")
    with pytest.raises(ValueError, match="columns"):
        write_table([EXPECTED, EXPECTED[["x"]]], path)
    with pytest.raises(ValueError, match=r"\.parquet"):
        write_table(EXPECTED, tmp_path / "o.xlsx")
    with pytest.raises(ValueError, match="does not exist"):
        write_table(EXPECTED, tmp_path / "nowhere" / "o.csv")
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["data.csv"]


def test_atomic_path_replaces_at_the_end(saved):
    path = saved("old")
    mode = path.stat().st_mode
    with atomic_path(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert (path.read_text(), path.stat().st_mode) == ("new", mode)


@pytest.mark.skipif(os.name != "posix", reason="modes as POSIX has them")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_replaced_file_keeps_its_permissions(saved, mode):
    path = saved("old")
    path.chmod(mode)
    with atomic_path(path) as temporary:
        temporary.write_text("new")
        assert temporary.stat().st_mode & 0o777 == 0o600
    assert path.stat().st_mode & 0o777 == mode
    write_table(EXPECTED, path)
    assert path.stat().st_mode & 0o777 == mode


def test_a_new_file_gets_the_usual_permissions(tmp_path, saved):
    write_table(EXPECTED, tmp_path / "new.csv")
    assert (tmp_path / "new.csv").stat().st_mode == saved("other").stat().st_mode


def test_row_names_without_a_heading_are_named(saved):
    with pytest.raises(ValueError, match="row names"):
        scan(saved('"y"\t"g"\n"1"\t0.5\t"a"\n"2"\t1.5\t"b"\n', "a.tsv")).read()
