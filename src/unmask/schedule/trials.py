"""The trials behind the checklist, on a sample of rows. They run in a ledger of their own."""

from dataclasses import replace

from torch import Tensor

from unmask.attacks import FGSM, PGD, HopSkipJump, Noise, RayS, Square
from unmask.attacks.base import Search
from unmask.attacks.runner import Runner
from unmask.checks import comparisons
from unmask.checks.checklist import Checklist
from unmask.checks.comparisons import Result, check_order
from unmask.core.ledger import Ledger
from unmask.gradients.views import Negated

STEPS = 8
QUERIES_PER_ROW_CHECKED = 2  # a larger sample also gets longer searches


def sample_rows(runner: Runner, among: Tensor, count: int) -> Tensor:
    return runner.shuffled(among, "sample rows")[:count]


def run_checklist(runner: Runner, sheet: Checklist, count: int) -> Ledger:
    """Wrong rows are sampled too, since only they can show that an attack raises accuracy."""
    ledger, case = runner.ledger, runner.ledger.case
    eps, space = case.threat.eps, case.space
    trials = runner.beside("check", ledger=ledger.blank())
    rows = sample_rows(trials, (ledger.open | ledger.clean_wrong).nonzero()[:, 0], count)
    pgd, queries = PGD(steps=STEPS, loss="margin", random_start=False), QUERIES_PER_ROW_CHECKED * count

    def last(name: str, attack: Search, budget: float, through: Runner = trials) -> Result:
        return Result(name, (through.attempt(attack, rows, budget, stop_early=False).last_margin <= 0).tolist())

    def best(name: str, attack: Search, copies: int = 1) -> Result:
        trial = trials.attempt(attack, rows.repeat(copies), eps)
        won = trial.size <= eps if attack.minimal else trial.won
        return Result(name, (won.view(copies, -1).any(0) | ledger.clean_wrong[rows]).tolist())

    clean = Result("no attack", ledger.clean_wrong[rows].tolist())
    many, one = last(f"PGD-{STEPS}", pgd, eps), last("FGSM", FGSM(loss="margin"), eps)
    check_order(sheet, "many-steps-beat-one", "iterative-weaker-than-single-step", many, one)
    check_order(sheet, "attack-lowers-accuracy", "attack-raises-accuracy", many, clean)
    check_order(
        sheet, "budget-lowers-accuracy", "accuracy-rises-with-budget", last("twice the budget", pgd, 2 * eps), many
    )
    reverse = last(
        "reversed steps", replace(pgd, steps=STEPS // 2), eps, trials.beside("reversed", Negated(runner.oracle))
    )
    check_order(sheet, "forward-beats-reverse", "reverse-step-wins", many, reverse)

    unit_box = bool((space.lower == 0).all() and (space.upper == 1).all())
    if (
        case.threat.name == "linf"
        and unit_box
        and not space.levels
        and case.goals is None
        and case.target.harmless_column is None
    ):
        grey = Result("L∞ 0.5", trials.attempt(replace(pgd, steps=3 * STEPS), rows, 0.5).won.tolist())
        comparisons.check_grey_bound(sheet, grey, float(ledger.labels[rows].bincount().max()) / len(rows))
    else:
        sheet.mark(
            "grey-bound", "not applicable", "It needs L∞ on a unit box, with no grid, rejection or target class."
        )

    by_gradients = (ledger.by_gradients | ledger.clean_wrong)[rows] | ledger.open.new_tensor(many.wrong)
    gradients = Result("gradient searches", by_gradients.tolist())
    check_order(sheet, "gradients-beat-noise", "noise-beats-gradients", gradients, best("noise", Noise(queries=4), 5))
    if case.target.reader.labels_only:
        sheet.mark("gradients-beat-scores", "not applicable", "The model gives no scores.")
    else:
        check_order(
            sheet, "gradients-beat-scores", "gradients-outdone", gradients, best("Square", Square(queries=queries))
        )
    walk = RayS(queries=queries) if case.threat.name == "linf" else HopSkipJump(queries=2 * queries)
    check_order(sheet, "gradients-beat-labels", "gradients-outdone", gradients, best(walk.name, walk))
    return trials.ledger
