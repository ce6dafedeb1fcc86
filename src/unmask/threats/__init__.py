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
from unmask.threats.patch import Patch
from unmask.threats.space import Region, Space
from unmask.threats.spatial import Spatial

DISTORTIONS: dict[str, type[ArrayThreat]] = {
    threat.name: threat for threat in (JpegLinf, JpegL2, JpegL1, Elastic, Fog, Gabor, Snow)
}
# Under these a plain ascent is a fair attack, so the named attacks, training and UAR take them.
SMOOTH_THREATS: dict[str, type[ArrayThreat]] = {threat.name: threat for threat in (Linf, L2, L1, L0)} | DISTORTIONS
THREATS = SMOOTH_THREATS | {threat.name: threat for threat in (Patch, Spatial)}

__all__ = [
    "DISTORTIONS",
    "L0",
    "L1",
    "L2",
    "SMOOTH_THREATS",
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
    "Patch",
    "Region",
    "Snow",
    "Space",
    "Spatial",
    "Threat",
]
