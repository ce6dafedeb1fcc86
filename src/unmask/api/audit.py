"""The entry point."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from unmask.api import pilots
from unmask.api.ablation import ablation, share_of_cap
from unmask.api.conduct import Conduct
from unmask.api.job import Job
from unmask.api.report import Folder, Report
from unmask.api.sources import defended, model_from, suited
from unmask.attacks import Attack, CoreV1
from unmask.attacks.named import named
from unmask.data.dataset import Rows
from unmask.data.layouts import in_any_layout
from unmask.data.reading import read_data
from unmask.errors import InputError, unknown
from unmask.execution.marker import superseding
from unmask.ledger.case import Setup
from unmask.schedule.adaptive import Adaptive
from unmask.schedule.effort import PRESETS
from unmask.tabular.case import table_from
from unmask.tabular.plans import PLANS
from unmask.tabular.threat_file import TableThreat
from unmask.targets.acceleration import PRECISIONS
from unmask.targets.base import Access
from unmask.targets.model import GradientFunction
from unmask.targets.outputs import Form
from unmask.threats import Threat

_ARRAYS_ONLY = (
    *("bounds", "levels", "target_class", "attack", "surrogate", "adaptive", "binarization", "served", "uploads"),
    *("defenses", "ablate", "pilot", "keys", "size", "layout", "precision", "compile"),
)


def audit(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    threat: Threat | TableThreat,
    bounds: Any = None,
    levels: int | None = None,
    target_class: Any = None,
    rows: Rows = None,
    keys: Sequence[str] | None = None,
    size: int | Sequence[int] | None = None,
    layout: str | None = None,
    effort: str = "standard",
    attack: Attack | str | None = None,
    surrogate: Any = None,
    adaptive: Adaptive | None = None,
    repair: bool = True,
    binarization: bool = False,
    relax: bool = True,
    access: Access | None = None,
    served: Any = None,
    uploads: bool = False,
    defenses: Sequence[Any] | None = None,
    left_out: Sequence[str] = (),
    ablate: bool = False,
    reject_label: int | str | None = None,
    rejected_clean: str = "error",
    rejected_attack: str = "failure",
    weights: str | os.PathLike[str] | None = None,
    allow_pickle: bool = False,
    classes: Sequence[Any] | None = None,
    output: Form | None = None,
    output_entry: int | str | None = None,
    gradient: GradientFunction | None = None,
    keep_mode: bool = False,
    seed: int = 0,
    max_queries: int | None = None,
    pilot: int | None = None,
    daily_cap: int | None = None,
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    ray: str | None = None,
    workers: int | None = None,
    precision: str = "auto",
    compile: bool = False,
    out: Folder | None = None,
    overwrite: bool = False,
    progress: Callable[[int, int, str], None] | None = None,
) -> Report:
    """Attack a classifier, check that the attacks worked, and repair its gradient if they did not.

    Args:
        model: a torch module, an estimator, a function from a NumPy batch to scores or labels, or a name:
            `file.py:factory`, a model file, a hub model or an endpoint file.
        x, y: rows and labels; or a file, folder, Dataset or DataLoader with both; for a table, a DataFrame or file.
        threat: a norm such as `Linf`, a distortion such as `Fog` or a `TableThreat`, each with its budget.
        bounds: `(lower, upper)`, as numbers or for each feature. The default is (0, 1), with uint8 scaled to fit.
        levels: keep examples on this many even levels between the bounds, such as 256.
        target_class: also try to reach this class: one, one for each row, `"next"` or `"random"`.
        rows: a slice or list of the rows to audit.
        keys, size, layout: the arrays to read from a file, the size to give images or sounds, and how to move axes.
        effort: `"quick"`, `"standard"` or `"thorough"`.
        attack: run this one from `unmask.attacks`, or by its name, in place of the default searches.
        surrogate: a differentiable model to transfer examples from.
        adaptive: your own loss, backward pass, reparameterisation or examples.
        repair: False attacks through the gradient as it is.
        binarization: also check that the attack finds planted examples.
        relax: for a table, also give the rate with each constraint lifted, and in feature space.
        access: `"scores"` or `"labels"`, to use less than the model gives.
        served: the real service. `model` is then a local wrapper that is attacked, and the service judges.
        uploads: keep examples on 256 levels and save each as a PNG file. An endpoint for images implies it.
        defenses: stages from `unmask.defenses` to put around the model.
        left_out: layers of the real service that the model lacks, for the report to name.
        ablate: also audit the chain with each stage removed.
        reject_label: the label or class by which the model rejects an input.
        rejected_clean: a rejected clean row is an `"error"` or `"correct"`.
        rejected_attack: a rejected example is a `"failure"` of the attack or a `"success"`.
        weights: a safetensors file to load into the module.
        allow_pickle: load a model file that can run code.
        classes: the label of each output column, where labels are not column numbers.
        output: `"logits"`, `"probabilities"` or `"labels"`, if it should not be guessed.
        output_entry: which entry of a tuple or dict holds the scores.
        gradient: `(x, weights) -> gradient of sum(weights * model(x))` on NumPy arrays, for a function.
        keep_mode: leave modules in the mode that they are in, instead of eval.
        max_queries: a hard cap on the rows sent to the model. A run that meets it is returned as incomplete.
        pilot: audit this many random rows, and price an attack and a full audit.
        daily_cap: stop after sending this many rows to an endpoint, to go on later. A pilot is priced against it.
        ray, workers: run the shards on the Ray cluster at this address, or `"local"`; at most this many at once.
        precision: of gradient searches: `"full"`, `"bfloat16"`, or `"auto"` for a fixed rule. The judge keeps full.
        compile: run searches through `torch.compile`.
        out, overwrite: save to this folder as the audit goes. The same call goes on from where an earlier one stopped.
        progress: called with the rows finished, the rows in all, and the running search.

    Raises:
        InputError: for bad input. If the model raises midway, or on Ctrl-C, that exception is raised with the
            rows finished so far in its `partial_report`.
    """
    given = dict(locals())
    with superseding(None if out is None else Path(out), overwrite=overwrite):
        if effort not in PRESETS:
            raise unknown("effort", effort, PRESETS)
        if precision not in PRECISIONS:
            raise unknown("precision", precision, PRECISIONS)
        attack = named(attack) if isinstance(attack, str) else attack
        if not isinstance(attack, Attack | None) or not isinstance(adaptive, Adaptive | None):
            raise InputError(
                "attack must be a name or an instance from unmask.attacks, and adaptive an unmask.Adaptive"
            )
        if isinstance(left_out, str) or not all(isinstance(name, str) for name in left_out):
            raise InputError(f"left_out is {left_out!r}: give a list of names")
        setup = Setup(
            bounds=bounds, levels=levels, target_class=target_class, classes=classes, output=output,
            output_entry=output_entry, gradient=gradient, access=access, reject_label=reject_label,
            rejected_clean=rejected_clean, rejected_attack=rejected_attack, keep_mode=keep_mode, device=device,
            batch_size=batch_size, max_queries=max_queries, seed=seed,
        )  # fmt: skip
        conduct = Conduct(
            out=None if out is None else Path(out), overwrite=overwrite, progress=progress, ray=ray, workers=workers,
            daily_cap=daily_cap if pilot is None else None,
        )  # fmt: skip
        if isinstance(threat, TableThreat):
            from unmask.api.table_job import TableJob  # SciPy's solvers take a while to import

            _refuse_for_tables(given)
            table = table_from(x, threat._contents)
            model, model_name = model_from(model, weights=weights, allow_pickle=allow_pickle)
            table_job = TableJob(
                table=table, y=y, rows=rows, data_name=str(x) if isinstance(x, str | os.PathLike) else None,
                model_name=model_name, threat=threat, setup=setup, relax=relax, left_out=list(left_out),
                plan=PLANS[effort if attack is None else attack.name], default=None if attack is None else PLANS[effort],
            )  # fmt: skip
            with conduct.begun(setup.max_queries) as conduct:
                return conduct.finish(*table_job.run(model, conduct))
        data = read_data(x, y, rows, keys=keys, size=size, layout=layout)
        data, setup, trial = pilots.narrowed(data, setup, pilot, daily_cap)
        model, model_name = model_from(model, weights=weights, allow_pickle=allow_pickle)
        data, setup = suited(data, model, setup)
        model = defended(model, defenses, data, setup)
        other, service = (
            (None, "") if name is None else model_from(name, allow_pickle=allow_pickle) for name in (surrogate, served)
        )
        if ablate:
            setup = replace(setup, max_queries=share_of_cap(model, service[0], setup.max_queries))
        job = Job(
            data=data, model_name=model_name, threat=threat, setup=setup, preset=PRESETS[effort],
            attack=attack, surrogate=other[0], adaptive=adaptive or Adaptive(), repair=repair,
            binarization=binarization, precision=precision, compile=compile, service=service[0],
            service_name=service[1], uploads=uploads, left_out=list(left_out), pilot=trial,
        )  # fmt: skip
        with conduct.begun(setup.max_queries) as conduct:
            arranged, (report, stopped_by) = in_any_layout(
                data, lambda x: (x, replace(job, data=x).run(model, conduct))
            )
            if ablate and stopped_by is None:
                report.ablation, stopped_by = ablation(replace(job, data=arranged), model, conduct)
            return conduct.finish(report, stopped_by)


def _refuse_for_tables(given: dict[str, Any]) -> None:
    for name in _ARRAYS_ONLY:
        value, default = given[name], (audit.__kwdefaults__ or {})[name]
        frozen = name == "attack" and getattr(value, "name", value) == CoreV1.name
        if value is not default and not (isinstance(value, str) and value == default) and not frozen:
            raise InputError(f"{name} does not apply to a table, whose threat file says what counts: leave it out")
