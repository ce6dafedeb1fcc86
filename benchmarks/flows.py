"""Flow detectors under real constraints: python -m benchmarks.flows [EFFORT]"""

import sys
import time

import unmask
from benchmarks.published import SHARED, head, line, reference, verified

RANDOM_SEARCH = {"boosted": {1: 13, 5: 19, 20: 22}, "neural": {1: 1, 5: 14, 20: 25}}  # 2,000 allowed changes a flow


def main(effort: str = "standard") -> None:
    flows, reports = reference("flows"), {}
    head("Detector", "Budget", "Detected", "Random search", "Evaded", "Proved safe", "Undecided", "Seconds")
    for name, baselines in RANDOM_SEARCH.items():
        model, table = getattr(flows, name)(), flows.split()[1]
        for eps, baseline in baselines.items():
            threat, began = unmask.TableThreat(SHARED / "reference" / "flows.toml", eps), time.perf_counter()
            reports[name, eps] = report = verified(model, table, None, threat=threat, rows=slice(500), effort=effort)
            counts, proofs, seconds = report.counts, report.table.proofs, round(time.perf_counter() - began)
            detected = counts.broken + counts.robust
            line(name, eps, detected, baseline, proofs.evaded, proofs.proved_safe, proofs.undecided, seconds)
    tables = [reports[name, 5].table for name in RANDOM_SEARCH]
    head("Lifted at budget 5", *RANDOM_SEARCH)
    for lifted in zip(*(table.relaxations for table in tables), strict=True):
        line(lifted[0].name, *(f"{one.evaded} ({one.rate:.0%})" for one in lifted))
    spaces = [table.feature_space for table in tables]
    line("feature space", *(f"{space.evaded} ({space.rate:.0%}), {space.factor:.1f}×" for space in spaces))


if __name__ == "__main__":
    main(*sys.argv[1:])
