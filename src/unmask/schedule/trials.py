"""The trials behind the checklist. Each has a ledger of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from unmask.attacks import FGSM, PGD, HopSkipJump, Noise, RayS, Square
from unmask.attacks.base import Search
from unmask.attacks.runner import Runner
from unmask.checks.checklist import Checklist
from unmask.checks.comparisons import Result, check_grey_bound, check_order, check_order_lazily
from unmask.checks.statistics import beats
from unmask.core.effort import SOME_WEIGHTS
from unmask.core.ledger import Ledger
from unmask.gradients.views import Negated
from unmask.threats import Linf

STEPS = 8
QUERIES_PER_ROW_CHECKED = 2  # a larger sample also gets longer searches
COMPARISONS = (
    "many-steps-beat-one",
    "attack-lowers-accuracy",
    "budget-lowers-accuracy",
    "forward-beats-reverse",
    "grey-bound",
    "gradients-beat-noise",
    "gradients-beat-scores",
    "gradients-beat-labels",
)


def sample_rows(runner: Runner, among: Tensor, count: int) -> Tensor:
    return runner.shuffled(among, "sample rows")[:count]


def all_fell(ledger: Ledger) -> bool:
    """Whether the model's own gradients broke every row that there was to attack."""
    return bool(ledger.by_gradients[ledger.open].all())


def skip_comparisons(checklist: Checklist, reason: str) -> None:
    for name in COMPARISONS:
        checklist.mark(name, "not applicable", reason)


def run_checklist(runner: Runner, checklist: Checklist, count: int) -> Ledger:
    """Runs the checks for a norm on a sample. It includes wrong rows, since only they can show a rise in accuracy."""
    ledger, case = runner.ledger, runner.ledger.case
    eps, space = case.threat.eps, case.space
    trials = runner.beside("check", ledger=ledger.blank())
    rows = sample_rows(trials, (ledger.open | ledger.clean_wrong).nonzero()[:, 0], count)
    # On a tiny model every trial runs: that is cheap, and they sometimes find smaller examples.
    lazy = case.target.large or case.target.weights >= SOME_WEIGHTS
    if lazy and not beats(len(rows), 0):
        skip_comparisons(checklist, f"{len(rows)} rows are too few to tell attacks apart.")
        return trials.ledger
    pgd, queries = PGD(steps=STEPS, loss="margin", random_start=False), QUERIES_PER_ROW_CHECKED * count
    every = list(range(len(rows)))

    def compare(name: str, code: str, strong: Result, rival: str, attack: Callable[[list[int]], list[bool]]) -> None:
        if lazy:
            check_order_lazily(checklist, name, code, strong, rival, attack)
        else:
            check_order(checklist, name, code, strong, Result(rival, attack(every)))

    def last(attack: Search, budget: float, through: Runner, at: list[int]) -> list[bool]:
        return (attack.attempt(through, rows[at], budget, stop_early=False).last_margin <= 0).tolist()

    def best(attack: Search, copies: int, at: list[int]) -> list[bool]:
        trial = attack.attempt(trials, rows[at].repeat(copies), eps)
        won = trial.size <= eps if attack.minimal else trial.won
        return (won.view(copies, -1).any(0) | ledger.clean_wrong[rows[at]]).tolist()

    many = Result(f"PGD-{STEPS}", last(pgd, eps, trials, every))
    one = partial(last, FGSM(loss="margin"), eps, trials)
    compare("many-steps-beat-one", "iterative-weaker-than-single-step", many, "FGSM", one)
    clean = Result("no attack", ledger.clean_wrong[rows].tolist())
    check_order(checklist, "attack-lowers-accuracy", "attack-raises-accuracy", many, clean)
    if not lazy or beats(sum(many.wrong), 0):
        doubled = Result("twice the budget", last(pgd, 2 * eps, trials, every))
        check_order(checklist, "budget-lowers-accuracy", "accuracy-rises-with-budget", doubled, many)
    else:
        detail = f"{sum(many.wrong)} sampled rows are wrong under {many.name}, which is too few to show a rise."
        checklist.mark("budget-lowers-accuracy", "not applicable", detail)
    reverse = partial(last, replace(pgd, steps=STEPS // 2), eps, trials.beside("reversed", Negated(runner.oracle)))
    compare("forward-beats-reverse", "reverse-step-wins", many, "reversed steps", reverse)

    unit_box = bool((space.lower == 0).all() and (space.upper == 1).all()) and not space.levels
    plain = case.goals is None and case.target.harmless_column is None and case.target.criterion.has_classes
    if isinstance(case.threat, Linf) and unit_box and plain:
        grey = Result("L∞ 0.5", replace(pgd, steps=3 * STEPS).attempt(trials, rows, 0.5).won.tolist())
        check_grey_bound(checklist, grey, float(ledger.labels[rows].bincount().max()) / len(rows))
    else:
        reason = "It needs a classifier under L∞ on a unit box, with no grid, rejection or target class."
        checklist.mark("grey-bound", "not applicable", reason)

    by_gradients = (ledger.by_gradients | ledger.clean_wrong)[rows] | ledger.open.new_tensor(many.wrong)
    gradients = Result("gradient searches", by_gradients.tolist())
    compare("gradients-beat-noise", "noise-beats-gradients", gradients, "noise", partial(best, Noise(queries=4), 5))
    if case.target.reader.labels_only:
        checklist.mark("gradients-beat-scores", "not applicable", "The model gives no scores.")
    else:
        by_scores = partial(best, Square(queries=queries), 1)
        compare("gradients-beat-scores", "gradients-outdone", gradients, "Square", by_scores)
    by_labels = (
        RayS(queries=queries // (1 + lazy)) if case.threat.name in RayS.norms else HopSkipJump(queries=2 * queries)
    )
    compare("gradients-beat-labels", "gradients-outdone", gradients, by_labels.name, partial(best, by_labels, 1))
    return trials.ledger


def check_against_random(
    random_search: Callable[..., Search], runner: Runner, checklist: Checklist, count: int
) -> Ledger:
    """Check on a sample that the gradient searches do as well as those without gradients."""
    ledger, eps = runner.ledger, runner.ledger.case.threat.eps
    trials = runner.beside("check", ledger=ledger.blank())
    if len(rows := sample_rows(trials, ledger.standing(0), count)):
        ours = Result("gradient searches", ledger.broken()[rows].tolist())
        for name, code, search in (
            ("gradients-beat-noise", "noise-beats-gradients", Noise(queries=10)),
            ("gradients-beat-scores", "gradients-outdone", random_search(queries=2 * count)),
        ):
            check_order(
                checklist, name, code, ours, Result(search.name, search.attempt(trials, rows, eps).won.tolist())
            )
    return trials.ledger
