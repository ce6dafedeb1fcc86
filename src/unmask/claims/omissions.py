"""Check a results table for attacks that it leaves out, and compare its figures with published ones."""

from collections.abc import Iterator

from unmask.claims.claim import Claim, Remark, least_accurate
from unmask.claims.vocabulary import Family, dataset_in, known, mentions

FAR_ABOVE = 0.05  # above the best published accuracy
FAR_BELOW = 0.1  # a baseline's; it may have a smaller network, or have met a stronger attack

_EXPECTED: dict[str, tuple[tuple[Family, ...], str]] = {
    "no-gradient-free-attack": (("scores", "labels", "ensemble"), "no attack that works without gradients"),
    "no-label-only-attack": (("labels",), "no attack that uses labels only"),
    "no-noise-attack": (("noise",), "no random noise of the same size"),
    "no-adaptive-attack": (("adaptive",), "no attack made for this defence, and AutoAttack is not one"),
}
_UNDEFENDED = (
    r"^(no defen[cs]e|none|undefended|standard|natural|vanilla|baseline|plain|normal|base)( training| model)?$"
)
_ABLATION = r"ablat\w*|w o|without|only|alone|minus|removed|no(?! defen[cs]e)"


def undefended(defence: str) -> bool:
    return mentions(_UNDEFENDED, defence) or not any(map(str.isalnum, defence))


def _attacks(claims: list[Claim]) -> list[Claim]:
    return [claim for claim in claims if claim.family not in ("clean", "certified")]


def missing_attacks(claims: list[Claim]) -> Iterator[Remark]:
    """What one defence was not tested against, in any table."""
    if not (attacks := _attacks(claims)) or undefended(claims[0].defence):
        return
    families = {claim.family for claim in attacks}
    if families <= {"single-step", "iterative"}:
        yield Remark(
            "similar-attacks-only", attacks[0], "The attacks all follow the same gradient, so they fail together."
        )
    for code, (wanted, lack) in _EXPECTED.items():
        if not families.intersection(wanted):
            yield Remark(code, attacks[0], f"There is {lack}.")


def against_published(claims: list[Claim]) -> Iterator[Remark]:
    """Compare one defence with published results. Only its lowest accuracy counts: a table may list weak attacks."""
    defence, facts = claims[0].defence, known()
    for entry in facts["broken"]:
        if mentions(entry["pattern"], defence):
            message = f"{entry['name']} has been broken ({entry['source']}), so beating it shows little."
            yield Remark("broken-baseline", claims[0], message)
    for entry in (*facts["best"], *facts["baselines"]):
        matching = [
            claim
            for claim in _attacks(claims)
            if claim.metric == "accuracy" and claim.family not in ("transfer", "noise")
            if dataset_in(claim.dataset) == entry["dataset"] and claim.norm == entry["norm"] and claim.eps is not None
        ]
        eps, accuracy = entry["eps"], entry["accuracy"] / 100
        published = f"{entry['accuracy']:.2f}% ({entry['source']})"
        if "pattern" not in entry:
            for budget in dict.fromkeys(claim.eps for claim in matching if (claim.eps or 0) >= 0.95 * eps):
                lowest = least_accurate([claim for claim in matching if claim.eps == budget])
                if lowest.accuracy > accuracy + min(FAR_ABOVE, (1 - accuracy) / 2):
                    message = f"{lowest.quoted} is far above the best published figure at eps {eps:.3g}, {published}."
                    yield Remark("far-above-best-known", lowest, message)
        elif mentions(entry["pattern"], defence):
            at_most = [claim for claim in matching if (claim.eps or 0) <= 1.05 * eps]
            if at_most and (lowest := least_accurate(at_most)).accuracy < accuracy - FAR_BELOW:
                message = f"{lowest.quoted} is far below this baseline's known {published}."
                yield Remark("baseline-below-known", lowest, message)


def has_ablation(claims: list[Claim]) -> bool:
    return any(
        mentions(_ABLATION, claim.defence) or claim.defence[0] in "+-−"
        for claim in claims
        if not undefended(claim.defence)
    )
