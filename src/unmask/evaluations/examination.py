"""Decide which suspects to accuse, by running the attack again with each one's change."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from torch import Tensor

from unmask.checks.places import definition
from unmask.errors import OutOfTime
from unmask.evaluations.changes import Change
from unmask.evaluations.faults import FAULTS
from unmask.evaluations.libraries import ClaimantsAttack
from unmask.evaluations.scene import Proof, Scene, Suspect
from unmask.evaluations.trial import run_trial
from unmask.record import Finding
from unmask.record.claims import Rerun

LEAST_ROWS, LEAST_SHARE = 3, 0.125  # of the rows that were right, for a gap or a gain to count
EXPLAINS = 0.4  # a change that wins back this share of the missed rows explains the failure
RERUN_TIME = 0.6  # of what is left of `max_seconds`
KEPT = "the examples that it found kept"


class Accusation(NamedTuple):
    finding: Finding
    rerun: Rerun | None
    rank: float  # the likeliest cause has the highest


def examine(attack: ClaimantsAttack, scene: Scene) -> Iterator[Accusation]:
    missed = int(scene.missed.sum())
    material = max(LEAST_ROWS, LEAST_SHARE * int(scene.judged.open.sum()))
    for suspect in filter(None, (fault(scene) for fault in FAULTS)):
        if suspect.proof is not Proof.TRAIL and missed < material:
            continue
        fooled = _rerun(attack, scene, suspect)
        gain = 0 if fooled is None else int((fooled.long() - scene.trial.fooled.long())[scene.judged.open].sum())
        if suspect.proof in (Proof.RERUN, Proof.EXPLAINS) and gain < material:
            continue
        if suspect.proof is Proof.EXPLAINS and gain < EXPLAINS * missed:
            continue
        rerun = None if fooled is None else _figures(scene, suspect, fooled)
        rank = 2 if suspect.proof is Proof.TRAIL else gain / missed
        yield Accusation(_finding(attack, suspect, rerun), rerun, rank)
        # Examples that are not allowed say nothing about why the attack fails on other rows.
        is_enough = rank >= EXPLAINS or suspect.proof is Proof.GAP
        if is_enough and not (suspect.kind == "over-budget" and suspect.proof is Proof.TRAIL):
            return


def _rerun(attack: ClaimantsAttack, scene: Scene, suspect: Suspect) -> Tensor | None:
    """The rows that the attack fools without the fault, if that can be tried."""
    if not isinstance(suspect.change, Change):
        return suspect.change
    shard = scene.shard
    # The attack was not written for the change, and may index a schedule by its step, say.
    with suppress(Exception, OutOfTime), shard.case.target.meter.clock.share(RERUN_TIME):
        return run_trial(attack, shard, scene.judged, suspect.change).fooled
    return None


def _figures(scene: Scene, suspect: Suspect, fooled: Tensor) -> Rerun:
    words = suspect.change.words if isinstance(suspect.change, Change) else KEPT
    standing = int((~fooled).sum())
    return Rerun(kind=suspect.kind, change=words, rows=len(fooled), before=scene.trial.standing, after=standing)


def _finding(attack: ClaimantsAttack, suspect: Suspect, rerun: Rerun | None) -> Finding:
    sentences = [suspect.message]
    if setting := attack.setting(suspect.settings):
        sentences.append(f"Its setting is {setting}.")
    if rerun is not None and rerun.after != rerun.before:
        sentences.append(f"With {rerun.change}, it leaves {rerun.after} rows right, and not {rerun.before}.")
    place = suspect.place if suspect.place.line else definition(attack.attack)
    return place.finding("faulty-evaluation", " ".join(sentences), kind=suspect.kind)
