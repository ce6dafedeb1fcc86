"""The kinds of search that a threat can list as suiting it.

A stage names the one kind that it belongs to, and the plan gives it to the threats that list that kind. A threat that
needs a search of its own states a new kind in its own file.
"""

from typing import NamedTuple


class SearchKind(NamedTuple):
    threats: str  # those that list it, worded to follow "it needs"


RANDOM_POINTS = SearchKind("a threat on arrays")
ASCENT = SearchKind("a threat that is searched with gradients")
STOCK_PGD = SearchKind("a threat that papers evaluate with PGD")
UNIVERSAL = SearchKind("an Lp threat or a patch")

# Examples can be given, planted and moved along their line, and a large enough budget reaches every input.
IN_A_BALL = SearchKind("an Lp threat")
SQUARES = SearchKind("L∞, L2, L1 or L0")
EVERY_FEATURE = SearchKind("a norm under which every feature can change in full, as under L∞")
FEW_FEATURES = SearchKind("a norm whose budget can go to a few features")
DENSE_STEPS = SearchKind("L∞ or L2")
BLURRED_STEPS = SearchKind("L2 or L1")
SPARSE_STEPS = SearchKind("L1")
COUNTED_FEATURES = SearchKind("L0")
