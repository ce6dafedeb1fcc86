"""The ledger: what is known about each row of one shard."""

from typing import Any, Literal

import torch
from torch import Tensor

from unmask.core.case import Case
from unmask.core.doubt import Doubt
from unmask.core.judge import Reading, answers, clean_vote, confirm, fooled_share
from unmask.data.npz import Array
from unmask.record import DoubtBasis

CLOSE = 1e-5  # a size within this share of its floor is the smallest
STEP_PAST = 5e-4  # how far beyond the boundary an example is moved when the judge has no margin to go by


def lowest_of_each(rows: Tensor, values: Tensor) -> Tensor:
    """The position at which each row has its lowest value; a row may come several times."""
    order = values.argsort(descending=True, stable=True)
    return rows.new_tensor(list(dict(zip(rows[order].tolist(), order.tolist(), strict=True)).values()))


class Ledger:
    """Each row's smallest confirmed example, who found it, the effort spent, and any proved floor under its size."""

    def __init__(self, case: Case[Any], x: Tensor, labels: Tensor, wrong: Tensor, goals: Tensor | None = None) -> None:
        self.case: Case = case
        self.x, self.labels, self.clean_wrong = x, labels, wrong
        self.goals = case.required_goals(labels) if goals is None else goals
        self.open = ~wrong if goals is None else ~wrong & (goals != labels)  # the rows to attack
        self.example, self.answer = case.threat.untouched(x, case.space), labels.clone()  # a code, and its column
        self.size = torch.where(wrong, 0, torch.inf).double()
        self.floor = torch.full_like(self.size, -torch.inf)  # a proved lower bound on `size`
        self.tightened = torch.full_like(self.size, torch.nan)  # `size` when a search for the smallest last ended
        self.finder = [""] * len(x)
        self.breaker = [""] * len(x)  # the first search that got within the budget
        self.by_gradients = torch.zeros_like(wrong)  # that search followed the target's own gradients
        self.forward, self.backward = torch.zeros_like(labels), torch.zeros_like(labels)
        self.unusable = torch.zeros_like(wrong)  # the target gave non-finite scores within the budget
        self.narrow = torch.zeros_like(wrong)  # fooled within the budget, but not by enough to replay
        self.rejected = torch.zeros_like(wrong)  # some attempt within the budget was
        self.unsteady = torch.zeros_like(wrong)  # a change got another answer when it was sent again
        self.clean_rejected = torch.zeros_like(wrong)
        self.clean_scores: Tensor | None = None  # where the judge has asked for them, and they repeat
        self.broken_at = torch.zeros_like(labels)  # the reading of the judge's meter
        self.doubt = Doubt(torch.zeros_like(wrong))

    @classmethod
    def opened(cls, case: Case[Any], shard: slice | Array) -> "Ledger":
        """A ledger that holds the target's answers to the clean rows."""
        x, labels = case.inputs[shard], torch.as_tensor(case.labels[shard], device=case.device)
        wrong, answer, scores = clean_vote(case, x, labels)
        ledger = cls(case, x, labels, wrong)
        ledger.answer, ledger.unusable, ledger.clean_scores = answer, (answer < 0) & ~wrong, scores
        ledger.open &= ~ledger.unusable
        ledger.clean_rejected |= ledger.answer == case.target.reject_column
        return ledger

    def blank(self, goals: Tensor | None = None, case: Case[Any] | None = None) -> "Ledger":
        """A ledger of the same rows with nothing found yet, perhaps for target classes or under another threat."""
        other = Ledger(case or self.case, self.x, self.labels, self.clean_wrong, goals)
        other.open &= self.open
        other.clean_scores = self.clean_scores if case is None else None
        return other

    def only(self, rows: Tensor) -> "Ledger":
        """A blank ledger in which only these rows are to be attacked."""
        other = self.blank()
        other.open = torch.zeros_like(other.open).index_fill_(0, rows, True)
        return other

    def afresh(self, rows: Tensor, case: Case[Any]) -> "Ledger":
        """A blank ledger under a variant of the case, in which all other rows count as wrong already."""
        return Ledger(case, self.x, self.labels, torch.ones_like(self.open).index_fill_(0, rows, False))

    def broken(self, eps: float | None = None) -> Tensor:
        """The rows that have an example within `eps`, which by default is the audit's budget."""
        return self.open & (self.size <= self.case.limit(self.case.threat.eps if eps is None else eps))

    def safe(self) -> Tensor:
        """The rows that are proved to have no example within the budget."""
        return ~self.broken() & (self.floor >= self.case.limit(self.case.threat.eps))

    def smallest(self) -> Tensor:
        """The rows whose example is proved to be the smallest."""
        return self.open & (self.floor.clamp(min=0) >= self.size * (1 - CLOSE))

    def refuted(self) -> Tensor:
        """The rows whose proof an example contradicts, even one that was too narrow to count."""
        promised = self.floor >= self.case.limit(self.case.threat.eps)
        return self.open & ((self.size < self.floor * (1 - 1e-4)) | (promised & (self.narrow | self.broken())))

    def standing(self, eps: float, among: Tensor | None = None) -> Tensor:
        """The rows without an example within `eps`."""
        stands = self.open & ~self.broken(eps)
        return stands.nonzero()[:, 0] if among is None else among[stands[among]]

    def undecided(self) -> Tensor:
        """The rows that are neither broken nor proved safe."""
        return (self.open & ~self.broken() & ~self.safe()).nonzero()[:, 0]

    def doubtful(self) -> Tensor:
        """Which of those a stronger search may well break."""
        may_fall = self.doubt.rows(self.broken(), self._beyond()) | self.narrow
        return self.open & ~self.broken() & ~self.safe() & may_fall & (self.case.threat.eps > 0)

    def doubt_basis(self) -> DoubtBasis:
        return self.doubt.basis(self.doubtful(), self.broken(), self._beyond())

    def _beyond(self) -> Tensor:
        return self.size / self.case.threat.eps - 1

    def aim(self, rows: Any) -> tuple[Tensor, Tensor | None]:
        """The labels of these rows, and their goals if the attack is targeted."""
        return self.labels[rows], None if self.goals is None else self.goals[rows]

    def inputs_of(self, codes: Tensor) -> Tensor:
        """The inputs that stand for one code for each row."""
        return self.case.threat.decode(codes, self.x, self.case.space)

    def found(self) -> Tensor:
        return (self.open & self.size.isfinite()).nonzero()[:, 0]

    def every_row(self) -> Tensor:
        return torch.arange(len(self.x), device=self.x.device)

    def loose(self) -> Tensor:
        """Which rows have an example that no search for the smallest has seen, so that it can likely shrink."""
        return self.open & self.size.isfinite() & (self.size != self.tightened)

    def by_finder(self) -> dict[str, Tensor]:
        """The rows that have an example, under the name of the search that found it."""
        names = sorted(set(self.finder) - {""})
        rows = {name: [row for row, finder in enumerate(self.finder) if finder == name] for name in names}
        return {name: self.labels.new_tensor(rows[name]) for name in names}

    def charge(self, rows: Tensor, forward: Tensor | int, backward: Tensor | int = 0) -> None:
        """Count passes as effort on these rows. A row may come several times."""
        for spent, passes in ((self.forward, forward), (self.backward, backward)):
            spent.index_add_(0, rows, torch.as_tensor(passes).to(spent).expand(len(rows)))

    def note(self, flag: Literal["unusable", "narrow", "rejected", "unsteady", "by_gradients"], rows: Tensor) -> None:
        getattr(self, flag)[rows] = True

    def note_tightened(self, rows: Tensor) -> None:
        self.tightened[rows] = self.size[rows]

    def forget_rejections(self, rows: Tensor) -> None:
        self.rejected[rows] = False

    def forget_doubt(self) -> None:
        self.doubt = Doubt(torch.zeros_like(self.open))

    def forget_examples(self) -> None:
        self.size[self.open] = torch.inf
        self.finder, self.breaker = [""] * len(self.x), [""] * len(self.x)

    def offer(self, rows: Tensor, examples: Tensor, finder: str, eps: float | None = None) -> None:
        """Judge examples, several to a row if need be. Those meant to fit `eps` are first rounded inward."""
        threat, space = self.case.threat, self.case.space
        stored = threat.storable(examples, space)
        if eps is None:
            self.submit(rows, stored, finder)
            return
        self.submit(rows, settled := threat.settle(examples, self.x[rows], eps, space), finder)
        # A step in the model can lie exactly at the budget, between the two roundings.
        fits = threat.measure(stored, self.x[rows], space) <= self.case.limit(eps)
        again = fits & (stored != settled).any(1) & ~self.broken(eps)[rows]
        self.submit(rows[again], stored[again], finder)

    def submit(self, rows: Tensor, codes: Tensor, finder: str, seen: Reading | None = None) -> Tensor:
        """Have the judge see those codes that are allowed and would be an improvement. Returns which were kept."""
        case, threat = self.case, self.case.threat
        if not len(rows):
            return rows
        sizes, faults = threat.measure(codes, self.x[rows], case.space), threat.faults(codes, self.x[rows], case.space)
        better = self.open[rows] & (sizes < self.size[rows]) & ~torch.stack([*faults.values()]).any(0)
        if not len(at := better.nonzero()[:, 0]):
            return at
        rows, codes, sizes, x = rows[at], codes[at], sizes[at], self.x[rows[at]]
        inputs = threat.decode(codes, x, case.space)
        with case.target.meter.clock.judging():
            counts, narrow, answer = confirm(case, inputs, x, *self.aim(rows), seen and seen.at(at))
        within, was_broken = sizes <= case.limit(threat.eps), self.broken().tolist()
        self.note("narrow", rows[narrow & within])
        self.note("rejected", rows[within & (answer == case.target.reject_column)])

        kept = counts.nonzero()[:, 0][lowest_of_each(rows[counts], sizes[counts])]
        won = rows[kept]
        self.example[won], self.size[won], self.answer[won] = codes[kept], sizes[kept], answer[kept]
        for row, fits in zip(won.tolist(), within[kept].tolist(), strict=True):
            self.finder[row] = finder
            if fits and not was_broken[row]:
                self.breaker[row] = finder
                self.broken_at[row] = case.target.meter.forward
        return at[kept]

    def offer_boundary(self, rows: Tensor, examples: Tensor, finder: str) -> None:
        """Judge examples that lie on the decision boundary, each moved a little past it but not out of budget."""
        threat, space, x = self.case.threat, self.case.space, self.x[rows]
        moved = space.on_grid(space.clip(x.lerp(examples, 1 + STEP_PAST)))
        fits = threat.measure(examples, x, space) <= self.case.limit(threat.eps)
        moved[fits] = threat.settle(moved[fits], x[fits], threat.eps, space)
        before = self.size.clone()
        self.offer(rows, moved, finder)
        # Further out need not be wrong as well.
        refused = (self.size[rows] == before[rows]) & (threat.measure(moved, x, space) < before[rows])
        self.offer(rows[refused], examples[refused], finder)

    def send_again(self, most: int, *, alone: bool) -> None:
        """Note which of the first so many examples fail after all the calls since: in one batch, or each alone."""
        target, rows = self.case.target, self.broken().nonzero()[:most, 0]
        for part in rows.split(1 if alone else len(self.x)) if len(rows) and not target.random else ():
            examples = self.case.threat.decode(self.example[part], self.x[part], self.case.space)
            answered = answers(target, examples, self.labels[part], 1)
            self.note("unsteady", part[fooled_share(target, answered, self.labels[part]) == 0])

    def absorb(self, other: "Ledger") -> None:
        """Take over the examples of another ledger of the same rows, through the judge."""
        self.forward, self.backward = self.forward + other.forward, self.backward + other.backward
        self.unusable, self.rejected = self.unusable | other.unusable, self.rejected | other.rejected
        for finder, rows in other.by_finder().items():
            self.offer(rows, other.example[rows], finder)
