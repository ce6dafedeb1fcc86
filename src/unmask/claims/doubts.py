"""Reasons to doubt the reading of a whole table, from the text around it and from how its figures run."""

import re
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from unmask.claims import context as said
from unmask.claims.claim import Claim, Doubt, clipped
from unmask.claims.context import Context
from unmask.claims.impossible import RULES
from unmask.claims.vocabulary import ATTACKED, BLACK_BOX, NO_ATTACK, dataset_in, mentions, words

_TRAINED_FOR = r"train\w* (with|at|using|under|for) (different|various|varying|each)|training (eps|budgets?|radi\w+)"
_CRAFTED_ON = r"\b(?:crafted|generated) (?:on|from|for) (?!the (?:test|same)|image)(\w+(?: \d+)?)"
_MARKS_WHITE_BOX = r"(indicat|denot|mark)\w* (the )?white box"
_WEAKER = "iterative-weaker-than-single-step"


class Trend(NamedTuple):
    """How many pairs of figures are in the order that their reading leads one to expect, and how many are not."""

    expected: int
    reversed: int


def trend(models: list[list[Claim]], *codes: str) -> Trend:
    gaps = [
        low.accuracy - high.accuracy
        for claims in models
        for high in claims
        for low in claims
        if high.qualifiers == low.qualifiers and any(RULES[code].applies(high, low) for code in codes)
    ]
    return Trend(sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps))


def among_attacks(models: list[list[Claim]]) -> Trend:
    return trend(models, _WEAKER, "accuracy-rises-with-budget")


def about_measure(models: list[list[Claim]], context: Context) -> Iterator[Doubt]:
    """Success rates look like accuracies in which every order is reversed."""
    claims = [claim for own in models for claim in own]
    attacked = [claim for claim in claims if claim.family != "clean"]
    if not attacked:
        return
    metric, (named, text) = attacked[0].metric, context.nearest(said.measures)
    attacks, cleans = among_attacks(models), trend(models, "attack-raises-accuracy")
    clean = [claim.accuracy for claim in claims if claim.family == "clean" and claim.metric == metric]
    if not any("metric" in claim.assumed for claim in attacked):
        sure = metric == "accuracy" or attacks.reversed <= max(attacks.expected, 1)
    elif named == [metric]:
        one_may_stray = metric == "accuracy" or text in (context.caption, *context.sections[:1])
        sure = attacks.reversed <= max(attacks.expected, one_may_stray) or (bool(clean) and metric == "accuracy")
    elif named:
        sure = attacks.expected > attacks.reversed or (not attacks.reversed and "other" not in named)
    else:  # a bare file of two figures is read as the manual lays it out
        sure = bool(clean) or attacks.expected > attacks.reversed or (not context.texts and attacks.reversed < 2)
    if not sure or (clean and cleans.reversed > cleans.expected and median(clean) < 0.5):
        taken = "accuracies" if metric == "accuracy" else f"{metric} rates"
        yield Doubt(f"The figures were taken for {taken}. Say what they are with --metric accuracy, success or error.")


def about_clean(models: list[list[Claim]]) -> Iterator[Doubt]:
    """A column headed "Baseline" may be an undefended model, beside those that were trained against an attack."""
    order = trend(models, "attack-raises-accuracy")
    vague = [
        own
        for claims in models
        for own in claims
        if own.family == "clean" and own.name and not mentions(NO_ATTACK, own.attack)
    ]
    if vague and order.reversed > max(order.expected, 1):
        label = clipped(vague[0].attack)
        yield Doubt(f'"{label}" was taken to mean no attack. Confirm it with --read "{label} as clean".')


def about_access(models: list[list[Claim]], context: Context, *, labelled: bool) -> Iterator[Doubt]:
    """Transferred, many steps are often weaker than one. `labelled` says that the table's own cells give the access."""
    accesses, text = context.nearest(said.accesses)
    explained = labelled or any(claim.family in BLACK_BOX for claims in models for claim in claims)
    mixed = "black-box" in accesses and (len(accesses) > 1 or text == context.prose)
    # One column for each target of one set of examples shows as the same fault in most columns.
    columns = [claims for claims in models if len({claim.column for claim in claims}) == 1]
    reversed_in = {claims[0].column for claims in columns if trend([claims], _WEAKER).reversed}
    like_targets = len(reversed_in) > 1 and 2 * len(reversed_in) >= len({claims[0].column for claims in columns})
    if not explained and (mixed or like_targets or _hints_at_transfer(context.caption)):
        advice = "The attacks were taken to be white-box, but may have been transferred. Say which with --access."
        yield Doubt(advice, "across attacks")


def about_attack(models: list[list[Claim]], context: Context) -> Iterator[Doubt]:
    """The ε of privacy, for one, is no attack's, and accuracy rises with it."""
    attacked = [claim for claims in models for claim in claims if claim.family != "clean"]
    named = any(own.family != "other" or "/" in own.eps_text or mentions(ATTACKED, own.attack) for own in attacked)
    order = among_attacks(models)
    if not (named or context.mentions(ATTACKED)) and order.reversed > order.expected:
        yield Doubt('Nothing says that the budgets are those of an attack. If they are, use --caption "PGD".')


def about_budgets(claims: list[Claim], context: Context) -> Iterator[Doubt]:
    budgets, text = context.nearest(said.budgets)
    unstated = {claim.family for claim in claims if claim.eps is None} & {"single-step", "certified"}
    if len(budgets) > max(len(said.datasets(text)), 1) and unstated.intersection(said.families(text)):
        advice = "The text gives several budgets, and all attacks were taken to share one. Give it with --eps."
        yield Doubt(advice, "across attacks")
    if len({claim.eps for claim in claims} - {None}) > 1 and mentions(_TRAINED_FOR, context.caption):
        advice = 'The budgets were taken for the attack\'s, but may be those of training. If not, use --caption "".'
        yield Doubt(advice, "across rows")
    if any((claim.eps or 0) >= 0.5 for claim in claims) and context.mentions(r"(normali|standardi)[sz]\w+|z scor\w+"):
        advice = 'The inputs were taken to lie in [0, 1], but may be standardised. If not, use --caption "".'
        yield Doubt(advice, "scale")


def _hints_at_transfer(caption: str) -> bool:
    """Examples that are crafted on something other than a data set are crafted on another model."""
    sources = re.findall(_CRAFTED_ON, words(caption))
    return not all(map(dataset_in, sources)) or mentions(_MARKS_WHITE_BOX, caption)
