"""The formats of public data sets give the rows of their clean forms, or are refused with the cause."""

import gzip
import io
import struct

import numpy as np
import pandas as pd
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

import unmask
from unmask.data.reading import read_data
from unmask.data.settings import read_toml
from unmask.data.table_files import read_frame

X = np.random.default_rng(0).integers(0, 256, (70, 3, 4, 5), dtype=np.uint8)
Y = np.arange(70) % 3


def has(data, x, y):
    return np.array_equal(data.x[np.arange(len(data))], x) and np.array_equal(data.y, y)


def idx(path, array):
    raw = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(raw) if path.suffix == ".gz" else raw)
    return path


@pytest.mark.parametrize("name", ["{}-idx{}-ubyte", "{}-idx{}-ubyte.gz", "{}.idx{}-ubyte", "raw/{}-idx{}-ubyte"])
def test_idx_files_by_their_folder_or_by_name(name, tmp_path):
    for split, rows in (("t10k", slice(0, 20)), ("train", slice(20, 70))):
        images = idx(tmp_path / name.format(f"{split}-images", 3), X[rows, 0])
        idx(tmp_path / name.format(f"{split}-labels", 1), Y[rows])
    assert has(read_data(tmp_path, None, slice(2, 9)), X[2:9, 0], Y[2:9])
    assert has(read_data(tmp_path, None, None, split="train"), X[20:, 0], Y[20:])
    assert has(read_data(images, None, None), X[20:, 0], Y[20:])


def test_faulty_idx_files(tmp_path):
    images = idx(tmp_path / "t10k-images-idx3-ubyte", X[:, 0])
    with pytest.raises(unmask.InputError, match="--labels"):
        read_data(images, None, None)
    assert has(read_data(images, idx(tmp_path / "answers", Y), None), X[:, 0], Y)
    for contents, words in ((images.read_bytes()[:-1], "header calls for 1,416"), (b"<html>", "does not begin")):
        images.write_bytes(contents)
        with pytest.raises(unmask.InputError, match=words):
            read_data(images, tmp_path / "answers", None)


def pictures(path, rows, **columns):
    images = []
    for picture in X[rows]:
        Image.fromarray(picture.transpose(1, 2, 0)).save(png := io.BytesIO(), "PNG")
        images.append({"bytes": png.getvalue(), "path": None})
    path.parent.mkdir(exist_ok=True)
    parquet.write_table(pyarrow.table({"img": images, **(columns or {"label": Y[rows]})}), path)
    return path


def test_images_in_parquet_by_file_or_by_split(tmp_path):
    first = pictures(tmp_path / "data/test-00000-of-00002.parquet", slice(0, 66))
    pictures(tmp_path / "data/test-00001-of-00002.parquet", slice(66, 70))
    pictures(tmp_path / "data/train-00000-of-00001.parquet", slice(5, 8))
    assert has(read_data(first, None, None), X[:66], Y[:66])
    assert has(read_data(tmp_path, None, [1, 65, 69]), X[[1, 65, 69]], Y[[1, 65, 69]])
    assert has(read_data(tmp_path, "label", None, split="train"), X[5:8], Y[5:8])
    assert read_data(first, None, [0], size=2).x.shape == (1, 3, 2, 2)


@pytest.mark.parametrize("start", ["train", "latest-train", "trainval", "festival_training"])
def test_training_files_are_audited_only_by_name(start, tmp_path):
    images = idx(tmp_path / f"a/{start}-images-idx3-ubyte", X[:, 0])
    idx(tmp_path / f"a/{start}-labels-idx1-ubyte", Y)
    for file, x in ((images, X[:, 0]), (pictures(tmp_path / f"b/{start}-00000.parquet", slice(None)), X)):
        with pytest.raises(unmask.InputError, match=f"only training files.*{file.name}"):
            read_data(file.parent, None, None)
        assert has(read_data(file, None, None), x, Y)
        assert has(read_data(file.parent, None, None, split="train"), x, Y)


@pytest.mark.parametrize("name", ["validation-0", "pretrained-test", "held_out"])
def test_training_files_are_left_out_beside_any_others(name, tmp_path):
    pictures(tmp_path / "train.parquet", slice(0, 5))
    pictures(tmp_path / f"{name}.parquet", slice(5, 8))
    assert has(read_data(tmp_path, None, None), X[5:8], Y[5:8])


def test_training_arrays_are_audited_only_by_name(tmp_path):
    np.savez(path := tmp_path / "a.npz", x_train=X, y_train=Y)
    with pytest.raises(unmask.InputError, match=r"no test rows.*--keys x_train,y_train"):
        read_data(path, None, None)
    assert has(read_data(path, None, None, keys=["x_train", "y_train"]), X, Y)
    assert has(read_data(path, None, None, split="train"), X, Y)


def test_parquet_labels_that_are_unclear_or_hidden(tmp_path):
    path = pictures(tmp_path / "a.parquet", slice(0, 2), fine_label=[7, 9], coarse_label=[-1, -1])
    assert has(read_data(path, "fine_label", None), X[:2], [7, 9])
    for given, words in ((None, "--labels"), ("fine", "unknown column"), ("coarse_label", "row 0 .* has no label")):
        with pytest.raises(unmask.InputError, match=words):
            read_data(path, given, None)


ARFF = """% A comment, with a comma
@Relation 'two flows'

@attribute 'source bytes' real
@ATTRIBUTE proto\t{'tcp', "u,dp", 'it\\'s'}
@attribute class{0,1}
@data
1.5, 'tcp',0
% between the rows
?,"u,dp",1 % after a row
2e3,'it\\'s',1
"""
CSV = """source bytes,proto,class
1.5,tcp,0
,"u,dp",1
2e3,it's,1
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_arff_gives_the_frame_of_its_csv(encoding, newline, tmp_path):
    (tmp_path / "a.arff").write_text(ARFF, encoding, newline=newline)
    (tmp_path / "a.csv").write_text(CSV)
    pd.testing.assert_frame_equal(read_frame(tmp_path / "a.arff"), read_frame(tmp_path / "a.csv"))


@pytest.mark.parametrize("weight", [",{5}", ", { 0.25 }", " {2}", "\t{1e-3} % light"])
def test_the_weight_of_an_arff_row_is_no_cell(weight, tmp_path):
    (tmp_path / "a.arff").write_text(f"{ARFF}7,'{{3}}',0{weight}\n")
    assert read_frame(tmp_path / "a.arff").iloc[-1].tolist() == [7, "{3}", 0]


@pytest.mark.parametrize(
    ("row", "words"),
    [("{0 1, 2 1}", "line 12 .* sparse"), ("1,'tcp,0", "quotes in line 12"), ("1,tcp", "line 12 .* has 2 cells")],
)
def test_faulty_arff_rows_are_named(row, words, tmp_path):
    (tmp_path / "a.arff").write_text(ARFF + row)
    with pytest.raises(unmask.InputError, match=words):
        read_frame(tmp_path / "a.arff")


def test_toml_from_a_web_page(tmp_path):
    (path := tmp_path / "a.toml").write_text('eps\xa0=\u202f"8/255"\n\xa0\xa0data\xa0=\xa0"a\xa0b"\u200b\n', "utf-8")
    assert read_toml(path) == {"eps": "8/255", "data": "a\xa0b"}
    path.write_text("eps = “8/255”\n", "utf-8")
    with pytest.raises(unmask.InputError, match=r"left double quotation mark \(U\+201C\)"):
        read_toml(path)
