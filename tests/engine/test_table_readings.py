"""A model gets the cells of a file as it had them in training, or the audit is refused."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from service import serving
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder
from sklearn.tree import DecisionTreeClassifier

import unmask
from unmask.data.cells import PANDAS_MISSING

pytestmark = pytest.mark.slow

CALLS = np.tile(np.arange(13), 3)
FILE = {"label": "churn", "evade": 1, "features": {"calls": {"type": "integer", "min": 0, "cost": 1}}}
AS_WORDS = {"keep_default_na": False, "dtype": {"line": str}}


def saved(folder, words, delimiter=","):
    """A table in which the last of three words has a limit of its own."""
    lines, limits = np.repeat(words, 13), np.repeat([2, 2, 8], 13)
    rows = [("calls", "line", "churn"), *zip(CALLS, lines, 1 * (limits < CALLS), strict=True)]
    (path := folder / "rows.csv").write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    return path


def fitted(table, *steps):
    encoder = make_pipeline(*steps or [OneHotEncoder(handle_unknown="ignore")])
    columns = make_column_transformer((encoder, ["line"]), remainder="passthrough")
    return make_pipeline(columns, DecisionTreeClassifier(random_state=0)).fit(table[["calls", "line"]], table["churn"])


def hidden(model):
    return lambda rows: model.predict(rows)


def audit(model, data, file=None, eps=2, **options):
    threat = unmask.TableThreat(FILE | (file or {}), eps)
    return unmask.audit(model, data, threat=threat, relax=False, effort="quick", **options)


def is_exact(report):
    """Every row is right, and just those within 2 of their limit can be broken."""
    broken = [row.row for row in report.rows if row.status == "broken"]
    return report.clean_accuracy == 1 and broken == [3, 4, 16, 17, 35, 36]


def test_the_markers_are_those_of_pandas():
    assert PANDAS_MISSING | {""} == pd._libs.parsers.STR_NA_VALUES


@pytest.mark.parametrize("reading", [{}, AS_WORDS], ids=["by pandas", "as words"])
@pytest.mark.parametrize(
    "words",
    [
        ["home", "work", "None"],
        ["home", "work", "#N/A"],
        ["home", "work", ""],
        ["01", "02", "007"],
        ["1", "2", "NA"],
        ["1", "2", "?"],
        ["1", "2", "3"],
        ["true", "true", "false"],
        ["True", "False", "null"],
        ["12345678901234567", "1", "12345678901234568"],
    ],
    ids=" ".join,
)
def test_listed_categories_settle_the_reading(words, reading, tmp_path):
    path = saved(tmp_path, words)
    assert is_exact(audit(fitted(pd.read_csv(path, **reading)), path))


@pytest.mark.parametrize("reading", [{}, AS_WORDS], ids=["by pandas", "as words"])
def test_categories_are_found_behind_an_imputer_and_within_a_search(reading, tmp_path):
    table = pd.read_csv(path := saved(tmp_path, ["home", "work", "NA"]), **reading)
    model = fitted(table, SimpleImputer(strategy="constant", fill_value="other"), OrdinalEncoder())
    search = GridSearchCV(model, {}, cv=[(table.index, table.index)]).fit(table[["calls", "line"]], table["churn"])
    assert is_exact(audit(search, path, out=tmp_path / "out"))
    assert unmask.verify(tmp_path / "out", search, path)


def test_a_word_of_one_column_may_be_missing_in_another(tmp_path):
    table = pd.read_csv(path := saved(tmp_path, ["home", "work", "NA"])).assign(country=["NA", "ZA", "BW"] * 13)
    encoder = make_column_transformer((OneHotEncoder(), ["line", "country"]), remainder="passthrough")
    model = make_pipeline(encoder, DecisionTreeClassifier(random_state=0)).fit(table.drop(columns="churn"), table.churn)
    table.to_csv(path, index=False, na_rep="NA")
    assert is_exact(report := audit(model, path))
    assert report.table.threat["missing"] == {"line": ["NA"], "country": []}


def test_an_encoder_that_knows_none_is_not_given_nan(tmp_path):
    table = pd.read_csv(saved(tmp_path, ["home", "work", ""]))
    table["line"] = pd.Series([None if cell != cell else cell for cell in table.line], dtype=object)
    model = fitted(table)
    assert is_exact(audit(model, table))


def test_an_attacker_may_choose_the_word_that_was_missing(tmp_path):
    model = fitted(pd.read_csv(path := saved(tmp_path, ["home", "work", "None"])))
    report = audit(model, path, {"features": {"line": {"type": "category", "cost": 1}}}, out=tmp_path / "out")
    examples = pd.read_csv(tmp_path / "out/examples.csv", dtype={"line": object})
    assert report.counts.broken == len(examples) == 12
    assert not model.predict(examples[["calls", "line"]]).any()


@pytest.mark.parametrize(
    ("words", "delimiter", "reading", "strictness"),
    [
        (["home", "work", "None"], ",", AS_WORDS, "ignore"),
        (["home", "work", "None"], ",", {}, "error"),
        (["01", "02", "007"], ",", AS_WORDS, "ignore"),
        (["01", "02", "007"], ",", {}, "ignore"),
        (["home", "work", "None"], ", ", {}, "ignore"),
        (["home", "work", "none"], ", ", {"skipinitialspace": True}, "ignore"),
    ],
)
def test_a_function_shows_its_reading_by_its_answers(words, delimiter, reading, strictness, tmp_path):
    table = pd.read_csv(path := saved(tmp_path, words, delimiter), **reading).rename(columns=str.strip)
    assert is_exact(audit(hidden(fitted(table, OneHotEncoder(handle_unknown=strictness))), path))


def test_a_function_that_shows_nothing_is_refused_until_the_threat_says(tmp_path):
    model = hidden(fitted(pd.read_csv(path := saved(tmp_path, ["home", "work", "None"]))))
    with pytest.raises(unmask.InputError, match=r"'None' in column 'line' .*(missing = \{.*\})") as refusal:
        audit(model, path)
    assert is_exact(audit(model, path, tomllib.loads(str(refusal.value).split("write ")[1].split(" in the")[0])))
    assert audit(model, path, {"missing": {"line": []}}).counts.broken != 6


def test_another_fault_of_the_model_is_not_blamed_on_a_word(tmp_path):
    path = saved(tmp_path, ["home", "work", "None"])
    with pytest.raises(unmask.InputError, match="KeyError: 'minutes'"):
        audit(lambda rows: rows["minutes"], path)
    with serving(lambda _: (401, {}, b""), tmp_path, path="/invocations") as server:  # noqa: SIM117
        with pytest.raises(unmask.InputError, match="status 401"):
            audit(server.url, path)


def test_a_reading_that_matters_only_after_a_change_is_noticed(tmp_path):
    (path := tmp_path / "rows.csv").write_text("calls,line,churn\n10,NA,1\n10,home,1\n")
    by_word = audit(lambda rows: 1 * (rows.calls > np.where(rows.line == "NA", 8, 2)), path)
    assert [row.status for row in by_word.rows] == ["broken", "robust"]
    assert audit(lambda rows: 1 * (rows.calls > 8), path).counts.broken == 2


def test_a_service_is_asked_within_its_cap(tmp_path):
    model = fitted(pd.read_csv(path := saved(tmp_path, ["home", "work", "None"]), **AS_WORDS))

    def answer(request):
        return {"predictions": model.predict(pd.DataFrame(**request.json["dataframe_split"])).tolist()}

    with serving(answer, tmp_path, path="/invocations") as server:
        assert is_exact(report := audit(server.url, path, max_queries=20_000))
    assert sum(len(request.json["dataframe_split"]["data"]) for request in server.seen) == report.cost.queries


@pytest.mark.parametrize("reading", [{}, AS_WORDS], ids=["by pandas", "as words"])
def test_a_booster_keeps_its_own_categories(reading, tmp_path):
    lightgbm = pytest.importorskip("lightgbm")
    table = pd.read_csv(path := saved(tmp_path, ["home", "work", "None"]), **reading).astype({"line": "category"})
    settings = {"min_child_samples": 1, "min_data_per_group": 1, "min_data_in_bin": 1, "verbose": -1, "n_jobs": 1}
    assert is_exact(audit(lightgbm.LGBMClassifier(**settings).fit(table[["calls", "line"]], table.churn), path))


@pytest.mark.filterwarnings("ignore:A cut in")
@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(
    ("ids", "use"),
    [
        (range(30), "drop"),
        (range(30), "passthrough"),
        (np.arange(30) / 4, "passthrough"),
        ([f"C{number}" for number in range(30)], OneHotEncoder()),
    ],
)
def test_a_draft_suits_a_pipeline_that_was_fitted_with_the_id(ids, use, as_file, tmp_path):
    table = pd.DataFrame({"customer_id": ids, "calls": np.arange(30) * 7 % 10})
    table["churn"] = 1 * (table.calls > 4)
    steps = make_column_transformer((use, ["customer_id"]), ("passthrough", ["calls"]))  # it drops the label
    model = make_pipeline(steps, DecisionTreeClassifier(random_state=0)).fit(table, table.churn)
    table.to_csv(path := tmp_path / "rows.csv", index=False)
    data = path if as_file else table
    file = tomllib.loads(unmask.draft_threat(data, label="churn", evade=1))
    assert file["ignore"] == ["customer_id"]
    report = audit(model, data, file, eps=0.75, out=tmp_path / "out")  # two steps
    assert (report.counts.broken, report.table.proofs.proved_safe) == (6, 9)
    assert unmask.verify(tmp_path / "out", model, data)


def test_a_model_that_reads_the_label_is_refused(tmp_path):
    table = pd.DataFrame({"calls": [1, 9], "churn": [0, 1]})
    with pytest.raises(unmask.InputError, match="reads column 'churn'"):
        audit(DecisionTreeClassifier().fit(table, table.churn), table)


def test_a_report_keeps_its_reading_apart_from_its_threat(tmp_path):
    model = fitted(table := pd.read_csv(path := saved(tmp_path, ["home", "work", "None"])))
    report = audit(model, path)
    assert not model.predict(report.examples[["calls", "line"]]).any()
    assert report.threat.digest == audit(model, table).threat.digest


@pytest.mark.parametrize("words", [["True", "", "False"], ["1", "2", "?"], ["?", "1", "2"]])
@pytest.mark.parametrize("as_text", [True, False])
def test_codes_with_gaps_reach_the_model_as_pandas_left_them_or_as_numbers(words, as_text, tmp_path):
    table = pd.read_csv(path := saved(tmp_path, words))

    def prepared(cells):
        return cells.astype(str) if as_text else cells.apply(pd.to_numeric, errors="coerce").astype(float).fillna(-1)

    model = fitted(table, FunctionTransformer(prepared), OneHotEncoder(handle_unknown="ignore"))
    assert audit(hidden(model), path).counts == audit(hidden(model), table).counts
    assert audit(model, path).counts.clean_wrong == 0
