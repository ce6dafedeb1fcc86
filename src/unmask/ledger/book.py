"""What is known about each row of one shard."""

import torch
from torch import Tensor

from unmask.ledger.case import Case
from unmask.ledger.judge import DRAWS, answers, confirm, fooled_share

STEP_PAST = 5e-4  # how far beyond the boundary an example is moved when the judge has no margin to go by


def lowest_of_each(rows: Tensor, values: Tensor) -> Tensor:
    """Where each row has its lowest value; a row may come several times."""
    order = values.argsort(descending=True, stable=True)
    return rows.new_tensor(list(dict(zip(rows[order].tolist(), order.tolist(), strict=True)).values()))


class Ledger:
    """Each row's smallest confirmed example, who found it, and the effort spent."""

    def __init__(self, case: Case, x: Tensor, labels: Tensor, wrong: Tensor, goals: Tensor | None = None) -> None:
        self.case, self.x, self.labels, self.goals = case, x, labels, goals
        self.clean_wrong = wrong
        self.open = ~wrong if goals is None else ~wrong & (goals != labels)  # the rows to attack
        self.example, self.answer = (
            case.threat.untouched(x, case.space),
            labels.clone(),
        )  # a code, and the column that it gets
        self.size = torch.where(wrong & (goals is None), 0, torch.inf).double()
        self.finder = [""] * len(x)
        self.breaker = [""] * len(x)  # the first search that got within the budget
        self.by_gradients = torch.zeros_like(wrong)  # that search followed the target's own gradients
        self.forward, self.backward = (torch.zeros_like(labels) for _ in range(2))
        self.unusable = torch.zeros_like(wrong)  # the target gave non-finite scores within the budget
        self.narrow = torch.zeros_like(wrong)  # fooled within the budget, but not by enough to replay
        self.clean_rejected = torch.zeros_like(wrong)
        self.rejected = torch.zeros_like(wrong)  # some attempt within the budget was

    @classmethod
    def opened(cls, case: Case, shard: slice) -> "Ledger":
        """Ask the target about the clean rows."""
        x = case.inputs[shard]
        labels = torch.as_tensor(case.labels[shard], device=case.device)
        answered = answers(case.target, x, DRAWS if case.target.random else 1)
        ledger = cls(case, x, labels, fooled_share(answered, labels, None, case.excused) > 0.5)
        ledger.answer, ledger.unusable = answered.mode(0).values, (answered < 0).any(0) & ~ledger.clean_wrong
        ledger.open &= ~ledger.unusable
        if case.target.reject_column is not None:
            ledger.clean_rejected = ledger.answer == case.target.reject_column
        return ledger

    def blank(self, goals: Tensor | None = None) -> "Ledger":
        """A ledger of the same rows with nothing found yet."""
        other = Ledger(self.case, self.x, self.labels, self.clean_wrong, goals)
        other.open &= self.open
        return other

    def only(self, rows: Tensor) -> "Ledger":
        """A blank ledger in which only these rows are to be attacked."""
        other = self.blank()
        other.open = torch.zeros_like(other.open).index_fill_(0, rows, True)
        return other

    def broken(self, eps: float) -> Tensor:
        return self.open & (self.size <= self.case.threat.limit(eps, self.case.space))

    def standing(self, eps: float, among: Tensor | None = None) -> Tensor:
        """The rows without an example within `eps`."""
        stands = self.open & ~self.broken(eps)
        return stands.nonzero()[:, 0] if among is None else among[stands[among]]

    def inputs_of(self, codes: Tensor) -> Tensor:
        """For a code for each row."""
        return self.case.threat.decode(codes, self.x, self.case.space)

    def found(self) -> Tensor:
        return (self.open & self.size.isfinite()).nonzero()[:, 0]

    def found_by(self, *searches: str) -> Tensor:
        return self.labels.new_tensor([row for row, name in enumerate(self.finder) if name in searches])

    def offer(self, rows: Tensor, examples: Tensor, finder: str, eps: float | None = None) -> None:
        """Judge examples, several to a row if need be. Those meant to fit `eps` are first rounded inward."""
        threat, space = self.case.threat, self.case.space
        stored = threat.storable(examples, space)
        if eps is None:
            self._judge(rows, stored, finder)
            return
        settled = threat.settle(examples, self.x[rows], eps, space)
        self._judge(rows, settled, finder)
        # A step in the model can lie exactly at the budget, between the two roundings.
        fits = threat.measure(stored, self.x[rows]) <= threat.limit(eps, space)
        again = fits & (stored != settled).any(1) & ~self.broken(eps)[rows]
        self._judge(rows[again], stored[again], finder)

    def _judge(self, rows: Tensor, examples: Tensor, finder: str) -> None:
        threat, space = self.case.threat, self.case.space
        if not len(rows):
            return
        sizes = threat.measure(examples, self.x[rows])
        better = (self.open[rows] & (sizes < self.size[rows]) & threat.allows(examples, space)).nonzero()[:, 0]
        if not len(better):
            return
        rows, examples, sizes = rows[better], examples[better], sizes[better]
        goals = None if self.goals is None else self.goals[rows]
        inputs = threat.decode(examples, self.x[rows], space)
        counts, narrow, answer = confirm(self.case, inputs, self.x[rows], self.labels[rows], goals)
        within = sizes <= threat.limit(threat.eps, space)
        self.narrow[rows[narrow & within]] = True
        if self.case.target.reject_column is not None:
            self.rejected[rows[within & (answer == self.case.target.reject_column)]] = True

        was_broken = self.broken(threat.eps).tolist()
        offers = counts.nonzero()[:, 0][lowest_of_each(rows[counts], sizes[counts])]
        won = rows[offers]
        self.example[won], self.size[won], self.answer[won] = examples[offers], sizes[offers], answer[offers]
        for row, fits in zip(won.tolist(), within[offers].tolist(), strict=True):
            self.finder[row] = finder
            if fits and not was_broken[row]:
                self.breaker[row] = finder

    def offer_boundary(self, rows: Tensor, examples: Tensor, finder: str) -> None:
        """Judge examples that lie on the decision boundary, each moved a little past it but not out of budget."""
        threat, space, x = self.case.threat, self.case.space, self.x[rows]
        moved = space.on_grid(space.clip(x.lerp(examples, 1 + STEP_PAST)))
        fits = threat.measure(examples, x) <= threat.limit(threat.eps, space)
        moved[fits] = threat.settle(moved[fits], x[fits], threat.eps, space)
        before = self.size.clone()
        self.offer(rows, moved, finder)
        # Further out need not be wrong as well.
        refused = (self.size[rows] == before[rows]) & (threat.measure(moved, x) < before[rows])
        self.offer(rows[refused], examples[refused], finder)

    def fails_again(self) -> Tensor:
        """The broken rows whose example no longer works, in another batch and after all the calls since."""
        target, failed = self.case.target, torch.zeros_like(self.open)
        if not target.random and len(rows := self.broken(self.case.threat.eps).nonzero()[:, 0]):
            answered = answers(target, self.inputs_of(self.example)[rows], 1)
            failed[rows] = fooled_share(answered, self.labels[rows], None, target.shield) == 0
        return failed

    def absorb(self, other: "Ledger") -> None:
        """Take over the examples of another ledger of the same rows, through the judge."""
        self.forward, self.backward = self.forward + other.forward, self.backward + other.backward
        self.unusable, self.rejected = self.unusable | other.unusable, self.rejected | other.rejected
        for finder in sorted(set(other.finder) - {""}):
            rows = self.labels.new_tensor([row for row, name in enumerate(other.finder) if name == finder])
            self.offer(rows, other.example[rows], finder)
