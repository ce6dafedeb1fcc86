"""The progress of an unfinished audit, in its output folder."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError

from unmask.core.results import holds_proofs
from unmask.data.files import make_folder, write_whole
from unmask.errors import InputError, ServiceInterrupted, other_version
from unmask.execution.identity import other_audit
from unmask.execution.migration import from_version_1_progress, version_1_proofs_hold
from unmask.gradients.sound import Sound
from unmask.models.endpoints.answers import AnswerBook
from unmask.record import Identity
from unmask.record.recipes import current
from unmask.targets.settings import changed

PROGRESS = "progress"
FORMAT_VERSION = 1


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder against other runs. The system releases the lock when a process dies, however it does."""
    make_folder(folder)
    lock = FileLock(path := folder.resolve() / ".lock", blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another run is using {folder}: wait for it to end, or choose another folder") from None
    try:
        if lock.lock_counter == 1:
            for draft in folder.glob(".saving-*"):
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):
                path.unlink()
        lock.release()


def is_unfinished(folder: Path) -> bool:
    return ((folder.parent if folder.name == "report.json" else folder) / PROGRESS / "state.json").exists()


class State(BaseModel):
    format_version: int = FORMAT_VERSION
    token: str = Field(default_factory=lambda: uuid.uuid4().hex)  # by which a worker knows that it sees this folder
    measured: dict[str, Any] = {}  # the fields of the record that say which audit this is
    audit: Identity | None = None
    # Where there is no `audit`, these two stand for it and for `measured`.
    identity: dict[str, Any] = {}
    probes: list[float] = []
    began_under: str | None = None  # an earlier release's recipe
    shard_values: int | None = None  # which settles the rows of each shard
    sound: Sound | None = None
    round: int = 0
    cap: int | None = None
    capped: bool = False  # this round has ended, for want of queries
    earlier: dict[str, int] = {}  # the cost of the rounds before
    spent: dict[str, int] = {}  # with this one


class Store:
    def __init__(self, folder: Path, cap: int | None, *, overwrite: bool) -> None:
        self.folder, self.overwrite, self.state = folder, overwrite, State(cap=cap)
        self.resumed = False
        try:
            fields = json.loads((folder / "state.json").read_bytes())
            if (version := fields["format_version"]) != FORMAT_VERSION:
                if overwrite:
                    return
                raise other_version(folder, version, FORMAT_VERSION)
            earlier = State.model_validate(fields)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, ValidationError):
            if folder.exists() and not overwrite and not all(map(_is_ours, folder.iterdir())):
                raise InputError(f"{folder} holds files that are no audit's progress: choose another folder") from None
            return
        self.resumed, self.state = True, earlier
        if earlier.capped or earlier.cap != cap:
            update = {"round": earlier.round + 1, "cap": cap, "capped": False, "earlier": earlier.spent}
            self.state = earlier.model_copy(update=update)

    def nested(self, name: str) -> "Store":
        return Store(self.folder / name, self.state.cap, overwrite=True)

    def opening_answers(self, digest: str) -> AnswerBook:
        make_folder(self.folder)
        return AnswerBook(self.folder / f"answers-opening-{digest[:16]}.jsonl", self.state.round)

    def begin(self, measured: dict[str, Any], identity: Identity, shard_values: int) -> None:
        """Go on only if the progress is this audit's."""
        differing = self._differences(measured, identity) if self.resumed else []
        if differing and not self.overwrite:
            raise InputError(
                f"{self.folder.parent} holds an unfinished audit that differs in {', '.join(differing)}: "
                "choose another folder, or replace it with overwrite (--overwrite)"
            )
        if differing:
            self.clear()
            self.resumed, self.state = False, State(cap=self.state.cap)
        elif not self.resumed:  # without a state, nothing says whose shards these are
            self._remove(but=("command-", "answers-opening-"))
        else:
            self._forget_what_may_not_hold(identity)
        self.note(measured=_as_json(measured), audit=identity, identity={}, probes=[], shard_values=shard_values)

    def _differences(self, measured: dict[str, Any], identity: Identity) -> list[str]:
        state = self.state
        stored = state.measured or {name: state.identity.get(name) for name in measured}
        for name, part in measured.items():  # a later release may have added fields, which then have their defaults
            if isinstance(part, BaseModel) and isinstance(stored.get(name), dict):
                stored[name] = part.model_construct().model_dump(mode="json") | stored[name]
        recipe = stored.get("recipe") or ""
        if recipe != current(recipe):
            stored["recipe"], state.began_under = current(recipe), recipe
        earlier = state.audit or from_version_1_progress(state.identity, [*measured], state.probes, identity)
        unlike = [name for name, value in _as_json(measured).items() if stored.get(name) != value]
        return unlike or other_audit(earlier, identity)

    def _forget_what_may_not_hold(self, identity: Identity) -> None:
        """After an edit of the model, the same audit goes on, but nothing shows that its results so far still hold."""
        if self.state.audit is None:
            if not version_1_proofs_hold(self.state.identity, identity):
                self._forget(holds_proofs)
        elif changed(self.state.audit.settings, identity.settings):
            self._forget(lambda shard: True)
            self.state.sound = None

    def _forget(self, is_doubtful: Callable[[bytes], bool]) -> None:
        for log in self.folder.glob("calls-*"):
            log.unlink()
        for shard in self.folder.glob("shard-*.npz"):
            if is_doubtful(shard.read_bytes()):
                shard.unlink()

    def note(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / "state.json", self.state.model_dump_json())

    def save(self, index: int, contents: bytes) -> None:
        write_whole(self.folder / f"shard-{index}-{self.state.round}.npz", contents)

    def load(self, index: int, *, earlier: bool = False) -> bytes | None:
        """A shard's saved result: this round's, or with `earlier` the last that any round before it left."""
        for number in reversed(range(self.state.round)) if earlier else [self.state.round]:
            if (path := self.folder / f"shard-{index}-{number}.npz").exists():
                return path.read_bytes()
        return None

    @contextmanager
    def tidied(self) -> Iterator[None]:
        """Clear up after a run that was refused before it began. One that can go on later needs its answers then."""
        try:
            yield
        except BaseException as error:
            if not (self.folder / "state.json").exists() and not isinstance(error, ServiceInterrupted):
                self.clear()
            raise

    def clear(self) -> None:
        self._remove()
        with suppress(OSError):
            self.folder.rmdir()

    def _remove(self, but: tuple[str, ...] = ()) -> None:
        (self.folder / "state.json").unlink(missing_ok=True)  # first, so that half a folder is never resumed
        for path in filter(_is_ours, self.folder.iterdir()) if self.folder.exists() else ():
            if not path.name.startswith(but):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _as_json(fields: dict[str, Any]) -> Any:
    return json.loads(json.dumps(fields, default=lambda part: part.model_dump()))


def _is_ours(path: Path) -> bool:
    return path.name.startswith(("state.json", "shard-", "calls-", "answers-", "ablation-", "command-", ".saving-"))
