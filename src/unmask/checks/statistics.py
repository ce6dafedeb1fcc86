"""Intervals and exact tests. They are a few lines each, and importing scipy.stats would cost every audit a second."""

import math
from statistics import NormalDist

Z = NormalDist().inv_cdf(0.975)


def share(count: int, total: int) -> float | None:
    return count / total if total else None


def wilson(count: int, total: int) -> tuple[float, float] | None:
    """Returns a 95% interval for a share."""
    if not total:
        return None
    centre = (count + Z**2 / 2) / (total + Z**2)
    half = Z * math.sqrt(count * (total - count) / total + Z**2 / 4) / (total + Z**2)
    return (0.0 if count == 0 else centre - half), (1.0 if count == total else centre + half)


def mean_interval(mean: float, deviation: float, total: int) -> tuple[float, float]:
    """Returns a 95% interval for a mean of shares."""
    half = Z * deviation / math.sqrt(total) if total > 1 else 1.0
    return max(0.0, mean - half), min(1.0, mean + half)


def binomial_tail(count: int, total: int, chance: float) -> float:
    """Returns the probability of `count` or more successes in `total` trials."""
    if count <= 0 or chance >= 1:
        return 1.0
    if chance <= 0:
        return 0.0

    def term(k: int) -> float:
        ways = math.lgamma(total + 1) - math.lgamma(k + 1) - math.lgamma(total - k + 1)
        return math.exp(ways + k * math.log(chance) + (total - k) * math.log1p(-chance))

    return min(1.0, math.fsum(term(k) for k in range(count, total + 1)))


def exceeds(first: float, first_total: int, second: float, second_total: int, level: float = 0.05) -> bool:
    """A one-sided two-proportion test, for shares whose rows cannot be paired."""
    pooled = (first * first_total + second * second_total) / (first_total + second_total)
    error = math.sqrt(pooled * (1 - pooled) * (1 / first_total + 1 / second_total))
    return first - second > NormalDist().inv_cdf(1 - level) * error


def beats(wins: int, losses: int, level: float = 0.01) -> bool:
    """A one-sided sign test on the rows where two attacks differ."""
    return binomial_tail(wins, wins + losses, 0.5) < level


def chance_of_a_miss(right: int, draws: int, sends: int) -> float:
    """That at least one of `sends` answers is wrong. This is pass@k (Chen et al. 2021), which has no bias."""
    return 1 - math.comb(right, sends) / math.comb(draws, sends)
