"""Step into every call of a torch module, whether it is called as `module(x)` or as `module.forward(x)`."""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from unmask.targets.devices import set_until_exit

# The module, a function that runs it on other arguments, and its positional arguments -> its output.
Tap = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...]], Any]


@contextmanager
def tapped(tap: Tap, classes: Iterable[type[nn.Module]] | None = None) -> Iterator[None]:
    """Hands this thread's calls to `tap`. Direct calls of `forward` are seen for these `classes`, by default for all.

    The classes are changed and not their instances, since a defence may copy its network as it runs.
    """
    thread, running = threading.get_ident(), set[int]()

    def through_tap(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def called(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if id(module) in running or threading.get_ident() != thread:
                return method(module, *args, **kwargs)
            running.add(id(module))
            try:
                return tap(module, functools.partial(method, module, **kwargs), args)
            finally:
                running.remove(id(module))

        return called

    kinds = _subclasses(nn.Module) if classes is None else {base for kind in classes for base in kind.__mro__}
    with ExitStack() as stack:
        set_until_exit(stack, nn.Module, "__call__", through_tap(nn.Module.__call__))
        for kind in kinds:
            if type(forward := vars(kind).get("forward")) is type(tapped) and kind is not nn.Module:
                set_until_exit(stack, kind, "forward", through_tap(forward))
        yield


def _subclasses(base: type) -> set[type]:
    return {base}.union(*map(_subclasses, base.__subclasses__()))
