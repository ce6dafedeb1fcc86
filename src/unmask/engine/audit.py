"""An audit whose models are open: all that its shards share. It never changes, so a variant is a copy."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from unmask.attacks import Attack, CoreV1
from unmask.attacks.adaptive import Adaptive
from unmask.attacks.universal import UniversalFits
from unmask.core.case import Case
from unmask.core.effort import EFFORTS, FROZEN_TABLE_EFFORT, Effort
from unmask.core.log import Log
from unmask.core.stage import Facts, Plan, Through
from unmask.defenses import parts
from unmask.engine.deployment import Deployment
from unmask.engine.options import Options
from unmask.gradients.base import Repair
from unmask.gradients.diagnosis import Diagnosis, supplied_repairs
from unmask.gradients.guarded import Guarded
from unmask.gradients.proxy import Guided
from unmask.provers.base import Prover
from unmask.record import Arithmetic
from unmask.targets.base import Target
from unmask.threats.searches import IN_A_BALL
from unmask.threats.tables.threat import UNBOUNDED, ConstrainedChanges
from unmask.threats.tables.threat_file import TableThreat

LEAST_COMPANY = 4  # rows in a batch, from which on it pays to search in ordinary batches first
FEW_FEATURES = 64  # up to here, differences along every feature are cheaper than random search
EXACT = 0.9  # the cosine between a gradient and central differences
EIGHT_BIT_LEVELS = 256
ADAPTIVE_PARTS = ("loss", "reparameterise", "examples")


def asked_facts(options: Options) -> dict[str, Any]:
    """The facts that the options settle by themselves."""
    on_table = isinstance(options.threat, TableThreat)
    frozen = on_table and isinstance(options.attack, CoreV1)
    asked = options.given() - {"attack"} if frozen else options.given()
    if on_table and options.bounds is UNBOUNDED:  # as reading a table sets them
        asked.remove("bounds")
    if options.adaptive is not None:
        asked |= {f"adaptive.{part}" for part in ADAPTIVE_PARTS if getattr(options.adaptive, part) is not None}
        asked |= {"adaptive.backward"} if options.adaptive.backward else set()
    if getattr(options.threat, "placement", None) == "random":
        asked.add("a random placement")
    if isinstance(options.defenses, list | tuple) and any(
        getattr(each, "rounds_input", 0) for each in options.defenses
    ):
        asked.add("a stage that rounds pixels")
    return {
        "threat": ConstrainedChanges if on_table else type(options.threat),
        "threat_name": options.threat.name,
        "asked": frozenset(asked),
        "attack": type(options.attack) if isinstance(options.attack, Attack) and not frozen else None,
        "frozen": frozen,
        "effort": options.effort,
        "has_classes": options.criterion is None or options.criterion.has_classes,
    }


@dataclass(frozen=True, eq=False)
class Audit:
    options: Options  # with its models loaded
    case: Case  # that is searched
    planner: Callable[[Facts], Plan]
    deployment: Deployment | None = None  # what judges in the case's place
    surrogate: Target | None = None
    calibrated_on: int = 0  # the rows from which a detector got its threshold
    fitting: "Audit | None" = None  # of the rows that a universal perturbation is fitted on
    # These come with the diagnosis.
    diagnosis: Diagnosis | None = None
    diagnosed_rows: Tensor | None = None
    arithmetic: Arithmetic = field(default_factory=Arithmetic)
    universal: UniversalFits | None = None

    @cached_property
    def facts(self) -> Facts:
        judge = self.judged.target
        return Facts.of(
            self.case,
            **asked_facts(self.options),
            has_gradients=self.has_gradients or self.diagnosis is None,
            views=self._views(),
            has_stand_in=self._has_stand_in(),
            needs_company=self.in_ordinary_batches is not self.case,
            judge_is_random=judge.random,
            remote=judge.traits.remote,
            is_chain=any(layer.runs != "training" for layer in parts.layers(self.options.model)),
            judged_elsewhere=self.deployment is not None,
            jpeg_uploads=judge.traits.uploads == "jpeg",
            image_files=self._has_image_files(),
        )

    @cached_property
    def plan(self) -> Plan:
        return self.planner(self.facts)

    @property
    def judged(self) -> Case:
        return self.case if self.deployment is None else self.deployment.service

    @property
    def attack(self) -> Attack | None:
        """The named attack that decides the figures."""
        named = self.options.attack
        return named if isinstance(named, Attack) and not self.facts.frozen else None

    @property
    def adaptive(self) -> Adaptive:
        return self.options.adaptive or Adaptive()

    @property
    def effort(self) -> Effort:
        effort = EFFORTS[self.options.effort]
        return replace(effort, name=CoreV1.name, table=FROZEN_TABLE_EFFORT) if self.facts.frozen else effort

    @property
    def recipe(self) -> str:
        if isinstance(self.options.attack, Attack):
            return self.options.attack.recipe_name()
        return f"{self.case.threat.recipe}/{self.options.effort}"

    @property
    def has_gradients(self) -> bool:
        return self.diagnosis is not None and self.diagnosis.after is not None and not self.diagnosis.after.missing

    @property
    def gradient_is_exact(self) -> bool:
        """Whether the model's outputs bear the gradient out, as repaired, and nothing of a defence could bend it."""
        diagnosis = self.diagnosis
        if diagnosis is None or diagnosis.after is None or Through.PROXY in self._views():
            return False
        return (diagnosis.after.agreement or 0) >= EXACT and not (diagnosis.features or diagnosis.fitted)

    @cached_property
    def provers(self) -> list[Prover]:
        return [prover(self.effort) for prover in self.plan.of_kind(Prover)]  # type: ignore[type-abstract]

    @cached_property
    def supplied_repairs(self) -> list[Repair]:
        return supplied_repairs(self.case, self.adaptive.backward)

    @cached_property
    def in_ordinary_batches(self) -> Case:
        """The case for the diagnosis and the bulk of the search. It differs where each row needs a fixed company."""
        target = self.case.target
        is_dear = LEAST_COMPANY <= target.batching.rows_per_query <= target.batch_size
        by_default = self.options.attack is None and IN_A_BALL in self.case.threat.searches
        if not (is_dear and by_default and target.access == "gradients"):
            return self.case
        batching = replace(target.batching, company=None, company_rows=())
        return replace(self.case, target=replace(target, batching=batching))

    def oracle(self, log: Log) -> Target:
        """The view that searches query. A trick in it that fails is noted in the `log`."""
        diagnosis, plain = self.diagnosis, self.in_ordinary_batches.target
        if diagnosis is None:
            return self.case.target
        if diagnosis.oracle is plain or diagnosis.after is None:
            return diagnosis.oracle
        is_repaired = bool(diagnosis.repairs) or isinstance(diagnosis.oracle, Guided)
        trick = "the repaired gradient" if is_repaired else "the searches' view of the model"
        return Guarded(diagnosis.oracle, plain, log, trick, is_needed=is_repaired)

    def by_default(self) -> "Audit":
        """The same audit with the default searches alone."""
        variant = replace(self, options=replace(self.options, attack=None, surrogate=None), surrogate=None)
        vars(variant)["in_ordinary_batches"] = self.in_ordinary_batches  # as it was diagnosed
        return variant

    def with_diagnosis(self, diagnosis: Diagnosis, **others: Any) -> "Audit":
        variant = replace(self, diagnosis=diagnosis, **others)
        vars(variant)["in_ordinary_batches"] = self.in_ordinary_batches  # views of it are told apart by identity
        return variant

    def of_service(self) -> "Audit":
        """An audit of what judges, through its answers alone."""
        options = replace(self.options, surrogate=None, adaptive=None, attack=None)
        if self.facts.frozen:
            options = replace(options, attack=self.options.attack)
        return Audit(options, self.judged, self.planner, diagnosis=Diagnosis(self.judged.target))

    def _views(self) -> frozenset[Through]:
        if self.diagnosis is None:
            return frozenset(Through)
        target = self.case.target
        has_scores = not target.reader.labels_only and target.access != "labels"
        needs_leads = target.random or self.in_ordinary_batches is not self.case or self.diagnosis.is_glance
        leads = self.diagnosis.own is not None and needs_leads
        there = {
            Through.GRADIENT: self.has_gradients,
            Through.PROXY: bool(self.diagnosis.proxies) or leads,
            Through.SURROGATE: self.surrogate is not None,
            Through.DIFFERENCES: has_scores and self.case.space.features <= FEW_FEATURES,
            Through.SMOOTHED_DIFFERENCES: has_scores,
            Through.SCORES: has_scores,
            Through.LABELS: True,
        }
        return frozenset(through for through, is_there in there.items() if is_there)

    def _has_stand_in(self) -> bool:
        diagnosis = self.diagnosis
        if diagnosis is None:
            return True
        return self.case.target.access == "gradients" and (diagnosis.masked or not self.gradient_is_exact)

    def _has_image_files(self) -> bool:
        """Whether the rows are image files on their own range, under a threat in which a rounded example can stay."""
        case, space = self.judged, self.judged.space
        if not case.inputs.data.from_image_files or self.options.uploads or case.threat.hidden_variables:
            return False
        whole_range = bool((space.lower == 0).all() and (space.upper == 255 / case.inputs.divisor).all())
        return whole_range and space.levels in (None, EIGHT_BIT_LEVELS)
