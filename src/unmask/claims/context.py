"""What the caption, the headings above a table and the prose before it say of all its figures."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from unmask.claims.budgets import budget_value, budgets_in, norms_in, without_citations
from unmask.claims.labels import without_training
from unmask.claims.vocabulary import (
    ACCESS,
    FAMILIES,
    METRICS,
    OTHER_MEASURES,
    Access,
    Family,
    datasets_in,
    mentions,
)

T = TypeVar("T")

_TEST_SIZE = re.compile(
    r"(?<![\d.,/-])(\d{1,3}(?:,\d{3})+|\d{2,6}|\d{1,2}k)[ -]++(?:(?!train)[a-z-]{3,14} ++){0,3}?"
    r"(?:images?|samples?|examples?|points|inputs)(?![a-z]| per| for train)"
)
_BESIDE_RATES = r"(?i)(clean|natural|standard|benign|original|test|baseline)\W{1,3}acc\w*"


@dataclass(frozen=True)
class Context:
    """Each setting comes from the nearest text that speaks of it, and is None if that text names several."""

    caption: str
    sections: tuple[str, ...]
    prose: str

    @property
    def texts(self) -> list[str]:
        """The nearest first."""
        return [*filter(None, [self.caption, *self.sections[:1], self.prose, *self.sections[1:]])]

    def mentions(self, pattern: str) -> bool:
        return any(mentions(pattern, text) for text in self.texts)

    def nearest(self, find: Callable[[str], Iterable[T]]) -> tuple[list[T], str]:
        """What `find` gives for the nearest text for which it gives anything, and that text."""
        return next(((found, text) for text in self.texts if (found := [*dict.fromkeys(find(text))])), ([], ""))

    def single(self, find: Callable[[str], Iterable[T]]) -> T | None:
        found, _ = self.nearest(find)
        return found[0] if len(found) == 1 else None

    def without_prose(self) -> "Context":
        return Context(self.caption, self.sections, "")


def datasets(text: str) -> list[str]:
    return datasets_in(without_citations(text))[0]


def norms(text: str) -> list[str]:
    return norms_in(without_citations(text))[0]


def budgets(text: str) -> Iterable[str]:
    """One spelling of each budget, to two digits: 8/255 and 0.031 are one."""
    found = budgets_in(norms_in(without_citations(text))[1])[0]
    return {f"{value:.2g}": own for own in found[::-1] if (value := budget_value(own))}.values()


def test_sizes(text: str) -> list[int]:
    found = _TEST_SIZE.findall(datasets_in(without_citations(text))[1])
    return [size for own in found if (size := int(own.replace(",", "").replace("k", "000"))) >= 20]


def accesses(text: str) -> list[Access]:
    both = re.sub(r"(?i)(white|black)-? (and|or|vs\.?|/) ", r"\1-box ", text)
    return _named(ACCESS, both)


def families(text: str) -> list[Family]:
    text = without_training(text.lower())
    return [family for family in _named(FAMILIES, text) if family not in ("clean", "noise")]


def measures(text: str) -> list[str]:
    """The measures in the first sentence that has any. A clean accuracy beside a rate does not count."""
    for sentence in re.split(r"(?<=[.;])\s", re.sub(r"(?i)detect\w+\W+acc\w*", "detection", text)):
        found: list[str] = [*_named(METRICS, sentence)]
        if len(found) > 1:
            found = [*_named(METRICS, re.sub(_BESIDE_RATES, "", sentence))]
        if mentions(r"(drops?|loss|decrease|reduction|degradation) (in|of) acc\w*|acc\w* (drop|loss|gap)", sentence):
            found.append("other")
        if found := found or ["other"] * mentions(OTHER_MEASURES, re.sub(r"(?i)\w+\W+loss|distance", "", sentence)):
            return found
    return []


def _named(patterns: Mapping[T, str], text: str) -> list[T]:
    return [name for name, pattern in patterns.items() if mentions(pattern, text)]
