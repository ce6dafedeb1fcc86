"""Stand-ins for packages that research code imports, but that its model never uses."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Stub(type):
    """Any name in such a package. It is a class, so that code can derive from it."""

    def __getattr__(cls, name: str) -> Any:
        return _stub(cls.__name__, name)

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if sys._getframe(1).f_code.co_name == "<module>":  # such as the choice of a style for plots
            return cls
        raise ImportError(f"{cls.__name__} is used after all, so its package must be installed")


def _stub(owner: str, name: str) -> _Stub:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Stub(f"{owner}.{name}", (), {})


class _Finder(MetaPathFinder, Loader):
    def __init__(self, packages: Sequence[str]) -> None:
        self.packages = packages
        self.made = list[str]()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_listed = any(f"{name}.".startswith(f"{package}.") for package in self.packages)
        return ModuleSpec(name, self, is_package=True) if is_listed else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: _stub(module.__name__, name)
        self.made.append(module.__name__)


@contextmanager
def stubbed(packages: Sequence[str]) -> Iterator[None]:
    """Lets these packages be imported although they are missing or broken."""
    finder = _Finder(packages)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in finder.made:
            sys.modules.pop(name, None)
