"""Put the record of a run together."""

import hashlib
import math
import platform
import statistics
from typing import Any

import numpy as np
import torch
from torch import nn

from unmask.api import figures
from unmask.engine.review import review
from unmask.attacks import AutoAttack, CoreV1
from unmask.checks.codes import verdict
from unmask.checks.statistics import mean_interval
from unmask.defenses import parts
from unmask.execution.execution import Execution
from unmask.core.case import Case, Setup
from unmask.core.rows import Row
from unmask.record import Batches, CrossCheck, Effort, Expected, Hashes, Rejection, Repair, Subject, ThreatModel
from unmask.render.pictures import picture
from unmask.schedule import adaptive
from unmask.core.effort import RECIPE
from unmask.schedule.expectation import SCORING_DRAWS
from unmask.schedule.run import Run
from unmask.targets.base import Target
from unmask.threats import Distortion
from unmask.version import __version__


def identity(run: Run, weights: str | None) -> dict[str, Any]:
    """The fields that say which audit this is. They are known before any search."""
    case, attack = run.case, run.adversary.attack
    if attack is None:
        recipe = f"{RECIPE}/{run.adversary.preset.name}"
    elif isinstance(attack, AutoAttack):
        recipe = "autoattack-standard"
    elif isinstance(attack, CoreV1):
        recipe = attack.name
    else:
        settings = ", ".join(f"{name}={value}" for name, value in attack.settings().items() if name != "rule")
        recipe = f"{attack.name}({settings})"
    return {
        "threat": _threat_model(case),
        "access": case.target.access,
        "setting": _setting(run),
        "recipe": ", ".join([recipe, *["unrepaired"] * (not run.adversary.repair), *rejection_rules(case.setup)]),
        "hashes": Hashes(weights=weights, data=case.data_hash(), rows=case.rows_hash()),
        "seed": case.setup.seed,
        "adaptive": adaptive.parts(run.adversary.adaptive) + ["surrogate"] * (run.adversary.surrogate is not None),
    }


def rejection_rules(setup: Setup) -> list[str]:
    """Those that differ from the default, for the recipe's name."""
    variations = {
        "clean rejections count as correct": setup.rejected_clean == "correct",
        "rejected examples count as successes": setup.rejected_attack == "success",
    }
    return [name for name, applies in variations.items() if applies]


def versions() -> dict[str, str]:
    return {
        "unmask": __version__,
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "python": platform.python_version(),
    }


def surroundings(device: torch.device, judge: Target) -> dict[str, Any]:
    batching = judge.batching
    company = None if batching.company is None else list(batching.company_rows)
    batches = Batches(least_rows=batching.least, most_rows=batching.most, company=company)
    return {
        "device": str(device),
        "batch_size": judge.batch_size,
        "batches": None if batching.is_plain else batches,
        "versions": versions(),
    }


def _setting(run: Run) -> str:
    if run.deployment is not None and run.deployment.served is not None:
        return "served"
    return "endpoint" if run.case.target.traits.remote else "lab"


def subject(case: Case, model: str) -> Subject:
    is_module = isinstance(case.target.model, nn.Module)
    return Subject(
        model=model,
        data=case.inputs.data.name,
        shape=case.space.shape,
        dtype=str(case.space.dtype).removeprefix("torch."),
        classes=case.classes.tolist(),
        output=case.target.reader.form,
        output_entry=case.setup.output_entry if case.target.reader.entry is None else case.target.reader.entry,
        declared_output=case.setup.output,
        mode=("kept" if case.setup.keep_mode else "eval") if is_module else None,
        scaled_from_uint8=case.inputs.divisor != 1,
        reading=case.inputs.data.reading,
    )


def outcome(run: Run, execution: Execution, was_training: bool, seconds: float) -> dict[str, Any]:
    case, rows, progress = run.case, run.results.rows, run.tally.progress
    threat, space = case.threat, case.space
    findings, checks = review(run, execution, was_training)
    budgets = figures.curve_budgets(rows, threat.eps, threat.diameter(space))
    searched = {0, threat.eps / 2, threat.eps, 2 * threat.eps} if execution.stopped_by is None else {0.0}
    searched -= {threat.eps / 2, 2 * threat.eps} - {0} if execution.log.starved else set()
    return {
        **figures.headline(rows),
        "verdict": verdict(findings),
        "complete": execution.stopped_by is None,
        "expected": _expected(run),
        "findings": findings,
        "repair": _repair(run),
        "binarization": run.tally.binarization,
        "cross_check": _cross_check(run),
        "narrow": execution.total.narrow,
        "rejection": _rejection(run),
        "served": run.deployment and run.deployment.served,
        "checks": checks,
        "curve": figures.curve(rows, budgets, [threat.limit(eps, space) for eps in budgets], searched),
        "attacks": list(execution.log.runs.values()),
        "effort": effort(run.adversary.preset.name, rows, progress.late, progress.sampled, progress.sample_fell),
        "cost": execution.cost(seconds),
        **surroundings(case.device, run.judged.target),
        "arithmetic": run.adversary.arithmetic,
        "gallery": [
            picture(row, x, example, space.shape, case.inputs.observed) for row, x, example in run.results.shown
        ],
    }


def _threat_model(case: Case) -> ThreatModel:
    space = case.space
    low, high = float(f"{space.lower.min():.7g}"), float(f"{space.upper.max():.7g}")
    per_feature = bool(space.lower.min() != space.lower.max() or space.upper.min() != space.upper.max())
    scale = "with bounds for each feature" if per_feature else f"on [{low:g}, {high:g}]"
    unit = f"the model's input units, {scale}" + " (uint8 divided by 255)" * (case.inputs.divisor != 1)
    if isinstance(case.threat, Distortion) and not case.threat.in_pixel_units:
        unit = case.threat.unit
    details = [side.float().cpu().numpy() + 0 for side in (space.lower, space.upper)] * per_feature  # -0 is 0
    details += [] if case.goals is None else [case.goals.astype(np.int64)]
    return ThreatModel(
        name=case.threat.name,
        eps=case.threat.eps,
        bounds=(low if math.isfinite(low) else None, high if math.isfinite(high) else None),
        per_feature_bounds=per_feature,
        levels=space.levels,
        targeted=case.goals is not None,
        unit="changed features" if case.threat.name == "l0" else unit,
        digest=hashlib.sha256(b"".join(part.tobytes() for part in details)).hexdigest() if details else None,
    )


def effort(level: str, rows: list[Row], late: int, sampled: int = 0, sample_broken: int = 0) -> Effort:
    survivors = [row for row in rows if row.status == "robust"]
    forward, backward = [row.forward for row in survivors], [row.backward for row in survivors]
    return Effort(
        level=level,
        least_forward=min(forward, default=None),
        median_forward=statistics.median(forward) if survivors else None,
        least_backward=min(backward, default=None),
        median_backward=statistics.median(backward) if survivors else None,
        broken_in_last_round=late,
        sampled=sampled,
        sample_broken=sample_broken,
    )


def _cross_check(run: Run) -> CrossCheck | None:
    if run.adversary.attack is None:
        return None
    return CrossCheck(broken=run.tally.missed, unchecked=run.tally.counts.get("not cross-checked", 0))


def _expected(run: Run) -> Expected | None:
    if not len(shares := torch.as_tensor(run.tally.arrays.get("shares right", []))):
        return None
    clean, attacked = shares.mean(0).tolist()
    deviations = shares.std(0, correction=int(len(shares) > 1)).tolist()
    return Expected(
        draws=SCORING_DRAWS,
        clean_accuracy=clean,
        robust_accuracy=attacked,
        clean_interval=mean_interval(clean, deviations[0], len(shares)),
        robust_interval=mean_interval(attacked, deviations[1], len(shares)),
    )


def rejection(target: Target, setup: Setup, rows: list[Row]) -> Rejection | None:
    if target.reject_column is None:
        return None
    return Rejection(
        clean_counts_as=setup.rejected_clean,
        attack_counts_as=setup.rejected_attack,
        reject_label=np.asarray(setup.reject_label).item(),
        **figures.rejections(rows),
    )


def _rejection(run: Run) -> Rejection | None:
    found, deployment = rejection(run.judged.target, run.judged.setup, run.results.rows), run.deployment
    if found is not None and deployment is not None:
        found.broken_ignoring_detector = run.tally.counts.get("broken ignoring detector", 0)
        stages = parts.detectors(deployment.service.target.model)
        units = (stages[0].threshold or 0.0, stages[0].sign) if len(stages) == 1 else (0.0, 1)
        found.thresholds = deployment.thresholds(run.tally, *units)
    return found


def _repair(run: Run) -> Repair | None:
    if (diagnosis := run.adversary.diagnosis) is None or not diagnosis.applied:
        return None
    return Repair(applied=diagnosis.applied, claim=run.tally.claim, profiles=diagnosis.profiles)
