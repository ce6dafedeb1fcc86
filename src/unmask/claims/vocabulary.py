"""Recognise the attacks, budgets, norms, data sets and column headings in a table of results."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, Literal

Family = Literal[
    "clean",
    "certified",
    "adaptive",
    "single-step",
    "iterative",
    "ensemble",
    "minimum-norm",
    "scores",
    "labels",
    "transfer",
    "noise",
    "other",
]

WHITE_BOX: tuple[Family, ...] = ("adaptive", "single-step", "iterative", "ensemble", "minimum-norm")
BLACK_BOX: tuple[Family, ...] = ("scores", "labels", "transfer", "noise")

# The first that matches wins. They see lower case, with a space for each run of anything but letters.
_FAMILIES: dict[Family, str] = {
    "certified": r"certif\w*|verified|provable|ibp|crown",
    "clean": r"(no|w o|without) (attacks?|perturbations?)|clean|natural|nat|benign|none|unattacked|unperturbed"
    r"|^(standard|std|original)( acc\w*)?$",
    "scores": r"square|spsa|nes|zoo|simba|n ?attack|bandits?|signhunter|one pixel",
    "labels": r"hop ?skip ?jump|hsja?|rays|boundary|sign ?opt|label only|decision based",
    "transfer": r"transfer\w*|black ?box|surrogate",
    "adaptive": r"bpda|eot|(?<!non )adaptive(?! auto)",
    "ensemble": r"auto ?attack|aa",
    "iterative": r"[adot]?pgd\w*|auto pgd|bim|mim|[mdnt]?i ?fgsm|iterative|multi ?targeted",
    "single-step": r"[rf]?fgsm|fgm|fast gradient|(single|one) step",
    "minimum-norm": r"c ?w|cw\w*|carlini|deep ?fool|fab|ddn|fmn|ead|jsma|sigma zero|brendel",
    "noise": r"noise|random|gaussian|uniform",
}
_COLUMNS = {
    "defence": r"(defen[cs]e|method|model|approach|system|training|paper|name)s?( (name|method))?",
    "variant": r"arch\w*|network|backbone|variant|setting|version|release",
    "dataset": r"data ?sets?|data|benchmark|task",
    "attack": r"attacks?( (name|method|type))?|adversary",
    "steps": r"((num|n|no|number)( of)? )?(steps|iter\w*)",
    "norm": r"norm|threat( model)?|distance",
    "eps": r"(eps\w*|budget|radius|perturbation( (size|budget))?)( l ?\w*)?",
    "accuracy": r"((robust|adversarial|adv|test|top) )?(acc|accuracy)( under attack| percent)?",
    "classes": r"((num|n|no|number)( of)? )?classes",
    "test_size": r"n|n test|test (set )?size|((num|n|number)( of)? )?(test )?(rows|samples|examples|images)",
}
_NUMBER = r"\d+(?:[.,]\d+)?|\.\d+"
_BUDGET = re.compile(
    rf"(?:{_NUMBER})\s*+/\s*\d+|(?:(?<=eps)|(?<=epsilon)|(?<=@))\s*+[=:]?\s*+(?:{_NUMBER})|(?<![\d.])\d*\.\d+"
)
_NORM = re.compile(r"(?<![a-km-z])l?[ _-]?inf\w*|(?<![a-z])l[ _-]?([012])(?![\d.])")


@dataclass(frozen=True)
class Settings:
    """What a heading such as "PGD-20 (L∞, ε=8/255)" says."""

    name: str  # without steps, norm or budget
    family: Family | None
    steps: int | None
    norm: str | None
    eps: str | None
    dataset: str | None


@cache
def known() -> dict[str, Any]:
    return tomllib.loads(files("unmask.claims").joinpath("known.toml").read_text(encoding="utf-8"))


def lowered(text: str) -> str:
    for sign, word in {"ε": "eps", "ϵ": "eps", "∞": "inf", "ℓ": "l", "₂": "2", "₁": "1", "₀": "0", "−": "-"}.items():
        text = text.lower().replace(sign, word)
    return text


def words(text: str) -> str:
    return " ".join(re.findall(r"[a-z]+", lowered(text)))


@lru_cache(1024)  # the rules ask about each pair of claims
def mentions(pattern: str, text: str) -> bool:
    return re.search(rf"(?<![a-z])(?:{pattern})(?![a-z])", words(text)) is not None


def column_role(heading: str) -> str | None:
    if _BUDGET.search(lowered(heading)):  # "eps=0.1" heads accuracies, not budgets
        return None
    return next((role for role, pattern in _COLUMNS.items() if re.fullmatch(pattern, words(heading))), None)


@lru_cache(1024)
def dataset_in(text: str) -> str | None:
    return _dataset(lowered(text))[0]


def norm_in(text: str) -> str | None:
    found = _NORM.search(lowered(text))
    return found and f"l{found[1] or 'inf'}"


@lru_cache(1024)  # a heading is read again for each cell below it
def settings_in(text: str) -> Settings:
    dataset, rest = _dataset(lowered(text))
    rest = re.sub(r"\[[\d, ]*\]|top-?\d|(?<!\d)(19|20)\d\d(?!\d)(?=\s*\))", " ", _NORM.sub(" ", rest))  # citations
    budget = _BUDGET.search(rest)
    rest = re.sub(r"epsilon|eps(?![a-z])(?<![a-z]eps)", " ", _BUDGET.sub(" ", rest, count=1))
    steps = re.search(r"(?<!\d)(\d++)[ -]*+(?:steps?|iter)|(?:pgd|bim|mim|fgsm|cw)\W{0,2}(\d+)", rest)
    count = int(steps[1] or steps[2]) if steps else None
    family = next((family for family, pattern in _FAMILIES.items() if mentions(pattern, rest)), None)
    name = re.sub(r"\b(steps?|iter\w*ions?|acc|accuracy)\b", "", words(rest))
    return Settings(" ".join(name.split()), family, count, norm_in(text), budget and budget[0].strip(" =:"), dataset)


def _dataset(text: str) -> tuple[str | None, str]:
    for name, facts in known()["datasets"].items():
        if found := re.search(rf"(?<![a-z])(?:{facts['pattern']})(?![a-z\d])", text):
            return name, text[: found.start()] + text[found.end() :]
    return None, text
