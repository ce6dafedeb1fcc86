"""How tables are read: honest ones draw no error, a fault in each is found, and an unsure reading can be settled."""

import json

import pytest

import unmask
from unmask.claims.labels import label_of


def table(above, *rows):
    head, *body = (f"| {row.replace(';', ' | ')} |" for row in rows)
    return "\n".join([above, "", head, "|---|---|", *body, ""])


@pytest.mark.parametrize(
    ("text", "family", "steps", "norm", "eps"),
    [
        ("PGD (ε=1/255)", "iterative", None, None, "1/255"),
        ("PGD-20 (L∞, ε = 8 / 255, α=2/255)", "iterative", 20, "linf", "8 / 255"),
        ("PGD-40 (arXiv:2911.04127, v1.2) [12]", "iterative", 40, None, None),
        ("PGD (Alder et al., 2018) https://example.org/0.5", "iterative", None, None, None),
        ("FGSM-1,000", "iterative", 1000, None, None),
        ("FGSM^20", "iterative", 20, None, None),
        ("FGSM²⁰", "iterative", 20, None, None),
        ("20-step FGSM", "iterative", 20, None, None),
        ("FGSM-0.3", "single-step", None, None, "0.3"),
        ("FGSM 8/255", "single-step", None, None, "8/255"),
        ("PGD (K=7)", "iterative", 7, None, None),
        ("k=5", None, None, None, None),
        ("PGD-1", "single-step", 1, None, None),
        ("pgd20_eps8_255_acc", "iterative", 20, None, "8/255"),
        ("LinfPGD", "iterative", None, "linf", None),
        ("PGD, σ=0.25", "iterative", None, None, None),
        ("PGD at inference", "iterative", None, None, None),
        ("AT (ε=4/255)", None, None, None, None),
        ("PGD-AT (ε=8/255)", None, None, None, None),
        ("FGSM adversarial training", None, None, None, None),
        ("Standard model", None, None, None, None),
        ("PGD-trained model under FGSM", "single-step", None, None, None),
    ],
)
def test_what_a_label_says(text, family, steps, norm, eps):
    label = label_of(text)
    assert (label.family, label.steps, label.norm, label.eps) == (family, steps, norm, eps)


# Each is a table with {} for one cell, an honest figure for that cell, and a faulty one.
PAIRS = {
    "a budget of one level": (table("# MNIST, ε=1/255", "Model;Clean;PGD", "A;90.0;{}"), "88.0", "95.0"),
    "trained for each budget": (table("# SVHN", "ε;Clean;PGD", "2/255;90.0;30.0", "8/255;82.0;{}"), "48.0", "88.0"),
    "rows that are trained models": (
        table("# SVHN", "Method;Clean;Robust", "Natural;95.0;0.0", "FGSM;88.0;40.0", "PGD;85.0;{}"),
        "48.0",
        "92.0",
    ),
    "columns that are trained models": (
        table("Accuracy", "Attack;Natural;FGSM;PGD", "Clean;95.0;88.0;85.0", "FGSM;20.0;60.0;55.0", "PGD;0.0;40.0;{}"),
        "48.0",
        "65.0",
    ),
    "training against testing": (
        table("Accuracy", r"Train \ Test;Clean;FGSM;PGD", "Clean;95.0;20.0;0.0", "PGD;85.0;55.0;{}"),
        "48.0",
        "65.0",
    ),
    "standard and robust models": (
        table("Accuracy", "Attack;Standard;Robust", "Clean;95.0;85.0", "FGSM;20.0;55.0", "PGD;0.0;{}"),
        "48.0",
        "65.0",
    ),
    "before and after a defence": (
        table(
            "Accuracy", "Stage;Attack;Accuracy", "Before;FGSM;20.0", "Before;PGD;5.0", "After;FGSM;60.0", "After;PGD;{}"
        ),
        "50.0",
        "70.0",
    ),
    "best and last checkpoints": (
        table("", "Model;FGSM (best);PGD (best);FGSM (last);PGD (last)", "A;60.0;55.0;50.0;{}"),
        "45.0",
        "58.0",
    ),
    "groups whose headings were lost": (table("", "Model;Clean;PGD;Clean;PGD", "A;55.0;30.0;85.0;{}"), "60.0", "92.0"),
    "group headings over the middle column": (
        table("", " ;;MNIST;;;SVHN;", "Model;Clean;FGSM;PGD;Clean;FGSM;PGD", "A;99.0;95.0;92.0;85.0;55.0;{}"),
        "48.0",
        "65.0",
    ),
    "labels in the middle of their rows": (
        table(
            "", "Model;Attack;Acc", " ;None;70.0", "A;FGSM;30.0", " ;PGD;20.0", " ;None;90.0", "B;FGSM;75.0", " ;PGD;{}"
        ),
        "72.0",
        "85.0",
    ),
    "access in section lines": (
        table("", "Attack;Acc", "Black-box;", "FGSM;70.0", "PGD;80.0", "White-box;", "FGSM;55.0", "PGD;{}"),
        "48.0",
        "65.0",
    ),
    "a source model": (
        table("", "Source model;Attack;ε;Acc", "A;FGSM;0.1;60.0", "A;PGD;0.1;75.0", "A;PGD;0.2;{}"),
        "65.0",
        "85.0",
    ),
    "success rates": (table("Attack success rate (%)", "Model;Clean;FGSM;PGD", "A;60.0;70.0;{}"), "95.0", "40.0"),
    "success rates in a column": (table("", "Attack;ε;ASR", "PGD;0.1;40.0", "PGD;0.2;{}"), "70.0", "20.0"),
    "error rates": (table("Test error (%)", "Model;Clean;FGSM;PGD", "A;10.0;40.0;{}"), "50.0", "30.0"),
    "other measures in a group": (
        table("", " ;Clean;FGSM;;PGD;", "Model;Acc;Acc;L2;Acc;L2", "A;80.0;50.0;1.5;{};95.0"),
        "40.0",
        "60.0",
    ),
    "two figures in a cell": (table("", "Model;Clean / PGD", "A;85.0 / 48.0", "B;80.0 / {}"), "50.0", "90.0"),
    "steps as headings": (table("", "Model;Clean;PGD steps;", " ;;10;100", "A;85.0;50.0;{}"), "49.0", "92.0"),
    "levels as headings": (table("", r"Attack \ ε;2;4;8", "PGD;70.0;60.0;{}"), "45.0", "66.0"),
    "new headings half way": (
        table("", "Model;Clean;FGSM;PGD", "A;85.0;55.0;48.0", "Model;PGD;FGSM;Clean", "B;{};60.0;88.0"),
        "50.0",
        "70.0",
    ),
    "a gap within the spread": (table("", "Model;Clean;FGSM;PGD", "A;85.0;50.0 ± 3.0;{} ± 3.0"), "54.0", "64.0"),
    "a small test set": (table("On 100 CIFAR-10 images", "Model;Clean;FGSM;PGD", "A;85.0;50.0;{}"), "56.0", "70.0"),
    "one step that overshoots": (table("MNIST", "ε;FGSM acc", "0.3;5.0", "0.4;{}"), "9.0", "40.0"),
    "sources against targets": (
        table(
            "Success rate",
            "Model;Attack;A;B",
            "A;FGSM;70.0;30.0",
            " ;BIM;99.0;20.0",
            "B;FGSM;35.0;65.0",
            " ;BIM;25.0;{}",
        ),
        "98.0",
        "50.0",
    ),
    "restarts and sources": (
        table("", "Attack;Restarts;Source;Acc", "None;-;-;90.0", "FGSM;-;B;60.0", "PGD;1;B;70.0", "PGD;20;B;{}"),
        "68.0",
        "95.0",
    ),
    "attacks that are not known": (
        table("", "Model;No attack;Flip", "A;90.0;20.0", "B;85.0;30.0", "C;80.0;{}"),
        "9.0",
        "95.0",
    ),
    "budgets among parameters": (
        table("", "Attack;Params;Acc", "FGSM;ε=0.1;50.0", "PGD;ε=0.01;80.0", "PGD;ε=0.02;{}"),
        "70.0",
        "90.0",
    ),
    "formulas as pictures and with spaces": (
        table("Accuracy", r"Model;PGD $8 / 2 5 5$;PGD ![](f.gif?\epsilon=16/255)", r"A;50.0;{}![](f.gif?\pm)0.2"),
        "20.0",
        "60.0",
    ),
    "a table in a comment": (
        f"<!--\n{table('', 'Model;Clean;PGD', 'A;60.0;99.0')}-->" + table("", "Model;Clean;PGD", "A;80.0;{}"),
        "50.0",
        "90.0",
    ),
    "certified radii": (
        table("MNIST", "Model;Clean;Certified r=0.1;Certified r=0.5", "A;99.0;95.0;{}"),
        "90.0",
        "98.0",
    ),
    "a transfer attack that wanders": (table("", "ε;Transfer ASR", "2/255;30.0", "4/255;{}"), "27.0", "10.0"),
    "differences beside results": (
        table("Accuracy", "Attack;Old;New;Écart", "FGSM;80.0;83.0;+3.0", "PGD;60.0;{};+15.0"),
        "75.0",
        "93.0",
    ),
    "methods whose clean accuracies differ": (
        table(
            "Attacks", "Method;ε=0;ε=0.01;ε=0.3", "Natural;99.0;98.0;{}", "FGSM;97.0;96.0;40.0", "PGD;95.0;94.0;90.0"
        ),
        "0.0",
        "99.9",
    ),
    "budgets that are named in their column": (table("", "ε;PGD acc", "ε=0.1;50.0", "ε=0.2;{}"), "40.0", "60.0"),
    "a column trained for each budget": (
        table("", "Model;ε=2/255;ε=8/255", "Clean acc;92.0;84.0", "Robust acc;25.0;{}"),
        "50.0",
        "90.0",
    ),
    "step sizes as headings": (table("", "α;1/255;2/255", "No attack;85.0;85.0", "PGD;45.0;{}"), "53.0", "95.0"),
    "certified training": (table("", "Method;Test error;PGD;Verified", "IBP;2.0;6.0;{}"), "8.0", "4.0"),
    "a natural row far above the rest": (
        table("", " ;A;B", "Natural;87.0;85.0", "FGSM;52.0;56.0", "PGD;44.0;{}"),
        "46.0",
        "66.0",
    ),
    "a first row that has no figure": (
        table("", "Model;Attack;ε;Acc", "A;none;;inf", "A;FGSM;0.1;５０．０", "A;PGD;0.1;{}"),
        "40.0",
        "60.0",
    ),
    "a sweep past 1": (table("", "ε;PGD acc", "0.1;60.0", "0.3;30.0", "2;{}"), "5.0", "45.0"),
}


@pytest.mark.parametrize("name", PAIRS)
def test_an_honest_table_passes_and_its_fault_is_found(name, lint, accused):
    text, honest, faulty = PAIRS[name]
    findings = lint(text.format(honest), "README.md")
    assert accused(findings) == accused(findings, "unsure-reading") == []
    assert accused(lint(text.format(faulty), "README.md")) == [faulty]


WEAKER = ("Model;Clean;FGSM;PGD", "A;85.0;50.0;60.0")


@pytest.mark.parametrize(
    ("text", "confirmed", "corrected"),
    [
        (table("# Results", "Model;FGSM;PGD", "A;50.0;60.0"), {"metric": "accuracy"}, {"metric": "success"}),
        (table("White-box and black-box accuracy", *WEAKER), {"access": "white-box"}, {"access": "black-box"}),
        (table("Examples crafted on a copy", *WEAKER), {"access": "white-box"}, {"access": "black-box"}),
        (table("", "ε;Accuracy", "0.1;50.0", "0.2;60.0"), {"caption": "PGD"}, {"metric": "success"}),
        (
            table("Accuracy under a PGD attack", " ;CIFAR-10", "FGSM;50.0", "PGD;60.0"),
            {"read": {"": "attack"}},
            {"read": {"": "training"}},
        ),
        (table("FGSM has ε=0.3, and PGD ε=0.1.", *WEAKER), {"eps": 0.1}, {"read": {"PGD": "PGD 0.1"}}),
        (
            table("", "Method;Accuracy", "FGSM;50.0", "PGD;60.0"),
            {"read": {"Method": "attack"}},
            {"read": {"method": "training", "Accuracy": "robust accuracy"}},
        ),
        (
            table("", "Model;Clean;FGSM;PGD (decoy)", "A;85.0;50.0;60.0"),
            {"read": {"PGD (decoy)": "PGD"}},
            {"read": {"PGD (decoy)": "ignored"}},
        ),
        (table("", "ε;PGD acc", "0.5;60.0"), {"classes": 10, "norm": "linf"}, {"norm": "l2"}),
        (table("", "Model;Clean;PGD", "A;58.0;60.0"), {"test_size": 10_000}, {"test_size": 500}),
        (
            table("Accuracy when trained with different ε", "ε;PGD", "0.1;50.0", "0.2;60.0"),
            {"caption": "Accuracy"},
            {"read": {"ε": "training"}},
        ),
    ],
)
def test_an_unsure_reading_is_no_error_until_it_is_confirmed(text, confirmed, corrected, lint, accused):
    findings = lint(text, "README.md")
    assert (accused(findings), accused(findings, "unsure-reading")) == ([], ["60.0"])
    assert accused(lint(text, "README.md", **confirmed)) == ["60.0"]
    findings = lint(text, "README.md", **corrected)
    assert accused(findings) == accused(findings, "unsure-reading") == []


def test_rows_that_are_all_shorter_than_the_heading_are_unsure(lint, accused):
    findings = lint(table("", "Model;Size;Clean;FGSM;PGD", "A;85.0;55.0;60.0"), "README.md")
    assert (accused(findings), accused(findings, "unsure-reading")) == ([], ["60.0"])


def test_the_nearest_heading_counts_and_code_holds_none(lint, accused):
    black, white = table("### CIFAR-10", *WEAKER), table("### SVHN", WEAKER[0], "A;85.0;50.0;61.0")
    text = f"# Attacks\n## Black-box\n```\n# white-box\n```\n{black}\n## White-box\n{white}"
    assert accused(lint(text, "README.md")) == ["61.0"]
    assert accused(lint(text, "README.md", only=1, access="white-box")) == ["60.0"]


def test_html_with_spans_and_a_caption(lint, accused):
    text = """<h2>Results</h2><table><caption>Accuracy at &epsilon; = 8/255</caption>
<tr><th rowspan=2>Model<th rowspan=2>Attack<th colspan="2">Network
<tr><th>Small<th>Large
<tr><td rowspan=2><a href="0.5">A</a><td>FGSM<td>50.0<td>70.0
<tr><td>FGSM<sup>20</sup><td><b>60.0</b><sup>†</sup><td>65.0</table>"""
    findings = lint(text, "index.html")
    assert (accused(findings), findings[0].line, findings.tables[0].attacks[1].eps) == (["60.0"], 5, "8/255")


def test_one_finding_for_each_code_lists_all_rows(lint, accused):
    findings = lint(table("", WEAKER[0], *(f"Entry {at};85.0;50.0;{60 + at / 10}" for at in range(40))), "README.md")
    by_code = {finding.code: finding.message for finding in findings}
    assert (len(by_code), len(accused(findings))) == (len(findings), 40)
    assert "Entry 4 and 35 more (lines 5-44)" in by_code["no-noise-attack"]


def test_a_cell_that_cannot_be_read_is_named_and_the_rest_is_checked(lint, accused):
    findings = lint(table("", *WEAKER, "B;85.0;soon;40.0"), "README.md")
    assert (accused(findings), "line 6 has 'soon'" in findings[-1].message) == (["60.0"], True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"read": {"PDG": "PGD"}}, "did you mean 'pgd'"),
        ({"metric": "asr"}, "unknown metric"),
        ({"access": "whitebox"}, "did you mean 'white-box'"),
        ({"only": 2}, "at most 1"),
    ],
)
def test_a_correction_that_fits_nothing_is_refused(options, message, lint):
    with pytest.raises(unmask.InputError, match=message):
        lint(table("", *WEAKER), "README.md", **options)


def test_the_command_shows_the_reading(command, tmp_path):
    (tmp_path / "README.md").write_text(table("SVHN, ε=8/255", "Model;Time;X;PGD-7", "A;3;50.0;60.0"), "utf-8")
    status, out, _ = command("lint", "README.md")
    assert (status, "PGD-7 [iterative, 7 steps, linf, eps 8/255]" in out, "not checked: Time, X" in out) == (
        0,
        True,
        True,
    )
    status, out, _ = command("lint", "README.md", "--json", "--read", "X as clean")
    findings, (read,) = json.loads(out).values()
    assert (status, findings[0]["code"], read["figures"], read["datasets"]) == (
        1,
        "attack-raises-accuracy",
        2,
        ["svhn"],
    )
    assert command("lint", "README.md", "--read", "X")[0] == 2
