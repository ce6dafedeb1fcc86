"""What counts as a wrong answer. The commands read this list as they start, so nothing here imports torch."""

from unmask.criteria.base import Criterion
from unmask.criteria.lowest_score import LowestScore
from unmask.criteria.match import Match
from unmask.criteria.multi_label import MultiLabel
from unmask.criteria.regression import Regression
from unmask.criteria.threshold import Threshold

# Those that a user can choose, by the name that a report stores. Where two share a flag, the earlier one takes it.
CRITERIA: dict[str, type[Criterion]] = {
    criterion.name: criterion for criterion in (Match, Threshold, LowestScore, Regression, MultiLabel)
}
