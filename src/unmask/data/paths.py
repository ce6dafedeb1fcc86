"""Paths as a stored report gives them: without the folders of the machine that it was made on."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

ELSEWHERE = ".../"  # stands for the folders that were left out
_PREFIX = re.compile(r"[a-z][\w-]+:(?=/[^/]|[A-Za-z]:)|file://|[\w-]+=")  # as in hf:/models/cats or --dir=/data
_IN_TEXT = re.compile(r"""(?:(?<![\w./\\-])|(?<=file://))(?:/(?!/)|[A-Za-z]:\\)[^\s'"`,;:()<>]+""")
_LIBRARIES = ("site-packages", "dist-packages")


def portable(name: str) -> str:
    """A name that may be an absolute path, from the working folder, its repository or its library, or else alone."""
    prefix = _PREFIX.match(name)
    if prefix and Path(name[prefix.end() :]).is_absolute():
        return prefix[0] + portable(name[prefix.end() :])
    path = Path(os.path.normpath(name))
    if not path.is_absolute():
        return name
    if _is_project(Path.cwd()) and path.is_relative_to(Path.cwd()):
        return path.relative_to(Path.cwd()).as_posix()
    root = next((folder for folder in path.parents if _is_root(folder)), path.parent)
    return ELSEWHERE + path.relative_to(root).as_posix()


def without_paths(text: str) -> str:
    """The text with each path of this machine made portable. The path of a URL, or in a table's cell, is none."""
    for folder in (Path.cwd(), Path.home()):  # first, since their names may hold spaces
        if _is_project(folder) or folder == Path.home() != Path(folder.anchor):
            text = text.replace(f"{folder}{os.sep}", "" if folder == Path.cwd() else ELSEWHERE)
    return _IN_TEXT.sub(lambda found: portable(found[0]) if is_local(found[0]) else found[0], text)


def is_local(name: str) -> bool:
    """Whether the name is an absolute path below a folder that this machine has."""
    parts = Path(name).parts
    return Path(name).is_absolute() and len(parts) > 2 and os.path.isdir(Path(*parts[:2]))  # noqa: PTH112


def located(name: str, beside: Iterable[object]) -> str | None:
    """Where a portable name lies on this machine, if anywhere: in the working folder, or near one of these files."""
    if not name.startswith(ELSEWHERE):
        return name
    near = [Path(file).absolute() for file in beside if isinstance(file, str | os.PathLike)]
    folders = [Path.cwd(), *(folder for file in near for folder in (file, *file.parents))]
    candidates = (folder / name.removeprefix(ELSEWHERE) for folder in folders)
    return next((str(path) for path in candidates if os.path.exists(path)), None)  # noqa: PTH110


def _is_project(folder: Path) -> bool:
    """Whether paths from this folder on say nothing of who the user is."""
    return folder != Path(folder.anchor) and folder not in Path.home().parents


def _is_root(folder: Path) -> bool:
    return folder.name in _LIBRARIES or (_is_project(folder) and os.path.exists(folder / ".git"))  # noqa: PTH110
