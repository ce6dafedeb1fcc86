"""The typed, versioned contents of report.json. Everything that is shown to a person is rendered from this.

A `Record` holds an audit's verdict, figures and findings as plain data, so a stored report can be drawn again, gated
or compared without the model. It is made of `Part`s (base.py), which are Pydantic models that allow no NaN or infinity.

This file has the parts that any audit may have, tables.py those for a table, properties.py those for VNN-LIB,
scenes.py those for boxes and masks, and claims.py those for a claimed figure. invocation.py says how an audit was
asked for. comparison.py, plan.py and uar.py hold the records of other commands, and
recipes.py says which recipes' results can be set side by side.

Users keep their reports, so a field is never renamed or given another meaning. A new figure is a field with a default,
which lets earlier reports open. After adding one, run `scripts/schema` to bring the published schema up to date.
"""

from typing import Any, Literal

from pydantic import model_serializer

from unmask.record.base import Part
from unmask.record.claims import Evaluation, EvaluationFault, JudgedClaim
from unmask.record.invocation import Invocation
from unmask.record.properties import PropertyResult
from unmask.record.scenes import DetectionFigures, SegmentationFigures
from unmask.record.tables import TableFigures

SCHEMA_VERSION = 1

Severity = Literal["error", "warning", "note"]
Verdict = Literal["consistent", "masked", "inconclusive"]
Status = Literal["passed", "failed", "not run", "not applicable", "needs judgement"]
Kind = Literal["shattered", "stochastic", "vanishing", "exploding", "wrong"]
Phase = Literal["training", "inference", "both"]
StageKind = Literal["preprocessor", "postprocessor", "detector", "transformer", "trainer"]
Interval = tuple[float, float]
DoubtBasis = Literal["gradient", "stand-in", "untested stand-in", "queries", "grid", "none"]


class Finding(Part):
    code: str
    severity: Severity
    message: str
    file: str | None = None
    line: int | None = None
    source: str | None = None  # the text of that line
    node: str | None = None  # in an exported graph, which has no lines
    kind: Kind | EvaluationFault | None = None  # of a fault in the gradients, or in the claimant's attack
    repair: str | None = None
    diff: str | None = None  # a unified diff that makes the repair, where that is a change to this one line


class Check(Part):
    """One item of the checklist."""

    name: str
    question: str
    status: Status
    detail: str = ""
    numbers: dict[str, float] = {}


class ThreatModel(Part):
    name: str
    eps: float
    bounds: tuple[float | None, float | None]  # the widest; None is no bound
    per_feature_bounds: bool  # bounds.npz has them
    levels: int | None
    targeted: bool
    unit: str
    digest: str | None = None  # of a table's threat file, or of the bounds for each feature and the target classes
    settings: dict[str, Any] = {}  # of a threat that has more than a budget
    universal: bool = False  # one perturbation serves all rows


class ChosenCriterion(Part):
    """The criterion that the user chose, with its settings."""

    name: str
    settings: dict[str, Any]
    references: str | None = None  # the hash of the embeddings in references.npz


class Subject(Part):
    """What was audited, and how it was read."""

    model: str
    data: str | None
    shape: tuple[int, ...]
    dtype: str
    classes: list[int] | list[str]
    output: Literal["logits", "probabilities", "labels"]
    output_entry: int | str | None
    declared_output: Literal["logits", "probabilities", "labels"] | None = None  # before any postprocessor
    mode: Literal["eval", "kept"] | None  # None where the model is no torch module
    scaled_from_uint8: bool
    reading: dict[str, Any] = {}  # the keys, size, layout and labels that the data were read with
    model_args: dict[str, Any] = {}  # that the model which was searched was built with
    stub_imports: list[str] = []  # the packages that it was built without
    normalisation: tuple[list[float], list[float]] | None = None  # the mean and deviation that were put in front of it
    class_names: dict[str, str] = {}  # of the numbered classes that occur in rows.csv, where they are known


class Hashes(Part):
    weights: str | None  # None for a plain function
    data: str
    rows: str


class Identity(Part):
    """What tells this audit from another, beyond the record's own fields. Each digest stands under an option's name."""

    audit: dict[str, str] = {}  # must be the same for an audit to resume or replace this one
    test: dict[str, str] = {}  # must be the same in a baseline, which is about another model
    answers: list[float] = []  # the model's scores on the first rows, since its weights may not show
    far_answers: list[float] = []  # and on a few points far from the data
    settings: dict[str, str] = {}  # of a local model's code and plain attributes, by their names


class Checksums(Part):
    """Checksums of the results in report.json and in rows.csv, by which an edit shows."""

    report: str
    rows: str


class Counts(Part):
    evaluated: int
    clean_wrong: int
    broken: int
    robust: int
    unevaluated: int
    doubtful: int | None = None  # robust rows that a stronger search may well break; None before unmask 0.3
    proved: int | None = None  # among the other robust rows; None unless proofs were asked for
    clean_rejected: int | None = None  # these two only where the model can reject
    attack_rejected: int | None = None

    @property
    def attacked(self) -> int:
        """The rows that were right before any attack."""
        return self.broken + self.robust

    @property
    def open(self) -> int:
        """The rows that were neither broken nor proved safe."""
        return self.robust - (self.proved or 0)

    @model_serializer
    def _only_counts(self) -> dict[str, int]:
        return {name: count for name, count in self if count is not None}


class Intervals(Part):
    """95% Wilson intervals."""

    clean_accuracy: Interval | None
    robust_accuracy: Interval | None
    attack_success_rate: Interval | None


class Sizes(Part):
    """The sizes of the smallest examples, over rows that were right to begin with. None is undefined."""

    rows: int
    found: int  # rows with an example of any size
    mean: float | None  # over `found`
    median: float | None  # over `rows`, with failures as infinite; None if that is infinite
    mean_within_budget: float | None  # over broken rows
    median_within_budget: float | None


class CurvePoint(Part):
    eps: float
    robust_accuracy: float
    light: bool = False  # known from the sizes of examples alone, without a search at this budget
    doubtful: float | None = None  # the part of that accuracy which is in doubt


class Cost(Part):
    forward: int
    backward: int
    queries: int
    seconds: float
    in_model: float | None = None  # the share of them in the models' passes, unless those ran on a cluster


class Effort(Part):
    """Passes spent on each row that was not broken, and on one that was."""

    level: str
    least_forward: int | None
    median_forward: float | None
    least_backward: int | None
    median_backward: float | None
    broken_in_last_round: int  # above 0, new breaks were still arriving when the search ended
    sampled: int  # rows far from breaking that were drawn for the full search
    sample_broken: int
    median_to_break: float | None = None  # forward passes of a broken row, until the searches at the budget ended


class Arithmetic(Part):
    """How searches ran the model. The judge always runs it as it was given."""

    precision: Literal["full", "bfloat16"] = "full"
    channels_last: bool = False
    fused: bool = False  # some or all of its layers ran as merged kernels
    compiled: bool = False
    agreement: float | None = None  # the mean cosine between the gradients so computed and the model's own
    refused: dict[str, str] = {}  # why an option was dropped


class Batches(Part):
    """How rows were sent to a model that cannot take them as they come."""

    least_rows: int  # smaller batches were filled up with copies of their rows
    most_rows: int | None
    # Rows of the data. Each query was a batch of these, in this order, and then the one row whose answer was read.
    company: list[int] | None


class CrossCheck(Part):
    """What the default searches made of the rows that a named attack left standing. The figures leave it out."""

    broken: list[int]
    unchecked: int  # rows that they did not search in full


class AttackRun(Part):
    """All runs of one search with one set of settings at one budget."""

    name: str
    access: str
    settings: dict[str, Any]
    eps: float | None  # None for a search without a budget
    purpose: str
    rows: int = 0  # attempts, so a row counts once for each run on it
    broke: int = 0  # rows that it was first to break within the audit's budget
    forward: int = 0
    backward: int = 0


class StageAccount(Part):
    """What became of one stage that suits the threat."""

    name: str
    ran: bool
    reason: str = ""  # why it did not


class Targeted(Part):
    rows: int  # right to begin with, and not of the target class
    hits: int
    hit_rate: float | None
    interval: Interval | None


class UniversalFit(Part):
    """One perturbation for all rows, which perturbation.npz holds. The figures are those of the other rows."""

    fitted_rows: int
    # For a patch that lands at random: its mean success over this many further landings on each right row.
    landings: int | None = None
    success_rate: float | None = None
    interval: Interval | None = None


class Rate(Part):
    """The attack's success at one way of being wrong, such as one label or impersonation."""

    name: str
    rows: int  # to which it applies, and that were right in this way to begin with
    broken: int
    rate: float | None
    interval: Interval | None
    has_examples: bool = False  # label_examples.npz holds one for each broken row


class Resent(Part):
    """The share of rows on which a random model is wrong at least once, if an input is sent so many times."""

    sends: int
    clean: float
    attacked: float


class Expected(Part):
    """The mean share of fresh draws on which a random model is right, with intervals over rows."""

    draws: int
    clean_accuracy: float
    robust_accuracy: float
    clean_interval: Interval
    robust_interval: Interval
    resent: Resent | None = None


class Profile(Part):
    """The mean margin along a search's direction. Below 0 the model is wrong."""

    label: str
    steps: list[float]  # as shares of the probing budget
    margins: list[float]


class Claim(Part):
    """What stock PGD reports on the unrepaired model, beside what the audit found on the same rows."""

    attack: str
    rows: int
    clean_accuracy: float
    claimed_accuracy: float | None  # None where it cannot run, since no gradient arrives
    audited_accuracy: float
    curve: list[CurvePoint]
    at_least: bool = False  # it ran only on some of the broken rows, and is taken to break the others


class Repair(Part):
    """How a fault in the gradients was repaired, and what it hid. The findings name the lines at fault."""

    applied: list[str]
    claim: Claim | None = None
    profiles: list[Profile] = []


class Binarization(Part):
    rows: int
    found: int  # planted examples that the attack found
    found_by_noise: int


class Layer(Part):
    """A stage of the chain. The figures cover it unless it runs in training alone."""

    name: str
    kind: StageKind
    runs: Phase
    settings: dict[str, Any]


class Outcomes(Part):
    correct: int
    wrong: int
    rejected: int


class Threshold(Part):
    """What another threshold would give against the examples found. Only the audited one had a search of its own."""

    threshold: float  # with several detectors, a shift of all their thresholds
    audited: bool
    false_positive_rate: float
    detection_rate: float | None
    robust_accuracy: float


class Rejection(Part):
    clean_counts_as: str
    attack_counts_as: str
    reject_label: int | str | None = None
    clean: Outcomes
    attacked: Outcomes
    false_positive_rate: float | None  # over evaluated rows
    detection_rate: float | None  # over rows that were right and accepted, and that an attack made anything else
    broken_ignoring_detector: int | None = None  # by attacks on the classifier alone
    thresholds: list[Threshold] = []


class Served(Part):
    """How far a local wrapper, which was attacked, agrees with the service, which judged."""

    wrapper: str
    rows_compared: int
    rows_agreeing: int
    broken_on_wrapper: int
    broken_on_both: int
    broken_on_service_only: int = 0
    searched_on_wrapper_only: int = 0  # unbroken rows that were not searched in full on the service itself


class Ablated(Part):
    """The same audit with a stage removed."""

    without: str
    verdict: Verdict | None = None
    counts: Counts | None = None
    clean_accuracy: float | None = None
    robust_accuracy: float | None = None
    refused: str | None = None  # why the model cannot be audited without it


class Spending(Part):
    """What the queries bought, where the model that judges gives no gradients."""

    allowed: int | None  # in all rounds; None without a cap
    on_attack: int  # by the searches at the budget, failed ones included
    broken_by: list[tuple[int, int]]  # so many queries, so many rows


class Pilot(Part):
    """What a few random rows say about the price of an attack and of a full audit."""

    of_rows: int
    queries: int  # of the searches at the budget, failed ones included
    queries_per_success: float | None
    median_queries_to_break: float | None
    audit_queries: int  # for all rows; without gradients, the cap to set
    daily_cap: int | None
    successes_per_day: float | None
    audit_days: float | None


class EightBit(Part):
    """The broken rows that also have an example in whole 8-bit levels, which the folder holds as a PNG file."""

    rows: list[int]
    robust_accuracy: float | None  # against an attacker who must upload such a file


class Picture(Part):
    """One line of the gallery. The images are PNG files in base 64."""

    row: int
    label: str
    predicted: str
    size: float
    magnification: float
    input: str
    example: str
    difference: str
    sounds: tuple[str, str, str] | None = None  # the same three as WAV files in base 64


class Cover(Part):
    """What the top of the page says about the audit. None of it is a result."""

    date: str | None = None  # of the day on which the audit ended, in UTC
    title: str | None = None
    client: str | None = None
    note: str | None = None


class Record(Part):
    schema_version: int = SCHEMA_VERSION
    verdict: Verdict
    complete: bool
    threat: ThreatModel
    criterion: ChosenCriterion | None = None  # None where the top score decides
    access: Literal["gradients", "scores", "labels"]
    setting: Literal["lab", "endpoint", "served"] = "lab"  # who judged: a local model, or the service itself
    recipe: str
    adaptive: list[str]  # what the user supplied for this defence; empty if no adaptive attack ran
    counts: Counts
    doubt_basis: DoubtBasis | None = None  # the evidence by which most of the doubtful rows were judged
    unfinished: int | None = None  # the unevaluated rows that were seen to be right before any attack
    clean_accuracy: float | None
    robust_accuracy: float | None
    proved_accuracy: float | None = None  # a floor under the robust accuracy
    attack_success_rate: float | None
    intervals: Intervals
    sizes: Sizes
    targeted: Targeted | None = None
    rates: list[Rate] = []
    universal: UniversalFit | None = None
    expected: Expected | None = None
    findings: list[Finding]
    repair: Repair | None = None
    claim: JudgedClaim | None = None
    evaluation: Evaluation | None = None
    binarization: Binarization | None = None
    cross_check: CrossCheck | None = None
    narrow: list[int] = []  # rows that count as robust, although an example fooled the model too narrowly to replay
    untuned: list[int] = []  # rows that count as robust, although a JPEG file that is tuned for them may break them
    layers: list[Layer] = []
    left_out: list[str] = []  # layers of the real service that the user says are not in the model
    rejection: Rejection | None = None
    served: Served | None = None
    ablation: list[Ablated] = []
    pilot: Pilot | None = None
    table: TableFigures | None = None
    properties: list[PropertyResult] = []  # where the rows are properties in VNN-LIB
    detection: DetectionFigures | None = None
    segmentation: SegmentationFigures | None = None
    uploads: bool = False  # the folder has each example as an image file
    upload_type: Literal["png", "jpeg"] = "png"  # of those files; a JPEG file is measured as it decodes too
    eight_bit: EightBit | None = None  # for rows that came as image files
    checks: list[Check]
    curve: list[CurvePoint]
    attacks: list[AttackRun]
    stages: list[StageAccount] = []  # empty in the reports of unmask 0.1 and 0.2
    effort: Effort
    cost: Cost
    spending: Spending | None = None
    subject: Subject
    hashes: Hashes
    identity: Identity | None = None  # None in the reports of unmask 0.1 and 0.2
    invocation: Invocation | None = None  # None in the reports of unmask 0.1 and 0.2
    seed: int
    device: str
    batch_size: int
    batches: Batches | None = None
    arithmetic: Arithmetic = Arithmetic()
    versions: dict[str, str]
    gallery: list[Picture] = []
    cover: Cover = Cover()
    checksums: Checksums | None = None  # None in the reports of unmask 0.1
