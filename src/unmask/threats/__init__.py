"""What the attacker may do."""

from unmask.threats.base import Threat
from unmask.threats.lp import L0, L1, L2, Linf
from unmask.threats.space import Region, Space

THREATS: dict[str, type[Threat]] = {threat.name: threat for threat in (Linf, L2, L1, L0)}

__all__ = ["L0", "L1", "L2", "THREATS", "Linf", "Region", "Space", "Threat"]
