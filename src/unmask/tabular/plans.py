"""How hard the audit of a table tries, for one row."""

from dataclasses import dataclass

RECIPE = "table-v1"  # rename when a change to the searches can change their figures


@dataclass(frozen=True)
class Plan:
    name: str
    queries: int  # of the searches at the budget; the others get shares of it
    repeats: int  # of the last search, while it still evades rows
    rounds: int  # of trimming, each six times as fine
    listed: int  # the most changes that are enumerated
    nodes: int  # of branch and bound, in one solve
    solves: int
    boxes: int
    leaves: int  # the most that a program may have


PLANS = {
    plan.name: plan
    for plan in (
        Plan("quick", 800, repeats=1, rounds=5, listed=4000, nodes=50, solves=1, boxes=8, leaves=1500),
        Plan("core-v1", 1000, repeats=2, rounds=5, listed=5000, nodes=200, solves=4, boxes=16, leaves=3000),
        Plan("standard", 2000, repeats=3, rounds=7, listed=20_000, nodes=1000, solves=16, boxes=64, leaves=6000),
        Plan(
            "thorough", 12_000, repeats=6, rounds=8, listed=300_000, nodes=20_000, solves=200, boxes=2000, leaves=50_000
        ),
    )
}
