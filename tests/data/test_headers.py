"""Tables without a header, and columns that give the label away."""

import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import unmask
from unmask.data.table_files import read_frame

FLOWS = "0,tcp,private,0,neptune,21\n2,tcp,ftp,491,normal,20\n0,udp,private,9,normal,15\n1,tcp,http,0,neptune,19\n"


@pytest.mark.parametrize(
    "text",
    [
        FLOWS,
        "5.1,3.5,setosa\n4.9,3.0,setosa\n7.0,3.2,versicolor\n",
        "39, State-gov, ?, <=50K\n50, Private, 13, <=50K\n38, Private, 9, >50K\n",
        "p,x,s\ne,x,s\np,b,y\n",
        "0,5;1,25;0\n0,7;2,5;1\n",
        "1,1\n2,3\n",
        FLOWS.replace(",21", ",#DIV/0!").replace("\n", ",\n"),
    ],
)
def test_a_first_line_like_the_others_is_a_row(text, tmp_path):
    (tmp_path / "t.txt").write_text(text)
    frame = read_frame(tmp_path / "t.txt")
    assert (len(frame), frame.columns[0]) == (text.count("\n"), "column_1")


@pytest.mark.parametrize(
    "text",
    [
        "0,1,2\n0.5,0.1,1\n0.2,0.3,0\n",
        "400.5,402,407,kind\n1,2,3,a\n4,5,6,a\n",
        "2020,2021,label\n1,2,0\n3,4,1\n",
        ",7,3\n0,1,2\n1,3,4\n",
        "colour,shape\nred,round\nblue,flat\n",
        "colour,shape\nred,round\ncolour,shape\nred,round\n",
    ],
)
def test_a_header_stays_a_header(text, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    assert len(read_frame(tmp_path / "t.csv")) == text.count("\n") - 1


@pytest.mark.parametrize("named", [False, True])
def test_a_table_without_a_header_is_drafted_audited_and_verified(named, command):
    Path("flows.txt").write_text(FLOWS)
    Path("names.txt").write_text("duration\nprotocol\nservice\nbytes\nkind\ndifficulty\n")
    Path("m.py").write_text(
        "def build():\n    return lambda f: ['normal' if b > 4 else 'neptune' for b in f.iloc[:, 3]]"
    )
    assert "column_1 to column_6" in command("draft", "flows.txt")[2]
    naming = ["--columns", "names.txt", "--label", "kind"] if named else ["--label", "column_5"]
    assert command("draft", "flows.txt", *naming, "--evade", "neptune", "--out", "t.toml")[0] == 0
    options = ["--threat", "t.toml", "--eps", "0.1", "--effort", "quick", "--no-relax", "--out", "out"]
    assert command("audit", "m.py:build", "flows.txt", *options)[0] == 0
    report = unmask.Report.load("out")
    assert report.examples[["row", "bytes" if named else "column_4"]].to_numpy().tolist() == [[0, 5], [3, 5]]
    assert any("read as a row" in found.message for found in report.findings) != named
    assert command("verify", "out", "m.py:build", "flows.txt")[0] == 0


@pytest.fixture
def flows():
    random = np.random.default_rng(0)
    label = random.integers(0, 2, 400)
    columns = {"size": random.normal(label), "port": random.integers(0, 5, 400) + label, "id": np.arange(400)}
    return pd.DataFrame(columns | {"label": label}), np.where(label, random.choice(["worm", "scan"], 400), "normal")


@pytest.mark.parametrize("form", ["words", "blank", "codes", "one-hot", "with a slip"])
def test_a_column_that_gives_the_label_away_is_ignored(form, flows):
    table, kinds = flows
    kinds[0] = {"normal": "worm"}.get(kinds[0], "normal") if form == "with a slip" else kinds[0]
    kinds = pd.Series(kinds, name="kind")
    forms = {"blank": kinds.replace("normal", None), "codes": kinds.map(len) + (kinds == "worm")}
    leak = pd.DataFrame(pd.get_dummies(kinds, prefix="kind") if form == "one-hot" else forms.get(form, kinds))
    with pytest.warns(UserWarning, match="kind gives the label away"):
        draft = tomllib.loads(unmask.draft_threat(table.join(leak)))
    assert (draft["ignore"], list(draft["features"])) == (["id", *leak.columns], ["size", "port"])


def test_a_number_that_separates_the_classes_is_kept_with_a_warning(flows):
    with pytest.warns(UserWarning, match="A cut in score"):
        draft = tomllib.loads(unmask.draft_threat(flows[0].assign(score=lambda own: own["size"] + 100 * own.label)))
    assert (draft["ignore"], list(draft["features"])) == (["id"], ["size", "port", "score"])
