"""Find the state dicts in a checkpoint, in a time that grows with the file's size alone."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from unmask.data.torch_files import NeedsUnpickling, read_torch_file
from unmask.errors import InputError, first_line

DEEPEST = 4
LONGEST_NAME = 1000
EXTRA_STATE = "_extra_state"  # ends the name under which a layer saves whatever is no tensor


class State(NamedTuple):
    key: str  # the dotted path that leads to it
    entries: dict[str, Any]
    versions: dict[str, Any] | None  # torch's `_metadata`, by the name of each layer


def read_states(path: Path, part: str, *, allow_pickle: bool) -> list[State]:
    """Each dict of named tensors. With a `part`, only the entries whose key and name begin with that dotted path."""
    contents = _contents(path, allow_pickle)
    states = list(_states(contents, ""))
    if not states:
        raise InputError(f"{path} holds no named tensors: give a file with the model's state_dict")
    if not part:
        return states
    chosen = [state._replace(entries=_within(state, part)) for state in _states(contents, part)]
    if not any(state.entries for state in chosen):
        offered = [state.key for state in states if state.key] or list(states[0].entries)
        raise InputError(f"{path} has no part {part!r}, only such as {', '.join(map(repr, offered[:3]))}")
    return [state for state in chosen if state.entries]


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


def _states(contents: Any, part: str) -> Iterator[State]:
    """The states on the way to `part` and beneath it. A pickle may hold one container many times: it is read once."""
    level, seen = [("", contents)], {id(contents)}
    for _ in range(DEEPEST + 1):
        deeper = []
        for key, container in level:
            entries = container.state_dict() if isinstance(container, nn.Module) else container
            entries = dict(enumerate(entries)) if isinstance(entries, list | tuple) else entries
            if not isinstance(entries, Mapping):
                continue
            named = _named(entries)
            if any(isinstance(value, Tensor) for value in named.values()):
                versions = getattr(entries, "_metadata", None)
                yield State(key, named, _named(versions) if isinstance(versions, Mapping) else None)
            for name, inner in entries.items():
                unread = isinstance(inner, Mapping | list | tuple | nn.Module) and id(inner) not in seen
                if unread and (isinstance(name, int) or name in named):
                    inner_key = f"{key}.{name}".lstrip(".")
                    if not part or f"{part}.".startswith(f"{inner_key}.") or inner_key.startswith(f"{part}."):
                        seen.add(id(inner))
                        deeper.append((inner_key, inner))
        level = deeper


def _named(entries: Mapping[Any, Any]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if isinstance(name, str) and len(name) <= LONGEST_NAME}


def _within(state: State, part: str) -> dict[str, Any]:
    names = (name for name in state.entries if f"{state.key}.{name}".lstrip(".").startswith(f"{part}."))
    return {name: state.entries[name] for name in names}
