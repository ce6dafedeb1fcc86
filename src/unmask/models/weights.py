"""Load weights into a module from a checkpoint as people save it: nested under a key, or with prefixes on its names.

This file finds the state dict and takes the prefix off. The model's own loader then does the matching, since only
that knows what the model has renamed, and it must find nothing lacking and nothing left over.
"""

import re
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from unmask.errors import InputError, first_line
from unmask.models.checkpoints import EXTRA_STATE, State, read_states
from unmask.models.transformers_names import in_todays_names
from unmask.targets.devices import copy_of

WRAPPERS = {"module", "_orig_mod"}  # what DataParallel and torch.compile put into the names
COUNTERS = ("num_batches_tracked", "n_averaged")  # buffers that no answer depends on
LONGEST_PREFIX = 3  # in steps
MOST_TRIED = 16  # sets of weights in one checkpoint
SHOWN = 3

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Reading:
    """One state dict of a checkpoint, under the model's names where those are known."""

    key: str
    prefix: str
    entries: dict[str, Any]
    versions: dict[str, Any] | None  # of each layer, by which the model's loader reads older names
    outside: list[str]  # the tensors that do not have the prefix
    matched: int  # how many of the model's names it has


def load_weights(model: Module, given: str, *, allow_pickle: bool) -> Module:
    """The model, or a copy, with the weights of FILE. FILE:PART takes those whose names begin with that dotted path."""
    if not isinstance(model, nn.Module):
        raise InputError(f"weights need a torch module, but the model is a {type(model).__name__}: leave them out")
    file, _, part = given.rpartition(":")
    path, part = (Path(file), part) if not Path(given).exists() and Path(file).is_file() else (Path(given), "")
    readings = _likeliest(read_states(path, part, allow_pickle=allow_pickle), model)
    if len(readings) == 1:
        return _loaded(model, readings[0], path)
    fitting, refusals = list[tuple[Reading, Module]](), list[InputError]()
    for reading in readings:
        try:  # into a copy, since a load that fails may leave the model changed
            fitting.append((reading, _loaded(copy_of(model), reading, path)))
        except InputError as refusal:
            refusals.append(refusal)
        if len(fitting) > 1 and not _same(fitting[0][0].entries, fitting.pop()[0].entries):
            raise InputError(
                f"{path} holds different weights for this model under {fitting[0][0].key!r} and {reading.key!r}: "
                f"choose those that are served, as in {path.name}:{reading.key}"
            )
    if not fitting:
        raise refusals[0]
    return fitting[0][1]


def _likeliest(states: Sequence[State], model: nn.Module) -> list[Reading]:
    """The states that have any of the model's names, the fullest first. Else the largest, which it may rename."""
    names = model.state_dict(keep_vars=True).keys()
    layers = [name for name, _ in model.named_modules(remove_duplicate=False)]
    spelt = {_plain(name): name for name in [*layers, *names]}  # without wrappers -> as in the model
    readings = [_reading(state, set(names), spelt) for state in states]
    readings.sort(key=lambda reading: (-reading.matched, -len(reading.entries)))
    return [reading for reading in readings if reading.matched][:MOST_TRIED] or readings[:1]


def _plain(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in WRAPPERS)


def _reading(state: State, names: set[str], spelt: Mapping[str, str]) -> Reading:
    if state.entries.keys() <= names:
        return Reading(state.key, "", state.entries, state.versions, [], len(state.entries))
    votes = Counter({"": 0})
    for steps in (_plain(name).split(".") for name in state.entries):
        for depth in range(min(LONGEST_PREFIX + 1, len(steps))):
            if spelt.get(".".join(steps[depth:])) in names:
                votes["".join(f"{step}." for step in steps[:depth])] += 1
    prefix = min(votes, key=lambda prefix: (-votes[prefix], len(prefix)))

    def respelt(name: str) -> str:
        """The name with the wrappers that the model has, as far as it is that of one of its layers."""
        steps = _plain(name)[len(prefix) :].split(".")
        known = next(count for count in range(len(steps), -1, -1) if ".".join(steps[:count]) in spelt)
        return ".".join(filter(None, [spelt[".".join(steps[:known])], *steps[known:]]))

    def inside(name: str) -> bool:
        return f"{_plain(name)}.".startswith(prefix)

    entries = {respelt(name): value for name, value in state.entries.items() if inside(name)}
    versions = state.versions and {respelt(name): value for name, value in state.versions.items() if inside(name)}
    outside = [name for name, value in state.entries.items() if not inside(name) and _is_weight(name, value)]
    return Reading(state.key, prefix, entries, versions, outside, votes[prefix])


def _is_weight(name: str, value: Any) -> bool:
    """Whether the model must take this entry. A checkpoint may have notes, such as the epoch, among its weights."""
    return name.endswith(EXTRA_STATE) or (isinstance(value, Tensor) and not name.endswith(COUNTERS))


def _loaded(model: Module, reading: Reading, path: Path) -> Module:
    present = model.state_dict(keep_vars=True)
    entries = {name: value for name, value in reading.entries.items() if name in present or _is_weight(name, value)}
    try:
        entries = _completed(in_todays_names(model, entries), present)
        try:
            _load_strictly(model, entries, reading.versions)
        except Exception:
            if reading.versions or entries.keys() != present.keys():
                raise
            # safetensors keeps no versions, which some layers insist on. These names are those of today's.
            _load_strictly(model, entries, getattr(present, "_metadata", None))
    except Exception as error:  # the model's loader may raise anything
        raise _mismatch(path, error, reading) from error
    if reading.outside:
        part = ".".join(filter(None, [reading.key, reading.prefix.removesuffix(".")]))
        raise InputError(
            f"{path} has a stray {_first(reading.outside)}: if the model does without them, give {path.name}:{part}"
        )
    return model


def _completed(entries: dict[str, Any], present: Mapping[str, Any]) -> dict[str, Any]:
    """The entries with the counters that they lack, and with every name of a tied weight that was saved once."""
    saved = {_memory(present[name]): value for name, value in entries.items() if name in present}
    tied = {name: saved[_memory(value)] for name, value in present.items() if _memory(value) in saved}
    return {name: value for name, value in present.items() if name.endswith(COUNTERS)} | tied | entries


def _memory(value: Any) -> object:
    """What is equal for the names of one tied weight, and for no others."""
    dense = isinstance(value, Tensor) and not nn.parameter.is_lazy(value) and value.layout == torch.strided
    if dense and value.data_ptr():
        return value.data_ptr(), value.shape, value.stride()
    return id(value) if isinstance(value, Tensor) else object()


def _load_strictly(model: nn.Module, entries: dict[str, Any], versions: dict[str, Any] | None) -> None:
    state = OrderedDict(entries)
    if versions:
        vars(state)["_metadata"] = versions
    outcome = model.load_state_dict(state)
    # A model that overrides the method may have made it lenient.
    for kind in ("missing", "unexpected"):
        if names := getattr(outcome, f"{kind}_keys", None):
            raise RuntimeError(f"{kind.title()} key(s) in state_dict: " + ", ".join(f'"{name}"' for name in names))


def _same(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    ours, theirs = (
        {name: value for name, value in entries.items() if isinstance(value, Tensor) and _is_weight(name, value)}
        for entries in (one, other)
    )
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def _mismatch(path: Path, error: Exception, reading: Reading) -> InputError:
    """The refusal for an error of `load_state_dict`, which has a line for each kind of fault."""
    lines = [" ".join(line.split()) for line in str(error).splitlines()]
    lacking, stray = (
        [name for line in lines if line.startswith(start) for name in re.findall('"([^"]*)"', line)]
        for start in ("Missing key", "Unexpected key")
    )
    stray += reading.outside
    if lacking:
        also = f" and has a stray {_first(stray)}" if stray else ""
        return InputError(f"{path} lacks {_first(lacking)}{also}: give weights saved from this model")
    if len(stray) > len(reading.outside):
        return InputError(f"{path} has a stray {_first(stray)}: give weights saved from this model")
    cause = lines[1] if len(lines) > 1 and "loading state_dict" in lines[0] else first_line(error)
    advice = "build the model as it was trained, as with --model-args num_classes=10"
    return InputError(f"{path} does not fit ({cause}): {advice}")


def _first(names: Sequence[str]) -> str:
    more = f" and {len(names) - SHOWN} more" if len(names) > SHOWN else ""
    return ", ".join(map(repr, names[:SHOWN])) + more
