"""Attacks by the names that the command line uses."""

from dataclasses import fields, replace

from unmask import attacks
from unmask.attacks import APGD, Attack
from unmask.errors import InputError, unknown

_CLASSES = [getattr(attacks, name) for name in attacks.__all__ if name not in ("Attack", "AttackResult")]
NAMED: dict[str, Attack] = {
    **{attack.name: attack() for attack in _CLASSES},
    **{f"apgd-{loss}": APGD(loss=loss) for loss in ("ce", "dlr", "targeted", "margin")},
}


def named(name: str, **settings: float | None) -> Attack:
    """Returns the attack with its defaults, and with those of `settings` that are not None."""
    if name not in NAMED:
        raise unknown("attack", name, sorted(NAMED))
    given = {key: value for key, value in settings.items() if value is not None}
    for key in given.keys() - {field.name for field in fields(NAMED[name])}:
        raise InputError(f"{name} has no setting {key.replace('_', '-')}: leave it out")
    return replace(NAMED[name], **given)
