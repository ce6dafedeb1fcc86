"""What the attacker may do."""

from unmask.threats.arrays import ArrayThreat, Norm
from unmask.threats.base import Threat
from unmask.threats.distortions.base import Distortion
from unmask.threats.distortions.elastic import Elastic
from unmask.threats.distortions.fog import Fog
from unmask.threats.distortions.gabor import Gabor
from unmask.threats.distortions.jpeg import JpegL1, JpegL2, JpegLinf
from unmask.threats.distortions.snow import Snow
from unmask.threats.lp import L0, L1, L2, Linf
from unmask.threats.space import Region, Space

DISTORTIONS: dict[str, type[ArrayThreat]] = {
    threat.name: threat for threat in (JpegLinf, JpegL2, JpegL1, Elastic, Fog, Gabor, Snow)
}
THREATS: dict[str, type[ArrayThreat]] = {threat.name: threat for threat in (Linf, L2, L1, L0)} | DISTORTIONS

__all__ = [
    "DISTORTIONS",
    "L0",
    "L1",
    "L2",
    "THREATS",
    "ArrayThreat",
    "Distortion",
    "Elastic",
    "Fog",
    "Gabor",
    "JpegL1",
    "JpegL2",
    "JpegLinf",
    "Linf",
    "Norm",
    "Region",
    "Snow",
    "Space",
    "Threat",
]
