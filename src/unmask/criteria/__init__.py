"""What counts as a wrong answer. The commands read this list as they start, so nothing here imports torch."""

from unmask.criteria.base import Criterion
from unmask.criteria.lowest_score import LowestScore
from unmask.criteria.threshold import Threshold

# Those that a user can choose. Each gets a flag of its name, and is stored in the report under it.
CRITERIA: dict[str, type[Criterion]] = {criterion.name: criterion for criterion in (Threshold, LowestScore)}
