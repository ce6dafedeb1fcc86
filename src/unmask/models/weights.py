"""Load weights into a module from a checkpoint as people save it: nested under a key, or with prefixes on its names."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from unmask.data.torch_files import NeedsUnpickling, read_torch_file
from unmask.errors import InputError, first_line

WRAPPERS = {"module", "_orig_mod"}  # what DataParallel and torch.compile put into the names
COUNTERS = ("num_batches_tracked", "n_averaged")  # buffers that no answer depends on
DEEPEST = 4
SHOWN = 3

State = dict[str, Tensor]


def load_weights(model: Any, given: str, *, allow_pickle: bool) -> nn.Module:
    """Load FILE, or with FILE:PART only the tensors whose keys and names begin with that dotted path."""
    if not isinstance(model, nn.Module):
        raise InputError(f"weights need a torch module, but the model is a {type(model).__name__}: leave them out")
    file, _, part = given.rpartition(":")
    path, part = (Path(file), part) if not Path(given).exists() and Path(file).is_file() else (Path(given), "")
    states = dict(_states(_contents(path, allow_pickle), ""))
    if not states:
        raise InputError(f"{path} holds no named tensors: give a file with the model's state_dict")
    if part and not (parts := _within(states, part)):
        raise InputError(f"{path} has no part {part!r}, only {_first([*filter(None, states)] or [*states['']])}")
    states, own = parts if part else states, model.state_dict()
    fitting = {key: found for key, state in states.items() if (found := _renamed(state, own)) is not None}
    if not fitting:
        raise _mismatch(path, states, own)
    (key, weights), *others = fitting.items()
    if differing := [name for name, other in others if not _same(weights, other)]:
        raise InputError(
            f"{path} holds different weights for this model under {key!r} and {differing[0]!r}: "
            f"choose those that are served, as in {path.name}:{differing[0]}"
        )
    try:
        model.load_state_dict(own | weights)
    except RuntimeError as error:
        shapes = " ".join(str(error).partition("\n")[2].split("\n")[0].split())
        advice = "build the model as it was trained, as with --model-args num_classes=10"
        raise InputError(f"{path} does not fit ({shapes}): {advice}") from error
    return model


def _contents(path: Path, allow_pickle: bool) -> Any:
    if not path.is_file():
        raise InputError(f"{path} does not exist: check the path")
    try:
        return read_torch_file(path, allow_pickle=allow_pickle)
    except NeedsUnpickling as error:
        raise InputError(
            f"{path} holds a {error}, whose loading can run code: add --allow-pickle if you trust the file"
        ) from error
    except Exception as error:  # each library has its own
        raise InputError(
            f"{path} cannot be loaded ({first_line(error)[:200]}): give a whole file from torch.save or safetensors"
        ) from error


def _states(contents: Any, key: str, depth: int = 0) -> Iterator[tuple[str, State]]:
    """Each dict of named tensors in a checkpoint, with the dotted path of keys that leads to it."""
    contents = contents.state_dict() if isinstance(contents, nn.Module) else contents
    entries = {} if depth > DEEPEST else dict(enumerate(contents)) if isinstance(contents, list | tuple) else contents
    if isinstance(entries, Mapping):
        if state := {name: own for name, own in entries.items() if isinstance(name, str) and isinstance(own, Tensor)}:
            yield key, state
        for name, inner in entries.items():
            yield from _states(inner, f"{key}.{name}".lstrip("."), depth + 1)


def _within(states: dict[str, State], part: str) -> dict[str, State]:
    chosen = {
        key: {name: own for name, own in state.items() if f"{key}.{name}".lstrip(".").startswith(f"{part}.")}
        for key, state in states.items()
    }
    return {key: state for key, state in chosen.items() if state}


def _plain(name: str) -> str:
    return ".".join(step for step in name.split(".") if step not in WRAPPERS)


def _needed(own: State, found: State) -> list[str]:
    """The model's names that have no tensor yet. Tied weights are often saved once."""
    tied = {own[name].data_ptr() for name in found if isinstance(own[name], Tensor)}
    absent = (name for name, value in own.items() if name not in found and isinstance(value, Tensor))
    return [name for name in absent if not name.endswith(COUNTERS) and own[name].data_ptr() not in tied]


def _readings(state: State, own: State) -> Iterator[tuple[State, list[str]]]:
    """For each prefix that the names may have: the tensors under the model's names, and the names left over."""
    yield {name: state[name] for name in state if name in own}, [name for name in state if name not in own]
    spelt = {_plain(name): name for name in own}
    for depth in range(DEEPEST):
        for prefix in dict.fromkeys("".join(f"{step}." for step in _plain(name).split(".")[:depth]) for name in state):
            under = {name: spelt.get(_plain(name)[len(prefix) :]) for name in state if _plain(name).startswith(prefix)}
            if found := {ours: state[name] for name, ours in under.items() if ours}:
                yield found, [name for name in state if not under.get(name) and not name.endswith(COUNTERS)]


def _renamed(state: State, own: State) -> State | None:
    """The tensors under the model's names, if none is lacking and none is left over."""
    return next((found for found, left in _readings(state, own) if not left and not _needed(own, found)), None)


def _same(one: State, other: State) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def _mismatch(path: Path, states: dict[str, State], own: State) -> InputError:
    readings = ((key, *reading) for key, state in states.items() for reading in _readings(state, own))
    key, found, left = max(readings, key=lambda reading: (len(reading[1]), len(states[reading[0]])))
    if lacking := _needed(own, found):
        stray = f" and has a stray {_first(left)}" * bool(left)
        return InputError(f"{path} lacks {_first(lacking)}{stray}: give weights saved from this model")
    name = next(name for name in states[key] if name not in left)
    steps = name.split(".")[: -len(_plain(next(iter(found))).split("."))]
    part = ".".join(filter(None, [key, *steps])) if steps else ""
    advice = (
        f"if the model does without them, give {path.name}:{part}" if part else "give weights saved from this model"
    )
    return InputError(f"{path} has a stray {_first(left)}: {advice}")


def _first(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:SHOWN])) + f" and {len(names) - SHOWN} more" * (len(names) > SHOWN)
