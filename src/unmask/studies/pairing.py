"""Whether two audits measured the same thing."""

from unmask.record import Record
from unmask.record.recipes import current

ROWS, THREAT = "other rows", "another threat"


def differences(one: Record, other: Record) -> list[str]:
    """The ways in which `other` was measured differently, each worded to follow "it has"."""
    adaptive = [" and ".join(sorted(record.adaptive)) or "none" for record in (one, other)]
    pairs: dict[str, list[object]] = {
        ROWS: [(record.hashes.data, record.hashes.rows) for record in (one, other)],
        THREAT: [record.threat.model_dump(exclude={"unit"}) for record in (one, other)],
        "another criterion": [own.criterion and (own.criterion.name, own.criterion.settings) for own in (one, other)],
        f"another recipe ({other.recipe}, not {one.recipe})": [current(one.recipe), current(other.recipe)],
        f"other adaptive attacks ({adaptive[1]}, not {adaptive[0]})": [*adaptive],
        f"other access ({other.access}, not {one.access})": [one.access, other.access],
    }
    return [name for name, (ours, theirs) in pairs.items() if ours != theirs]
