"""A gate's decision for the terminal, a pull request and a test runner."""

import re
from typing import NamedTuple
from xml.etree import ElementTree

from unmask.text import printable


class Condition(NamedTuple):
    name: str
    passed: bool
    detail: str


def _outcome(conditions: list[Condition]) -> str:
    return "passed" if all(condition.passed for condition in conditions) else "failed"


def text(subject: str, conditions: list[Condition], remarks: list[str]) -> str:
    lines = [f"  {'ok    ' if own.passed else 'FAILED'}  {own.name}: {own.detail}" for own in conditions]
    lines = [f"Gate {_outcome(conditions)}: {subject}", *lines, *(f"  {remark}" for remark in remarks)]
    return "\n".join(map(printable, lines))


def markdown(subject: str, conditions: list[Condition], remarks: list[str]) -> str:
    lines = [f"### Robustness gate {_outcome(conditions)}", "", _plain(subject), "", "| Condition | Result | Detail |"]
    lines += ["|---|---|---|"]
    lines += [
        f"| {own.name} | {'passed' if own.passed else '**failed**'} | {_plain(own.detail)} |" for own in conditions
    ]
    lines += ["", *(f"- {_plain(remark)}" for remark in remarks), *[""] * bool(remarks)]
    return "\n".join([*lines, "Attacks give an upper bound: the true success rate may be higher.", ""])


def junit(subject: str, conditions: list[Condition]) -> str:
    counts = {"tests": str(len(conditions)), "failures": str(sum(not own.passed for own in conditions)), "errors": "0"}
    suite = ElementTree.SubElement(
        root := ElementTree.Element("testsuites", counts), "testsuite", counts, name="unmask gate"
    )
    for condition in conditions:
        case = ElementTree.SubElement(suite, "testcase", classname="unmask.gate", name=condition.name)
        if not condition.passed:
            ElementTree.SubElement(case, "failure", message=_blanked(condition.detail))
        ElementTree.SubElement(case, "system-out").text = _blanked(f"{subject}: {condition.detail}")
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _blanked(words: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in words)


def _plain(words: str) -> str:
    """Names from users' files must not become links, markup or mentions."""
    return re.sub(r"([\\`*_\[\]<>|#@&~$])", r"\\\1", _blanked(words))
