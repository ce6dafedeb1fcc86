"""How hard the default audit tries. Steps and queries are for one row."""

from dataclasses import dataclass

RECIPE = "default-v1"  # rename when a change to the schedule can change its figures


@dataclass(frozen=True)
class Plan:
    """The search at one budget."""

    opening: int  # steps that every standing row gets
    screen: int  # smoothed steps that every standing row gets, if the loss is rough
    rounds: tuple[tuple[int, float], ...]  # steps, and the largest share of the standing rows; the first is the pilot
    repeats: int  # of the last round, while it still breaks rows
    pilot: int  # the closest rows, which get every search
    sample: int  # other rows, drawn at random, which get every search too
    reach: float  # a row is tried if its margin is at most this many times the largest gain seen


@dataclass(frozen=True)
class Preset:
    name: str
    rivals: int  # wrong classes that are ranked by reach
    survey: int  # steps of the first search for the smallest example
    polish: tuple[int, ...]  # steps of later ones, each run on all rows only if it pays on a pilot
    main: Plan
    flank: Plan  # at half and twice the budget
    queries: int  # of each gradient-free search, where there are no gradients to trust
    checked_rows: int
    draws: int  # the most that one gradient of a random target is averaged over


PRESETS = {
    preset.name: preset
    for preset in (
        Preset(
            "quick",
            rivals=3,
            survey=6,
            polish=(20,),
            main=Plan(6, 25, ((15, 0), (25, 0.1)), repeats=0, pilot=12, sample=4, reach=1),
            flank=Plan(5, 15, ((12, 0),), repeats=0, pilot=12, sample=0, reach=1),
            queries=1000,
            checked_rows=12,
            draws=8,
        ),
        Preset(
            "standard",
            rivals=9,
            survey=10,
            polish=(40, 40, 60),
            main=Plan(10, 45, ((25, 0), (50, 0.15), (80, 0.06)), repeats=4, pilot=16, sample=6, reach=2),
            flank=Plan(8, 40, ((20, 0), (40, 0.12), (50, 0.06)), repeats=1, pilot=16, sample=0, reach=1),
            queries=3000,
            checked_rows=24,
            draws=16,
        ),
        Preset(
            "thorough",
            rivals=19,
            survey=30,
            polish=(60, 100, 200, 200),
            main=Plan(
                40, 100, ((40, 0), (100, 1), (100, 0.5), (200, 0.25), (400, 0.1)), 8, pilot=32, sample=16, reach=6
            ),
            flank=Plan(20, 50, ((30, 0), (60, 0.3), (100, 0.1)), repeats=3, pilot=24, sample=4, reach=2),
            queries=15_000,
            checked_rows=64,
            draws=32,
        ),
    )
}
