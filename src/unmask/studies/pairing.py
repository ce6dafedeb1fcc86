"""Whether two audits measured the same thing."""

from unmask.record import Record

ROWS, THREAT = "other rows", "another threat"


def differences(one: Record, other: Record) -> list[str]:
    """Each follows "it has"."""
    pairs: dict[str, list[object]] = {
        ROWS: [(record.hashes.data, record.hashes.rows) for record in (one, other)],
        THREAT: [record.threat.model_dump(exclude={"unit"}) for record in (one, other)],
        f"another recipe ({other.recipe}, not {one.recipe})": [record.recipe for record in (one, other)],
        f"other adaptive attacks ({_help(other)}, not {_help(one)})": [_help(record) for record in (one, other)],
        f"other access ({other.access}, not {one.access})": [record.access for record in (one, other)],
    }
    return [name for name, (ours, theirs) in pairs.items() if ours != theirs]


def _help(record: Record) -> str:
    return " and ".join(sorted(record.adaptive)) or "none"
