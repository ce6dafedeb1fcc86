"""The names that a hub gives a model's classes, and the ways in which people write them as names of folders."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from unmask.errors import InputError, imported


@dataclass(frozen=True)
class ClassNames:
    names: Sequence[Sequence[str]]  # of each output column: a description such as "tabby, tabby cat", and then any ids

    @property
    def shown(self) -> list[str]:
        return [own[0].partition(",")[0] for own in self.names]

    def with_synsets(self) -> "ClassNames":
        """The same with WordNet's ids, such as n02123045, if the classes are ImageNet's and timm is there to tell."""
        with suppress(InputError):
            info = imported("timm.data").ImageNetInfo()
            theirs = [_plain(own.partition(",")[0]) for own in info.label_descriptions()]
            if len(theirs) == len(self.names) and sum(map(str.__eq__, theirs, map(_plain, self.shown))) > 900:
                return ClassNames([[*own, synset] for own, synset in zip(self.names, info.label_names(), strict=True)])
        return self

    def knows(self, name: str) -> bool:
        return bool(self._candidates(name))

    def column(self, name: str) -> int:
        """The column of a class, by its description, one of its synonyms, or its id."""
        if not (columns := self._candidates(name)):
            close = get_close_matches(name.lower(), self.shown, cutoff=0.5) or self.shown[:5]
            raise InputError(
                f"the model has no class {name!r}, but has such as {', '.join(map(repr, close))}: rename it, or list "
                "the name of each output column with classes (--classes)"
            )
        if len(columns) > 1:
            meant = " or ".join(f"{at} ({', '.join(self.names[at])})" for at in columns)
            raise InputError(f"the class {name!r} may be {meant}: call it by its id, or all classes by their numbers")
        return columns[0]

    def _candidates(self, name: str) -> list[int]:
        synset = re.match(r"n\d{8}(?!\d)", name)
        return next(
            (known[key] for known in self._columns if (key := _plain(synset[0] if synset else name)) in known), []
        )

    @cached_property
    def _columns(self) -> list[dict[str, list[int]]]:
        """The columns by whole names, by first synonyms, and by any synonym. The earlier kind wins."""
        tables: list[dict[str, list[int]]] = [{}, {}, {}]
        for column, own in enumerate(self.names):
            for table, spellings in zip(tables, (own, own[0].split(",")[:1], own[0].split(",")), strict=True):
                for spelling in {*map(_plain, spellings)}:
                    table.setdefault(spelling, []).append(column)
        return tables


def _plain(name: str) -> str:
    return " ".join(re.sub(r"[\W_]+", " ", name.casefold().replace("'", "")).split())
