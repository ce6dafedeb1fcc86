"""Gather the identity of an audit whose models are open. `resume/identity.py` says what that is for."""

from typing import Any

import torch

from unmask.core.case import Case
from unmask.engine.audit import Audit
from unmask.engine.domain import Domain
from unmask.engine.options import Options
from unmask.engine.resume.identity import digests, option_digests
from unmask.errors import InputError, ServiceError
from unmask.options import Binds
from unmask.record import Identity
from unmask.targets.fingerprint import parameters_of, weights_hash
from unmask.targets.settings import settings_of
from unmask.threats.tables.threat_file import TableThreat

PART_WAY = 0.3  # from a row to a corner of the bounds


def identity_of(audit: Audit, domain: Domain, names: tuple[str, str | None], settings: dict[str, str]) -> Identity:
    """`names` are those of the judge and of any wrapper, and `settings` those of the models."""
    judge_name, wrapper_name = names
    options = audit.options
    judge, searched = audit.judged.target, audit.case.target
    references = {"references": audit.case.inputs.data.references}  # as given, since each model embeds them otherwise
    fingerprints = {
        "model": judge_name,
        "endpoint": judge.model.digest if judge.traits.remote else None,
        "parameters": parameters_of(judge.model),
        "classes": audit.case.classes.tolist(),
        "company": None if judge.batching.company is None else judge.batching.company_rows,
        "wrapper's name": wrapper_name,
        "wrapper": None if options.served is None else weights_hash(searched.model),
        "surrogate": options.surrogate and _joined([weights_hash(each) for each in options.surrogate]),
        **domain.fingerprints(audit),
    }
    on_table = isinstance(options.threat, TableThreat)
    return Identity(
        audit=option_digests(options) | digests(fingerprints | references),
        test=option_digests(options, Binds.BASELINE) | digests(references),
        answers=judge.repeatable_scores,
        far_answers=[] if on_table else _far_answers(audit.judged),
        settings=settings,
    )


def _joined(hashes: list[str | None]) -> str | None:
    return ", ".join(filter(None, hashes)) or None


def model_settings(options: Options) -> dict[str, str]:
    of_service = {} if options.served is None else settings_of(options.served)
    return settings_of(options.model) | {f"the service's {name}": text for name, text in of_service.items()}


def _far_answers(case: Case[Any]) -> list[float]:
    """The scores far from the data, where two models may differ that share their weights and their clean answers."""
    target, row = case.target, case.inputs[:1]
    corners = case.space.far_points(row)[-2:]
    points = case.space.nearest(torch.cat([corners, row.lerp(corners, PART_WAY)]))
    if target.random or target.traits.remote or not target.affords(10 * len(points)):
        return []
    try:
        return target.scores(points).nan_to_num(0, 0, 0)[:, :16].flatten().tolist()
    except (InputError, ServiceError):
        raise
    except Exception:  # a model may refuse rows that are far from its data
        return []
