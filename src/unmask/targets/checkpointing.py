"""Turn activation checkpointing off while a model is audited.

A checkpoint runs its function again in the backward pass. That second run is hidden from traces and repairs, and the
reentrant kind refuses `autograd.grad`. A plain call has the same values and gradients, and only needs more memory.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.utils import checkpoint


class _PlainCall:
    @staticmethod
    def apply(function: Callable[..., Any], preserve_rng_state: bool, *arguments: Any) -> Any:
        return function(*arguments)


def _no_hooks(*arguments: Any, **options: Any) -> Iterator[None]:
    yield


# Models import `checkpoint` by name, so what it looks up at each call is replaced. The names vary with torch's version.
_STAND_INS = {
    "CheckpointFunction": _PlainCall,
    "_checkpoint_without_reentrant_generator": _no_hooks,
    "_checkpoint_without_reentrant_generator_impl": _no_hooks,
}


@contextmanager
def without_checkpoints() -> Iterator[None]:
    with ExitStack() as stack:
        for name in _STAND_INS.keys() & vars(checkpoint):
            stack.callback(setattr, checkpoint, name, getattr(checkpoint, name))
            setattr(checkpoint, name, _STAND_INS[name])
        yield
