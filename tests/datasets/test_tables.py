import csv
import io
import os
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robustload import LabelError
from robustload._datasets.files import PathArray, walk, walk_entries
from robustload._tables import TextDecoder, read_grid, read_table

GRID = "0,1,2\n3,4,5\n"
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_is_the_same_in_every_encoding_and_line_end(encoding, end):
    assert TextDecoder()(f"name{end}ação €5".encode(encoding), "t") == "name\nação €5"


def confirmed(names, encoding):
    decode = TextDecoder()
    text = "file,label\n" + "".join(f"{n}.png,{name}\n" for n, name in enumerate(names.split() * 9))
    result = decode(text.encode(encoding), "t.csv")
    decode.confirm()
    return result == text


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        *((names, "cp1250") for names in ("łoś", "kočka kůň", "żółw źrebię", "őz tűz", "Ťuk")),
        *(("トマト", "shift_jis"), ("鱼", "gbk"), ("ağaç kedi", "cp1254")),
        *(("кошка собака", "cp1251"), ("正常 缺陷", "gbk"), ("狗", "gbk"), ("고양이", "euc-kr")),
        *(
            ("ねこ 犬", "shift_jis"),
            ("猫", "shift_jis"),
            ("köpek kuş", "cp1254"),
            ("γάτα", "cp1253"),
        ),
    ],
)
def test_another_code_page_is_never_garbled(names, encoding):
    with pytest.raises(LabelError, match=r"t\.csv is not in UTF-8.*encoding="):
        confirmed(names, encoding)


@pytest.mark.parametrize(
    "names",
    ["Käfer crème", "café", "niño año", "Straße", "città però", "maçã", "blåbær øl", "25°C"],
)
def test_windows_1252_needs_no_argument(names):
    assert confirmed(names, "cp1252")


def test_text_that_starts_like_a_binary_format_is_text():
    assert TextDecoder()("BMI,é\n".encode(), "t") == "BMI,é\n"


@pytest.mark.parametrize("encoding", ["cp9999", "hex"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(ValueError, match=f"encoding must name.*{encoding}"):
        TextDecoder(encoding)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a,é\nb,é".encode()[:-1], "line 2.*encoding="),
        (b"PK\x03\x04...", "spreadsheet"),
        ("abc".encode("utf-16")[:-1], "cut off"),
        (b"first line\nsecond\0 line", "line 2.*NUL"),
    ],
)
def test_what_is_not_readable_text_is_refused_by_its_cause(data, cause):
    with pytest.raises(LabelError, match=rf"t\.csv.*{cause}"):
        TextDecoder()(data, "t.csv")


@pytest.mark.slow
@settings(max_examples=100)
@given(
    rows=st.lists(
        st.tuples(*[st.text('ab ,;"\né', min_size=1).map("x{}x".format)] * 3), max_size=6
    ),
    delimiter=st.sampled_from(",;\t|"),
)
def test_whatever_the_csv_module_writes_is_read_back(rows, delimiter):
    rows = [("p", "q", "r"), *rows]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    table = read_table(text.getvalue().encode(), "t")
    assert [tuple(table.row(row)) for row in range(len(table))] == rows


def test_an_unclosed_quote_names_its_line_and_swallows_no_rows():
    with pytest.raises(LabelError, match=r"line 2.*quotation mark"):
        read_table(b'a,b\n1,"x\n2,y\n3,z\n', "t")


def test_a_very_long_cell_is_read_and_the_csv_modules_limit_is_left_alone():
    limit = csv.field_size_limit()
    assert len(read_table(b"a,b\n1," + b"7" * 200_000, "t").row(1)[1]) == 200_000
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    "data",
    [
        GRID.encode(),
        GRID.encode("utf-16"),
        GRID.encode("utf-8-sig"),
        b"0;1;2\r\n\r\n3;4;5\r\n;;\r\n",
        b"0\t1\t2\r3\t4\t5",
        b"0 1  2\n3 4 5 \n",
        b"0.0e+00,1.0,2\n3,4,5.000\n",
        b"0,0;1,0;2,0\n3,0;4,0;5,0\n",
        b'"0","1","2",\n"3", "4", "5",\n',
        b"sep=;\nMask 12\n\nc0;c1;c2\n0;1;2\n3;4;5\n",
        b"Slice,12\n0,1,2\n3,4,5\n",
        b",0,1,2\n0,0,1,2\n1,3,4,5\n",
        b'"","V1","V2","V3"\n"1",0,1,2\n"2",3,4,5\n',
    ],
)
def test_a_grid_is_the_same_however_it_was_saved(data):
    grid = read_grid(data, "m.csv")
    assert grid.dtype == np.int64
    assert grid.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_fractions_stay_exact():
    assert read_grid(b"0;0,1\n1;0,5\n", "m.csv").tolist() == [[0, 0.1], [1, 0.5]]


def test_the_column_numbers_of_pandas_are_no_pixels_but_a_ramp_of_classes_is():
    ramp = ",".join(map(str, range(16))) + "\n"
    assert read_grid((ramp + "0,1," * 7 + "0,1\n").encode(), "m").shape == (1, 16)
    assert read_grid((ramp * 2).encode(), "m").shape == (2, 16)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"0,n/a,2\n3,4,5\n", "line 1, column 2: 'n/a'"),
        (b"n/a,1,2\n3,4,5\n", "line 1, column 1: 'n/a'"),
        (b",1,1\n1,4,5\n", "line 1, column 1: a value is missing"),
        (b"0,1,2\n\n3,4\n", "line 3, column 3: a value is missing"),
        (b"0,1\n" * 300 + b"0,1,2\n", "line 301: the row is longer"),
        (b"a,b\n", "no grid of numbers"),
        (b"\n", "is empty"),
    ],
)
def test_a_damaged_grid_names_its_cell(data, cause):
    with pytest.raises(LabelError, match=rf"m\.csv.*{cause}"):
        read_grid(data, "m.csv")


@pytest.mark.slow
@given(st.lists(st.text(st.characters())))
def test_a_path_array_gives_back_any_names(names):
    packed = pickle.loads(pickle.dumps(PathArray(names)))
    assert list(packed) == names
    assert packed[::-2] == names[::-2]
    with pytest.raises(IndexError):
        packed[len(names)]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_walk_skips_litter_and_survives_a_loop_of_links(tmp_path):
    for name in ("a/1.png", "a/._1.png", "__MACOSX/a/1.png", ".DS_Store", "Thumbs.db"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    (tmp_path / "b").symlink_to(tmp_path / "a")
    assert walk(str(tmp_path)) == ["a/1.png", "b/1.png"]
    skipped = []
    for root in (tmp_path, tmp_path / "gone"):
        list(walk_entries(str(root), lambda path, error: skipped.append((path, type(error)))))
    loops = {(str(tmp_path / name / "up"), type(None)) for name in "ab"}
    assert set(skipped) == {*loops, (str(tmp_path / "gone"), FileNotFoundError)}
