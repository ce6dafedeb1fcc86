"""What the default gradient searches found at the audit's own budget, summed over shards."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Progress:
    attacked: int = 0
    broken_by: Counter[str] = field(default_factory=Counter)  # "plain", "square" or "smoothed"
    rough: bool = False
    late: int = 0  # rows broken in the last round that ran
    sampled: int = 0
    sample_fell: int = 0
    unbounded_tried: int = 0
    unbounded_failed: int = 0

    def shares(self) -> tuple[int, int, int, int]:
        """Rows attacked, and those first broken by plain gradients, by Square and by smoothed gradients."""
        return self.attacked, self.broken_by["plain"], self.broken_by["square"], self.broken_by["smoothed"]

    def add(self, other: "Progress") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) | value if name == "rough" else getattr(self, name) + value)
