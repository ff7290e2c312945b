import ntpath
import os
import re
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from support.datasets import flat_image, save, write

from robustload import Binary, Classes, CsvDataset, LabelError, Values, open_image, read_image
from robustload._datasets.matching import finder

FILES = ("001.png", "002.png", "b c.png", "é.jpg")
CLEAN = "img_name,class\n001.png,dog\n002.png,café\nb c.png,dog\né.jpg,ant\n"
EXPECTED = [(0, "dog"), (1, "café"), (2, "dog"), (3, "ant")]


@pytest.fixture
def table(tmp_path):
    """Opens a table that lies beside `FILES`, each of which is as bright as its position."""
    for level, name in enumerate(FILES):
        flat_image(tmp_path / name, level)
    return lambda text, **options: CsvDataset(write(tmp_path / "t.csv", text), **options)


def labelled(*labels, header="image,label"):
    return "\n".join([header, *(f"{FILES[n % 4]},{label}" for n, label in enumerate(labels))])


def contents(dataset):
    return [(int(image[0, 0, 0]), dataset.classes[label]) for image, label in dataset]


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").encode("cp1252"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("é", "e\u0301"),
        CLEAN.replace(",", " , ").replace("b c", "b\xa0c"),
        CLEAN.replace("\n", ",\n\n  \n,,\n"),
        CLEAN.replace("img_name,class", "Bild,Tierart"),
        CLEAN.replace("img_name,class", "Image Name,CLASS\n(file),(text)"),
        CLEAN.replace("b c.png", "img_name,class\nb c.png"),
        CLEAN.replace(".png", "").replace(".jpg", ""),
        CLEAN.replace(".png", ".PNG").replace("b c", "B C").replace("é.jpg", "É.JPEG"),
        CLEAN.replace("001.png", "1").replace("002.png", "2"),
        CLEAN.replace("b c.png,dog", "b c.png,Dog."),
        CLEAN.partition("\n")[2],
        CLEAN + "Total,4\n",
        "Animals, second batch\n\n" + CLEAN,
        "Animals, second batch, final\n" + CLEAN,
        "2024\n" + CLEAN.replace(".png", ""),
        "Animals\n" + CLEAN.partition("\n")[2],
        "Exported,2024-01-02\nBy,the lab\n" + CLEAN,
        "sep=|\n" + CLEAN.replace(",", "|"),
        f"```csv\n{CLEAN}```\n",
        'class,image,notes\ndog,001,\ncafé,002,"a,\nb"\ndog,b c,\nant,é,\n',
        ",file,species\n0,001.png,dog\n1,002.png,café\n2,b c.png,dog\n3,é.jpg,ant\n",
        '001.png dog\n002.png café\n"b c.png" dog\né.jpg ant\n',
    ],
)
def test_a_table_as_people_save_it_gives_the_clean_dataset(table, text):
    dataset = table(text)
    assert dataset.classes == ["ant", "café", "dog"]
    assert contents(dataset) == EXPECTED


def test_ids_with_leading_zeros_and_no_extension_stay_text(table, tmp_path):
    flat_image(tmp_path / "1.png", 9)
    flat_image(tmp_path / "0.png", 8)
    dataset = table("id,label\n001,0\n1,1\n002,0\n")
    assert contents(dataset) == [(0, 0), (9, 1), (1, 0)]
    assert dataset.sample_path(0) == str(tmp_path / "001.png")


@pytest.mark.parametrize("text", [",id,label\n0,2,0\n1,1,1\n2,0,0\n", "2,0\n1,1\n0,0\n"])
def test_numbered_files_are_not_confused_with_labels_or_row_numbers(table, tmp_path, text):
    for level in range(3):
        flat_image(tmp_path / f"{level}.png", level)
    assert contents(table(text)) == [(2, 0), (1, 1), (0, 0)]


@pytest.mark.parametrize("prefix", ["Sub\\", "./sub/", "C:\\Users\\x\\sub\\", "/content/data/sub/"])
def test_paths_from_another_system_are_found_below_the_root(tmp_path, prefix):
    flat_image(tmp_path / "my images" / "sub" / "a.png", 5)
    csv = write(tmp_path / "t.csv", f"path,label\n{prefix}a.png,x\n")
    assert contents(CsvDataset(csv, tmp_path / "my images")) == [(5, "x")]


def test_a_missing_file_is_never_exchanged_for_its_namesake(table, tmp_path):
    flat_image(tmp_path / "sub" / "002.png")
    dataset = table("path,label\nsub/002.png,x\nsub/001.png,y\n")
    with pytest.raises(FileNotFoundError, match=r"t\.csv, line 3 names the image 'sub/001.png'"):
        dataset[1]
    flat_image(tmp_path / "sub" / "001.PNG", 7)
    assert contents(dataset)[1] == (7, "y")


@pytest.mark.skipif(sys.platform != "linux", reason="needs links, and names that differ in case")
def test_a_broken_link_is_never_exchanged_for_another_spelling(table, tmp_path):
    flat_image(tmp_path / "link.PNG")
    (tmp_path / "link.png").symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match="line 3"):
        table(f"image,label\n{FILES[0]},x\nlink.png,y\n")[1]


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege")
def test_a_file_that_cannot_be_reached_is_not_called_missing(table, tmp_path):
    (tmp_path / "loop.png").symlink_to("loop.png")
    with pytest.raises(OSError, match="symbolic links"):
        table("image,label\n001.png,a\nloop.png,b\n")[1]


def test_a_first_row_whose_file_is_missing_is_no_header(table):
    dataset = table("009,cat\n001,dog\n")
    assert (len(dataset), dataset.classes) == (2, ["cat", "dog"])


def test_a_folder_named_like_an_id_does_not_hide_its_image(table, tmp_path):
    (tmp_path / "002").mkdir()
    assert contents(table("id,label\n001,a\n002,b\n")) == [(0, "a"), (1, "b")]


def test_a_name_that_fits_two_files_is_not_guessed(table, tmp_path):
    flat_image(tmp_path / "001.jpg")
    with pytest.raises(LabelError, match=r"line 2.*001\.jpg.*001\.png"):
        table("image,label\n001,a\n002,b\n")[0]


@pytest.mark.skipif(os.name == "nt", reason="names are never bytes")
def test_a_file_name_that_is_not_utf8_is_found(table, tmp_path):
    flat_image(tmp_path / os.fsdecode(b"th\xe9.png"), 6)
    assert contents(table("image,label\nthé.png,a\n".encode("cp1252"))) == [(6, "a")]


def test_the_folder_named_like_the_table_is_its_root(tmp_path):
    for level, split in enumerate(("test", "train")):
        flat_image(tmp_path / split / "1.png", level)
    text = "id,label\n1,a\n"
    assert contents(CsvDataset(write(tmp_path / "train_labels.csv", text))) == [(1, "a")]
    with pytest.raises(LabelError, match=r"'test', 'train'.*root="):
        CsvDataset(write(tmp_path / "labels.csv", text))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("image,label\nx.png,a\n", {}, r"no column names an image.*x\.png.*root="),
        ("image,label\n", {}, "no column names an image"),
        ("", {}, "is empty"),
        ("image\n001.png\n", {}, "no column of labels"),
        ("image,breed,age\n001.png,pug,3\n", {}, "'breed', 'age'.*label_column='breed'"),
        ("image,x,y\n001.png,10,20\n", {}, "could be 'x', 'y'"),
        ("image,sex,a,b\n001.png,F,0,1\n", {}, r"label_column=\['a', 'b'\]"),
        ("left,right,y\n001.png,002.png,1\n", {}, "'left', 'right'.*image_column='left'"),
        (CLEAN, {"label_column": "kind"}, "no column 'kind'.*'img_name', 'class'"),
        (CLEAN, {"classes": ["cow", "pig"]}, "'dog', 'café', 'ant'.*'cow', 'pig'"),
        (labelled(1, 2, 3), {"classes": 3}, r"1-based.*classes=\[1, 2, 3\]"),
        (labelled(-1, 1, -1, -1), {}, r"classes=\[-1, 1\]"),
        (labelled(1, 10**12), {}, "too large for a class id"),
        (labelled('"1,234"', '"2,500"'), {}, "decimals or thousands"),
        (labelled('"1,000"', '"2,000"'), {}, "decimals or thousands"),
        (labelled("0,1", header="image,a,a"), {}, "distinct names"),
        (labelled("0,1", header="image,a,b"), {"classes": 2}, "must list the label columns"),
        ("a,b\n" + "0,1\n1,0\n" * 3, {}, "no column names an image"),
        (labelled("a,b", "c,d"), {}, "line 2: the row has over 2 cells"),
        (labelled("a", "", ""), {}, "2 of 3 rows have no usable label.*line 3"),
    ],
)
def test_a_table_that_is_unclear_or_wrong_throughout_says_why(table, text, options, message):
    with pytest.raises(LabelError, match=message):
        table(text, **options)


def test_columns_are_chosen_by_name_or_position(table):
    text = "left,right,breed,age\n001.png,002.png,pug,3\n"
    assert contents(table(text, image_column="Right", label_column="breed")) == [(1, "pug")]
    assert contents(table(text, image_column=0, label_column=-1)) == [(0, 3)]


@pytest.mark.parametrize(
    ("labels", "classes", "targets", "names"),
    [
        ((1, "4.0", "02"), None, [1, 4, 2], [0, 1, 2, 3, 4]),
        ((1, 4, 2), [1, 2, 4], [0, 2, 1], [1, 2, 4]),
        ((1, 4, 2), ["4", "2", "1"], [2, 0, 1], ["4", "2", "1"]),
        ((1, 0), ["cat", "dog"], [1, 0], ["cat", "dog"]),
        ((1, 0), 3, [1, 0], [0, 1, 2]),
        (("Dog", "ant"), ["dog", "cat", "ant"], [0, 2], ["dog", "cat", "ant"]),
        (("pug", "cat", "dog"), {"cat": 0, "dog": 1, "pug": 1}, [1, 0, 1], ["cat", "dog"]),
        (("a", "A", 7, "None"), None, [3, 1, 0, 2], ["7", "A", "None", "a"]),
        (("Dog", "dog"), ["dog", "Dog"], [1, 0], ["dog", "Dog"]),
    ],
)
def test_labels_are_renumbered_only_as_classes_says(table, labels, classes, targets, names):
    dataset = table(labelled(*labels), classes=classes)
    assert [label for _, label in dataset] == dataset.targets.tolist() == targets
    assert dataset.classes == names
    assert isinstance(dataset.labels, Classes)


@pytest.mark.parametrize("labels", [(0, 3, 5), ("ant", "cat", "dog"), (0.5, 1.5, 2.5)])
def test_another_split_gets_the_same_ids(table, labels):
    train = table(labelled(*labels))
    assert table(labelled(*labels[1:]), classes=train.classes)[0][1] == train[1][1]


@pytest.mark.parametrize("bad", ["", "n/a", "#DIV/0!", "about 2", "1.5", "-1", "inf", "1,2"])
def test_a_bad_label_costs_its_row_and_names_its_line(table, bad, caplog):
    dataset = table(labelled(0, bad, 2, 1).replace("\n", "\n\n", 1))
    assert dataset.targets.tolist() == [0, -1, 2, 1]
    assert dataset.classes == [0, 1, 2]
    assert "line 4" in caplog.text
    with pytest.raises(LabelError, match=r"t\.csv, line 4"):
        dataset[1]


def test_several_columns_of_flags_are_one_float_target(table):
    text = labelled("1,0", "TRUE,true", "0.0,1", header="image,cat,dog")
    dataset = table(text)
    assert (dataset.classes, dataset.labels) == (["cat", "dog"], Binary())
    assert [target.tolist() for _, target in dataset] == [[1, 0], [1, 1], [0, 1]]
    assert dataset[0][1].dtype is torch.float32
    assert table(text, classes=["dog", "cat"])[0][1].tolist() == [0, 1]
    assert table(text, label_column=["dog"])[2][1].tolist() == [1]


def test_blank_and_uncertain_flags_are_an_error_or_filled_and_counted(table, repairs):
    text = labelled("1,", "-1,1", "0,1", "1,0", "1,1", "maybe,1", "0,0", header="image,a,b")
    for row, column in enumerate("ba"):
        with pytest.raises(LabelError, match=f"line {row + 2}: column '{column}'.*missing=0"):
            table(text)[row]
    filled = table(text, missing=0)
    assert [filled[row][1].tolist() for row in range(3)] == [[1, 0], [0, 1], [0, 1]]
    assert len(repairs) == 2
    with pytest.raises(LabelError, match="line 7: column 'a' holds 'maybe'"):
        filled[5]


@pytest.mark.parametrize("cell", ["1,200.5", "1.200,5", "1\xa0200,5", "1.2005e3"])
def test_a_number_that_can_be_read_only_one_way_is_read(table, cell):
    assert table(f"image;weight\n001.png;{cell}\n").targets.tolist() == [1200.5]


def test_fractions_are_values_to_regress_on(table):
    dataset = table("image;weight\n001.png;1,5\n002.png;20,25\nb c.png;3\n")
    assert dataset.labels == Values()
    assert [target.item() for _, target in dataset] == [1.5, 20.25, 3]
    points = table(labelled("10,20", "3,4", header="image,x,y"), label_column=["x", "y"])
    assert (points.labels, points[0][1].tolist()) == (Values(), [10, 20])


def test_a_blank_among_several_columns_of_values_costs_its_row(table):
    text = labelled("10,20", "3,", "5,6", header="image,x,y")
    points = table(text, label_column=["x", "y"])
    assert points[2][1].tolist() == [5, 6]
    with pytest.raises(LabelError, match=r"line 3: column 'y' holds '', not a number\.$"):
        points[1]


def test_the_image_is_read_as_asked(table, tmp_path):
    save(tmp_path / "deep.png", np.full((8, 16), 4095, np.uint16))
    text = "image,label\ndeep.png,0\n"
    image, _ = table(CLEAN, mode="GRAY", size=2, transform=lambda image: image + 1)[3]
    assert (image.dtype, image.tolist()) == (torch.uint8, [[[4] * 3] * 2])
    reader = partial(read_image, dtype=torch.float32, value_range=(0, 4095))
    assert torch.allclose(table(text, reader=reader, size=(2, 3))[0][0], torch.ones(1, 2, 3))
    deep, _ = table(text, reader=partial(read_image, dtype=None), size=2)[0]
    assert (deep.dtype, deep.tolist()) == (torch.uint16, [[[4095] * 4] * 2])
    assert table(CLEAN, reader=open_image, size=(2, 5))[0][0].size == (5, 2)


def test_mode_and_size_reach_our_own_readers(table, tmp_path):
    save(tmp_path / "red.png", np.full((8, 16, 3), (255, 0, 0), np.uint8))

    def shape(reader, **options):
        return table("image,label\nred.png,0\n", reader=reader, **options)[0][0].shape

    assert shape(partial(read_image, dtype=torch.float32), mode="GRAY", size=4) == (1, 4, 8)
    assert shape(partial(read_image, mode="RGBA"), mode="GRAY") == (4, 8, 16)
    assert shape(partial(read_image, size=(2, 2)), mode="GRAY", size=4) == (1, 4, 4)
    assert shape(partial(read_image, size=2)) == (3, 2, 4)
    assert shape(lambda path: read_image(path), size=4) == (3, 4, 8)


def test_columns_and_classes_may_come_from_numpy(table):
    text = labelled("1,0", "0,1", header="image,p,q")
    single = table(text, image_column=np.int64(0), label_column=np.int64(2))
    assert single.targets.tolist() == [0, 1]
    several = table(text, label_column=np.array(["p", "q"]), classes=np.array(["q", "p"]))
    assert several.targets.tolist() == [[0, 1], [1, 0]]


def test_na_is_a_blank_except_among_codes(table):
    assert table(labelled(0, 1, 1, 0, "NA", "NA", "NA")).targets.tolist()[3:] == [0, -1, -1, -1]
    flags = table(labelled("1,NA", "0,1", header="image,p,q"), missing=0)
    assert flags[0][1].tolist() == [1, 0]
    assert table(labelled("EU", "NA", "EU")).classes == ["EU", "NA"]
    assert table(labelled("cat", "NA", "dog")).targets.tolist() == [0, -1, 1]
    assert table(labelled("Na", "Cl", "NA", "Fe")).targets.tolist() == [2, 0, -1, 1]
    assert table(labelled("cat", "NA"), classes=["cat", "NA"]).targets.tolist() == [0, 1]


def test_encoding_names_the_tables_code_page(table, caplog):
    data = "image,label\n001.png,łoś\n".encode("cp1250")
    assert (table(data, encoding="cp1250").classes, caplog.messages) == (["łoś"], [])
    with pytest.raises(LabelError, match=r"t\.csv is not in UTF-8.*'łoś'.*encoding='cp1250'"):
        table(data)


@pytest.mark.slow
def test_lines_in_two_encodings_do_not_make_two_classes(table):
    with pytest.raises(LabelError, match="not in UTF-8 throughout"):
        table(labelled("café", "café").encode() + "\nb c.png,café\n".encode("cp1252"))


def test_a_code_page_matters_only_where_its_text_is_used(table):
    notes = "image,label,notes\n001.png,cat,кошка спит\n".encode("cp1251")
    assert table(notes).classes == ["cat"]
    for text in ("image,label\n001.png,a\n{}.png,b\n", "image,label\n{}.png,b\n"):
        with pytest.raises(LabelError, match="is not in UTF-8"):
            table(text.format("кошка").encode("cp1251"))


@pytest.mark.parametrize(
    ("separator", "cells"),
    [
        (" ", ["rust", "scab  rust", "scab", "mildew scab rust"]),
        ("|", ["rust", "scab | rust|", "scab", "mildew|scab|rust|rust"]),
        (",", ["rust", '"scab, rust"', "scab", '"mildew,scab,rust"']),
        (",", ["['rust']", "\"['scab', 'rust']\"", "['scab']", '"[mildew, scab, rust]"']),
    ],
)
def test_several_labels_in_a_cell_are_never_one_class_unasked(table, separator, cells):
    with pytest.raises(LabelError, match=re.escape(f"label_separator={separator!r}")):
        table(labelled(*cells))
    assert len(table(labelled(*cells), label_separator="").classes) == 4
    train = table(labelled(*cells), label_separator=separator)
    assert (train.classes, train.labels) == (["mildew", "rust", "scab"], Binary())
    assert train.targets.tolist() == [[0, 1, 0], [0, 1, 1], [0, 0, 1], [1, 1, 1]]
    valid = table(labelled(cells[2]), label_separator=separator, classes=train.classes)
    assert (valid[0][1].dtype, valid[0][1].tolist()) == (torch.float32, [0, 0, 1])


def test_names_of_several_words_are_not_taken_for_several_labels(table, caplog):
    table(labelled("golden retriever", "labrador retriever", "pug", '"tench, Tinca tinca"'))
    assert not caplog.messages


def test_listed_ids_stay_a_blank_lists_none_and_a_bad_one_costs_its_row(table, caplog):
    dataset = table(labelled("2;0", "", "0;x", "2"), label_separator=";")
    assert [dataset[row][1].tolist() for row in (0, 1, 3)] == [[1, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert "1 row(s) list no label" in caplog.text
    with pytest.raises(LabelError, match=r"line 4: the label 'x'"):
        dataset[2]
    assert table("001.png,a;b\n002.png,b;c\n", label_separator=";").classes == ["a", "b", "c"]


@pytest.mark.parametrize(
    "text",
    [
        'image,label\n001.png,"dog\n002.png,cat\nb c.png,dog"\né.jpg,ant\n',
        'label,image\n"dog,001\ncat,002\ndog",b c\nant,é\n',
        'image,label\n"001.png,dog\n002.png,cat\nb c.png",dog\né.jpg,ant\n',
    ],
)
def test_stray_quotes_that_join_rows_are_an_error_with_the_lines(table, text):
    with pytest.raises(LabelError, match=r"t\.csv, line 2: a quotation mark.* up to 4"):
        table(text)


@pytest.mark.parametrize("extension", [".dcm", ".nii.gz"])
def test_ids_name_files_that_only_the_reader_knows(tmp_path, extension):
    ids = ["1.2.840.1", "1.2.840.2", "ID_3"]
    for id_ in ids:
        write(tmp_path / "train" / (id_ + extension), id_)
        write(tmp_path / "train" / f"{id_}.json", "{}")
    csv = write(tmp_path / "train.csv", "id,target\n" + "".join(f"{id_},1\n" for id_ in ids))
    dataset = CsvDataset(csv, reader=lambda path: Path(path).read_text())
    assert list(dataset) == [(id_, 1) for id_ in ids]
    with pytest.raises(LabelError, match=f"{extension}, pass a reader="):
        CsvDataset(csv)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("9" * 300 + ".png", "does not exist" if os.name == "nt" else "is too long"),
        ("a/" * 1500 + "x.png", "does not exist|is too long"),
    ],
    ids=["long", "deep"],
)
def test_a_name_that_no_file_can_have_costs_its_row(table, name, message):
    dataset = table(f"image,label\n001.png,a\n{name},b\n002.png,b\n")
    with pytest.raises(FileNotFoundError, match=rf"t\.csv, line 3 .*({message})"):
        dataset[1]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_in_a_table_is_refused_and_not_opened(table, tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(FileNotFoundError, match=r"line 3 .*a pipe"):
        table("image,label\n001.png,a\npipe.png,b\n")[1]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("cat/1.png", r"D:\root\cat\1.png"),
        (r"C:\data\1.png", r"C:\data\1.png"),
        ("C:/data/1.png", r"C:\data\1.png"),
        (r"\\server\share\1.png", r"\\server\share\1.png"),
    ],
)
def test_by_the_path_rules_of_windows_an_absolute_name_stays_as_it_is(name, path, monkeypatch):
    monkeypatch.setattr(finder, "os", SimpleNamespace(path=ntpath, sep="\\"))
    assert finder.Finder(r"D:\root").written(name) == path


def test_a_dataframe_gives_what_its_file_gives(table, tmp_path, monkeypatch):
    frame = pd.read_csv(write(tmp_path / "t.csv", CLEAN))
    paths = frame.assign(img_name=[tmp_path / name for name in FILES])
    for same in (frame, paths, frame.set_index("img_name"), frame.astype("category")):
        assert contents(CsvDataset(same, tmp_path)) == EXPECTED
    assert contents(CsvDataset(frame.set_axis([0, 1], axis=1), tmp_path)) == EXPECTED
    monkeypatch.chdir(tmp_path)
    assert contents(CsvDataset(frame[::-1])) == EXPECTED[::-1]


def test_each_row_of_a_dataframe_is_the_sample_at_its_position(table, tmp_path):
    frame = pd.DataFrame({"id": [None, 1, 2, 2, 7], "label": [1, 1, None, 0, 0]}, index=[9] * 5)
    dataset = CsvDataset(frame, tmp_path)
    assert dataset.targets.tolist() == [1, 1, -1, 0, 0]
    assert dataset.sample_path(3) == str(tmp_path / "002.png")
    for row, message in {0: "name is missing", 2: "label is missing", 4: "not exist"}.items():
        with pytest.raises((LabelError, OSError), match=f"the DataFrame, row {row}.*{message}"):
            dataset[row]


def test_a_dataframes_cells_may_be_lists_of_labels(table, tmp_path):
    frame = pd.DataFrame({"image": FILES[:3], "tags": [["a b", "c"], np.array(["c"]), []]})
    dataset = CsvDataset(frame, tmp_path, label_separator=" ")
    assert (dataset.classes, dataset.targets.tolist()) == (["a b", "c"], [[1, 1], [0, 1], [0, 0]])


def test_what_is_no_table_is_refused():
    with pytest.raises(TypeError, match="a path or a pandas DataFrame"):
        CsvDataset([("a.png", 1)])
    with pytest.raises(LabelError, match="the DataFrame is empty"):
        CsvDataset(pd.DataFrame({"image": []}))
