"""Audit claims of adversarial robustness.

report = unmask.audit(model, x, y, threat=unmask.Linf(8 / 255))
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unmask.version import __version__ as __version__

if TYPE_CHECKING:
    from unmask import attacks, defenses
    from unmask.engine.audit import audit
    from unmask.threats.tables.draft import draft_threat
    from unmask.claims.lint import lint
    from unmask.report.report import Report
    from unmask.studies.train import train
    from unmask.engine.verify import verify
    from unmask.errors import InputError, ServiceError
    from unmask.schedule.adaptive import Adaptive
    from unmask.studies.calibration import calibrate
    from unmask.studies.compare import compare
    from unmask.studies.gate import gate
    from unmask.studies.plan import plan
    from unmask.studies.uar import UarReport, uar
    from unmask.threats.tables.threat_file import TableThreat
    from unmask.threats import L0, L1, L2, Elastic, Fog, Gabor, JpegL1, JpegL2, JpegLinf, Linf, Snow

__all__ = [
    "L0",
    "L1",
    "L2",
    "Adaptive",
    "Elastic",
    "Fog",
    "Gabor",
    "InputError",
    "JpegL1",
    "JpegL2",
    "JpegLinf",
    "Linf",
    "Report",
    "ServiceError",
    "Snow",
    "TableThreat",
    "UarReport",
    "attacks",
    "audit",
    "calibrate",
    "compare",
    "defenses",
    "draft_threat",
    "gate",
    "lint",
    "plan",
    "train",
    "uar",
    "verify",
]

# Loaded on first use, so that `unmask --help` does not wait for torch.
_HOMES = {
    "audit": "api.audit",
    "draft_threat": "api.draft",
    "TableThreat": "tabular.threat_file",
    "lint": "api.lint",
    "Report": "api.report",
    "train": "api.train",
    "uar": "studies.uar",
    "UarReport": "studies.uar",
    "calibrate": "studies.calibration",
    **{name: f"studies.{name}" for name in ("compare", "gate", "plan")},
    "verify": "api.verify",
    "InputError": "errors",
    "ServiceError": "errors",
    "Adaptive": "schedule.adaptive",
    **dict.fromkeys(["L0", "L1", "L2", "Linf"], "threats"),
    **dict.fromkeys(["JpegLinf", "JpegL2", "JpegL1", "Elastic", "Fog", "Gabor", "Snow"], "threats"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("attacks", "defenses"):
            return import_module(f"unmask.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'unmask' has no attribute {name!r}")
        return getattr(import_module(f"unmask.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
