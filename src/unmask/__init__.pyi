from . import attacks, defenses
from .claims.lint import lint
from .criteria.threshold import Threshold
from .engine.audit import audit
from .engine.verify import verify
from .errors import InputError, ServiceError
from .report.report import Report
from .schedule.adaptive import Adaptive
from .studies.calibration import calibrate
from .studies.compare import compare
from .studies.gate import gate
from .studies.plan import plan
from .studies.train import train
from .studies.uar import UarReport, uar
from .threats import L0, L1, L2, Elastic, Fog, Gabor, JpegL1, JpegL2, JpegLinf, Linf, Snow
from .threats.tables.draft import draft_threat
from .threats.tables.threat_file import TableThreat
from .version import __version__ as __version__
