"""The headings of columns that describe a row, and hold no results."""

import re
from functools import lru_cache
from typing import Literal

from unmask.claims.labels import label_of
from unmask.claims.vocabulary import words

Role = Literal[
    "model",  # it names the defence, the network or how that was trained
    "method",  # a model or an attack, as its cells will show
    "attack",
    "dataset",
    "steps",
    "norm",
    "eps",
    "classes",
    "test_size",
    "restarts",
    "source",  # the model on which a transfer attack was made
    "setting",  # anything else that may tell rows apart
    "figures",
    "ignored",
]

_COUNT_OF = r"((num|n|no|number)( of)? )?"
_HEADINGS: dict[Role, str] = {  # the first that matches the whole heading wins
    "source": r"(source|surrogate|substitute)s? (model|net\w*)s?|source|surrogate|substitute|source target",
    "model": r"((target|victim|base) )?(defen[cs]e|model|system|training|paper|arch\w*|net|network|backbone|classifier"
    r"|variant|version|release|checkpoint)s?( (name|method|type|id))?"
    r"|(train\w*|at) (eps|budget|attack|steps)|eps train\w*",
    "method": r"(method|approach|name|technique|algorithm)s?( name)?",
    "dataset": r"data ?sets?( name)?|benchmark|task",
    "attack": r"((test|eval\w*|adversarial|adv) )?attacks?( (name|method|type|algorithm))?s?|adversary|attacker",
    "steps": rf"{_COUNT_OF}((attack|pgd) )?(steps|iters?|iterations?)|k",
    "restarts": rf"{_COUNT_OF}(random )?restarts",
    "norm": r"norm|threat( model)?|distance|l ?p( norm)?",
    "eps": r"((test|eval\w*|attack|pgd|fgsm|l ?\w*) )?(eps|budget|radius|perturbation|strength)"
    r"( (size|budget|strength|value|eps|test|eval|label|x|l ?\w*|inf))*",
    "classes": rf"{_COUNT_OF}classes",
    "test_size": rf"n|n (test|eval)|test (set )?size|total|{_COUNT_OF}(test |eval )?(rows|samples|examples|images)",
    "ignored": r"ignored?|\w+ by|(\w+ )?date|authors?|team|notes?|comments?|remarks?|links?|url|ref|references?|venue"
    r"|year|code|download|description|rank|no|id|index|timestamp|alpha|α|step ?size",
}


@lru_cache(1024)
def role_named(heading: str) -> Role | None:
    if not words(heading):
        return "ignored" if heading == "#" else None
    role = next((role for role, pattern in _HEADINGS.items() if re.fullmatch(pattern, words(heading))), None)
    return None if role and (label_of(heading).eps or label_of(heading).steps) else role  # "eps=0.1" heads results
