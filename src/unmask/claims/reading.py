"""Turn each accuracy in a results table into a `Claim`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from unmask.claims.layout import BLANK, VALUE, records_of
from unmask.claims.vocabulary import Family, Settings, dataset_in, lowered, norm_in, settings_in
from unmask.data.cells import Grid
from unmask.data.limits import check_digits
from unmask.errors import InputError
from unmask.text import quoted


@dataclass(frozen=True)
class Claim:
    defence: str
    dataset: str
    attack: str  # as printed
    name: str
    family: Family
    steps: int | None
    norm: str | None
    eps: float | None
    eps_text: str
    accuracy: float
    text: str  # the cell as printed
    line: int
    classes: int | None
    test_size: int | None

    @property
    def quoted(self) -> str:
        steps = [f"{self.steps} steps"] if self.steps and self.steps > 1 and str(self.steps) not in self.attack else []
        budget = [f"eps {self.eps_text}"] if self.eps_text and self.eps_text not in self.attack else []
        return f'"{self.text}" ({", ".join([self.attack, *steps, *budget])}; line {self.line})'


Remark = tuple[str, Claim, str]  # a finding's code, the claim that it is about, and its message


def least_accurate(claims: Iterable[Claim]) -> Claim:
    return min(claims, key=lambda claim: claim.accuracy)


def read_claims(grid: Grid) -> tuple[list[Claim], list[str]]:
    """A table's claims, and the headings of columns that were passed over."""
    records, title, skipped = records_of(grid)
    caption = _caption(title if records else "")
    return _as_fractions([claim for line, cells in records if (claim := _claim(line, cells, caption))]), skipped


def _caption(title: str) -> Settings:
    """The settings that a caption states. Of its many numbers, only one that is called a budget counts."""
    check_digits("the title of a table", title)
    eps = re.search(r"eps\w{0,20}\s*+[=:]?\s*+([\d.]*\d(?:\s*/\s*\d+)?)|(?<!\d)(\d++\s*+/\s*255)", lowered(title))
    return Settings("", None, None, norm_in(title), eps and (eps[1] or eps[2]), dataset_in(title))


def _claim(line: int, cells: dict[str, str], caption: Settings) -> Claim | None:
    text, cell = defaultdict(str, cells), cells["accuracy"]
    if BLANK.fullmatch(cell):
        return None
    if not (value := VALUE.fullmatch(cell)):
        raise InputError(f"line {line} has {quoted(cell)} where an accuracy belongs: write a number, or leave it empty")
    attack = settings_in(text["attack"])
    around = [settings_in(text["heading"]), settings_in(text["section"]), caption]
    budgets = [attack.eps, text["eps"], *(part.eps for part in around)]
    eps_text = next(filter(None, budgets), "")
    eps, steps = _budget(eps_text, line), _count(cells, "steps", line) or attack.steps
    family: Family = attack.family or ("clean" if BLANK.fullmatch(text["attack"]) and "attack" in cells else "other")
    family = "clean" if eps == 0 else "single-step" if family == "iterative" and steps == 1 else family
    norm = norm_in(text["norm"]) or norm_in(f"l{text['norm']}")
    norms = [attack.norm, norm, norm_in(text["eps"]), *(part.norm for part in around)]
    datasets = [text["dataset"], attack.dataset, *(part.dataset for part in around)]
    return Claim(
        defence=" ".join(filter(None, [text["defence"], text["variant"]])) or "the model",
        dataset=next(filter(None, datasets), ""),
        attack=text["attack"] or "unnamed attack",
        name=attack.name,
        family=family,
        steps=steps,
        norm=None if family == "clean" else next(filter(None, norms), None),
        eps=None if family == "clean" else eps,
        eps_text="" if family == "clean" else eps_text,
        accuracy=float(value[1].replace(",", ".")),
        text=cell,
        line=line,
        classes=_count(cells, "classes", line),
        test_size=_count(cells, "test_size", line),
    )


def _budget(text: str, line: int) -> float | None:
    if not text:
        return None
    found = re.search(
        r"(?<![a-z\d])((?:\d*+[.,])?\d++(?:e-?\d+)?)(?:\s*+/\s*([1-9]\d*))?\W*+$", lowered(text).replace("eps", " ")
    )
    if not found or not math.isfinite(value := float(found[1].replace(",", ".")) / float(found[2] or 1)):
        raise InputError(f"line {line} has {quoted(text)} where a budget belongs: write it like 0.3 or 8/255")
    return value


def _count(cells: dict[str, str], role: str, line: int) -> int | None:
    if not (text := cells.get(role)):
        return None
    digits = re.sub(r"[.,]0{1,2}$", "", text.lower()).replace("k", "000")
    digits = re.sub(r"[,. '_](?=\d{3})", "", digits)
    if not (digits.isascii() and digits.isdigit() and len(digits) < 12):
        raise InputError(
            f"line {line} has {quoted(text)} for {role.replace('_', ' ')}: write a whole number, or leave it empty"
        )
    return int(digits) or None


def _as_fractions(claims: list[Claim]) -> list[Claim]:
    """Scale accuracies to [0, 1]. Cells without % already are, if none in the table or of that defence exceeds 1."""
    large = {claim.defence for claim in claims if claim.accuracy > 1 and "%" not in claim.text}
    fractions = {claim.defence for claim in claims if claim.family == "clean" and claim.accuracy <= 1} - large
    for claim in claims:
        if claim.accuracy > 100:
            raise InputError(f"line {claim.line} has the accuracy {claim.text!r}, which is above 100%: correct it")
    return [
        replace(claim, accuracy=claim.accuracy / 100)
        if "%" in claim.text or (large and claim.defence not in fractions)
        else claim
        for claim in claims
    ]
