"""The progress of an unfinished audit, in its output folder."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from unmask.core.case import Case
from unmask.data.files import make_folder, write_whole
from unmask.engine.resume import migration
from unmask.engine.resume.migration import Spent
from unmask.errors import InputError, ServiceInterrupted, other_version
from unmask.gradients.sound import Sound
from unmask.models.endpoints.answers import AnswerBook
from unmask.record import Identity
from unmask.report.claimant import other_audit
from unmask.targets.settings import changed

FORMAT_VERSION = 2


class State(BaseModel):
    format_version: int = FORMAT_VERSION
    token: str = Field(default_factory=lambda: uuid.uuid4().hex)  # by which a worker knows that it sees this folder
    measured: dict[str, Any] = {}  # the fields of the record that say which audit this is
    audit: Identity | None = None
    began_under: str | None = None  # an earlier release's recipe
    shard_values: int | None = None  # which settles the rows of each shard
    sound: Sound | None = None
    round: int = 0
    first_round: int = 0  # that this format has results of
    cap: int | None = None
    capped: bool = False  # this round has ended, for want of queries
    carried: int = 0  # queries of its cap that an earlier release has spent
    earlier: Spent = Spent()  # in the rounds before
    spent: Spent = Spent()  # with this one
    has_report: bool = False  # a run of this audit has saved one in the folder


class Store:
    def __init__(self, folder: Path, cap: int | None, *, overwrite: bool, is_main: bool = True) -> None:
        self.folder = folder
        self.is_main = is_main  # its audit's report is the one that is saved
        self.overwrite = overwrite
        self.state = State(cap=cap)
        self.resumed = False
        self.old: migration.OldProgress | None = None  # of an earlier release, until `begin` has migrated it
        try:
            stored = self._read_state()
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, ValidationError):
            if folder.exists() and not overwrite and not all(map(_is_ours, folder.iterdir())):
                raise InputError(f"{folder} holds files that are no audit's progress: choose another folder") from None
            return
        if stored is None:
            return
        self.resumed, self.state = True, stored
        if stored.capped or stored.cap != cap:
            further = {"round": stored.round + 1, "cap": cap, "capped": False, "carried": 0, "earlier": stored.spent}
            self.state = stored.model_copy(update=further)

    def _read_state(self) -> State | None:
        fields = json.loads((self.folder / "state.json").read_bytes())
        version = fields["format_version"]
        if version == migration.VERSION:
            self.old = migration.OldProgress(self.folder, fields)
            return State.model_validate(self.old.state())
        if version != FORMAT_VERSION and not self.overwrite:
            raise other_version(self.folder, version, FORMAT_VERSION)
        return State.model_validate(fields) if version == FORMAT_VERSION else None

    @property
    def began_without_gradients(self) -> bool:
        measured = self.state.measured if self.old is None else self.old.measured({"access": None})
        return self.resumed and not self.overwrite and measured.get("access") in ("scores", "labels")

    def nested(self, name: str) -> "Store":
        return Store(self.folder / name, self.state.cap, overwrite=True, is_main=False)

    def opening_answers(self, digest: str) -> AnswerBook:
        make_folder(self.folder)
        return AnswerBook(self.folder / f"answers-opening-{digest[:16]}.jsonl", self.state.round)

    def begin(self, measured: dict[str, Any], identity: Identity, case: Case[Any], judged: Case[Any]) -> None:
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
        elif self.state.audit is not None and changed(self.state.audit.settings, identity.settings):
            self._forget_results()
        elif self.old is not None:
            self.old.carry_over(judged)
        self.note(measured=_as_json(measured), audit=identity, shard_values=case.shard_values)

    def _differences(self, measured: dict[str, Any], identity: Identity) -> list[str]:
        stored, earlier = self.state.measured, self.state.audit
        if self.old is not None:
            stored, earlier = self.old.measured(measured), self.old.identity([*measured], identity)
        unlike = [name for name, value in _as_json(measured).items() if stored.get(name) != value]
        return unlike or other_audit(earlier or identity, identity)

    def _forget_results(self) -> None:
        """After an edit of the model, the same audit goes on, but nothing shows that its results so far still hold."""
        for path in (*self.folder.glob("calls-*"), *self.folder.glob("shard-*.npz")):
            path.unlink()
        self.state.sound = None

    def note(self, **changes: Any) -> None:
        self.state = self.state.model_copy(update=changes)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / "state.json", self.state.model_dump_json())

    def save(self, index: int, contents: bytes) -> None:
        write_whole(self.folder / f"shard-{index}-{self.state.round}.npz", contents)

    def load(self, index: int, *, earlier: bool = False) -> bytes | None:
        """A shard's saved result: this round's, or with `earlier` the last that any round before it left."""
        before = [*reversed(range(self.state.first_round, self.state.round)), migration.CARRIED]
        paths = (self.folder / f"shard-{index}-{name}.npz" for name in (before if earlier else [self.state.round]))
        return next((path.read_bytes() for path in paths if path.exists()), None)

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
