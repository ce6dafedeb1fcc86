"""The trials behind the checklist. Each has a ledger of its own."""

from dataclasses import replace

from torch import Tensor

from unmask.attacks import FGSM, PGD, HopSkipJump, Noise, RayS, Square
from unmask.attacks.base import Search
from unmask.attacks.random_search import RandomSearch
from unmask.attacks.runner import Runner
from unmask.checks.checklist import Checklist
from unmask.checks.comparisons import Result, check_grey_bound, check_order
from unmask.core.ledger import Ledger
from unmask.gradients.views import Negated
from unmask.threats import Linf

STEPS = 8
QUERIES_PER_ROW_CHECKED = 2  # a larger sample also gets longer searches


def sample_rows(runner: Runner, among: Tensor, count: int) -> Tensor:
    return runner.shuffled(among, "sample rows")[:count]


def run_checklist(runner: Runner, checklist: Checklist, count: int) -> Ledger:
    """Runs the checks for a norm on a sample. It includes wrong rows, since only they can show a rise in accuracy."""
    ledger, case = runner.ledger, runner.ledger.case
    eps, space = case.threat.eps, case.space
    trials = runner.beside("check", ledger=ledger.blank())
    rows = sample_rows(trials, (ledger.open | ledger.clean_wrong).nonzero()[:, 0], count)
    pgd, queries = PGD(steps=STEPS, loss="margin", random_start=False), QUERIES_PER_ROW_CHECKED * count

    def last(name: str, attack: Search, budget: float, through: Runner = trials) -> Result:
        return Result(name, (attack.attempt(through, rows, budget, stop_early=False).last_margin <= 0).tolist())

    def best(name: str, attack: Search, copies: int = 1) -> Result:
        trial = attack.attempt(trials, rows.repeat(copies), eps)
        won = trial.size <= eps if attack.minimal else trial.won
        return Result(name, (won.view(copies, -1).any(0) | ledger.clean_wrong[rows]).tolist())

    clean = Result("no attack", ledger.clean_wrong[rows].tolist())
    many, one = last(f"PGD-{STEPS}", pgd, eps), last("FGSM", FGSM(loss="margin"), eps)
    check_order(checklist, "many-steps-beat-one", "iterative-weaker-than-single-step", many, one)
    check_order(checklist, "attack-lowers-accuracy", "attack-raises-accuracy", many, clean)
    doubled = last("twice the budget", pgd, 2 * eps)
    check_order(checklist, "budget-lowers-accuracy", "accuracy-rises-with-budget", doubled, many)
    negated = trials.beside("reversed", Negated(runner.oracle))
    reverse = last("reversed steps", replace(pgd, steps=STEPS // 2), eps, negated)
    check_order(checklist, "forward-beats-reverse", "reverse-step-wins", many, reverse)

    unit_box = bool((space.lower == 0).all() and (space.upper == 1).all()) and not space.levels
    if isinstance(case.threat, Linf) and unit_box and case.goals is None and case.target.harmless_column is None:
        grey = Result("L∞ 0.5", replace(pgd, steps=3 * STEPS).attempt(trials, rows, 0.5).won.tolist())
        check_grey_bound(checklist, grey, float(ledger.labels[rows].bincount().max()) / len(rows))
    else:
        reason = "It needs L∞ on a unit box, with no grid, rejection or target class."
        checklist.mark("grey-bound", "not applicable", reason)

    by_gradients = (ledger.by_gradients | ledger.clean_wrong)[rows] | ledger.open.new_tensor(many.wrong)
    gradients = Result("gradient searches", by_gradients.tolist())
    check_order(
        checklist, "gradients-beat-noise", "noise-beats-gradients", gradients, best("noise", Noise(queries=4), 5)
    )
    if case.target.reader.labels_only:
        checklist.mark("gradients-beat-scores", "not applicable", "The model gives no scores.")
    else:
        by_scores = best("Square", Square(queries=queries))
        check_order(checklist, "gradients-beat-scores", "gradients-outdone", gradients, by_scores)
    by_labels = RayS(queries=queries) if case.threat.name in RayS.norms else HopSkipJump(queries=2 * queries)
    check_order(checklist, "gradients-beat-labels", "gradients-outdone", gradients, best(by_labels.name, by_labels))
    return trials.ledger


def check_distortion(runner: Runner, checklist: Checklist, count: int) -> Ledger:
    """Check on a sample that the gradient searches do as well as those without gradients."""
    ledger, eps = runner.ledger, runner.ledger.case.threat.eps
    trials = runner.beside("check", ledger=ledger.blank())
    if len(rows := sample_rows(trials, ledger.standing(0), count)):
        ours = Result("gradient searches", ledger.broken()[rows].tolist())
        for name, code, search in (
            ("gradients-beat-noise", "noise-beats-gradients", Noise(queries=10)),
            ("gradients-beat-scores", "gradients-outdone", RandomSearch(queries=2 * count)),
        ):
            check_order(
                checklist, name, code, ours, Result(search.name, search.attempt(trials, rows, eps).won.tolist())
            )
    return trials.ledger
